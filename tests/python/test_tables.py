"""Hash tables: first values, admission, eviction, budgets and checkpoints."""

import numpy as np
import pytest
from harness import gather, in_thread, interrupt_after, job_settings
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

MODES = pytest.mark.parametrize("store_type", ["dist_sync", "dist_async"])
HASHES = np.random.default_rng(0).integers(-(2**63), 2**63, 6000)


def ones(ids, dim=2):
    return ids, np.ones((len(ids), dim), np.float32)


def column(kv, key, ids):
    return kv.row_sparse_pull(key, ids)[:, 0].tolist()


def test_first_values_depend_on_the_seed_and_the_id_alone(run_threads):
    def work(create):
        kv, order = create(), np.random.default_rng(create.rank).permutation(len(HASHES))
        kv.init_table("zeros", 7)
        kv.init_table("uniform", 7, "uniform", mean=1, scale=2, seed=5)
        kv.init_table("normal", 7, "normal", mean=1, scale=2, seed=5)
        kv.init_table("same", 7, "normal", mean=1, scale=2, seed=5)
        kv.init_table("other", 7, "normal", mean=1, scale=2, seed=2**64 - 1)
        # Stored rows must start from what unstored ones read as.
        kv.set_optimizer(gw.optim.SGD(0))
        kv.row_sparse_push("same", *ones(HASHES[order[:100]], 7))
        rows = kv.row_sparse_pull(["zeros", "uniform", "normal", "same", "other"], [HASHES[order]] * 5)
        assert kv.table_info("normal")["rows"] == 0
        kv.barrier()
        return np.array(rows)[:, np.argsort(order)]

    first, *others = [rows for layout in [(1, 0), (3, 0), (2, 2)] for rows in run_threads(work, *layout)]
    assert_array_equal(others, [first] * len(others))
    zeros, uniform, normal, same, other = first
    assert not zeros.any()
    assert_array_equal(same, normal)
    assert uniform.min() >= -1 and uniform.max() <= 3
    assert_allclose(np.quantile(uniform, [0.01, 0.25, 0.5, 0.99]), [-0.96, 0, 1, 2.96], atol=0.05)
    assert_allclose(np.quantile(normal, [0.02275, 0.15866, 0.5, 0.97725]), [-3, -1, 1, 5], atol=0.12)
    assert_allclose(np.corrcoef(np.hstack([normal, other]).T), np.eye(14), atol=0.06)


def test_init_table_again_only_checks(local):
    options = {"dim": 2, "initializer": "uniform", "mean": 0.5, "scale": 0.25, "seed": 2**63 + 1, "height": 50}
    options |= {"admit_after": 1, "max_age": None, "max_rows": 20, "max_bytes": None, "evict": True}
    options |= {"dtype": "float32", "max_memory": None}
    local.init_table("table", **options)
    local.row_sparse_push("table", *ones([3]))
    assert local.table_info("table")["options"] == options
    local.init_table("table", **options)
    local.init("matrix", np.zeros((50, 2), np.float32))
    for key, change in [("table", {"dim": 3}), ("table", {"scale": 1}), ("matrix", {})]:
        with pytest.raises((gw.ArgumentError, gw.MismatchError), match=key):
            local.init_table(key, **options | change)
    assert column(local, "table", [3]) == [1]


def test_workers_must_agree_on_a_table(run_threads):
    told = {}

    def work(create):
        kv = create()
        for call in [lambda: kv.init_table("table", 2, "normal", mean=kv.rank), kv.barrier]:
            try:
                call()
            except gw.MismatchError as mismatch:
                told[kv.rank] = str(mismatch)

    run_threads(work)
    assert "mean=1" in told[0] and "mean=1" in told[1]


def test_ctrl_c_ends_a_table_info_that_waits_and_cancels_nothing(tmp_path):
    settings = job_settings(tmp_path, workers=2)
    kv, peer = gather([in_thread(gw.create, "dist_sync", rank=rank, **settings) for rank in range(2)])
    with kv, peer:
        for store in (kv, peer):
            store.init_table("table", 2)
        kv.row_sparse_push("table", *ones([1]))
        pull = kv.row_sparse_pull_async("table", [1])
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.2)
            kv.table_info("table")
        peer.row_sparse_push("table", *ones([1]))
        assert kv.table_info("table")["rows"] == 1
        assert pull.wait().tolist() == [[2, 2]]


def test_occurrences_on_every_worker_count_toward_admission(run_threads):
    def work(create):
        kv = create()
        kv.init_table("table", 2, "uniform", mean=10, scale=0, admit_after=3)
        kv.set_optimizer(gw.optim.SGD(1))
        for pushes, expected, counts in [
            ([[1, 2, 3, 3], [2, 3]], [0, 0, 7], (1, 2)),
            ([[2], [1]], [0, 9, 7], (2, 1)),
            ([[], [1, 3]], [9, 9, 6], (3, 0)),
        ]:
            kv.row_sparse_push("table", *ones(pushes[kv.rank]))
            assert column(kv, "table", [1, 2, 3]) == expected
            info = kv.table_info("table")
            assert (info["rows"], info["candidates"]) == counts
            kv.barrier()

    run_threads(work)


