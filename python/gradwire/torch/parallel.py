"""BytePS's DistributedDataParallel, which needs gradwire.torch.init() and no torch process group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradwire.torch._codecs import Directory, ParameterGroup, listed
from gradwire.torch._collectives import ReduceOp
from gradwire.torch._gradients import GradientExchange, Recipe
from gradwire.torch._session import current
from gradwire.torch.compression import Codec, Compression, Compressor
from gradwire.torch.functions import broadcast_parameters

__all__ = ["DistributedDataParallel"]

_NEVER = 2**31 - 1


class DistributedDataParallel(nn.Module):
    """Starts from rank 0's weights, and leaves the ranks' mean gradients at the end of each backward pass.

    `device_ids` is accepted and ignored: the module and its inputs stay where they are.
    `compression` may be a codec. `groups` are dicts of "params" and the "compression" that replaces it for those.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: object = None,
        broadcast_buffers: bool = True,
        compression: Compressor | Codec | None = Compression.none,
        *,
        groups: Iterable[ParameterGroup] = (),
    ) -> None:
        super().__init__()
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self._syncing = True
        self._finish_queued = False
        own_groups = listed(groups)
        recipe = Recipe(compression, ReduceOp.Average, predivide=1, sparse_as_dense=False, groups=lambda: own_groups)
        self._exchange = GradientExchange(current(), list(module.parameters()), module.named_parameters(), recipe, 1)
        broadcast_parameters([*module.named_parameters(), *module.named_buffers()], 0)
        for parameter in module.parameters():
            if parameter.requires_grad:
                # For outputs whose tensors forward cannot find.
                parameter.register_post_accumulate_grad_hook(self._queue_finish)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside it accumulate locally. The first one outside exchanges the total."""
        previous, self._syncing = self._syncing, False
        self._exchange.watch.set_passes(_NEVER)
        try:
            yield
        finally:
            self._syncing = previous
            self._exchange.watch.set_passes(1 if previous else _NEVER)

    def save_residuals(self, directory: Directory) -> None:
        """Writes what the codecs hold back, on every rank and server. Every rank calls it, and rank 0 writes."""
        self._exchange.save_residuals(directory)

    def load_residuals(self, directory: Directory) -> None:
        """Restores what save_residuals wrote. Every rank calls it, before the first step or between two."""
        self._exchange.load_residuals(directory)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self.broadcast_buffers and self._syncing and self.training and torch.is_grad_enabled():
            # Through `data`, since an earlier forward pass may have saved them for its backward pass.
            broadcast_parameters([(name, buffer.data) for name, buffer in self.module.named_buffers()], 0, "Buffer.")
        output = self.module(*inputs, **keywords)
        for leaf in tree_leaves(output):
            # Reached before any checkpointed segment, whose own backward pass would end too early.
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._queue_finish)  # type: ignore[no-untyped-call]
        self._finish_queued = False
        return output

    def _queue_finish(self, _: Tensor) -> None:
        if self._syncing and not self._finish_queued:
            self._finish_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        self._finish_queued = False
        self._exchange.synchronize(list(self.module.parameters()))
