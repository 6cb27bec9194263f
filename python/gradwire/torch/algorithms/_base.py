"""What the algorithms have in common: a store, a key for each parameter, and a shared model."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import ArgumentError, MismatchError
from gradwire.store import Store, create
from gradwire.torch.algorithms import _checkpoint

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]


def check_number(name: str, value: Any, *, below: float = math.inf) -> None:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(number, numbers.Real) and 0 <= float(number) < below):
        limit = "up" if below == math.inf else f"to less than {below:g}"
        raise ArgumentError(f"{name} must be a number from 0 {limit}, not {value!r}")


def wide_zeros(parameter: Tensor) -> Tensor:
    """What is summed over many steps or workers has at least 32 bits, or small updates would round away."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)


def wide_copy(parameter: Tensor) -> Tensor:
    return wide_zeros(parameter).copy_(parameter.detach())


class Algorithm(Optimizer):
    """An optimizer whose workers each train a copy of the model, and hold a shared one between them."""

    _STORE_TYPE: ClassVar[str]
    _KEY_PREFIX: ClassVar[str]

    def __init__(
        self,
        params: Parameters,
        defaults: dict[str, Any],
        period: int,
        store: Store | None,
        compression: Mapping[str, Any] | None,
    ) -> None:
        if isinstance(period, bool) or not isinstance(period, numbers.Integral) or period < 1:
            raise ArgumentError(f"period must be a whole number of steps from 1 up, not {period!r}")
        if not (compression is None or isinstance(compression, Mapping)):
            raise ArgumentError(f'compression must be None or a dict such as {{"type": "int8"}}, not {compression!r}')
        self.period: int = int(period)
        self.steps: int = 0
        # Steps whose result the shared model has yet to get.
        self._pending: int = 0
        self._compression: dict[str, Any] | None = None if compression is None else dict(compression)
        self._parameters: list[Tensor] = []
        self._keys: list[str] = []
        self._showing_shared: bool = False
        self._joined: bool = False
        # Joining waits for the whole job, so everything that one worker can check comes first.
        super().__init__(params, defaults)
        self._owns_store: bool = store is None
        self.store: Store = create(self._STORE_TYPE) if store is None else self._check_store(store)
        if compression is not None:
            # With no keys this only checks it, while the store is still fit for another try.
            self.store.set_gradient_compression(compression, [])
        _checkpoint.claim(self.store)
        self._share([parameter for group in self.param_groups for parameter in group["params"]])
        self._joined = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every worker calls it, and gets rank 0's weights for the group."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_group(group)
            if odd := [parameter.dtype for parameter in group["params"] if not parameter.is_floating_point()]:
                raise ArgumentError(f"{type(self).__name__} trains only real floats, not {odd[0]}; leave it out")
        except ArgumentError:
            self.param_groups.pop()
            raise
        if self._joined:
            self._share(group["params"])

    def finish(self) -> None:
        """Delivers what is pending, waits for the others, and leaves the shared model in every worker's parameters.

        Every worker calls it, after any number of steps. Training may go on afterwards.
        """
        self._refuse_while_showing("finish()")
        with torch.no_grad():
            self._flush()
            self.store.barrier()
            self._assign(self._read_shared())
        # Nobody moves the shared model again until all have read it.
        self.store.barrier()

    @contextlib.contextmanager
    def shared_model(self) -> Iterator[None]:
        """Puts the shared model in the parameters for the length of the block. One worker may use it alone."""
        own, was_showing = [parameter.detach().clone() for parameter in self._parameters], self._showing_shared
        try:
            self._showing_shared = True
            self._assign(self._read_shared())
            yield
        finally:
            self._assign(own)
            self._showing_shared = was_showing

    def state_dict(self) -> dict[str, Any]:
        """This worker's part alone. `save` covers the servers' too."""
        progress = {"algorithm": type(self).__name__, "steps": self.steps, "pending": self._pending}
        return {**self._own_state(), **progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._load_own_state(state_dict)
        self.steps, self._pending = state_dict["steps"], state_dict["pending"]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Atomically writes the store, and each worker's parameters and state. Every worker calls it."""
        self._refuse_while_showing("save()")
        weights = [parameter.detach() for parameter in self._parameters]
        _checkpoint.save(self.store, Path(directory), {"weights": weights, "optimizer": self.state_dict()})

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Restores what `save` wrote, parameters included, on as many workers. Every worker calls it."""
        self._refuse_while_showing("load()")

        def check(part: dict[str, Any]) -> None:
            self._check_state(part["optimizer"])
            self._check_shapes(part["weights"])

        part = _checkpoint.load(self.store, Path(directory), check)
        self.load_state_dict(part["optimizer"])
        self._assign(part["weights"])

    def close(self) -> None:
        """Leaves the job, as exiting does. A store that was passed in stays open."""
        if self._owns_store:
            self.store.close()

    def _check_group(self, group: Mapping[str, Any]) -> None:
        """Refuses a parameter group's bad settings."""

    def _flush(self) -> None:
        """Gives the shared model the pending steps, and forgets whatever belongs to this worker's own copy."""
        raise NotImplementedError

    def _read_shared(self) -> list[Tensor]:
        raise NotImplementedError

    def _own_state(self) -> dict[str, Any]:
        return super().state_dict()

    def _load_own_state(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)

    def _check_store(self, store: Store) -> Store:
        name = type(self).__name__
        if not isinstance(store, Store) or store.type != self._STORE_TYPE:
            raise ArgumentError(f'{name} needs gradwire.create("{self._STORE_TYPE}"), or store=None, not {store!r}')
        if store.get_optimizer() is not None:
            raise ArgumentError(f"{name} needs servers that only add, but this store has an optimizer; use a new store")
        return store

    def _share(self, parameters: Sequence[Tensor]) -> None:
        """Makes their keys, and starts every worker from rank 0's weights."""
        self._agree("the number of parameters", len(parameters))
        keys = [f"{self._KEY_PREFIX}/{len(self._keys) + index}" for index in range(len(parameters))]
        weights = list(map(wide_copy, parameters))
        self.store.broadcast(keys, weights, weights)
        if self._compression is not None:
            self.store.set_gradient_compression(self._compression, keys)
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.detach().copy_(weight)
        self._keys += keys
        self._parameters += parameters
        # Nobody pushes until all have read the first weights.
        self.store.barrier()

    def _agree(self, what: str, value: float) -> None:
        extremes = torch.tensor([value, -value], dtype=torch.float64, device="cpu")
        highest, negated_lowest = self.store.allreduce(extremes, "max").tolist()
        if highest != -negated_lowest:
            raise MismatchError(
                f"{what} ranges from {-negated_lowest:g} to {highest:g} among the workers, and rank "
                f"{self.store.rank} has {value:g}; give every worker's {type(self).__name__} the same"
            )

    def _assign(self, weights: Sequence[Tensor]) -> None:
        for parameter, weight in zip(self._parameters, weights, strict=True):
            parameter.detach().copy_(weight)

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        if (maker := state_dict.get("algorithm", "another optimizer")) != type(self).__name__:
            raise ArgumentError(f"this state is from {maker}, so {type(self).__name__} cannot load it")
        sizes, wanted = (
            [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], self.param_groups)
        )
        if sizes != wanted:
            raise ArgumentError(f"the state has groups of {sizes} parameters, but this optimizer's have {wanted}")

    def _check_shapes(self, saved: Iterable[Tensor]) -> None:
        for index, (tensor, parameter) in enumerate(zip(saved, self._parameters, strict=True)):
            if tensor.shape != parameter.shape:
                raise ArgumentError(
                    f"parameter {index} was saved with shape {tuple(tensor.shape)}, but has {tuple(parameter.shape)}"
                )

    def _refuse_while_showing(self, call: str) -> None:
        if self._showing_shared:
            raise ArgumentError(f"{call} was called inside shared_model(), which is for evaluating; call it outside")
