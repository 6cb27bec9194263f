"""Checks of row_sparse arrays, run as those of mxnet_checks.py are. The oracle is MXNet's local store."""

import itertools
import warnings
from unittest import mock

from mxnet_checks import ASYNC, RANK, SIZE, SYNC, TOTAL, noise, raises, run_named  # isort: skip
import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw
from gradwire.mxnet import _engine

SHAPE = (12, 3)
OPTIMIZERS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.9, "lazy_update": False}),
    ("nag", {}),
    ("nag", {"momentum": 0.9, "wd": 0}),
    ("adam", {}),
    ("adam", {"lazy_update": False}),
    ("adagrad", {"wd": 0}),
    ("rmsprop", {"epsilon": 1e-2}),
    ("ftrl", {}),
    ("groupadagrad", {"wd": 0}),
    ("adadelta", {}),
]


def sparse(ids, *seed, shape=SHAPE, dtype="float32"):
    """No element is zero, so MXNet's casts keep every row."""
    if not len(ids):
        return nd.sparse.zeros("row_sparse", shape, dtype=dtype)
    rows = noise(*seed, shape=(len(ids), *shape[1:]), dtype=dtype) + 1 / 32
    return nd.sparse.row_sparse_array((rows, ids), shape=shape, dtype=dtype)


def gradient(step, rank, **form):
    """The workers' rows overlap. One pushes none in step 1, and all do in step 3."""
    count = 0 if (step, rank) == (1, 0) or step == 3 else 4
    return sparse(np.sort(np.random.default_rng([step, rank]).choice(10, count, replace=False)), step, rank, **form)


def parts(store, step, **form):
    return [gradient(step, rank, **form) for rank in (range(SIZE) if store.type == "local" else [RANK])]


def all_rows(store, key, shape=SHAPE, dtype="float32"):
    store.row_sparse_pull(key, out := sparse([], shape=shape, dtype=dtype), row_ids=nd.arange(shape[0]))
    return out


def row_pulls():
    def pulls(store):
        store.init(["a", "b"], [sparse(range(12), 0), sparse(range(12), 1)])
        outs = []
        # The same out grows and shrinks.
        reused = sparse([5], 9)
        for ids in [nd.array([7, 2, 7, 11], dtype="int64"), nd.array([[3, 0.9], [3, 1]]), nd.array([4], dtype="int32")]:
            store.row_sparse_pull("a", reused, row_ids=ids)
            outs.append(reused.copy())
        first, second = nd.array([1, 0]), nd.array([9])
        store.row_sparse_pull("a", shared := [sparse([]), sparse([])], row_ids=first)
        store.row_sparse_pull("b", apart := [sparse([]), sparse([])], row_ids=[first, second])
        store.row_sparse_pull(["a", "b"], listed := [sparse([]), sparse([])], row_ids=[second, first])
        store.pull("a", dense := nd.zeros(SHAPE))
        store.pull("a", skipped := sparse([5], 9))
        store.pull("b", filled := sparse([5], 9), ignore_sparse=False)
        return [*outs, *shared, *apart, *listed, dense.tostype("row_sparse"), skipped, filled]

    for ours, theirs in zip(pulls(store := mx.kv.create(SYNC)), pulls(mx.kv.create("local")), strict=True):
        ours.check_format()
        assert_array_equal(ours.indices.asnumpy(), theirs.indices.asnumpy())
        assert_array_equal(ours.asnumpy(), theirs.asnumpy())
    with mx.np_shape():
        none = nd.zeros((0,))
        store.row_sparse_pull("a", out := sparse([5], 9), row_ids=none)
    assert not out.asnumpy().any()
    store.row_sparse_pull("a", out := sparse([5], 9), row_ids=nd.array([]))
    assert not out.asnumpy().any()
    store.broadcast("some", sparse([2, 3], RANK), out)
    assert_array_equal(out.asnumpy(), sparse([2, 3], 0).asnumpy())


def sums_replace_or_add():
    store, oracle = mx.kv.create(SYNC), mx.kv.create("local")
    for key, shape in enumerate([SHAPE, (12, 2, 2), (12,)]):
        for one in (store, oracle):
            one.init(key, sparse(range(12), 0, shape=shape))
            one.push(key, parts(one, 0, shape=shape) * 2)
        assert_array_equal(all_rows(store, key, shape).asnumpy(), all_rows(oracle, key, shape).asnumpy())
    store.pushpull(0, total := gradient(2, RANK))
    assert_array_equal(total.asnumpy(), sum(part.asnumpy() for part in parts(oracle, 2)))

    store = mx.kv.create(ASYNC)
    store.init(0, start := sparse(range(12), 0))
    store.push(0, [gradient(0, RANK), gradient(2, RANK)])
    store._barrier()
    expected = sum(part.asnumpy() for part in [start, *parts(oracle, 0), *parts(oracle, 2)])
    assert_array_equal(all_rows(store, 0).asnumpy(), expected)


