"""Horovod's SyncBatchNorm, on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from gradwire.errors import ArgumentError
from gradwire.torch._common.collectives import ReduceOp, reduce
from gradwire.torch._common.session import current, size
from gradwire.torch._common.untraced import untraced


@untraced
class SyncBatchNorm(_BatchNorm):
    """Batch normalization by the statistics of all ranks' batches, which may differ in size, or be empty."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ArgumentError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _statistics(values.detach())
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        output: Tensor = _Normalize.apply(values, mean, (variance + self.eps).rsqrt(), count)
        if self.weight is not None:
            output = output * _by_channel(self.weight, output)
        if self.bias is not None:
            output = output + _by_channel(self.bias, output)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)


def _statistics(values: Tensor) -> tuple[int, Tensor, Tensor]:
    """Sums are all that travel, so a rank that has joined counts for nothing. In float64 they do not cancel."""
    own_count = values.numel() // values.shape[1]
    sums = values.new_zeros(3, values.shape[1], dtype=torch.float64)
    if own_count:
        variance, mean = (each.double() for each in torch.var_mean(values, _other_dims(values), correction=0))
        sums = own_count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    counts, total, squares = _sum(sums, "statistics")
    if (count := int(counts[0])) < 2:
        raise ArgumentError(f"batch normalization needs more than 1 value per channel when training, not {count}")
    mean = total / count
    return count, mean.to(values.dtype), (squares / count - mean.square()).clamp(min=0).to(values.dtype)


@untraced
class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, mean: Tensor, scale: Tensor, count: int) -> Tensor:
        context.save_for_backward(values, mean, scale)
        context.count = count
        return (values - _by_channel(mean, values)) * _by_channel(scale, values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        values, mean, scale = context.saved_tensors
        normal, dims = (values - _by_channel(mean, values)) * _by_channel(scale, values), _other_dims(values)
        shift, slope = (
            _sum(torch.stack([gradient.sum(dims), (gradient * normal).sum(dims)]), "gradient") / context.count
        )
        centered = gradient - _by_channel(shift, values) - normal * _by_channel(slope, values)
        return centered * _by_channel(scale, values), None, None, None


def _sum(tensor: Tensor, what: str) -> Tensor:
    return reduce(current(), tensor, f"sync_batch_norm.{what}", ReduceOp.Sum, in_place=True).wait()


def _other_dims(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))
