"""Saves in the background, incremental saves, format 2, and `gradwire inspect`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwire as gw
from gradwire._cli.commands import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS, DIM = 20_000, 16


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def stored(kv, key):
    return {int(id_): row.tolist() for ids, rows in kv.scan_rows(key) for id_, row in zip(ids, rows, strict=True)}


def push(kv, key, ids):
    kv.row_sparse_push(key, ids, np.ones((len(ids), DIM), np.float32))


def test_a_save_in_the_background_holds_the_step_at_which_it_began(run_threads, tmp_path):
    def work(create):
        kv = create()
        kv.init("w", np.zeros(1 << 20, np.float32))
        kv.set_optimizer(gw.optim.SGD(lr=1, average=True))
        for step in range(6):
            kv.pushpull("w", np.ones(1 << 20, np.float32))
            if step in (1, 2):
                saving = kv.save_async(tmp_path / str(step))
        assert saving.wait() is None
        kv.save_async(tmp_path / "never awaited")
        kv.close()

    run_threads(work, servers=2)
    local = gw.create("local")
    for name, want in {"1": -2, "2": -3, "never awaited": -6}.items():
        local.load(tmp_path / name)
        assert_array_equal(local.pull("w"), np.float32(want))


def test_a_save_that_cannot_begin_raises_at_once(local, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gw.ResourceError, match="not a directory"):
        local.save_async(tmp_path / "file")
    local.barrier()


def test_an_incremental_save_writes_what_changed(run_threads, tmp_path):
    folder, changed, deleted = tmp_path / "checkpoint", np.arange(0, ROWS, 100), np.arange(1, 50)

    def work(create):
        kv = create()
        kv.init_table("table", DIM, initializer="zeros")
        kv.init(["matrix", "frozen"], [np.zeros((ROWS, DIM), np.float32), np.ones(ROWS)])
        kv.set_optimizer(gw.optim.SGD(lr=1, average=True))
        for key in ("table", "matrix"):
            push(kv, key, np.arange(ROWS))
        kv.save(folder, incremental=True)
        whole = size_of(folder)
        for key in ("table", "matrix"):
            push(kv, key, changed)
        kv.barrier()
        if kv.rank == 0:
            kv.delete_rows("table", deleted)
        kv.save_async(folder, incremental=True).wait()
        return size_of(folder) / whole - 1

    assert all(0 < growth < 0.05 for growth in run_threads(work, servers=2))
    local = gw.create("local")
    local.load(folder)
    want = np.full((ROWS, DIM), -1, np.float32)
    want[changed] = -2
    assert_array_equal(local.pull("matrix"), want)
    assert_array_equal(local.pull("frozen"), np.ones(ROWS))
    assert stored(local, "table") == {id_: want[id_].tolist() for id_ in set(range(ROWS)) - set(deleted)}
    # Other tools must not take the base for the present weights.
    assert "files" not in json.loads((folder / "gradwire-checkpoint.json").read_bytes())


def test_format_version_2_opens_for_ever(local):
    """The fixture's make.py says what it holds. It is never regenerated: a new version gets a new one."""
    local.load(FIXTURES / "checkpoint-v2" / "chain")
    assert local.get_optimizer() == gw.optim.SGD(lr=1, momentum=0.5)
    assert_array_equal(local.pull(3), np.array([1, 2**40]), strict=True)
    assert_array_equal(local.pull("matrix")[:, 0], [-1, -2.5, -2.5] + [-1] * 61)
    assert stored(local, "table") == {id_: [-2.5 if id_ in (1, 2) else -1] * 2 for id_ in range(64) if id_ != 5}
    assert_array_equal(local.pushpull("coded", np.full(2, 0.25, np.float32)), [-0.5, -0.5])
    # Row 1's momentum is 1.5. The rows of the first save alone are now too old.
    local.row_sparse_push("table", np.array([1]), np.ones((1, 2), np.float32))
    assert stored(local, "table") == {1: [-4.25] * 2, 2: [-2.5] * 2}


def test_inspect_lists_and_verifies(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "checkpoint-v2" / "chain", tmp_path / "copy")
    assert main(["inspect", str(folder)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "'table' table float32 (63, 2) 63 3 sgd(" in text
    assert "3 dense int64 (2,) - 0 none" in text
    assert "Verified: format 2, 4 keys, 2 deltas" in text

    assert main(["inspect", "--json", str(FIXTURES / "checkpoint-v1")]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["version"], len(summary["keys"]), summary["default_optimizer"]["class"]) == (1, 5, "adam")

    damaged = min(folder.glob("*.state.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x55")
    assert main(["inspect", str(folder)]) == 1
    assert damaged.name in capsys.readouterr().err
