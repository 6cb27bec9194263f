"""Calls that share memory, barriers and Ctrl-C. Importing torch is slow, so one job makes all the checks."""

import asyncio
import functools
import itertools
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import gradwire.torch as hvd

turns = itertools.count()
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
all_reduce = functools.partial(dist.all_reduce, async_op=True)


def stagger(rank):
    """Leaves rank 0's next calls pending together. Rank 1 cannot wait for them, since one may block."""
    dist.barrier()
    time.sleep(0.05 * rank)


def rank_0_alone(rank, body):
    done = Path(f"turn{next(turns)}")
    if rank == 0:
        try:
            return body()
        finally:
            done.touch()
    wait_until(done.exists, "rank 0")
    return None


def check_two_calls_on_one_tensor(rank):
    """A transposed view goes through a copy, so each pair of views takes another path."""
    for rows in (2, 40_000):
        for first, second in itertools.product((torch.Tensor.detach, torch.Tensor.t), repeat=2):
            tensor = torch.full((rows, 2), rank + 1.0)
            stagger(rank)
            works = [all_reduce(first(tensor)), all_reduce(second(tensor))]
            for work in reversed(works):
                work.wait()
            assert tensor.unique().tolist() == [6], (rows, first, second)


def check_other_kinds(rank):
    doubling = dist._make_nccl_premul_sum(2.0)
    for view in (torch.Tensor.detach, torch.Tensor.t):
        tensor, gathered = view(torch.full((2, 2), rank + 1.0)), torch.zeros(4, 2)
        stagger(rank)
        works = [all_reduce(tensor), all_gather_single(gathered, tensor, async_op=True)]
        works.append(dist.broadcast(tensor[0], 1, async_op=True))
        works.append(dist.group.WORLD.allreduce_coalesced([tensor[0], tensor[1]]))
        works.append(all_reduce(tensor, doubling))
        works.append(dist.all_to_all_single(gathered, gathered, async_op=True))
        dist.all_reduce(tensor)
        for work in works:
            work.wait()
        assert (tensor.unique().tolist(), gathered.unique().tolist()) == ([48], [3])
    sparse = torch.full((2,), rank + 1.0).to_sparse()
    stagger(rank)
    for work in [all_reduce(sparse), all_reduce(sparse)]:
        work.wait()
    assert sparse.to_dense().tolist() == [6, 6]
    with pytest.raises(gw.ArgumentError, match="share memory"):
        dist.group.WORLD.allreduce_coalesced([gathered, gathered[1:]])


def check_a_pending_receive(rank):
    for tensor in (torch.zeros(2, 2), torch.zeros(2, 2).T):

        def receive(tensor=tensor):
            work = dist.irecv(tensor, 1)
            with pytest.raises(gw.ArgumentError, match="shares memory with an earlier recv"):
                all_reduce(tensor)
            return work

        if work := rank_0_alone(rank, receive):
            work.wait()
            assert tensor.unique().tolist() == [1]
        else:
            dist.send(torch.ones(2, 2), 0)


def check_horovod(rank):
    for options, expected in (({}, 6), ({"prescale_factor": 2}, 24), ({"postscale_factor": 2}, 24)):
        tensor = torch.full((3,), rank + 1.0)
        stagger(rank)
        before = hvd.allgather_async(tensor)
        handles = [hvd.allreduce_async_(tensor, op=hvd.Sum, **options) for _ in range(2)]
        after = hvd.broadcast_async(tensor, 0)
        assert [hvd.synchronize(handle).unique().tolist() for handle in (after, *handles)] == [[expected]] * 3
        assert hvd.synchronize(before).unique().tolist() == [1, 2]
    for tied in (torch.full((2, 2), rank), torch.full((2, 2), rank).T):
        stagger(rank)
        for handle in [hvd.broadcast_async_(tied, 1, name) for name in ("encoder", "decoder")]:
            hvd.synchronize(handle)
        assert tied.unique().tolist() == [1]


