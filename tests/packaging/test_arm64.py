"""The arm64 wheel and its library, under qemu-user. That checks results, but neither speed nor the order of memory."""

import json
import os
import re
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from installing import ROOT, run

pytestmark = pytest.mark.timeout(900)

COMPILER = "aarch64-linux-gnu-gcc"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def unpacked(arm64_wheel, tmp_path_factory):
    return unpack(arm64_wheel, tmp_path_factory.mktemp("arm64"))


def test_the_wheel_is_what_its_tag_says(arm64_wheel, wheel, unpacked):
    audit = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", arm64_wheel, cwd=unpacked))
    assert re.fullmatch(r"manylinux_2_\d+_aarch64", audit["overall_tag"])
    assert re.search(rf"-cp310-abi3-.*{audit['overall_tag']}", arm64_wheel.name)
    assert audit["external_libs"] == {}
    with zipfile.ZipFile(arm64_wheel) as ours, zipfile.ZipFile(wheel) as native:
        assert sorted(ours.namelist()) == sorted(native.namelist())
    for library in unpacked.glob("gradwire/lib/*"):
        headers = run("readelf", "--wide", "--file-header", "--segments", library, cwd=unpacked)
        assert re.search(r"Machine:\s+AArch64", headers)
        # Some arm64 kernels have pages of 64 KiB.
        assert set(re.findall(r"LOAD .* (0x\w+)$", headers, re.MULTILINE)) == {"0x10000"}


def test_the_kernels_pass_their_go_tests(arm64_wheel):
    # These flags compile as the library's do, so Go's cache has all but the tests.
    test = ["go", "test", "-trimpath", "-buildmode=pie", "-vet=off", "-v", "-exec", " ".join(QEMU)]
    output = run(*test, "./core/reduce", "./kvstore/optim", cwd=ROOT, GOARCH="arm64", CGO_ENABLED=1, CC=COMPILER)
    assert "the fastest kernel set here is neon" in output
    assert "PASS: TestBitsDependOnNeitherKernelsNorChunks/neon/" in output


def test_no_result_depends_on_a_fused_multiply_add(arm64_wheel, tmp_path):
    """Go fuses a*b + c on arm64 and not on x86-64, unless the product is converted: float64(a*b) + c."""
    library = tmp_path / "libgradwire.so"
    with_symbols = [f"LIBRARY_DIR={tmp_path}", "STRIP_FLAGS=-w", "GOARCH=arm64", f"CC={COMPILER}"]
    run("make", library, *with_symbols, cwd=ROOT)
    sections = run("readelf", "--wide", "--sections", library, cwd=ROOT)
    address, offset = (int(number, 16) for number in re.search(r"\.text +\w+ +(\w+) (\w+)", sections).groups())
    symbols = run("aarch64-linux-gnu-nm", "--print-size", library, cwd=ROOT)
    content, fusing = library.read_bytes(), set()
    for start, size, name in re.findall(r"^(\w+) (\w+) t (.*)", symbols, re.MULTILINE | re.IGNORECASE):
        words = np.frombuffer(content, "<u4", int(size, 16) // 4, int(start, 16) - address + offset)
        if (words >> 24 == 0x1F).any():  # FMADD, FMSUB, FNMADD or FNMSUB
            fusing.add(name)
    assert any(name.startswith("math.") for name in fusing), "the search finds nothing"
    packages = r"gradwire/(core/(reduce|collective)|kvstore/(?!relay|reader))"
    assert sorted(name for name in fusing if re.search(packages, name)) == []


@pytest.mark.parametrize(("name", "page_bytes"), [("training", 4096), ("rows", 65536), ("compression", 65536)])
def test_c_programs_pass(name, page_bytes, unpacked, tmp_path):
    folder = shutil.copytree(unpacked / "gradwire", tmp_path / "gradwire")
    # qemu refuses system calls on the part of a large page that lies past the end of its file.
    with (folder / "lib/libgradwire.so").open("ab") as library:
        library.write(bytes(page_bytes))
    flags = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lgradwire", "-lm", "-pthread"]
    run(COMPILER, "-std=c99", ROOT / f"tests/c/{name}.c", "-o", name, *flags, cwd=tmp_path)
    run(*QEMU, "-p", str(page_bytes), name, cwd=tmp_path)


@pytest.fixture
def arm64_python():
    root = ROOT / os.environ.get("TOOLS", "build/bin") / "arm64"
    if shutil.which("apt-get") is None:
        pytest.skip("the arm64 Python comes from Debian")
    run(ROOT / ".ci/prepare_arm64.sh", root, cwd=ROOT, PYTHON=sys.executable)
    return ["qemu-aarch64", "-L", root, "-E", f"PYTHONHOME={root}/usr", root / "usr/bin/python3"]


def test_a_mixed_job_and_the_stored_checkpoints_give_the_bits_of_x86(arm64_python, unpacked, wheel, tmp_path):
    x86, arm64 = ([sys.executable], unpack(wheel, tmp_path / "x86")), (arm64_python, unpacked)

    def job(name, *workers):
        def work(rank):
            python, packages = workers[rank]
            settings = {"RANK": rank, "NUM_WORKERS": 2, "RENDEZVOUS": f"file://{tmp_path}/{name}", "TOKEN": tmp_path}
            variables = {f"GRADWIRE_{setting}": value for setting, value in settings.items()}
            script = Path(__file__).with_name("digests.py")
            return json.loads(run(*python, script, cwd=tmp_path, PYTHONPATH=packages, **variables))

        with ThreadPoolExecutor() as threads:
            return list(threads.map(work, range(2)))

    expected, mixed = job("alike", x86, x86), job("mixed", arm64, x86)
    assert [worker["kernels"] == "neon" for worker in mixed] == [True, False]
    for got, want in zip(mixed, expected, strict=True):
        assert got["digests"] == want["digests"]
