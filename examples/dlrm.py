"""Trains a DLRM click model whose 26 embedding tables live on the servers.

    gradwire launch -n 2 -s 1 -- python examples/dlrm.py --steps 150 --checkpoint /tmp/dlrm
    gradwire launch -n 2 -s 2 -- python examples/dlrm.py --steps 300 --checkpoint /tmp/dlrm   # resumes, on 2 servers
    python examples/dlrm.py --steps 300 --plain-torch                                         # with no gradwire

It publishes its dense layers as it goes, and dlrm_scorer.py serves the model from outside the job.

The data is generated, and is not real clicks. It has the shape of Criteo's logs, 13 numbers and 26 categories, and a
planted signal: every id has a hidden effect on the odds of a click, and so has every number.
"""

import argparse
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from gradwire.torch import EmbeddingBagCollection, EmbeddingOptimizer, load_embeddings, save_embeddings

NUMBERS, DIM, BATCH, HELD_OUT = 13, 16, 512, 8192
SCALE, TABLE_RATE, DENSE_RATE = 0.05, 0.05, 0.003
TABLES, PUBLISH_EVERY = "tables", 10
# From 10 rows to 100,000.
HEIGHTS = {f"category_{i}": round(10 ** (1 + 4 * i / 25)) for i in range(26)}

Features = dict[str, Tensor]


class Clicks:
    """A step's batch depends on that step alone, so any number of workers sees the same data."""

    def __init__(self) -> None:
        random = torch.Generator().manual_seed(0)
        self.effects = {name: 0.4 * torch.randn(height, generator=random) for name, height in HEIGHTS.items()}
        self.slopes = 0.2 * torch.randn(NUMBERS, generator=random)

    def batch(self, step: int, size: int = BATCH, share: slice = slice(None)) -> tuple[Tensor, Features, Tensor]:
        random = torch.Generator().manual_seed(2 + step)
        numbers = torch.randn(size, NUMBERS, generator=random)
        # An id's frequency falls as one over its rank. Each sample has a bag of two.
        ids = {name: (height ** torch.rand(size, 2, generator=random)).long() - 1 for name, height in HEIGHTS.items()}
        odds = numbers @ self.slopes + sum(self.effects[name][bags].mean(1) for name, bags in ids.items())
        clicks = torch.bernoulli(odds.sigmoid(), generator=random)
        return numbers[share], {name: bags[share] for name, bags in ids.items()}, clicks[share]


class PlainTables(nn.ModuleDict):
    def __init__(self) -> None:
        weights = {name: SCALE * torch.randn(height, DIM) for name, height in HEIGHTS.items()}
        bag = nn.EmbeddingBag.from_pretrained
        super().__init__({name: bag(rows, freeze=False, mode="sum", sparse=True) for name, rows in weights.items()})

    def forward(self, features: Features) -> Features:
        return {name: self[name](ids) for name, ids in features.items()}


