"""Gives a blocking call its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.torch._common.untraced import untraced
from gradwire.torch.compression import Compressor

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@untraced
class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Step, backward: Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.reverse = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.reverse(gradients)


def differentiable(tensors: Sequence[Tensor], forward: Step, backward: Step) -> list[Tensor]:
    """One node for all, so that a rank which leaves an output unused still sends its zeros."""
    return list(_Collective.apply(forward, backward, *tensors)) if tensors else []


def differentiable_compressed(
    tensors: Sequence[Tensor], compressor: Compressor, forward: Step, backward: Step
) -> list[Tensor]:
    """`differentiable` of the compressed tensors, whose outputs are then decompressed."""
    pairs = [compressor.compress(tensor) for tensor in tensors]
    outputs = differentiable([compressed for compressed, _ in pairs], forward, backward)
    return [compressor.decompress(output, context) for output, (_, context) in zip(outputs, pairs, strict=True)]


def gradient_name(name: str | None) -> str | None:
    return None if name is None else f"{name} (backward)"
