"""The key-value store."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from numpy.typing import DTypeLike, NDArray

from gradwire import optim
from gradwire._binding import abi, arena, arrays, codec_settings, key_state, row_calls
from gradwire._binding.abi import c_priority
from gradwire._binding.batch import KEY_LISTS, Batch, Key, one_key
from gradwire._binding.customer import Customer
from gradwire._binding.memory import UPDATE, Loan
from gradwire._binding.options import make_options
from gradwire._binding.overlap import Use
from gradwire._binding.requests import Request
from gradwire._binding.row_calls import RowBatch
from gradwire.errors import ArgumentError, Error

__all__ = ["Handle", "Store", "create"]

Keys = Key | Sequence[Key]
T = TypeVar("T")

# A call first offers its arguments to the extension as they are. If that declines, the call is prepared as one of
# these: what it lends, then the function that starts it and that function's arguments.
_Call = tuple[Any, ...]

# Looking a member up on its enum is slow beside a small call.
_ALLREDUCE = abi.Kind.ALLREDUCE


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
    An `elastic` store outlives any of its workers and takes newcomers. It needs dedicated servers, or three workers.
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
        library, handle = abi.library(), customer.handle
        self._type = type
        self._customer = customer
        self._tracker = customer.tracker
        self._rank = library.gw_rank(handle)
        self._num_workers = library.gw_num_workers(handle)
        self._num_servers = library.gw_num_servers(handle)
        self._customer_id = library.gw_customer_id(handle)
        self._broadcast: set[Key] = set()
        # For a layer above that holds back writes, which a save or a load must not miss.
        self._before_checkpoint: Callable[[Store], None] | None = None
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
            self._tracker.flush()
            abi.library().gw_join(self._customer.handle)
            self._joined = True
        return int(self.membership()["step"])

    def membership(self) -> dict[str, Any]:
        """The flags "elastic", "replacement" and "joined", the "step", and the ranks that are "present".

        The step counts the job's send_barrier calls. Workers hear of a departure at slightly different times.
        """
        found: dict[str, Any] = json.loads(abi.library().gw_membership(self._customer.handle))
        return found

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        """A NumPy array that the workers on this host reduce where it lies, which makes calls on it faster.

        It is ordinary memory too, and may outlive the store. Making one takes a system call or two, so reuse it.
        """
        return arena.empty(self._customer.handle, shape, dtype)

    def init(self, key: Keys, value: Any) -> None:
        """Stores rank 0's value. Every worker calls it. On an existing key it only checks shape and dtype."""
        batch = Batch(key)
        self._tracker.run(batch.loan, abi.library().gw_init, self._customer.handle, *batch.first_values(value))

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Contributes to the key's next round, and returns once `value` may be reused.

        "dist_async" has no rounds: the servers apply each push on arrival, and add it if the key has no optimizer.
        """
        if not self._tracker.try_run(abi.library().gw_push, self._member_handle(), key, value, priority):
            self._tracker.run(*self._push(key, value, priority))

    def push_async(self, key: Keys, value: Any, priority: int = 0) -> Handle[None]:
        request = self._tracker.try_start(abi.library().gw_push, self._member_handle(), key, value, priority)
        return Handle(self, request or self._tracker.start(*self._push(key, value, priority)), None)

    def pull(self, key: Keys, out: Any = None, priority: int = 0) -> Any:
        """Returns the value after the round of this worker's last push, in `out` or in a new NumPy array."""
        start, handle = abi.library().gw_pull, self._customer.handle
        out = Batch(key).new_outs(handle) if out is None else out
        if not self._tracker.try_run(start, handle, key, out, priority):
            self._tracker.run(*self._pull(key, out, priority))
        return out

    def pull_async(self, key: Keys, out: Any = None, priority: int = 0) -> Handle[Any]:
        start, handle = abi.library().gw_pull, self._customer.handle
        out = Batch(key).new_outs(handle) if out is None else out
        request = self._tracker.try_start(start, handle, key, out, priority)
        return Handle(self, request or self._tracker.start(*self._pull(key, out, priority)), out)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> Any:
        """Pushes and pulls in one round trip. Returns `out`, which defaults to `value`."""
        out = value if out is None else out
        if not self._tracker.try_run(abi.library().gw_pushpull, self._member_handle(), key, value, out, priority):
            self._tracker.run(*self._pushpull(key, value, out, priority))
        return out

    def pushpull_async(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> Handle[Any]:
        out = value if out is None else out
        request = self._tracker.try_start(abi.library().gw_pushpull, self._member_handle(), key, value, out, priority)
        return Handle(self, request or self._tracker.start(*self._pushpull(key, value, out, priority)), out)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> Any:
        """Initializes the key, then pulls it. Returns `out`. A second broadcast of a key is refused."""
        Batch(key)  # which refuses what is not a key
        keys: Any = key if isinstance(key, KEY_LISTS) else [key]
        if repeated := self._broadcast.intersection(keys):
            raise ArgumentError(
                f"key {repeated.pop()!r} has been broadcast already, and would keep its first value; "
                "use a new key, or pull to read this one"
            )
        # Prepared first, so that an unusable `out` is refused before anything is sent.
        pull = None if out is None else self._pull(key, out, priority)
        self.init(key, value)
        self._broadcast.update(keys)
        if pull is None:
            return self.pull(key, priority=priority)
        self._tracker.run(*pull)
        return out

    def init_table(
        self,
        key: Key,
        dim: int,
        initializer: str = "zeros",
        *,
        mean: float = 0.0,
        scale: float = 1.0,
        seed: int | None = None,
        height: int | None = None,
        admit_after: int = 1,
        max_age: int | None = None,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        evict: bool = False,
        dtype: Any = "float32",
        max_memory: int | None = None,
    ) -> None:
        """Like init, for a hash table of rows. It takes any int64 id, or with `height` those from 0 below it.

        A row starts as "zeros", "uniform" in mean ± scale or "normal", by its id and rank 0's `seed`, which by default
        is drawn at random. An id reads as zeros until it has been pushed `admit_after` times, and is dropped after
        `max_age` rounds without a push. At `max_rows` or `max_bytes`, `evict` drops the rows pushed longest ago;
        without it, new rows raise ResourceError.

        With a `dtype` of "float16" or "bfloat16" the servers store weights so, and calls still take float32. Rows
        that do not fit `max_memory`, in bytes over all servers, are kept on disk under GRADWIRE_STORAGE.
        """
        budget = {"max_age": max_age, "max_rows": max_rows, "max_bytes": max_bytes, "max_memory": max_memory}
        options = row_calls.table_options(
            dim, initializer, mean, scale, seed, evict, dtype, height=height, admit_after=admit_after, **budget
        )
        self._tracker.run(Loan(), abi.library().gw_init_table, self._customer.handle, one_key(key), options)

    def table_info(self, key: Key) -> dict[str, Any]:
        """A table's "options", and its "rows", "candidates" (ids not yet admitted), "evicted" rows and "bytes"."""
        return row_calls.table_info(self._customer, key)

    def set_rows(self, key: Key, row_ids: Any, rows: Any) -> None:
        """Overwrites rows with no round and no optimizer, whose state is kept. One worker may call it."""
        row_calls.write(self._customer, key, row_ids, rows)

    def delete_rows(self, key: Key, row_ids: Any) -> None:
        """Drops rows of a table with their state, so that they read as first values again. One worker may call it."""
        row_calls.delete(self._customer, key, row_ids)

    def scan_rows(self, key: Key) -> Iterator[tuple[Any, Any]]:
        """Yields every stored row once, as NumPy arrays of ids and rows of a few MiB. One worker may call it."""
        return row_calls.scan(self._customer, key)

    def set_initializer(
        self, key: Key, initializer: str, *, mean: float = 0.0, scale: float = 1.0, seed: int | None = None
    ) -> None:
        """Changes the first values of a table's rows that are not stored. One worker may call it."""
        options = row_calls.table_options(1, initializer, mean, scale, seed, evict=False)
        self._tracker.run(Loan(), abi.library().gw_set_initializer, self._customer.handle, one_key(key), options)

    def row_sparse_push(self, key: Keys, row_ids: Any, rows: Any, priority: int = 0) -> None:
        """Like push, for some rows of a 2-D key or a table. Only rows that some worker pushed change.

        Ids are integers of any shape and order. The rows of a repeated id are summed, and an empty push counts.
        """
        start, handle = abi.library().gw_row_sparse_push, self._member_handle()
        if not self._tracker.try_run(start, handle, key, row_ids, rows, priority):
            self._tracker.run(*self._push_rows(key, row_ids, rows, priority))

    def row_sparse_push_async(self, key: Keys, row_ids: Any, rows: Any, priority: int = 0) -> Handle[None]:
        start, handle = abi.library().gw_row_sparse_push, self._member_handle()
        request = self._tracker.try_start(start, handle, key, row_ids, rows, priority)
        return Handle(self, request or self._tracker.start(*self._push_rows(key, row_ids, rows, priority)), None)

    def row_sparse_pull(self, key: Keys, row_ids: Any, out: Any = None, priority: int = 0) -> Any:
        """Like pull, for some rows in the order asked. The result's shape is that of the ids, then the row's width."""
        start, handle = abi.library().gw_row_sparse_pull, self._customer.handle
        if out is None or not self._tracker.try_run(start, handle, key, row_ids, out, priority):
            call, out = self._pull_rows(key, row_ids, out, priority)
            self._tracker.run(*call)
        return out

    def row_sparse_pull_async(self, key: Keys, row_ids: Any, out: Any = None, priority: int = 0) -> Handle[Any]:
        start, handle = abi.library().gw_row_sparse_pull, self._customer.handle
        request = None if out is None else self._tracker.try_start(start, handle, key, row_ids, out, priority)
        if request is None:
            call, out = self._pull_rows(key, row_ids, out, priority)
            request = self._tracker.start(*call)
        return Handle(self, request, out)

    def allreduce(self, value: T, op: str = "sum", name: str | None = None, priority: int = 0) -> T:
        """Combines every member's `value` in place, and stores nothing. `op` is sum, mean, min, max or prod.

        Unnamed calls match by call order, and named ones by name.
        """
        start, handle, tracker = abi.library().gw_collective, self._member_handle(), self._tracker
        arguments = _allreduce_args(value, op, name, priority)
        if tracker.overlaps.outcomes or not tracker.try_run(start, handle, arguments):
            tracker.overlaps.admit(Use(_ALLREDUCE, name, (), (value,)))
            tracker.run(*self._allreduce(value, op, name, priority))
        return value

    def allreduce_async(self, value: T, op: str = "sum", name: str | None = None, priority: int = 0) -> Handle[T]:
        start, handle = abi.library().gw_collective, self._member_handle()
        use = Use(_ALLREDUCE, name, (), (value,))
        self._tracker.overlaps.admit(use)
        request = self._tracker.try_start(start, handle, _allreduce_args(value, op, name, priority))
        request = request or self._tracker.start(*self._allreduce(value, op, name, priority))
        self._tracker.overlaps.track(use, request)
        return Handle(self, request, value)

    def publish(self, named: Mapping[str, Any], /) -> int:
        """Makes these arrays the newest version for readers, and returns its number. One worker may call it."""
        return arrays.publish(self._customer, named)

    def barrier(self) -> None:
        """Completes this worker's earlier calls, waits for all members, and raises a failure that no wait has."""
        self._customer.barrier()

    def send_barrier(self) -> None:
        """Ends this worker's step, once the servers have its pushes. Keys that it did not push count it as zeros."""
        self._tracker.flush()
        abi.library().gw_send_barrier(self._member_handle())

    def _send_barrier_async(self) -> Handle[None]:
        """Calls that follow it belong to the next step, even before it is done."""
        return Handle(self, self._tracker.start(None, abi.library().gw_send_barrier, self._member_handle()), None)

    def fetch_barrier(self) -> None:
        """Completes this worker's earlier pulls, and raises a failure that no wait has."""
        self._customer.fetch_barrier()

    def set_optimizer(self, optimizer: optim.Optimizer | None, keys: Keys | None = None) -> None:
        """Has the servers apply `optimizer` from this worker's next push. Every worker makes the same calls.

        Without `keys` it covers every key, present and future. New settings keep the state; a new class resets it.
        """
        name, settings = (None, {}) if optimizer is None else optim.to_settings(optimizer)
        self._configure(abi.library().gw_set_optimizer, keys, name, tuple(settings.items()))

    def set_learning_rate(self, lr: float, keys: Keys | None = None) -> None:
        """Like set_optimizer, for the learning rate alone."""
        self._configure(abi.library().gw_set_learning_rate, keys, optim.to_number(lr, "the learning rate"))

    def get_optimizer(self, key: Key | None = None) -> optim.Optimizer | None:
        """The settings that this worker's next push of `key` will name. With no key, those of future keys."""
        found = json.loads(abi.library().gw_get_optimizer(self._customer.handle, None if key is None else one_key(key)))
        return None if found is None else optim.from_settings(found["class"], found["settings"])

    def optimizer_state(self, key: Key) -> dict[str, Any]:
        """A copy of the key's state on the servers, after the round of this worker's last push. One worker may call it.

        "class" is the optimizer that made it, or "", and "steps" counts its updates. "planes" maps torch.optim's
        names to NumPy arrays. For a 16-bit key they are float32, and "master" holds its weights.
        """
        return key_state.read(self._customer, key)

    def set_optimizer_state(self, key: Key, state: Mapping[str, Any], value: Any = None) -> None:
        """Replaces the key's state, and its value if one is given. One worker may call it."""
        key_state.write(self._customer, key, state, value)

    def set_gradient_compression(self, params: Mapping[str, Any] | None, keys: Keys | None = None) -> None:
        """Compresses from the next push, as in {"type": "topk", "k": 0.01}. Every worker makes the same calls.

        A string in `keys` also stands for the allreduce of that name. Without `keys` it covers every key, present and
        future, and every named sum or mean. None turns it off. New parameters keep residuals; a new codec drops them.
        """
        parameters = tuple(codec_settings.to_text(params).items())
        self._configure(abi.library().gw_set_gradient_compression, keys, parameters)

    def undo_push(self, keys: Keys) -> None:
        """Takes a skipped step's push out of the keys' residuals and momentum. Every worker calls it, after its pull.

        They become what they were before that push if it had the parameter "undo", and else zero.
        """
        self._configure(abi.library().gw_undo_push, keys)

    def residual_keys(self) -> dict[Key, tuple[int, ...]]:
        """The shapes of the keys and named allreduces that have been compressed, here or in a loaded checkpoint."""
        return codec_settings.residual_keys(self._customer)

    def residuals(self, key: Key) -> bytes:
        """This worker's residual and momentum for a key, and the servers' residual. One worker may call it."""
        return codec_settings.read_residuals(self._customer, key)

    def set_residuals(self, key: Key, data: bytes) -> None:
        """Restores what `residuals` gave, at the key's next push. Only the rank that read it takes the worker's part.

        Another rank keeps its own if they are from the same push, and else starts from zero.
        """
        codec_settings.write_residuals(self._customer, key, data)

    def save(self, directory: str | os.PathLike[str], *, incremental: bool = False) -> None:
        """Atomically writes values, settings, optimizer state and residuals. Every worker calls it.

        With `incremental` it writes only what has changed since this store's last save there.
        """
        library = abi.library()
        self._checkpoint(library.gw_save_incremental if incremental else library.gw_save, directory)

    def save_async(self, directory: str | os.PathLike[str], *, incremental: bool = False) -> Handle[None]:
        """Like save, but it returns once the servers hold a snapshot. Training goes on while they write it."""

        def start(store: int, path: bytes) -> None:
            self._tracker.launch(request, abi.library().gw_save_async, (store, path, incremental))

        request = Request(self._tracker, None, aside=True)
        self._checkpoint(start, directory)
        return Handle(self, request, None)

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Verifies a checkpoint, then restores it and creates missing keys. Every worker calls it."""
        self._checkpoint(abi.library().gw_load, directory)

    @overload
    def send_command(self, head: int, body: bytes = b"", server: None = None) -> list[bytes]: ...
    @overload
    def send_command(self, head: int, body: bytes = b"", *, server: int) -> bytes: ...
    @overload
    def send_command(self, head: int, body: bytes, server: int) -> bytes: ...

    def send_command(self, head: int, body: bytes = b"", server: int | None = None) -> bytes | list[bytes]:
        """Returns the replies of every dedicated server's command handler in rank order, or that of one."""
        head, body = abi.c_integer(head, "a command's head", abi.INT32), abi.command_bytes(body, "a command's body")
        target = abi.ALL_SERVERS if server is None else abi.c_integer(server, "server", range(2**31))
        library, handle = abi.library(), self._customer.handle
        self._tracker.flush()
        replies = library.gw_send_command(handle, target, head, body)
        return replies if server is None else replies[0]

    def num_dead_nodes(self, role: str | None = None) -> int:
        """How many nodes have been lost, in all or of one role. A store that has failed answers too."""
        if role is not None and not (isinstance(role, str) and role in abi.ROLES):
            raise ArgumentError(f"role must be None or one of {', '.join(abi.ROLES)}, not {role!r}")
        mask = sum(abi.ROLES.values()) if role is None else abi.ROLES[role]
        return abi.library().gw_num_dead_nodes(self._customer.handle, mask)

    def stats(self) -> dict[str, Any]:
        """The node's counters. "bytes_sent" and "bytes_received" count bytes however they travelled."""
        stats: dict[str, Any] = json.loads(abi.library().gw_stats(self._customer.handle))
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

    def _configure(self, function: Callable[..., None], keys: Keys | None, *arguments: object) -> None:
        self._tracker.flush()
        function(self._customer.handle, *arguments, None if keys is None else Batch(keys).keys)

    def _checkpoint(self, start: abi.Start, directory: str | os.PathLike[str]) -> None:
        if self._before_checkpoint is not None:
            self._before_checkpoint(self)
        self._tracker.flush()
        start(self._customer.handle, abi.c_path(directory))
        # As at any barrier, staged outputs of earlier calls must now be in place.
        self._tracker.sweep()

    def _push(self, key: Keys, value: Any, priority: int) -> _Call:
        batch = Batch(key)
        return batch.loan, abi.library().gw_push, self._member_handle(), *batch.values(value), c_priority(priority)

    def _pull(self, key: Keys, out: Any, priority: int) -> _Call:
        batch = Batch(key)
        return batch.loan, abi.library().gw_pull, self._customer.handle, *batch.outs(out), c_priority(priority)

    def _pushpull(self, key: Keys, value: Any, out: Any, priority: int) -> _Call:
        start, handle, batch = abi.library().gw_pushpull, self._member_handle(), Batch(key)
        return batch.loan, start, handle, *batch.values_and_outs(value, out), c_priority(priority)

    def _push_rows(self, key: Keys, row_ids: Any, rows: Any, priority: int) -> _Call:
        start, handle, batch = abi.library().gw_row_sparse_push, self._member_handle(), RowBatch(key)
        return batch.loan, start, handle, *batch.pushed(handle, row_ids, rows), c_priority(priority)

    def _pull_rows(self, key: Keys, row_ids: Any, out: Any, priority: int) -> tuple[_Call, Any]:
        start, handle, batch = abi.library().gw_row_sparse_pull, self._customer.handle, RowBatch(key)
        arguments, out = batch.pulled(handle, row_ids, out)
        return (batch.loan, start, handle, *arguments, c_priority(priority)), out

    def _allreduce(self, value: Any, op: str, name: str | None, priority: int) -> _Call:
        start, handle, loan = abi.library().gw_collective, self._member_handle(), Loan()
        try:
            view = loan.view(value, UPDATE)
        except ArgumentError as refusal:
            raise ArgumentError(f"the value of an allreduce {refusal}") from refusal.__cause__
        return loan, start, handle, _allreduce_args(view, op, name, c_priority(priority))


def _allreduce_args(value: Any, op: str, name: str | None, priority: int) -> abi.CollectiveArgs:
    if not isinstance(op, str) or op not in abi.OPS:
        raise ArgumentError(f"op must be one of {', '.join(abi.OPS)}, not {op!r}")
    values, encoded_name = [value], None if name is None else abi.c_string(name, "an allreduce's name")
    return _ALLREDUCE, values, values, abi.OPS[op], 0, priority, encoded_name
