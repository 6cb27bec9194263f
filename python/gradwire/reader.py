"""Reads a store from outside its job."""

from __future__ import annotations

import atexit
import concurrent.futures
import json
import numbers
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradwire._binding import abi, cuda
from gradwire._binding.abi import NotPlain
from gradwire._binding.arrays import ArrayLoan
from gradwire._binding.batch import Batch, Key
from gradwire._binding.memory import UPDATE, Loan, numpy_dtype
from gradwire._binding.options import make_options
from gradwire._binding.requests import SLICE_SECONDS
from gradwire._binding.row_calls import RowBatch
from gradwire.errors import ArgumentError, Error, MismatchError

__all__ = ["Reader", "connect", "reader_token"]

T = TypeVar("T")

_VERSIONS = range(2**63)
_MOST_FORMS = 65536
_DOWNLOAD_POLL_SECONDS = 100e-6

_open: weakref.WeakSet[Reader] = weakref.WeakSet()


def connect(
    rendezvous: str | None = None,
    *,
    token: str | None = None,
    customer_id: int | None = None,
    timeout: float | None = None,
) -> Reader:
    """Connects to a store of a running job, or to `gradwire serve`, and waits until that store is open.

    The rendezvous and the token come from the environment, or else from your only job on this host. By default the
    store is the first that the job created. `timeout` is how long a call may make no progress.
    """
    return Reader(make_options(rendezvous=rendezvous, token=token, customer_id=customer_id, timeout=timeout))


def reader_token(rendezvous: str | None = None, *, token: str | None = None) -> str:
    """A token that can only read. It is derived from `token`, GRADWIRE_TOKEN, or that of your job on this host."""
    return abi.library().gw_reader_token(make_options(rendezvous=rendezvous, token=token))


