"""The store's calls, on CUDA tensors."""

import gc
import threading
import time

import numpy as np
import pytest
import torch
from devices import RAMP, STAND_IN_ONLY, ZEROS, open_device
from harness import in_thread
from torch.testing import assert_close

import gradwire as gw
from gradwire._binding import pinned

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_any_layout_makes_the_round_trip(cuda, local, dtype):
    grid = torch.arange(12).reshape(3, 4).to(dtype)
    for key, cut in enumerate([lambda t: t, lambda t: t.T, lambda t: t[:, ::2], lambda t: t[1, 1], lambda t: t[:0]]):
        local.init(key, cut(cuda.tensor(grid)))
        assert_close(local.pull(key, cut(torch.zeros_like(grid))), cut(grid))
        outs = [cut(cuda.tensor(torch.zeros_like(grid))) for _ in range(3)]
        local.pushpull(key, [cut(cuda.tensor(grid)), cut(grid)], outs)
        for out in outs:
            assert_close(out.cpu(), 2 * cut(grid))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_and_rows_make_the_round_trip(cuda, local, dtype):
    grid, ids = RAMP[:12].reshape(4, 3), cuda.tensor(torch.tensor([3, 9, 1, 9, 3], dtype=dtype))[::2]
    local.init("grid", grid)
    local.row_sparse_push_async("grid", ids, cuda.tensor(grid[:3].T.contiguous()).T)
    expected = torch.stack([grid[0] + grid[2], grid[1], grid[0] + grid[2]])
    assert_close(local.row_sparse_pull("grid", ids, cuda.tensor(torch.zeros(3, 3))).cpu(), expected)
    assert_close(torch.from_numpy(local.row_sparse_pull("grid", ids)), expected)
    with pytest.raises(gw.ArgumentError, match="grid"):
        local.row_sparse_pull("grid", cuda.tensor(torch.tensor([4], dtype=dtype)))


def test_an_async_call_follows_its_producer_without_blocking_the_host(cuda, kv):
    value, produced = cuda.tensor(ZEROS), cuda.tensor(3 * RAMP)
    with torch.cuda.stream(torch.cuda.Stream()), cuda.stalled():
        value.copy_(produced)
        handle = kv.push_async("a", value)
        assert not handle.done()
        with pytest.raises(gw.TimeoutError):
            handle.wait(0.1)
    assert_close(kv.pull("a", ZEROS.clone()), 3 * RAMP)


@pytest.mark.parametrize("way", ["wait", "done", "barrier", "fetch_barrier"])
def test_the_consumer_follows_the_copy_back(cuda, kv, way):
    out = cuda.tensor(ZEROS)
    handle = kv.pull_async("a", out)
    kv.pull("b")  # Settles the first pull while another stream is current.
    with torch.cuda.stream(torch.cuda.Stream()):
        getattr(handle if way in ("wait", "done") else kv, way)()
        assert_close(out.cpu(), RAMP)


def test_an_output_is_not_written_while_earlier_kernels_use_it(cuda, kv):
    out, earlier = cuda.tensor(ZEROS), cuda.tensor(RAMP + 1)
    with cuda.stalled():
        earlier.copy_(out)
        kv.pull("a", out)
        threading.Event().wait(0.1)  # Time for a copy that does not wait to land.
    assert_close([earlier.cpu(), out.cpu()], [ZEROS, RAMP])


def test_cpu_calls_and_barriers_keep_their_place(cuda, run_threads):
    def work(create):
        torch.cuda.set_device(cuda.device)
        kv = create()
        values = [(create.rank + 1) * RAMP + i for i in range(4)]
        if create.rank == 1:
            for value in values:
                kv.allreduce(value)
            kv.barrier()
            return values
        values[::2] = map(cuda.tensor, values[::2])
        with cuda.stalled():
            for value in values:
                kv.allreduce_async(value)
        kv.barrier()
        return [value.cpu() for value in values]

    assert_close(run_threads(work), [[3 * RAMP + 2 * i for i in range(4)]] * 2)


