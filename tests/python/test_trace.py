"""GRADWIRE_TRACE, read back as a viewer would read it."""

import collections
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from harness import job_settings, wait_until

import gradwire as gw

LATE_SECONDS = 0.3
STEPS = 3
Span = collections.namedtuple("Span", "node track name start end args parts")


def read(path):
    """The outermost spans in order of time, after checking that all have a named track and nest on it."""
    events = json.loads(path.read_text())
    nodes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans, latest = [], {}
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        thread, start, end = (event["pid"], event["tid"]), event["ts"], event["ts"] + event["dur"]
        node = re.sub(r" \(.*\)", "", nodes[event["pid"]])
        span = Span(node, tracks[thread], event["name"], start, end, event["args"], {})
        is_phase = span.name in ("queue", "send", "wait", "transfer")
        if start == end and not is_phase:
            spans.append(span)  # It may seem to lie within the next.
        elif is_phase or (thread in latest and start < latest[thread].end):
            assert latest[thread].start <= start <= end <= latest[thread].end
            latest[thread].parts[span.name] = span
        else:
            spans.append(span)
            latest[thread] = span
    return spans


def only_trace(folder):
    (path,) = folder.iterdir()
    return read(path)


def find(spans, name, **args):
    return [span for span in spans if span.name == name and args.items() <= span.args.items()]


def late(kv, folder, call):
    """Makes the call, rank 1 well after rank 0 has begun it."""
    if kv.rank == 0:
        handle = call()
        (folder / "begun").touch()
    else:
        wait_until((folder / "begun").exists, "rank 0")
        time.sleep(LATE_SECONDS)
        (folder / "begun").unlink()
        handle = call()
    handle.wait()
    kv.barrier()


def train():
    with gw.create("dist_sync") as kv:
        value = np.ones(1000, np.float32)
        kv.init(["w", "packed"], [value, np.ones(100_000, np.float32)])
        kv.init_table("table", 4)
        kv.set_optimizer(gw.optim.SGD(lr=0.1), keys=["w"])
        kv.set_gradient_compression({"type": "2bit", "threshold": 0.5}, keys=["packed"])
        for handle in [kv.pushpull_async("w", value.copy()) for _ in range(STEPS)]:
            handle.wait()
        late(kv, Path(), lambda: kv.pushpull_async("w", value))
        late(kv, Path(), lambda: kv.allreduce_async(np.ones(1 << 18, np.float32), name="large"))
        kv.pushpull("packed", np.ones(100_000, np.float32))
        kv.row_sparse_push("table", np.array([kv.rank, 7]), np.ones((2, 4), np.float32))
        kv.row_sparse_pull("table", np.array([7]))
        kv.send_barrier()


@pytest.mark.parametrize("servers", [0, 1])
def test_one_file_shows_a_job_in_causal_order(run_workers, tmp_path, servers):
    run_workers(train, servers=servers, env={"GRADWIRE_TRACE": str(tmp_path / "traces")})
    spans = only_trace(tmp_path / "traces")
    assert {span.node for span in spans} == {"rank 0", "rank 1", *["server 0"] * servers}
    for turn in range(STEPS + 1):
        calls = find(spans, "pushpull", key="w", round=turn, bytes=8000, group="store 0")
        (gathering,) = find(spans, "round", key="w", round=turn, bytes=8000)
        (update,) = find(spans, "update", key="w", round=turn, bytes=4000)
        assert sorted(call.node for call in calls) == ["rank 0", "rank 1"]
        assert min(call.parts["send"].start for call in calls) <= gathering.start
        for call in calls:
            queue, send, wait = (call.parts[name] for name in ("queue", "send", "wait"))
            assert (call.start, queue.end, send.end, wait.end) == (queue.start, send.start, wait.start, call.end)
            assert send.end <= gathering.end
            assert send.end <= update.start <= update.end <= wait.end

    assert gathering.args["last_rank"] == 1
    for early, slow in (calls, find(spans, 'allreduce "large"', bytes=1 << 20)):
        assert (early.node, slow.node) == ("rank 0", "rank 1")
        assert slow.start - early.start >= LATE_SECONDS * 1e6
        assert early.parts["wait"].start < slow.start <= early.parts["wait"].end
    assert "transfer" in early.parts

    workers, chunks = 2, 16
    assert len(find(spans, "encode", key="packed")) == workers * chunks
    assert sum("updates" in span.track for span in find(spans, "decode")) == workers * chunks
    assert sum(update.args["bytes"] for update in find(spans, "update rows", key="table")) == 3 * 16
    assert [len(find(spans, name)) for name in ("row_sparse_push", "row_sparse_pull", "send_barrier")] == [2, 2, 2]
    first, second = find(spans, "barrier")[:2]
    assert second.parts["wait"].start <= first.end


