"""A DistributedDataParallel communication hook that compresses each parameter's gradient with a codec."""

# No `from __future__ import annotations`: DistributedDataParallel compares a hook's annotations as objects.

import itertools
import weakref
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire._binding.batch import Key
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._backend.group import ProcessGroupGradwire
from gradwire.torch._backend.work import Pending, Work
from gradwire.torch._common import loss_scale
from gradwire.torch._common.codecs import Choice, Directory, GroupIndex, ParameterGroup, as_codec, listed
from gradwire.torch._common.gradient_codecs import GradientCodecs, Shapes, check_match
from gradwire.torch._common.residuals import Carrier, carry_residuals, instances, live_objects, optimizers_of
from gradwire.torch._common.untraced import untraced
from gradwire.torch._ddp.allreduce_hook import HookState, allreduce_hook
from gradwire.torch._horovod.gradients import NamedParameters, places_of
from gradwire.torch.compression import Codec

# States that share a store take its keys' prefixes in the order in which they were made.
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()
# They also share its codecs, since a save or a load covers the whole store.
_codecs_by_store: weakref.WeakValueDictionary[int, GradientCodecs] = weakref.WeakValueDictionary()


@untraced
class CompressionState:
    """The codecs and residuals of compression_hook. Every member of `process_group`, which is the model's, makes one.

    `groups` are dicts of "params" and "compression", which replaces `codec` for those. An `optimizer` gives each
    parameter's learning rate, and its own groups may have "compression" too. Keys have the names of
    `named_parameters`, or else the model's. Without a `store`, the state opens its own.

    The state_dict of each optimizer that the model has at its first backward pass carries that optimizer's residuals.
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
        # None until the first backward pass shows which model this is.
        self._carriers: list[Carrier] | None = None
        # The parameters whose keys exist, numbered in the order in which DDP first reduced them.
        self._numbers: dict[Tensor, int] = {}
        self._numbered_keys: set[Key] = set()
        self._matched_loads: int | None = None
        self._whole = HookState(process_group)
        self.store = _store_for(self._whole.group, store)
        self._prefix = f"ddp {next(_numbers.setdefault(self.store, itertools.count()))}"
        self._codecs = _codecs_by_store.setdefault(id(self.store), GradientCodecs(self.store))
        for group in [{}, *own_groups, *self._optimizer_groups.groups()]:
            self._codecs.check(group.get("compression", codec))
        loss_scale.watch_scalers()

    def save(self, directory: Directory) -> None:
        """Writes every rank's residuals, and the servers'. Every rank calls it between steps, and rank 0 writes."""
        self._codecs.save(directory)

    def load(self, directory: Directory) -> None:
        """Restores what save wrote. Every rank calls it, before the first step or between two."""
        self._codecs.load_matching(directory, self._match_loaded)

    def _choice(self, parameter: Tensor) -> Choice:
        return Choice.of({**self._optimizer_groups.find(parameter), **self._groups.find(parameter)}, self._codec)

    def _key(self, parameter: Tensor) -> str:
        return f"{self._prefix}: {self._names[parameter]}"

    def _key_in_use(self, parameter: Tensor) -> str | None:
        has_codec = parameter in self._names and as_codec(self._choice(parameter).compression) is not None
        return self._key(parameter) if has_codec else None

    def _begin_pass(self, parameter: Tensor) -> None:
        self._codecs.end_step(self._prefix)
        if self._carriers is None:
            self._meet_model(parameter)
        if self._matched_loads != self._codecs.loads:
            self._match_loaded()

    def _meet_model(self, parameter: Tensor) -> None:
        """A bucket does not say which parameters it has, and their order there depends on DDP's settings."""
        objects = live_objects(parameter)
        for model in instances(objects, DistributedDataParallel):
            names = {each: name for name, each in model.module.named_parameters()} if hasattr(model, "module") else {}
            if parameter in names:
                self._names = {**names, **self._names}
        own = weakref.proxy(self)
        self._carriers = [
            carry_residuals(optimizer, self._codecs, lambda each: own._key_in_use(each))
            for optimizer in optimizers_of(objects, self._names)
        ]

    def _match_loaded(self) -> None:
        """Refuses loaded residuals that no parameter has. Before the model is known, that is left to its first pass."""
        if self._carriers is None:
            return
        own: Shapes = {self._key(parameter): tuple(parameter.shape) for parameter in self._names}
        loaded = {key: shape for key, shape in self.store.residual_keys().items() if _under(key, f"{self._prefix}: ")}
        numbered = {key for key in loaded if _under(key, f"{self._prefix}: #")}
        expected = {f"{self._prefix}: #{number}" for number in range(len(self._names))}
        check_match({key: loaded[key] for key in loaded.keys() - (numbered & expected)}, own)
        self._numbered_keys = numbered
        self._matched_loads = self._codecs.loads

    def _keys_of(self, parameters: list[Tensor], gradients: list[Tensor]) -> list[str]:
        if any(parameter not in self._names for parameter in parameters):
            raise ArgumentError("compression_hook found no model that has its parameters; pass named_parameters=")
        fresh = {
            parameter: gradient
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if parameter not in self._numbers
        }
        if fresh:
            keys = list(map(self._key, fresh))
            self.store.init(keys, [torch.zeros_like(gradient, device="cpu") for gradient in fresh.values()])
            self.store.set_optimizer(None, keys)
            self._numbers.update(zip(fresh, itertools.count(len(self._numbers)), strict=False))
        if self._numbered_keys:
            self._rename_residuals(parameters)
        return list(map(self._key, parameters))

    def _rename_residuals(self, parameters: list[Tensor]) -> None:
        """Moves residuals from a folder that has parameters' numbers in place of their names."""
        moves = {f"{self._prefix}: #{self._numbers[parameter]}": parameter for parameter in parameters}
        moves = {key: parameter for key, parameter in moves.items() if key in self._numbered_keys}
        for key, parameter in moves.items():
            self.store.set_residuals(self._key(parameter), self.store.residuals(key))
        # The servers may forget theirs only once every rank has read them.
        self.store.barrier()
        self.store.set_gradient_compression(None, list(moves))
        self._numbered_keys -= moves.keys()

    def _prepare(self, keys: list[str], gradients: list[Tensor], choices: list[Choice]) -> list[tuple[Tensor, float]]:
        """Sets the keys' codecs, and divides out the loss scale. Returns the gradients that are to get it back."""
        unscaled = []
        for key, gradient, choice in zip(keys, gradients, choices, strict=True):
            prepared, scale = self._codecs.prepare(self._prefix, key, choice, loss_scale.running())
            self._codecs.apply(key, prepared)
            if scale != 1:
                unscaled.append((gradient.div_(scale), scale))
        return unscaled

    def _watched_future(self, done: Future[Tensor]) -> Tensor:
        return self._watched(done.wait())

    def _watched(self, mean: Tensor) -> Tensor:
        self._codecs.watch(self._prefix, mean)
        return mean

    def _sum(self, keys: list[str], parameters: list[Tensor], gradients: list[Tensor]) -> list[Request]:
        """Starts to sum in place the gradients that any rank has.

        DDP throws away the result for a parameter that no rank used, and its residual would be lost with that.
        So if there are residuals, the ranks also tell each other what they used.
        """
        if not any(map(self._codecs.has_residual, keys)):
            return [self.store.pushpull_async(list(keys), gradients)._request]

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


