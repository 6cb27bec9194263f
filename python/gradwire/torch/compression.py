"""Horovod's and BytePS's compressors, which are objects with two methods, and codecs, which are dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import torch

__all__ = ["Codec", "Compression", "Compressor"]

# The parameters of Store.set_gradient_compression.
Codec = Mapping[str, Any]


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The tensor to exchange, and what decompress needs."""

    def decompress(self, tensor: torch.Tensor, context: Any) -> torch.Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        narrows = self._dtype is not None and tensor.is_floating_point() and tensor.element_size() > 2
        return tensor.to(self._dtype) if narrows else tensor, tensor.dtype

    def decompress(self, tensor: torch.Tensor, context: torch.dtype) -> torch.Tensor:
        return tensor.to(context)


class Compression:
    """How floats travel. 16-bit ones are still summed in float32."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
