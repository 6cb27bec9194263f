"""Trains a Gluon classifier on two interleaved spirals. Adam runs on the servers.

gradwire launch -n 2 -- python examples/mxnet_gluon.py [--kvstore dist_async]
"""

import argparse

import gradwire.mxnet  # isort: skip (before mxnet, so that it can play a DMLC_ROLE of server or scheduler)
import mxnet as mx
import numpy as np

BATCH_SIZE = 64


def spirals(count: int, random: np.random.Generator) -> tuple[mx.nd.NDArray, mx.nd.NDArray]:
    labels, radius = random.integers(2, size=count), random.uniform(0.3, 2, count)
    angle = 2.5 * radius + np.pi * labels + random.normal(0, 0.2, count)
    return mx.nd.array(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)), mx.nd.array(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kvstore", choices=["dist_sync", "dist_async"], default="dist_sync")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    gradwire.mxnet.install()  # From here on, this is an ordinary MXNet script.
    store = mx.kv.create(arguments.kvstore)

    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(32, "relu"), mx.gluon.nn.Dense(32, "relu"), mx.gluon.nn.Dense(2))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01}, kvstore=store)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    random = np.random.default_rng(store.rank)
    for _ in range(arguments.steps):
        points, labels = spirals(BATCH_SIZE, random)
        with mx.autograd.record():
            loss = cross_entropy(net(points), labels)
        loss.backward()
        trainer.step(BATCH_SIZE * store.num_workers)
        loss.wait_to_read()  # Keeps Python from running far ahead of MXNet's engine.

    points, labels = spirals(2000, np.random.default_rng(store.num_workers))
    print(f"rank {store.rank}: accuracy {(net(points).argmax(1) == labels).mean().asscalar():.3f}")


if __name__ == "__main__":
    main()
