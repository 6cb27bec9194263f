"""What a server program's callbacks can learn of their event."""

import numpy as np
import pytest

import gradwire as gw
from gradwire import current_event


def test_callbacks_tell_stores_senders_and_servers_apart(run_threads):
    updates = set()

    def updater(key, offset, gradient, value):
        updates.add((current_event().customer_id, current_event().sender, gradient[0]))

    def handler(head, body, sender):
        event = current_event()
        return bytes([event.customer_id, event.sender, event.server_rank])

    def work(create):
        for kv in create(customer_id=5), create("dist_async", customer_id=7):
            kv.init("w", np.zeros(1))
            kv.pushpull("w", np.full(1, kv.rank + 1.0))
            assert kv.send_command(0) == [bytes([kv.customer_id, kv.rank, server]) for server in range(2)]

    run_threads(work, servers=2, updater=updater, command_handler=handler, threads=2)
    assert updates == {(5, None, 3), (7, 0, 1), (7, 1, 2)}


def test_there_is_no_event_outside_a_callback():
    with pytest.raises(gw.ArgumentError, match="inside an updater"):
        current_event()
