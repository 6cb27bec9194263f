"""What Embedding and EmbeddingBag share: a table, and the parts of nn.Module that have to reach it."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradwire._binding import abi
from gradwire.errors import ArgumentError
from gradwire.store import Store, create
from gradwire.torch._common.collectives import plain
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding import exchange, table_state
from gradwire.torch._embedding.placeholder import Placeholder, hide_from_optimizers_and_ddp
from gradwire.torch._embedding.pooling import as_integers
from gradwire.torch._embedding.table import Table, default_store, next_name

_Self = TypeVar("_Self", bound="EmbeddingModule")

_INT64 = range(-(2**63), 2**63)
_MOST_COLUMNS = 16384


@untraced
class EmbeddingModule(nn.Module):
    """Its parameter "weight" is its table's placeholder.

    A deep copy or an unpickled module shares nothing with the original. If it is bounded it has no table, and "weight"
    is an ordinary parameter. Otherwise its table is in a local store of its own.
    """

    # A state_dict records this. Version 1 never held a table.
    _version = 2
    # A pickled module may lack these.
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = False

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        weight: Tensor | None,
        *,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        store: Store | None = None,
        name: str | None = None,
        in_state_dict: bool = True,
        **table_options: Any,
    ) -> None:
        super().__init__()
        if num_embeddings is not None:
            num_embeddings = abi.c_integer(num_embeddings, "num_embeddings, unless it is None,", range(1, 2**63))
        self.num_embeddings = num_embeddings
        self.embedding_dim = abi.c_integer(embedding_dim, "embedding_dim", range(1, _MOST_COLUMNS + 1))
        self.padding_idx = _padding_id(padding_idx, num_embeddings)
        if weight is not None:
            _check_weight(weight, (num_embeddings, embedding_dim), table_options)
            device, dtype = device or weight.device, dtype or weight.dtype
        like = torch.empty(0, self.embedding_dim, device=device, dtype=dtype)
        if not like.is_floating_point():
            raise ArgumentError(f"an embedding's dtype must be a real float, not {dtype}")
        if max_norm is not None and not (_is_positive(max_norm) and _is_positive(norm_type)):
            raise ArgumentError(f"max_norm and norm_type must be numbers above 0, not {max_norm!r} and {norm_type!r}")
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        if not isinstance(in_state_dict, bool):
            raise ArgumentError(f"in_state_dict must be True or False, not {in_state_dict!r}")
        self.in_state_dict = in_state_dict
        self.store = checked_store(store)
        self.name = next_name(self.store) if name is None else name
        if weight is None:
            self.store.init_table(self.name, self.embedding_dim, height=num_embeddings, **_with_seed(table_options))
        else:
            self.store.init(self.name, plain(weight))
        self._table: Table | None = None
        table = Table(self.store, self.name, num_embeddings, like, self.padding_idx, weight)
        table.counts_occurrences = (table_options.get("admit_after") or 1) > 1
        table.is_selective |= any(table_options.get(limit) for limit in ("max_rows", "max_bytes", "max_age"))
        self._attach(table)

    def prefetch(self, input: Tensor, *, stale: bool = False) -> None:
        """Starts to pull the rows that a later forward pass will ask for with the same ids.

        The pull follows this step's push, so the results do not change. With `stale` it starts at once, and
        the rows miss this step's update.
        """
        if self._table is not None:
            exchange.prefetch([exchange.Lookup(self._table, flat_ids(input))], stale=stale, training=self.training)

    def rows(self, ids: Tensor) -> Tensor:
        """A copy of these ids' weights, outside autograd and apart from any prefetch. One rank may call it alone."""
        flat = flat_ids(ids)
        if (table := self._table_for_lookup()) is None:
            rows = functional.embedding(flat.to(self.weight.device), self.weight.detach())
        else:
            rows = table.as_output(table.mask_padding(flat, table.pull(flat).wait()))
        return rows.view(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}, name={self.name!r}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and self._table is not None:
            raise ArgumentError(
                "this embedding's weight is on the servers, and cannot be replaced or tied; "
                'use from_pretrained, or load_state_dict({"weight": values})'
            )
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Any:
        # The placeholder is empty, so code that read it as the weight would get no rows and no error.
        if name == "weight" and self._table is not None:
            raise AttributeError(
                "this embedding's weight is on the servers; read it with rows(ids) or state_dict(), "
                "and freeze it with requires_grad_(False)"
            )
        return super().__getattr__(name)

    def _attach(self, table: Table) -> None:
        hide_from_optimizers_and_ddp()
        table.placeholder = Placeholder.of(table, table.placeholder.detach(), table.placeholder.requires_grad)
        self._table = table
        self._parameters["weight"] = table.placeholder
        self._handed_out: tuple[table_state.Entries, list[int]] | None = None

    @contextlib.contextmanager
    def _without_placeholder(self, table: Table) -> Iterator[None]:
        """Lets nn.Module's own code deal with hooks, and with whatever a subclass has added."""
        self._parameters["weight"] = None
        try:
            yield
        finally:
            self._parameters["weight"] = table.placeholder

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        if (table := self._table) is None:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            return self
        with self._without_placeholder(table):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            old = table.placeholder
            like = fn(torch.empty(old.shape, device=old.device, dtype=old.dtype))
            if like.is_meta == old.is_meta:
                old.data = like
            else:
                table.placeholder = Placeholder.of(table, like, old.requires_grad)
        return self

    def _table_for_lookup(self) -> Table | None:
        """None in a copy that has an ordinary weight. As in torch, the options may have been assigned since."""
        if (table := self._table) is not None:
            if self._handed_out is not None:
                self._check_handed_out(table)
            table.max_norm, table.norm_type = self.max_norm, self.norm_type
            table.scales_by_frequency = self.scale_grad_by_freq
        return table

    def _check_handed_out(self, table: Table) -> None:
        """In torch, a write to a state_dict's tensor changes the module, and moving averages rely on that."""
        handed_out, self._handed_out = self._handed_out, None
        if handed_out is None or (now := table_state.checksum(handed_out[0])) == handed_out[1]:
            return
        # A broadcast of the state_dict from a rank that has loaded it brings the rows that the servers have already.
        if now != table_state.checksum(table_state.read(table)):
            raise ArgumentError(
                f"the state_dict() of the table {self.name!r} was changed in place, but it is only a copy of the "
                "rows; pass it to load_state_dict(), or clone it before changing it"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if (table := self._table) is None:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        if self.in_state_dict:
            self._check_handed_out(table)
            entries = table_state.read(table)
            self._handed_out = entries, table_state.checksum(entries)
            destination.update({prefix + name: tensor for name, tensor in entries.items()})
            if table.is_hashed and table.height is not None:
                metadata["initializer"] = table_state.initializer_of(table.source)
        else:
            metadata["left_out"] = True
        with self._without_placeholder(table):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        table = self._table
        with contextlib.nullcontext() if table is None else self._without_placeholder(table):
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        if table is None:
            return
        keys = {prefix + name: name for name in table_state.entry_names(table)}
        unexpected_keys[:] = [key for key in unexpected_keys if key not in keys]
        if missing := [key for key in keys if key not in state_dict]:
            on_purpose = not self.in_state_dict or local_metadata.get("left_out") or local_metadata.get("version") == 1
            if len(missing) < len(keys) or not on_purpose:
                missing_keys.extend(missing)
            return
        entries = {name: state_dict[key] for key, name in keys.items()}
        self._handed_out = None
        try:
            table_state.load(table, entries, local_metadata.get("initializer"))
        except ArgumentError as refusal:
            error_msgs.append(f"While loading {', '.join(keys)}: {refusal}")
        else:
            table.loaded_by.add("load_state_dict")

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if (table := self._table) is None:
            return state
        entries, like = table_state.read(table), table.placeholder
        state = {name: value for name, value in state.items() if name not in ("store", "_handed_out")}
        values = torch.empty(0, table.dim) if table.height is None else entries["weight"]
        weight = nn.Parameter(values.to(like.device, like.dtype), like.requires_grad)
        state |= {"_table": None, "_parameters": {**self._parameters, "weight": weight}}
        if table.height is None:
            options = table_state.options_of(table)
            state["_unbounded"] = entries, {name: options[name] for name in ("admit_after", "dtype")}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (unbounded := vars(self).pop("_unbounded", None)) is None:
            return
        entries, options = unbounded
        self.store = create("local")
        self.store.init_table(self.name, self.embedding_dim, **options)
        table = Table(self.store, self.name, None, self.weight.detach(), self.padding_idx, None)
        table.placeholder.requires_grad_(self.weight.requires_grad)
        table.is_copy = True
        table_state.write(table, entries)
        self._attach(table)


def flat_ids(input: object) -> Tensor:
    """A copy, since the caller may refill its batch before the step."""
    with torch.inference_mode(False):
        return torch.from_numpy(as_integers(input, "ids").copy())


def checked_store(store: Store | None) -> Store:
    if store is not None and not isinstance(store, Store):
        raise ArgumentError(f"store must come from gradwire.create, and not be a {type(store).__name__}")
    return default_store() if store is None else store


def _is_positive(number: object) -> bool:
    return isinstance(number, numbers.Real) and float(number) > 0


def shape_of(embeddings: Tensor) -> tuple[int, int]:
    if plain(embeddings).ndim != 2:
        raise ArgumentError(f"pretrained embeddings must have 2 dimensions, not the shape {tuple(embeddings.shape)}")
    return embeddings.shape[0], embeddings.shape[1]


def _with_seed(table_options: dict[str, Any]) -> dict[str, Any]:
    """Every rank draws, though only rank 0's seed counts, so that generators which were in step stay so."""
    options = {"initializer": "normal", **table_options}
    options["dtype"] = options.pop("row_dtype", "float32")  # A module's own dtype is that of its output.
    if options.get("seed") is None and options["initializer"] != "zeros":
        options["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
    return options


def _padding_id(padding_idx: int | None, height: int | None) -> int | None:
    if padding_idx is None:
        return None
    if height is None:
        return abi.c_integer(padding_idx, "padding_idx", _INT64)
    return abi.c_integer(padding_idx, "padding_idx", range(-height, height)) % height


def _check_weight(weight: Tensor, shape: tuple[int | None, int], table_options: dict[str, Any]) -> None:
    if shape_of(weight) != shape or not weight.is_floating_point():
        raise ArgumentError(f"the weight must be floats of shape {shape}, not {weight.dtype} of {tuple(weight.shape)}")
    if table_options:
        raise ArgumentError(f"pretrained embeddings are not a hash table, so they take no {', '.join(table_options)}")
