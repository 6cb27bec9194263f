"""MXNet's KVStore interface over a gradwire store."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import mxnet as mx

from gradwire._batch import Key
from gradwire.errors import ArgumentError
from gradwire.mxnet import _optimizers
from gradwire.mxnet._engine import Lane, Operand, sparse_refusal, unsupported
from gradwire.mxnet._keys import Entry, Groups, check_outs, exchange, parse_arrays, parse_keys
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
        check_outs([Entry(one, group[0].form) for one, group in zip(keys, values, strict=True)], outs)
        self._init(keys, values)
        exchange(self._lane, self._find(keys), None, outs, priority)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        priority = self._lane.admit(priority)
        self._push(self._find(key), parse_arrays(key, value, "value"), None, priority)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        priority, entries, outs = self._lane.admit(priority), self._find(key), parse_arrays(key, out, "out")
        check_outs(entries, outs)
        stored = [index for index, entry in enumerate(entries) if entry.replica is None]
        exchange(self._lane, [entries[i] for i in stored], None, [outs[i] for i in stored], priority)
        _copy_replicas(entries, outs)

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        priority, entries, values = self._lane.admit(priority), self._find(key), parse_arrays(key, value, "value")
        outs = values if out is None or out is value else parse_arrays(key, out, "out")
        check_outs(entries, outs, values)
        self._push(entries, values, outs, priority)

    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> NoReturn:
        raise sparse_refusal(f"row_sparse_pull was called on key {key!r}")

    def set_gradient_compression(self, compression_params: Any) -> NoReturn:
        raise unsupported("gradient compression is", "leave out compression_params")

    def set_optimizer(self, optimizer: Any) -> None:
        """Every push reads the optimizer anew, so later changes to its rate or multipliers apply."""
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise ArgumentError(f"set_optimizer takes an mx.optimizer.Optimizer, not {type(optimizer).__name__}")
        self._set_updater(mx.optimizer.get_updater(optimizer))

    def save_optimizer_states(self, fname: str | os.PathLike[str], dump_optimizer: bool = False) -> None:
        """Atomically writes the file that MXNet's local store would. One worker may call it alone."""
        updater = self._stateful_updater()
        self._lane.flush()
        if self._on_servers:
            updater = mx.optimizer.get_updater(updater.optimizer)
            for key, entry in self._entries.items():
                self._store.pull(key)  # Waits for the round of this worker's last push.
                state = self._store.optimizer_state(key)
                if _optimizers.made_by(updater.optimizer, state):
                    updater.states[key] = _optimizers.export_state(updater.optimizer, key, entry.form, state["planes"])
        _replace_file(Path(fname), updater.get_states(dump_optimizer))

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

    def _find(self, key: Any) -> list[Entry]:
        try:
            return [self._entries[one] for one in parse_keys(key)]
        except KeyError as missing:
            raise ArgumentError(f"key {missing} has no value in this store; call init or broadcast first") from None

    def _init(self, keys: Sequence[Key], values: Groups) -> None:
        self._store.init(keys, [group[0].array.asnumpy() for group in values])
        for key, group in zip(keys, values, strict=True):
            self._entries.setdefault(key, Entry(key, group[0].form))

    def _push(self, entries: Sequence[Entry], values: Groups, outs: Groups | None, priority: int) -> None:
        if self._updater is not None and not self._on_servers:
            self._update_replicas(entries, values, priority)
            _copy_replicas(entries, outs or [[] for _ in entries])
            return
        for entry in dict.fromkeys(entries) if self._on_servers else ():
            self._updater.optimizer._update_count(entry.key)
            entry.settings = self._judge(_optimizers.settings_for(self._updater.optimizer, entry.key))
        exchange(self._lane, entries, values, outs, priority)

    def _judge(self, settings: _optimizers.Settings) -> _optimizers.Settings:
        """Refuses bad settings in the caller, before an operation would."""
        if settings != self._judged:
            _optimizers.configure(self._store, settings, [])
            self._judged = settings
        return settings

    def _update_replicas(self, entries: Sequence[Entry], values: Groups, priority: int) -> None:
        """Every worker applies the same sum to its own copy of the weights."""
        sums = {entry: _new_operand(entry) for entry in entries}
        for entry in sums:
            entry.settings = None
            if entry.replica is None:
                weights = _new_operand(entry)
                exchange(self._lane, [entry], None, [[weights]], priority)
                entry.replica = weights.array
        exchange(self._lane, entries, values, [[sums[entry]] for entry in entries], priority)
        for entry, gradient in sums.items():
            self._updater(entry.key, gradient.array, entry.replica)
            if isinstance(getattr(self._updater, "optimizer", None), mx.optimizer.SGLD):
                self._publish(entry)  # Each worker has drawn other noise.

    def _publish(self, entry: Entry) -> None:
        """Makes rank 0's replica the stored value, and everyone's replica."""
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
        return _optimizers.import_state(optimizer, entry.key, entry.form, updater.states[entry.key], steps)

    def _write_states(self, states: dict[Key, dict[str, Any]]) -> None:
        self._barrier()
        for key in self._entries if self.rank == 0 else ():
            self._store.set_optimizer_state(key, states.get(key, {"class": "", "steps": 0, "planes": {}}))
        self._store.barrier()


def _new_operand(entry: Entry) -> Operand:
    return Operand(mx.nd.empty(entry.form.shape, mx.cpu(), entry.form.dtype), "a weight")


def _copy_replicas(entries: Sequence[Entry], outs: Groups) -> None:
    for entry, group in zip(entries, outs, strict=True):
        for out in group if entry.replica is not None else ():
            entry.replica.copyto(out.array.as_nd_ndarray())


def _replace_file(path: Path, contents: bytes) -> None:
    # Workers that share a disk often all save to one name.
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _register(names: Sequence[str]) -> None:
    mx.kv.KVStoreBase.kv_registry.update({name: functools.partial(KVStore, name) for name in names})


def install() -> None:
    """Makes MXNet's own dist_* names create gradwire stores."""
    _register(_MXNET_NAMES)


_register(_OWN_NAMES)
