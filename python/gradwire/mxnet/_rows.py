"""The operations that move some of a key's rows, from and to row_sparse arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from gradwire._binding.abi import MAX_ROW_ELEMENTS
from gradwire.errors import ArgumentError
from gradwire.mxnet import _native
from gradwire.mxnet._engine import Lane, Operand, with_stype
from gradwire.mxnet._keys import Entry
from gradwire.store import Handle

Ids = NDArray[np.int64]

# Beyond this many ids, a radix sort's gathers miss the cache.
_RADIX_IDS = 1 << 16


class Rows(Operand):
    """A row_sparse array that an operation uses as it is. Only the operation knows how many rows it holds."""

    __slots__ = ()

    def __init__(self, operand: Operand) -> None:
        self.array = self.host = operand.array
        self.form, self.on_gpu, self.sparse = operand.form, operand.on_gpu, True

    def stage(self) -> None:
        if self.on_gpu:
            with mx.autograd.pause():
                self.host = self.array.copyto(mx.cpu_pinned())

    def ids(self) -> Ids:
        return _native.row_ids(self.host)

    def rows(self, count: int) -> NDArray[Any]:
        return _native.view(self.host, (count, math.prod(self.form.shape[1:])), self.form.dtype)


def check_rows(entry: Entry, operand: Operand, role: str) -> None:
    what = f"the {role} of key {entry.key!r}"
    if not operand.sparse:
        raise ArgumentError(f"{what} is dense; pass a row_sparse array, or call pull")
    if operand.form != entry.form:
        raise ArgumentError(f"{what} is {operand.form}, but the key holds {entry.form}")
    if len(entry.stored_shape) != 2:
        raise ArgumentError(f"{what} is row_sparse, but the key is dense and not 2-D; init it with a row_sparse array")
    if entry.stored_shape[1] > MAX_ROW_ELEMENTS:
        raise ArgumentError(f"{what} has rows of over {MAX_ROW_ELEMENTS} elements; use dense arrays for this key")


def match_ids(entries: Sequence[Entry], outs: Sequence[Sequence[Operand]], row_ids: Any) -> list[list[Ids]]:
    """The ids of each out. One array serves all the keys, or all the outs of a key, and a list has one for each."""
    parsed: dict[int, Ids] = {}

    def ids_of(entry: Entry, array: Any) -> Ids:
        if id(array) not in parsed:
            parsed[id(array)] = _unique_ids(array, f"the row_ids of key {entry.key!r}")
        ids, height = parsed[id(array)], entry.form.shape[0]
        for extreme in (ids[0], ids[-1]) if len(ids) else ():
            if not 0 <= extreme < height:
                raise ArgumentError(f"key {entry.key!r} has no row {extreme}; row_ids must be from 0 to {height - 1}")
        return ids

    by_key = [row_ids] if len(entries) == 1 else _spread(row_ids, len(entries), "keys")
    return [
        [ids_of(entry, array) for array in _spread(given, len(group), f"outs of key {entry.key!r}")]
        for entry, group, given in zip(entries, outs, by_key, strict=True)
    ]


def _spread(given: Any, count: int, what: str) -> Sequence[Any]:
    while isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise ArgumentError(f"row_ids is a list of {len(given)}, for {count} {what}; pass one array, or one for each")
    return given


def _unique_ids(array: Any, what: str) -> Ids:
    """Waits for the array, as MXNet's stores do, so that a bad id raises in the caller."""
    if not isinstance(array, mx.nd.NDArray):
        raise ArgumentError(f"{what} are of type {type(array).__name__}; pass an MXNet NDArray")
    ids = array.asnumpy()
    if ids.dtype.kind not in "iuf" or (ids.dtype.kind == "f" and not np.isfinite(ids).all()):
        raise ArgumentError(f"{what} must be finite numbers; pass an array of int64")
    return _sorted_distinct(ids.astype(np.int64, copy=False).ravel())


