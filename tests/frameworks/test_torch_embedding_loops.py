"""What ordinary training loops do to a model reaches its tables, with the results of torch.nn's in one process."""

import copy
import functools
import io
import math
import pickle

import cuda_standin
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch import Embedding, EmbeddingBag, EmbeddingOptimizer, load_embeddings, save_embeddings
from gradwire.torch.parallel import DistributedDataParallel as BytePSParallel

HEIGHT, DIM = 20, 4
EVERY_ID = torch.arange(HEIGHT)


class Model(nn.Module):
    def __init__(self, words, bags):
        super().__init__()
        self.words, self.bags, self.head = words, bags, nn.Linear(DIM, 1)

    def forward(self, ids, use_bags=True):
        hidden = self.words(ids[:, 0]) * self.words(ids[:, 1])
        return self.head(hidden + self.bags(ids) if use_bags else hidden).square().sum()


def served(store=None, height=HEIGHT, **keywords):
    return Model(Embedding(height, DIM, 3, store=store, **keywords), EmbeddingBag(height, DIM, store=store, **keywords))


def plain():
    return Model(nn.Embedding(HEIGHT, DIM, 3), nn.EmbeddingBag(HEIGHT, DIM))


def batch(seed):
    return torch.randint(HEIGHT // 2, (6, 3), generator=torch.Generator().manual_seed(seed))


def weights(model):
    """Read through forward passes, which every kind of module has."""
    with torch.no_grad():
        return [model.words(EVERY_ID), model.bags(EVERY_ID.unsqueeze(1)), model.head.weight.clone()]


def twin_of(model):
    twin = plain()
    words, bags, _ = weights(model)
    twin.words.weight.data, twin.bags.weight.data = words, bags
    twin.head.load_state_dict(model.head.state_dict())
    return twin


def optimizers_of(model):
    dense = torch.optim.SGD(model.parameters(), lr=0.01)
    if isinstance(model.words, nn.Embedding):
        return [dense]
    return [dense, EmbeddingOptimizer(model, gw.optim.SGD(lr=0.01))]


def step(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train(model, seeds=(0, 1)):
    optimizers = optimizers_of(model)
    for seed in seeds:
        model(batch(seed)).backward()
        step(optimizers)
    return model


def through_a_file(value, **keywords):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


def freeze_the_parent(model):
    model.requires_grad_(False)
    model.head.requires_grad_(True)
    model(batch(0)).backward()


def freeze_in_a_loop(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name != "words.weight"
    model(batch(0)).backward()


def freeze_and_thaw(model):
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.requires_grad_(True)
    model(batch(0)).backward(inputs=list(model.parameters()))


def zero_grad(model):
    model(batch(0)).backward()
    model.zero_grad()
    model(batch(1)).backward()


def zero_grad_in_place(model):
    model(batch(0)).backward()
    model.zero_grad(set_to_none=False)
    model(batch(1)).backward()


def set_grad_to_none(model):
    model(batch(0)).backward()
    for parameter in model.parameters():
        parameter.grad = None
    model(batch(1), use_bags=False).backward()


def clip_norm(model):
    model(batch(0)).backward()
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 1.0)]
    model(batch(1)).backward()
    return [*norms, nn.utils.clip_grad_norm_(model.parameters(), 0.5, math.inf)]


def clip_value(model):
    model(batch(0)).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.1)


def scale_gradients(model):
    model(batch(0)).backward()
    for parameter in model.parameters():
        parameter.grad /= 4
        parameter.grad.data.mul_(3)
        parameter.grad = parameter.grad * 0.5


@pytest.mark.parametrize(
    "passes",
    [
        freeze_the_parent,
        freeze_in_a_loop,
        freeze_and_thaw,
        zero_grad,
        zero_grad_in_place,
        set_grad_to_none,
        clip_norm,
        clip_value,
        scale_gradients,
    ],
)
def test_a_step_is_torchs(local, passes):
    ours = served(local)
    results = []
    for model in (twin_of(ours), ours):
        optimizers = optimizers_of(model)
        returned = passes(model)
        step(optimizers)
        results.append([*weights(model), *(returned or [])])
    assert_close(*results)


def test_a_view_of_a_gradient_cannot_change_a_step_that_has_returned(local):
    ids, words = torch.arange(8192), Embedding(None, 256, store=local, initializer="zeros")
    optimizer = EmbeddingOptimizer(words, gw.optim.SGD(lr=1))
    words(ids).sum().backward()
    view = next(words.parameters()).grad.view(-1)
    optimizer.step()
    view.zero_()
    assert words.rows(ids).eq(-1).all()


