"""This host's names, addresses and interfaces."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_ANY_PORT = 9  # For route look-ups, which send nothing.
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run/user")
_SHARED_FILE_SYSTEMS = ("nfs", "ceph", "cifs", "smb", "afs", "lustre", "gpfs", "beegfs", "wekafs", "fuse.")


def is_loopback(name: str) -> bool:
    """Whether this means "myself" on every host. It is not resolved."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.lower().rstrip(".") in ("localhost", "localhost.localdomain", "ip6-localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def resolve(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def new_socket(address: str, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)


def source_toward(address: str) -> str | None:
    """The local end of a connection to this address, if there is a route."""
    with contextlib.suppress(OSError), new_socket(address, socket.SOCK_DGRAM) as probe:
        probe.connect((address, _ANY_PORT))
        return str(probe.getsockname()[0])
    return None


def is_own_address(address: str) -> bool:
    return is_loopback(address) or source_toward(address) == address


def is_this_host(name: str) -> bool:
    return is_loopback(name) or name == socket.gethostname().lower() or any(map(is_own_address, resolve(name)))


def interfaces() -> dict[str, str]:
    """Maps each interface's first IPv4 address, and its IPv6 addresses, to its name."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                found[socket.inet_ntoa(answer[20:24])] = name
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_details, name = line.split()
            found[str(ipaddress.IPv6Address(int(digits, 16)))] = name
    return found


def host_in(rendezvous: str) -> str | None:
    """The host of a tcp:// address, or of the first of several."""
    scheme, _, address = rendezvous.partition(",")[0].partition("://")
    return address.rpartition(":")[0].strip("[]").lower() if scheme == "tcp" else None


def is_node_local(path: str, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether the file is in a temporary folder that no network file system holds."""
    file = Path(os.path.realpath(path))
    if not any(file.is_relative_to(os.path.realpath(at)) for at in (*_TEMPORARY_FOLDERS, tempfile.gettempdir())):
        return False
    entries = [line.split() for line in os.fsdecode(mounts.read_bytes()).splitlines()]
    kinds = {Path(entry[1].replace("\\040", " ")): entry[2] for entry in entries}
    kind = next((kinds[folder] for folder in file.parents if folder in kinds), "")
    return kind == "fuse.fuse-overlayfs" or not kind.startswith(_SHARED_FILE_SYSTEMS)
