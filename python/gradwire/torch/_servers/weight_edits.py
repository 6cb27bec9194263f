"""Finds the weights that the program has changed between steps, and writes them to the servers, which own them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from gradwire.errors import MismatchError
from gradwire.store import Store
from gradwire.torch._common.collectives import plain
from gradwire.torch._servers.optimizer_state import MASTER
from gradwire.torch._servers.replicas import checksum

_BELOW_ANY_CHECKSUM = -(2**32)


class WeightEdits:
    def __init__(self, store: Store, keys: Mapping[Tensor, int]) -> None:
        self._store = store
        self._keys = keys
        self._checksums: dict[Tensor, int] = {}
        self._versions: dict[Tensor, int] = {}

    def note(self, parameter: Tensor) -> None:
        """Takes its present value as the one that the servers know of."""
        self._checksums[parameter] = checksum(parameter)
        self._versions[parameter] = parameter._version

    def find(self, *, thorough: bool = False) -> list[Tensor]:
        """The parameters that have changed since they were noted.

        A step overwrites no frozen parameter, so only a `thorough` search reads one whose version is unchanged.
        """
        edited = []
        for parameter in self._keys:
            if thorough or is_trained(parameter) or parameter._version != self._versions[parameter]:
                if checksum(parameter) != self._checksums[parameter]:
                    edited.append(parameter)
                else:
                    self._versions[parameter] = parameter._version
        return edited

    def publish(self, edited: list[Tensor]) -> list[Tensor]:
        """Every member calls it, while no push or pull is pending. Returns the parameters that any of them edited."""
        store = self._store
        while True:
            writers, values = self._agree(edited)
            for parameter, writer in writers.items():
                if writer == store.rank:
                    self._write(parameter, values[parameter])
            present = torch.zeros(store.num_workers, dtype=torch.int32, device="cpu")
            present[store.rank] = 1
            store.allreduce(present, "max")
            # In an elastic store a writer may have died halfway, and another worker must then write.
            if all(present[writer] for writer in writers.values()):
                break
        for parameter in edited:
            self.note(parameter)
        return list(writers)

    def _agree(self, edited: list[Tensor]) -> tuple[dict[Tensor, int], dict[Tensor, Tensor]]:
        """For each edited parameter, the lowest rank that edited it, and the value for that rank to write."""
        store = self._store
        table = torch.full((len(self._keys), 3), _BELOW_ANY_CHECKSUM, device="cpu")
        for parameter in edited:
            value = checksum(parameter)
            table[self._keys[parameter]] = torch.tensor([-store.rank, value, -value], device="cpu")
        store.allreduce(table, "max")
        writers, values = {}, {}
        for parameter, (negated_rank, highest, negated_lowest) in zip(self._keys, table.tolist(), strict=True):
            if negated_rank != _BELOW_ANY_CHECKSUM:
                writers[parameter] = -negated_rank
                values[parameter] = plain(parameter) if highest == -negated_lowest else self._merge(parameter)
        return writers, values

    def _merge(self, parameter: Tensor) -> Tensor:
        """Combines edits of different elements, such as those that nn.Embedding's max_norm makes."""
        key, own = self._keys[parameter], plain(parameter)
        stored: Tensor = self._store.pull(key, torch.empty_like(own))
        extremes = torch.stack([own, -own]).masked_fill_(own == stored, -torch.inf)
        highest, negated_lowest = self._store.allreduce(extremes, "max")
        if (highest > -negated_lowest).any():
            raise MismatchError(
                f"the workers changed parameter {key} to different values, but the servers hold one; "
                "make the same change on every rank, or make it on one rank only"
            )
        return torch.where(highest == -negated_lowest, highest, stored)

    def _write(self, parameter: Tensor, value: Tensor) -> None:
        key = self._keys[parameter]
        state = self._store.optimizer_state(key)
        if MASTER in state["planes"]:
            # The elements that were left alone keep the low bits of their float32 weights.
            master, new = torch.from_numpy(state["planes"][MASTER]), value.cpu()
            master.copy_(torch.where(master.to(new.dtype) == new, master, new))
        self._store.set_optimizer_state(key, state, value)


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None
