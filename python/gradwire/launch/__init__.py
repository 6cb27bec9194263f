"""Starts a job's processes, relays their output and ends them together.

plan        which processes there are, and what each is told
supervisor  when the job ends, and with what status
process     one running process, seen from the launcher
keeper      that process's parent, which outlives the launcher to clean up
output      prefixed lines
failure     which failure caused the others
"""

from gradwire.launch.plan import Job
from gradwire.launch.supervisor import run_job

__all__ = ["Job", "run_job"]
