"""gradwire beside another backend in one group, and DistributedDataParallel's buckets in the arena."""

import os
import subprocess
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import is_in_arena
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import gradwire as gw

sys.path.append(str(Path(__file__).parents[1] / "python"))
import test_torch_collectives as calls

MIXED = "cpu:gradwire,cuda:gloo"
SWITCH = "DDP_DISABLE_COMM_MEM"


def launch(new_job, function, workers):
    job = new_job()
    job.spawn(
        "launcher", [sys.executable, "-m", "gradwire", "launch", "-n", str(workers), "--", *job.command(function)]
    )
    job.wait()


def train(group, after_step=lambda model: None, **options):
    """Returns the weights, and for each step whether each gradient, and so its bucket, was in the arena."""
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(16, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 4)).double()
    model = DistributedDataParallel(
        network, process_group=group, bucket_cap_mb=0.1, gradient_as_bucket_view=True, **options
    )
    optimizer, shared = torch.optim.SGD(model.parameters(), lr=0.05), set()
    data = torch.randn(3, 8, 16).double()
    for batch in data:
        optimizer.zero_grad(set_to_none=False)
        model(batch).square().mean().backward()
        after_step(model)
        optimizer.step()
        shared |= {is_in_arena(parameter.grad.data_ptr()) for parameter in model.parameters()}
    return network.state_dict(), shared


class Scribbling(Dataset):
    """In its forked workers, it overwrites the gradients."""

    def __init__(self, model):
        self.gradients = [parameter.grad for parameter in model.parameters()]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        seen = sum(gradient.sum() for gradient in self.gradients)
        for gradient in self.gradients:
            gradient.fill_(torch.nan)
        return seen


def scribble(model):
    data = Scribbling(model)
    expected = sum(gradient.sum() for gradient in data.gradients)
    for seen in DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork"):
        assert_close(seen, expected)


def check_buckets(group, gloo):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        (ours, shared), (expected, shared_by_gloo) = train(group, **options), train(gloo, **options)
        assert_close(ours, expected)
        assert (shared, shared_by_gloo) == ({True}, {False})
    expected = train(gloo)[0]
    assert_close(train(group, scribble)[0], expected)
    lazy, shared = train(group, lazy_bucket_allocation=True)
    assert_close(lazy, expected)
    assert shared == {False}
    assert SWITCH not in os.environ
    assert SWITCH not in subprocess.check_output("env", text=True)
    os.environ[SWITCH] = "1"
    assert train(group)[1] == {False}
    del os.environ[SWITCH]


def mixed_world():
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group(MIXED)
    rank, world = dist.get_rank(), dist.group.WORLD
    assert [world._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")] == ["gradwire", "gloo"]
    for async_op in (False, True):
        calls.check_reductions(rank, (5, 2), torch.float32, async_op)
        calls.check_moves(rank, (5, 2), torch.float64, async_op)
    for check in (calls.check_uneven_parts, calls.check_functional, calls.check_objects, calls.check_messages):
        check(rank)
    sparse = torch.eye(3)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1, 1, 1]
    with pytest.raises(gw.MismatchError):
        dist.all_reduce(torch.ones(rank + 1))
    dist.monitored_barrier(timeout=timedelta(seconds=60))

    gloo = dist.new_group(backend="gloo")
    for group in (None, dist.new_group(backend="gradwire")):
        check_buckets(group, gloo)
    assert world.name() == "gloo", "the default backend was not put back"

    # A subgroup is mixed too, and either order names the same devices.
    for group, on_cpu in ((dist.new_group(), "gradwire"), (dist.new_group(backend="cuda:gradwire,cpu:gloo"), "gloo")):
        assert group._get_backend(torch.device("cpu")).name() == on_cpu
        dist.all_reduce(total := torch.tensor(rank), group=group)
        assert total == 3
    brief = dist.new_group()
    dist.set_timeout(timedelta(seconds=0.2), brief)
    if rank == 0:
        with pytest.raises(gw.TimeoutError):
            dist.all_reduce(torch.ones(1), group=brief)
    dist.barrier()
    dist.destroy_process_group()


def test_a_mixed_world_and_buckets_in_the_arena(new_job):
    launch(new_job, mixed_world, calls.SIZE)


def beside_nccl():
    try:
        dist.init_process_group("cpu:gradwire,cuda:nccl")
    except (RuntimeError, ValueError) as refusal:
        # With no GPU, torch gets as far as NCCL and refuses that. Nothing of ours may stand in the way of another try.
        assert not torch.cuda.is_available() and not isinstance(refusal, gw.Error) and "nccl" in str(refusal).lower()
        dist.init_process_group("gradwire")
    dist.all_reduce(total := torch.ones(2))
    assert total.tolist() == [2, 2]
    assert train(None)[1] == {True}
    alone = dist.new_group(backend="gradwire")
    alone._enable_collectives_timing()
    assert alone._get_backend(torch.device("cpu")).name() == "gradwire"
    dist.destroy_process_group()


def test_the_spelling_with_nccl(new_job):
    launch(new_job, beside_nccl, 2)
