"""Keeps pinned host buffers for reuse, since pinning and freeing are slow and may wait for the GPU.

Whenever a buffer is taken, a pool holds at most SPARE_BYTES more than twice the most that was in use at once during the
last two periods of PERIOD_SECONDS. A training loop therefore soon pins nothing new, and a large call that is not
repeated does not keep its memory. What the pool drops is unpinned by the next call that finds no copy running.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from gradwire.errors import ResourceError

SPARE_BYTES = 16 << 20
PERIOD_SECONDS = 60.0
_SMALLEST_BYTES = 4096


class Pool:
    """One device's buffers. Their sizes are powers of two, as are the blocks of torch's allocator beneath them."""

    def __init__(self, streams: Sequence[Any]) -> None:
        """Only `streams` copy to and from the buffers."""
        self._streams = streams
        # Reentrant, since a signal handler may call the store.
        self._lock = threading.RLock()
        # Each is a buffer, and the event after which no copy touches it. They count as in use until then.
        self._returned: deque[tuple[Any, Any]] = deque()
        # The size that was asked for longest ago comes first.
        self._idle: dict[int, list[Any]] = {}
        self._held_bytes = 0
        self._used_bytes = 0
        self._peak_bytes = 0
        self._earlier_peak_bytes = 0
        self._period = 0
        self._has_dropped = False

    def take(self, nbytes: int) -> Any:
        """The pool's device must be the current one."""
        size = 1 << (max(nbytes, _SMALLEST_BYTES) - 1).bit_length()
        with self._lock:
            self._collect()
            idle = self._idle[size] = self._idle.pop(size, [])
            buffer = idle.pop() if idle else None
            limit = SPARE_BYTES + 2 * self._recent_peak(self._used_bytes + size)
            self._shrink(limit - size if buffer is None else limit)
            self._unpin_dropped()
            if buffer is None:
                buffer = _pin(size)
                self._held_bytes += size
            self._used_bytes += size
        return buffer

    def give_back(self, buffer: Any, event: Any) -> None:
        """It takes no lock and makes no CUDA call, so a finalizer may use it."""
        self._returned.append((buffer, event))

    def _collect(self) -> None:
        for _ in range(len(self._returned)):
            buffer, event = self._returned.popleft()
            if event.query():
                self._used_bytes -= buffer.numel()
                self._idle[buffer.numel()].append(buffer)
            else:
                self._returned.append((buffer, event))

    def _recent_peak(self, used_bytes: int) -> int:
        # A pause of any length counts as one period, so a loop with slow steps keeps its buffers.
        period = int(time.monotonic() / PERIOD_SECONDS)
        if period != self._period:
            self._period = period
            self._earlier_peak_bytes = self._peak_bytes
            self._peak_bytes = 0
        self._peak_bytes = max(self._peak_bytes, used_bytes)
        return max(self._peak_bytes, self._earlier_peak_bytes)

    def _shrink(self, limit: int) -> None:
        for size, idle in list(self._idle.items()):
            while idle and self._held_bytes > limit:
                idle.pop()
                self._held_bytes -= size
                self._has_dropped = True

    def _unpin_dropped(self) -> None:
        """torch's allocator keeps what is dropped, and frees it on request once its streams have caught up."""
        if not self._has_dropped or not all(stream.query() for stream in self._streams):
            return
        self._has_dropped = False
        torch = sys.modules["torch"]
        # Older releases have only the private name.
        (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def _pin(size: int) -> Any:
    torch = sys.modules["torch"]
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as cause:
        raise ResourceError(f"could not pin {size} bytes of host memory for a CUDA tensor: {cause}") from cause
