"""The parts of Horovod's and BytePS's API that gradwire lacks. Each says so, and names what to use."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import NoReturn

from gradwire.errors import Error


def _refusal(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"gradwire does not support {name}; {instead}")

    return refuse


def _absent(*arguments: object) -> bool:
    """Scripts ask which libraries Horovod was built with. gradwire uses none of them."""
    return False


_ELASTIC_JOB = "use gradwire.torch.ElasticJob, or restart the job from a checkpoint"
_BACKEND = 'use torch.distributed with the "gradwire" backend'

_ADVICE = {
    **dict.fromkeys(("alltoall", "alltoall_async", "reducescatter", "reducescatter_async"), _BACKEND),
    **dict.fromkeys(("grouped_reducescatter", "grouped_reducescatter_async"), _BACKEND),
    **dict.fromkeys(("ProcessSet", "add_process_set", "remove_process_set", "SyncBatchNorm"), _BACKEND),
    **dict.fromkeys(("grouped_allgather", "grouped_allgather_async"), "call allgather_async for each tensor"),
    **dict.fromkeys(("start_timeline", "stop_timeline"), "set GRADWIRE_TRACE, or use torch.profiler"),
    **dict.fromkeys(("suspend", "resume"), _ELASTIC_JOB),
    "join": "give every rank as many steps, or use DistributedDataParallel.join",
}
_LIBRARIES = ("mpi", "gloo", "nccl", "ddl", "ccl", "cuda", "rocm")
_QUESTIONS = ("mpi_enabled", "gloo_enabled", "mpi_threads_supported", *(f"{name}_built" for name in _LIBRARIES))
_ELASTIC = ("run", "State", "ObjectState", "TorchState", "ElasticSampler")

NAMES: dict[str, object] = {
    **{name: _refusal(name, instead) for name, instead in _ADVICE.items()},
    **dict.fromkeys(_QUESTIONS, _absent),
    # What Horovod raises when a collective fails.
    "HorovodInternalError": Error,
    "elastic": SimpleNamespace(**{name: _refusal(f"Horovod's elastic.{name}", _ELASTIC_JOB) for name in _ELASTIC}),
}
