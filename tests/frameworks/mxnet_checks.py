"""Checks that run in MXNet's environment, which has no pytest. Each argument names one, and every worker runs them."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import gradwire.mxnet as bps  # isort: skip
import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw
from gradwire.mxnet import _engine

RANK, SIZE = int(os.environ["GRADWIRE_RANK"]), int(os.environ["GRADWIRE_NUM_WORKERS"])
TOTAL = sum(range(SIZE + 1))
SYNC, ASYNC = "gradwire_dist_sync", "gradwire_dist_async"
OPTIMIZERS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("nag", {"momentum": 0.9}),
    ("adam", {"epsilon": 1e-3, "begin_num_update": 3}),
    ("adagrad", {"eps": 1e-2}),
    ("rmsprop", {"epsilon": 1e-2}),
    ("rmsprop", {"centered": True, "gamma2": 0.5, "clip_weights": 0.7}),
    ("ftrl", {"lamda1": 0.1}),
    ("adamax", {}),
]


class Halving(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        for one in weight:
            one /= 2


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {text!r}")


def noise(*seed, shape=(5, 7), dtype="float32"):
    """Multiples of 1/16, whose sums are exact in every dtype."""
    return nd.array(np.random.default_rng(seed).integers(-16, 17, shape) / 16, dtype=dtype)


def direct_calls():
    store = mx.kv.create(SYNC)
    assert (store.type, store.rank, store.num_workers) == (SYNC, RANK, SIZE)
    for dtype in ("float32", "float64", "float16", "int8", "uint8", "int32", "int64"):
        outs = [nd.zeros((2, 3), mx.cpu(device), dtype) for device in range(2)]
        store.broadcast(dtype, nd.full((2, 3), 7 + RANK, dtype=dtype), outs)
        assert all((out.asnumpy() == 7).all() for out in outs)
        store.push(dtype, [nd.full((2, 3), RANK + 1, dtype=dtype)] * 3)
        store.pull(dtype, outs)
        assert all((out.asnumpy() == 3 * TOTAL).all() for out in outs)
        store.pushpull(dtype, nd.ones((2, 3), dtype=dtype), outs)
        assert all((out.asnumpy() == SIZE).all() for out in outs)
    # Views of one array share an engine variable.
    flat = nd.ones((3, 400_000))
    store.init([0, 1, "1"], list(flat))
    store.pushpull([0, 1], [flat[0], flat[1]])
    store.pushpull("1", flat[0], flat[2])
    assert_array_equal(flat.asnumpy().mean(1), [SIZE, SIZE, SIZE**2])


def engine_order():
    store, keys = mx.kv.create(SYNC), list(range(20))
    values = [nd.ones(1000) for _ in keys]
    store.init(keys, values)
    # Calls that blocked would deadlock, since the workers go through the keys in opposite orders.
    for _, key in itertools.product(range(5), keys[:: -1 if RANK else 1]):
        values[key] += key
        store.pushpull(key, values[key])
        values[key] /= SIZE
    assert_array_equal([value.asnumpy().mean() for value in values], [1 + 5 * key for key in keys])
    store.pushpull(0, values[0])
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and values[0][0] == SIZE


def without_python():
    """A call for one plain array, as Gluon makes it, runs no Python once it has returned."""
    store, weight, flat = mx.kv.create(SYNC), nd.zeros((2, 3)), nd.ones((2, 2, 3))
    store.init(["w", 0], [weight, weight])
    with mock.patch.object(_engine.Lane, "submit", side_effect=AssertionError):
        store.push("w", [nd.full((2, 3), RANK + 1)])
        store.pull("w", weight)
        store.pushpull(0, flat[0], [flat[1]])
    assert_array_equal(weight.asnumpy(), TOTAL)
    assert_array_equal(flat.asnumpy().mean((1, 2)), [1, SIZE])

    # Only a push that changes the rate needs Python. The schedule counts each push once.
    schedule = mx.lr_scheduler.MultiFactorScheduler([3], factor=0.5)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1, lr_scheduler=schedule))
    with mock.patch.object(_engine.Lane, "submit", autospec=True, side_effect=_engine.Lane.submit) as submit:
        for _ in range(6):
            store.pushpull("w", [nd.ones((2, 3))], [weight])
            weight.wait_to_read()
    assert submit.call_count == 2
    assert_array_equal(weight.asnumpy(), TOTAL - SIZE * (3 + 3 * 0.5))

    # A store that nothing refers to stays open for its operations, and then closes.
    other = mx.kv.create(SYNC)
    other.init(0, value := nd.ones(3))
    customer = other._store._customer
    time.sleep(0.3 * RANK)
    other.pushpull(0, value)
    del other
    assert_array_equal(value.asnumpy(), SIZE)
    deadline = time.monotonic() + 60
    while not customer.closed:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def blocked_layouts():
    """Inference leaves a convolution's weights and output in oneDNN's layouts."""
    store, images, weight = mx.kv.create(SYNC), noise(0, shape=(1, 32, 8, 8)), noise(1, shape=(32, 32, 3, 3))
    original = weight.asnumpy()

    def convolve():
        return nd.Convolution(images, weight, kernel=(3, 3), num_filter=32, no_bias=True)

    expected = convolve().asnumpy()
    store.init(["out", "weight"], [nd.zeros(expected.shape), nd.zeros(weight.shape)])
    store.pushpull(["out", "weight"], [out := convolve(), weight])
    assert_array_equal(out.asnumpy(), SIZE * expected)
    assert_array_equal(weight.asnumpy(), SIZE * original)
    assert_array_equal(convolve().asnumpy(), SIZE * expected)
    store.pushpull("out", out := convolve())
    store.pushpull("weight", weight)
    assert_array_equal(out.asnumpy(), SIZE**2 * expected)
    assert_array_equal(weight.asnumpy(), SIZE**2 * original)


def plain_store():
    """gw.create's stores take MXNet's arrays too, even those that its engine has yet to compute."""
    with gw.create("dist_sync") as store:
        for key, ones in enumerate([nd.ones((2, 3), dtype="float16"), mx.np.ones(4)]):
            store.init(key, ones)
            store.pushpull(key, value := ones * (RANK + 1))
            assert_array_equal(value.asnumpy(), np.full(ones.shape, TOTAL))
        with raises(gw.ArgumentError, "row_sparse"):
            store.push(0, nd.ones((2, 3)).tostype("row_sparse"))


def optimizers_match_mxnet():
    """Half way, the state goes through a file from each kind of store to a new one of the other kind."""
    for (name, own), dtype in itertools.product(OPTIMIZERS, ("float32", "float16")):

        def start(kind, weights, name=name, own=own, dtype=dtype):
            shared = {"wd": 0.1, "rescale_grad": 0.5, "clip_gradient": 0.6, "multi_precision": dtype == "float16"}
            store = mx.kv.create(kind)
            store.set_optimizer(mx.optimizer.create(name, learning_rate=0.1, **shared, **own))
            store._updater.optimizer.set_lr_mult({"a": 0.5})
            store._updater.optimizer.set_wd_mult({"b": 2.0})
            store.init(["a", "b"], weights)
            return store

        def train(store, weights, steps, dtype=dtype):
            ranks = range(SIZE) if store.type == "local" else [RANK]
            for step in steps:
                store._updater.optimizer.set_learning_rate(0.1 / (1 + step))
                gradients = [[noise(step, key, rank, dtype=dtype) for rank in ranks] for key in range(2)]
                store.pushpull(["a", "b"], gradients, weights)

        weights = {kind: [noise(key, dtype=dtype) for key in range(2)] for kind in ("local", SYNC)}
        for kind in weights:
            train(store := start(kind, weights[kind]), weights[kind], range(3))
            nd.waitall()
            store.save_optimizer_states(f"{kind}{RANK}.states", dump_optimizer=True)
            if kind == "local":
                train(store, straight := [weight.copy() for weight in weights[kind]], range(3, 6))
                nd.waitall()
        for kind, other in itertools.permutations(weights):
            (resumed := start(other, weights[kind])).load_optimizer_states(f"{kind}{RANK}.states")
            train(resumed, weights[kind], range(3, 6))
            for ours, theirs in zip(weights[kind], straight, strict=True):
                tolerance = 1e-3 if dtype == "float16" else 1e-5
                assert_allclose(ours.asnumpy(), theirs.asnumpy(), 0, tolerance, err_msg=f"{name} {own} {dtype} {kind}")


def changing_optimizers():
    store, weight = mx.kv.create(SYNC), nd.full(3, 8)
    store.init(0, weight)
    plain = mx.optimizer.SGD(learning_rate=1, rescale_grad=1 / SIZE)
    coasting = mx.optimizer.SGD(learning_rate=1, rescale_grad=1 / SIZE, momentum=0.5)
    fresh = mx.optimizer.SGD(learning_rate=1, rescale_grad=1 / SIZE, momentum=0.5)
    turns = [(Halving(), 4), (plain, 3), (coasting, 2), (coasting, 0.5), (fresh, -0.5), (Halving(), -0.25)]
    for optimizer, expected in turns:
        store.set_optimizer(optimizer)
        store.push(0, nd.ones(3))
        store.pull(0, weight)
        assert_array_equal(weight.asnumpy(), expected)


class Noisy(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        noise = nd.random.uniform(shape=weight.shape) + np.random.rand() + random.random()
        (weight.tostype("default") - grad.tostype("default") + noise).tostype(weight.stype).copyto(weight)


def seed_everything(seed):
    for module in (mx.random, np.random, random):
        module.seed(seed)


def random_optimizers():
    """Every worker has its own seeds, and ends with the weights that rank 0 would have alone."""

    def alone(optimizer):
        weight, update = nd.ones((3, 2)), mx.optimizer.get_updater(optimizer)
        seed_everything(0)
        for _ in range(3):
            update(0, nd.full((3, 2), SIZE), weight)
        return weight.asnumpy()

    def together(optimizer, stype):
        store, ones = mx.kv.create(SYNC), nd.ones((3, 2)).tostype(stype)
        store.init(0, ones)
        store.set_optimizer(optimizer)
        seed_everything(RANK)
        for _ in range(3):
            store.push(0, ones)
        store.pull(0, weight := nd.zeros((3, 2)))
        return weight.asnumpy()

    for kind, stype in [(mx.optimizer.SGLD, "default"), (Noisy, "default"), (Noisy, "row_sparse")]:
        assert_allclose(together(kind(), stype), alone(kind()), atol=1e-5)

    bps.init()
    for make in (
        lambda params: gluon.Trainer(params, bps.DistributedOptimizer(Noisy())),
        lambda params: bps.DistributedTrainer(params, "sgld"),
    ):
        net = new_net(0)
        seed_everything(RANK)
        fit(net, [make(net.collect_params())], range(3))
        bps.byteps_push_pull(mean := net.weight.data().copy())
        assert_array_equal(net.weight.data().asnumpy(), mean.asnumpy())
        os.environ["BYTEPS_ENABLE_ASYNC"] = "1"
        with raises(gw.ConfigError, "BYTEPS_ENABLE_ASYNC"):
            make(net.collect_params())
        del os.environ["BYTEPS_ENABLE_ASYNC"]
    os.environ["BYTEPS_PARTITION_BYTES"] = "1000"
    with raises(gw.ConfigError, "BYTEPS_PARTITION_BYTES"):
        bps.byteps_declare_tensor("signs", byteps_compressor_type="onebit")
    del os.environ["BYTEPS_PARTITION_BYTES"]
    bps.shutdown()


def new_net(seed):
    net = gluon.nn.Dense(3, in_units=7)
    net.initialize()
    net.weight.set_data(noise(seed, shape=(3, 7)))
    net.weight.lr_mult, net.bias.wd_mult = 0.5, 0
    return net


def fit(net, trainers, steps, ranks=(RANK,), batch_size=5 * SIZE):
    for step in steps:
        with mx.autograd.record():
            loss = (net(nd.concat(*(noise(step, rank) for rank in ranks), dim=0)) - 1) ** 2
        loss.backward()
        for trainer in trainers:
            trainer.set_learning_rate(0.1 / (1 + step))
            trainer.step(batch_size)
    return np.append(net.weight.data().asnumpy(), net.bias.data().asnumpy())


def alone(seed, optimizer="adam"):
    net = new_net(seed)
    return fit(net, [gluon.Trainer(net.collect_params(), optimizer, {"wd": 0.1})], range(6), range(SIZE))


def trainers_resume():
    for optimizer, on_store in [("adam", True), ("adam", False), ("adamax", True)]:
        net = new_net(RANK)
        # The first step's gradients are taken before the Trainer broadcasts.
        net.weight.set_data(new_net(0).weight.data())
        for steps in (range(3), range(3, 6)):
            trainers = [
                gluon.Trainer([parameter], optimizer, {"wd": 0.1}, SYNC, update_on_kvstore=on_store)
                for parameter in (net.weight, net.bias)
            ]
            for index, trainer in enumerate(trainers if steps[0] else ()):
                trainer.load_states(f"trainer{index}.states")
            weights = fit(net, trainers, steps)
            for index, trainer in enumerate(trainers):
                if RANK == SIZE - 1:
                    trainer.save_states(f"trainer{index}.states")
                trainer._kvstore._barrier()
        assert_allclose(weights, alone(0, optimizer), atol=1e-5)


def byteps_api():
    with raises(gw.ArgumentError, "init()"):
        bps.rank()
    bps.init()
    assert (bps.rank(), bps.size(), bps.local_rank(), bps.local_size()) == (RANK, SIZE, RANK, SIZE)
    bps.byteps_declare_tensor("a")
    bps.byteps_push_pull(mean := nd.full((2, 2), RANK + 1), name="a")
    bps.byteps_push_pull(total := nd.full(2, RANK + 1), is_average=False)
    assert mean[0, 0] == TOTAL / SIZE and total[0] == TOTAL

    net = new_net(RANK)
    bps.broadcast_parameters(net.collect_params(), root_rank=1)
    wrapped = gluon.Trainer(net.collect_params(), bps.DistributedOptimizer(mx.optimizer.SGD(wd=0.1)))
    assert_allclose(fit(net, [wrapped], range(6), batch_size=5), alone(1, "sgd"), atol=1e-5)

    net = new_net(RANK)
    trainer = bps.DistributedTrainer(net.collect_params(), "sgd", {"wd": 0.1}, root_rank=1)
    trainer.allreduce_grads()  # Broadcasts before the first forward pass.
    assert_allclose(fit(net, [trainer], range(6), batch_size=5), alone(1, "sgd"), atol=1e-5)
    bps.shutdown()


def asynchronous():
    store, weight = mx.kv.create(ASYNC), nd.zeros(4)
    for optimizer, name in [(mx.optimizer.AdaDelta(), "AdaDelta"), (Halving(), "Halving")]:
        with raises(gw.ArgumentError, name):
            store.set_optimizer(optimizer)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5))
    store.init("w", weight)
    for _ in range(RANK + 1):
        store.push("w", nd.ones(4))
    store._barrier()
    store.pull("w", weight)
    assert_array_equal(weight.asnumpy(), -0.5 * TOTAL)


def refusals():
    store, value = mx.kv.create(SYNC), nd.ones((2, 2))
    store.init(0, value)
    for text, call in [
        ("3bit", lambda: store.set_gradient_compression({"type": "3bit"})),
        ("call init or broadcast first", lambda: store.push("0", value)),
        ("give each its own store", lambda: store.broadcast(0, value, value)),
        ("but the key holds float32 (2, 2)", lambda: store.pull(0, nd.ones(3))),
        ("pass an MXNet NDArray", lambda: store.pull(0)),
        ("2 keys need a list", lambda: store.push([0, 0], value)),
        ("priority", lambda: store.push(0, value, 2**40)),
        ("lr must be", lambda: store.set_optimizer(mx.optimizer.SGD(learning_rate=-1))),
        ("call set_optimizer first", lambda: store.save_optimizer_states("none")),
    ]:
        with raises(gw.ArgumentError, text):
            call()
    store.pushpull(0, odd := nd.ones((2, 2 + RANK)))
    with raises(mx.MXNetError, "MismatchError"):
        odd.asnumpy()
    with raises(gw.MismatchError, "key 0"):
        store.pull(0, value)
    store.pushpull(0, value)
    assert_array_equal(value.asnumpy(), SIZE)
    store._barrier()
    store.close()
    with raises(gw.ArgumentError, "closed"):
        store.push(0, value)


def interrupt_then_lost_peer():
    first, second, value = mx.kv.create(SYNC), mx.kv.create(SYNC), nd.ones(3)
    first.init(0, value)
    second.init(0, value)
    if RANK == 1:
        while not Path("interrupted").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first.pushpull(0, value)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with raises(KeyboardInterrupt, ""):
        value.asnumpy()
    second.pushpull(0, value := nd.ones(3))
    Path("interrupted").touch()
    with raises(mx.MXNetError, "PeerLostError"):
        value.asnumpy()
    with raises(gw.PeerLostError, "1"):
        second.pushpull(0, value)


def versions():
    with gw.create("dist_sync", customer_id=77) as store:
        if RANK == 0:
            store.publish({"w": nd.arange(6).reshape(2, 3), "half": nd.ones(2, dtype="float16")})
        with gw.connect(customer_id=77) as reader:
            reader.fetch({"w": (weight := nd.zeros((2, 3))), "half": (half := np.zeros(2, np.float16))})
        assert_array_equal(weight.asnumpy(), np.arange(6).reshape(2, 3))
        assert_array_equal(half, 1)
        store.barrier()


def run_named(checks):
    for name in sys.argv[1:]:
        checks[name]()
        print("passed", name, flush=True)


if __name__ == "__main__":
    run_named(globals())
