"""Bags of ids as the library's kernels take them, and the autograd function that runs those on all features at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradwire._binding import abi
from gradwire.errors import ArgumentError
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.exchange import Lookup, look_up
from gradwire.torch._embedding.table import Table

MODES = {"sum": 0, "mean": 1, "max": 2}

Integers = NDArray[np.int64]


@dataclass(slots=True)
class Bags:
    """One feature's batch. Without offsets, its `count` bags are equally long. Only `ids` is the caller's memory."""

    ids: Integers
    count: int
    offsets: Integers | None
    weights: Tensor | None
    mode: str

    @classmethod
    def of(cls, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, has_last_offset: bool) -> Bags:
        """Takes the arguments of torch.nn.EmbeddingBag.forward."""
        if is_jagged(ids):
            return cls._of_jagged(ids, offsets, weights, mode)
        flat = as_integers(ids, "ids")
        if weights is not None:
            if not (isinstance(weights, Tensor) and weights.is_floating_point() and weights.shape == ids.shape):
                raise ArgumentError(f"the weights must be a tensor of floats in the ids' shape, {tuple(ids.shape)}")
            if mode != "sum":
                raise ArgumentError(f'weights need mode="sum", as in torch, and not {mode!r}')
            weights = weights.reshape(-1)
        if ids.ndim == 2 and offsets is None:
            return cls(flat, ids.shape[0], None, weights, mode)
        if ids.ndim != 1 or offsets is None:
            raise ArgumentError(
                f"bags are 2-D ids, or 1-D ids with offsets, but these ids have the shape {tuple(ids.shape)} "
                f"and {'no ' if offsets is None else ''}offsets"
            )
        starts = as_integers(offsets, "offsets").copy()
        if offsets.ndim != 1:
            raise ArgumentError(f"the offsets must be 1-D, not of shape {tuple(offsets.shape)}")
        if has_last_offset:
            if not (len(starts) and 0 <= (end := int(starts[-1])) <= len(flat)):
                raise ArgumentError(f"with include_last_offset, the offsets must end within the {len(flat)} ids")
            flat, starts, weights = flat[:end], starts[:-1], None if weights is None else weights[:end]
        return cls(flat, len(starts), starts, weights, mode)

    @classmethod
    def _of_jagged(cls, ids: Any, offsets: Tensor | None, weights: Any, mode: str) -> Bags:
        if ids.ndim != 2 or offsets is not None:
            raise ArgumentError("nested ids must be 2-D, and come without offsets")
        if weights is not None and not (is_jagged(weights) and weights.offsets().equal(ids.offsets())):
            raise ArgumentError("the weights of nested ids must be nested too, with the same lengths")
        return cls.of(ids.values(), ids.offsets(), None if weights is None else weights.values(), mode, True)


def is_jagged(given: Any) -> bool:
    """Whether it is a nested tensor whose values are its parts, one after another."""
    return isinstance(given, Tensor) and given.is_nested and given.layout == torch.jagged and given.is_contiguous()


def as_integers(given: object, what: str) -> Integers:
    """Flat and on the CPU. It may be the caller's memory."""
    if not isinstance(given, Tensor) or given.dtype not in (torch.int32, torch.int64):
        kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
        raise ArgumentError(f"an embedding's {what} must be a tensor of torch.int64 or torch.int32, not {kind}")
    if given.is_nested or given.layout != torch.strided:
        if not is_jagged(given):
            raise ArgumentError(f"an embedding's {what} must be a plain tensor, or contiguous with layout=torch.jagged")
        given = given.values()
    return np.ascontiguousarray(_as_array(given), np.int64).reshape(-1)


