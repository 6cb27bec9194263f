"""Horovod's and BytePS's DistributedOptimizer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gradwire._binding.codec_settings import byteps_async
from gradwire.errors import ArgumentError
from gradwire.torch._common.codecs import Directory, as_compressor, is_codec
from gradwire.torch._common.collectives import ReduceOp, choose_op
from gradwire.torch._common.loss_scale import ExchangesGradients
from gradwire.torch._common.residuals import parameters_of
from gradwire.torch._common.session import ProcessSet, current, global_process_set
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod import lifecycle
from gradwire.torch._horovod.early_use import Guard
from gradwire.torch._horovod.fusion import groups_of
from gradwire.torch._horovod.gradients import GradientExchange, NamedParameters, Recipe
from gradwire.torch._horovod.ops import allreduce
from gradwire.torch._horovod.scattering import adasum
from gradwire.torch._horovod.weight_exchange import WeightExchange, refuse_async
from gradwire.torch.compression import Codec, Compression, Compressor

__all__ = ["DistributedOptimizer"]

Closure = Callable[[], Any]

# It begins as Horovod's does, since scripts filter it by its words.
_STEP_AFTER_SYNCHRONIZE = (
    "optimizer.step() called without optimizer.skip_synchronize() context after optimizer.synchronize(), "
    "so the gradients are exchanged again"
)


@untraced
class Distributed(Optimizer, ExchangesGradients):
    """What DistributedOptimizer adds to an optimizer's own class."""

    _exchange: GradientExchange
    _guard: Guard
    process_set: ProcessSet
    _skipping = False
    _synchronized = False
    # A scaler has seen the combined gradients, so step must not exchange them again.
    _unscaled = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._exchange.watch.passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._exchange.watch.set_passes(passes)

    def synchronize(self) -> None:
        """Leaves the combined gradient in each parameter. One that no rank has used keeps none."""
        if not self._exchange.watch.has_counted:
            self._guard.check_edits()
        self._combine()
        self._exchange.await_census()
        # From here on, a rank that has read a gradient acts as one that has not.
        self._guard.begin_step()

    def _combine(self) -> None:
        if self._is_member() and (self._exchange.watch.has_counted or not self._guard.was_used):
            self._exchange.combine(parameters_of(self))
        self._synchronized = True

    def _is_member(self) -> bool:
        return self.process_set is global_process_set or self.process_set.included()

    def rejoin(self, *, after_failure: bool) -> None:
        self._begin_step()
        if self.process_set.process_set_id is not None and self._is_member():
            self._exchange.rejoin(current(self.process_set))
        if after_failure:
            for parameter in parameters_of(self):
                parameter.grad = None

    def _before_unscaling(self) -> None:
        if self._exchange.watch.has_counted or not (self._synchronized or self._skipping):
            self.synchronize()
        self._unscaled = True

    def _after_scaler_step(self) -> None:
        self._begin_step()

    def _begin_step(self) -> None:
        self._synchronized = False
        self._unscaled = False
        self._guard.begin_step()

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
            self._begin_step()

    # torch would otherwise wrap it again: with hooks that the class beneath runs already, and to set _opt_called.
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)

    def _step(self, closure: Closure | None) -> Any:
        if closure is not None:
            return super().step(closure if self._skipping else functools.partial(self._evaluate, closure))
        has_new_gradients = self._exchange.watch.has_counted
        if not has_new_gradients:
            self._guard.check_edits()
        if self._skipping:
            self._refuse_in_flight("step() was called inside skip_synchronize()")
        elif has_new_gradients or not (self._unscaled or self._guard.was_used):
            if self._synchronized and not has_new_gradients:
                warnings.warn(_STEP_AFTER_SYNCHRONIZE, stacklevel=3)
            self.synchronize()
        self._exchange.await_census()
        return super().step()

    def _evaluate(self, closure: Closure) -> Any:
        self._guard.begin_step()
        loss = closure()
        self.synchronize()
        # L-BFGS decides by the loss how often to evaluate, and the ranks must decide alike.
        if isinstance(self, torch.optim.LBFGS) and self._is_member():
            return allreduce(torch.as_tensor(loss).detach(), process_set=self.process_set)
        return loss

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        if self._exchange.in_flight:
            self._exchange.discard()
        self._exchange.watch.reset()
        self._begin_step()
        super().zero_grad(*arguments, **keywords)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._exchange.introduce(self.param_groups[-1]["params"])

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


