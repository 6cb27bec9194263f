"""Runs a CUDA build of torch with no GPU, on the four devices of runtime.c.

A test starts processes with `environment()`, and each of them makes a `StandIn` before it uses a device.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from cuda_standin import kernels

# torch opens the driver by this name, and so finds the library that is already loaded.
NAME = "libcuda.so.1"
HOLD_SECONDS = 20


@functools.cache
def environment():
    """Compiles the stand-in, and returns the variables under which torch loads it."""
    compiler = shutil.which(os.environ.get("CC", "cc"))
    if torch.version.cuda is None or compiler is None:
        pytest.skip("the stand-in for the CUDA runtime needs a CUDA build of torch, and a C compiler")
    folder = tempfile.mkdtemp(prefix="cuda-standin-")
    atexit.register(shutil.rmtree, folder)
    source, library = Path(__file__).with_name("runtime.c"), f"{folder}/{NAME}"
    flags = ["-shared", "-fPIC", "-pthread", "-O1", "-Wall", "-Werror", f"-Wl,-soname,{NAME}"]
    subprocess.run([compiler, *flags, source, "-o", library], check=True)
    return {"LD_PRELOAD": library, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def is_loaded():
    return os.environ.get("LD_PRELOAD", "").endswith(NAME)


class StandIn:
    """The controls and the log of this process's stand-in. Making one has operators computed on the CPU."""

    def __init__(self):
        self._library = library = ctypes.CDLL(os.environ["LD_PRELOAD"])
        for function in (library.standin_hold, library.standin_bytes, library.standin_operations):
            function.argtypes = [ctypes.c_void_p]
            function.restype = ctypes.c_void_p
        library.standin_release.argtypes = [ctypes.c_void_p]
        # On a machine with GPUs, torch would count those, through another library.
        torch.cuda._cached_device_count = torch._C._cuda_getDeviceCount()
        self._kernels = kernels.install(library.standin_bytes)

    def contexts(self):
        """The devices that have a context."""
        return [device for device in range(4) if self._variable("contexts").value >> device & 1]

    def launches(self):
        """How many kernels have been launched. Each launch has failed."""
        return self._variable("launches").value

    def pins(self):
        """How many times host memory has been pinned."""
        return self._variable("pins").value

    def pinned_bytes(self):
        return self._variable("pinned_bytes", ctypes.c_size_t).value

    def operations(self, stream):
        """How many copies, holds and waits for events the stream has ever been given."""
        return self._library.standin_operations(stream.cuda_stream) or 0

    def hold(self):
        """Holds the current stream until the function that this returns is called, if it ever is."""
        gate = [self._library.standin_hold(torch.cuda.current_stream().cuda_stream)]

        def release():
            with contextlib.suppress(IndexError):
                self._library.standin_release(gate.pop())

        return release

    @contextlib.contextmanager
    def stalled(self):
        """Holds the current stream for the whole block, which therefore must not wait for it."""
        release = self.hold()
        rescue = threading.Timer(HOLD_SECONDS, release)
        rescue.start()
        try:
            yield
            assert rescue.is_alive(), "the host waited for the stream"
        finally:
            rescue.cancel()
            release()

    @contextlib.contextmanager
    def pretending(self, state):
        """For the block, every stream is "capturing" a graph, or has "faulted" on an illegal address."""
        self._variable(state).value = 1
        try:
            yield
        finally:
            self._variable(state).value = 0

    def _variable(self, name, kind=ctypes.c_int):
        return kind.in_dll(self._library, f"standin_{name}")
