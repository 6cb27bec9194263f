"""One rank's gradient for one table, from the first backward pass of a step until its push."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class RowGradient:
    """Ids and their rows, on the CPU. An id keeps the occurrences that it is given, which count for admission."""

    def __init__(self, dim: int, dtype: torch.dtype) -> None:
        self._dim = dim
        self._dtype = dtype
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._is_summed = False
        self._was_exposed = False
        # Whether code outside gradwire has changed the rows after seeing them, which a loss scale would have misled.
        self.was_clipped = False
        self.is_unscaled = False

    @property
    def exists(self) -> bool:
        return bool(self._parts)

    def add(self, ids: Tensor, rows: Tensor, *, copy: bool) -> None:
        self._parts.append((ids, rows.to("cpu", self._dtype, copy=copy, memory_format=torch.contiguous_format)))
        self.is_unscaled = False
        self._is_summed = False

    def drop(self) -> None:
        self._parts = []
        self._is_summed = False
        self._was_exposed = False
        self.was_clipped = False

    def unscale(self, scale: float) -> None:
        for _, rows in self._parts:
            rows.div_(scale)
        self.is_unscaled = True

    def is_finite(self) -> bool:
        return all(rows.isfinite().all() for _, rows in self._parts)

    def joined(self) -> tuple[Tensor, Tensor]:
        if not self._parts:
            rows = torch.empty(0, self._dim, dtype=self._dtype, device="cpu")
            return torch.empty(0, dtype=torch.int64, device="cpu"), rows
        if len(self._parts) > 1:
            self._parts = [(torch.cat([ids for ids, _ in self._parts]), torch.cat([rows for _, rows in self._parts]))]
        return self._parts[0]

    def take(self) -> tuple[Tensor, Tensor]:
        """Uses the gradient up. A push outlasts its step, so it gets no rows that the program may have a view of."""
        ids, rows = self.joined()
        if self._was_exposed:
            rows = rows.clone()
        self.drop()
        return ids, rows

    def apply(self, change: Callable[[Tensor], object]) -> None:
        """Changes the rows in place, by a function that is linear."""
        self.was_clipped |= self._was_exposed
        for _, rows in self._parts:
            change(rows)

    def expose(self, for_writing: bool) -> Tensor:
        """Each id's sum, and zeros for its repeats: the elements of torch's dense gradient that may not be zero."""
        self._was_exposed = True
        self.was_clipped |= for_writing
        ids, rows = self.joined()
        if self._parts and not self._is_summed:
            distinct, sums, counts = sum_by_id(ids, rows)
            ids = torch.cat([distinct, distinct.repeat_interleave(counts - 1)])
            rows = torch.cat([sums.to(self._dtype), rows.new_zeros(len(rows) - len(sums), self._dim)])
            self._parts = [(ids, rows)]
            self._is_summed = True
        return rows


def sum_by_id(ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct ids in order, the sum of each one's rows in at least 32 bits, and how often each occurs."""
    distinct, positions, counts = torch.unique(ids, return_inverse=True, return_counts=True)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return distinct, rows.new_zeros(len(distinct), rows.shape[1]).index_add_(0, positions, rows), counts
