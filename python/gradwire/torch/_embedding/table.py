"""A worker's side of one embedding table: its pulls, its prefetches, and the gradients of the step in progress."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradwire._binding.customer import Customer
from gradwire._binding.options import make_options
from gradwire.errors import ArgumentError
from gradwire.store import Handle, Store, create
from gradwire.torch._backend.group import BACKEND, ProcessGroupGradwire
from gradwire.torch._common import session
from gradwire.torch._embedding.joining import Joining
from gradwire.torch._embedding.prefetches import Prefetch, Prefetches
from gradwire.torch._embedding.row_gradient import RowGradient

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
        self.joining: Joining | None = None
        self.is_copy = False
        # Which calls have replaced the rows since the last step.
        self.loaded_by: set[str] = set()
        self.has_stepped = False
        # Rows that this rank has loaded, in a local store. It reads these until its next step.
        self.loaded_copy: Table | None = None
        # The write that gives the servers those rows, unless they have them already.
        self.deferred_write: Callable[[], None] | None = None
        # The ids and rows that max_norm has changed in that copy.
        self._renormalized: list[tuple[Tensor, Tensor]] = []
        self.prefetches = Prefetches()
        self.step_has_begun = False
        # These are the module's options. A table that admits ids by their count must be pushed every occurrence.
        self.max_norm: float | None = None
        self.norm_type = 2.0
        self.scales_by_frequency = False
        self.counts_occurrences = False
        # Whether it may hold only some of its ids, so that storing a row takes memory or the place of another.
        self.is_selective = height is None
        # Whether a lookup gives out the padding row, which no bag does.
        self.shows_padding = True
        _live_tables.add(self)
        store._before_checkpoint = _publish_loads

    @property
    def is_averaged(self) -> bool:
        """Whether the servers step on the mean of several ranks' gradients."""
        return self.store.type != "dist_async" and self.store.num_workers > 1

    @property
    def is_trained(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():  # The placeholder's checks would cost more than a small lookup.
            return self.placeholder.requires_grad

    @property
    def pushes_before_next_batch(self) -> bool:
        # An earlier prefetch that is still unused is this step's batch, so a new one is the next step's.
        return self.has_optimizer and self.is_trained and (self.step_has_begun or bool(self.prefetches))

    @property
    def source(self) -> Table:
        """The table that this rank's reads come from."""
        return self.loaded_copy or self

    def publish_load(self) -> None:
        """Gives the servers what this rank has loaded, and reads from them again."""
        if self.deferred_write is not None:
            self.deferred_write()
        for ids, rows in self._renormalized:
            self.store.set_rows(self.name, ids, rows)
        self.forget_load()

    def forget_load(self) -> None:
        if self.loaded_copy is not None:
            self.prefetches.clear()
            self.prefetches.reap(wait=True)
            self.loaded_copy.store.close()
        self.loaded_copy = None
        self.deferred_write = None
        self._renormalized = []

    def renormalize(self, ids: Tensor, rows: Tensor, are_stale: bool) -> None:
        """Shortens the rows that exceed max_norm, in place and on the servers.

        A sync store's next round waits for this rank, so the write precedes it, and any rank writes the same values.
        """
        assert self.max_norm is not None
        norms = torch.linalg.vector_norm(rows, self.norm_type, dim=1, keepdim=True)
        long = norms[:, 0] > self.max_norm
        if not long.any():
            return
        ids, shortened = ids[long], rows[long] * (self.max_norm / (norms[long] + 1e-7))
        rows.data[long] = shortened
        if self.is_selective and not (torch.is_grad_enabled() and self.is_trained):
            # Evaluation must not grow the table. The lookup that next trains on these rows shortens them again.
            return
        if are_stale:
            # Writing these would undo the step that they missed.
            self.renormalize(ids, self.pull(ids).wait(), are_stale=False)
            return
        self.source.store.set_rows(self.name, ids, shortened)
        if self.loaded_copy is not None:
            self._renormalized.append((ids, shortened))

    def add_gradient(self, ids: Tensor, gradient: Tensor, numbers: NDArray[np.int32] | None) -> None:
        """With `numbers`, the ids are a batch's distinct ones, and nobody else has the gradient."""
        if not self.is_trained:
            return
        if not self.has_optimizer:
            raise ArgumentError(
                f"the table {self.name!r} got a gradient, but torch's optimizers cannot reach it; give the model "
                "to a gradwire.torch.EmbeddingOptimizer, or freeze the embedding with requires_grad_(False)"
            )
        if self.scales_by_frequency:
            gradient = gradient / _occurrences(ids, numbers).to(gradient.device)[:, None]
        if self.counts_occurrences and numbers is not None:
            repeats = ids.repeat_interleave(_occurrences(ids, numbers) - 1)
            ids, gradient = torch.cat([ids, repeats]), torch.cat([gradient, gradient.new_zeros(len(repeats), self.dim)])
        if self.padding is not None:
            kept = ids != self.padding
            ids, gradient = ids[kept], gradient[kept]
        self.gradient.add(ids, gradient, copy=numbers is None)

    def end_step(self) -> list[Prefetch]:
        """Returns the prefetches that must be pulled behind the push."""
        self.step_has_begun = False
        self.clipped_at_scale = None
        self.loaded_by.clear()
        self.has_stepped = True
        return self.prefetches.end_step()

    def as_output(self, rows: Tensor) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return rows.to(self.placeholder.device, self.placeholder.dtype)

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
        if torch.is_inference_mode_enabled():
            # Rows that were prefetched during an evaluation may be trained on.
            with torch.inference_mode(False):
                return self.new_rows(count)
        return torch.empty(count, self.dim, dtype=self.dtype, device="cpu")


def _occurrences(ids: Tensor, numbers: NDArray[np.int32] | None) -> Tensor:
    """How often each of the ids is in its batch."""
    if numbers is not None:
        return torch.from_numpy(np.bincount(numbers, minlength=len(ids)))
    _, places, counts = torch.unique(ids, return_inverse=True, return_counts=True)
    occurrences: Tensor = counts[places]
    return occurrences
