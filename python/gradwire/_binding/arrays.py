"""Lends a mapping of names to arrays, of any dtype, to publish and fetch."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gradwire._binding import abi
from gradwire._binding.abi import Layout, View
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, Loan
from gradwire.errors import ArgumentError, Error

# gw_array: the name, dtype, address, bytes and shape.
Array = tuple[bytes, bytes, int, int, tuple[int, ...]]


def publish(customer: Customer, given: Mapping[str, Any]) -> int:
    library, loan = abi.library(), ArrayLoan()
    version = library.Handle()
    customer.tracker.run(loan, library.gw_publish, customer.handle, loan.arrays(given, READ), version)
    return version.value


class ArrayLoan(Loan):
    """Only bytes are moved, so a dtype is just a name. NumPy, ml_dtypes and torch agree on those."""

    __slots__ = ("_tensors",)

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[Any] = []

    def arrays(self, given: Mapping[str, Any], access: int) -> tuple[Array, ...]:
        if not hasattr(given, "items"):
            raise ArgumentError(f"expected names and arrays, such as a state_dict(), not a {type(given).__name__}")
        arrays = []
        # The library knows tied arrays by their address, so they must share their copy too.
        views: dict[Hashable, View] = {}
        for name, value in list(given.items()):
            encoded = abi.c_string(name, f"the name {name!r}")
            try:
                identity = self._identify(value)
                if identity not in views:
                    views[identity] = self.view(value, access)
            except ArgumentError as refusal:
                raise ArgumentError(f"the entry {name!r} {refusal}") from refusal.__cause__
            except (RuntimeError, TypeError, ValueError) as cause:
                if isinstance(cause, Error):
                    raise
                raise ArgumentError(f"the entry {name!r} cannot be read as an array: {cause}") from cause
            address, layout = views[identity]
            arrays.append((encoded, layout.dtype.encode(), address, layout.nbytes, layout.shape))
        return tuple(arrays)

    def note_writes(self) -> None:
        """Tells torch that the tensors have changed, which it cannot see for itself."""
        if not self._tensors:
            return
        torch = sys.modules["torch"]
        # A backward pass that saved the old weights now raises, as after any change in place.
        torch.autograd.graph.increment_version([tensor for tensor in self._tensors if not tensor.is_inference()])
        # Autocast would go on using its casts of them until its block ends.
        torch.clear_autocast_cache()

    def _identify(self, value: Any) -> Hashable:
        """Equal for two values that are the same elements."""
        self.keep(value)
        if isinstance(value, np.ndarray):
            return abi.library().address_of(value), value.dtype, value.shape, value.strides, value.flags.writeable
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return id(value)
        if value.is_quantized:
            raise ArgumentError("is quantized, and its scale is not in its memory; pass int_repr() and the scale")
        if hasattr(type(value), "full_tensor"):
            raise ArgumentError("is a DTensor, of which this rank has only a part; pass its full_tensor()")
        self._tensors.append(value)
        if value.layout is not torch.strided or value.is_nested:
            return id(value)
        flips = value.is_conj(), value.is_neg()
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), flips

    @staticmethod
    def _layout(dtype: str, itemsize: int, shape: Sequence[int]) -> Layout:
        return Layout(0, tuple(shape), dtype, itemsize, itemsize * math.prod(shape))

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def _numpy_layout(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Layout:
        # MXNet spells bfloat16 as a record of one field.
        if dtype.names == ("bfloat16",):
            return ArrayLoan._layout("bfloat16", dtype.itemsize, shape)
        if dtype.hasobject or dtype.names is not None:
            raise ArgumentError(f"has the dtype {dtype}, of objects or records; pass arrays of numbers")
        return ArrayLoan._layout(dtype.name, dtype.itemsize, shape)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def _torch_layout(dtype: Any, shape: tuple[int, ...]) -> Layout:
        return ArrayLoan._layout(str(dtype).removeprefix("torch."), dtype.itemsize, shape)
