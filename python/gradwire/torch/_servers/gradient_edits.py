"""Refuses changes to a rank's own gradients that would give other weights than the same changes to the ranks' mean.

Under DistributedDataParallel a loop sees the mean gradient. Under ServerOptimizer it sees its own, and the servers
average afterwards. The two agree if every rank scales by the same factor, zeroes elements or adds the same tensor, or
if all ranks end with the same gradient. Clipping does none of these.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers.replicas import checksum

# The lowest and the highest value that a number may have, given rounding.
_Range = tuple[float, float]
_ANY: _Range = (-math.inf, math.inf)
_NONE: _Range = (math.inf, -math.inf)
_ROUNDINGS = 4


class GradientEdits:
    """Keeps each gradient as the backward pass left it. That costs no copy unless the program writes to it."""

    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}
        self._hooks: list[RemovableHandle] = []
        self.close = weakref.finalize(self, _remove, self._hooks)

    def watch(self, parameter: Tensor) -> None:
        edits, owner = weakref.ref(self), weakref.ref(parameter)

        @untraced
        def before_accumulating(_: Tensor) -> None:
            if (watcher := edits()) is not None and (watched := owner()) is not None:
                watcher.forget(watched)

        @untraced
        def after_accumulating(watched: Tensor) -> None:
            if (watcher := edits()) is not None and watched.grad is not None:
                watcher._originals[watched] = _snapshot(watched.grad.detach())

        # torch refuses hooks on a frozen parameter, which may be thawed later.
        required = parameter.requires_grad
        parameter.requires_grad_(True)
        self._hooks.append(parameter.register_hook(before_accumulating))  # type: ignore[no-untyped-call]
        self._hooks.append(parameter.register_post_accumulate_grad_hook(after_accumulating))  # type: ignore[no-untyped-call]
        parameter.requires_grad_(required)

    def forget(self, parameter: Tensor) -> None:
        self._originals.pop(parameter, None)

    def clear(self) -> None:
        self._originals.clear()

    def find(self) -> dict[Tensor, Tensor]:
        """The original of each gradient that has changed since the backward pass. It forgets the others."""
        self._originals = {
            parameter: original
            for parameter, original in self._originals.items()
            if parameter.grad is not None and not _is_unchanged(original, parameter.grad)
        }
        return self._originals


def check(store: Store, parameters: Sequence[Tensor], originals: Mapping[Tensor, Tensor], scaled: bool) -> None:
    """Every member calls it if any has edited a gradient, and either all return or all raise.

    `scaled` says that a GradScaler is in use. The ranks' scales then differ by powers of two after an overflow.
    """
    factors = [_factor(originals.get(parameter), parameter.grad, scaled) for parameter in parameters]
    # Ranks that used different parameters can still be compared, if each has one factor for all that it changed.
    own = [factor for parameter, factor in zip(parameters, factors, strict=True) if parameter in originals] or factors
    common = max(low for low, _ in own), min(high for _, high in own)
    *same_factor, same_common = _overlap(store, [*factors, common if common[0] <= common[1] else _ANY])
    suspects = [index for index, same in enumerate(same_factor) if not (same and same_common)]
    if not suspects:
        return
    ranges = []
    for index in suspects:
        gradient = parameters[index].grad
        result = -1 if gradient is None else checksum(gradient.to_dense())
        ranges += [_shift(originals.get(parameters[index]), gradient), (result, result)]
    same = _overlap(store, ranges)
    for index, same_shift, same_result in zip(suspects, same[::2], same[1::2], strict=True):
        if not (same_shift or same_result):
            raise ArgumentError(
                f"each rank clipped or changed its own gradient of parameter {index}, which gives other weights than "
                "doing so to the ranks' mean, and no step was taken; in place of clip_grad_norm_, pass max_grad_norm= "
                "to ServerOptimizer or ElasticJob, and before clip_grad_value_ or any other change, call synchronize()"
            )


def _remove(hooks: Iterable[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _snapshot(gradient: Tensor) -> Tensor:
    """A copy-on-write clone where torch can make one, which notices writes through `.data` too. Otherwise a copy."""
    if gradient.layout == torch.strided:
        storage = gradient.untyped_storage()
        # A write moves the whole storage, so neither another gradient nor a NumPy array may be using it.
        if storage.resizable() and storage.nbytes() == gradient.nbytes:
            with contextlib.suppress(AttributeError, RuntimeError):
                return torch._lazy_clone(gradient)
    return gradient.clone()


def _is_unchanged(original: Tensor, gradient: Tensor) -> bool:
    with contextlib.suppress(AttributeError, RuntimeError):
        if torch._C._data_address(original) == torch._C._data_address(gradient):  # type: ignore[attr-defined]
            return True
    return torch.equal(*_elements(original, gradient))


def _elements(original: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Both as dense tensors that correspond element by element."""
    before, after = original, gradient.detach()
    if before.is_sparse and after.is_sparse:
        if before._indices().equal(after._indices()):
            return before._values(), after._values()
        before, after = before.coalesce(), after.coalesce()
        if before.indices().equal(after.indices()):
            return before.values(), after.values()
    return before.to_dense(), after.to_dense()


def _largest(tensor: Tensor) -> float:
    if not tensor.numel():
        return 0.0
    lowest, highest = torch.aminmax(tensor)
    return max(-float(lowest), float(highest))


def _factor(original: Tensor | None, gradient: Tensor | None, scaled: bool) -> _Range:
    """The number that the gradient was multiplied by, apart from elements that were zeroed."""
    if gradient is None:
        return _ANY
    if original is None:
        return (1.0, 1.0) if gradient.is_sparse or gradient.any() else _ANY
    before, after = _elements(original, gradient)
    largest, precision = _largest(after), torch.finfo(after.dtype)
    if not 0 < largest < math.inf:
        return _ANY
    # Below the smallest normal number, rounding errors stop shrinking.
    error = _ROUNDINGS * precision.eps * max(1.0, precision.tiny / largest)
    for masked in (False, True):
        kept = before.masked_fill(after == 0, 0) if masked else before
        if not 0 < (was := _largest(kept)) < math.inf:
            continue
        for factor in (largest / was, -largest / was):
            if _largest(torch.sub(after, kept, alpha=factor)) <= error * largest:
                power = 2.0 ** round(math.log2(abs(factor))) if scaled else 1.0
                return (factor - abs(factor) * error) / power, (factor + abs(factor) * error) / power
    return _NONE


def _shift(original: Tensor | None, gradient: Tensor | None) -> _Range:
    """The length of what was added to the gradient."""
    if original is None or gradient is None:
        return 0.0, 0.0
    before, after = _elements(original, gradient)
    # Ranks may clamp by the same amount, and in different places.
    if not after.numel() or (after.numel() > 1 and after.equal(before.clamp(*torch.aminmax(after)))):
        return _NONE
    length, *sizes = (float(torch.linalg.vector_norm(part.double())) for part in (after - before, before, after))
    error = torch.finfo(after.dtype).eps * sum(sizes)
    return (length - error, length + error) if math.isfinite(error) else _NONE


def _overlap(store: Store, ranges: Sequence[_Range]) -> list[bool]:
    """For each position, whether some number lies in every worker's range."""
    bounds = torch.tensor([(low, -high) for low, high in ranges], dtype=torch.float64, device="cpu")
    store.allreduce(bounds, "max")
    return [low <= -negated_high for low, negated_high in bounds.tolist()]
