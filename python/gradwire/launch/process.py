"""One process of a job on this host, seen from the launcher: its keeper, its output and how it ended."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from gradwire.launch import keeper
from gradwire.launch.output import STDERR, STDOUT, Console, Relay
from gradwire.launch.plan import Job, Meeting, Role, Slot


class Process:
    def __init__(self, job: Job, slot: Slot, meeting: Meeting, console: Console) -> None:
        self.slot = slot
        self.status: int | None = None
        """The command's exit status once it has ended, negative for a signal."""
        self.start_error = ""
        self.gone = False
        """Whether the command and all that it started have ended."""

        ours, theirs = socket.socketpair()
        self._channel = keeper.Channel(ours)
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(theirs.fileno())],
                env=job.environment_of(slot, meeting, os.environ),
                stdin=None if (slot.role, slot.rank) == (Role.WORKER, 0) else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel.send(command=job.command_of(slot), scratch=meeting.scratch)
        assert self._keeper.stdout and self._keeper.stderr
        prefix = f"[{slot.name}] ".encode()
        self.stdout = Relay(self._keeper.stdout, console, STDOUT, prefix if job.prefix_stdout else b"")
        self.stderr = Relay(self._keeper.stderr, console, STDERR, prefix)

    def fileno(self) -> int:
        """Becomes readable when `update` has something to learn."""
        return self._channel.fileno()

    def update(self) -> None:
        if message := self._channel.receive():
            self.status, self.start_error = message["status"], message["error"]
            return
        # A keeper that was killed has left its group behind. Until it is reaped, the group's ID is still its own.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        keeper_status = self._keeper.wait()
        if self.status is None:
            self.status = keeper_status
        self._channel.close()
        self.gone = True

    def stop(self, number: int) -> None:
        """Signals the command and its descendants, which are killed if they outlast the keeper's grace period."""
        if not self.gone:
            self._channel.send(signal=number)