def test_clipping_keeps_the_counts_that_admit_an_id(local):
    table = Embedding(None, 1, store=local, initializer="zeros", admit_after=2)
    optimizer = EmbeddingOptimizer(table, gw.optim.SGD(lr=1))
    table(torch.tensor([7, 8, 7])).sum().backward()
    nn.utils.clip_grad_value_(table.parameters(), 1.5)
    optimizer.step()
    assert table.rows(torch.tensor([7, 8])).flatten().tolist() == [-1.5, 0]


@pytest.mark.parametrize("ours", [False, True])
def test_clipping_a_scaled_gradient_is_refused(local, ours):
    model, scaler = served(local), torch.amp.GradScaler("cpu")
    dense, sparse = optimizers_of(model)
    scaler.scale(model(batch(0))).backward()
    scaler.unscale_(dense)
    (hvd if ours else nn.utils).clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(gw.ArgumentError, match=r"clip_grad_norm_\(.*scaler=scaler"):
        sparse.step(scaler=scaler)


@pytest.mark.parametrize("ours", [False, True])
def test_torchs_recipe_for_a_scaler(local, ours):
    """The second gradient overflows, and the third is unscaled and then discarded with no step."""
    model = served(local)
    twin, scales = twin_of(model), []
    for each in (model, twin):
        scaler, optimizers = torch.amp.GradScaler("cpu", init_scale=64), optimizers_of(each)
        clip = functools.partial(hvd.clip_grad_norm_, scaler=scaler) if ours else nn.utils.clip_grad_norm_
        for seed in range(5):
            scaler.scale(each(batch(seed)) * (math.inf if seed == 1 else 1)).backward()
            if seed != 3:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                clip(each.parameters(), 1.0)
            for optimizer in optimizers if seed != 2 else ():
                scaler.step(optimizer)
            scaler.update()
            each.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [32, 32]
    assert_close(weights(model), weights(twin))


def test_torchs_optimizers_leave_the_tables_out(local):
    model = served(local)
    for given in (model.parameters(), model.named_parameters(), [{"params": model.parameters()}]):
        assert torch.optim.AdamW(given).state_dict()["param_groups"][0]["params"] == [0, 1]


def test_the_parameters_follow_the_model(local):
    model = served(local)
    optimizers = optimizers_of(model)
    model.words.requires_grad_(False)
    assert {parameter.dtype for parameter in model.double().parameters()} == {torch.float64}
    before = weights(model)
    model.words.to("meta").to_empty(device="cpu")
    model(batch(0)).backward()
    step(optimizers)
    assert [old.equal(new) for old, new in zip(before, weights(model), strict=True)] == [True, False, False]


def test_what_would_miss_the_rows_is_refused(local):
    table = Embedding(HEIGHT, DIM, store=local)
    (parameter,), before = table.parameters(), table.rows(EVERY_ID)
    for call in (
        lambda: nn.init.uniform_(parameter),
        lambda: nn.init.xavier_normal_(parameter),
        lambda: parameter.data.mul_(0.5),
        lambda: parameter.data.copy_(before),
        lambda: setattr(parameter, "data", before),
        lambda: setattr(table, "weight", nn.Parameter(before)),
        lambda: parameter.detach().clone(),
        lambda: copy.deepcopy(list(table.parameters())),
        lambda: pickle.dumps(parameter),
        lambda: (parameter - before).sum(),
        lambda: parameter[3],
    ):
        with pytest.raises(gw.ArgumentError, match="load_state_dict"):
            call()
    assert_close(table.rows(EVERY_ID), before)


def test_a_penalty_that_would_miss_the_rows_is_refused(local):
    model = served(local)
    optimizers_of(model)
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    model(batch(0)).backward()
    with pytest.raises(gw.ArgumentError, match="weight_decay"):
        penalty.backward()


def test_a_state_dict_goes_both_ways(local):
    ours, theirs = train(served(local)), plain()
    saved = through_a_file(ours.state_dict())
    assert list(saved) == list(theirs.state_dict())
    theirs.load_state_dict(saved)
    assert_close(weights(theirs), weights(ours), rtol=0, atol=0)

    pretrained = Model(
        Embedding.from_pretrained(torch.ones(HEIGHT, DIM), False, 3, store=local),
        EmbeddingBag.from_pretrained(torch.ones(HEIGHT, DIM), False, store=local),
    )
    theirs = plain()
    for model in (ours, pretrained):
        model.words.prefetch(EVERY_ID)
        model.load_state_dict(theirs.state_dict())
        assert_close(weights(model), weights(theirs), rtol=0, atol=0)
    assert_close(weights(train(pretrained)), weights(train(theirs)))


