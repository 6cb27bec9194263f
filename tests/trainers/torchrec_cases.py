"""TorchRec, which runs on the older PyTorch."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from recipe import ROWS, WIDTH, flat, loss_of, report
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

TABLE_ROWS = 40
SHARDINGS = {
    "by_table": sharding_plan.table_wise(rank=1),
    "by_row": sharding_plan.row_wise(),
    "by_column": sharding_plan.column_wise(ranks=[0, 1]),
}


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"num_embeddings": TABLE_ROWS, "embedding_dim": WIDTH}
        tables = [torchrec.EmbeddingBagConfig(name=name, feature_names=[name], **sizes) for name in SHARDINGS]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.top = torch.nn.Linear(len(tables) * WIDTH, 1)

    def forward(self, features):
        return self.top(self.bags(features).values())


def features(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    lengths = torch.randint(4, (len(SHARDINGS) * ROWS,), generator=generator)
    ids = torch.randint(TABLE_ROWS, (int(lengths.sum()),), generator=generator)
    return torchrec.KeyedJaggedTensor.from_lengths_sync(list(SHARDINGS), ids, lengths)


def weights(model):
    """Only rank 0 gets the tables."""

    def whole(value):
        if not isinstance(value, ShardedTensor):
            return value
        table = torch.zeros(value.size(), device=value.device)
        value.gather(0, table if dist.get_rank() == 0 else None)
        return table

    return flat(whole(value) for value in model.state_dict().values())


def distributed_model_parallel(run):
    run.setting("TorchRec", dist=dist)
    # TorchRec takes a group of that name for a fake, and skips some all-to-alls.
    assert dist.group.WORLD._get_backend_name() != "custom"
    run.seed()
    model = Recommender()
    _apply_optimizer_in_backward(RowWiseAdagrad, model.bags.parameters(), {"lr": 0.05})
    plan = sharding_plan.construct_module_sharding_plan(model.bags, SHARDINGS, device_type="cpu")
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan({"bags": plan}))
    optimizer = torch.optim.SGD([weight for _, weight in in_backward_optimizer_filter(model.named_parameters())], 0.1)
    before, path = weights(model), run.folder / "checkpoint"

    def state():
        return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}

    if run.resumes:
        dcp.load(saved := state(), checkpoint_id=path)
        model.load_state_dict(saved["model"])
        model.fused_optimizer.load_state_dict(saved["optimizer"])
    for step in run.steps:
        optimizer.zero_grad()
        loss_of(model(features(step, dist.get_rank()))).backward()
        optimizer.step()
        if run.saves_after(step):
            dcp.save(state(), checkpoint_id=path)
    return report(before, weights(model))
