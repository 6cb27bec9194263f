"""The API of byteps.mxnet. Optimizers stay on the workers, and only gradients are exchanged."""

from __future__ import annotations

import hashlib
import itertools
import os
import socket
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from gradwire._binding import abi, codec_settings
from gradwire.errors import ArgumentError, ConfigError
from gradwire.mxnet import _compressors, _optimizers, _states_file
from gradwire.mxnet._engine import Lane, Operand, broadcast_async, new_turn
from gradwire.mxnet._store import KVStore
from gradwire.store import Handle, create


class _Job:
    def __init__(self) -> None:
        self.store = create("dist_sync")
        self.lane = Lane(self.store)
        self._turns: defaultdict[str, Any] = defaultdict(new_turn)
        self._unnamed = itertools.count()
        self._declared: dict[str, dict[str, Any]] = {}
        hosts = np.zeros(self.store.num_workers, np.int64)
        hosts[self.store.rank] = int.from_bytes(hashlib.sha256(socket.gethostname().encode()).digest()[:7], "little")
        self.store.allreduce(hosts)
        self.neighbors: list[int] = np.flatnonzero(hosts == hosts[self.store.rank]).tolist()

    def submit(self, begin: Callable[[str], Handle[Any]], operand: Operand, name: str | None, priority: int) -> None:
        """The engine starts operations in any order, so every collective gets a name."""
        label, turns = (f"call {next(self._unnamed)}", []) if name is None else (_label(name), [self._turns[name]])
        self.lane.submit(lambda: begin(label), [], [operand], turns, priority)

    def declare(self, name: str, compression: dict[str, Any]) -> None:
        if self._declared.get(name) != compression:
            self.lane.flush()  # Earlier calls keep the settings that they were made under.
            self.store.set_gradient_compression(compression, [_label(name)])
            self._declared[name] = compression

    def broadcast(self, tensor: Any, root: int, what: str) -> None:
        self.lane.admit()
        operand = Operand(tensor, what)
        self.submit(lambda label: broadcast_async(self.store, operand, root, label), operand, None, 0)


def _label(name: str) -> str:
    return f"tensor {name}"


_job: _Job | None = None


def _joined() -> _Job:
    if _job is None:
        raise ArgumentError("this worker has not joined its job; call gradwire.mxnet.init() first")
    return _job


def init(lazy: bool = True) -> None:
    """Joins the job that the environment describes. Calling it again does nothing."""
    global _job
    _job = _job or _Job()


def shutdown() -> None:
    global _job
    job, _job = _job, None
    if job is not None:
        with job.store:
            job.lane.flush()


def rank() -> int:
    return _joined().store.rank


def size() -> int:
    return _joined().store.num_workers


def local_rank() -> int:
    return _joined().neighbors.index(rank())


def local_size() -> int:
    return len(_joined().neighbors)


def byteps_declare_tensor(name: str, **compression: Any) -> None:
    """A name needs declaring only to be compressed, with options such as byteps_compressor_type."""
    abi.c_string(name, "a tensor's name")
    if params := _compressors.from_declaration(compression):
        _joined().declare(name, params)


def byteps_push_pull(
    tensor: Any, version: int = 0, priority: int = 0, name: str | None = None, is_average: bool = True
) -> None:
    """Replaces `tensor` with the workers' mean or sum. Calls match by name, or else by call order."""
    job = _joined()
    priority, operand, op = job.lane.admit(priority), Operand(tensor, "the tensor"), "mean" if is_average else "sum"
    if name is not None:
        byteps_declare_tensor(name)
    job.submit(lambda label: job.store.allreduce_async(operand.view(), op, label, priority), operand, name, priority)


def broadcast_parameters(params: Any, root_rank: int = 0) -> None:
    """Gives every worker the root's values. `params` is a ParameterDict, or a dict of arrays or of Parameters."""
    job, root = _joined(), abi.c_integer(root_rank, "root_rank", range(size()))
    if not isinstance(params, Mapping | mx.gluon.ParameterDict):
        raise ArgumentError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    # Gathered first, so that a parameter whose initialization is deferred raises before anything is sent.
    arrays = {name: one.list_data() if isinstance(one, mx.gluon.Parameter) else [one] for name, one in params.items()}
    for name in sorted(arrays):
        for array in arrays[name]:
            job.broadcast(array, root, f"parameter {name!r}")
    job.lane.flush()


class DistributedOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    """Averages each gradient over the workers, and then lets `optimizer` apply it. Attributes are that optimizer's."""

    def __init__(self, optimizer: Any) -> None:
        _refuse_async()
        self.__dict__["_optimizer"] = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer,)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        _average(index, grad)
        self._optimizer.update(index, weight, grad, state)
        _align(self._optimizer, weight, 0)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        _average(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)
        _align(self._optimizer, weight, 0)


