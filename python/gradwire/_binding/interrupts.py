"""Lets any thread see Ctrl-C.

torch and MXNet wait in C++, where the main thread runs no signal handler until the wait ends. So the library counts
the signals in front of Python's handler, which leaves that handler and the wake-up descriptor to the program.
"""

from __future__ import annotations

import signal
import time

from gradwire._binding import abi

# A terminal and a launcher may both pass on one press.
_SAME_PRESS_SECONDS = 0.5


def has_own_handler() -> bool:
    """Whether the program has a SIGINT handler that may mean "go on", for example to save at the end of the step."""
    handler = signal.getsignal(signal.SIGINT)
    # asyncio.run's cancels the main task, and then raises KeyboardInterrupt.
    is_asyncio_run = getattr(getattr(handler, "func", None), "__module__", None) == "asyncio.runners"
    return callable(handler) and handler is not signal.default_int_handler and not is_asyncio_run


class Interrupts:
    """Follows the presses during one wait."""

    def __init__(self) -> None:
        self._count = 0
        self._first_press: float | None = None

    def begin_wait(self) -> None:
        """Forgets earlier presses, which Python has dealt with."""
        self._count = _count()
        self.note_progress()

    def note_progress(self) -> None:
        self._first_press = None

    def should_end_wait(self) -> bool:
        """With the program's own handler, it takes a second press with no progress since the first."""
        before, self._count = self._count, _count()
        if self._count == before:
            return False
        if not has_own_handler():
            return True
        if self._first_press is None:
            self._first_press = time.monotonic()
        return time.monotonic() - self._first_press > _SAME_PRESS_SECONDS


def _count() -> int:
    """It also puts the counter back after a call of signal.signal, which Jupyter makes for every cell."""
    return abi.library().gw_count_interrupts()
