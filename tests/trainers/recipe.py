"""What the cases share.

A case is a function of a Run. It trains for STEPS, saves after SAVED_STEPS, and returns its weights from before and
after. In a run that resumes, it starts from other weights, loads what was saved, and trains for the rest.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, SAVED_STEPS = 6, 3
ROWS, WIDTH = 16, 64
PAGE = Path(__file__).parents[2] / "docs/trainers.md"


@dataclass(frozen=True)
class Run:
    backend: str
    folder: Path  # Shared with the run that resumes from this one.
    resumes: bool

    @property
    def steps(self):
        return range(SAVED_STEPS if self.resumes else 0, STEPS)

    def saves_after(self, step):
        return step + 1 == SAVED_STEPS

    def seed(self):
        torch.manual_seed(int(self.resumes))

    def network(self):
        self.seed()
        layers = nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 5)
        return nn.Sequential(*layers)

    def setting(self, trainer, **names):
        """Runs the code that the manual gives for a trainer, and returns its value. The control has no adapter."""
        (cell,) = re.findall(rf"^\| [^|]*{trainer}\b[^|]*\|(.*)", PAGE.read_text().split("\n\n")[2], re.M)
        *imports, expression = re.findall(r"`([^`]+)`", cell)
        if self.backend == "gradwire":
            exec("\n".join(imports), {})
        return eval(expression.replace('"gradwire"', f'"{self.backend}"'), names)


def batch(step, rank):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(outputs):
    return (outputs - 1).square().mean()


def sgd(parameters):
    """Adam would hide a gradient that is wrong by a factor. The momentum is state that a checkpoint must carry."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).numpy()


def report(before, after):
    """A case's result, with what carried its traffic."""
    groups = list(dist.distributed_c10d._world.pg_map)
    result = {"before": before, "after": after, "backends": {str(dist.get_backend(group)) for group in groups}}
    if dist.get_backend() == "gradwire":
        from gradwire._binding import abi

        # The core counts these, for all of the process's groups.
        stats = json.loads(abi.library().gw_stats(dist.group.WORLD._customer.handle))
        result["bytes"] = stats["bytes_sent"] + stats["bytes_received"]
    return result
