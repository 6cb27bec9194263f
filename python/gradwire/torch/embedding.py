"""torch.nn's Embedding and EmbeddingBag, with their weights on the servers."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwire import _abi
from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._collectives import plain
from gradwire.torch._table import Table, default_store, next_name

__all__ = ["Embedding", "EmbeddingBag", "load_embeddings", "save_embeddings"]

Models = nn.Module | Iterable[nn.Module]
_Self = TypeVar("_Self", bound="_ServerModule")

_INT64 = range(-(2**63), 2**63)
_MOST_COLUMNS = 16384


class _ServerModule(nn.Module):
    """What the two modules share. It has no parameter or buffer, so DDP and torch's optimizers pass it by."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        weight: Tensor | None,
        *,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        store: Store | None = None,
        name: str | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        if num_embeddings is not None:
            num_embeddings = _abi.c_integer(num_embeddings, "num_embeddings, unless it is None,", range(1, 2**63))
        self.num_embeddings = num_embeddings
        self.embedding_dim = _abi.c_integer(embedding_dim, "embedding_dim", range(1, _MOST_COLUMNS + 1))
        self.padding_idx = _padding_id(padding_idx, num_embeddings)
        if weight is not None:
            _check_weight(weight, (num_embeddings, embedding_dim), table_options)
            device, dtype = device or weight.device, dtype or weight.dtype
        # Follows Module.to, to tell which device and dtype the outputs should have.
        self._like = torch.empty(0, device=device, dtype=dtype)
        if not self._like.is_floating_point():
            raise ArgumentError(f"an embedding's dtype must be a real float, not {dtype}")
        if store is not None and not isinstance(store, Store):
            raise ArgumentError(f"store must come from gradwire.create, and not be a {type(store).__name__}")
        self.store = default_store() if store is None else store
        self.name = next_name(self.store) if name is None else name
        # As in torch, a given weight keeps its padding row.
        self._zeroed_id = self.padding_idx if weight is None else None
        if weight is None:
            options = {"initializer": "normal", "seed": zlib.crc32(str(self.name).encode()), **table_options}
            self.store.init_table(self.name, self.embedding_dim, height=num_embeddings, **options)
        else:
            self.store.init(self.name, plain(weight))
        stored = torch.float32 if weight is None else weight.dtype
        self._table = Table(self.store, self.name, self.embedding_dim, stored, self.padding_idx)

    def prefetch(self, input: Tensor, *, stale: bool = False) -> None:
        """Starts to pull the rows that a later forward pass will ask for with the same ids.

        The pull follows this step's push, so the results do not change. With `stale` it starts at once, and
        the rows miss this step's update.
        """
        self._table.prefetch(_flat_ids(input), stale=stale, training=self.training)

    def rows(self, ids: Tensor) -> Tensor:
        """A copy of these ids' weights, outside autograd and apart from any prefetch. One rank may call it alone."""
        flat = _flat_ids(ids)
        return self._as_output(flat, self._table.pull(flat).wait()).view(*ids.shape, self.embedding_dim)

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        self._table.anchor.requires_grad_(requires_grad)
        return self

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}, name={self.name!r}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError("this embedding's weight is on the servers; read some of it with rows(ids)")
        return super().__getattr__(name)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        self._like = fn(self._like)
        return self

    def _look_up(self, ids: Tensor) -> Tensor:
        return self._as_output(ids, self._table.look_up(ids))

    def _as_output(self, ids: Tensor, rows: Tensor) -> Tensor:
        if self._zeroed_id is not None:
            rows = rows.masked_fill((ids == self._zeroed_id).unsqueeze(1), 0)
        return rows.to(self._like)


class Embedding(_ServerModule):
    """torch.nn.Embedding(sparse=True) on the servers. Train it with an EmbeddingOptimizer.

    Every rank makes the same ones in the same order. With `num_embeddings=None`, any int64 is an id. The keywords are
    `store`, `name`, and those of Store.init_table, whose initializer here defaults to torch's, the standard normal.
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
        return cls(*_shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(_flat_ids(input)).view(*input.shape, self.embedding_dim)


class EmbeddingBag(_ServerModule):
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
        return cls(*_shape_of(embeddings), *arguments, **keywords).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        ids = _flat_ids(input)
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
    store_of(tables_in(model)).save(directory)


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
    store.load(directory)
    for table in tables:
        table.drop_prefetches()


def _saved_names(directory: str | os.PathLike[str]) -> set[object] | None:
    """None if the manifest cannot be read, which Store.load will explain."""
    try:
        sections = json.loads(Path(directory, "gradwire-checkpoint.json").read_bytes())["sections"]
        return {key.get("name", key.get("number")) for section in sections for key in section.get("keys") or []}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def tables_in(models: Models) -> list[Table]:
    roots = list(models) if isinstance(models, Iterable) and not isinstance(models, nn.Module) else [models]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise ArgumentError("expected a model or a list of modules; parameters() does not include the servers' tables")
    found = [module._table for root in roots for module in root.modules() if isinstance(module, _ServerModule)]
    if not found:
        raise ArgumentError("the model holds no gradwire.torch.Embedding or EmbeddingBag")
    return list(dict.fromkeys(found))


def store_of(tables: list[Table]) -> Store:
    for table in tables:
        if table.store is not tables[0].store:
            raise ArgumentError(
                f"the tables {tables[0].name!r} and {table.name!r} are in different stores; "
                "give them one store, or pass each store's modules in a call of their own"
            )
    return tables[0].store


def _flat_ids(input: object) -> Tensor:
    """A copy, since the caller may refill its batch before the step."""
    if not isinstance(input, Tensor) or input.dtype not in (torch.int32, torch.int64):
        kind = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise ArgumentError(f"an embedding's ids must be a tensor of torch.int64 or torch.int32, not {kind}")
    if input.is_nested or input.layout != torch.strided:
        raise ArgumentError("an embedding's ids must be a plain tensor; for ragged bags, pass flat ids and offsets")
    with torch.inference_mode(False):
        return input.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format).view(-1)


def _padding_id(padding_idx: int | None, height: int | None) -> int | None:
    if padding_idx is None:
        return None
    if height is None:
        return _abi.c_integer(padding_idx, "padding_idx", _INT64)
    return _abi.c_integer(padding_idx, "padding_idx", range(-height, height)) % height


def _shape_of(embeddings: Tensor) -> tuple[int, int]:
    if plain(embeddings).ndim != 2:
        raise ArgumentError(f"pretrained embeddings must have 2 dimensions, not the shape {tuple(embeddings.shape)}")
    return embeddings.shape[0], embeddings.shape[1]


def _check_weight(weight: Tensor, shape: tuple[int | None, int], table_options: dict[str, Any]) -> None:
    if _shape_of(weight) != shape or not weight.is_floating_point():
        raise ArgumentError(f"the weight must be floats of shape {shape}, not {weight.dtype} of {tuple(weight.shape)}")
    if table_options:
        raise ArgumentError(f"pretrained embeddings are not a hash table, so they take no {', '.join(table_options)}")


def _refuse_unsupported(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None:
        raise NotImplementedError("gradwire does not support max_norm, by which a lookup writes; normalize the output")
    if scale_grad_by_freq:
        raise NotImplementedError("gradwire does not support scale_grad_by_freq, as torch's sparse gradients do not")
