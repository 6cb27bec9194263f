"""Finds the rows that a step changes in weights with sparse gradients, so that only those travel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import optim
from gradwire._binding import abi
from gradwire.store import Store

_DENSE = -1


def has_rows(parameter: Tensor) -> bool:
    """Whether its gradient is as nn.Embedding(sparse=True) makes it."""
    gradient = parameter.grad
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1


def moves_only_rows(settings: optim.Optimizer, parameter: Tensor) -> bool:
    """Whether a step leaves every row that has no gradient as it is, and the servers can address the rows."""
    if parameter.ndim != 2 or not 0 < parameter.shape[1] <= abi.MAX_ROW_ELEMENTS:
        return False
    if isinstance(settings, optim.SGD):
        return not (settings.momentum or settings.weight_decay)
    return isinstance(settings, optim.SparseAdam) or (isinstance(settings, optim.Adagrad) and not settings.weight_decay)


def agree(store: Store, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """The ids in any rank's gradient of each parameter, but for those where one is dense. Every member calls it.

    It makes all-reduces alone, since an elastic store has no other collective.
    """
    own: dict[Tensor, Tensor] = {}
    counts = torch.zeros(len(parameters), store.num_workers, dtype=torch.int64, device="cpu")
    for index, parameter in enumerate(parameters):
        if parameter.grad is not None and has_rows(parameter):
            own[parameter] = torch.unique(parameter.grad._indices()[0]).cpu()
            counts[index, store.rank] = len(own[parameter])
        elif parameter.grad is not None:
            counts[index, store.rank] = _DENSE
    _sum(store, counts)
    sparse = [(one, sizes) for one, sizes in zip(parameters, counts.tolist(), strict=True) if _DENSE not in sizes]
    ids = torch.zeros(sum(sum(sizes) for _, sizes in sparse), dtype=torch.int64, device="cpu")
    shares = torch.split(ids, [sum(sizes) for _, sizes in sparse]) if sparse else ()
    for (parameter, sizes), share in zip(sparse, shares, strict=True):
        if parameter in own:
            torch.split(share, sizes)[store.rank].copy_(own[parameter])
    _sum(store, ids)
    return {parameter: torch.unique(share) for (parameter, _), share in zip(sparse, shares, strict=True)}


def _sum(store: Store, values: Tensor) -> None:
    if store.num_workers > 1 and values.numel():
        store.allreduce(values, "sum")
