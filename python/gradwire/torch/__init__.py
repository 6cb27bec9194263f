"""gradwire for PyTorch: Horovod's and BytePS's API, a DDP hook, and optimizers and embeddings on the servers.

Importing this package also registers "gradwire" as a backend of torch.distributed.

Each private subpackage serves one kind of user, and imports only those after it: _ddp, _horovod, _embedding, _servers,
_backend, _common.
"""

import sys

from gradwire.errors import Error as HorovodInternalError
from gradwire.torch import elastic
from gradwire.torch._backend.creation import register as _register_backend
from gradwire.torch._backend.group import ProcessGroupGradwire
from gradwire.torch._common.session import (
    ProcessSet,
    cross_rank,
    cross_size,
    global_process_set,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
)
from gradwire.torch._ddp.allreduce_hook import HookState, allreduce_hook
from gradwire.torch._ddp.compression_hook import CompressionState, compression_hook
from gradwire.torch._ddp.measure import Measurement, measure_ddp
from gradwire.torch._embedding.clipping import clip_grad_norm_
from gradwire.torch._embedding.optimizer import EmbeddingOptimizer
from gradwire.torch._horovod.compressed import load_residuals, save_residuals
from gradwire.torch._horovod.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from gradwire.torch._horovod.lifecycle import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    resume,
    rocm_built,
    shutdown,
    suspend,
)
from gradwire.torch._horovod.moving import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from gradwire.torch._horovod.ops import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    byteps_push_pull,
    declare,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    join,
    poll,
    push_pull,
    push_pull_async,
    push_pull_async_inplace,
    push_pull_inplace,
    sparse_allreduce_async,
    synchronize,
)
from gradwire.torch._horovod.optimizer import DistributedOptimizer
from gradwire.torch._horovod.process_sets import add_process_set, remove_process_set
from gradwire.torch._horovod.sync_batch_norm import SyncBatchNorm
from gradwire.torch._horovod.timeline import start_timeline, stop_timeline
from gradwire.torch._servers.elastic_job import ElasticJob
from gradwire.torch._servers.optimizer import ServerOptimizer
from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging
from gradwire.torch.compression import Compression
from gradwire.torch.cross_barrier import CrossBarrier
from gradwire.torch.embedding import Embedding, EmbeddingBag, EmbeddingBagCollection, load_embeddings, save_embeddings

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
    "EmbeddingBagCollection",
    "EmbeddingOptimizer",
    "HookState",
    "HorovodInternalError",
    "Max",
    "Measurement",
    "Min",
    "ProcessGroupGradwire",
    "ProcessSet",
    "Product",
    "ServerOptimizer",
    "Sum",
    "SyncBatchNorm",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "allreduce_hook",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "ccl_built",
    "clip_grad_norm_",
    "compression_hook",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "declare",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "load_embeddings",
    "load_residuals",
    "local_rank",
    "local_size",
    "measure_ddp",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "push_pull",
    "push_pull_async",
    "push_pull_async_inplace",
    "push_pull_inplace",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "resume",
    "rocm_built",
    "save_embeddings",
    "save_residuals",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "synchronize",
]

_register_backend()

# Pickles that users have stored name these modules.
for _module, _class in [
    ("_collectives", type(Average)),
    ("_session", type(global_process_set)),
    ("_measure", Measurement),
    ("_server_optimizer", ServerOptimizer),
    ("_embedding_optimizer", EmbeddingOptimizer),
]:
    sys.modules[f"{__name__}.{_module}"] = sys.modules[_class.__module__]
