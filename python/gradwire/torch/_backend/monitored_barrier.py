"""A barrier that names the ranks that are late: each rank reports to rank 0, which answers once all have."""

from __future__ import annotations

import time
from collections.abc import Iterable

import torch

from gradwire import errors
from gradwire._binding import abi
from gradwire._binding.customer import Customer
from gradwire._binding.requests import Request
from gradwire.torch._backend import core_calls

_NAME = b"monitored_barrier"  # Never a tag's, which is a number.


def monitored_barrier(customer: Customer, member: core_calls.Member, seconds: float, name_all: bool) -> None:
    """A failure aborts the group, which tells the ranks that wait, and those that come late, why."""
    nothing = torch.empty(0, device="cpu")

    def start(call: core_calls.Call) -> Request:
        return customer.tracker.start(call[0], abi.library().gw_collective, customer.handle, call[1])

    peers = range(1, member.size) if member.rank == 0 else [0]
    report, answer = (
        (core_calls.receive, core_calls.send) if member.rank == 0 else (core_calls.send, core_calls.receive)
    )
    late = _late(((peer, start(report(nothing, peer, _NAME))) for peer in peers), seconds)
    if late:
        named = f"ranks {', '.join(map(str, late))}" if name_all and len(late) > 1 else f"rank {late[0]}"
        reason = f"{named} of the group failed to pass monitored_barrier in {seconds:g} s"
        customer.abort(reason)
        customer.tracker.take_failure()
        raise errors.TimeoutError(reason)
    for request in [start(answer(nothing, peer, _NAME)) for peer in peers]:
        request.wait()


def _late(reports: Iterable[tuple[int, Request]], seconds: float) -> list[int]:
    deadline, late = time.monotonic() + seconds, []
    for peer, request in list(reports):
        try:
            request.wait(max(0, deadline - time.monotonic()))
        except errors.TimeoutError:
            late.append(peer)
    return late
