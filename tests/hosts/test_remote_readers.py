"""Readers on other hosts than the job's, set up as the launcher's line says."""

import re
import sys

import numpy as np
import pytest
from test_encryption import KEY, VALUE, capture

GRADWIRE = [sys.executable, "-m", "gradwire"]
TRAINER = f"""
import time, numpy as np, gradwire as gw
kv, value = gw.create("dist_sync"), np.full((512, 512), {VALUE.item()})
kv.init({KEY!r}, value)
if kv.rank == 0:
    kv.publish({{{KEY!r}: value}})
    print("published")
time.sleep(600)
"""
READER = f"""
import sys, numpy as np, gradwire as gw
with gw.connect(sys.argv[1], timeout=30) as reader:
    reader.fetch({{{KEY!r}: (fetched := np.zeros((512, 512)))}})
    print(*np.unique([fetched, reader.row_sparse_pull({KEY!r}, range(512))]))
"""


@pytest.mark.parametrize("layout", ["alone", "one host", "ssh"])
def test_a_reader_on_another_host_is_served_and_encrypted(cluster, tmp_path, layout):
    (tmp_path / "hosts").write_text("node2\nnode0\n")
    options = {"alone": ["-n", "1"], "one host": ["-n", "2", "-s", "1"], "ssh": ["-H", tmp_path / "hosts"]}[layout]
    env = {} if layout == "ssh" else {"GRADWIRE_RENDEZVOUS": f"tcp://{cluster.addresses[0]}:29400"}
    with cluster.start(0, *GRADWIRE, "launch", *options, "--", sys.executable, "-c", TRAINER, env=env) as launcher:
        try:
            line = launcher.stderr.readline()
            assert "published" in launcher.stdout.readline(), launcher.stderr.read()
            rendezvous, host = re.search(r'connect\("(.*)"\).*`gradwire token` prints on (.*)', line).groups()
            assert host == ("node2" if layout == "ssh" else "this host")
            token = cluster.run(2 if layout == "ssh" else 0, *GRADWIRE, "token").stdout.strip()

            def read():
                result = cluster.run(1, sys.executable, "-c", READER, rendezvous, env={"GRADWIRE_TOKEN": token})
                assert result.returncode == 0, result.stderr
                assert np.float64(result.stdout) == VALUE

            packets = capture(cluster, tmp_path, read)
        finally:
            launcher.terminate()
    assert len(packets) > 512 * 512 * 8 and token not in line
    for secret in (KEY.encode(), VALUE.tobytes(), token.encode()):
        assert secret not in packets
