"""The soak's faults. Each leaves the job whole again, and returns what it did."""

import signal
import time

from job import HOSTS, LONG_LIVED, PEER_TIMEOUT_SECONDS, WORKERS
from worker import DROPPED_STATUS

MORTAL = [name for name in WORKERS if name not in LONG_LIVED]
ALONE_ON_A_HOST = [name for name in MORTAL if list(HOSTS.values()).count(HOSTS[name]) == 1]


def kill(job, cables, random):
    victims = random.sample(MORTAL, random.choice([1, 1, 2, len(MORTAL)]))
    job.doomed.update(victims)
    for victim in victims:
        job.processes[victim].end()
    job.await_steps()
    for victim in victims:
        job.start(victim)
    return f"killed and replaced {', '.join(victims)}"


def kill_a_newcomer(job, cables, random):
    victim = random.choice(MORTAL)
    for pause in (0, random.uniform(0.1, 0.8)):
        time.sleep(pause)
        job.doomed.add(victim)
        job.processes[victim].end()
        job.await_steps()
        job.start(victim)
    return f"killed {victim}, and then its replacement after {pause:.2f} s"


def stop_briefly(job, cables, random):
    victim, seconds = random.choice(list(HOSTS)), _a_moment(random)
    job.processes[victim].child.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    job.processes[victim].child.send_signal(signal.SIGCONT)
    return f"stopped {victim} for {seconds:.2f} s"


def stop_for_too_long(job, cables, random):
    victim = random.choice(MORTAL)
    job.doomed.add(victim)
    job.processes[victim].child.send_signal(signal.SIGSTOP)
    job.await_steps()
    job.processes[victim].child.send_signal(signal.SIGCONT)
    job.await_exit(victim, DROPPED_STATUS)
    job.start(victim)
    return f"stopped {victim} until it was dropped, and replaced it"


def cut_briefly(job, cables, random):
    host, seconds = random.randrange(len(job.hosts)), _a_moment(random)
    cables.cut(job.hosts[host])
    time.sleep(seconds)
    cables.mend()
    return f"cut off host {host} for {seconds:.2f} s"


def cut_for_too_long(job, cables, random):
    victim, other = random.choice(ALONE_ON_A_HOST), random.choice([None, "scheduler0", "server0", "server1"])
    job.doomed.add(victim)
    cables.cut(job.processes[victim].host, other and [job.processes[other].host])
    job.await_steps()
    cables.mend()
    job.await_exit(victim, DROPPED_STATUS)
    job.start(victim)
    return f"cut {victim} from {other or 'everyone'} until it was dropped, and replaced it"


def reset(job, cables, random):
    host = random.choice(job.hosts)
    count = sum(cables.reset(host, other) for other in job.hosts if other != host)
    return f"reset {count} connections of host {job.hosts.index(host)}"


def _a_moment(random):
    return random.uniform(0.1, PEER_TIMEOUT_SECONDS / 4)


FAULTS = [kill, kill_a_newcomer, stop_briefly, stop_for_too_long, cut_briefly, cut_for_too_long, reset]


def schedule(random):
    """Every kind of fault once, in a random order, over and over."""
    while True:
        yield from random.sample(FAULTS, len(FAULTS))
