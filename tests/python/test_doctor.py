"""`gradwire doctor` on one host."""

import os
import subprocess
import sys

import gradwire as gw


def doctor(folder, **variables):
    environment = {**os.environ, "XDG_CONFIG_HOME": str(folder), **variables}
    command = [sys.executable, "-m", "gradwire", "doctor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    findings = [line.split(None, 2) for line in result.stdout.splitlines()]
    return result.returncode, {topic: f"{verdict} {text}" for verdict, topic, text in findings}


def test_a_healthy_host_runs_a_job_and_gains_no_file(tmp_path):
    status, findings = doctor(tmp_path)
    assert status == 0
    assert findings.keys() >= {"hosts", "versions", "kernels", "token", "interface", "transport", "job"}
    assert findings["kernels"].endswith(gw.build_info()["kernels"])
    assert findings["transport"].endswith("shm to 1 peer(s)")
    assert list(tmp_path.iterdir()) == []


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