def _under(key: Key, prefix: str) -> bool:
    return isinstance(key, str) and key.startswith(prefix)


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


@untraced
def compression_hook(state: CompressionState, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    """Averages a bucket with codecs: `model.register_comm_hook(CompressionState(codec), compression_hook)`."""
    if not isinstance(state, CompressionState):
        raise ArgumentError(
            f"compression_hook's state must be a gradwire.torch.CompressionState, not {type(state).__name__}"
        )
    buffer, parameters = bucket.buffer(), bucket.parameters()
    if bucket.index() == 0:
        state._begin_pass(parameters[0])
    choices = list(map(state._choice, parameters))
    if buffer.is_sparse or parameters[0].is_complex() or not any(as_codec(choice.compression) for choice in choices):
        return allreduce_hook(state._whole, bucket).then(state._watched_future)
    # The servers give the sum, which can overflow float16 where the mean does not.
    total = buffer.float() if buffer.dtype is torch.float16 else buffer.detach()
    # A parameter has its own key, and so its own residual, wherever a rebuild of the buckets puts it.
    gradients = [
        total.narrow(0, view.storage_offset() - buffer.storage_offset(), view.numel()).view(view.shape)
        for view in bucket.gradients()
    ]
    keys = state._keys_of(parameters, gradients)
    unscaled = state._prepare(keys, gradients, choices)
    work = Work(Pending(state._sum(keys, parameters, gradients)), [total])

    @untraced
    def finish(done: Future[list[Tensor]]) -> Tensor:
        # Raising here fails the future, and so the backward pass.
        done.wait()
        for gradient, scale in unscaled:
            gradient.mul_(scale)
        return state._watched(torch.div(total, state.store.num_workers, out=buffer))

    future: Future[Tensor] = work.get_future().then(finish)
    return future
