"""The parameter that stands for a table in model.parameters().

Freezing, zero_grad and clipping reach a module only through its parameters, so each table has one, with no elements.
Its `requires_grad` and `grad` are the table's. An operation that would miss the rows in silence is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire.errors import ArgumentError
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.table import Table

_ALIASES = {"data", "detach", "cpu", "to"}
_FLAG_SETTERS = {"requires_grad_", "detach_", "share_memory_"}
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__"}
_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__"}
_DESCRIPTIONS = {"device", "dtype", "grad_fn", "is_cuda", "is_sparse", "layout", "requires_grad"}
_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"

USE_THE_SCALER_KEYWORD = (
    "this scaler's step and unscale_ would see this rank's overflows alone, and the ranks' scales would drift apart; "
    "for an EmbeddingOptimizer, call optimizer.step(scaler=scaler)"
)


@untraced
class Placeholder(nn.Parameter):
    """It also has the device and dtype of the module's outputs."""

    table: Table
    # DDP's mixed precision looks for this mark.
    _ddp_ignored = True

    @classmethod
    def of(cls, table: Table, empty: Tensor, requires_grad: bool) -> Placeholder:
        placeholder = cls(empty, requires_grad)
        placeholder.table = table
        return placeholder

    @property
    def grad(self) -> Tensor | None:
        return _Gradient.of(self.table) if self.table.gradient.exists else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.table.gradient.drop()
        elif not (isinstance(value, _Gradient) and value.table is self.table):
            _Gradient.of(self.table).copy_(value)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        tensors = _tensors_in([args, list(kwargs.values())])
        table = next(tensor.table for tensor in tensors if isinstance(tensor, Placeholder))
        with torch._C.DisableTorchFunctionSubclass():
            if name == "clone" or _overwrites_rows(name, args[0] if args else kwargs.get("tensor"), tensors):
                _refuse(table, name)
            if any(tensor.shape == (table.height, table.dim) for tensor in tensors) and name not in ("to", "type_as"):
                # The other operand is a copy of the weight, as in a moving average.
                args, kwargs = _replace(Placeholder, _whole_weight, args, kwargs)
            try:
                result = function(*args, **kwargs)
            except (RuntimeError, IndexError) as failure:
                _refuse(table, name, failure)
            if name in _ALIASES and type(result) is Tensor and not result.numel():
                return cls.of(table, result, requires_grad=False)
            for output in _tensors_in(result):
                if output.grad_fn is not None:
                    # Logging a norm is harmless. Training on one, as a penalty does, would miss the rows.
                    output.register_hook(functools.partial(_refuse_penalty, table))  # type: ignore[no-untyped-call]
            return result

    def __deepcopy__(self, memo: Any) -> NoReturn:
        _refuse(self.table, "deepcopy")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse(self.table, "pickling")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the table {self.table.name!r} on the servers, requires_grad={self.requires_grad}>"


@untraced
class _Gradient(Tensor):
    """A placeholder's `grad`. Operations on it apply to the gradient's rows, if this rank has all of them."""

    table: Table

    @classmethod
    def of(cls, table: Table) -> _Gradient:
        gradient = torch.empty(0, table.dim, dtype=table.dtype, device="cpu").as_subclass(cls)
        gradient.table = table
        return gradient

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            raise ArgumentError(USE_THE_SCALER_KEYWORD)
        if name == "zero_":
            args[0].table.gradient.drop()
        if name in ("zero_", "data", "detach", *_FLAG_SETTERS):
            return args[0]
        if name in _SCALINGS and isinstance(args[0], _Gradient) and torch.as_tensor(args[1]).numel() == 1:
            # A factor passes through the sum over the ranks, so each rank can apply it to its own part.
            args[0].table.gradient.apply(lambda rows: function(rows, *args[1:], **kwargs))
            return args[0]
        args, kwargs = _replace(_Gradient, lambda gradient: gradient._rows(_is_in_place(name)), args, kwargs)
        return function(*args, **kwargs)

    def _rows(self, for_writing: bool) -> Tensor:
        if self.table.is_averaged:
            raise ArgumentError(
                f"this rank has only a part of the gradient of the table {self.table.name!r}; to clip or measure the "
                "whole, call gradwire.torch.clip_grad_norm_(model.parameters(), max_norm) on every rank"
            )
        return self.table.gradient.expose(for_writing)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of the table {self.table.name!r}>"


