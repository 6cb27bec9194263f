"""Exchanges one optimizer's gradients, each as soon as it is ready."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import ArgumentError
from gradwire.torch._common import loss_scale, sparse
from gradwire.torch._common.backward import GradientWatch
from gradwire.torch._common.codecs import Choice, Directory, GroupIndex, ParameterGroup, as_compressor, is_codec
from gradwire.torch._common.collectives import Handle, ReduceOp, plain, reduce
from gradwire.torch._common.gradient_codecs import GradientCodecs, Shapes, check_match
from gradwire.torch._common.residuals import Carrier
from gradwire.torch._common.session import Session
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod.compressed import Reducer
from gradwire.torch._horovod.early_use import Guard
from gradwire.torch._horovod.fusion import Fusion
from gradwire.torch.compression import Codec, Compression, Compressor

NamedParameters = Iterable[tuple[str, Tensor]]

# What a rank reports of a gradient is 0 for none, this for a dense one, and else its number of sparse dimensions.
# The largest report wins, since the sum of a dense and a sparse gradient is dense.
_DENSE = 255


@dataclass(frozen=True)
class Recipe:
    compression: Compressor | Codec | None
    op: ReduceOp
    predivide: float
    sparse_as_dense: bool
    # They give learning rates, and "compression" for their own parameters.
    groups: Callable[[], Sequence[ParameterGroup]]
    # Whether a gradient that sparse_as_dense made dense stays so, for an optimizer that may not take sparse ones.
    stays_dense: bool = False
    # Parameters whose gradients travel together.
    fused: Sequence[list[Tensor]] = ()
    # Whether the gradients stay on this rank.
    is_local: bool = False


@untraced
class GradientExchange:
    def __init__(
        self, session: Session, parameters: list[Tensor], named: NamedParameters | None, recipe: Recipe, passes: int
    ) -> None:
        self._session = session
        self._recipe = recipe
        self.watch = GradientWatch(self._send_early, passes, self.discard)
        self.guard: Guard | None = None
        # Each parameter's name, and its position in the model.
        self._places = {} if named is None else places_of(named, parameters)
        # Such an exchange may be one of a rank outside a process set, which must not use up a number of the job's.
        self._prefix = "optimizer" if recipe.is_local else f"optimizer {next(session.optimizer_numbers)}"
        self._groups = GroupIndex(recipe.groups)
        self._reducer = Reducer(session, self._prefix)
        for group in [{}, *recipe.groups()]:
            compression = group.get("compression", recipe.compression)
            as_compressor(compression)
            if not recipe.is_local:
                self._reducer.check(compression, recipe.op)
        self._census: Handle[Tensor] | None = None
        self.in_flight: dict[Tensor, Handle[Tensor]] = {}
        self._carriers: list[Carrier] = []
        # That of this step's backward passes.
        self._scale: loss_scale.LossScale | None = None
        self._scale_watched: set[Tensor] = set()
        self._fusion = Fusion(list(recipe.fused), self._fusion_kind)
        self._parameters = parameters
        loss_scale.watch_scalers()
        self.track(parameters)

    def _fusion_kind(self, parameter: Tensor) -> Hashable | None:
        """Codecs and the program's own compressors work on whole tensors."""
        compression = self._groups.find(parameter).get("compression", self._recipe.compression)
        if any(compression is cast for cast in (None, Compression.none, Compression.fp16, Compression.bf16)):
            return parameter.dtype, parameter.device, compression
        return None

    def rejoin(self, session: Session) -> None:
        """Moves to a new session. Whatever was in flight is lost, and so are the residuals."""
        if self.guard is not None:
            self.guard.release()
        self._session = session
        self._reducer = Reducer(session, self._prefix)
        self._census = None
        self.in_flight = {}
        self._fusion.begin_step()
        self.watch.reset()
        self.track(self._parameters)

    def carry_residuals(self, optimizer: Optimizer) -> None:
        own = weakref.proxy(self)  # A cycle would keep a dropped optimizer's hooks alive.
        self._carriers.append(Carrier(optimizer, lambda: own._reducer.codecs, lambda each: own._key_in_use(each)))

    def label(self, parameter: Tensor) -> str:
        return f"change of {self._places[parameter][0]}"

    def _key_in_use(self, parameter: Tensor) -> str | None:
        """None for a parameter that has no codec, or is not this exchange's."""
        if parameter not in self._places or not self._reducer.is_open or not self._has_codec(parameter):
            return None
        if parameter in self.in_flight:
            raise ArgumentError(
                "a state_dict has the codecs' residuals, which are changing; call synchronize() after backward()"
            )
        return _key(self._places[parameter][0])

    def _open_codecs(self) -> GradientCodecs:
        """Opening waits for every rank, so a codec that came with a state_dict gets its residuals only now."""
        was_open, codecs = self._reducer.is_open, self._reducer.codecs
        if not was_open:
            for carrier in self._carriers:
                carrier.take_loaded()
        return codecs

    def _has_codec(self, parameter: Tensor) -> bool:
        return is_codec(self._groups.find(parameter).get("compression", self._recipe.compression))

    def track(self, parameters: list[Tensor]) -> None:
        self.introduce(parameters)
        if self._session.size > 1 and not self._recipe.is_local:
            for parameter in parameters:
                self.watch.add(parameter)

    def introduce(self, parameters: list[Tensor]) -> None:
        """Gives parameters their names, so that residuals can be loaded for them before their first step."""
        for parameter in parameters:
            if parameter not in self._places:
                self._places[parameter] = f"parameter {len(self._places)}", len(self._places)
            if parameter not in self._scale_watched and parameter.requires_grad and self._has_codec(parameter):
                self._watch_scale(parameter)

    def _watch_scale(self, parameter: Tensor) -> None:
        """For a gradient that is sent after its backward pass has ended."""
        own = weakref.proxy(self)

        @untraced
        def note(_: Tensor) -> None:
            own._scale = loss_scale.running()

        self._scale_watched.add(parameter)
        hook = parameter.register_post_accumulate_grad_hook(note)  # type: ignore[no-untyped-call]
        weakref.finalize(self, hook.remove).atexit = False

    def end_step(self, parameters: list[Tensor], *, discards: bool = False) -> dict[Tensor, Handle[Tensor]]:
        """Sends what the backward pass has not. Returns a handle for each gradient that any rank has."""
        if self.guard is not None:
            self.guard.release()
        self._parameters = parameters
        self.track(parameters)
        if self._census is not None:
            census, self._census = self._census, None
            census.wait()
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self.in_flight:
                self._send(parameter)
        self._fusion.flush()
        # The further byte makes it a mismatch if one rank discards what another applies.
        used = torch.tensor([*map(self._usage, parameters), *[0] * discards], dtype=torch.uint8, device="cpu")
        self._census = reduce(self._session, used, f"{self._prefix}: parameters in use", ReduceOp.Max, in_place=True)
        if not self.in_flight:
            self._scale = loss_scale.latest()
        # Only a rank that lacks a gradient needs the answer now.
        if len(self.in_flight) < len(parameters):
            for parameter, usage in zip(parameters, self._census.wait().tolist(), strict=False):
                if usage and parameter not in self.in_flight:
                    is_dense = usage == _DENSE
                    parameter.grad = torch.zeros_like(parameter) if is_dense else sparse.zeros_like(parameter, usage)
                    self._send(parameter)
        self._fusion.flush()
        self._fusion.begin_step()
        handles, self.in_flight = self.in_flight, {}
        self._scale = None
        if self._recipe.sparse_as_dense and not self._recipe.stays_dense:
            for position, parameter in enumerate(parameters):
                if parameter in handles and parameter.grad is not None and parameter.grad.is_sparse:
                    handles[parameter] = _sparse_again(handles[parameter], self._census, position)
        if not self.watch.reset():
            for handle in handles.values():
                handle.wait()
            raise ArgumentError(
                "a gradient was changed while it was being exchanged; call optimizer.synchronize() before clipping "
                "or unscaling, and then step inside `with optimizer.skip_synchronize():`"
            )
        return handles

    def synchronize(self, parameters: list[Tensor]) -> None:
        self.combine(parameters)
        self.await_census()

    def combine(self, parameters: list[Tensor]) -> None:
        """A rank that has every gradient waits only for the others' backward passes, and not for their steps."""
        if self.watch.has_counted:
            self._refuse_second_sum()
        for parameter, handle in self.end_step(parameters).items():
            parameter.grad = handle.wait()

    def discard(self) -> None:
        """Ends the exchange of gradients that no step will use. Those that were not sent stay as they are."""
        gradients = {parameter: parameter.grad for parameter in self._parameters}
        for parameter in gradients.keys() - self.in_flight.keys():
            parameter.grad = None
        self.watch.reset()
        try:
            for handle in self.end_step(self._parameters, discards=True).values():
                handle.wait()
            self.await_census()
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    def await_census(self) -> None:
        """Peers may need it, so it must complete before this rank can leave."""
        if self._census is not None:
            self._census.wait()

    def save_residuals(self, directory: Directory) -> None:
        self._open_codecs().save(directory)

    def load_residuals(self, directory: Directory) -> None:
        codecs = self._open_codecs()
        own: Shapes = {_key(name): tuple(parameter.shape) for parameter, (name, _) in self._places.items()}
        codecs.load_matching(directory, lambda: check_match(codecs.store.residual_keys(), own))

    def _usage(self, parameter: Tensor) -> int:
        if parameter not in self.in_flight:
            return 0
        gradient = parameter.grad
        return gradient.sparse_dim() if gradient is not None and gradient.is_sparse else _DENSE

    def _watched(self, result: Tensor) -> Tensor:
        """An overflow skips the whole step, whether or not the gradient that has it is compressed."""
        if self._reducer.is_open:
            self._reducer.codecs.watch(self._prefix, result)
        return result

    def _refuse_second_sum(self) -> None:
        if self.guard is not None and self.guard.was_used and self._recipe.op is ReduceOp.Sum:
            raise ArgumentError(
                "a backward pass has added to gradients that were summed already, since the program used them; "
                "call the optimizer's step() or zero_grad() first"
            )

    def _send_early(self, parameter: Tensor) -> None:
        self._refuse_second_sum()
        self._send(parameter)
        if self.guard is not None and (gradient := parameter.grad) is not None and not gradient.is_sparse:
            self.guard.mark(gradient)

    def _send(self, parameter: Tensor) -> None:
        recipe, (name, position) = self._recipe, self._places[parameter]
        assert parameter.grad is not None
        label = f"{self._prefix}: gradient of {name}"
        if not self.in_flight and self._reducer.is_open:
            self._reducer.codecs.end_step(self._prefix)
        if parameter.grad.is_sparse and not recipe.sparse_as_dense:
            summed = reduce(self._session, parameter.grad, label, recipe.op, in_place=False)
            self.in_flight[parameter] = Handle(summed.done, lambda: self._watched(summed.wait()))
            return
        gradient = parameter.grad.to_dense()
        memory = plain(gradient)
        choice = Choice.of(self._groups.find(parameter), recipe.compression)
        compressor = as_compressor(choice.compression)
        compressed, context = compressor.compress(memory)
        divisor = recipe.predivide
        if is_codec(choice.compression):
            self._scale = loss_scale.running() or self._scale
            choice, scale = self._open_codecs().prepare(self._prefix, _key(name), choice, self._scale)
            divisor *= scale
            if scale != 1 and compressed.dtype is torch.float16:
                # Without its scale, a small gradient would be lost to float16.
                compressed = compressed.float()
        bucket = self._fusion.bucket_of(parameter)
        if bucket is not None and is_codec(choice.compression):
            bucket = None  # Its group has been given a codec since.
        if bucket is not None:
            first, position = self._places[bucket.parameters[0]]
            label = f"{self._prefix}: gradients of the group of {first}"
        start = functools.partial(
            self._reducer.reduce,
            name=label,
            op=recipe.op,
            choice=choice,
            key=_key(name),
            in_place=True,
            prescale=1 / divisor,
            postscale=divisor,
            priority=-position,
        )
        handle = start(compressed) if bucket is None else bucket.add(parameter, compressed, start)

        def finish() -> Tensor:
            result = compressor.decompress(handle.wait(), context)
            if result is not memory:
                memory.copy_(result)
            self._watched(memory)
            return gradient

        self.in_flight[parameter] = Handle(handle.done, finish)


def _key(name: str) -> str:
    return f"gradient of {name}"


def _sparse_again(dense: Handle[Tensor], census: Handle[Tensor], position: int) -> Handle[Tensor]:
    def finish() -> Tensor:
        usage = int(census.wait()[position])
        return dense.wait() if usage == _DENSE else dense.wait().to_sparse(usage)

    return Handle(lambda: dense.done() and census.done(), finish)


def places_of(named: NamedParameters, parameters: list[Tensor]) -> dict[Tensor, tuple[str, int]]:
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ArgumentError("named_parameters must be (name, parameter) pairs; pass model.named_parameters()")
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ArgumentError(f"named_parameters repeats the names {repeated}; make them unique")
    places = {parameter: (name, position) for position, (name, parameter) in enumerate(pairs)}
    if missing := sum(parameter not in places for parameter in parameters):
        raise ArgumentError(f"named_parameters lacks {missing} of the optimizer's parameters; name all, or pass None")
    return places
