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
from gradwire.launch.view import Monitor, View

# A process that the job has dropped may be just about to exit by itself, with a better explanation.
DROPPED_SECONDS = 2.0


@dataclass
class _Worker:
    """A rank, and the process that holds it now."""

    process: Process
    arriving: bool = False
    """Whether that is a newcomer that the job has not been seen to have."""
    used_restart: bool = False
    accompanied: bool = True
    """Whether another worker was at work when this one last answered."""
    outlived: bool | None = None
    """Once it has failed, whether another worker was still at work then."""
    excused: bool = False
    kill_at: float | None = None
    killed: bool = False


class ElasticWorkers:
    """It leaves every failure standing until the job proves elastic. `added` workers join a job that is running."""

    def __init__(
        self,
        processes: list[Process],
        monitor: Monitor,
        start_again: Callable[[Process], Process],
        restarts: Restarts,
        console: Console,
        added: bool,
    ) -> None:
        self._workers = [_Worker(process, arriving=added) for process in processes if process.slot.role is Role.WORKER]
        self._scheduler = next((process for process in processes if process.slot.role is Role.SCHEDULER), None)
        self._monitor, self._start_again, self._restarts, self._console = monitor, start_again, restarts, console

    def any_at_work(self) -> bool:
        return any(map(_at_work, self._workers))

    def review(self, failed: list[Process]) -> None:
        """Acts on all that is now known, and takes out of `failed` the processes that the job does without."""
        view = self._monitor.view
        for worker in self._workers:
            worker.arriving = worker.arriving and worker.process.slot.rank not in view.present
        for worker in self._workers:
            if worker.process.status is None:
                if worker.process.slot.rank in view.present and worker.process.slot.rank not in view.silent:
                    worker.accompanied = any(_at_work(other) for other in self._workers if other is not worker)
                self._end_if_dropped(worker, view)
            elif worker.process in failed and not worker.process.essential:
                if worker.outlived is None:
                    worker.outlived = (worker.killed and worker.accompanied) or self.any_at_work()
                if view.elastic and self._settle(worker, view):
                    failed.remove(worker.process if worker.excused else self._replace(worker))

    def wakes_at(self) -> float | None:
        """When `review` has something to do even if nothing happens."""
        return min(
            (worker.kill_at for worker in self._workers if worker.kill_at and worker.process.status is None),
            default=None,
        )

    def may_survive(self, process: Process) -> bool:
        """Whether this failure could yet be excused, if the job is elastic."""
        return any(worker.process is process and worker.outlived for worker in self._workers)

    def needless(self) -> list[Process]:
        """The workers that the job has succeeded without, if all the others have."""
        finished = self._some_finished()
        spare = [worker.process for worker in self._workers if worker.excused or (worker.arriving and finished)]
        return [process for process in spare if not process.essential]

    def refund(self) -> None:
        """Replacements that were still starting when the whole job failed have cost nothing."""
        starting = [worker for worker in self._workers if worker.arriving and worker.process.status is None]
        self._restarts.used -= sum(worker.used_restart for worker in starting)

    def _some_finished(self) -> bool:
        return any(worker.process.status == 0 for worker in self._workers)

    def _finished_without(self, worker: _Worker) -> bool:
        """The scheduler's exit says so. Where there is none, or it was lost, the other workers' exits must."""
        if self._scheduler is not None and not self._scheduler.status:
            return self._scheduler.status == 0
        return self._some_finished() and not any(_at_work(other) for other in self._workers if other is not worker)

    def _end_if_dropped(self, worker: _Worker, view: View) -> None:
        rank = worker.process.slot.rank
        # A job can drop a worker and finish between two looks. One that is not frozen says so itself.
        unseen = (rank in view.silent or worker.process.dropped) and self._finished_without(worker)
        dropped = (rank in view.lost or unseen) and (worker.process.dropped or not worker.arriving)
        if worker.killed or not (view.elastic and dropped):
            worker.kill_at = None
        elif worker.kill_at is None:
            worker.kill_at = time.monotonic() + DROPPED_SECONDS
        elif time.monotonic() >= worker.kill_at:
            self._console.say(f"killing {worker.process.slot}, which the job has dropped as frozen, hung or cut off")
            worker.process.stop(signal.SIGKILL)
            worker.killed, worker.kill_at = True, None

    def _settle(self, worker: _Worker, view: View) -> bool:
        """Returns whether the job survives this failure. Unless the worker is then excused, it is to be replaced."""
        process = worker.process
        process.stop(signal.SIGKILL)
        others = [other for other in self._workers if other is not worker and _at_work(other)]
        if self._some_finished() and (self._finished_without(worker) or not others):
            return (worker.outlived or worker.arriving) and self._excuse(worker, "the job has finished without it")
        # Workers also fail when a server does, so the job itself must say that it has only lost this one.
        carries_on = any(other.process.slot.rank in view.present for other in others) and not view.broken
        if not (carries_on and process.gone and process.slot.rank not in view.present):
            return False
        if process.error:
            return self._excuse(worker, "the job goes on without it")
        return self._restarts.take() or self._excuse(worker, "no restarts are left, so the job goes on without it")

    def _excuse(self, worker: _Worker, consequence: str) -> bool:
        self._console.say(f"{worker.process.slot} {_ending(worker)}; {consequence}")
        worker.excused = True
        return True

    def _replace(self, worker: _Worker) -> Process:
        """Returns the process that was replaced."""
        lost = worker.process
        self._console.say(f"{lost.slot} {_ending(worker)}; replacing it ({self._restarts})")
        self._workers[self._workers.index(worker)] = _Worker(self._start_again(lost), arriving=True, used_restart=True)
        return lost


def _ending(worker: _Worker) -> str:
    """The usual words for SIGKILL would blame a lack of memory."""
    return "was killed" if worker.killed else failure.ending(worker.process)


def _at_work(worker: _Worker) -> bool:
    return worker.process.status is None and not worker.arriving
