"""The torch.distributed backend, against Gloo. Importing torch is slow, so each job makes many checks."""

import os
import re
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import interrupt_after, wait_until
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
Op = dist.ReduceOp
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def launch(workers, servers=0):
    return [sys.executable, "-m", "gradwire", "launch", "-n", str(workers), "-s", str(servers), "--"]


def torchrun(workers):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={workers}", "--no-python"]


def init_without_launcher():
    rank, size = int(os.environ["GRADWIRE_RANK"]), int(os.environ["GRADWIRE_NUM_WORKERS"])
    dist.init_process_group("gradwire", init_method=f"file://{Path.cwd()}/store", rank=rank, world_size=size)
    return rank


def network():
    return nn.Sequential(nn.Linear(16, 300), nn.BatchNorm1d(300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 4))


def train(group, steps=4, hook=None, **options):
    # Each rank starts from its own weights, so the first broadcast matters.
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(network().double(), process_group=group, **{"bucket_cap_mb": 0.1, **options})
    if hook is not None:
        model.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with model.join(enable=steps != 4):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 16).double()).square().mean().backward()
            optimizer.step()
    return model.module.state_dict()


def check_training(ours, gloo):
    uneven = {"steps": 1 + dist.get_rank() % 2}
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, uneven):
        assert_close(train(ours, **options), train(gloo, **options))


def check_collectives(ours, gloo):
    rank, size = dist.get_rank(ours), dist.get_world_size(ours)
    last = dist.get_global_rank(ours, size - 1)
    for dtype in FLOATS + INTEGERS:
        for shape in ((), (0,), (5, 3), (70_001,)):
            everyone = torch.randint(0, 5, (size, *shape), generator=torch.Generator().manual_seed(1)).to(dtype)
            mine = everyone[rank]
            ops = [Op.SUM, Op.MIN, Op.MAX, Op.PRODUCT] + ([Op.BAND, Op.BOR, Op.BXOR] if dtype in INTEGERS else [])
            for op in ops:
                actual, expected = mine.clone(), mine.clone()
                dist.all_reduce(actual, op, ours)
                dist.all_reduce(expected, op, gloo)
                assert torch.equal(actual, expected), (dtype, shape, op)
            received = mine.clone()
            dist.broadcast(received, last, ours)
            assert torch.equal(received, everyone[-1])
            listed, stacked = [torch.empty_like(mine) for _ in range(size)], torch.empty_like(everyone)
            dist.all_gather(listed, mine, ours)
            all_gather_single(stacked, mine, ours, async_op=True).wait()
            assert torch.equal(torch.stack(listed), everyone) and torch.equal(stacked, everyone)

    transposed = torch.arange(6.0).reshape(2, 3).T * (rank + 1)
    future = dist.all_reduce(transposed, Op.AVG, ours, async_op=True).get_future()
    assert_close(future.wait()[0], torch.arange(6.0).reshape(2, 3).T * (size + 1) / 2)
    assert ours.allreduce(torch.tensor(rank), Op.MAX).result() == [size - 1]
    for dtype in (torch.complex64, torch.uint16, torch.bool):
        gathered = torch.empty(size, dtype=dtype)
        all_gather_single(gathered, torch.tensor([rank]).to(dtype), ours)
        assert gathered.tolist() == torch.arange(size).to(dtype).tolist()
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": rank}, ours)
    assert objects == [{"rank": member} for member in range(size)]
    dist.barrier(ours)
    dist.barrier(ours, async_op=True).wait()


def check_subgroups():
    size = dist.get_world_size()
    memberships = [[0, size - 1], [size - 1], list(range(size)), [0, size - 1]]
    groups = [dist.new_group(ranks, backend="gradwire") for ranks in memberships]
    for ranks, group in zip(memberships, groups, strict=True):
        if dist.get_rank() in ranks:
            total = torch.tensor(10 ** dist.get_rank())
            dist.all_reduce(total, group=group)
            assert total == sum(10**rank for rank in ranks)
            dist.destroy_process_group(group)


def stock_script():
    dist.init_process_group("gradwire")
    assert dist.get_backend() == "gradwire"
    gloo = dist.new_group(backend="gloo")
    check_collectives(dist.group.WORLD, gloo)
    check_training(None, gloo)
    check_subgroups()
    weights = train(None)["0.weight"]
    dist.destroy_process_group()
    return weights.tolist()


@pytest.mark.parametrize(
    ("launcher", "workers", "transport_setting"),
    [(launch(3), 3, "auto"), (launch(2, servers=1), 2, "tcp"), (torchrun(2), 2, "auto")],
    ids=["launch", "launch-tcp-server", "torchrun"],
)
def test_a_stock_script_matches_gloo(new_job, launcher, workers, transport_setting):
    job = new_job()
    job.spawn("launcher", launcher + job.command(stock_script), {"GRADWIRE_TRANSPORT": transport_setting})
    job.wait()
    assert all(job.result(rank) == job.result(0) for rank in range(workers))


