"""Clients that are no part of the job. They connect only to sockets that the test's own processes listen on."""

import contextlib
import functools
import hmac
import os
import pickle
import random
import re
import socket
import ssl
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from harness import wait_until
from roster import Roster, announce, await_job, free_address, sum_ranks

import gradwire as gw

HELLO_BYTES = 28
# A listener's hello, TLS's first message, and an alert.
MOST_ANSWER_BYTES = 400
ED25519_KEY_PREFIX = bytes.fromhex("302e020100300506032b657004220420")

one_server_or_none = pytest.mark.parametrize("servers", [0, 1], ids=["embedded", "dedicated"])


def listeners(process):
    """The family and address of each socket that a process listens on."""
    owned = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            owned.add(os.readlink(descriptor))

    def rows(table, inode_column):
        path = Path(f"/proc/{process.pid}/net/{table}")
        lines = path.read_text().splitlines()[1:] if path.exists() else []
        return [row for row in map(str.split, lines) if f"socket:[{row[inode_column]}]" in owned]

    for row in rows("tcp", 9) + rows("tcp6", 9):
        if row[3] == "0A":
            host, port = row[1].split(":")
            assert host == "0100007F", "a job on one host listens on loopback only"
            yield socket.AF_INET, ("127.0.0.1", int(port, 16))
    for row in rows("unix", 6):
        if int(row[3], 16):
            yield socket.AF_UNIX, "\0" + row[7].removeprefix("@")


def connect(family, address):
    client = socket.socket(family)
    client.settimeout(20)
    client.connect(address)
    return client


def peak_bytes(process):
    return int(re.search(r"Vm(?:HWM|RSS):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


def hello():
    return b"GRADWIRE" + struct.pack("<I", gw.build_info()["protocol"]) + bytes(16)


def answer_to(payload, listener):
    """All that the listener says before it hangs up."""
    answer = b""
    with connect(*listener) as client, contextlib.suppress(ConnectionError):
        client.sendall(payload)
        while part := client.recv(4096):
            answer += part
    return answer


@functools.cache
def identity(token, job_id):
    """A job's key, derived with HKDF and used by OpenSSL, which share no code with the library."""
    seed = hmac.digest(hmac.digest(job_id, token.encode(), "sha256"), b"gradwire identity\x01", "sha256")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as folder:
        key, certificate = Path(folder, "key"), Path(folder, "certificate")
        key.write_text(ssl.DER_cert_to_PEM_cert(ED25519_KEY_PREFIX + seed).replace("CERTIFICATE", "PRIVATE KEY"))
        subprocess.run(["openssl", "req", "-x509", "-subj", "/CN=test", "-key", key, "-out", certificate], check=True)
        context.load_cert_chain(certificate, key)
    return context


def admits(token, listener):
    with connect(*listener) as client:
        client.sendall(hello())
        job_id = client.recv(HELLO_BYTES, socket.MSG_WAITALL)[-16:]
        try:
            with identity(token, job_id).wrap_socket(client, server_side=True) as secured:
                return secured.version() == "TLSv1.3"
        except (ssl.SSLError, ConnectionError):
            return False


class Trap:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def train_until_told():
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(1000))
    step, stop = 0, False
    while not stop:
        step += 1
        assert set(kv.pushpull("k", np.full(1000, float(step)))) == {2 * step}
        announce(f"training{kv.rank}")
        stop = kv.allreduce(np.array(int(Path("stop").exists())))
    return step


@one_server_or_none
def test_junk_and_wrong_tokens_are_refused_on_every_port(new_job, servers):
    job = new_job().start(train_until_told, servers=servers, env={"GRADWIRE_TOKEN": "this job's token"})
    await_job(job, "training0", "training1")
    huge = b"\xff" * 8 + bytes(1 << 20)
    payloads = [random.Random(0).randbytes(4096), pickle.dumps(Trap(job.folder / "unpickled")), huge, hello() + huge]
    ports = 0
    for process in job.processes.values():
        before = peak_bytes(process)
        for listener in listeners(process):
            ports += 1
            for payload in payloads:
                assert len(answer_to(payload, listener)) <= MOST_ANSWER_BYTES
            assert [admits(token, listener) for token in ("", "another job's token")] == [False, False]
            assert admits("this job's token", listener), "the refusals above prove nothing"
        assert peak_bytes(process) - before < 32 << 20
    assert ports == 1 + 2 * (2 + servers)
    announce("stop", job.folder)
    assert job.wait().result(0) == job.result(1)
    assert not (job.folder / "unpickled").exists()


@one_server_or_none
def test_a_client_without_the_token_takes_no_rank(new_job, tmp_path, monkeypatch, servers):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))  # A client with no token makes a per-user one.
    job = new_job()
    roster = Roster(job, sum_ranks, servers=servers, rendezvous=free_address(), log="debug").start_dedicated()
    roster.start("worker", 0)
    wait_until(lambda: "awaiting" in job.log("worker0"), "rank 0 to wait")
    strangers = {"tokenless": None, "foreign": "another job's token"}
    for process in [roster.start("worker", 1, name=name, token=token) for name, token in strangers.items()]:
        process.wait()
    roster.start("worker", 1)
    assert job.wait(expect=dict.fromkeys(strangers, 1)).result(1) == {1}
    for name in strangers:
        assert re.search("AuthError.*GRADWIRE_TOKEN", job.log(name))
    for name in job.processes:
        assert roster.settings["token"] not in job.log(name)