def _refuse_async() -> None:
    if codec_settings.byteps_async():
        raise ConfigError(
            "BYTEPS_ENABLE_ASYNC is set, but BytePS's API on MXNet trains synchronously here; unset it, "
            'or use gluon.Trainer with kvstore="gradwire_dist_async"'
        )


def _align(optimizer: Any, weights: Any, root: int) -> None:
    """Gives everyone the root's weights, if the optimizer may have drawn other random numbers on each worker."""
    if not _optimizers.is_deterministic(optimizer):
        for weight in weights if isinstance(weights, list | tuple) else [weights]:
            _joined().broadcast(weight, root, "a weight")


def _average(index: Any, grad: Any) -> None:
    for one, gradient in zip(index, grad, strict=True) if isinstance(index, list | tuple) else [(index, grad)]:
        byteps_push_pull(gradient, name=f"gradient {one}", priority=-one if isinstance(one, int) else 0)


class DistributedTrainer(mx.gluon.Trainer):  # type: ignore[misc]
    """A Trainer that starts from the root's weights and averages gradients. `step` takes one worker's batch size."""

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Mapping[str, Any] | None = None,
        root_rank: int = 0,
        compression_params: Mapping[str, Any] | None = None,
    ) -> None:
        _refuse_async()
        compression = _compressors.from_trainer(compression_params)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn("DistributedTrainer averages gradients itself, so its optimizer was unwrapped", stacklevel=2)
            optimizer = optimizer._optimizer
        self.root_rank = abi.c_integer(root_rank, "root_rank", range(size()))
        # A store broadcasts from its first member.
        store = KVStore(ranks=sorted(range(size()), key=lambda member: member != self.root_rank))
        super().__init__(params, optimizer, optimizer_params, kvstore=store, update_on_kvstore=False)
        self._scale /= size()
        nesterov = compression.get("momentum") == "nesterov"
        if nesterov:
            compression = _compressors.with_momentum(compression, self._optimizer, self._contains_sparse_grad)
        store.set_gradient_compression(compression)
        if nesterov and hasattr(self._optimizer, "momentum"):
            self._optimizer.momentum = 0.0
        self._compression = compression
        # Signs cannot carry weight decay, so BytePS gives it a momentum of its own.
        self._decay_mu = (
            float(compression["momentum_mu"]) if nesterov and compression.get("compressor") == "onebit" else 0
        )
        self._decay_velocities: dict[int, Any] = {}

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """With compression, gradients are scaled before they are sent, as in BytePS: a bare sign has no scale."""
        if _compressors.codec_of(self._compression) != "none":
            for _, parameter in self._trained():
                for gradient in parameter.list_grad():
                    gradient *= self._scale / batch_size
            batch_size = self._scale
        super().step(batch_size, ignore_stale_grad)

    def save_states(self, fname: str | os.PathLike[str]) -> None:
        """Also saves what the codec carries, which with "nesterov" is all the momentum. One worker may call it."""
        if not self._kv_initialized:
            self._init_kvstore()
        if self._params_to_init:
            self._init_params()
        extras = {"residuals": self._kvstore._read_residuals(), "decay_velocities": self._decay_velocities}
        _states_file.write(fname, self._updaters[0].get_states(dump_optimizer=True), extras)

    def load_states(self, fname: str | os.PathLike[str]) -> None:
        super().load_states(fname)
        extras = _states_file.read_extras(fname)
        self._kvstore._write_residuals(extras.get("residuals", {}))
        self._decay_velocities = extras.get("decay_velocities", {})

    def _trained(self) -> list[tuple[int, Any]]:
        return [(index, parameter) for index, parameter in enumerate(self._params) if parameter.grad_req != "null"]

    def _allreduce_grads(self) -> None:
        if params := _compressors.with_rate(self._compression, self.learning_rate):
            self._kvstore.set_gradient_compression(params)
        super()._allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        for index, parameter in self._trained() if self._decay_mu and self._optimizer.wd else ():
            velocity = self._optimizer._get_wd(index) * parameter.list_data()[0]
            if index in self._decay_velocities:
                velocity += self._decay_mu * self._decay_velocities[index].as_in_context(velocity.context)
            self._decay_velocities[index] = velocity
            for gradient in parameter.list_grad():
                # The optimizer adds the decay itself.
                gradient += self._decay_mu / self._optimizer.rescale_grad * velocity.as_in_context(gradient.context)
        super()._update(ignore_stale_grad)
        if not _optimizers.is_deterministic(self._optimizer):
            _align(self._optimizer, [data for _, one in self._trained() for data in one.list_data()], self.root_rank)
