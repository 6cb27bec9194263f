"""Hugging Face's Trainer."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import PartialState
from recipe import SAVED_STEPS, STEPS, flat, report, sgd
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

import gradwire


def make_arguments(run, **options):
    make = functools.partial(TrainingArguments, output_dir=str(run.folder), report_to="none", **options)
    return run.setting("Hugging Face Trainer", TrainingArguments=make)


def trainer(run):
    options = {"max_steps": STEPS, "save_steps": SAVED_STEPS, "per_device_train_batch_size": 2, "disable_tqdm": True}
    arguments = make_arguments(run, use_cpu=True, gradient_accumulation_steps=2, **options)
    run.seed()
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    before = flat(model.parameters())
    texts = torch.randint(50, (64, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": text, "labels": text} for text in texts]
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(sgd(model.parameters()), None))
    trainer.train(resume_from_checkpoint=str(run.folder / f"checkpoint-{SAVED_STEPS}") if run.resumes else None)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert len(trainer.predict(rows[:7]).label_ids) == 7
    return report(before, flat(model.parameters()))


def check_trainer_takes_the_name_on_its_command_line(run):
    import gradwire.transformers  # noqa: F401

    HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(["--ddp_backend", "gradwire", "--use_cpu"])
    assert dist.get_backend() == "gradwire"


def check_trainer_refuses_to_train_each_rank_alone(run):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(gradwire.ConfigError, match=r"each of the 2 ranks would train alone.*use_cpu=True"):
        make_arguments(run)


def check_trainer_refuses_a_configured_state_on_gloo(run):
    PartialState(cpu=True)
    with pytest.raises(gradwire.ConfigError, match='would use a "gloo" process group'):
        make_arguments(run, use_cpu=True, accelerator_config={"use_configured_state": True})
