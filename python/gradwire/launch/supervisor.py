"""Starts a job, decides when it is over, and ends what is left of it."""

import os
import select
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire.launch import failure, reaper
from gradwire.launch.elastic import ElasticWorkers
from gradwire.launch.machine import Machine, Order
from gradwire.launch.output import Console
from gradwire.launch.plan import Role, Slot
from gradwire.launch.process import Process
from gradwire.launch.restarts import COUNT_VARIABLE, Restarts
from gradwire.launch.view import Monitor

# After a failure, peers get this long to notice it and end by themselves. With the reaper's grace period and the
# margin for killing, it must stay under the 10 s within which a failed job is promised to end.
_SETTLE_SECONDS = 2.5
_KILL_SECONDS = 2.0
# After the last copy of the command, our own servers and the command's helpers get this long to finish.
_LINGER_SECONDS = 2.0
_LAST_OUTPUT_SECONDS = 1.0
_CANNOT_RUN = (126, 127)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)


class Task(NamedTuple):
    slot: Slot
    machine: Machine
    order: Order
    # The job has succeeded once these have. The rest only serve them.
    awaited: bool


def supervise(plan: Callable[[str], Sequence[Task]], console: Console, prefix_stdout: bool, restarts: Restarts) -> int:
    """Runs the tasks that `plan` makes from a scratch folder. Returns an exit status, or minus a stopping signal."""
    with (
        reaper.signals_as_bytes(_STOP_SIGNALS) as signals,
        tempfile.TemporaryDirectory(prefix="gradwire-", ignore_cleanup_errors=True) as scratch,
    ):
        supervisor = _Supervisor(signals, console, prefix_stdout, restarts)
        try:
            supervisor.start(plan(scratch))
            supervisor.watch()
        finally:
            supervisor.stop()
    # Signals have their usual effect again, so a stalled reader cannot make the launcher deaf to them.
    supervisor.finish_output()
    if supervisor.interruption:
        return -supervisor.interruption
    return failure.report(supervisor.failed, console) if supervisor.failed else 0


class _Supervisor:
    def __init__(self, signals: int, console: Console, prefix_stdout: bool, restarts: Restarts) -> None:
        self.processes: dict[Process, Task] = {}
        self.failed: list[Process] = []
        """In order of exit. A process has not failed if it was told to stop, or if the job does without it."""
        self.interruption = 0
        self._signals, self._console, self._prefix_stdout, self._restarts = signals, console, prefix_stdout, restarts
        self._failed_at: dict[Process, float] = {}
        self._dismissed: set[Process] = set()
        self._monitor: Monitor | None = None
        self._workers: ElasticWorkers | None = None
        self._stopping = False

    def start(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._start(task)
        # Only a job with dedicated servers can be elastic.
        by_role = {task.slot.role: task for task in tasks}
        if Role.WORKER in by_role and (scheduler := by_role.get(Role.SCHEDULER)):
            self._monitor = Monitor(scheduler.machine, scheduler.order)
            self._workers = ElasticWorkers(
                list(self.processes), self._monitor, self._start_again, self._restarts, self._console
            )

    def watch(self) -> None:
        """Returns when the job has succeeded, failed or been interrupted."""
        while not (self.interruption or self._has_failed() or self._has_succeeded()):
            self._poll(self._next_deadline())
            if self._workers is not None and not self.interruption:
                self._workers.review(self.failed)
        deadline = self._settled_at() if self.failed else time.monotonic() + _LINGER_SECONDS
        if self._workers is not None and self.failed:
            self._workers.refund()
        elif self._workers is not None:
            self._dismissed.update(self._workers.needless())
        self._wait(lambda: self.interruption or self._all_gone(), deadline)

    def stop(self) -> None:
        self._stopping = True
        self._signal_all(signal.SIGINT if self.interruption == signal.SIGINT else signal.SIGTERM)
        if monitor := self._monitor:
            self._monitor = None
            monitor.close()
        # The wait is bounded since a process in the middle of a system call may take any time to die.
        self._wait(self._all_gone, time.monotonic() + reaper.GRACE_SECONDS + _KILL_SECONDS)
        unrunnable = any(process.error and process.status in _CANNOT_RUN for process in self.failed)
        self._restarts.futile = unrunnable or not self._all_gone()

    def finish_output(self) -> None:
        deadline = time.monotonic() + _LAST_OUTPUT_SECONDS
        for process in self.processes:
            for relay in (process.stdout, process.stderr):
                relay.finish(max(0, deadline - time.monotonic()) if self.interruption else None)

    def _all_gone(self) -> bool:
        return all(process.gone for process in self.processes)

    def _signal_all(self, number: int) -> None:
        for process in self.processes:
            process.stop(number)

    def _start(self, task: Task) -> Process:
        process = Process(task.slot, task.machine.start(task.order), self._console, self._prefix_stdout)
        self.processes[process] = task
        return process

    def _start_again(self, lost: Process) -> Process:
        self._dismissed.add(lost)
        reaper.allow_descriptors(len(self.processes) + 1)
        task = self.processes[lost]
        order = task.order.copy()
        order["variables"] = {**order["variables"], COUNT_VARIABLE: str(self._restarts.used)}
        order["reads_input"] = False
        return self._start(task._replace(order=order))

    def _has_succeeded(self) -> bool:
        spared = self._dismissed.union(self._workers.needless() if self._workers else ())
        return all(process.status == 0 or process in spared for process, task in self.processes.items() if task.awaited)

    def _has_failed(self) -> bool:
        if not self.failed:
            return False
        if self._workers is None or self._all_gone() or not all(map(self._workers.may_survive, self.failed)):
            return True
        # The time that peers get to notice is also the job's time to say that it is elastic, so asking costs none.
        return not self._workers.elastic and time.monotonic() >= self._settled_at()

    def _settled_at(self) -> float:
        return self._failed_at[self.failed[0]] + _SETTLE_SECONDS

    def _next_deadline(self) -> float | None:
        if self._workers is not None and self._workers.elastic:
            return self._workers.wakes_at()
        return self._settled_at() if self.failed else None

    def _wait(self, done: Callable[[], object], deadline: float) -> None:
        while not done() and time.monotonic() < deadline:
            self._poll(deadline)

    def _poll(self, deadline: float | None) -> None:
        live = {process.fileno(): process for process in self.processes if not process.gone}
        monitor = self._monitor if self._monitor and not self._monitor.ended else None
        poller = select.poll()
        for descriptor in (self._signals, *live, *([monitor.fileno()] if monitor else [])):
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000):
            if descriptor == self._signals:
                for number in os.read(self._signals, 4096):
                    self._on_signal(number)
            elif descriptor in live:
                self._on_update(live[descriptor])
            elif monitor:
                monitor.update()

    def _on_update(self, process: Process) -> None:
        process.update()
        if process.status and not (self._stopping or process in self._failed_at or process in self._dismissed):
            self._failed_at[process] = time.monotonic()
            self.failed.append(process)

    def _on_signal(self, number: int) -> None:
        if number not in _STOP_SIGNALS:
            return
        if self._stopping and self.interruption and number == signal.SIGINT:
            self._signal_all(signal.SIGKILL)
        self.interruption = self.interruption or number
