"""Clipping by the norm of a whole model's gradient, when each rank holds only a part of the tables' gradients."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from gradwire._binding import abi
from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._backend.core_calls import Member
from gradwire.torch._common.untraced import untraced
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
    gradients stay scaled until EmbeddingOptimizer.step.
    """
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not float(norm_type) > 0:
        raise ArgumentError(f"norm_type must be above 0, not {norm_type!r}")
    tables = [parameter.table for parameter in given if isinstance(parameter, Placeholder)]
    dense = [parameter for parameter in given if not isinstance(parameter, Placeholder)]
    for table in tables:
        table.refuse_under_join("clip_grad_norm_")
    scale = 1.0 if scaler is None else scaler.get_scale()
    gradients = [parameter.grad for parameter in dense if parameter.grad is not None]
    dense_norm = torch.nn.utils.get_total_norm(gradients, norm_type, foreach=foreach)
    table_norms = [_norm_of(table, float(norm_type)) / scale for table in tables]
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


def _norm_of(table: Table, order: float) -> float:
    ids, rows, _ = sum_by_id(*table.gradient.joined())
    if not table.is_averaged:
        return _norm(rows, order)
    store = table.store
    _, rows, _ = sum_by_id(*_send_to_owners(store, ids, rows))
    # Every rank gets every owner's norm, so that all compute the same bits.
    norms = torch.zeros(store.num_workers, dtype=torch.float64, device="cpu")
    norms[store.rank] = _norm(rows, order)
    store.allreduce(norms, "sum", "norms of an embedding's gradient")
    return _norm(norms, order) / store.num_workers


def _norm(values: Tensor, order: float) -> float:
    return float(torch.linalg.vector_norm(values, order, dtype=torch.float64)) if values.numel() else 0.0


def _send_to_owners(store: Store, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Brings all the ranks' rows of an id to one rank, so that no rank handles much more than its own batch."""
    owners = ids.remainder(store.num_workers)
    order = owners.argsort()
    sent = owners.bincount(minlength=store.num_workers)
    ones = [1] * store.num_workers
    received = _all_to_all(store, sent, ones, ones).tolist()
    return (
        _all_to_all(store, ids[order], sent.tolist(), received),
        _all_to_all(store, rows[order], sent.tolist(), received),
    )


def _all_to_all(store: Store, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
    result = values.new_empty(sum(received), *values.shape[1:])
    loan, arguments = Member(store.rank, store.num_workers).all_to_all_single(result, values, received, sent)
    store._tracker.run(loan, abi.library().gw_collective, store._member_handle(), arguments)
    return result
