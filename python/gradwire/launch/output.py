"""Copies the output of many processes to the launcher's, line by line, each line behind its writer's name.

Output is bytes and is never decoded. Each stream has a thread, so that a reader who stalls holds up the writers, as
in any pipeline, but never the supervisor.
"""

import os
import re
import select
import threading
from typing import IO

STDOUT, STDERR = 1, 2
_READ_BYTES = 64 * 1024
_LONGEST_HELD_BYTES = 1024 * 1024
_TAIL_BYTES = 8 * 1024
_TAIL_LINES = 20
_PROMPT_DELAY_MS = 200
_LINE_START = re.compile(rb"\n(?=.)", re.DOTALL)
# A progress bar redraws its line after a carriage return, so on a terminal the name is drawn again too.
_TERMINAL_LINE_START = re.compile(rb"\n(?=.)|\r(?!\n)", re.DOTALL)


class Console:
    """The launcher's standard output and error. They are often one file, so they share a lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The descriptor and prefix of a line that was written without its end.
        self._open_line: tuple[int, bytes] | None = None
        self._warned = False
        # A standard descriptor that was left closed would be reused, and output would go into whatever took it.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
            os.set_inheritable(spare, True)
        os.close(spare)

    def write(self, descriptor: int, prefix: bytes, data: bytes) -> None:
        line_start = _TERMINAL_LINE_START if os.isatty(descriptor) else _LINE_START
        text = line_start.sub(lambda match: match[0] + prefix, data)
        with self._lock:
            if self._open_line != (descriptor, prefix):
                self._end_open_line()
                text = prefix + text
            self._write_all(descriptor, text)
            self._open_line = None if data.endswith(b"\n") else (descriptor, prefix)

    def end_line(self, descriptor: int, prefix: bytes) -> None:
        with self._lock:
            if self._open_line == (descriptor, prefix):
                self._end_open_line()

    def say(self, message: str) -> None:
        self.write(STDERR, b"gradwire: ", os.fsencode(message) + b"\n")

    def _end_open_line(self) -> None:
        if self._open_line is not None:
            self._write_all(self._open_line[0], b"\n")
            self._open_line = None

    def _write_all(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except BrokenPipeError:
                # The supervisor gets the SIGPIPE, and ends the job.
                return
            except OSError as error:
                # A full disk is no reason to end a job.
                if not self._warned:
                    self._warned = True
                    self._write_all(STDERR, f"gradwire: some of the job's output is lost: {error}\n".encode())
                return


class Relay:
    """Copies one pipe to the console, and remembers its last lines."""

    def __init__(self, source: IO[bytes], console: Console, descriptor: int, prefix: bytes) -> None:
        self.prefix = prefix
        self.muted = False
        """Once it is set, what comes is read and not shown."""
        self._source = source
        self._console = console
        self._descriptor = descriptor
        self._tail = b""
        self._writers_gone = os.eventfd(0)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self, timeout: float | None) -> None:
        """Copies what is still in the pipe. It awaits no end of file, since a stranger may hold the other end."""
        os.eventfd_write(self._writers_gone, 1)
        self._thread.join(timeout)
        if not self._thread.is_alive():
            os.close(self._writers_gone)
            self._source.close()

    def tail(self) -> bytes:
        """The last lines, each with its newline."""
        lines = self._tail.rstrip(b"\n").split(b"\n")[-_TAIL_LINES:]
        return b"\n".join(lines) + b"\n" if any(lines) else b""

    def _copy(self) -> None:
        source = self._source.fileno()
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._writers_gone, select.POLLIN)
        # A person must see prompts and progress bars before their lines end. A log gets whole lines only.
        interactive = os.isatty(self._descriptor)
        held = b""
        while True:
            ready = dict(poller.poll(_PROMPT_DELAY_MS if held and interactive else None))
            data = os.read(source, _READ_BYTES) if source in ready else b""
            if ready and not data:
                break
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            held += data
            show_all = not ready or len(held) > _LONGEST_HELD_BYTES or (interactive and b"\r" in data)
            end = len(held) if show_all else held.rfind(b"\n") + 1
            self._emit(held[:end])
            held = held[end:]
        self._emit(held + b"\n" if held else b"")
        self._console.end_line(self._descriptor, self.prefix)

    def _emit(self, data: bytes) -> None:
        if data and not self.muted:
            self._console.write(self._descriptor, self.prefix, data)
