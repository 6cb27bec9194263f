"""Translates BytePS's compression options to gradwire's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradwire._binding import codec_settings
from gradwire.errors import ArgumentError

_BYTEPS_CODECS = ("onebit", "topk", "randomk", "dithering")
_MXNET_CODECS = ("2bit", "1bit")
_DECLARED = {
    "byteps_compressor_type": "compressor",
    "byteps_compressor_k": "k",
    "byteps_compressor_onebit_scaling": "scaling",
    "byteps_ef_type": "ef",
    "byteps_momentum_type": "momentum",
    "byteps_momentum_mu": "momentum_mu",
    "byteps_seed": "seed",
    "byteps_dithering_partition": "partition",
    "byteps_dithering_normalize": "normalize",
}


def codec_of(params: Mapping[str, Any] | None) -> str:
    return str(params.get("type", params.get("compressor", "none"))).lower() if params else "none"


def from_trainer(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """BytePS's codecs keep BytePS's defaults when "compressor" names them, so that its scripts train as before."""
    codec_settings.to_text(given)  # Refuses what is not a dict of plain values.
    params = dict(given or {})
    if params.pop("fp16", False) and codec_of(params) == "none":
        params.pop("compressor", None)
        params["type"] = "fp16"
    if params.get("compressor") in _BYTEPS_CODECS:
        params.setdefault("ef", "none")
    if params.get("compressor") == "onebit":
        params.setdefault("scaling", False)
    return codec_settings.with_byteps_settings(params)


def from_declaration(options: Mapping[str, Any]) -> dict[str, Any]:
    """As in BytePS, an option that lacks the prefix is ignored."""
    params = {}
    for option, value in options.items():
        if option in _DECLARED:
            # BytePS passes a bool through str.
            params[_DECLARED[option]] = value.lower() if value in ("True", "False") else value
        elif option.startswith("byteps_"):
            raise ArgumentError(f"there is no option {option!r}; use {', '.join(_DECLARED)}")
    return from_trainer(params)


def with_momentum(params: dict[str, Any], optimizer: Any, sparse_gradients: bool) -> dict[str, Any]:
    """Gives "nesterov" the optimizer's momentum, which the caller then turns off."""
    if sparse_gradients:
        raise ArgumentError(
            "'nesterov' takes over the optimizer's momentum, so row_sparse gradients would have none; "
            "leave 'momentum' out of compression_params"
        )
    params = {"momentum_mu": getattr(optimizer, "momentum", 0), **params}
    if not params["momentum_mu"]:
        raise ArgumentError(
            f"'nesterov' takes over the optimizer's momentum, but this {type(optimizer).__name__} has none; "
            "give it one, or put 'momentum_mu' in compression_params"
        )
    return params


def with_rate(params: dict[str, Any], rate: float) -> dict[str, Any] | None:
    """None if the rate changes nothing: MXNet's codecs take none, and no residual can be scaled to a rate of 0."""
    return {**params, "lr": rate} if rate > 0 and codec_of(params) not in ("none", *_MXNET_CODECS) else None
