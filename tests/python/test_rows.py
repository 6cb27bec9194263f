"""Rows of 2-D keys and of tables, checked against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwire as gw

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.int16, np.int32, np.int64]
LAYOUTS = pytest.mark.parametrize(("workers", "servers"), [(3, 0), (2, 2)])
MODES = pytest.mark.parametrize("store_type", ["dist_sync", "dist_async"])
HEIGHT, WIDTH = 30_000, 11  # Large enough to span servers in every dtype.


def batch(step, rank, dtype=np.float32, count=40):
    """Unsorted ids that repeat within and among workers, and rows whose sums are exact. Some batches are empty."""
    random = np.random.default_rng([step, rank])
    count *= (step + rank) % 4 != 3
    ids = random.choice(np.linspace(0, HEIGHT - 1, 20 + count // 2).astype(np.int64), count)
    return ids, random.integers(0, 3, (count, WIDTH)).astype(dtype)


def apply(value, batches, store_type="dist_sync"):
    if store_type == "dist_sync":
        for ids, _ in batches:
            value[ids] = 0
    for ids, rows in batches:
        np.add.at(value, ids, rows.astype(value.dtype))


def every_dtype(kv):
    for dtype in DTYPES:
        key, expected = dtype.__name__, np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH) % 7.0
        kv.init(key, expected.astype(dtype))
        for step in range(4):
            batches = [batch(step, rank, dtype) for rank in range(kv.num_workers)]
            kv.row_sparse_push(key, *batches[kv.rank])
            apply(expected, batches, kv.type)
            kv.barrier()
            asked = np.concatenate([batches[0][0], [1, HEIGHT - 2, 1]])
            pulled = kv.row_sparse_pull(key, asked)
            assert pulled.dtype == dtype
            assert_array_equal(pulled, expected[asked], key)
            kv.barrier()
        assert_array_equal(kv.pull(key), expected, key)
    kv.barrier()


@MODES
@LAYOUTS
def test_every_dtype(run_threads, store_type, workers, servers):
    run_threads(lambda create: every_dtype(create(store_type)), workers, servers)


@MODES
@LAYOUTS
def test_many_calls_in_flight_on_a_key_and_a_table(run_threads, transport, store_type, workers, servers):
    steps, keys, everything = 5, ["matrix", 7], np.arange(HEIGHT)[::-1]
    batches = [[batch(step, rank, count=20_000) for rank in range(workers)] for step in range(steps)]
    expected = [np.zeros((HEIGHT, WIDTH), np.float32)]
    for pushes in batches:
        expected.append(expected[-1].copy())
        apply(expected[-1], pushes, store_type)

    def work(create):
        kv, pulls = create(store_type), []
        kv.init("matrix", expected[0])
        kv.init_table(7, WIDTH)
        for step in range(steps):
            ids, rows = batches[step][kv.rank]
            kv.row_sparse_push_async(keys, [ids, ids], [rows, rows], priority=step)
            pulls.append(kv.row_sparse_pull_async(keys, [everything, everything]))
        kv.barrier()
        if store_type == "dist_sync":
            for pull, value in zip(pulls, expected[1:], strict=True):
                assert_array_equal(pull.wait(), [value[everything]] * 2)
        assert_array_equal(kv.row_sparse_pull(keys, [everything, everything]), [expected[-1][everything]] * 2)
        kv.barrier()

    run_threads(work, workers, servers)


@LAYOUTS
def test_rounds_of_rows_and_of_whole_values_alternate(run_threads, workers, servers):
    def work(create):
        kv, expected = create(), np.ones((HEIGHT, WIDTH), np.float32)
        kv.init("k", expected)
        for step, dense in enumerate([False, True, True, False, False, True, False]):
            if dense:
                kv.push("k", np.full_like(expected, step))
                expected[:] = step * workers
            else:
                kv.row_sparse_push("k", *batch(step, kv.rank))
                apply(expected, [batch(step, rank) for rank in range(workers)])
            pulled = kv.pull("k") if (step + kv.rank) % 2 else kv.row_sparse_pull("k", range(HEIGHT))
            assert_array_equal(pulled, expected)
        kv.barrier()

    run_threads(work, workers, servers)


@LAYOUTS
def test_a_step_may_skip_a_key(run_threads, workers, servers):
    def work(create):
        kv, expected = create(), np.zeros((HEIGHT, WIDTH), np.float32)
        kv.init("matrix", expected)
        kv.init_table("table", WIDTH)
        for step, pushers in enumerate([[0], [], [1], range(workers), [1]]):
            if kv.rank in pushers:
                for key in ("matrix", "table"):
                    kv.row_sparse_push_async(key, *batch(step, kv.rank))
            kv.send_barrier()
            apply(expected, [batch(step, rank) for rank in pushers])
            pulls = kv.row_sparse_pull_async(["matrix", "table"], [range(HEIGHT)] * 2)
            kv.fetch_barrier()
            assert pulls.done()
            assert_array_equal(pulls.wait(), [expected] * 2)
        kv.barrier()

    run_threads(work, workers, servers)


@LAYOUTS
def test_rows_and_a_whole_value_in_one_round_are_a_mismatch(run_threads, workers, servers):
    ones = np.ones((HEIGHT, WIDTH), np.float32)

    def work(create):
        kv = create()
        kv.init("k", ones)
        with pytest.raises(gw.MismatchError, match='"k"'):
            kv.row_sparse_push("k", [0], 5 * ones[:1]) if kv.rank else kv.push("k", 5 * ones)
            kv.row_sparse_pull("k", [0]) if kv.rank else kv.pull("k")
        assert_array_equal(kv.pull("k"), ones)
        kv.row_sparse_push("k", [HEIGHT - 1], ones[:1])
        assert_array_equal(kv.row_sparse_pull("k", [HEIGHT - 1, 0]), [workers * ones[0], ones[0]])
        kv.barrier()

    run_threads(work, workers, servers)


def test_a_custom_updater_takes_no_rows(run_threads):
    def work(create):
        kv = create("dist_async")
        kv.init("k", np.ones((4, 2), np.float32))
        with pytest.raises(gw.ArgumentError, match="updater"):
            kv.row_sparse_push("k", [1], np.ones((1, 2), np.float32))

    run_threads(work, workers=1, servers=1, updater=lambda key, offset, gradient, value: None)


def traffic(kv, call, *arguments):
    before = kv.stats()
    call(*arguments)
    after = kv.stats()
    return after["bytes_sent"] - before["bytes_sent"], after["bytes_received"] - before["bytes_received"]


def a_million_rows():
    kv, height, width = gw.create("dist_sync"), 1_000_000, 16
    expected = np.zeros((height, width), np.float32)
    expected[:, 0] = np.arange(height)
    kv.init("embedding", expected)
    kv.set_optimizer(gw.optim.SGD(lr=1))
    kv.barrier()
    moved = []
    for distinct, repeats in [(1000, 1), (1000, 20), (4000, 1), (0, 1)]:
        random = np.random.default_rng(distinct + repeats)
        ids = [random.permutation(np.repeat(random.choice(height, distinct, False), repeats)) for _ in range(2)]
        rows = random.integers(-2, 3, (2, distinct * repeats, width)).astype(np.float32)
        np.subtract.at(expected, np.concatenate(ids), rows.reshape(-1, width))

        def step(ids, rows):
            kv.row_sparse_push("embedding", ids, rows)
            assert_array_equal(kv.row_sparse_pull("embedding", ids), expected[ids])

        moved.append((distinct, *traffic(kv, step, ids[kv.rank], rows[kv.rank])))
    with pytest.raises(gw.ArgumentError, match="1000000"):
        kv.row_sparse_pull("embedding", [5, height])
    assert_array_equal(kv.pull("embedding"), expected)
    kv.barrier()
    return moved


def test_traffic_follows_the_distinct_rows_of_a_large_key(run_workers):
    row_bytes, id_bytes, slack = 16 * 4, 8, 4096
    for moved in run_workers(a_million_rows, servers=1):
        for distinct, sent, received in moved:
            assert distinct * row_bytes <= sent <= distinct * (row_bytes + 2 * id_bytes) + slack
            assert distinct * row_bytes <= received <= distinct * (row_bytes + id_bytes) + slack


def test_ids_that_a_float_would_round_stay_apart(run_threads):
    tall, large = [2**24 + 1, 2**24, 2**24 + 3], [2**53 + 1, 2**53, 2**63 - 1, -(2**63), -1, 2**32, 0]

    def work(create):
        kv = create()
        kv.init("tall", np.zeros((2**24 + 4, 1), np.int8))
        kv.init_table("table", 1)
        kv.row_sparse_push("tall", tall, np.array([[1], [2], [3]], np.int8))
        kv.row_sparse_push("table", large, np.arange(1, 8, dtype=np.float32)[:, None])
        assert kv.row_sparse_pull("tall", range(2**24 - 1, 2**24 + 4)).ravel().tolist() == [0, 4, 2, 0, 6]
        assert kv.row_sparse_pull("table", [*large, 2**53 + 2]).ravel().tolist() == [2, 4, 6, 8, 10, 12, 14, 0]
        kv.barrier()

    run_threads(work)
