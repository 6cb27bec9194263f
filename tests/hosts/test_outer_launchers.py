"""Jobs under the real torchrun, Open MPI, MPICH and Slurm, with no launcher of ours."""

import os
import shlex
import sys

import pytest
from harness import wait_until
from outer import outer_job, program

SLURM_CONFIG = """ClusterName=test
SlurmctldHost=node2({addresses[2]})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=node0 NodeAddr={addresses[0]} CPUs=2
NodeName=node1 NodeAddr={addresses[1]} CPUs=2
PartitionName=all Nodes=node0,node1 Default=YES State=UP
"""


@pytest.fixture
def job(cluster):
    with outer_job(cluster) as made:
        yield made


def torchrun(job, kind, counts, **variables):
    master = ["--master-addr", job.cluster.addresses[0], "--master-port", 29500]
    for node, count in enumerate(counts):
        layout = ["--nnodes", len(counts), "--node-rank", node, "--nproc-per-node", count]
        launcher = [sys.executable, "-m", "torch.distributed.run", *layout, *master, "--no-python"]
        job.start(node, *launcher, *job.member(kind), **variables)


def test_torchrun(job):
    torchrun(job, "backend", [1, 1])
    job.assert_trained({0: 0, 1: 1})


def test_torchrun_with_a_serving_rank_away_from_the_master(job):
    torchrun(job, "backend", [1, 2], GRADWIRE_SERVER_RANKS="1")
    job.assert_trained({0: 0, 2: 1}, servers=1)


def mpirun(job, *command, slots=(2, 2), **variables):
    addresses = job.cluster.addresses
    hostfile = job.folder / "hostfile"
    hostfile.write_text("".join(f"{addresses[host]} slots={count}\n" for host, count in enumerate(slots)))
    options = ["--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", job.cluster.ssh]
    forwarded = [word for name in job.environment | variables for word in ("-x", name)]
    return job.start(0, program("mpirun"), *options, *forwarded, "--hostfile", hostfile, *command, **variables)


def test_mpirun_gives_the_same_ranks_in_ten_starts_with_random_delays(job):
    mpirun(job, *job.member("restarts"))
    job.assert_trained({0: 0, 1: 0, 2: 1, 3: 1})


def test_mpirun_with_serving_ranks(job):
    mpirun(job, *job.member("store"), GRADWIRE_SERVER_RANKS="0,2")
    job.assert_trained({1: 0, 3: 1}, servers=2)


def test_mpirun_with_torch_whose_store_is_away_from_the_scheduler(job):
    mpirun(job, *job.member("backend"), slots=(1, 1, 1), GRADWIRE_SERVER_RANKS="0")
    job.assert_trained({1: 1, 2: 2}, servers=1)


def test_serving_ranks_beside_a_gloo_world_are_refused(job):
    variables = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    log = job.failure(job.start(0, *job.member("beside_gloo"), GRADWIRE_SERVER_RANKS=1, **variables))
    assert 'cannot take ranks out of a "gloo" default group' in log


def test_mpirun_with_horovods_api_and_a_serving_rank(job):
    mpirun(job, *job.member("horovod"), slots=(1, 1), GRADWIRE_SERVER_RANKS="0")
    job.assert_trained({1: 1}, servers=1)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("GRADWIRE_RENDEZVOUS", "tcp://localhost:29400", ["tcp://localhost:29400 is a loopback", "tcp://HOST:PORT"]),
        ("GRADWIRE_RENDEZVOUS", "file:///tmp/meet", ["file:///tmp/meet is a file in a node-local", "/SHARED/PATH"]),
        ("GRADWIRE_SERVER_RANKS", "1-2", ["names rank 2", "ranks 0 to 1"]),
    ],
)
def test_mpirun_refuses_at_once(job, variable, value, words):
    log = job.failure(mpirun(job, *job.member("store"), slots=(1, 1), **{variable: value}))
    assert all(word in log for word in ["ConfigError", *words]), log


@pytest.mark.parametrize("kind", ["store", "horovod", "backend"])
def test_mpirun_in_an_image_that_presets_a_world_of_one(job, kind):
    preset = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    log = job.failure(mpirun(job, *job.member(kind), slots=(1, 1), **preset))
    assert all(word in log for word in ["ConfigError", 'WORLD_SIZE="1"', 'OMPI_COMM_WORLD_SIZE="2"']), log
    assert not list(job.folder.glob("report*"))


