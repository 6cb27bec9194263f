"""Readers that freeze or die hold nobody up, and readers outlive the processes that they read from."""

import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from harness import in_thread
from replicas import report_step
from roster import send_signal
from test_replication import Replicated

import gradwire as gw
from gradwire._binding.survey import survey

SIZE, IDS = 1 << 20, np.arange(64)


def weights(version):
    """Every byte changes between versions, so a reader that always wants the next is always in a transfer."""
    return np.full(SIZE, 0x01010101 * (version % 251), np.uint32)


def follow(reader, held, newer_than):
    version = reader.fetch({"w": held}, newer_than)
    assert (held == weights(version)).all(), f"version {version} has {np.unique(held)}"
    # A version is published after its step's update, so the rows have had at least that many.
    assert (reader.row_sparse_pull("counts", IDS) >= version).all()
    return version


def train_or_read():
    """Rank 0 is the job's worker. Any other rank stands for a reader."""
    if (rank := int(os.environ["GRADWIRE_RANK"])) > 0:
        reader, held = gw.connect(), weights(0)
        for step in itertools.count():
            held[:] = step
            follow(reader, held, 0)
            report_step(rank, step)
    kv = gw.create("dist_async")
    kv.init_table("counts", 1)
    for step in itertools.count(1):
        kv.row_sparse_push("counts", IDS, np.ones((len(IDS), 1), np.float32))
        assert (kv.row_sparse_pull("counts", IDS) == step).all()
        # A publish that is made again after a failover must not count twice.
        assert kv.publish({"w": weights(step)}) == step
        report_step(0, step)
        if Path("stop").exists():
            return
        time.sleep(0.02)


def test_readers_and_the_job_outlive_each_other(new_job):
    run = Replicated(new_job(), train_or_read, 1, 3, replicas=2)
    rendezvous = run.roster.settings["rendezvous"]
    run.await_steps(0)
    token = gw.reader_token(rendezvous)
    assert token == gw.reader_token(token=run.roster.settings["token"]) != run.roster.settings["token"]
    for rank in (1, 2):
        run.roster.start("worker", rank, f"reader{rank}", token=token)
    run.until(lambda: min(run.step(1), run.step(2)) > 0, "the readers to fetch")

    with gw.connect(rendezvous, token=token, timeout=60) as reader:
        held = weights(0)

        def check_progress():
            run.await_steps(0)
            step = run.step(0)
            assert follow(reader, held, step) > step

        send_signal(run.job, "reader1", signal.SIGSTOP)
        run.kill("reader2")
        check_progress()
        for name in ("server0", "scheduler0"):
            run.await_copies(3 if name == "server0" else 2)
            waiting = in_thread(follow, reader, weights(0), run.step(0) + 8)
            run.kill(name)
            check_progress()
            waiting.result(60)

        # The reader that was frozen all along goes on, and checks what it gets.
        step = run.step(1)
        send_signal(run.job, "reader1", signal.SIGCONT)
        run.until(lambda: run.step(1) > step + 1, "the frozen reader to go on")
        run.kill("reader1")

        for intrude in (
            lambda: survey(rendezvous, token),
            lambda: gw.create("dist_async", rank=0, num_workers=1, num_servers=3, rendezvous=rendezvous, token=token),
        ):
            with pytest.raises((gw.AuthError, gw.ConfigError), match="read"):
                intrude()
        check_progress()
        run.finish()
        with pytest.raises(gw.PeerLostError):
            reader.fetch({"w": held})


def count_rounds():
    kv = gw.create("dist_sync")
    kv.init("w", np.zeros((256, 256), np.float32))
    for step in itertools.count(1):
        kv.pushpull("w", np.full((256, 256), step, np.float32))
        report_step(0, step)
        if Path("stop").exists():
            return
        time.sleep(0.005)


def test_keys_and_rows_are_read_past_a_frozen_server(new_job):
    run = Replicated(new_job(), count_rounds, 1, 2, replicas=2, peer_timeout=3)
    run.await_steps(0)
    run.await_copies(2)
    with gw.connect(run.roster.settings["rendezvous"], token=run.roster.settings["token"], timeout=60) as reader:
        step = reader.pull("w")[0, 0]
        run.expected["server0"] = -signal.SIGKILL
        send_signal(run.job, "server0", signal.SIGSTOP)
        rows = in_thread(reader.row_sparse_pull, "w", np.arange(256))
        whole = reader.pull("w")
        assert whole.min() == whole.max() >= step
        assert rows.result(60).min() >= step
        run.kill("server0")
        run.finish()
