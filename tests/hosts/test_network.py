"""Processes that are started by hand find each other across hosts, and use the right network."""

import re
import signal

import pytest
from outer import outer_job
from outer_member import ELEMENTS

TENSOR_BYTES = 4 * ELEMENTS


@pytest.fixture
def job(cluster):
    with outer_job(cluster) as made:
        yield made


def start_rank(job, rank, host, rendezvous, size=3, before=(), **variables):
    place = {"GRADWIRE_RANK": rank, "GRADWIRE_NUM_WORKERS": size, "GRADWIRE_RENDEZVOUS": rendezvous}
    return job.start(host, *before, *job.member("store"), **place, **variables)


def train(job, hosts, rendezvous, **settings):
    for rank, host in enumerate(hosts):
        start_rank(job, rank, host, rendezvous, len(hosts), **settings)
    job.assert_trained(dict(enumerate(hosts)))


def test_a_job_at_a_file_leaves_loopback_when_another_host_arrives(job):
    rendezvous = f"file://{job.folder}/meet"
    for rank in (0, 1):
        start_rank(job, rank, 0, rendezvous, GRADWIRE_LOG="debug")
    job.await_log(1, 'awaiting="rank 2"')
    listening = job.cluster.run(0, "ss", "--no-header", "-ltn", "not sport = 22").stdout.splitlines()
    assert len(listening) == 3 and all(" 127.0.0.1:" in line for line in listening), listening
    start_rank(job, 2, 1, rendezvous)
    job.assert_trained({0: 0, 1: 0, 2: 1})
    assert not (job.folder / "meet").exists()


def test_a_stale_file_from_another_host_does_no_harm(job):
    rendezvous = f"file://{job.folder}/meet"
    job.await_log(start_rank(job, 0, 2, rendezvous, GRADWIRE_LOG="debug"), "awaiting")
    crashed = job.processes.pop()
    crashed.kill()
    assert crashed.wait() == -signal.SIGKILL
    job.await_log(start_rank(job, 1, 1, rendezvous, size=2, GRADWIRE_LOG="debug"), "stale")
    start_rank(job, 0, 0, rendezvous, size=2)
    job.assert_trained({0: 0, 1: 1})


def test_the_deadline_names_who_is_missing_and_the_likely_cause(job):
    for rank in (0, 1):
        start_rank(job, rank, rank, "tcp://127.0.0.1:29400", size=2, GRADWIRE_TIMEOUT=1)
    for rank in (0, 1):
        log = job.failure(rank)
        assert f"waiting for rank {1 - rank}" in log and "loopback address" in log and "127.0.0.1:29400" in log


def test_a_name_that_its_own_host_resolves_to_loopback(job):
    train(job, [0, 0, 1], "tcp://node0:29400")


@pytest.mark.parametrize("name", ["node0", "10.77.0.1"])
def test_hosts_that_cannot_resolve_their_own_names(job, name):
    (job.folder / "nsswitch.conf").write_text("hosts: files\n")
    forget = """grep -v "$(hostname)" /etc/hosts >hosts.$$ && mount --bind hosts.$$ /etc/hosts &&
        mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@" """
    train(job, [0, 0, 1], f"tcp://{name}:29400", before=["sh", "-c", forget, "sh"])


@pytest.mark.parametrize(
    ("name", "variables", "used", "unused"),
    [
        ("node0", {}, "eth0", "eth1"),
        ("fast0", {}, "eth1", "eth0"),
        ("[fd77::1]", {}, "eth1", "eth0"),
        ("node0", {"GRADWIRE_INTERFACE": "eth1"}, "eth1", "eth0"),
    ],
)
def test_the_named_network_carries_the_tensors(job, name, variables, used, unused):
    host = job.cluster.hosts[1]
    before = {interface: sum(host.counters(interface)) for interface in (used, unused)}
    train(job, [0, 1], f"tcp://{name}:29400", **variables)
    assert sum(host.counters(used)) - before[used] > 2 * TENSOR_BYTES
    assert sum(host.counters(unused)) - before[unused] < TENSOR_BYTES / 10


