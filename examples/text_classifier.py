"""Tells the topic of a fortune cookie from hashed words and letter groups, whose embeddings live on the servers.

    gradwire launch -n 2 -- python examples/text_classifier.py
    python examples/text_classifier.py --plain-torch      # the same model in one process

The data is Debian's `fortunes` package (apt install fortunes): the files of Ken Arnold's BSD fortune, as reworked
by Amy A. Lewis for fortune-mod, which is under the BSD licence. See /usr/share/doc/fortunes/copyright.
"""

import argparse
import functools
import hashlib
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from gradwire.torch import EmbeddingBag, EmbeddingOptimizer

TOPICS = ["art", "computers", "education", "food", "law", "literature", "politics", "science", "sports", "startrek"]
DIM, BATCH, SCALE, TABLE_RATE, HEAD_RATE = 32, 64, 0.01, 0.1, 0.01

Sample = tuple[Tensor, int]


@functools.cache
def features_of(word: str) -> list[int]:
    """Any int64 is an id, so features need no vocabulary, and do not collide."""
    marked = f"<{word}>"
    pieces = [marked, *(marked[start : start + 4] for start in range(len(marked) - 3))]
    digests = (hashlib.blake2b(piece.encode(), digest_size=8).digest() for piece in pieces)
    return [int.from_bytes(digest, "little", signed=True) for digest in digests]


def read_samples(folder: Path) -> list[Sample]:
    """Every distinct fortune, in a fixed random order."""
    topic_of: dict[tuple[str, ...], int] = {}
    for number, topic in enumerate(TOPICS):
        for fortune in (folder / topic).read_text("utf-8").split("\n%\n"):
            if words := tuple(re.findall(r"\w+", fortune.lower())):
                topic_of.setdefault(words, number)
    samples = [
        (torch.tensor([feature for word in words for feature in features_of(word)]), topic)
        for words, topic in topic_of.items()
    ]
    return shuffled(samples, seed=0)


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    return [samples[i] for i in torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed)).tolist()]


def collate(samples: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, the offset of each sample's, and topics."""
    ids, topics = zip(*samples, strict=True)
    return torch.cat(ids), torch.tensor([0, *map(len, ids[:-1])]).cumsum(0), torch.tensor(topics)


class Classifier(nn.Module):
    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features
        torch.manual_seed(0)
        self.head = nn.Linear(DIM, len(TOPICS))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        scores: Tensor = self.head(self.features(ids, offsets))
        return scores


def train(model: nn.Module, table_optimizer: torch.optim.Optimizer, samples: list[Sample], epochs: int) -> None:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    network = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizers = [table_optimizer, torch.optim.Adam(model.get_submodule("head").parameters(), lr=HEAD_RATE)]
    for epoch in range(epochs):
        order = shuffled(samples, seed=epoch)
        batches = [collate(order[end - BATCH : end][rank::size]) for end in range(BATCH, len(order) + 1, BATCH)]
        for step, (ids, offsets, topics) in enumerate(batches):
            nn.functional.cross_entropy(network(ids, offsets), topics).backward()  # type: ignore[no-untyped-call]
            if isinstance(model.features, EmbeddingBag) and step + 1 < len(batches):
                model.features.prefetch(batches[step + 1][0])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def report(model: nn.Module, samples: list[Sample]) -> None:
    ids, offsets, topics = collate(samples)
    with torch.no_grad():
        accuracy = (model(ids, offsets).argmax(1) == topics).float().mean()
    commonest = topics.bincount().max() / len(topics)
    print(f"held-out accuracy: {accuracy:.3f} (the commonest topic alone: {commonest:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier of fortune cookies on hashed features.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--plain-torch", action="store_true", help="train in one process, with nn.EmbeddingBag")
    options = parser.parse_args()
    if missing := [topic for topic in TOPICS if not (options.data / topic).is_file()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}; install Debian's fortunes package, or pass --data")
    samples = read_samples(options.data)

    optimizer: torch.optim.Optimizer
    if options.plain_torch:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]  # Or Adagrad warns.
        # torch's table needs its ids numbered from 0.
        known = torch.unique(torch.cat([ids for ids, _ in samples]))
        samples = [(torch.searchsorted(known, ids), topic) for ids, topic in samples]
        weight = SCALE * torch.randn(len(known), DIM, generator=torch.Generator().manual_seed(0))
        model = Classifier(nn.EmbeddingBag(len(known), DIM, sparse=True, _weight=weight))
        optimizer = torch.optim.Adagrad(model.features.parameters(), lr=TABLE_RATE)
    else:
        dist.init_process_group("gradwire")
        model = Classifier(EmbeddingBag(None, DIM, scale=SCALE))
        optimizer = EmbeddingOptimizer(model, gw.optim.Adagrad(lr=TABLE_RATE))

    held_out = len(samples) // 5
    train(model, optimizer, samples[held_out:], options.epochs)
    if options.plain_torch or dist.get_rank() == 0:
        report(model, samples[:held_out])
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
