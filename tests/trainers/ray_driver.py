"""Runs Ray Train's case on a Ray of its own, and leaves results as run_cases.py does."""

import functools
import pickle
import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from recipe import Run, batch, flat, loss_of, report, sgd


def train_once(run):
    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(run.network())
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    optimizer, before = sgd(model.parameters()), flat(model.parameters())
    if run.resumes:
        (reported,) = ray.train.get_all_reported_checkpoints()
        with reported.checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    for step in run.steps:
        optimizer.zero_grad()
        loss_of(model(batch(step, rank))).backward()
        optimizer.step()
        if run.saves_after(step):
            with tempfile.TemporaryDirectory() as folder:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "state"))
                ray.train.report({}, Checkpoint.from_directory(folder) if rank == 0 else None)
    result = report(before, flat(model.parameters()))
    (run.folder / f"{'resumed' if run.resumes else 'whole'}{rank}.pickle").write_bytes(pickle.dumps(result))


def train(config):
    """Both runs share their workers, since starting those is most of the time."""
    for resumes in (False, True):
        train_once(Run(config["backend"], config["folder"], resumes))


def main():
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    for backend in ("gradwire", "gloo"):
        folder = Path(f"ray_train-{backend}").absolute()
        folder.mkdir()
        make = functools.partial(
            TorchTrainer,
            train_loop_config={"backend": backend, "folder": folder},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=str(folder)),
        )
        Run(backend, folder, False).setting("Ray Train", TorchTrainer=make, TorchConfig=TorchConfig, train=train).fit()
    ray.shutdown()


if __name__ == "__main__":
    main()
