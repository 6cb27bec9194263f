"""Each way to install that builds the library, and the switches and refusals of that build."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest
from installing import EXTENSION, LIBRARY, attempt, run

# With a cold cache, Go compiles the standard library first.
pytestmark = pytest.mark.timeout(900)

PACKAGES = "libibverbs-dev (Debian, Ubuntu) or rdma-core-devel"


@pytest.fixture
def no_headers(tmp_path):
    """Variables under which the compiler cannot include the verbs header, though it may be installed."""
    header = tmp_path / "hidden/infiniband/verbs.h"
    header.parent.mkdir(parents=True)
    header.write_text("#error no such file\n")
    return {"CPATH": header.parents[1]}


@pytest.fixture
def headers(tmp_path):
    if attempt("cc", "-E", "-include", "infiniband/verbs.h", "-xc", "/dev/null", cwd=tmp_path).returncode:
        pytest.skip("libibverbs-dev is not installed")


def sections(library):
    return set(re.findall(r"\] (\.\S+)", run("readelf", "--wide", "--sections", library, cwd=library.parent)))


def test_the_sdist_holds_sources_only(sdist):
    with tarfile.open(sdist) as archive:
        names = [Path(name) for name in archive.getnames()]
    assert [name for name in names if {".so", ".pyc"} & set(name.suffixes) or name.parent.name == "lib"] == []


def test_the_sdist_installs_without_the_rdma_headers(sdist, home, no_headers):
    output = home.install("--verbose", "--no-cache-dir", sdist, **no_headers)
    assert output.count("Warning: RDMA is left out") == 1
    assert PACKAGES in output
    assert not home.build_info()["rdma"]["built"]
    assert "not built in" in home.run("gradwire", "doctor")
    home.check_job()


def test_a_git_url_installs(source, home):
    # pip takes a URL's escapes apart unreliably, so this folder has no space.
    repository = source.rename(source.with_name("repository"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *command, cwd=repository, GIT_CONFIG_GLOBAL="/dev/null")
    home.install(f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    home.check_job()


def test_an_editable_install_follows_each_rebuild(source, home, headers, no_headers):
    def make(*arguments, **variables):
        result = attempt("make", *arguments, cwd=source, **variables)
        assert result.returncode == 0, result.stderr
        return "Building" in result.stdout, "Warning" in result.stderr, home.build_info()["rdma"]["built"]

    home.install("--editable", source)
    home.check_job(source=source / "python")
    assert not {".symtab", ".debug_info"} & sections(source / LIBRARY)
    assert make() == make(GRADWIRE_WITH_RDMA=1) == (False, False, True)
    assert make(GRADWIRE_WITH_RDMA=0) == (True, False, False)
    assert make("GRADWIRE_WITH_RDMA=0", **no_headers) == (False, False, False)
    assert make(**no_headers) == (False, True, False)

    # A debugger needs the sources' real paths. With them Go would compile even its standard library again.
    assert "-trimpath" not in run("make", "--dry-run", "debug", cwd=source)
    assert make("debug", GOFLAGS="-trimpath") == (True, False, True)
    assert {".symtab", ".debug_info"} <= sections(source / LIBRARY)
    line_tables = run("readelf", "--wide", "--debug-dump=rawline", LIBRARY, cwd=source)
    assert "shim.c" in line_tables
    assert "gradwire/kvstore" in line_tables
    home.check_job(source=source / "python")
    assert "-s -w" in run("make", "--dry-run", cwd=source)


def test_pip_refuses_to_drop_rdma_that_is_required(source, home, no_headers):
    result = home.attempt_install(source, GRADWIRE_WITH_RDMA=1, **no_headers)
    assert result.returncode != 0
    assert "GRADWIRE_WITH_RDMA=1, but" in result.stderr
    assert PACKAGES in result.stderr
    assert not (source / LIBRARY).exists()


def test_pip_names_a_missing_go(source, home):
    result = home.attempt_install(source, GO="no-such-go")
    assert result.returncode != 0
    assert result.stderr.count("or newer to build, but found none: install it") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("setting", "sentence"),
    [
        ("GO=./old-go", r"gradwire needs Go 1\.\S+ or newer to build, but found 1\.9\.7: install it .*"),
        ("CC=no-such-compiler", r"gradwire needs a C compiler .*"),
        ("GRADWIRE_WITH_RDMA=yes", r"GRADWIRE_WITH_RDMA must be 1 .*"),
    ],
)
def test_make_refuses_in_one_sentence(source, setting, sentence):
    (source / "old-go").write_text("#!/bin/sh\necho go1.9.7\n")
    (source / "old-go").chmod(0o755)
    result = attempt("make", setting, cwd=source, GRADWIRE_WITH_RDMA=0)
    assert result.returncode != 0
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("make")]
    assert re.fullmatch(sentence, line)


def test_only_the_extension_needs_pythons_headers(source):
    result = attempt("make", "extension", cwd=source, PYTHON_INCLUDE=source, GRADWIRE_WITH_RDMA=0)
    assert result.returncode != 0
    assert "install python3-dev" in result.stderr
    plan = run("make", "--dry-run", "lib", cwd=source, PYTHON="no-such-python")
    assert "go build" in plan
    assert EXTENSION not in plan


def test_the_symbolizer_is_planned_outside_go_mod(source):
    """This reads make's plan, and fetches and builds nothing."""
    plan = run("make", "--dry-run", "debug", "SYMBOLIZER=1", cwd=source, GOPROXY="off")
    assert "go get -modfile=build/symbolizer/go.mod github.com/ianlancetaylor/cgosymbolizer" in plan
    [overlay] = re.findall(r"go build .* -modfile=build/symbolizer/go.mod -overlay=(\S+)", plan)
    assert (source / overlay).is_file()
    assert "symbolizer" not in run("make", "--dry-run", "debug", cwd=source) + (source / "go.mod").read_text()
