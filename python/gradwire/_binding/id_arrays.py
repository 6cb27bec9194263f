"""Turns whatever a caller gives as row ids into int64, exactly or not at all."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire._binding import abi
from gradwire._binding.abi import View
from gradwire._binding.memory import READ, Loan, as_array
from gradwire.errors import ArgumentError

_INT64 = np.dtype(np.int64)
_IDS = range(-(2**63), 2**63)


def view(loan: Loan, ids: Any) -> View:
    """Like Loan.view, whose refusals are predicates too."""
    if type(ids) is np.ndarray:
        return loan.view(ids if ids.dtype is _INT64 else _from_array(ids), READ)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(ids, torch.Tensor):
        return loan.view(ids if ids.dtype is torch.int64 else _from_tensor(torch, ids), READ)
    if isinstance(ids, list | tuple | range | numbers.Number):
        return loan.view(_from_numbers(ids), READ)
    mxnet = sys.modules.get("mxnet")
    if mxnet is not None and isinstance(ids, mxnet.nd.NDArray):
        return loan.view(_from_array(ids.asnumpy()), READ)
    array, dtype = as_array(ids)
    if dtype is not None and array.size:
        if "int" not in dtype:
            raise _not_integers(dtype)
        array = array.view(dtype)
    return loan.view(_from_array(array), READ)


def _from_array(array: NDArray[Any]) -> NDArray[np.int64]:
    # With no elements the dtype means nothing: numpy.array([]) is of floats.
    if not array.size:
        return np.empty(array.shape, _INT64)
    if array.dtype.kind not in "iu":
        raise _not_integers(array.dtype.name)
    if array.dtype.kind == "u" and array.itemsize == 8 and (largest := int(array.max())) not in _IDS:
        raise ArgumentError(f"holds {largest}, which int64 cannot; view unsigned hashes as int64 to use all 64 bits")
    return array.astype(_INT64, order="C", copy=False)


def _from_tensor(torch: Any, tensor: Any) -> Any:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.numel() and not dtype.startswith(("int", "uint")):
        raise _not_integers(dtype)
    try:
        # Only uint64 needs its values read. Other ids are widened on their own device, which does not block the host.
        return _from_array(tensor.cpu().numpy()) if dtype == "uint64" else tensor.to(torch.int64)
    except (RuntimeError, TypeError) as cause:
        raise ArgumentError(f"cannot be converted to int64: {cause}") from cause


def _from_numbers(ids: Any) -> NDArray[np.int64]:
    """NumPy's own inference would let True pass for 1, and round a mix of large and negative ids to floats."""
    try:
        if isinstance(ids, range) or (isinstance(ids, list | tuple) and set(map(type, ids)) <= {int}):
            return np.fromiter(ids, _INT64, len(ids))
        items = np.array(ids, object)
        # A tensor of one bool has __index__, so scalars are unwrapped first.
        plain = (item.item() if hasattr(item, "item") else item for item in items.flat)
        exact = [abi.c_integer(item, "each id", _IDS) for item in plain]
    except OverflowError:
        raise ArgumentError(f"holds an id outside int64's range, {_IDS[0]} to {_IDS[-1]}") from None
    except (RuntimeError, TypeError, ValueError) as cause:
        raise ArgumentError(f"is not an array of integers: {cause}") from None
    return np.array(exact, _INT64).reshape(items.shape)


def _not_integers(dtype: str) -> ArgumentError:
    return ArgumentError(f"has the dtype {dtype}; pass integers, which name every row exactly")
