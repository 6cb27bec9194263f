"""A worker's side of one embedding table: its pulls, its prefetches, and the gradients of the step in progress."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradwire._customer import Customer
from gradwire._options import make_options
from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store, create
from gradwire.torch import _session
from gradwire.torch._group import BACKEND, ProcessGroupGradwire

_MOST_PREFETCHES = 64

_default_store: Store | None = None
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()


def default_store() -> Store:
    """A "dist_sync" store in the environment's job, or if that is a job of one, among the program's own ranks."""
    global _default_store
    if _default_store is None or _default_store._customer.closed:
        store = create("dist_sync")
        if store.num_workers == 1 and (parent := _job_from_arguments()) is not None:
            store.close()
            store = Store("dist_sync", Customer("dist_sync", make_options(parent=parent.handle)))
        _default_store = store
    return _default_store


def _job_from_arguments() -> Customer | None:
    """A program may have given its rank and size to torch or to init, as under multiprocessing.spawn."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        group = dist.new_group(backend=BACKEND)
        assert isinstance(group, ProcessGroupGradwire)
        return group._customer
    return _session.current().customer if _session.is_initialized() and _session.size() > 1 else None


def next_name(store: Store) -> str:
    return f"embedding {next(_numbers.setdefault(store, itertools.count()))}"


@dataclass(eq=False)
class _Prefetch:
    ids: Tensor
    stale: bool
    pull: Handle[Tensor] | None = None
    crossed_step: bool = False


class Table:
    """Ids here are flat int64 tensors on the CPU that nobody else will change."""

    def __init__(self, store: Store, name: str, dim: int, dtype: torch.dtype, padding: int | None) -> None:
        self.store = store
        self.name = name
        self._dim = dim
        self._dtype = dtype
        self._padding = padding
        # Stands for the weights in autograd's graph and in the optimizer's groups. DDP never sees it.
        self.anchor = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
        self.has_optimizer = False
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._prefetches: deque[_Prefetch] = deque()
        # Pulls that nobody will use. One may still bring the news that a full table refused a step.
        self._dropped: deque[Handle[Tensor]] = deque()
        self._step_has_begun = False

    def look_up(self, ids: Tensor) -> Tensor:
        while self._dropped and self._dropped[0].done():
            self._dropped.popleft().wait()
        rows = self._take_prefetch(ids) or self.pull(ids)
        if not (self.anchor.requires_grad and torch.is_grad_enabled()):
            return rows.wait()
        self._step_has_begun = True
        tracked: Tensor = _Lookup.apply(self.anchor, self, ids, rows)
        return tracked

    def prefetch(self, ids: Tensor, *, stale: bool, training: bool) -> None:
        # An earlier prefetch that is still unused is this step's batch, so these ids are the next step's.
        push_comes_first = training and self.has_optimizer and (self._step_has_begun or bool(self._prefetches))
        waits = push_comes_first and self.anchor.requires_grad and not stale
        if len(self._prefetches) == _MOST_PREFETCHES:
            self._drop(self._prefetches.popleft())
        self._prefetches.append(_Prefetch(ids, stale, None if waits else self.pull(ids)))

    def add_gradient(self, ids: Tensor, gradient: Tensor) -> None:
        if not self.has_optimizer:
            raise ArgumentError(
                f"the table {self.name!r} got a gradient, but torch's optimizers cannot reach it; give the model "
                "to a gradwire.torch.EmbeddingOptimizer, or call requires_grad_(False) on the embedding itself"
            )
        gradient = gradient.to("cpu", self._dtype, copy=True, memory_format=torch.contiguous_format)
        if self._padding is not None:
            kept = ids != self._padding
            ids, gradient = ids[kept], gradient[kept]
        self._gradients.append((ids, gradient))

    def has_overflowed(self) -> bool:
        return not all(gradient.isfinite().all() for _, gradient in self._gradients)

    def drop_gradients(self) -> None:
        self._gradients.clear()

    def push(self, scale: float) -> Handle[None] | None:
        """Sends the step's gradients, over `scale`, as one push."""
        gradients, self._gradients = self._gradients, []
        if not gradients:
            # In a sync store the end of the step speaks for this rank. An async one's staleness counts pushes.
            if self.store.type != "dist_async" or not self.anchor.requires_grad:
                return None
            gradients = [(torch.empty(0, dtype=torch.int64, device="cpu"), self._new_rows(0))]
        ids, rows = gradients[0] if len(gradients) == 1 else map(torch.cat, zip(*gradients, strict=True))
        return self.store.row_sparse_push_async(self.name, ids, rows if scale == 1 else rows.div_(scale))

    def end_step(self) -> None:
        """Pulls the exact prefetches behind the push. Those that a whole step has left unused are dropped."""
        self._step_has_begun = False
        waiting, self._prefetches = self._prefetches, deque()
        for prefetch in waiting:
            if prefetch.crossed_step or not prefetch.stale:
                self._drop(prefetch)
            if prefetch.crossed_step:
                continue
            prefetch.crossed_step = True
            # Bad ids are for the forward pass that uses them to report, and must not fail this step.
            with contextlib.suppress(ArgumentError):
                if not prefetch.stale:
                    prefetch.pull = self.pull(prefetch.ids)
                self._prefetches.append(prefetch)

    def drop_prefetches(self) -> None:
        while self._prefetches:
            self._drop(self._prefetches.popleft())

    def _drop(self, prefetch: _Prefetch) -> None:
        if prefetch.pull is not None:
            self._dropped.append(prefetch.pull)

    def _take_prefetch(self, ids: Tensor) -> Handle[Tensor] | None:
        for prefetch in self._prefetches:
            if prefetch.ids.equal(ids):
                self._prefetches.remove(prefetch)
                return prefetch.pull
        return None

    def pull(self, ids: Tensor) -> Handle[Tensor]:
        return self.store.row_sparse_pull_async(self.name, ids, self._new_rows(len(ids)))

    def _new_rows(self, count: int) -> Tensor:
        # Rows that were prefetched during an evaluation may be trained on.
        with torch.inference_mode(False):
            return torch.empty(count, self._dim, dtype=self._dtype, device="cpu")


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, table: Table, ids: Tensor, rows: Handle[Tensor]) -> Tensor:
        context.table, context.ids = table, ids
        return rows.wait()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        context.table.add_gradient(context.ids, gradient)
        return None, None, None, None
