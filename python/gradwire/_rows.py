"""The arguments of calls on rows and tables."""

from __future__ import annotations

import ctypes
import json
import numbers
from typing import Any

import numpy as np

from gradwire import _abi, _ids
from gradwire._batch import LISTS, Batch
from gradwire._customer import Customer
from gradwire._memory import READ, WRITE, Layout, View, new_array
from gradwire.errors import ArgumentError
from gradwire.optim import to_number

_POSITIVE = range(1, 2**63)
_SEEDS = range(-(2**63), 2**64)

# A count, keys, ids and rows.
_Arguments = tuple[int, bytes, bytes, bytes]


class RowBatch(Batch):
    """The keys of a call on rows. A key's rows may be a list of arrays, which share its ids or have a list of ids."""

    __slots__ = ()

    def pushed(self, store: int, row_ids: Any, rows: Any) -> _Arguments:
        return self._row_arguments(store, row_ids, rows, READ, "rows")

    def pulled(self, store: int, row_ids: Any, out: Any) -> tuple[_Arguments, Any]:
        if out is not None:
            return self._row_arguments(store, row_ids, out, WRITE, "out"), out
        ids = [self._id_view(index, given) for index, given in enumerate(self._each(row_ids, "row_ids"))]
        arrays = [new_array(*self._form(store, index, view)) for index, view in enumerate(ids)]
        out = arrays if self._many else arrays[0]
        count, keys, outs = self.outs(out)
        return (count, keys, self.loan.pack(ids), outs), out

    def _row_arguments(self, store: int, row_ids: Any, rows: Any, access: int, role: str) -> _Arguments:
        ids: list[View] = []
        views: list[View] = []
        counts: list[int] = []
        for index, (given, item) in enumerate(zip(self._each(row_ids, "row_ids"), self._each(rows, role), strict=True)):
            arrays = item if isinstance(item, LISTS) else (item,)
            ids += self._id_views(index, given, len(item)) if arrays is item and item else [self._id_view(index, given)]
            try:
                views += [self.loan.view(array, access) for array in arrays]
            except ArgumentError as refusal:
                raise ArgumentError(f"{role} of key {self._keys[index]!r} {refusal}") from refusal.__cause__
            if not arrays:
                views.append(self._no_rows(store, index, ids[-1], role))
            counts.append(len(arrays) or 1)
        count, keys, tensors = self._arguments(views, counts)
        return count, keys, self.loan.pack(ids), tensors

    def _id_view(self, index: int, ids: Any) -> View:
        try:
            return _ids.view(self.loan, ids)
        except ArgumentError as refusal:
            raise ArgumentError(f"row_ids of key {self._keys[index]!r} {refusal}") from refusal.__cause__

    def _id_views(self, index: int, ids: Any, count: int) -> list[View]:
        if not (isinstance(ids, LISTS) and ids) or isinstance(ids[0], numbers.Number):
            return [self._id_view(index, ids)] * count
        if len(ids) != count:
            raise ArgumentError(
                f"key {self._keys[index]!r} has a list of {count} arrays of rows, but row_ids is a list of {len(ids)}; "
                "give each array its own ids, or all of them one array of ids"
            )
        return [self._id_view(index, part) for part in ids]

    def _no_rows(self, store: int, index: int, ids: View, role: str) -> View:
        if ids[1].nbytes:
            raise ArgumentError(f"{role} of key {self._keys[index]!r} is an empty list, but row_ids is not empty")
        dtype, shape = self._form(store, index, ids)
        return 0, Layout(dtype, 0, shape)

    def _form(self, store: int, index: int, ids: View) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape of the rows that these ids name."""
        dtype, shape = _abi.key_info(store, self._packed[index])
        if len(shape) != 2:
            raise ArgumentError(f"key {self._keys[index]!r} has shape {shape}; only 2-D keys and tables have rows")
        return dtype, (*ids[1].shape, shape[1])


def table_options(
    dim: int, initializer: str, mean: float, scale: float, seed: int, evict: bool, **limits: int | None
) -> _abi.TableOptions:
    """The library judges the whole. To it a limit of 0 is no limit, which Python spells None."""
    if not (isinstance(initializer, str) and initializer in _abi.INITIALIZERS):
        raise ArgumentError(f"initializer must be one of {', '.join(_abi.INITIALIZERS)}, not {initializer!r}")
    if not isinstance(evict, bool | np.bool_):
        raise ArgumentError(f"evict must be True or False, not {evict!r}; max_age, max_rows and max_bytes say when")
    return _abi.TableOptions(
        struct_size=ctypes.sizeof(_abi.TableOptions),
        dim=_abi.c_integer(dim, "a table's dim", range(1, _abi.MAX_ROW_ELEMENTS + 1)),
        initializer=_abi.INITIALIZERS[initializer],
        mean=to_number(mean, "a table's mean"),
        scale=to_number(scale, "a table's scale"),
        seed=_abi.c_integer(seed, "a table's seed", _SEEDS) % 2**64,
        evict=bool(evict),
        **{
            name: _abi.c_integer(limit, f"a table's {name}", _POSITIVE)
            for name, limit in limits.items()
            if limit is not None
        },
    )


def table_info(customer: Customer, key: Any) -> dict[str, Any]:
    library, batch = _abi.library(), Batch([key])
    customer.ledger.await_earlier()
    info: dict[str, Any] = json.loads(_abi.read_text(library.gw_table_info, customer.handle, batch.keys()[0]))
    # In init_table's own terms, so that they can be passed back to it.
    options = info["options"]
    options |= {name: options.get(name) or None for name in ("height", "max_age", "max_rows", "max_bytes")}
    options |= {"admit_after": options.get("admit_after") or 1, "evict": bool(options.get("evict"))}
    return info