def lose_rank_one(folder):
    kv = gw.create("dist_sync")
    kv.init("w", np.ones(4))
    kv.pushpull("w", np.ones(4))
    if kv.rank == 0:
        waiting = kv.pushpull_async("w", np.ones(4))
        Path("begun").touch()
        waiting.wait()
    wait_until(Path("begun").exists, "rank 0")
    wait_until(lambda: "".join(map(Path.read_text, folder.glob("*.json"))).count('"name":"pushpull"') == 2, "a flush")
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_failed_job_leaves_its_timeline(new_job, tmp_path):
    folder = tmp_path / "traces"
    job = new_job().start(lose_rank_one, folder, env={"GRADWIRE_TRACE": str(folder)})
    job.wait(expect={"worker0": 1, "worker1": -signal.SIGKILL})
    spans = only_trace(folder)
    assert sorted(span.node for span in find(spans, "pushpull", round=0)) == ["rank 0", "rank 1"]
    (stuck,) = find(spans, "pushpull", round=1)
    assert "rank 1" in stuck.args["error"]


def replace_rank_one():
    with gw.create("dist_sync", elastic=True) as kv:
        kv.init("w", np.ones(4))
        if kv.membership()["replacement"]:
            Path("replaced").touch()
        elif kv.rank == 0:
            wait_until(lambda: kv.membership()["present"] == [0], "rank 1 to leave")
            Path("vacant").touch()
            wait_until(Path("replaced").exists, "its replacement")


def test_a_replacement_is_a_process_of_its_own(new_job, tmp_path):
    job = new_job()
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 2, 1).items()}
    settings["GRADWIRE_TRACE"] = str(tmp_path / "traces")
    job.start(replace_rank_one, servers=1, env=settings)
    wait_until((job.folder / "vacant").exists, "a vacancy")
    job.processes["worker1"].wait(60)
    job.spawn("replacement", job.command(replace_rank_one), settings | {"GRADWIRE_RANK": "1"})
    job.wait()
    inits = find(only_trace(tmp_path / "traces"), "init", key="w")
    assert sorted(span.node for span in inits) == ["rank 0", "rank 1", "rank 1, replacement 1"]


def test_threads_are_nodes_and_hosts_files_merge_as_documented(run_threads, monkeypatch, tmp_path):
    key = '"ph":"X"}\n\x1b[2J\\ü'

    def work(create):
        kv = create("dist_async")
        kv.init(key, np.ones(4))
        kv.push(key, np.ones(4))
        kv.push([], [])
        kv.barrier()

    monkeypatch.setenv("GRADWIRE_TRACE", str(tmp_path / "host0"))
    run_threads(work)
    spans = only_trace(tmp_path / "host0")
    for push in find(spans, "push", key=key):
        (update,) = find(spans, "update", key=key, last_rank=int(push.node[-1]))
        assert push.parts["wait"].start <= update.start <= update.end <= push.end
    assert len(find(spans, "push", key=key)) == 2

    # As if rank 1 had had a folder of its own, and each had been killed in the middle of a line.
    (path,) = (tmp_path / "host0").iterdir()
    lines = path.read_text().splitlines(keepends=True)
    for host in range(2):
        own = "".join(line for line in lines if f'"pid":{host + 1},' in line)
        (tmp_path / f"host{host}").mkdir(exist_ok=True)
        (tmp_path / f"host{host}" / path.name).write_text(f'[{own[1:]},{{"name":"\\"ph\\":\\"X\\"}}')
    manual = (Path(__file__).parents[2] / "docs" / "trace.md").read_text()
    command = re.search(r"^grep .*", manual, re.MULTILINE)[0].replace("gradwire-JOB.json", path.name)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert sorted(map(repr, read(tmp_path / "merged.json"))) == sorted(map(repr, spans))


def test_a_folder_that_cannot_be_written_is_refused(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADWIRE_TRACE", str(tmp_path / "file"))
    with pytest.raises(gw.ConfigError, match=r"GRADWIRE_TRACE=.*file.* is not a folder"):
        gw.create("local")
