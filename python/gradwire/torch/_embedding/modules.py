"""torch.nn's Embedding and EmbeddingBag, with their weights on the servers."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding import exchange, pooling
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
        keywords |= {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        super().__init__(num_embeddings, embedding_dim, padding_idx, _weight, device=device, dtype=dtype, **keywords)
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *arguments: Any, **keywords: Any) -> Embedding:
        """Stores rank 0's `embeddings`, and keeps no reference to them. The rest is as after `embedding_dim`."""
        keywords["_weight"] = embeddings
        return cls(*shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor) -> Tensor:
        if pooling.is_jagged(input):
            jagged: Any = input
            rows = Embedding.forward(self, jagged.values())
            return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets())
        ids = flat_ids(input)
        if (table := self._table_for_lookup()) is None:
            options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
            return functional.embedding(input.to(self.weight.device), self.weight, *options)
        [rows] = exchange.look_up([exchange.Lookup(table, ids)])
        return table.as_output(table.mask_padding(ids, rows)).view(*input.shape, self.embedding_dim)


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
        if mode not in pooling.MODES:
            raise ArgumentError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        if mode == "max" and scale_grad_by_freq:
            raise ArgumentError('as in torch, mode="max" does not take scale_grad_by_freq')
        keywords |= {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        super().__init__(num_embeddings, embedding_dim, padding_idx, _weight, device=device, dtype=dtype, **keywords)
        assert self._table is not None
        self._table.shows_padding = False
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *arguments: Any, **keywords: Any) -> EmbeddingBag:
        """Stores rank 0's `embeddings`, and keeps no reference to them. The rest is as after `embedding_dim`."""
        keywords["_weight"] = embeddings
        return cls(*shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        bags = pooling.Bags.of(input, offsets, per_sample_weights, self.mode, self.include_last_offset)
        return pool_together([self], [bags])[0]

    def prefetch(self, input: Tensor, *, stale: bool = False) -> None:
        prefetch_together([self], [pooling.as_integers(input, "ids")], stale=stale, training=self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _pool_own_weight(self, bags: pooling.Bags) -> Tensor:
        ids = torch.tensor(bags.ids, device=self.weight.device)
        if bags.offsets is None:
            offsets = torch.arange(bags.count, device=ids.device) * (len(ids) // max(bags.count, 1))
        else:
            offsets = torch.tensor(bags.offsets, device=ids.device)
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode
        return functional.embedding_bag(
            ids, self.weight, offsets, *options, per_sample_weights=bags.weights, padding_idx=self.padding_idx
        )


def pool_together(modules: Sequence[EmbeddingBag], features: Sequence[pooling.Bags]) -> list[Tensor]:
    """Each module's output for its feature. A module may be listed for several."""
    tables = [module._table_for_lookup() for module in modules]
    served = [bags for table, bags in zip(tables, features, strict=True) if table is not None]
    pooled = iter(pooling.pool([table for table in tables if table is not None], served))
    return [
        module._pool_own_weight(bags) if table is None else next(pooled)
        for module, table, bags in zip(modules, tables, features, strict=True)
    ]


def prefetch_together(
    modules: Sequence[EmbeddingBag], ids: Sequence[pooling.Integers], *, stale: bool, training: bool
) -> None:
    tables = [module._table for module in modules if module._table is not None]
    served = [some for module, some in zip(modules, ids, strict=True) if module._table is not None]
    exchange.prefetch(pooling.distinct_lookups(tables, served), stale=stale, training=training)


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
        table.prefetches.clear()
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
        sections = _sections(Path(directory))
        return {key.get("name", key.get("number")) for section in sections for key in section.get("keys") or []}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _sections(folder: Path) -> Any:
    tried = None
    while (manifest := json.loads((folder / "gradwire-checkpoint.json").read_bytes())) != tried:
        if "sections" in manifest:
            return manifest["sections"]
        latest = manifest.get("files") or manifest["chain"][-1]
        try:
            return map(json.loads, (folder / latest["keys"]["name"]).read_bytes().splitlines())
        except OSError:
            tried = manifest  # A newer save may have just replaced the manifest, and removed its files.
    raise FileNotFoundError(folder)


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
