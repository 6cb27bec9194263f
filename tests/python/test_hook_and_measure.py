"""The DDP hook and the three-way measurement, in one job whose process group is Gloo."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import interrupt_after, wait_until
from test_horovod import Network, sgd, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
from gradwire.bench import Timing
from gradwire.torch import Compression, HookState, Measurement, allreduce_hook, measure_ddp


def check_hook(rank):
    def weights(state):
        model = DistributedDataParallel(Network(seed=rank), find_unused_parameters=True, bucket_cap_mb=0.001)
        if state is not None:
            model.register_comm_hook(state, allreduce_hook)
        return train(model, sgd(model.parameters()), [rank])

    expected = weights(None)
    assert_close(weights(HookState()), expected)
    assert_close(weights(HookState(compression=Compression.fp16)), expected, atol=2e-3, rtol=0)


def check_rebuilt_buckets_and_join(rank):
    sizes = []

    def recording_hook(state, bucket):
        sizes.append(bucket.buffer().numel())
        return allreduce_hook(state, bucket)

    def weights(hooked):
        torch.manual_seed(rank)
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(100, 100) for _ in range(3))), bucket_cap_mb=0.01)
        if hooked:
            model.register_comm_hook(HookState(), recording_hook)
        optimizer = sgd(model.parameters())
        with model.join():
            for _ in range(3 + rank):
                optimizer.zero_grad()
                model(torch.randn(4, 100)).square().mean().backward()
                optimizer.step()
        return model.state_dict()

    assert_close(weights(True), weights(False))
    assert sizes[0] > sizes[-1]


def check_measurement(rank):
    model, copies = nn.Linear(4, 1), []

    def make_step(wrapped):
        copies.append(wrapped)
        optimizer = sgd(wrapped.parameters())

        def step():
            optimizer.zero_grad()
            wrapped(torch.full((1, 4), rank + 1.0)).sum().backward()
            optimizer.step()
            time.sleep(0.02 * rank)

        return step

    measured = measure_ddp(model, make_step, rounds=2, steps=2)
    for timing in (measured.gloo, measured.gradwire, measured.no_exchange):
        assert timing.samples == 4 and timing.lower_quartile >= 0.02
    gloo, ours, alone = (wrapped.module.weight for wrapped in copies)
    assert_close(ours, gloo)
    assert not torch.allclose(alone, gloo) and model.weight.grad is None
    with pytest.raises(gw.ArgumentError, match="must return a function"):
        measure_ddp(model, lambda wrapped: None)


def check_interrupt_and_loss(rank):
    models = [DistributedDataParallel(nn.Linear(4, 1)) for _ in range(2)]
    for model in models:
        model.register_comm_hook(HookState(), allreduce_hook)
    if rank == 1:
        wait_until(Path("interrupted").exists, "rank 0's Ctrl-C")
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.3)
        models[0](torch.ones(4)).sum().backward()
    Path("interrupted").touch()
    with pytest.raises(RuntimeError, match="PeerLostError"):
        models[1](torch.ones(4)).sum().backward()


def beside_gloo():
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    for check in (check_hook, check_rebuilt_buckets_and_join, check_measurement, check_interrupt_and_loss):
        check(rank)


def test_beside_gloo(new_job):
    new_job().start(beside_gloo, env={"GLOO_SOCKET_IFNAME": "lo"}).wait({"worker1": -signal.SIGKILL})


@pytest.mark.parametrize(
    ("medians", "verdict"),
    [((200, 120, 100), "removes 80%"), ((200, 250, 100), "does not help"), ((101, 100, 100), "within the noise")],
)
def test_the_verdict(medians, verdict):
    assert verdict in str(Measurement(*(Timing(0, median - 1, median, median + 1, 9) for median in medians)))
