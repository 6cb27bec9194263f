"""What `gradwire doctor` learns on each host before it tries a job."""

import contextlib
import hmac
import os
import platform
import tempfile
from pathlib import Path
from typing import Any, TypedDict

import gradwire as gw
from gradwire.launch import network


class Checkup(TypedDict):
    build: dict[str, Any]
    python: str
    interfaces: dict[str, str]
    token_file: str
    # Tells whether two hosts' files hold the same token, without sending it. None if there is no file.
    token_digest: str | None
    settings_error: str | None


def examine(variables: dict[str, str], salt: str) -> Checkup:
    """Adopts the variables, so that the library sees what a job's processes would."""
    os.environ.update(variables)
    token_file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "gradwire", "token")
    digest = None
    if os.path.isfile(token_file):
        with contextlib.suppress(OSError):
            digest = hmac.digest(token_file.read_bytes().strip(), salt.encode(), "sha256").hex()
    return Checkup(
        build=gw.build_info(),
        python=platform.python_version(),
        interfaces=network.interfaces(),
        token_file=str(token_file),
        token_digest=digest,
        # With no token at all the library would make the file, and each host's would differ from the others'.
        settings_error=_settings_error(None if os.path.exists(token_file) else salt),
    )


def _settings_error(token: str | None) -> str | None:
    """The library alone knows which settings are valid, so this opens a job and gives up on its second worker."""
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        rendezvous = f"file://{folder}/rendezvous"
        try:
            gw.create(
                "dist_sync", rank=0, num_workers=2, num_servers=0, rendezvous=rendezvous, token=token, timeout=0.1
            )
        except gw.TimeoutError:
            pass
        except gw.Error as error:
            return str(error)
    return None