@pytest.mark.parametrize("height", [HEIGHT, None])
@pytest.mark.parametrize("admit_after", [1, 3])
def test_a_state_dict_restores_trained_and_untrained_rows(local, height, admit_after):
    model = train(served(local, height, admit_after=admit_after))
    saved, expected = through_a_file(model.state_dict()), weights(model)
    with gw.create("local") as later:
        fresh = served(later, height, admit_after=admit_after)
        fresh.load_state_dict(saved)
        assert_close(weights(fresh), expected, rtol=0, atol=0)
        assert later.table_info(fresh.bags.name)["rows"] == local.table_info(model.bags.name)["rows"]
    optimizers = optimizers_of(model)
    model(EVERY_ID.repeat(3).view(-1, 3)).backward()
    step(optimizers)
    model.load_state_dict(saved)
    assert_close(weights(model), expected, rtol=0, atol=0)


def test_a_table_that_is_absent_is_missing_unless_it_was_left_out(local):
    model = served(local)
    saved = model.state_dict()
    del saved["bags.weight"]
    for lacking in (saved, dict(saved)):
        with pytest.raises(RuntimeError, match=r'Missing key.*"bags.weight"'):
            model.load_state_dict(lacking)
    assert served(local, None).load_state_dict(saved, strict=False).unexpected_keys == ["words.weight"]

    huge = served(local, 10**9)
    for call in (huge.state_dict, lambda: copy.deepcopy(huge)):
        with pytest.raises(gw.ArgumentError, match=r"save_embeddings.*in_state_dict=False"):
            call()
    huge = served(local, 10**9, in_state_dict=False)
    saved = through_a_file(huge.state_dict())
    assert list(saved) == ["head.weight", "head.bias"]
    huge.load_state_dict(dict(saved))
    model.load_state_dict(saved)


def test_a_bad_state_dict_changes_nothing(local):
    bounded = Embedding(HEIGHT, DIM, 3, store=local, max_rows=5, evict=True)
    unbounded = Embedding(None, DIM, store=local, max_rows=5, evict=True)
    good = Embedding(None, DIM, store=local).state_dict() | {"ids": torch.tensor([1, 2]), "rows": torch.ones(2, DIM)}
    other = Embedding(HEIGHT, DIM, 3, store=local).state_dict()
    other["weight"] = other["weight"] * 2
    for table, state, message in (
        (bounded, {"weight": torch.zeros(HEIGHT + 1, DIM)}, "size mismatch"),
        (bounded, {"weight": [1.0]}, "tensor"),
        (bounded, {"weight": torch.ones(HEIGHT, DIM)}, "padding"),
        (bounded, other, "max_rows"),
        (unbounded, good | {"rows": torch.ones(2, DIM + 1)}, "size mismatch"),
        (unbounded, good | {"ids": torch.tensor([1, 1])}, "distinct"),
        (unbounded, good | {"initializer": good["initializer"].half()}, "initializer"),
        (unbounded, good | {"ids": EVERY_ID, "rows": torch.ones(HEIGHT, DIM)}, "max_rows"),
        (unbounded, {"ids": good["ids"]}, "Missing"),
    ):
        before = table.rows(EVERY_ID)
        with pytest.raises(RuntimeError, match=message):
            table.load_state_dict(state)
        assert_close(table.rows(EVERY_ID), before)


def test_a_change_to_a_state_dict_in_place_is_not_lost_in_silence(local):
    table = Embedding(HEIGHT, DIM, store=local)
    table.state_dict()["weight"].mul_(0.5)
    with pytest.raises(gw.ArgumentError, match="load_state_dict"):
        table(EVERY_ID)
    state = table.state_dict()
    state["weight"].fill_(2)
    table.load_state_dict(state)
    assert table.rows(EVERY_ID).eq(2).all()


def test_resuming_without_the_servers_optimizer_state_is_refused(local, tmp_path):
    model = served(local)
    optimizer = EmbeddingOptimizer(model, gw.optim.Adagrad())
    model(batch(0)).backward()
    optimizer.step()
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    save_embeddings(model, tmp_path)
    with gw.create("local") as later:
        model = served(later)
        optimizer = EmbeddingOptimizer(model, gw.optim.Adagrad())
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        with pytest.raises(gw.ArgumentError, match="load_embeddings"):
            optimizer.step()
        load_embeddings(model, tmp_path)
        optimizer.step()


