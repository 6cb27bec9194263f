"""Passes compression parameters and residuals to and from the library, which parses and checks them."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping
from typing import Any

from gradwire._binding import abi
from gradwire._binding.batch import Key, one_key
from gradwire._binding.customer import Customer
from gradwire.errors import ArgumentError, ConfigError

MXNET_CODECS = ("1bit", "2bit")
_BYTEPS_CODECS = ("onebit", "topk", "randomk", "dithering")


def to_text(params: Mapping[str, Any] | None) -> dict[bytes, bytes]:
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise ArgumentError(
            f"compression parameters must be None or a dict such as {{'type': 'topk', 'k': 0.01}}, not {params!r}"
        )
    return {
        abi.c_string(name, "a compression parameter's name"): _value(value, f"the compression parameter {name!r}")
        for name, value in params.items()
    }


def _value(value: Any, what: str) -> bytes:
    if type(value).__name__ in ("bool", "bool_"):
        return b"true" if value else b"false"
    if isinstance(value, numbers.Integral):
        return str(int(value)).encode()
    if isinstance(value, numbers.Real):
        return repr(float(value)).encode()
    if not isinstance(value, str):
        raise ArgumentError(f"{what} must be a str, a number or a bool, not {type(value).__name__}")
    return abi.c_string(value, what)


def codec_name(params: Mapping[str, Any]) -> str:
    return str(params.get("type", params.get("compressor", "none"))).lower()


def _whole_number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else None


def byteps_async() -> bool:
    return bool(_whole_number("BYTEPS_ENABLE_ASYNC"))


def with_byteps_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Honours or refuses the variables that change what BytePS's codecs send."""
    name = codec_name(params)
    if name not in _BYTEPS_CODECS:
        return dict(params)
    if os.environ.get("BYTEPS_PARTITION_BYTES"):
        raise ConfigError(
            f"BYTEPS_PARTITION_BYTES changes what {name} sends, but gradwire's chunks have a fixed size; unset it"
        )
    least = _whole_number("BYTEPS_MIN_COMPRESS_BYTES")
    return dict(params) if least is None else {"min_bytes": least, **params}


def residual_keys(customer: Customer) -> dict[Key, tuple[int, ...]]:
    customer.tracker.flush()
    listed = json.loads(abi.library().gw_residual_keys(customer.handle))
    return {found["key"]: tuple(found["shape"]) for found in listed}


def read_residuals(customer: Customer, key: Key) -> bytes:
    customer.tracker.flush()
    return abi.library().gw_read_residuals(customer.handle, one_key(key))


def write_residuals(customer: Customer, key: Key, data: bytes) -> None:
    if not isinstance(data, bytes):
        raise ArgumentError(f"the residuals of key {key!r} must be the bytes that residuals gave, not {type(data)}")
    customer.tracker.flush()
    abi.library().gw_write_residuals(customer.handle, one_key(key), data)
