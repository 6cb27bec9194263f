"""What a job shows to the private network between its hosts, read from one host's own interface."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import outer
import pytest
from harness import job_settings

import gradwire as gw
from gradwire._binding.survey import survey

KEY, LABEL = "a-key-name-that-is-easy-to-spot", "a-collective-that-is-easy-to-spot"
VALUE = np.float64(12345.6789012345)
ELEMENTS = 1 << 16
# It ends once its input has closed and nothing more arrives.
CAPTURE = """
import select, socket, sys
SO_RCVBUFFORCE, ETH_P_ALL = 33, 3
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap, open(sys.argv[1], "wb") as packets:
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    tap.bind(("eth0", ETH_P_ALL))
    print("listening", flush=True)
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        packets.write(tap.recv(1 << 20))
"""


def capture(cluster, folder, run):
    """Every packet to or from host 1 while `run` runs."""
    with cluster.start(1, sys.executable, "-c", CAPTURE, folder / "packets", stdin=subprocess.PIPE) as tap:
        assert tap.stdout.readline() == "listening\n", tap.stderr.read()
        run()
    assert tap.returncode == 0
    return (folder / "packets").read_bytes()


def exchange_and_survey():
    kv, value = gw.create("dist_sync"), np.full(ELEMENTS, VALUE)
    kv.init(KEY, value)
    sums = {*kv.pushpull(KEY, value.copy()), *kv.allreduce(value.copy(), name=LABEL), *kv.allreduce(value[:8])}
    seen, stats = survey(), kv.stats()
    kv.barrier()
    assert sums == {2 * VALUE} and "bytes_sent" in json.dumps(seen)
    return stats


def variables_for(job, encryption):
    settings = job_settings(job.folder, 2) | {"rendezvous": "tcp://node0:29400", "encryption": encryption}
    return {f"GRADWIRE_{name.upper()}": str(value) for name, value in settings.items()}


def start_on_two_hosts(cluster, job, function, variables):
    command = job.command(function)
    for rank in range(2):
        ranked = {"GRADWIRE_RANK" if "GRADWIRE_TOKEN" in variables else "RANK": str(rank)}
        job.spawn(f"worker{rank}", cluster.command(rank, *command), cluster.environment | variables | ranked)
    job.wait()


@pytest.mark.parametrize("encryption", ["", "off"], ids=["default", "off"])
def test_a_capture_shows_no_key_name_value_or_token(cluster, new_job, encryption):
    job = new_job()
    variables = variables_for(job, encryption)
    packets = capture(cluster, job.folder, lambda: start_on_two_hosts(cluster, job, exchange_and_survey, variables))
    assert len(packets) > 4 * ELEMENTS * VALUE.nbytes
    # With `off`, finding them shows that the search works.
    for data in (KEY.encode(), LABEL.encode(), VALUE.tobytes(), (2 * VALUE).tobytes()):
        assert (data in packets) == (encryption == "off"), data
    for control in (variables["GRADWIRE_TOKEN"], "bytes_sent", "node1"):
        assert control.encode() not in packets
    for rank in range(2):
        stats = job.result(rank)
        assert stats["links"][f"rank {1 - rank}"] == "tcp"
        assert stats["encrypted"] == dict.fromkeys(stats["links"], encryption != "off")


# Passes on the connections that a rule sends to it, and changes one bit of each, well inside the first chunk.
RELAY = """
import contextlib, socket, struct, threading
SO_ORIGINAL_DST, CHANGED = 80, 20001

def pump(source, sink, passed=0):
    with contextlib.suppress(OSError):
        while piece := bytearray(source.recv(1 << 16)):
            if passed <= CHANGED < passed + len(piece):
                piece[CHANGED - passed] ^= 0x40
            sink.sendall(piece)
            passed += len(piece)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)

