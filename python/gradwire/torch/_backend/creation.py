"""What torch calls to make a group, or a group's backend, of the name "gradwire"."""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import _gradwire_torch_rendezvous
from gradwire._binding import serving
from gradwire._binding.customer import Customer
from gradwire.errors import ConfigError
from gradwire.torch._backend import buckets, job, launcher_store
from gradwire.torch._backend.flight_recorder import Identity
from gradwire.torch._backend.group import BACKEND, ProcessGroupGradwire
from gradwire.torch._backend.mixed import BackendGradwire
from gradwire.torch._common.untraced import untraced

# Our backend in each of torch's own groups that has one.
_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, BackendGradwire] = weakref.WeakKeyDictionary()


def register() -> None:
    """_gradwire_torch_backend does the same at `import torch`, without loading gradwire."""
    dist.Backend.register_backend(BACKEND, create_group, extended_api=True, devices=["cpu", "cuda"])
    _gradwire_torch_rendezvous.install(BACKEND, launcher_store.meet)


@untraced
def create_group(description: Any, backend_options: object) -> ProcessGroupGradwire | BackendGradwire:
    if not torch.cuda.device_count():
        # ShardedTensor.gather allocates on a GPU if the backend lists one. `import torch` is too early to look for any.
        dist.Backend.backend_capability[BACKEND] = ["cpu"]
    devices = _requested_backends()
    is_mixed = any(name != BACKEND for name in devices.values())
    if is_mixed:
        _check_mix(devices, description.store)
    parent = _default_customer() if description.global_ranks_in_group else None
    customer = job.join(description, parent)
    # torch lists no ranks for the default group, whose size join may have changed.
    ranks = list(description.global_ranks_in_group) or list(range(description.group_size))
    identity = Identity(description.group_id, description.group_rank, ranks)
    group = ProcessGroupGradwire(identity, customer, description.store, description.timeout)
    if not is_mixed:
        return group
    backend = _backends[description.process_group] = BackendGradwire(group)
    if devices.get("cpu") == BACKEND:
        buckets.serve(description.process_group)
    return backend


def _default_customer() -> Customer | None:
    default = dist.group.WORLD
    if isinstance(default, ProcessGroupGradwire):
        return default._customer
    return _backends[default].group._customer if default is not None and default in _backends else None


def _requested_backends() -> dict[str, str]:
    """The backend of each device. A ProcessGroup would be given every device's tensors in silence.

    torch tells a backend's creator nothing of what was asked for, and has no hook that runs once the group is made.
    So only its own frame can tell.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        config = frame.f_locals.get("backend_config") if frame.f_globals is vars(distributed_c10d) else None
        if isinstance(config, distributed_c10d.BackendConfig):
            return dict(config.get_device_backend_map())
    return {}


def _check_mix(devices: dict[str, str], store: dist.Store) -> None:
    others = sorted(set(devices.values()) - {BACKEND})
    custom = dist.ProcessGroup.BackendType.CUSTOM
    if not buckets.python_may_subclass_backend():
        reason = f"that needs PyTorch 2.16, and this is {torch.__version__}"
    elif any(dist.Backend.backend_type_map.get(name, custom) == custom for name in others):
        reason = "torch counts both as custom backends, and keeps one of those in a group"
    elif serving.ranks_are_divided() and not dist.is_initialized() and not launcher_store.is_behind(store):
        reason = "GRADWIRE_SERVER_RANKS cannot take ranks out of the other"
    else:
        return
    asked = ",".join(f"{device}:{name}" for device, name in devices.items())
    raise ConfigError(
        f'gradwire cannot share a process group with another backend, as "{asked}" asks: {reason}; use "gradwire" '
        f'alone, which takes CPU and CUDA tensors, or "{others[0]}" with new_group(backend="gradwire")'
    )