def _sorted_distinct(ids: Ids) -> Ids:
    """np.unique, several times as fast for a batch: NumPy sorts 16-bit numbers by radix, and others by comparing."""
    if not len(ids) or ids.min() < 0 or len(ids) > _RADIX_IDS:
        return np.unique(ids)
    bits = int(ids.max()).bit_length()
    for shift in range(0, bits, 16):
        digits = (ids >> shift).astype(np.uint16 if bits - shift > 8 else np.uint8)
        ids = ids.take(digits.argsort(kind="stable"))
    distinct: Ids = ids[np.concatenate(([True], ids[1:] != ids[:-1]))]
    return distinct


def push_rows(lane: Lane, entry: Entry, values: Sequence[Operand], priority: int) -> None:
    """Queues a push of the sum of `values`. It names the entry's settings as they are now."""
    store, settings, parts = lane.store, entry.settings, [Rows(value) for value in values]

    def begin() -> Handle[Any]:
        entry.apply(store, settings)
        ids = [part.ids() for part in parts]
        rows = [part.rows(len(held)) for part, held in zip(parts, ids, strict=True)]
        return store.row_sparse_push_async(entry.key, _joined(ids), _joined(rows), priority)

    lane.submit(begin, parts, [], [entry.turn], priority)


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def pull_rows(lane: Lane, entry: Entry, out: Operand, sorted_ids: Callable[[], Ids], priority: int) -> None:
    """Queues a pull that leaves `out` with just those rows. `sorted_ids` is called in the key's turn."""
    store, target = lane.store, Rows(out)

    def begin() -> Handle[Any]:
        ids = sorted_ids()
        _native.set_row_ids(target.host, ids)
        return store.row_sparse_pull_async(entry.key, ids, target.rows(len(ids)), priority)

    lane.submit(begin, [], [target], [entry.turn], priority)


def move_directly(lane: Lane, entry: Entry, value: Any, out: Any, ids: Ids | None, priority: int) -> bool:
    """push_rows for a configured key, or else pull_rows. Returns False, having done nothing, if it needs Python."""
    target = entry.row_target
    return target is not None and lane.submit_directly(target, entry.turn, value, out, priority, ids)


def sum_rows(lane: Lane, entry: Entry, values: Sequence[Operand], priority: int) -> Any:
    """Every worker's `values` added up, as a row_sparse array of the rows that any of them pushed."""
    store, parts = lane.store, [Rows(value) for value in values]
    pushed = np.zeros(entry.form.shape[0], np.uint8)

    def agree_on_rows() -> Handle[Any]:
        for part in parts:
            pushed[part.ids()] = 1
        return store.allreduce_async(pushed, "max", f"the rows of key {entry.key!r}", priority)

    lane.submit(agree_on_rows, parts, [], [entry.turn], priority)
    push_rows(lane, entry, values, priority)
    total = entry.new_operand(sparse=True)
    pull_rows(lane, entry, total, lambda: np.flatnonzero(pushed), priority)
    return total.array


def fetch(lane: Lane, entry: Entry, outs: Sequence[Operand], ids: Sequence[Ids], priority: int) -> None:
    """Fills each out with its rows, from the servers or from the replica. Outs that share their ids share a pull."""
    filled: dict[int, Any] = {}
    for out, wanted in zip(outs, ids, strict=True):
        if id(wanted) in filled:
            out.assign(filled[id(wanted)])
        elif entry.replica is not None:
            out.assign(_retain(entry, wanted))
        elif not move_directly(lane, entry, None, out.array, wanted, priority):
            pull_rows(lane, entry, out, wanted.view, priority)
        filled[id(wanted)] = out.array


def _retain(entry: Entry, ids: Ids) -> Any:
    if not len(ids):
        return entry.new_operand(sparse=True).array
    with mx.autograd.pause():
        return mx.nd.sparse.retain(with_stype(entry.replica, "row_sparse"), mx.nd.array(ids, mx.cpu(), np.int64))
