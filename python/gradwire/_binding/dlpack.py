"""Reads DLPack capsules. numpy.from_dlpack refuses bfloat16, and makes older producers' memory read-only."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire._binding import abi
from gradwire.errors import ArgumentError

_MAJOR_VERSION = 1
_HOST_DEVICES = (1, 3, 11)  # CPU, and the pinned host memory of CUDA and of ROCm
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(NamedTuple):
    """A DLTensor, as the extension reads it. Strides count elements."""

    address: int
    read_only: bool
    device_type: int
    code: int
    bits: int
    lanes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


class _Export:
    """The base of an array. The capsule is never marked as consumed, so dropping it frees the producer's hold."""

    def __init__(self, capsule: object, tensor: _Tensor) -> None:
        self._capsule = capsule
        itemsize = tensor.bits // 8
        strides = tuple(itemsize * stride for stride in tensor.strides) if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(f"i{itemsize}").str,
            "shape": tensor.shape,
            "strides": strides,
            "data": (tensor.address, tensor.read_only),
        }


def as_array(value: Any) -> tuple[NDArray[Any], str]:
    """An array of same-sized integers over the value's memory, and the name of its true dtype."""
    capsule, tensor = _export(value)
    if tensor.device_type not in _HOST_DEVICES:
        raise ArgumentError(
            f"is on a device of DLPack type {tensor.device_type}, which is unsupported; "
            "use the CPU, or wrap a CUDA array with torch.from_dlpack"
        )
    kind = _TYPE_NAMES.get(tensor.code)
    if kind is None or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        raise ArgumentError(f"has the unsupported DLPack dtype {(tensor.code, tensor.bits, tensor.lanes)}; convert it")
    return np.asarray(_Export(capsule, tensor)), kind if kind == "bool" else f"{kind}{tensor.bits}"


def _export(value: Any) -> tuple[object, _Tensor]:
    try:
        try:
            capsule = value.__dlpack__(max_version=(_MAJOR_VERSION, 0))
        except TypeError:
            capsule = value.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise ArgumentError(f"could not be exported through DLPack: {cause}") from cause
    if (fields := abi.library().read_dlpack(capsule)) is None:
        raise ArgumentError(f"gave a capsule that is not a fresh one of DLPack {_MAJOR_VERSION} or older")
    return capsule, _Tensor(*fields)
