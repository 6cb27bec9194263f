"""What the C extension borrows by itself, for how long, and what it leaves to Python."""

import array
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradwire as gw
from gradwire._binding import abi
from gradwire._binding.memory import Loan

PLAIN = {
    "array": lambda: np.ones((2, 3), np.float32),
    "no dimensions": lambda: np.ones((), np.int64),
    "buffer": lambda: array.array("h", [1, 1]),
    "tensor": lambda: torch.ones(4, 3, dtype=torch.bfloat16)[1:3],
    "parameter": lambda: torch.nn.Parameter(torch.ones(2, 1)),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_values_need_no_preparing_and_leak_no_reference(local, monkeypatch, kind):
    value, out = PLAIN[kind](), PLAIN[kind]()
    local.init(["a", 1], [value, value])
    monkeypatch.delattr(Loan, "view")
    before = sys.getrefcount(value), sys.getrefcount(out)
    local.allreduce(value, "max")
    local.allreduce_async(value).wait()
    local.push("a", value)
    local.pull_async("a", out).wait()
    local.pushpull(["a", 1], [value, out])
    assert out.tolist() == value.tolist() == PLAIN[kind]().tolist()
    assert (sys.getrefcount(value), sys.getrefcount(out)) == before


def test_plain_rows_need_no_preparing(local, monkeypatch):
    local.init_table("t", 2)
    monkeypatch.delattr(Loan, "view")
    local.row_sparse_push("t", np.array([5, 5, 9]), torch.ones(3, 2))
    assert_array_equal(local.row_sparse_pull("t", torch.tensor([9, 5]), np.empty((2, 2), np.float32)), [[1, 1], [2, 2]])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones((2, 3)).T,
        lambda: np.ones(2, ">f4"),
        lambda: np.ones(2, np.uint16),
        lambda: np.frombuffer(bytearray(9), np.float32, 2, 1),
        lambda: np.datetime64(1, "s"),
        lambda: b"read-only",
        lambda: (0, (1, (1,))),
        lambda: torch.ones(2, 3).T,
        lambda: torch.ones(1).expand(3),
        lambda: torch.ones(1, dtype=torch.complex64).conj().imag,
        lambda: torch.ones(2, dtype=torch.complex64),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).as_subclass(Subclass),
        lambda: torch.frombuffer(bytearray(9), dtype=torch.float32, count=2, offset=1),
    ],
)
def test_anything_else_is_declined(local, make):
    with pytest.raises(abi.NotPlain):
        abi.library().gw_init(local._customer.handle, "k", make())


@pytest.mark.parametrize("start", [0, 4])
def test_a_view_of_a_freed_storage_is_refused(local, start):
    local.init("k", np.zeros(4, np.float32))
    view = torch.zeros(8)[start : start + 4]
    view.untyped_storage().resize_(0)
    with pytest.raises(gw.ArgumentError, match="no dense memory"):
        local.pull("k", view)


def borrow_until_the_round_ends(create):
    kv = create()
    kv.init(["bytes", "tensor"], [np.zeros(4, np.uint8), np.zeros(4, np.float32)])
    kv.barrier()
    gate = create()
    if kv.rank == 1:
        gate.barrier()
        kv.push(["bytes", "tensor"], [np.ones(4, np.uint8), np.ones(4, np.float32)])
        return
    resizable, memory = bytearray(b"\1" * 4), np.ones(4, np.float32)
    tensor, alive = torch.from_numpy(memory), weakref.ref(memory)
    handle = kv.pushpull_async(["bytes", "tensor"], [resizable, tensor])
    tensor.data = torch.zeros(1)
    del memory
    gc.collect()
    assert alive() is not None
    with pytest.raises(BufferError):
        resizable.append(0)
    gate.barrier()
    handle.wait()
    resizable.append(0)
    assert resizable == b"\2\2\2\2\0" and alive() is None


def test_memory_stays_put_until_its_request_completes(run_threads):
    run_threads(borrow_until_the_round_ends)
