"""Process sets, join, the scattering calls, Adasum, SyncBatchNorm and elastic training, against one process."""

import copy
import json
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import wait_until
from torch import nn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd

RANKS = range(3)
PAIR = hvd.ProcessSet([2, 1])


def data(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, ranks, step):
    return sum(model(data(10 * step + rank, 2, 3)).square().mean() for rank in ranks)


def check_process_sets(rank):
    ends = hvd.add_process_set([0, 2])
    assert (PAIR.process_set_id, ends.process_set_id, ends.size(), ends.included()) == (1, 2, 2, rank != 1)
    with pytest.raises(ValueError, match="duplicate"):
        hvd.add_process_set([1, 2])
    with pytest.raises(gw.MismatchError, match="same ranks"):
        hvd.add_process_set([rank])
    mine = torch.tensor([rank + 1.0], requires_grad=True)
    model, reference = network(), network()
    optimizer, plain = hvd.DistributedOptimizer(sgd(model), process_set=PAIR), sgd(reference)
    if rank == 0:
        with pytest.raises(hvd.HorovodInternalError, match="not a member"):
            hvd.allreduce(mine, process_set=PAIR)
    else:
        assert (PAIR.rank(), hvd.allreduce(mine, process_set=PAIR).item()) == (rank - 1, 2.5)
        assert hvd.allgather_object(rank, process_set=PAIR) == [1, 2]
        assert hvd.broadcast_object(rank, 2, process_set=PAIR) == 2
        (copied := hvd.broadcast(mine, 1, process_set=PAIR)).backward()
        assert (copied.item(), mine.grad.item()) == (2, rank == 1)
        hvd.broadcast_optimizer_state(optimizer, 2, process_set=PAIR)
    if rank != 1:
        assert hvd.alltoall(torch.tensor([rank, rank + 1]), process_set=ends).tolist() == [rank // 2, 2 + rank // 2]
    peers = [1, 2] if rank else [0]
    loss_of(model, [rank], 0).backward()
    (loss_of(reference, peers, 0) / len(peers)).backward()
    optimizer.step(), plain.step()
    assert_close(model.state_dict(), reference.state_dict())
    assert [hvd.remove_process_set(each) for each in (ends, ends, hvd.global_process_set)] == [True, False, False]


def check_scattering(rank):
    splits = [[0, 1, 2], [3, 0, 0], [1, 1, 1]]
    inputs = [data(each, 3, 2).requires_grad_() for each in RANKS]
    expected = [torch.cat([inputs[each].split(splits[each])[to] for each in RANKS]) for to in RANKS]
    sum((output.square().sum() * (to + 1)) for to, output in enumerate(expected)).backward()
    mine = data(rank, 3, 2).requires_grad_()
    output, received = hvd.alltoall(mine, splits[rank])
    (output.square().sum() * (rank + 1)).backward()
    assert_close([output, mine.grad], [expected[rank], inputs[rank].grad])
    assert received.tolist() == [row[rank] for row in splits]

    mine = data(rank, 5, 2).requires_grad_()
    part = hvd.reducescatter(mine, op=hvd.Sum, prescale_factor=2)
    assert_close(part, (2 * sum(data(each, 5, 2) for each in RANKS)).split([2, 2, 1])[rank])
    (part.sum() * rank).backward()
    assert mine.grad[:, 0].tolist() == [0, 0, 6, 6, 12]  # Horovod multiplies a Sum's by the size.

    starts = {
        "all": lambda: hvd.alltoall_async(torch.arange(3) + 10 * rank, name="all"),
        "parts": lambda: hvd.grouped_reducescatter_async([torch.arange(3.0) * rank, torch.ones(1)], name="parts"),
        "rows": lambda: hvd.grouped_allgather_async([torch.ones(rank), torch.tensor([rank])], name="rows"),
        "ada": lambda: hvd.allreduce_async(torch.eye(3)[rank], name="ada", op=hvd.Adasum),
    }
    handles = {name: starts[name]() for name in np.roll(list(starts), rank)}
    results = {name: hvd.synchronize(handle) for name, handle in handles.items()}
    assert results["all"][0].tolist() == [rank, 10 + rank, 20 + rank] and results["ada"].tolist() == [1, 1, 1]
    assert [each.tolist() for each in results["parts"]] == [[rank], [] if rank else [1]]
    assert [each.tolist() for each in results["rows"]] == [[1, 1, 1], [0, 1, 2]]

    leaves = [torch.ones(1, requires_grad=True) for _ in range(2)]
    hvd.grouped_allreduce(leaves, op=hvd.Sum)[rank == 0].backward()
    assert [leaf.grad.item() for leaf in leaves] == [2, 1]
    for bad in ([1, 1], [1, 1, 2], [-1, 2, 2], [1.0, 1.0, 1.0]):
        with pytest.raises(ValueError, match="splits"):
            hvd.alltoall(torch.ones(3), bad)
    for call in (hvd.alltoall, hvd.reducescatter, lambda tensor: hvd.allreduce(tensor, op=hvd.Adasum)):
        with pytest.raises(gw.MismatchError):
            call(torch.ones(3, *((2, 3) if rank else (3, 2))))


def adasum(tensors):
    def pair(a, b):
        dot = np.vdot(a, b)
        return (1 - dot / (2 * np.vdot(a, a))) * a + (1 - dot / (2 * np.vdot(b, b))) * b

    first, second, third = (tensor.numpy() for tensor in tensors)
    return torch.from_numpy(pair(pair(first, second), third))


def check_adasum(rank):
    for shape in ((2,), (50, 700)):
        expected = adasum([data(each, *shape) + 1 for each in RANKS])
        assert_close(hvd.allreduce_(data(rank, *shape) + 1, op=hvd.Adasum), expected)
    assert hvd.allreduce(torch.full((2,), 3.0 * (rank > 0)), op=hvd.Adasum).tolist() == [3, 3]
    model, start, alone = network(), network(), [network() for _ in RANKS]
    for each, own in enumerate(alone):
        loss_of(own, [each], 0).backward()
        torch.optim.Adam(own.parameters()).step()
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), op=hvd.Adasum)
    loss_of(model, [rank], 0).backward()
    optimizer.step()
    for name, before in start.state_dict().items():
        assert_close(model.state_dict()[name] - before, adasum([own.state_dict()[name] - before for own in alone]))


