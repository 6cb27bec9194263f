"""Local steps with an outer Nesterov step.

The servers only sum the workers' deltas, and every worker takes the same outer step on its own copy of the centre.
A sum can be compressed on its way back, which weights from a server's optimizer could not be.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch.algorithms._base import Algorithm, check_number, wide_copy, wide_zeros


class DiLoCo(Algorithm):
    """Each worker takes `period` steps of `inner_optimizer`. Their mean change then drives Nesterov SGD on the centre.

    The parameter groups are the inner optimizer's. `store` is a new "dist_sync" store, made by default, and
    `compression` is for its set_gradient_compression. Every worker makes one, and starts from rank 0's weights.
    """

    _STORE_TYPE = "dist_sync"
    _KEY_PREFIX = "delta"

    def __init__(
        self,
        inner_optimizer: Optimizer,
        *,
        period: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        store: Store | None = None,
        compression: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(inner_optimizer, Optimizer):
            kind = type(inner_optimizer).__name__
            raise ArgumentError(f"DiLoCo takes a torch optimizer, such as AdamW(model.parameters()), not a {kind}")
        check_number("outer_lr", outer_lr)
        check_number("outer_momentum", outer_momentum, below=1)
        self.inner_optimizer = inner_optimizer
        self._outer_lr, self._outer_momentum = float(outer_lr), float(outer_momentum)
        self._centres: list[Tensor] = []
        self._velocities: list[Tensor] = []
        super().__init__(inner_optimizer.param_groups, inner_optimizer.defaults, period, store, compression)
        self._agree("outer_lr", self._outer_lr)
        self._agree("outer_momentum", self._outer_momentum)
        self._follow_inner()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_while_showing("step()")
        loss = self.inner_optimizer.step() if closure is None else self.inner_optimizer.step(closure)
        self.steps += 1
        self._pending += 1
        if self._pending >= self.period:
            with torch.no_grad():
                self._outer_step()
        return loss

    def _outer_step(self) -> bool:
        """Returns whether any worker had steps to give. The mean is over those that had."""
        contributors = int(self.store.allreduce(torch.tensor([int(self._pending > 0)], device="cpu")))
        if not contributors:
            return False
        deltas = [
            centre - parameter if self._pending else torch.zeros_like(centre)
            for centre, parameter in zip(self._centres, self._parameters, strict=True)
        ]
        self.store.pushpull(self._keys, deltas)
        for centre, velocity, delta in zip(self._centres, self._velocities, deltas, strict=True):
            # One rounding an operation: a fused multiply-add would give other bits on other processors.
            delta.mul_(1 / contributors)
            velocity.mul_(self._outer_momentum).add_(delta)
            centre.sub_(delta.add_(velocity * self._outer_momentum).mul_(self._outer_lr))
        self._assign(self._centres)
        self._pending = 0
        return True

    def _flush(self) -> None:
        # A worker that has run out of data stays in the others' rounds until they have too.
        while self._outer_step():
            pass

    def _read_shared(self) -> list[Tensor]:
        return self._centres

    def _share(self, parameters: Sequence[Tensor]) -> None:
        super()._share(parameters)
        self._centres += map(wide_copy, parameters)
        self._velocities += map(wide_zeros, parameters)

    def _follow_inner(self) -> None:
        """One list of groups serves both, so a scheduler may be given either. Loading a state replaces that list."""
        self.param_groups, self.state = self.inner_optimizer.param_groups, self.inner_optimizer.state

    def _own_state(self) -> dict[str, Any]:
        outer = {"centres": list(self._centres), "velocities": list(self._velocities)}
        return {**self.inner_optimizer.state_dict(), **outer}

    def _load_own_state(self, state_dict: dict[str, Any]) -> None:
        self._check_shapes(state_dict["centres"])
        self.inner_optimizer.load_state_dict(state_dict)
        self._follow_inner()
        saved = [*state_dict["centres"], *state_dict["velocities"]]
        for own, tensor in zip([*self._centres, *self._velocities], saved, strict=True):
            own.copy_(tensor)
