"""Splitting, the profiler, the flight recorder, DETAIL and starting under mpirun. One job makes all the checks."""

import contextlib
import json
import os
import pickle
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import wait_until

import gradwire as gw
import gradwire.torch

RANKS = 3
IS_RECENT = torch.__version__ >= "2.16"


def gathered(group):
    """The global ranks of a group's members, in its order."""
    parts = [torch.zeros(1, dtype=torch.int64) for _ in range(group.size())]
    group.allgather([parts], [torch.tensor([dist.get_rank()])]).wait()
    return torch.cat(parts).tolist()


def check_the_store(rank):
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from{rank}", str(rank))
    assert store.get(f"from{(rank + 1) % RANKS}") == b"%d" % ((rank + 1) % RANKS)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    # A store on every address would answer here too.
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", store.port))


def check_splits(rank, parent):
    group = dist.split_group(parent, [[2, 0], [1]], group_desc="halves")
    members = [1] if rank == 1 else [2, 0]
    assert gathered(group) == dist.get_process_group_ranks(group) == members
    assert (dist.get_rank(group), group.group_desc) == (members.index(rank), "halves")
    inner = dist.split_group(group, [[0]])
    if rank == 0:
        assert inner == dist.GroupMember.NON_GROUP_MEMBER
    dist.destroy_process_group(group)
    if rank != 0:
        assert gathered(inner) == [rank]


def check_subgroups(rank):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1]])
    assert gathered(group) == ([1] if rank == 1 else [0, 2])
    group, every = dist.new_subgroups(group_size=1)
    assert (gathered(group), len(every)) == ([rank], RANKS)


def make_every_call(rank):
    """Returns each call's title and the bytes that this rank gives it, or else takes from it."""
    one, many = torch.ones(2, 5), lambda: [torch.ones(2, 5) for _ in range(RANKS)]
    dist.all_reduce(one)
    dist.all_reduce(one, async_op=True).wait()
    dist.broadcast(one, 1)
    dist.reduce(one, 1)
    dist.all_gather(many(), one)
    dist.group.WORLD._allgather_base(torch.cat(many()), one).wait()
    dist.gather(one, many() if rank == 0 else None)
    dist.scatter(one, many() if rank == 0 else None)
    dist.reduce_scatter(one, many())
    dist.all_to_all_single(torch.cat(many()), torch.cat(many()))
    dist.barrier()
    calls = [(title, 40) for title in ("all_reduce", "all_reduce", "broadcast", "reduce", "all_gather", "all_gather")]
    calls += [("gather", 40), ("scatter", 120 if rank == 0 else 40), ("reduce_scatter", 120), ("all_to_all", 120)]
    return [*calls, ("barrier", 0)]


def check_the_profiler(rank):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        expected = make_every_call(rank)
        sent = dist.isend(torch.ones(3), (rank + 1) % RANKS)
        dist.recv(torch.ones(3))
        sent.wait()
    profile.export_chrome_trace(f"trace{rank}.json")
    events = json.loads(Path(f"trace{rank}.json").read_text())["traceEvents"]
    ours = sorted((event for event in events if event["name"].startswith("gradwire:")), key=lambda event: event["ts"])
    calls = [(event["name"], event["args"]["bytes"]) for event in ours if event["name"] != "gradwire:wait"]
    assert calls == [(f"gradwire:{title}", size) for title, size in [*expected, ("send", 12), ("recv", 12)]]
    assert (ours[0]["args"]["Input Dims"], ours[2]["name"]) == ([[2, 5]], "gradwire:wait")


def dump_of(rank):
    path = Path(f"flight/rank_{rank}")
    return pickle.loads(path.read_bytes())["entries"] if path.exists() else []


