"""Clipping by the norm of a whole model's gradient, when each rank holds only a part of the tables' gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.joining import Call
from gradwire.torch._embedding.norms import norm, norm_of_mean
from gradwire.torch._embedding.placeholder import Placeholder
from gradwire.torch._embedding.row_gradient import sum_by_id
from gradwire.torch._embedding.table import Table


@untraced
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_, where a table's gradient is the mean over the ranks. Every rank calls it.

    The other gradients must be averaged already, as DDP leaves them. With `scaler`, unscale those first. The tables'
    gradients may still be scaled.
    """
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not float(norm_type) > 0:
        raise ArgumentError(f"norm_type must be above 0, not {norm_type!r}")
    tables = [parameter.table for parameter in given if isinstance(parameter, Placeholder)]
    dense = [parameter for parameter in given if not isinstance(parameter, Placeholder)]
    scale = 1.0 if scaler is None else scaler.get_scale()
    gradients = [parameter.grad for parameter in dense if parameter.grad is not None]
    dense_norm = torch.nn.utils.get_total_norm(gradients, norm_type, foreach=foreach)
    table_norms = [_norm_of(table, float(norm_type), scale) for table in tables]
    norms = torch.tensor([float(dense_norm), *table_norms], dtype=torch.float64, device="cpu")
    total: Tensor = torch.linalg.vector_norm(norms, float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm of order {norm_type} is {float(total)}, so they cannot be clipped")
    total = total.to(dense_norm.device, torch.promote_types(dense_norm.dtype, torch.float32))
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, total, foreach)
    factor = float((max_norm / (total + 1e-6)).clamp(max=1.0))
    for table in tables:
        table.gradient.apply(lambda rows: rows.mul_(factor))
        table.clipped_at_scale = scale
    return total


def clip_on_worker(limits: Mapping[Table, tuple[float, float]]) -> None:
    """What max_grad_norm does on the servers of a sync store. Each table has that limit and its rescale_grad."""
    total = math.hypot(*(rescale * _norm_of(table, 2.0, 1.0) for table, (_, rescale) in limits.items()))
    for table, (limit, _) in limits.items():
        if not (factor := limit / (total + 1e-6)) >= 1:  # True for NaN too.
            table.gradient.apply(functools.partial(torch.Tensor.mul_, other=factor))


def _norm_of(table: Table, order: float, scale: float) -> float:
    ids, rows, _ = sum_by_id(*table.gradient.joined())
    # Each rank divides by its own scale, since one that was idle under Join has missed the others' changes.
    if scale != 1 and not table.gradient.is_unscaled:
        rows /= scale
    if not table.is_averaged:
        return norm(rows, order)
    if table.joining is not None:
        table.joining.announce(Call.NORM, order, table.dim, rows.dtype == torch.float64)
    return norm_of_mean(table.store, ids, rows, order)
