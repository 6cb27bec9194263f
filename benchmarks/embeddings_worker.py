"""A worker of the embeddings section. It also runs in TorchRec's environment, which lacks gradwire."""

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import jobs

TABLES, COLUMNS, BATCH, ZIPF_EXPONENT = 26, 64, 2048, 1.05
NAMES = [f"table_{number}" for number in range(TABLES)]
LEARNING_RATE, BATCHES = 2**-10, 32
# A prime, so multiplying by it permutes the rows.
_SCATTER = 2_654_435_761


@dataclass
class Model:
    # Puts ids of shape (TABLES, BATCH) in the form that `forward` takes, as a data loader would.
    prepare: Callable[[Tensor], Any]
    # Returns every table's columns, in as many tensors as the module gives.
    forward: Callable[[Any], Sequence[Tensor]]
    optimizer: torch.optim.Optimizer | None
    # Waits for updates that are still running after the last step.
    settle: Callable[[], object] = lambda: None


def served(height: int) -> Model:
    import gradwire as gw
    from gradwire.torch import EmbeddingBagCollection, EmbeddingOptimizer

    bags = EmbeddingBagCollection({name: {"num_embeddings": height, "embedding_dim": COLUMNS} for name in NAMES})
    optimizer = EmbeddingOptimizer(bags, gw.optim.SGD(LEARNING_RATE))
    keys = [bags.embedding_bags[name].name for name in NAMES]
    return Model(
        lambda ids: dict(zip(NAMES, ids[:, :, None], strict=True)),
        lambda features: list(bags(features).values()),
        optimizer,
        # Even a pull of no rows waits for the last round in every part.
        lambda: optimizer.store.row_sparse_pull(keys, [torch.arange(0)] * TABLES),
    )


class _Tables(nn.ModuleList):
    def forward(self, ids: Tensor) -> list[Tensor]:
        return [table(own) for table, own in zip(self, ids, strict=True)]


def replicated(height: int) -> Model:
    tables = _Tables(nn.EmbeddingBag(height, COLUMNS, mode="sum", sparse=True) for _ in NAMES)
    optimizer = torch.optim.SGD(tables.parameters(), LEARNING_RATE)
    return Model(lambda ids: ids[:, :, None], DistributedDataParallel(tables), optimizer)


def sharded(height: int) -> Model:
    """Each table is on one rank, and FBGEMM's fused kernel steps it during the backward pass."""
    torchrec, planner = (importlib.import_module(name) for name in ("torchrec", "torchrec.distributed.planner"))
    sharder = importlib.import_module("torchrec.distributed.embeddingbag").EmbeddingBagCollectionSharder
    configs = [torchrec.EmbeddingBagConfig(height, COLUMNS, name, feature_names=[name]) for name in NAMES]
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharders = [sharder(fused_params={"learning_rate": LEARNING_RATE})]
    table_wise = planner.ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(dist.get_world_size(), "cpu"), BATCH, constraints=dict.fromkeys(NAMES, table_wise)
    ).collective_plan(bags, sharders, dist.group.WORLD)
    model = torchrec.distributed.DistributedModelParallel(
        bags, device=torch.device("cpu"), plan=plan, sharders=sharders
    )
    lengths = torch.ones(TABLES * BATCH, dtype=torch.int32)

    def forward(features: Any) -> list[Tensor]:
        pooled = model(features).wait()
        # Its one tensor has the tables in the order of their ranks, which matters only to the check.
        return [pooled.values()] if torch.is_grad_enabled() else [pooled[name] for name in NAMES]

    return Model(lambda ids: torchrec.KeyedJaggedTensor.from_lengths_sync(NAMES, ids.flatten(), lengths), forward, None)


def without_tables(height: int) -> Model:
    outputs = [torch.zeros(BATCH, COLUMNS) for _ in NAMES]
    return Model(lambda ids: None, lambda _: [output.detach().requires_grad_() for output in outputs], None)


def zipf_batch(height: int, rank: int, number: int) -> Tensor:
    random, power = torch.Generator().manual_seed(rank * BATCHES + number), 1 - ZIPF_EXPONENT
    uniform = torch.rand(TABLES, BATCH, generator=random, dtype=torch.float64)
    popularity: Tensor = (1 + uniform * ((height + 1) ** power - 1)) ** (1 / power)
    return popularity.long() * _SCATTER % height


class Worker:
    def __init__(self, model: Model, height: int) -> None:
        self._model, self._height, self._steps = model, height, 0
        self._batches = [model.prepare(zipf_batch(height, dist.get_rank(), number)) for number in range(BATCHES)]
        self._direction = torch.tensor([1.0, -1.0]).repeat(TABLES * COLUMNS // 2)
        self._first_rows = self._read()

    def answer(self, request: str, count: Any) -> float | None:
        if request == "check":
            self._check()
            return None
        dist.barrier()
        started = time.perf_counter()
        for _ in range(count):
            self._step()
        self._model.settle()
        return (time.perf_counter() - started) / int(count)

    def _step(self) -> None:
        outputs = self._model.forward(self._batches[self._steps % BATCHES])
        losses = [(output @ self._direction[: output.shape[1]]).sum() for output in outputs]
        torch.autograd.backward(torch.stack(losses).sum())
        if (optimizer := self._model.optimizer) is not None:
            optimizer.step()
            optimizer.zero_grad()
        self._steps += 1

    def _read(self) -> Tensor:
        with torch.no_grad():
            return torch.cat(list(self._model.forward(self._batches[0])), 1)

    def _check(self) -> None:
        """A row has moved by the number of times that any rank looked it up, over the number of ranks."""
        counts, size = torch.zeros(TABLES, self._height), dist.get_world_size()
        for rank in range(size):
            for number in range(BATCHES):
                uses = torch.full((TABLES, BATCH), float(len(range(number, self._steps, BATCHES))))
                counts.scatter_add_(1, zipf_batch(self._height, rank, number), uses)
        own = counts.gather(1, zipf_batch(self._height, dist.get_rank(), 0)).T.repeat_interleave(COLUMNS, 1)
        moved, expected = self._read() - self._first_rows, -LEARNING_RATE / size * own * self._direction
        if not torch.allclose(moved, expected, rtol=1e-3, atol=LEARNING_RATE / size / 4):
            raise jobs.BenchmarkError(f"the rows are wrong after {self._steps} steps")


def work(kind: str, height: str) -> None:
    dist.init_process_group("gloo")
    make = {"gradwire": served, "ddp": replicated, "torchrec": sharded, "none": without_tables}[kind]
    jobs.serve(Worker(make(int(height)), int(height)).answer)
    dist.destroy_process_group()


if __name__ == "__main__":
    work(*sys.argv[1:])
