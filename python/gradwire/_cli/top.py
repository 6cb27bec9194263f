"""`gradwire top`: surveys a job again and again, and shows each survey."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator

from gradwire import errors
from gradwire._binding.survey import locate, survey
from gradwire._cli import top_view
from gradwire._cli.top_view import Survey

# The alternate screen, with no cursor and no wrapping.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


# How long a replicated job's rendezvous may lead nowhere while another process takes it over.
_TAKEOVER_SECONDS = 3.0


def run(
    rendezvous: str | None, *, once: bool, as_json: bool, partitions: bool, interval: float, timeout: float | None
) -> int:
    once = once or partitions
    try:
        # The record that has the token goes with the scheduler, which a replicated job outlives.
        token = locate(rendezvous)["token"] or None
        first = _interruptible_survey(rendezvous, token, timeout)
    except errors.Error as error:
        # A list of jobs has paths in it.
        raise type(error)("\n".join(map(top_view.printable, str(error).split("\n")))) from None
    live = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not (once or as_json)
    with _own_screen() if live else contextlib.nullcontext():
        for job in [first] if once else _follow(first, token, interval, timeout):
            if as_json:
                _write(json.dumps(job) + "\n")
            elif partitions:
                _write("\n".join(top_view.partition_lines(first)) + "\n")
            elif live:
                _redraw(job)
            else:
                _write("\n".join(top_view.lines(job)) + ("\n" if once else "\n\n"))
    if not once:
        print("The job has ended.", file=sys.stderr)
    return 0


def _follow(job: Survey, token: str | None, interval: float, timeout: float | None) -> Iterator[Survey]:
    answered_at = time.monotonic()
    while True:
        yield job
        time.sleep(interval)
        try:
            job = _interruptible_survey(job["rendezvous"], token, timeout)
            answered_at = time.monotonic()
        except errors.TimeoutError:
            job = {**job, "stale": True}
        except errors.PeerLostError:
            if not job["replicated"] or time.monotonic() > answered_at + interval + _TAKEOVER_SECONDS:
                return
            job = {**job, "stale": True}
        except (errors.AuthError, errors.ConfigError):
            return  # Something else is at the rendezvous now.


def _interruptible_survey(rendezvous: str | None, token: str | None, timeout: float | None) -> Survey:
    """Python handles Ctrl-C only on its main thread, and only outside the library."""
    outcome: concurrent.futures.Future[Survey] = concurrent.futures.Future()

    def ask() -> None:
        try:
            outcome.set_result(survey(rendezvous, token, timeout))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    while not concurrent.futures.wait([outcome], 0.2).done:
        pass
    return outcome.result()


@contextlib.contextmanager
def _own_screen() -> Iterator[None]:
    """Gives the terminal back on SIGTERM too."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _write(_ENTER)
        yield
    finally:
        _write(_LEAVE)
        signal.signal(signal.SIGTERM, previous)


def _redraw(job: Survey) -> None:
    width, height = shutil.get_terminal_size()
    lines = [_CLEAR_LINE + line[:width] for line in top_view.lines(job, height)[:height]]
    _write(_HOME + "\n".join(lines) + _CLEAR_BELOW)


def _write(text: str) -> None:
    encoding = sys.stdout.encoding
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
