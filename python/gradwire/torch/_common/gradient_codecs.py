"""Codecs for gradients as a backward pass leaves them: multiplied by a loss scale, and at times overflowed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradwire._binding.batch import Key
from gradwire._binding.codec_settings import codec_name
from gradwire.errors import MismatchError
from gradwire.store import Store
from gradwire.torch._common.codecs import Choice, Codecs, Directory, as_codec, is_plain_cast
from gradwire.torch._common.loss_scale import LossScale

Shapes = Mapping[Key, tuple[int, ...]]

# The key in which a folder has `residual_scale`. It is 0 or absent where that is unknown.
_SCALE_KEY = "scale of residuals"


@dataclass
class _Step:
    keys: set[Key] = field(default_factory=set)
    overflowed: bool = False


class GradientCodecs(Codecs):
    """An `owner` is a model or an optimizer, whose step is taken or skipped as a whole."""

    def __init__(self, store: Store, exchange: str = "keys") -> None:
        super().__init__(store, exchange)
        self.loads = 0
        self._steps: defaultdict[str, _Step] = defaultdict(_Step)
        self._expects_skips = False

    def prepare(self, owner: str, key: Key, choice: Choice, scale: LossScale | None) -> tuple[Choice, float]:
        """Returns the choice to apply, and the scale to take out of the gradient and put back into the sum."""
        codec = as_codec(choice.compression)
        if codec is None:
            return choice, 1.0
        self._steps[owner].keys.add(key)
        # It stays on, since a rank that has run out of data has no backward pass and must still match the others.
        self._expects_skips |= scale is not None
        if self._expects_skips:
            choice = choice._replace(compression={**codec, "undo": True})
        if codec_name(codec) in ("fp16", "float16") and is_plain_cast(codec):
            # It carries nothing from step to step, and small gradients need the scale to survive it.
            return choice, 1.0
        present = 1.0 if scale is None else scale.value or 1.0
        if self.residual_scale is None:
            self.residual_scale = present
        return choice, present / self.residual_scale

    def watch(self, owner: str, result: Tensor) -> None:
        """Notes an inf or NaN in a sum, which every rank sees alike."""
        step, values = self._steps[owner], result.coalesce().values() if result.is_sparse else result
        if not step.overflowed and not values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite():
            step.overflowed = True

    def end_step(self, owner: str) -> None:
        """A step that overflowed was skipped, so none of it may come out of the residuals later."""
        step = self._steps[owner]
        if step.overflowed and step.keys:
            self.store.undo_push(list(step.keys))
        del self._steps[owner]

    def settle(self) -> None:
        for owner in list(self._steps):
            self.end_step(owner)

    def save(self, directory: Directory) -> None:
        self.settle()
        self._store_scale(self.residual_scale or 0.0)
        self.store.save(directory)

    def load_matching(self, directory: Directory, check: Callable[[], None]) -> None:
        """Puts the present residuals back if `check` finds that the folder's do not fit."""
        self.settle()
        scale, present = self.residual_scale, {key: self.store.residuals(key) for key in self.store.residual_keys()}
        self._store_scale(0.0)
        self.load(directory)
        self.loads += 1
        # Without a scale, the residuals are at that of the run that saved them, which the resumed scaler has too.
        self.residual_scale = float(self.store.pull(_SCALE_KEY)[0]) or None
        try:
            check()
        except MismatchError:
            self.store.set_gradient_compression(None, list(self.store.residual_keys()))
            self.store.barrier()
            for key, data in present.items():
                self.store.set_residuals(key, data)
            self.residual_scale = scale
            raise

    def _store_scale(self, scale: float) -> None:
        self.store.init(_SCALE_KEY, np.zeros(1))
        self.store.set_optimizer(None, [_SCALE_KEY])
        self.store.set_gradient_compression(None, [_SCALE_KEY])
        self.store.pushpull(_SCALE_KEY, np.array([scale if self.store.rank == 0 else 0.0]))


def check_match(loaded: Shapes, own: Shapes) -> None:
    for key, shape in sorted(loaded.items(), key=str):
        if own.get(key) != shape:
            raise MismatchError(
                f"the folder has a residual for {key!r}, of shape {shape}, and no parameter here has that name and "
                "shape; resume with the same model, and the same named_parameters or none"
            )
