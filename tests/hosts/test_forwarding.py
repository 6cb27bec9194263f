"""Jobs whose rendezvous is only forwarded to the scheduler's host, as by a Kubernetes Service or by NAT."""

import contextlib
import sys

import pytest
from outer import outer_job, program

# It is on the hosts' own network, and none of them has it.
SERVICE = "10.77.0.200"


@pytest.fixture
def job(cluster):
    with outer_job(cluster) as made:
        yield made


@contextlib.contextmanager
def forwarding(cluster, port=None, isolated=False):
    """Every host turns SERVICE into node0's address, as kube-proxy does, for one port or for all.

    An isolated node0 takes no other connections, like a host behind NAT.
    """
    only = f"tcp dport {port}" if port else ""
    refusal = f"ip daddr {cluster.addresses[0]} tcp flags == syn reject with tcp reset"
    rules = f"""table ip forwarding {{
        chain out {{
            type nat hook output priority -100
            ip daddr {SERVICE} {only} dnat to {cluster.addresses[0]}
        }}
        chain before {{
            type filter hook output priority -150
            {f"ip daddr {SERVICE} tcp dport != {port} reject with tcp reset" if port else ""}
            %s
        }}
    }}
    """
    try:
        for host in range(len(cluster.hosts)):
            done = cluster.run(host, program("nft"), "-f", "-", input=rules % (refusal if isolated and host else ""))
            assert done.returncode == 0, done.stderr
        yield
    finally:
        for host in range(len(cluster.hosts)):
            cluster.run(host, program("nft"), "delete", "table", "ip", "forwarding")


@pytest.mark.parametrize("way", [{"port": 29400}, {"isolated": True}], ids=["a Service", "NAT"])
def test_a_forwarded_rendezvous(job, way):
    hosts = dict(enumerate([0, 0, 1, 2]))
    with forwarding(job.cluster, **way):
        for rank, host in hosts.items():
            place = {"GRADWIRE_RANK": rank, "GRADWIRE_NUM_WORKERS": len(hosts)}
            job.start(host, *job.member("store"), GRADWIRE_RENDEZVOUS=f"tcp://{SERVICE}:29400", **place)
        job.assert_trained(hosts)


def test_torchrun_behind_a_service_that_has_only_torchs_port(job):
    with forwarding(job.cluster, port=29500):
        for node in range(2):
            layout = ["--nnodes", 2, "--node-rank", node, "--master-addr", SERVICE, "--master-port", 29500]
            job.start(
                node, sys.executable, "-m", "torch.distributed.run", *layout, "--no-python", *job.member("backend")
            )
        job.assert_trained({0: 0, 1: 1})
