"""Hostfiles and the plans made from them. Nothing here starts a process or resolves a name."""

import socket
from pathlib import Path

import pytest

import gradwire as gw
from gradwire._cli import commands
from gradwire.launch import hostfile, network, numa, remote
from gradwire.launch.hostfile import Host

SAMPLES = Path(__file__).parents[1] / "hosts" / "hostfiles"


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(socket, "getaddrinfo")

    def run(options, **files):
        for name, text in files.items():
            Path(name).write_text(text)
        status = commands.main(["launch", "--dry-run", *options.split(), "--", "train"])
        printed = capsys.readouterr()
        assert bool(status) == bool(printed.err) != bool(printed.out)
        return printed.err or printed.out.splitlines()

    return run


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("same-*")), ids=lambda path: path.stem)
def test_every_dialect_gives_the_same_plan(dry_run, sample):
    assert dry_run(f"-H {sample}") == ["worker 0 alpha", "worker 1 alpha", "worker 2 alpha", "worker 3 beta"]


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("bad-*")), ids=lambda path: path.stem)
def test_a_bad_file_is_refused_with_its_line(dry_run, sample):
    assert f"{sample}, line {sample.stem.split('-')[1]}: " in dry_run(f"-H {sample}")


@pytest.mark.parametrize(
    ("line", "host", "slots"),
    [
        ("ada@10.0.0.1:2", Host("10.0.0.1", "ada"), 2),
        ("ada@lab.example@node-1.lab", Host("node-1.lab", "ada@lab.example"), 1),
        ("fd00::1:2", Host("fd00::1:2"), 1),
        ("ada@[FD00:0::1]:2", Host("fd00::1", "ada"), 2),
        ("fd00::1 slots=3", Host("fd00::1"), 3),
        ("node max-slots=4 username=ada port=22", Host("node", "ada", 22), 4),
    ],
)
def test_lines(tmp_path, line, host, slots):
    (tmp_path / "hosts").write_text(line)
    assert hostfile.read(str(tmp_path / "hosts")) == [host] * slots


@pytest.mark.parametrize(
    "line",
    [
        *[
            "-v",
            "ada@-v",
            "-v@node",
            "[-v]",
            "node user=-v",
            "@node",
            "ada@",
            "a;b",
            "a,b",
            "node[1-4]",
            "fe80::1%eth0",
        ],
        *["node:0", "node:", "node slots=-1", "node slots=1.5", "node slots=", "node:2 slots=2", "node 2", "a b"],
        *["node:2222", "node slots=9999999", "node slots=4 max_slots=2", "node slot=2", "node port=70000", "n\0o\0"],
    ],
)
def test_bad_lines(tmp_path, line):
    (tmp_path / "hosts").write_text(f"# first\ngood\n{line}\n")
    with pytest.raises(gw.ConfigError, match="line 3: "):
        hostfile.read(str(tmp_path / "hosts"))


def test_servers_and_the_scheduler_are_placed(dry_run, monkeypatch):
    workers = ["worker 0 a", "worker 1 a", "worker 2 b"]
    spare = dry_run("-n 3 -H hosts --server-hostfile spare", hosts="a:2\nb:2\nc", spare="s\nt")
    assert spare == ["scheduler 0 s", "server 0 s", "server 1 t", *workers]
    assert dry_run("-n 3 -s 3 -H hosts") == ["scheduler 0 a", "server 0 a", "server 1 b", "server 2 a", *workers]
    monkeypatch.setenv("GRADWIRE_RENDEZVOUS", "tcp://b:29400")
    assert dry_run("-n 3 -s 1 -H hosts --server-hostfile spare") == ["scheduler 0 b", "server 0 s", *workers]


def test_requests_that_cannot_be_met(dry_run):
    assert "-n 3 exceeds the 2 slot(s) of hosts" in dry_run("-n 3 -H hosts", hosts="a\nb")
    assert "lists no host" in dry_run("-H empty", empty="# nothing\n")
    assert "cannot read the hostfile 'absent'" in dry_run("-H absent")
    assert "-x NOT_SET_ANYWHERE names a variable that is not set" in dry_run("-H hosts -x NOT_SET_ANYWHERE")


@pytest.mark.parametrize(
    "address",
    [
        "tcp://127.0.1.1:9",
        "tcp://LocalHost:9",
        "tcp://[::1]:9",
        "tcp://0.0.0.0:9",
        "file:///tmp/a",
        "file:///dev/shm/a",
    ],
)
def test_a_rendezvous_for_one_host_is_refused_for_several(dry_run, monkeypatch, address):
    monkeypatch.setenv("GRADWIRE_RENDEZVOUS", address)
    for options in ("-H two", "-H one --server-hostfile other", "-n 1 --server-hostfile other"):
        message = dry_run(options, two="a\nb", one="a", other="b")
        assert address in message and "unset GRADWIRE_RENDEZVOUS" in message
    assert dry_run("-H one") == ["worker 0 a"]


def test_shared_folders_are_accepted_even_under_tmp(dry_run, tmp_path):
    assert len(dry_run("-H two -x GRADWIRE_RENDEZVOUS=file:///shared/job", two="a\nb")) == 2
    (tmp_path / "mounts").write_text("disk / ext4 rw 0 0\nfiler:/a /tmp/our\\040share nfs4 rw 0 0\n")
    assert not network.is_node_local("/tmp/our share/job/meet", tmp_path / "mounts")
    assert network.is_node_local("/tmp/our shares/meet", tmp_path / "mounts")


def test_workers_are_dealt_to_numa_nodes(tmp_path):
    for number, cpus in {0: "0-1,8", 1: "2-3", 2: "4-5", 3: "", 10: "6-7"}.items():
        (tmp_path / f"node{number}").mkdir()
        (tmp_path / f"node{number}" / "cpulist").write_text(cpus + "\n")

    def shares(workers, allowed=range(9)):
        return [numa.cpus_of(rank, workers, set(allowed), tmp_path) for rank in range(workers)]

    nodes = [{0, 1, 8}, {2, 3}, {4, 5}, {6, 7}]
    assert shares(4) == nodes
    assert shares(8) == [node for node in nodes for _ in range(2)]
    assert shares(2) == [{0, 1, 8, 2, 3}, {4, 5, 6, 7}]
    assert shares(1) == [set(range(9))]
    assert shares(2, allowed=[1, 7]) == [{1}, {7}]
    assert shares(2, allowed=[2, 3]) == [{2, 3}] * 2
    assert numa.cpus_of(1, 2, {0, 1}, tmp_path / "absent") == {0, 1}


def test_ssh_gets_a_name_as_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("GPU1\ngpu1\n")
    (tmp_path / "ssh").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    first, second = hostfile.read(str(tmp_path / "hosts"))
    assert first == second
    assert remote.Ssh().command(first, 30)[-2] == "GPU1"
