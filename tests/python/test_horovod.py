"""Horovod's and BytePS's API, against one process. Importing torch is slow, so each job makes many checks."""

import copy
import os
import pickle
import signal
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import interrupt_after, wait_until
from torch import nn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd
from gradwire._binding import abi
from gradwire.torch.parallel import DistributedDataParallel


class Network(nn.Module):
    """Attention reads its output layer's weights without calling it, and so does forward with `body`'s."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Linear(8, 8)
        self.attention = nn.MultiheadAttention(8, 2, bias=False)
        self.head, self.rare, self.unused = nn.Linear(8, 1), nn.Linear(8, 1), nn.Linear(8, 1)
        self.double()

    def forward(self, rank, step):
        """One rank's loss. Only rank 1 uses the rare head, on odd steps."""
        inputs = torch.randn(4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(100 * step + rank))
        hidden = self.body(inputs @ self.body.weight).tanh()
        hidden = self.attention(hidden, hidden, hidden)[0]
        loss = (self.head(hidden) - 1).square().mean()
        return loss + self.rare(hidden).square().mean() if rank == 1 and step % 2 else loss


def train(model, optimizer, ranks, passes=1, step=None, scheduler=None):
    """Ten batches, so the last group is short if `passes` is 4. With several ranks, it is the one-process answer."""
    scheduler = scheduler or torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for batch in range(10):
        (sum(model(rank, batch) for rank in ranks) / len(ranks)).backward()
        if (batch + 1) % passes == 0 or batch == 9:
            (step or optimizer.step)()
            scheduler.step()
            optimizer.zero_grad()
    return model.state_dict()


def alone(make, passes=1):
    model = Network()
    return train(model, make(model.parameters()), range(hvd.size()), passes)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


def adamw(parameters):
    parameters = list(parameters)
    return torch.optim.AdamW([{"params": parameters[:3], "lr": torch.tensor(0.02)}, {"params": parameters[3:]}])


def check_reductions(rank):
    rows = torch.tensor([[1.0, -2.0], [4.0, 6.0]])
    mine = rows[rank]
    for op, expected in (
        (hvd.Average, [2.5, 2]),
        (hvd.Sum, [5, 4]),
        (hvd.Min, [1, -2]),
        (hvd.Max, [4, 6]),
        (hvd.Product, [4, -12]),
    ):
        assert hvd.allreduce(mine, op=op).tolist() == expected
    assert hvd.allreduce(mine, op=hvd.Max, prescale_factor=-1, postscale_factor=3).tolist() == [-3, 6]
    assert hvd.push_pull(mine, False, "loss", compression=hvd.Compression.fp16).tolist() == [5, 4]
    assert hvd.allreduce(mine * 1j).tolist() == [2.5j, 2j]
    assert [mean.tolist() for mean in hvd.grouped_allreduce_([mine * 2, mine[0] * 4], name="pair")] == [[5, 4], 10]
    assert mine.tolist() == [[1, -2], [4, 6]][rank]
    column = rows.clone()[:, rank]
    assert hvd.allreduce_(column, average=False) is column and column.tolist() == [-1, 10]

    names = ["a", "b"][:: 1 - 2 * rank]
    handles = {name: hvd.byteps_push_pull(torch.tensor(ord(name) + rank + 0.0), name=name) for name in names}
    wait_until(lambda: all(map(hvd.poll, handles.values())), "the handles")
    assert {name: hvd.synchronize(handles[name]).item() for name in names} == {"a": 97.5, "b": 98.5}
    gathers = {name: hvd.allgather_async(torch.full((2 * rank, 1), ord(name)), name) for name in names}
    assert [hvd.synchronize(gathers[name]).tolist() for name in names] == [[[ord(name)]] * 2 for name in names]


def check_gradients(rank):
    for call, expected in (
        (lambda x: hvd.allreduce(x, op=hvd.Sum, name="sum", prescale_factor=2), 6),
        (hvd.allreduce, 1.5),
        (hvd.allgather, 1.5),
        (lambda x: hvd.broadcast(x, 1), 1.5 * rank),
    ):
        leaf = torch.ones(2, requires_grad=True)
        (call(leaf).sum() * (rank + 1)).backward()
        assert leaf.grad.tolist() == [expected] * 2


