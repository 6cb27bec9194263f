"""The calls on the servers that lookups and steps make. Each covers all the tables that it is given at once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.prefetches import Call, Prefetch, Pull
from gradwire.torch._embedding.table import Table


@dataclass(slots=True)
class Lookup:
    table: Table
    ids: Tensor
    # If the ids are a batch's distinct ones, the place among them of each id of that batch.
    numbers: NDArray[np.int32] | None = None


def look_up(lookups: Sequence[Lookup]) -> list[Tensor]:
    """Each lookup's rows, tied into autograd if its table is trained."""
    for lookup in lookups:
        lookup.table.prefetches.reap()
    prefetches = [lookup.table.prefetches.take(lookup.ids) or Prefetch(lookup.ids, False) for lookup in lookups]
    _start([(lookup.table, prefetch) for lookup, prefetch in zip(lookups, prefetches, strict=True)])
    # The graph is built while the rows are on their way.
    results = _track(lookups, [prefetch.pulled().rows for prefetch in prefetches])
    for call in dict.fromkeys(prefetch.pulled().call for prefetch in prefetches):
        call.wait()
    for lookup, prefetch in zip(lookups, prefetches, strict=True):
        if lookup.table.max_norm is not None:
            # In an async store the others go on updating rows that were prefetched.
            is_behind = prefetch.crossed_step and lookup.table.store.type == "dist_async"
            lookup.table.renormalize(lookup.ids, prefetch.pulled().rows, prefetch.stale or is_behind)
    return results


def prefetch(lookups: Sequence[Lookup], *, stale: bool, training: bool) -> None:
    for lookup in lookups:
        lookup.table.prefetches.reap()  # A table may never be looked up.
    wanted = [(lookup.table, Prefetch(lookup.ids, stale)) for lookup in lookups]
    _start([(table, one) for table, one in wanted if stale or not (training and table.pushes_before_next_batch)])
    for table, one in wanted:
        table.prefetches.add(one)


def push(store: Store, tables: Sequence[Table]) -> Handle[None] | None:
    """Sends the step's gradients."""
    for table in tables:
        table.publish_load()
    # In a sync store the end of the step speaks for this rank. An async one's staleness counts pushes.
    pushed = [table for table in tables if table.gradient.exists or (store.type == "dist_async" and table.is_trained)]
    if not pushed:
        return None
    gradients = [table.gradient.take() for table in pushed]
    rows = [rows for _, rows in gradients]
    return store.row_sparse_push_async([table.name for table in pushed], [ids for ids, _ in gradients], rows)


def end_step(tables: Sequence[Table]) -> None:
    """Pulls the exact prefetches behind the push."""
    waiting = [(table, prefetch) for table in tables for prefetch in table.end_step()]
    # Bad ids are for the forward pass that uses them to report, and must not fail this step.
    with contextlib.suppress(ArgumentError):
        _start(waiting)


def _start(wanted: Sequence[tuple[Table, Prefetch]]) -> None:
    """Starts the pulls that have not begun, with one call for each store."""
    by_store: dict[Store, list[tuple[Table, Prefetch]]] = {}
    for table, prefetch in wanted:
        if prefetch.pull is None:
            by_store.setdefault(table.source.store, []).append((table, prefetch))
    for store, group in by_store.items():
        names, ids = [table.name for table, _ in group], [prefetch.ids for _, prefetch in group]
        outs = [table.new_rows(prefetch.ids.numel()) for table, prefetch in group]
        call = Call(store.row_sparse_pull_async(names, ids, outs))
        for (_, prefetch), rows in zip(group, outs, strict=True):
            prefetch.pull = Pull(call, rows)


def _track(lookups: Sequence[Lookup], rows: list[Tensor]) -> list[Tensor]:
    """All the trained tables share one node of the graph, since a node costs as much as pooling a small batch."""
    trained = [i for i, lookup in enumerate(lookups) if lookup.table.is_trained] if torch.is_grad_enabled() else []
    if not trained:
        return rows
    tables = [lookups[i].table for i in trained]
    for table in tables:
        table.step_has_begun = True
    placeholders = [table.placeholder for table in tables]
    tracked = _Track.apply([lookups[i] for i in trained], [rows[i] for i in trained], *placeholders)
    for i, some in zip(trained, tracked, strict=True):
        rows[i] = some
    return rows


@untraced
class _Track(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lookups: list[Lookup], rows: list[Tensor], *placeholders: Tensor) -> tuple[Tensor, ...]:
        """The rows come in a list, or autograd would take them for inputs. They may have yet to arrive."""
        context.lookups = lookups
        context.set_materialize_grads(False)
        return tuple(some.detach() for some in rows)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        for lookup, gradient, (leaf, _) in zip(context.lookups, gradients, context.next_functions, strict=True):
            if gradient is not None and _is_wanted(leaf):
                lookup.table.add_gradient(lookup.ids, gradient, lookup.numbers)
        return (None,) * (2 + len(gradients))


def _is_wanted(leaf: torch.autograd.graph.Node) -> bool:
    """backward(inputs=...) may name only some of a lookup's tables."""
    try:
        return torch._C._will_engine_execute_node(leaf)
    except RuntimeError:
        return True  # torch gives no answer for a leaf that autograd.grad was asked for.
