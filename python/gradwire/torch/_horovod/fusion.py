"""DistributedOptimizer's `groups`: the gradients of a group travel as one all-reduce, once all are ready."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch._common.collectives import Handle

Start = Callable[[Tensor], Handle[Tensor]]


def groups_of(groups: object, parameters: list[Tensor]) -> list[list[Tensor]]:
    """Horovod's argument is a number of equal runs of the parameters, or a list of lists of them."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if groups is None:
        return []
    if isinstance(groups, int) and groups >= 0:
        length, longer = divmod(len(trained), max(groups, 1))
        bounds = [index * length + min(index, longer) for index in range(groups + 1)]
        return [trained[start:end] for start, end in itertools.pairwise(bounds)]
    if not isinstance(groups, list) or not all(isinstance(group, Iterable) for group in groups):
        raise ArgumentError(f"groups must be a count, or a list of lists of parameters, not {groups!r}")
    lists = [list(group) for group in groups]
    listed = [parameter for group in lists for parameter in group]
    if not all(isinstance(parameter, Tensor) for parameter in listed) or len(set(listed)) < len(listed):
        raise ArgumentError("groups must hold only parameters, and each of them once")
    known = set(trained)
    return [[parameter for parameter in group if parameter in known] for group in lists]


class Bucket:
    """One step's gradients of parameters that are alike in dtype, device and compression."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._parts: dict[Tensor, Tensor] = {}
        self._start: Start | None = None
        self._sent: Handle[dict[Tensor, Tensor]] | None = None

    def add(self, parameter: Tensor, gradient: Tensor, start: Start) -> Handle[Tensor]:
        """One that comes after the flush must be zeros, which is what was sent for it."""
        if self._sent is None:
            self._parts[parameter], self._start = gradient, start
            if len(self._parts) == len(self.parameters):
                self.flush()

        def wait() -> Tensor:
            assert self._sent is not None
            return self._sent.wait()[parameter].view_as(gradient)

        return Handle(lambda: self._sent is not None and self._sent.done(), wait)

    def flush(self) -> None:
        """Sends what there is, with zeros for the rest."""
        if self._sent is not None or self._start is None:
            return
        parts, self._parts = self._parts, {}
        like, sizes = next(iter(parts.values())), [parameter.numel() for parameter in self.parameters]
        pieces = [
            parts[each].reshape(-1) if each in parts else like.new_zeros(each.numel()) for each in self.parameters
        ]
        summed = self._start(torch.cat(pieces))
        self._sent = summed.then(lambda whole: dict(zip(self.parameters, whole.split_with_sizes(sizes), strict=True)))


class Fusion:
    def __init__(self, groups: list[list[Tensor]], kind_of: Callable[[Tensor], Hashable | None]) -> None:
        """Parameters of one kind can share a buffer. Those of no kind travel alone."""
        self._mates: dict[Tensor, list[Tensor]] = {}
        for group in groups:
            kinds: dict[Hashable, list[Tensor]] = {}
            for parameter in group:
                if (kind := kind_of(parameter)) is not None:
                    self._mates[parameter] = kinds.setdefault(kind, [])
                    self._mates[parameter].append(parameter)
        self._buckets: dict[Tensor, Bucket] = {}

    def bucket_of(self, parameter: Tensor) -> Bucket | None:
        if not self._mates or len(mates := self._mates.get(parameter, [])) < 2:
            return None
        if mates[0] not in self._buckets:
            self._buckets[mates[0]] = Bucket(mates)
        return self._buckets[mates[0]]

    def flush(self) -> None:
        for bucket in self._buckets.values():
            bucket.flush()

    def begin_step(self) -> None:
        self._buckets = {}
