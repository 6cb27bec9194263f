"""Tells the user how readers reach a job. The line holds no secret, since logs are widely read."""

from gradwire.launch import network


def how_to_connect(rendezvous: str, scheduler_host: str | None, spans_hosts: bool) -> str:
    """`scheduler_host` is None for the launcher's own. Only there does the job leave its token."""
    where = "on this host" if scheduler_host is None else f"on {scheduler_host}"
    call = f'readers can gw.connect("{rendezvous}")'
    host = network.host_in(rendezvous)
    if spans_hosts or (host is not None and not network.is_loopback(host)):
        return f"{call}, with the token that `gradwire token` prints {where}"
    return f"{call} {where}; for other hosts, set GRADWIRE_RENDEZVOUS=tcp://HOST:PORT"
