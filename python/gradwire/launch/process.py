"""One process of a job, on any host, seen from the launcher: its output and how it ended."""

from gradwire.launch.machine import Child
from gradwire.launch.output import STDERR, STDOUT, Console, Relay
from gradwire.launch.plan import Slot


class Process:
    def __init__(self, slot: Slot, child: Child, console: Console, prefix_stdout: bool) -> None:
        self.slot = slot
        self.status: int | None = None
        """The command's exit status once it has ended, negative for a signal."""
        self.error = ""
        """Set if the status is not the command's own: it could not be started, or its host was lost."""
        self.gone = False
        """Whether the command and all that it started have ended."""

        self._child = child
        prefix = f"[{slot.name}] ".encode()
        self.stdout = Relay(child.stdout, console, STDOUT, prefix if prefix_stdout else b"")
        self.stderr = Relay(child.stderr, console, STDERR, prefix)

    def fileno(self) -> int:
        """Becomes readable when `update` has something to learn."""
        return self._child.channel.fileno()

    def update(self) -> None:
        if message := self._child.channel.receive():
            self.status, self.error = message["status"], message["error"]
            return
        keeper_status = self._child.reap()
        if self.status is None:
            self.status = keeper_status
        self._child.channel.close()
        self.gone = True

    def stop(self, number: int) -> None:
        """Signals the command and its descendants, which are killed if they outlast the keeper's grace period."""
        if not self.gone:
            self._child.stop(number)
