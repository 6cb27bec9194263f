"""Lends callers' arrays to the library: in place if it can use their memory as it is, else through a copy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire._binding import abi, dlpack
from gradwire._binding.abi import Layout, View
from gradwire._binding.cuda import Staging
from gradwire.errors import ArgumentError

# What the library does to a value. Plain ints, since enum flags cost a microsecond to test.
READ = 1
WRITE = 2
UPDATE = READ | WRITE


class Region:
    """Contiguous, aligned, writable memory that its maker keeps alive. It is cheaper to make than an array over it."""

    __slots__ = ("address", "dtype", "shape")

    def __init__(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.address = address
        self.dtype = dtype
        self.shape = shape


class Loan:
    """The memory of one request. It must outlive the request, and copy_back must follow a success.

    An ArgumentError from here is a predicate, such as "is read-only", and the caller adds the subject.
    """

    __slots__ = ("_owners", "copy_backs", "staging")

    def __init__(self) -> None:
        self._owners: list[object] = []
        self.copy_backs: list[Callable[[], object]] = []
        self.staging: Staging | None = None

    @staticmethod
    def _layout(dtype: str, itemsize: int, shape: Sequence[int]) -> Layout:
        return Layout.of(dtype, itemsize, shape)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def _numpy_layout(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Layout:
        return Layout.of(dtype.name, dtype.itemsize, shape)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def _torch_layout(dtype: Any, shape: tuple[int, ...]) -> Layout:
        return Layout.of(str(dtype).removeprefix("torch."), dtype.itemsize, shape)

    def view(self, value: Any, access: int) -> View:
        if type(value) is np.ndarray:
            return self._view_array(value, access)
        if type(value) is Region:
            return value.address, self._numpy_layout(value.dtype, value.shape)
        # Whoever has a tensor has imported torch.
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            return self.view_tensor(value, access)
        mxnet = sys.modules.get("mxnet")
        if mxnet is not None and isinstance(value, mxnet.nd.NDArray):
            return self._stage_mxnet(value, access)
        array, dtype = as_array(value)
        address, layout = self._view_array(array, access)
        return address, (layout if dtype is None else self._layout(dtype, layout.itemsize, layout.shape))

    def _view_array(self, array: NDArray[Any], access: int) -> View:
        dtype, flags = array.dtype, array.flags
        layout = self._numpy_layout(dtype, array.shape)
        if access & WRITE and not flags.writeable:
            raise ArgumentError("is read-only; pass a writable array to receive the result")
        if not (flags.c_contiguous and flags.aligned and dtype.isnative):
            original, array = array, np.empty(array.shape, dtype if dtype.isnative else dtype.newbyteorder())
            if access & READ:
                np.copyto(array, original)
            if access & WRITE:
                _refuse_overlap(original.shape, original.strides)
                self.copy_backs.append(functools.partial(np.copyto, original, array))
        self._owners.append(array)
        return abi.library().address_of(array), layout

    def _stage_mxnet(self, value: Any, access: int) -> View:
        """Through a copy: MXNet's engine knows nothing of a loan, and may rearrange an array that it only reads."""
        if value.stype != "default":
            raise ArgumentError(f"is an MXNet array of type {value.stype}, which is unsupported; pass a dense one")
        array = value.asnumpy()
        if access & WRITE:
            self.copy_backs.append(functools.partial(value._sync_copyfrom, array))
        return self._view_array(array, access)

    def view_tensor(self, tensor: Any, access: int) -> View:
        on_host = tensor.is_cpu
        if not on_host and not tensor.is_cuda:
            raise ArgumentError(f"is on the device {tensor.device}, which is unsupported; move it to the CPU or CUDA")
        try:
            address = tensor.data_ptr()
            layout = self._torch_layout(tensor.dtype, tensor.shape)
        except ArgumentError:
            raise
        except (RuntimeError, TypeError):
            raise _not_dense(tensor) from None
        # A storage may have no memory, as one that FSDP has freed. A tensor's address is then its bare offset.
        if layout.nbytes and address in (0, tensor.storage_offset() * layout.itemsize):
            raise _not_dense(tensor)
        if not on_host:
            return self._stage_cuda(tensor, layout, access), layout
        if not tensor.is_contiguous() or address % layout.itemsize or tensor.is_neg() or tensor.is_conj():
            tensor = self._stage_tensor(tensor.detach(), access)
            address = tensor.data_ptr()
        # Not the tensor: assigning to its `data` would free this memory.
        self._owners.append(tensor.untyped_storage())
        return address, layout

    def _stage_tensor(self, tensor: Any, access: int) -> Any:
        staged = tensor.new_empty(tensor.shape)
        if access & READ:
            _copy_tensor(staged, tensor)
        if access & WRITE:
            _refuse_overlap(tensor.shape, tensor.stride())
            self.copy_backs.append(functools.partial(_copy_tensor, tensor, staged))
        return staged

    def _stage_cuda(self, tensor: Any, layout: Layout, access: int) -> int:
        """An input's address holds its data only once the staging has been downloaded."""
        if access & WRITE:
            _refuse_overlap(tensor.shape, tensor.stride())
        if self.staging is None:
            self.staging = Staging()
            self.copy_backs.append(self.staging.upload)
        return self.staging.add(tensor, layout.nbytes, bool(access & READ), bool(access & WRITE))

    def mirror(self, source: View, target: View) -> None:
        """Fills `target` from the output `source`, before either is copied back."""
        if source[1] != target[1]:
            raise ArgumentError(f"is {target[1]}, but another is {source[1]}; make them alike")
        self.copy_backs.insert(0, functools.partial(abi.library().copy_memory, target[0], source[0], source[1].nbytes))

    def keep(self, owner: object) -> None:
        self._owners.append(owner)

    def copy_back(self) -> None:
        for copy in self.copy_backs:
            copy()


def new_array(dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.empty(shape, numpy_dtype(dtype))


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError("NumPy has no bfloat16; install ml_dtypes, or pass a torch tensor as out") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def as_array(value: Any) -> tuple[NDArray[Any], str | None]:
    """An array over the value's own memory, and its true dtype if the array's only stands in for it."""
    if isinstance(value, np.ndarray):
        return np.asarray(value), None
    if isinstance(value, np.generic):
        array = np.asarray(value)
        array.flags.writeable = False
        return array, None
    try:
        return np.asarray(memoryview(value)), None
    except (TypeError, ValueError, BufferError, NotImplementedError):
        if hasattr(value, "__dlpack__"):
            return dlpack.as_array(value)
    raise ArgumentError(
        f"is of type {type(value).__name__}; pass a NumPy array, a torch tensor, "
        "or an object with DLPack or the buffer protocol"
    )


def _copy_tensor(target: Any, source: Any) -> None:
    # The one mode in which every tensor may be written, whichever mode made it.
    with sys.modules["torch"].inference_mode():
        target.copy_(source)


def _not_dense(tensor: Any) -> ArgumentError:
    return ArgumentError(
        f"is a {type(tensor).__name__} of layout {tensor.layout} with no dense memory of its own, "
        "which is unsupported; pass a plain dense tensor"
    )


def _refuse_overlap(shape: Sequence[int], strides: Sequence[int]) -> None:
    if any(length > 1 and stride == 0 for length, stride in zip(shape, strides, strict=True)):
        raise ArgumentError("is a broadcast view whose elements share memory; pass a copy to receive the result")