def sparse_optimizers():
    """Half way, each kind of store loads the state that the other saved."""
    cases = [(*optimizer, stype, SHAPE) for optimizer in OPTIMIZERS for stype in ("row_sparse", "default")]
    for name, own, stype, shape in [*cases, ("adam", {}, "row_sparse", (12, 2, 2))]:
        stores = [mx.kv.create("local"), mx.kv.create(SYNC)]
        weights = [nd.zeros(shape), nd.zeros(shape)]
        for store in stores:
            settings = {"learning_rate": 0.1, "wd": 0.1, "rescale_grad": 0.5, "clip_gradient": 0.6} | own
            store.set_optimizer(mx.optimizer.create(name, **settings))
            store.init(0, sparse(range(12), 0, shape=shape).tostype(stype))
        for step in range(6):
            for store, weight in zip(stores, weights, strict=True):
                store.push(0, parts(store, step, shape=shape))
                store.pull(0, weight)
            message = f"{name} {own} on {stype} {shape}, step {step}"
            assert_allclose(weights[1].asnumpy(), weights[0].asnumpy(), 0, 1e-5, err_msg=message)
            assert_array_equal(all_rows(stores[1], 0, shape).asnumpy(), weights[1].asnumpy(), message)
            if step == 2:
                for store in stores:
                    store.save_optimizer_states(f"{store.type}{RANK}.states")
                for store, other in itertools.permutations(stores):
                    store.load_optimizer_states(f"{other.type}{RANK}.states")
        stores[1].close()


def master_weights():
    for name in ("sgd", "nag", "adam"):
        results = []
        for store in (mx.kv.create("local"), mx.kv.create(SYNC)):
            store.set_optimizer(mx.optimizer.create(name, learning_rate=0.1, wd=0.5, multi_precision=True))
            store.init(0, sparse(range(12), 0, dtype="float16").tostype("default"))
            for step in range(3):
                store.push(0, parts(store, step, dtype="float16"))
                store.pull(0, weight := nd.zeros(SHAPE, dtype="float16"))
                weight.wait_to_read()
            results.append(weight.asnumpy())
        assert_allclose(*results, 0, 1e-3, err_msg=name)


def only_rows_travel():
    store, shape = mx.kv.create(SYNC), (100_000, 16)
    store.set_optimizer(mx.optimizer.Adam())
    store.init([0, 1], [sparse([], shape=shape), nd.zeros(2)])
    store._barrier()
    before = store._store.stats()
    # Calls that blocked would deadlock, since the workers go through the keys in opposite orders.
    for key in [0, 1][:: -1 if RANK else 1]:
        if key == 0:
            store.push(0, sparse([5, 99_999], RANK, shape=shape))
            store.row_sparse_pull(0, out := sparse([], shape=shape), row_ids=nd.array([5, 6, 99_999]))
        else:
            store.pushpull(1, nd.ones(2))
    assert_array_equal(out.data.asnumpy().any(1), [True, False, True])
    store._barrier()
    assert all(store._store.stats()[name] - before[name] < 20_000 for name in ("bytes_sent", "bytes_received"))


def rows_without_python():
    """Only a push that changes the rate needs Python once its call has returned. The pulls share one out."""
    results = []
    for store in (mx.kv.create("local"), mx.kv.create(SYNC)):
        schedule = mx.lr_scheduler.MultiFactorScheduler([4], factor=0.5)
        store.set_optimizer(mx.optimizer.SGD(learning_rate=1, lr_scheduler=schedule))
        store.init("w", sparse(range(12), 0))
        out, pulled = sparse([]), []
        with mock.patch.object(_engine.Lane, "submit", autospec=True, side_effect=_engine.Lane.submit) as submit:
            for step in range(7):
                store.push("w", parts(store, step))
                store.row_sparse_pull("w", out, row_ids=nd.array([11, *range(step % 4 * 3), 11]))
                pulled.append(out.copy())
                if step in (0, 4):
                    out.wait_to_read()
        results.append([(rows.indices.asnumpy(), rows.data.asnumpy()) for rows in pulled])
    assert submit.call_count == 2
    for (ids, rows), (our_ids, our_rows) in zip(*results, strict=True):
        assert_array_equal(our_ids, ids)
        assert_array_equal(our_rows, rows)


