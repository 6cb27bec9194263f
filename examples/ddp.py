"""A stock DistributedDataParallel script. The backend's name is all that it knows of gradwire.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a small network to a fixed random function.")
    parser.add_argument("--backend", default="gradwire", help="gloo gives the same losses")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    torch.manual_seed(0)
    truth = torch.randn(32, 1)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())  # Each rank draws its own batches.
    for step in range(1, options.steps + 1):
        inputs = torch.randn(64, 32)
        loss = (model(inputs) - inputs @ truth).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0:
            total = loss.detach()
            dist.reduce(total, dst=0)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {total / dist.get_world_size():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
