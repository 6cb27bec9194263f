"""Decides which failures an elastic job survives, and replaces the workers that it loses."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from gradwire.launch import failure
from gradwire.launch.output import Console
from gradwire.launch.plan import Role
from gradwire.launch.process import Process
from gradwire.launch.restarts import Restarts
from gradwire.launch.view import Lookout, View

# A worker that the job has dropped may be just about to exit by itself, with a better explanation.
_DROPPED_SECONDS = 2.0


@dataclass
class _Seat:
    """A rank, and the process that holds it now."""

    process: Process
    arriving: bool = False
    """Whether that is a replacement that the job has not been seen to have."""
    accompanied: bool = True
    """Whether another worker was at work when this one last answered."""
    outlived: bool | None = None
    """Once it has failed, whether another worker was still at work then."""
    excused: bool = False
    kill_at: float | None = None
    killed: bool = False


class Crew:
    """The workers of a job with dedicated servers. It leaves every failure standing until the job proves elastic."""

    def __init__(
        self,
        processes: list[Process],
        lookout: Lookout,
        start_again: Callable[[Process], Process],
        restarts: Restarts,
        console: Console,
    ) -> None:
        self._seats = [_Seat(process) for process in processes if process.slot.role is Role.WORKER]
        self._scheduler = next(process for process in processes if process.slot.role is Role.SCHEDULER)
        self._lookout, self._start_again, self._restarts, self._console = lookout, start_again, restarts, console

    @property
    def elastic(self) -> bool:
        return self._lookout.view.elastic

    def review(self, failed: list[Process]) -> None:
        """Acts on all that is now known, and takes out of `failed` the processes that the job does without."""
        view = self._lookout.view
        for seat in self._seats:
            seat.arriving = seat.arriving and seat.process.slot.rank not in view.present
        for seat in self._seats:
            if seat.process.status is None:
                if seat.process.slot.rank in view.present and seat.process.slot.rank not in view.silent:
                    seat.accompanied = any(_at_work(other) for other in self._seats if other is not seat)
                self._end_if_dropped(seat, view)
            elif seat.process in failed:
                if seat.outlived is None:
                    seat.outlived = (seat.killed and seat.accompanied) or any(map(_at_work, self._seats))
                if view.elastic and self._settle(seat, view):
                    failed.remove(seat.process if seat.excused else self._replace(seat))

    def wakes_at(self) -> float | None:
        """When `review` has something to do even if nothing happens."""
        return min((seat.kill_at for seat in self._seats if seat.kill_at is not None and _at_work(seat)), default=None)

    def may_survive(self, process: Process) -> bool:
        """Whether this failure could yet be excused, if the job is elastic."""
        return any(seat.process is process and seat.outlived for seat in self._seats)

    def needless(self) -> list[Process]:
        """The workers that the job has succeeded without, if all the others have."""
        finished = self._some_finished()
        return [seat.process for seat in self._seats if seat.excused or (seat.arriving and finished)]

    def refund(self) -> None:
        """Replacements that were still starting when the whole job failed have cost nothing."""
        self._restarts.used -= sum(seat.arriving and seat.process.status is None for seat in self._seats)

    def _some_finished(self) -> bool:
        return any(seat.process.status == 0 for seat in self._seats)

    def _end_if_dropped(self, seat: _Seat, view: View) -> None:
        rank = seat.process.slot.rank
        # A job can drop a silent worker and finish between two looks.
        dropped = rank in view.lost or (rank in view.silent and self._scheduler.status == 0)
        if seat.killed or seat.arriving or not (view.elastic and dropped):
            seat.kill_at = None
        elif seat.kill_at is None:
            seat.kill_at = time.monotonic() + _DROPPED_SECONDS
        elif time.monotonic() >= seat.kill_at:
            self._console.say(f"killing {seat.process.slot}, which the job has dropped as frozen or cut off")
            seat.process.stop(signal.SIGKILL)
            seat.killed, seat.kill_at = True, None

    def _settle(self, seat: _Seat, view: View) -> bool:
        """Returns whether the job survives this failure. Unless the seat is then excused, it is to be refilled."""
        process = seat.process
        process.stop(signal.SIGKILL)
        others = [other for other in self._seats if other is not seat and _at_work(other)]
        if self._some_finished() and (self._scheduler.status == 0 or not others):
            return (seat.outlived or seat.arriving) and self._excuse(seat, "the job has finished without it")
        # Workers also fail when a server does, so the job itself must say that it has only lost this one.
        carries_on = any(other.process.slot.rank in view.present for other in others) and not view.broken
        if not (carries_on and process.gone and process.slot.rank not in view.present):
            return False
        if process.error:
            return self._excuse(seat, "the job goes on without it")
        return self._restarts.take() or self._excuse(seat, "no restarts are left, so the job goes on without it")

    def _excuse(self, seat: _Seat, consequence: str) -> bool:
        self._console.say(f"{seat.process.slot} {_ending(seat)}; {consequence}")
        seat.excused = True
        return True

    def _replace(self, seat: _Seat) -> Process:
        """Returns the process that had the seat."""
        lost = seat.process
        self._console.say(f"{lost.slot} {_ending(seat)}; replacing it ({self._restarts})")
        self._seats[self._seats.index(seat)] = _Seat(self._start_again(lost), arriving=True)
        return lost


def _ending(seat: _Seat) -> str:
    """The usual words for SIGKILL would blame a lack of memory."""
    return "was killed" if seat.killed else failure.ending(seat.process)


def _at_work(seat: _Seat) -> bool:
    return seat.process.status is None and not seat.arriving
