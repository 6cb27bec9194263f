"""Trains a classifier in a job that loses a worker, and regains it.

    gradwire launch -n 3 -s 2 --max-restarts 2 -- python examples/elastic.py --checkpoint run --crash-at 100

Or leave out --crash-at, and kill any process yourself. It is replaced while the others train on. If it was a server or
the scheduler, the job reaches the same weights as an unbroken run.
"""

import argparse
import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset
from train_digits import BATCH_SIZE, CLASSES, accuracy, load_digits, load_fashion_mnist

from gradwire.torch import ElasticJob

STEPS_BETWEEN_REPORTS = 50


def batch(data: TensorDataset, step: int, job: ElasticJob) -> tuple[torch.Tensor, ...]:
    """Depends only on the step and the rank, so a new process needs no sampler's state."""
    generator = torch.Generator().manual_seed(step * job.num_workers + job.rank)
    chosen = torch.randint(len(data), (BATCH_SIZE,), generator=generator)
    return tuple(tensor[chosen] for tensor in data.tensors)


def fingerprint(model: nn.Module) -> str:
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()[:16]


def train(model: nn.Module, training: TensorDataset, arguments: argparse.Namespace) -> ElasticJob:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    job = ElasticJob(
        model, optimizer, scheduler, checkpoint=arguments.checkpoint, checkpoint_every=50, deterministic=True
    )
    present: list[int] = []
    first_size = int(os.environ["WORLD_SIZE"])
    for step in job.steps(arguments.steps):
        images, labels = batch(training, step, job)
        loss = nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)

        if job.is_leader and (step % STEPS_BETWEEN_REPORTS == 0 or job.present != present):
            print(f"step {step:4}  loss {loss.item():.4f}  workers {job.present}")
        present = job.present
        if step == arguments.crash_at and job.rank == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(present) < first_size:
            # A model this small would be trained before a replacement had imported torch.
            time.sleep(arguments.pause)
    return job


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="Fashion-MNIST's folder (default: sklearn's digits)")
    add("--steps", type=int, default=600, help="default: 600")
    add("--checkpoint", type=Path, metavar="DIR", help="where to save, and to resume from")
    add("--crash-at", type=int, metavar="STEP", help="worker 0 kills itself in this step")
    add("--pause", type=float, default=0.1, metavar="SECONDS", help="added to a step that lacks a worker")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not arguments.pause >= 0:
        parser.error("--steps must be 1 or more, and --pause 0 or more")
    if "RANK" not in os.environ:
        parser.error(f"start this with a launcher: gradwire launch -n 3 -s 2 --max-restarts 2 -- python {sys.argv[0]}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.data:
        training, test = load_fashion_mnist(arguments.data, "train"), load_fashion_mnist(arguments.data, "t10k")
    else:
        training, test = load_digits()
    torch.manual_seed(0)
    pixels = training.tensors[0].shape[1]
    model = nn.Sequential(nn.Linear(pixels, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, CLASSES))

    job = train(model, training, arguments)
    if job.is_leader:
        print(f"Test accuracy: {accuracy(model.eval(), test):.2%} after {job.step} steps, weights {fingerprint(model)}")


if __name__ == "__main__":
    main()
