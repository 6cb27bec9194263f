"""What these tests run on: the stand-in if this process has loaded it, and otherwise a real GPU."""

import contextlib
import functools

import cuda_standin
import pytest
import torch

ON_STAND_IN = cuda_standin.is_loaded()
STAND_IN_ONLY = pytest.mark.skipif(not ON_STAND_IN, reason="needs what no real GPU offers; see docs/cuda.md")
RAMP = torch.arange(6000.0)
ZEROS = torch.zeros(6000)


@functools.cache
def open_device():
    """The last device, so that a stray use of the first one shows."""
    return StandInGpu() if ON_STAND_IN else RealGpu()


class Gpu:
    def __init__(self):
        self.device = torch.device("cuda", torch.cuda.device_count() - 1)
        torch.cuda.set_device(self.device)

    def tensor(self, values):
        return values.to(self.device)

    def check(self):
        used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        assert used == [self.device.index], "a device that holds no tensor has a context"


class StandInGpu(Gpu, cuda_standin.StandIn):
    def __init__(self):
        cuda_standin.StandIn.__init__(self)
        Gpu.__init__(self)

    def check(self):
        assert self.contexts() == [self.device.index], "a device that holds no tensor has a context"
        assert self.launches() == 0


class RealGpu(Gpu):
    def __init__(self):
        super().__init__()
        # Pinning new memory may wait for the device, so torch's cache gets some before any stream is stalled.
        spare = [torch.empty(32768, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
        spare.clear()

    def pinned_bytes(self):
        stats = torch.cuda.host_memory_stats()
        return stats["allocated_bytes.current"]

    @contextlib.contextmanager
    def stalled(self):
        """Holds the current stream up for some seconds, so the block must be brief and must not wait for it."""
        torch.cuda._sleep(8_000_000_000)
        end = torch.cuda.current_stream().record_event()
        yield
        assert not end.query(), "the host waited for the stream"
