"""Every call of torch.distributed, against answers worked out locally. One job makes all the checks."""

import json
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.testing import assert_close

import gradwire as gw
from gradwire._binding import abi

Op = dist.ReduceOp
SIZE = 3
DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def drawn(*shape, dtype=torch.float32):
    """The same on every rank. Small whole numbers, so that every order of summing agrees."""
    real, imaginary = torch.randint(0, 5, (2, *shape), generator=torch.Generator().manual_seed(1))
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def finish(work):
    if work is not None:
        work.get_future().wait()
        assert work.is_completed()


def check_whatever_gloo_reduces(rank):
    gloo, compared = dist.new_group(backend="gloo"), 0
    for dtype in DTYPES:
        for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, Op.BAND, Op.BOR, Op.BXOR):
            try:
                expected = drawn(SIZE, 9, dtype=dtype)[rank]
                dist.all_reduce(expected, op, gloo)
            except (RuntimeError, ValueError):
                continue
            actual = drawn(SIZE, 9, dtype=dtype)[rank]
            dist.all_reduce(actual, op)
            if dtype == torch.bool:
                expected = expected.view(torch.uint8) != 0  # Gloo adds them as bytes.
            assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), (dtype, op)
            compared += 1
    assert compared > 40


def check_reductions(rank, shape, dtype, async_op):
    everyone = drawn(SIZE, SIZE, *shape, dtype=dtype)
    cases = [(Op.SUM, everyone.sum(0, dtype=dtype))]
    if dtype.is_floating_point:
        weights = torch.arange(1, SIZE + 1, dtype=dtype)
        weighted = torch.tensordot(weights, everyone, 1)
        cases += [(Op.AVG, everyone.mean(0)), (Op.MAX, everyone.amax(0))]
        cases += [(dist._make_nccl_premul_sum(factor), weighted) for factor in (rank + 1.0, weights[rank : rank + 1])]
    for op, expected in cases:
        mine = everyone[rank].clone()
        finish(dist.all_reduce(mine, op, async_op=async_op))
        assert_close(mine, expected)
        mine = everyone[rank].clone()
        finish(dist.reduce(mine, 1, op, async_op=async_op))
        assert_close(mine, expected if rank == 1 else everyone[rank])
        mine, listed, single = everyone[rank].clone(), *torch.empty(2, *shape, dtype=dtype)
        finish(dist.reduce_scatter(listed, list(mine), op, async_op=async_op))
        finish(reduce_scatter_single(single, mine, op, async_op=async_op))
        assert_close((listed, single, mine), (expected[rank], expected[rank], everyone[rank]))


def check_moves(rank, shape, dtype, async_op):
    everyone = drawn(SIZE, SIZE, *shape, dtype=dtype)
    mine = everyone[rank]
    gathered, scattered, listed, single = (torch.zeros_like(like) for like in (everyone, mine, mine, mine))
    finish(dist.gather(mine, list(gathered) if rank == 2 else None, 2, async_op=async_op))
    finish(dist.scatter(scattered, list(everyone) if rank == 1 else None, 1, async_op=async_op))
    finish(dist.all_to_all(list(listed), list(mine), async_op=async_op))
    finish(dist.all_to_all_single(single, mine, async_op=async_op))
    same(gathered, everyone if rank == 2 else torch.zeros_like(everyone))
    same((scattered, listed, single), (mine, everyone[:, rank], everyone[:, rank]))
    if hasattr(dist, "gather_single"):
        finish(dist.gather_single(mine, gathered if rank == 0 else None, 0, async_op=async_op))
        assert rank != 0 or torch.equal(gathered, everyone)


def check_uneven_parts(rank):
    def part(sender, receiver):
        return torch.full(((sender + 2 * receiver) % 4 * 20_000, 2), 10.0 * sender + receiver)

    inputs, expected = [part(rank, peer) for peer in range(SIZE)], [part(peer, rank) for peer in range(SIZE)]
    output = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(output, torch.cat(inputs), list(map(len, expected)), list(map(len, inputs)))
    same(output, torch.cat(expected))
    parts = [part(peer, 0) for peer in range(SIZE)]
    outputs = [torch.empty_like(tensor) for tensor in parts]
    dist.all_gather(outputs, parts[rank])
    same(outputs, parts)
    dist.reduce_scatter(outputs[rank], parts)
    same(outputs[rank], SIZE * parts[rank])


def check_views_and_overlap(rank):
    everyone = drawn(SIZE, SIZE, 4)
    columns = torch.empty(4, SIZE).T
    dist.all_to_all_single(columns, everyone[rank].T.contiguous().T)
    same(columns, everyone[:, rank])
    both = everyone[rank].clone()
    dist.all_to_all_single(both, both)
    same(both, everyone[:, rank])
    for slot in (rank, 0):
        both = everyone[rank].clone()
        reduce_scatter_single(both[slot], both)
        same(both[slot], everyone.sum(0)[rank])
        all_gather_single(both, both[slot])
        same(both, everyone.sum(0))