class Reader:
    """One store as a process outside its job sees it. Make one with gradwire.connect.

    Any thread may call it, and it stays usable after any failure. Nothing that it does holds up the job.
    """

    def __init__(self, options: abi.Options) -> None:
        library = abi.library()
        handle = library.Handle()
        try:
            library.gw_connect(options, handle)
        except BaseException:
            library.gw_reader_close(handle.value)
            raise
        self._handle = handle.value
        self._close = weakref.finalize(self, _close, handle.value)
        self._close.atexit = False
        self._exiting = False
        # The dtypes and shapes of keys, for making outputs.
        self._forms: dict[Key, tuple[str, tuple[int, ...]]] = {}
        self._rows: dict[Key, tuple[np.dtype[Any], int]] = {}
        self._fetches_through_copies = False
        _open.add(self)

    def fetch(self, arrays: Mapping[str, Any], newer_than: int = 0, timeout: float | None = None) -> int:
        """Fills the arrays with the newest version, once that is newer than `newer_than`, and returns its number.

        It raises TimeoutError if none appears within `timeout` seconds, and MismatchError if the names, dtypes or
        shapes differ. Nothing has been written then. If it fails midway it says so, and the next fetch repairs them.
        """
        library, wanted = abi.library(), _wanted(newer_than, timeout)
        if self._fetches_through_copies:
            # Otherwise a poll that finds nothing new would copy the whole model.
            self._ask(library.gw_reader_describe, *wanted)
        loan, version = ArrayLoan(), library.Handle()
        # The arrays are read too, since only what differs from them is sent.
        lent = loan.arrays(arrays, UPDATE)
        self._fetches_through_copies = bool(loan.copy_backs)
        try:
            self._run(loan, library.gw_reader_fetch, lent, *wanted, version)
        finally:
            if version.value:
                loan.note_writes()
        return version.value

    def describe(self, newer_than: int = 0, timeout: float | None = None) -> dict[str, Any]:
        """Waits as fetch does. Returns the "version", and its "arrays", each with a "name", "dtype" and "shape"."""
        found: dict[str, Any] = json.loads(self._ask(abi.library().gw_reader_describe, *_wanted(newer_than, timeout)))
        for array in found["arrays"]:
            array["shape"] = tuple(array["shape"])
        return found

    def keys(self) -> list[Key]:
        """The store's keys and tables."""
        found: list[Key] = json.loads(self._ask(abi.library().gw_reader_keys))
        return found

    def pull(self, key: Key | Sequence[Key], out: Any = None) -> Any:
        """Returns the key's current value, in `out` or in a new NumPy array. It holds no round up."""
        if out is None:
            return self._with_new_outs(lambda: self.pull(key, Batch(key, self._form).new_outs(self._handle)))
        start = abi.library().gw_reader_pull
        if not self._try_run(start, key, out):
            batch = Batch(key)
            self._run(batch.loan, start, *batch.outs(out))
        return out

    def row_sparse_pull(self, key: Key | Sequence[Key], row_ids: Any, out: Any = None) -> Any:
        """Like pull, for some rows in the order asked. It admits no row to a table, and keeps none from ageing."""
        if out is not None:
            if self._try_run(abi.library().gw_reader_row_sparse_pull, key, row_ids, out):
                return out
            return self._pull_rows(key, row_ids, out)
        if type(key) in (str, int) and (rows := self._rows.get(key)) and hasattr(row_ids, "shape"):  # type: ignore[arg-type]
            out = np.empty((*row_ids.shape, rows[1]), rows[0])
            try:
                if self._try_run(abi.library().gw_reader_row_sparse_pull, key, row_ids, out):
                    return out
            except (ArgumentError, MismatchError):
                pass  # The key may have a new form, which the general path finds.
        return self._with_new_outs(lambda: self._pull_rows(key, row_ids, None))

    def stats(self) -> dict[str, Any]:
        """This reader's counters, such as "bytes_sent" and "bytes_received"."""
        try:
            stats: dict[str, Any] = json.loads(abi.library().gw_reader_stats(self._handle))
        except Error as failure:
            self._raise(failure)
        return stats

    def close(self) -> None:
        """Cancels the calls of other threads. Closing again does nothing."""
        self._close()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a gradwire reader cannot be pickled or copied; call gradwire.connect in each process")

    def __repr__(self) -> str:
        return f"<gradwire.Reader{'' if self._close.alive else ', closed'}>"

    def _pull_rows(self, key: Key | Sequence[Key], row_ids: Any, out: Any) -> Any:
        batch = RowBatch(key, self._form)
        arguments, out = batch.pulled(self._handle, row_ids, out)
        self._run(batch.loan, abi.library().gw_reader_row_sparse_pull, *arguments)
        return out

    def _form(self, _handle: int, key: Key) -> tuple[str, tuple[int, ...]]:
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= _MOST_FORMS:
                self._forget_forms()
            code, shape = self._ask(abi.library().gw_reader_key_info, key)
            form = self._forms[key] = abi.dtype_name(code), shape
            if len(shape) == 2:
                self._rows[key] = numpy_dtype(form[0]), shape[1]
        return form

    def _forget_forms(self) -> None:
        self._forms.clear()
        self._rows.clear()

    def _with_new_outs(self, call: Callable[[], T]) -> T:
        """A newer checkpoint may give a key another form than the one that is remembered."""
        try:
            return call()
        except (ArgumentError, MismatchError):
            self._forget_forms()
        return call()

    def _try_run(self, start: abi.Start, *arguments: object) -> bool:
        """Makes a call with the caller's own arguments. Returns False, having done nothing, if it cannot."""
        try:
            start(self._handle, *arguments)
        except NotPlain:
            return False
        except Error as failure:
            self._raise(failure)
        return True

    def _run(self, loan: Loan, start: abi.Start, *arguments: object) -> None:
        """Makes a call with arguments that have been prepared, and whose memory is in `loan`."""
        staging = loan.staging
        try:
            while staging is not None and not staging.downloaded():
                time.sleep(_DOWNLOAD_POLL_SECONDS)
            start(self._handle, *arguments)
            loan.copy_back()
        except Error as failure:
            self._raise(failure)
        finally:
            if staging is not None:
                cuda.follow(staging.uploads)
                staging.release()

    def _ask(self, function: Callable[..., T], *arguments: object) -> T:
        """For a function with no request to cancel. It borrows nothing, so after Ctrl-C it is left to end alone."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()
        handle = self._handle

        def ask() -> None:
            try:
                answer.set_result(function(handle, *arguments))
            except BaseException as failure:
                answer.set_exception(failure)

        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=ask, name="gradwire-reader", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                ask()  # An exiting interpreter starts no threads.
            while not answer.done():
                thread.join(SLICE_SECONDS)
        else:
            ask()
        try:
            return answer.result()
        except Error as failure:
            self._raise(failure)

    def _raise(self, failure: Error) -> NoReturn:
        if self._exiting and threading.current_thread() is not threading.main_thread():
            # It ends a daemon thread with no traceback.
            raise SystemExit from None
        if isinstance(failure, ArgumentError) and not self._close.alive:
            raise ArgumentError("this reader is closed; connect again") from None
        raise failure


def _wanted(newer_than: int, timeout: float | None) -> tuple[int, float]:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ArgumentError(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    return abi.c_integer(newer_than, "newer_than", _VERSIONS), abi.UNSET if timeout is None else float(timeout)


def _close(handle: int) -> None:
    if abi.in_use():
        abi.library().gw_reader_close(handle)


@atexit.register
def _close_all() -> None:
    """Takes the arrays of daemon threads back from the library before the interpreter frees them."""
    for reader in list(_open):
        reader._exiting = True
        reader.close()
