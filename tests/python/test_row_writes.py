"""Seeds, and the calls that write and list rows outside any round."""

import time

import ml_dtypes
import numpy as np
import pytest

import gradwire as gw

IDS = np.arange(-5, 5)


def scanned(kv, key):
    batches = list(kv.scan_rows(key))
    ids = np.concatenate([ids for ids, _ in batches] or [[]]).tolist()
    assert len(ids) == len(set(ids))
    return dict(zip(ids, (row.tolist() for _, rows in batches for row in rows), strict=True))


def first_rows(create, **options):
    kv = create(**options)
    for key in "ab":
        kv.init_table(key, 4, "normal")
    kv.init_table("given", 4, "normal", seed=7 + kv.rank)
    return [kv.row_sparse_pull(key, IDS).tolist() for key in ("a", "b", "given")]


def test_tables_with_no_seed_differ_and_ranks_share_the_first_ranks(run_threads):
    one, other = run_threads(first_rows), run_threads(first_rows)
    assert one[0] == one[1]
    (a, b, given), (again, _, given_again) = one[0], other[0]
    assert a != b and a != again
    with gw.create("local") as local:
        local.init_table("given", 4, "normal", seed=7)
        assert given == given_again == local.row_sparse_pull("given", IDS).tolist()

    one, other = (run_threads(lambda create: first_rows(create, deterministic=True))[0] for _ in range(2))
    assert one == other and one[0] != one[1]


def test_a_load_brings_the_saved_first_values(local, tmp_path):
    local.init_table("t", 4, "normal")
    local.set_initializer("t", "uniform", mean=3, scale=0.5, seed=11)
    local.init_table("twin", 4, "uniform", mean=3, scale=0.5, seed=11)
    saved = local.row_sparse_pull("twin", IDS)
    np.testing.assert_array_equal(local.row_sparse_pull("t", IDS), saved)
    local.save(tmp_path)
    with gw.create("local") as later:
        later.init_table("t", 4, "normal")
        later.load(tmp_path)
        np.testing.assert_array_equal(later.row_sparse_pull("t", IDS), saved)
        assert later.table_info("t")["options"] == local.table_info("twin")["options"]


@pytest.mark.parametrize(("kind", "servers"), [("dist_sync", 0), ("dist_async", 3)])
def test_one_worker_writes_deletes_and_lists_rows(run_threads, kind, servers):
    random = np.random.default_rng(0)
    ids = random.integers(-(2**62), 2**62, 20_000)
    rows = random.standard_normal((len(ids), 64), np.float32)
    ids[-1] = ids[0]
    matrix = random.integers(0, 100, (5000, 64)).astype(ml_dtypes.bfloat16)

    def work(create):
        kv = create(kind)
        kv.init_table("table", 64, admit_after=3)
        kv.init("matrix", matrix)
        if kv.rank == 1:
            kv.set_rows("table", ids, rows)
            kv.delete_rows("table", [ids[1], 12345])
            kv.set_rows("matrix", [4999, 0], matrix[:2])
        kv.barrier()
        expected = dict(zip(ids.tolist(), rows.tolist(), strict=True))
        del expected[ids[1]]
        assert scanned(kv, "table") == expected
        assert not kv.row_sparse_pull("table", ids[1:2]).any()
        changed = matrix.copy()
        changed[[4999, 0]] = matrix[:2]
        assert scanned(kv, "matrix") == dict(enumerate(changed.tolist()))
        kv.barrier()

    run_threads(work, servers=servers)


def test_writes_and_scans_follow_the_round_of_the_last_push(run_threads):
    def work(create):
        kv = create()
        kv.init_table("t", 1)
        kv.set_optimizer(gw.optim.SGD(lr=1, momentum=0.5))
        time.sleep(0.2 * kv.rank)
        kv.row_sparse_push("t", [1, 2], np.ones((2, 1), np.float32))
        if kv.rank == 0:
            kv.set_rows("t", [1], np.float32([[10]]))
            assert scanned(kv, "t") == {1: [10], 2: [-2]}
        kv.row_sparse_push("t", [1], np.zeros((1, 1), np.float32))
        # The momentum of 2 has outlived the write.
        assert scanned(kv, "t") == {1: [9], 2: [-2]}
        kv.barrier()

    run_threads(work)


@pytest.mark.parametrize("dtype", [None, np.float16])
def test_an_optimizer_goes_on_from_written_rows(local, dtype):
    local.init_table("t", 1) if dtype is None else local.init("t", np.zeros((2, 1), dtype))
    local.set_optimizer(gw.optim.FTRL(lr=1))
    one = np.ones((1, 1), dtype or np.float32)
    local.row_sparse_push("t", [1], 3 * one)
    local.set_rows("t", [1], 8 * one)
    local.row_sparse_push("t", [1], 4 * one)
    assert local.row_sparse_pull("t", [1]).item() == pytest.approx(8 - 4 / (1 + 5), rel=1e-3)


def test_a_write_that_does_not_fit_changes_nothing(run_threads):
    def work(create):
        kv = create()
        kv.init_table("full", 1, max_rows=100)
        kv.init_table("evicting", 1, max_rows=100, evict=True)
        kv.init("vector", np.zeros(3, np.float32))
        kv.init("matrix", np.zeros((3, 1), np.float32))
        ones = np.ones((300, 1), np.float32)
        kv.set_rows("full", range(10), ones[:10])
        with pytest.raises(gw.ResourceError, match=r"wrote nothing.*max_rows=100"):
            kv.set_rows("full", range(300), 2 * ones)
        assert scanned(kv, "full") == {id: [1] for id in range(10)}
        kv.set_rows("evicting", range(300), ones)
        assert len(scanned(kv, "evicting")) == 100
        for refusal, call in {
            "outside": lambda: kv.set_rows("matrix", [0, 3], ones[:2]),
            "need": lambda: kv.set_rows("full", [0], ones[:2]),
            "not a table": lambda: kv.delete_rows("matrix", [0]),
            "2-D": lambda: list(kv.scan_rows("vector")),
            "scale": lambda: kv.set_initializer("full", "normal", scale=-1),
        }.items():
            with pytest.raises(gw.ArgumentError, match=refusal):
                call()
        assert not kv.pull("matrix").any()

    run_threads(work, workers=1, servers=2)
