"""An MXNet script with 2bit compression, for every role of a DMLC job. Its argument says whose store it uses."""

import pickle
import sys

if sys.argv[1] == "gradwire":
    import gradwire.mxnet

    gradwire.mxnet.install()

import mxnet as mx
import numpy as np

PARAMS = {"type": "2bit", "threshold": 0.3}
SHAPES = [(1,), (5, 7), (300, 501)]


def rounds(store, prefix):
    keys, results = [f"{prefix}{index}" for index in range(len(SHAPES))], []
    store.init(keys, [mx.nd.ones(shape) for shape in SHAPES])
    for step in range(6):
        random = np.random.default_rng([store.rank, step])
        for key, shape in zip(keys, SHAPES, strict=True):
            gradient = random.normal(0, 0.3, shape)
            gradient.flat[::9] = 0.3  # Exactly the threshold.
            store.push(key, mx.nd.array(gradient))
            store.pull(key, out := mx.nd.empty(shape))
            results.append(out.asnumpy())
    return results


def module(store):
    mx.random.seed(0)
    random = np.random.default_rng(store.rank)
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="dense")
    model = mx.mod.Module(mx.sym.LinearRegressionOutput(hidden, mx.sym.var("softmax_label")), compression_params=PARAMS)
    data = mx.io.NDArrayIter(mx.nd.array(random.normal(size=(8, 5))), mx.nd.array(random.normal(size=(8, 3))), 4)
    model.fit(data, None, "mse", kvstore=store, optimizer_params={"learning_rate": 0.125}, num_epoch=3)
    return [array.asnumpy() for _, array in sorted(model.get_params()[0].items())]


def main():
    store = mx.kv.create("dist_sync")
    store.set_gradient_compression(PARAMS)
    results = {"sums": rounds(store, "sum")}
    store._barrier()
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.125, momentum=0.5))
    results["sgd"] = rounds(store, "weight")
    store._barrier()
    if sys.argv[1] == "gradwire":
        store.set_gradient_compression(None)  # Module must turn it on again.
    else:
        # Module calls pushpull, which MXNet's own store refuses under compression.
        store.pushpull = lambda key, value, out, priority: (store.push(key, value), store.pull(key, out))
    results["module"] = module(store)
    with open(f"result{store.rank}.pickle", "wb") as file:
        pickle.dump((type(store).__module__, results), file)


main()
