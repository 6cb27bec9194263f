"""Tells an optimizer when a parameter's gradient is ready, so that it can send it during the backward pass."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwire._binding import abi
from gradwire.errors import ArgumentError
from gradwire.torch._common.untraced import untraced

# A parameter reports to its newest optimizer alone: one that was replaced may not have been collected yet.
_hooks = WeakIdKeyDictionary()


class TooManyPasses(ArgumentError, AssertionError):
    """Horovod's scripts expect an AssertionError."""


@untraced
class GradientWatch:
    """Calls `send`, a bound method, once a gradient has been accumulated `passes` times.

    It calls `discard`, another, if the program has dropped a gradient that was sent, and a new one has come.
    """

    def __init__(self, send: Callable[[Tensor], None], passes: int, discard: Callable[[], None] | None = None) -> None:
        self._send = weakref.WeakMethod(send)
        self._discard = None if discard is None else weakref.WeakMethod(discard)
        self.set_passes(passes)
        self._watched: set[Tensor] = set()
        self._counts: Counter[Tensor] = Counter()
        self._sent: dict[Tensor, tuple[Tensor, int]] = {}

    def set_passes(self, passes: int) -> None:
        self.passes = abi.c_integer(passes, "backward_passes_per_step", range(1, 2**31))

    @property
    def has_counted(self) -> bool:
        """Whether a backward pass has come since the last reset, even one too few to send."""
        return bool(self._counts)

    def add(self, parameter: Tensor) -> None:
        """Does nothing for a frozen parameter, so call it again on each step."""
        if parameter in self._watched or not parameter.requires_grad:
            return
        self._watched.add(parameter)
        if parameter in _hooks:
            _hooks[parameter].remove()
        reference = weakref.ref(self)

        @untraced
        def hook(parameter: Tensor) -> None:
            if (watch := reference()) is not None:
                watch._count(parameter)

        _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _count(self, parameter: Tensor) -> None:
        if parameter in self._sent and parameter.grad is not self._sent[parameter][0]:
            discard = None if self._discard is None else self._discard()
            if discard is not None:
                discard()
        if parameter in self._sent:
            raise TooManyPasses(
                f"a gradient was computed more than backward_passes_per_step={self.passes} times before step(); "
                "raise backward_passes_per_step to accumulate gradients"
            )
        self._counts[parameter] += 1
        send, gradient = self._send(), parameter.grad
        if self._counts[parameter] >= self.passes and send is not None and gradient is not None:
            send(parameter)
            with torch._C.DisableTorchFunctionSubclass():
                self._sent[parameter] = gradient, gradient._version

    def reset(self) -> bool:
        """Begins a new step. Returns whether the program left alone every gradient that was sent."""
        sent, self._sent = self._sent, {}
        self._counts.clear()
        return all(owner.grad is gradient and gradient._version == was for owner, (gradient, was) in sent.items())
