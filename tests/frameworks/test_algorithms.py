"""Checkpoints, compression and bad input, for all three algorithms. Threads are the workers."""

import shutil

import pytest
import torch

import gradwire as gw
from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging

MAKERS = {
    "downpour": lambda params, **more: Downpour(params, **{"lr": 0.1, "period": 3, "lr_decay": 0.01, **more}),
    "eamsgd": lambda params, **more: ElasticAveraging(
        params, **{"lr": 0.1, "period": 3, "moving_rate": 0.4, "momentum": 0.5, **more}
    ),
    "diloco": lambda params, **more: DiLoCo(torch.optim.Adam(params, 0.1), **{"period": 3, **more}),
}
every_algorithm = pytest.mark.parametrize("name", MAKERS)


def store_type(name):
    return "dist_sync" if name == "diloco" else "dist_async"


def noise(seed, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


class Run:
    """A worker whose loss is least at noise(100, size)."""

    def __init__(self, create, name, size=50, dtype=torch.float32, **settings):
        self.weights, self.target = noise(create.rank, size).to(dtype).requires_grad_(), noise(100, size)
        self.store = create(store_type(name))
        self.optimizer = MAKERS[name]([self.weights], store=self.store, **settings)
        self.in_turn = name != "diloco"

    def loss(self):
        self.optimizer.zero_grad()
        loss = (self.weights - self.target).square().sum() / 2
        loss.backward()
        return loss

    def train(self, steps):
        for _ in range(steps):
            for rank in range(self.store.num_workers):
                if rank == self.store.rank:
                    self.optimizer.step(self.loss)
                if self.in_turn:
                    self.store.barrier()
        return self

    def finish(self):
        self.optimizer.finish()
        return self.weights.detach()


@every_algorithm
@pytest.mark.parametrize(
    "settings", [{}, {"dtype": torch.bfloat16}, {"compression": {"type": "topk", "k": 0.3}}], ids=["32", "16", "topk"]
)
def test_training_resumes_bit_for_bit_on_other_servers(run_threads, tmp_path, name, settings):
    folder = tmp_path / "checkpoint"

    # The last step is an exchange. Otherwise Downpour's workers would finish by adding to the centre in any order.
    def first(create):
        run = Run(create, name, **settings)
        run.train(2).optimizer.save(folder)
        run.train(3).optimizer.save(folder)
        return run.train(8).weights.detach().clone(), run.finish()

    def resumed(create):
        run = Run(create, name, **settings)
        run.optimizer.load(folder)
        assert run.optimizer.steps == 5
        return run.train(8).weights.detach().clone(), run.finish()

    expected = run_threads(first)
    assert len(list(folder.glob("worker-*"))) == 2
    # In an async store, finish() adds the workers' residuals to the centre in any order, which rounds differently.
    rounding = 1e-6 if "compression" in settings and name != "diloco" else 0
    for (own, centre), (expected_own, _) in zip(run_threads(resumed, servers=1), expected, strict=True):
        assert own.equal(expected_own)
        torch.testing.assert_close(centre, expected[0][1], rtol=0, atol=rounding)
    assert expected[0][1].equal(expected[1][1])


@every_algorithm
def test_a_bad_checkpoint_fails_every_worker_and_changes_nothing(run_threads, tmp_path, name):
    good, damaged, blocked = tmp_path / "good", tmp_path / "damaged", tmp_path / "a file"
    blocked.touch()

    def work(create):
        run, twin = Run(create, name).train(2), Run(create, name).train(5)
        run.optimizer.save(good)
        if create.rank == 1:
            next(shutil.copytree(good, damaged).glob("worker-1-*")).write_bytes(b"cut short")
        run.store.barrier()
        with pytest.raises(gw.ArgumentError, match="rank 1 could not read"):
            run.train(3).optimizer.load(damaged)
        with pytest.raises(gw.ResourceError, match="could not write"):
            run.optimizer.save(blocked if create.rank else good)
        with pytest.raises(gw.ArgumentError, match=r"saved with shape \(50,\)"):
            Run(create, name, size=7).optimizer.load(good)
        with pytest.raises(gw.ArgumentError, match="this state is from"):
            Run(create, "eamsgd" if name == "downpour" else "downpour").optimizer.load(good)
        assert run.train(2).finish().allclose(twin.train(2).finish(), atol=1e-6)
        run.optimizer.load(good)
        assert run.optimizer.steps == 2

    run_threads(work)
    with pytest.raises(gw.ArgumentError, match="as many workers"):
        run_threads(lambda create: Run(create, name).optimizer.load(good), workers=1)


@every_algorithm
def test_compression_shrinks_the_traffic_and_still_trains(run_threads, monkeypatch, name):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", "tcp")

    def work(create):
        outcomes = []
        for compression in (None, {"type": "int8"}):
            run = Run(create, name, size=30_000, compression=compression)
            before = run.store.stats()
            run.train(12).store.barrier()
            # finish() sends the residuals whole.
            after = run.store.stats()
            weights = run.finish()
            outcomes.append((weights, *(after[way] - before[way] for way in ("bytes_sent", "bytes_received"))))
        return outcomes

    (whole, compressed), (_, other) = run_threads(work, servers=1)
    assert compressed[0].equal(other[0])
    assert 0 < (compressed[0] - whole[0]).norm() < 0.02 * (noise(0, 30_000) - whole[0]).norm()
    assert compressed[1] < 0.3 * whole[1]
    if name == "diloco":
        assert compressed[2] < 0.3 * whole[2]


@pytest.mark.parametrize("name", ["downpour", "eamsgd"])
def test_an_idle_worker_holds_nobody_up(run_threads, name):
    def work(create):
        run = Run(create, name)
        for _ in range(150 if create.rank else 0):
            run.optimizer.step(run.loss)
        return run.finish()

    assert all(weights.allclose(noise(100, 50), atol=1e-3) for weights in run_threads(work))


@every_algorithm
def test_a_later_group_is_shared_and_parameters_may_lack_gradients(run_threads, name):
    def work(create):
        run, late = Run(create, name).train(2), noise(create.rank + 7, 4).requires_grad_()
        run.optimizer.add_param_group({"params": [late]})
        run.train(4).finish()
        assert late.equal(noise(7, 4))
        if create.rank == 1:
            late.sum().backward()
        for _ in range(4):
            run.optimizer.step()
        run.finish()
        return late.detach()

    first, second = run_threads(work)
    assert first.equal(second)
    assert (first < noise(7, 4)).all()


@every_algorithm
def test_the_shared_model_is_only_for_looking(run_threads, name):
    def work(create):
        run = Run(create, name).train(2)
        own = run.weights.detach().clone()
        with pytest.raises(gw.ArgumentError, match="inside shared_model"), run.optimizer.shared_model():
            assert not run.weights.equal(own)
            run.optimizer.step()
        assert run.weights.equal(own)

    run_threads(work, workers=1)


def test_diloco_keeps_the_inner_groups_after_loading():
    inner = torch.optim.SGD([torch.zeros(2, requires_grad=True)], 0.1)
    optimizer = DiLoCo(inner, period=2)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.5
    assert inner.param_groups[0]["lr"] == 0.5
    optimizer.close()


@every_algorithm
def test_an_unfitting_store_is_refused(run_threads, name):
    def work(create):
        def make(store, **settings):
            return MAKERS[name]([torch.zeros(2, requires_grad=True)], store=store, **settings)

        for wrong in {"dist_sync", "dist_async"} - {store_type(name)}:
            with pytest.raises(gw.ArgumentError, match=store_type(name)):
                make(create(wrong))
        store = create(store_type(name))
        store.set_optimizer(gw.optim.SGD(lr=0.1))
        with pytest.raises(gw.ArgumentError, match="has an optimizer"):
            make(store)
        store.set_optimizer(None)
        with pytest.raises(gw.ArgumentError, match="zip"):
            make(store, compression={"type": "zip"})
        make(store).close()
        with pytest.raises(gw.ArgumentError, match="another optimizer's model"):
            make(store)

    run_threads(work)


def test_workers_that_disagree_are_told(run_threads):
    def work(create):
        with pytest.raises(gw.MismatchError, match=r"outer_lr ranges from 0\.5 to 1\.5"):
            Run(create, "diloco", outer_lr=0.5 + create.rank)
        parameters = [torch.zeros(2, requires_grad=True) for _ in range(1 + create.rank)]
        with pytest.raises(gw.MismatchError, match="number of parameters"):
            Downpour(parameters, 0.1, store=create("dist_async"))

    run_threads(work)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("downpour", "lr", -1),
        ("downpour", "period", 0),
        ("downpour", "weight_decay", float("nan")),
        ("downpour", "compression", "int8"),
        ("eamsgd", "moving_rate", 0),
        ("eamsgd", "moving_rate", 1.5),
        ("eamsgd", "momentum", 1),
        ("diloco", "period", 2.5),
        ("diloco", "outer_lr", "0.7"),
        ("diloco", "outer_momentum", 1),
    ],
)
def test_a_bad_setting_is_named(name, setting, value):
    with pytest.raises(gw.ArgumentError, match=f"^{setting} must be"):
        MAKERS[name]([torch.zeros(2, requires_grad=True)], **{setting: value})


def test_only_floats_and_optimizers_are_taken():
    with pytest.raises(gw.ArgumentError, match="only real floats"):
        Downpour([torch.zeros(2, dtype=torch.int64)], 0.1)
    with pytest.raises(gw.ArgumentError, match="takes a torch optimizer"):
        DiLoCo([torch.zeros(2)], period=1)
