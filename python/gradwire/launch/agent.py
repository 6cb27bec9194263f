"""Runs on each other host, under sshd, and does there what the launcher asks. See `link` for the messages.

However it ends, its reapers see their sockets close, and stop all that it has started.
"""

import base64
import contextlib
import json
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any

from gradwire.errors import Error
from gradwire.launch import link, reaper
from gradwire.launch.machine import LocalChild, LocalMachine, Order

_FIRST_BEAT_SECONDS = 600.0
# One read empties a pipe, so a status never overtakes the output before it, which a slow reader would then lose.
_LARGEST_PIPE_BYTES = 1024 * 1024


class _Agent:
    def __init__(self) -> None:
        self._machine = LocalMachine()
        self._children: dict[int, LocalChild] = {}
        self._input = -1
        self._patience = _FIRST_BEAT_SECONDS
        self._output_lock = threading.Lock()

    def run(self) -> None:
        """Writes nothing once a process runs, so a launcher whose reader has stalled can still stop the job."""
        self._write(b"\n" + link.GREETING + link.VERSION + b"\n")
        for message in self._messages():
            if "beat" in message:
                self._patience = message["beat"]
            elif "ask" in message:
                self._answer(message["ask"], message["arguments"])
            elif "start" in message:
                self._start(message["start"], message["order"])
            elif "input" in message:
                threading.Thread(target=self._feed, args=[base64.b64decode(message["input"])], daemon=True).start()
            else:
                self._children[message["stop"]].stop(message["signal"])

    def _messages(self) -> Iterator[dict[str, Any]]:
        """Ends when the launcher has gone or fallen silent."""
        held = b""
        while select.select([0], [], [], self._patience)[0] and (data := os.read(0, link.BLOCK_BYTES)):
            *lines, held = (held + data).split(b"\n")
            yield from map(json.loads, lines)

    def _write(self, data: bytes) -> None:
        with self._output_lock, contextlib.suppress(ConnectionError):
            while data:
                data = data[os.write(1, data) :]

    def _answer(self, question: str, arguments: dict[str, Any]) -> None:
        try:
            self._write(link.encode(answer=self._machine.ask(question, **arguments)))
        except (Error, OSError) as error:
            self._write(link.encode(error=str(error)))

    def _start(self, number: int, order: Order) -> None:
        reaper.allow_descriptors(len(self._children) + 1)
        reader = None
        if order["reads_input"]:
            reader, self._input = os.pipe()
        self._children[number] = self._machine.start(order, reader)
        if reader is not None:
            os.close(reader)
        threading.Thread(target=self._relay, args=[number], daemon=True).start()

    def _feed(self, data: bytes) -> None:
        """The launcher sends the next block only when asked, so one of these runs at a time."""
        if not data:
            os.close(self._input)
            return
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._input, data) :]
            self._write(link.encode(wants_input=True))

    def _relay(self, number: int) -> None:
        child = self._children[number]
        streams = {child.stdout.fileno(): 0, child.stderr.fileno(): 1}
        poller = select.poll()
        for descriptor in (*streams, child.channel.fileno()):
            poller.register(descriptor, select.POLLIN)
        reaper_status = None
        # After the reaper, only what is already in the pipes counts: a stranger may hold their other ends.
        while ready := poller.poll(None if reaper_status is None else 0):
            for descriptor, _ in ready:
                if descriptor not in streams:
                    if message := child.channel.receive():
                        self._write(link.encode(id=number, **message))
                        continue
                    reaper_status = child.reap()
                elif data := os.read(descriptor, _LARGEST_PIPE_BYTES):
                    self._write(
                        link.encode(id=number, stream=streams[descriptor], data=base64.b64encode(data).decode())
                    )
                    continue
                poller.unregister(descriptor)
        self._write(link.encode(id=number, gone=reaper_status))


def main() -> None:
    # As if this Python's environment had been activated, so that `python` in the command means the same one.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    _Agent().run()


if __name__ == "__main__":
    main()
