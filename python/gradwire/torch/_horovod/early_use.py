"""Lets a program use gradients before step, as to clip them, with no call to synchronize.

Until its exchange has ended, a gradient has a class that catches any use of it, and synchronizes first.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradwire.errors import ArgumentError
from gradwire.torch._common.untraced import untraced

# The exchange changes none of these.
_DESCRIPTORS = {getattr(Tensor, name) for name in ("shape", "dtype", "device", "layout", "is_sparse", "_version")}


@untraced
class _InTransit(Tensor):
    _guard: weakref.ref[Guard]

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        # A hook that runs during the backward pass sees this rank's gradient, since the others are not ready.
        if getattr(function, "__self__", None) not in _DESCRIPTORS and torch._C._current_graph_task_id() == -1:
            for leaf in tree_leaves((args, kwargs)):
                if type(leaf) is _InTransit:
                    _arrive(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        _arrive(self)
        return Tensor.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]


def _arrive(gradient: _InTransit) -> None:
    if (guard := gradient._guard()) is not None:
        guard.synchronize()
    _unmark(gradient)


def _unmark(gradient: Tensor) -> None:
    gradient.__class__ = Tensor
    vars(gradient).pop("_guard", None)


class Guard:
    """`synchronize` is a bound method of the optimizer, and `parameters` lists that one's."""

    def __init__(self, synchronize: Callable[[], None], parameters: Callable[[], list[Tensor]]) -> None:
        self._synchronize = weakref.WeakMethod(synchronize)
        self._parameters = parameters
        self._reference = weakref.ref(self)
        self._marked: list[Tensor] = []
        # The gradients that the program could see, with their counts of changes, if its use brought further ones.
        self._partial: list[tuple[Tensor, int]] = []
        self.was_used = False

    def mark(self, gradient: Tensor) -> None:
        if type(gradient) is Tensor:
            vars(gradient)["_guard"] = self._reference
            gradient.__class__ = _InTransit
            self._marked.append(gradient)

    def release(self) -> None:
        for gradient in self._marked:
            _unmark(gradient)
        self._marked.clear()

    def synchronize(self) -> None:
        if (synchronize := self._synchronize()) is None:
            return
        marked = set(map(id, self._marked))
        self.release()
        parameters = self._parameters()
        before = [parameter.grad for parameter in parameters]
        # In this order, since leaving inference mode turns gradients on.
        with torch.inference_mode(False), torch.no_grad():
            synchronize()
        self.was_used = True
        is_whole = all(parameter.grad is old for parameter, old in zip(parameters, before, strict=True))
        # One that the backward pass did not send may have been read already, as this rank's own.
        is_whole &= all(old is None or id(old) in marked for old in before)
        self._partial = [] if is_whole else [(old, old._version) for old in before if old is not None]

    def check_edits(self) -> None:
        """Clipping lists the gradients before it uses one, so its norm misses those that only other ranks had."""
        if any(gradient._version != was for gradient, was in self._partial):
            raise ArgumentError(
                "gradients were changed without those that are sparse, that the backward pass did not send, "
                "or that only other ranks computed; "
                "call optimizer.synchronize() before clipping, and step inside `with optimizer.skip_synchronize():`"
            )

    def begin_step(self) -> None:
        self._partial = []
        self.was_used = False
