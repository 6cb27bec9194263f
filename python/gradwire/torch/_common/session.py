"""The job that Horovod's and BytePS's calls share, from init to shutdown."""

from __future__ import annotations

import atexit
import hashlib
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire._binding import abi, host_info
from gradwire._binding.abi import Kind, View
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, UPDATE, WRITE, Loan
from gradwire._binding.options import make_options
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError
from gradwire.torch._common.group_customer import Group


class _EveryRank:
    """Horovod's global process set, which is the only one here."""

    def rank(self) -> int:
        return rank()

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
    def __init__(self, options: abi.Options) -> None:
        self.group = Group(options)
        super().__init__(self.group)
        self.optimizer_numbers = itertools.count()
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

    def finish(self) -> None:
        for optimizer, wait in list(self.unfinished.items()):
            wait(optimizer)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


_session: Session | None = None


def current(process_set: object = global_process_set) -> Session:
    if process_set is not global_process_set:
        raise NotImplementedError("gradwire does not support process sets; use torch.distributed.new_group")
    if _session is None or not is_initialized():
        raise ArgumentError("gradwire.torch has not been initialized; call its init() first")
    return _session


def init(comm: object = None, process_sets: object = None, *, lazy: bool = True, **settings: Any) -> None:
    """Joins the job that the environment describes, or `settings`, which are gradwire.create's keywords.

    Calling it again does nothing. BytePS's `lazy` is accepted and ignored.
    """
    global _session
    if comm is not None or process_sets:
        raise NotImplementedError("gradwire does not support init's comm or process_sets; for a subset, pass ranks=")
    if os.environ.get("HOROVOD_ELASTIC", "0") not in ("", "0"):
        raise NotImplementedError(
            "gradwire does not support HOROVOD_ELASTIC; start a job of fixed size, or use gradwire.torch.ElasticJob"
        )
    if not is_initialized():
        _session = Session(make_options(group_name="horovod", **settings))


def shutdown() -> None:
    """Leaves the job. A normal exit does this by itself, and init may be called again."""
    if is_initialized():
        session = current()
        try:
            session.finish()
        finally:
            session.customer.close()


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


@atexit.register
def _finish_at_exit() -> None:
    if abi.in_use() and is_initialized() and not hasattr(sys, "last_value"):
        current().finish()
