"""Embeddings on the servers train to the weights of torch.nn's in one process."""

import contextlib
import inspect
import itertools
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch
from gradwire.torch import Embedding, EmbeddingBag, EmbeddingOptimizer, load_embeddings, save_embeddings

EXAMPLE = Path(__file__).parents[2] / "examples" / "text_classifier.py"
SIZE, HEIGHT, DIM = 2, 40, 4
EVERY_ID = torch.arange(HEIGHT)


def random_ids(seed, *shape):
    return torch.randint(HEIGHT, shape, generator=torch.Generator().manual_seed(seed))


def backward(output):
    (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum().backward()


def check_one_step(ours, theirs, *inputs):
    optimizers = EmbeddingOptimizer(ours, gw.optim.SGD(lr=0.5)), torch.optim.SGD(theirs.parameters(), lr=0.5)
    outputs = ours(*inputs), theirs(*inputs)
    assert_close(*outputs)
    for output, optimizer in zip(outputs, optimizers, strict=True):
        optimizer.zero_grad()
        backward(output.mul_(2))
        optimizer.step()
    assert_close(ours.rows(EVERY_ID), theirs.weight.detach())


@pytest.mark.parametrize("padding", [None, 3, -1])
def test_embedding_is_torchs(local, padding):
    weight = torch.randn(HEIGHT, DIM, dtype=torch.float64)
    fresh = Embedding(HEIGHT, DIM, padding, store=local)
    assert padding is None or not fresh.rows(EVERY_ID)[padding].any()
    for ours in (fresh, Embedding.from_pretrained(weight, False, padding, store=local)):
        theirs = nn.Embedding.from_pretrained(ours.rows(EVERY_ID), False, padding)
        for ids in (random_ids(0, 9, 7, 3), random_ids(1, 8, 5).int().t(), torch.tensor(3), random_ids(2, 0, 2)):
            check_one_step(ours, theirs, ids)


@pytest.mark.parametrize(("mode", "padding"), list(itertools.product(["sum", "mean", "max"], [None, 3])))
def test_embedding_bag_is_torchs(local, mode, padding):
    ids = torch.cat([torch.tensor([3, 3, 5, 3]), random_ids(0, 20)])
    for last, offsets in ((False, [0, 2, 2, 9]), (True, [0, 2, 9, 24, 24])):
        settings = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
        ours = EmbeddingBag(HEIGHT, DIM, store=local, **settings)
        theirs = nn.EmbeddingBag.from_pretrained(ours.rows(EVERY_ID), False, **settings)
        check_one_step(ours, theirs, ids, torch.tensor(offsets))
        check_one_step(ours, theirs, ids.view(6, 4).int())
        check_one_step(ours, theirs, ids[:0], torch.tensor([0, 0]))
        if mode == "sum":
            weights = [torch.linspace(-1, 1, 24).requires_grad_() for _ in range(2)]
            check_one_step(ours, theirs, ids, torch.tensor(offsets), weights[0].detach())
            for module, weight in zip((ours, theirs), weights, strict=True):
                backward(module(ids, torch.tensor(offsets), weight))
            assert_close(weights[0].grad, weights[1].grad)


def test_any_int64_is_an_id(local):
    ids = torch.tensor([-(2**63), -1, 2**24, 2**24 + 1, 2**63 - 1])
    table, other = Embedding(None, DIM, padding_idx=-1, store=local), Embedding(None, DIM, store=local)
    before, optimizer = table.rows(ids), EmbeddingOptimizer(table, gw.optim.SGD(lr=1))
    assert len(before.unique(dim=0)) == 5 and not before[0].equal(other.rows(ids)[0])
    batch = ids.clone()
    output = table(batch)
    batch.zero_()
    output.sum().backward()
    optimizer.step()
    assert_close(table.rows(ids), before - (ids != -1).float().unsqueeze(1))
    assert local.table_info(table.name)["rows"] == 4
    assert nn.Sequential(table).half()(ids).dtype == torch.float16


@pytest.mark.parametrize("moment", ["before forward", "before step", "after step"])
@pytest.mark.parametrize("stale", [False, True])
def test_prefetch(local, monkeypatch, moment, stale):
    table = Embedding(None, 1, store=local, initializer="zeros")
    optimizer = EmbeddingOptimizer(table, gw.optim.SGD(lr=1, maximize=True))
    batches = [torch.tensor([0, 1 + step]) for step in range(6)]
    pulls, pull = [], local.row_sparse_pull_async
    monkeypatch.setattr(local, "row_sparse_pull_async", lambda *arguments: pulls.append(1) or pull(*arguments))

    def prefetch_if(now, ids):
        if now == moment:
            table.prefetch(ids, stale=stale)

    table.prefetch(batches[0])
    for step, (batch, following) in enumerate(itertools.pairwise(batches)):
        prefetch_if("before forward", following)
        started = len(pulls)
        output = table(batch)
        assert len(pulls) == started, "the forward pass had to pull"
        assert output[0].item() == (max(step - 1, 0) if stale and moment != "after step" else step)
        output.sum().backward()
        prefetch_if("before step", following)
        optimizer.step()
        prefetch_if("after step", following)
    assert len(pulls) == len(batches)


def test_bad_input_is_refused_and_changes_nothing(local):
    table = Embedding(HEIGHT, DIM, store=local)
    before = table.rows(EVERY_ID)
    with pytest.raises(gw.ArgumentError, match="EmbeddingOptimizer"):
        table(EVERY_ID).sum().backward()
    optimizer = EmbeddingOptimizer(table, gw.optim.SGD(lr=1))
    with gw.create("local") as elsewhere:
        for call, message in (
            (lambda: table(torch.tensor([HEIGHT])), str(HEIGHT)),
            (lambda: table(torch.tensor([-1])), "-1"),
            (lambda: table(torch.ones(2)), "int64"),
            (lambda: Embedding(0, DIM, store=local), "num_embeddings"),
            (lambda: Embedding(5, DIM, 5, store=local), "padding_idx"),
            (lambda: EmbeddingBag(5, DIM, mode="min", store=local), "mode"),
            (lambda: Embedding(5, DIM, max_norm=0, store=local), "max_norm"),
            (lambda: Embedding.from_pretrained(torch.ones(3), store=local), "2 dimensions"),
            (lambda: Embedding.from_pretrained(before, store=local, max_rows=3), "max_rows"),
            (lambda: EmbeddingOptimizer(nn.Linear(1, 1), gw.optim.SGD()), "holds no"),
            (lambda: EmbeddingOptimizer(nn.Linear(1, 1).parameters(), gw.optim.SGD()), "a model"),
            (lambda: EmbeddingOptimizer(table, optimizer), "gradwire.optim"),
            (lambda: EmbeddingOptimizer([table, Embedding(5, 1, store=elsewhere)], gw.optim.SGD()), "different stores"),
            (lambda: optimizer.add_param_group({"params": table}), "twice"),
        ):
            with pytest.raises(gw.ArgumentError, match=message):
                call()
    with pytest.raises(AttributeError, match=r"rows\(ids\)"):
        _ = table.weight

    class OtherScaler(torch.amp.GradScaler):
        step = inspect.unwrap(torch.amp.GradScaler.step)

    scaler = OtherScaler("cpu")
    scaler.scale(table(EVERY_ID).sum()).backward()
    with pytest.raises(gw.ArgumentError, match="scaler=scaler"):
        scaler.step(optimizer)
    table.prefetch(torch.tensor([HEIGHT]))
    optimizer.zero_grad()
    optimizer.step()
    assert_close(table.rows(EVERY_ID), before)
    assert not Embedding.from_pretrained(before, store=local)(EVERY_ID).requires_grad


def test_an_unused_prefetch_does_not_hide_a_refusal(local):
    embedding = Embedding(None, 2, max_rows=2, store=local)
    optimizer = EmbeddingOptimizer(embedding, gw.optim.SGD(lr=1.0))

    def train():
        for step in range(6):
            embedding(torch.arange(50 if step == 1 else 1)).sum().backward()
            embedding.prefetch(torch.tensor([1, 1]))
            optimizer.step()

    with pytest.raises(gw.ResourceError, match="refused"):
        train()


def test_steps_with_no_lookup_between_them_do_not_hide_a_refusal(local):
    embedding = Embedding(None, 2, max_rows=2, store=local)
    optimizer = EmbeddingOptimizer(embedding, gw.optim.SGD(lr=1.0))
    losses = [embedding(torch.arange(count)).sum() for count in (50, 1, 1, 1)]
    with pytest.raises(gw.ResourceError, match="refused"):
        for loss in losses:
            loss.backward()
            optimizer.step()


def test_admission_and_a_full_table(local):
    table = Embedding(None, 1, store=local, initializer="zeros", admit_after=2, max_rows=4)
    optimizer = EmbeddingOptimizer(table, gw.optim.SGD(lr=1))
    table(torch.tensor([7, 8, 7])).sum().backward()
    optimizer.step()
    assert table.rows(torch.tensor([7, 8])).flatten().tolist() == [-2, 0]
    table(EVERY_ID.repeat(2)).sum().backward()
    with pytest.raises(gw.ResourceError, match=table.name):
        optimizer.step()
        table.rows(EVERY_ID)


class Model(nn.Module):
    """`words` is called twice. Only rank 1 uses `rare`, on odd steps, and rank 0's batch is empty at step 2."""

    def __init__(self, words, bags, rare):
        super().__init__()
        self.words, self.bags, self.rare = words, bags, rare
        torch.manual_seed(0)
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids, rare):
        hidden = self.words(ids[:, 0]) * self.words(ids[:, 1]) + self.bags(ids)
        return self.head((hidden + self.rare(ids[:, 2]) if rare else hidden).tanh()).square().sum()


