"""Tables with 16-bit rows, and with more rows than fit their max_memory."""

import os
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gradwire as gw

DIM, ROWS, MAX_MEMORY = 64, 12_000, 1 << 20
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_STORAGE", str(tmp_path / "rows"))
    return tmp_path / "rows"


def contents(kv, key):
    ids, rows = (np.concatenate(column) for column in zip(*kv.scan_rows(key), strict=True))
    return np.sort(ids).tobytes(), rows[np.argsort(ids)].tobytes()


def train(kv, keys, steps):
    for step in steps:
        ids = np.random.default_rng([kv.rank, step]).integers(0, ROWS, 1500)
        rows = kv.row_sparse_pull(keys, [ids] * len(keys))
        kv.row_sparse_push(keys, [ids] * len(keys), [row + 1 for row in rows])
    kv.barrier()


@pytest.mark.parametrize("dtype", HALVES)
def test_given_and_first_values_round_to_the_nearest(local, dtype):
    local.init_table("wide", 7, "normal", seed=1)
    local.init_table("narrow", 7, "normal", seed=1, dtype=HALVES[dtype])
    wide = local.row_sparse_pull("wide", range(300))
    nearest = wide.astype(HALVES[dtype]).astype(np.float32)
    local.set_rows("narrow", range(300, 600), wide)
    local.row_sparse_push("narrow", range(600, 900), wide)
    np.testing.assert_array_equal(local.row_sparse_pull("narrow", range(900)), np.tile(nearest, (3, 1)))
    info = local.table_info("narrow")
    assert info["options"]["dtype"] == dtype and info["bytes"] == 600 * (2 * 7 + 32)


def test_a_load_converts_rows_to_the_tables_own_dtype(local, tmp_path):
    local.init_table("t", 7, "normal", dtype="float16")
    local.set_optimizer(gw.optim.Adam())
    local.row_sparse_push("t", range(50), np.ones((50, 7), np.float32))
    local.save(tmp_path)
    saved = local.row_sparse_pull("t", range(50))
    for dtype in (np.float32, ml_dtypes.bfloat16):
        with gw.create("local") as later:
            later.init_table("t", 7, dtype=dtype)
            later.load(tmp_path)
            np.testing.assert_array_equal(later.row_sparse_pull("t", range(50)), saved.astype(dtype).astype(np.float32))


def test_a_module_takes_both_options(storage):
    # Imported here, so that this file's worker processes do without torch.
    import torch

    from gradwire.torch import Embedding

    with gw.create("local") as kv:
        module = Embedding(None, 8, store=kv, name="t", row_dtype=torch.bfloat16, max_memory=MAX_MEMORY)
        rows = module(torch.arange(5)).detach()
        assert rows.dtype == torch.float32 and torch.equal(rows, rows.bfloat16().float())
        assert kv.table_info("t")["options"]["max_memory"] == MAX_MEMORY


def test_options_that_no_table_can_have(local):
    for options in ({"dtype": "int8"}, {"dtype": None}, {"dtype": "float16", "scale": 1e4}, {"max_memory": 0}):
        with pytest.raises(gw.ArgumentError, match=r"dtype|float16|max_memory"):
            local.init_table("t", 4, "normal", **options)
    with pytest.raises(gw.ConfigError, match="GRADWIRE_STORAGE"):
        local.init_table("t", 4, max_memory=MAX_MEMORY)
    local.init_table("t", 4)


def test_the_bits_depend_on_neither_the_disk_nor_the_servers_nor_a_reload(run_threads, storage, tmp_path):
    tables = {
        f"{dtype} {memory}": {"dtype": dtype, "max_memory": memory}
        for dtype in ("float32", *HALVES)
        for memory in (None, MAX_MEMORY)
    }
    keys = list(tables)

    def work(create, resumes):
        kv = create()
        if resumes:
            kv.load(tmp_path / "saved")
        else:
            for key, options in tables.items():
                kv.init_table(key, DIM, "normal", seed=3, **options)
                if kv.rank == 0:
                    kv.set_rows(key, range(0, ROWS, 2), np.ones((ROWS // 2, DIM), np.float32))
                    kv.delete_rows(key, range(0, ROWS, 10))
            kv.barrier()
            kv.set_optimizer(gw.optim.Adam(lr=1e-3))
            train(kv, keys, range(3))
            kv.save(tmp_path / "saved")
            train(kv, keys, [3])
            saving = kv.save_async(tmp_path / "saved", incremental=True)
        train(kv, keys, range(4, 8))
        if not resumes:
            saving.wait()
        assert kv.table_info(keys[1])["fetched"] > 1000 and not os.listdir(storage)
        return [contents(kv, key) for key in keys]

    whole = run_threads(lambda create: work(create, False), servers=1)[0]
    resumed = run_threads(lambda create: work(create, True), servers=3)[0]
    assert len(set(whole)) == 3
    assert [whole.index(table) for table in whole + resumed] == [0, 0, 2, 2, 4, 4] * 2


def test_an_asynchronous_table_on_disk_adds_every_push(run_threads, storage):
    def work(create):
        kv, random = create("dist_async"), np.random.default_rng(create.rank)
        kv.init_table("t", DIM, max_memory=MAX_MEMORY)
        batches = random.integers(0, ROWS, (20, 1000))
        for ids in batches:
            kv.row_sparse_push("t", ids, np.ones((len(ids), DIM), np.float32))
        kv.barrier()
        return np.bincount(batches.ravel(), minlength=ROWS), kv.row_sparse_pull("t", range(ROWS))

    counts, pulled = zip(*run_threads(work, servers=2), strict=True)
    np.testing.assert_array_equal(pulled[0], np.outer(sum(counts), np.ones(DIM)))


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def outgrow_the_memory_and_then_the_disk(folder):
    kv, dim, batch = gw.create("local"), 1024, 1000
    kv.init_table("t", dim, max_memory=16 << 20)
    before = peak_bytes()

    def rows_of(ids):
        return np.outer(ids, np.ones(dim, np.float32)).astype(np.float32)

    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (165 << 20, unlimited[1]))
    with pytest.raises(gw.ResourceError, match=r"GRADWIRE_STORAGE.*too large"):
        for stored in range(0, 100 * batch, batch):
            ids = np.arange(stored, stored + batch)
            kv.row_sparse_push("t", ids, rows_of(ids))
            kv.barrier()
    with pytest.raises(gw.ResourceError, match="GRADWIRE_STORAGE"):
        kv.set_rows("t", ids, rows_of(ids))
    assert kv.table_info("t")["rows"] == stored >= 40 * batch
    kv.row_sparse_push("t", [1], rows_of([1]))

    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    kv.set_rows("t", ids, rows_of(ids))
    kv.save(folder)
    kv.load(folder)
    seen = []
    for ids, rows in kv.scan_rows("t"):
        assert (rows == rows_of(ids)).all()
        seen += ids.tolist()
    assert sorted(seen) == list(range(stored + batch))
    return peak_bytes() - before, kv.table_info("t").get("stalls", 0)


def test_memory_stays_bounded_and_a_full_disk_loses_no_row(run_workers, storage, tmp_path):
    ((growth, stalls),) = run_workers(outgrow_the_memory_and_then_the_disk, tmp_path / "saved", workers=1)
    assert growth < 130 << 20 and stalls < 1000