def check_broadcasts(rank):
    assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
    assert hvd.allgather_object("x" * rank) == ["", "x"]
    model, root = Network(seed=rank), Network(seed=1)
    optimizer, root_optimizer = adamw(model.parameters()), adamw(root.parameters())
    train(root, root_optimizer, [1])
    if rank == 1:
        train(model, optimizer, [1])
    with mock.patch.object(pickle, "loads", side_effect=AssertionError):
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert_close(model.state_dict(), root.state_dict(), rtol=0, atol=0)
    assert_close(optimizer.state_dict()["state"], root_optimizer.state_dict()["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == root_optimizer.state_dict()["param_groups"]
    optimizer.param_groups[0]["odd"] = Path()
    with pytest.raises(gw.ArgumentError, match="only pickle could send"):
        hvd.broadcast_optimizer_state(optimizer, 0)


def check_training(rank):
    for make, passes in ((sgd, 1), (adamw, 1), (sgd, 4)):
        expected = alone(make, passes)
        model = Network()
        optimizer = make(model.parameters())
        early_scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), backward_passes_per_step=passes)
        assert_close(train(model, optimizer, [rank], passes, scheduler=early_scheduler), expected)
        model = Network()
        optimizer = hvd.CrossBarrier(model, make(model.parameters()), backward_passes_per_step=passes)
        assert_close(train(model, optimizer, [rank], passes), expected)
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    model = Network()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), compression=hvd.Compression.fp16)
    assert_close(train(model, optimizer, [rank]), alone(sgd), atol=2e-3, rtol=0)
    model(rank, 1).backward()
    optimizer.synchronize()
    assert model.unused.weight.grad is None and model.rare.weight.grad.any()


def check_data_parallel(rank):
    reference, model = Network(), DistributedDataParallel(Network(seed=rank))
    with model.no_sync():
        model(rank, 1).backward()
    model(rank, 2).backward()
    (sum(reference(other, step) for other in (0, 1) for step in (1, 2)) / 2).backward()
    assert_close([weight.grad for weight in model.parameters()], [weight.grad for weight in reference.parameters()])
    model.zero_grad()
    train(model, sgd(model.parameters()), [rank])
    assert_close(model.module.state_dict(), alone(sgd))


def check_closures(rank):
    def fit(ranks, wrap):
        model = Network()
        optimizer = wrap(torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"))

        def closure():
            optimizer.zero_grad()
            loss = sum(model(rank, 1) for rank in ranks) / len(ranks)
            loss.backward()
            return loss

        optimizer.step(closure)
        return model.state_dict()

    assert_close(fit([rank], hvd.DistributedOptimizer), fit([0, 1], lambda optimizer: optimizer))


def check_one_exchange_a_step():
    weight = nn.Parameter(torch.zeros(250_000))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), backward_passes_per_step=4)
    with gw.create("dist_sync") as same_node:
        before = same_node.stats()["bytes_sent"]
        same_node.barrier()
        for passes in (4, 2):
            optimizer.zero_grad()
            for _ in range(passes):
                weight.sum().backward()
            optimizer.step()
        same_node.barrier()
        assert 1.9e6 < same_node.stats()["bytes_sent"] - before < 2.2e6
    assert weight.eq(-6).all()


def check_layer_priorities():
    """What the core is told, whatever the optimizer's own order. The core's tests show that it obeys."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    optimizer = hvd.DistributedOptimizer(sgd(list(model.parameters())[::-1]), model.named_parameters())
    with mock.patch.object(abi, "collective_args", wraps=abi.collective_args) as describe:
        model(torch.ones(2)).sum().backward()
    optimizer.step()
    sent = [(name.split()[-1], priority) for *_, priority, name in (call.args for call in describe.call_args_list)]
    assert sent == [(b"2.weight", -2), (b"1.weight", -1), (b"0.weight", 0)]


def check_scaling_and_clipping(rank):
    """Rank 1 overflows in the first step, which both must skip."""
    weight = nn.Parameter(torch.zeros(2))
    optimizer, scaler = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1)), torch.amp.GradScaler("cpu")
    for slope in ([torch.inf if rank else 1, 1], [6 * rank, 8 * rank]):
        optimizer.zero_grad()
        scaler.scale(weight @ torch.tensor(slope, dtype=torch.float32)).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([weight], 1)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    assert_close(weight.data, torch.tensor([-0.6, -0.8]))


def check_crossing(rank):
    """Rank 1 holds back the last layer's gradient until rank 0 is in its next forward pass."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    reference, inputs, times = copy.deepcopy(model), torch.ones(1, 4), {}
    optimizer = hvd.CrossBarrier(model, torch.optim.NAdam(model.parameters()), model.named_parameters())
    if rank == 0:
        model(inputs).sum().backward()
    else:
        model(inputs).sum().backward(inputs=list(model[0].parameters()))
        wait_until(Path("first-layer-ran").exists, "rank 0's next forward pass")
        times["last layer sent"] = time.monotonic()
        model(inputs).sum().backward(inputs=list(model[1].parameters()))
    optimizer.step()
    model.zero_grad()

    def note(*_):
        times["first layer ran"] = time.monotonic()
        Path("first-layer-ran").touch()

    model[0].register_forward_hook(note)
    with torch.inference_mode():
        output = model(inputs)
    times["last layer ran"] = time.monotonic()
    ahead, behind = hvd.allgather_object(times)
    assert ahead["first layer ran"] < behind["last layer sent"] < ahead["last layer ran"]
    reference(inputs).sum().backward()
    torch.optim.NAdam(reference.parameters()).step()
    assert_close(output, reference(inputs))
    model(inputs).sum().backward()
    optimizer.step()
    assert type(copy.deepcopy(model[0]).weight) is nn.Parameter
    assert optimizer.state_dict()["state"][2]["step"] == 2


