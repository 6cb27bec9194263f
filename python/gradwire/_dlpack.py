"""Reads DLPack capsules. numpy.from_dlpack refuses bfloat16, and makes older producers' memory read-only."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.errors import ArgumentError

_MAJOR_VERSION = 1
_HOST_DEVICES = (1, 3, 11)  # CPU, and the pinned host memory of CUDA and of ROCm
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY_OR_COPIED = 0b11


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Export:
    """The base of an array. The capsule is never marked as consumed, so dropping it frees the producer's hold."""

    def __init__(self, capsule: object, tensor: _Tensor, read_only: bool) -> None:
        self._capsule = capsule
        itemsize = tensor.bits // 8
        strides = tuple(itemsize * stride for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(f"i{itemsize}").str,
            "shape": tuple(tensor.shape[: tensor.ndim]),
            "strides": strides,
            # An empty tensor may have no address, but NumPy wants one.
            "data": ((tensor.data or ctypes.addressof(tensor)) + tensor.byte_offset, read_only),
        }


def as_array(value: Any) -> tuple[NDArray[Any], str]:
    """An array of same-sized integers over the value's memory, and the name of its true dtype."""
    capsule, tensor, read_only = _export(value)
    if tensor.device_type not in _HOST_DEVICES:
        raise ArgumentError(
            f"is on a device of DLPack type {tensor.device_type}, which is unsupported; "
            "use the CPU, or wrap a CUDA array with torch.from_dlpack"
        )
    kind = _TYPE_NAMES.get(tensor.code)
    if kind is None or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        raise ArgumentError(f"has the unsupported DLPack dtype {(tensor.code, tensor.bits, tensor.lanes)}; convert it")
    return np.asarray(_Export(capsule, tensor, read_only)), kind if kind == "bool" else f"{kind}{tensor.bits}"


def _export(value: Any) -> tuple[object, _Tensor, bool]:
    try:
        try:
            capsule = value.__dlpack__(max_version=(_MAJOR_VERSION, 0))
        except TypeError:
            capsule = value.__dlpack__()
        name = _capsule_name(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise ArgumentError(f"could not be exported through DLPack: {cause}") from cause
    if name == b"dltensor":
        return capsule, _Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.major == _MAJOR_VERSION:
            return capsule, versioned.tensor, bool(versioned.flags & _READ_ONLY_OR_COPIED)
    raise ArgumentError(f"gave a capsule that is not a fresh one of DLPack {_MAJOR_VERSION} or older")