def batch(step, rank, part=0):
    return random_ids(100 * step + 10 * rank + part, 0 if (step, rank) == (2, 0) else 5, 3), rank == 1 and step % 2 == 1


class Run:
    """The same training on the servers beside DDP, and with plain torch on the whole batch."""

    def __init__(self, kind="SGD", group=None):
        self.rank = dist.get_rank()
        pretrained = Embedding.from_pretrained(torch.randn(HEIGHT, DIM), freeze=False)
        self.served = Model(Embedding(None, DIM), EmbeddingBag(HEIGHT, DIM), pretrained)
        self.ddp = DistributedDataParallel(self.served, process_group=group)
        kinds = {"words": nn.Embedding, "bags": nn.EmbeddingBag, "rare": nn.Embedding}
        self.alone = Model(*(kinds[name].from_pretrained(self.rows(name), False, sparse=True) for name in kinds))
        groups = [{"params": [self.served.words, self.served.bags]}, {"params": self.served.rare, "lr": 0.2}]
        self.sparse = EmbeddingOptimizer(groups, getattr(gw.optim, kind)(lr=0.1))
        self.dense = torch.optim.SGD(self.ddp.parameters(), lr=0.02)
        words, bags, rare, *head = self.alone.parameters()
        self.references = [
            getattr(torch.optim, kind)([{"params": [words, bags]}, {"params": [rare], "lr": 0.2}], lr=0.1),
            torch.optim.SGD(head, lr=0.02),
        ]

    def rows(self, name):
        return getattr(self.served, name).rows(EVERY_ID)

    def step(self, step, parts=1):
        self.dense.zero_grad()
        for part in range(parts):
            with self.ddp.no_sync() if part < parts - 1 else contextlib.nullcontext():
                self.ddp(*batch(step, self.rank, part)).backward()
        self.served.bags.prefetch(batch(step + 1, self.rank)[0])
        self.sparse.step()
        self.dense.step()

    def step_alone(self, step, parts=1, ranks=range(SIZE)):
        self.alone.zero_grad()
        (sum(self.alone(*batch(step, rank, part)) for rank in ranks for part in range(parts)) / SIZE).backward()
        for optimizer in self.references:
            optimizer.step()

    def compare(self):
        for name in ("words", "bags", "rare"):
            assert_close(self.rows(name), getattr(self.alone, name).weight.detach(), rtol=1e-4, atol=1e-4)
        assert_close(self.served.head.weight, self.alone.head.weight, rtol=1e-4, atol=1e-4)


