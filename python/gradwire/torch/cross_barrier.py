"""BytePS's CrossBarrier, under the name of its module there. Its scripts import this in place of the package."""

from gradwire.torch._common.session import local_rank, local_size, rank, size
from gradwire.torch._horovod.cross_barrier import CrossBarrier
from gradwire.torch._horovod.functions import broadcast_optimizer_state, broadcast_parameters
from gradwire.torch._horovod.lifecycle import init, shutdown
from gradwire.torch._horovod.ops import byteps_push_pull, poll, synchronize
from gradwire.torch.compression import Compression

__all__ = [
    "Compression",
    "CrossBarrier",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "byteps_push_pull",
    "init",
    "local_rank",
    "local_size",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]
