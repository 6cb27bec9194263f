"""Every way to compress from PyTorch reaches the weights of the update rule computed in one process."""

import contextlib
import copy
import functools
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_codec_rule import TOPK, WORKERS, Network, Rule, TopK, loss_of, sgd, slow_down

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch import CompressionState, compression_hook, parallel

SMALL_BUCKETS = {"bucket_cap_mb": 0.001}
LAST = ("last.weight", "last.bias")


def check_weights(model, expected):
    weights = getattr(model, "module", model).state_dict()
    assert_close(weights, expected)
    for other in hvd.allgather_object(weights):
        assert_close(other, weights, rtol=0, atol=0)


def train(model, optimizer, rank, steps, *, slowing=False):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, rank).backward()
        optimizer.step()
        if slowing:
            slow_down(optimizer)


def hooked(network, state=None, **options):
    model = DistributedDataParallel(network, **{**SMALL_BUCKETS, **options})
    model.register_comm_hook(state or CompressionState(TOPK), compression_hook)
    return model


def check_rebuilt_buckets(rank):
    def recording_hook(state, bucket):
        sizes.append(bucket.buffer().numel())
        return compression_hook(state, bucket)

    for views in (False, True):
        sizes = []
        model = DistributedDataParallel(Network(rank), gradient_as_bucket_view=views, **SMALL_BUCKETS)
        model.register_comm_hook(CompressionState(TOPK), recording_hook)
        train(model, sgd(model.parameters()), rank, range(5))
        assert sizes[0] > 2 * sizes[-1]
        check_weights(model, Rule(Network()).train(range(5)))


def check_groups_and_learning_rate(rank):
    network = Network()
    optimizer, groups = sgd(network.parameters()), [{"params": network.last.parameters(), "compression": None}]
    model = hooked(network, CompressionState(TOPK, groups=groups, optimizer=optimizer))
    train(model, optimizer, rank, range(4), slowing=True)
    check_weights(model, Rule(Network(), whole=LAST, knows_lr=True).train(range(4), slowing=True))


def check_every_codec_from_a_rate_of_zero(rank):
    codecs = [{"type": name} for name in ("2bit", "1bit", "onebit", "fp16", "bf16", "int8")]
    for codec in (*codecs, {"type": "randomk", "k": 0.5}, {"type": "dithering", "k": 4}):
        network = Network()
        optimizer = sgd(network.parameters())
        model = hooked(network, CompressionState(codec, optimizer=optimizer))
        for step, lr in enumerate((0, 0.1, 0, 0.2)):
            optimizer.param_groups[0]["lr"] = lr
            train(model, optimizer, rank, [step])
        check_weights(model, network.state_dict())


def check_accumulation_and_unused_parameters(rank):
    def loss(model, rank, step, part):
        # Nobody uses the middle layer in step 2, and only rank 1 does in step 3.
        return loss_of(model, 2 * step + part, rank, skip=step == 2 or (step, rank) == (3, 0))

    model, rule = hooked(Network(), find_unused_parameters=True), Rule(Network())
    optimizer = sgd(model.parameters())
    for step in range(5):
        optimizer.zero_grad()
        for part in range(2):
            with contextlib.nullcontext() if part else model.no_sync():
                loss(model, rank, step, part).backward()
        assert (model.module.middle.weight.grad is None) == (step == 2)
        optimizer.step()
        rule.step(lambda model, rank, step=step: loss(model, rank, step, 0) + loss(model, rank, step, 1))
    check_weights(model, rule.model.state_dict())


def check_join(rank):
    model, rule = hooked(Network()), Rule(Network())
    with model.join():
        train(model, sgd(model.parameters()), rank, range(1 + 3 * rank))
    for step in range(4):
        rule.step(lambda model, rank, step=step: loss_of(model, step, rank) if rank or not step else None)
    check_weights(model, rule.model.state_dict())


def check_overflow_without_a_scaler(rank):
    def loss(step, model, rank):
        return loss_of(model, step, rank) * (torch.inf if (step, rank) == (2, 1) else 1)

    model, rule = hooked(Network()), Rule(Network())
    optimizer = sgd(model.parameters())
    for step in range(6):
        optimizer.zero_grad()
        loss(step, model, rank).backward()
        rule.backward(functools.partial(loss, step))
        assert model.module.last.weight.grad.isfinite().all() == (step != 2)
        if step != 2:
            optimizer.step()
            rule.optimizer.step()
    check_weights(model, rule.model.state_dict())