listener = socket.create_server(("", 29401))
print("listening", flush=True)
while True:
    near = listener.accept()[0]
    port, address = struct.unpack("!2xH4s8x", near.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16))
    with contextlib.suppress(ConnectionError):
        far = socket.create_connection((socket.inet_ntoa(address), port))
        for ends in ((near, far), (far, near)):
            threading.Thread(target=pump, args=ends).start()
"""
TO_THE_RELAY = """table ip relay {
    chain arriving { type nat hook prerouting priority -100; tcp dport != { 22, 29400 } redirect to :29401; }
}"""


@pytest.fixture
def relayed(cluster):
    """The data connections between hosts 0 and 1 pass a relay on the host that is dialed."""
    outer.program("nft")
    with contextlib.ExitStack() as undo:
        for host in (0, 1):
            relay = undo.enter_context(cluster.start(host, sys.executable, "-c", RELAY))
            undo.callback(relay.kill)
            assert relay.stdout.readline() == "listening\n", relay.stderr.read()
            subprocess.run(cluster.command(host, "nft", TO_THE_RELAY), check=True)
            undo.callback(subprocess.run, cluster.command(host, "nft", "delete table ip relay"), check=True)
        yield cluster


def sum_or_fail():
    try:
        return set(gw.create("dist_sync").allreduce(np.full(ELEMENTS, VALUE)))
    except gw.PeerLostError as error:
        return str(error)


@pytest.mark.parametrize("encryption", ["", "off"], ids=["default", "off"])
def test_a_changed_byte_is_an_error_and_never_a_wrong_sum(relayed, new_job, encryption):
    job = new_job()
    start_on_two_hosts(relayed, job, sum_or_fail, variables_for(job, encryption))
    outcomes = [job.result(rank) for rank in range(2)]
    if encryption == "off":  # This shows that the relay hits the data.
        assert all(len(sums) > 1 and 2 * VALUE in sums for sums in outcomes)
    else:
        assert all(isinstance(error, str) for error in outcomes) and "altered on its way" in " ".join(outcomes)


def train_with_torch():
    import torch
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401

    dist.init_process_group("gradwire")
    total = torch.full([ELEMENTS], VALUE, dtype=torch.float64)
    dist.all_reduce(total)
    assert total.unique().tolist() == [2 * VALUE]
    tokens = [json.loads(record.read_text())["token"] for record in Path("gradwire").glob("jobs/*/*.json")]
    dist.barrier()
    dist.destroy_process_group()
    return tokens


def test_a_token_that_passes_through_torchs_store_is_hidden(cluster, new_job):
    job = new_job()
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": cluster.addresses[0], "MASTER_PORT": "29500"}
    variables["XDG_CACHE_HOME"] = str(job.folder)
    packets = capture(cluster, job.folder, lambda: start_on_two_hosts(cluster, job, train_with_torch, variables))
    (token,) = job.result(0)
    assert b"gradwire/invitation" in packets
    assert token.encode() not in packets and VALUE.tobytes() not in packets


LAUNCHED = f"""
import numpy as np, gradwire as gw
kv = gw.create("dist_sync")
kv.init("{KEY}", np.zeros({ELEMENTS}))
print("{LABEL}", kv.pushpull("{KEY}", np.full({ELEMENTS}, {VALUE}))[0])
"""


def test_the_launcher_and_its_servers_show_nothing_either(cluster, tmp_path):
    (tmp_path / "hosts").write_text("node0\nnode1\n")
    token = "a-token-that-is-easy-to-spot"

    def launch():
        command = [sys.executable, "-m", "gradwire", "launch", "-H", tmp_path / "hosts", "-s", "2", "--"]
        result = cluster.run(0, *command, sys.executable, "-c", LAUNCHED, env={"GRADWIRE_TOKEN": token})
        assert result.stdout.count(f"{LABEL} {2 * VALUE}") == 2, result.stderr

    packets = capture(cluster, tmp_path, launch)
    assert len(packets) > 2 * ELEMENTS * VALUE.nbytes
    for data in (token.encode(), KEY.encode(), LABEL.encode(), VALUE.tobytes(), (2 * VALUE).tobytes()):
        assert data not in packets
