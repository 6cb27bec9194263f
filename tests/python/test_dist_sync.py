"""Several workers, checked against NumPy."""

import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from harness import gather, in_thread, wait_until
from numpy.testing import assert_array_equal

import gradwire as gw

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int16, np.int32, np.int64]
SHAPES = [(), (0,), (3, 5), (300_001,)]
REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}


def contributions(dtype, shape, workers):
    """Small whole numbers, so that every order of summing gives the same answer."""
    lowest = 0 if dtype is np.uint8 else -4
    return np.random.default_rng(len(shape)).integers(lowest, 5, (workers, *shape)).astype(dtype)


def every_dtype():
    kv = gw.create("dist_sync")
    for dtype in DTYPES:
        for shape in SHAPES:
            key = f"{dtype.__name__} {shape}"
            everyone = contributions(dtype, shape, kv.num_workers)
            mine, exact = everyone[kv.rank, ...], everyone.astype(np.float64)
            total = exact.sum(0).astype(dtype)

            assert_array_equal(kv.broadcast(key, mine, np.empty_like(mine)), everyone[0], key)
            kv.push(key, mine)
            assert_array_equal(kv.pull(key), total, key)
            assert_array_equal(kv.pushpull(key, [mine, mine], np.empty_like(mine)), total + total, key)
            for op, reduce in REDUCTIONS.items():
                assert_array_equal(kv.allreduce(mine.copy(), op), reduce(exact, 0).astype(dtype), f"{op} of {key}")
    stats = kv.stats()
    kv.barrier()
    return kv.rank, kv.num_workers, kv.num_servers, stats


