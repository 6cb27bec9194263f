"""The norm of a table's gradient, of which each rank may hold a part."""

from __future__ import annotations

import torch
from torch import Tensor

from gradwire._binding import abi
from gradwire.store import Store
from gradwire.torch._backend.core_calls import Member
from gradwire.torch._embedding.row_gradient import sum_by_id


def norm_of_mean(store: Store, ids: Tensor, rows: Tensor, order: float) -> float:
    """Every rank calls it with its own rows."""
    _, rows, _ = sum_by_id(*_send_to_owners(store, ids, rows))
    # Every rank gets every owner's norm, so that all compute the same bits.
    norms = torch.zeros(store.num_workers, dtype=torch.float64, device="cpu")
    norms[store.rank] = norm(rows, order)
    store.allreduce(norms, "sum", "norms of an embedding's gradient")
    return norm(norms, order) / store.num_workers


def norm(values: Tensor, order: float) -> float:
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
