"""Importing this lets Hugging Face's Trainer take ddp_backend="gradwire", in code or on its command line."""

from __future__ import annotations

import functools

from transformers import TrainingArguments

from _gradwire_torch_backend import BACKEND
from gradwire import accelerate

_set_up = TrainingArguments.__post_init__


@functools.wraps(_set_up)
def _set_up_and_check(arguments: TrainingArguments) -> None:
    """With `deepspeed` or `use_configured_state`, Accelerate never hears of ddp_backend."""
    _set_up(arguments)
    if arguments.ddp_backend == BACKEND:
        accelerate._check(arguments.distributed_state)


TrainingArguments.__post_init__ = _set_up_and_check
# HfArgumentParser refuses what is not in this list.
TrainingArguments.__dataclass_fields__["ddp_backend"].metadata["choices"].append(BACKEND)
