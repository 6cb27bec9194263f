"""The binding of libmxnet's dependency engine. No other module knows its symbols, and only mxnet.c its layouts.

The C API can push an operation but not end it, tell whether two arrays share memory, leave oneDNN's layouts, or reach a
sparse array's indices without waiting. Those use the C++ ABI of MXNet 1.9, which is its last release line.

Calls that cannot wait keep the GIL. The caller, the engine's threads and the completion thread all want it, so each
release would cost two thread switches.
"""

from __future__ import annotations

import ctypes
import math
import os
import struct
from collections.abc import Callable, Collection, Sequence
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP
from numpy.typing import NDArray

if not mx.__version__.startswith("1.9."):
    raise ImportError(f"gradwire.mxnet needs MXNet 1.9, not {mx.__version__}: pip install mxnet==1.9.1", name="mxnet")

_CPU_CONTEXT = (c_int * 2)(1, 0)
# FnProperty::kCPUPrioritized: these run on threads of their own, so they never queue behind a backward pass.
_PRIORITIZED = byref(c_int(3))
_RUNTIME_ERROR_BYTES = 64
_GPU = 2
_DTYPES = {code: np.dtype(kind) for code, kind in _DTYPE_MX_TO_NP.items() if kind is not None}

_Start = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)
_Method = PYFUNCTYPE(None, c_void_p)
# The naive engine runs an operation to its end inside the push, which takes the completion thread.
IS_NAIVE = os.environ.get("MXNET_ENGINE_TYPE", "").startswith("Naive")
_push = (CFUNCTYPE if IS_NAIVE else PYFUNCTYPE)(
    c_int, _Start, c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_int, c_char_p, c_bool
)(("MXEnginePushAsyncND", _LIB))
_queries = ctypes.PyDLL(_LIB._name, handle=_LIB._handle)
_construct_error = CFUNCTYPE(None, c_void_p, c_char_p)(("_ZNSt13runtime_errorC1EPKc", _LIB))
_destroy_error = _Method(("_ZNSt13runtime_errorD1Ev", _LIB))
_REORDER = "_ZNK5mxnet7NDArray20Reorder2DefaultAsyncEv"
_reorder = _Method((_REORDER, _LIB)) if hasattr(_LIB, _REORDER) else None
# A method that returns an object takes its address first.
_AUX_DATA = "_ZNK5mxnet7NDArray8aux_dataEm"
_aux_data = PYFUNCTYPE(None, c_void_p, c_void_p, c_size_t)((_AUX_DATA, _LIB))
_ALLOCATE = "_ZNK5mxnet7NDArray13CheckAndAllocERKSt6vectorINS_6TShapeESaIS2_EE"
_allocate = CFUNCTYPE(None, c_void_p, c_void_p)((_ALLOCATE, _LIB))
_INT64 = np.dtype(np.int64)
DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# What the extension calls, in the order of its table in mxnet.c.
FUNCTIONS = (
    "MXEnginePushAsyncND",
    "MXNDArrayGetStorageType",
    "MXNDArrayGetDType",
    "MXNDArrayGetContext",
    "MXNDArrayGetShapeEx64",
    "MXNDArrayGetData",
    "MXShallowCopyNDArray",
    "MXNDArrayFree",
    _AUX_DATA,
    _ALLOCATE,
    _REORDER,
)


class _Shape(ctypes.Structure):
    """TShape. With up to four dimensions it owns no memory."""

    _fields_ = (("ndim", c_int), ("heap_size", c_int), ("sizes", c_int64 * 4), ("heap", c_void_p))


class _Blob(ctypes.Structure):
    """TBlob, with room to spare for the fields that are not read."""

    _fields_ = (("address", c_void_p), ("shape", _Shape), ("rest", c_int64 * 16))


class Completion(ctypes.Structure):
    """engine::CallbackOnComplete. Calling it, exactly once, ends the operation."""

    _fields_ = (("callback", PYFUNCTYPE(None, c_void_p, c_void_p, c_void_p)), ("engine", c_void_p), ("block", c_void_p))

    def __call__(self, failure: str | None) -> None:
        if failure is None:
            self.callback(self.engine, self.block, None)
            return
        # The engine copies it, and throws the copy at whoever reads an array that the operation was to write.
        error = ctypes.create_string_buffer(_RUNTIME_ERROR_BYTES)
        _construct_error(error, failure.encode(errors="replace"))
        self.callback(self.engine, self.block, error)
        _destroy_error(error)


