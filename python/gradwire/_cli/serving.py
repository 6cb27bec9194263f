"""`gradwire serve`: answers readers from a checkpoint."""

import argparse
import os
import signal
from typing import NoReturn

from gradwire._binding import abi
from gradwire._binding.options import make_options
from gradwire.launch import limits


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Readers need the token that `gradwire token` prints, unless they are yours on this host."
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="the folder that was saved to")
    where = "tcp://HOST:PORT or file:///SHARED/PATH; default: GRADWIRE_RENDEZVOUS, or else a free port of loopback"
    parser.add_argument("--rendezvous", metavar="ADDRESS", help=where)


def _stop(_number: int, _frame: object) -> NoReturn:
    raise SystemExit(0)


def run(arguments: argparse.Namespace) -> int:
    limits.raise_own()
    os.environ.setdefault("GRADWIRE_LOG", "info")  # which says where it listens, and when it moves to a newer save
    signal.signal(signal.SIGTERM, _stop)
    abi.library().gw_serve(abi.c_path(arguments.checkpoint), make_options(rendezvous=arguments.rendezvous))
    return 0