def check_the_store(rank):
    with gw.create("dist_sync") as kv:
        for view in (np.asarray, np.transpose, np.flip):
            value = np.full((2, 2), rank + 1.0)
            stagger(rank)
            handle = kv.allreduce_async(view(value))
            kv.allreduce(value)
            handle.wait()
            assert np.all(value == 6)
        # Columns span the same addresses but share none, so their calls may come in any order.
        stagger(rank)
        for handle in [kv.allreduce_async(value[:, column], name=str(column)) for column in (rank, 1 - rank)]:
            handle.wait()
        assert np.all(value == 12)


def check_barriers(rank):
    finishers = (lambda work: work.wait(), lambda work: work.get_future().wait())
    for finish, timeout in itertools.product(finishers, (None, timedelta(seconds=60))):
        sparse, transposed = torch.ones(50_000).to_sparse(), torch.ones(2, 3).T
        stagger(rank)
        work = all_reduce(sparse)
        finish(dist.group.WORLD.barrier(timeout=timeout))
        assert work.is_completed() and sparse.values().unique().tolist() == [2]
        stagger(rank)
        all_reduce(transposed)
        finish(dist.group.WORLD.barrier(timeout=timeout))
        assert transposed.unique().tolist() == [2]


def check_a_sparse_calls_own_timeout(rank):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.2)

    def call():
        with pytest.raises(gw.TimeoutError, match="within its timeout"):
            group.allreduce([torch.ones(2).to_sparse()], options).wait(timedelta(seconds=20))

    rank_0_alone(rank, call)


def press(*delays):
    for delay in delays:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()


def new_loss():
    """Its backward pass presses Ctrl-C."""
    model = DistributedDataParallel(nn.Linear(4, 4), process_group=dist.new_group(timeout=timedelta(seconds=20)))
    model.module.bias.register_hook(lambda _: press(0.3))
    loss = model(torch.ones(1, 4)).sum()
    loss.model = model
    return loss


def ends_soon(wait, *expected):
    """The cancelled exchange's error may come first, and then the interrupt lands on its way out."""
    began = time.monotonic()
    with pytest.raises(expected):
        try:
            wait()
        finally:
            time.sleep(0.01)
    assert time.monotonic() - began < 10


def in_an_event_loop(loss):
    async def cell():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ends_soon(loss.backward, KeyboardInterrupt)
        os.kill(os.getpid(), signal.SIGUSR1)
        await asyncio.wait_for(heard.wait(), 20)

    asyncio.run(cell())


def under_asyncio_run(loss):
    async def main():
        loss.backward()

    ends_soon(lambda: asyncio.run(main()), KeyboardInterrupt, RuntimeError)


def with_a_handler_that_exits(loss):
    signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
    ends_soon(loss.backward, SystemExit)


def with_a_handler_that_cannot_run(loss):
    signal.signal(signal.SIGINT, lambda *_: None)
    future = all_reduce(torch.ones(1), group=loss.model.process_group).get_future()
    press(0.1, 1.5)
    ends_soon(future.wait, RuntimeError)


def check_ctrl_c(rank):
    for case in (in_an_event_loop, under_asyncio_run, with_a_handler_that_exits, with_a_handler_that_cannot_run):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank_0_alone(rank, functools.partial(case, new_loss()))
    assert signal.set_wakeup_fd(-1) == -1


def check_a_handler_that_goes_on(rank):
    """Rank 1 begins only once rank 0's handler has run."""
    signal.signal(signal.SIGINT, lambda *_: Path(f"handled{rank}").touch())
    loss = new_loss()
    if rank == 1:
        wait_until(Path("handled0").exists, "rank 0's handler", 30)
        time.sleep(0.3)
    loss.backward()
    assert loss.model.module.bias.grad.tolist() == [1] * 4
    wait_until(Path(f"handled{rank}").exists, "the handler")


def every_check():
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group("gradwire", init_method=f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    hvd.init()
    for check in (
        check_two_calls_on_one_tensor,
        check_other_kinds,
        check_a_pending_receive,
        check_horovod,
        check_the_store,
        check_barriers,
        check_a_sparse_calls_own_timeout,
        check_ctrl_c,
        check_a_handler_that_goes_on,
    ):
        check(rank)
    dist.barrier()


def test_order_barriers_and_interrupts(run_workers):
    run_workers(every_check)
