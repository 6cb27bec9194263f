"""Starts workers in MXNet's own environment, on gradwire's store or on MXNet's native one.

The native store keeps the defaults of its documented variables. MXNET_KVSTORE_BIGARRAY_BOUND splits a key among
servers and MXNET_KVSTORE_REDUCTION_NTHREADS sums a worker's devices, and here there is one of each. Workers get
OMP_NUM_THREADS=1 from the launcher, on either store, since they share the cores.
"""

import importlib
import os
import socket
from pathlib import Path

from benchmarks import jobs

PYTHON = Path(os.environ.get("MXNET_VENV") or "~/.cache/gradwire/mxnet").expanduser() / "bin/python"
SKIPPED = "Skipped: MXNet has no environment. Make one with `python .ci/prepare_mxnet.py`."


def program(module: str, *arguments: str) -> list[str]:
    return [f"PYTHONPATH={jobs.ROOT / 'python'}", str(PYTHON), "-m", module, *arguments]


def launched_native(workers: int, module: str, *arguments: str, local: bool = False) -> list[str]:
    """Runs the module in every role. Its last two arguments are the store's name, and the port for import_mxnet.

    `local` sets DMLC_LOCAL, ps-lite's setting for one host, which swaps TCP for Unix sockets.
    """
    role = program(module, *arguments, "dist_sync", str(free_port()))
    command = jobs.launched(workers, f"DMLC_LOCAL={local:d}", *role, servers=1)
    command.insert(command.index("--"), "--all-roles")
    return command


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def import_mxnet(native_port: str | None) -> None:
    if native_port is None:
        importlib.import_module("gradwire.mxnet")
    else:
        # Importing MXNet now plays its own server or scheduler, if that is this process's role.
        os.environ.update(
            DMLC_ROLE=os.environ["GRADWIRE_ROLE"],
            DMLC_NUM_WORKER=os.environ["GRADWIRE_NUM_WORKERS"],
            DMLC_NUM_SERVER="1",
            DMLC_PS_ROOT_URI="127.0.0.1",
            DMLC_PS_ROOT_PORT=native_port,
            DMLC_NODE_HOST="127.0.0.1",
        )
        importlib.import_module("mxnet")
