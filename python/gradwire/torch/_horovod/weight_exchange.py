"""BytePS's asynchronous training: each rank adds its own steps to weights on the servers, and waits for no other."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire._binding.codec_settings import byteps_async
from gradwire.errors import ArgumentError, ConfigError
from gradwire.torch._common.codecs import Choice, Codecs, GroupIndex, ParameterGroup, as_codec
from gradwire.torch._common.collectives import ReduceOp
from gradwire.torch._common.residuals import carry_residuals
from gradwire.torch._common.session import Session
from gradwire.torch._horovod.gradients import Recipe


def refuse_async(wrapper: str) -> None:
    if byteps_async():
        raise ConfigError(f"{wrapper} is synchronous, and BYTEPS_ENABLE_ASYNC is set; use DistributedOptimizer")


class WeightExchange:
    def __init__(self, session: Session, optimizer: Optimizer, recipe: Recipe) -> None:
        if recipe.op is not ReduceOp.Average:
            raise ArgumentError(f"BYTEPS_ENABLE_ASYNC combines no gradients, so op={recipe.op.name} cannot apply")
        self._compression = recipe.compression
        self._groups = GroupIndex(recipe.groups)
        self._store = session.group.open_store(f"optimizer {next(session.optimizer_numbers)}", "dist_async")
        self._codecs = Codecs(self._store)
        for group in [{}, *recipe.groups()]:
            self._codecs.check(group.get("compression", recipe.compression))
        self._keys: dict[Tensor, str] = {}
        # Each parameter as the servers last gave it.
        self._pulled: dict[Tensor, Tensor] = {}
        own = weakref.proxy(self)
        self._carrier = carry_residuals(optimizer, self._codecs, lambda each: own._key_in_use(each))

    def _key(self, parameter: Tensor) -> str:
        if parameter not in self._keys:
            parameters = (each for group in self._groups.groups() for each in group["params"])
            self._keys = {each: f"parameter {position}" for position, each in enumerate(parameters)}
        return self._keys[parameter]

    def _choice(self, parameter: Tensor) -> Choice:
        # A change of weights already has the learning rate in it.
        return Choice(self._groups.find(parameter).get("compression", self._compression))

    def _key_in_use(self, parameter: Tensor) -> str | None:
        return self._key(parameter) if as_codec(self._choice(parameter).compression) else None

    @contextlib.contextmanager
    def update(self, groups: Sequence[ParameterGroup]) -> Iterator[None]:
        """Sends what the block changes in the parameters, and then gives them the shared weights."""
        parameters = [each for group in groups for each in group["params"] if each.requires_grad]
        for parameter in parameters:
            self._begin(parameter)
        yield
        if not parameters:
            return
        keys, pulled = list(map(self._key, parameters)), [self._pulled[parameter] for parameter in parameters]
        changes = [parameter.detach() - before for parameter, before in zip(parameters, pulled, strict=True)]
        for key, parameter in zip(keys, parameters, strict=True):
            self._codecs.apply(key, self._choice(parameter))
        self._store.pushpull(keys, changes, pulled)
        for parameter, shared in zip(parameters, pulled, strict=True):
            parameter.detach().copy_(shared)

    def _begin(self, parameter: Tensor) -> None:
        weights = parameter.detach()
        if parameter not in self._pulled:
            # Not before the first step, since scripts load and broadcast their weights after they wrap the optimizer.
            self._store.init(self._key(parameter), weights)
            self._pulled[parameter] = weights.clone(memory_format=torch.contiguous_format)
        elif not torch.allclose(weights, self._pulled[parameter], rtol=0, atol=0, equal_nan=True):
            raise ArgumentError(
                f"{self._key(parameter)} was changed outside step(), but with BYTEPS_ENABLE_ASYNC the servers own the "
                "weights; change it in a step hook, or wrap a new optimizer on every rank after loading weights"
            )
