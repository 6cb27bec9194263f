"""BytePS's DistributedDataParallel, under the name of its module there."""

from gradwire.torch._horovod.parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
