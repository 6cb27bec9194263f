"""The job that Horovod's and BytePS's calls share, from init to shutdown."""

from __future__ import annotations

import atexit
import collections
import hashlib
import itertools
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from gradwire._binding import abi, host_info
from gradwire._binding.abi import Kind, View
from gradwire._binding.completion import completions
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, UPDATE, WRITE, Loan
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError
from gradwire.torch._common.group_customer import Group


class ProcessSet:
    """Some of the ranks. Calls can take it once it has been passed to init or add_process_set."""

    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else None
        if ranks is None or not all(isinstance(each, numbers.Integral) for each in ranks):
            raise ArgumentError(f"a process set takes a list of ranks, not {ranks_or_comm!r}; gradwire uses no MPI")
        self.ranks = sorted(map(int, ranks))

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's position in the set."""
        return None if self.process_set_id is None else current(self).rank

    def included(self) -> bool:
        return rank() in (self.ranks or ())

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"


class _EveryRank(ProcessSet):
    """Stored pickles name this class, so it has no state, and any instance stands for the global set."""

    process_set_id = 0

    def __init__(self) -> None:
        pass

    @property
    def ranks(self) -> list[int]:  # type: ignore[override]
        return list(range(size())) if is_initialized() else []

    def size(self) -> int:
        return size()

    def included(self) -> bool:
        return True


global_process_set = _EveryRank()


class Channel:
    """Starts collectives of tensors among one customer's members."""

    def __init__(self, customer: Customer) -> None:
        library = abi.library()
        self.customer = customer
        self.rank = library.gw_rank(self.customer.handle)
        self.size = library.gw_num_workers(self.customer.handle)

    def start(
        self,
        kind: Kind,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        name: str | None,
        *,
        op: int = 0,
        root: int = 0,
        priority: int = 0,
    ) -> Request:
        """Starts a collective. It is in place if `outputs` is `inputs`."""
        start, loan = abi.library().gw_collective, Loan()

        def lend(tensors: Sequence[torch.Tensor], access: int) -> list[View]:
            try:
                return [loan.view_tensor(_as_real(tensor), access) for tensor in tensors]
            except ArgumentError as refusal:
                called = "" if name is None else f" {name!r}"
                raise ArgumentError(f"the tensor of {kind.name.lower()}{called} {refusal}") from None

        encoded = None if name is None else abi.c_string(name, "a tensor's name")
        priority = abi.c_priority(priority)
        tracker, handle = self.customer.tracker, self.customer.handle
        arguments = abi.collective_args(kind, inputs, outputs, op, root, priority, encoded)
        if (request := tracker.try_start(start, handle, arguments)) is not None:
            return request
        sources = lend(inputs, UPDATE if outputs is inputs else READ)
        targets = sources if outputs is inputs else lend(outputs, WRITE)
        arguments = abi.collective_args(kind, sources, targets, op, root, priority, encoded)
        return tracker.start(loan, start, handle, arguments)


class Session(Channel):
    """The job's ranks, or those of a process set."""

    # Told of every session's calls while a timeline runs.
    observer: ClassVar[Callable[[Kind, str | None, Request], None] | None] = None

    def __init__(self, options: abi.Options, on_open: Callable[[str], None] | None = None) -> None:
        self.options = options
        self.group = Group(options, on_open)
        super().__init__(self.group)
        # Each process set by its ID, with its session if this rank is in it.
        self.sets: dict[int, tuple[ProcessSet, Session | None]] = {}
        self.set_numbers = itertools.count()
        # Those that the program has started, in all and by its last join.
        self.calls = 0
        self.calls_at_join = 0
        self.optimizer_numbers: Iterator[int] = itertools.count()
        # Optimizers whose step returned early. Peers need their exchanges, which leaving would cancel.
        self.unfinished: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()

        # Asking the ranks where they are works under any launcher, and under none.
        here = int.from_bytes(hashlib.sha256(host_info.identity().encode()).digest()[:7], "big")
        table = torch.empty(self.size, dtype=torch.int64, device="cpu")
        self.start(Kind.ALLGATHER, [torch.tensor(here, device="cpu")], table.unbind(), "hosts").wait()
        hosts = table.tolist()
        local_ranks = [hosts[:other].count(host) for other, host in enumerate(hosts)]
        self.local_rank, self.local_size = local_ranks[self.rank], hosts.count(here)
        self.cross_rank = local_ranks[: self.rank].count(self.local_rank)
        self.cross_size = local_ranks.count(self.local_rank)
        self.is_homogeneous = len(set(collections.Counter(hosts).values())) == 1

    def start(
        self,
        kind: Kind,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        name: str | None,
        *,
        op: int = 0,
        root: int = 0,
        priority: int = 0,
    ) -> Request:
        request = super().start(kind, inputs, outputs, name, op=op, root=root, priority=priority)
        if not completions.on_own_thread():
            self.calls += 1
        if Session.observer is not None:
            Session.observer(kind, name, request)
        return request

    def with_subsets(self) -> list[Session]:
        return [self, *(session for _, session in self.sets.values() if session is not None)]

    def finish(self) -> None:
        for optimizer, wait in list(self.unfinished.items()):
            wait(optimizer)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


_session: Session | None = None


def current(process_set: object = global_process_set) -> Session:
    if _session is None or not is_initialized():
        raise ArgumentError("gradwire.torch has not been initialized; call its init() first")
    if isinstance(process_set, _EveryRank):
        return _session
    if not isinstance(process_set, ProcessSet):
        raise ArgumentError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    known, session = _session.sets.get(process_set.process_set_id or 0, (None, None))
    if known is None or known.ranks != process_set.ranks:
        raise ArgumentError(f"{process_set} is not registered; pass it to init or add_process_set on every rank")
    if session is None:
        raise ArgumentError(f"rank {_session.rank} is not a member of {process_set}; check included() first")
    return session


def set_current(session: Session) -> None:
    global _session
    _session = session


def is_initialized() -> bool:
    return _session is not None and not _session.customer.closed


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def local_rank() -> int:
    """This process's position among the workers on its host."""
    return current().local_rank


def local_size() -> int:
    return current().local_size


def cross_rank() -> int:
    """This process's position among those with its local rank."""
    return current().cross_rank


def cross_size() -> int:
    return current().cross_size


def is_homogeneous() -> bool:
    """Whether every host has equally many ranks."""
    return current().is_homogeneous


@atexit.register
def _finish_at_exit() -> None:
    if abi.in_use() and is_initialized() and not hasattr(sys, "last_value"):
        for session in current().with_subsets():
            session.finish()
