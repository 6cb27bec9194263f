"""Adds and removes Horovod's process sets. Each is a group of its own on the job's nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from gradwire._binding import abi
from gradwire.errors import ArgumentError, MismatchError
from gradwire.torch._common.collectives import gather
from gradwire.torch._common.session import ProcessSet, Session, current


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every rank calls it with the same ranks, whether or not it is one of them."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    register(added, may_be_everyone=False)
    return added


def register(added: ProcessSet, *, may_be_everyone: bool) -> None:
    """A set that was given to init becomes everyone if the job shrinks to it."""
    job, ranks = current(), added.ranks or []
    _agree(job, "add_process_set", ranks)
    if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= job.size:
        raise ArgumentError(f"a process set needs distinct ranks from 0 to {job.size - 1}, not {ranks}")
    if (len(ranks) == job.size and not may_be_everyone) or any(known.ranks == ranks for known, _ in job.sets.values()):
        raise ArgumentError(f"the process set {ranks} is a duplicate; use the one that exists")
    number, session = next(job.set_numbers), None
    if job.rank in ranks:
        members = job.options.ranks or range(job.size)
        session = Session(
            job.options._replace(
                parent=job.customer.handle,
                group_name=f"horovod set {number}".encode(),
                ranks=tuple(members[each] for each in ranks),
                timeout=abi.library().gw_get_timeout(job.customer.handle),
                **_FROM_PARENT,
            )
        )
    added.process_set_id = next(free for free in itertools.count(1) if free not in job.sets)
    job.sets[added.process_set_id] = added, session


_FROM_PARENT: dict[str, Any] = {
    "private_job": False,
    **dict.fromkeys(("rendezvous", "token")),
    **dict.fromkeys(("rank", "num_workers", "num_servers", "customer_id"), abi.UNSET),
}


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls it. Returns False for the global set, and for one that is not registered."""
    job, number = current(), process_set.process_set_id
    if number is None or number not in job.sets:
        return False
    _, session = job.sets[number]
    if session is not None:
        session.finish()
        session.customer.tracker.await_earlier()
    _agree(job, "remove_process_set", process_set.ranks or [])
    known, _ = job.sets.pop(number)
    known.process_set_id = process_set.process_set_id = None
    if session is not None:
        session.customer.close()
    return True


def _agree(job: Session, call: str, ranks: list[int]) -> None:
    joined, counts = gather(job, torch.tensor(ranks, dtype=torch.int64, device="cpu"), f"({call})").wait()
    for other, theirs in enumerate(joined.split_with_sizes(counts)):
        if theirs.tolist() != ranks:
            raise MismatchError(f"{call} has {ranks} here, but {theirs.tolist()} on rank {other}; pass the same ranks")
