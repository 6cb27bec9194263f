"""The trainers that come with PyTorch."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from recipe import batch, flat, loss_of, report, sgd
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def whole_weights(model):
    return flat(weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters())


def zero_redundancy(run):
    run.setting("ZeroRedundancyOptimizer", dist=dist)
    model, path = nn.parallel.DistributedDataParallel(run.network()), run.folder / "checkpoint"
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    before = whole_weights(model)
    if run.resumes:
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for step in run.steps:
        optimizer.zero_grad()
        loss_of(model(batch(step, dist.get_rank()))).backward()
        optimizer.step()
        if run.saves_after(step):
            optimizer.consolidate_state_dict(to=0)
            if dist.get_rank() == 0:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return report(before, whole_weights(model))


def train_with_distributed_checkpoint(run, model, backward):
    optimizer, before, path = sgd(model.parameters()), whole_weights(model), run.folder / "checkpoint"

    def state():
        weights, optimizer_state = get_state_dict(model, optimizer)
        # The optimizer's groups of parameters differ between a pipeline's stages, so they are not saved.
        return {"weights": weights, "momenta": optimizer_state["state"]}, optimizer_state

    if run.resumes:
        saved, optimizer_state = state()
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=saved["weights"], optim_state_dict=optimizer_state)
    for step in run.steps:
        optimizer.zero_grad()
        backward(batch(step, 0))
        optimizer.step()
        if run.saves_after(step):
            dcp.save(state()[0], checkpoint_id=path)
    return report(before, whole_weights(model))


def pipelining(run):
    run.setting("pipelining", dist=dist)
    rank = dist.get_rank()
    # A slice keeps the layers' names, so the stages' differ.
    model = run.network()[:2] if rank == 0 else run.network()[2:]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=lambda outputs, _: loss_of(outputs))

    def backward(inputs):
        return schedule.step(inputs) if rank == 0 else schedule.step(target=inputs)

    return train_with_distributed_checkpoint(run, model, backward)


def dtensor(run):
    run.setting("DTensor", dist=dist)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(run.network(), init_device_mesh("cpu", (2,)), plan)
    assert model[0].weight.to_local().numel() * 2 == model[0].weight.numel()
    return train_with_distributed_checkpoint(run, model, lambda inputs: loss_of(model(inputs)).backward())
