"""What an ElasticJob's loop carries from step to step and could not replay: a loss scale, and a plateau's history.

The workers agree on it in each step, and push it with their gradients. So the store always has the state that goes with
its weights, for replacements and for checkpoints.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gradwire.store import Handle, Store
from gradwire.torch._common.residuals import parameters_of
from gradwire.torch._servers.replicas import equalize


class StoredNumbers:
    """Floats in a key. Every worker pushes the same ones, and they read back exactly, however many did."""

    def __init__(self, store: Store, key: str, first: Sequence[float]) -> None:
        self._store, self._key = store, key
        store.init(key, self._encode(first))

    def push(self, numbers: Sequence[float]) -> Handle[None]:
        return self._store.push_async(self._key, self._encode(numbers))

    def pull(self) -> list[float]:
        sums = self._store.pull(self._key)
        numbers: list[float] = (sums[:-1] // sums[-1]).astype(np.uint32).view(np.float64).tolist()
        return numbers

    @staticmethod
    def _encode(numbers: Sequence[float]) -> NDArray[np.int64]:
        """Halves of the bits, which sum without rounding or overflow, and then a count of the workers."""
        return np.append(np.array(numbers, np.float64).view(np.uint32).astype(np.int64), 1)


class Plateau:
    """A ReduceLROnPlateau, which the program steps. As with buffers, every worker then gets the leader's state."""

    def __init__(self, store: Store, scheduler: ReduceLROnPlateau) -> None:
        self._store, self._scheduler = store, scheduler
        self._stored = StoredNumbers(store, "gradwire/plateau", self._numbers())

    def agree(self) -> Handle[None]:
        state = torch.tensor(self._numbers(), dtype=torch.float64, device="cpu")
        equalize(self._store, {"the scheduler's state": state})
        self._assign(state.tolist())
        return self._stored.push(state.tolist())

    def restore(self) -> None:
        self._assign(self._stored.pull())

    def _numbers(self) -> list[float]:
        scheduler = self._scheduler
        rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        return [scheduler.best, scheduler.num_bad_epochs, scheduler.cooldown_counter, scheduler.last_epoch, *rates]

    def _assign(self, numbers: Sequence[float]) -> None:
        best, bad_epochs, cooldown, last_epoch, *rates = numbers
        groups = self._scheduler.optimizer.param_groups
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        counts = {"num_bad_epochs": int(bad_epochs), "cooldown_counter": int(cooldown), "last_epoch": int(last_epoch)}
        last_rates = [group["lr"] for group in groups]
        self._scheduler.load_state_dict(
            {**self._scheduler.state_dict(), **counts, "best": best, "_last_lr": last_rates}
        )


class Scaling:
    """A GradScaler, which the job steps and updates. An overflow on any worker counts on all, as in one process."""

    def __init__(self, store: Store, scaler: GradScaler, optimizer: Optimizer) -> None:
        self._store, self._scaler, self._optimizer = store, scaler, optimizer
        self._stored = StoredNumbers(store, "gradwire/loss scale", self._numbers())
        self._overflowed = False
        self._scale: Tensor | None = None

    def agree(self) -> Handle[None]:
        """Updates the scaler before the step, so that its new state is stored within that step."""
        state = np.full(3, math.inf)
        self._scale = None
        if any(parameter.grad is not None for parameter in parameters_of(self._optimizer)):
            overflowed, self._scale = self._check_gradients()
            self._scaler.update()
            state[:] = -overflowed, *self._numbers()
        # An overflow leaves the lowest scale and the lowest count of good steps.
        self._store.allreduce(state, "min")
        self._overflowed = state[0] < 0
        if state[0] != math.inf:
            self._assign(state[1:].tolist())
        return self._stored.push(self._numbers())

    def step(self, optimizer: Optimizer) -> None:
        """Tells `optimizer` what `agree` found, in the attributes that GradScaler.step would set."""
        _with_attributes(optimizer, optimizer.step, found_inf=self._overflowed, grad_scale=self._scale)

    def restore(self) -> None:
        self._assign(self._stored.pull())

    def _check_gradients(self) -> tuple[bool, Tensor | None]:
        """Whether they overflowed, and their scale unless the program has called unscale_.

        The scaler keeps its findings by optimizer, so it must be given the program's own, which here only listens.
        """
        optimizer, heard = self._optimizer, {}

        def listen() -> None:
            heard.update(vars(optimizer))

        _with_attributes(optimizer, lambda: self._scaler.step(optimizer), step=listen, _step_supports_amp_scaling=True)
        return bool(heard["found_inf"]), heard["grad_scale"]

    def _numbers(self) -> list[float]:
        state = self._scaler.state_dict()
        return [state["scale"], state["_growth_tracker"]]

    def _assign(self, numbers: Sequence[float]) -> None:
        scale, good_steps = numbers
        self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": scale, "_growth_tracker": int(good_steps)})


def _with_attributes(owner: object, call: Callable[[], object], **attributes: object) -> None:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        call()
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