def check_training(kind, group):
    run = Run(kind, group)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (run.sparse, run.references[0])]
    for step in range(6):
        parts = 3 if step == 3 else 1
        run.step(step, parts)
        run.step_alone(step, parts)
        for schedule in schedules:
            schedule.step()
        if run.rank == 0 and step % 2:
            with torch.inference_mode():
                assert_close(run.served(*batch(9, 1)), run.alone(*batch(9, 1)), rtol=1e-4, atol=1e-4)
    run.compare()


def check_scaler():
    run, scaler = Run(), torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(4):
        run.dense.zero_grad()
        scaler.scale(run.ddp(*batch(step, run.rank))).backward()
        if (step, run.rank) == (1, 1):
            (run.served.words(EVERY_ID).sum() * torch.inf).backward()
        scaler.step(run.sparse)
        if step != 1:
            scaler.step(run.dense)
            run.step_alone(step)
        scaler.update()
    assert scaler.get_scale() == 512
    run.compare()


def check_uneven_inputs():
    """Gradients accumulate, so the rank that has joined sees more forward passes than steps."""
    run = Run()
    with Join([run.ddp, run.sparse]):
        for step in range(2 + 2 * run.rank):
            run.step(step, parts=1 + step % 3)
    for step in range(4):
        run.step_alone(step, parts=1 + step % 3, ranks=range(SIZE) if step < 2 else [1])
    run.compare()


