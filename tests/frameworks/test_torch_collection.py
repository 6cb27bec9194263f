"""A collection of bags on the servers gives the outputs and weights of torch.nn's modules in one process."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, EmbeddingOptimizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm.py"
HEIGHT = 12
EVERY_ID = torch.arange(HEIGHT)
TABLES = {
    "users": {"num_embeddings": HEIGHT, "embedding_dim": 3, "mode": "mean", "padding_idx": 2},
    "items": {"num_embeddings": HEIGHT, "embedding_dim": 5, "features": ["clicked", "bought"]},
}
TABLE_OF = {"users": "users", "clicked": "items", "bought": "items"}


class Jagged:
    """Stands in for TorchRec's KeyedJaggedTensor, with its documented methods."""

    def __init__(self, keys, values, lengths, weights=None, stride_per_key=None, inverse_indices=None):
        self.keys, self.values, self.weights_or_none = lambda: keys, lambda: values, lambda: weights
        self.offsets = lambda: torch.tensor([0, *lengths]).cumsum(0).int()
        self.stride_per_key = lambda: stride_per_key or [len(lengths) // len(keys)] * len(keys)
        self.inverse_indices_or_none = lambda: inverse_indices


def batch(seed):
    random = torch.Generator().manual_seed(seed)
    users, clicked, bought = (torch.randint(HEIGHT, shape, generator=random) for shape in ((4, 3), (9,), (6,)))
    weights = torch.randn(6, generator=random).requires_grad_()
    offsets = torch.tensor([0, 0, 2, 5])
    return {"users": (users,), "clicked": (clicked.int(), offsets.int()), "bought": (bought, offsets, weights)}


def twin_of(bags):
    def plain(table):
        options = {"mode": table.mode, "padding_idx": table.padding_idx}
        return nn.EmbeddingBag.from_pretrained(table.rows(EVERY_ID), False, sparse=True, **options)

    return {name: plain(bags.embedding_bags[name]) for name in TABLES}


def assert_same_rows(bags, twin):
    for name, table in twin.items():
        assert_close(bags.embedding_bags[name].rows(EVERY_ID), table.weight.detach())


def loss_of(pooled, used):
    return sum((pooled[name].mul_(2) + 1).square().sum() for name in used)


def test_it_trains_as_torch_does_with_one_call_each_way(local, monkeypatch):
    bags = EmbeddingBagCollection(TABLES, store=local)
    twin = twin_of(bags)
    # Adam would move a row that was pushed zeros, so this also shows that unused features push nothing.
    ours = EmbeddingOptimizer(bags, gw.optim.SparseAdam(lr=0.1))
    theirs = torch.optim.SparseAdam([table.weight for table in twin.values()], lr=0.1)
    calls = []
    for name in ("row_sparse_pull_async", "row_sparse_push_async"):
        call = getattr(local, name)
        monkeypatch.setattr(local, name, lambda *arguments, call=call: calls.append(call) or call(*arguments))
    for step, used in enumerate([TABLE_OF, ["clicked"], ["users", "bought"], TABLE_OF, TABLE_OF]):
        given, expected = batch(step), batch(step)
        pooled = bags(given)
        wanted = {name: twin[table](*expected[name]) for name, table in TABLE_OF.items()}
        assert_close(pooled, wanted)
        for parts in given.values():
            parts[0].zero_()
        for outputs in (pooled, wanted):
            loss_of(outputs, used).backward()
        assert_close(given["bought"][2].grad, expected["bought"][2].grad)
        if step in (2, 3):
            bags.prefetch(batch(step + 1))
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert len(calls) == 2 * 5
    assert_same_rows(bags, twin)


def test_it_takes_a_keyed_jagged_tensor(local):
    bags = EmbeddingBagCollection(TABLES, store=local)
    users, items = twin_of(bags).values()
    ids, weights = torch.tensor([1, 2, 3, 99, 4, 4, 5]), torch.linspace(1, 2, 7)
    pooled = bags(Jagged(["users", "another's", "bought"], ids, [3, 0, 0, 1, 2, 1]))
    first, last = torch.tensor([0, 3]), torch.tensor([0, 2])
    assert_close(pooled, {"users": users(ids[:3], first), "bought": items(ids[4:], last)})
    inverse = ["another's", "bought"], torch.tensor([[0, 0, 0], [1, 0, 1]])
    pooled = bags(Jagged(inverse[0], ids, [4, 2, 1], weights, [1, 2], inverse))
    assert_close(pooled, {"bought": items(ids[4:], last, weights[4:])[[1, 0, 1]]})
    assert_close(bags({"clicked": ids[:3]}), {"clicked": items(ids[:3, None])})


def test_outputs_have_torchrecs_names_and_order(local):
    tables = {"deep": {"embedding_dim": 3, "features": ["b", "a"]}, "wide": {"embedding_dim": 1, "features": ["b"]}}
    bags, ids = EmbeddingBagCollection(tables, store=local), torch.tensor([5, 6])
    deep, wide = (bags.embedding_bags[name].rows(ids) for name in bags.embedding_bags)
    wanted = {"b@deep": deep[1:], "a": deep[:1], "b@wide": wide[1:]}
    pooled = bags(Jagged(["a", "b"], ids, [1, 1]))
    assert list(pooled) == list(wanted)
    assert_close(pooled, wanted)
    assert_close(bags({"a": ids[:1], "b": ids[1:]}), wanted)


def test_each_feature_may_have_a_backward_pass_of_its_own(local):
    modes = {"sum": "sum", "mean": "mean", "max": "max", "weighted": "sum", "learned": "sum"}
    tables = {name: {"num_embeddings": HEIGHT, "embedding_dim": 3, "mode": mode} for name, mode in modes.items()}
    bags, ids = EmbeddingBagCollection(tables, store=local), batch(0)["users"][0]
    twin = nn.ModuleDict({name: nn.EmbeddingBag(HEIGHT, 3, mode=mode) for name, mode in modes.items()})
    twin.load_state_dict(bags.embedding_bags.state_dict())
    optimizers = EmbeddingOptimizer(bags, gw.optim.SGD(lr=0.1)), torch.optim.SGD(twin.parameters(), lr=0.1)
    gradients = []
    for look_up in (bags, lambda features: {name: twin[name](*given) for name, given in features.items()}):
        learned = torch.ones(ids.shape, requires_grad=True)
        weights = {"weighted": ids / 7, "learned": learned.exp()}
        for pooled in look_up({name: (ids, None, weights.get(name)) for name in modes}).values():
            pooled.square().sum().backward()
        gradients.append(learned.grad)
    for optimizer in optimizers:
        optimizer.step()
    assert_close(*gradients)
    assert_close(bags.embedding_bags.state_dict(), twin.state_dict())


@pytest.mark.parametrize("bagged", [False, True])
def test_nested_ids_are_torchs(local, bagged):
    ids = torch.nested.nested_tensor_from_jagged(torch.tensor([1, 2, 1, 5]), torch.tensor([0, 3, 3, 4]))
    ours = EmbeddingBag(HEIGHT, 3, mode="sum", store=local) if bagged else Embedding(HEIGHT, 3, store=local)
    theirs = nn.EmbeddingBag(HEIGHT, 3, mode="sum") if bagged else nn.Embedding(HEIGHT, 3)
    theirs.load_state_dict(ours.state_dict())
    optimizers = EmbeddingOptimizer(ours, gw.optim.SGD(lr=0.1)), torch.optim.SGD(theirs.parameters(), lr=0.1)
    ours.prefetch(ids)
    outputs = [module(ids, None, ids / 2) if bagged else module(ids) for module in (ours, theirs)]
    assert outputs[0].shape == outputs[1].shape
    assert_close(*(output.unbind() for output in outputs))
    for output, optimizer in zip(outputs, optimizers, strict=True):
        (output if bagged else output.values()).square().sum().backward()
        optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_loops_reach_its_tables(local):
    bags = EmbeddingBagCollection(TABLES, store=local)
    optimizer, before = EmbeddingOptimizer(bags, gw.optim.SGD(lr=1)), bags.state_dict()
    assert list(before) == ["embedding_bags.users.weight", "embedding_bags.items.weight"]
    frozen_copy = copy.deepcopy(bags)
    assert_close(frozen_copy(batch(0)), bags(batch(0)))

    given = batch(0)
    torch.autograd.grad(loss_of(bags(given), TABLE_OF), given["bought"][2])
    optimizer.step()
    loss_of(bags(batch(0)), TABLE_OF).backward()
    bags.zero_grad()
    optimizer.step()
    assert_close(bags.state_dict(), before)

    bags.embedding_bags["users"].requires_grad_(False)
    pooled = bags(batch(0))
    assert not pooled["users"].requires_grad
    loss_of(pooled, TABLE_OF).backward()
    optimizer.step()
    assert [rows.equal(before[name]) for name, rows in bags.state_dict().items()] == [True, False]
    bags.load_state_dict(before)
    assert_close(bags.bfloat16()(batch(1))["clicked"], frozen_copy(batch(1))["clicked"].bfloat16())


def test_a_backward_pass_reaches_only_the_tables_in_its_inputs(local):
    bags = EmbeddingBagCollection(TABLES, store=local)
    optimizer, before = EmbeddingOptimizer(bags, gw.optim.SGD(lr=1)), bags.state_dict()
    loss_of(bags(batch(0)), TABLE_OF).backward(inputs=list(bags.embedding_bags["items"].parameters()))
    optimizer.step()
    assert [rows.equal(before[name]) for name, rows in bags.state_dict().items()] == [True, False]


def test_prefetches_of_a_table_that_is_never_looked_up_are_freed(local):
    bags = EmbeddingBagCollection(TABLES, store=local)
    optimizer = EmbeddingOptimizer(bags, gw.optim.SGD())
    for step in range(20):
        bags({"users": EVERY_ID})["users"].sum().backward()
        bags.prefetch(batch(step))
        optimizer.step()
        local.barrier()
    assert len(bags.embedding_bags["items"]._table.prefetches._dropped) < 10


def test_repeats_count_for_admission(local):
    bags = EmbeddingBagCollection({"a": {"embedding_dim": 1, "initializer": "zeros", "admit_after": 3}}, store=local)
    optimizer = EmbeddingOptimizer(bags, gw.optim.SGD(lr=1))
    bags({"a": torch.tensor([[7, -8], [7, 7], [-8, 9]])})["a"].sum().backward()
    optimizer.step()
    assert bags({"a": torch.tensor([7, -8, 9])})["a"].flatten().tolist() == [-3, 0, 0]


def test_bad_input_is_refused(local):
    bags, ids = EmbeddingBagCollection(TABLES, store=local), torch.arange(4)
    for features, message in (
        ({"sold": ids}, "no table has the feature 'sold'"),
        ({"users": ids.float()}, "feature 'users'.*int64"),
        ({"users": ids + HEIGHT}, "outside key.*users"),
        ({"users": (ids, ids, ids.float())}, 'need mode="sum"'),
        ({"bought": (ids, ids, torch.ones(3))}, "the ids' shape"),
        ({"bought": (ids, ids + 1)}, "start at 0"),
        ({"bought": (ids, ids * 2)}, "exceed the 4 ids"),
        ({"bought": ids.view(1, 2, 2)}, "2-D ids"),
        (Jagged(["users"], ids, [3, 3]), "do not fit"),
        (ids, "dict of features"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            bags(features)
    for tables, message in (
        ({}, "must map"),
        ({"a": {}}, "embedding_dim"),
        ({"type": {"embedding_dim": 1}}, "rename"),
        ({"a": {"embedding_dim": 1, "features": "bc"}}, "list of names"),
        ({"a": {"embedding_dim": 1, "features": ["b", "b"]}}, "two outputs"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            EmbeddingBagCollection(tables, store=local)


@pytest.mark.parametrize("bagged", [False, True])
@pytest.mark.parametrize("options", [{"max_norm": 1.5}, {"max_norm": 2, "norm_type": 1}, {"scale_grad_by_freq": True}])
def test_max_norm_and_scaling_by_frequency_are_torchs(local, bagged, options):
    ours = (EmbeddingBag if bagged else Embedding)(HEIGHT, 4, store=local, **options)
    theirs = nn.Embedding.from_pretrained(ours.rows(EVERY_ID), False, **options)
    optimizers = EmbeddingOptimizer(ours, gw.optim.SGD(lr=0.3)), torch.optim.SGD(theirs.parameters(), lr=0.3)
    for step in range(4):
        ids = batch(step)["users"][0]
        outputs = ours(ids), theirs(ids).mean(1) if bagged else theirs(ids)
        assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            if step != 2:
                (output - 3).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(ours.rows(EVERY_ID), theirs.weight.detach())


def test_max_norm_of_a_stale_prefetch_keeps_the_step_that_it_missed(local):
    table = Embedding.from_pretrained(torch.tensor([[3.0, 4.0]]), False, store=local)
    optimizer, ids = EmbeddingOptimizer(table, gw.optim.SGD(lr=1)), torch.tensor([0])
    table(ids)[0, 1].mul(8).backward()
    table.prefetch(ids, stale=True)
    optimizer.step()
    table.max_norm = 1
    assert_close(table(ids), torch.tensor([[0.6, 0.8]]))
    assert_close(table.rows(ids), torch.tensor([[0.6, -0.8]]))


def test_max_norm_of_an_async_prefetch_keeps_the_updates_since():
    with gw.create("dist_async") as store:
        table = Embedding.from_pretrained(torch.tensor([[3.0, 4.0]]), False, max_norm=1, store=store)
        optimizer, ids = EmbeddingOptimizer(table, gw.optim.SGD(lr=1)), torch.tensor([0])
        table.prefetch(ids)
        optimizer.step()
        store.row_sparse_push(table.name, ids, torch.tensor([[0.0, 8.0]]))
        table(ids)
        assert_close(table.rows(ids), torch.tensor([[0.6, -0.8]]))


@pytest.mark.parametrize("height", [None, 100])
@pytest.mark.parametrize("evict", [False, True])
def test_evaluating_with_max_norm_stores_no_rows(local, height, evict):
    table = Embedding(height, 8, max_norm=0.1, max_rows=4, evict=evict, store=local)
    optimizer, ids = EmbeddingOptimizer(table, gw.optim.SGD(lr=1)), torch.tensor([50, 51])
    table(ids).sum().backward()
    optimizer.step()
    trained = table.rows(ids)
    with torch.no_grad():
        assert_close(table(EVERY_ID).norm(dim=1), torch.full((HEIGHT,), 0.1))
    assert table.rows(ids).equal(trained) and local.table_info(table.name)["rows"] == 2


def test_a_table_of_16_bits_is_copied_and_loaded_as_such(local):
    table = Embedding(None, 64, row_dtype=torch.bfloat16, max_bytes=2000, store=local)
    local.set_rows(table.name, EVERY_ID, torch.randn(HEIGHT, 64))
    ids = torch.arange(2 * HEIGHT)
    rows = table.rows(ids)
    assert copy.deepcopy(table).rows(ids).equal(rows)
    table.load_state_dict(table.state_dict())
    assert table.rows(ids).equal(rows)


def test_a_state_dict_has_a_row_once_though_it_moved_during_the_scan(local, monkeypatch):
    table, scan = Embedding(None, 1, store=local), local.scan_rows

    def scan_while_others_train(key):
        for value in (1.0, 2.0):
            local.set_rows(key, [7], torch.tensor([[value]]))
            yield from scan(key)

    monkeypatch.setattr(local, "scan_rows", scan_while_others_train)
    state = table.state_dict()
    assert (state["ids"].tolist(), state["rows"].tolist()) == ([7], [[2]])


def test_a_bag_loads_a_padding_row_that_is_not_zeros(local):
    theirs, ids = nn.EmbeddingBag(HEIGHT, 3, padding_idx=2), EVERY_ID.view(3, 4)
    nn.init.ones_(theirs.weight[2])
    ours = EmbeddingBag(HEIGHT, 3, padding_idx=2, store=local)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(ids), theirs(ids))


def test_dlrm_resumes_on_other_servers_and_is_as_good_as_in_one_process(new_job):
    def launch(name, servers, steps):
        launcher = [sys.executable, "-m", "gradwire", "launch", "-n", "2", "-s", str(servers), "--"]
        job.spawn(name, [*launcher, sys.executable, str(EXAMPLE), "--steps", str(steps), "--checkpoint", "saved"])
        job.wait()

    job = new_job()
    job.spawn("alone", [sys.executable, str(EXAMPLE), "--plain-torch", "--steps", "100"])
    launch("first", 1, 70)
    launch("second", 2, 100)
    alone, first, second = (
        {int(step): float(auc) for step, auc in re.findall(r"step (\d+): held-out AUC ([\d.]+)", job.log(name))}
        for name in job.processes
    )
    assert second[70] == first[70]
    assert second[100] > alone[100] - 0.01 and alone[100] > 0.7
