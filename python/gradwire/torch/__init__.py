"""Importing this package registers "gradwire" as a backend of torch.distributed."""

import torch.distributed as dist

from gradwire.torch._group import BACKEND, ProcessGroupGradwire, create_group

__all__ = ["ProcessGroupGradwire"]

dist.Backend.register_backend(BACKEND, create_group, extended_api=True, devices=["cpu"])
