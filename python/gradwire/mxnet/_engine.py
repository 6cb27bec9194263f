"""Runs gradwire's requests as operations of MXNet's engine, so that calls return at once and overlap.

An operation starts when the arrays that it names are ready, and holds them until its request completes.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray.sparse import BaseSparseNDArray, RowSparseNDArray

from gradwire._binding import abi
from gradwire._binding.completion import completions
from gradwire._binding.customer import program_failed
from gradwire._binding.memory import UPDATE, Loan, Region
from gradwire.errors import ArgumentError
from gradwire.mxnet import _native
from gradwire.mxnet._direct import Direct, Target
from gradwire.store import Handle, Store


def unsupported(what: str, instead: str) -> ArgumentError:
    return ArgumentError(f"{what} not supported yet by gradwire.mxnet; {instead}")


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class Operand:
    """An array that has been checked. One that is row_sparse, or on a GPU, goes through a dense copy in host memory."""

    __slots__ = ("array", "form", "host", "on_gpu", "sparse")

    def __init__(self, array: Any, what: str) -> None:
        if not isinstance(array, mx.nd.NDArray):
            raise ArgumentError(f"{what} is of type {type(array).__name__}; pass an MXNet NDArray")
        self.sparse = isinstance(array, BaseSparseNDArray)
        if self.sparse and not isinstance(array, RowSparseNDArray):
            raise ArgumentError(f"{what} is a csr array; convert it with tostype('default')")
        self.array = self.host = array
        shape, dtype, self.on_gpu = _native.describe(array)
        self.form = Form(shape, dtype)
        if dtype.names:
            raise unsupported(f"{what} is bfloat16, which is", "convert it to float32 or float16")

    def stage(self) -> None:
        if self.sparse:
            with mx.autograd.pause():
                self.host = self.array.as_in_context(mx.cpu()).tostype("default")
        elif self.on_gpu:
            self.host = self.array.copyto(mx.cpu_pinned())
        elif len(self.form.shape) > 1:
            _native.make_row_major(self.array)

    def view(self) -> Region:
        shape, dtype = self.form
        return Region(0 if 0 in shape else _native.address(self.host), dtype, shape)

    def assign(self, source: Any) -> None:
        """Queues a copy into the array."""
        out = self.array if self.sparse else self.array.as_nd_ndarray()
        with mx.autograd.pause():  # Gluon pulls a sparse parameter in the forward pass.
            with_stype(source, out.stype).copyto(out)


def with_stype(array: Any, stype: str) -> Any:
    return array if array.stype == stype else array.tostype(stype)


def new_turn() -> Any:
    """An array that stands for a key or a name. Operations that write it run in call order."""
    return mx.nd.empty(1, mx.cpu())


class _Operation(NamedTuple):
    lane: Lane
    begin: Callable[[], Handle[Any]]
    turns: Sequence[Any]
    # The engine orders arrays but does not own them.
    operands: Sequence[Operand]


class Lane:
    """One store's operations. A failure is thrown by the arrays that it spoiled, and raised by the next call."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._failures: list[tuple[BaseException, Sequence[Any]]] = []
        _lanes.add(self)

    def submit(
        self,
        begin: Callable[[], Handle[Any]],
        reads: Sequence[Operand],
        writes: Sequence[Operand],
        turns: Sequence[Any],
        priority: int,
    ) -> None:
        """`begin` starts the request on another thread, where it may take the operands' views.

        An operand that is both read and written belongs in `writes` alone.
        """
        operands = (*reads, *writes)
        for operand in operands:
            operand.stage()
        ticket = next(_tickets)
        _pushing.add(ticket)
        _pending[ticket] = _Operation(self, begin, turns, operands)
        _pusher.push(ticket, [one.host for one in reads], [*turns, *[one.host for one in writes]], priority)
        _pushing.remove(ticket)
        for operand in writes:
            if operand.host is not operand.array:
                operand.assign(operand.host)

    def submit_directly(self, target: Target, turn: Any, value: Any, out: Any, priority: int, ids: Any = None) -> bool:
        """Like submit, for one key's arrays as they are. Returns False, having done nothing, if they need more."""
        return _direct.submit(self.store._customer.handle, target, (self, turn), value, out, ids, priority)

    def admit(self, priority: int = 0) -> int:
        """Raises what should stop a call before it changes anything. Returns the priority as an int."""
        abi.library()
        self.store._customer.handle  # noqa: B018 (raises once closed)
        if self._failures:
            failures, self._failures = self._failures, []
            for _, turns in failures:
                for turn in turns:
                    # The engine skips every operation on an array until its exception has been thrown.
                    with contextlib.suppress(mx.MXNetError):
                        turn.wait_to_read()
            self.store._tracker.take_failure()  # Or the next barrier would report them again.
            raise copy.copy(failures[0][0])
        return abi.c_priority(priority)

    def flush(self) -> None:
        """Waits for every operation so far."""
        self.admit()
        try:
            _drain()
        finally:
            self.admit()

    def record(self, failure: BaseException, turns: Sequence[Any]) -> None:
        self._failures.append((failure, turns))


def broadcast_async(store: Store, operand: Operand, root: int, name: str) -> Handle[None]:
    """For an operation that overwrites an array with the root's."""
    loan = Loan()
    out = [loan.view(operand.view(), UPDATE)]
    source = out if store.rank == root else ()
    arguments = abi.collective_args(abi.Kind.BROADCAST, source, out, root=root, name=name.encode())
    start = abi.library().gw_collective
    return Handle(store, store._tracker.start(loan, start, store._customer.handle, arguments), None)


def _start(ticket: int, completion: _native.Completion) -> None:
    try:
        request = _pending[ticket].begin()._request
    except BaseException as failure:
        _finish(ticket, completion, failure.with_traceback(None))
    else:
        completions.watch(request, lambda: _finish(ticket, completion, request.error))


def _finish(ticket: int, completion: _native.Completion, failure: BaseException | None) -> None:
    operation = _pending.pop(ticket)
    if failure is None:
        completion(None)
    else:
        _fail((operation.lane, *operation.turns), failure, completion)


def _fail(owner: tuple[Any, ...], failure: BaseException, completion: _native.Completion) -> None:
    lane, *turns = owner
    lane.record(failure, turns)
    completion(f"gradwire.{type(failure).__name__}: {failure}")


def _drain() -> None:
    pushed = [ticket for ticket in list(_pending) if ticket not in _pushing]
    try:
        mx.nd.waitall()
    finally:
        # The engine never starts an operation whose input has failed.
        for ticket in pushed:
            _pending.pop(ticket, None)


def _drain_quietly() -> None:
    if _lanes and abi.in_use():
        with contextlib.suppress(mx.MXNetError):
            _drain()


# Registered after the hooks of MXNet and of gradwire, so it runs before them, while operations can still complete.
@atexit.register
def _finish_at_exit() -> None:
    if abi.in_use() and program_failed():
        for lane in list(_lanes):
            lane.store._customer.abort("its program failed")
    _drain_quietly()


_tickets = itertools.count(1)
_pending: dict[int, _Operation] = {}
# Pending, but perhaps not yet known to the engine.
_pushing: set[int] = set()
_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
_pusher = _native.Pusher(_start)
_direct = Direct(_fail)

# MXNet's own fork handler waits for the engine while it holds the GIL, which our operations need.
os.register_at_fork(before=_drain_quietly)
