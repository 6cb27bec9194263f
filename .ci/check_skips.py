"""Fails if a test was skipped for any reason but a missing GPU. CI installs all else that tests need.

go test -json ./... | check_skips.py go
check_skips.py pytest < junit.xml
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree


def go_skips() -> Iterator[tuple[str, str]]:
    """Yields each skipped test with its output, and prints what `go test` without -json would."""
    output: dict[tuple[str, str], str] = defaultdict(str)
    for line in sys.stdin:
        event = json.loads(line)
        action, package, test = event["Action"], event.get("Package", ""), event.get("Test", "")
        if not test:
            if action == "fail":
                # A test that crashed or timed out has no result of its own.
                sys.stdout.writelines(output.pop(key) for key in list(output) if key[0] == package)
            if event.get("Output", "PASS\n") != "PASS\n":
                print(event["Output"], end="", flush=True)
        elif action == "output":
            output[package, test] += event["Output"]
        elif action in ("pass", "fail", "skip"):
            text = output.pop((package, test), "")
            if action == "fail":
                print(text, end="", flush=True)
            elif action == "skip":
                yield f"{package} {test}", text


def pytest_skips() -> Iterator[tuple[str, str]]:
    for case in ElementTree.parse(sys.stdin.buffer).iter("testcase"):
        for skip in case.iter("skipped"):
            yield f"{case.get('classname')} {case.get('name')}", f"{skip.get('message')} {skip.text or ''}"


def main() -> None:
    skips = {"go": go_skips, "pytest": pytest_skips}[sys.argv[1]]()
    forbidden = [f"{name}: {reason.strip()}" for name, reason in skips if "GPU" not in reason]
    if forbidden:
        sys.exit("\n".join(["Only tests that need a GPU may skip in CI. These skipped:", *forbidden]))


if __name__ == "__main__":
    main()
