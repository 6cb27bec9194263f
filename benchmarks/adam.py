"""Gradients that repeat a short pattern, so that every weight can be checked against a short reference."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.jobs import BenchmarkError

Array = NDArray[np.float32]

LEARNING_RATE = 1e-2
PERIOD = 1021  # A prime, so that a misplaced chunk shows.


def gradient_pattern(seed: int) -> Array:
    """Multiples of 1/64, whose sums are exact in any order."""
    return (np.random.default_rng(seed).integers(-256, 257, PERIOD) / 64).astype(np.float32)


def check_weights(weights: Array, patterns: Iterable[Array]) -> None:
    """The weights began as zeros, and took one step of Adam for each pattern."""
    expected = torch.zeros(PERIOD)
    optimizer = torch.optim.Adam([expected], LEARNING_RATE)
    for pattern in patterns:
        expected.grad = torch.tensor(pattern)
        optimizer.step()
    error = np.abs(weights - np.resize(expected.numpy(), weights.size)).max()
    if not error < 1e-5:
        raise BenchmarkError(f"a weight is {error} away from torch.optim.Adam's")
