"""A worker that runs the blocks of docs/mxnet.md, in MXNet's environment, and then uses what each has made."""

import gradwire.mxnet as bps

# isort: split
import mxnet as mx
from elsewhere import to_run


def run(block):
    net = mx.gluon.nn.Dense(3, in_units=4)
    net.initialize()
    kv = bps.KVStore("dist_sync")
    names = {"mx": mx, "bps": bps, "net": net, "kv": kv, "weights": mx.nd.ones((4, 2)), "ids": mx.nd.array([2, 0, 2])}
    names |= {"gradient": mx.nd.ones((4, 2)).tostype("row_sparse"), "out": mx.nd.sparse.zeros("row_sparse", (4, 2))}
    exec(block.compile(), names)
    if "trainer" in names:
        for _ in range(2):
            before = net.weight.data().asnumpy()
            with mx.autograd.record():
                loss = net(mx.nd.ones((2, 4))).sum()
            loss.backward()
            names["trainer"].step(2)
        assert (net.weight.data().asnumpy() < before).all()
    else:
        assert names["out"].asnumpy()[:, 0].tolist() == [2, 0, 2, 0]
    print("ran", block)


bps.init()
for block in to_run("python"):
    if block.page == "docs/mxnet.md":
        run(block)
