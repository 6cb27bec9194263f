"""Starts a job, decides when it is over, and ends what is left of it."""

import os
import select
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire.launch import failure, keeper
from gradwire.launch.machine import Machine, Order
from gradwire.launch.output import Console
from gradwire.launch.plan import Slot
from gradwire.launch.process import Process

# After a failure, peers get this long to notice it and end by themselves. With the keeper's grace period and the
# margin for killing, it must stay under the 10 s within which a failed job is promised to end.
_SETTLE_SECONDS = 2.5
_KILL_SECONDS = 2.0
# After the last copy of the command, our own servers and the command's helpers get this long to finish.
_LINGER_SECONDS = 2.0
_LAST_OUTPUT_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE)


class Task(NamedTuple):
    slot: Slot
    machine: Machine
    order: Order
    # The job has succeeded once these have. The rest only serve them.
    awaited: bool


def supervise(plan: Callable[[str], Sequence[Task]], console: Console, prefix_stdout: bool) -> int:
    """Runs the tasks that `plan` makes from a scratch folder. Returns an exit status, or minus a stopping signal."""
    with (
        keeper.signals_as_bytes(_STOP_SIGNALS) as signals,
        tempfile.TemporaryDirectory(prefix="gradwire-", ignore_cleanup_errors=True) as scratch,
    ):
        supervisor = _Supervisor(signals)
        tasks = plan(scratch)
        try:
            for task in tasks:
                supervisor.processes.append(Process(task.slot, task.machine.start(task.order), console, prefix_stdout))
            supervisor.watch(
                [process for process, task in zip(supervisor.processes, tasks, strict=True) if task.awaited]
            )
        finally:
            supervisor.stop()
    # Signals have their usual effect again, so a stalled reader cannot make the launcher deaf to them.
    supervisor.finish_output()
    if supervisor.interruption:
        return -supervisor.interruption
    return failure.report(supervisor.failed, console) if supervisor.failed else 0


class _Supervisor:
    def __init__(self, signals: int) -> None:
        self.processes: list[Process] = []
        self.failed: list[Process] = []
        """In order of exit. A process that ends after it was told to stop has not failed."""
        self.interruption = 0
        self._signals = signals
        self._stopping = False

    def watch(self, awaited: Sequence[Process]) -> None:
        """Returns when the job has succeeded, failed or been interrupted."""
        self._wait(lambda: self.interruption or self.failed or all(process.status == 0 for process in awaited))
        self._wait(lambda: self.interruption or self._all_gone(), _SETTLE_SECONDS if self.failed else _LINGER_SECONDS)

    def stop(self) -> None:
        self._stopping = True
        self._signal_all(signal.SIGINT if self.interruption == signal.SIGINT else signal.SIGTERM)
        # The wait is bounded since a process in the middle of a system call may take any time to die.
        self._wait(self._all_gone, keeper.GRACE_SECONDS + _KILL_SECONDS)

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

    def _wait(self, done: Callable[[], object], seconds: float | None = None) -> None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not done() and (deadline is None or time.monotonic() < deadline):
            live = {process.fileno(): process for process in self.processes if not process.gone}
            poller = select.poll()
            for descriptor in (self._signals, *live):
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000):
                if descriptor == self._signals:
                    for number in os.read(self._signals, 4096):
                        self._on_signal(number)
                else:
                    self._on_news(live[descriptor])

    def _on_news(self, process: Process) -> None:
        process.update()
        if process.status and not self._stopping and process not in self.failed:
            self.failed.append(process)

    def _on_signal(self, number: int) -> None:
        if number not in _STOP_SIGNALS:
            return
        if self._stopping and self.interruption and number == signal.SIGINT:
            self._signal_all(signal.SIGKILL)
        self.interruption = self.interruption or number
