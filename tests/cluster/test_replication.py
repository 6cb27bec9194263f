"""A replicated job loses, regains and hands over any process, and computes what an undisturbed one does."""

import re
import signal
import time

import numpy as np
from harness import wait_until
from replicas import GRADWIRE, Watcher, replay_in_one_process, train_every_kind, train_with_whoever_is_there
from roster import NOTICE_SECONDS, Roster, announce, await_job, failure_of, kill, send_signal

import gradwire as gw


class Replicated(Watcher):
    def __init__(self, job, function, workers, servers, **settings):
        self.roster = Roster(job, function, workers=workers, servers=servers, **settings).start_dedicated()
        super().__init__(job, self.roster.settings)
        for rank in range(workers):
            self.roster.start("worker", rank)

    def kill(self, name):
        """It is stopped first, so that it dies with calls in flight."""
        self.expected[name] = -signal.SIGKILL
        send_signal(self.job, name, signal.SIGSTOP)
        time.sleep(0.1)
        kill(self.job, name)

    def add_server(self, name):
        """It must find the job's size by itself."""
        kept = ("rendezvous", "token", "transport", "peer_timeout")
        env = {f"GRADWIRE_{key.upper()}": str(value) for key, value in self.roster.settings.items() if key in kept}
        return self.job.spawn(name, [*GRADWIRE, "server", "--join"], env)


def failovers(survey):
    return max(store["failovers"] for store in survey["stores"])


def test_training_is_bit_for_bit_that_of_an_undisturbed_job(new_job, run_workers):
    disturb_in_every_way(new_job, run_workers, freeze=False)


def disturb_in_every_way(new_job, run_workers, freeze, **settings):
    """A freeze takes the peer timeout, so only tests/hosts has one, in its run over TCP."""
    run = Replicated(new_job(), train_every_kind, 2, 3, replicas=2, **settings)

    def settle(holders, copies=2):
        run.await_steps(0, 1)
        return failovers(run.await_copies(holders, copies))

    assert settle(3) == 0
    run.kill("server0")
    assert settle(2) == 1
    run.kill("server1")
    assert settle(1, copies=1) == 2
    run.add_server("second")
    settle(2)
    run.kill("scheduler0")
    settle(2)
    run.add_server("third")
    settle(3)
    run.kill("server2")
    assert settle(2) == 3

    run.add_server("fourth")
    settle(3)
    send_signal(run.job, "second", signal.SIGTERM)
    assert run.job.processes["second"].wait() == 0, run.job.log("second")
    assert settle(2) == 3

    if freeze:
        run.expected["third"] = 1
        send_signal(run.job, "third", signal.SIGSTOP)
        try:
            assert settle(1, copies=1) == 4
        finally:
            send_signal(run.job, "third", signal.SIGCONT)
        assert run.job.processes["third"].wait() == 1
        assert "the job has dropped this process" in run.job.log("third")
        run.await_steps(0, 1)

    digests = run.finish().result(0)
    assert [digests, run.job.result(1)] == run_workers(train_every_kind, len(digests) - 1, servers=1)


def test_workers_alone_grow_and_outlive_rank_0_and_one_that_hangs(new_job):
    run = Replicated(new_job(), train_with_whoever_is_there, 3, 0, max_workers=5, step_timeout=3)
    run.await_steps(0, 1, 2)
    run.roster.start("worker", 3)
    run.await_steps(0, 1, 2, 3)
    run.await_copies(4)
    run.kill("worker0")
    run.await_steps(1, 2, 3)
    run.await_copies(3)
    run.roster.start("worker", 0, name="replacement")
    run.await_steps(0, 1, 2, 3)
    run.await_copies(4)

    run.expected["worker2"] = 1
    announce("hang2", run.job.folder)
    run.await_steps(0, 1, 3)
    (run.job.folder / "hang2").unlink()
    run.job.processes["worker2"].wait()
    assert "GRADWIRE_STEP_TIMEOUT" in run.job.log("worker2").splitlines()[-1]

    history = run.finish().result(1)
    assert replay_in_one_process(history, 5) == [[0, 1, 2], [0, 1, 2, 3], [1, 2, 3], [0, 1, 2, 3], [0, 1, 3]]
    for rank in (0, 3):
        assert all(np.array_equal(sample, history[step]) for step, sample in run.job.result(rank).items())


def push_until_failure():
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(1 << 17, np.float32))

    def repeat():
        while True:
            assert (kv.pushpull("k", np.ones(1 << 17, np.float32)) == kv.num_workers).all()
            announce(f"ready{kv.rank}")
            time.sleep(0.005)

    return failure_of(repeat)


def errors_after_killing(job, *victims):
    """The victims die at one moment, so that the job has no time to make up for the first."""
    run = Replicated(job, push_until_failure, 2, 2, replicas=2)
    await_job(job, "ready0", "ready1")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        gone = max(send_signal(job, name, number) for name in victims)
    job.wait({"scheduler0": 1} | dict.fromkeys(victims, -signal.SIGKILL))
    for error, when in map(run.job.result, range(2)):
        assert isinstance(error, gw.PeerLostError)
        yield str(error), when - gone


def test_losing_every_copy_is_a_named_error(new_job):
    for error, seconds in errors_after_killing(new_job(), "server0", "server1"):
        assert "partition" in error and "server" in error and seconds < NOTICE_SECONDS


def test_a_job_that_loses_most_of_the_schedulers_copies_stops(new_job):
    for error, _ in errors_after_killing(new_job(), "scheduler0", "server0", "server1"):
        assert "majority" in error


def serve_with_a_handler():
    gw.run_server(command_handler=print)


def test_a_custom_handler_is_refused(new_job):
    roster = Roster(new_job(), serve_with_a_handler, workers=1, servers=2, replicas=2)
    roster.start("scheduler")
    assert roster.start("worker", name="program").wait() == 1
    assert re.search(r"ConfigError: .*handler.*GRADWIRE_REPLICAS", roster.job.log("program"))


def test_with_one_copy_no_server_joins_and_sigterm_ends_a_server(new_job):
    run = Replicated(new_job(), push_until_failure, 1, 1)
    await_job(run.job, "ready0")
    assert run.add_server("extra").wait() == 1
    assert "GRADWIRE_REPLICAS" in run.job.log("extra")
    send_signal(run.job, "server0", signal.SIGTERM)
    wait_until(lambda: run.job.processes["server0"].poll() == -signal.SIGTERM, "the server to die of its signal", 30)
    run.job.wait({"extra": 1, "scheduler0": 1, "server0": -signal.SIGTERM})
