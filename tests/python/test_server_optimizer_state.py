"""One worker reads and writes a key's optimizer state."""

import numpy as np
import pytest

import gradwire as gw


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_one_worker_moves_the_state_to_another_key(run_threads, dtype):
    gradient = np.linspace(-1, 1, 300_000).astype(dtype)

    def work(create):
        kv = create()
        kv.init(["old", "new"], [np.ones_like(gradient), np.zeros_like(gradient)])
        kv.set_optimizer(gw.optim.Adam(lr=0.01, average=True))
        assert kv.optimizer_state("new") == {"class": "", "steps": 0, "planes": {}}
        weights = kv.pushpull("old", gradient.copy())
        if kv.rank == 1:
            state = kv.optimizer_state("old")
            assert (state["class"], state["steps"]) == ("adam", 1)
            assert set(state["planes"]) == {"exp_avg", "exp_avg_sq", *(["master"] if dtype is np.float16 else [])}
            np.testing.assert_allclose(state["planes"]["exp_avg"], 0.1 * gradient.astype(float), rtol=1e-5)
            kv.set_optimizer_state("new", state, weights)
        kv.barrier()
        np.testing.assert_array_equal(*kv.pushpull(["old", "new"], [gradient**2, gradient**2]))

    run_threads(work)


def test_a_bad_state_is_refused_and_changes_nothing(local):
    local.init("w", np.ones(3, np.float32))
    local.set_optimizer(gw.optim.SGD(momentum=0.9))
    local.pushpull("w", np.full(3, 2, np.float32))
    good = local.optimizer_state("w")
    for change, message in (
        ({"class": "lion"}, "lion"),
        ({"steps": -1}, "steps"),
        ({"planes": None}, "must be a dict"),
        ({"planes": {"exp_avg": np.ones(3, np.float32)}}, "exp_avg"),
        ({"planes": {"momentum_buffer": np.ones(4, np.float32)}}, "momentum_buffer"),
        ({"planes": {"momentum_buffer": [1, 2, 3]}}, "momentum_buffer"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            local.set_optimizer_state("w", good | change)
    assert local.optimizer_state("w")["planes"]["momentum_buffer"].tolist() == [2, 2, 2]
