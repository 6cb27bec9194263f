"""`gradwire doctor -H`, over real sshd."""

import re
import subprocess
import sys

import pytest


@pytest.fixture
def doctor(cluster, tmp_path):
    def run(hosts, *options, **variables):
        (tmp_path / "hosts").write_text(hosts)
        command = [sys.executable, "-m", "gradwire", "doctor", "-H", tmp_path / "hosts", *options]
        result = cluster.run(0, *command, env=variables)
        problems = [line for line in result.stdout.splitlines() if line.startswith("PROBLEM")]
        assert result.returncode == bool(problems), result.stderr
        return "\n".join(problems) or result.stdout

    return run


def test_healthy_hosts(doctor):
    printed = doctor("fast1 slots=8\nfast2")
    assert "fast1: eth1 (10.77.1.2) | fast2: eth1 (10.77.1.3)" in printed
    assert "node1: shm to 1 peer(s), tcp to 1 peer(s)" in printed
    assert re.search(r"node2: encrypted: tcp to \d peer\(s\)\n", printed)
    assert re.search(r"node1: (encrypted: tcp to 1 peer\(s\); )?not encrypted, within this host: shm", printed)
    assert "3 workers formed a job" in printed


def test_every_problem_is_listed_at_once(doctor):
    unreachable, interface = doctor("node1\nnode2 port=9", GRADWIRE_INTERFACE="ib0").splitlines()
    assert "cannot reach node2 over ssh" in unreachable
    assert "node1" in interface and "eth0 (10.77.0.2), eth1 (10.77.1.2)" in interface


def test_hosts_that_only_the_launcher_can_reach(cluster, doctor):
    route = cluster.hosts[2].command("ip", "route")
    subprocess.run([*route, "add", "prohibit", cluster.addresses[1]], check=True)
    try:
        assert "a trial job failed" in doctor("node1\nnode2", GRADWIRE_TIMEOUT="2")
    finally:
        subprocess.run([*route, "delete", "prohibit", cluster.addresses[1]], check=True)


def test_a_host_with_another_version(doctor, tmp_path):
    older = "import gradwire as gw; info = gw.build_info(); gw.build_info = lambda: {**info, 'version': '0.0.1'}"
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{older}; from gradwire.launch import agent; agent.main()"')
    python.chmod(0o755)
    assert "node1: gradwire 0.0.1" in doctor("node0\nnode1", "--remote-python", python)
