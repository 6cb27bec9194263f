"""A torch optimizer whose step runs on the servers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire import optim
from gradwire.errors import ArgumentError
from gradwire.store import Handle, create
from gradwire.torch import _server_state
from gradwire.torch._backward import GradientWatch
from gradwire.torch._codecs import Choice, Codecs, Directory
from gradwire.torch._collectives import plain
from gradwire.torch.compression import Codec, Compressor


class ServerOptimizer(Optimizer):
    """Takes over a torch.optim SGD, Adam, AdamW, SparseAdam, Adagrad or RMSprop: step pushes gradients, pulls weights.

    Every rank makes one, and starts from rank 0's weights and state. In "sync" mode the servers step on the ranks'
    mean gradient, and in "async" mode on each as it arrives. `settings` are gradwire.create's keywords.

    With `overlap`, a gradient is pushed during its last backward pass. That cannot be undone, so the program must
    change neither gradients nor settings between that pass and step.

    `compression` is a codec for the gradients, and a parameter group's own "compression" replaces it.
    """

    # GradScaler then leaves the skipping of a step to us, and the ranks can skip together.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "sync",
        *,
        overlap: bool = False,
        backward_passes_per_step: int = 1,
        compression: Compressor | Codec | None = None,
        **settings: Any,
    ) -> None:
        self._kind = _server_state.server_class(optimizer)
        if mode not in ("sync", "async"):
            raise ArgumentError(f'mode must be "sync" or "async", not {mode!r}')
        self._sync = mode == "sync"
        self._overlap = overlap
        self._watch = GradientWatch(self._push_early, backward_passes_per_step)
        self._keys: dict[Tensor, int] = {}
        # Each parameter's count of in-place changes, when it last equalled the servers' value.
        self._versions: dict[Tensor, int] = {}
        self._in_force: list[optim.Optimizer] = []
        self._pushes: dict[Tensor, Handle[None]] = {}
        self.store = create(f"dist_{mode}", **settings)
        self._elastic: bool = self.store.membership()["elastic"]
        self._compression = compression
        self._codecs = Codecs(self.store)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        if optimizer.state:
            self.load_state_dict(optimizer.state_dict())
            optimizer.state.clear()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank calls it, and gets rank 0's weights for the group."""
        self._refuse_in_flight("add_param_group()")
        if isinstance(param_group, dict):
            self._codecs.check(param_group.get("compression", self._compression))
        super().add_param_group(param_group)
        parameters = self.param_groups[-1]["params"]
        if odd := [parameter.dtype for parameter in parameters if not parameter.is_floating_point()]:
            self.param_groups.pop()
            raise ArgumentError(f"the servers optimize only real floats, not {odd[0]}; leave that parameter out")
        for parameter in parameters:
            self._keys.setdefault(parameter, len(self._keys))
        self.store.init([self._keys[parameter] for parameter in parameters], list(map(plain, parameters)))
        self._apply_settings(self._settings())
        self._share_weights(parameters)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        pushed_early, untouched = bool(self._pushes), self._watch.reset()
        if pushed_early:
            untouched = untouched and self._settings() == self._in_force and not hasattr(self, "found_inf")
        elif self._unscale():
            self._begin_step()
        else:
            return loss
        self._exchange()
        if not untouched:
            raise ArgumentError(
                "gradients or settings were changed after the backward pass had pushed them, and this step ignored "
                "the change; to clip, scale or set the learning rate there, use overlap=False"
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._refuse_in_flight("zero_grad()")
        self._watch.reset()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The servers' state, in the format of the torch optimizer. One rank may call it alone."""
        self._refuse_in_flight("state_dict()")
        try:
            for group, settings in zip(self.param_groups, self._settings(), strict=True):
                for parameter in group["params"]:
                    state = self.store.optimizer_state(self._keys[parameter])
                    if entry := _server_state.to_torch(settings, state, parameter.detach()):
                        self.state[parameter] = entry
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank calls it. The servers take rank 0's state and its present weights, and every rank gets those."""
        self._refuse_in_flight("load_state_dict()")
        saved = state_dict["param_groups"]
        sizes, wanted = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != wanted:
            raise ArgumentError(f"the state has groups of {sizes} parameters, but this optimizer's have {wanted}")
        numbers = [number for group in saved for number in group["params"]]
        states = {
            parameter: _server_state.from_torch(self._kind, state_dict["state"].get(number, {}), parameter, key)
            for number, (parameter, key) in zip(numbers, self._keys.items(), strict=True)
        }
        self._apply_settings([_server_state.settings_of(self._kind, group, self._sync) for group in saved])
        for group, loaded in zip(self.param_groups, saved, strict=True):
            group.update({**loaded, "params": group["params"]})
        self.store.barrier()
        if self._leads():
            for parameter, state in states.items():
                self.store.set_optimizer_state(self._keys[parameter], state, plain(parameter))
        self.store.barrier()
        self._share_weights(list(self._keys))

    def save(self, directory: Directory) -> None:
        """Writes the servers' weights and state, and every rank's residuals. Every rank calls it, and rank 0 writes."""
        self._refuse_in_flight("save()")
        self._begin_step()
        self.store.save(directory)

    def load(self, directory: Directory) -> None:
        """Restores what save wrote, and gives every rank those weights. The groups keep their present settings."""
        self._refuse_in_flight("load()")
        self._codecs.load(directory)
        self._in_force = []
        self._apply_settings(self._settings())
        self._share_weights(list(self._keys))

    def join(self) -> None:
        """In an elastic store, makes a replacement a member from the others' next step, with that step's weights."""
        self._refuse_in_flight("join()")
        self.store.join()
        self._finish(list(self._keys), list(map(self._pull, self._keys)))

    def close(self) -> None:
        """Leaves the job. Exiting does too."""
        self._overlap = False
        self.store.close()

    def _leads(self) -> bool:
        """Whether this is rank 0, or stands in for it. A replacement must not overwrite the job with its own start."""
        if not self._elastic:
            return self.store.rank == 0
        membership = self.store.membership()
        waiting = membership["replacement"] and not membership["joined"]
        return not waiting and membership["present"][:1] == [self.store.rank]

    def _settings(self) -> list[optim.Optimizer]:
        return [_server_state.settings_of(self._kind, group, self._sync) for group in self.param_groups]

    def _apply_settings(self, wanted: list[optim.Optimizer]) -> None:
        if wanted != self._in_force:
            self._in_force = []  # Unknown, should the library refuse one of them.
            for group, settings in zip(self.param_groups, wanted, strict=True):
                if group["params"]:
                    self.store.set_optimizer(settings, [self._keys[parameter] for parameter in group["params"]])
            self._in_force = wanted

    def _begin_step(self) -> None:
        """Tells the servers what the program has changed since the last step, such as by loading weights."""
        self._apply_settings(self._settings())
        for group in self.param_groups:
            choice = Choice.of(group, self._compression)
            for parameter in group["params"]:
                self._codecs.apply(self._keys[parameter], choice)
        leads = self._leads()
        for parameter, key in self._keys.items():
            # No round closes without rank 0, so in sync mode this comes before the update.
            if leads and parameter._version != self._versions[parameter]:
                state = self.store.optimizer_state(key)
                state["planes"].pop(_server_state.MASTER, None)
                self.store.set_optimizer_state(key, state, plain(parameter))
                self._versions[parameter] = parameter._version

    def _unscale(self) -> bool:
        """Does GradScaler's part, if one is calling. Returns whether to take the step."""
        if (found_inf := getattr(self, "found_inf", None)) is None:
            return True
        overflowed = torch.tensor(float(found_inf), device="cpu")
        if self.store.allreduce(overflowed, "max") if self._sync else overflowed:
            return False
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._keys:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return True

    def _push_early(self, parameter: Tensor) -> None:
        if not self._overlap:
            return
        if not self._pushes:
            self._begin_step()
        self._pushes[parameter] = self._push(parameter)

    def _push(self, parameter: Tensor) -> Handle[None]:
        """Only SparseAdam gets rows. The others' momentum and decay must move the untouched rows too."""
        key, gradient = self._keys[parameter], parameter.grad
        assert gradient is not None
        if self._kind is not optim.SparseAdam:
            return self.store.push_async(key, plain(gradient.to_dense()), -key)
        self._check_rows(parameter)
        rows = gradient.detach().coalesce()
        return self.store.row_sparse_push_async(key, rows.indices()[0].cpu(), rows.values(), -key)

    def _check_rows(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None and not (gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1):
            raise ArgumentError(
                f"SparseAdam needs gradients that are sparse rows, as nn.Embedding(sparse=True) makes, but parameter "
                f"{self._keys[parameter]} has another kind; give that parameter to Adam"
            )

    def _exchange(self) -> None:
        if self._kind is optim.SparseAdam:
            for parameter in self._keys:
                self._check_rows(parameter)
        pushes, self._pushes = self._pushes, {}
        handles: list[Handle[Any]] = list(pushes.values())
        unused, updated = [], []
        for parameter, key in self._keys.items():
            if parameter in pushes:
                handles.append(self._pull(parameter))
            elif parameter.grad is not None and self._kind is optim.SparseAdam:
                handles += [self._push(parameter), self._pull(parameter)]
            elif parameter.grad is not None:
                handles.append(self.store.pushpull_async(key, plain(parameter.grad.to_dense()), plain(parameter), -key))
            elif parameter.requires_grad:
                unused.append(parameter)
            else:
                continue
            updated.append(parameter)
        if self._sync:
            self.store.send_barrier()
        # Another rank may have used them.
        self._finish(updated, [*handles, *map(self._pull, unused)])
        # In an elastic store the barrier would belong to the next step, which a replacement begins without it.
        if self._sync and not self._elastic:
            # Nobody is still pulling when rank 0 next writes to the servers.
            self.store.barrier()

    def _share_weights(self, parameters: list[Tensor]) -> None:
        self._finish(parameters, list(map(self._pull, parameters)))
        self.store.barrier()

    def _pull(self, parameter: Tensor) -> Handle[Any]:
        key = self._keys[parameter]
        return self.store.pull_async(key, plain(parameter), -key)

    def _finish(self, parameters: list[Tensor], handles: list[Handle[Any]]) -> None:
        for handle in handles:
            handle.wait()
        for parameter in parameters:
            # As after any step, autograd must refuse a graph that saved the old weights.
            torch.autograd.graph.increment_version(parameter)
            self._versions[parameter] = parameter._version
            if self._overlap:
                self._watch.add(parameter)

    def _refuse_in_flight(self, call: str) -> None:
        if self._pushes:
            raise ArgumentError(f"{call} was called after the backward pass had pushed gradients; call step() first")
