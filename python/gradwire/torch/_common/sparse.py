"""Sums sparse COO tensors as Gloo does: every rank gathers all the entries, and adds them up in rank order."""

from __future__ import annotations

import json
import math

import torch
from torch import Tensor

from gradwire.errors import ArgumentError, MismatchError

_HEADER_BYTES = 256


def pack(tensor: Tensor) -> Tensor:
    """One rank's entries as bytes, after a header by which the others can check and split them."""
    entries = tensor.detach().coalesce()
    header = json.dumps([len(entries.values()), _describe(tensor)]).encode().ljust(_HEADER_BYTES)
    if len(header) > _HEADER_BYTES:
        raise ArgumentError(f"a sparse tensor of {tensor.ndim} dimensions has too many; reshape it")
    start = torch.frombuffer(bytearray(header), dtype=torch.uint8).to(tensor.device)
    return torch.cat([start, _as_bytes(entries.indices()), _as_bytes(entries.values())])


def add_up(parts: list[Tensor], like: Tensor, factor: float, divisor: int) -> Tensor:
    """The coalesced sum of every rank's packed entries, times `factor` and over `divisor`."""
    unpacked = [_unpack(part, like, rank) for rank, part in enumerate(parts)]
    indices, values = torch.cat([pair[0] for pair in unpacked], 1), torch.cat([pair[1] for pair in unpacked])
    is_integer = not (like.is_floating_point() or like.is_complex())
    if not is_integer:
        values = values.to(torch.promote_types(like.dtype, torch.float32))
    total = torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False).coalesce()
    values = total.values() if factor == 1 else total.values() * factor
    if divisor != 1:
        values = values.div(divisor, rounding_mode="trunc" if is_integer else None)
    return torch.sparse_coo_tensor(
        total.indices(), values.to(like.dtype), like.shape, check_invariants=False, is_coalesced=True
    )


def zeros_like(tensor: Tensor, sparse_dim: int) -> Tensor:
    indices = tensor.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = tensor.new_empty((0, *tensor.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} with sparse_dim {tensor.sparse_dim()}"


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)


def _unpack(part: Tensor, like: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    count, description = json.loads(bytes(part[:_HEADER_BYTES].tolist()))
    if description != _describe(like):
        raise MismatchError(
            f"a sparse allreduce has {_describe(like)} here, but {description} on rank {rank}; make them the same"
        )
    shapes = (like.sparse_dim(), count), (count, *like.shape[like.sparse_dim() :])
    # Copied, since a part may begin at any byte.
    indices = part.new_empty(math.prod(shapes[0]), dtype=torch.int64)
    values = part.new_empty(math.prod(shapes[1]), dtype=like.dtype)
    indices.view(torch.uint8).copy_(part[_HEADER_BYTES : _HEADER_BYTES + indices.nbytes])
    values.view(torch.uint8).copy_(part[_HEADER_BYTES + indices.nbytes :])
    return indices.view(shapes[0]), values.view(shapes[1])
