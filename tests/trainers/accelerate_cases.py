"""Hugging Face Accelerate. The test starts these with `accelerate launch`."""

import functools

import pytest
import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs, PartialState
from recipe import ROWS, SAVED_STEPS, STEPS, batch, flat, loss_of, report, sgd

import gradwire


def make_accelerator(run, **options):
    make = functools.partial(Accelerator, **options)
    return run.setting("Accelerate", Accelerator=make, InitProcessGroupKwargs=InitProcessGroupKwargs)


def accelerate_launch(run):
    accelerator = make_accelerator(run)
    assert (accelerator.distributed_type, accelerator.num_processes) == (DistributedType.MULTI_CPU, 2)
    model, rows = run.network(), torch.cat([batch(step, rank) for step in range(STEPS) for rank in (0, 1)])
    before = flat(model.parameters())
    loader = torch.utils.data.DataLoader(rows, batch_size=ROWS)
    model, optimizer, loader = accelerator.prepare(model, sgd(model.parameters()), loader)
    if run.resumes:
        accelerator.load_state(run.folder / "checkpoint")
        loader = accelerator.skip_first_batches(loader, SAVED_STEPS)
    for step, inputs in zip(run.steps, loader, strict=True):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model(inputs)))
        optimizer.step()
        assert accelerator.gather_for_metrics(inputs).equal(torch.cat([batch(step, 0), batch(step, 1)]))
        if run.saves_after(step):
            accelerator.save_state(run.folder / "checkpoint")
    return report(before, flat(model.parameters()))


def check_accelerate_refuses_an_earlier_gloo_group(run):
    PartialState(cpu=True)
    with pytest.raises(gradwire.ConfigError, match='would use a "gloo" process group'):
        make_accelerator(run, cpu=True)


def check_accelerate_keeps_its_default(run):
    import gradwire.accelerate  # noqa: F401

    Accelerator(cpu=True)
    assert torch.distributed.get_backend() == "gloo"