def test_our_launcher_makes_jobs_of_one_under_mpirun_but_not_around_it(job):
    launch = [sys.executable, "-m", "gradwire", "launch", "-n", "1", "--"]
    inside = mpirun(job, *launch, *job.member("alone"), slots=(1, 1))
    assert job.processes[inside].wait(90) == 0 and job.log(inside).count("trained alone") == 2, job.log(inside)
    local = [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    assert 'OMPI_COMM_WORLD_SIZE="2"' in job.failure(job.start(0, *launch, *local, *job.member("alone")))


def test_two_runs_of_mpichs_mpiexec_at_once(cluster):
    hosts = ",".join(f"{address}:1" for address in cluster.addresses[:2])
    mpiexec = [program("mpiexec.hydra"), "-launcher-exec", cluster.ssh, "-iface", "eth0", "-hosts", hosts, "-n", 2]
    with outer_job(cluster) as first, outer_job(cluster) as second:
        for job, kind in ((first, "restarts"), (second, "backend")):
            job.start(0, *mpiexec, *job.member(kind), XDG_CACHE_HOME=first.folder)
        for job in (first, second):
            job.assert_trained({0: 0, 1: 1})


@pytest.fixture
def slurm(cluster, tmp_path_factory):
    """Returns srun's command. node2 controls the other two, and the daemons end with everything else on the hosts."""
    folder = tmp_path_factory.mktemp("slurm")
    config, key = folder / "slurm.conf", folder / "munge.key"
    config.write_text(SLURM_CONFIG.format(folder=folder, addresses=cluster.addresses))
    # Naming a plugin spares slurmd a search for cgroups, which it is not configured to use.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    daemons, variables = [], {"SLURM_CONF": str(config)}

    def start(host, name, *arguments):
        with open(folder / f"{name}{host}.log", "w") as log:
            daemons.append(cluster.start(host, program(name), *arguments, env=variables, stdout=log, stderr=log))

    def once(condition, what):
        wait_until(lambda: condition() or any(daemon.poll() is not None for daemon in daemons), what, 60)
        assert condition(), [log.read_text() for log in folder.glob("*.log")]

    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    start(2, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    once((folder / "munge.socket").exists, "munged")
    start(2, "slurmctld", "-D")
    for host in (0, 1):
        start(host, "slurmd", "-D", "-N", f"node{host}")
    idle = [program("sinfo"), "--noheader", "--states=idle", "--format=%D %t"]
    once(lambda: cluster.run(2, *idle, env=variables).stdout.strip() == "2 idle", "Slurm's nodes")
    yield ["env", f"SLURM_CONF={config}", program("srun"), "--nodes=2", "--kill-on-bad-exit"]
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


def test_srun(cluster, slurm):
    with outer_job(cluster) as job:
        job.start(2, *slurm, "--ntasks=4", *job.member("restarts"))
        job.assert_trained({0: 0, 1: 0, 2: 1, 3: 1})
    with outer_job(cluster) as job:
        job.start(2, *slurm, "--ntasks=4", *job.member("store"), GRADWIRE_SERVER_RANKS="2-3")
        job.assert_trained({0: 0, 1: 0}, servers=2)
    with outer_job(cluster) as job:
        job.start(2, *slurm, "--ntasks=2", *job.member("backend"))
        job.assert_trained({0: 0, 1: 1})
    with outer_job(cluster) as job:
        job.start(2, *slurm, "--ntasks=2", *job.member("store"), WORLD_SIZE=2)
        job.assert_trained({0: 0, 1: 1})


def test_srun_with_a_terminal(cluster, slurm):
    def on_terminal(job, *command, typed=""):
        srun = shlex.join(map(str, [*slurm, "--ntasks=4", "--pty", *command]))
        script = f"printf %s {shlex.quote(typed)} | {program('script')} --quiet --return --command {shlex.quote(srun)}"
        return job.start(2, "sh", "-c", script)

    with outer_job(cluster) as job:
        on_terminal(job, *job.member("store"))
        job.assert_trained({0: 0, 1: 0, 2: 1, 3: 1})
    with outer_job(cluster) as job:
        typed = shlex.join(map(str, job.member("alone"))) + "; exit\n"
        shell = on_terminal(job, "bash", "--norc", typed=typed)
        assert job.processes[shell].wait(60) == 0 and "trained alone" in job.log(shell), job.log(shell)
    with outer_job(cluster) as job:
        # This shell is a child of the task, as in a container.
        typed = shlex.join(map(str, job.member("store"))) + "\n"
        shell = on_terminal(job, "sh", "-c", "bash --norc; true", typed=typed)
        job.await_log(shell, "srun --pty gives a terminal to the first alone")
