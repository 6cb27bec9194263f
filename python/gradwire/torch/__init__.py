"""gradwire for PyTorch: Horovod's and BytePS's API, a DDP hook, and optimizers and embeddings on the servers.

Importing this package also registers "gradwire" as a backend of torch.distributed.
"""

from typing import Any

import _gradwire_torch_backend
from gradwire.torch import _unsupported
from gradwire.torch._compressed import load_residuals, save_residuals
from gradwire.torch._compression_hook import CompressionState, compression_hook
from gradwire.torch._elastic_job import ElasticJob
from gradwire.torch._embedding_optimizer import EmbeddingOptimizer
from gradwire.torch._group import ProcessGroupGradwire
from gradwire.torch._hook import HookState, allreduce_hook
from gradwire.torch._measure import Measurement, measure_ddp
from gradwire.torch._server_optimizer import ServerOptimizer
from gradwire.torch._session import (
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging
from gradwire.torch.compression import Compression
from gradwire.torch.cross_barrier import CrossBarrier
from gradwire.torch.embedding import Embedding, EmbeddingBag, load_embeddings, save_embeddings
from gradwire.torch.functions import allgather_object, broadcast_object, broadcast_optimizer_state, broadcast_parameters
from gradwire.torch.ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    byteps_push_pull,
    declare,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    sparse_allreduce_async,
    synchronize,
)
from gradwire.torch.optimizer import DistributedOptimizer

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "CompressionState",
    "CrossBarrier",
    "DiLoCo",
    "DistributedOptimizer",
    "Downpour",
    "ElasticAveraging",
    "ElasticJob",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingOptimizer",
    "HookState",
    "Max",
    "Measurement",
    "Min",
    "ProcessGroupGradwire",
    "Product",
    "ServerOptimizer",
    "Sum",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "allreduce_hook",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "compression_hook",
    "cross_rank",
    "cross_size",
    "declare",
    "global_process_set",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "init",
    "is_initialized",
    "load_embeddings",
    "load_residuals",
    "local_rank",
    "local_size",
    "measure_ddp",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "save_embeddings",
    "save_residuals",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "synchronize",
]

_gradwire_torch_backend.register()


def __getattr__(name: str) -> Any:
    if name not in _unsupported.NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _unsupported.NAMES[name]
