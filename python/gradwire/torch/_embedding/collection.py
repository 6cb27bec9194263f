"""Many tables and features behind one lookup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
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

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


@untraced
class EmbeddingBagCollection(nn.Module):
    """An EmbeddingBag for each table, all looked up in one call on the servers.

    `tables` maps each name to EmbeddingBag's keywords and its "features", which by default are that name alone. As in
    TorchRec the mode is "sum" by default, a table's module is `embedding_bags[name]`, and a feature of several tables
    has an output "FEATURE@TABLE" for each. Every rank makes the same.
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
        self._sources = _sources_by_output(tables, self.embedding_bags)
        self._outputs_of: dict[str, list[str]] = {}
        for output, (feature, _) in self._sources.items():
            self._outputs_of.setdefault(feature, []).append(output)
        store = checked_store(store)
        self.name = next_name(store) if name is None else name
        shared = {"num_embeddings": None, "mode": "sum", "store": store, "device": device, "dtype": dtype}
        for table, options in tables.items():
            keywords = {**shared, "name": f"{self.name}.{table}", **options}
            keywords.pop("features", None)
            self.embedding_bags.add_module(table, EmbeddingBag(**keywords))

    @property
    def store(self) -> Store:
        """That of its first table, which the others share unless they name their own."""
        return self._module_of(next(iter(self._sources))).store

    def forward(self, features: Any) -> dict[str, Tensor]:
        """Returns a row for each bag of each feature that is given.

        `features` is TorchRec's KeyedJaggedTensor, or maps names to ids, (ids, offsets) or (ids, offsets, weights).
        Without offsets, each row of 2-D ids is a bag, and so is each of 1-D ids.
        """
        bags = self._read(features)
        pooled = dict(zip(bags, pool_together(list(map(self._module_of, bags)), list(bags.values())), strict=True))
        if not isinstance(features, Mapping) and (inverse := features.inverse_indices_or_none()) is not None:
            # The batch had each distinct bag once.
            samples = dict(zip(*inverse, strict=True))
            for output, rows in pooled.items():
                if (feature := self._sources[output][0]) in samples:
                    pooled[output] = rows.index_select(0, samples[feature].to(rows.device))
        return pooled

    def prefetch(self, features: Any, *, stale: bool = False) -> None:
        """EmbeddingBag.prefetch, for what a later forward pass will be given."""
        bags = self._read(features)
        ids = [one.ids for one in bags.values()]
        prefetch_together(list(map(self._module_of, bags)), ids, stale=stale, training=self.training)

    def _module_of(self, output: str) -> EmbeddingBag:
        return self.embedding_bags[self._sources[output][1]]

    def _outputs(self, feature: str) -> list[str]:
        if feature not in self._outputs_of:
            raise ArgumentError(f"no table has the feature {feature!r}; the features are {list(self._outputs_of)}")
        return self._outputs_of[feature]

    def _read(self, features: Any) -> dict[str, Bags]:
        """The bags of each output."""
        if isinstance(features, Mapping):
            return {out: self._read_feature(out, features[name]) for name in features for out in self._outputs(name)}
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
        """As in TorchRec, a batch may also have features for other modules, and outputs are in the tables' order."""
        ids, offsets = as_integers(jagged.values(), "ids"), as_integers(jagged.offsets(), "offsets")
        weights, counts = jagged.weights_or_none(), jagged.stride_per_key()
        if len(offsets) != sum(counts) + 1 or not 0 <= offsets.min() <= offsets.max() <= len(ids):
            raise ArgumentError(f"the KeyedJaggedTensor's offsets do not fit its {sum(counts)} bags and {len(ids)} ids")
        bags, first = {}, 0
        for name, count in zip(jagged.keys(), counts, strict=True):
            for output in self._outputs_of.get(name, ()):
                mode, start, end = self._module_of(output).mode, int(offsets[first]), int(offsets[first + count])
                if weights is not None and mode != "sum":
                    raise ArgumentError(f'the batch has weights, which need mode="sum", but {name!r} has {mode!r}')
                starts, own = offsets[first : first + count] - start, None if weights is None else weights[start:end]
                bags[output] = Bags(ids[start:end], count, starts, own, mode)
            first += count
        return {output: bags[output] for output in self._sources if output in bags}


def _sources_by_output(tables: Mapping[str, Mapping[str, Any]], holder: nn.Module) -> dict[str, tuple[str, str]]:
    """Each output's feature and table."""
    if not (isinstance(tables, Mapping) and tables):
        raise ArgumentError('tables must map names to options, as in {"users": {"embedding_dim": 64}}')
    pairs: list[tuple[str, str]] = []
    for table, options in tables.items():
        if not isinstance(table, str) or not table or "." in table or hasattr(holder, table):
            raise ArgumentError(f'torch cannot name a module {table!r}; rename the table, and give it "features"')
        if not (isinstance(options, Mapping) and "embedding_dim" in options):
            raise ArgumentError(f'the options of the table {table!r} must be a dict that has "embedding_dim"')
        features = options.get("features", [table])
        if not (isinstance(features, list | tuple) and features and all(isinstance(name, str) for name in features)):
            raise ArgumentError(f"the features of the table {table!r} must be a list of names, not {features!r}")
        pairs += [(feature, table) for feature in features]
    uses = Counter(feature for feature, _ in pairs)
    outputs = [feature if uses[feature] == 1 else f"{feature}@{table}" for feature, table in pairs]
    if repeated := [output for output, count in Counter(outputs).items() if count > 1]:
        raise ArgumentError(f"two outputs would be called {repeated[0]!r}; list each feature of a table once")
    return dict(zip(outputs, pairs, strict=True))
