"""With default arguments, residuals follow their parameter and a GradScaler, and resume from a state_dict.

The right weights are those of the update rule in one process, with no scaler and no break.
"""

import copy
import gc
import io
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import wait_until
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_codec_rule import TOPK, WORKERS, Network, Rule, loss_of, sgd

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch import CompressionState, compression_hook, parallel

# Written by commit e297c61, after `Run(kind, Network()).train(range(3))` under a GradScaler with a scale of 1024.
FOLDERS = Path(__file__).parents[1] / "fixtures" / "residuals-v1"
KINDS = ("hook", "optimizer", "crossing", "wrapper")
OTHER_BUCKETS = {"bucket_cap_mb": 0.001, "find_unused_parameters": True}


class Run:
    """One way to compress, with a loop as its documentation has it."""

    def __init__(self, kind, network, codec=TOPK, optimizer=None, **options):
        self.network, self.model = network, network
        self.optimizer = optimizer or sgd(network.parameters())
        self.wraps_optimizer = kind in ("optimizer", "crossing")
        if kind == "hook":
            self.model, state = DistributedDataParallel(network, **options), CompressionState(codec)
            self.model.register_comm_hook(state, compression_hook)
            self.save, self.load = state.save, state.load
            return
        if kind == "wrapper":
            owner = self.model = parallel.DistributedDataParallel(network, compression=codec)
        elif kind == "optimizer":
            owner = hvd.DistributedOptimizer(self.optimizer, compression=codec, **options)
        else:
            owner = hvd.CrossBarrier(network, self.optimizer, compression=codec)
        self.save, self.load = owner.save_residuals, owner.load_residuals

    def train(self, steps, scaler=None, loss=loss_of):
        for step in steps:
            self.optimizer.zero_grad()
            own = loss(self.model, step, hvd.rank())
            if scaler is None:
                own.backward()
                self.optimizer.step()
                continue
            scaler.scale(own).backward()
            if self.wraps_optimizer:
                self.optimizer.synchronize()
                with self.optimizer.skip_synchronize():
                    scaler.step(self.optimizer)
            else:
                scaler.step(self.optimizer)
            scaler.update()
        return self

    def weights(self):
        return copy.deepcopy(self.network.state_dict())

    def copy_of_network(self):
        network = Network(1)
        network.load_state_dict(self.weights())
        return network


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def unbroken(steps):
    return Rule(Network()).train(steps)


def growing():
    return torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)


def check_a_scale_that_grows_and_falls():
    def loss(model, step, rank):
        """In step 99, one gradient of one rank overflows, and the rest are huge."""
        return loss_of(model, step, rank) * (1e6 if step == 99 else 1)

    def spoil(gradient):
        return gradient * torch.inf if gradient.abs().max() > 1e6 and hvd.rank() == 1 else gradient

    for kind, options in [
        *((kind, {}) for kind in KINDS),
        ("hook", {"static_graph": True}),
        ("optimizer", {"backward_passes_per_step": 2}),
    ]:
        scaler, network = growing(), Network()
        network.last.bias.register_hook(spoil)
        run = Run(kind, network, **options).train([0, 1, 2, 99], scaler, loss)
        assert scaler.get_scale() == 1024
        assert_close(run.train([3, 4, 5], scaler).weights(), unbroken(range(6)), msg=f"{kind} {options}")
        assert scaler.get_scale() == 2048


def check_momentum_and_thresholds_under_a_scaler():
    for kind in ("hook", "optimizer"):
        for codec in ({**TOPK, "momentum": 0.5}, {"type": "2bit", "threshold": 0.01}):
            scaled = Run(kind, Network(), codec).train(range(5), growing())
            assert_close(scaled.weights(), Run(kind, Network(), codec).train(range(5)).weights(), rtol=0, atol=0)


def check_fp16_keeps_the_scale():
    run = Run("hook", nn.Linear(1, 1, bias=False), {"type": "fp16"})
    torch.amp.GradScaler("cpu").scale(run.model(torch.tensor([2.0**-30])).sum()).backward()
    assert run.network.weight.grad.item() == 2.0**-14


def check_each_ranks_state_dict():
    for kind in KINDS:
        first = Run(kind, Network()).train(range(3), growing())
        state = through_a_file(first.optimizer.state_dict())
        for loads_first in (False, True):
            network = first.copy_of_network()
            optimizer = sgd(network.parameters())
            if loads_first:
                optimizer.load_state_dict(copy.deepcopy(state))
            run = Run(kind, network, optimizer=optimizer, **(OTHER_BUCKETS if kind == "hook" else {}))
            if not loads_first:
                optimizer.load_state_dict(copy.deepcopy(state))
            optimizer.load_state_dict(optimizer.state_dict())
            assert_close(run.train(range(3, 6)).weights(), unbroken(range(6)), msg=kind)


