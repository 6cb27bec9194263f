"""Registers "gradwire_dist_sync" and "gradwire_dist_async" with MXNet, and offers BytePS's API.

Import it before mxnet: in a process whose role is server or scheduler, this import plays that role and then exits.
"""

from gradwire.mxnet import _startup  # noqa: F401 (must come before anything that imports mxnet)
from gradwire.mxnet._byteps import (
    DistributedOptimizer,
    DistributedTrainer,
    broadcast_parameters,
    byteps_declare_tensor,
    byteps_push_pull,
    init,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from gradwire.mxnet._store import KVStore, install

__all__ = [
    "DistributedOptimizer",
    "DistributedTrainer",
    "KVStore",
    "broadcast_parameters",
    "byteps_declare_tensor",
    "byteps_push_pull",
    "init",
    "install",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]
