"""Stages CUDA tensors through pinned host memory. Nothing here blocks the host but Staging.await_downloads.

Each device has one side stream for each direction, so that a result never queues behind a download whose producer is
still running. Whoever has a CUDA tensor has imported torch, so this module does not.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from gradwire.errors import ArgumentError, ResourceError

_SMALLEST_BUFFER_BYTES = 4096

# The event that ends the latest upload to each device.
Uploads = Mapping[Any, Any]


def devices_of(tensors: Iterable[Any]) -> list[Any]:
    """The `devices` of a torch future whose value holds these tensors."""
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def follow(uploads: Uploads) -> None:
    """Makes this thread's current streams wait for the uploads."""
    for device, event in list(uploads.items()):
        _torch().cuda.current_stream(device).wait_event(event)


def _torch() -> Any:
    return sys.modules["torch"]


def _record(stream: Any) -> Any:
    # A blocking event puts its waiter to sleep. The default kind spins.
    event = _torch().cuda.Event(blocking=True)
    event.record(stream)
    return event


class _Device:
    """A device's side streams and idle pinned buffers. It has no lock: a deque's ends are atomic."""

    def __init__(self, device: Any) -> None:
        self.down = _torch().cuda.Stream(device)
        self.up = _torch().cuda.Stream(device)
        # By size, oldest first: a buffer, and the event after which no copy touches it.
        self._idle: defaultdict[int, deque[tuple[Any, Any]]] = defaultdict(deque)

    def take(self, nbytes: int) -> Any:
        size = 1 << (max(nbytes, _SMALLEST_BUFFER_BYTES) - 1).bit_length()
        idle = self._idle[size]
        for _ in range(len(idle)):
            try:
                buffer, event = idle.popleft()
            except IndexError:
                break
            if event.query():
                return buffer
            idle.append((buffer, event))
        torch = _torch()
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as cause:
            raise ResourceError(f"could not pin {size} bytes of host memory for a CUDA tensor: {cause}") from cause

    def give_back(self, buffer: Any, event: Any) -> None:
        self._idle[buffer.numel()].append((buffer, event))


_device = functools.cache(_Device)


class _Mirror:
    """A CUDA tensor and its contiguous pinned twin. `event` ends the latest device work that a copy must follow."""

    def __init__(self, tensor: Any, nbytes: int) -> None:
        self.tensor = tensor
        self.device = _device(tensor.device)
        self.buffer = self.device.take(nbytes)
        self.host = self.buffer[:nbytes].view(tensor.dtype).view(tensor.shape)
        # An output needs this too: earlier kernels may still use the tensor, or the memory that it was given.
        self.event = _record(_torch().cuda.current_stream(tensor.device))

    def copy(self, stream: Any, target: Any, source: Any) -> None:
        torch = _torch()
        stream.wait_event(self.event)
        # Inference mode is the one in which every tensor may be written, whichever mode made it.
        with torch.cuda.stream(stream), torch.inference_mode():
            target.copy_(source, non_blocking=True)
        # The tensor may be freed before the copy runs, and torch's allocator knows only of the stream that made it.
        self.tensor.record_stream(stream)
        self.event = _record(stream)


class Staging:
    """The CUDA tensors of one request."""

    def __init__(self) -> None:
        self._mirrors: list[_Mirror] = []
        self._outputs: list[_Mirror] = []
        # A device's copies in one direction end in order, so its latest event stands for all.
        self._downloads: dict[Any, Any] = {}
        self.uploads: dict[Any, Any] = {}

    def add(self, tensor: Any, nbytes: int, read: bool, write: bool) -> int:
        """Returns the address of the tensor's twin, and starts an input's download into it."""
        if _torch().cuda.is_current_stream_capturing():
            raise ArgumentError("is used while a CUDA graph is being captured; make the call outside the graph")
        mirror = _Mirror(tensor.detach(), nbytes)
        self._mirrors.append(mirror)
        if read:
            mirror.copy(mirror.device.down, mirror.host, mirror.tensor)
            self._downloads[tensor.device] = mirror.event
        if write:
            self._outputs.append(mirror)
        return int(mirror.buffer.data_ptr())

    def downloaded(self) -> bool:
        return all(event.query() for event in self._downloads.values())

    def await_downloads(self) -> None:
        for event in self._downloads.values():
            event.synchronize()

    def upload(self) -> None:
        """Starts the outputs' copies. Their consumers must `follow` the uploads."""
        for mirror in self._outputs:
            mirror.copy(mirror.device.up, mirror.tensor, mirror.host)
            self.uploads[mirror.tensor.device] = mirror.event

    def release(self) -> None:
        """Call it once the library has let go of the twins. Their copies may still be running."""
        mirrors, self._mirrors, self._outputs = self._mirrors, [], []
        for mirror in mirrors:
            mirror.device.give_back(mirror.buffer, mirror.event)
