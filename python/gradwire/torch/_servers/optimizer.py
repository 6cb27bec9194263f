"""A torch optimizer whose step runs on the servers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire import optim
from gradwire.errors import ArgumentError
from gradwire.store import Handle, create
from gradwire.torch._common.backward import GradientWatch
from gradwire.torch._common.codecs import Choice, Codecs, Directory, as_codec
from gradwire.torch._common.collectives import plain
from gradwire.torch._common.residuals import ENTRY, read_residuals, write_residuals
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers import changed_rows, gradient_edits, mean_gradients, optimizer_state
from gradwire.torch._servers.buffers import Buffers, StoredBuffers, check_model
from gradwire.torch._servers.replicas import is_member
from gradwire.torch._servers.schedulers import follow_scheduler
from gradwire.torch._servers.weight_edits import WeightEdits, is_trained
from gradwire.torch.compression import Codec, Compressor


@untraced
class ServerOptimizer(Optimizer):
    """Takes over a torch.optim SGD, Adam, AdamW, SparseAdam, Adagrad or RMSprop: step pushes gradients, pulls weights.

    Every rank makes one, and starts from rank 0's weights and state. In "sync" mode the servers step on the ranks'
    mean gradient, and in "async" mode on each as it arrives. `settings` are gradwire.create's keywords.

    In sync mode every step gives all ranks rank 0's buffers of `model`, which by default is the outermost module that
    holds the parameters. `max_grad_norm` clips the gradient that the servers step on, as clip_grad_norm_ would.

    With `overlap`, a gradient is pushed during its last backward pass. That cannot be undone, so changing gradients,
    weights or settings between that pass and step is an error.

    `compression` is a codec for the gradients, and a parameter group's own "compression" replaces it.
    """

    # GradScaler then leaves the skipping of a step to us, and the ranks can skip together.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "sync",
        *,
        model: nn.Module | None = None,
        max_grad_norm: float | None = None,
        overlap: bool = False,
        backward_passes_per_step: int = 1,
        compression: Compressor | Codec | None = None,
        **settings: Any,
    ) -> None:
        self._kind = optimizer_state.server_class(optimizer)
        if mode not in ("sync", "async"):
            raise ArgumentError(f'mode must be "sync" or "async", not {mode!r}')
        check_model(model)
        optim.check_max_grad_norm(max_grad_norm)
        if max_grad_norm is not None and overlap and mode == "async":
            raise ArgumentError("in async mode, max_grad_norm needs every gradient before any push; use overlap=False")
        self._max_grad_norm = max_grad_norm
        self._sync = mode == "sync"
        self._overlap = overlap
        self._watch = GradientWatch(self._push_early, backward_passes_per_step)
        self._keys: dict[Tensor, int] = {}
        self._in_force: list[optim.Optimizer] = []
        self._pushes: dict[Tensor, Handle[None]] = {}
        # The parameters that some rank has edited in this step. Every rank pulls them, even if they are frozen.
        self._published: list[Tensor] = []
        # Whether some rank has a sparse gradient in this step.
        self._has_sparse = False
        # From a load before the first step until that step, when the program has had time to resume its scheduler.
        self._rates_at_load: list[float] | None = None
        self._has_stepped = False
        self.store = create(f"dist_{mode}", **settings)
        self._elastic: bool = self.store.membership()["elastic"]
        self._compression = compression
        self._codecs = Codecs(self.store)
        self._weight_edits = WeightEdits(self.store, self._keys)
        self._gradient_edits = gradient_edits.GradientEdits()
        self._buffers = Buffers(self.store, model)
        self._stored_buffers = StoredBuffers(self.store, self._buffers)
        self._constructed = False
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._constructed = True
        self._cover_buffers()
        if optimizer.state or ENTRY in self.param_groups[0]:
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
        if self._averages():
            for parameter in parameters:
                self._gradient_edits.watch(parameter)
        if self._constructed:
            self._cover_buffers()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        untouched, proceed = self._watch.reset(), True
        if self._pushes:
            untouched = untouched and self._settings() == self._in_force and not hasattr(self, "found_inf")
            untouched = untouched and not self._weight_edits.find()
        else:
            proceed = self._begin_step(self._gradient_edits.find())
        self._gradient_edits.clear()
        if self._sync:
            self._buffers.share()
        if proceed:
            self._exchange()
        elif self._elastic and self._sync:
            # A replacement can only join between two steps.
            self.store.send_barrier()
        if not untouched:
            raise ArgumentError(
                "gradients, weights or settings were changed after the backward pass had pushed the gradients, and "
                "this step ignored the change; to make it there use overlap=False, and to clip pass max_grad_norm"
            )
        return loss

    def synchronize(self) -> None:
        """Replaces every rank's gradients with their mean, which the program may then read or change in any way.

        Every rank calls it, between the backward pass and step. In async mode a step's gradient is this rank's already.
        """
        self._refuse_in_flight("synchronize()")
        self._check_rows()
        self._gradient_edits.clear()
        if self._averages():
            mean_gradients.average(self.store, list(self._keys), rows=self._kind is optim.SparseAdam)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._refuse_in_flight("zero_grad()")
        self._watch.reset()
        self._gradient_edits.clear()
        super().zero_grad(set_to_none)

    def finish(self) -> None:
        """Waits for every rank, and leaves all with the servers' weights and rank 0's buffers. Training may go on."""
        self._refuse_in_flight("finish()")
        self._settle()
        self._share_weights(list(self._keys))

    def state_dict(self) -> dict[str, Any]:
        """The servers' state and this rank's residuals, in the torch optimizer's format. One rank may call it alone."""
        self._refuse_in_flight("state_dict()")
        try:
            for group, settings in zip(self.param_groups, self._settings(), strict=True):
                for parameter in group["params"]:
                    state = self.store.optimizer_state(self._keys[parameter])
                    if entry := optimizer_state.to_torch(settings, state, parameter.detach()):
                        self.state[parameter] = entry
            state_dict = super().state_dict()
        finally:
            self.state.clear()
        compressed = {
            parameter: self._keys[parameter]
            for group in self.param_groups
            if as_codec(group.get("compression", self._compression))
            for parameter in group["params"]
        }
        if residuals := read_residuals(self._codecs, list(self._keys), compressed.get):
            state_dict["param_groups"][0][ENTRY] = residuals
        return state_dict

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank calls it. The servers take rank 0's state and its present weights, and every rank gets those."""
        self._refuse_in_flight("load_state_dict()")
        saved = state_dict["param_groups"]
        sizes, wanted = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if sizes != wanted:
            raise ArgumentError(f"the state has groups of {sizes} parameters, but this optimizer's have {wanted}")
        indices = [index for group in saved for index in group["params"]]
        states = {
            parameter: optimizer_state.from_torch(self._kind, state_dict["state"].get(index, {}), parameter, key)
            for index, (parameter, key) in zip(indices, self._keys.items(), strict=True)
        }
        self._apply_settings(list(map(self._settings_of, saved)))
        if is_member(self.store):
            write_residuals(self._codecs, list(self._keys), self._keys.get, saved[0].get(ENTRY, {}))
        for group, loaded in zip(self.param_groups, saved, strict=True):
            group.update({**loaded, "params": group["params"]})
            group.pop(ENTRY, None)
        self.store.barrier()
        if self._leads():
            for parameter, state in states.items():
                self.store.set_optimizer_state(self._keys[parameter], state, plain(parameter))
        self.store.barrier()
        self._share_weights(list(self._keys))
        self._buffers.share()

    def save(self, directory: Directory) -> None:
        """Writes the weights, the buffers, the state and every rank's residuals. Every rank calls it; rank 0 writes."""
        self._refuse_in_flight("save()")
        self._stored_buffers.check_shapes()
        self._configure()
        self._settle()
        self._stored_buffers.write()
        self.store.save(directory)

    def load(self, directory: Directory) -> None:
        """Restores what save wrote, weights and buffers included, on every rank.

        The groups keep their settings, but in a new job they take the rates of a scheduler that the program resumes.
        """
        self._refuse_in_flight("load()")
        if not self._has_stepped:
            self._rates_at_load = [float(group["lr"]) for group in self.param_groups]
        self._stored_buffers.check_shapes()
        # If the checkpoint has no buffers, the model then keeps its present ones.
        self._stored_buffers.write()
        self._codecs.load(directory)
        self._in_force = []
        self._apply_settings(self._settings())
        try:
            self._stored_buffers.read()
        finally:
            self._share_weights(list(self._keys))

    def join(self) -> None:
        """In an elastic store, makes a replacement a member from the others' next step, with that step's weights."""
        self._refuse_in_flight("join()")
        if not is_member(self.store):
            self.store.join()
            # These are the newest, unless a worker that has trained is left to share its own.
            self._stored_buffers.read()
        self._receive(list(self._keys), list(map(self._pull, self._keys)))

    def close(self) -> None:
        """Leaves the job. Exiting does too."""
        self._overlap = False
        self._gradient_edits.close()
        self.store.close()

    def _averages(self) -> bool:
        return self._sync and self.store.num_workers > 1

    def _cover_buffers(self) -> None:
        self._buffers.cover(self._keys)
        self._stored_buffers.create_keys()

    def _settle(self) -> None:
        """Waits for every rank. The servers then have the weights that any has edited, and all have equal buffers."""
        if is_member(self.store):
            edited = self._weight_edits.publish(self._weight_edits.find(thorough=True))
            self._receive(edited, list(map(self._pull, edited)))
            self._buffers.share()

    def _leads(self) -> bool:
        """Whether this is rank 0, or stands in for it. A replacement must not overwrite the job with its own start."""
        if not self._elastic:
            return self.store.rank == 0
        return is_member(self.store) and self.store.membership()["present"][:1] == [self.store.rank]

    def _settings(self) -> list[optim.Optimizer]:
        return list(map(self._settings_of, self.param_groups))

    def _settings_of(self, group: Mapping[str, Any]) -> optim.Optimizer:
        limit = self._max_grad_norm if self._sync else None
        return optimizer_state.settings_of(self._kind, {**group, "max_grad_norm": limit}, self._sync)

    def _apply_settings(self, wanted: list[optim.Optimizer]) -> None:
        if wanted != self._in_force:
            self._in_force = []  # Unknown, should the library refuse one of them.
            for group, settings in zip(self.param_groups, wanted, strict=True):
                if group["params"]:
                    self.store.set_optimizer(settings, [self._keys[parameter] for parameter in group["params"]])
            self._in_force = wanted

    def _configure(self) -> None:
        self._apply_settings(self._settings())
        for group in self.param_groups:
            choice = Choice.of(group, self._compression)
            for parameter in group["params"]:
                self._codecs.apply(self._keys[parameter], choice)

    def _begin_step(self, originals: Mapping[Tensor, Tensor]) -> bool:
        """Does all that must precede the step's first push. Returns False if a GradScaler skips the step.

        `originals` has the gradients that the program has changed, as the backward pass left them.
        """
        self._check_rows()
        if self._rates_at_load is not None:
            follow_scheduler(self, self._rates_at_load)
        self._rates_at_load = None
        self._has_stepped = True
        self._configure()
        parameters, edited = list(self._keys), self._find_edited_weights()
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        sparse = not self._overlap and any(map(changed_rows.has_rows, parameters))
        flags = torch.tensor([bool(found_inf), bool(originals), bool(edited), sparse], dtype=torch.uint8, device="cpu")
        if self._averages():
            # This also shows that every rank has ended its last pulls, so the servers' weights may be written.
            self.store.allreduce(flags, "max")
        overflowed, gradients_edited, weights_edited, self._has_sparse = flags.tolist()
        if overflowed:
            return False
        if gradients_edited:
            gradient_edits.check(self.store, parameters, originals, scaled=found_inf is not None)
        self._published = self._weight_edits.publish(edited) if weights_edited else []
        if scale is not None:
            self._unscale(scale)
        if self._max_grad_norm is not None and not self._sync:
            mean_gradients.clip(parameters, self._max_grad_norm)
        return True

    def _find_edited_weights(self) -> list[Tensor]:
        edited = self._weight_edits.find()
        if self._sync or self.store.num_workers == 1:
            return edited
        if trained := list(filter(is_trained, edited)):
            raise ArgumentError(
                f"parameter {self._keys[trained[0]]} was changed outside step(), and in async mode writing it to the "
                "servers would undo the other ranks' updates; change it before making the optimizer, have every rank "
                'call finish() or load_state_dict() after the change, or use mode="sync"'
            )
        return []

    def _unscale(self, scale: Tensor) -> None:
        self._gradient_edits.clear()
        for parameter in self._keys:
            if parameter.grad is not None:
                parameter.grad.div_(scale.to(parameter.device))

    def _push_early(self, parameter: Tensor) -> None:
        if not self._overlap:
            return
        if not self._pushes:
            self._begin_step({})
        self._gradient_edits.forget(parameter)
        self._pushes[parameter] = self._push(parameter)

    def _push(self, parameter: Tensor, by_rows: bool = False) -> Handle[None]:
        key, gradient = self._keys[parameter], parameter.grad
        assert gradient is not None
        if not by_rows and self._kind is not optim.SparseAdam:
            return self.store.push_async(key, plain(gradient.to_dense()), -key)
        mean_gradients.check_rows(parameter, key)
        rows = gradient.detach().coalesce()
        return self.store.row_sparse_push_async(key, rows.indices()[0].cpu(), rows.values(), -key)

    def _check_rows(self) -> None:
        if self._kind is optim.SparseAdam:
            for parameter, key in self._keys.items():
                mean_gradients.check_rows(parameter, key)

    def _find_changed_rows(self) -> dict[Tensor, Tensor]:
        """The parameters of which only some rows change in this step, with their ids. All ranks get the same."""
        # An async rank cannot know the others' rows. Nor can an elastic one those that a worker pushed before it died.
        if (not self._sync and self.store.num_workers > 1) or (self._elastic and self._overlap):
            return {}
        if not (self._has_sparse or self._kind is optim.SparseAdam):
            return {}
        lazy = [
            parameter
            for group, settings in zip(self.param_groups, self._in_force, strict=True)
            if not as_codec(group.get("compression", self._compression))
            for parameter in group["params"]
            if changed_rows.moves_only_rows(settings, parameter)
        ]
        return changed_rows.agree(self.store, lazy)

    def _exchange(self) -> None:
        self._check_rows()
        changed = self._find_changed_rows()
        published, self._published = set(self._published), []
        pushes, self._pushes = self._pushes, {}
        handles: list[Handle[Any]] = list(pushes.values())
        unpulled, updated = [], []
        for parameter, key in self._keys.items():
            if parameter in pushes and parameter not in changed:
                handles.append(self._pull(parameter))
            elif parameter in pushes:
                unpulled.append(parameter)
            elif parameter.grad is not None and (parameter in changed or self._kind is optim.SparseAdam):
                handles.append(self._push(parameter, by_rows=True))
                unpulled.append(parameter)
            elif parameter.grad is not None:
                handles.append(self.store.pushpull_async(key, plain(parameter.grad.to_dense()), plain(parameter), -key))
            elif parameter.requires_grad or parameter in published:
                unpulled.append(parameter)  # Another rank may have used it.
            else:
                continue
            updated.append(parameter)
        if self._sync:
            self.store.send_barrier()
        in_part = changed.keys() - published
        by_rows = {one: self._pull_rows(one, changed[one]) for one in unpulled if one in in_part}
        handles += [self._pull(parameter) for parameter in unpulled if parameter not in by_rows]
        for parameter, pull in by_rows.items():
            plain(parameter).index_copy_(0, changed[parameter].to(parameter.device), pull.wait().to(parameter.device))
        self._receive(updated, handles)

    def _pull_rows(self, parameter: Tensor, ids: Tensor) -> Handle[Tensor]:
        key, rows = (
            self._keys[parameter],
            torch.empty(len(ids), parameter.shape[1], dtype=parameter.dtype, device="cpu"),
        )
        return self.store.row_sparse_pull_async(key, ids, rows, -key)

    def _share_weights(self, parameters: list[Tensor]) -> None:
        self._receive(parameters, list(map(self._pull, parameters)))
        self.store.barrier()

    def _pull(self, parameter: Tensor) -> Handle[Any]:
        key = self._keys[parameter]
        return self.store.pull_async(key, plain(parameter), -key)

    def _receive(self, parameters: list[Tensor], handles: list[Handle[Any]]) -> None:
        for handle in handles:
            handle.wait()
        for parameter in parameters:
            # As after any step, autograd must refuse a graph that saved the old weights.
            torch.autograd.graph.increment_version(parameter)
            self._weight_edits.note(parameter)
            if self._overlap:
                self._watch.add(parameter)

    def _refuse_in_flight(self, call: str) -> None:
        if self._pushes:
            raise ArgumentError(f"{call} was called after the backward pass had pushed gradients; call step() first")