class Pusher:
    """Pushes operations that `start(ticket, completion)` begins, on a thread of the engine's. It must not raise."""

    def __init__(self, start: Callable[[int, Completion], None]) -> None:
        def enter(_context: int, completion: int, ticket: int) -> None:
            start(ticket, Completion.from_buffer_copy(Completion.from_address(completion)))

        self._enter = _Start(enter)

    def push(self, ticket: int, reads: Sequence[Any], writes: Sequence[Any], priority: int) -> None:
        # An operation that names a variable twice waits for itself.
        written = _by_variable(writes)
        read = [handle for variable, handle in _by_variable(reads).items() if variable not in written] if reads else []
        arrays = _pointers(read), len(read), _pointers(written.values()), len(written)
        check_call(_push(self._enter, ticket, None, _CPU_CONTEXT, *arrays, _PRIORITIZED, priority, b"gradwire", False))


def function_table() -> bytes:
    """The addresses of FUNCTIONS. Only the last may be missing."""
    found: list[Any] = [getattr(_LIB, name) if name != _REORDER else _reorder for name in FUNCTIONS]
    return _pointers([ctypes.cast(function, c_void_p).value or 0 for function in found])


def _pointers(addresses: Collection[int]) -> bytes:
    return struct.pack(f"{len(addresses)}P", *addresses)


def _by_variable(arrays: Sequence[Any]) -> dict[int | None, int]:
    """An NDArray begins with a pointer to its storage, which its views share and which has one engine variable."""
    return {c_void_p.from_address(array.handle.value).value: array.handle.value for array in arrays}


def describe(array: Any) -> tuple[tuple[int, ...], np.dtype[Any], bool]:
    """The shape, the dtype, and whether it is on a GPU."""
    handle, ndim, sizes, dtype, device, index = array.handle, c_int(), POINTER(c_int64)(), c_int(), c_int(), c_int()
    check_call(
        _queries.MXNDArrayGetDType(handle, byref(dtype))
        or _queries.MXNDArrayGetContext(handle, byref(device), byref(index))
        or _queries.MXNDArrayGetShapeEx64(handle, byref(ndim), byref(sizes))
    )
    return tuple(sizes[: ndim.value]), _DTYPES[dtype.value], device.value == _GPU


def make_row_major(array: Any) -> None:
    """Queues the undoing of a blocked layout, in which oneDNN leaves a convolution's weights and outputs."""
    if _reorder is not None:
        _reorder(array.handle)


def address(array: Any) -> int:
    """The array's own memory. Valid only inside an operation that names it and that follows make_row_major."""
    found = c_void_p()
    check_call(_queries.MXNDArrayGetData(array.handle, byref(found)))
    return found.value or 0


def view(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like address, as an array."""
    return _memory_at(address(array) if math.prod(shape) else None, shape, dtype)


def row_ids(array: Any) -> NDArray[np.int64]:
    """A row_sparse array's own indices. Valid only inside an operation that names it."""
    blob = _Blob()
    _aux_data(byref(blob), array.handle, 0)
    return _memory_at(blob.address, (blob.shape.sizes[0],), _INT64)


def set_row_ids(array: Any, ids: NDArray[np.int64]) -> None:
    """Resizes a row_sparse array, and leaves its rows undefined. Valid only inside an operation that writes it."""
    shape = _Shape(ndim=1, sizes=(len(ids),))
    begin = ctypes.addressof(shape)
    end = begin + ctypes.sizeof(shape)
    _allocate(array.handle, (c_void_p * 3)(begin, end, end))  # A std::vector of that one shape.
    row_ids(array)[:] = ids


def _memory_at(address: int | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size_bytes = dtype.itemsize * math.prod(shape)
    if not size_bytes:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size_bytes).from_address(address or 0)))
