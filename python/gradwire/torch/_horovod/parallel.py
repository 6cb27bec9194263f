"""BytePS's DistributedDataParallel, which needs gradwire.torch.init() and no torch process group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradwire.torch._common.codecs import Directory, ParameterGroup, is_codec, listed
from gradwire.torch._common.collectives import ReduceOp
from gradwire.torch._common.residuals import live_objects, optimizers_of
from gradwire.torch._common.session import current
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding.placeholder import Placeholder
from gradwire.torch._horovod import lifecycle
from gradwire.torch._horovod.functions import broadcast_parameters
from gradwire.torch._horovod.gradients import GradientExchange, Recipe
from gradwire.torch._horovod.weight_exchange import refuse_async
from gradwire.torch.compression import Codec, Compression, Compressor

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
        refuse_async("DistributedDataParallel")
        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self._syncing = True
        self._finish_queued = False
        own_groups = listed(groups)
        recipe = Recipe(compression, ReduceOp.Average, predivide=1, sparse_as_dense=False, groups=lambda: own_groups)
        self._exchange = GradientExchange(current(), self._own_parameters(), module.named_parameters(), recipe, 1)
        self._seeks_optimizers = is_codec(compression) or any(is_codec(group["compression"]) for group in own_groups)
        broadcast_parameters([*module.named_parameters(), *module.named_buffers()], 0)
        for parameter in self._own_parameters():
            if parameter.requires_grad:
                # For outputs whose tensors forward cannot find.
                parameter.register_post_accumulate_grad_hook(self._queue_finish)  # type: ignore[no-untyped-call]

        lifecycle.follow(self)

    def rejoin(self, *, after_failure: bool) -> None:
        self._finish_queued = False
        self._exchange.rejoin(current())
        if after_failure:
            self.zero_grad()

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
        self._before_forward()
        output = self.module(*inputs, **keywords)
        self._after_forward(output)
        return output

    @untraced
    def _before_forward(self) -> None:
        if self._seeks_optimizers and torch.is_grad_enabled():
            self._find_optimizers()
        if self.broadcast_buffers and self._syncing and self.training and torch.is_grad_enabled():
            # Through `data`, since an earlier forward pass may have saved them for its backward pass.
            broadcast_parameters([(name, buffer.data) for name, buffer in self.module.named_buffers()], 0, "Buffer.")

    @untraced
    def _after_forward(self, output: object) -> None:
        for leaf in tree_leaves(output):
            # Reached before any checkpointed segment, whose own backward pass would end too early.
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._queue_finish)  # type: ignore[no-untyped-call]
        self._finish_queued = False

    def _find_optimizers(self) -> None:
        """Their state_dicts are to carry the residuals. They are made after the wrapper, and before its first step."""
        if parameters := set(self._own_parameters()):
            for optimizer in optimizers_of(live_objects(next(iter(parameters))), parameters):
                self._exchange.carry_residuals(optimizer)
                self._seeks_optimizers = False

    @untraced
    def _queue_finish(self, _: Tensor) -> None:
        if self._syncing and not self._finish_queued:
            self._finish_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    @untraced
    def _finish(self) -> None:
        self._seeks_optimizers = False
        self._finish_queued = False
        self._exchange.synchronize(self._own_parameters())

    def _own_parameters(self) -> list[Tensor]:
        """Those that the workers hold. An EmbeddingOptimizer sends a table's gradient to the servers."""
        return [parameter for parameter in self.module.parameters() if not isinstance(parameter, Placeholder)]