def _as_array(tensor: Tensor) -> NDArray[Any]:
    """Forcing costs four of torch's operations, and few tensors need it."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        return tensor.numpy(force=True)


def distinct_lookups(tables: Sequence[Table], ids: Sequence[Integers]) -> list[Lookup]:
    distinct = [np.empty(len(some), np.int64) for some in ids]
    numbers = [np.empty(len(some), np.int32) for some in ids]
    found = abi.library().gw_distinct_ids(list(ids), distinct, numbers)
    return [
        Lookup(table, torch.from_numpy(some[:count]), places)
        for table, some, count, places in zip(tables, distinct, found, numbers, strict=True)
    ]


def pool(tables: Sequence[Table], features: Sequence[Bags]) -> list[Tensor]:
    """Pulls the distinct rows of every feature in one call, and returns a row for each bag."""
    if not features:
        return []
    lookups = distinct_lookups(tables, [bags.ids for bags in features])
    layouts, rows, weights = [], [], []
    for lookup, bags, pulled in zip(lookups, features, look_up(lookups), strict=True):
        numbers = lookup.numbers
        assert numbers is not None
        if lookup.table.padding is not None:
            numbers = np.where(bags.ids == lookup.table.padding, np.int32(-1), numbers)
        layouts.append(_Layout(MODES[bags.mode], numbers, bags.offsets, bags.count))
        rows.append(pulled if pulled.dtype.itemsize >= 4 else pulled.float())
        weights.append(None if bags.weights is None else bags.weights.to("cpu", rows[-1].dtype).contiguous())
    # A backward pass frees what a node has saved, and a later one may be for another feature's loss.
    apart = [i for i, layout in enumerate(layouts) if layout.needs_rows(weights[i])]
    pooled: dict[int, Tensor] = {}
    for group in filter(None, [[i for i in range(len(layouts)) if i not in apart], *([i] for i in apart)]):
        tensors = [some[i] for some in (rows, weights) for i in group]
        pooled.update(zip(group, _Pool.apply([layouts[i] for i in group], *tensors), strict=True))
    return [table.as_output(pooled[i]) for i, table in enumerate(tables)]


@dataclass(slots=True)
class _Layout:
    mode: int
    numbers: NDArray[np.int32]
    offsets: Integers | None
    count: int

    def needs_rows(self, weights: Tensor | None) -> bool:
        """Whether the backward pass reads the rows' values."""
        return self.mode == MODES["max"] or (weights is not None and weights.requires_grad)

    def fields(self, weights: Tensor | None, *arrays: NDArray[Any] | None) -> tuple[Any, ...]:
        """Those of gw_bags, given the ones from its weights on."""
        return self.mode, self.numbers, self.offsets, None if weights is None else _as_array(weights), *arrays


@untraced
class _Pool(torch.autograd.Function):
    """Its tensors are every feature's rows, and then every feature's weights or None. One that needs_rows is alone."""

    @staticmethod
    def forward(context: Any, layouts: list[_Layout], *tensors: Any) -> tuple[Tensor, ...]:
        pooled, calls, frozen, count = [], [], [], len(layouts)
        for i, layout in enumerate(layouts):
            rows, weights = tensors[i], tensors[count + i]
            pooled.append(rows.new_empty(layout.count, rows.shape[1]))
            calls.append(layout.fields(weights, rows.numpy(), pooled[i].numpy(), None, None))
            if not (rows.requires_grad or (weights is not None and weights.requires_grad)):
                frozen.append(pooled[i])
        abi.library().gw_pool_bags(calls)
        context.layouts = layouts
        context.shapes = [rows.shape for rows in tensors[:count]]
        context.weights = None
        if layouts[0].needs_rows(tensors[count]):
            context.save_for_backward(*tensors)
        else:
            context.weights = [None if weights is None else weights.clone() for weights in tensors[count:]]
        context.mark_non_differentiable(*frozen)
        # A feature that the loss does not use must leave its table without a gradient, and not with zeros.
        context.set_materialize_grads(False)
        return tuple(pooled)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count, needed = len(gradients), context.needs_input_grad[1:]
        results: list[Tensor | None] = [None] * (2 * count)
        scatter = abi.library().gw_scatter_bags
        for i, (layout, gradient) in enumerate(zip(context.layouts, gradients, strict=True)):
            if gradient is None:
                continue
            dense = (gradient if gradient.layout == torch.strided else gradient.to_dense()).contiguous()
            sums = products = None
            if needed[i]:
                results[i] = zeros = dense.new_zeros(context.shapes[i])
                sums = zeros.numpy()
            if context.weights is None:
                saved_rows, weights = context.saved_tensors
                rows: Any = _as_array(saved_rows)
            else:
                # The kernel reads only the rows' shape, so their gradient stands in for them.
                rows, weights = sums, context.weights[i]
            if needed[count + i]:
                results[count + i] = zeros = torch.zeros_like(weights)
                products = zeros.numpy()
            # A call for each feature finds its zeros still in the cache.
            scatter([layout.fields(weights, rows, _as_array(dense), sums, products)])
        return None, *results
