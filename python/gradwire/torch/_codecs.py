"""Decides which codec each parameter has, and keeps a store's keys set to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire._batch import Key
from gradwire.errors import ArgumentError
from gradwire.store import Store
from gradwire.torch.compression import Codec, Compression, Compressor

Directory = str | os.PathLike[str]
ParameterGroup = Mapping[str, Any]

_CASTS: list[tuple[Compressor, Codec | None]] = [
    (Compression.none, None),
    (Compression.fp16, {"type": "fp16"}),
    (Compression.bf16, {"type": "bf16"}),
]
_TYPES_WITHOUT_LR = ("1bit", "2bit")


class Choice(NamedTuple):
    """How a tensor travels, and the learning rate that will be applied to it, if that is known."""

    compression: Compressor | Codec | None
    lr: float | None = None

    @staticmethod
    def of(group: ParameterGroup, default: Compressor | Codec | None) -> Choice:
        compression, lr = group.get("compression", default), group.get("lr")
        # Read only for a codec, since a rate that is a CUDA tensor makes the host wait.
        return Choice(compression, float(lr) if lr is not None and is_codec(compression) else None)


def as_codec(compression: Compressor | Codec | None) -> Codec | None:
    """For callers that exchange through keys alone, where a Python compressor has no place."""
    if compression is None or isinstance(compression, Mapping):
        return compression if is_codec(compression) else None
    for cast, codec in _CASTS:
        if compression is cast:
            return codec
    raise ArgumentError(
        f"compression must be None or a dict such as {{'type': 'topk', 'k': 0.01}}, not {compression!r}"
    )


def as_compressor(compression: Compressor | Codec | None) -> Compressor:
    """What is left for Python to do. That is nothing with a codec, which the library applies."""
    if compression is None or isinstance(compression, Mapping):
        return Compression.none
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ArgumentError(
            f"compression must be a dict such as {{'type': 'topk', 'k': 0.01}} or one of Compression's, "
            f"not {compression!r}"
        )
    return compression


def is_codec(compression: object) -> bool:
    return isinstance(compression, Mapping) and compression not in ({}, {"type": "none"}, {"compressor": "none"})


def listed(groups: Iterable[ParameterGroup]) -> list[ParameterGroup]:
    """Copies of groups that the program wrote like an optimizer's, whose "params" may be a tensor or an iterator."""
    copies: list[ParameterGroup] = []
    for group in groups:
        if not (isinstance(group, Mapping) and "params" in group and "compression" in group):
            raise ArgumentError('each group must be a dict of "params" and "compression", which may be None')
        parameters = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if not all(isinstance(parameter, Tensor) for parameter in parameters):
            raise ArgumentError('a group\'s "params" must be tensors; pass module.parameters()')
        copies.append({**group, "params": parameters})
    return copies


class GroupIndex:
    """Finds a parameter's group. They are read anew each time, since load_state_dict replaces an optimizer's."""

    def __init__(self, groups: Callable[[], Sequence[ParameterGroup]]) -> None:
        self.groups = groups
        self._positions: dict[Tensor, int] = {}
        self._indexed = 0

    def find(self, parameter: Tensor) -> ParameterGroup:
        """The last group that has it, or an empty one."""
        groups = self.groups()
        if len(groups) != self._indexed:
            self._positions = {member: at for at, group in enumerate(groups) for member in group["params"]}
            self._indexed = len(groups)
        return groups[self._positions[parameter]] if parameter in self._positions else {}


class Codecs:
    """The codecs in force on one store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._in_force: dict[Key, dict[str, Any]] = {}
        self._overflowed = False

    def watch(self, result: Tensor) -> None:
        """Notes an inf or NaN in a sum, which every rank sees alike."""
        if not self._overflowed and not result.sum(dtype=torch.float32).isfinite():
            self._overflowed = True

    def end_step(self) -> None:
        """Drops every residual after a step that overflowed, whose huge finite values must not be applied later."""
        if self._overflowed:
            self.store.set_gradient_compression(None, list(self._in_force))
            self._in_force.clear()
            self._overflowed = False

    def save(self, directory: Directory) -> None:
        self.end_step()
        self.store.save(directory)

    def check(self, compression: Compressor | Codec | None) -> None:
        """Has the library refuse bad parameters now, and not in the middle of a backward pass."""
        if (codec := as_codec(compression)) is not None:
            self.store.set_gradient_compression(codec, [])

    def apply(self, key: Key, choice: Choice) -> None:
        wanted, present = dict(as_codec(choice.compression) or {}), self._in_force.get(key)
        if wanted and wanted.get("type", wanted.get("compressor")) not in _TYPES_WITHOUT_LR:
            # Residuals are scaled by old/new, so a rate of 0, as at the start of a warm-up, leaves the last in force.
            lr = choice.lr or (present or {}).get("lr")
            if lr is not None:
                wanted.setdefault("lr", lr)
        if wanted != present:
            self.store.set_gradient_compression(wanted or None, [key])
            self._in_force[key] = wanted

    def load(self, directory: Directory) -> None:
        """The checkpoint brings its own codecs. The program's replace them at the next push."""
        self.store.load(directory)
        self._overflowed = False
        self._in_force.clear()