@MODES
def test_a_row_that_grows_old_starts_again(run_threads, store_type):
    old, kept = list(range(50)), list(range(50, 100))

    def work(create):
        kv = create(store_type)
        kv.init_table("table", 2, "uniform", mean=10, scale=0, max_age=3)
        kv.set_optimizer(gw.optim.SGD(1, momentum=0.5))
        kv.row_sparse_push("table", *ones(old + kept))
        for ids in (kept, []):
            kv.row_sparse_push("table", *ones(ids))
            assert column(kv, "table", old) == [9] * 50
        kv.row_sparse_push("table", [], [])
        assert column(kv, "table", old + kept) == [10] * 50 + [7.5] * 50
        info = kv.table_info("table")
        assert (info["rows"], info["evicted"]) == (50, 50)
        kv.row_sparse_push("table", *ones(old))
        assert column(kv, "table", old) == [9] * 50

    run_threads(work, workers=1, servers=2)


@MODES
def test_the_rows_pushed_longest_ago_make_room(run_threads, store_type):
    def work(create):
        kv, recent = create(store_type), []
        kv.init_table("table", 2, max_rows=8, evict=True)
        for pushed in np.random.default_rng(0).integers(0, 20, 100).tolist():
            kv.row_sparse_push("table", *ones([pushed]))
            recent = [*(other for other in recent if other != pushed), pushed][-8:]
            assert np.flatnonzero(column(kv, "table", range(20))).tolist() == sorted(recent)

    run_threads(work, workers=1)


@MODES
@pytest.mark.parametrize(("limit", "measure", "most"), [("max_rows", "rows", 900), ("max_bytes", "bytes", 800_000)])
def test_eviction_keeps_a_table_within_its_budget(run_threads, store_type, limit, measure, most):
    def work(create):
        kv = create(store_type)
        kv.init_table("table", 64, evict=True, **{limit: most})
        kv.set_optimizer(gw.optim.SparseAdam())
        for ids in HASHES.reshape(-1, 200):
            kv.row_sparse_push("table", *ones(ids, 64))
            assert all(column(kv, "table", ids))
            assert kv.table_info("table")[measure] <= most
        info = kv.table_info("table")
        assert info[measure] > 0.7 * most and info["bytes"] >= info["rows"] * 3 * 64 * 4
        assert info["rows"] + info["evicted"] == len(HASHES)
        assert info["rows"] == np.count_nonzero(column(kv, "table", HASHES))
        assert not any(column(kv, "table", HASHES[:3000]))

    run_threads(work, workers=1, servers=3)


@pytest.mark.parametrize("budget", [{"max_rows": 10}, {"max_bytes": 10_000}], ids=str)
@pytest.mark.parametrize("way", ["pull", "barrier"])
def test_a_full_table_fails_the_round_for_every_worker(run_threads, budget, way):
    def work(create):
        kv = create()
        kv.init_table("table", 2, **budget)
        kv.row_sparse_push("table", *ones([1, 2]))
        with pytest.raises(gw.ResourceError, match=f'"table".*{next(iter(budget))}'):
            kv.row_sparse_push("table", *ones([1] if kv.rank else range(5000)))
            kv.row_sparse_pull("table", [1]) if way == "pull" else kv.barrier()
        assert column(kv, "table", [0, 1, 2]) == [0, 2, 2]
        kv.row_sparse_push("table", *ones([1, 1, 3]))
        assert column(kv, "table", [1, 2, 3]) == [4, 2, 2]
        kv.barrier()

    run_threads(work, servers=1)


def test_a_full_table_fails_an_asynchronous_push(run_threads):
    def work(create):
        kv = create("dist_async")
        kv.init_table("table", 2, max_rows=3)
        kv.row_sparse_push("table", *ones([1, 2]))
        with pytest.raises(gw.ResourceError, match="evict"):
            kv.row_sparse_push("table", *ones([1, 3, 4]))
        kv.row_sparse_push("table", *ones([2, 5]))
        assert column(kv, "table", range(1, 6)) == [1, 2, 0, 0, 1]

    run_threads(work, workers=1, servers=1)


OPTIMIZERS = {"adam": gw.optim.SparseAdam(0.1), "row-wise": gw.optim.RowWiseAdagrad(0.1), "matrix": gw.optim.FTRL()}


def train(kv, steps):
    """Rank 0 pushes every row, so that the answer is the same for any number of workers."""
    for step in steps:
        random = np.random.default_rng(step)
        chosen = random.integers(0, len(HASHES), 0 if kv.rank else 2000)
        rows = random.standard_normal((len(chosen), 24), np.float32)
        kv.row_sparse_push(list(OPTIMIZERS), [HASHES[chosen], HASHES[chosen], chosen], [rows] * 3)
    pulled = kv.row_sparse_pull(list(OPTIMIZERS), [HASHES, HASHES, range(len(HASHES))])
    counts = [kv.table_info("adam")[name] for name in ("rows", "candidates", "options")]
    kv.barrier()
    return pulled, counts


def test_training_resumes_on_another_number_of_servers(run_threads, tmp_path):
    def save(create):
        kv = create()
        kv.init_table("adam", 24, "normal", seed=3, admit_after=2)
        kv.init_table("row-wise", 24, "uniform", max_age=3)
        kv.init("matrix", np.zeros((len(HASHES), 24), np.float32))
        for key, optimizer in OPTIMIZERS.items():
            kv.set_optimizer(optimizer, key)
        train(kv, range(4))
        kv.save(tmp_path / "saved")
        uninterrupted = train(kv, range(4, 6))
        # Loading over a live table drops the rows that came later.
        kv.load(tmp_path / "saved")
        return uninterrupted, train(kv, range(4, 6))

    def load(create):
        kv = create()
        kv.load(tmp_path / "saved")
        return train(kv, range(4, 6))

    (expected, counts), again = run_threads(save)[0]
    assert min(counts[:2]) > 0
    for pulled, found in [again, *run_threads(load, workers=1), *run_threads(load, servers=3)]:
        assert_allclose(pulled, expected, 1e-6, 1e-7)
        assert found == counts
