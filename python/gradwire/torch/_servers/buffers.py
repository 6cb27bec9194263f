"""A model's persistent buffers, such as batch normalization's statistics, which no optimizer updates."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from gradwire.errors import ArgumentError, MismatchError
from gradwire.store import Store
from gradwire.torch._common.residuals import instances, live_objects
from gradwire.torch._servers import replicas

_NAMES_KEY = "gradwire/buffer names"
_STORE_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def check_model(model: object) -> None:
    if not (model is None or isinstance(model, nn.Module)):
        raise ArgumentError(f"model must be the nn.Module that is trained, not a {type(model).__name__}")


class Buffers:
    """Keeps the workers' buffers equal. With no `model`, it finds the modules that hold the optimizer's parameters."""

    def __init__(self, store: Store, model: nn.Module | None) -> None:
        self._store = store
        self._model = model
        self._owners: list[tuple[str, nn.Module]] = []
        self._optimized: set[Tensor] = set()
        # A replacement's buffers are out of date until it has had another worker's.
        self._stale = not replicas.is_member(store)

    def cover(self, parameters: Iterable[Tensor]) -> None:
        """Starts the model of these parameters equal on every worker. Every worker calls it, for each new group."""
        parameters = list(parameters)
        self._optimized = set(parameters)
        known = set(self.tensors().values())
        roots = _find_models(parameters) if self._model is None else [self._model]
        self._owners = [
            (name, module)
            for index, root in enumerate(roots)
            for name, module in root.named_modules(prefix=f"#{index}" if index else "")
            if module._buffers
        ]
        if self._stale:
            return
        new = {name: buffer for name, buffer in self.tensors().items() if buffer not in known}
        counts = torch.tensor([len(new), -len(new)], device="cpu")
        if self._store.allreduce(counts, "max").sum():
            raise MismatchError("the workers' models have different numbers of buffers; give each the same model=")
        if self._model is not None:
            replicas.equalize(self._store, new | self.other_parameters())
        elif new and (names := replicas.differing(self._store, new)[0]):
            # Nobody named this module, so overwriting its values would be a guess.
            raise MismatchError(
                f"buffer {names[0]!r} differs among the workers; pass model= to start all from rank 0's buffers, "
                "or register one that is each worker's own with persistent=False"
            )

    def tensors(self) -> dict[str, Tensor]:
        """Read anew each time, since a module may replace its own. One that modules share has its first name."""
        names: dict[Tensor, str] = {}
        for prefix, module in self._owners:
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set and _is_dense(buffer):
                    names.setdefault(buffer, f"{prefix}.{name}" if prefix else name)
        return {name: buffer for buffer, name in names.items()}

    def other_parameters(self) -> dict[str, Tensor]:
        """Those of a given model that the optimizer lacks, such as a teacher's. A table's placeholder is left out."""
        named = () if self._model is None else self._model.named_parameters()
        return {name: p.detach() for name, p in named if p not in self._optimized and _is_dense(p) and p.numel()}

    def share(self, priority: int = 0) -> None:
        """Every member calls it, and gets the buffers of the lowest rank among those with the highest priority."""
        if self._owners and self._store.num_workers > 1 and replicas.is_member(self._store):
            replicas.equalize(self._store, self.tensors(), 0 if self._stale else 1 + priority)
            self._stale = False

    def check_saved(self, saved: Mapping[str, Tensor]) -> None:
        theirs, ours = _shapes(saved), _shapes(self.tensors())
        if odd := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
            raise ArgumentError(
                f"buffer {odd[0]!r} was saved as {theirs.get(odd[0], 'absent')}, but is {ours.get(odd[0], 'absent')} "
                "here; resume with the same model="
            )

    def assign(self, saved: Mapping[str, Tensor]) -> None:
        for name, buffer in self.tensors().items():
            buffer.data.copy_(saved[name])


class StoredBuffers:
    """A copy of the buffers and the other parameters in the store's keys, which its checkpoints then include."""

    def __init__(self, store: Store, buffers: Buffers) -> None:
        self._store = store
        self._buffers = buffers
        self._shapes: dict[str, tuple[int, ...]] = {}

    def create_keys(self) -> None:
        self._shapes = _shapes(self._buffers.tensors())
        # A replacement reads the keys. In other stores, frozen weights need no room on the servers before a save.
        if self._store.membership()["elastic"]:
            self._init_keys()

    def check_shapes(self) -> None:
        now = _shapes(self._buffers.tensors())
        if odd := [name for name in now | self._shapes if now.get(name) != self._shapes.get(name)]:
            raise ArgumentError(
                f"buffer {odd[0]!r} has changed shape since the optimizer was made, so its checkpoints cannot hold it; "
                "run one forward pass before making the optimizer, or register the buffer with persistent=False"
            )

    def write(self) -> None:
        """Every member calls it."""
        if not self._store.membership()["elastic"]:
            self._init_keys()
        replicas.write_by_lowest(self._store, self._values())

    def read(self) -> None:
        if not (ours := self._values()):
            return
        stored = {key: torch.empty_like(value) for key, value in ours.items()}
        self._store.pull(list(stored), list(stored.values()))
        if _NAMES_KEY in ours and not stored[_NAMES_KEY].equal(ours[_NAMES_KEY]):
            raise ArgumentError("the saved buffers have other names than this model's; resume with the same model=")
        for key, tensor in self._tensors().items():
            tensor.data.copy_(stored[key].view(tensor.dtype).view(tensor.shape))

    def _init_keys(self) -> None:
        if values := self._values():
            self._store.init(list(values), list(values.values()))

    def _tensors(self) -> dict[str, Tensor]:
        named = self._buffers.tensors() | self._buffers.other_parameters()
        return {f"model/{name}": tensor for name, tensor in named.items() if tensor.numel()}

    def _values(self) -> dict[str, Tensor]:
        values = {
            key: tensor.data.contiguous() if tensor.dtype in _STORE_DTYPES else replicas.as_bytes(tensor)
            for key, tensor in self._tensors().items()
        }
        if names := sorted(f"model/{name}" for name, buffer in self._buffers.tensors().items() if buffer.numel()):
            # A load leaves alone the keys that its checkpoint lacks, so without this a new buffer would be missed.
            values[_NAMES_KEY] = torch.tensor([zlib.crc32("\n".join(names).encode())], device="cpu")
        return values


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (
        tensor.is_meta or tensor.is_quantized or nn.parameter.is_lazy(tensor)
    )


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _find_models(parameters: list[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of the parameters, in the parameters' order.

    A tensor does not know its module. A global forward hook would find the modules too late for a `load` before the
    first step, so this looks once through the objects that the garbage collector tracks.
    """
    owners: dict[int, list[nn.Module]] = defaultdict(list)
    for module in instances(live_objects(parameters[0]), nn.Module) if parameters else []:
        # A module that is still being built has neither.
        for kind in ("_parameters", "_modules"):
            for part in dict(vars(module).get(kind, {})).values():
                owners[id(part)].append(module)
    roots: dict[int, nn.Module] = {}
    visited: set[int] = set()
    for parameter in parameters:
        found, climbing = [], list(owners[id(parameter)])
        while climbing:
            module = climbing.pop()
            if id(module) not in visited:
                visited.add(id(module))
                climbing += owners[id(module)]
                if not owners[id(module)]:
                    found.append(_unwrap(module))
        # A slice of a Sequential is a root too. The whole comes first, and so names the buffers.
        for root in sorted(found, key=lambda root: -len(list(root.modules()))):
            roots.setdefault(id(root), root)
    return list(roots.values())


def _unwrap(module: nn.Module) -> nn.Module:
    """Looks through wrappers such as torch.compile's, so that names do not depend on them."""
    while len(children := list(module.children())) == 1 and not (
        vars(module)["_parameters"] or vars(module)["_buffers"]
    ):
        module = children[0]
    return module
