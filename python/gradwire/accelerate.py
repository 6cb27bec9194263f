"""Importing this lets Hugging Face Accelerate take the backend "gradwire".

On CPUs Accelerate knows only Gloo and MPI, and has no hook for another, so its choice is wrapped. Nothing changes for a
program that names another backend, or none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from _gradwire_torch_backend import BACKEND
from gradwire.errors import ConfigError

_accelerates_choice = PartialState._prepare_backend


def _choose_backend(
    state: PartialState, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
) -> tuple[str, DistributedType]:
    chosen, kind = _accelerates_choice(state, cpu, sagemaker_dp, backend)
    return BACKEND if backend == BACKEND and kind == DistributedType.MULTI_CPU else chosen, kind


def _checked(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def initialize_and_check(state: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(state, *arguments, **keywords)
        if keywords.get("backend") == BACKEND:
            _check(state)

    return initialize_and_check


def _check(state: PartialState | AcceleratorState) -> None:
    """Raises where Accelerate would go on in silence, although gradwire was named and would not train the model."""
    if not dist.is_initialized():
        return
    if BACKEND not in dist.get_backend():
        raise ConfigError(
            f'the backend "{BACKEND}" was named, but Accelerate would use a "{dist.get_backend()}" process group that '
            f'was made without that setting; call torch.distributed.init_process_group("{BACKEND}") before anything '
            "else makes a group"
        )
    if state.distributed_type == DistributedType.NO and dist.get_world_size() > 1:
        raise ConfigError(
            f"Accelerate found no GPU, so each of the {dist.get_world_size()} ranks would train alone; to train "
            "together on CPUs, pass cpu=True to Accelerator, or use_cpu=True to TrainingArguments"
        )


PartialState._prepare_backend = _choose_backend
PartialState.__init__ = _checked(PartialState.__init__)
# This one passes the backend on only if there is no PartialState yet.
AcceleratorState.__init__ = _checked(AcceleratorState.__init__)
