"""DeepSpeed's ZeRO on CPUs."""

import collections

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # Slow, and otherwise imported by each rank of each run.
import torch.distributed as dist
from recipe import ROWS, batch, flat, loss_of, report, sgd

# DeepSpeed would compile its shared-memory all-reduce at the start, though only inference calls that.
deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)


def zero(run, stage):
    run.setting("DeepSpeed", deepspeed=deepspeed)
    model = run.network()
    before = flat(model.parameters())
    # The default buckets take gigabytes, and stage 3 would leave parameters this small whole.
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 5000)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": 0.5,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model.parameters()), config=config)
    assert engine.zero_optimization_stage() == stage
    if run.resumes:
        engine.load_checkpoint(run.folder)
    for step in run.steps:
        engine.backward(loss_of(engine(batch(step, dist.get_rank()))))
        engine.step()
        if run.saves_after(step):
            engine.save_checkpoint(run.folder)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        after = flat(model.parameters())
    return report(before, after)


def deepspeed_zero1(run):
    return zero(run, 1)


def deepspeed_zero2(run):
    return zero(run, 2)


def deepspeed_zero3(run):
    return zero(run, 3)