@pytest.mark.parametrize(("workers", "servers"), [(3, 0), (2, 2)])
def test_every_dtype_on_real_processes(run_workers, transport, workers, servers):
    for rank, (*place, stats) in enumerate(run_workers(every_dtype, workers=workers, servers=servers)):
        assert place == [rank, workers, servers]
        assert min(stats["bytes_sent"], stats["bytes_received"]) > 1_000_000
        assert transport in stats["links"].values()
        assert (stats["stored_bytes"] > 0) == (servers == 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_are_rounded_once(run_threads, dtype):
    big = 2 / float(ml_dtypes.finfo(dtype).eps)  # Adding 1 to it changes nothing.

    def work(create):
        kv = create()
        value = np.full(33, 1 if kv.rank else big, dtype)
        kv.init("k", value)
        return kv.pushpull("k", value.copy()), kv.allreduce(value)

    assert_array_equal(np.array(run_threads(work, workers=3), np.float64), np.full((3, 2, 33), big + 2))


def test_deterministic_sums_in_rank_order(run_threads):
    values = np.random.default_rng(0).standard_normal((3, 100_000), np.float32)

    def work(create):
        kv = create(deterministic=True)
        kv.init("k", values[0])
        return kv.pushpull("k", values[kv.rank].copy())

    assert_array_equal(run_threads(work, workers=3), [values[0] + values[1] + values[2]] * 3)


@pytest.mark.parametrize("servers", [0, 2])
def test_any_order_and_priority_of_keys(run_threads, transport, servers):
    def work(create):
        kv = create()
        random = np.random.default_rng(kv.rank)
        for key in random.permutation(50):
            kv.init(f"k{key}", np.zeros(1 + 997 * key))
        handles = {}
        for key in random.permutation(50):
            value, priority = np.full(1 + 997 * key, key + kv.rank, float), random.integers(-9, 9)
            handles[key] = (
                kv.pushpull_async(f"k{key}", value.copy(), priority=priority),
                kv.allreduce_async(value.copy(), name=f"k{key}", priority=priority),
            )
        for key, pair in handles.items():
            for handle in pair:
                assert_array_equal(handle.wait(), np.full(1 + 997 * key, 3 * key + 3))

    run_threads(work, workers=3, servers=servers)


def test_priority_never_reorders_one_key(run_threads):
    def work(create):
        kv = create()
        kv.init("k", np.zeros(100_000))
        pulls = []
        for step in range(6):
            kv.push_async("k", np.full(100_000, float(step)), priority=2 * step)
            pulls.append(kv.pull_async("k", priority=2 * step + 1))
        return [set(pull.wait()) for pull in pulls]

    assert run_threads(work) == [[{2 * step} for step in range(6)]] * 2


def test_an_urgent_push_overtakes_a_backlog(run_threads, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", "tcp")

    def work(create):
        kv = create()
        bulk, small = np.ones(1 << 20, np.float32), np.ones(8, np.float32)
        keys = range(48)
        kv.init([*keys, "urgent"], [bulk] * len(keys) + [small])
        overtaken = []
        # A stall of this thread lets the backlog drain, so one overtaking in a few tries is the evidence.
        for _ in range(5):
            backlog = kv.push_async(keys, [bulk] * len(keys), priority=-1)
            kv.push("urgent", small, priority=1)
            overtaken.append(not backlog.done())
            kv.barrier()
        return overtaken

    assert any(run_threads(work, workers=1, servers=1)[0])


def test_customers_have_their_own_keys_and_members(run_threads):
    def work(create):
        stores = [create(), create()]
        stores += [create(customer_id=number) for number in ((7, 8) if create.rank else (8, 7))]
        stores.sort(key=lambda kv: kv.customer_id)
        assert [kv.customer_id for kv in stores] == [0, 1, 7, 8]
        for kv in stores:
            kv.init("k", np.zeros(kv.customer_id + 1))
            assert_array_equal(kv.pushpull("k", np.ones(kv.customer_id + 1)), np.full(kv.customer_id + 1, 3))
        if create.rank != 1:
            pair = create(customer_id=20, ranks=[2, 0])
            return pair.rank, pair.num_workers, pair.broadcast("k", np.array(create.rank), None).item()

    assert run_threads(work, workers=3) == [(1, 2, 2), None, (0, 2, 2)]


def test_a_reused_customer_id_starts_empty(run_threads):
    def work(create):
        for size in (2, 3):
            with create(customer_id=5) as kv:
                assert_array_equal(kv.broadcast("k", np.full(size, size), np.zeros(size, int)), np.full(size, size))
                kv.barrier()

    run_threads(work)


def test_a_timed_out_wait_cancels_nothing(run_threads):
    timed_out = threading.Event()

    def work(create):
        kv = create()
        if kv.rank == 1:
            timed_out.wait()
            return kv.allreduce(np.ones(2))
        handle = kv.allreduce_async(np.ones(2))
        for timeout in (0, 0.15):
            with pytest.raises(gw.TimeoutError):
                handle.wait(timeout)
        assert not handle.done()
        waiters = [in_thread(handle.wait) for _ in range(4)]
        timed_out.set()
        assert_array_equal(gather(waiters), np.full((4, 2), 2))
        assert handle.done()
        return handle.wait()

    assert_array_equal(run_threads(work), np.full((2, 2), 2))


def test_dropped_handles_keep_their_arrays_and_finish_at_a_barrier(run_threads):
    dropped = threading.Event()

    def work(create):
        kv = create()
        if kv.rank == 1:
            dropped.wait()
        value, strided = np.ones(1 << 18), np.ones((4, 4))[::2]
        lent = weakref.ref(value)
        kv.allreduce_async(value)
        kv.allreduce_async(strided)
        del value
        gc.collect()
        assert kv.rank == 1 or lent() is not None
        dropped.set()
        kv.barrier()
        assert lent() is None
        return strided

    assert_array_equal(run_threads(work), np.full((2, 2, 4), 2))


def test_a_mismatch_reaches_everyone_once_and_writes_nothing(run_threads):
    def work(create):
        kv = create()
        value = np.ones((2, 3) if kv.rank else (3, 2)).T
        with pytest.raises(gw.MismatchError, match="grad"):
            kv.allreduce(value, name="grad")
        handle = kv.allreduce_async(value)
        with pytest.raises(gw.MismatchError):
            handle.wait()
        kv.barrier()

        kv.allreduce_async(value)
        with pytest.raises(gw.MismatchError):
            kv.barrier()
        assert_array_equal(value, np.ones(value.shape))
        assert kv.allreduce(np.array(1)) == 2

        unnoticed = kv.allreduce_async(value)
        kv.allreduce(np.array(1))
        wait_until(unnoticed.done, "the mismatch")
        with pytest.raises(gw.MismatchError):
            kv.close()

    run_threads(work)


def test_close_delivers_pushes_and_cancels_pulls(run_threads):
    closed = threading.Event()

    def work(create):
        kv = create()
        kv.init("k", np.zeros(1 << 19))
        kv.barrier()
        if kv.rank == 1:
            closed.wait()
            return kv.pushpull("k", np.ones(1 << 19))
        kv.push_async("k", np.full(1 << 19, 2.0))
        pull = kv.pull_async("k")
        kv.close()
        closed.set()
        with pytest.raises(gw.CancelledError):
            pull.wait()

    assert_array_equal(run_threads(work)[1], np.full(1 << 19, 3))


def test_many_threads_share_one_store(run_threads):
    def work(create):
        kv = create()

        def train(key):
            kv.init(key, np.zeros(100))
            for step in range(50):
                value = np.full(200, float(step + key))[::2]
                assert_array_equal(kv.pushpull_async(key, value).wait(), np.full(100, 2 * (step + key)))

        gather([in_thread(train, key) for key in range(4)])

    run_threads(work)
