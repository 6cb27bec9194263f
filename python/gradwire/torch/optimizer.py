"""Horovod's and BytePS's DistributedOptimizer."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import ArgumentError
from gradwire.torch._codecs import Directory
from gradwire.torch._collectives import ReduceOp, choose_op
from gradwire.torch._gradients import GradientExchange, NamedParameters, Recipe
from gradwire.torch._session import current, global_process_set
from gradwire.torch.compression import Codec, Compression, Compressor
from gradwire.torch.ops import allreduce

__all__ = ["DistributedOptimizer"]

Closure = Callable[[], Any]


class Distributed(Optimizer):
    """What DistributedOptimizer adds to an optimizer's own class."""

    _exchange: GradientExchange
    _skipping = False
    _synchronized = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._exchange.watch.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._exchange.watch.set_passes(passes)

    def synchronize(self) -> None:
        """Leaves the combined gradient in each parameter. One that no rank has used keeps none."""
        self._exchange.synchronize(parameters_of(self))
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside it, step uses the gradients as they are. Call synchronize first."""
        previous, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = previous

    def step(self, closure: Closure | None = None) -> Any:
        self._opt_called = True  # torch's schedulers warn without it.
        try:
            return self._step(closure)
        finally:
            self._synchronized = False

    # torch would otherwise wrap it again: with hooks that the class beneath runs already, and to set _opt_called.
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)

    def _step(self, closure: Closure | None) -> Any:
        if closure is not None:
            return super().step(closure if self._skipping else functools.partial(self._evaluate, closure))
        if self._skipping:
            self._refuse_in_flight("step() was called inside skip_synchronize()")
        else:
            if self._synchronized and not self._exchange.in_flight:
                advice = "step() after synchronize() exchanges the gradients again; call it inside skip_synchronize()"
                warnings.warn(advice, stacklevel=3)
            self.synchronize()
        return super().step()

    def _evaluate(self, closure: Closure) -> Any:
        loss = closure()
        self.synchronize()
        # L-BFGS decides by the loss how often to evaluate, and the ranks must decide alike.
        return allreduce(torch.as_tensor(loss).detach()) if isinstance(self, torch.optim.LBFGS) else loss

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._refuse_in_flight("zero_grad() was called")
        self._exchange.watch.reset()
        self._synchronized = False
        super().zero_grad(*arguments, **keywords)

    def save_residuals(self, directory: Directory) -> None:
        """Writes what the codecs hold back, on every rank and server. Every rank calls it, and rank 0 writes."""
        self._refuse_in_flight("save_residuals() was called")
        self._exchange.save_residuals(directory)

    def load_residuals(self, directory: Directory) -> None:
        """Restores what save_residuals wrote. Every rank calls it, before the first step or between two."""
        self._refuse_in_flight("load_residuals() was called")
        self._exchange.load_residuals(directory)

    def _refuse_in_flight(self, event: str) -> None:
        if self._exchange.in_flight:
            raise ArgumentError(f"{event} while gradients were being exchanged; call synchronize() after backward()")


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor | Codec | None = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: object = global_process_set,
) -> Distributed:
    """Makes `optimizer` average its gradients over the ranks, starting in the backward pass, and returns it.

    Every rank wraps the same optimizers in the same order. Parameters that come earlier get the higher priority.
    `compression` may be a codec, and a parameter group's own "compression" replaces it.
    Horovod's tuning of fusion, `num_groups` and `groups`, is accepted and ignored.
    """
    session = current(process_set)
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Distributed):
        raise ArgumentError(f"expected a torch optimizer that is not yet distributed, not {type(optimizer).__name__}")
    if gradient_predivide_factor != 1 and not (op is ReduceOp.Average and gradient_predivide_factor > 0):
        raise ArgumentError("gradient_predivide_factor must be above 0, and needs op=Average")
    owner = weakref.proxy(optimizer)  # A cycle would keep a dropped optimizer's hooks alive.
    recipe = Recipe(
        compression, choose_op(None, op), gradient_predivide_factor, sparse_as_dense, lambda: owner.param_groups
    )
    exchange = GradientExchange(session, parameters_of(optimizer), named_parameters, recipe, backward_passes_per_step)
    # Changed in place, so that a scheduler made earlier still steers it. That one's wrapper would bypass our step.
    vars(optimizer).pop("step", None)
    optimizer.__class__ = mix(Distributed, type(optimizer))
    assert isinstance(optimizer, Distributed)
    optimizer._exchange = exchange
    return optimizer


def mix(addition: type, base: type) -> type[Any]:
    return type(base.__name__, (addition, base), {})


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
