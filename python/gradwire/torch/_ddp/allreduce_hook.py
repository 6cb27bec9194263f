"""A DistributedDataParallel communication hook, for jobs that keep NCCL or Gloo as their process group."""

# No `from __future__ import annotations`: DistributedDataParallel compares a hook's annotations as objects.

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.futures import Future

from gradwire.errors import ArgumentError
from gradwire.torch._backend.group import BACKEND
from gradwire.torch._common.untraced import untraced
from gradwire.torch.compression import Compression, Compressor


class HookState:
    """A gradwire group with the members of `process_group`, which is the model's. Every member makes one."""

    def __init__(
        self, process_group: dist.ProcessGroup | None = None, compression: Compressor = Compression.none
    ) -> None:
        if isinstance(compression, Mapping):
            raise ArgumentError("HookState takes no codec; use CompressionState(codec) with compression_hook")
        if not dist.is_initialized():
            raise ArgumentError("HookState needs a process group; call torch.distributed.init_process_group first")
        ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
        is_subset = len(ranks) < dist.get_world_size()
        group = dist.new_group(ranks, backend=BACKEND, use_local_synchronization=is_subset)
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError("this rank is not in the process group; only its members make a HookState")
        self.group = group
        self.compression = compression


@untraced
def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    """Averages a bucket through gradwire: `model.register_comm_hook(HookState(), allreduce_hook)`."""
    if not isinstance(state, HookState):
        raise ArgumentError(f"allreduce_hook's state must be a gradwire.torch.HookState, not {type(state).__name__}")
    # Buckets match by order and nothing is kept for them, so it does not matter that they are rebuilt.
    buffer = bucket.buffer()
    compression = Compression.none if buffer.is_sparse else state.compression
    compressed, context = compression.compress(buffer)
    work = dist.all_reduce(compressed, dist.ReduceOp.AVG, state.group, async_op=True)
    assert work is not None

    @untraced
    def finish(done: Future[list[torch.Tensor]]) -> torch.Tensor:
        # Raising here fails the future, and so the backward pass.
        done.wait()
        result = compression.decompress(compressed, context)
        return buffer if result is buffer else buffer.copy_(result)

    future: Future[torch.Tensor] = work.get_future().then(finish)
    return future