def check_rank_0s_state_dict():
    """Rank 1's residuals are not in it, so they start again from zero. Rank 0's and the servers' count once."""
    rule = Rule(Network())
    rule.train(range(3))
    for name, _ in rule.model.named_parameters():
        del rule.senders[name, 1]
    want = rule.train(range(3, 6))
    for kind in KINDS:
        run = Run(kind, Network()).train(range(3))
        state, weights = through_a_file(run.optimizer.state_dict()) if hvd.rank() == 0 else None, run.weights()
        run.train([7])
        run.network.load_state_dict(weights)
        if kind == "optimizer":
            if hvd.rank() == 0:
                run.optimizer.load_state_dict(state)
            hvd.broadcast_optimizer_state(run.optimizer, 0)
        else:
            run.optimizer.load_state_dict(hvd.broadcast_object(state))
        assert_close(run.train(range(3, 6)).weights(), want, msg=kind)


def check_a_folder_with_rank_0s_state_dict():
    for kind in KINDS:
        first = Run(kind, Network()).train(range(3), growing())
        first.save(f"{kind} with a state_dict")
        run = Run(kind, first.copy_of_network(), **(OTHER_BUCKETS if kind == "hook" else {}))
        run.load(f"{kind} with a state_dict")
        run.optimizer.load_state_dict(hvd.broadcast_object(through_a_file(first.optimizer.state_dict())))
        assert_close(run.train(range(3, 6)).weights(), unbroken(range(6)), msg=kind)


def check_a_folder_under_other_buckets():
    first = Run("hook", Network()).train(range(3))
    first.save("other buckets")
    network, optimizer = copy.deepcopy((first.network, first.optimizer))
    run = Run("hook", network, optimizer=optimizer, **OTHER_BUCKETS)
    run.load("other buckets")
    gc.freeze()
    assert_close(run.train(range(3, 6)).weights(), unbroken(range(6)))
    gc.unfreeze()


def check_released_folders():
    for kind in ("hook", "optimizer"):
        (rule := Rule(Network())).train(range(3))
        run = Run(kind, rule.model, optimizer=rule.optimizer)
        run.load(FOLDERS / kind)
        run.train(range(3, 5), growing()).save(f"{kind} resumed")
        run.load(f"{kind} resumed")
        assert_close(run.train(range(5, 7)).weights(), unbroken(range(7)), msg=kind)


def check_residuals_that_match_no_parameter():
    def wider():
        return nn.Sequential(nn.Linear(16, 32), *(nn.Linear(32, 32) for _ in range(2)))

    first, network = Run("optimizer", Network()).train([0]), Network()
    first.save("unnamed")
    named = Run("optimizer", network, named_parameters=network.named_parameters()).train(range(2))
    with pytest.raises(gw.MismatchError, match="same named_parameters"):
        named.load("unnamed")
    named.train([2]).save("named")
    named.load("named")
    assert_close(named.train([3]).weights(), unbroken(range(4)))
    with pytest.raises(gw.MismatchError, match="residual of parameter 0"):
        Run("optimizer", wider()).optimizer.load_state_dict(first.optimizer.state_dict())
    Run("hook", Network()).train([0]).save("hook")
    for folder in ("hook", FOLDERS / "hook"):
        (run := Run("hook", wider())).load(folder)
        with pytest.raises(RuntimeError, match=r"no parameter here|residuals are for another"):
            run.train([0])


def check_one_optimizer_for_two_models():
    def start():
        networks = [Network(0), Network(1)]
        optimizer = sgd([parameter for network in networks for parameter in network.parameters()])
        return optimizer, [Run("hook", network, optimizer=optimizer) for network in networks]

    optimizer, runs = start()
    resumed, later_runs = start()
    for run, later in zip(runs, later_runs, strict=True):
        later.network.load_state_dict(run.train(range(3)).weights())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for seed, later in enumerate(later_runs):
        assert_close(later.train(range(3, 6)).weights(), Rule(Network(seed)).train(range(6)))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def every_check():
    hvd.init()
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/gloo", rank=rank, world_size=WORKERS)
    for check in CHECKS:
        check()
    # Rank 0 saves once rank 1 has left, and again once it has left too.
    run = Run("optimizer", Network()).train([0])
    if rank == 0:
        wait_until(Path("left").exists, "rank 1 to leave")
        assert run.optimizer.state_dict()["param_groups"][0]["gradwire_residuals"]["0"]["data"].numel() > 2 * 1024
    hvd.shutdown()
    Path("left").touch()
    with pytest.warns(UserWarning, match="lacks the codecs' residuals"):
        assert len(run.optimizer.state_dict()["state"]) == 6


def test_residuals(new_job):
    new_job().start(every_check, workers=WORKERS, env={"GLOO_SOCKET_IFNAME": "lo"}).wait()
