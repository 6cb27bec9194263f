"""Horovod's timeline: rank 0's collectives, in Chrome's JSON trace format, with a track for each name."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import threading
import time
from typing import Any

from gradwire._binding import abi
from gradwire._binding.abi import Kind
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError
from gradwire.torch._common.session import Session, current
from gradwire.torch._horovod import stages

# What tells apart the later stages of calls that share a name, and so a track.
_STAGE = re.compile(r" \((rows, )?call \d+\).*")


class _Timeline:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            # Written line by line, so that a forked child has nothing left to flush, and a killed rank loses little.
            self._file = open(path, "w", buffering=1)  # noqa: SIM115
        except OSError as error:
            raise ArgumentError(f"cannot write a timeline to {os.fspath(path)!r}: {error.strerror}") from None
        self._lock = threading.Lock()
        self._began = time.monotonic_ns()
        self._tracks: dict[str, int] = {}
        self._pending: dict[Request, dict[str, Any]] = {}
        origin = {"start_time_since_epoch_in_micros": time.time_ns() // 1000}
        self._file.write("[" + json.dumps({"name": "process_name", "ph": "M", "pid": 0, "args": origin}) + "\n")

    def record(self, kind: Kind, name: str | None, request: Request) -> None:
        call = "JOIN" if kind is Kind.STAND_IN else kind.name.replace("_", "")
        track = f"{call.lower()}.{_STAGE.sub('', name or 'noname').removeprefix(f'{call.lower()}.')}"
        with self._lock:
            if track not in self._tracks:
                self._tracks[track] = len(self._tracks) + 1
                self._write({"name": "process_name", "ph": "M", "pid": self._tracks[track], "args": {"name": track}})
            self._pending[request] = {"name": call, "ph": "X", "pid": self._tracks[track], "ts": self._now()}
        stages.after(request, lambda: self._end(request))

    def close(self) -> None:
        for request in list(self._pending):
            self._end(request)
        with self._lock, self._file:
            self._file.write("]\n")

    def _end(self, request: Request) -> None:
        with self._lock:
            if (span := self._pending.pop(request, None)) is not None:
                self._write({**span, "dur": self._now() - span["ts"]})

    def _write(self, event: dict[str, Any]) -> None:
        # A full disk must not fail a call.
        with contextlib.suppress(OSError, ValueError):
            self._file.write(f",{json.dumps(event)}\n")

    def _now(self) -> int:
        return (time.monotonic_ns() - self._began) // 1000


_running: _Timeline | None = None


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 record its calls, in place of any timeline that is running. gradwire has no cycles to mark."""
    global _running
    stop_timeline()
    if current().rank == 0:
        _running = _Timeline(file_path)
        Session.observer = _running.record


def stop_timeline() -> None:
    current()
    close()


def start_from_environment() -> None:
    if (path := os.environ.get("HOROVOD_TIMELINE", "")) not in ("", "DYNAMIC"):
        start_timeline(path)


@atexit.register
def close() -> None:
    global _running
    ended, _running, Session.observer = _running, None, None
    if ended is not None and abi.in_use():
        ended.close()
