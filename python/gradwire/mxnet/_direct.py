"""A call for one key, whole or by rows, as an operation that the extension runs with no Python after the call.

Gluon makes such a call for every parameter. An operation that runs Python takes the GIL on an engine thread and again
on the completion thread, which costs several times what a small exchange does. The thread here lends itself to the
extension, and comes back only to look for Ctrl-C and to let go of stores.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from mxnet.base import check_call

from gradwire._binding import abi
from gradwire._binding.batch import Key
from gradwire._binding.interrupts import Interrupts
from gradwire.mxnet import _native


class Target(NamedTuple):
    """What the extension needs to know of a key. An array of any other form is declined."""

    key: Key
    form: abi.View
    mxnet_dtype: int
    # The handle of the key's turn.
    turn: int
    # Whether it takes one row_sparse array, in place of dense ones.
    by_rows: bool = False


class Direct:
    def __init__(self, on_failure: Callable[[Any, BaseException, _native.Completion], None]) -> None:
        """`on_failure(owner, failure, completion)` must end the operation, on whichever thread it is called."""
        self._on_failure = on_failure
        # Taken directly, since entering a Condition runs Python code.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        # By turn. They keep the stores open until the engine has no operation left.
        self._owners: dict[int, Any] = {}
        self._interrupts = Interrupts()
        self._thread: threading.Thread | None = None

    def submit(self, store: int, target: Target, owner: Any, value: Any, out: Any, ids: Any, priority: int) -> bool:
        """Either array may be None. `ids` are sorted and distinct for a pull of rows, and otherwise None.

        Returns False, having done nothing, unless the arrays fit the target and are in host memory.
        """
        library = abi.library()
        handles = None if value is None else value.handle.value, None if out is None else out.handle.value
        with self._lock:
            if not library.mxnet_is_busy():
                self._wake()
            self._owners[target.turn] = owner
            try:
                status = library.mxnet_submit(store, target, *handles, ids, priority)
            except abi.NotPlain:
                return False
        if status:
            check_call(status)
        return True

    def _wake(self) -> None:
        if self._thread is None:
            abi.library().mxnet_bind(_native.function_table(), self._fail)
            thread = threading.Thread(target=self._run, name="gradwire-mxnet", daemon=True)
            thread.start()
            self._thread = thread
        self._interrupts.begin_wait()
        self._changed.notify()

    def _fail(self, turn: int, failure: BaseException, completion: bytes) -> None:
        self._on_failure(self._owners[turn], failure, _native.Completion.from_buffer_copy(completion))

    def _run(self) -> None:
        library = abi.library()
        while True:
            self._await_work()
            progressed = library.mxnet_complete()
            with self._lock:
                if progressed:
                    self._interrupts.note_progress()
                elif self._interrupts.should_end_wait():
                    library.mxnet_cancel()

    def _await_work(self) -> None:
        is_busy = abi.library().mxnet_is_busy
        while True:
            with self._lock:
                if is_busy():
                    return
                finished, self._owners = self._owners, {}
                if not finished:
                    self._changed.wait()
            # Without the lock, since this may close a store.
            finished.clear()