def check_the_flight_recorder(rank):
    """Rank 2 stays out of a last all_reduce, in which rank 0 blocks."""
    titles = [f"c10d:{title}" for title, _ in make_every_call(rank)]
    if rank == 2:
        expected = [[(title, "completed") for title in titles] for _ in range(RANKS)]
        for waiting in expected[:2]:
            waiting.append(("c10d:all_reduce", "started"))
        states = lambda rank: [(entry["profiling_name"], entry["state"]) for entry in dump_of(rank)]  # noqa: E731
        wait_until(lambda: list(map(states, range(RANKS))) == expected, "dumps of the hang")
        assert check_the_flight_recorder.__name__ in [frame["name"] for frame in dump_of(0)[-1]["frames"]]
        if IS_RECENT:
            from torch.distributed.flight_recorder import fr_trace

            options = fr_trace.JobConfig().parse_args(["flight"])
            dumps, version = fr_trace.read_dir(options)
            *healthy, hung = fr_trace.build_db(dumps, options, version).collectives
            assert [call.pass_check for call in healthy] == [True] * len(titles)
            assert (hung.collective_name, hung.missing_ranks, hung.input_sizes) == ("c10d:all_reduce", {2}, [[7]])
    if work := dist.all_reduce(torch.ones(7), async_op=rank == 1):
        work.wait()


def check_detail(rank):
    make_every_call(rank)
    odd = torch.ones((3, 2) if rank == 1 else (2, 3))
    with pytest.raises(RuntimeError if dist.get_backend() != "gradwire" else gw.MismatchError) as caught:
        dist.gather(odd, [odd.clone() for _ in range(RANKS)] if rank == 0 else None)
    if dist.get_backend() == "gradwire":
        caught.match(r"ranks \[0, 2\] call gather\(torch.float32\[2, 3\]\); ranks \[1\] call .*\[3, 2\]")
        with pytest.raises(gw.MismatchError, match=r"ranks \[0\] call barrier\(\); ranks \[1, 2\] call all_reduce"):
            dist.barrier() if rank == 0 else dist.all_reduce(torch.ones(1))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    for _ in range(3):
        model(torch.full((1, 2), float(rank))).sum().backward()
    torch.testing.assert_close(model.module.weight.grad, torch.full((1, 2), 3.0))


@contextlib.contextmanager
def world(backend="gradwire"):
    dist.init_process_group(backend)
    yield dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()


def check_everything():
    with world() as rank:
        assert (rank, dist.get_world_size()) == (int(os.environ["OMPI_COMM_WORLD_RANK"]), RANKS)
        check_the_store(rank)
        check_subgroups(rank)
        check_the_profiler(rank)
        if IS_RECENT:
            check_splits(rank, None)
    if IS_RECENT:
        with world("cpu:gradwire,cuda:gloo"):
            check_splits(rank, None)
    os.environ["GRADWIRE_FLIGHT_RECORDER"] = "flight"
    with world():
        check_the_flight_recorder(rank)
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with world():
        check_detail(rank)
    if IS_RECENT:
        with world("cpu:gradwire,cuda:gloo"):
            check_detail(rank)


def test_a_job_with_only_mpiruns_variables(new_job, tmp_path):
    job = new_job()
    command = job.command(check_everything)
    shared = {"OMPI_COMM_WORLD_SIZE": str(RANKS), "PMIX_NAMESPACE": "test", "XDG_CACHE_HOME": str(tmp_path)}
    shared |= {"GRADWIRE_TOKEN": "a secret of this test alone", "GLOO_SOCKET_IFNAME": "lo"}
    for rank in range(RANKS):
        job.spawn(f"rank{rank}", command, shared | {"OMPI_COMM_WORLD_RANK": str(rank)})
    job.wait()


@pytest.mark.parametrize(
    ("backend", "keywords", "variables", "missing"),
    [
        ("gloo", {}, {}, "RANK"),
        ("gradwire", {}, {"MASTER_ADDR": "127.0.0.1"}, "RANK"),
        ("gradwire", {}, {"RANK": "0"}, "WORLD_SIZE"),
        ("gradwire", {"rank": 0, "world_size": 1}, {}, "MASTER_ADDR"),
        ("gradwire", {}, {"OMPI_COMM_WORLD_RANK": ""}, "RANK"),
    ],
)
def test_other_starts_are_left_to_torch(monkeypatch, backend, keywords, variables, missing):
    launched = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "MASTER_ADDR": ""}
    for name, value in (launched | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"environment variable {missing} expected"):
        dist.init_process_group(backend, **keywords)


def test_a_launchers_job_of_one_splits(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "1")
    with world():
        assert isinstance(dist.group.WORLD, gradwire.torch.ProcessGroupGradwire)
        group = dist.group.WORLD.split_group([0])
        assert gathered(group) == [0]
        group.shutdown()
        with pytest.raises(gw.ArgumentError, match="each rank of a split"):
            dist.group.WORLD.split_group([0, 1])