@pytest.mark.parametrize("height", [HEIGHT, None])
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: through_a_file(model, weights_only=False)])
def test_a_copy_keeps_its_rows(local, height, copier):
    model = train(served(local, height))
    model.bags.requires_grad_(False)
    best, expected = copier(model), weights(model)
    assert [parameter.requires_grad for parameter in best.parameters()] == [True, False, True, True]
    assert not weights(train(model))[0].equal(expected[0])
    assert_close(weights(copier(best)), expected, rtol=0, atol=0)
    model.load_state_dict(best.state_dict())
    assert_close(weights(model), expected, rtol=0, atol=0)
    with pytest.raises(gw.ArgumentError, match="on the servers" if height else "copies"):
        EmbeddingOptimizer(best.words, gw.optim.SGD())


def test_moving_averages_are_torchs(local):
    ours = served(local)
    results = []
    for model in (twin_of(ours), ours):
        averages = [AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))]
        by_state_dict = copy.deepcopy(model)
        for seed in range(3):
            train(model, [seed])
            for average in averages:
                average.update_parameters(model)
            for old, new in zip(by_state_dict.state_dict().values(), model.state_dict().values(), strict=True):
                old.lerp_(new, 0.3)
        results.append([weights(by_state_dict), *(weights(average.module) for average in averages)])
    assert_close(*results)
    unbounded = served(local, None)
    with pytest.raises(gw.ArgumentError, match="load_state_dict"):
        AveragedModel(unbounded).update_parameters(unbounded)


def test_a_load_does_not_roll_back_another_model(local, tmp_path):
    model, other = served(local), served(local)
    save_embeddings(model, tmp_path)
    load_embeddings(model, tmp_path)
    first, trained = weights(other)[:2], weights(train(other))[:2]
    with pytest.raises(gw.ArgumentError, match="another model"):
        load_embeddings(model, tmp_path)
    assert_close(weights(other)[:2], trained)
    load_embeddings([model, other], tmp_path)
    assert_close(weights(other)[:2], first)


def test_first_rows_follow_torchs_seed(local):
    def first_rows(torch_seed, **keywords):
        torch.manual_seed(torch_seed)
        with gw.create("local") as store:
            return [Embedding(None, DIM, store=store, **keywords).rows(EVERY_ID) for _ in range(2)]

    assert_close(first_rows(1), first_rows(1))
    assert not first_rows(1)[0].equal(first_rows(2)[0])
    assert not torch.equal(*first_rows(1))
    assert_close(first_rows(1, seed=5), first_rows(2, seed=5))
    first, second = (Embedding(None, DIM, store=local, name="shared") for _ in range(2))
    assert_close(first.rows(EVERY_ID), second.rows(EVERY_ID))


