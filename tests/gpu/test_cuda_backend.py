"""The torch.distributed backend on CUDA tensors, in a group of one, where a test controls every stream."""

import contextlib
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from devices import RAMP, STAND_IN_ONLY, ZEROS
from harness import in_thread, wait_until
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def group(cuda, tmp_path):
    dist.init_process_group("gradwire", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_call_overlaps_with_its_producer_and_its_work_orders_the_stream(cuda, group):
    value, out, produced = cuda.tensor(ZEROS), cuda.tensor(ZEROS), cuda.tensor(RAMP)
    with cuda.stalled():
        value.copy_(produced)
        work, barrier = group._allgather_base(out, value), group.barrier()
        future = barrier.get_future()
        assert not work.is_completed()
        assert not future.done()
    in_thread(future.wait).result(60)
    work.wait()
    assert_close(out.cpu(), RAMP)


BARRIERS = {
    "blocking": lambda group: dist.barrier(),
    "async": lambda group: dist.barrier(async_op=True).wait(),
    "future": lambda group: dist.barrier(async_op=True).get_future().wait(),
    "timed": lambda group: group.barrier(timeout=timedelta(seconds=60)).wait(),
}


@pytest.mark.parametrize("kind", BARRIERS)
def test_a_barrier_delivers_earlier_results(cuda, group, kind):
    value, outs = cuda.tensor(RAMP), [cuda.tensor(ZEROS) for _ in range(8)]
    with cuda.stalled():
        for out in outs:
            group._allgather_base(out, value)
    with torch.cuda.stream(torch.cuda.Stream()):
        BARRIERS[kind](group)
        assert_close(outs[-1].cpu(), RAMP)


WAITS = {
    "work": lambda work: work.wait(),
    "future": lambda work: work.get_future().wait(),
    "callback": lambda work: work.get_future().then(lambda done: done.value()).wait(),
}


@pytest.mark.parametrize("way", WAITS)
def test_a_result_on_a_side_stream_does_not_wait_for_the_default_stream(cuda, group, way):
    value, out = cuda.tensor(RAMP), cuda.tensor(ZEROS)
    with cuda.stalled(), torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        with cuda.stalled():
            work = group._allgather_base(out, value)
            work.get_future()
        WAITS[way](work)
        assert_close(out.cpu(), RAMP)


@STAND_IN_ONLY
@pytest.mark.parametrize("way", WAITS)
@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_the_default_stream_does_not_wait_for_a_result_on_a_side_stream(cuda, group, way, layout):
    default = torch.cuda.default_stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        value, before = layout(cuda.tensor(RAMP)), cuda.operations(default)
        # A sparse call computes with operators, which block on the stand-in while their stream is held.
        with contextlib.nullcontext() if value.is_sparse else cuda.stalled():
            work = dist.all_reduce(value, async_op=True)
            work.get_future()
        WAITS[way](work)
        assert_close(value.cpu().to_dense(), RAMP)
    assert cuda.operations(default) == before


@pytest.mark.parametrize("way", ["work", "future"])
@pytest.mark.parametrize("whose", ["group", "call"])
def test_a_stream_that_does_not_complete_times_out(cuda, group, way, whose):
    value, options = cuda.tensor(RAMP), dist.AllreduceOptions()
    if whose == "group":
        group.set_timeout(timedelta(seconds=0.2))
    else:
        options.timeout = timedelta(seconds=0.2)
    # torch makes a RuntimeError of whatever fails a future.
    with cuda.stalled(), pytest.raises(gw.TimeoutError if way == "work" else RuntimeError, match=r"time.* 0\.2 s"):
        WAITS[way](group.allreduce([value], options))


def test_a_call_reads_the_result_of_an_earlier_one_that_nobody_awaited(cuda, group):
    first, second, third, busy = cuda.tensor(RAMP), cuda.tensor(ZEROS), cuda.tensor(ZEROS), cuda.tensor(ZEROS)
    with torch.cuda.stream(torch.cuda.Stream()), cuda.stalled():
        group._allgather_base(busy, RAMP).wait()  # Holds up the stream of the uploads.
        with torch.cuda.stream(torch.cuda.default_stream()):
            future = group._allgather_base(second, first).get_future()
            wait_until(future.done, "the first call to end")
            work = group._allgather_base(third, second)
            time.sleep(0.1)  # Time for a download that does not wait to land.
    work.wait()
    assert_close(third.cpu(), RAMP)


def test_ctrl_c_fails_the_future_of_a_call_that_waits_for_its_stream(cuda, group):
    value = cuda.tensor(RAMP)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with cuda.stalled():
        future = dist.all_reduce(value, async_op=True).get_future()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(RuntimeError, match="cancelled"):
            future.wait()
