"""Optimizers that run on the servers. These classes are settings alone: pass one to Store.set_optimizer.

They take torch.optim's arguments without `params`, and the library judges their values when they are set.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, SupportsFloat, TypeVar

from gradwire.errors import ArgumentError

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "RowWiseAdagrad", "SparseAdam"]

_Class = TypeVar("_Class", bound="Optimizer")


def _switch(default: bool | None) -> Any:
    """One of torch's choices of implementation, which is accepted and ignored."""
    return dataclasses.field(default=default, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The servers apply it to the workers' sum times `rescale_grad`. `average` makes that sum a mean.

    `max_grad_norm` then clips it by one Euclidean norm over all the keys that have this setting. So a worker pushes
    all of those keys, or skips the rest with a barrier, before it waits for a pull of any.
    """

    rescale_grad: float = 1.0
    average: bool = False
    max_grad_norm: float | None = None

    def __new__(cls: type[_Class], *arguments: object, **keywords: object) -> _Class:
        if "params" in keywords or (arguments and isinstance(arguments[0], Iterator | list)):
            raise ArgumentError(f"gradwire.optim.{cls.__name__} takes no params; give set_optimizer their keys instead")
        for name in keywords:
            if name != "max_grad_norm" and ("clip" in name or "norm" in name):
                raise ArgumentError(f"{cls.__name__} takes no {name}; to clip by the global norm, pass max_grad_norm")
        return super().__new__(cls)


@dataclass(frozen=True)
class SGD(Optimizer):
    lr: float = 1e-3
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = _switch(None)
    differentiable: bool = _switch(False)
    fused: bool | None = _switch(None)


@dataclass(frozen=True)
class _AdamFamily(Optimizer):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    foreach: bool | None = _switch(None)
    capturable: bool = _switch(False)
    differentiable: bool = _switch(False)
    fused: bool | None = _switch(None)


@dataclass(frozen=True)
class Adam(_AdamFamily):
    _: KW_ONLY
    decoupled_weight_decay: bool = False


@dataclass(frozen=True)
class AdamW(_AdamFamily):
    weight_decay: float = 1e-2


@dataclass(frozen=True)
class SparseAdam(Optimizer):
    """torch.optim.SparseAdam, which differs from Adam in where it adds `eps`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    maximize: bool = False


@dataclass(frozen=True)
class _AdagradFamily(Optimizer):
    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    foreach: bool | None = _switch(None)
    _: KW_ONLY
    maximize: bool = False
    differentiable: bool = _switch(False)
    fused: bool | None = _switch(None)


@dataclass(frozen=True)
class Adagrad(_AdagradFamily):
    pass


@dataclass(frozen=True)
class RowWiseAdagrad(_AdagradFamily):
    """Adagrad with one accumulator for each row, which adds up the means of the row's squared gradients."""


@dataclass(frozen=True)
class RMSprop(Optimizer):
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False
    capturable: bool = _switch(False)
    foreach: bool | None = _switch(None)
    maximize: bool = False
    differentiable: bool = _switch(False)


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013). `lr` is the paper's alpha."""

    lr: float = 0.1
    beta: float = 1.0
    l1: float = 0
    l2: float = 0


_CLASSES: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adam": Adam,
    "adamw": AdamW,
    "sparse_adam": SparseAdam,
    "adagrad": Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
    "rmsprop": RMSprop,
    "ftrl": FTRL,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def to_settings(optimizer: Optimizer) -> tuple[str, dict[str, float]]:
    """The library's name for the class, and its settings."""
    kind = type(optimizer)
    if kind not in _NAMES:
        raise ArgumentError(_refusal(optimizer))
    given = {field.name: getattr(optimizer, field.name) for field in dataclasses.fields(kind) if field.compare}
    # The library spells None as 0.
    if (limit := given.pop("max_grad_norm")) is not None:
        check_max_grad_norm(limit)
        given["max_grad_norm"] = limit
    if "betas" in given:
        betas = given.pop("betas")
        try:
            given["beta1"], given["beta2"] = betas
        except (TypeError, ValueError):
            raise ArgumentError(f"{kind.__name__}'s betas must be two numbers, not {betas!r}") from None
    return _NAMES[kind], {name: to_number(given[name], f"{kind.__name__}'s {name}") for name in given}


def from_settings(name: str, settings: Mapping[str, float]) -> Optimizer:
    kind = _CLASSES.get(name)
    if kind is None:
        raise ArgumentError(f"the optimizer in force is {name!r}, which gradwire.mxnet set; gw.optim has no such class")
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.name == "betas":
            arguments["betas"] = (settings["beta1"], settings["beta2"])
        elif field.name == "max_grad_norm":
            arguments[field.name] = settings.get(field.name) or None
        elif field.compare:
            arguments[field.name] = (bool if isinstance(field.default, bool) else float)(settings[field.name])
    return kind(**arguments)


def check_max_grad_norm(limit: object) -> None:
    if limit is not None and (isinstance(limit, bool) or not 0 < to_number(limit, "max_grad_norm") < math.inf):
        raise ArgumentError(f"max_grad_norm must be None or a finite number above 0, not {limit!r}")


def to_number(value: object, what: str) -> float:
    """Takes NumPy's scalars and torch's one-element tensors too."""
    # The protocol comes last, since it is slow to check and optimizers come here in each step.
    if not isinstance(value, (float, int, SupportsFloat)):
        raise ArgumentError(f"{what} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as cause:
        raise ArgumentError(f"{what} must be a number: {cause}") from None


def _refusal(optimizer: object) -> str:
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if kind in _NAMES:
        return f"{name} is a class; pass an instance, such as {name}(lr=0.1)"
    choices = ", ".join(known.__name__ for known in _CLASSES.values())
    reason = "they run no code of a worker's, so not a subclass either"
    if not issubclass(kind, Optimizer):
        reason = "they take settings alone, and no other library's objects"
    return (
        f"the servers do not have the optimizer {name}: {reason}; pass one of gradwire.optim's {choices}, "
        "or give gradwire.run_server your own updater"
    )
