"""Lightning's strategies."""

import functools

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from recipe import SAVED_STEPS, STEPS, batch, flat, loss_of, report, sgd
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch_cases import whole_weights


class Module(lightning.LightningModule):
    """An epoch is one step, since Lightning resumes a loader only between epochs."""

    def __init__(self, run):
        super().__init__()
        self.network = run.network()

    def training_step(self, _):
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)
        return loss_of(self.network(batch(self.current_epoch, self.global_rank)))

    def configure_optimizers(self):
        return sgd(self.parameters())

    def on_train_end(self):
        self.final_weights = whole_weights(self)


def fit(run, module, strategy):
    before = flat(module.parameters())
    saving = ModelCheckpoint(run.folder, "{step}", save_top_k=-1, every_n_epochs=SAVED_STEPS)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=STEPS, callbacks=[saving], **quiet
    )
    path = run.folder / f"step={SAVED_STEPS}.ckpt" if run.resumes else None
    trainer.fit(module, torch.utils.data.DataLoader([0, 1]), ckpt_path=path)
    assert trainer.callback_metrics["rank"] == 0.5
    return report(before, module.final_weights)


def lightning_ddp(run):
    return fit(run, Module(run), run.setting("Lightning, DDP", DDPStrategy=DDPStrategy))


class FSDPStrategyOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and gives FSDP a device only by its index."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


class ModuleInFSDP(Module):
    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.model):
            super().on_train_end()


def lightning_fsdp(run):
    make = functools.partial(FSDPStrategyOnCPU, state_dict_type="sharded")
    return fit(run, ModuleInFSDP(run), run.setting("Lightning, FSDP", FSDPStrategy=make))


class ModuleInFSDP2(Module):
    def configure_model(self):
        for part in (self.network[0], self.network[2], self.network):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def lightning_fsdp2(run):
    make = functools.partial(ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1)
    return fit(run, ModuleInFSDP2(run), run.setting("Lightning, FSDP2", ModelParallelStrategy=make))
