"""The soak's faults. Each leaves the job whole again, and returns what it did."""

import signal
import time

from job import HOSTS, LONG_LIVED, PEER_TIMEOUT_SECONDS, SERVERS, WORKERS
from worker import DROPPED_STATUS

MORTAL = [name for name in WORKERS if name not in LONG_LIVED]
MORTAL_SERVERS = [name for name in SERVERS if name not in LONG_LIVED]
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


def kill_a_server(job, cables, random):
    """Sometimes a worker dies with it, whose push must still count in all of a key or in none."""
    victims = [random.choice(MORTAL_SERVERS), *random.sample(MORTAL, random.randrange(2))]
    job.doomed.update(victims)
    for victim in victims:
        job.processes[victim].end()
    _replace_a_server(job, *victims)
    return f"killed and replaced {', '.join(victims)}"


def kill_the_scheduler(job, cables, random):
    job.doomed.add("scheduler0")
    job.processes["scheduler0"].end()
    job.await_steps()
    job.start("scheduler0")
    job.await_copies(len(SERVERS))
    return "killed and replaced the scheduler"


def drain_a_server(job, cables, random):
    victim = random.choice(MORTAL_SERVERS)
    job.doomed.add(victim)
    job.processes[victim].child.terminate()
    job.await_exit(victim, 0)
    _replace_a_server(job, victim)
    return f"had {victim} hand over, and replaced it"


def stop_a_server_for_too_long(job, cables, random):
    victim = random.choice(MORTAL_SERVERS)
    job.doomed.add(victim)
    job.processes[victim].child.send_signal(signal.SIGSTOP)
    job.await_steps()
    job.processes[victim].child.send_signal(signal.SIGCONT)
    job.await_exit(victim, 1)
    _replace_a_server(job, victim)
    return f"stopped {victim} until it was dropped, and replaced it"


def _replace_a_server(job, *victims):
    job.await_steps()
    for victim in victims:
        job.start(victim)
    job.await_copies(len(SERVERS))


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
    victim, other = random.choice(ALONE_ON_A_HOST), random.choice([None, "server0", "server1"])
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
FAULTS += [kill_a_server, kill_the_scheduler, drain_a_server, stop_a_server_for_too_long]


def schedule(random):
    """Every kind of fault once, in a random order, over and over."""
    while True:
        yield from random.sample(FAULTS, len(FAULTS))
