"""Downpour SGD and elastic averaging, by the rules of mpiT's asyncsgd. The servers hold the centre, and only add."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers.replicas import checksum
from gradwire.torch._servers.weight_edits import is_trained
from gradwire.torch.algorithms._base import Algorithm, Parameters, assign, check_number, wide_copy, wide_zeros


@untraced
class _Asynchronous(Algorithm):
    """Workers exchange with the centre on steps 0, period, 2 * period, ... and never wait for one another."""

    _STORE_TYPE = "dist_async"
    _KEY_PREFIX = "centre"
    # The one tensor of state that a parameter has.
    _STATE_NAME: ClassVar[str]

    def __init__(self, *arguments: Any) -> None:
        # Checksums of the centre as the constructor made it, until this worker's first step.
        self._first_centres: dict[Tensor, int] = {}
        self._resumes_from_weights = False
        super().__init__(*arguments)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_while_showing("step()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._refuse_edits()
        if self._resumes_from_weights:
            self._restore_centres(self._parameters)
        self._first_centres.clear()
        self._count_step()
        with torch.no_grad():
            self._update(exchange=self.steps % self.period == 0)
        self.steps += 1
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In a new job this restores the centre too, unless another worker has done so or has moved it."""
        self._check_state(state_dict)
        if (centres := state_dict.get("centres")) is not None:
            self._check_shapes(centres)
        super().load_state_dict(state_dict)
        if centres is not None:
            self._restore_centres(centres)
        # The model may be loaded after this call, so its weights can stand in for the centre only at the next step.
        self._resumes_from_weights = centres is None

    def _update(self, exchange: bool) -> None:
        raise NotImplementedError

    def _share(self, parameters: Sequence[Tensor]) -> None:
        super()._share(parameters)
        self._first_centres.update((parameter, checksum(wide_copy(parameter))) for parameter in parameters)

    def _restore_centres(self, centres: Sequence[Tensor]) -> None:
        self._resumes_from_weights = False
        for parameter, centre in zip(self._parameters, centres, strict=True):
            if (first := self._first_centres.pop(parameter, None)) is not None:
                value = self._read_shared([parameter])[parameter]
                if checksum(value) == first:
                    value.copy_(centre.detach())
                    self.store.set_optimizer_state(
                        self._keys[parameter], {"class": "", "steps": 0, "planes": {}}, value
                    )

    def _refuse_edits(self) -> None:
        noted = self._checksums
        if edited := self._take_edits():
            self._checksums = noted
            raise ArgumentError(
                f"the weights of {self._keys[edited[0]]} were changed outside step(), and {type(self).__name__}'s "
                "centre would undo that; load or change weights before making the optimizer, resume with its load(), "
                "and use DiLoCo or ServerOptimizer to change them during training"
            )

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

    def _read_shared(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        centres = {parameter: wide_zeros(parameter) for parameter in parameters}
        if centres:
            self.store.pull(self._keys_of(centres), list(centres.values()))
        return centres

    def _deliver_residuals(self, zeros: dict[Tensor, Tensor]) -> None:
        self.store.push(self._keys_of(zeros), list(zeros.values()))

    def _load_own_state(self, state_dict: dict[str, Any]) -> None:
        saved = {index: state[self._STATE_NAME] for index, state in state_dict["state"].items() if state}
        self._check_shapes(saved.get(index, parameter) for index, parameter in enumerate(self._parameters))
        # torch would round the state to the parameters' dtype.
        super()._load_own_state({**state_dict, "state": {}})
        for index, tensor in saved.items():
            self._state_of(self._parameters[index]).copy_(tensor)
        self._resumes_from_weights = False


@untraced
class Downpour(_Asynchronous):
    """SGD on a local copy. Every `period` steps, a worker adds its updates to the centre and goes on from the result.

    Step t has the learning rate lr / (1 + t * lr_decay). `store` is a new "dist_async" store, made by default, and
    `compression` is for its set_gradient_compression. Every worker makes one, and starts from rank 0's weights.
    `model` has the buffers to share and save, and by default is the outermost module that holds the parameters.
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
        model: nn.Module | None = None,
        store: Store | None = None,
        compression: Mapping[str, Any] | None = None,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay}
        super().__init__(params, defaults, period, model, store, compression)

    def _update(self, exchange: bool) -> None:
        for _, parameter, descent in self._descents():
            self._state_of(parameter).add_(descent)
            if not exchange:
                parameter.add_(descent)
        self._pending += 1
        if exchange:
            self._flush()
        # The next exchange replaces these weights, and with them any change that the program makes.
        self._checksums = {parameter: checksum(parameter) for parameter in filter(is_trained, self._parameters)}

    def _flush(self) -> None:
        if not self._pending:
            return
        updates = {parameter: self._state_of(parameter) for parameter in self._parameters if parameter in self._unsent}
        if updates:
            self.store.pushpull(self._keys_of(updates), list(updates.values()))
        # One that has just been frozen sends its last updates, and stays where it is.
        assign({parameter: centre for parameter, centre in updates.items() if is_trained(parameter)})
        for update in updates.values():
            update.zero_()
        self._unsent.clear()
        self._pending = 0


@untraced
class ElasticAveraging(_Asynchronous):
    """EASGD, and with `momentum` EAMSGD: each worker keeps its own weights, tied to the centre by a spring.

    Every `period` steps, a worker and the centre each move `moving_rate` of the way towards the other. Step t has the
    learning rate lr / (1 + t * lr_decay) ** lr_decay_power. The other keywords are as for Downpour.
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
        model: nn.Module | None = None,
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
        super().__init__(params, defaults, period, model, store, compression)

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
        moves = self._read_shared(list(filter(is_trained, self._parameters)))
        for group in self.param_groups:
            for parameter in filter(is_trained, group["params"]):
                if self.state.get(parameter):
                    moves[parameter].add_(self._state_of(parameter))
                moves[parameter].sub_(parameter).mul_(-group["moving_rate"])
        if moves:
            self._push = self.store.push_async(self._keys_of(moves), list(moves.values()))
        return moves

    def _local_state(self) -> dict[str, Any]:
        self._await_push()
        return super()._local_state()

    def _load_local_state(self, state_dict: dict[str, Any]) -> None:
        self._await_push()
        super()._load_local_state(state_dict)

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
