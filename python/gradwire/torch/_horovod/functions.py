"""Horovod's and BytePS's calls on models, optimizers and objects."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch._common.collectives import gather, plain, root_in, spread
from gradwire.torch._common.session import Session, current, global_process_set
from gradwire.torch._common.untraced import untraced

T = TypeVar("T")

_PREFIX = "Parameter."


@untraced
def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]],
    root_rank: int,
    prefix: object = _PREFIX,
    process_set: object = global_process_set,
) -> None:
    """Overwrites a model's state_dict(), named_parameters() or parameters() with the root's.

    The third argument is BytePS's prefix for the tensors' names, or Horovod's process set.
    """
    if not isinstance(prefix, str):
        prefix, process_set = _PREFIX, prefix
    session, root = current(process_set), root_in(process_set, root_rank)
    if not isinstance(params, Iterable) or isinstance(params, Tensor):
        raise ArgumentError(f"params must be a model's state_dict() or parameters, not {type(params).__name__}")
    items = params.items() if isinstance(params, Mapping) else params
    pairs = [item if isinstance(item, tuple) else (str(index), item) for index, item in enumerate(items)]
    # Tied weights appear twice, and two calls must not write the same memory.
    distinct: dict[object, tuple[str, Tensor]] = {}
    for name, tensor in pairs:
        memory = plain(tensor)
        identity = (memory.device, memory.data_ptr(), memory.shape, memory.stride()) if memory.numel() else name
        distinct.setdefault(identity, (f"{prefix}{name}", tensor))
    for handle in [spread(session, tensor, root, name, in_place=True) for name, tensor in distinct.values()]:
        handle.wait()


@untraced
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    prefix: object = _PREFIX,
    process_set: object = global_process_set,
    *,
    model: object = None,
) -> None:
    """Gives every rank the root's settings and state, even ranks that have none yet. Nothing is pickled.

    The third argument is BytePS's prefix for the tensors' names, or Horovod's `model`. Horovod needs that to make
    state for sparse gradients by a dummy step, and no step is taken here.
    """
    if not isinstance(prefix, str):
        prefix = _PREFIX
    session, name = current(process_set), f"{prefix}optimizer state"
    tensors: list[Tensor] = []
    outline: dict[str, Any] = {}
    root = root_in(process_set, root_rank)
    if session.rank == root:
        try:
            outline["state"] = _describe(optimizer.state_dict(), tensors)
        except ArgumentError as refusal:
            # The other ranks are waiting, and get the same error.
            outline["refusal"] = str(refusal)
    outline = json.loads(_broadcast_bytes(session, json.dumps(outline).encode(), root, name))
    if "refusal" in outline:
        raise ArgumentError(outline["refusal"])
    copies: list[Tensor] = []
    state = _rebuild(outline["state"], copies)
    for copy, original in zip(copies, tensors, strict=False):
        copy.copy_(original)
    broadcast_parameters(copies, root_rank, f"{name} ", process_set)
    optimizer.load_state_dict(state)


@untraced
def broadcast_object(
    obj: T, root_rank: int = 0, name: str | None = None, process_set: object = global_process_set
) -> T:
    """The root's object. It is unpickled, so the root can run code on every rank."""
    session, root = current(process_set), root_in(process_set, root_rank)
    is_root = session.rank == root
    data = _broadcast_bytes(session, pickle.dumps(obj) if is_root else b"", root, name)
    return obj if is_root else pickle.loads(data)


@untraced
def allgather_object(obj: T, name: str | None = None, process_set: object = global_process_set) -> list[T]:
    """Every rank's object, in rank order. They are unpickled, so each rank can run code on the others."""
    joined, counts = gather(current(process_set), _as_tensor(pickle.dumps(obj)), name).wait()
    return [pickle.loads(part.numpy().tobytes()) for part in joined.split_with_sizes(counts)]


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _broadcast_bytes(session: Session, data: bytes, root: int, name: str | None) -> bytes:
    length = int(spread(session, torch.tensor(len(data), device="cpu"), root, name, in_place=True).wait())
    buffer = _as_tensor(data if session.rank == root else bytes(length))
    return spread(session, buffer, root, name, in_place=True).wait().numpy().tobytes()


def _describe(value: object, tensors: list[Tensor]) -> list[Any]:
    """A value as JSON that keeps tuples and integer keys. Its tensors go in the list."""
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if isinstance(value, Mapping):
        return ["dict", *(_describe(item, tensors) for item in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *(_describe(item, tensors) for item in value)]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return ["scalar", value]
    raise ArgumentError(
        f"the optimizer's state holds a {type(value).__name__}, which only pickle could send; "
        "use optimizer.load_state_dict(broadcast_object(optimizer.state_dict()))"
    )


def _rebuild(outline: list[Any], tensors: list[Tensor]) -> Any:
    """The reverse of _describe, with tensors that are still to be filled."""
    kind, *parts = outline
    if kind == "scalar":
        return parts[0]
    if kind == "tensor":
        tensors.append(torch.empty(parts[1], dtype=vars(torch)[parts[0]], device="cpu"))
        return tensors[-1]
    return {"dict": dict, "list": list, "tuple": tuple}[kind](_rebuild(part, tensors) for part in parts)
