"""Keeps this process's latest calls in the format of torch's flight recorder, for torchfrtrace to read.

torch's own recorder hooks its dispatcher, which a ProcessGroup written in Python never passes through.

A rank that hangs, or that its launcher kills, cannot be asked for a dump. So a thread writes one whenever the calls
have come to rest. A call that fails writes one too, and so does the exit.
"""

from __future__ import annotations

import atexit
import collections
import functools
import itertools
import os
import pickle
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gradwire._binding import abi
from gradwire.errors import ConfigError

_FORMAT = "2.10"
_REST_SECONDS = 1.0
_MOST_FRAMES = 32
_PACKAGE = str(Path(__file__).parents[2]) + os.sep

# Whether a call has succeeded, or None while it runs.
Probe = Callable[[], bool | None]


class Identity(NamedTuple):
    """A process group, as torch knows it."""

    name: str
    rank: int
    global_ranks: list[int]


class Recorder:
    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        # Reentrant, since a signal handler may make a call.
        self._lock = threading.RLock()
        self._entries: collections.deque[dict[str, Any]] = collections.deque(maxlen=capacity)
        self._running: collections.deque[tuple[dict[str, Any], Probe]] = collections.deque(maxlen=capacity)
        self._groups: dict[str, dict[str, str]] = {}
        self._rank = 0
        self._record_ids = itertools.count()
        self._changes = self._written = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._write_at_rest, name="gradwire-flight-recorder", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def add_group(self, group: Identity, description: str) -> None:
        """It also gives a rank that has made no call a dump, which torchfrtrace needs in order to blame it."""
        with self._lock:
            self._rank = group.global_ranks[group.rank]
            self._groups[group.name] = {"name": group.name, "desc": description, "ranks": str(group.global_ranks)}
            self._changes += 1

    def begin(
        self, group: Identity, title: str, counts: tuple[int, int], inputs: list[Any], outputs: list[Any]
    ) -> dict[str, Any]:
        """`counts` are the group's collectives and its messages so far, with this call."""
        entry = {
            "profiling_name": f"c10d:{title}",  # torchfrtrace warns at each entry of a library that it does not know.
            "is_p2p": title.startswith(("send", "recv")),
            "collective_seq_id": counts[0],
            "p2p_seq_id": counts[1],
            "op_id": sum(counts),
            "input_sizes": [list(tensor.shape) for tensor in inputs],
            "input_dtypes": [_dtype_name(tensor.dtype) for tensor in inputs],
            "output_sizes": [list(tensor.shape) for tensor in outputs],
            "output_dtypes": [_dtype_name(tensor.dtype) for tensor in outputs],
            "state": "started",
            "retired": False,
            "time_created_ns": time.time_ns(),
            "frames": _callers(),
        }
        with self._lock:
            entry["process_group"] = group.name, self._groups[group.name]["desc"]
            entry["record_id"] = next(self._record_ids)
            self._entries.append(entry)
            self._changes += 1
        return entry

    def follow(self, entry: dict[str, Any], probe: Probe) -> None:
        with self._lock:
            self._running.append((entry, probe))
            while self._running and self._retire(*self._running[0]):
                self._running.popleft()

    def fail(self, entry: dict[str, Any]) -> None:
        self.follow(entry, lambda: False)
        self.write()

    def _retire(self, entry: dict[str, Any], probe: Probe) -> bool:
        """A call that failed stays "started", as in torch's recorder."""
        if (succeeded := probe()) is None:
            return False
        entry.update(retired=True, state="completed" if succeeded else "started")
        self._changes += 1
        return True

    def _sweep(self) -> None:
        with self._lock:
            running = [call for call in list(self._running) if not self._retire(*call)]
            self._running.clear()
            self._running.extend(running)

    def write(self) -> None:
        with self._lock:
            self._sweep()
            if self._written == self._changes:
                return
            self._written = self._changes
            dump = {"version": _FORMAT, "pg_config": self._groups, "entries": list(self._entries)}
            # torchfrtrace takes any file whose name ends in a number for a dump.
            draft = self._folder / f".{self._rank}.draft"
            try:
                draft.write_bytes(pickle.dumps(dump))
                draft.replace(self._folder / f"rank_{self._rank}")
            except OSError as failure:
                warnings.warn(f"gradwire cannot write its flight record: {failure}", RuntimeWarning, stacklevel=1)

    def _write_at_rest(self) -> None:
        seen = -1
        while not self._stopping.wait(_REST_SECONDS):
            self._sweep()
            if seen == self._changes:
                self.write()
            seen = self._changes

    def _stop(self) -> None:
        # A forked child has neither the thread nor a right to its parent's file.
        if abi.in_use():
            self._stopping.set()
            self._thread.join()
            self.write()


def recorder() -> Recorder | None:
    """The recorder that the environment asks for."""
    folder = os.environ.get("GRADWIRE_FLIGHT_RECORDER")
    capacity = os.environ.get("TORCH_FR_BUFFER_SIZE", "").strip()
    if not folder:
        return None
    return _recorder_in(os.path.abspath(folder), int(capacity) if capacity.isdecimal() and int(capacity) else 2000)


@functools.cache
def _recorder_in(folder: str, capacity: int) -> Recorder:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as failure:
        raise ConfigError(f"GRADWIRE_FLIGHT_RECORDER must name a folder that can be made: {failure}") from None
    return Recorder(Path(folder), capacity)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _callers() -> list[dict[str, Any]]:
    """The innermost frames outside gradwire."""
    frames = (
        {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_PACKAGE)
    )
    return list(itertools.islice(frames, _MOST_FRAMES))