def test_the_exchange_goes_on_while_the_caller_makes_no_call(cuda, run_threads):
    answered = threading.Event()

    def work(create):
        torch.cuda.set_device(cuda.device)
        kv = create()
        if create.rank == 1:
            assert_close(kv.allreduce(RAMP.clone()), 2 * RAMP)
            return answered.set()
        value = cuda.tensor(RAMP)
        with cuda.stalled():
            handle = kv.allreduce_async(value)
        assert answered.wait(60)
        assert_close(handle.wait().cpu(), 2 * RAMP)

    run_threads(work)


def test_settings_and_steps_come_after_a_held_push(cuda, kv, tmp_path):
    kv.set_optimizer(gw.optim.SGD(1))
    gradient = cuda.tensor(RAMP)
    with cuda.stalled():
        kv.push_async("a", gradient)
    kv.set_learning_rate(100)
    assert_close(kv.pull("a", RAMP.clone()), ZEROS)
    with cuda.stalled():
        kv.push_async("a", gradient)
    kv.save(tmp_path / "saved")
    kv.load(tmp_path / "saved")
    assert_close(kv.pull("a", RAMP.clone()), -100 * RAMP)


def test_close_delivers_a_held_push(cuda, run_threads):
    def work(create):
        torch.cuda.set_device(cuda.device)
        kv, value = create(), cuda.tensor(RAMP)
        kv.init("w", ZEROS)
        if create.rank == 0:
            return kv.pushpull("w", RAMP.clone())
        with cuda.stalled():
            kv.push_async("w", value)
        kv.close()

    assert_close(run_threads(work)[0], 2 * RAMP)


def test_a_refusal_of_a_held_call_is_raised_once_and_loses_nothing(cuda, kv):
    value = cuda.tensor(2 * RAMP)
    with cuda.stalled():
        refused = kv.push_async("nobody", value)
        kv.push_async("a", value)
    with pytest.raises(gw.ArgumentError, match="nobody"):
        refused.wait()
    with pytest.raises(gw.ArgumentError, match="broadcast view"):
        kv.pull("a", value[:1].expand(6000))
    kv.barrier()
    assert_close(kv.pull("a", ZEROS.clone()), 2 * RAMP)


def test_a_result_is_no_change_to_autograd_as_on_the_cpu(cuda, kv):
    for out in (ZEROS.clone(), cuda.tensor(ZEROS)):
        version = out._version
        kv.pull("a", out)
        assert out._version == version


def test_a_dropped_input_keeps_its_memory_until_it_is_copied(cuda, kv):
    busy, other = cuda.tensor(ZEROS), cuda.tensor(-RAMP)
    with torch.cuda.stream(torch.cuda.Stream()), cuda.stalled():
        kv.push_async("b", busy)  # Holds up the stream of the downloads.
        with torch.cuda.stream(torch.cuda.default_stream()):
            kv.push_async("a", cuda.tensor(2 * RAMP))
            successors = [torch.empty_like(other).copy_(other) for _ in range(8)]
            assert_close(successors[-1].cpu(), -RAMP)
    assert_close(kv.pull("a", ZEROS.clone()), 2 * RAMP)


def test_only_the_device_of_the_tensor_gets_a_context(cuda, kv):
    value = cuda.tensor(RAMP)
    with cuda.stalled():
        handle = kv.pushpull_async("a", value)
    handle.wait()
    # A new thread's current device is the first, as in a program that never sets one.
    in_thread(kv.pushpull, "a", value).result(60)
    in_thread(kv.barrier).result(60)
    assert_close(value.cpu(), RAMP)
    cuda.check()