def beside_gloo_and_again():
    named_job = os.environ["GRADWIRE_RENDEZVOUS"]
    # One store for every round, as under torchrun, so that each sees what the last left in it.
    rank = int(os.environ["GRADWIRE_RANK"])
    store = dist.FileStore("store", 3)
    for rendezvous in (named_job, ""):
        os.environ["GRADWIRE_RENDEZVOUS"] = rendezvous
        dist.init_process_group("gloo", store=dist.PrefixStore(rendezvous, store), rank=rank, world_size=3)
        assert_close(train(dist.new_group(backend="gradwire")), train(None))
        check_subgroups()
        dist.barrier()
        dist.destroy_process_group()
        for _ in range(3):
            dist.init_process_group("gradwire", store=store, rank=rank, world_size=3)
            check_subgroups()
            dist.destroy_process_group()
        os.environ.pop("GRADWIRE_TOKEN", None)


def test_groups_beside_gloo_and_after_destroy(run_workers):
    run_workers(beside_gloo_and_again, workers=3)


def check_overlap():
    """The first layer's gradient is held back until the last layer's has been exchanged."""
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=0.5)
    exchanged, seen_early = threading.Event(), []

    def exchange(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: (exchanged.set(), done.value()[0])[1])

    model.register_comm_hook(None, exchange)
    model(torch.ones(2, 600)).sum().backward()  # The first step has one bucket.
    exchanged.clear()
    model.module[0].weight.register_hook(lambda _: seen_early.append(exchanged.wait(60)))
    model(torch.ones(2, 600)).sum().backward()
    assert seen_early == [True]


def check_refusals(rank):
    tensor = torch.ones(2)
    for call, message in (
        (lambda: dist.all_reduce(tensor.to_sparse(), Op.MAX), "sparse"),
        (lambda: dist.all_reduce(tensor.to("meta")), "meta"),
        (lambda: dist.all_reduce(tensor.to(torch.uint16)), "uint16"),
        (lambda: dist.all_reduce(tensor, Op.BAND), "float32"),
        (lambda: dist.all_gather([tensor], tensor), "2 output tensors"),
        (lambda: all_gather_single(torch.ones(3), tensor), "2 x 2"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            call()

    with pytest.raises(gw.MismatchError):
        dist.all_reduce(torch.ones(2 + rank))
    work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    with pytest.raises(gw.MismatchError):
        work.wait()
    dist.barrier()


def check_timeouts(rank):
    hasty = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(gw.TimeoutError):
            dist.all_reduce(torch.ones(1), group=hasty)
        work = dist.barrier(async_op=True)
        with pytest.raises(gw.TimeoutError):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
        Path("timed-out").touch()
        work.wait()
    else:
        wait_until(Path("timed-out").exists, "rank 0")
        dist.barrier()


def check_forking_loader():
    work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
    future = work.get_future()
    loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1, multiprocessing_context="fork")
    assert [batch.sum().item() for _ in range(2) for batch in loader] == [6, 22] * 2
    assert torch.equal(future.wait()[0], torch.full((1 << 20,), 2.0))


def behaviours():
    rank = init_without_launcher()
    dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    assert "gradwire-futures" not in [thread.name for thread in threading.enumerate()]
    check_overlap()
    check_refusals(rank)
    check_timeouts(rank)
    check_forking_loader()

    # PowerSGD waits for one collective inside another's callback.
    def power_sgd(group):
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        return train(group, hook=(state, powerSGD_hook.powerSGD_hook), bucket_cap_mb=25)

    assert_close(power_sgd(dist.group.WORLD), power_sgd(dist.new_group(backend="gloo")))

    with gw.create("dist_sync") as kv:
        assert (kv.customer_id, kv.allreduce(torch.tensor(1))) == (0, 2)
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future()  # Still pending at exit.
        Path("leaving").touch()
    wait_until(Path("leaving").exists, "rank 0")


def test_overlap_refusals_timeouts_and_hooks(run_workers):
    run_workers(behaviours)


def lonely_backward(how):
    """Rank 1 never reaches its backward pass."""
    rank = init_without_launcher()
    model = DistributedDataParallel(nn.Linear(4, 4))
    loss = model(torch.ones(1, 4)).sum()
    if rank == 1:
        wait_until(Path("die").exists, "the word to die")
        os.kill(os.getpid(), signal.SIGKILL)
    model.module.bias.register_hook(lambda _: Path("die").touch() if how == "kill" else interrupt_after(1))
    loss.backward()


def test_a_killed_peer_is_an_exception_from_backward(new_job):
    job = new_job().start(lonely_backward, "kill").wait({"worker0": 1, "worker1": -signal.SIGKILL})
    assert re.search(r"RuntimeError: .*PeerLostError: .*(worker|rank) 1", job.log("worker0"))


def test_ctrl_c_ends_a_backward_that_waits(new_job):
    job = new_job().start(lonely_backward, "interrupt")
    # In older releases the cancelled exchange's error leaves backward first, and the interrupt lands on its way out.
    statuses = (-signal.SIGINT,) if torch.__version__ >= "2.16" else (-signal.SIGINT, 1)
    assert job.processes["worker0"].wait(80) in statuses, job.log("worker0")
    assert "KeyboardInterrupt" in job.log("worker0")
    assert job.processes["worker1"].poll() is None