def check_uneven_inputs_without_ddp(rank):
    """Two optimizers share the store, the gradient is clipped, and one Join serves two epochs."""
    tables = nn.ModuleList(Embedding.from_pretrained(torch.zeros(1, 1, dtype=torch.float64), False) for _ in range(2))
    optimizers = [EmbeddingOptimizer(table, gw.optim.SGD(lr=1)) for table in tables]
    join, norms = Join(optimizers), []
    for busy in range(SIZE):
        with join:
            for _ in range(2 * (rank == busy)):
                (6 * tables[0](EVERY_ID[0]) + 8 * tables[1](EVERY_ID[0])).backward()
                norms.append(gradwire.torch.clip_grad_norm_(tables.parameters(), 1.0).item())
                for optimizer in optimizers:
                    optimizer.step()
    assert norms == [5, 5]
    assert [table.rows(EVERY_ID[0]).item() for table in tables] == pytest.approx([-4 * 0.6, -4 * 0.8])


def check_uneven_inputs_with_a_scaler():
    run, scaler = Run(), torch.amp.GradScaler("cpu", init_scale=1024)
    with Join([run.ddp, run.sparse]):
        for step in range(1 + 3 * run.rank):
            run.dense.zero_grad()
            scaler.scale(run.ddp(*batch(step, run.rank)) * (torch.inf if step == 2 else 1)).backward()
            run.sparse.step(scaler=scaler)
            scaler.step(run.dense)
            scaler.update()
    for step, ranks in ((0, range(SIZE)), (1, [1]), (3, [1])):
        run.step_alone(step, ranks=ranks)
    run.compare()


def check_max_norm(rank):
    table = EmbeddingBag(HEIGHT, DIM, max_norm=1.5)
    alone = nn.EmbeddingBag.from_pretrained(table.rows(EVERY_ID), False, max_norm=1.5)
    table.store.barrier()
    optimizers = EmbeddingOptimizer(table, gw.optim.SGD(lr=2)), torch.optim.SGD(alone.parameters(), lr=2)
    for step in range(5):
        ids = random_ids(step, SIZE, 6, 3)
        table(ids[rank]).sum(1).mean().backward()
        alone(ids.flatten(0, 1)).sum(1).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(table.rows(EVERY_ID), alone.weight.detach())


def check_checkpoint():
    run = Run("SparseAdam")
    for step in range(4):
        if step == 2:
            save_embeddings(run.ddp, "tables")
            run.served(*batch(7, 1)).backward()
            run.served.bags.prefetch(batch(step, run.rank)[0])
            run.sparse.step()
            load_embeddings(run.ddp, "tables")
        run.step(step)
        run.step_alone(step)
    run.compare()
    with pytest.raises(gw.ArgumentError, match=r"lacks the tables \['new'\]"):
        load_embeddings([run.ddp, Embedding(None, DIM, name="new")], "tables")
    run.compare()


