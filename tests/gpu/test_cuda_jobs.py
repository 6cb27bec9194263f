"""A job of two processes that makes each kind of call on CUDA tensors. The same calls on the CPU give the answers."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices import open_device
from harness import wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire.torch as hvd

pytestmark = pytest.mark.gpu


def collectives(device):
    rank, results = dist.get_rank(), []

    def own():
        results.append((torch.arange(8.0) + 10 * rank).to(device))
        return results[-1]

    dist.all_reduce(own())
    dist.all_reduce(own().view(2, 4).T, dist.ReduceOp.MAX, async_op=True).get_future().wait()
    dist.broadcast(own(), 1)
    dist.reduce(own(), 0)
    dist.all_gather([own(), own()], own())
    dist.gather(own(), [own(), own()] if rank == 0 else None)
    dist.scatter(own(), [own(), own()] if rank == 0 else None)
    dist.reduce_scatter(own(), [own(), own()])
    dist.all_to_all_single(own(), own())
    exchange = [dist.P2POp(dist.isend, own(), 1 - rank), dist.P2POp(dist.irecv, own(), 1 - rank)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    sparse = own().to_sparse()
    dist.all_reduce(sparse)
    return [*results, sparse.to_dense()]


def calls_with_no_wait_between(device):
    value = torch.full([5000], dist.get_rank() + 1.0).to(device)
    for work in [dist.all_reduce(value, async_op=True) for _ in range(3)]:
        work.wait()
    assert_close(value.cpu(), torch.full([5000], 12.0))
    return [value]


def horovod_calls(device):
    value = (torch.arange(6.0) + hvd.rank()).to(device)
    return [
        hvd.allreduce(value, prescale_factor=2, postscale_factor=3),
        hvd.allreduce(value, compression=hvd.Compression.fp16),
        *hvd.grouped_allreduce([value, value[::2]], op=hvd.Sum),
        hvd.allgather(value[: 2 + hvd.rank()]),
        hvd.broadcast(value, 1),
        hvd.synchronize(hvd.sparse_allreduce_async(value.to_sparse(), "sparse", hvd.Sum)).to_dense(),
    ]


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).to(device)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, device):
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8).to(device)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def ddp(device, *hook):
    model = DistributedDataParallel(new_model(device), bucket_cap_mb=1e-4)
    if hook:
        model.register_comm_hook(*hook)
    return train(model, sgd(model), device)


def ddp_with_the_hook(device):
    return ddp(device, hvd.HookState(compression=hvd.Compression.fp16), hvd.allreduce_hook)


def ddp_with_a_codec(device):
    return ddp(device, hvd.CompressionState({"type": "onebit"}), hvd.compression_hook)


def distributed_optimizer(device):
    model = new_model(device)
    hvd.broadcast_parameters(model.state_dict(), 0)
    return train(model, hvd.DistributedOptimizer(sgd(model), model.named_parameters()), device)


def server_optimizer(device):
    model = new_model(device)
    return train(model, hvd.ServerOptimizer(sgd(model)), device)


def cross_barrier(device):
    model = new_model(device)
    optimizer = hvd.CrossBarrier(model, sgd(model), model.named_parameters())
    train(model, optimizer, device)
    return [model(torch.ones(1, 8).to(device))]


def diloco(device):
    model = new_model(device)
    optimizer = hvd.DiLoCo(sgd(model), period=2)
    parameters = train(model, optimizer, device)
    optimizer.finish()
    return parameters


CASES = [
    collectives,
    calls_with_no_wait_between,
    horovod_calls,
    ddp,
    ddp_with_the_hook,
    ddp_with_a_codec,
    distributed_optimizer,
    server_optimizer,
    cross_barrier,
    diloco,
]


def interrupt_a_backward_pass(device):
    """Autograd runs a CUDA pass on a thread of its own, which no signal handler does."""

    def exchange_and_press(group, bucket):
        future = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
        os.kill(os.getpid(), signal.SIGINT)
        return future.then(lambda done: done.value()[0])

    model = DistributedDataParallel(new_model(device), process_group=dist.new_group())
    model.register_comm_hook(model.process_group, exchange_and_press)
    loss = model(torch.ones(1, 8).to(device)).sum()
    if dist.get_rank() == 1:
        wait_until(Path("interrupted").exists, "Ctrl-C to end the other rank's backward pass", 60)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        with contextlib.suppress(RuntimeError):
            loss.backward()
        time.sleep(5)  # Python runs the handler soon after the pass has failed.
    Path("interrupted").touch()


def every_case():
    cuda = open_device()
    dist.init_process_group("gradwire")
    hvd.init()
    # First, so that no earlier call on the main thread has prepared for it.
    interrupt_a_backward_pass(cuda.device)
    for case in CASES:
        with torch.cuda.stream(torch.cuda.Stream()):
            found = [tensor.detach().cpu() for tensor in case(cuda.device)]
        assert_close(found, case("cpu"), atol=1e-3, rtol=1e-3, msg=lambda text, case=case: f"{case.__name__}: {text}")
        cuda.check()
    dist.destroy_process_group()


def test_cuda_gives_what_the_cpu_does_and_ctrl_c_ends_a_backward_pass(cuda, new_job):
    job = new_job()
    launcher = [sys.executable, "-m", "gradwire", "launch", "-n", "2", "--"]
    job.spawn("launcher", launcher + job.command(every_case), {})
    job.wait()