class DLRM(nn.Module):
    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables
        self.pairs = torch.triu_indices(1 + len(HEIGHTS), 1 + len(HEIGHTS), offset=1)
        torch.manual_seed(0)
        bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU())
        top = nn.Sequential(nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))
        self.dense = nn.ModuleDict({"bottom": bottom, "top": top})

    def forward(self, numbers: Tensor, features: Features) -> Tensor:
        bottom = self.dense["bottom"](numbers)
        vectors = torch.stack([bottom, *self.tables(features).values()], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        odds: Tensor = self.dense["top"](torch.cat([bottom, products], 1))
        return odds[:, 0]


def train(model: DLRM, optimizers: list[torch.optim.Optimizer], data: Clicks, steps: range) -> None:
    share = slice(dist.get_rank(), None, dist.get_world_size()) if dist.is_initialized() else slice(None)
    network = DistributedDataParallel(model) if dist.is_initialized() else model
    upcoming = data.batch(steps.start, share=share)
    for step in steps:
        (numbers, features, clicks), upcoming = upcoming, data.batch(step + 1, share=share)
        loss = nn.functional.binary_cross_entropy_with_logits(network(numbers, features), clicks)
        loss.backward()  # type: ignore[no-untyped-call]
        if isinstance(model.tables, EmbeddingBagCollection):
            model.tables.prefetch(upcoming[1])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if (step + 1) % PUBLISH_EVERY == 0 and step + 1 < steps.stop:
            publish(model, step + 1)


def publish(model: DLRM, step: int) -> None:
    """Readers get the dense layers from here, and the rows straight from the tables."""
    if isinstance(model.tables, EmbeddingBagCollection) and dist.get_rank() == 0:
        model.tables.store.publish({"step": torch.tensor(step), **model.dense.state_dict()})


def report(model: DLRM, data: Clicks, step: int, file: Path | None) -> None:
    """The AUC is the chance that a click is ranked above a sample without one."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    numbers, features, clicks = data.batch(-1, HELD_OUT)
    with torch.no_grad():
        scores = model(numbers, features)
    if file:
        torch.save(scores, file)
    ranked = clicks[scores.argsort()].double()
    auc = ((1 - ranked).cumsum(0) @ ranked) / (ranked.sum() * (1 - ranked).sum())
    print(f"step {step}: held-out AUC {auc:.4f}, on generated data", flush=True)


def save(model: DLRM, dense: torch.optim.Optimizer, step: int, folder: Path) -> None:
    """The file of the dense layers names its tables and is replaced last, so a kill leaves a matching pair."""
    tables = folder / f"tables-{step}"
    save_embeddings(model, tables)
    if dist.get_rank() == 0:
        torch.save({"step": step, "layers": model.dense.state_dict(), "optimizer": dense.state_dict()}, folder / "new")
        (folder / "new").replace(folder / "dense.pt")
        for older in set(folder.glob("tables-*")) - {tables}:
            shutil.rmtree(older)


def resume(model: DLRM, dense: torch.optim.Optimizer, folder: Path) -> int:
    saved = torch.load(folder / "dense.pt")
    model.dense.load_state_dict(saved["layers"])
    dense.load_state_dict(saved["optimizer"])
    load_embeddings(model, folder / f"tables-{saved['step']}")
    return int(saved["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a DLRM on generated clicks that have a planted signal.")
    parser.add_argument("--steps", type=int, default=300, help="the step to stop at")
    parser.add_argument("--scores", type=Path, help="a file to keep the latest scores of the held-out clicks in")
    parser.add_argument("--stay", type=float, default=0, metavar="SECONDS", help="go on serving readers at the end")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--checkpoint", type=Path, help="a folder to resume from, if it has a checkpoint, and to save in"
    )
    where.add_argument("--plain-torch", action="store_true", help="train in one process, with nn.EmbeddingBag")
    options = parser.parse_args()

    torch.manual_seed(0)
    sparse: torch.optim.Optimizer
    if options.plain_torch:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]  # Or Adagrad warns.
        model = DLRM(PlainTables())
        sparse = torch.optim.Adagrad(model.tables.parameters(), lr=TABLE_RATE)
    else:
        store = gw.create("dist_sync")
        if store.num_workers == 1:
            # There may be no launcher to tell torch its rank.
            dist.init_process_group("gradwire", store=dist.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group("gradwire")
        tables = {
            name: {"num_embeddings": rows, "embedding_dim": DIM, "scale": SCALE} for name, rows in HEIGHTS.items()
        }
        model = DLRM(EmbeddingBagCollection(tables, store=store, name=TABLES))
        sparse = EmbeddingOptimizer(model, gw.optim.Adagrad(lr=TABLE_RATE))
    dense = torch.optim.Adam(model.dense.parameters(), lr=DENSE_RATE)

    data, folder = Clicks(), options.checkpoint
    first = resume(model, dense, folder) if folder and (folder / "dense.pt").exists() else 0
    report(model, data, first, options.scores)
    publish(model, first)
    if first < options.steps:
        train(model, [sparse, dense], data, range(first, options.steps))
        # The report's lookups wait for the last step's update, so readers of this version see the final rows.
        report(model, data, options.steps, options.scores)
        publish(model, options.steps)
        if folder:
            save(model, dense, options.steps, folder)
    time.sleep(options.stay)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
