"""Joining the job and leaving it: for good, or to come back with other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from gradwire._binding import customer
from gradwire._binding.options import make_options
from gradwire.errors import ArgumentError, Error
from gradwire.torch._common.session import ProcessSet, Session, current, is_initialized, set_current
from gradwire.torch._horovod import membership, timeline
from gradwire.torch._horovod.membership import Membership
from gradwire.torch._horovod.process_sets import register


class Follower(Protocol):
    def rejoin(self, *, after_failure: bool) -> None:
        """Moves to the present session, and forgets what was under way in the last."""


@dataclasses.dataclass
class _Job:
    """What lasts from init to shutdown, while sessions come and go."""

    settings: dict[str, Any]
    process_sets: list[ProcessSet]
    members: Membership | None
    optimizer_numbers: Iterator[int] | None = None
    followers: weakref.WeakSet[Follower] = dataclasses.field(default_factory=weakref.WeakSet)

    def enter(self, *, after_failure: bool = False) -> None:
        if self.members is None:
            session = Session(make_options(group_name="horovod", **self.settings))
        else:
            session = self.members.form()
        is_first = self.optimizer_numbers is None
        self.optimizer_numbers = session.optimizer_numbers = self.optimizer_numbers or session.optimizer_numbers
        set_current(session)
        size_varies = not is_first or self.members is not None
        for process_set in self.process_sets:
            # One whose ranks have gone waits until the job has grown again.
            if not size_varies or max(process_set.ranks or [0]) < session.size:
                register(process_set, may_be_everyone=size_varies)
        for follower in list(self.followers):
            follower.rejoin(after_failure=after_failure)


_job: _Job | None = None


def init(
    comm: Iterable[int] | None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    lazy: bool = True,
    **settings: Any,
) -> None:
    """Joins the job that the environment describes, or `settings`, which are gradwire.create's keywords.

    `comm` lists the ranks that take part, by default all. Calling it again does nothing. BytePS's `lazy` is ignored.
    """
    global _job
    if comm is not None and (ranks := ProcessSet(comm).ranks):
        settings["ranks"] = ranks
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    given: list[Any] = [] if is_dynamic else list(process_sets or ())
    if not all(isinstance(each, ProcessSet) for each in given):
        raise ArgumentError(f'process_sets must be a list of ProcessSet, or "dynamic", not {process_sets!r}')
    if is_initialized():
        # As in Horovod, new objects may stand for the sets that exist.
        numbers = {tuple(known.ranks or ()): number for number, (known, _) in current().sets.items()}
        for each in given:
            each.process_set_id = numbers.get(tuple(each.ranks))
        return
    shutdown()
    is_elastic = membership.is_requested(settings.pop("elastic", None))
    _job = _Job(settings, given, Membership(settings) if is_elastic else None)
    try:
        _job.enter()
        timeline.start_from_environment()
    except Error:
        with contextlib.suppress(Error):
            shutdown()
        raise


def shutdown() -> None:
    """Leaves the job. A normal exit does this by itself, and init may be called again."""
    global _job
    job, _job = _job, None
    with contextlib.ExitStack() as closing:
        closing.callback(timeline.close)
        if job is not None and job.members is not None:
            closing.callback(job.members.close)
        _leave()


def _leave() -> None:
    if not is_initialized():
        return
    job = current()
    with contextlib.ExitStack() as closing:
        for session in job.with_subsets():
            closing.callback(session.customer.close)
        for process_set, _ in job.sets.values():
            process_set.process_set_id = None
        for session in job.with_subsets():
            session.finish()


def suspend() -> None:
    """BytePS's call: leaves the job and closes every store, so that resume can join one of another size."""
    current()
    if members() is not None:
        raise ArgumentError("an elastic job changes its own size; use elastic.run in place of suspend and resume")
    _leave()
    customer.shutdown()


def resume(num_workers: int, num_servers: int, global_rank: int = -1) -> None:
    """Joins the job again after suspend. Optimizers carry on. As in BytePS, a worker is BYTEPS_LOCAL_SIZE ranks."""
    if _job is None or is_initialized():
        raise ArgumentError("resume must follow suspend; a new process calls init")
    each = os.environ.get("BYTEPS_LOCAL_SIZE", "").strip()
    _job.settings |= {"num_workers": num_workers * (int(each) if each.isdecimal() else 1), "num_servers": num_servers}
    if global_rank != -1:
        _job.settings["rank"] = global_rank
    _job.enter()


def members() -> Membership | None:
    """None unless the job is elastic."""
    return None if _job is None else _job.members


def follow(follower: Follower) -> None:
    assert _job is not None
    _job.followers.add(follower)


def number_optimizers(numbers: Iterator[int]) -> None:
    assert _job is not None
    _job.optimizer_numbers = current().optimizer_numbers = numbers


def reset(failure: Error | None) -> None:
    """Moves to an elastic job's next generation."""
    assert _job is not None
    if failure is not None and is_initialized():
        # Ranks that wait for this one must fail too, or they would never come to the roll call.
        for session in current().with_subsets():
            session.customer.abort(str(failure) or "its training function failed")
    with contextlib.suppress(Error):
        _leave()
    _job.enter(after_failure=failure is not None)


def _absent(verbose: bool = False) -> bool:
    """Scripts ask which libraries Horovod was built with. gradwire uses none of them."""
    return False


mpi_built = mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = _absent
nccl_built = ddl_built = ccl_built = cuda_built = rocm_built = _absent
