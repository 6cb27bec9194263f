"""GRADWIRE_METRICS, scraped from real jobs and read with Prometheus's own parser."""

import contextlib
import http.client
import os
import re
import select
import socket
from pathlib import Path

import numpy as np
import pytest
from harness import wait_until
from prometheus_client.parser import text_string_to_metric_families

import gradwire as gw


def fetch(port, method="GET", path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    """Returns values(name, **labels), which lists those of the samples that match."""
    status, text = fetch(port)
    assert status == 200
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(sample.name, *sorted(sample.labels.items())) for sample in samples}) == len(samples)
    assert "secret_key" not in text
    return lambda name, **labels: [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


@contextlib.contextmanager
def held_ports(count):
    """Listeners on consecutive ports, below those that the system hands out."""
    for first in range(20000 + os.getpid() % 9000, 32000, count):
        with contextlib.ExitStack() as stack:
            try:
                held = [stack.enter_context(socket.create_server(("127.0.0.1", first + i))) for i in range(count)]
            except OSError:
                continue
            yield first, held
            return


def listening_sockets():
    """This process's listening TCP sockets, as /proc writes their addresses."""
    links = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(os.readlink(descriptor))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def five_rounds():
    with gw.create("dist_sync") as kv:
        value = np.ones(1000, np.float32)
        kv.init("secret_key", value)
        for _ in range(5):
            kv.pushpull("secret_key", value)
        kv.barrier()
        Path(f"sent{kv.rank}").write_text(str(kv.stats()["bytes_sent"]))
        if kv.rank == 1:
            wait_until(Path("go").exists, "the test")
        kv.allreduce(value[:1])
        return float(value[1])


def test_each_node_serves_its_own_port_and_a_taken_one_only_warns(new_job):
    with held_ports(4) as (port, held):
        for node in (0, 2, 3):
            held[node].close()
        job = new_job().start(five_rounds, servers=1, env={"GRADWIRE_METRICS": str(port)})
        wait_until((job.folder / "sent0").exists, "the rounds")
        wait_until(lambda: scrape(port)("gradwire_delay_seconds_total", late_rank="1") > [0.4], "a delay")
        worker, server, scheduler = scrape(port), scrape(port + 2), scrape(port + 3)
        (job.folder / "go").touch()
        job.wait()
    for kind, count in {"init": 1, "pushpull": 5, "barrier": 1, "allreduce": 1}.items():
        assert worker("gradwire_requests_total", kind=kind, role="worker", rank="0") == [count]
    assert worker("gradwire_pending_requests") == [1]
    assert worker("gradwire_wait_seconds_total") > [0.2]
    assert 0 <= worker("gradwire_sent_bytes_total")[0] - int((job.folder / "sent0").read_text()) < 1000
    assert server("gradwire_rounds_total", role="server", rank="0") == [5]
    assert server("gradwire_stored_bytes") == [4000]
    assert server("gradwire_received_bytes_total") > [11 * 4000]
    assert server("gradwire_lost_peers_total") == [0]
    assert scheduler("gradwire_info", role="scheduler") == [1]
    assert min(scheduler("go_goroutines") + scheduler("process_open_fds")) > 2
    assert job.result(1) == 32
    assert job.log("worker1").count("serves no metrics") == 1
    assert job.log("worker0") == ""


def two_stores_in_one_process():
    address = os.environ.pop("GRADWIRE_METRICS")
    with gw.create("local"):
        assert listening_sockets() == []
    os.environ["GRADWIRE_METRICS"] = address
    with gw.create("local") as first, gw.create("local"):
        first.init(0, np.ones(3))
        (listener,) = listening_sockets()
        assert listener.startswith("0100007F:")
        port = int(listener.split(":")[1], 16)
        with contextlib.ExitStack() as stack:
            silent = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(40)]
            # Clients are admitted in any order, so one of these could still push the scrape out of the 16 places.
            wait_until(lambda: len(select.select(silent, [], [], 0)[0]) >= len(silent) - 16, "the places to fill")
            assert sorted(scrape(port)("gradwire_stored_bytes")) == [0, 24]
            wait_until(lambda: scrape(port)("process_open_fds") < [len(silent) + 40], "silent clients to go")
        assert [fetch(port, "POST")[0], fetch(port, path="/other")[0], fetch(port, "HEAD")] == [405, 404, (200, "")]
        if (child := os.fork()) == 0:
            os._exit(len(listening_sockets()))
        assert os.waitpid(child, 0)[1] == 0
    wait_until(lambda: not listening_sockets(), "the endpoint to close")
    return port


def test_the_nodes_of_a_process_share_a_loopback_endpoint(new_job):
    job = new_job().start(two_stores_in_one_process, workers=1, env={"GRADWIRE_METRICS": ":0"}).wait()
    assert re.findall(r"url=http://127.0.0.1:(\d+)/metrics", job.log("worker0")) == [str(job.result(0))]


@pytest.mark.parametrize("text", ["on", "localhost", "70000", "-1", "http://localhost:9400", "a b:1"])
def test_a_malformed_address_is_refused(text, monkeypatch):
    monkeypatch.setenv("GRADWIRE_METRICS", text)
    with pytest.raises(gw.ConfigError, match=r"GRADWIRE_METRICS.*HOST:PORT"):
        gw.create("local")
