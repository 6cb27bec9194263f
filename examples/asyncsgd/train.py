"""Trains a classifier with Downpour SGD, elastic averaging or DiLoCo.

    gradwire launch -n 2 -- python examples/asyncsgd/train.py --algorithm eamsgd

README.md, beside this file, has the commands for several hosts.
"""

import argparse
import socket
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradwire as gw
from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from train_digits import BATCH_SIZE, CLASSES, accuracy, load_digits, load_fashion_mnist

# Each algorithm's learning rate and period, unless the command line gives them.
DEFAULTS = {"downpour": (0.1, 4), "easgd": (0.2, 4), "eamsgd": (0.05, 4), "diloco": (0.003, 20)}


def make_optimizer(
    arguments: argparse.Namespace, network: nn.Module, store: gw.Store
) -> Downpour | ElasticAveraging | DiLoCo:
    default_lr, default_period = DEFAULTS[arguments.algorithm]
    # The size of a worker's own steps.
    lr = default_lr if arguments.lr is None else arguments.lr
    # The period (mpiT's su) is the number of steps from one exchange to the next. Doubling it halves the traffic, and
    # lets the workers' copies drift further apart.
    period = default_period if arguments.period is None else arguments.period
    # What the workers send can also be compressed. Under DiLoCo, so is what they get back.
    compression = {"type": arguments.compression} if arguments.compression else None

    if arguments.algorithm == "downpour":
        # A worker adds its last `period` updates to the centre, then replaces its weights with the centre.
        return Downpour(network.parameters(), lr, period=period, store=store, compression=compression)

    if arguments.algorithm == "diloco":
        # Workers wait for one another every `period` steps, and the centre takes a Nesterov step along their mean
        # change. outer_lr=1 with outer_momentum=0 would simply average their weights.
        inner = torch.optim.AdamW(network.parameters(), lr)
        return DiLoCo(inner, period=period, outer_lr=0.7, outer_momentum=0.9, store=store, compression=compression)

    # The moving rate (mpiT's mva) is the fraction of the gap between a worker and the centre that each of the two
    # covers at an exchange. Every worker pulls on the centre, so 0.9 is divided among them. A smaller rate leaves
    # workers freer to explore, and makes the centre lag further behind.
    moving_rate = 0.9 / store.num_workers if arguments.moving_rate is None else arguments.moving_rate
    # Nesterov momentum (mpiT's mom) in a worker's own steps is all that makes EASGD into EAMSGD.
    momentum = 0.9 if arguments.algorithm == "eamsgd" else 0.0
    return ElasticAveraging(
        network.parameters(),
        lr,
        period=period,
        moving_rate=moving_rate,
        momentum=momentum,
        store=store,
        compression=compression,
    )


def train(arguments: argparse.Namespace, store: gw.Store, training: TensorDataset, test: TensorDataset) -> float:
    """Returns the shared model's test accuracy."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(training.tensors[0].shape[1], 256), nn.ReLU(), nn.Linear(256, CLASSES))
    # Every worker starts from rank 0's weights.
    optimizer = make_optimizer(arguments, network, store)

    # The store's rank and size count only the processes that train, unlike MPI's.
    sampler: DistributedSampler[int] = DistributedSampler(training, store.num_workers, store.rank)
    batches = DataLoader(training, BATCH_SIZE, sampler=sampler)
    epochs = arguments.epochs or (5 if arguments.data else 30)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    for epoch in range(1, epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(network(images), labels))
            optimizer.step()
            schedule.step()
        if store.rank == 0:
            # The result of training is the centre, and not any one worker's copy.
            with optimizer.shared_model():
                print(f"epoch {epoch:2}/{epochs}  accuracy {accuracy(network, test):.1%}", flush=True)

    # Sends what is left, waits for the slowest worker, and puts the centre in the network.
    optimizer.finish()
    return accuracy(network, test)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algorithm", choices=DEFAULTS, default="downpour", help="default: downpour")
    parser.add_argument("--data", type=Path, metavar="DIR", help="Fashion-MNIST's folder (default: sklearn's digits)")
    parser.add_argument("--epochs", type=int, help="default: 30 for the digits, 5 for Fashion-MNIST")
    parser.add_argument("--lr", type=float, help="the learning rate at the start (default: by algorithm)")
    parser.add_argument("--period", type=int, help="steps between exchanges (default: 4, or 20 for diloco)")
    parser.add_argument("--moving-rate", type=float, help="for easgd and eamsgd (default: 0.9 / workers)")
    parser.add_argument("--compression", metavar="CODEC", help="such as fp16, int8 or onebit (default: none)")
    arguments = parser.parse_args()
    if arguments.epochs is not None and arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if arguments.moving_rate is not None and arguments.algorithm not in ("easgd", "eamsgd"):
        parser.error("--moving-rate is for --algorithm easgd or eamsgd")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Which processes serve and which train is decided where the job is started, and takes effect in this call:
    # - By default every process trains, and also serves a share of the keys.
    # - Under mpirun, the ranks in GRADWIRE_SERVER_RANKS (mpiT's sranks) serve here until training ends, and then exit.
    #   The others (mpiT's cranks) go on, renumbered from 0. So this comes before loading any data.
    # - `gradwire launch` starts the servers of -s or --server-hostfile itself, and runs this script only on workers.
    with gw.create("dist_sync" if arguments.algorithm == "diloco" else "dist_async") as store:
        print(f"Worker {store.rank} of {store.num_workers} trains on {socket.gethostname()}", flush=True)
        if arguments.data:
            training, test = load_fashion_mnist(arguments.data, "train"), load_fashion_mnist(arguments.data, "t10k")
        else:
            training, test = load_digits()
        reached = train(arguments, store, training, test)
        if store.rank == 0:
            print(f"Test accuracy: {reached:.2%} with {arguments.algorithm} and {store.num_servers} dedicated servers")


if __name__ == "__main__":
    main()
