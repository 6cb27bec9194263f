"""What ids and rows may be, and what is refused."""

import array

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradwire as gw

GRID = np.arange(18, dtype=np.float32).reshape(6, 3)
ROW = np.ones((1, 3), np.float32)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


@pytest.fixture
def kv(local):
    local.init("grid", GRID)
    return local


def test_ids_of_every_kind(kv):
    kinds = [
        [5, 3, 1],
        (5, 3, 1),
        range(5, 0, -2),
        [np.uint64(5), np.int8(3), torch.tensor(1)],
        *(np.array([5, 3, 1], dtype) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i8", ">u8")),
        np.arange(6)[::-2],
        np.frombuffer(b"\0" + np.array([5, 3, 1]).tobytes(), np.int64, offset=1),
        *(torch.tensor([5, 3, 1], dtype=dtype) for dtype in (torch.uint8, torch.int32, torch.int64, torch.uint64)),
        torch.tensor([5, 0, 3, 0, 1])[::2],
        array.array("I", [5, 3, 1]),
        OnlyDLPack(np.array([5, 3, 1], np.uint16)),
    ]
    for scale, ids in enumerate(kinds):
        kv.row_sparse_push("grid", ids, scale * GRID[:3])
        assert_array_equal(kv.pull("grid")[::-2], scale * GRID[:3], repr(ids))
        assert_array_equal(kv.row_sparse_pull("grid", ids), scale * GRID[:3], repr(ids))


@pytest.mark.parametrize("ids", [4, np.int32(4), [[4, 0], [0, 2]], np.array([[4, 0, 1], [0, 2, 1]]).T, [[], []]])
def test_rows_take_the_shape_of_their_ids(kv, ids):
    index = np.array(ids, np.int64)
    assert_array_equal(kv.row_sparse_pull("grid", ids), GRID[index], strict=True)
    kv.row_sparse_push("grid", ids, np.ones((*index.shape, 3), np.float32))
    counts = np.bincount(index.ravel(), minlength=6)[:, None]
    assert_array_equal(kv.pull("grid"), np.where(counts, counts, GRID))


@pytest.mark.parametrize("ids", [[], (), range(0), np.array([]), torch.tensor([]), np.empty(0, np.uint64)])
def test_no_ids_at_all(kv, ids):
    kv.row_sparse_push("grid", ids, [])
    kv.row_sparse_push(["grid"], [ids], [GRID[:0]])
    assert_array_equal(kv.row_sparse_pull("grid", ids), GRID[:0], strict=True)
    assert_array_equal(kv.pull("grid"), GRID)


def test_rows_of_every_kind(kv):
    for rows in (np.zeros((3, 2), np.float32).T, torch.zeros(2, 3), torch.zeros(2, 6)[:, ::2], np.zeros((2, 3), ">f4")):
        assert kv.row_sparse_pull_async("grid", [4, 1], rows).wait() is rows
        assert_array_equal(rows, GRID[[4, 1]])
        kv.row_sparse_push("grid", [0, 2], rows)
        assert_array_equal(kv.pull("grid")[[0, 2]], GRID[[4, 1]])


def test_a_list_of_arrays_for_one_key(kv):
    outs = kv.row_sparse_pull("grid", [4, 1], [np.zeros((2, 3), np.float32), torch.zeros(2, 3)])
    assert_array_equal([np.asarray(out) for out in outs], [GRID[[4, 1]]] * 2)
    first, second = kv.row_sparse_pull("grid", [[4, 1], [5]], [np.zeros_like(GRID[:2]), np.zeros_like(ROW)])
    assert_array_equal(np.concatenate([first, second]), GRID[[4, 1, 5]])

    kv.row_sparse_push("grid", [[4, 1], torch.tensor([4])], [GRID[:2], ROW])
    assert_array_equal(kv.row_sparse_pull("grid", [4, 1]), [GRID[0] + 1, GRID[1]])
    kv.row_sparse_push("grid", [3], [ROW, ROW])
    assert_array_equal(kv.row_sparse_pull("grid", [3]), 2 * ROW)


BAD_CALLS = [
    ("grid", [6], ROW, "6"),
    ("grid", [-1], ROW, "-1"),
    ("grid", [1.0], ROW, "float"),
    ("grid", [True], ROW, "bool"),
    ("grid", [0, np.True_], GRID[:2], "bool"),
    ("grid", np.array([1.0]), ROW, "float64"),
    ("grid", np.array([True]), ROW, "bool"),
    ("grid", torch.tensor([1.0]), ROW, "float32"),
    ("grid", torch.tensor([True]), ROW, "bool"),
    ("grid", [torch.tensor(True)], ROW, "bool"),
    ("grid", OnlyDLPack(np.zeros(1, np.float32)), ROW, "float32"),
    ("grid", [[0, 1], [2]], GRID[:3], "row_ids"),
    ("grid", None, ROW, "NoneType"),
    ("grid", "1", ROW, "str"),
    ("table", [2**63], ROW, "int64"),
    ("table", range(2**63, 2**63 + 1), ROW, "int64"),
    ("table", np.array([2**63], np.uint64), ROW, "int64"),
    ("table", torch.tensor([2**63], dtype=torch.uint64), ROW, "int64"),
    ("bounded", [10], ROW, "10"),
    ("bounded", [-1], ROW, "-1"),
    ("grid", [0], ROW[:, :2], "grid"),
    ("table", [0], np.ones((1, 4), np.float32), "table"),
    ("grid", [0, 1], ROW, "grid"),
    ("grid", [0], ROW.astype(np.float64), "float64"),
    ("grid", [0], [], "empty list"),
    ("grid", [[0], [1], [2]], [ROW, ROW], "list of 3"),
    ("flat", [0], ROW, "flat"),
    ("wide", [0], np.ones((1, 16385), np.float32), "16384"),
    ("nobody", [0], ROW, "nobody"),
    (["table", "grid"], [[0], [6]], [ROW, ROW], "grid"),
    (["table", "grid"], [[0]], [ROW, ROW], "row_ids"),
]


def refuse_bad_calls(kv):
    for key, ids, rows, words in BAD_CALLS:
        for call in (kv.row_sparse_push, kv.row_sparse_pull, kv.row_sparse_push_async, kv.row_sparse_pull_async):
            with pytest.raises(gw.ArgumentError, match=words):
                call(key, ids, rows)
    with pytest.raises(gw.ArgumentError, match="2-D"):
        kv.row_sparse_pull("flat", [0])
    with pytest.raises(gw.ArgumentError, match="read-only"):
        kv.row_sparse_pull("grid", [0], np.broadcast_to(ROW, (1, 3)))
    for whole in (lambda: kv.pull("table"), lambda: kv.push("table", GRID[:0])):
        with pytest.raises(gw.ArgumentError, match="table"):
            whole()
    with pytest.raises(gw.ArgumentError, match="grid"):
        kv.table_info("grid")


def test_bad_calls_change_nothing_and_use_no_round(run_threads):
    def work(create):
        kv = create()
        kv.init(["grid", "flat", "wide"], [GRID, GRID[0], np.zeros((1, 16385), np.float32)])
        kv.init_table("table", 3)
        kv.init_table("bounded", 3, height=10)
        if kv.rank == 0:
            refuse_bad_calls(kv)
        for key, first in (("grid", GRID[0]), ("table", [0] * 3), ("bounded", [0] * 3)):
            kv.row_sparse_push(key, [5], (1 + kv.rank) * ROW)
            assert_array_equal(kv.row_sparse_pull(key, [5, 0]), [[3] * 3, first])
        assert_array_equal(kv.pull("grid")[:5], GRID[:5])
        kv.barrier()

    run_threads(work)
    assert_array_equal(ROW, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 0},
        {"dim": 16385},
        {"dim": 2.0},
        {"initializer": "xavier"},
        {"scale": -1},
        {"mean": float("nan")},
        {"seed": 0.5},
        {"height": 0},
        {"admit_after": 0},
        {"max_age": -1},
        {"max_rows": 0},
        {"max_bytes": 1e9},
        {"evict": "lru"},
    ],
    ids=str,
)
def test_a_bad_table_is_not_created(local, options):
    with pytest.raises(gw.ArgumentError, match=next(iter(options))):
        local.init_table("table", **{"dim": 4, "initializer": "normal", **options})
    local.init_table("table", 5)
    assert local.row_sparse_pull("table", [1]).shape == (1, 5)