def check_sync_batch_norm(rank):
    sizes = [3, 0, 2]
    for options in ({}, {"momentum": None, "affine": False}, {"track_running_stats": False}):
        ours, theirs = hvd.SyncBatchNorm(2, **options).double(), nn.BatchNorm1d(2, **options).double()
        for step in range(2):
            whole, slopes = (data(step, 5, 2, 4) + 100).requires_grad_(), data(9, 5, 2, 4)
            mine = whole.detach().split(sizes)[rank].requires_grad_()
            output, expected = ours(mine), theirs(whole)
            output.backward(slopes.split(sizes)[rank]), expected.backward(slopes)
            assert_close([output, mine.grad], [expected.split(sizes)[rank], whole.grad.split(sizes)[rank]])
        assert_close(ours.state_dict(), theirs.state_dict())
        summed = [hvd.allreduce(each.grad, op=hvd.Sum) for each in ours.parameters()]
        assert_close(summed, [each.grad for each in theirs.parameters()])


def check_join(rank):
    steps, model, reference = [1, 3, 0], network(), network()
    optimizer, plain = hvd.DistributedOptimizer(sgd(model)), sgd(reference)
    for step in range(steps[rank]):
        optimizer.zero_grad(), plain.zero_grad()
        loss_of(model, [rank], step).backward()
        (loss_of(reference, [each for each in RANKS if steps[each] > step], step) / 3).backward()
        optimizer.step(), plain.step()
    assert_close(model.state_dict(), reference.state_dict())
    if rank == 1:
        with pytest.raises(hvd.HorovodInternalError, match="join"):
            hvd.allgather(torch.ones(1))
    assert hvd.join() == 1