def test_a_stream_that_does_not_complete_times_the_call_out_and_tells_the_peers(cuda, run_threads):
    def work(create):
        torch.cuda.set_device(cuda.device)
        kv, value = create(), cuda.tensor(RAMP)
        if create.rank == 1:
            with pytest.raises(gw.Error, match="kernel that never ends"):
                kv.allreduce(RAMP.clone())
            return
        gw._binding.abi.library().gw_set_timeout(kv._customer.handle, 0.3)
        with cuda.stalled(), pytest.raises(gw.TimeoutError, match=f"after 0.3 s.* on {cuda.device}"):
            kv.allreduce(value)

    run_threads(work)


def fail_beside_a_held_stream():
    cuda, kv = open_device(), gw.create("local")
    value = cuda.tensor(RAMP)
    with pytest.raises(RuntimeError, match="not supported"):
        torch.cuda._sleep(1)  # The stand-in's own promise: a kernel fails, and is counted.
    assert cuda.launches() == 1
    cuda.hold()
    kv.allreduce_async(value)
    raise ValueError("the program's own failure")


@STAND_IN_ONLY
def test_a_program_that_fails_does_not_wait_for_its_streams(new_job):
    job = new_job().start(fail_beside_a_held_stream, workers=1, env={"GRADWIRE_TIMEOUT": "1000"})
    assert "the program's own failure" in job.wait(expect={"worker0": 1}).log("worker0")


def test_pinned_memory_follows_what_is_in_flight_and_not_the_number_of_sizes(cuda, local):
    memory = torch.empty(8 * MIB, dtype=torch.uint8, device=cuda.device)
    gc.collect()  # The tracebacks of earlier tests hold the buffers of their refused calls.
    before = cuda.pinned_bytes()
    # Each call is 8 MiB of buffers, in parts of its own power of two. The parts have 511 sizes in all.
    for count in (2**power for power in range(9)):
        parts = [part[index:] for index, part in enumerate(memory.chunk(count))]
        local.init([f"{count}.{index}" for index in range(count)], parts)
    local.init("last", memory)
    assert cuda.pinned_bytes() - before <= 16 * MIB + 2 * 8 * MIB


def test_a_large_call_that_is_not_repeated_gives_its_pinned_memory_back(cuda, kv, monkeypatch):
    monkeypatch.setattr(pinned, "PERIOD_SECONDS", 0.05)
    small = cuda.tensor(RAMP)
    kv.allreduce(torch.empty(64 * MIB, dtype=torch.uint8, device=cuda.device))
    torch.cuda.synchronize()
    assert cuda.pinned_bytes() >= 64 * MIB
    for _ in range(3):
        time.sleep(0.06)
        kv.push("a", small)
    assert cuda.pinned_bytes() <= 17 * MIB


@STAND_IN_ONLY
def test_pinned_buffers_are_reused_but_only_after_their_copies(cuda, kv):
    first, second = cuda.tensor(ZEROS), cuda.tensor(ZEROS)
    with cuda.stalled():
        kv.pull("a", first)
        kv.pull("b", second)
    assert_close([first.cpu(), second.cpu()], [RAMP, -RAMP])
    pins = cuda.pins()
    for _ in range(20):
        kv.pushpull("a", first).cpu()
        with pytest.raises(gw.ArgumentError, match="nobody"):
            kv.pull("nobody", first)
    assert cuda.pins() == pins


@STAND_IN_ONLY
def test_a_device_fault_fails_the_store_instead_of_skipping_a_call(cuda, kv):
    value = cuda.tensor(RAMP)
    with cuda.stalled():
        handle = kv.push_async("a", value)
        with cuda.pretending("faulted"), pytest.raises(gw.Error, match="illegal memory access"):
            handle.wait()
    with pytest.raises(gw.Error, match="illegal memory access"):
        kv.push("a", np.zeros(6000, np.float32))


@STAND_IN_ONLY
def test_a_call_during_graph_capture_is_refused(cuda, kv):
    value = cuda.tensor(2 * RAMP)
    with cuda.pretending("capturing"), pytest.raises(gw.ArgumentError, match="outside the graph"):
        kv.push("a", value)
    assert_close(kv.pull("a", value).cpu(), RAMP)
