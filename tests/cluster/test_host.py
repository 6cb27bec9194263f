"""What else goes on in a worker's process and on its host."""

import os
import resource
import signal

import numpy as np
import pytest
from roster import layouts

import gradwire as gw

SIZE = 1 << 18


def exchange_without_shared_memory(limited):
    if int(os.environ["GRADWIRE_RANK"]) in limited:
        # Shared memory is a file, so this makes the kernel refuse to reserve it.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(SIZE))
    sums = {*np.unique(kv.pushpull("k", np.ones(SIZE))), *np.unique(kv.allreduce(np.ones(SIZE)))}
    links = kv.stats()["links"]
    kv.barrier()
    return sums, {transport for peer, transport in links.items() if peer != f"rank {kv.rank}"}


@layouts
def test_without_shared_memory_workers_warn_once_and_use_sockets(new_job, servers):
    job = new_job().start(exchange_without_shared_memory, [0, 1, 2], workers=3, servers=servers).wait()
    warnings = [job.log(f"worker{rank}").count("shared memory is unavailable") for rank in range(3)]
    assert warnings == [1] * 3
    for rank in range(3):
        assert job.result(rank) == ({3}, {"tcp"})


def test_one_worker_without_shared_memory_holds_nobody_up(run_workers):
    assert [sums for sums, _ in run_workers(exchange_without_shared_memory, [1], workers=3)] == [{3}] * 3


def load_data_while_pushing():
    from torch.utils.data import DataLoader

    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(SIZE))

    def collate_in_the_child(samples):
        with pytest.raises(gw.ForkError):
            kv.pull("k")
        return sum(samples)

    loader = DataLoader(range(8), 2, num_workers=2, collate_fn=collate_in_the_child, multiprocessing_context="fork")
    handles = []
    for _ in range(3):
        handles.append(kv.pushpull_async("k", np.full(SIZE, -1.0)))
        handles += [kv.pushpull_async("k", np.full(SIZE, float(batch + kv.rank))) for batch in loader]
    return [set(np.unique(handle.wait())) for handle in handles]


@pytest.mark.parametrize(("servers", "links"), [(0, "auto"), (1, "tcp")])
def test_a_forking_data_loader_runs_beside_pushes(run_workers, servers, links):
    epoch = [{-2}] + [{2 * batch + 1} for batch in (1, 5, 9, 13)]
    assert run_workers(load_data_while_pushing, servers=servers, env={"GRADWIRE_TRANSPORT": links}) == [epoch * 3] * 2
