"""The algorithms on models with buffers, frozen parameters and codecs. Threads are the workers."""

import copy

import pytest
import torch
from test_algorithms import MAKERS, every_algorithm, noise, store_type
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch.algorithms import DiLoCo, Downpour

TOPK = {"type": "topk", "k": 0.1}


def new_model(seed):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    for index, parameter in enumerate(model.parameters()):
        parameter.detach().copy_(noise(10 * seed + index, parameter.shape))
    return model


def train(model, optimizer, steps):
    """The workers step in turn, so that a run repeats."""
    store = optimizer.store
    for step in steps:
        for rank in range(store.num_workers):
            if rank == store.rank:
                optimizer.zero_grad()
                (model(noise(2 * step + rank, (8, 4))).square().mean() / 10).backward()
                optimizer.step()
            if store.type == "dist_async":
                store.barrier()


@every_algorithm
@pytest.mark.parametrize("named", [False, True])
def test_buffers_end_equal_and_a_resume_restores_them(run_threads, tmp_path, name, named):
    def work(create):
        def start(seed):
            model = new_model(seed)
            settings = {"model": model} if named else {}
            # A named model's parameters are saved even where the optimizer lacks them.
            return model, MAKERS[name](model[named:].parameters(), store=create(store_type(name)), **settings)

        model, optimizer = start(create.rank)
        train(model, optimizer, range(5))
        optimizer.save(tmp_path / "saved")
        resumed, its_optimizer = start(7)
        its_optimizer.load(tmp_path / "saved")
        assert_close(resumed.state_dict(), model.state_dict())
        optimizer.finish()
        return model.state_dict()

    first, second = run_threads(work)
    assert_close(first, second, rtol=0, atol=0)
    assert first["1.num_batches_tracked"] == 5


@every_algorithm
def test_an_idle_worker_gets_the_buffers_of_one_that_trained(run_threads, name):
    def work(create):
        model = new_model(0)
        optimizer = MAKERS[name](model.parameters(), store=create(store_type(name)))
        for step in range(4 * create.rank):
            model(noise(step, (8, 4))).mean().backward()
            optimizer.step()
        optimizer.finish()
        return int(model[1].num_batches_tracked)

    assert run_threads(work) == [4, 4]


@every_algorithm
def test_frozen_parameters_neither_move_nor_travel(run_threads, name):
    def work(create):
        frozen, later, trained = noise(0, 100_000), noise(1, 5).requires_grad_(), noise(2, 5).requires_grad_()
        store = create(store_type(name))
        optimizer = MAKERS[name]([frozen, later, trained], store=store)

        def steps(count):
            for _ in range(count):
                optimizer.zero_grad()
                sum(part.square().sum() for part in (frozen, later, trained)).backward()
                optimizer.step()

        before = store.stats()
        steps(6)
        where = later.requires_grad_(False).clone()
        steps(6)
        assert later.equal(where)
        optimizer.finish()
        assert frozen.equal(noise(0, 100_000))
        assert all(store.stats()[way] - before[way] < frozen.nbytes / 4 for way in ("bytes_sent", "bytes_received"))

        frozen.requires_grad_()
        steps(6)
        optimizer.finish()
        assert frozen.norm() < noise(0, 100_000).norm()
        return [part.detach() for part in (frozen, later, trained)]

    assert_close(*run_threads(work, servers=1), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [3, 4, 5])
@pytest.mark.parametrize("codec", [TOPK, {"type": "2bit"}], ids=["topk", "2bit"])
@pytest.mark.parametrize(("name", "workers_share"), [("downpour", 1), ("diloco", 1 / 2)], ids=["downpour", "local SGD"])
def test_finish_delivers_what_the_codec_held_back(run_threads, name, workers_share, codec, steps):
    """The gradients are constant, so the sum of all updates does not depend on when they arrive."""

    def work(create):
        weights = torch.zeros(50, requires_grad=True)
        shared = {"period": 2, "store": create(store_type(name)), "compression": codec}
        if name == "downpour":
            optimizer = Downpour([weights], 0.1, **shared)
        else:
            optimizer = DiLoCo(torch.optim.SGD([weights], 0.1), outer_lr=1, outer_momentum=0, **shared)
        weights.grad = noise(create.rank, 50)
        for runs in (1, 2):
            for _ in range(steps):
                optimizer.step()
            optimizer.finish()
            assert_close(weights, -0.1 * runs * steps * workers_share * (noise(0, 50) + noise(1, 50)))

    run_threads(work)


@every_algorithm
def test_after_one_exchange_finish_gives_the_uncompressed_centre(run_threads, name):
    def run(create, compression):
        weights = noise(0, 50).requires_grad_()
        optimizer = MAKERS[name]([weights], store=create(store_type(name)), compression=compression)
        weights.grad = noise(1, 50)
        for _ in range(3 if name == "diloco" else 4):
            optimizer.step()
        optimizer.finish()
        return weights

    run_threads(lambda create: assert_close(run(create, TOPK), run(create, None)), workers=1)


@every_algorithm
@pytest.mark.parametrize("compression", [None, TOPK], ids=["whole", "topk"])
def test_state_dicts_resume_in_a_new_job(run_threads, tmp_path, name, compression):
    def start(create, seed):
        model = new_model(seed)
        return model, MAKERS[name](model.parameters(), store=create(store_type(name)), compression=compression)

    def first(create):
        model, optimizer = start(create, 0)
        train(model, optimizer, range(5))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / f"{create.rank}.pt")
        optimizer.store.barrier()
        train(model, optimizer, range(5, 10))
        return model.state_dict()

    def resumed(create):
        model, optimizer = start(create, 7)
        for owner, state in zip((model, optimizer), torch.load(tmp_path / f"{create.rank}.pt"), strict=True):
            owner.load_state_dict(state)
        optimizer.store.barrier()
        train(model, optimizer, range(5, 10))
        return model.state_dict()

    assert_close(run_threads(first), run_threads(resumed), rtol=0, atol=0)


def test_diloco_starts_from_weights_that_are_loaded_after_it_is_made(run_threads):
    def run(create, seed):
        model = new_model(seed)
        optimizer = MAKERS["diloco"](model.parameters(), store=create("dist_sync"))
        model.load_state_dict(new_model(0).state_dict())
        train(model, optimizer, range(4))
        optimizer.finish()
        return model.state_dict()

    run_threads(lambda create: assert_close(run(create, 7), run(create, 0)))


@pytest.mark.parametrize(("name", "steps_before"), [("downpour", 0), ("downpour", 2), ("eamsgd", 0)])
def test_weights_that_the_centre_would_undo_are_refused(name, steps_before):
    model = new_model(0)
    optimizer = MAKERS[name](model.parameters())
    train(model, optimizer, range(steps_before))
    model[0].weight.data.mul_(0.5)
    changed = copy.deepcopy(list(model.parameters()))
    for _ in range(2):
        with pytest.raises(gw.ArgumentError, match="before making the optimizer"):
            optimizer.step()
    assert_close(list(model.parameters()), changed)
    optimizer.close()
