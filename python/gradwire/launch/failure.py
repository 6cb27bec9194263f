"""Tells the failure that ended a job from those that followed it, and reports it last."""

import signal
from collections.abc import Sequence

from gradwire.launch.output import STDERR, Console
from gradwire.launch.process import Process


def report(failed: Sequence[Process], console: Console) -> int:
    """Takes the failed processes in order of exit, with their output complete. Returns the job's exit status."""
    # A process may drop its connections long before it exits, so the order of exits alone often blames a bystander.
    cause = next((process for process in failed if not process.lost_a_peer), failed[0])
    for process in failed:
        if process is not cause and not process.error:
            console.say(f"{process.slot} also {ending(process)}")
    if tail := cause.stderr.tail():
        console.say(f"the last lines that {cause.slot} wrote to stderr:")
        console.write(STDERR, cause.stderr.prefix, tail)
    console.say(f"the job failed because {cause.slot} {ending(cause)}")
    assert cause.status
    return cause.status if cause.status > 0 else 128 - cause.status


def ending(process: Process) -> str:
    assert process.status
    if process.error:
        return process.error
    if process.status > 0:
        return f"exited with status {process.status}"
    number = -process.status
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    return f"was killed by {name}" + (", which often means that memory ran out" if number == signal.SIGKILL else "")
