"""Optimizers for slow links and uneven workers. Each worker trains its own copy, and exchanges it now and then."""

from gradwire.torch.algorithms._asynchronous import Downpour, ElasticAveraging
from gradwire.torch.algorithms._diloco import DiLoCo

__all__ = ["DiLoCo", "Downpour", "ElasticAveraging"]
