"""Gives each worker the whole gradient of an update, and clips that in async mode, where the servers sum nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.collectives import plain
from gradwire.torch._servers.changed_rows import has_rows

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_EPSILON = 1e-6


def check_rows(parameter: Tensor, key: int) -> None:
    if parameter.grad is not None and not has_rows(parameter):
        raise ArgumentError(
            f"SparseAdam needs gradients that are sparse rows, as nn.Embedding(sparse=True) makes, but parameter "
            f"{key} has another kind; give that parameter to Adam"
        )


def average(store: Store, parameters: Sequence[Tensor], *, rows: bool) -> None:
    """Leaves the mean in every rank's `grad`. A missing gradient counts as zeros, unless every rank lacks it.

    With `rows`, the result is sparse, and has the rows that any rank's gradient had.
    """
    used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.uint8, device="cpu")
    store.allreduce(used, "max")
    handles = []
    for parameter, is_used in zip(parameters, used.tolist(), strict=True):
        if is_used and rows:
            parameter.grad = _mean_rows(store, parameter)
        elif is_used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            handles.append(store.allreduce_async(plain(parameter.grad), "mean"))
    for handle in handles:
        handle.wait()


def _norm(parameters: Iterable[Tensor]) -> float:
    """The Euclidean norm of all their gradients together."""
    norms = []
    for parameter in parameters:
        if parameter.grad is not None:
            gradient = parameter.grad.detach()
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            norms.append(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
    return math.hypot(*map(float, norms))


@torch.no_grad()
def clip(parameters: Sequence[Tensor], max_norm: float) -> None:
    """As clip_grad_norm_, which takes no sparse gradients."""
    total_norm = _norm(parameters)
    if not total_norm + _EPSILON <= max_norm:  # True for NaN too.
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(max_norm / (total_norm + _EPSILON))


def _mean_rows(store: Store, parameter: Tensor) -> Tensor:
    own = None if parameter.grad is None else parameter.grad.detach().coalesce()
    touched = torch.zeros(len(parameter), dtype=torch.uint8, device=parameter.device)
    if own is not None:
        touched[own.indices()[0]] = 1
    ids = store.allreduce(touched, "max").nonzero().flatten()
    values = parameter.new_zeros(len(ids), *parameter.shape[1:])
    if own is not None:
        values[torch.searchsorted(ids, own.indices()[0])] = own.values()
    store.allreduce(values, "mean")
    return torch.sparse_coo_tensor(ids[None], values, parameter.shape, is_coalesced=True, check_invariants=False)
