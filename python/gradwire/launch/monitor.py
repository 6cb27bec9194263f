"""Asks a job about itself on the launcher's behalf, and prints each new `View` as a line of JSON.

It runs beside one of the job's processes, with its variables, since the launcher's host may not reach the rendezvous.
"""

import json
import os
import time

from gradwire._binding.survey import survey
from gradwire.errors import Error
from gradwire.launch.view import View

_ANSWER_SECONDS = 2.0
# One change is often followed by another, so it asks less often the longer the job has been steady.
_PAUSE_RANGE_SECONDS = (0.05, 1.0)
_PAUSE_SHARE = 0.1


def _look() -> View | None:
    try:
        return View.of(survey(os.environ["GRADWIRE_RENDEZVOUS"], os.environ["GRADWIRE_TOKEN"], _ANSWER_SECONDS))
    except Error:
        # The job has not begun or has ended. Its own processes report anything worse.
        return None


def main() -> None:
    # Nobody reads it, so it must not fill.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    shortest, longest = _PAUSE_RANGE_SECONDS
    latest, changed_at = None, time.monotonic()
    while True:
        if (view := _look()) is not None and view != latest:
            latest, changed_at = view, time.monotonic()
            print(json.dumps(view), flush=True)
        time.sleep(min(max(shortest, _PAUSE_SHARE * (time.monotonic() - changed_at)), longest))


if __name__ == "__main__":
    main()
