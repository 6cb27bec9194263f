"""Starts a job, decides when it is over, and ends what is left of it."""

import collections
import dataclasses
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
from gradwire.launch.replicated import ReplicatedRoles
from gradwire.launch.restarts import COUNT_VARIABLE, Restarts
from gradwire.launch.view import Monitor, View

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


class _Recovery(NamedTuple):
    """What keeps a job going that may survive the loss of a process."""

    monitor: Monitor
    workers: ElasticWorkers
    roles: ReplicatedRoles


def supervise(
    plan: Callable[[str], Sequence[Task]],
    console: Console,
    prefix_stdout: bool,
    restarts: Restarts,
    *,
    may_recover: bool = False,
    added: bool = False,
) -> int:
    """Runs the tasks that `plan` makes from a scratch folder. Returns an exit status, or minus a stopping signal.

    With `may_recover`, it asks the job which losses it survives. `added` tasks join a job that is running.
    """
    with (
        reaper.signals_as_bytes(_STOP_SIGNALS) as signals,
        tempfile.TemporaryDirectory(prefix="gradwire-", ignore_cleanup_errors=True) as scratch,
    ):
        supervisor = _Supervisor(signals, console, prefix_stdout, restarts)
        try:
            supervisor.start(plan(scratch))
            if may_recover:
                supervisor.start_recovery(added)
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
        self._recovery: _Recovery | None = None
        self._stopping = False

    def start(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._start(task)

    def start_recovery(self, added: bool) -> None:
        processes = list(self.processes)
        first = self.processes[processes[0]]
        monitor = Monitor(first.machine, first.order)
        self._recovery = _Recovery(
            monitor,
            ElasticWorkers(processes, monitor, self._start_again, self._restarts, self._console, added),
            ReplicatedRoles(processes, monitor, self._start_again, self._console),
        )

    def watch(self) -> None:
        """Returns when the job has succeeded, failed or been interrupted."""
        while not (self.interruption or self._has_failed() or self._has_succeeded()):
            self._poll(self._next_deadline())
            if self._recovery and not self.interruption:
                self._review(self._recovery)
        if self.interruption:
            return
        if self._has_succeeded():
            self._linger()
        else:
            self._settle()

    def stop(self) -> None:
        self._stopping = True
        if not (self.failed or self.interruption):
            # Our own roles end in any order, and the later would report the loss of the earlier.
            for process, task in self.processes.items():
                process.stderr.muted = not (task.awaited or process.gone)
        number = signal.SIGINT if self.interruption == signal.SIGINT else signal.SIGTERM
        for process, task in self.processes.items():
            # TERM would make our own server hand its state over, which nobody needs now.
            hands_over = task.slot.role is Role.SERVER and not task.awaited and number == signal.SIGTERM
            process.stop(signal.SIGKILL if hands_over else number)
        if recovery := self._recovery:
            self._recovery = None
            recovery.monitor.close()
        # The wait is bounded since a process in the middle of a system call may take any time to die.
        self._wait(self._all_gone, time.monotonic() + reaper.GRACE_SECONDS + _KILL_SECONDS)
        unrunnable = any(process.error and process.status in _CANNOT_RUN for process in self.failed)
        self._restarts.futile = unrunnable or not self._all_gone()

    def finish_output(self) -> None:
        deadline = time.monotonic() + _LAST_OUTPUT_SECONDS
        for process in self.processes:
            for relay in (process.stdout, process.stderr):
                relay.finish(max(0, deadline - time.monotonic()) if self.interruption else None)

    def _review(self, recovery: _Recovery) -> None:
        recovery.workers.review(self.failed)
        if recovery.workers.any_at_work():
            recovery.roles.review(self.failed)
        if recovery.monitor.ended:
            untried = (task for task in self._running() if task.machine not in recovery.monitor.machines)
            if task := next(untried, None):
                recovery.monitor.move(task.machine, task.order)

    def _linger(self) -> None:
        if self._recovery:
            self._dismissed.update(self._recovery.workers.needless())
        self._wait(lambda: self.interruption or self._all_gone(), time.monotonic() + _LINGER_SECONDS)
        if self._recovery:
            needless = self._recovery.roles.needless()
            self.failed[:] = [process for process in self.failed if process not in needless]

    def _settle(self) -> None:
        if self._recovery:
            self._recovery.workers.refund()
        self._wait(lambda: self.interruption or self._all_gone(), self._settled_at())
        if self._recovery:
            self.failed += self._recovery.roles.suspects()

    def _running(self) -> list[Task]:
        lost_hosts = {process.slot.host for process in self.processes if process.host_lost}
        tasks = [task for process, task in self.processes.items() if process.status is None]
        return [task for task in tasks if task.slot.host not in lost_hosts]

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
        order["reads_input"] = False
        if task.slot.role is Role.WORKER:
            order["variables"] = {**order["variables"], COUNT_VARIABLE: str(self._restarts.used)}
        elif task.slot.role is Role.SERVER:
            order["variables"] = {**order["variables"], "GRADWIRE_JOIN": "1"}
        if lost.host_lost and (running := self._running()):
            servers = collections.Counter(other.slot.host for other in running if other.slot.role is Role.SERVER)
            neighbor = min(running, key=lambda other: servers[other.slot.host])
            order["defaults"] = neighbor.order["defaults"]
            task = task._replace(slot=dataclasses.replace(task.slot, host=neighbor.slot.host), machine=neighbor.machine)
        return self._start(task._replace(order=order))

    def _has_succeeded(self) -> bool:
        spared = set(self._dismissed)
        if self._recovery:
            spared.update(self._recovery.workers.needless(), self._recovery.roles.needless())
        return all(process.status == 0 or process in spared for process, task in self.processes.items() if task.awaited)

    def _has_failed(self) -> bool:
        if not self.failed:
            return False
        if self._recovery is None or self._all_gone():
            return True
        workers = self._recovery.workers
        for process in self.failed:
            if not (workers.may_survive(process) if process.slot.role is Role.WORKER else workers.any_at_work()):
                return True
        # The time that peers get to notice is also the job's time to say what it survives, so asking costs none.
        return self._awaits_word() and time.monotonic() >= self._settled_at()

    def _awaits_word(self) -> bool:
        """Whether something has failed that the job has not said it can do without."""
        view = self._recovery.monitor.view if self._recovery else View()
        return not all(view.elastic if each.slot.role is Role.WORKER else view.replicated for each in self.failed)

    def _settled_at(self) -> float:
        return self._failed_at[self.failed[0]] + _SETTLE_SECONDS

    def _next_deadline(self) -> float | None:
        times = [self._settled_at() if self._awaits_word() else None]
        if self._recovery:
            times += [self._recovery.workers.wakes_at(), self._recovery.roles.wakes_at()]
        return min(filter(None, times), default=None)

    def _wait(self, done: Callable[[], object], deadline: float) -> None:
        while not done() and time.monotonic() < deadline:
            self._poll(deadline)

    def _poll(self, deadline: float | None) -> None:
        live = {process.fileno(): process for process in self.processes if not process.gone}
        monitor = self._recovery.monitor if self._recovery and not self._recovery.monitor.ended else None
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
