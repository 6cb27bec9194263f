"""The state of Horovod's elastic training: what is committed, restored after a failure, and sent to newcomers."""

from __future__ import annotations

import abc
import copy
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch

from gradwire.torch._common.session import rank, size
from gradwire.torch._horovod import lifecycle
from gradwire.torch._horovod.functions import broadcast_object, broadcast_optimizer_state, broadcast_parameters


class HostsUpdatedInterrupt(RuntimeError):
    """Raised on every rank by commit and check_host_updates, when workers have come or gone. run catches it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's workers have changed; train inside a function that elastic.run wraps")
        self.skip_sync = skip_sync


class State(abc.ABC):
    def __init__(self, bcast_object: Callable[[Any], Any] = broadcast_object, get_rank: Callable[[], int] = rank):
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run whenever the workers have changed, as to scale the learning rate by the new size."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state that a failure returns to, and lets waiting workers in. Every rank calls it."""
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """commit without the copy."""
        if (members := lifecycle.members()) is not None and members.has_changed():
            raise HostsUpdatedInterrupt

    @abc.abstractmethod
    def save(self) -> None: ...

    @abc.abstractmethod
    def restore(self) -> None: ...

    @abc.abstractmethod
    def sync(self) -> None:
        """Gives every rank the state of rank 0."""

    def reset(self) -> None:  # noqa: B027
        """For subclasses that must adapt to new workers."""


class ObjectState(State):
    """Each keyword becomes an attribute. Its value is pickled to sync it."""

    def __init__(
        self, bcast_object: Callable[[Any], Any] = broadcast_object, get_rank: Callable[[], int] = rank, **values: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = copy.deepcopy(values)
        vars(self).update(values)

    def save(self) -> None:
        self._saved_state = copy.deepcopy(self._values())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        if self._saved_state:
            vars(self).update(self._bcast_object(self._values()))

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Deals what is left of the epoch to the present ranks, in Horovod's order. The last round is padded."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch. Call it at the end of the last, so that a restart does not begin it twice."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts a batch of every rank as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self.processed_num = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        left = self.remaining_indices
        self.indices = [left[place % len(left)] for place in range(self.rank, self.total_size, self.num_replicas)]
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples


class StateHandler:
    """Keeps one of a TorchState's values in place. This one serves anything that has a state_dict."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        # An optimizer keeps the tensors that it loads, and would go on to change the commit.
        self.value.load_state_dict(copy.deepcopy(self._saved))

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _ModelHandler(StateHandler):
    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), 0)


class _OptimizerHandler(StateHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, 0)


Registry = list[tuple[type, Callable[[Any], StateHandler]]]

_registry: Registry = [
    (torch.nn.Module, _ModelHandler),
    (torch.optim.Optimizer, _OptimizerHandler),
    (ElasticSampler, StateHandler),
    (torch.optim.lr_scheduler.LRScheduler, StateHandler),
    (torch.amp.GradScaler, StateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and its handler. The first that fits a value is used."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """Modules, optimizers, samplers, schedulers and scalers are kept in place, and other values as by ObjectState."""

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        values |= {"model": model, "optimizer": optimizer}
        handlers: dict[str, StateHandler] = {}
        for name, value in values.items():
            if make := next((make for kind, make in _registry if isinstance(value, kind)), None):
                handlers[name] = make(value)
                handlers[name].save()
        vars(self).update({name: values.pop(name) for name in handlers})
        self._handlers = handlers
        super().__init__(**values)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)