def check_refusals(rank):
    weight = nn.Parameter(torch.ones(2))
    for call, message in (
        (lambda: hvd.allreduce([1.0]), "torch tensor"),
        (lambda: hvd.allreduce(weight, average=True, op=hvd.Sum), "only one"),
        (lambda: hvd.broadcast(weight, 2), "root_rank"),
        (lambda: hvd.synchronize(7), "handle"),
        (lambda: hvd.DistributedOptimizer(sgd([weight]), []), "lacks 1"),
        (lambda: hvd.DistributedOptimizer(sgd([weight]), [("w", weight)] * 2), "repeats"),
        (lambda: hvd.DistributedOptimizer(sgd([weight]), backward_passes_per_step=0), "backward_passes_per_step"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            call()
    for call in (hvd.allreduce, hvd.allgather):
        with pytest.raises(gw.MismatchError, match="uneven"):
            call(torch.ones(1, 1 + rank), name="uneven")
    optimizer = hvd.DistributedOptimizer(sgd([weight]))
    weight.sum().backward()
    with pytest.raises(gw.ArgumentError, match="backward_passes_per_step=1"):
        weight.sum().backward()
    optimizer.zero_grad()
    hvd.barrier()


def check_interrupt_and_loss(rank):
    weight = nn.Parameter(torch.ones(2))
    optimizer = hvd.DistributedOptimizer(sgd([weight]))
    if rank == 1:
        wait_until(Path("interrupted").exists, "rank 0's Ctrl-C")
        os.kill(os.getpid(), signal.SIGKILL)
    weight.sum().backward()
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.2)
        optimizer.step()
    Path("interrupted").touch()
    with pytest.raises(gw.PeerLostError, match="1"):
        optimizer.step()


def whole_api():
    warnings.simplefilter("error", UserWarning)
    with pytest.raises(gw.ArgumentError, match="init"):
        hvd.rank()
    hvd.init()
    rank = hvd.rank()
    assert (hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (2, rank, 2, 0, 1)
    for check in (check_reductions, check_gradients, check_broadcasts, check_training, check_closures):
        check(rank)
    for check in (check_data_parallel, check_scaling_and_clipping, check_crossing, check_refusals):
        check(rank)
    check_one_exchange_a_step()
    check_layer_priorities()

    # Rank 0 leaves with an update owed, which rank 1 cannot finish without it.
    model = nn.Linear(600, 600)
    optimizer = hvd.CrossBarrier(model, sgd(model.parameters()))
    if rank == 1:
        wait_until(Path("leaving").exists, "rank 0's last step")
    model(torch.ones(600)).sum().backward()
    optimizer.step()
    Path("leaving").touch()
    hvd.shutdown()
    assert not hvd.is_initialized() and type(model.weight) is nn.Parameter
    hvd.init()
    check_interrupt_and_loss(rank)


def test_two_workers_match_one_process(new_job):
    new_job().start(whole_api).wait({"worker1": -signal.SIGKILL})


def test_a_script_with_no_launcher_is_a_job_of_one():
    hvd.init()
    try:
        assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (0, 1, 0, 1)
        model = Network()
        assert_close(train(model, hvd.DistributedOptimizer(sgd(model.parameters())), [0]), alone(sgd))
    finally:
        hvd.shutdown()


def test_the_cross_barrier_module_stands_in_for_the_package():
    import gradwire.torch.cross_barrier as bps

    for name in ("init", "rank", "size", "local_rank", "broadcast_parameters", "Compression", "CrossBarrier"):
        assert getattr(bps, name) is getattr(hvd, name)
