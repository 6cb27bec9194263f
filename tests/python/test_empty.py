"""kv.empty: arrays in the arena."""

import gc
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import is_in_arena, wait_until
from numpy.testing import assert_array_equal

import gradwire as gw


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        (3, "float32", (3,)),
        (np.int64(2), np.float64, (2,)),
        ((), "int8", ()),
        ([2, 0], np.dtype("bool"), (2, 0)),
        (np.array([2, 3]), "bfloat16", (2, 3)),
        ((1, 2), ml_dtypes.bfloat16, (1, 2)),
    ],
)
def test_it_takes_numpys_shapes_and_dtypes(local, shape, dtype, expected):
    array = local.empty(shape, dtype)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, expected, np.dtype(dtype))
    array[...] = 1
    assert_array_equal(local.allreduce(array, "max"), np.ones(expected, dtype))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        (-1, "float32", "from 0 to"),
        ((2, 1.5), "float32", "must be an int"),
        (None, "float32", "must be an int"),
        ((2**40, 2**40), "float32", "size in bytes"),
        ((1,) * 100, "float32", "shape"),
        *((3, dtype, "dtype must be one of") for dtype in (None, object, "complex64", "nonsense", ">f4", 7)),
    ],
)
def test_bad_input_is_refused(local, shape, dtype, message):
    with pytest.raises(gw.ArgumentError, match=message):
        local.empty(shape, dtype)


def test_too_much_is_a_resource_error(local):
    with pytest.raises(gw.ResourceError):
        local.empty(2**60, "uint8")


def use_the_arena():
    kv = gw.create("dist_sync")
    array, ramp = kv.empty((300, 1000)), np.arange(300_000, dtype=np.float32).reshape(300, 1000)
    address = array.ctypes.data
    assert array.dtype == np.float32 and is_in_arena(address)
    array[:] = ramp * (kv.rank + 1)
    assert_array_equal(kv.allreduce(array), 3 * ramp)
    kv.init("k", array)
    assert_array_equal(kv.pushpull("k", array), 6 * ramp)

    if (child := os.fork()) == 0:
        saw_it = (array == 6 * ramp).all()
        array[:] = -1
        del array
        gc.collect()
        os._exit(0 if saw_it else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(kv.allreduce(array), 12 * ramp)

    kv.barrier()
    gw.shutdown()
    with pytest.raises(gw.ArgumentError, match="closed"):
        kv.empty(1)
    row = array[7]
    del array
    assert_array_equal(row, 12 * ramp[7])
    assert is_in_arena(address)
    del row
    assert not is_in_arena(address)


def fork_and_go_on_writing():
    kv = gw.create("dist_sync")
    array, children = kv.empty(1 << 22), []
    array[:] = 0
    assert is_in_arena(array.ctypes.data)
    go, let_go = os.pipe()
    for step in range(3):
        array[step::5000] = step + 1
        expected = array.copy()
        if (child := os.fork()) == 0:
            os.close(let_go)
            os.read(go, 1)
            os._exit(0 if np.array_equal(array, expected) else 1)
        children.append(child)
    array[:] = 9
    with_copy = anonymous_bytes()
    os.close(let_go)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
    wait_until(lambda: anonymous_bytes() < with_copy - 0.9 * array.nbytes, "the parent to drop its children's copy")


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def use_the_arena_and_fork():
    fork_and_go_on_writing()
    use_the_arena()


def test_it_is_shared_survives_a_fork_and_its_store_and_is_freed_with_its_last_view(run_workers):
    run_workers(use_the_arena_and_fork)
