"""`gradwire launch -H`, over real sshd. The launcher runs on node0."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

REPORT = """
import json, os, random, socket, sys, time, gradwire as gw, numpy as np
time.sleep(random.random() / 2)
with gw.create("dist_sync") as kv:
    kv.init("w", np.zeros(1 << 18))
    total = kv.pushpull("w", np.full(1 << 18, kv.rank + 1.0))[-1]
    print(json.dumps({**os.environ, "host": socket.gethostname(), "rank": kv.rank, "total": total,
                      "arguments": sys.argv[1:], "folder": os.getcwd(), "python": sys.prefix}))
"""
FAMILY = """
stubborn='trap "" INT TERM HUP; echo ready; sleep 600'
setsid sh -c "$stubborn" &
sh -c 'sleep 600 & wait' &
wait
"""


@pytest.fixture
def launch(tmp_path):
    """The words that start a job on these hosts."""

    def words(hosts, *options, servers=None):
        (tmp_path / "hosts").write_text(hosts)
        if servers:
            (tmp_path / "servers").write_text(servers)
            options = ("--server-hostfile", tmp_path / "servers", *options)
        return [sys.executable, "-m", "gradwire", "launch", "-H", tmp_path / "hosts", *options]

    return words


def reports(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition("] ")[2]) for line in sorted(result.stdout.splitlines())]


def command_lines(pids):
    lines = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            lines[pid] = Path(f"/proc/{pid}/cmdline").read_bytes()
    return lines


@contextlib.contextmanager
def running(cluster, words, workers, **options):
    with cluster.start(0, "env", "--default-signal", *words, "--", "sh", "-c", FAMILY, **options) as launcher:
        try:
            assert all("ready" in launcher.stdout.readline() for _ in range(workers))
            yield launcher
        finally:
            launcher.kill()


def test_every_role_starts_in_its_place_with_what_the_user_gave(cluster, launch, tmp_path):
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    arguments = ["--", "two words", "$HOME; `id`", "'\"\\", "", "*", "\udcff\n"]
    options = ["-x", "CHOSEN", "-x", "GIVEN=a 'b'\n", "-x", "LAB_*", "--", "python", "-c", REPORT, *arguments]
    variables = {"CHOSEN": "$x y", "LAB_ONE": "1", "PRIVATE": "stays", "GRADWIRE_TIMEOUT": "60"}
    variables["BYTEPS_ENABLE_ASYNC"] = "1"
    variables["PATH"] = f"{Path(sys.executable).parent}:{cluster.environment['PATH']}"
    words = launch("node1 slots=2\nnode0\n", *options, servers="root@node2 port=22")
    workers = reports(cluster.run(0, *words, env=variables, cwd=folder))
    names = ("rank", "host", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert [[worker[name] for name in names] for worker in workers] == [
        [0, "node1", "0", "2", "0"],
        [1, "node1", "1", "2", "0"],
        [2, "node0", "0", "1", "1"],
    ]
    common = {"total": 6, "arguments": arguments, "folder": str(folder), "python": sys.prefix, "GRADWIRE_TIMEOUT": "60"}
    common |= {"CHOSEN": "$x y", "GIVEN": "a 'b'\n", "LAB_ONE": "1", "MASTER_ADDR": cluster.addresses[1]}
    common |= {"BYTEPS_ENABLE_ASYNC": "1"}
    for worker in workers:
        assert {name: worker[name] for name in common} == common
        assert worker["GRADWIRE_RENDEZVOUS"].startswith(f"tcp://{cluster.addresses[2]}:")
        assert ("PRIVATE" in worker) == ("SSH_CONNECTION" not in worker) == (worker["host"] == "node0")
    assert cluster.is_idle_within(5)


@pytest.mark.parametrize(
    ("hosts", "options", "used", "unused"),
    [
        ("fast1\nfast2", [], "eth1", "eth0"),
        ("[fd77::2]:1\nfd77::3", [], "eth1", "eth0"),
        ("localhost\nfast1", [], "eth1", "eth0"),
        ("node0\nnode1", [], "eth0", "eth1"),
        ("alias\nnode0", ["--ssh-option", "HostName=fast1"], "eth1", "eth0"),
    ],
    ids=["names", "ipv6", "localhost", "own name is loopback", "ssh alias"],
)
def test_the_hostfiles_network_carries_the_traffic(cluster, launch, hosts, options, used, unused):
    before = {name: cluster.hosts[1].counters(name)[0] for name in (used, unused)}
    workers = reports(cluster.run(0, *launch(hosts, *options, "--", sys.executable, "-c", REPORT)))
    assert [(worker["rank"], worker["total"]) for worker in workers] == [(0, 3), (1, 3)]
    sent = {name: cluster.hosts[1].counters(name)[0] - count for name, count in before.items()}
    assert sent[used] > 1 << 20 and sent[unused] < 1 << 14


def test_a_job_meets_at_a_shared_file_on_the_hostfiles_network(cluster, launch):
    # A temporary folder in the usual place would be refused.
    with tempfile.TemporaryDirectory(prefix=".gradwire-test-", dir=Path.home()) as shared:
        words = launch("fast1\nfast2", "-s", "1", "--", sys.executable, "-c", REPORT)
        workers = reports(cluster.run(0, *words, env={"GRADWIRE_RENDEZVOUS": f"file://{shared}/meet"}))
    assert [(worker["total"], worker["GRADWIRE_INTERFACE"]) for worker in workers] == [(3, "eth1")] * 2


def test_a_plain_torch_script_runs(cluster, launch):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(value)
print(value.item())
dist.destroy_process_group()
"""
    assert reports(cluster.run(0, *launch("node1\nnode2", "--", sys.executable, "-c", script))) == [3, 3]


