"""Horovod's elastic training, under the name of its module there."""

from gradwire.torch._horovod.elastic_loop import run
from gradwire.torch._horovod.elastic_state import (
    ElasticSampler,
    HostsUpdatedInterrupt,
    ObjectState,
    State,
    StateHandler,
    TorchState,
    get_handler_registry,
    set_handler_registry,
)

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "run",
    "set_handler_registry",
]
