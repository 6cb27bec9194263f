"""Hosts for tests: network namespaces on a private bridge, each with its own name and its own sshd.

Keys, known hosts, ssh's settings, /etc/hosts and the home folder are the test's own. The machine's are not used.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks import network

# `ip netns exec` gives each command a mount namespace, so these mounts are seen by that command alone.
ENTER = """#!/bin/sh -e
hostname {name}
mount --bind {folder}/{name}.hosts /etc/hosts
mount --bind {folder}/passwd /etc/passwd
exec "$@"
"""
SSHD_CONFIG = """HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
"""
SSH_CONFIG = """IdentityFile {folder}/user_key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile /dev/null
StrictHostKeyChecking yes
UpdateHostKeys no
KexAlgorithms curve25519-sha256
"""


def find_sshd():
    return shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


class Cluster:
    """Hosts node0, node1, ... on eth0. The same hosts are fast0, fast1, ... on eth1, which has IPv6 too.

    As on Debian, a host resolves its own name to 127.0.1.1. All hosts see the machine's files.
    `environment` has on its PATH an `ssh` (also `self.ssh`) that logs in to any of them.
    """

    def __init__(self, wires, folder):
        self.network, self.hosts, self.folder = wires, wires.hosts, folder
        self.names = [f"node{index}" for index in range(len(self.hosts))]
        self.addresses = [host.address for host in self.hosts]
        self.fast_addresses = wires.wire("eth1", 1)
        self.ipv6_addresses = [f"fd77::{index + 1}" for index in range(len(self.hosts))]
        for host, address in zip(self.hosts, self.ipv6_addresses, strict=True):
            subprocess.run(host.command("ip", "address", "add", f"{address}/64", "dev", "eth1", "nodad"), check=True)
        self.home, self.ssh = folder / "home", folder / "bin" / "ssh"
        self._daemons = []
        self._write_identities()
        self._write_ssh_files()

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "SSH_"))}
        return {**inherited, "HOME": str(self.home), "PATH": f"{self.ssh.parent}:{os.environ['PATH']}"}

    def command(self, index, *words):
        """The command that runs `words` on a host, as the same process."""
        enter = self.folder / f"{self.names[index]}.enter"
        return self.hosts[index].command("unshare", "--uts", str(enter), *map(str, words))

    def start(self, index, *words, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = {**self.environment, **(env or {})}
        return subprocess.Popen(self.command(index, *words), env=environment, **{**streams, **options})

    def run(self, index, *words, input=None, timeout=90, **options):
        with self.start(index, *words, stdin=subprocess.PIPE, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def processes(self, index=None):
        """The IDs of what runs on one host or on all, apart from the listening sshd."""
        hosts = self.hosts if index is None else [self.hosts[index]]
        listed = [subprocess.check_output(["ip", "netns", "pids", host.namespace]) for host in hosts]
        return sorted({int(pid) for pids in listed for pid in pids.split()} - {daemon.pid for daemon in self._daemons})

    def is_idle_within(self, seconds, but=()):
        return wait_until(lambda: set(self.processes()) <= set(but), seconds)

    def end_processes(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def start_sshd(self):
        # sshd insists on this folder.
        script = 'mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec "$@"'
        logs = [self.folder / f"{name}.log" for name in self.names]
        for index, log in enumerate(logs):
            log.touch()
            sshd = [find_sshd(), "-D", "-f", self.folder / "sshd_config", "-E", log]
            self._daemons.append(subprocess.Popen(self.command(index, "sh", "-c", script, "sh", *sshd)))
        for log in logs:
            assert wait_until(lambda log=log: "listening on ::" in log.read_text(), 30), log.read_text()

    def stop(self):
        self.end_processes()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def _write_identities(self):
        self.home.mkdir()
        replaced = ("root:", "sshd:")
        users = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith(replaced)]
        own = [f"root:*:0:0::{self.home}:/bin/sh", "sshd:*:65533:65534::/run/sshd:/usr/sbin/nologin"]
        (self.folder / "passwd").write_text("\n".join([*own, *users, ""]))
        for name in self.names:
            lines = ["127.0.0.1 localhost", f"127.0.1.1 {name}"]
            lines += [f"{at} {other}" for at, other in zip(self.addresses, self.names, strict=True) if other != name]
            lines += [f"{at} fast{index}" for index, at in enumerate(self.fast_addresses)]
            (self.folder / f"{name}.hosts").write_text("\n".join([*lines, ""]))
            write_script(self.folder / f"{name}.enter", ENTER.format(name=name, folder=shlex.quote(str(self.folder))))

    def _write_ssh_files(self):
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        (self.folder / "known_hosts").write_text("* " + (self.folder / "host_key.pub").read_text())
        (self.folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=self.folder))
        (self.folder / "ssh_config").write_text(SSH_CONFIG.format(folder=self.folder))
        self.ssh.parent.mkdir()
        ssh = shlex.join([shutil.which("ssh"), "-F", str(self.folder / "ssh_config")])
        write_script(self.ssh, f'#!/bin/sh\nexec {ssh} "$@"\n')


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    reason = network.unavailable() or (None if find_sshd() and shutil.which("ssh") else "needs OpenSSH's ssh and sshd")
    if reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with network.private_network(3) as wires:
        cluster = Cluster(wires, tmp_path_factory.mktemp("cluster"))
        try:
            cluster.start_sshd()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def cluster(running_cluster):
    """Three hosts with sshd. Whatever the test leaves running on them is killed."""
    yield running_cluster
    running_cluster.end_processes()