def check_traffic_follows_the_rows():
    table = Embedding(10**9, 16)
    optimizer = EmbeddingOptimizer(table, gw.optim.RowWiseAdagrad())
    table.store.barrier()
    before = table.store.stats()["bytes_sent"]
    table((random_ids(0, 10_000) + 1) * 2**24).sum().backward()
    optimizer.step()
    table.store.barrier()
    assert table.store.stats()["bytes_sent"] - before < 20_000
    assert table.store.table_info(table.name)["rows"] == HEIGHT


def check_async(rank):
    store = gw.create("dist_async", staleness=1)
    shared, lonely = (Embedding(None, 1, store=store, initializer="zeros") for _ in range(2))
    optimizer = EmbeddingOptimizer([shared, lonely], gw.optim.SGD(lr=1))
    for _ in range(10):
        (shared(EVERY_ID).sum() + (lonely(EVERY_ID).sum() if rank else 0)).backward()
        shared.prefetch(EVERY_ID)
        optimizer.step()
    store.barrier()
    assert shared.rows(EVERY_ID).eq(-10 * SIZE).all() and lonely.rows(EVERY_ID).eq(-10).all()

    clipped = Embedding(None, 1, store=store, initializer="zeros")
    optimizer = EmbeddingOptimizer(clipped, gw.optim.SGD(lr=1, max_grad_norm=1))
    with Join([optimizer]):
        for _ in range(1 + 3 * rank):
            clipped(torch.tensor([0, 0, 0, 1, 1, 1, 1])).sum().backward()
            optimizer.step()
    store.barrier()
    assert_close(clipped.rows(EVERY_ID[:2]), -5 * torch.tensor([[0.6], [0.8]]))


def join_torch(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", SIZE), rank=rank, world_size=SIZE)


def on_dedicated_servers():
    rank = int(os.environ["GRADWIRE_RANK"])
    join_torch(rank)
    group = dist.new_group(backend="gradwire")
    for kind, choice in (("SGD", None), ("Adagrad", group), ("SparseAdam", group)):
        check_training(kind, choice)
    check_scaler()
    check_uneven_inputs()
    check_uneven_inputs_without_ddp(rank)
    check_uneven_inputs_with_a_scaler()
    check_max_norm(rank)
    check_traffic_follows_the_rows()
    check_async(rank)
    check_checkpoint()
    dist.destroy_process_group()


def without_environment():
    rank = int(os.environ["GRADWIRE_RANK"])
    for name in [name for name in os.environ if name.startswith("GRADWIRE_")]:
        del os.environ[name]
    too_early = EmbeddingOptimizer(Embedding(1, 1), gw.optim.SGD())
    join_torch(rank)
    with pytest.raises(gw.ArgumentError, match="before init_process_group"):
        too_early.step()
    too_early.store.close()
    check_training("Adagrad", None)
    store = Embedding(1, 1).store
    dist.barrier()
    store.close()
    dist.destroy_process_group()

    gradwire.torch.init(rank=rank, num_workers=SIZE, rendezvous=Path("horovod").absolute().as_uri())
    assert Embedding(1, 1).store.num_workers == SIZE
    gradwire.torch.barrier()


def test_training_on_dedicated_servers(run_workers):
    run_workers(on_dedicated_servers, workers=SIZE, servers=2)


def test_a_job_that_the_environment_does_not_describe(run_workers):
    run_workers(without_environment, workers=SIZE)


@pytest.mark.skipif(not Path("/usr/share/games/fortunes/law").exists(), reason="needs Debian's fortunes package")
def test_the_example_is_as_good_as_in_one_process(new_job):
    job = new_job()
    job.spawn("launcher", [sys.executable, "-m", "gradwire", "launch", "-n", "2", "--", sys.executable, str(EXAMPLE)])
    job.spawn("alone", [sys.executable, str(EXAMPLE), "--plain-torch"])
    job.wait()
    pattern = r"held-out accuracy: ([\d.]+) \(the commonest topic alone: ([\d.]+)\)"
    (served, baseline), (alone, _) = (map(float, re.search(pattern, job.log(name)).groups()) for name in job.processes)
    assert served > alone - 0.02 and served > 2.5 * baseline
