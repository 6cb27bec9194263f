"""Drains a server program's queue of events into Python callbacks."""

from __future__ import annotations

import ctypes
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from gradwire import _abi
from gradwire._batch import Key
from gradwire._memory import new_array
from gradwire._requests import SLICE_SECONDS

Updater = Callable[[Key, int, NDArray[Any], NDArray[Any]], object]
CommandHandler = Callable[[int, bytes, int], bytes | None]

_log = logging.getLogger("gradwire")


class ServerProgram:
    """Callbacks get copies, so whatever they keep, and whatever a traceback keeps, outlives its event."""

    def __init__(self, updater: Updater | None, command_handler: CommandHandler | None) -> None:
        self._library = _abi.library()
        self._updater = updater
        self._command_handler = command_handler
        self._handle = ctypes.c_uint64()
        # Closing frees every event, so their memory is touched only under this lock, and only while not stopped.
        self._lock = threading.Lock()
        self._stopped = False
        self._interruption: BaseException | None = None

    def run(self, options: _abi.Options, threads: int) -> None:
        """The calling thread is one of `threads`. An interrupt does not wait for the others' callbacks."""
        events = _abi.EVENT_UPDATE * (self._updater is not None)
        events |= _abi.EVENT_COMMAND * (self._command_handler is not None)
        helpers = [threading.Thread(target=self._help, name="gradwire-server", daemon=True) for _ in range(threads - 1)]
        try:
            _abi.check(self._library.gw_server_open(options, events, self._handle))
            for helper in helpers:
                helper.start()
            self._drain()
            for helper in helpers:
                while helper.is_alive() and self._interruption is None:
                    helper.join(SLICE_SECONDS)
        finally:
            with self._lock:
                self._stopped = True
            status = self._library.gw_server_close(self._handle)
        if self._interruption is not None:
            raise self._interruption
        _abi.check(status)

    def _help(self) -> None:
        try:
            self._drain()
        except BaseException as interruption:
            self._interruption = interruption

    def _drain(self) -> None:
        event = _abi.Event()
        while self._interruption is None:
            event.struct_size = ctypes.sizeof(event)
            status = self._library.gw_server_next(self._handle, SLICE_SECONDS, event)
            if status == _abi.CANCELLED or self._stopped:
                return
            if status != _abi.PENDING:
                _abi.check(status)
                self._handle_event(event)

    def _handle_event(self, event: _abi.Event) -> None:
        is_update = event.kind == _abi.EVENT_UPDATE
        try:
            (self._update if is_update else self._command)(event)
        except BaseException as failure:
            summary = "".join(traceback.format_exception_only(failure)).strip().replace("\0", "\\0")
            self._answer(event, failure=summary.encode(errors="backslashreplace"))
            if not isinstance(failure, Exception):
                raise
            _log.exception("the server's %s failed", "updater" if is_update else "command handler")

    def _update(self, event: _abi.Event) -> None:
        assert self._updater is not None
        with self._lock:
            if self._stopped:
                return
            name = event.key.name
            key = event.key.number if name is None else name.decode(errors="surrogateescape")
            gradient, value = _copy_of(event.gradient), _copy_of(event.value)
        # The updater gets a view, so that it cannot resize or retype what is copied back.
        view = value.view()
        returned = self._updater(key, event.offset, gradient, view)
        if returned is not None and returned is not view and hasattr(returned, "shape"):
            raise TypeError("the updater returned a new array; change `value` in place, as in `value -= gradient`")
        with self._lock:
            if not self._stopped and value.nbytes:
                ctypes.memmove(event.value.data, value.ctypes.data, value.nbytes)
        self._answer(event)

    def _command(self, event: _abi.Event) -> None:
        assert self._command_handler is not None
        with self._lock:
            if self._stopped:
                return
            body = ctypes.string_at(event.body, event.body_size)
        reply = self._command_handler(event.head, body, event.sender)
        self._answer(event, b"" if reply is None else _abi.command_bytes(reply, "the command handler's reply"))

    def _answer(self, event: _abi.Event, reply: bytes = b"", failure: bytes | None = None) -> None:
        # It fails only once the server has stopped, and closing tells why.
        self._library.gw_server_answer(self._handle, event.id, reply, len(reply), failure)


def _copy_of(tensor: _abi.Tensor) -> NDArray[Any]:
    array = new_array(_abi.dtype_name(tensor.dtype), (tensor.shape[0],))
    if array.nbytes:
        ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return array