def check_groups(rank):
    """Only rank 1 uses the spare layer, and rank 2 computes nothing in the last step."""

    def fit(ranks, wrap):
        model, spare = network(), network(1)
        optimizer = wrap(sgd(both := nn.ModuleList([model, spare])), list(both.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            for each in set(ranks) - ({2} if step == 2 else set()):
                (loss_of(spare if each == step == 1 else model, [each], step) / len(ranks)).backward()
            optimizer.step()
        return both.state_dict()

    expected = fit(RANKS, lambda optimizer, _: optimizer)
    for groups in (lambda _: 3, lambda parameters: [parameters[::2]]):
        wrap = lambda optimizer, parameters: hvd.DistributedOptimizer(optimizer, groups=groups(parameters))  # noqa: B023, E731
        assert_close(fit([rank], wrap), expected)


def check_a_gan_that_clips(rank):
    """The generator's backward pass also fills the critic's gradients, which are then dropped."""

    def fit(ranks, wrap, clear):
        generator, critic = network(), network(1)
        optimizers = {model: wrap(sgd(model)) for model in (generator, critic)}
        for step in range(3):
            for model, judged in ((generator, nn.Sequential(generator, critic)), (critic, critic)):
                clear(model, optimizers[model])
                (loss_of(judged, ranks, step) / len(ranks)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizers[model].step()
        return generator.state_dict(), critic.state_dict()

    for clear in (
        lambda model, optimizer: optimizer.zero_grad(),
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
    ):
        assert_close(fit([rank], hvd.DistributedOptimizer, clear), fit(RANKS, lambda optimizer: optimizer, clear))

    model = network()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    (model if rank else model[0])(data(0, 3)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    if rank == 0:
        with pytest.raises(gw.ArgumentError, match="only other ranks computed"):
            optimizer.step()


def check_clipping_just_after_unfreezing(rank):
    model = network()
    model[0].requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(sgd(model))
    model.requires_grad_(True)
    loss_of(model, [rank], 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    with pytest.raises(gw.ArgumentError, match="did not send"):
        optimizer.step()


def check_a_short_step_after_a_dropped_one(rank):
    def fit(ranks, wrap):
        model = network()
        optimizer = wrap(sgd(model))
        for step in range(3):
            (loss_of(model, ranks, step) / len(ranks)).backward()
            if step == 1 and model[0].weight.grad.norm() > 0:
                model.zero_grad()
        optimizer.step()
        return model.state_dict()

    own = fit([rank], lambda optimizer: hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2))
    assert_close(own, fit(RANKS, lambda optimizer: optimizer))


def check_a_gradient_that_one_rank_logs(rank):
    model, reference = network(), network()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    loss_of(model, [rank], 0).backward()
    (loss_of(reference, RANKS, 0) / len(RANKS)).backward()
    if rank == 0:
        assert_close(model[0].weight.grad.norm(), reference[0].weight.grad.norm())
    hvd.barrier()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="exchanged again"):
        optimizer.step()
    sgd(reference).step()
    assert_close(model.state_dict(), reference.state_dict())


def check_names_and_the_timeline(rank):
    hvd.start_timeline("timeline.json", mark_cycles=True)
    if rank:
        hvd.barrier()
    handle = hvd.allreduce_async(torch.ones(1), name="a", op=hvd.Sum)
    with pytest.raises(ValueError, match="still in flight"):
        hvd.allreduce_async(torch.ones(1), name="a")
    if rank == 0:
        hvd.barrier()
    assert hvd.synchronize(handle).item() == 3 and hvd.allreduce(torch.ones(1), name="a").item() == 1
    hvd.stop_timeline()
    hvd.allreduce(torch.ones(1), name="a")
    if rank == 0:
        events = json.loads(Path("timeline.json").read_text())
        (track,) = (event["pid"] for event in events if event.get("args") == {"name": "allreduce.a"})
        assert [event["name"] for event in events if event["pid"] == track and "dur" in event] == ["ALLREDUCE"] * 2
    optimizer = hvd.DistributedOptimizer(sgd(network()))
    optimizer.synchronize()
    with pytest.warns(UserWarning, match=r"step\(\) called without optimizer.skip_synchronize"):
        optimizer.step()


def check_resuming_with_fewer(rank):
    model, reference = network(), network()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    hvd.suspend()
    if rank == 1:
        return
    hvd.resume(2, 0, rank // 2)
    assert (hvd.rank(), hvd.size(), PAIR.size()) == (rank // 2, 2, None)
    loss_of(model, [rank], 0).backward()
    (loss_of(reference, [0, 2], 0) / 2).backward()
    optimizer.step(), sgd(reference).step()
    assert_close(model.state_dict(), reference.state_dict())


def whole_api():
    warnings.simplefilter("error", UserWarning)
    hvd.init(process_sets=[PAIR])
    rank = hvd.rank()
    for check in (check_process_sets, check_scattering, check_adasum, check_sync_batch_norm, check_join, check_groups):
        check(rank)
    check_clipping_just_after_unfreezing(rank)
    check_a_short_step_after_a_dropped_one(rank)
    check_a_gradient_that_one_rank_logs(rank)
    for check in (check_a_gan_that_clips, check_names_and_the_timeline, check_resuming_with_fewer):
        check(rank)


def test_three_workers_match_one_process(new_job):
    new_job().start(whole_api, workers=3).wait()


SAMPLES, BATCH = data(0, 12, 3), 2


def train_elastically():
    """Rank 0 dies in step 4, one step after a commit. The other trains alone, and then with the replacement."""
    is_first = os.environ["GRADWIRE_RANK"] == "0" and not Path("died").exists()
    hvd.init()
    model, sampler, sizes = network(seed=0 if is_first else os.getpid()), hvd.elastic.ElasticSampler(SAMPLES), []
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, batches=[])
    state.register_reset_callbacks([lambda: sizes.append(hvd.size())])

    @hvd.elastic.run
    def train(state):
        while sampler.epoch < 3:
            for number, batch in enumerate(torch.utils.data.BatchSampler(sampler, BATCH, drop_last=False)):
                optimizer.zero_grad()
                model(SAMPLES[batch]).square().mean().backward()
                if is_first and len(state.batches) == 4:
                    Path("died").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.step()
                state.batches.append(hvd.allgather_object(batch))
                sampler.record_batch(number, BATCH)
                if len(state.batches) % 3 == 0:
                    state.commit()
                if len(state.batches) == 7 and hvd.size() == 1:
                    wait_until(state.commit, "the replacement")
            sampler.set_epoch(sampler.epoch + 1)

    train(state)
    return sizes, state.batches, copy.deepcopy(model.state_dict())


def test_an_elastic_job_loses_rank_0_and_takes_its_replacement(new_job):
    job = new_job()
    flags = ["-np", "2", "--min-np", "1", "--max-np", "3", "-H", "localhost:3", "--max-restarts", "1"]
    job.spawn("launcher", [sys.executable, "-m", "gradwire", "launch", *flags, *job.command(train_elastically)])
    (_, batches, replaced), (sizes, _, survivor) = job.wait().result(0), job.result(1)
    assert sizes[-1] == 2 and [len(ranks) for ranks in batches[:3] + batches[7:8]] == [2] * 4
    order = [index for ranks in batches for batch in ranks for index in batch]
    assert [sorted(order[start : start + 12]) for start in range(0, len(order), 12)] == [list(range(12))] * 3
    model = network()
    optimizer = sgd(model)
    for ranks in batches:
        optimizer.zero_grad()
        (sum(model(SAMPLES[batch]).square().mean() for batch in ranks) / len(ranks)).backward()
        optimizer.step()
    assert_close([replaced, survivor], [model.state_dict()] * 2)


def test_the_launcher_takes_horovodruns_hosts():
    command = [sys.executable, "-m", "gradwire", "launch", "-np", "3", "-H", "one:2,two:2", "--dry-run"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert lines == ["worker 0 one", "worker 1 one", "worker 2 two"]
