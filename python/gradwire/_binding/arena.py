"""Arrays in the memory that a job's processes on one host share."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire._binding import abi
from gradwire._binding.memory import numpy_dtype
from gradwire.errors import ArgumentError

_LENGTHS = range(sys.maxsize + 1)


class _Block:
    """The base of an array. Its memory is freed once the last view of it has gone."""

    def __init__(self, store: int, nbytes: int) -> None:
        address = abi.library().gw_alloc(store, nbytes)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}
        # At exit, hooks that run later may still read the array.
        weakref.finalize(self, _free, address).atexit = False


def _free(address: int) -> None:
    # A forked child's mapping goes with the child.
    if abi.in_use():
        abi.library().gw_free(address)


def allocate(store: int, nbytes: int) -> NDArray[np.uint8]:
    return np.asarray(_Block(store, nbytes))


def empty(store: int, shape: Any, dtype: Any) -> NDArray[Any]:
    given = shape if isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0 else [shape]
    lengths = [abi.c_integer(length, "each length of a shape", _LENGTHS) for length in given]
    kind = _dtype(dtype)
    nbytes = abi.c_integer(kind.itemsize * math.prod(lengths), "an array's size in bytes", _LENGTHS)
    try:
        return np.ndarray(lengths, kind, allocate(store, nbytes))
    except ValueError as cause:
        raise ArgumentError(f"NumPy cannot make an array of shape {tuple(lengths)}: {cause}") from None


def _dtype(given: Any) -> np.dtype[Any]:
    try:
        kind = numpy_dtype(given) if isinstance(given, str) else np.dtype(given)
    except ArgumentError:
        raise
    except (SyntaxError, TypeError, ValueError):
        kind = None
    # NumPy takes None for float64.
    if given is None or kind is None or kind.name not in abi.DTYPES or not kind.isnative:
        raise ArgumentError(f"dtype must be one of {', '.join(abi.DTYPES)}, not {given!r}")
    return kind
