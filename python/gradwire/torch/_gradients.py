"""Exchanges one optimizer's gradients, each as soon as it is ready."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch import _sparse
from gradwire.torch._backward import GradientWatch
from gradwire.torch._codecs import Choice, Directory, GroupIndex, ParameterGroup, as_compressor, is_codec
from gradwire.torch._collectives import Handle, ReduceOp, plain, reduce
from gradwire.torch._compressed import Reducer
from gradwire.torch._session import Session
from gradwire.torch.compression import Codec, Compressor

NamedParameters = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Recipe:
    compression: Compressor | Codec | None
    op: ReduceOp
    predivide: float
    sparse_as_dense: bool
    # They give learning rates, and "compression" for their own parameters.
    groups: Callable[[], Sequence[ParameterGroup]]


class GradientExchange:
    def __init__(
        self, session: Session, parameters: list[Tensor], named: NamedParameters | None, recipe: Recipe, passes: int
    ) -> None:
        self._session = session
        self._recipe = recipe
        self.watch = GradientWatch(self._send, passes)
        # Each parameter's name, and its position in the model.
        self._places = {} if named is None else places_of(named, parameters)
        self._prefix = f"optimizer {next(session.optimizer_numbers)}"
        self._groups = GroupIndex(recipe.groups)
        self._reducer = Reducer(session, self._prefix)
        for group in [{}, *recipe.groups()]:
            compression = group.get("compression", recipe.compression)
            as_compressor(compression)
            self._reducer.check(compression, recipe.op)
        self._census: Handle[Tensor] | None = None
        self.in_flight: dict[Tensor, Handle[Tensor]] = {}
        self.track(parameters)

    def track(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._places:
                self._places[parameter] = f"parameter {len(self._places)}", len(self._places)
            if self._session.size > 1:
                self.watch.add(parameter)

    def end_step(self, parameters: list[Tensor]) -> dict[Tensor, Handle[Tensor]]:
        """Sends what the backward pass has not. Returns a handle for each gradient that any rank has."""
        self.track(parameters)
        if self._census is not None:
            census, self._census = self._census, None
            census.wait()
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self.in_flight:
                self._send(parameter)
        used = torch.tensor(list(map(self._usage, parameters)), dtype=torch.uint8, device="cpu")
        self._census = reduce(self._session, used, f"{self._prefix}: parameters in use", ReduceOp.Max, in_place=True)
        # Only a rank that lacks a gradient needs the answer now.
        if len(self.in_flight) < len(parameters):
            for parameter, usage in zip(parameters, self._census.wait().tolist(), strict=True):
                if usage and parameter not in self.in_flight:
                    sparse_dim = usage - 1
                    zeros = _sparse.zeros_like(parameter, sparse_dim) if sparse_dim else torch.zeros_like(parameter)
                    parameter.grad = zeros
                    self._send(parameter)
        handles, self.in_flight = self.in_flight, {}
        if not self.watch.reset():
            for handle in handles.values():
                handle.wait()
            raise ArgumentError(
                "a gradient was changed while it was being exchanged; call optimizer.synchronize() before clipping "
                "or unscaling, and then step inside `with optimizer.skip_synchronize():`"
            )
        return handles

    def synchronize(self, parameters: list[Tensor]) -> None:
        for parameter, handle in self.end_step(parameters).items():
            parameter.grad = handle.wait()
        self.await_census()

    def await_census(self) -> None:
        """Peers may need it, so it must complete before this rank can leave."""
        if self._census is not None:
            self._census.wait()

    def save_residuals(self, directory: Directory) -> None:
        self._reducer.codecs.save(directory)

    def load_residuals(self, directory: Directory) -> None:
        self._reducer.codecs.load(directory)

    def _usage(self, parameter: Tensor) -> int:
        """0 without a gradient, and else 1 more than the sparse dimensions that it travels with."""
        if parameter not in self.in_flight:
            return 0
        gradient = parameter.grad
        return 1 if gradient is None or self._recipe.sparse_as_dense else 1 + gradient.sparse_dim()

    def _send(self, parameter: Tensor) -> None:
        recipe, (name, position) = self._recipe, self._places[parameter]
        assert parameter.grad is not None
        label = f"{self._prefix}: gradient of {name}"
        if parameter.grad.is_sparse and not recipe.sparse_as_dense:
            self.in_flight[parameter] = reduce(self._session, parameter.grad, label, recipe.op, in_place=False)
            return
        gradient = parameter.grad.to_dense()
        memory = plain(gradient)
        choice = Choice.of(self._groups.find(parameter), recipe.compression)
        compressor = as_compressor(choice.compression)
        if not self.in_flight:
            self._reducer.end_step()
        compressed, context = compressor.compress(memory)
        handle = self._reducer.reduce(
            compressed,
            label,
            recipe.op,
            choice,
            key=f"gradient of {name}",
            in_place=True,
            prescale=1 / recipe.predivide,
            postscale=recipe.predivide,
            priority=-position,
        )

        def finish() -> Tensor:
            result = compressor.decompress(handle.wait(), context)
            if is_codec(choice.compression):
                self._reducer.codecs.watch(result)
            if result is not memory:
                memory.copy_(result)
            return gradient

        self.in_flight[parameter] = Handle(handle.done, finish)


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
