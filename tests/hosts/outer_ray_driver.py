"""A Ray driver that checks gradwire.ray on a cluster of two nodes: outer_ray_driver.py ADDRESS."""

import os
import socket
import sys

import numpy as np
import pytest
import ray
from harness import wait_until

import gradwire as gw
import gradwire.ray


def train(scale):
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(1 << 16))
    total = kv.pushpull("k", np.full(1 << 16, scale * 2.0**kv.rank))
    return kv.rank, kv.num_servers, set(total), socket.gethostname()


def train_with_torch():
    import torch
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401

    dist.init_process_group("gradwire")
    total = torch.tensor([2.0 ** dist.get_rank()])
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def fail(how):
    with gw.create("dist_sync") as kv:
        kv.barrier()
        if kv.rank == 1 and how == "raise":
            raise ValueError("a bad batch")
        if kv.rank == 1:
            os._exit(3)
        kv.allreduce(np.ones(3))


def await_no_actor():
    wait_until(lambda: all(actor["State"] == "DEAD" for actor in ray._private.state.actors().values()), "actors", 30)


def main():
    ray.init(address=sys.argv[1], _node_ip_address=sys.argv[1].partition(":")[0])
    wait_until(lambda: ray.cluster_resources().get("CPU") == 2, "both nodes")
    results = gradwire.ray.run(train, 10, num_workers=2, num_servers=1, server_options={"num_cpus": 0})
    assert [result[:3] for result in results] == [(0, 1, {30}), (1, 1, {30})]
    assert {result[3] for result in results} == {"node0", "node1"}
    await_no_actor()
    assert gradwire.ray.run(train_with_torch, num_workers=2) == [(0, 3), (1, 3)]

    with pytest.raises(gradwire.ray.JobError, match=r"rank 1 on \S+ failed: ValueError: a bad batch") as raised:
        gradwire.ray.run(fail, "raise", num_workers=2)
    assert isinstance(raised.value.__cause__, ValueError)
    with pytest.raises(gradwire.ray.JobError, match=r"rank 1 on \S+ failed: ActorDiedError"):
        gradwire.ray.run(fail, "exit", num_workers=2)
    with pytest.raises(gw.TimeoutError, match=r"did not start rank 0.*worker_options"):
        gradwire.ray.run(train, 1, num_workers=1, worker_options={"num_cpus": 9}, start_timeout=0.5)
    with pytest.raises(gw.ConfigError, match="num_workers"):
        gradwire.ray.run(train, 1, num_workers=0)
    await_no_actor()


if __name__ == "__main__":
    main()
