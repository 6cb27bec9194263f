"""Turns compression parameters into the text that the library parses and checks."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from gradwire import _abi
from gradwire.errors import ArgumentError


def to_text(params: Mapping[str, Any] | None) -> dict[bytes, bytes]:
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise ArgumentError(
            f"compression parameters must be None or a dict such as {{'type': 'topk', 'k': 0.01}}, not {params!r}"
        )
    return {
        _abi.c_string(name, "a compression parameter's name"): _value(value, f"the compression parameter {name!r}")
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
    return _abi.c_string(value, what)