def check_coalesced(rank):
    tables = [drawn(SIZE, SIZE * count) for count in (1, 0, 30_000)]
    sums = [table.sum(0) for table in tables]
    mine = [table[rank].clone() for table in tables]
    finish(dist.all_reduce_coalesced(mine, async_op=False))
    same(mine, sums)
    by_rank = [[torch.empty_like(total) for total in sums] for _ in range(SIZE)]
    dist.all_gather_coalesced(by_rank, [table[rank] for table in tables], async_op=True).wait()
    same(by_rank, [[table[peer] for table in tables] for peer in range(SIZE)])
    for device in (None, torch.device("cpu")):
        shards = [torch.empty(len(total) // SIZE) for total in sums]
        with _coalescing_manager(device=device, async_ops=True) as batch:
            for shard, table in zip(shards, tables, strict=True):
                reduce_scatter_single(shard, table[rank])
        batch.wait()
        wholes = [torch.empty_like(total) for total in sums]
        with _coalescing_manager(device=device):
            for whole, shard in zip(wholes, shards, strict=True):
                all_gather_single(whole, shard)
        same(wholes, sums)


def check_functional(rank):
    """These reach the group from C++."""
    everyone, world = drawn(SIZE, SIZE, 2), dist.group.WORLD
    same(functional.all_reduce(everyone[rank], "avg", world) + 0, everyone.mean(0))
    same(functional.all_gather_tensor(everyone[rank], 0, world) + 0, everyone.flatten(0, 1))
    same(functional.reduce_scatter_tensor(everyone[rank], "sum", 0, world)[0] + 0, everyone.sum(0)[rank])
    same(functional.all_to_all_single(everyone[rank], None, None, world) + 0, everyone[:, rank])


def check_objects(rank):
    names = [{"rank": "x" * peer} for peer in range(SIZE)]
    gathered, scattered, received = [None] * SIZE, [None], [None]
    dist.gather_object(names[rank], gathered if rank == 1 else None, 1)
    dist.scatter_object_list(scattered, gathered if rank == 1 else None, 1)
    dist.broadcast_object_list(gathered, 1)
    assert (gathered, scattered) == (names, [names[rank]])
    if rank == 2:
        dist.send_object_list([names], 0)
    elif rank == 0:
        assert (dist.recv_object_list(received, 2), received) == (2, [names])


def check_messages(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    for count in (0, 3, 200_000):
        everyone, received = drawn(SIZE, count), torch.empty(count, 2)[:, 0]
        ring = [dist.P2POp(dist.isend, everyone[rank], after), dist.P2POp(dist.irecv, received, before)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        same(received, everyone[before])

    sends = [dist.isend(torch.tensor(value), after, tag=tag) for tag, value in ((1, 10), (2, 20), (1, 11))]
    value = torch.tensor(0)
    assert [(dist.recv(value, before, tag=tag), value.item())[1] for tag in (2, 1, 1)] == [20, 10, 11]
    for work in sends:
        work.wait()

    if rank == 1:
        assert sorted((dist.recv(value, tag=7), value.item()) for _ in range(2)) == [(0, 0), (2, 2)]
    else:
        dist.send(torch.tensor(rank), 1, tag=7)
    ends = dist.new_group([0, 2])
    if rank == 2:
        dist.send(value, 0, ends)
    elif rank == 0:
        assert dist.recv(value, group=ends) == 2


def check_traffic(rank):
    """A call that was made of a sum would move several times as much."""
    part = torch.ones(1 << 18)
    parts = [part.clone() for _ in range(SIZE)]
    at_root = parts if rank == 0 else None

    def sent():
        dist.barrier()
        stats = abi.library().gw_stats(dist.group.WORLD._customer.handle)
        dist.barrier()
        return json.loads(stats)["bytes_sent"]

    for name, call, needed in (
        ("broadcast", lambda: dist.broadcast(part, 0), SIZE - 1),
        ("gather", lambda: dist.gather(part, at_root, 0), SIZE - 1),
        ("scatter", lambda: dist.scatter(part, at_root, 0), SIZE - 1),
        ("reduce", lambda: dist.reduce(part, 0), SIZE - 1),
        ("all_reduce", lambda: dist.all_reduce(part), 2 * (SIZE - 1)),
        ("all_gather", lambda: dist.all_gather(parts, part), SIZE * (SIZE - 1)),
        ("reduce_scatter", lambda: dist.reduce_scatter(part, parts), SIZE * (SIZE - 1)),
        ("all_to_all", lambda: dist.all_to_all(parts, [part] * SIZE), SIZE * (SIZE - 1)),
        ("send", lambda: rank == 2 or (dist.send, dist.recv)[rank](part, 1 - rank), 1),
    ):
        start = sent()
        call()
        total = torch.tensor(sent() - start)
        dist.all_reduce(total)
        assert total.item() / part.nbytes == pytest.approx(needed, rel=0.02), name


def check_monitored_barrier(rank):
    group = dist.new_group()
    # Older releases of torch keep dist.monitored_barrier for Gloo.
    if torch.__version__ >= "2.16":
        dist.monitored_barrier(group)
    group.monitored_barrier(timedelta(seconds=60))
    if rank == 0:
        with pytest.raises(gw.TimeoutError, match=r"ranks 1, 2 .*failed to pass"):
            group.monitored_barrier(timedelta(seconds=0.2), wait_all_ranks=True)
    dist.barrier()
    with pytest.raises(gw.Error, match="ranks 1, 2"):
        group.monitored_barrier(timedelta(seconds=60))


def check_changed_timeouts(rank):
    brief = timedelta(seconds=0.2)
    by_option, by_setting = dist.new_group(), dist.new_group()
    lengthened = dist.new_group(timeout=timedelta(seconds=1))
    lengthened.set_timeout(timedelta(days=1))
    with pytest.raises(gw.ArgumentError, match="above 0"):
        lengthened.set_timeout(timedelta(0))
    if rank > 0:
        time.sleep(2)
    dist.barrier(lengthened)
    if rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = brief
        with pytest.raises(gw.TimeoutError, match=r"0\.2 s"):
            by_option.allreduce([torch.ones(1)], options).wait()
        by_setting.set_timeout(brief)
        with pytest.raises(RuntimeError, match="TimeoutError"):
            dist.all_reduce(torch.ones(1), group=by_setting, async_op=True).get_future().wait()
        Path("timed-out").touch()
    wait_until(Path("timed-out").exists, "rank 0")


def check_refusals(rank):
    tensor = torch.ones(4)
    for call, message in (
        (lambda: dist.all_to_all_single(tensor.clone(), tensor), "4 rows of its input evenly"),
        (lambda: dist.all_to_all_single(tensor.clone(), tensor, [1, 1, 1], [1, 1, 2]), "output as"),
        (lambda: reduce_scatter_single(torch.ones(1), tensor), "3 x 1"),
        (lambda: dist.reduce_scatter(tensor, [tensor]), "3 input tensors"),
        (lambda: dist.all_reduce(tensor.int(), dist._make_nccl_premul_sum(2.0)), "floats"),
        (lambda: dist.reduce(tensor.to(torch.complex64), 0, Op.MAX), "(?i)complex"),
        (lambda: dist.send(tensor.to_sparse(), (rank + 1) % SIZE), "sparse"),
        (lambda: dist.all_reduce_coalesced([tensor, tensor.to_sparse()]), "sparse"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    for mixed in ("cpu:gloo,cuda:gradwire", "cpu:gradwire,cuda:gloo") if torch.__version__ < "2.16" else ():
        with pytest.raises(gw.ConfigError, match=r'"gloo" with new_group\(backend="gradwire"\)') as refusal:
            dist.new_group(backend=mixed)
        dist.barrier()
        del refusal  # It held the Gloo half, to which other ranks may have been connecting.
    with pytest.raises(gw.MismatchError):
        dist.all_to_all_single(torch.ones(SIZE * (rank + 1)), torch.ones(SIZE))
    dist.all_reduce(tensor, group=dist.new_group(backend="cpu:gradwire,cuda:gradwire"))
    same(tensor, torch.full((4,), 3.0))


def every_call():
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gradwire")
    rank = dist.get_rank()
    for shape in ((), (0,), (5, 2), (70_001,)):
        for async_op in (False, True):
            for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
                check_reductions(rank, shape, dtype, async_op)
            for dtype in (torch.float64, torch.bool, torch.uint16, torch.complex128):
                check_moves(rank, shape, dtype, async_op)
    for check in (
        check_whatever_gloo_reduces,
        check_uneven_parts,
        check_views_and_overlap,
        check_coalesced,
        check_functional,
        check_objects,
        check_messages,
        check_traffic,
        check_monitored_barrier,
        check_changed_timeouts,
        check_refusals,
    ):
        check(rank)
    dist.barrier()
    dist.destroy_process_group()


def test_every_call(new_job):
    job = new_job()
    launch = [sys.executable, "-m", "gradwire", "launch", "-n", str(SIZE), "--"]
    job.spawn("launcher", launch + job.command(every_call))
    job.wait()


NO_IMPORT_LINE = """
import sys
import torch.distributed as dist
assert "gradwire" in dist.Backend.backend_list and "gradwire" not in sys.modules
dist.init_process_group("gradwire", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
dist.destroy_process_group()

import _gradwire_torch_backend
del dist.Backend  # As in a build of torch without torch.distributed.
_gradwire_torch_backend.autoload()
"""


def test_the_name_needs_no_import_and_costs_none(tmp_path):
    subprocess.run([sys.executable, "-c", NO_IMPORT_LINE], cwd=tmp_path, check=True)
