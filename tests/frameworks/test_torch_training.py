"""Whole training recipes reach the same weights on gradwire as on Gloo. The workers never import gradwire.torch."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def run(new_job, workers, command):
    job = new_job()
    job.spawn(
        "torchrun", [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={workers}", "--no-python", *command(job)]
    )
    return job.wait()


def on_both_backends(*recipes):
    results = {}
    for backend in ("gloo", "gradwire"):
        store = dist.FileStore(f"store-{backend}", int(os.environ["WORLD_SIZE"]))
        dist.init_process_group(
            backend, store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
        )
        results[backend] = {recipe.__name__: recipe() for recipe in recipes}
        assert dist.get_backend() == backend
        dist.barrier()
        dist.destroy_process_group()
    assert_close(results["gradwire"], results["gloo"])


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def descend(model, optimizer, steps, rank=None, clip=None):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = network(), nn.Linear(3, 3).double(), nn.Linear(3, 3).double()

    def forward(self, inputs, rare):
        return self.rare(self.trunk(inputs)) if rare else self.trunk(inputs)


def unused_heads():
    model = DistributedDataParallel(Heads(), find_unused_parameters=True)
    optimizer = sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        model(batch(step), dist.get_rank() == 1 and step % 2 == 1).square().mean().backward()
        assert model.module.never.weight.grad is None
        assert (model.module.rare.weight.grad is not None) == (step % 2 == 1)
        optimizer.step()
    replicas = [None] * dist.get_world_size()
    dist.all_gather_object(replicas, model.state_dict())
    assert_close(replicas[0], replicas[1], rtol=0, atol=0)
    return model.state_dict()


def uneven_inputs():
    model = DistributedDataParallel(network(dist.get_rank()))
    with model.join():
        descend(model, sgd(model), range(2 + 3 * dist.get_rank()))
    return model.state_dict()


def accumulation():
    groups, exchanges = [range(4), range(4, 8), range(8, 10)], []
    model, alone = DistributedDataParallel(network()), network()

    def counted(state, bucket):
        exchanges.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, counted)
    optimizers = sgd(model), sgd(alone)
    for group in groups:
        for step in group:
            with contextlib.nullcontext() if step == group[-1] else model.no_sync():
                (model(batch(step)).square().mean() / len(group)).backward()
        everything = [batch(step, rank) for step in group for rank in range(dist.get_world_size())]
        alone(torch.cat(everything)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert len(exchanges) == len(groups)
    assert_close(model.module.state_dict(), alone.state_dict())
    return model.state_dict()


def scaling_and_clipping():
    model = DistributedDataParallel(network().float(), gradient_as_bucket_view=True)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(4):
        optimizer.zero_grad()
        overflow = torch.inf if (step, dist.get_rank()) == (1, 1) else 1
        scaler.scale(model(batch(step).float()).square().mean() * overflow).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512  # Every rank saw rank 1's overflow.
    return model.state_dict()


def ddp_recipes():
    on_both_backends(unused_heads, uneven_inputs, accumulation, scaling_and_clipping)


def test_ddp(new_job):
    run(new_job, 2, lambda job: job.command(ddp_recipes))


def sharded(mesh, model):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def whole(model):
    return {name: parameter.full_tensor() for name, parameter in model.state_dict().items()}


def flat_mesh():
    return init_device_mesh("cpu", (4,))


def hybrid_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def fully_sharded():
    results = []
    for mesh in (flat_mesh(), hybrid_mesh()):
        model, optimizer = sharded(mesh, network())
        descend(model, optimizer, range(3), clip=0.05)
        results.append(whole(model))
    assert_close(*results)
    return results


def beside_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model, optimizer = sharded(mesh["data"], parallel.parallelize_module(network()[:3], mesh["tensor"], plan))
    descend(model, optimizer, range(3), rank=mesh["data"].get_local_rank())
    return whole(model)


def checkpoints():
    """A run that resumes on another mesh ends where the unbroken one does."""

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))

    folders = [f"{dist.get_backend()}-{way}" for way in ("blocking", "background")]
    model, optimizer = sharded(flat_mesh(), network())
    descend(model, optimizer, range(2))
    dcp.save(state(model, optimizer), checkpoint_id=folders[0])
    saving = dcp.async_save(state(model, optimizer), checkpoint_id=folders[1], process_group=dist.new_group())
    descend(model, optimizer, range(2, 4))
    saving.result()
    for folder in folders:
        resumed, its_optimizer = sharded(hybrid_mesh(), network(seed=1))
        dcp.load(loaded := state(resumed, its_optimizer), checkpoint_id=folder)
        states.set_state_dict(
            resumed, its_optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        descend(resumed, its_optimizer, range(2, 4))
        assert_close(whole(resumed), whole(model))

    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, network(seed=2).state_dict() if dist.get_rank() == 0 else {}, options=options)
    assert_close(whole(model), dict(network(seed=2).state_dict()))
    return whole(resumed)


def fsdp_recipes():
    on_both_backends(fully_sharded, beside_tensor_parallelism, checkpoints)


def test_fsdp2_and_distributed_checkpoints(new_job):
    run(new_job, 4, lambda job: job.command(fsdp_recipes))


def accelerated():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network(dist.get_rank())
    loader = torch.utils.data.DataLoader(torch.cat([batch(step, 0) for step in range(9)])[:-1], batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    assert isinstance(model, DistributedDataParallel) and accelerator.num_processes == 2
    seen = []
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(inputs).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
        seen.append(accelerator.gather_for_metrics(inputs))
    assert len(torch.cat(seen)) == 35
    accelerator.wait_for_everyone()
    result = accelerator.get_state_dict(model), seen, accelerator.reduce(inputs, "mean")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return result


def accelerate_recipes():
    on_both_backends(accelerated)


def test_accelerate(new_job):
    pytest.importorskip("accelerate")
    run(new_job, 2, lambda job: job.command(accelerate_recipes))


def test_the_example_learns(new_job):
    job = run(new_job, 2, lambda job: [sys.executable, ROOT / "examples/ddp.py"])
    first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", job.log("torchrun")))
    assert last < first / 100
