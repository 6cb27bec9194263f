"""Compression through MXNet's and BytePS's interfaces, against NumPy. Run as mxnet_checks.py is."""

import gradwire.mxnet as bps  # isort: skip
import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from mxnet_checks import ASYNC, RANK, SIZE, SYNC, Halving, noise, raises, run_named
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

SHAPE = (5, 7)
CODECS = {
    "2bit": lambda value: 0.5 * (value >= 0.5) - 0.5 * (value <= -0.5),
    "1bit": lambda value: np.where(value > 0.5, 1.0, -1.0),
}


def gradients(step):
    return np.stack([noise(step, rank).asnumpy() for rank in range(SIZE)])


def sums(codec, steps):
    residuals = 0
    for step in range(steps):
        residuals = residuals + gradients(step)
        sent = CODECS[codec](residuals)
        residuals = residuals - sent
        yield sent.sum(0)


def mxnet_codecs():
    for codec in CODECS:
        store, adding, out = mx.kv.create(SYNC), mx.kv.create(ASYNC), nd.empty(SHAPE)
        for one in (store, adding):
            one.set_gradient_compression({"type": codec})
            one.broadcast("w", noise(9), out)
            assert_array_equal(out.asnumpy(), noise(9).asnumpy())
        for step, expected in enumerate(sums(codec, 5)):
            # The devices' values are summed before they are compressed.
            store.pushpull("w", [noise(step, RANK) / 2] * 2, out)
            assert_array_equal(out.asnumpy(), expected)
            adding.push("w", noise(step, RANK))
        adding._barrier()
        adding.pull("w", out)
        assert_array_equal(out.asnumpy(), noise(9).asnumpy() + sum(sums(codec, 5)))


def settings_follow_call_order():
    store, outs = mx.kv.create(SYNC), [nd.empty(3) for _ in range(3)]
    store.init([0, "counter"], [nd.zeros(3), counter := nd.ones(3, dtype="int32")])
    for params, out in zip([None, {"type": "2bit", "threshold": 2}, {"type": "none"}], outs, strict=True):
        store.set_gradient_compression(params)
        store.pushpull(0, nd.full(3, 3), out)
    assert [out[0].asscalar() / SIZE for out in outs] == [3, 2, 3]
    store.set_gradient_compression({"type": "2bit"})
    with raises(gw.ArgumentError, "int32"):
        store.push("counter", counter)
    store.set_gradient_compression(None)
    store.pushpull("counter", counter)
    assert_array_equal(counter.asnumpy(), SIZE)


def weights_stay_exact():
    """Weights that an optimizer on the workers hands to its peers, or back to the servers, are no gradients."""
    store, weight = mx.kv.create(SYNC), nd.full(3, 80)
    store.set_gradient_compression({"type": "2bit"})
    store.init(0, weight)
    for optimizer, expected in [(Halving(), 40), (mx.optimizer.SGD(learning_rate=2 / SIZE), 39)]:
        store.set_optimizer(optimizer)
        store.pushpull(0, nd.ones(3), weight)
        assert_array_equal(weight.asnumpy(), expected)
    store.set_optimizer(mx.optimizer.SGLD(learning_rate=1e-4))
    store.pushpull(0, nd.ones(3), weight)
    assert_allclose(weight.asnumpy(), 39, atol=0.1)


def train(make_trainer, rates, batch_size, resume_at=None):
    weight = gluon.Parameter("weight", shape=SHAPE)
    weight.initialize(mx.init.One())
    trainer = make_trainer([weight])
    for step, rate in enumerate(rates):
        if step == resume_at:
            trainer.save_states(f"states{RANK}")
            gluon.Trainer([weight], "sgd").load_states(f"states{RANK}")  # MXNet reads it too.
            trainer = make_trainer([weight])
            trainer.load_states(f"states{RANK}")
        with mx.autograd.record():
            loss = weight.data() * noise(step, RANK)
        loss.backward()
        trainer.set_learning_rate(rate)
        trainer.step(batch_size)
    return weight.data().asnumpy()


def compressed_trainers():
    for on_store in (True, False):

        def make(weights, on_store=on_store):
            return gluon.Trainer(weights, "sgd", None, SYNC, {"type": "2bit"}, on_store)

        assert_array_equal(train(make, [0.5] * 5, 2), 1 - sum(sums("2bit", 5)) / 4)
        if on_store:
            assert_array_equal(train(make, [0.5] * 5, 2, resume_at=2), 1 - sum(sums("2bit", 5)) / 4)


def byteps_by_formula(rates, batch_size, scaling, feedback, mu, wd):
    def onebit(values):
        return np.where(values >= 0, 1, -1) * (np.abs(values).mean((-2, -1), keepdims=True) if scaling else 1)

    weight, velocities, residuals, server_residual, decay_velocity = np.ones(SHAPE), 0, 0, 0, 0
    for step, rate in enumerate(rates):
        carry = feedback * rates[max(step - 1, 0)] / rate
        scaled = gradients(step) / batch_size / SIZE
        velocities = mu * velocities + scaled
        corrected = scaled + mu * velocities + carry * residuals
        residuals = corrected - onebit(corrected)
        total = onebit(corrected).sum(0) + carry * server_residual
        server_residual = total - onebit(total)
        decay_velocity = mu * decay_velocity + wd * weight
        weight = weight - rate * (onebit(total) + wd * weight + mu * decay_velocity)
    return weight


def byteps_trainers():
    bps.init()
    rates = [0.5, 0.5, 0.25, 0.125, 0.25]

    def trained(params, resume_at=None, **settings):
        return train(lambda weights: bps.DistributedTrainer(weights, "sgd", settings, 0, params), rates, 4, resume_at)

    full = {"compressor": "onebit", "scaling": True, "ef": "vanilla", "momentum": "nesterov", "fp16": True}
    expected = byteps_by_formula(rates, 4, True, True, 0.5, 0.1)
    for resume_at in (None, 0, 2):
        assert_allclose(trained(full, resume_at, momentum=0.5, wd=0.1), expected, atol=1e-5)
    assert_allclose(trained({"compressor": "onebit"}), byteps_by_formula(rates, 4, False, False, 0, 0), atol=1e-5)
    small = trained(full | {"min_bytes": 2**30}, momentum=0.5)
    assert_allclose(small, trained({"type": "topk", "k": 1, "momentum": 0.5, "flush": True}), atol=1e-5)
    assert_array_equal(trained({"fp16": True}), trained(None))
    for text, params in [("has none", full), ("zip", {"compressor": "zip"})]:
        with raises(gw.ArgumentError, text):
            trained(params)


def byteps_declarations():
    bps.byteps_declare_tensor("a", byteps_compressor_type="onebit", byteps_compressor_onebit_scaling="True")
    with raises(gw.ArgumentError, "byteps_speed"):
        bps.byteps_declare_tensor("a", byteps_speed=1)
    for name, expected in [("a", [2, -2]), ("b", [1, -3]), ("a", [2, -2])]:
        bps.byteps_push_pull(mean := nd.array([1, -3]), name=name)
        assert_array_equal(mean.asnumpy(), expected)
    bps.shutdown()


if __name__ == "__main__":
    run_named(globals())
