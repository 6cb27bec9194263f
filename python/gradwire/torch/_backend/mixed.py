"""The Backend that serves some devices of a group such as "cpu:gradwire,cuda:nccl"."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from gradwire.torch._backend.buckets import Allocator
from gradwire.torch._backend.group import ProcessGroupGradwire
from gradwire.torch._common.untraced import untraced

# What torch's C++ looks up on a Backend, and a ProcessGroup has under the same name.
_PASSED_ON = (
    "_get_sequence_number_for_group",
    "abort",
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_to_all_single",
    "allgather",
    "allgather_coalesced",
    "allreduce",
    "allreduce_coalesced",
    "alltoall",
    "barrier",
    "broadcast",
    "end_coalescing",
    "gather",
    "gather_single",
    "recv",
    "recv_anysource",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "scatter",
    "send",
    "set_timeout",
    "shutdown",
    "start_coalescing",
)


@untraced
class BackendGradwire(Allocator):
    """Passes each call on to a process group that torch does not know of."""

    options = None  # type: ignore[assignment]
    supports_splitting = True

    def __init__(self, group: ProcessGroupGradwire) -> None:
        super().__init__(group, group._customer)
        self.group = group
        vars(self).update({name: getattr(group, name) for name in _PASSED_ON}, allreduce_sparse=group.allreduce)
        # torch drops a backend without shutting it down if it fails to make the next one.
        weakref.finalize(self, group._customer.finalize).atexit = False

    def split(self, store: dist.Store, ranks: list[int], opts: Any) -> BackendGradwire | None:
        group = self.group.split_group(ranks, opts._timeout, group_name=opts.group_name)
        return None if group is None else BackendGradwire(group)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """torch calls it on the ranks that a new group leaves out, which have nothing to do."""

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self.group.monitored_barrier(getattr(opts, "timeout", opts), wait_all_ranks)
