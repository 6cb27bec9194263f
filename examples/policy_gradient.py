"""Learns to balance a pole by policy gradient, with rollout processes that come and go.

    gradwire launch -n 1 -- python examples/policy_gradient.py

The trainer publishes its weights after every update. A rollout process is a reader: it fetches the newest version,
plays some episodes, and sends them back. Kill one or freeze it, and training goes on.
"""

import argparse
import multiprocessing
import os
import socket
from multiprocessing.process import BaseProcess

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import gradwire as gw

EPISODES, MOST_STEPS, DISCOUNT = 16, 200, 0.98
# A rollout process is replaced after this many updates, or when none has sent anything for this long.
TURNOVER, SILENCE_SECONDS = 20, 1.5
# A step is the four numbers of its state, the action, that action's log probability, and the return.
COLUMNS = 7


def new_policy() -> nn.Module:
    """It gives the log odds of a push to the right."""
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0))


def move(states: NDArray[np.float32], right: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The cart and pole of Barto, Sutton and Anderson, 20 ms later."""
    _, speed, angle, spin = states.T
    sin, cos = np.sin(angle), np.cos(angle)
    push = (np.where(right, 10, -10) + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return states + 0.02 * np.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], 1, dtype=np.float32)


@torch.no_grad()
def play(policy: nn.Module, random: np.random.Generator) -> NDArray[np.float32]:
    """Plays the episodes side by side, and returns a row for each step that they took."""
    states = random.uniform(-0.05, 0.05, (EPISODES, 4)).astype(np.float32)
    steps, lengths = np.zeros((MOST_STEPS, EPISODES, COLUMNS), np.float32), np.zeros(EPISODES, int)
    standing = np.ones(EPISODES, bool)
    for step in steps:
        chance = policy(torch.from_numpy(states)).sigmoid().numpy()
        right = random.random(EPISODES) < chance
        step[:, :4], step[:, 4], step[:, 5] = states, right, np.log(np.where(right, chance, 1 - chance))
        lengths += standing
        states = move(states, right)
        standing &= (abs(states[:, 0]) < 2.4) & (abs(states[:, 2]) < 0.21)
        if not standing.any():
            break
    left = lengths - np.arange(MOST_STEPS)[:, None]
    # A pole that still stands is taken to stand for ever.
    steps[..., 6] = np.where(standing, 1, 1 - DISCOUNT**left)
    taken: NDArray[np.float32] = steps[left > 0]
    return taken


def roll_out(trainer: socket.socket) -> None:
    torch.set_num_threads(1)
    policy, random, version = new_policy(), np.random.default_rng(), 0
    # A child process has the launcher's environment, which names the job.
    with gw.connect() as reader:
        while True:
            version = reader.fetch(policy.state_dict(), newer_than=version)
            trainer.send(play(policy, random).tobytes())


class Rollouts:
    """The processes that play. Each batch is one datagram, so a process that dies leaves no half of one behind."""

    def __init__(self, count: int) -> None:
        # A fork of the trainer could not use gradwire. A fork server's children can, and start quickly.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "gradwire"])
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self._inbox.settimeout(SILENCE_SECONDS)
        self._processes: list[BaseProcess] = []
        for _ in range(count):
            self._start()

    def receive(self) -> torch.Tensor:
        while True:
            try:
                batch = self._inbox.recv(MOST_STEPS * EPISODES * COLUMNS * 4)
                return torch.frombuffer(bytearray(batch), dtype=torch.float32).view(-1, COLUMNS)
            except TimeoutError:
                self.replace_oldest()

    def replace_oldest(self) -> None:
        self._stop_oldest()
        self._start()

    def stop(self) -> None:
        while self._processes:
            self._stop_oldest()

    def _start(self) -> None:
        process = self._context.Process(target=roll_out, args=(self._outbox,))
        process.start()
        self._processes.append(process)
        print(f"rollout process {process.pid} started")

    def _stop_oldest(self) -> None:
        process = self._processes.pop(0)
        process.kill()
        process.join()


def update(policy: nn.Module, optimizer: torch.optim.Optimizer, steps: torch.Tensor) -> None:
    """The steps may come from an older version, so each is weighted by a clipped ratio of its chances, as in PPO."""
    states, actions, played, returns = steps[:, :4], steps[:, 4], steps[:, 5], steps[:, 6]
    advantages = (returns - returns.mean()) / (returns.std() + 0.05)
    ratios = (-binary_cross_entropy_with_logits(policy(states), actions, reduction="none") - played).exp()
    optimizer.zero_grad()
    loss = -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Learns to balance a pole, with rollout processes that come and go.")
    parser.add_argument("--updates", type=int, default=80)
    parser.add_argument("--rollouts", type=int, default=2, help="how many processes play at once")
    options = parser.parse_args()
    if "GRADWIRE_RENDEZVOUS" not in os.environ:
        parser.error("the rollout processes need a job to read; run: gradwire launch -n 1 -- python " + __file__)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = new_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    with gw.create("dist_sync") as kv:
        kv.publish(policy.state_dict())
        rollouts = Rollouts(options.rollouts)
        try:
            for number in range(1, options.updates + 1):
                steps = rollouts.receive()
                update(policy, optimizer, steps)
                kv.publish(policy.state_dict())
                if number % 5 == 0:
                    print(f"update {number}: the pole stood for {len(steps) / EPISODES:.0f} of {MOST_STEPS} steps")
                if number % TURNOVER == 0 and number < options.updates:
                    rollouts.replace_oldest()
        finally:
            rollouts.stop()


if __name__ == "__main__":
    main()