def test_an_unknown_interface_lists_the_real_ones_without_waiting_for_the_scheduler(job):
    log = job.failure(start_rank(job, 1, 1, "tcp://node0:29400", GRADWIRE_INTERFACE="ib7"))
    assert all(word in log for word in ("ConfigError", '"ib7"', "eth0 (10.77.0.2)", "eth1 (10.77.1.2)")), log


def test_a_job_on_the_ipv6_loopback(job):
    train(job, [0, 0], "tcp://[::1]:29400", GRADWIRE_TRANSPORT="tcp")


@pytest.mark.parametrize("rendezvous", ["tcp://node0:29400", "file://{}/meet"])
def test_hosts_with_ipv6_off(job, rendezvous):
    cluster = job.cluster

    def disable_ipv6(value):
        for host in (0, 1):
            script = f"echo {value} >/proc/sys/net/ipv6/conf/all/disable_ipv6"
            assert cluster.run(host, "sh", "-c", script).returncode == 0

    disable_ipv6(1)
    try:
        train(job, [0, 0, 1], rendezvous.format(job.folder))
    finally:
        disable_ipv6(0)
        for host in (0, 1):
            cluster.run(host, "ip", "address", "add", f"{cluster.ipv6_addresses[host]}/64", "dev", "eth1", "nodad")


def dmlc(job, role, host, command, **variables):
    shared = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 2, "DMLC_PS_ROOT_URI": "node2", "DMLC_PS_ROOT_PORT": 9091}
    return job.start(host, *command, DMLC_ROLE=role, **shared | variables)


def test_a_cluster_of_dmlc_variables_alone(job):
    job.environment.clear()
    before = sum(job.cluster.hosts[0].counters("eth1"))
    for rank in (1, 0):
        dmlc(job, "worker", rank, job.member("by_role"), DMLC_WORKER_ID=rank, DMLC_INTERFACE="eth1")
    for role, host in (("server", 1), ("server", 2), ("scheduler", 2)):
        dmlc(job, role, host, job.member("by_role"), DMLC_INTERFACE="eth1")
    job.assert_trained({0: 0, 1: 1}, servers=2)
    assert sum(job.cluster.hosts[0].counters("eth1")) - before > 2 * TENSOR_BYTES


def test_a_latecomer_learns_why_the_job_did_not_form(job):
    late = dmlc(job, "worker", 1, job.member("on_cue"), DMLC_WORKER_ID=1)
    job.await_log(late, "ready")
    scheduler = dmlc(job, "scheduler", 2, job.member("by_role"))
    job.failure(dmlc(job, "worker", 0, job.member("by_role"), DMLC_WORKER_ID=0, DMLC_NUM_WORKER=3))
    (job.folder / "cue").touch()
    for process in (late, scheduler):
        assert "expects 3 workers" in job.failure(process)


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_server_that_is_killed_or_cut_off_mid_push_is_named(job, fault):
    cluster, impatient = job.cluster, {"GRADWIRE_PEER_TIMEOUT": 3}
    dmlc(job, "scheduler", 0, job.member("by_role"), DMLC_PS_ROOT_URI="node0", **impatient)
    for rank in (0, 1):
        shared = {"DMLC_PS_ROOT_URI": "node0", **impatient}
        victim = dmlc(job, "server", 2 * rank, job.member("by_role"), **shared)
        worker = dmlc(job, "worker", rank, job.member("forever"), DMLC_WORKER_ID=rank, **shared)
    job.await_log(worker, "pushing")
    link = ["ip", "link", "set", "eth0"]
    try:
        job.processes[victim].kill() if fault == "kill" else cluster.run(2, *link, "down")
        for number in (worker - 2, worker):
            last = job.failure(number).splitlines()[-1]
            assert re.search(r'PeerLostError.*server \d \(pid \d+ on "node2"\)', last), last
    finally:
        cluster.run(2, *link, "up")
