"""A worker's side of one embedding table: its pulls, its prefetches, and the gradients of the step in progress."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradwire._binding.customer import Customer
from gradwire._binding.options import make_options
from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store, create
from gradwire.torch._backend.group import BACKEND, ProcessGroupGradwire
from gradwire.torch._common import session
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.row_gradient import RowGradient

_MOST_PREFETCHES = 64
# The most that one worker will hold of a table, for a state_dict or a copy.
MOST_BYTES = 2**30

_default_store: Store | None = None
_numbers: weakref.WeakKeyDictionary[Store, Iterator[int]] = weakref.WeakKeyDictionary()
_live_tables: weakref.WeakSet[Table] = weakref.WeakSet()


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
    return session.current().customer if session.is_initialized() and session.size() > 1 else None


def check_shared_by_all(store: Store) -> None:
    """Modules that were made before the program named its ranks got a default store for this rank alone."""
    if store is not _default_store or store.num_workers > 1:
        return
    if (dist.is_initialized() and dist.get_world_size() > 1) or (session.is_initialized() and session.size() > 1):
        raise ArgumentError(
            "the first embedding was made before init_process_group or init, so each rank would train tables of its "
            'own; make the model after that call, or pass store=gradwire.create("local") if that is what you want'
        )


def tables_of(store: Store) -> list[Table]:
    """Those that some module of this process still uses."""
    return [table for table in _live_tables if table.store is store]


def _publish_loads(store: Store) -> None:
    """A save must hold the rows that a rank has loaded for itself, and a load must replace them."""
    for table in tables_of(store):
        table.publish_load()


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

    def __init__(
        self, store: Store, name: str, height: int | None, like: Tensor, padding: int | None, weight: Tensor | None
    ) -> None:
        """`like` has no rows, and has the width, device and dtype of the module's outputs."""
        self.store = store
        self.name = name
        self.height = height
        self.dim = like.shape[1]
        self.padding = padding
        # It holds `requires_grad`, and ties lookups into autograd. A module swaps it for a Placeholder.
        self.placeholder = torch.nn.Parameter(like)
        # Pretrained weights are a 2-D key in their own dtype, and any other table is a hash table of float32.
        self.is_hashed = weight is None
        self.dtype = torch.float32 if weight is None else weight.dtype
        self.gradient = RowGradient(self.dim, self.dtype)
        # The loss scale that gradwire's clip_grad_norm_ assumed in this step.
        self.clipped_at_scale: float | None = None
        self.has_optimizer = False
        self.is_under_join = False
        self.is_copy = False
        # Which calls have replaced the rows since the last step.
        self.loaded_by: set[str] = set()
        self.has_stepped = False
        # Rows that this rank has loaded, in a local store. It reads these until its next step.
        self.loaded_copy: Table | None = None
        # The write that gives the servers those rows, unless they have them already.
        self.deferred_write: Callable[[], None] | None = None
        self._prefetches: deque[_Prefetch] = deque()
        # Pulls that nobody will use. One may still bring the news that a full table refused a step.
        self._dropped: deque[Handle[Tensor]] = deque()
        self._step_has_begun = False
        _live_tables.add(self)
        store._before_checkpoint = _publish_loads

    @property
    def is_averaged(self) -> bool:
        """Whether the servers step on the mean of several ranks' gradients."""
        return self.store.type != "dist_async" and self.store.num_workers > 1

    @property
    def source(self) -> Table:
        """The table that this rank's reads come from."""
        return self.loaded_copy or self

    def publish_load(self) -> None:
        """Gives the servers what this rank has loaded, and reads from them again."""
        if self.deferred_write is not None:
            self.deferred_write()
        self.forget_load()

    def forget_load(self) -> None:
        if self.loaded_copy is not None:
            self.drop_prefetches()
            while self._dropped:
                self._dropped.popleft().wait()
            self.loaded_copy.store.close()
        self.loaded_copy = None
        self.deferred_write = None

    def look_up(self, ids: Tensor) -> Tensor:
        while self._dropped and self._dropped[0].done():
            self._dropped.popleft().wait()
        rows = self._take_prefetch(ids) or self.pull(ids)
        if not (self.placeholder.requires_grad and torch.is_grad_enabled()):
            return rows.wait()
        self._step_has_begun = True
        tracked: Tensor = _Lookup.apply(self.placeholder, self, ids, rows)
        return tracked

    def prefetch(self, ids: Tensor, *, stale: bool, training: bool) -> None:
        # An earlier prefetch that is still unused is this step's batch, so these ids are the next step's.
        push_comes_first = training and self.has_optimizer and (self._step_has_begun or bool(self._prefetches))
        waits = push_comes_first and self.placeholder.requires_grad and not stale
        if len(self._prefetches) == _MOST_PREFETCHES:
            self._drop(self._prefetches.popleft())
        self._prefetches.append(_Prefetch(ids, stale, None if waits else self.pull(ids)))

    def add_gradient(self, ids: Tensor, gradient: Tensor) -> None:
        if not self.placeholder.requires_grad:
            return
        if not self.has_optimizer:
            raise ArgumentError(
                f"the table {self.name!r} got a gradient, but torch's optimizers cannot reach it; give the model "
                "to a gradwire.torch.EmbeddingOptimizer, or freeze the embedding with requires_grad_(False)"
            )
        if self.padding is not None:
            kept = ids != self.padding
            ids, gradient = ids[kept], gradient[kept]
        self.gradient.add(ids, gradient)

    def refuse_under_join(self, what: str) -> None:
        if self.is_under_join and self.is_averaged:
            raise ArgumentError(
                f"{what} needs every rank in every step, so it cannot be used under Join; "
                "give the ranks equally many batches, which may be empty"
            )

    def push(self, scale: float) -> Handle[None] | None:
        """Sends the step's gradient, over `scale`, as one push."""
        self.publish_load()
        # In a sync store the end of the step speaks for this rank. An async one's staleness counts pushes.
        if not self.gradient.exists and (self.store.type != "dist_async" or not self.placeholder.requires_grad):
            return None
        ids, rows = self.gradient.joined()
        self.gradient.drop()
        return self.store.row_sparse_push_async(self.name, ids, rows if scale == 1 else rows.div_(scale))

    def end_step(self) -> None:
        """Pulls the exact prefetches behind the push. Those that a whole step has left unused are dropped."""
        self._step_has_begun = False
        self.clipped_at_scale = None
        self.loaded_by.clear()
        self.has_stepped = True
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
        return self.source.store.row_sparse_pull_async(self.name, ids, self.new_rows(len(ids)))

    def mask_padding(self, ids: Tensor, rows: Tensor) -> Tensor:
        """A hash table's padding row reads as zeros. As in torch, a pretrained weight keeps its own."""
        if self.padding is None or not self.is_hashed:
            return rows
        return rows.masked_fill((ids == self.padding).unsqueeze(1), 0)

    def whole_weight(self) -> Tensor:
        assert self.height is not None
        self.check_size(self.height)
        ids = torch.arange(self.height, device="cpu")
        weight = self.pull(ids).wait()
        if self.padding is not None and self.is_hashed:
            weight[self.padding] = 0
        return weight

    def check_size(self, rows: int) -> None:
        if rows * self.dim * self.dtype.itemsize > MOST_BYTES:
            raise ArgumentError(
                f"the table {self.name!r} is above {MOST_BYTES >> 20} MiB, which is too large for a state_dict or a "
                "copy; save it with gradwire.torch.save_embeddings, and leave it out of state_dict() by making "
                "the module with in_state_dict=False"
            )

    def new_rows(self, count: int) -> Tensor:
        # Rows that were prefetched during an evaluation may be trained on.
        with torch.inference_mode(False):
            return torch.empty(count, self.dim, dtype=self.dtype, device="cpu")


@untraced
class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, placeholder: Tensor, table: Table, ids: Tensor, rows: Handle[Tensor]) -> Tensor:
        context.table, context.ids = table, ids
        return rows.wait()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        context.table.add_gradient(context.ids, gradient)
        return None, None, None, None
