"""Keeps collectives that share memory in order where the library cannot.

The library orders the calls whose memory it is lent. A value that goes through a copy, such as one on a GPU or with
gaps, hides its own memory from the library: it is read when the call is made, and written when the call is settled.
A call that conflicts with such a copy, or makes one, first waits here for the earlier call.
"""

from __future__ import annotations

import bisect
import collections
import sys
import threading
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradwire._binding import abi, cuda
from gradwire._binding.abi import Kind
from gradwire._binding.memory import Region, as_array
from gradwire.errors import ArgumentError

_FEWEST_TO_SWEEP = 64
_MESSAGES = (Kind.SEND, Kind.RECV)

# A value's first address, the one after its last, whether it goes through a copy, and, if it has gaps, its
# shape, strides in bytes and item size.
_Extent = tuple[int, int, bool, "tuple[tuple[int, ...], tuple[int, ...], int] | None"]


class Outcome(Protocol):
    """What a pending call is known by."""

    @property
    def settled(self) -> bool:
        """Whether the call will never again touch its values."""

    def advance(self) -> bool:
        """Settles the call if that takes no wait, and returns whether it has settled."""

    def join(self) -> None:
        """Waits until it has settled, and leaves a failure for the call's own handle to raise."""


class Use(NamedTuple):
    """What a call does to its caller's values. One that is both read and written belongs in `writes`."""

    kind: Kind
    name: object
    reads: Sequence[Any]
    writes: Sequence[Any]
    # Whether it copies even the values that the library could borrow, for example to scale them.
    copies: bool = False


class _Pending(NamedTuple):
    kind: Kind
    name: object
    outcome: Outcome


class _Index:
    """Pending calls by address. Adding only appends, since most indexes are never searched."""

    def __init__(self) -> None:
        self.entries: list[tuple[_Extent, _Pending]] = []
        # Starts and places in `entries`, for each power of two of length, which bounds how far back a search looks.
        self._sorted: dict[int, list[tuple[int, int]]] = {}
        self._sorted_count = 0

    def sweep(self) -> None:
        self.entries = [entry for entry in self.entries if not entry[1].outcome.settled]
        self._sorted = {}
        self._sorted_count = 0

    def overlapping(self, extent: _Extent) -> Iterator[_Pending]:
        for place in range(self._sorted_count, len(self.entries)):
            start, end = self.entries[place][0][:2]
            bisect.insort(self._sorted.setdefault((end - start).bit_length(), []), (start, place))
        self._sorted_count = len(self.entries)
        for bits, starts in self._sorted.items():
            first = bisect.bisect_left(starts, (extent[0] - (1 << bits),))
            for _, place in starts[first : bisect.bisect_left(starts, (extent[1],))]:
                other, pending = self.entries[place]
                if not pending.outcome.settled and _share_memory(extent, other):
                    yield pending


