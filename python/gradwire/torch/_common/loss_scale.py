"""Tells by how much a GradScaler has multiplied the gradients of the backward pass that is running.

Residuals outlive a change of scale, so they are kept unscaled. Neither a DDP hook nor an optimizer is given the
program's scaler, and torch has no hook for it, so GradScaler.scale is wrapped to mark the tensors that it returns.
Its unscale_ and step are wrapped too, since they write to gradients in a way that autograd does not count, and would
see only this rank's overflows.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils._pytree import tree_leaves

from gradwire.torch._common.untraced import untraced


@untraced
class LossScale:
    """The scale of one loss. It is read once and late, since reading makes the host wait for a GPU."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    @functools.cached_property
    def value(self) -> float:
        return self._scaler.get_scale()


class ExchangesGradients:
    """An optimizer whose gradients may be in transit when a scaler is about to use them."""

    def _before_unscaling(self) -> None:
        raise NotImplementedError

    def _after_scaler_step(self) -> None:
        """Called whether the scaler took the step or skipped it."""
        raise NotImplementedError


class UnscalesItself:
    """An optimizer whose gradients a scaler cannot reach. Its step takes the scaler as a keyword."""

    def _unscale_by(self, scaler: GradScaler) -> None:
        raise NotImplementedError


_running: LossScale | None = None
_latest: LossScale | None = None


def running() -> LossScale | None:
    """None outside a backward pass, and in that of a loss that was not scaled."""
    return _running


def latest() -> LossScale | None:
    """That of the last scaled backward pass in this process."""
    return _latest


@functools.cache
def watch_scalers() -> None:
    scale, unscale, step = GradScaler.scale, GradScaler.unscale_, GradScaler.step

    @functools.wraps(scale)
    def scale_and_mark(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not scaler.is_enabled():
            return scaled
        mark = functools.partial(_mark, LossScale(scaler))
        return map(mark, scaled) if isinstance(scaled, Iterator) else mark(scaled)

    @functools.wraps(unscale)
    def wait_and_unscale(scaler: GradScaler, optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        if scaler.is_enabled() and isinstance(optimizer, UnscalesItself):
            optimizer._unscale_by(scaler)
            return
        if scaler.is_enabled() and isinstance(optimizer, ExchangesGradients):
            optimizer._before_unscaling()
        unscale(scaler, optimizer, *arguments, **keywords)

    @functools.wraps(step)
    def wait_and_step(scaler: GradScaler, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(optimizer, UnscalesItself):
            return optimizer.step(*arguments, scaler=scaler, **keywords)  # type: ignore[attr-defined]
        take_step = functools.partial(step, scaler, optimizer, *arguments, **keywords)
        if not (scaler.is_enabled() and isinstance(optimizer, ExchangesGradients)):
            return take_step()
        optimizer._before_unscaling()
        try:
            return take_step()
        finally:
            optimizer._after_scaler_step()

    for name, wrapper in (("scale", scale_and_mark), ("unscale_", wait_and_unscale), ("step", wait_and_step)):
        setattr(GradScaler, name, wrapper)


@untraced
def _mark(scale: LossScale, scaled: Any) -> Any:
    for leaf in tree_leaves(scaled):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf.register_hook(functools.partial(_begin_pass, scale))  # type: ignore[no-untyped-call]
    return scaled


@untraced
def _begin_pass(scale: LossScale, _: Tensor) -> None:
    global _running, _latest
    _running = _latest = scale
    queue = torch.autograd.Variable._execution_engine.queue_callback
    # Queued twice over, so that it follows the callbacks in which DDP may still be reducing.
    queue(lambda: queue(_end_pass))


@untraced
def _end_pass() -> None:
    global _running
    _running = None
