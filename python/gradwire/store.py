"""The key-value store."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int32, c_int64, c_uint64
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from gradwire import _abi, _compression, _requests, _rows, _state, optim
from gradwire._abi import c_priority
from gradwire._batch import Batch, Key
from gradwire._customer import Customer
from gradwire._memory import UPDATE, Loan
from gradwire._options import make_options
from gradwire._requests import Request
from gradwire._rows import RowBatch
from gradwire.errors import ArgumentError, Error

__all__ = ["Handle", "Store", "create"]

Keys = Key | Sequence[Key]
T = TypeVar("T")

# What a call lends, then the function that starts it and that function's arguments.
_Call = tuple[Any, ...]


def create(
    type: str = "local",
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    customer_id: int | None = None,
    ranks: Iterable[int] | None = None,
    token: str | None = None,
    timeout: float | None = None,
    staleness: int | None = None,
    deterministic: bool = False,
    elastic: bool | None = None,
) -> Store:
    """Creates a "local", "dist_sync" or "dist_async" store, and waits until every process of its job has joined.

    A keyword that is left out comes from the environment. With no settings at all, the store is a job of one.
    With `staleness`, a "dist_async" pull waits while the slowest worker is more than that many pushes behind.
    An `elastic` store, which needs dedicated servers, outlives any of its workers and takes replacements.
    """
    options = make_options(
        rank=rank,
        num_workers=num_workers,
        num_servers=num_servers,
        rendezvous=rendezvous,
        customer_id=customer_id,
        ranks=ranks,
        token=token,
        timeout=timeout,
        staleness=staleness,
        deterministic=deterministic,
        elastic=elastic,
    )
    return Store(type, Customer(type, options))


class Handle(Generic[T]):
    """A call in progress. Leave its arrays alone until it is done.

    A handle may be dropped: the call goes on, and the store's next barrier or close reports its failure.
    """

    __slots__ = ("_request", "_result", "_store")

    def __init__(self, store: Store, request: Request, result: T) -> None:
        self._store = store  # A store that nothing refers to is closed.
        self._request = request
        self._result = result

    def wait(self, timeout: float | None = None) -> T:
        """Returns what the blocking form would, or raises what it would. A timeout or Ctrl-C cancels nothing."""
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
            raise ArgumentError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
        self._request.wait(timeout)
        return self._result

    def done(self) -> bool:
        """Whether the call has ended, in success or failure."""
        return self._request.poll()


class Store:
    """One worker's view of a group of keys. Make one with gradwire.create. Any thread may call it.

    Where a method takes a key and a value, it also takes a list of keys and a list of values. In place of one
    value it takes a list, such as one for each device: pushes are summed, and every output is filled.
    """

    def __init__(self, type: str, customer: Customer) -> None:
        library, handle = _abi.library(), customer.handle
        self._type = type
        self._customer = customer
        self._ledger = customer.ledger
        self._rank = _abi.read_number(library.gw_rank, c_int32, handle)
        self._num_workers = _abi.read_number(library.gw_num_workers, c_int32, handle)
        self._num_servers = _abi.read_number(library.gw_num_servers, c_int32, handle)
        self._customer_id = _abi.read_number(library.gw_customer_id, c_int64, handle)
        self._joined: bool = not self.membership()["replacement"]
        # At exit the library closes what is left, since only it can see the exit status.
        weakref.finalize(self, customer.finalize).atexit = False

    @property
    def type(self) -> str:
        return self._type

    @property
    def rank(self) -> int:
        """This worker's position among the store's members."""
        return self._rank

    @property
    def num_workers(self) -> int:
        return self._num_workers

    @property
    def num_servers(self) -> int:
        """The number of dedicated servers: 0 when the workers embed them."""
        return self._num_servers

    @property
    def customer_id(self) -> int:
        return self._customer_id

    def join(self) -> int:
        """Makes a replacement a member from the others' next step. Returns the step that this worker is now in.

        Its first push, allreduce or send_barrier does this if need be. Any other worker just gets its step.
        """
        if not self._joined:
            self._ledger.flush()
            _requests.run(_abi.library().gw_join, self._customer.handle)
            self._joined = True
        return int(self.membership()["step"])

    def membership(self) -> dict[str, Any]:
        """The flags "elastic", "replacement" and "joined", the "step", and the ranks that are "present".

        The step counts the job's send_barrier calls. Workers hear of a departure at slightly different times.
        """
        found: dict[str, Any] = json.loads(_abi.read_text(_abi.library().gw_membership, self._customer.handle))
        return found

    def init(self, key: Keys, value: Any) -> None:
        """Stores rank 0's value. Every worker calls it. On an existing key it only checks shape and dtype."""
        batch = Batch(key)
        self._ledger.run(batch.loan, _abi.library().gw_init, self._customer.handle, *batch.first_values(value))

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Contributes to the key's next round, and returns once `value` may be reused.

        "dist_async" has no rounds: the servers apply each push on arrival, and add it if the key has no optimizer.
        """
        self._ledger.run(*self._push(key, value, priority))

    def push_async(self, key: Keys, value: Any, priority: int = 0) -> Handle[None]:
        return Handle(self, self._ledger.start(*self._push(key, value, priority)), None)

    def pull(self, key: Keys, out: Any = None, priority: int = 0) -> Any:
        """Returns the value after the round of this worker's last push, in `out` or in a new NumPy array."""
        call, out = self._pull(key, out, priority)
        self._ledger.run(*call)
        return out

    def pull_async(self, key: Keys, out: Any = None, priority: int = 0) -> Handle[Any]:
        call, out = self._pull(key, out, priority)
        return Handle(self, self._ledger.start(*call), out)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> Any:
        """Pushes and pulls in one round trip. Returns `out`, which defaults to `value`."""
        out = value if out is None else out
        self._ledger.run(*self._pushpull(key, value, out, priority))
        return out

    def pushpull_async(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> Handle[Any]:
        out = value if out is None else out
        return Handle(self, self._ledger.start(*self._pushpull(key, value, out, priority)), out)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> Any:
        """Initializes the key, then pulls it. Returns `out`."""
        if out is None:
            self.init(key, value)
            return self.pull(key, priority=priority)
        # Prepared first, so that an unusable `out` is refused before anything is sent.
        pull, _ = self._pull(key, out, priority)
        self.init(key, value)
        self._ledger.run(*pull)
        return out

    def init_table(
        self,
        key: Key,
        dim: int,
        initializer: str = "zeros",
        *,
        mean: float = 0.0,
        scale: float = 1.0,
        seed: int = 0,
        height: int | None = None,
        admit_after: int = 1,
        max_age: int | None = None,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        evict: bool = False,
    ) -> None:
        """Like init, for a hash table of float32 rows. It takes any int64 id, or with `height` those from 0 below it.

        A row starts as "zeros", "uniform" in mean ± scale or "normal", by `seed` and its id alone. An id reads as zeros
        until it has been pushed `admit_after` times, and is dropped after `max_age` rounds without a push. At
        `max_rows` or `max_bytes`, `evict` drops the rows pushed longest ago; without it, new rows raise ResourceError.
        """
        budget = {"max_age": max_age, "max_rows": max_rows, "max_bytes": max_bytes}
        options = _rows.table_options(
            dim, initializer, mean, scale, seed, evict, height=height, admit_after=admit_after, **budget
        )
        batch = Batch([key])
        self._ledger.run(batch.loan, _abi.library().gw_init_table, self._customer.handle, batch.keys()[0], options)

    def table_info(self, key: Key) -> dict[str, Any]:
        """A table's "options", and its "rows", "candidates" (ids not yet admitted), "evicted" rows and "bytes"."""
        return _rows.table_info(self._customer, key)

    def row_sparse_push(self, key: Keys, row_ids: Any, rows: Any, priority: int = 0) -> None:
        """Like push, for some rows of a 2-D key or a table. Only rows that some worker pushed change.

        Ids are integers of any shape and order. The rows of a repeated id are summed, and an empty push counts.
        """
        self._ledger.run(*self._push_rows(key, row_ids, rows, priority))

    def row_sparse_push_async(self, key: Keys, row_ids: Any, rows: Any, priority: int = 0) -> Handle[None]:
        return Handle(self, self._ledger.start(*self._push_rows(key, row_ids, rows, priority)), None)

    def row_sparse_pull(self, key: Keys, row_ids: Any, out: Any = None, priority: int = 0) -> Any:
        """Like pull, for some rows in the order asked. The result's shape is that of the ids, then the row's width."""
        call, out = self._pull_rows(key, row_ids, out, priority)
        self._ledger.run(*call)
        return out

    def row_sparse_pull_async(self, key: Keys, row_ids: Any, out: Any = None, priority: int = 0) -> Handle[Any]:
        call, out = self._pull_rows(key, row_ids, out, priority)
        return Handle(self, self._ledger.start(*call), out)

    def allreduce(self, value: T, op: str = "sum", name: str | None = None, priority: int = 0) -> T:
        """Combines every member's `value` in place, and stores nothing. `op` is sum, mean, min, max or prod.

        Unnamed calls match by call order, and named ones by name.
        """
        self._ledger.run(*self._allreduce(value, op, name, priority))
        return value

    def allreduce_async(self, value: T, op: str = "sum", name: str | None = None, priority: int = 0) -> Handle[T]:
        return Handle(self, self._ledger.start(*self._allreduce(value, op, name, priority)), value)

    def barrier(self) -> None:
        """Completes this worker's earlier calls, waits for all members, and raises a failure that no wait has."""
        self._customer.barrier()

    def send_barrier(self) -> None:
        """Ends this worker's step, once the servers have its pushes. Keys that it did not push count it as zeros."""
        self._ledger.flush()
        _requests.run(_abi.library().gw_send_barrier, self._member_handle())

    def fetch_barrier(self) -> None:
        """Completes this worker's earlier pulls, and raises a failure that no wait has."""
        self._customer.fetch_barrier()

    def set_optimizer(self, optimizer: optim.Optimizer | None, keys: Keys | None = None) -> None:
        """Has the servers apply `optimizer` from this worker's next push. Every worker makes the same calls.

        Without `keys` it covers every key, present and future. New settings keep the state; a new class resets it.
        """
        name, settings = (None, {}) if optimizer is None else optim.to_settings(optimizer)
        array = _abi.settings_array(settings)
        self._configure(_abi.library().gw_set_optimizer, keys, name and name.encode(), array, len(array))

    def set_learning_rate(self, lr: float, keys: Keys | None = None) -> None:
        """Like set_optimizer, for the learning rate alone."""
        self._configure(_abi.library().gw_set_learning_rate, keys, optim.to_number(lr, "the learning rate"))

    def get_optimizer(self, key: Key | None = None) -> optim.Optimizer | None:
        """The settings that this worker's next push of `key` will name. With no key, those of future keys."""
        batch = Batch([] if key is None else [key])
        text = _abi.read_text(_abi.library().gw_get_optimizer, self._customer.handle, batch.keys()[0] or None)
        found = json.loads(text)
        return None if found is None else optim.from_settings(found["class"], found["settings"])

    def optimizer_state(self, key: Key) -> dict[str, Any]:
        """A copy of the key's state on the servers, as of this worker's last pull or later. One worker may call it.

        "class" is the optimizer that made it, or "", and "steps" counts its updates. "planes" maps torch.optim's
        names to NumPy arrays. For a 16-bit key they are float32, and "master" holds its weights.
        """
        return _state.read(self._customer, key)

    def set_optimizer_state(self, key: Key, state: Mapping[str, Any], value: Any = None) -> None:
        """Replaces the key's state, and its value if one is given. One worker may call it, while no other pushes."""
        _state.write(self._customer, key, state, value)

    def set_gradient_compression(self, params: Mapping[str, Any] | None, keys: Keys | None = None) -> None:
        """Compresses from the next push, as in {"type": "topk", "k": 0.01}. Every worker makes the same calls.

        A string in `keys` also stands for the allreduce of that name. Without `keys` it covers every key, present and
        future, and every named sum or mean. None turns it off. New parameters keep residuals; a new codec drops them.
        """
        array = _abi.parameters_array(_compression.to_text(params))
        self._configure(_abi.library().gw_set_gradient_compression, keys, array, len(array))

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Atomically writes values, settings, optimizer state and residuals. Every worker calls it; rank 0 writes."""
        self._checkpoint(_abi.library().gw_save, directory)

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Verifies a checkpoint, then restores it and creates missing keys. Every worker calls it."""
        self._checkpoint(_abi.library().gw_load, directory)

    @overload
    def send_command(self, head: int, body: bytes = b"", server: None = None) -> list[bytes]: ...
    @overload
    def send_command(self, head: int, body: bytes = b"", *, server: int) -> bytes: ...
    @overload
    def send_command(self, head: int, body: bytes, server: int) -> bytes: ...

    def send_command(self, head: int, body: bytes = b"", server: int | None = None) -> bytes | list[bytes]:
        """Returns the replies of every dedicated server's command handler in rank order, or that of one."""
        head, body = _abi.c_integer(head, "a command's head", _abi.INT32), _abi.command_bytes(body, "a command's body")
        target = _abi.ALL_SERVERS if server is None else _abi.c_integer(server, "server", range(2**31))
        replies: list[bytes] = []

        def read_replies(request: c_uint64) -> None:
            ranks = range(self.num_servers) if server is None else [target]
            replies.extend(_abi.command_reply(request, rank) for rank in ranks)

        start, handle = _abi.library().gw_send_command, self._customer.handle
        self._ledger.flush()
        _requests.run(start, handle, target, head, body, len(body), on_success=read_replies)
        return replies if server is None else replies[0]

    def num_dead_nodes(self, role: str | None = None) -> int:
        """How many nodes have been lost, in all or of one role. A store that has failed answers too."""
        if role is not None and not (isinstance(role, str) and role in _abi.ROLES):
            raise ArgumentError(f"role must be None or one of {', '.join(_abi.ROLES)}, not {role!r}")
        mask = sum(_abi.ROLES.values()) if role is None else _abi.ROLES[role]
        return _abi.read_number(_abi.library().gw_num_dead_nodes, c_int32, self._customer.handle, mask)

    def stats(self) -> dict[str, Any]:
        """The node's counters. "bytes_sent" and "bytes_received" count wire bytes."""
        stats: dict[str, Any] = json.loads(_abi.read_text(_abi.library().gw_stats, self._customer.handle))
        return stats

    def close(self) -> None:
        """Delivers this store's pushes, cancels its other calls and leaves. Closing again does nothing."""
        self._customer.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: TracebackType | None) -> None:
        if exception is None:
            self.close()
            return
        # The block's own exception matters more than what closing finds.
        with contextlib.suppress(Error):
            if isinstance(exception, KeyboardInterrupt):
                self._customer.abort("it was interrupted")
            self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a gradwire store cannot be pickled or copied; call gradwire.create in each process")

    def __repr__(self) -> str:
        state = ", closed" if self._customer.closed else ""
        return (
            f"<gradwire.Store {self.type}, rank {self.rank} of {self.num_workers}, customer {self.customer_id}{state}>"
        )

    def _member_handle(self) -> int:
        """The handle, for a call that needs membership. The library would join too, but out of Ctrl-C's reach."""
        if not self._joined:
            self.join()
        return self._customer.handle

    def _configure(self, function: Callable[..., int], keys: Keys | None, *arguments: object) -> None:
        self._ledger.flush()
        batch = None if keys is None else Batch(keys)
        _abi.check(function(self._customer.handle, *arguments, *((None, 0) if batch is None else batch.keys())))

    def _checkpoint(self, start: _requests.Start, directory: str | os.PathLike[str]) -> None:
        self._ledger.flush()
        _requests.run(start, self._customer.handle, _abi.c_path(directory))
        # As at any barrier, staged outputs of earlier calls must now be in place.
        self._ledger.sweep()

    def _push(self, key: Keys, value: Any, priority: int) -> _Call:
        batch = Batch(key)
        return batch.loan, _abi.library().gw_push, self._member_handle(), *batch.values(value), c_priority(priority)

    def _pull(self, key: Keys, out: Any, priority: int) -> tuple[_Call, Any]:
        start, handle, batch = _abi.library().gw_pull, self._customer.handle, Batch(key)
        if out is None:
            out = batch.new_outs(handle)
        return (batch.loan, start, handle, *batch.outs(out), c_priority(priority)), out

    def _pushpull(self, key: Keys, value: Any, out: Any, priority: int) -> _Call:
        start, handle, batch = _abi.library().gw_pushpull, self._member_handle(), Batch(key)
        return batch.loan, start, handle, *batch.values_and_outs(value, out), c_priority(priority)

    def _push_rows(self, key: Keys, row_ids: Any, rows: Any, priority: int) -> _Call:
        start, handle, batch = _abi.library().gw_row_sparse_push, self._member_handle(), RowBatch(key)
        return batch.loan, start, handle, *batch.pushed(handle, row_ids, rows), c_priority(priority)

    def _pull_rows(self, key: Keys, row_ids: Any, out: Any, priority: int) -> tuple[_Call, Any]:
        start, handle, batch = _abi.library().gw_row_sparse_pull, self._customer.handle, RowBatch(key)
        arguments, out = batch.pulled(handle, row_ids, out)
        return (batch.loan, start, handle, *arguments, c_priority(priority)), out

    def _allreduce(self, value: Any, op: str, name: str | None, priority: int) -> _Call:
        start, handle, loan = _abi.library().gw_collective, self._member_handle(), Loan()
        if not isinstance(op, str) or op not in _abi.OPS:
            raise ArgumentError(f"op must be one of {', '.join(_abi.OPS)}, not {op!r}")
        encoded_name = None if name is None else _abi.c_string(name, "an allreduce's name")
        try:
            tensor = loan.pack([loan.view(value, UPDATE)])
        except ArgumentError as refusal:
            raise ArgumentError(f"the value of an allreduce {refusal}") from refusal.__cause__
        kind = _abi.Kind.ALLREDUCE
        return (
            loan,
            start,
            handle,
            _abi.collective_args(kind, tensor, tensor, _abi.OPS[op], 0, c_priority(priority), encoded_name),
        )
