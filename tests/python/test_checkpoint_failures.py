"""A failed save or load tells every worker why, and leaves the store and the earlier checkpoint whole."""

import fcntl
import os
import resource
import shutil
import signal
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwire as gw

SIZE = 1_000_000
KEYS = ["a", "b"]


class Training:
    """A store whose right values, and so its optimizer's state, can be checked after any step."""

    def __init__(self, kv):
        self.kv, self.weight, self.momentum = kv, 0.0, 0.0
        kv.init(KEYS, [np.zeros(SIZE, np.float32)] * 2)
        kv.set_optimizer(gw.optim.SGD(lr=1, momentum=0.5, average=True))
        self.step()

    def step(self):
        self.momentum = self.momentum / 2 + 1
        self.weight -= self.momentum
        for key in KEYS:
            assert_array_equal(self.kv.pushpull(key, np.ones(SIZE, np.float32)), np.float32(self.weight))


def assert_holds_the_first_step(folder):
    with gw.create("local") as kv:
        kv.load(folder)
        for key in KEYS:
            assert_array_equal(kv.pushpull(key, np.ones(SIZE, np.float32)), -2.5)


def flip(position):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[position] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = [
    (flip(0), "corrupt"),
    (flip(40), "corrupt"),
    (flip(-1), "corrupt"),
    (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
    (lambda path: os.truncate(path, 0), "truncated"),
    (os.remove, "missing|no such file"),
]


def test_damage_to_any_file(run_threads, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"

    def work(create):
        kv = create()
        training = Training(kv)
        kv.save(good)
        training.step()
        names = sorted(path.name for path in good.glob("gradwire-*"))
        assert len(names) == 4
        for name in names:
            for damage, complaint in DAMAGE:
                if kv.rank == 0:
                    shutil.copytree(good, bad, dirs_exist_ok=True)
                    damage(bad / name)
                with pytest.raises(gw.ArgumentError, match=complaint) as caught:
                    kv.load(bad)
                assert name in str(caught.value)
        training.step()

    run_threads(work, servers=2)
    assert_holds_the_first_step(good)


@pytest.mark.parametrize("wrong", [np.zeros(SIZE + 1, np.float32), np.zeros(SIZE, np.int32)], ids=["shape", "dtype"])
def test_a_key_of_another_shape_or_dtype(run_threads, local, tmp_path, wrong):
    local.init(["a", "a new key", "b"], [np.ones(SIZE, np.float32), np.ones(2), wrong])
    local.save(tmp_path / "other")

    def work(create):
        kv = create()
        training = Training(kv)
        with pytest.raises(gw.MismatchError, match=rf'"b".*{wrong.dtype} \({wrong.size},\)'):
            kv.load(tmp_path / "other")
        training.step()
        kv.init("a new key", np.arange(5))
        assert_array_equal(kv.pull("a new key"), np.arange(5))

    run_threads(work)


def test_a_path_that_is_not_a_folder(run_threads, tmp_path):
    (tmp_path / "file").write_text("mine")

    def work(create):
        kv = create()
        training = Training(kv)
        with pytest.raises(gw.ResourceError, match="not a directory"):
            kv.save(tmp_path / "file")
        with pytest.raises(gw.ArgumentError, match=r"no checkpoint in .*absent"):
            kv.load(tmp_path / "absent")
        training.step()

    run_threads(work)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_saver_that_never_lets_go(tmp_path):
    with gw.create("dist_sync", timeout=2) as kv, open(tmp_path / ".gradwire-lock", "w") as lock:
        kv.init("k", np.ones(1))
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(gw.TimeoutError, match="another save"):
            kv.save(tmp_path)
        fcntl.flock(lock, fcntl.LOCK_UN)
        kv.save(tmp_path)


def test_a_member_that_has_left(run_threads, tmp_path):
    def work(create):
        kv = create()
        training = Training(kv)
        kv.save(tmp_path / "checkpoint")
        training.step()
        if kv.rank == 1:
            kv.close()
            return
        with pytest.raises(gw.PeerLostError, match=r"(worker|rank) 1"):
            kv.save(tmp_path / "checkpoint")

    run_threads(work, servers=1)
    assert_holds_the_first_step(tmp_path / "checkpoint")


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def save_on_a_full_disk(folder):
    kv = gw.create("dist_sync")
    training = Training(kv)
    kv.save(folder)
    before = sorted(os.listdir(folder))
    training.step()
    original, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit_files(5 * SIZE)
    with pytest.raises(gw.ResourceError, match=r"weights\.safetensors.*too large"):
        kv.save(folder)
    limit_files(original)
    assert sorted(os.listdir(folder)) == before
    training.step()
    kv.save(folder / "retry")


def test_a_full_disk(run_workers, tmp_path):
    run_workers(save_on_a_full_disk, tmp_path / "checkpoint", servers=1)
    assert_holds_the_first_step(tmp_path / "checkpoint")


def die_while_saving(folder):
    kv = gw.create("dist_sync")
    training = Training(kv)
    kv.save(folder)
    training.step()
    kv.init("slow to write", np.zeros(1 << 26, np.float32))

    def die_in_the_weights_file():
        while len(list(folder.glob("*.weights.safetensors"))) < 2:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)

    if kv.rank == 0:
        threading.Thread(target=die_in_the_weights_file).start()
    with pytest.raises(gw.PeerLostError, match=r"(worker|rank) 0"):
        kv.save(folder)


def test_a_kill_while_saving(new_job, local, tmp_path):
    folder = tmp_path / "checkpoint"
    new_job().start(die_while_saving, folder).wait(expect={"worker0": -signal.SIGKILL})
    assert len(list(folder.glob("*.weights.safetensors"))) == 2
    assert_holds_the_first_step(folder)
    local.save(folder)
    assert len(list(folder.glob("gradwire-*"))) == 4
