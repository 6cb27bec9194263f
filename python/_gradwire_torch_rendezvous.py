"""Lets init_process_group("gradwire") start under a launcher that sets none of torch's variables.

torch needs its rank, its size and a store before it calls any backend, so this stands in front of its env:// handler.
Every `import torch` runs this module, so it imports nothing of gradwire.
"""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

# One of these is set under mpirun, mpiexec, srun or horovodrun. The library judges what they mean.
_LAUNCHERS_RANKS = (
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "PMIX_RANK",
    "SLURM_PROCID",
    "HOROVOD_RANK",
)

Meet = Callable[[Any], Any]


def install(backend: str, meet: Meet) -> None:
    """`meet` takes the timeout, and returns the store, the rank and the size."""
    # register_rendezvous_handler refuses a scheme that has a handler.
    handlers = getattr(sys.modules.get("torch.distributed.rendezvous"), "_rendezvous_handlers", {})
    if "env" in handlers and getattr(handlers["env"], "func", None) is not _handle:
        handlers["env"] = functools.partial(_handle, backend, meet, handlers["env"])


def _handle(backend: str, meet: Meet, usual: Callable[..., Iterator[Any]], url: str, **options: Any) -> Iterator[Any]:
    """Takes over only where torch's handler would fail. A rank or a size that the script passed is in the URL."""
    is_unplaced = "?" not in url and not os.environ.get("RANK") and not os.environ.get("MASTER_ADDR")
    if is_unplaced and any(map(os.environ.get, _LAUNCHERS_RANKS)) and backend in _backends_being_initialized():
        return iter([meet(options["timeout"])])
    return usual(url, **options)


def _backends_being_initialized() -> list[str]:
    """torch tells a handler nothing of the backend, so only its own frame can."""
    from torch.distributed import distributed_c10d

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(distributed_c10d) and frame.f_code.co_name == "init_process_group":
            return re.split("[:,]", str(frame.f_locals.get("backend")).lower())
    return []
