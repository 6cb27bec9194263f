"""Mutated hostfiles are read or refused, and nothing that is read could mean something to ssh or a shell."""

import collections
import random
import re
from pathlib import Path

import gradwire as gw
from gradwire.launch import hostfile

SEEDS = [path.read_bytes() for path in sorted((Path(__file__).parents[1] / "hosts" / "hostfiles").glob("*.txt"))]
WORDS = b"@ : :: [ ] = # - % $( ` ; ' slots= port= user= max_slots= [::1]:2 fe80::1%eth0 -oOption=x 0 99999".split()
WORDS += [b" ", b"\n", b"\r", b"\0", b"\xff", *(letter.encode() for letter in "\ufeff\u2028\u0663\u212a")]


def mutated(generator):
    text = bytearray(generator.choice(SEEDS))
    for _ in range(generator.randint(1, 4)):
        start = generator.randint(0, len(text))
        insert = generator.choice([b"", generator.randbytes(1), generator.choice(WORDS), generator.choice(WORDS)])
        text[start : start + generator.choice([0, 0, 1, 5])] = insert
    return bytes(text)


def test_mutated_hostfiles(tmp_path):
    generator, path, outcomes = random.Random(0), tmp_path / "hosts", collections.Counter()
    for _ in range(3000):
        path.write_bytes(text := mutated(generator))
        try:
            hosts = set(hostfile.read(str(path)))
        except gw.ConfigError as error:
            assert str(path) in str(error) and str(error).isprintable(), text
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        assert hosts, text
        for host in hosts:
            for word in (host.name, host.spelling, host.user or "me"):
                assert re.fullmatch(r"[\w:][\w.:@-]*", word, re.ASCII), text
            assert host.port is None or 0 < host.port < 1 << 16, text
    assert min(outcomes["read"], outcomes["refused"]) > 300
