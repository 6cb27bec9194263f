"""What the algorithms have in common: a store, a key for each parameter, and a shared model."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.errors import ArgumentError, MismatchError
from gradwire.store import Store, create
from gradwire.torch._common.codecs import is_codec
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers.buffers import Buffers, check_model
from gradwire.torch._servers.replicas import checksum
from gradwire.torch._servers.weight_edits import is_trained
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


def assign(weights: Mapping[Tensor, Tensor]) -> None:
    for parameter, weight in weights.items():
        parameter.detach().copy_(weight)


@untraced
class Algorithm(Optimizer):
    """An optimizer whose workers each train a copy of the model, and hold a shared one between them."""

    _STORE_TYPE: ClassVar[str]
    _KEY_PREFIX: ClassVar[str]

    def __init__(
        self,
        params: Parameters,
        defaults: dict[str, Any],
        period: int,
        model: nn.Module | None,
        store: Store | None,
        compression: Mapping[str, Any] | None,
    ) -> None:
        if isinstance(period, bool) or not isinstance(period, numbers.Integral) or period < 1:
            raise ArgumentError(f"period must be a whole number of steps from 1 up, not {period!r}")
        if not (compression is None or isinstance(compression, Mapping)):
            raise ArgumentError(f'compression must be None or a dict such as {{"type": "int8"}}, not {compression!r}')
        check_model(model)
        self.period: int = int(period)
        self.steps: int = 0
        # Steps whose result the shared model has yet to get.
        self._pending: int = 0
        self._compression: dict[str, Any] | None = None if compression is None else dict(compression)
        self._parameters: list[Tensor] = []
        self._keys: dict[Tensor, str] = {}
        # The parameters that this worker has trained since its last exchange, and since the last finish().
        self._unsent: set[Tensor] = set()
        self._trained: set[Tensor] = set()
        # Checksums of the weights as this optimizer left them, while a change to them needs its attention.
        self._checksums: dict[Tensor, int] = {}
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
        self._buffers: Buffers = Buffers(self.store, model)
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
        """Delivers what is pending, waits for the others, and leaves every worker with the shared model.

        Every worker calls it, after any number of steps. All get the buffers of the one that took the most.
        Training may go on afterwards.
        """
        self._refuse_while_showing("finish()")
        with torch.no_grad():
            self._flush()
            trained = self._on_any_worker(self._trained)
            if trained and self._compression:
                self._flush_residuals(trained, self._compression)
            self.store.barrier()
            assign(self._read_shared(trained))
        self._unsent.clear()
        self._trained.clear()
        self._checksums.clear()
        self._buffers.share(priority=self.steps)
        # Nobody moves the shared model again until all have read it.
        self.store.barrier()

    @contextlib.contextmanager
    def shared_model(self) -> Iterator[None]:
        """Puts the shared model in the parameters for the length of the block. One worker may use it alone."""
        shown = [parameter for parameter in self._parameters if parameter in self._trained or is_trained(parameter)]
        own, was_showing = {parameter: parameter.detach().clone() for parameter in shown}, self._showing_shared
        own_buffers = {name: buffer.clone() for name, buffer in self._buffers.tensors().items()}
        try:
            self._showing_shared = True
            assign(self._read_shared(shown))
            yield
        finally:
            assign(own)
            self._buffers.assign(own_buffers)
            self._showing_shared = was_showing

    def state_dict(self) -> dict[str, Any]:
        """This worker's state, with the centre and the residuals as it now sees them. One worker may call it alone."""
        state_dict = self._local_state()
        state_dict["centres"] = list(self._read_shared(self._parameters).values())
        compressed = self.store.residual_keys()
        state_dict["residuals"] = {
            key: torch.from_numpy(np.frombuffer(self.store.residuals(key), np.uint8).copy())
            for key in self._keys.values()
            if key in compressed
        }
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model's weights may be loaded before this call or after it."""
        self._load_local_state(state_dict)
        for key, data in state_dict.get("residuals", {}).items():
            self.store.set_residuals(key, data.cpu().numpy().tobytes())

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Atomically writes the store, and each worker's parameters, buffers and state. Every worker calls it."""
        self._refuse_while_showing("save()")
        weights = [parameter.detach() for parameter in self._parameters]
        part = {"weights": weights, "buffers": self._buffers.tensors(), "optimizer": self._local_state()}
        _checkpoint.save(self.store, Path(directory), {**part, "others": self._buffers.other_parameters()})

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Restores what `save` wrote, parameters and buffers included, on as many workers. Every worker calls it."""
        self._refuse_while_showing("load()")
        others = self._buffers.other_parameters()

        def check(part: dict[str, Any]) -> None:
            self._check_state(part["optimizer"])
            self._check_shapes(part["weights"])
            if "buffers" in part:
                self._buffers.check_saved(part["buffers"])
            if odd := [name for name, p in others.items() if part.get("others", {}).get(name, p).shape != p.shape]:
                raise ArgumentError(f"parameter {odd[0]!r} was saved with another shape")

        part = _checkpoint.load(self.store, Path(directory), check)
        self._load_local_state(part["optimizer"])
        assign(dict(zip(self._parameters, part["weights"], strict=True)))
        if "buffers" in part:
            self._buffers.assign(part["buffers"])
        assign({others[name]: saved for name, saved in part.get("others", {}).items() if name in others})

    def close(self) -> None:
        """Leaves the job, as exiting does. A store that was passed in stays open."""
        if self._owns_store:
            self.store.close()

    def _check_group(self, group: Mapping[str, Any]) -> None:
        """Refuses a parameter group's bad settings."""

    def _flush(self) -> None:
        """Gives the shared model the pending steps, and forgets whatever belongs to this worker's own copy."""
        raise NotImplementedError

    def _read_shared(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        raise NotImplementedError

    def _deliver_residuals(self, zeros: dict[Tensor, Tensor]) -> None:
        """Pushes these zeros, which the residuals are added to, and moves the shared model by the result."""
        raise NotImplementedError

    def _flush_residuals(self, parameters: Sequence[Tensor], codec: Mapping[str, Any]) -> None:
        if not is_codec(codec):
            return
        keys = self._keys_of(parameters)
        # The codec's momentum would add one more step, which no worker took.
        flushing = {name: value for name, value in codec.items() if not name.startswith("momentum")}
        self.store.set_gradient_compression({**flushing, "flush": True}, keys)
        self._deliver_residuals({parameter: wide_zeros(parameter) for parameter in parameters})
        self.store.set_gradient_compression(codec, keys)

    def _count_step(self) -> None:
        """Notes which parameters this step trains. The others are frozen, so they neither move nor travel."""
        trained = list(filter(is_trained, self._parameters))
        self._unsent.update(trained)
        self._trained.update(trained)

    def _on_any_worker(self, own: set[Tensor]) -> list[Tensor]:
        """The union of the workers' sets, in order. Every worker calls it."""
        flags = torch.tensor([parameter in own for parameter in self._parameters], dtype=torch.uint8, device="cpu")
        return list(itertools.compress(self._parameters, self.store.allreduce(flags, "max").tolist()))

    def _take_edits(self) -> list[Tensor]:
        """The parameters that the program has changed since their checksums were taken, which it then forgets."""
        noted, self._checksums = self._checksums, {}
        return [parameter for parameter, was in noted.items() if checksum(parameter) != was]

    def _keys_of(self, parameters: Iterable[Tensor]) -> list[str]:
        return [self._keys[parameter] for parameter in parameters]

    def _local_state(self) -> dict[str, Any]:
        return {
            **self._own_state(),
            "algorithm": type(self).__name__,
            "steps": self.steps,
            "pending": self._pending,
            "unsent": [parameter in self._unsent for parameter in self._parameters],
            "trained": [parameter in self._trained for parameter in self._parameters],
        }

    def _load_local_state(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._load_own_state(state_dict)
        self.steps = state_dict["steps"]
        self._pending = state_dict["pending"]
        trainable = list(map(is_trained, self._parameters))
        self._unsent = set(itertools.compress(self._parameters, state_dict.get("unsent", trainable)))
        self._trained = set(itertools.compress(self._parameters, state_dict.get("trained", trainable)))
        self._checksums.clear()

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
        keys = [f"{self._KEY_PREFIX}/{len(self._parameters) + index}" for index in range(len(parameters))]
        weights = list(map(wide_copy, parameters))
        self.store.broadcast(keys, weights, weights)
        if self._compression is not None:
            self.store.set_gradient_compression(self._compression, keys)
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.detach().copy_(weight)
            self._checksums[parameter] = checksum(parameter)
        self._keys.update(zip(parameters, keys, strict=True))
        self._parameters += parameters
        self._buffers.cover(self._parameters)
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
