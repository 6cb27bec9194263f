"""One process of a job, on any host, seen from the launcher: its output and how it ended."""

from gradwire._binding.launcher_status import DROPPED, ESSENTIAL, INESSENTIAL, LOST_A_PEER
from gradwire.launch.machine import Child
from gradwire.launch.output import STDERR, STDOUT, Console, Relay
from gradwire.launch.plan import Slot
from gradwire.launch.remote import SSH_FAILED


class Process:
    def __init__(self, slot: Slot, child: Child, console: Console, prefix_stdout: bool) -> None:
        self.slot = slot
        self.status: int | None = None
        """The command's exit status once it has ended, negative for a signal."""
        self.error = ""
        """Set if the status is not the command's own: it could not be started, or its host was lost."""
        self.essential = False
        """Whether the command has said that an elastic job cannot do without it."""
        self.lost_a_peer = False
        """Whether the command has said that another process's end broke one of its calls."""
        self.dropped = False
        """Whether the command has said that its job goes on without it."""
        self.gone = False
        """Whether the command and all that it started have ended."""

        self._child = child
        prefix = f"[{slot.name}] ".encode()
        self.stdout = Relay(child.stdout, console, STDOUT, prefix if prefix_stdout else b"")
        self.stderr = Relay(child.stderr, console, STDERR, prefix)

    @property
    def host_lost(self) -> bool:
        return bool(self.error) and self.status == SSH_FAILED

    def fileno(self) -> int:
        """Becomes readable when `update` has something to learn."""
        return self._child.channel.fileno()

    def update(self) -> None:
        if message := self._child.channel.receive():
            if "reports" in message:
                self._take_reports(message["reports"])
            else:
                self.status, self.error = message["status"], message["error"]
            return
        reaper_status = self._child.reap()
        if self.status is None:
            self.status = reaper_status
        self._child.channel.close()
        self.gone = True

    def _take_reports(self, reports: str) -> None:
        for report in reports:
            if report == LOST_A_PEER:
                self.lost_a_peer = True
            elif report == DROPPED:
                self.dropped = True
            elif report in (ESSENTIAL, INESSENTIAL):
                self.essential = report == ESSENTIAL

    def stop(self, number: int) -> None:
        """Signals the command and its descendants, which are killed if they outlast the reaper's grace period."""
        if not self.gone:
            self._child.stop(number)
