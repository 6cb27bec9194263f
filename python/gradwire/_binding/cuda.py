"""Stages CUDA tensors through pinned host memory. Nothing here waits for a stream.

Each device has one side stream for each direction, so that a result never queues behind a download whose producer is
still running. Whoever has a CUDA tensor has imported torch, so this module does not.

Almost any CUDA call makes a context on the thread's current device, which costs hundreds of MiB. On a new thread that
is device 0. So every call here is made with the tensor's device current.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradwire._binding import pinned
from gradwire.errors import ArgumentError

# For each device, the event that ends the latest upload. Those before it have ended by then.
Uploads = Mapping[Any, Any]


def devices_of(tensors: Iterable[Any]) -> list[Any]:
    """The `devices` of a torch future whose value holds these tensors."""
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def markers() -> list[Any]:
    """A tensor on each device in use. A torch future orders the streams of only those devices that its value is on."""
    return [_torch().empty(1, device=device) for device in list(_devices)]


def follow(uploads: Uploads) -> None:
    """Makes this thread's current streams wait for the uploads."""
    cuda = _torch().cuda
    for device, event in list(uploads.items()):
        with cuda.device(device):
            if not event.query():
                cuda.current_stream().wait_event(event)


def follow_writes(*groups: Iterable[Any]) -> None:
    """Makes this thread's current streams wait for the uploads into these values, which need not be tensors."""
    if not _devices:
        return
    torch = _torch()
    for value in itertools.chain(*groups):
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if is_dense and value.device in _devices and (event := _devices[value.device].upload_into(value)):
            follow({value.device: event})


def current_streams(tensors: Iterable[Any]) -> list[Any]:
    """The caller's streams on the tensors' devices, for `using` on another thread."""
    return [_torch().cuda.current_stream(device) for device in devices_of(tensors)]


def upload_streams(tensors: Iterable[Any]) -> list[Any]:
    """The streams that write results to the tensors' devices. What follows them holds up none of the program's."""
    return [_device(device).up for device in devices_of(tensors)]


@contextlib.contextmanager
def using(streams: Iterable[Any]) -> Iterator[None]:
    """Makes the streams current. On its own, torch.cuda.stream would make a context on the device that it leaves."""
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(_torch().cuda.device(stream.device))
            stack.enter_context(_torch().cuda.stream(stream))
        yield


def _torch() -> Any:
    return sys.modules["torch"]


class _Device:
    def __init__(self, device: Any) -> None:
        # torch hands out each priority's few streams in turn. At the usual priority, these would be the program's too.
        self.down = _torch().cuda.Stream(device, priority=-1)
        self.up = _torch().cuda.Stream(device, priority=-1)
        self.pool = pinned.Pool([self.down, self.up])
        self._lock = threading.RLock()
        # By the address of a storage, the event that ends the latest upload into it. Ended ones leave from the front.
        self._uploads: dict[int, Any] = {}

    def upload_into(self, tensor: Any) -> Any:
        return self._uploads.get(tensor.untyped_storage().data_ptr())

    def note_upload(self, tensor: Any, event: Any) -> None:
        address = tensor.untyped_storage().data_ptr()
        with self._lock, _torch().cuda.device(tensor.device):
            for ended in list(itertools.takewhile(lambda key: self._uploads[key].query(), self._uploads)):
                del self._uploads[ended]
            self._uploads[address] = event


_devices: dict[Any, _Device] = {}


def _device(device: Any) -> _Device:
    return _devices.get(device) or _devices.setdefault(device, _Device(device))


class _Mirror:
    """A CUDA tensor and its contiguous pinned twin. `event` ends the latest device work that a copy must follow."""

    def __init__(self, tensor: Any, nbytes: int) -> None:
        self.tensor = tensor
        self.device = _device(tensor.device)
        # An output needs this too: earlier kernels may still use the tensor, or the memory that it was given.
        self.event = _torch().cuda.current_stream().record_event()
        self.buffer = self.device.pool.take(nbytes)
        self._nbytes = nbytes

    def download(self) -> None:
        self._copy(self.device.down, self._twin(), self.tensor)

    def upload(self) -> None:
        self._copy(self.device.up, self.tensor, self._twin())
        self.device.note_upload(self.tensor, self.event)

    def _twin(self) -> Any:
        return self.buffer[: self._nbytes].view(self.tensor.dtype).view(self.tensor.shape)

    def _copy(self, stream: Any, target: Any, source: Any) -> None:
        # Inference mode is the one in which every tensor may be written, whichever mode made it.
        with using([stream]), _torch().inference_mode():
            stream.wait_event(self.event)
            target.copy_(source, non_blocking=True)
            # The tensor may be freed before the copy runs, and torch's allocator knows only of the stream that made it.
            self.tensor.record_stream(stream)
            self.event = stream.record_event()


class Staging:
    """The CUDA tensors of one request."""

    def __init__(self) -> None:
        self._mirrors: list[_Mirror] = []
        self._outputs: list[_Mirror] = []
        self._downloads: dict[Any, Any] = {}
        self.uploads: dict[Any, Any] = {}

    def add(self, tensor: Any, nbytes: int, read: bool, write: bool) -> int:
        """Returns the address of the tensor's twin, and starts an input's download into it."""
        cuda = _torch().cuda
        with cuda.device(tensor.device):
            if cuda.is_current_stream_capturing():
                raise ArgumentError("is used while a CUDA graph is being captured; make the call outside the graph")
            # As on the CPU, autograd does not count the result as a change. It would hear of it at a random moment.
            mirror = _Mirror(tensor.data, nbytes)
        self._mirrors.append(mirror)
        if read:
            mirror.download()
            self._downloads[tensor.device] = mirror.event
        if write:
            self._outputs.append(mirror)
        return int(mirror.buffer.data_ptr())

    def awaited_device(self) -> Any:
        """A device whose inputs have not reached the host, or None."""
        for device, event in self._downloads.items():
            with _torch().cuda.device(device):
                if not event.query():
                    return device
        return None

    def downloaded(self) -> bool:
        return self.awaited_device() is None

    def upload(self) -> None:
        """Starts the outputs' copies. Their consumers must `follow` the uploads."""
        for mirror in self._outputs:
            mirror.upload()
            self.uploads[mirror.tensor.device] = mirror.event

    def release(self) -> None:
        """Call it once the library has let go of the twins. Their copies may still be running."""
        mirrors = self._mirrors
        self._mirrors = []
        self._outputs = []
        for mirror in mirrors:
            mirror.device.pool.give_back(mirror.buffer, mirror.event)

    # A call that is refused never becomes a request, and so nothing else releases its staging.
    __del__ = release
