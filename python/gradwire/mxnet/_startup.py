"""What must happen before MXNet is imported, and then that import."""

import importlib
import os
import sys

import numpy as np

from gradwire import roles


def _play_dedicated_role() -> None:
    """MXNet's own import would start its own server or scheduler here, and never return either."""
    # Asking the library loads it, after which a worker could no longer fork processes that use gradwire.
    if all(os.environ.get(name, "worker") == "worker" for name in ("GRADWIRE_ROLE", "DMLC_ROLE")):
        return
    role = roles.role()
    if role == "server":
        roles.run_server()
    elif role == "scheduler":
        roles.run_scheduler()
    else:
        return
    sys.exit(0)


def _import_mxnet() -> None:
    try:
        importlib.import_module("mxnet")
    except Exception as cause:
        if isinstance(cause, ModuleNotFoundError) and cause.name == "mxnet":
            advice = "gradwire.mxnet needs MXNet: pip install mxnet==1.9.1 numpy==1.23.5"
            raise ModuleNotFoundError(advice, name="mxnet") from None
        message = f"MXNet is installed but cannot be imported ({type(cause).__name__}: {cause})".partition("\n")[0]
        if np.lib.NumpyVersion(np.__version__) >= "1.24.0":
            message += (
                f"; MXNet needs a NumPy older than 1.24, and this is {np.__version__}: "
                "pip install numpy==1.23.5, under Python 3.10 or 3.11"
            )
        raise ImportError(message, name="mxnet") from cause


_play_dedicated_role()
_import_mxnet()
