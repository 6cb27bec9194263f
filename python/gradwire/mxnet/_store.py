"""MXNet's KVStore interface over a gradwire store."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray.sparse import RowSparseNDArray

from gradwire._binding.batch import Key
from gradwire.errors import ArgumentError
from gradwire.mxnet import _compressors, _optimizers, _rows, _states_file
from gradwire.mxnet._engine import Lane, Operand, broadcast_async, with_stype
from gradwire.mxnet._keys import (
    Entry,
    Groups,
    check_outs,
    exchange,
    exchange_directly,
    parse_arrays,
    parse_keys,
    unlisted,
)
from gradwire.store import create

_OWN_NAMES = ("gradwire_dist_sync", "gradwire_dist_async")
_MXNET_NAMES = (
    "dist",
    "dist_sync",
    "dist_device_sync",
    "dist_sync_device",
    "dist_async",
    "dist_device_async",
    "dist_async_device",
)
_NO_STATE = {"class": "", "steps": 0, "planes": {}}


# MXNet's Trainer asks for the native class in places. None of that class's methods is inherited.
class KVStore(mx.kv.KVStore):  # type: ignore[misc]
    """What mx.kv.create returns for gradwire's names. `options` are the keywords of gradwire.create.

    Data calls return at once, and MXNet's engine orders them with every other use of their arrays.
    """

    def __init__(self, name: str = "gradwire_dist_sync", **options: Any) -> None:
        if name not in _OWN_NAMES + _MXNET_NAMES:
            raise ArgumentError(f"there is no store {name!r}; use {' or '.join(_OWN_NAMES)}")
        self._name = name
        self._store = create("dist_async" if "async" in name else "dist_sync", **options)
        self._lane = Lane(self._store)
        self._entries: dict[Key, Entry] = {}
        # Trainer.load_states reads `_updater.optimizer`. It is called only if the servers lack that optimizer.
        self._updater: Any = None
        self._on_servers = False
        self._judged: _optimizers.Settings | None = None
        self._compression: dict[str, Any] | None = None

    def __del__(self) -> None:
        """There is no native store to free."""

    @property
    def type(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def num_workers(self) -> int:
        return self._store.num_workers

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != mx.kv.KVStoreBase.OPTIMIZER:
            raise ArgumentError(f"there is no capability {capability!r}; the only one is 'optimizer'")
        return True

    def init(self, key: Any, value: Any) -> None:
        """Stores rank 0's value, or the first of a list. On an existing key it only checks shape and dtype."""
        self._lane.admit()
        self._init(parse_keys(key), parse_arrays(key, value, "value"))

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        priority, keys = self._lane.admit(priority), parse_keys(key)
        values, outs = parse_arrays(key, value, "value"), parse_arrays(key, out, "out")
        for one in keys:
            if one in self._entries:
                raise ArgumentError(
                    f"key {one!r} already has a value, so it cannot be broadcast; every Trainer numbers its keys "
                    "from 0, so give each its own store, or pass the store's name instead of an instance"
                )
        check_outs(_new_entries(keys, values), outs)
        self._init(keys, values)
        exchange(self._lane, self._find(keys), None, outs, priority)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        priority = self._lane.admit(priority)
        if not self._push_directly(key, value, None, priority):
            self._push(self._find(key), parse_arrays(key, value, "value"), None, priority)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        """As in MXNet, a row_sparse out is left alone unless `ignore_sparse` is False."""
        priority, entry = self._lane.admit(priority), self._single(key)
        if entry is not None and entry.replica is None and out is not None:  # noqa: SIM102 (the second has an effect)
            if exchange_directly(self._lane, entry, None, out, priority):
                return
        entries, outs = self._find(key), parse_arrays(key, out, "out")
        check_outs(entries, outs)
        self._pull(entries, [[out for out in group if not (ignore_sparse and out.sparse)] for group in outs], priority)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        priority = self._lane.admit(priority)
        if self._push_directly(key, value, value if out is None else out, priority):
            return
        entries, values = self._find(key), parse_arrays(key, value, "value")
        outs = values
        if out is not None and out is not value:
            outs = parse_arrays(key, out, "out")
            check_outs(entries, outs, values)
        self._push(entries, values, outs, priority)

    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> None:
        """Leaves each row_sparse out with just the rows asked for. It waits for `row_ids`, but not for the rows."""
        priority, entries, outs = self._lane.admit(priority), self._find(key), parse_arrays(key, out, "out")
        for entry, group in zip(entries, outs, strict=True):
            for one in group:
                _rows.check_rows(entry, one, "out")
        for entry, group, ids in zip(entries, outs, _rows.match_ids(entries, outs, row_ids), strict=True):
            _rows.fetch(self._lane, entry, group, ids, priority)

    def set_gradient_compression(self, compression_params: Mapping[str, Any] | None) -> None:
        """Takes MXNet's codecs or any other of gradwire's, or None. It applies to every key, from its next push."""
        self._lane.admit()
        # With no keys, the library only judges them. Operations apply them, in each key's order of calls.
        self._store.set_gradient_compression(compression_params, [])
        enabled = _compressors.codec_of(compression_params) != "none"
        self._compression = dict(compression_params) if compression_params and enabled else None

    def set_optimizer(self, optimizer: Any) -> None:
        """Every push reads the optimizer anew, so later changes to its rate or multipliers apply.

        As in MXNet, another optimizer starts with no state. The present one keeps its own.
        """
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise ArgumentError(f"set_optimizer takes an mx.optimizer.Optimizer, not {type(optimizer).__name__}")
        present = getattr(self._updater, "optimizer", None)
        if optimizer is present:
            return
        self._set_updater(mx.optimizer.get_updater(optimizer))
        if present is not None and self._on_servers:
            self._clear_states()

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Atomically writes the file that MXNet's local store would, and residuals. One worker may call it alone."""
        updater = self._stateful_updater()
        self._lane.flush()
        if self._on_servers:
            updater = mx.optimizer.get_updater(updater.optimizer)
            for key, entry in self._entries.items():
                state = self._store.optimizer_state(key)
                if _optimizers.made_by(updater.optimizer, state):
                    updater.states[key] = _optimizers.export_state(
                        updater.optimizer, key, entry.form, entry.sparse, state["planes"]
                    )
        _states_file.write(fname, updater.get_states(dump_optimizer), {"residuals": self._read_residuals()})

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Every worker calls it. The file is a pickle, as in MXNet, so load only one that you trust."""
        updater = mx.optimizer.get_updater(self._stateful_updater().optimizer)
        updater.set_states(Path(fname).read_bytes())
        # A Module that trained without a store numbers its parameters.
        names = {} if self._entries.keys() >= updater.states.keys() else updater.optimizer.idx2name
        updater.states = {names.get(key, key): state for key, state in updater.states.items()}
        updater.states_synced = dict.fromkeys(updater.states, False)
        entries = self._find(list(updater.states))
        on_servers = _optimizers.runs_on_servers(updater.optimizer)
        states = {entry.key: self._server_state(updater, entry) for entry in entries if on_servers}
        self._set_updater(updater)
        if on_servers:
            updater.states.clear()
            self._write_states(states)
        self._write_residuals(_states_file.read_extras(fname).get("residuals", {}))

    def close(self) -> None:
        """Completes this store's calls and leaves. A normal exit does this by itself."""
        if not self._store._customer.closed:
            with self._store:
                self._lane.flush()

    def _barrier(self) -> None:
        self._lane.flush()
        self._store.barrier()

    def _send_command_to_servers(self, head: int, body: str) -> None:
        self._store.send_command(head, body.encode())

    def _set_updater(self, updater: Any) -> None:
        self._lane.admit()
        optimizer = updater.optimizer if type(updater) is mx.optimizer.Updater else None
        on_servers = _optimizers.runs_on_servers(optimizer)
        if on_servers:
            self._judge(_optimizers.settings_for(optimizer, None))
            for entry in self._entries.values():
                if entry.replica is not None:
                    self._publish(entry)
                    entry.replica = None
        elif self._store.type == "dist_async":
            raise _optimizers.refusal(optimizer or updater)
        self._updater, self._on_servers = updater, on_servers

    def _single(self, key: Any) -> Entry | None:
        # Exact types only, since True and 1.0 would find the entry of 1.
        return self._entries.get(key) if type(key) in (int, str) else None

    def _find(self, key: Any) -> list[Entry]:
        if (entry := self._single(key)) is not None:
            return [entry]
        try:
            return [self._entries[one] for one in parse_keys(key)]
        except KeyError as missing:
            raise ArgumentError(f"key {missing} has no value in this store; call init or broadcast first") from None

    def _init(self, keys: Sequence[Key], values: Groups) -> None:
        entries = _new_entries(keys, values)
        arrays = [
            group[0].array.asnumpy().reshape(one.stored_shape) for one, group in zip(entries, values, strict=True)
        ]
        self._store.init(keys, arrays)
        for entry in entries:
            self._entries.setdefault(entry.key, entry)

    def _pull(self, entries: Sequence[Entry], outs: Groups, priority: int) -> None:
        stored = [index for index, entry in enumerate(entries) if entry.replica is None and outs[index]]
        exchange(self._lane, [entries[i] for i in stored], None, [outs[i] for i in stored], priority)
        _copy_replicas(entries, outs)

    def _push_directly(self, key: Any, value: Any, out: Any, priority: int) -> bool:
        """Returns False, having done nothing, unless the push is of one plain array and changes no setting."""
        entry = self._single(key)
        if entry is None or value is None or not entry.is_configured(self._compression):
            return False
        if not self._on_servers:
            return self._updater is None and self._queue_directly(entry, value, out, priority)
        # A schedule reads the count of updates, so that goes up first.
        optimizer = self._updater.optimizer
        counts = optimizer._index_update_count.get(key, optimizer.begin_num_update), optimizer.num_update
        optimizer._update_count(key)
        queued = False
        try:
            if _optimizers.settings_for(optimizer, key) == entry.settings:
                queued = self._queue_directly(entry, value, out, priority)
        finally:
            if not queued:
                optimizer._index_update_count[key], optimizer.num_update = counts
        return queued

    def _queue_directly(self, entry: Entry, value: Any, out: Any, priority: int) -> bool:
        if out is None and isinstance(rows := unlisted(value), RowSparseNDArray):
            return self._takes_rows(entry) and _rows.move_directly(self._lane, entry, rows, None, None, priority)
        return exchange_directly(self._lane, entry, value, out, priority)

    def _push(self, entries: Sequence[Entry], values: Groups, outs: Groups | None, priority: int) -> None:
        by_rows = self._lazy_gradients(entries, values)
        on_workers = self._updater is not None and not self._on_servers
        if self._compression:
            _check_compressible([entry for entry in entries if entry not in by_rows])
        for entry in dict.fromkeys(entries):
            entry.compression = self._compression
            if on_workers:
                self._prepare_replica(entry, priority)
            elif self._on_servers:
                self._updater.optimizer._update_count(entry.key)
                entry.settings = self._judge(_optimizers.settings_for(self._updater.optimizer, entry.key))
        if not by_rows and not on_workers:
            exchange(self._lane, entries, values, outs, priority)
            return
        whole = [index for index, entry in enumerate(entries) if entry not in by_rows]
        dense = [entries[i] for i in whole], [values[i] for i in whole]
        if on_workers:
            self._update_replicas(*dense, by_rows, priority)
        else:
            exchange(self._lane, *dense, None, priority)
            for entry, group in by_rows.items():
                _rows.push_rows(self._lane, entry, group, priority)
        if outs is not None:
            self._pull(entries, outs, priority)

    def _lazy_gradients(self, entries: Sequence[Entry], values: Groups) -> dict[Entry, list[Operand]]:
        """The values that travel as rows. Other row_sparse ones are made dense, since MXNet would change every row."""
        if not any(group[0].sparse for group in values):
            return {}
        given: dict[Entry, list[Operand]] = {}
        for entry, group in zip(entries, values, strict=True):
            given.setdefault(entry, []).extend(group)
        sparse = {entry: group for entry, group in given.items() if all(value.sparse for value in group)}
        for entry, group in sparse.items():
            for value in group:
                _rows.check_rows(entry, value, "value")
        return {entry: group for entry, group in sparse.items() if self._takes_rows(entry)}

    def _takes_rows(self, entry: Entry) -> bool:
        if self._updater is None:
            # An asynchronous push adds. A synchronous one replaces the value, with zeros where nobody pushed.
            return self._store.type == "dist_async"
        return not self._on_servers or _optimizers.is_lazy(self._updater.optimizer, entry.form, entry.sparse)

    def _judge(self, settings: _optimizers.Settings) -> _optimizers.Settings:
        """Refuses bad settings in the caller, before an operation would."""
        if settings != self._judged:
            _optimizers.configure(self._store, settings, [])
            self._judged = settings
        return settings

    def _prepare_replica(self, entry: Entry, priority: int) -> None:
        entry.settings = None
        if entry.replica is None:
            weights = entry.new_operand(entry.sparse)
            if entry.sparse:
                # MXNet's sparse optimizers need every row to be present, even one of zeros.
                _rows.pull_rows(self._lane, entry, weights, lambda: np.arange(entry.form.shape[0]), priority)
            else:
                exchange(self._lane, [entry], None, [[weights]], priority)
            entry.replica = weights.array

    def _update_replicas(
        self, entries: Sequence[Entry], values: Groups, by_rows: dict[Entry, list[Operand]], priority: int
    ) -> None:
        """Every worker applies the same sum to its own copy of the weights."""
        sums = {entry: entry.new_operand() for entry in entries}
        exchange(self._lane, entries, values, [[sums[entry]] for entry in entries], priority)
        gradients = {entry: total.array for entry, total in sums.items()}
        gradients |= {entry: _rows.sum_rows(self._lane, entry, group, priority) for entry, group in by_rows.items()}
        for entry, gradient in gradients.items():
            self._updater(entry.key, gradient, entry.replica)
            if not _optimizers.is_deterministic(getattr(self._updater, "optimizer", None)):
                self._align(entry, priority)

    def _align(self, entry: Entry, priority: int) -> None:
        """Gives everyone rank 0's replica, and leaves the key and its residuals alone."""
        dense = with_stype(entry.replica, "default")
        weights, name = Operand(dense, "a weight"), f"replica of key {entry.key!r}"
        self._lane.submit(lambda: broadcast_async(self._store, weights, 0, name), [], [weights], [entry.turn], priority)
        if dense is not entry.replica:
            entry.replica = _optimizers.with_every_row(dense)

    def _publish(self, entry: Entry) -> None:
        """Makes rank 0's replica the stored value, and everyone's replica."""
        entry.compression = None  # Weights must arrive exactly.
        share = entry.replica if self.rank == 0 else mx.nd.zeros_like(entry.replica)
        exchange(self._lane, [entry], [[Operand(share, "a weight")]], [[Operand(entry.replica, "a weight")]], 0)

    def _stateful_updater(self) -> Any:
        if not isinstance(self._updater, mx.optimizer.Updater):
            raise ArgumentError("this store has no optimizer, and so no state; call set_optimizer first")
        return self._updater

    def _server_state(self, updater: Any, entry: Entry) -> dict[str, Any]:
        optimizer = updater.optimizer
        steps = optimizer._index_update_count.get(entry.key, optimizer.begin_num_update) - optimizer.begin_num_update
        # The optimizer has counted one worker's pushes, and asynchronous servers count everyone's.
        steps *= self.num_workers if self._store.type == "dist_async" else 1
        state = _optimizers.import_state(optimizer, entry.key, entry.form, updater.states[entry.key], steps)
        return state | {"planes": {name: plane.reshape(entry.stored_shape) for name, plane in state["planes"].items()}}

    def _clear_states(self) -> None:
        if self._store.type == "dist_sync":
            self._write_states({})
        elif self.rank == 0:
            # Asynchronous workers may be at different calls, so none waits for another.
            self._lane.flush()
            for key in self._entries:
                self._store.set_optimizer_state(key, _NO_STATE)

    def _write_states(self, states: dict[Key, dict[str, Any]]) -> None:
        self._barrier()
        for key in self._entries if self.rank == 0 else ():
            self._store.set_optimizer_state(key, states.get(key, _NO_STATE))
        self._store.barrier()

    def _read_residuals(self) -> dict[Key, bytes]:
        self._lane.flush()
        return {key: self._store.residuals(key) for key, entry in self._entries.items() if entry.applied_compression}

    def _write_residuals(self, residuals: Mapping[Key, bytes]) -> None:
        """A key that `residuals` lacks starts from zero."""
        if not self._compression:
            return
        self._lane.flush()
        for key, entry in self._entries.items():
            if key in residuals or entry.applied_compression:
                entry.apply_compression(self._store, self._compression)
                self._store.set_residuals(key, residuals.get(key, b""))


def _new_entries(keys: Sequence[Key], values: Groups) -> list[Entry]:
    return [Entry(key, first.form, first.sparse) for key, (first, *_) in zip(keys, values, strict=True)]


def _check_compressible(entries: Sequence[Entry]) -> None:
    """Refuses in the caller, before an operation would."""
    for entry in entries:
        if entry.form.dtype not in (np.float32, np.float16):
            raise ArgumentError(
                f"key {entry.key!r} holds {entry.form.dtype}, and only float32 and float16 can be compressed; "
                "give it a store without compression"
            )


def _copy_replicas(entries: Sequence[Entry], outs: Groups) -> None:
    for entry, group in zip(entries, outs, strict=True):
        for out in group if entry.replica is not None else ():
            out.assign(entry.replica)


def _register(names: Sequence[str]) -> None:
    mx.kv.KVStoreBase.kv_registry.update({name: functools.partial(KVStore, name) for name in names})


def install() -> None:
    """Makes MXNet's own dist_* names create gradwire stores."""
    _register(_MXNET_NAMES)


_register(_OWN_NAMES)