def check_other_gradients(rank):
    for dtype in (torch.float16, torch.bfloat16):
        model = hooked(nn.Linear(8, 1, bias=False).to(dtype))
        # The sum of the largest is beyond float16, and their mean is not.
        model(torch.tensor([1, 2, 3, 4, 8, 16, 32, 40960], dtype=dtype)).sum().backward()
        assert model.module.weight.grad.tolist() == [[0, 0, 0, 0, 8, 16, 32, 40960]]
    model = hooked(nn.Sequential(nn.Embedding(4, 16, sparse=True), nn.Linear(16, 1)))
    model(torch.tensor([rank])).sum().backward()
    table, head = model.module
    assert table.weight.grad.is_sparse and head.weight.grad.count_nonzero() == TOPK["k"]
    assert_close(table.weight.grad.to_dense()[:WORKERS], head.weight.expand(WORKERS, -1) / WORKERS)


def check_two_models_resume(rank):
    """They share a store. The second names its keys, so it can resume with other buckets."""

    def start(networks, **options):
        store = gw.create("dist_sync")
        states = (
            CompressionState(TOPK, store),
            CompressionState(TOPK, store, named_parameters=networks[1].named_parameters()),
        )
        return states[0], [hooked(networks[0], states[0]), hooked(networks[1], states[1], **options)]

    networks = [Network(0), Network(1)]
    state, models = start(networks)
    optimizers = [sgd(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, rank, range(3))
    state.save("hook")
    networks, optimizers = copy.deepcopy((networks, optimizers))
    state, models = start(networks, find_unused_parameters=True)
    state.load("hook")
    for seed in (1, 0):
        train(models[seed], optimizers[seed], rank, range(3, 6))
        check_weights(models[seed], Rule(Network(seed)).train(range(6)))


def check_subgroup(rank):
    group = [dist.new_group([member]) for member in range(WORKERS)][rank]
    model = hooked(Network(), CompressionState(TOPK, process_group=group), process_group=group)
    loss_of(model, 0, rank).backward()
    gradient = torch.autograd.grad(loss_of(network := Network(), 0, rank), network.last.weight)[0]
    assert_close(model.module.last.weight.grad, TopK()(gradient))


def grouped(network):
    rest = [*network.first.parameters(), *network.middle.parameters()]
    return sgd([{"params": rest}, {"params": network.last.parameters(), "compression": None}])


def check_distributed_optimizers(rank):
    def distributed(network):
        return hvd.DistributedOptimizer(grouped(network), network.named_parameters(), compression=TOPK)

    def crossing(network):
        return hvd.CrossBarrier(network, grouped(network), compression=TOPK)

    for wrap in (distributed, crossing):
        network, resumed = Network(), Network(1)
        optimizer = wrap(network)
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(network, optimizer, rank, range(3), slowing=True)
        optimizer.save_residuals("optimizer")
        resumed.load_state_dict(network.state_dict())
        its_optimizer = wrap(resumed)
        its_optimizer.load_state_dict(optimizer.state_dict())
        its_optimizer.load_residuals("optimizer")
        train(resumed, its_optimizer, rank, range(3, 6), slowing=True)
        check_weights(resumed, Rule(Network(), whole=LAST, knows_lr=True).train(range(6), slowing=True))


def check_byteps_wrapper(rank):
    network = Network(rank)
    groups = [{"params": network.last.parameters(), "compression": None}]
    model = parallel.DistributedDataParallel(network, compression=TOPK, groups=groups)
    optimizer = sgd(model.parameters())
    train(model, optimizer, rank, range(2))
    model.save_residuals("wrapper")
    loss_of(model, 99, rank).backward()
    model.load_residuals("wrapper")
    train(model, optimizer, rank, range(2, 4))
    check_weights(model, Rule(Network(), whole=LAST).train(range(4)))


def check_server_optimizer(rank):
    network, resumed = Network(), Network(1)
    optimizer = hvd.ServerOptimizer(grouped(network), compression=TOPK, overlap=True)
    train(network, optimizer, rank, range(3), slowing=True)
    optimizer.save("servers")
    its_optimizer = hvd.ServerOptimizer(grouped(resumed), compression=TOPK)
    its_optimizer.load("servers")
    for _ in range(3):
        slow_down(its_optimizer)
    train(resumed, its_optimizer, rank, range(3, 6), slowing=True)
    check_weights(resumed, Rule(Network(), whole=LAST, back=False, knows_lr=True).train(range(6), slowing=True))


def check_named_calls(rank):
    rule = Rule(Network())
    for step, values in enumerate(torch.randn(3, 4, WORKERS, 32, generator=torch.Generator().manual_seed(0))):
        if step == 2:
            hvd.save_residuals("calls")
            hvd.push_pull(torch.randn(32), name="mean", compression=TOPK)
            hvd.load_residuals("calls")
        own = values[:, rank].clone()
        results = [
            hvd.push_pull(own[0], name="mean", compression=TOPK),
            hvd.push_pull_inplace(own[1], False, "sum", compression=TOPK) / WORKERS,
            *hvd.grouped_allreduce(list(own[2:]), None, "pair", TOPK),
        ]
        assert_close(results, [rule.mean(name, parts) for name, parts in enumerate(values)])


def check_refusals(rank):
    wide = hooked(nn.Linear(8, 8).double())
    for call, message in [
        (lambda: CompressionState({"type": "zip"}), "zip"),
        (lambda: CompressionState("topk"), "dict such as"),
        (lambda: CompressionState(TOPK, gw.create("dist_async")), "dist_sync"),
        (lambda: CompressionState(TOPK, groups=[{"params": []}]), '"params" and "compression"'),
        (lambda: hvd.HookState(compression=TOPK), "CompressionState"),
        (lambda: hvd.DistributedOptimizer(sgd(Network().parameters()), compression={"type": "topk", "k": -1}), "k"),
        (lambda: hvd.ServerOptimizer(sgd(Network().parameters()), compression={"type": "zip"}), "zip"),
        (lambda: hvd.allreduce(torch.ones(8), compression=TOPK), "name="),
        (lambda: hvd.allreduce(torch.ones(8), name="max", compression=TOPK, op=hvd.Max), "Sum or an Average"),
        (lambda: hvd.allreduce(torch.arange(8), name="counts", compression=TOPK), "int64"),
        (lambda: wide(torch.ones(8).double()).sum().backward(), "float64"),
    ]:
        with pytest.raises(gw.ArgumentError, match=message):
            call()
    assert hvd.allreduce(torch.tensor(1.0), name="counts", op=hvd.Sum) == WORKERS


def check_disagreement(rank):
    model = hooked(Network(), CompressionState({"type": "topk", "k": 2 + rank}))
    with pytest.raises(RuntimeError, match="MismatchError"):
        loss_of(model, 0, rank).backward()
    with pytest.raises(gw.MismatchError, match="one-sided"):
        hvd.allreduce(torch.ones(8), name="one-sided", compression=TOPK if rank else None)


def check_lost_peer(rank):
    model = hooked(Network())
    train(model, sgd(model.parameters()), rank, range(2))
    loss = loss_of(model, 2, rank)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises((RuntimeError, gw.PeerLostError), match=r"worker 1|rank 1"):
        loss.backward()


def start(backend):
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group(backend, init_method=f"file://{Path.cwd()}/{backend}", rank=rank, world_size=WORKERS)
    return rank


def every_check():
    hvd.init()
    rank = start("gradwire")
    for check in (check_rebuilt_buckets, check_join, check_subgroup):
        check(rank)
    dist.barrier()
    dist.destroy_process_group()
    start("gloo")
    for check in (
        check_rebuilt_buckets,
        check_groups_and_learning_rate,
        check_every_codec_from_a_rate_of_zero,
        check_accumulation_and_unused_parameters,
        check_overflow_without_a_scaler,
        check_other_gradients,
        check_subgroup,
        check_named_calls,
        check_distributed_optimizers,
        check_byteps_wrapper,
        check_server_optimizer,
        check_two_models_resume,
        check_refusals,
        check_disagreement,
        check_lost_peer,
    ):
        check(rank)


def test_compression(new_job):
    new_job().start(every_check, workers=WORKERS, env={"GLOO_SOCKET_IFNAME": "lo"}).wait({"worker1": -signal.SIGKILL})
