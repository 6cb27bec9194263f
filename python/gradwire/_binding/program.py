"""Drains a server program's queue of events into Python callbacks."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from gradwire._binding import abi
from gradwire._binding.batch import Key
from gradwire._binding.memory import new_array
from gradwire._binding.requests import SLICE_SECONDS
from gradwire.errors import CancelledError, Error

Updater = Callable[[Key, int, NDArray[Any], NDArray[Any]], object]
CommandHandler = Callable[[int, bytes, int], bytes | None]

_log = logging.getLogger("gradwire")


class ServerProgram:
    """Callbacks get copies, so whatever they keep, and whatever a traceback keeps, outlives its event."""

    def __init__(self, updater: Updater | None, command_handler: CommandHandler | None) -> None:
        self._library = abi.library()
        self._updater = updater
        self._command_handler = command_handler
        self._handle = self._library.Handle()
        # Closing frees every event, so their memory is touched only under this lock, and only while not stopped.
        self._lock = threading.Lock()
        self._stopped = False
        self._interruption: BaseException | None = None

    def run(self, options: abi.Options, threads: int) -> None:
        """The calling thread is one of `threads`. An interrupt does not wait for the others' callbacks."""
        events = abi.EVENT_UPDATE * (self._updater is not None)
        events |= abi.EVENT_COMMAND * (self._command_handler is not None)
        helpers = [threading.Thread(target=self._help, name="gradwire-server", daemon=True) for _ in range(threads - 1)]
        try:
            self._library.gw_server_open(options, events, self._handle)
            for helper in helpers:
                helper.start()
            self._drain()
            for helper in helpers:
                while helper.is_alive() and self._interruption is None:
                    helper.join(SLICE_SECONDS)
        finally:
            with self._lock:
                self._stopped = True
            failure = self._library.gw_server_close(self._handle.value)
        if self._interruption is not None:
            raise self._interruption
        if failure is not None:
            raise failure

    def _help(self) -> None:
        try:
            self._drain()
        except BaseException as interruption:
            self._interruption = interruption

    def _drain(self) -> None:
        while self._interruption is None and not self._stopped:
            try:
                fields = self._library.gw_server_next(self._handle.value, SLICE_SECONDS)
            except Error as failure:
                if isinstance(failure, CancelledError) or self._stopped:
                    return
                raise
            if fields is not None and not self._stopped:
                self._handle_event(abi.Event(*fields))

    def _handle_event(self, event: abi.Event) -> None:
        is_update = event.kind == abi.EVENT_UPDATE
        try:
            (self._update if is_update else self._command)(event)
        except BaseException as failure:
            summary = "".join(traceback.format_exception_only(failure)).strip().replace("\0", "\\0")
            self._answer(event, failure=summary.encode(errors="backslashreplace"))
            if not isinstance(failure, Exception):
                raise
            _log.exception("the server's %s failed", "updater" if is_update else "command handler")

    def _update(self, event: abi.Event) -> None:
        assert self._updater is not None
        with self._lock:
            if self._stopped:
                return
            key, code, length, gradient_address, value_address = self._library.read_update(event.raw)
            gradient, value = _copy_of(gradient_address, code, length), _copy_of(value_address, code, length)
        # The updater gets a view, so that it cannot resize or retype what is copied back.
        view = value.view()
        returned = self._updater(key, event.offset, gradient, view)
        if returned is not None and returned is not view and hasattr(returned, "shape"):
            raise TypeError("the updater returned a new array; change `value` in place, as in `value -= gradient`")
        with self._lock:
            if not self._stopped:
                self._library.copy_memory(value_address, self._library.address_of(value), value.nbytes)
        self._answer(event)

    def _command(self, event: abi.Event) -> None:
        assert self._command_handler is not None
        with self._lock:
            if self._stopped:
                return
            body = self._library.read_command(event.raw)
        reply = self._command_handler(event.head, body, event.sender)
        self._answer(event, b"" if reply is None else abi.command_bytes(reply, "the command handler's reply"))

    def _answer(self, event: abi.Event, reply: bytes = b"", failure: bytes | None = None) -> None:
        # It fails only once the server has stopped, and closing tells why.
        self._library.gw_server_answer(self._handle.value, event.id, reply, failure)


def _copy_of(address: int, dtype_code: int, length: int) -> NDArray[Any]:
    library, array = abi.library(), new_array(abi.dtype_name(dtype_code), (length,))
    library.copy_memory(library.address_of(array), address, array.nbytes)
    return array