@untraced
class Asynchronous(Distributed):
    """BytePS's asynchronous training: a rank steps on its own gradients, and the servers add up the changes."""

    _weights: WeightExchange

    def synchronize(self) -> None:
        """Gradients are never exchanged, so they are ready as they are."""

    def _step(self, closure: Closure | None) -> Any:
        with self._weights.update(self.param_groups):
            step = super(Distributed, self).step
            return step() if closure is None else step(closure)

    def save_residuals(self, directory: Directory) -> None:
        raise ArgumentError("with BYTEPS_ENABLE_ASYNC, save each rank's state_dict(), which has its residuals")

    def load_residuals(self, directory: Directory) -> None:
        raise ArgumentError("with BYTEPS_ENABLE_ASYNC, load each rank's state_dict(), which has its residuals")


@untraced
class AdasumSteps(Distributed):
    """Each rank steps on its own gradients, and Adasum combines the changes."""

    _compressor: Compressor

    def synchronize(self) -> None:
        """Gradients are never exchanged, so they are ready as they are."""

    def _step(self, closure: Closure | None) -> Any:
        step = super(Distributed, self).step
        if not self._is_member():
            return step() if closure is None else step(closure)
        session, weights = current(self.process_set), [each for each in parameters_of(self) if each.requires_grad]
        starts = [weight.detach().clone() for weight in weights]
        loss = step() if closure is None else step(closure)
        changes = []
        for weight, start in zip(weights, starts, strict=True):
            change, context = self._compressor.compress(weight.detach() - start)
            changes.append((adasum(session, change, self._exchange.label(weight), in_place=False), context))
        for weight, start, (handle, context) in zip(weights, starts, changes, strict=True):
            weight.detach().copy_(start.add_(self._compressor.decompress(handle.wait(), context)))
        return loss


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
    With BYTEPS_ENABLE_ASYNC=1, each rank steps alone and adds its change to weights that all share.
    `groups` is a count, or lists of parameters. Each group's gradients travel as one buffer, once all are ready.
    A rank outside `process_set` steps on its own gradients.
    """
    is_member = not isinstance(process_set, ProcessSet) or process_set.process_set_id is None or process_set.included()
    session = current(process_set if is_member else global_process_set)
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, Distributed):
        raise ArgumentError(f"expected a torch optimizer that is not yet distributed, not {type(optimizer).__name__}")
    if gradient_predivide_factor != 1 and not (op is ReduceOp.Average and gradient_predivide_factor > 0):
        raise ArgumentError("gradient_predivide_factor must be above 0, and needs op=Average")
    if op is ReduceOp.Adasum:
        refuse_async("Adasum")
        if any(is_codec(group.get("compression", compression)) for group in optimizer.param_groups):
            raise ArgumentError("a codec compresses a Sum or an Average, not an Adasum; use Compression.fp16 or bf16")
    if num_groups:
        warnings.warn("num_groups is deprecated in Horovod; pass groups", DeprecationWarning, stacklevel=2)
    parameters = parameters_of(optimizer)
    owner = weakref.proxy(optimizer)  # A cycle would keep a dropped optimizer's hooks alive.
    recipe = Recipe(
        compression,
        choose_op(None, op),
        gradient_predivide_factor,
        sparse_as_dense,
        lambda: owner.param_groups,
        stays_dense=_takes_dense_gradients(optimizer),
        fused=groups_of(num_groups if groups is None else groups, parameters),
        is_local=op is ReduceOp.Adasum or not is_member,
    )
    addition: type[Distributed] = Distributed
    if op is ReduceOp.Adasum:
        vars(optimizer)["_compressor"] = as_compressor(compression)
        addition = AdasumSteps
    if byteps_async() and is_member:
        # An exchange of no gradients, which keeps backward_passes_per_step for the scripts that read it.
        unused = dataclasses.replace(recipe, compression=None, groups=list)
        exchange = GradientExchange(session, [], None, unused, backward_passes_per_step)
        vars(optimizer)["_weights"] = WeightExchange(session, optimizer, recipe)
        addition = Asynchronous
    else:
        exchange = GradientExchange(session, parameters, named_parameters, recipe, backward_passes_per_step)
        exchange.carry_residuals(optimizer)
    # Changed in place, so that a scheduler made earlier still steers it. That one's wrapper would bypass our step.
    vars(optimizer).pop("step", None)
    optimizer.__class__ = mix(addition, type(optimizer))
    assert isinstance(optimizer, Distributed)
    assert isinstance(process_set, ProcessSet)
    optimizer._exchange = exchange
    optimizer.process_set = process_set
    optimizer._guard = exchange.guard = Guard(optimizer._combine, lambda: parameters_of(owner))
    lifecycle.follow(optimizer)
    return optimizer


def mix(addition: type, base: type) -> type[Any]:
    return type(base.__name__, (addition, base), {})


def _takes_dense_gradients(optimizer: Optimizer) -> bool:
    """All of torch's optimizers do but SparseAdam, and most of them take no others."""
    bases = [base for base in type(optimizer).__mro__ if base is not Optimizer]
    return torch.optim.SparseAdam not in bases and any(base.__module__.startswith("torch.optim") for base in bases)
