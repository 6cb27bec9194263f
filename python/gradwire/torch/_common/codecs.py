"""Decides which codec each parameter has, and keeps a store's keys set to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradwire._binding.batch import Key
from gradwire._binding.codec_settings import MXNET_CODECS, codec_name, with_byteps_settings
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


def is_plain_cast(codec: Codec) -> bool:
    """Whether it only rounds to 16 bits, and so carries nothing from step to step."""
    return codec_name(codec) in ("fp16", "float16", "bf16", "bfloat16") and not {"ef", "momentum"} & codec.keys()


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
    """The codecs in force on one store. `exchange` is "keys" or "allreduce", whose residuals cannot be swapped."""

    def __init__(self, store: Store, exchange: str = "keys") -> None:
        self.store = store
        self.exchange = exchange
        # The loss scale that the residuals are at. It is 1 unless a folder was loaded that does not state it.
        self.residual_scale: float | None = 1.0
        self._in_force: dict[Key, dict[str, Any]] = {}
        # Residuals for keys that may not exist yet. They go to the store when the key gets its codec.
        self._waiting: dict[Key, bytes] = {}

    def check(self, compression: Compressor | Codec | None) -> None:
        """Has the library refuse bad parameters now, and not in the middle of a backward pass."""
        if (codec := as_codec(compression)) is not None:
            self.store.set_gradient_compression(with_byteps_settings(codec), [])

    def apply(self, key: Key, choice: Choice) -> None:
        wanted, present = with_byteps_settings(as_codec(choice.compression) or {}), self._in_force.get(key)
        if wanted and codec_name(wanted) not in MXNET_CODECS:
            # Residuals are scaled by old/new, so a rate of 0, as at the start of a warm-up, leaves the last in force.
            lr = choice.lr or (present or {}).get("lr")
            if lr is not None:
                wanted.setdefault("lr", lr)
        if wanted != present:
            self.store.set_gradient_compression(wanted or None, [key])
            self._in_force[key] = wanted
        if key in self._waiting:
            self.store.set_residuals(key, self._waiting.pop(key))

    def has_residual(self, key: Key) -> bool:
        """Whether the codec that was last applied to the key may carry something from step to step."""
        return bool(codec := self._in_force.get(key)) and not is_plain_cast(codec or {})

    def settle(self) -> None:
        """Brings the residuals up to date, before they are read or replaced."""

    def residuals(self, keys: Sequence[Key]) -> list[bytes]:
        self.settle()
        return [self._waiting[key] if key in self._waiting else self.store.residuals(key) for key in keys]

    def restore(self, residuals: Mapping[Key, bytes]) -> None:
        self.settle()
        existing = self._in_force.keys() | self.store.residual_keys().keys()
        for key, data in residuals.items():
            if key in existing:
                self.store.set_residuals(key, data)
            else:
                self._waiting[key] = data

    def load(self, directory: Directory) -> None:
        """The checkpoint brings its own codecs. The program's replace them at the next push."""
        self.store.load(directory)
        self._in_force.clear()
        for key in self.store.residual_keys():
            self._waiting.pop(key, None)
