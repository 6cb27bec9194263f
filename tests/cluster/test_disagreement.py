"""Workers that make different calls, or the same ones in different orders."""

import random
import time

import numpy as np
from roster import NOTICE_SECONDS, failure_of, layouts

import gradwire as gw

SHAPES = {"length": [(1000,), (998,)], "layout": [(2, 3), (3, 2)]}


def disagree_on_shapes():
    kv = gw.create("dist_sync")
    outcomes = {}
    for key, shapes in SHAPES.items():
        kv.init(key, np.full(shapes[0], 7.0))
        kv.barrier()
        mine, started = np.ones(shapes[kv.rank]), time.monotonic()
        failures = [failure_of(kv.pushpull, key, mine), failure_of(kv.allreduce, mine, "sum", key)]
        outcomes[key] = [(error, when - started) for error, when in failures], set(kv.pull(key).flat)
    return outcomes


@layouts
def test_different_shapes_fail_both_workers_and_change_nothing(run_workers, servers):
    for outcomes in run_workers(disagree_on_shapes, servers=servers):
        for key, (failures, stored) in outcomes.items():
            assert stored == {7}
            for error, seconds in failures:
                assert isinstance(error, gw.MismatchError) and seconds < NOTICE_SECONDS
                for word in (key, "rank 0", "rank 1", *(", ".join(map(str, shape)) for shape in SHAPES[key])):
                    assert word in str(error)


def use_keys_in_own_order():
    kv = gw.create("dist_sync")
    shuffler = random.Random(kv.rank)

    def shuffled():
        return [(f"layer{number}", number, 1 + number**3) for number in shuffler.sample(range(50), 50)]

    for key, _, size in shuffled():
        kv.init(key, np.zeros(size, np.float32))
    for step in range(3):
        for key, number, size in shuffled():
            kv.push(key, np.full(size, step + number * kv.rank, np.float32))
    return {number: set(np.unique(kv.pull(key))) for key, number, _ in shuffled()}


@layouts
def test_each_rank_uses_fifty_keys_in_its_own_order(run_workers, transport, servers):
    expected = {number: {3 * 2 + number * (0 + 1 + 2)} for number in range(50)}
    assert run_workers(use_keys_in_own_order, workers=3, servers=servers) == [expected] * 3


def run_uneven_steps():
    stores = gw.create("dist_sync"), gw.create("dist_sync")
    stores[0].init("k", np.zeros(1 << 17))
    calls = lambda: stores[0].pushpull("k", np.ones(1 << 17)), lambda: stores[1].allreduce(np.ones(1 << 17))
    sums = [call()[-1] for _ in range(7) for call in calls]
    return sums, [failure_of(call)[0] for call in calls if stores[0].rank != 2]


@layouts
def test_workers_hear_that_a_rank_with_fewer_steps_has_finished(run_workers, servers):
    results = run_workers(run_uneven_steps, workers=3, servers=servers)
    assert [(sums, len(errors)) for sums, errors in results] == [([3] * 14, count) for count in (2, 2, 0)]
    for _, errors in results:
        for error in errors:
            assert isinstance(error, gw.PeerLostError) and "rank 2 has finished" in str(error)
