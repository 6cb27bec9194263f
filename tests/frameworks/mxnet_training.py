"""An ordinary MXNet script, for every role of a DMLC job. Its first argument says whether gradwire takes over."""

import pickle
import sys

if sys.argv[1] == "gradwire":
    import gradwire.mxnet

    gradwire.mxnet.install()

import mxnet as mx
import numpy as np


def batch(rank, step):
    random = np.random.default_rng([rank, step])
    return mx.nd.array(random.normal(size=(8, 5))), mx.nd.array(random.normal(size=(8, 3)))


def gluon(store, first_key, optimizer, settings, *, seed=None, alone=False, **options):
    """Native stores share their keys, so unused parameters pad each Trainer's out to new ones."""
    mx.random.seed(store.rank if seed is None else seed)
    net = mx.gluon.nn.Sequential()
    net.add(mx.gluon.nn.Dense(7, "tanh", in_units=5), mx.gluon.nn.Dense(3, in_units=7))
    net.initialize()
    padding = [mx.gluon.Parameter(f"unused{index}", "null", shape=1) for index in range(first_key)]
    for parameter in padding:
        parameter.initialize()
    parameters = list(net.collect_params().values())
    trainer = mx.gluon.Trainer(padding + parameters, optimizer, settings, kvstore=None if alone else store, **options)
    if not alone:
        trainer._params_to_init = parameters
    for step in range(6):
        batches = [batch(rank, step) for rank in (range(store.num_workers) if alone else [store.rank])]
        inputs, targets = (mx.nd.concat(*parts, dim=0) for parts in zip(*batches, strict=True))
        with mx.autograd.record():
            loss = mx.gluon.loss.L2Loss()(net(inputs), targets)
        loss.backward()
        trainer.step(16)
    return [parameter.data().asnumpy() for parameter in parameters]


def module(store):
    mx.random.seed(store.rank)
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="dense")
    model = mx.mod.Module(mx.sym.LinearRegressionOutput(hidden, mx.sym.var("softmax_label")))
    settings = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.1}
    model.fit(
        mx.io.NDArrayIter(*batch(store.rank, 0), 4), None, "mse", kvstore=store, optimizer_params=settings, num_epoch=3
    )
    return [array.asnumpy() for _, array in sorted(model.get_params()[0].items())]


def sparse(store):
    """The weight is sparse too, since a native server aborts at a sparse gradient for a dense key."""
    mx.random.seed(0)
    table = mx.gluon.contrib.nn.SparseEmbedding(40, 3)
    table.initialize(mx.init.Normal(1))
    settings = {"learning_rate": 0.05, "wd": 0.05, "rescale_grad": 1 / 16}
    trainer = mx.gluon.Trainer(table.collect_params(), "adam", settings, kvstore=store)
    for step in range(6):
        ids = mx.nd.array(np.random.default_rng([store.rank, step]).integers(40, size=8))
        with mx.autograd.record():
            loss = mx.gluon.loss.L2Loss()(table(ids), batch(store.rank, step)[1])
        loss.backward()
        trainer.step(1)
    table.save_parameters(f"table{store.rank}.params")
    return [mx.nd.load(f"table{store.rank}.params")["weight"].asnumpy()]


def main():
    store = mx.kv.create("dist_device_sync")
    if sys.argv[2] == "module":
        results = {"module": module(store)}
    elif sys.argv[2] == "sparse":
        results = {"sparse": sparse(store)}
    else:
        # With no optimizer, the native store's sums vary from run to run. So there one process trains on every batch.
        # The seed is shared, since Trainer broadcasts only after the first backward pass.
        options = {"seed": 0, "alone": sys.argv[1] == "native", "update_on_kvstore": False}
        results = {"on the workers": gluon(store, 0, "sgd", {"momentum": 0.9}, **options)}
        for number, name in enumerate(["sgd", "nag", "adam", "adagrad", "rmsprop", "ftrl", "adadelta"], 1):
            settings = {"wd": 0.05, "clip_gradient": 0.2, **({"momentum": 0.9} if name in ("sgd", "nag") else {})}
            if name != "ftrl":
                settings["lr_scheduler"] = mx.lr_scheduler.FactorScheduler(2, 0.5)
            store._barrier()
            results[name] = gluon(store, 4 * number, name, {"learning_rate": 0.05, **settings})
    with open(f"result{store.rank}.pickle", "wb") as file:
        pickle.dump((type(store).__module__, results), file)


main()
