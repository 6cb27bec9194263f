"""Starts a job's processes, relays their output and ends them together.

Nothing that a job started outlives it, even if the launcher is killed. A process is judged by its exit status and by
what it reports to its reaper, never by its output. Only `machine` and `reaper` touch a host's processes, so a job runs
the same on this host and over ssh.

hostfile    the hosts that the user listed
plan        which processes there are, and what each is told
dmlc        the same, for one role of a job that ps-lite's variables describe
cluster     a job's hosts, and the addresses at which its processes meet
supervisor  when the job ends, and with what status
elastic     which failures an elastic job survives, and its replacements; with `restarts`
replicated  the same for the servers and the scheduler of a replicated job
view        what the job says of itself, through a `monitor` on one of its hosts
joining     finds a job that is running, to add to it
readers     the line that says how to connect to it
process     one running process, seen from the launcher
machine     what a launcher asks of a host, done on this one; with `network` and `numa`
remote      the same requests, sent over ssh
agent       their other end
reaper      a process's parent, which outlives the launcher to clean up
output      prefixed lines
failure     which failure caused the others
"""

from gradwire.launch.cluster import run_job
from gradwire.launch.plan import Job

__all__ = ["Job", "run_job"]
