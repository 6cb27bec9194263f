"""Averages the ranks' gradients on the workers, and clips them. The servers cannot: they update chunk by chunk."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.collectives import plain

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_EPSILON = 1e-6


def check_max_grad_norm(max_grad_norm: object, overlap: bool) -> None:
    if max_grad_norm is None:
        return
    if isinstance(max_grad_norm, bool) or not (
        isinstance(max_grad_norm, numbers.Real) and 0 < float(max_grad_norm) < math.inf
    ):
        raise ArgumentError(f"max_grad_norm must be None or a finite number above 0, not {max_grad_norm!r}")
    if overlap:
        raise ArgumentError("max_grad_norm needs every gradient before any is pushed; use overlap=False")


def check_rows(parameter: Tensor, key: int) -> None:
    gradient = parameter.grad
    if gradient is not None and not (gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1):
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


def norm(parameters: Iterable[Tensor]) -> float:
    """The Euclidean norm of all their gradients together."""
    norms = []
    for parameter in parameters:
        if parameter.grad is not None:
            gradient = parameter.grad.detach()
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            norms.append(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
    return math.hypot(*map(float, norms))


def exceeds(total_norm: float, max_norm: float) -> bool:
    """True for NaN too."""
    return not total_norm + _EPSILON <= max_norm


@torch.no_grad()
def clip(parameters: Sequence[Tensor], max_norm: float) -> None:
    """As clip_grad_norm_, which takes no sparse gradients."""
    if exceeds(total_norm := norm(parameters), max_norm):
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
