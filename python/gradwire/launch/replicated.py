"""Replaces the servers and the scheduler that a replicated job loses. That uses none of the job's restarts."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gradwire.launch import failure
from gradwire.launch.elastic import DROPPED_SECONDS
from gradwire.launch.output import Console
from gradwire.launch.plan import Role
from gradwire.launch.process import Process
from gradwire.launch.view import Monitor

# A role is given up after this many replacements in a row that each ended this soon.
_MOST_BRIEF_LIVES, _BRIEF_SECONDS = 3, 10.0
# A scheduler that exits by itself usually reports the job's failure, which the workers then show within this time.
_VERDICT_SECONDS = 2.5
# A job that fails this soon after losing a role may have failed because of that.
_SUSPECT_SECONDS = 10.0


@dataclass
class _Seat:
    """A server's rank or the scheduler, and the process that holds it now."""

    process: Process
    arriving: bool = False
    """Whether that is a replacement that the job has not been seen to have. A scheduler never is seen."""
    brief_lives: int = 0
    started_at: float = field(default_factory=time.monotonic)
    due_at: float | None = None
    """When to kill a server that was dropped, or to replace a scheduler."""
    killed: bool = False
    drained: bool = False
    """Whether it left before the job ended, so that its status says nothing of that."""


class ReplicatedRoles:
    """It leaves every failure standing until the job proves replicated."""

    def __init__(
        self, processes: list[Process], monitor: Monitor, start_again: Callable[[Process], Process], console: Console
    ) -> None:
        self._seats = [_Seat(process) for process in processes if process.slot.role is not Role.WORKER]
        self._monitor, self._start_again, self._console = monitor, start_again, console
        self._lost_at: dict[Process, float] = {}

    def review(self, failed: list[Process]) -> None:
        """Call it while a worker is at work. It takes out of `failed` the processes that the job does without."""
        view = self._monitor.view
        for index, seat in enumerate(self._seats if view.replicated else ()):
            process = seat.process
            if process.slot.role is Role.SERVER and process.slot.rank in view.drained_servers:
                seat.drained = True
            if process.status is None and process.slot.role is Role.SERVER:
                seat.arriving = seat.arriving and process.slot.rank not in view.servers
                self._end_if_dropped(seat, process.slot.rank in view.lost_servers)
            elif process in failed and self._goes_on_without(seat):
                failed.remove(process)
                self._lost_at[process] = time.monotonic()
                self._seats[index] = self._replace(seat)

    def wakes_at(self) -> float | None:
        """When `review` has something to do even if nothing happens."""
        now = time.monotonic()
        return min((seat.due_at for seat in self._seats if seat.due_at and seat.due_at > now), default=None)

    def needless(self) -> list[Process]:
        """The processes whose status says nothing of the job, once its workers have succeeded."""
        if not self._monitor.view.replicated:
            return []
        # Any one role knows the job's outcome.
        confirmed = any(seat.process.status == 0 and not seat.drained for seat in self._seats)
        return [*self._lost_at, *(seat.process for seat in self._seats if _is_needless(seat, confirmed))]

    def suspects(self) -> list[Process]:
        """The losses that a job which has just failed may not have survived after all."""
        return [process for process, at in self._lost_at.items() if at > time.monotonic() - _SUSPECT_SECONDS]

    def _end_if_dropped(self, seat: _Seat, dropped: bool) -> None:
        if seat.killed or seat.arriving or not dropped:
            seat.due_at = None
        elif seat.due_at is None:
            seat.due_at = time.monotonic() + DROPPED_SECONDS
        elif time.monotonic() >= seat.due_at:
            self._console.say(f"killing {seat.process.slot}, which the job has dropped as frozen or cut off")
            seat.process.stop(signal.SIGKILL)
            seat.killed = True

    def _goes_on_without(self, seat: _Seat) -> bool:
        process = seat.process
        process.stop(signal.SIGKILL)
        if process.slot.role is Role.SERVER:
            return process.gone and process.slot.rank not in self._monitor.view.servers
        # Without its scheduler the job may be out of the monitor's reach, so it cannot be asked.
        seat.due_at = seat.due_at or time.monotonic() + (0 if _was_lost(process) else _VERDICT_SECONDS)
        return process.gone and time.monotonic() >= seat.due_at

    def _replace(self, seat: _Seat) -> _Seat:
        lost = seat.process
        what = f"{lost.slot} {'was killed' if seat.killed else failure.ending(lost)}"
        brief = seat.brief_lives + 1 if time.monotonic() < seat.started_at + _BRIEF_SECONDS else 0
        if lost.host_lost and lost.slot.role is Role.SCHEDULER:
            self._console.say(f"{what}; the job goes on without it")
        elif brief > _MOST_BRIEF_LIVES:
            self._console.say(f"{what}; it keeps failing, so the job goes on without it")
        else:
            successor = self._start_again(lost)
            self._console.say(f"{what}; replacing it" + (f" on {successor.slot.host.name}" if lost.host_lost else ""))
            return _Seat(successor, arriving=True, brief_lives=brief)
        return seat


def _was_lost(process: Process) -> bool:
    """True if its end was no verdict of its own."""
    return process.host_lost or (process.status or 0) < 0


def _is_needless(seat: _Seat, confirmed: bool) -> bool:
    process = seat.process
    # Nothing tells the launcher of a scheduler that is frozen.
    unwatched = process.status is None and process.slot.role is Role.SCHEDULER
    return seat.arriving or _was_lost(process) or (confirmed and (unwatched or bool(process.status)))
