"""Downpour SGD and elastic averaging, by the rules of mpiT's asyncsgd. The servers hold the centre, and only add."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store
from gradwire.torch.algorithms._base import Algorithm, Parameters, check_number, wide_zeros


class _Asynchronous(Algorithm):
    """Workers exchange with the centre on steps 0, period, 2 * period, ... and never wait for one another."""

    _STORE_TYPE = "dist_async"
    _KEY_PREFIX = "centre"
    # The one tensor of state that a parameter has.
    _STATE_NAME: ClassVar[str]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_while_showing("step()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(exchange=self.steps % self.period == 0)
        self.steps += 1
        return loss

    def _update(self, exchange: bool) -> None:
        raise NotImplementedError

    def _descents(self) -> Iterator[tuple[Mapping[str, Any], Tensor, Tensor]]:
        """Each parameter that has a gradient, with its group and its step of plain SGD."""
        for group in self.param_groups:
            lr = float(group["lr"]) / (1 + self.steps * group["lr_decay"]) ** group.get("lr_decay_power", 1)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    descent = wide_zeros(parameter).add_(parameter.grad, alpha=-lr)
                    if group["weight_decay"]:
                        descent.add_(parameter, alpha=-lr * group["weight_decay"])
                    yield group, parameter, descent

    def _state_of(self, parameter: Tensor) -> Tensor:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state[self._STATE_NAME] = wide_zeros(parameter)
        return state[self._STATE_NAME]

    def _check_group(self, group: Mapping[str, Any]) -> None:
        for name in ("lr", "lr_decay", "weight_decay"):
            check_number(name, group[name])

    def _read_shared(self) -> list[Tensor]:
        centres: list[Tensor] = self.store.pull(self._keys, list(map(wide_zeros, self._parameters)))
        return centres

    def _load_own_state(self, state_dict: dict[str, Any]) -> None:
        saved = {index: state[self._STATE_NAME] for index, state in state_dict["state"].items() if state}
        self._check_shapes(saved.get(index, parameter) for index, parameter in enumerate(self._parameters))
        # torch would round the state to the parameters' dtype.
        super()._load_own_state({**state_dict, "state": {}})
        for index, tensor in saved.items():
            self._state_of(self._parameters[index]).copy_(tensor)


class Downpour(_Asynchronous):
    """SGD on a local copy. Every `period` steps, a worker adds its updates to the centre and goes on from the result.

    Step t has the learning rate lr / (1 + t * lr_decay). `store` is a new "dist_async" store, made by default, and
    `compression` is for its set_gradient_compression. Every worker makes one, and starts from rank 0's weights.
    """

    _STATE_NAME = "unsent"

    def __init__(
        self,
        params: Parameters,
        lr: float,
        *,
        period: int = 1,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        store: Store | None = None,
        compression: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay}, period, store, compression
        )

    def _update(self, exchange: bool) -> None:
        for _, parameter, descent in self._descents():
            self._state_of(parameter).add_(descent)
            if not exchange:
                parameter.add_(descent)
        self._pending += 1
        if exchange:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        buffers = list(map(self._state_of, self._parameters))
        self._assign(self.store.pushpull(self._keys, buffers))
        for buffer in buffers:
            buffer.zero_()
        self._pending = 0


class ElasticAveraging(_Asynchronous):
    """EASGD, and with `momentum` EAMSGD: each worker keeps its own weights, tied to the centre by a spring.

    Every `period` steps, a worker and the centre each move `moving_rate` of the way towards the other. Step t has the
    learning rate lr / (1 + t * lr_decay) ** lr_decay_power. `store` and `compression` are as for Downpour.
    """

    # Nesterov's gradient is taken at w + momentum * v, and torch takes it at the parameter before step is called.
    # So the parameter holds that sum, and the state holds its second term.
    _STATE_NAME = "lookahead"

    def __init__(
        self,
        params: Parameters,
        lr: float,
        *,
        period: int,
        moving_rate: float,
        momentum: float = 0.0,
        lr_decay: float = 0.0,
        lr_decay_power: float = 1.0,
        weight_decay: float = 0.0,
        store: Store | None = None,
        compression: Mapping[str, Any] | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "moving_rate": moving_rate,
            "momentum": momentum,
            "lr_decay": lr_decay,
            "lr_decay_power": lr_decay_power,
            "weight_decay": weight_decay,
        }
        self._push: Handle[None] | None = None
        super().__init__(params, defaults, period, store, compression)

    def _update(self, exchange: bool) -> None:
        moves = self._move_centre() if exchange else {}
        for group, parameter, descent in self._descents():
            parameter.add_(descent)
            if group["momentum"] or self.state.get(parameter):
                parameter.add_(self._state_of(parameter).add_(descent).mul_(group["momentum"]))
        for parameter, move in moves.items():
            parameter.sub_(move)

    def _move_centre(self) -> dict[Tensor, Tensor]:
        """Starts to push each parameter's move, and returns the moves, which must be left unchanged."""
        self._await_push()
        moves = dict(zip(self._parameters, self._read_shared(), strict=True))
        for group in self.param_groups:
            for parameter in group["params"]:
                if self.state.get(parameter):
                    moves[parameter].add_(self._state_of(parameter))
                moves[parameter].sub_(parameter).mul_(-group["moving_rate"])
        self._push = self.store.push_async(self._keys, list(moves.values()))
        return moves

    def _await_push(self) -> None:
        push, self._push = self._push, None
        if push is not None:
            push.wait()

    def _flush(self) -> None:
        self._await_push()
        self.state.clear()

    def _check_group(self, group: Mapping[str, Any]) -> None:
        super()._check_group(group)
        check_number("lr_decay_power", group["lr_decay_power"])
        check_number("momentum", group["momentum"], below=1)
        rate = group["moving_rate"]
        if not (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1):
            raise ArgumentError(f"moving_rate must be above 0 and at most 1, such as 0.9 / workers, not {rate!r}")