def embedding_net(kind):
    net = gluon.nn.Sequential()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lookup = gluon.nn.Embedding(*SHAPE, sparse_grad=True) if kind == "gradient" else None
        net.add(lookup or gluon.contrib.nn.SparseEmbedding(*SHAPE), gluon.nn.Dense(2, in_units=6))
    net.initialize()
    net[0].weight.set_data(sparse(range(12), 0).tostype(net[0].weight._stype))
    net[1].weight.set_data(noise(1, shape=(2, 6)))
    return net


def gluon_embeddings():
    settings = {"learning_rate": 0.1, "rescale_grad": 1 / (2 * SIZE)}
    for kind, optimizer in itertools.product(["gradient", "weight"], ["adam", "groupadagrad"]):
        saved = []
        for name, ranks in [("local", range(SIZE)), (SYNC, [RANK])]:
            net = embedding_net(kind)
            trainers = [
                gluon.Trainer(net[0].collect_params(), optimizer, settings, name),
                gluon.Trainer(net[1].collect_params(), "sgd", settings, name),
            ]
            for step in range(4):
                ids = np.concatenate([np.random.default_rng([step, rank]).integers(10, size=(2, 2)) for rank in ranks])
                with mx.autograd.record():
                    loss = (net(nd.array(ids)) - 1) ** 2
                loss.backward()
                for trainer in trainers:
                    trainer.step(1)
            net.save_parameters(f"{name}{RANK}.params")
            saved.append(nd.load(f"{name}{RANK}.params"))
        assert len(saved[0]) == 3
        for parameter, expected in saved[0].items():
            assert saved[1][parameter].stype == expected.stype
            assert_allclose(saved[1][parameter].asnumpy(), expected.asnumpy(), 0, 1e-5, err_msg=f"{kind} {optimizer}")


def asynchronous_embeddings():
    """The gradient does not depend on the weights, so the order of the updates does not matter."""
    lookup = embedding_net("weight")[0]
    trainer = gluon.Trainer(lookup.collect_params(), "sgd", {"learning_rate": 0.5}, ASYNC)
    for _ in range(RANK + 1):
        with mx.autograd.record():
            rows = lookup(nd.array([3, 8, 3]))
        rows.backward()
        trainer.step(1)
    trainer._kvstore._barrier()
    expected = sparse(range(12), 0).asnumpy() - 0.5 * TOTAL * np.bincount([3, 8, 3], minlength=12)[:, None]
    assert_array_equal(lookup.weight.row_sparse_data(nd.arange(12)).asnumpy(), expected)


def sparse_refusals():
    store, out, ids = mx.kv.create(SYNC), sparse([5], 9), nd.array([1])
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1))
    store.init([0, 1, 2], [sparse([]), nd.zeros((12, 2, 2)), nd.zeros((2, 20_000))])
    for text, call in [
        ("has no row 12", lambda: store.row_sparse_pull(0, [out, out], row_ids=[ids, nd.array([0, 12])])),
        ("has no row -1", lambda: store.row_sparse_pull(0, out, row_ids=nd.array([-1, 3]))),
        ("finite", lambda: store.row_sparse_pull(0, out, row_ids=nd.array([np.nan]))),
        ("pass an MXNet NDArray", lambda: store.row_sparse_pull(0, out)),
        ("a list of 2, for 1 outs", lambda: store.row_sparse_pull(0, out, row_ids=[ids, ids])),
        ("is dense", lambda: store.row_sparse_pull(0, nd.zeros(SHAPE), row_ids=ids)),
        ("but the key holds float32 (12, 3)", lambda: store.row_sparse_pull(0, sparse([], shape=(12, 4)), row_ids=ids)),
        ("but the key holds float32 (12, 3)", lambda: store.push([0, 0], [out, sparse([1], 0, shape=(13, 3))])),
        ("not 2-D", lambda: store.push(1, sparse([], shape=(12, 2, 2)))),
        ("rows of over 16384", lambda: store.push(2, sparse([], shape=(2, 20_000)))),
        ("csr", lambda: store.push(0, nd.ones(SHAPE).tostype("csr"))),
    ]:
        with raises(gw.ArgumentError, text):
            call()
    assert_array_equal(out.asnumpy(), sparse([5], 9).asnumpy())
    store.pushpull(0, out, dense := nd.zeros(SHAPE))
    assert_array_equal(dense.asnumpy(), -SIZE * out.asnumpy())


if __name__ == "__main__":
    run_named(globals())