def _name_of(function: Any) -> str:
    """A property's getter goes by the property's name, and its setter by that name and an equals sign."""
    name: str = function.__name__
    if name in ("__get__", "__set__"):
        return f"{getattr(function.__self__, '__name__', '')}{'=' if name == '__set__' else ''}"
    return name


def _is_in_place(name: str) -> bool:
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__") and name not in _FLAG_SETTERS)


def _overwrites_rows(name: str, target: object, operands: list[Tensor]) -> bool:
    if not any(isinstance(tensor, Placeholder) for tensor in _tensors_in(target)):
        return False
    if name in ("copy_", "data="):
        # Code that broadcasts every parameter writes nothing over nothing.
        return any(isinstance(source, Placeholder) or source.numel() for source in operands[1:])
    return _is_in_place(name)


def _whole_weight(placeholder: Placeholder) -> Tensor:
    if placeholder.requires_grad and torch.is_grad_enabled():
        _refuse(placeholder.table, "autograd")
    return placeholder.table.whole_weight().to(placeholder.device, placeholder.dtype)


@untraced
def _refuse_penalty(table: Table, _: Tensor) -> NoReturn:
    raise ArgumentError(
        f"the loss depends on the parameter of the table {table.name!r}, which is empty, so a penalty would miss its "
        "rows; skip the parameters whose numel() is 0, and give the table's optimizer a weight_decay"
    )


def _refuse(table: Table, operation: str, cause: Exception | None = None) -> NoReturn:
    raise ArgumentError(
        f"{operation} cannot reach the rows of the table {table.name!r} through its parameter, which is empty. Set "
        "first values with initializer=, scale= or from_pretrained, copy rows with copy.deepcopy(model) or "
        "state_dict(), write them with load_state_dict(), or skip the parameters whose numel() is 0"
    ) from cause


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _replace(kind: type, by: Callable[[Any], Tensor], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def visit(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        return by(value) if isinstance(value, kind) else value

    return visit(args), {name: visit(value) for name, value in kwargs.items()}


@functools.cache
def hide_from_optimizers_and_ddp() -> None:
    """Makes both leave placeholders out. They are wrapped because torch has no hook for the making of either.

    An optimizer that held a placeholder would discard the table's gradient in its zero_grad, and would count it in its
    state_dict. DDP would wait for its gradient, which never comes.
    """
    add_param_group, make_ddp = Optimizer.add_param_group, DistributedDataParallel.__init__

    @functools.wraps(add_param_group)
    def add_without_tables(self: Optimizer, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not getattr(self, "_takes_placeholders", False):
            given = param_group.get("params")
            given = [given] if isinstance(given, Placeholder) else given
            if isinstance(given, Iterable) and not isinstance(given, Tensor | set):
                param_group["params"] = [item for item in given if not _holds_placeholder(item)]
        add_param_group(self, param_group)

    @functools.wraps(make_ddp)
    def make_without_tables(self: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        names = [name for name, p in module.named_parameters(remove_duplicate=False) if isinstance(p, Placeholder)]
        if not names:
            make_ddp(self, module, *args, **kwargs)
            return
        # DDP spells the root module's own parameters both with and without a leading dot.
        names += [f".{name}" for name in names if "." not in name]
        earlier = getattr(module, _IGNORED_BY_DDP, [])
        setattr(module, _IGNORED_BY_DDP, [*earlier, *names])
        try:
            make_ddp(self, module, *args, **kwargs)
        finally:
            # A deep copy of the module has real weights under these names.
            setattr(module, _IGNORED_BY_DDP, earlier)

    Optimizer.add_param_group = add_without_tables  # type: ignore[method-assign]
    DistributedDataParallel.__init__ = make_without_tables  # type: ignore[method-assign]


def _holds_placeholder(item: object) -> bool:
    """An optimizer takes parameters, or pairs of a name and a parameter."""
    return any(isinstance(tensor, Placeholder) for tensor in _tensors_in(item))
