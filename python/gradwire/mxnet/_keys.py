"""A store's keys: what the worker knows of each, and the operations that move their values."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from gradwire._binding.abi import MAX_ROW_ELEMENTS, Layout
from gradwire._binding.batch import KEY_LISTS, LISTS, Batch, Key
from gradwire._binding.memory import Region
from gradwire.errors import ArgumentError
from gradwire.mxnet import _native, _optimizers
from gradwire.mxnet._direct import Target
from gradwire.mxnet._engine import Form, Lane, Operand, new_turn
from gradwire.store import Handle, Store

# For each key of a call, one array for each device.
Groups = list[list[Operand]]

_NDArray = mx.nd.NDArray


@dataclass(eq=False)
class Entry:
    key: Key
    form: Form
    # Whether its first value was row_sparse.
    sparse: bool
    turn: Any = field(default_factory=new_turn)
    # What the key's next call to push will name, and what the library was last told. Only operations use the second.
    settings: _optimizers.Settings | None = None
    applied: _optimizers.Settings | None = None
    # The same two, for compression.
    compression: dict[str, Any] | None = None
    applied_compression: dict[str, Any] | None = None
    # The weights, while an optimizer runs on the workers. The servers then hold the last sum of gradients.
    replica: Any = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Only 2-D keys have rows on the servers, while a row_sparse array may have any shape."""
        shape = self.form.shape
        return (shape[0], math.prod(shape[1:])) if self.sparse else shape

    @functools.cached_property
    def target(self) -> Target | None:
        """None for a key whose operations on whole values all need Python."""
        return None if self.sparse else self._new_target(by_rows=False)

    @functools.cached_property
    def row_target(self) -> Target | None:
        """The same for operations on rows."""
        has_rows = len(self.stored_shape) == 2 and self.stored_shape[1] <= MAX_ROW_ELEMENTS
        return self._new_target(by_rows=True) if has_rows else None

    def _new_target(self, by_rows: bool) -> Target | None:
        """The naive engine runs an operation inside the push, which takes Python."""
        shape, dtype = self.form
        if 0 in shape or _native.IS_NAIVE:
            return None
        layout = Layout.of(dtype.name, dtype.itemsize, shape)
        return Target(self.key, (0, layout), _native.DTYPE_CODES[dtype], self.turn.handle.value, by_rows)

    def is_configured(self, compression: dict[str, Any] | None) -> bool:
        """Whether the library has what the last push that was queued names, and that is this compression."""
        return self.settings == self.applied and compression == self.compression == self.applied_compression

    def new_operand(self, sparse: bool = False) -> Operand:
        stype = "row_sparse" if sparse else None
        return Operand(mx.nd.empty(self.form.shape, mx.cpu(), self.form.dtype, stype), "a weight")

    def apply(self, store: Store, settings: _optimizers.Settings | None) -> None:
        """For an operation that is about to push."""
        if self.applied != settings:
            _optimizers.configure(store, settings, [self.key])
            self.applied = settings

    def apply_compression(self, store: Store, compression: dict[str, Any] | None) -> None:
        """For an operation that is about to push a whole value."""
        if self.applied_compression != compression:
            store.set_gradient_compression(compression, [self.key])
            self.applied_compression = compression

    def views(self, group: list[Operand]) -> Region | list[Region]:
        return self._view(group[0]) if len(group) == 1 else list(map(self._view, group))

    def _view(self, operand: Operand) -> Region:
        view = operand.view()
        if self.sparse and operand.form == self.form:
            view.shape = self.stored_shape
        return view


def parse_keys(key: Any) -> list[Key]:
    Batch(key)  # Refuses what is not a key.
    keys = key if isinstance(key, KEY_LISTS) else [key]
    return [one if isinstance(one, str) else int(one) for one in keys]


def parse_arrays(key: Any, given: Any, role: str) -> Groups:
    if not isinstance(key, KEY_LISTS):
        key, given = [key], [given]
    elif not isinstance(given, LISTS) or len(given) != len(key):
        raise ArgumentError(f"{len(key)} keys need a list of as many, as {role}")
    groups = []
    for one, arrays in zip(key, given, strict=True):
        what = f"the {role} of key {one!r}"
        groups.append(_parse_list(arrays, what) if isinstance(arrays, LISTS) else [Operand(arrays, what)])
    return groups


def _parse_list(arrays: Sequence[Any], what: str) -> list[Operand]:
    group = [Operand(array, what) for array in arrays]
    if not group:
        raise ArgumentError(f"{what} is an empty list; pass at least one array")
    if len(group) > 1 and len(forms := {operand.form for operand in group}) > 1:
        raise ArgumentError(f"{what} is a list of {', '.join(sorted(map(str, forms)))}; make them alike")
    return group


def check_outs(entries: Sequence[Entry], outs: Groups, values: Groups | None = None) -> None:
    """An output that is like a value of the wrong shape is part of that mismatch, which peers must hear of."""
    for index, (entry, (out, *_)) in enumerate(zip(entries, outs, strict=True)):
        if out.form != entry.form and not (values and out.form == values[index][0].form):
            raise ArgumentError(f"the out of key {entry.key!r} is {out.form}, but the key holds {entry.form}")


def exchange(lane: Lane, entries: Sequence[Entry], values: Groups | None, outs: Groups | None, priority: int) -> None:
    """Queues one request for whole values: a push, a pull or both. A push names the entries' present settings."""
    if not entries:
        return
    store, keys, turns, settings = lane.store, [], [], []
    for entry in entries:
        keys.append(entry.key)
        turns.append(entry.turn)
        settings.append((entry, entry.settings, entry.compression))

    def views(groups: Groups | None) -> list[Region | list[Region]]:
        return list(map(Entry.views, entries, groups or ()))

    def begin() -> Handle[Any]:
        if values is None:
            return store.pull_async(keys, views(outs), priority)
        for entry, optimizer, compression in settings:
            entry.apply(store, optimizer)
            entry.apply_compression(store, compression)
        if outs is None:
            return store.push_async(keys, views(values), priority)
        return store.pushpull_async(keys, views(values), None if outs is values else views(outs), priority)

    lane.submit(begin, () if outs is values else _flatten(values), _flatten(outs), turns, priority)


def exchange_directly(lane: Lane, entry: Entry, values: Any, outs: Any, priority: int) -> bool:
    """Like exchange, for a key that is configured and one array each way, alone or in a list. None stands for no array.

    Returns False, having done nothing, for anything else.
    """
    value, out = unlisted(values), unlisted(outs)
    if not (values is None or isinstance(value, _NDArray)) or not (outs is None or isinstance(out, _NDArray)):
        return False
    return entry.target is not None and lane.submit_directly(entry.target, entry.turn, value, out, priority)


def unlisted(arrays: Any) -> Any:
    """The array in a list of one, which is how Gluon passes it. Anything else is returned as it is."""
    return arrays[0] if type(arrays) is list and len(arrays) == 1 else arrays


def _flatten(groups: Groups | None) -> list[Operand]:
    return [operand for group in groups or () for operand in group]
