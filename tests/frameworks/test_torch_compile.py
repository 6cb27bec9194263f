"""torch.compile around and inside DistributedDataParallel, against one process that compiles nothing."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire
import gradwire.torch as hvd

BACKEND = os.environ.get("COMPILE_BACKEND", "aot_eager")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).double()


def train(model, ranks, compile_step=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    run = compiled(step) if compile_step else step
    for number in range(3):
        run(torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(number)).double()[ranks].flatten(0, 1))
    return list(model.parameters())


def compiled(target):
    return torch.compile(target, backend=BACKEND)


def hooked():
    model = DistributedDataParallel(network())
    model.register_comm_hook(hvd.HookState(), hvd.allreduce_hook)
    return model


def record_traced_code():
    """Dynamo makes one translator for each function that it traces, whether as a frame or inlined."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator

    traced, original = set(), Translator.__init__

    def record(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        traced.add((self.f_code.co_filename, self.f_code.co_name))

    Translator.__init__ = record
    return traced


def calls(tensor):
    tensor = tensor + 1
    work = dist.all_reduce(tensor, async_op=True)
    work.get_future().wait()
    work.wait()
    dist.barrier()
    return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 1


def compile_every_way():
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group("gradwire", init_method=f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    assert "torch._dynamo" not in sys.modules

    traced, expected = record_traced_code(), train(network(), [0, 1])
    assert_close(train(compiled(DistributedDataParallel(network())), [rank]), expected)
    assert_close(train(DistributedDataParallel(compiled(network())), [rank]), expected)
    assert_close(train(compiled(hooked()), [rank]), expected)
    for model in (DistributedDataParallel(network()), hooked()):
        assert_close(train(model, [rank], compile_step=True), expected)
    assert compiled(calls)(torch.tensor([float(rank)])).tolist() == [7]

    assert (__file__, "calls") in traced
    assert not [place for place in traced if place[0].startswith(os.path.dirname(gradwire.__file__))]
    dist.destroy_process_group()


def test_compiled_training_matches_one_process_and_traces_none_of_our_code(run_workers):
    run_workers(compile_every_way)
