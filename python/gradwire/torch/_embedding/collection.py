"""Many tables and features behind one lookup."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.base import checked_store
from gradwire.torch._embedding.modules import EmbeddingBag, pool_together, prefetch_together
from gradwire.torch._embedding.pooling import Bags, as_integers
from gradwire.torch._embedding.table import next_name

_JAGGED_METHODS = ("keys", "values", "offsets", "weights_or_none", "stride_per_key", "inverse_indices_or_none")


class _Tables(nn.Module):
    """Unlike in a ModuleDict, a table may be called "items" or "values"."""

    def __getitem__(self, name: str) -> EmbeddingBag:
        table = self._modules[name]
        assert isinstance(table, EmbeddingBag)
        return table


@untraced
class EmbeddingBagCollection(nn.Module):
    """An EmbeddingBag for each table, all looked up in one call on the servers.

    `tables` maps each name to EmbeddingBag's keywords and its "features", which by default are that name alone. As in
    TorchRec the mode is "sum" by default, and a table's module is `embedding_bags[name]`. Every rank makes the same.
    """

    def __init__(
        self,
        tables: Mapping[str, Mapping[str, Any]],
        *,
        store: Store | None = None,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_bags = _Tables()
        self._table_of = _tables_by_feature(tables, self.embedding_bags)
        store = checked_store(store)
        self.name = next_name(store) if name is None else name
        shared = {"num_embeddings": None, "mode": "sum", "store": store, "device": device, "dtype": dtype}
        for table, options in tables.items():
            keywords = {**shared, "name": f"{self.name}.{table}", **options}
            keywords.pop("features", None)
            self.embedding_bags.add_module(table, EmbeddingBag(**keywords))

    def forward(self, features: Any) -> dict[str, Tensor]:
        """Returns a row for each bag of each feature that is given.

        `features` is TorchRec's KeyedJaggedTensor, or maps names to ids, (ids, offsets) or (ids, offsets, weights).
        Without offsets, each row of 2-D ids is a bag, and so is each of 1-D ids.
        """
        bags = self._read(features)
        pooled = dict(zip(bags, pool_together(list(map(self._module_of, bags)), list(bags.values())), strict=True))
        if not isinstance(features, Mapping) and (inverse := features.inverse_indices_or_none()) is not None:
            # The batch had each distinct bag once.
            for key, samples in zip(*inverse, strict=True):
                if key in pooled:
                    pooled[key] = pooled[key].index_select(0, samples.to(pooled[key].device))
        return pooled

    def prefetch(self, features: Any, *, stale: bool = False) -> None:
        """EmbeddingBag.prefetch, for what a later forward pass will be given."""
        bags = self._read(features)
        ids = [one.ids for one in bags.values()]
        prefetch_together(list(map(self._module_of, bags)), ids, stale=stale, training=self.training)

    def _module_of(self, feature: str) -> EmbeddingBag:
        if feature not in self._table_of:
            raise ArgumentError(f"no table has the feature {feature!r}; the features are {list(self._table_of)}")
        return self.embedding_bags[self._table_of[feature]]

    def _read(self, features: Any) -> dict[str, Bags]:
        if isinstance(features, Mapping):
            return {name: self._read_feature(name, given) for name, given in features.items()}
        if not all(hasattr(features, method) for method in _JAGGED_METHODS):
            raise ArgumentError(f"expected a dict of features or a KeyedJaggedTensor, not a {type(features).__name__}")
        return self._read_jagged(features)

    def _read_feature(self, name: str, given: Any) -> Bags:
        module = self._module_of(name)
        parts = given if isinstance(given, tuple | list) else (given,)
        try:
            if not 1 <= len(parts) <= 3:
                raise ArgumentError(f"expected ids, (ids, offsets) or (ids, offsets, weights), not {len(parts)} items")
            padded: list[Any] = [*parts, None, None]
            ids, offsets, weights = padded[:3]
            if offsets is None and isinstance(ids, Tensor) and ids.ndim == 1:
                ids, weights = ids[:, None], weights[..., None] if isinstance(weights, Tensor) else weights
            return Bags.of(ids, offsets, weights, module.mode, module.include_last_offset)
        except ArgumentError as refusal:
            raise ArgumentError(f"feature {name!r}: {refusal}") from None

    def _read_jagged(self, jagged: Any) -> dict[str, Bags]:
        """As in TorchRec, a batch may also have features for other modules."""
        ids, offsets = as_integers(jagged.values(), "ids"), as_integers(jagged.offsets(), "offsets")
        weights, counts = jagged.weights_or_none(), jagged.stride_per_key()
        if len(offsets) != sum(counts) + 1 or not 0 <= offsets.min() <= offsets.max() <= len(ids):
            raise ArgumentError(f"the KeyedJaggedTensor's offsets do not fit its {sum(counts)} bags and {len(ids)} ids")
        bags, first = {}, 0
        for name, count in zip(jagged.keys(), counts, strict=True):
            if name in self._table_of:
                mode, start, end = self._module_of(name).mode, int(offsets[first]), int(offsets[first + count])
                if weights is not None and mode != "sum":
                    raise ArgumentError(f'the batch has weights, which need mode="sum", but {name!r} has {mode!r}')
                starts, own = offsets[first : first + count] - start, None if weights is None else weights[start:end]
                bags[name] = Bags(ids[start:end], count, starts, own, mode)
            first += count
        return bags


def _tables_by_feature(tables: Mapping[str, Mapping[str, Any]], holder: nn.Module) -> dict[str, str]:
    if not (isinstance(tables, Mapping) and tables):
        raise ArgumentError('tables must map names to options, as in {"users": {"embedding_dim": 64}}')
    table_of: dict[str, str] = {}
    for table, options in tables.items():
        if not isinstance(table, str) or not table or "." in table or hasattr(holder, table):
            raise ArgumentError(f'torch cannot name a module {table!r}; rename the table, and give it "features"')
        if not (isinstance(options, Mapping) and "embedding_dim" in options):
            raise ArgumentError(f'the options of the table {table!r} must be a dict that has "embedding_dim"')
        features = options.get("features", [table])
        if not (isinstance(features, list | tuple) and features and all(isinstance(name, str) for name in features)):
            raise ArgumentError(f"the features of the table {table!r} must be a list of names, not {features!r}")
        for feature in features:
            if feature in table_of:
                raise ArgumentError(f"the feature {feature!r} is in the tables {table_of[feature]!r} and {table!r}")
            table_of[feature] = table
    return table_of