def test_input_output_and_a_failure_cross_hosts(cluster, launch):
    script = "test $RANK = 0 || exec sleep 600; cat; echo the reason >&2; exit 7"
    lines = [f"line {number}" for number in range(50_000)]
    result = cluster.run(0, *launch("node1\nnode2", "--", "sh", "-c", script), input="\n".join(lines))
    assert result.returncode == 7
    assert result.stdout.splitlines() == [f"[worker 0] {line}" for line in lines]
    verdict = "gradwire: the job failed because worker 0 on node1 exited with status 7"
    assert result.stderr.splitlines()[-2:] == ["[worker 0] the reason", verdict]
    assert cluster.is_idle_within(5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_ends_the_job_on_every_host_and_nothing_else(cluster, launch, number):
    with (
        cluster.start(1, "sleep", "600") as bystander,
        contextlib.ExitStack() as cleanup,
    ):
        cleanup.callback(bystander.kill)
        with running(cluster, launch("node0\nnode1\nnode2"), 3, env={"GRADWIRE_TOKEN": "hush-hush"}) as launcher:
            assert not any(b"hush-hush" in line for line in command_lines(cluster.processes()).values())
            launcher.send_signal(number)
            assert cluster.is_idle_within(10, but=[bystander.pid]), command_lines(cluster.processes())
            assert launcher.wait() == -number
        assert bystander.poll() is None


def test_a_dropped_ssh_ends_the_job(cluster, launch):
    with running(cluster, launch("node1\nnode2"), 2) as launcher:
        [ssh] = [pid for pid, line in command_lines(cluster.processes(0)).items() if b"\0--\0node2\0" in line]
        os.kill(ssh, signal.SIGKILL)
        assert cluster.is_idle_within(10)
        assert launcher.wait() == 255
        assert "worker 1 on node2 lost its ssh connection" in launcher.stderr.read()


def test_a_host_that_is_cut_off_stops_by_itself(cluster, launch):
    port = ["ip", "-n", cluster.network.switch, "link", "set", "port0-1"]
    with running(cluster, launch("node1"), 1, env={"GRADWIRE_PEER_TIMEOUT": "3"}) as launcher:
        # Only sshd's own process is left to wait for the network.
        login = [pid for pid, line in command_lines(cluster.processes(1)).items() if line.startswith(b"sshd")]
        subprocess.run([*port, "down"], check=True)
        try:
            assert cluster.is_idle_within(15, but=login)
        finally:
            subprocess.run([*port, "up"], check=True)
        assert launcher.wait() == 255


@pytest.mark.parametrize(
    ("host", "options", "messages"),
    [
        ("node2 port=9", [], ["cannot reach node2 over ssh", "Connection refused"]),
        ("node2", ["--ssh-option", "UserKnownHostsFile=/dev/null"], ["Host key verification failed"]),
        ("node2", ["--remote-python", "/absent/python"], ["cannot start gradwire on node2", "--remote-python"]),
        ("node2", ["-x", "GRADWIRE_RENDEZVOUS=tcp://127.0.0.1:9"], ["tcp://127.0.0.1:9 is a loopback address"]),
    ],
    ids=["unreachable", "unknown key", "not installed", "loopback"],
)
def test_nothing_starts_unless_every_host_can(cluster, launch, tmp_path, host, options, messages):
    result = cluster.run(0, *launch(f"node0\n{host}", *options, "--", "touch", tmp_path / "started"))
    assert result.returncode == 1
    assert all(message in result.stderr for message in messages), result.stderr
    assert not (tmp_path / "started").exists()
    assert cluster.is_idle_within(5)


def test_a_missing_working_folder_names_the_host(cluster, launch, tmp_path):
    # The mount is seen by the launcher alone.
    script = 'mount -t tmpfs none "$0" && mkdir "$0/only-here" && cd "$0/only-here" && exec "$@"'
    (tmp_path / "disk").mkdir()
    result = cluster.run(0, "sh", "-c", script, tmp_path / "disk", *launch("node1", "--", "true"))
    assert result.returncode == 1
    assert "on node1: cannot enter the working folder" in result.stderr


RESTARTED = """
import os, socket, time, gradwire as gw, numpy as np
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if count == 0:
    raise SystemExit(3)
kv = gw.create("dist_sync", elastic=True)
while kv.allreduce(np.array([count]), "max")[0] < 2:
    if kv.rank == 1:
        os._exit(4)
    kv.send_barrier()
    time.sleep(0.05)
print(f'["{socket.gethostname()}", {count}]')
"""


def test_a_job_starts_again_and_a_worker_is_replaced_on_its_host(cluster, launch):
    words = launch("node1\nnode2", "-s", "1", "--max-restarts", "2", "--", sys.executable, "-c", RESTARTED)
    assert reports(cluster.run(0, *words)) == [["node1", 1], ["node2", 2]]
    assert cluster.is_idle_within(5)
