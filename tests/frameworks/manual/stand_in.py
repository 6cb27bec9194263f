"""The training program of the manual's commands, in whichever role it is given."""

import os
import time

import numpy as np

import gradwire as gw

if gw.role() == "worker":
    with gw.create("dist_sync") as kv:
        kv.init("w", np.zeros(4))
        assert (kv.pushpull("w", np.ones(4)) == kv.num_workers).all()
        print("trained", flush=True)
        # Metrics are served only while the job runs.
        while "GRADWIRE_METRICS" in os.environ and not os.path.exists("commands-ended"):
            time.sleep(0.02)
else:
    {"server": gw.run_server, "scheduler": gw.run_scheduler}[gw.role()]()
