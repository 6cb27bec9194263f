"""Local steps with an outer Nesterov step.

The servers only sum the workers' deltas, and every worker takes the same outer step on its own copy of the centre.
A sum can be compressed on its way back, which weights from a server's optimizer could not be.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers.replicas import equalize
from gradwire.torch.algorithms._base import Algorithm, assign, check_number, wide_copy, wide_zeros


@untraced
class DiLoCo(Algorithm):
    """Each worker takes `period` steps of `inner_optimizer`. Their mean change then drives Nesterov SGD on the centre.

    The parameter groups are the inner optimizer's. `store` is a new "dist_sync" store, made by default, and
    `compression` is for its set_gradient_compression. Every worker makes one, and starts from rank 0's weights.
    `model` has the buffers to share and save, and by default is the outermost module that holds the parameters.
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
        model: nn.Module | None = None,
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
        self._centres: dict[Tensor, Tensor] = {}
        self._velocities: dict[Tensor, Tensor] = {}
        # Whether this worker has set a centre by itself, so that the workers must compare theirs.
        self._centres_replaced = False
        # The number of workers in the last outer step.
        self._contributors = 1
        super().__init__(inner_optimizer.param_groups, inner_optimizer.defaults, period, model, store, compression)
        self._agree("outer_lr", self._outer_lr)
        self._agree("outer_momentum", self._outer_momentum)
        self._follow_inner()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_while_showing("step()")
        self._start_from_edits()
        loss = self.inner_optimizer.step() if closure is None else self.inner_optimizer.step(closure)
        self._count_step()
        self.steps += 1
        self._pending += 1
        if self._pending >= self.period:
            with torch.no_grad():
                self._outer_step()
        return loss

    def _start_from_edits(self) -> None:
        """Weights that were loaded before the first step are the starting point, and not a step of training."""
        for parameter in self._take_edits():
            self._centres[parameter].copy_(parameter.detach())
            self._centres_replaced = True

    def _outer_step(self) -> bool:
        """Returns whether any worker had steps to give. The mean is over those that had."""
        counts = torch.tensor([self._pending > 0, self._centres_replaced], dtype=torch.int64, device="cpu")
        contributors, replaced = self.store.allreduce(counts).tolist()
        exchanged = self._on_any_worker(self._unsent) if contributors else []
        deltas = {
            parameter: self._centres[parameter] - parameter if parameter in self._unsent else wide_zeros(parameter)
            for parameter in exchanged
        }
        if replaced:
            self._agree_on_centres()
        if not contributors:
            return False
        self._contributors = contributors
        self._descend(deltas)
        self._buffers.share(priority=int(self._pending > 0))
        self._trained.update(exchanged)
        self._unsent.clear()
        self._pending = 0
        return True

    def _agree_on_centres(self) -> None:
        centres = {self._keys[parameter]: centre for parameter, centre in self._centres.items()}
        equalize(self.store, centres, priority=int(self._centres_replaced))
        assign(self._centres)
        self._centres_replaced = False

    def _descend(self, deltas: dict[Tensor, Tensor]) -> None:
        """Takes a Nesterov step along the workers' mean of `deltas`."""
        if deltas:
            self.store.pushpull(self._keys_of(deltas), list(deltas.values()))
        for parameter, delta in deltas.items():
            centre, velocity = self._centres[parameter], self._velocities[parameter]
            # One rounding an operation: a fused multiply-add would give other bits on other processors.
            delta.mul_(1 / self._contributors)
            velocity.mul_(self._outer_momentum).add_(delta)
            centre.sub_(delta.add_(velocity * self._outer_momentum).mul_(self._outer_lr))
            parameter.detach().copy_(centre)

    def _deliver_residuals(self, zeros: dict[Tensor, Tensor]) -> None:
        """The result is as if the last outer step had included them. A step of their own would add momentum."""
        self.store.pushpull(self._keys_of(zeros), list(zeros.values()))
        for parameter, residual in zeros.items():
            residual.mul_(1 / self._contributors)
            self._velocities[parameter].add_(residual)
            self._centres[parameter].sub_(residual.mul_(self._outer_lr * (1 + self._outer_momentum)))

    def _flush(self) -> None:
        self._start_from_edits()
        # A worker that has run out of data stays in the others' rounds until they have too.
        while self._outer_step():
            pass

    def _read_shared(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        return {parameter: self._centres[parameter] for parameter in parameters}

    def _share(self, parameters: Sequence[Tensor]) -> None:
        super()._share(parameters)
        self._centres.update((parameter, wide_copy(parameter)) for parameter in parameters)
        self._velocities.update((parameter, wide_zeros(parameter)) for parameter in parameters)

    def _follow_inner(self) -> None:
        """One list of groups serves both, so a scheduler may be given either. Loading a state replaces that list."""
        self.param_groups, self.state = self.inner_optimizer.param_groups, self.inner_optimizer.state

    def _own_state(self) -> dict[str, Any]:
        return {
            **self.inner_optimizer.state_dict(),
            "centres": list(self._centres.values()),
            "velocities": list(self._velocities.values()),
            "contributors": self._contributors,
        }

    def _load_own_state(self, state_dict: dict[str, Any]) -> None:
        self._check_shapes(state_dict["centres"])
        self.inner_optimizer.load_state_dict(state_dict)
        self._follow_inner()
        saved = [*state_dict["centres"], *state_dict["velocities"]]
        for own, tensor in zip([*self._centres.values(), *self._velocities.values()], saved, strict=True):
            own.copy_(tensor)
        self._contributors = state_dict.get("contributors", self.store.num_workers)
