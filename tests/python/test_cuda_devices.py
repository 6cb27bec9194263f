"""The devices that test_cuda.py runs on: a real GPU, and a fake whose streams are threads and whose copies are late."""

import contextlib
import queue
import threading
import time

import torch

DEVICE = torch.device("cuda", 0)
COPY_SECONDS = 0.03


class RealGpu:
    def __init__(self):
        # Pinning new memory may wait for the device, so torch's cache gets some before any stream is stalled.
        spare = [torch.empty(32768, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
        spare.clear()

    def tensor(self, values):
        return values.to(DEVICE)

    def read(self, tensor):
        return tensor.cpu()

    @contextlib.contextmanager
    def stalled(self):
        """Holds the current stream up for the whole block, which therefore must not wait for it."""
        torch.cuda._sleep(4_000_000_000)
        end = torch.cuda.Event()
        end.record()
        yield
        assert not end.query(), "the host waited for the stream"


class Stream:
    def __init__(self, device=None):
        self.jobs = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        FakeGpu.streams.append(self)

    def _run(self):
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode():
            for job in iter(self.jobs.get, None):
                job()

    def wait_event(self, event):
        self.jobs.put(event.synchronize)


class Event:
    def __init__(self, blocking=False):
        self._reached = threading.Event()

    def record(self, stream):
        stream.jobs.put(self._reached.set)

    def query(self):
        return self._reached.is_set()

    def synchronize(self):
        assert self._reached.wait(60)


class FakeTensor(torch.Tensor):
    """Host memory that only streams may copy to or from."""

    is_cpu, is_cuda, device = False, True, DEVICE

    def record_stream(self, stream):
        FakeGpu.recorded.add((self.data_ptr(), stream))

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, types, args, kwargs)
        (target, source), stream = args, FakeGpu.current_stream()
        if isinstance(target, cls) != isinstance(source, cls):
            assert kwargs == {"non_blocking": True}
            FakeGpu.transfers.append(((target if isinstance(target, cls) else source).data_ptr(), stream))
            stream.jobs.put(lambda: time.sleep(COPY_SECONDS))
        stream.jobs.put(lambda: target.copy_(source))
        return target


class FakeGpu:
    def __init__(self, monkeypatch):
        FakeGpu.streams, FakeGpu.transfers, FakeGpu.recorded = [], [], set()
        FakeGpu.default, FakeGpu.local = Stream(), threading.local()
        self.pinned = []
        empty = torch.empty

        def pin(*size, pin_memory=False, **options):
            tensor = empty(*size, **options)
            if pin_memory:
                self.pinned.append(tensor.fill_(0x55))
            return tensor

        monkeypatch.setattr(torch, "empty", pin)
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "stream", self.use)
        monkeypatch.setattr(torch.cuda, "current_stream", self.current_stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    @classmethod
    def current_stream(cls, device=None):
        return getattr(cls.local, "stream", cls.default)

    @contextlib.contextmanager
    def use(self, stream):
        previous, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = previous

    def tensor(self, values):
        return values.clone().as_subclass(FakeTensor)

    def read(self, tensor):
        """What a kernel on the current stream sees."""
        seen = queue.SimpleQueue()
        self.current_stream().jobs.put(lambda: seen.put(tensor.clone()))
        return seen.get(timeout=60)

    @contextlib.contextmanager
    def stalled(self):
        gate, expired = threading.Event(), []
        self.current_stream().jobs.put(lambda: gate.wait(20) or expired.append(True))
        try:
            yield
        finally:
            gate.set()
        assert not expired, "the host waited for the stream"

    def close(self):
        for stream in self.streams:
            stream.jobs.put(None)
        for stream in self.streams:
            stream.thread.join()
        assert set(self.transfers) <= self.recorded, "a side stream used a tensor without record_stream"
        assert all(stream is not self.default for _, stream in self.transfers)
