"""The store's ways through shared memory, between real processes."""

import os
import signal

import numpy as np
import pytest
from harness import forbid_direct_reads, interrupt_after, wait_until
from roster import announce, await_events, await_job, send_signal

import gradwire as gw

SIZE = 1 << 20


def exchange_and_count():
    kv = gw.create("dist_sync")
    ramp = np.arange(SIZE, dtype=np.float64)
    kv.init("k", np.zeros(SIZE))
    for value in (np.empty(SIZE), kv.empty(SIZE, "float64")):
        value[:] = ramp + kv.rank
        kv.barrier()
        before = kv.stats()
        kv.barrier()
        assert np.array_equal(kv.pushpull("k", value), 2 * ramp + 1)
        kv.barrier()
        after = kv.stats()
        # Each rank serves half of the key, so half a push and half a pull go each way.
        for counter in ("bytes_sent", "bytes_received"):
            assert after[counter] - before[counter] == pytest.approx(ramp.nbytes, rel=0.01)
    return after["links"]


def test_every_byte_counts_however_it_travelled(run_workers):
    assert run_workers(exchange_and_count) == [{"rank 1": "shm"}, {"rank 0": "shm"}]


def broadcast_while_confined(meeting):
    """Rank 1 is confined from the start, and rank 2 once it has read directly."""
    import torch
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401 (registers the backend)

    rank = int(os.environ["GRADWIRE_RANK"])
    if rank == 1:
        forbid_direct_reads()
    kv = gw.create("dist_sync")
    dist.init_process_group("gradwire", init_method=meeting, rank=rank, world_size=4)
    groups, allowed = [dist.group.WORLD, dist.new_group([0, 2, 3])], []
    for step in range(6):
        if rank == 2 and step == 4:
            forbid_direct_reads()
        for group in groups[: 1 if rank == 1 else 2]:
            ramp = torch.arange(SIZE, dtype=torch.float64) + step
            received = ramp.clone() if rank == 0 else torch.zeros_like(ramp)
            dist.broadcast(received, 0, group=group)
            assert torch.equal(received, ramp)
        allowed.append(kv.stats()["direct_reads"].get("rank 0"))
    dist.destroy_process_group()
    return allowed[3:]


def test_staging_takes_over_where_the_kernel_forbids_reads(run_workers, tmp_path):
    _, from_the_start, later, free = run_workers(broadcast_while_confined, f"file://{tmp_path}/torch", workers=4)
    assert (from_the_start, later, free) == ([False] * 3, [True, False, False], [True] * 3)


def push_to_a_frozen_server_and_give_up():
    # In dist_async this key is one chunk, which is large enough for the server to fetch.
    kv, size = gw.create("dist_async"), 1 << 15
    kv.init("k", np.zeros(size))
    kv.pull("k")
    kv.barrier()
    if kv.rank == 0:
        await_events("thawed")
        wait_until(lambda: kv.pull("k").any(), "the push")
        return set(kv.pull("k"))
    announce("ready")
    await_events("frozen")
    value = kv.empty(size, "float64")
    value[:] = 2
    interrupt_after(0.3)
    with pytest.raises(KeyboardInterrupt):
        kv.push("k", value)
    value[:] = 100
    announce("changed")
    await_events("summed")
    return None


def test_an_interrupted_push_counts_as_it_was_sent_whatever_becomes_of_its_memory(new_job):
    job = new_job().start(push_to_a_frozen_server_and_give_up, servers=1)
    await_job(job, "ready")
    send_signal(job, "server0", signal.SIGSTOP)
    announce("frozen", job.folder)
    await_job(job, "changed")
    send_signal(job, "server0", signal.SIGCONT)
    announce("thawed", job.folder)
    await_job(job, "result0.pickle")
    announce("summed", job.folder)
    assert job.wait().result(0) == {2}
