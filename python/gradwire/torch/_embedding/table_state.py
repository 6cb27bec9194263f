"""A table's entries in a state_dict. One rank alone may read or write them, since no call here is a collective.

A bounded table is one entry, "weight", as in torch. Any other is "ids" in ascending order, their "rows", and the
"initializer" that gives every other id its row, as the bytes of a JSON object.

The ranks share one table, but under DDP a load changes only the loading rank's model. So in a sync store a rank reads
what it has loaded from a local copy, and the servers get it at that rank's next step. Before the first step they get it
at once, since a job may resume by loading on one rank.

Every rank may write the same entries at once, and one may be training before another has begun. So a write only ever
moves a row to its final value: it never clears the table first.
"""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.store import create
from gradwire.torch._embedding.table import Table

Entries = dict[str, Tensor]

_INITIALIZER_OPTIONS = ("initializer", "mean", "scale", "seed")
# The least that a row takes of max_bytes beside its weights.
_BOOKKEEPING_BYTES = 32


def entry_names(table: Table) -> tuple[str, ...]:
    return ("ids", "rows", "initializer") if table.height is None else ("weight",)


def options_of(table: Table) -> dict[str, Any]:
    options: dict[str, Any] = table.store.table_info(table.name)["options"]
    return options


def initializer_of(table: Table) -> dict[str, Any]:
    options = options_of(table)
    return {name: options[name] for name in _INITIALIZER_OPTIONS}


def read(table: Table) -> Entries:
    table = table.source
    if table.height is not None:
        return {"weight": table.whole_weight()}
    ids, rows = [torch.empty(0, dtype=torch.int64, device="cpu")], [table.new_rows(0)]
    count = 0
    for some_ids, some_rows in table.store.scan_rows(table.name):
        count += len(some_ids)
        table.check_size(count)
        ids.append(torch.from_numpy(some_ids))
        rows.append(torch.from_numpy(some_rows))
    ascending, order = torch.cat(ids).sort(stable=True)
    # While others train, a row may be evicted and stored again, and so be met twice. The later one is the newer.
    ascending, repeats = torch.unique_consecutive(ascending, return_counts=True)
    order = order[repeats.cumsum(0) - 1]
    text = json.dumps(initializer_of(table)).encode()
    initializer = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    return {"ids": ascending, "rows": torch.cat(rows)[order], "initializer": initializer}


def load(table: Table, entries: Mapping[str, object], initializer: dict[str, Any] | None) -> None:
    """`initializer` is that of the bounded table which a weight came from. With it, untrained rows take no memory."""
    tensors = {name: _as_plain(name, value) for name, value in entries.items()}
    if "weight" in tensors:
        _check_weight(table, tensors["weight"])
    if not table.is_averaged:
        write(table, tensors, initializer)
        table.prefetches.clear()
        return
    copy = _local_twin(table)
    try:
        write(copy, tensors, initializer)
        if not table.has_stepped:
            write(table, tensors, initializer)
    except BaseException:
        copy.store.close()
        raise
    table.forget_load()
    table.prefetches.clear()
    table.loaded_copy = copy
    if table.has_stepped:
        kept = {name: tensor.clone() for name, tensor in tensors.items()}
        table.deferred_write = functools.partial(write, table, kept, initializer)


def write(table: Table, tensors: Entries, initializer: dict[str, Any] | None = None) -> None:
    if table.height is None:
        _write_rows(table, tensors["ids"], tensors["rows"], _parse_initializer(tensors["initializer"]))
    else:
        _write_weight(table, tensors["weight"], initializer if table.is_hashed else None)


def checksum(entries: Entries) -> list[int]:
    as_bytes = [tensor.detach().cpu().contiguous().view(torch.uint8) for tensor in entries.values()]
    return [zlib.crc32(tensor.numpy().data) for tensor in as_bytes]


def _local_twin(table: Table) -> Table:
    """An untrained table of the same kind, in a store of its own."""
    store, like = create("local"), table.new_rows(0)
    if table.is_hashed:
        options = options_of(table)
        options.update(dim=table.dim, max_memory=None)
        store.init_table(table.name, **options)
    else:
        assert table.height is not None
        store.init(table.name, table.new_rows(table.height).zero_())
    return Table(store, table.name, table.height, like, table.padding, None if table.is_hashed else like)


def _check_weight(table: Table, weight: Tensor) -> None:
    if weight.shape != (table.height, table.dim):
        raise ArgumentError(
            f"size mismatch: the weight has shape {tuple(weight.shape)}, and the table {(table.height, table.dim)}"
        )
    if table.is_hashed and table.shows_padding and table.padding is not None and weight[table.padding].any():
        raise ArgumentError(
            f"row {table.padding} is the padding, which reads as zeros here, but the weight has other values there; "
            "zero that row, or make the module with from_pretrained"
        )


def _write_weight(table: Table, weight: Tensor, initializer: dict[str, Any] | None) -> None:
    weight = weight.to(table.dtype)
    earlier = None if initializer is None else initializer_of(table)
    if initializer is not None:
        table.store.set_initializer(table.name, **initializer)
    ids = torch.arange(len(weight), device="cpu")
    stored = table.store.row_sparse_pull(table.name, ids, table.new_rows(len(ids)))
    changed = (table.mask_padding(ids, stored) != weight).any(1)
    try:
        _check_budget(table, int(changed.sum()))
    except ArgumentError:
        if earlier is not None:
            table.store.set_initializer(table.name, **earlier)
        raise
    table.store.set_rows(table.name, ids[changed], weight[changed])


def _write_rows(table: Table, ids: Tensor, rows: Tensor, initializer: dict[str, Any]) -> None:
    if ids.dtype != torch.int64 or ids.ndim != 1 or len(torch.unique(ids)) < len(ids):
        raise ArgumentError("the ids must be a 1-D tensor of distinct int64")
    if rows.shape != (len(ids), table.dim):
        raise ArgumentError(f"size mismatch: the rows have shape {tuple(rows.shape)}, not {(len(ids), table.dim)}")
    _check_budget(table, len(ids))
    table.store.set_initializer(table.name, **initializer)
    # Deleting could disturb the scan, so it comes after.
    stored = [torch.from_numpy(some_ids) for some_ids, _ in table.store.scan_rows(table.name)]
    if stored:
        stored_ids = torch.cat(stored)
        table.store.delete_rows(table.name, stored_ids[~torch.isin(stored_ids, ids)])
    table.store.set_rows(table.name, ids, rows.to(table.dtype))


def _check_budget(table: Table, count: int) -> None:
    """A table that evicts would take the rows, and then drop some of them."""
    if not table.is_hashed:
        return
    options = options_of(table)
    row_bytes = table.dim * getattr(torch, options["dtype"]).itemsize + _BOOKKEEPING_BYTES
    for limit, need in (("max_rows", count), ("max_bytes", count * row_bytes)):
        if options[limit] is not None and need > options[limit]:
            raise ArgumentError(f"{count} rows do not fit the table's {limit} of {options[limit]}; raise it")


def _as_plain(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta:
        raise ArgumentError(f"the {name} must be a dense tensor that has values, not this {type(value).__name__}")
    return value.detach().cpu()


def _parse_initializer(encoded: Tensor) -> dict[str, Any]:
    try:
        found = json.loads(bytes(encoded.tolist()))
        return {name: found[name] for name in _INITIALIZER_OPTIONS}
    except (ValueError, TypeError, KeyError):
        raise ArgumentError("the initializer is not as state_dict() wrote it; convert only floating entries") from None