class Overlaps:
    """One store's pending collectives. Call `admit` before touching a call's values, and `track` once it has begun."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # While there are none, a blocking call of memory that the library borrows may skip `admit`.
        self.outcomes: collections.deque[Outcome] = collections.deque()
        self._lent_reads = _Index()
        self._lent_writes = _Index()
        self._copied_writes = _Index()
        self._tracked = 0
        self._sweep_at = _FEWEST_TO_SWEEP

    def admit(self, use: Use) -> None:
        """Waits for the earlier calls that the library would not. Where that could deadlock, it raises."""
        if self.outcomes:
            self._join_conflicts(use)
        # A call that has settled may still be copying to a GPU.
        cuda.follow_writes(use.reads, use.writes)

    def _join_conflicts(self, use: Use) -> None:
        with self._lock:
            while self.outcomes and self.outcomes[0].settled:
                self.outcomes.popleft()
            conflicts = list(self._conflicts(use)) if self.outcomes else []
        for earlier in conflicts:
            if not earlier.outcome.advance() and not _have_one_order(use, earlier):
                raise ArgumentError(
                    f"{_describe(use)} shares memory with an earlier {_describe(earlier)} that is still pending, and "
                    "one of them writes it; wait for the earlier call first, or pass a copy"
                )
            earlier.outcome.join()

    def _conflicts(self, use: Use) -> Iterator[_Pending]:
        writes = _extents(use.writes)
        for extent in writes:
            yield from self._copied_writes.overlapping(extent)
            if use.copies or extent[2]:
                yield from self._lent_writes.overlapping(extent)
                yield from self._lent_reads.overlapping(extent)
        if not use.reads:
            return
        # An input that lies among the call's own outputs may be copied out of their way.
        lowest = min((extent[0] for extent in writes), default=0)
        highest = max((extent[1] for extent in writes), default=0)
        for extent in _extents(use.reads):
            yield from self._copied_writes.overlapping(extent)
            if use.copies or extent[2] or (extent[0] < highest and lowest < extent[1]):
                yield from self._lent_writes.overlapping(extent)

    def track(self, use: Use, outcome: Outcome) -> None:
        pending = _Pending(use.kind, use.name, outcome)
        with self._lock:
            if self._tracked >= self._sweep_at:
                self._sweep()
            self._tracked += 1
            self.outcomes.append(outcome)
            for extent in _extents(use.writes):
                (self._copied_writes if use.copies or extent[2] else self._lent_writes).entries.append(
                    (extent, pending)
                )
            # An input that was copied is free already.
            if use.reads and not use.copies:
                self._lent_reads.entries += [(extent, pending) for extent in _extents(use.reads) if not extent[2]]

    def _sweep(self) -> None:
        self.outcomes = collections.deque(outcome for outcome in self.outcomes if not outcome.settled)
        for index in (self._lent_reads, self._lent_writes, self._copied_writes):
            index.sweep()
        self._tracked = len(self.outcomes)
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * self._tracked)


def refuse_shared(values: Sequence[Any], call: str) -> None:
    """For the outputs of one call, which have no order."""
    earlier: list[_Extent] = []
    for extent in sorted(_extents(values), key=lambda extent: extent[0]):
        earlier = [other for other in earlier if other[1] > extent[0]]
        if any(_share_memory(extent, other) for other in earlier):
            raise ArgumentError(f"two tensors of one {call} share memory; pass each once")
        earlier.append(extent)


def _have_one_order(later: Use, earlier: _Pending) -> bool:
    """Calls of one name match by order. Broadcasts of tied weights have two names, but come from one loop."""
    if later.kind in _MESSAGES or earlier.kind in _MESSAGES:
        return False
    return later.name == earlier.name or later.kind == earlier.kind == Kind.BROADCAST


def _describe(call: Use | _Pending) -> str:
    return call.kind.name.lower() + ("" if call.name is None else f" {call.name!r}")


def _extents(values: Sequence[Any]) -> list[_Extent]:
    # Whoever has a tensor has imported torch.
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    extents = []
    for value in values:
        try:
            extent = _of_tensor(value) if isinstance(value, tensor_type) else _of_array(value)
        except (ArgumentError, RuntimeError, TypeError):
            # It has no plain memory, as a sparse tensor has none, so only the same object shares it.
            extent = id(value), id(value) + 1, True, None
        if extent[0] < extent[1]:
            extents.append(extent)
    return extents


def _of_tensor(tensor: Any) -> _Extent:
    start, itemsize = tensor.data_ptr(), tensor.itemsize
    if tensor.is_contiguous():
        is_lent = tensor.is_cpu and not (start % itemsize or tensor.is_neg() or tensor.is_conj())
        return start, start + tensor.nbytes, not is_lent, None
    return _strided(start, tuple(tensor.shape), tuple(stride * itemsize for stride in tensor.stride()), itemsize)


def _of_array(value: Any) -> _Extent:
    if type(value) is Region:
        # Its maker orders the calls on it.
        return 0, 0, False, None
    array = as_array(value)[0]
    start = abi.library().address_of(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes, not (array.flags.aligned and array.dtype.isnative), None
    return _strided(start, array.shape, array.strides, array.itemsize)


def _strided(first: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> _Extent:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    start = first + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + itemsize, True, (shape, tuple(map(abs, strides)), itemsize)


def _share_memory(one: _Extent, other: _Extent) -> bool:
    if one[0] >= other[1] or other[0] >= one[1]:
        return False
    # Two columns of a matrix span the same addresses, and share none.
    return (one[3] is None and other[3] is None) or bool(np.shares_memory(_outline(one), _outline(other)))


def _outline(extent: _Extent) -> Any:
    """An array with the extent's addresses. They may be a device's, so it must never be read."""
    shape, strides, itemsize = extent[3] or ((extent[1] - extent[0],), (1,), 1)
    interface = {
        "version": 3,
        "data": (extent[0], True),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
