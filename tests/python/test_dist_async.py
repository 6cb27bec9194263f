"""Asynchronous stores, and stores of different modes side by side."""

import threading

import numpy as np
import pytest
from harness import gather, in_thread
from numpy.testing import assert_array_equal

import gradwire as gw

SIZE = 70_001
ONES = np.ones(SIZE, np.float32)


def assert_waits(handle):
    with pytest.raises(gw.TimeoutError):
        handle.wait(0.2)


def add_a_thousand_times():
    kv = gw.create("dist_async")
    one = np.ones(3, np.float32)
    kv.init("count", 0 * one)
    for _ in range(1000):
        kv.push("count", one)
    kv.barrier()
    return kv.type, kv.pull("count").tolist()


def test_no_update_is_lost(run_workers):
    assert run_workers(add_a_thousand_times, workers=4) == [("dist_async", [4000] * 3)] * 4


@pytest.mark.parametrize("servers", [0, 2])
def test_a_worker_reads_its_own_pushes_and_no_torn_chunk(run_threads, transport, servers):
    def work(create):
        kv = create("dist_async")
        mine = np.full(50_000, 1000**kv.rank, np.int32)  # One chunk, in which each worker counts in its own digits.
        kv.init("k", 0 * mine)
        for count in range(1, 101):
            kv.push_async("k", mine)
            seen = kv.pull("k") if count % 2 else kv.pull_async("k").wait()
            assert seen.min() == seen.max()
            assert seen[0] // mine[0] % 1000 == count
        kv.barrier()
        return kv.pull("k")[0]

    assert run_threads(work, workers=3, servers=servers) == [100_100_100] * 3


def test_unbounded_staleness_waits_for_nobody(run_threads):
    def work(create):
        kv = create("dist_async")
        kv.init("k", 0 * ONES)
        if kv.rank == 0:
            for count in range(1, 21):
                assert_array_equal(kv.pushpull("k", ONES.copy()), count * ONES)
        kv.barrier()

    run_threads(work)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_pull_waits_for_the_slowest_open_worker(run_threads, staleness):
    def work(create):
        kv = create("dist_async", staleness=staleness)
        kv.init(["k", "other"], [0 * ONES] * 2)
        stores[kv.rank] = kv
        if ready.wait(60) != 0:  # One thread goes on, and plays both ranks.
            return
        fast, slow = stores[0], stores[1]
        for count in range(1, staleness + 1):
            assert_array_equal(fast.pushpull("k", ONES.copy()), count * ONES)
        fast.push("k", ONES)
        assert_waits(pull := fast.pull_async("k"))
        assert not fast.pull("other").any()
        slow.push("k", 100 * ONES)
        assert_array_equal(pull.wait(), (staleness + 101) * ONES)

        assert_waits(pull := fast.pushpull_async("k", ONES.copy()))
        slow.close()
        assert_array_equal(pull.wait(), (staleness + 102) * ONES)

    stores, ready = {}, threading.Barrier(2)
    run_threads(work, servers=2)


def test_staleness_is_for_async_stores_only():
    with pytest.raises(gw.Error, match="staleness"):
        gw.create("dist_sync", staleness=1)


@pytest.mark.parametrize("servers", [0, 2])
def test_customers_of_any_mode_open_and_close_in_any_order_on_any_thread(run_threads, servers):
    # The type, the optimizer, and what two workers' pushes of 1 make of a 10.
    modes = [
        ("dist_sync", None, 2),
        ("dist_async", None, 12),
        ("dist_sync", gw.optim.SGD(1, average=True), 9),
        ("dist_async", gw.optim.SGD(2), 6),
    ] * 2

    def use(kv):
        _, optimizer, expected = modes[kv.customer_id]
        kv.set_optimizer(optimizer)
        kv.init("k", 10 * ONES)
        kv.push("k", ONES)
        kv.barrier()
        assert_array_equal(kv.pull("k"), expected * ONES)

    def work(create):
        random = np.random.default_rng(create.rank)
        anchor = create(customer_id=99)
        for _ in range(2):  # The second time, every ID is reused.
            order = random.permutation(len(modes))
            stores = gather([in_thread(create, modes[number][0], customer_id=number) for number in order])
            gather([in_thread(use, kv) for kv in stores])
            for index in random.permutation(len(modes)):
                in_thread(stores[index].close).result(60)
        return anchor.allreduce(np.ones(1))[0]

    assert run_threads(work, servers=servers) == [2, 2]
