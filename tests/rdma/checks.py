"""Tests that need an RDMA device. run.sh names this file to pytest, which does not collect it otherwise."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import rdma_jobs
from harness import job_settings

RDMA = {"GRADWIRE_TRANSPORT": "rdma"}
FALLBACK = "using TCP instead of RDMA"
ONE_LINK_A_JOB = ({"GRADWIRE_THREADS": "1"},) * 2
DEVICES = Path("/sys/class/infiniband")
# A host is known by its boot ID. The user namespace also takes away root's exemption from the memlock limit.
BECOME_HOST = f'mount --bind "$0/boot" /proc/sys/kernel/random/boot_id && mount --bind "$0/devices" {DEVICES}'
ON_ITS_OWN_HOST = ["unshare", "-rm", "sh", "-c", f'{BECOME_HOST} && exec "$@"']


def packets_received(device="*"):
    names = ("counters/port_rcv_packets", "hw_counters/rcvd_pkts")
    return sum(int(counter.read_text()) for name in names for counter in DEVICES.glob(f"{device}/ports/*/{name}"))


@pytest.fixture
def cables():
    """Three cables between two hosts, each faster than the guest's first device. The last loses full-sized packets."""
    if not os.environ.get("IN_RDMA_GUEST"):
        pytest.skip("it adds devices, which only the guest is for")
    ends = [(f"cable{cable}{side}", f"10.78.{cable}.{1 + at}") for cable in range(3) for at, side in enumerate("ab")]
    script = ["echo 1 >/proc/sys/net/ipv4/conf/all/accept_local", "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore"]
    script += [f"ip link add cable{cable}a type veth peer name cable{cable}b" for cable in range(3)]
    script += [f"ip address add {address}/24 dev {end} && ip link set {end} up" for end, address in ends]
    script += [f"rdma link add {end} type rxe netdev {end}" for end, _ in ends]
    script += [f"tc qdisc add dev cable2{side} root tbf rate 1gbit burst 600 limit 100000" for side in "ab"]
    subprocess.run(["sh", "-ec", "\n".join(script)], check=True)
    yield [["rxe0", *(end for end, _ in ends if end.endswith(side))] for side in "ab"]
    subprocess.run(["sh", "-ec", "\n".join(f"ip link delete cable{cable}a" for cable in range(3))], check=True)


def on_two_hosts(job, function, env=({}, {}), devices=None):
    """Each host sees the `devices` that are listed for it, or else all."""
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 2).items()}
    command = job.command(function)
    for rank in range(2):
        host = job.folder / f"host{rank}"
        (host / "devices").mkdir(parents=True)
        (host / "boot").write_text(f"host {rank}")
        for name in devices[rank] if devices else os.listdir(DEVICES):
            (host / "devices" / name).symlink_to((DEVICES / name).resolve())
        job.spawn(
            f"worker{rank}", [*ON_ITS_OWN_HOST, host, *command], settings | env[rank] | {"GRADWIRE_RANK": str(rank)}
        )
    return job.wait()


def run_suite(names, *flags):
    command = [os.environ["SUITE"], *flags, "-rdma=", "-test.v", f"-test.run={'|'.join(names)}"]
    subprocess.run(command, check=True, timeout=600)


def test_the_suite_of_every_transport():
    """The package's other tests are of TCP and shared memory, and would take minutes under emulation."""
    sources = (Path("core/transport", name).read_text() for name in ("contract_test.go", "rdma_test.go"))
    run_suite(re.findall(r"^func (Test\w+)", "".join(sources), re.MULTILINE))


def test_sealed_frames():
    run_suite(["FramesOfEverySize", "ALentFrameOutlasts", "ThePeerDrains"], "-sealed")


def test_a_job_sums_over_rdma_idles_and_names_a_killed_peer(new_job):
    before = packets_received()
    job = new_job().start(rdma_jobs.sum_idle_and_lose_a_peer, workers=3, env=RDMA | ONE_LINK_A_JOB[0])
    job.wait({"worker2": -signal.SIGKILL})
    packets = packets_received() - before
    results = [job.result(rank) for rank in range(2)]
    received = sum(result["stats"]["bytes_received"] for result in results)
    print(f"\nthe device received {packets} packets, and the two survivors {received} bytes")
    assert packets * 4096 >= received > 4 * rdma_jobs.SIZE  # no RDMA packet holds more than 4096 bytes
    for result in results:
        assert list(result["stats"]["links"].values()) == ["rdma", "rdma"]
        assert list(result["stats"]["encrypted"].values()) == [True, True]
        assert result["idle_share"] < 0.1
        assert "rank 2" in result["loss"]


def test_auto_uses_rdma_between_hosts_until_registration_fails(new_job):
    job = on_two_hosts(new_job(), rdma_jobs.use_up_locked_memory, ONE_LINK_A_JOB)
    for rank in range(2):
        assert job.result(rank)["links"] == [["rdma"], ["tcp"]]
        (warning,) = [line for line in job.log(f"worker{rank}").splitlines() if FALLBACK in line]
        assert f"the memlock limit is {rdma_jobs.ROOM_FOR_ONE_LINK} bytes" in warning
    refusal = job.result(1)["refusal"]
    assert "cannot register 2" in refusal
    assert f"the memlock limit is {rdma_jobs.ROOM_FOR_ONE_LINK} bytes" in refusal


def test_a_link_takes_every_fast_port_that_works_and_tcp_if_none_does(new_job, cables):
    before = packets_received("rxe0")
    job = on_two_hosts(new_job(), rdma_jobs.cross_cables, ONE_LINK_A_JOB, cables)
    packets = {device: packets_received(device) for device in ("cable0a", "cable0b", "cable1a", "cable1b")}
    print(f"\nthe devices received {packets}")
    assert packets_received("rxe0") == before
    assert min(packets.values()) * 1024 > 2 * rdma_jobs.SIZE  # their packets hold 1024 bytes
    for rank in range(2):
        assert job.result(rank) == [["rdma"], ["tcp"]]
        avoided, fallback = (line for line in job.log(f"worker{rank}").splitlines() if "RDMA" in line)
        assert "is left out" in avoided and FALLBACK in fallback
        assert all("cable2" in line and "full-sized packets" in line for line in (avoided, fallback))


def test_order_and_closing_over_several_rails(cables):
    run_suite(["FramesOfEverySize", "ThePeerDrains"])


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
