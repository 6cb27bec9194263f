"""CUDA tensors. Most tests run twice: on a GPU, and on a fake that makes a missing wait give a wrong answer."""

import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import in_thread
from test_cuda_devices import DEVICE, FakeGpu, RealGpu
from torch.testing import assert_close

import gradwire as gw
from gradwire import _cuda

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
RAMP = torch.arange(6000.0)
ZEROS = torch.zeros(6000)


@pytest.fixture
def fake(monkeypatch):
    _cuda._device.cache_clear()
    device = FakeGpu(monkeypatch)
    yield device
    _cuda._device.cache_clear()
    device.close()


@pytest.fixture(params=["fake", pytest.param("real", marks=[pytest.mark.gpu, NEEDS_GPU])])
def cuda(request):
    return request.getfixturevalue("fake") if request.param == "fake" else RealGpu()


@pytest.fixture
def kv(local):
    local.init(["a", "b"], [RAMP, -RAMP])
    return local


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_any_layout_makes_the_round_trip(cuda, local, dtype):
    grid = torch.arange(12).reshape(3, 4).to(dtype)
    for key, cut in enumerate([lambda t: t, lambda t: t.T, lambda t: t[:, ::2], lambda t: t[1, 1], lambda t: t[:0]]):
        local.init(key, cut(cuda.tensor(grid)))
        assert_close(local.pull(key, cut(torch.zeros_like(grid))), cut(grid))
        outs = [cut(cuda.tensor(torch.zeros_like(grid))) for _ in range(3)]
        local.pushpull(key, [cut(cuda.tensor(grid)), cut(grid)], outs)
        for out in outs:
            assert_close(cuda.read(out), 2 * cut(grid))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_and_rows_make_the_round_trip(cuda, local, dtype):
    grid, ids = RAMP[:12].reshape(4, 3), cuda.tensor(torch.tensor([3, 9, 1, 9, 3], dtype=dtype))[::2]
    local.init("grid", grid)
    local.row_sparse_push_async("grid", ids, cuda.tensor(grid[:3].T.contiguous()).T)
    expected = torch.stack([grid[0] + grid[2], grid[1], grid[0] + grid[2]])
    assert_close(cuda.read(local.row_sparse_pull("grid", ids, cuda.tensor(torch.zeros(3, 3)))), expected)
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
        assert_close(cuda.read(out), RAMP)


def test_an_output_is_not_written_while_earlier_kernels_use_it(cuda, kv):
    out, earlier = cuda.tensor(ZEROS), cuda.tensor(RAMP + 1)
    with cuda.stalled():
        earlier.copy_(out)
        kv.pull("a", out)
        threading.Event().wait(0.1)  # Time for a copy that does not wait to land.
    assert_close([cuda.read(earlier), cuda.read(out)], [ZEROS, RAMP])


def test_cpu_calls_and_barriers_keep_their_place(cuda, run_threads):
    def work(create):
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
        return [cuda.read(value) if value.is_cuda else value for value in values]

    assert_close(run_threads(work), [[3 * RAMP + 2 * i for i in range(4)]] * 2)


def test_the_exchange_goes_on_while_the_caller_makes_no_call(cuda, run_threads):
    answered = threading.Event()

    def work(create):
        kv = create()
        if create.rank == 1:
            assert_close(kv.allreduce(RAMP.clone()), 2 * RAMP)
            return answered.set()
        value = cuda.tensor(RAMP)
        with cuda.stalled():
            handle = kv.allreduce_async(value)
        assert answered.wait(60)
        assert_close(cuda.read(handle.wait()), 2 * RAMP)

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


def test_pinned_buffers_are_reused_but_only_after_their_copies(fake, kv):
    first, second = fake.tensor(ZEROS), fake.tensor(ZEROS)
    with fake.stalled():
        kv.pull("a", first)
        kv.pull("b", second)
    assert_close([fake.read(first), fake.read(second)], [RAMP, -RAMP])
    for _ in range(5):
        fake.read(kv.pushpull("a", first))
    assert len(fake.pinned) == 2


def test_a_device_fault_fails_the_store_instead_of_skipping_a_call(fake, kv, monkeypatch):
    def fault(staging):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(_cuda.Staging, "await_downloads", fault)
    with fake.stalled(), pytest.raises(gw.Error, match="illegal memory access"):
        kv.push("a", fake.tensor(RAMP))
    with pytest.raises(gw.Error, match="illegal memory access"):
        kv.push("a", np.zeros(6000, np.float32))


def test_the_backend_overlaps_and_its_work_orders_the_stream(cuda, tmp_path):
    import gradwire.torch  # noqa: F401

    dist.init_process_group("gradwire", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group, value, out, produced = dist.group.WORLD, cuda.tensor(ZEROS), cuda.tensor(ZEROS), cuda.tensor(RAMP)
        with cuda.stalled():
            value.copy_(produced)
            work, barrier = group._allgather_base(out, value), group.barrier()
            future = barrier.get_future()
            assert not work.is_completed()
            assert not future.done()
        in_thread(future.wait).result(60)
        work.wait()
        assert_close(cuda.read(out), RAMP)
    finally:
        dist.destroy_process_group()


def train_on_the_gpu():
    import gradwire.torch  # noqa: F401

    dist.init_process_group("gradwire")
    weights = []
    for group in (None, dist.new_group(backend="gloo")):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.manual_seed(dist.get_rank())
            layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to(DEVICE)
            model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.2)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                model(torch.randn(8, 256, device=DEVICE)).square().mean().backward()
                optimizer.step()
            weights.append([parameter.detach().cpu() for parameter in layers.parameters()])
    assert_close(*weights)
    dist.destroy_process_group()


@pytest.mark.gpu
@NEEDS_GPU
def test_ddp_on_a_side_stream_matches_gloo(new_job):
    job = new_job()
    launcher = [sys.executable, "-m", "gradwire", "launch", "-n", "2", "--"]
    job.spawn("launcher", launcher + job.command(train_on_the_gpu), {})
    job.wait()
