"""`gradwire serve`, as a process, on the stored checkpoints of both formats."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import gradwire as gw
from gradwire._cli.commands import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_it_serves_what_a_load_gives_and_moves_from_one_format_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TOKEN", "the secret")
    rendezvous, link = f"file://{tmp_path}/served", tmp_path / "latest"
    stored = [FIXTURES / name for name in ("checkpoint-v1", "checkpoint-v1-tables", "checkpoint-v2/chain")]
    link.symlink_to(stored[0])
    command = [sys.executable, "-m", "gradwire", "serve", link, "--rendezvous", rendezvous]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            with gw.connect(rendezvous, token=gw.reader_token(), timeout=60) as reader:
                for version, folder in enumerate(stored):
                    (tmp_path / "next").symlink_to(folder)
                    (tmp_path / "next").replace(link)
                    while version and "newer save" not in server.stderr.readline():
                        assert server.poll() is None
                    assert_serves(reader, folder)
        finally:
            server.terminate()
        assert "the secret" not in server.stderr.read()
    assert server.returncode == 0


def assert_serves(reader, folder):
    with gw.create("local") as loaded:
        loaded.load(folder)
        keys = reader.keys()
        assert keys
        for key in keys:
            try:
                assert_array_equal(reader.pull(key), loaded.pull(key))
            except gw.ArgumentError:  # a table, which scan_rows confirms
                ids = np.concatenate([np.arange(5), *(ids for ids, _ in loaded.scan_rows(key))])
                assert_array_equal(reader.row_sparse_pull(key, ids), loaded.row_sparse_pull(key, ids))


def test_it_names_what_it_cannot_serve(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GRADWIRE_LOG", "error")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", str(tmp_path)]) != 0
    assert "there is no checkpoint" in capsys.readouterr().err
    damaged = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "damaged")
    (weights,) = damaged.glob("*.weights.*")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    assert main(["serve", str(damaged)]) != 0
    assert weights.name in capsys.readouterr().err
