"""torch.nn's Embedding and EmbeddingBag, with their weights on the servers."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.base import EmbeddingModule, flat_ids, shape_of
from gradwire.torch._embedding.table import Table, tables_of

__all__ = ["Embedding", "EmbeddingBag", "load_embeddings", "save_embeddings"]

Models = nn.Module | Iterable[nn.Module]


@untraced
class Embedding(EmbeddingModule):
    """torch.nn.Embedding(sparse=True) on the servers. Train it with an EmbeddingOptimizer.

    Every rank makes the same ones in the same order. With `num_embeddings=None`, any int64 is an id. The keywords are
    `store`, `name`, `in_state_dict`, and those of Store.init_table. Rows start as in torch: standard normal, with a
    seed from torch's generator.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        super().__init__(num_embeddings, embedding_dim, padding_idx, _weight, device=device, dtype=dtype, **keywords)
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *arguments: Any, **keywords: Any) -> Embedding:
        """Stores rank 0's `embeddings`, and keeps no reference to them. The rest is as after `embedding_dim`."""
        keywords["_weight"] = embeddings
        return cls(*shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(flat_ids(input)).view(*input.shape, self.embedding_dim)


@untraced
class EmbeddingBag(EmbeddingModule):
    """torch.nn.EmbeddingBag on the servers. See Embedding for the keywords."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq)
        if mode not in ("sum", "mean", "max"):
            raise ArgumentError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        super().__init__(num_embeddings, embedding_dim, padding_idx, _weight, device=device, dtype=dtype, **keywords)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *arguments: Any, **keywords: Any) -> EmbeddingBag:
        """Stores rank 0's `embeddings`, and keeps no reference to them. The rest is as after `embedding_dim`."""
        keywords["_weight"] = embeddings
        return cls(*shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        ids = flat_ids(input)
        rows = self._look_up(ids)
        # torch reduces the bags, over a table that has one row for each position of the input.
        positions, padding = torch.arange(len(ids), device="cpu"), None
        if self.padding_idx is not None and len(padded := positions[ids == self.padding_idx]):
            padding = int(padded[0])
            positions[padded] = padding
        return functional.embedding_bag(
            positions.view(input.shape).to(rows.device, input.dtype),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def save_embeddings(model: Models, directory: str | os.PathLike[str]) -> None:
    """Saves the store that holds the model's tables, with their optimizer's state. Every rank calls it."""
    store = store_of(tables_in(model))
    # No rank is reading any more when the rows that one has loaded reach the servers.
    store.barrier()
    store.save(directory)


def load_embeddings(model: Models, directory: str | os.PathLike[str]) -> None:
    """Restores what save_embeddings wrote. Tables match by name. Every rank calls it."""
    tables = tables_in(model)
    store = store_of(tables)
    # The store would leave a table that the checkpoint lacks as it is, and so untrained, in silence.
    saved = _saved_names(directory) if store.rank == 0 else None
    lacking = torch.tensor([saved is not None and table.name not in saved for table in tables], device="cpu").int()
    store.allreduce(lacking, "max", "tables that a checkpoint lacks")
    if missing := [table.name for table, is_lacking in zip(tables, lacking, strict=True) if is_lacking]:
        raise ArgumentError(
            f"the checkpoint in {directory} lacks the tables {missing}; make the modules in the order "
            "of the program that saved it, or give them the same name= in both"
        )
    _refuse_to_overwrite_others(store, (saved or set()) - {table.name for table in tables}, directory)
    store.load(directory)
    for table in tables_of(store):
        table.drop_prefetches()
        table.loaded_by.add("load_embeddings")


def _refuse_to_overwrite_others(store: Store, others: set[object], directory: str | os.PathLike[str]) -> None:
    """A checkpoint restores its whole store, which another model may share. Only rank 0 knows the `others` in it."""

    def at_risk() -> list[str]:
        changed = [table for table in tables_of(store) if table.has_stepped or "load_state_dict" in table.loaded_by]
        return sorted(table.name for table in changed if table.name in others)

    if at_risk():
        gc.collect()  # A model that the program has dropped may linger in a cycle.
    names = at_risk()
    if store.allreduce(torch.tensor(len(names), device="cpu"), "max", "tables that a checkpoint would overwrite"):
        raise ArgumentError(
            f"the checkpoint in {directory} would also overwrite the trained tables of another model in this store, "
            f"{names or 'which rank 0 names'}; pass a list of both models, or give each model its own store="
        )


def _saved_names(directory: str | os.PathLike[str]) -> set[object] | None:
    """None if the manifest cannot be read, which Store.load will explain."""
    try:
        manifest = json.loads(Path(directory, "gradwire-checkpoint.json").read_bytes())
        sections = manifest.get("sections")
        if sections is None:
            latest = manifest.get("files") or manifest["chain"][-1]
            sections = map(json.loads, Path(directory, latest["keys"]["name"]).read_bytes().splitlines())
        return {key.get("name", key.get("number")) for section in sections for key in section.get("keys") or []}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def tables_in(models: Models) -> list[Table]:
    roots = list(models) if isinstance(models, Iterable) and not isinstance(models, nn.Module) else [models]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise ArgumentError("expected a model or a list of modules, and not their parameters")
    modules = [module for root in roots for module in root.modules() if isinstance(module, EmbeddingModule)]
    found = [module._table for module in modules if module._table is not None]
    if not found:
        raise ArgumentError("the model holds no gradwire.torch.Embedding or EmbeddingBag whose rows are on the servers")
    return list(dict.fromkeys(found))


def store_of(tables: list[Table]) -> Store:
    for table in tables:
        if table.store is not tables[0].store:
            raise ArgumentError(
                f"the tables {tables[0].name!r} and {table.name!r} are in different stores; "
                "give them one store, or pass each store's modules in a call of their own"
            )
    return tables[0].store


def _refuse_unsupported(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None:
        raise NotImplementedError("gradwire does not support max_norm, by which a lookup writes; normalize the output")
    if scale_grad_by_freq:
        raise NotImplementedError("gradwire does not support scale_grad_by_freq, as torch's sparse gradients do not")
