"""BytePS's cross-barrier mode: step returns at once, and each parameter is updated when it is next needed.

No thread is involved. A module's parameters are updated just before its forward pass. Until its update, a parameter
also has a class that catches any other use, such as state_dict or a parent module that reads it directly.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from gradwire.errors import ArgumentError
from gradwire.torch._common.codecs import Directory
from gradwire.torch._common.collectives import Handle
from gradwire.torch._common.residuals import parameters_of
from gradwire.torch._common.session import current, local_rank, local_size, rank, size
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod.functions import broadcast_optimizer_state, broadcast_parameters
from gradwire.torch._horovod.gradients import NamedParameters
from gradwire.torch._horovod.lifecycle import init, shutdown
from gradwire.torch._horovod.ops import byteps_push_pull, poll, synchronize
from gradwire.torch._horovod.optimizer import Closure, Distributed, DistributedOptimizer, mix
from gradwire.torch._horovod.weight_exchange import refuse_async
from gradwire.torch.compression import Codec, Compression, Compressor

# BytePS's scripts import this module in place of the package.
__all__ = [
    "Compression",
    "CrossBarrier",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]

# Who owes each parameter an update. It keeps that optimizer alive until then.
_debtors: dict[Tensor, Crossing] = {}

# What zero_grad and the like read. An update changes none of them.
_DESCRIPTORS = [getattr(Tensor, name) for name in ("grad", "requires_grad", "shape", "dtype", "device", "is_leaf")]


class _Stale(nn.Parameter):
    """A parameter whose update is still to come."""

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        # Updated first, or the copy would get this class.
        _bring_up_to_date([self])
        return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not any(getattr(function, "__self__", None) is descriptor for descriptor in _DESCRIPTORS):
            _bring_up_to_date(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Stale))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class _Update(NamedTuple):
    gradient: Handle[Tensor]
    # The parameter's group as it was at the step. A scheduler has since moved on.
    settings: dict[str, Any]


@untraced
class Crossing(Distributed):
    """What CrossBarrier adds to a DistributedOptimizer."""

    _owed: dict[Tensor, _Update]
    _steps_left: int
    # Whether the optimizer is known to update each parameter from that parameter's own gradient and state.
    _per_parameter: bool

    def wait(self) -> None:
        """Applies every update that is still owed."""
        self._apply(list(self._owed))
        self._exchange.await_census()

    def synchronize(self) -> None:
        self.wait()
        super().synchronize()

    def rejoin(self, *, after_failure: bool) -> None:
        # Leaving in good order has applied every update. Those that a failure has left will never arrive.
        for parameter in self._owed:
            if _debtors.pop(parameter, None) is not None:
                parameter.__class__ = nn.Parameter
        self._owed = {}
        super().rejoin(after_failure=after_failure)
        current().unfinished[self] = Crossing.wait

    def state_dict(self) -> dict[str, Any]:
        self.wait()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.wait()
        super().load_state_dict(state_dict)

    def save_residuals(self, directory: Directory) -> None:
        self.wait()
        super().save_residuals(directory)

    def load_residuals(self, directory: Directory) -> None:
        self.wait()
        super().load_residuals(directory)

    def _step(self, closure: Closure | None) -> Any:
        self.wait()
        self._steps_left -= 1
        if closure is not None or not self._may_cross():
            loss = super()._step(closure)
            for parameter in parameters_of(self):
                parameter.grad = None
            return loss
        handles = self._exchange.end_step(parameters_of(self))
        for group in self.param_groups:
            settings = {name: value.clone() if isinstance(value, Tensor) else value for name, value in group.items()}
            for parameter in filter(handles.__contains__, group["params"]):
                self._owed[parameter] = _Update(handles[parameter], settings)
                # The exchange owns the gradient now, out of zero_grad's reach.
                parameter.grad = None
                if type(parameter) is nn.Parameter:
                    _debtors[parameter] = self
                    parameter.__class__ = _Stale
        # Other classes of tensor cannot be made to catch their own use.
        self._apply([parameter for parameter in self._owed if parameter not in _debtors])
        return None

    def _may_cross(self) -> bool:
        if self._skipping or self._synchronized or self._steps_left == 0:
            return False
        # A hook may clip by the global norm, or average the weights, and expects to run once a step.
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return self._per_parameter and not has_hooks

    def _apply(self, parameters: list[Tensor]) -> None:
        """Runs the optimizer's own step on these parameters alone."""
        if not parameters:
            return
        # The caller may be evaluating the model, and state that is made in inference mode cannot be updated later.
        with torch.inference_mode(False):
            gradients = [self._owed[parameter].gradient.wait() for parameter in parameters]
            newer = [parameter.grad for parameter in parameters]
            groups: dict[int, dict[str, Any]] = {}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                settings = self._owed.pop(parameter).settings
                if _debtors.pop(parameter, None) is not None:
                    parameter.__class__ = nn.Parameter
                parameter.grad = gradient
                groups.setdefault(id(settings), {**settings, "params": []})["params"].append(parameter)
            whole, self.param_groups = self.param_groups, list(groups.values())
            try:
                super(Distributed, self).step()
            finally:
                self.param_groups = whole
                for parameter, kept in zip(parameters, newer, strict=True):
                    parameter.grad = kept


@untraced
def _bring_up_to_date(parameters: Iterable[Tensor]) -> None:
    debts: dict[Crossing, dict[Tensor, None]] = {}
    for parameter in parameters:
        if parameter in _debtors:
            debts.setdefault(_debtors[parameter], {})[parameter] = None
    for optimizer, owed in debts.items():
        optimizer._apply(list(owed))


@untraced
def _before_forward(module: nn.Module, inputs: object) -> None:
    _bring_up_to_date(module.parameters(recurse=False))


def CrossBarrier(
    model: nn.Module,
    optimizer: Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Compressor | Codec | None = Compression.none,
    backward_passes_per_step: int = 1,
    num_steps: int = 10**6,
    *,
    per_parameter: bool = False,
) -> Crossing:
    """Like DistributedOptimizer, but the next forward pass begins as each layer's gradients arrive.

    torch's own optimizers cross. Another does if `per_parameter` says that it updates each parameter from that
    parameter's own gradient and state. step clears the gradients. Step number `num_steps` waits for every update.
    """
    refuse_async("CrossBarrier")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ArgumentError("L-BFGS updates all parameters together, so it cannot cross; use DistributedOptimizer")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ArgumentError("TorchScript hides its use of parameters, so it cannot cross; use DistributedOptimizer")
    own_class = type(optimizer)
    crossing = DistributedOptimizer(optimizer, named_parameters, compression, backward_passes_per_step)
    crossing.__class__ = mix(Crossing, own_class)
    assert isinstance(crossing, Crossing)
    crossing._owed, crossing._steps_left = {}, num_steps
    crossing._per_parameter = per_parameter or own_class.step.__module__.startswith("torch.optim.")
    if not crossing._per_parameter:
        warnings.warn(
            f"{own_class.__name__} may need all gradients at once, so its steps wait for them; "
            "pass per_parameter=True if it updates each parameter from that parameter's own gradient and state",
            stacklevel=2,
        )
    current().unfinished[crossing] = Crossing.wait
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_before_forward, prepend=True)
    return crossing
