"""`gradwire doctor` on one host."""

import os
import subprocess
import sys

from harness import forbid_direct_reads

import gradwire as gw


def doctor(folder, confine=None, **variables):
    environment = {**os.environ, "XDG_CONFIG_HOME": str(folder), **variables}
    command = [sys.executable, "-m", "gradwire", "doctor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, preexec_fn=confine)
    findings = [line.split(None, 2) for line in result.stdout.splitlines()]
    return result.returncode, {topic: f"{verdict} {text}" for verdict, topic, text in findings}


def test_a_healthy_host_runs_a_job_and_gains_no_file(tmp_path):
    status, findings = doctor(tmp_path)
    assert status == 0
    assert findings.keys() >= {"hosts", "versions", "kernels", "token", "interface", "transport", "job"}
    assert findings["kernels"].endswith(gw.build_info()["kernels"])
    assert findings["transport"].endswith("shm to 1 peer(s)")
    assert findings["encryption"].endswith("not encrypted, within this host: shm to 1 peer(s)")
    assert findings["memory"].startswith("ok") and "directly" in findings["memory"]
    assert list(tmp_path.iterdir()) == []


def test_a_host_that_forbids_direct_reads_is_said_to_stage(tmp_path):
    status, findings = doctor(tmp_path, forbid_direct_reads, GRADWIRE_ENCRYPTION="off")
    assert status == 0
    assert findings["encryption"].startswith("note") and "GRADWIRE_ENCRYPTION=off" in findings["encryption"]
    assert findings["memory"].startswith("note") and "staged" in findings["memory"]


def test_bad_settings_are_problems_with_remedies(tmp_path):
    status, findings = doctor(tmp_path, GRADWIRE_INTERFACE="absent0")
    assert status == 1
    assert findings["settings"].startswith("PROBLEM") and "one of: lo (127.0.0.1)" in findings["settings"]

    (tmp_path / "gradwire").mkdir()
    (tmp_path / "gradwire" / "token").write_text("hush-hush")
    (tmp_path / "gradwire" / "token").chmod(0o644)
    status, findings = doctor(tmp_path)
    assert status == 1
    assert "chmod 600" in findings["settings"] and "hush-hush" not in str(findings)