def check_clipping_beside_ddp(rank, norm_type, scaler):
    """Only rank 1 uses the bags."""
    model = served()
    ddp = DistributedDataParallel(model)
    twin = twin_of(model)
    dense, sparse = optimizers_of(model)
    for seed in range(3):
        scaler.scale(ddp(batch(2 * seed + rank), rank == 1)).backward()
        scaler.unscale_(dense)
        norm = hvd.clip_grad_norm_(ddp.parameters(), 1.0, norm_type, scaler=scaler)
        scaler.step(dense)
        dense.zero_grad()
        sparse.step(scaler=scaler)
        scaler.update()
        ((twin(batch(2 * seed), False) + twin(batch(2 * seed + 1), True)) / 2).backward()
        assert_close(norm, nn.utils.clip_grad_norm_(twin.parameters(), 1.0, norm_type))
        step(optimizers_of(twin))
    assert_close(weights(model), weights(twin))

    ddp(batch(rank)).backward()
    with pytest.raises(gw.ArgumentError, match=r"gradwire\.torch\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
    ddp.zero_grad(set_to_none=False)
    sparse.step()
    assert_close(weights(model), weights(twin))


def check_state_dicts_across_ranks(rank, height):
    model = train(served(None, height), [rank, rank + 2])
    expected = weights(model)[:2]
    if rank == 0:
        torch.save(model.state_dict(), "model.pt")
    dist.barrier()
    for loaders in ([0], [0, 1]):
        fresh = served(None, height)
        if rank in loaders:
            fresh.load_state_dict(torch.load("model.pt"))
        if len(loaders) == 1:
            hvd.broadcast_parameters(fresh.named_parameters(), 0)
            hvd.broadcast_parameters(fresh.state_dict(), 0)
        assert_close(weights(fresh)[:2], expected, rtol=0, atol=0)
    dist.barrier()


def check_resuming_on_rank_0_by_a_broadcast(rank):
    saved, model = served().state_dict(), served()
    state = model.state_dict() if rank == 1 else None
    dist.barrier()
    if rank == 0:
        model.load_state_dict(saved)
    hvd.broadcast_parameters(state or model.state_dict(), 0)
    assert_close(weights(model)[0], saved["words.weight"])


def check_swapping_weights(rank, make):
    """Rank 0 has swapped in other weights before rank 1 copies its own."""
    model = make()
    ddp, twin, optimizers = DistributedDataParallel(model), twin_of(model), optimizers_of(model)
    first, twins_first = copy.deepcopy([model.state_dict(), twin.state_dict()])
    first_weights = weights(model)
    for seed in range(3):
        ddp(batch(2 * seed + rank)).backward()
        step(optimizers)
        ((twin(batch(2 * seed)) + twin(batch(2 * seed + 1))) / 2).backward()
        step(optimizers_of(twin))
        for turn in range(2):
            if turn == rank:
                assert_close(weights(model), weights(twin))
                own = copy.deepcopy(model.state_dict())
                model.load_state_dict(first)
                assert_close(weights(model), first_weights)
            dist.barrier()
        if seed == 0:
            model.load_state_dict(own)
        else:
            twin.load_state_dict(twins_first)
    save_embeddings(model, "swapped")
    model.load_state_dict(own)
    load_embeddings(model, "swapped")
    assert_close(weights(model)[:2], first_weights[:2])
    model.load_state_dict(own)
    own_weights = weights(model)
    dist.barrier()
    model.words.store.save("raw")
    model.load_state_dict(first)
    model.words.store.load("raw")
    assert_close(weights(model)[:2], own_weights[:2])


def pretrained():
    return Model(Embedding.from_pretrained(torch.randn(HEIGHT, DIM), False, 3), EmbeddingBag(HEIGHT, DIM))


def check_other_wrappers(rank):
    for wrap in (lambda model: torch.compile(DistributedDataParallel(model), backend="eager"), BytePSParallel):
        model = served()
        wrapped = wrap(model)
        twin, optimizers = twin_of(model), optimizers_of(model)
        for seed in range(2):
            wrapped(batch(2 * seed + rank)).backward()
            step(optimizers)
            ((twin(batch(2 * seed)) + twin(batch(2 * seed + 1))) / 2).backward()
            step(optimizers_of(twin))
        assert_close(weights(model), weights(twin))


def on_two_ranks():
    hvd.init()
    rank = hvd.rank()
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    torch.manual_seed(1 + rank)
    first_rows = Embedding(None, DIM).rows(EVERY_ID)
    torch.manual_seed(1)
    assert_close(first_rows, Embedding(None, DIM, store=gw.create("local")).rows(EVERY_ID))

    check_clipping_beside_ddp(rank, 2.0, torch.amp.GradScaler("cpu", enabled=False))
    check_clipping_beside_ddp(rank, math.inf, torch.amp.GradScaler("cpu", init_scale=64))
    for height in (HEIGHT, None):
        check_state_dicts_across_ranks(rank, height)
    check_resuming_on_rank_0_by_a_broadcast(rank)
    for make in (served, lambda: served(None, None), pretrained):
        check_swapping_weights(rank, make)
    check_other_wrappers(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(run_workers):
    run_workers(on_two_ranks)


def overflow_under_a_cuda_scaler():
    standin = cuda_standin.StandIn()
    store = gw.create("dist_sync")
    torch.cuda.set_device(store.rank)
    table = Embedding(None, 1, store=store, initializer="zeros").cuda()
    optimizer, scaler = EmbeddingOptimizer(table, gw.optim.SGD(lr=1)), torch.amp.GradScaler("cuda", init_scale=1024)
    scales = []
    for number in range(3):
        factor = math.inf if (number, store.rank) == (1, 1) else 1.0
        scaler.scale(table(EVERY_ID.cuda()).sum() * factor).backward()
        optimizer.step(scaler=scaler)
        scaler.update()
        scales.append(scaler.get_scale())
    rows = table.rows(EVERY_ID).cpu().unique().tolist()
    store.barrier()
    assert standin.launches() == 0
    return scales, rows


def test_a_cuda_scaler_hears_of_a_tables_overflow(run_workers):
    assert run_workers(overflow_under_a_cuda_scaler, env=cuda_standin.environment()) == [([1024, 512, 512], [-2])] * 2
