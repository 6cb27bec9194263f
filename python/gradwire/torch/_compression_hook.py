"""A DistributedDataParallel communication hook that compresses each parameter's gradient with a codec."""

# No `from __future__ import annotations`: DistributedDataParallel compares a hook's annotations as objects.

import itertools
import weakref
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.optim import Optimizer

from gradwire._completion import completions
from gradwire._requests import Request
from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._codecs import Choice, Codecs, Directory, GroupIndex, ParameterGroup, as_codec, listed
from gradwire.torch._gradients import NamedParameters, places_of
from gradwire.torch._group import ProcessGroupGradwire
from gradwire.torch._hook import HookState, allreduce_hook
from gradwire.torch._work import Pending, Work
from gradwire.torch.compression import Codec

# States that share a store take its keys' prefixes in the order in which they were made.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


class CompressionState:
    """The codecs and residuals of compression_hook. Every member of `process_group`, which is the model's, makes one.

    `groups` are dicts of "params" and "compression", which replaces `codec` for those. An `optimizer` gives each
    parameter's learning rate, and its own groups may have "compression" too. `named_parameters` names the keys, which
    are otherwise numbered in the order of DDP's first backward pass. Without a `store`, the state opens its own.
    """

    def __init__(
        self,
        codec: Codec | None,
        store: Store | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        groups: Iterable[ParameterGroup] = (),
        optimizer: Optimizer | None = None,
        named_parameters: NamedParameters | None = None,
    ) -> None:
        own_groups = listed(groups)
        self._codec = as_codec(codec)
        self._groups = GroupIndex(lambda: own_groups)
        self._optimizer_groups = GroupIndex(lambda: [] if optimizer is None else optimizer.param_groups)
        self._names = {parameter: name for parameter, (name, _) in places_of(named_parameters or (), []).items()}
        self._keys: dict[Tensor, str] = {}
        self._whole = HookState(process_group)
        self.store = _store_for(self._whole.group, store)
        self._prefix = f"ddp {next(_numbers.setdefault(self.store, itertools.count()))}"
        self._codecs = Codecs(self.store)
        for group in [{}, *own_groups, *self._optimizer_groups.groups()]:
            self._codecs.check(group.get("compression", codec))
        completions.listen()

    def save(self, directory: Directory) -> None:
        """Writes every rank's residuals, and the servers'. Every rank calls it between steps, and rank 0 writes."""
        self._codecs.save(directory)

    def load(self, directory: Directory) -> None:
        """Restores what save wrote. Every rank calls it, before the first step or between two."""
        self._codecs.load(directory)

    def _choice(self, parameter: Tensor) -> Choice:
        return Choice.of({**self._optimizer_groups.find(parameter), **self._groups.find(parameter)}, self._codec)

    def _keys_of(self, parameters: list[Tensor], gradients: list[Tensor]) -> list[str]:
        """DDP reduces buckets in one order on every rank and in every run, so numbers given here agree."""
        fresh = {
            parameter: gradient
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if parameter not in self._keys
        }
        if fresh:
            names = (self._names.get(parameter, f"#{at}") for at, parameter in enumerate(fresh, len(self._keys)))
            keys = [f"{self._prefix}: {name}" for name in names]
            self.store.init(keys, [torch.zeros_like(gradient, device="cpu") for gradient in fresh.values()])
            self.store.set_optimizer(None, keys)
            self._keys.update(zip(fresh, keys, strict=True))
        return [self._keys[parameter] for parameter in parameters]

    def _sum(self, parameters: list[Tensor], gradients: list[Tensor], choices: list[Choice]) -> list[Request]:
        """Starts to sum in place the gradients that any rank has.

        DDP throws away the result for a parameter that no rank used, and its residual would be lost with that.
        """
        keys = self._keys_of(parameters, gradients)
        for key, choice in zip(keys, choices, strict=True):
            self._codecs.apply(key, choice)

        def send(chosen: list[bool]) -> list[Request]:
            if not any(chosen):
                return []
            some_keys, values = list(itertools.compress(keys, chosen)), list(itertools.compress(gradients, chosen))
            return [self.store.pushpull_async(some_keys, values)._request]

        used = [owner.grad is not None or bool(own.any()) for owner, own in zip(parameters, gradients, strict=True)]
        anywhere = torch.tensor(used, dtype=torch.uint8, device="cpu")
        census = self.store.allreduce_async(anywhere, "max", f"in use, from {keys[0]}", priority=1)
        requests = [*send(used), census._request]
        # Only a rank that lacks a gradient needs the answer now.
        if not all(used):
            requests += send([bool(other) and not own for other, own in zip(census.wait().tolist(), used, strict=True)])
        return requests


def _store_for(group: dist.ProcessGroup, store: Store | None) -> Store:
    if store is None:
        assert isinstance(group, ProcessGroupGradwire)
        return group._customer.open_store("gradients")
    if not isinstance(store, Store):
        raise ArgumentError(f"store must come from gradwire.create, and not be a {type(store).__name__}")
    if store.type == "dist_async" or store.num_workers != group.size():
        raise ArgumentError(
            f'the hook needs a "dist_sync" store of the process group\'s {group.size()} ranks, not {store!r}; '
            "leave the store out, and the state opens one"
        )
    return store


def compression_hook(state: CompressionState, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    """Averages a bucket with codecs: `model.register_comm_hook(CompressionState(codec), compression_hook)`."""
    if not isinstance(state, CompressionState):
        raise ArgumentError(
            f"compression_hook's state must be a gradwire.torch.CompressionState, not {type(state).__name__}"
        )
    if bucket.index() == 0:
        state._codecs.end_step()
    buffer, parameters = bucket.buffer(), bucket.parameters()
    choices = list(map(state._choice, parameters))
    if buffer.is_sparse or parameters[0].is_complex() or not any(as_codec(choice.compression) for choice in choices):
        return allreduce_hook(state._whole, bucket)
    # The servers give the sum, which can overflow float16 where the mean does not.
    total = buffer.float() if buffer.dtype is torch.float16 else buffer.detach()
    # A parameter has its own key, and so its own residual, wherever a rebuild of the buckets puts it.
    gradients = [
        total.narrow(0, view.storage_offset() - buffer.storage_offset(), view.numel()).view(view.shape)
        for view in bucket.gradients()
    ]
    work = Work(Pending(state._sum(parameters, gradients, choices)), [total])

    def finish(done: Future[list[Tensor]]) -> Tensor:
        # Raising here fails the future, and so the backward pass.
        done.wait()
        state._codecs.watch(total)
        return torch.div(total, state.store.num_workers, out=buffer)

    future: Future[Tensor] = work.get_future().then(finish)
    return future
