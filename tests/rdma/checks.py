"""Tests that need an RDMA device. run.sh names this file to pytest, which does not collect it otherwise."""

import os
import signal
import subprocess
from pathlib import Path

import rdma_jobs
from harness import job_settings

RDMA = {"GRADWIRE_TRANSPORT": "rdma"}
FALLBACK = "using TCP instead of RDMA"
# A host is known by its boot ID. The user namespace also takes away root's exemption from the memlock limit.
ON_ITS_OWN_HOST = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"']


def packets_received():
    ports = Path("/sys/class/infiniband")
    names = ("counters/port_rcv_packets", "hw_counters/rcvd_pkts")
    return sum(int(counter.read_text()) for name in names for counter in ports.glob(f"*/ports/*/{name}"))


def on_two_hosts(job, function, env=({}, {})):
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 2).items()}
    command = job.command(function)
    for rank in range(2):
        boot = job.folder / f"boot{rank}"
        boot.write_text(f"host {rank}")
        job.spawn(
            f"worker{rank}", [*ON_ITS_OWN_HOST, boot, *command], settings | env[rank] | {"GRADWIRE_RANK": str(rank)}
        )
    return job.wait()


def test_the_suite_of_every_transport():
    subprocess.run([os.environ["SUITE"], "-rdma="], check=True, timeout=600)


def test_a_job_sums_over_rdma_idles_and_names_a_killed_peer(new_job):
    before = packets_received()
    job = new_job().start(rdma_jobs.sum_idle_and_lose_a_peer, workers=3, env=RDMA).wait({"worker2": -signal.SIGKILL})
    packets = packets_received() - before
    results = [job.result(rank) for rank in range(2)]
    received = sum(result["stats"]["bytes_received"] for result in results)
    print(f"\nthe device received {packets} packets, and the two survivors {received} bytes")
    assert packets * 4096 >= received > 4 * rdma_jobs.SIZE  # no RDMA packet holds more than 4096 bytes
    for result in results:
        assert list(result["stats"]["links"].values()) == ["rdma", "rdma"]
        assert result["idle_share"] < 0.1
        assert "rank 2" in result["loss"]


def test_auto_uses_rdma_between_hosts_until_registration_fails(new_job):
    job = on_two_hosts(new_job(), rdma_jobs.use_up_locked_memory)
    for rank in range(2):
        assert job.result(rank)["links"] == [["rdma"], ["tcp"]]
        (warning,) = [line for line in job.log(f"worker{rank}").splitlines() if FALLBACK in line]
        assert f"the memlock limit is {rdma_jobs.ROOM_FOR_ONE_LINK} bytes" in warning
    refusal = job.result(1)["refusal"]
    assert "cannot register 2" in refusal
    assert f"the memlock limit is {rdma_jobs.ROOM_FOR_ONE_LINK} bytes" in refusal


def test_a_host_whose_libibverbs_does_not_load(new_job, tmp_path):
    (tmp_path / "libibverbs.so.1").touch()
    job = on_two_hosts(new_job(), rdma_jobs.go_without_verbs, ({}, {"LD_LIBRARY_PATH": str(tmp_path)}))
    whole, broken = job.result(0), job.result(1)
    assert whole["links"] == broken["links"] == ["tcp"]
    assert (whole["info"]["usable"], broken["info"]["usable"]) == (True, False)
    assert [job.log(f"worker{rank}").count(FALLBACK) for rank in range(2)] == [1, 1]
    for text in (broken["info"]["reason"], broken["refusal"], job.log("worker1")):
        assert "cannot load libibverbs" in text


def test_a_data_loader_forks_while_transfers_are_in_flight(new_job):
    job = new_job().start(rdma_jobs.fork_beside_transfers, env=RDMA)
    job.processes["worker0"].wait(600)  # under emulation, importing PyTorch can outlast the usual deadline
    assert [job.wait().result(rank) for rank in range(2)] == [["rdma"]] * 2
