"""The binding against the header, and what importing does not do."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import gradwire as gw
from gradwire._binding import abi

HEADER = Path(__file__).parents[2] / "include/gradwire.h"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_numbers_match_the_header(tmp_path):
    numbers = abi.DTYPES | abi.OPS | abi.INITIALIZERS | {kind.name: kind.value for kind in abi.Kind}
    numbers |= {name: getattr(abi, name) for name in ("OK", "PENDING", "UNSET", "ALL_SERVERS", "RANDOM_SEED")}
    numbers |= {
        name: getattr(abi, name) for name in ("MAX_COMMAND_BYTES", "EVENT_UPDATE", "EVENT_COMMAND", "MAX_ROW_ELEMENTS")
    }
    numbers |= {f"ROLE_{name}": number for name, number in abi.ROLES.items()}
    for status, error in abi.ERRORS.items():
        numbers["ERR_" + "_".join(re.findall("[A-Z][a-z]+", error.__name__)[:-1])] = status
    expected = {f"GW_{name.upper()}": number for name, number in numbers.items()}

    source = tmp_path / "check.c"
    source.write_text("".join(f'_Static_assert({term} == {value:#x}, "{term}");\n' for term, value in expected.items()))
    compiled = subprocess.run(["cc", "-fsyntax-only", "-include", HEADER, source], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert len(set(re.findall(r"GW_ERR_\w+", HEADER.read_text()))) == len(abi.ERRORS)


@pytest.mark.parametrize(("record", "struct"), [(abi.Options, "gw_options"), (abi.TableOptions, "gw_table_options")])
def test_records_list_the_headers_fields_in_order(record, struct):
    body = re.search(rf"typedef struct {struct} {{(.*?)}} {struct};", HEADER.read_text(), re.DOTALL)[1]
    fields = re.findall(r"(\w+);", re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL))
    assert list(record._fields) == [name for name in fields if name not in ("struct_size", "num_ranks")]


def test_the_stub_lists_the_extensions_functions():
    stub = ast.parse(Path(abi.__file__).with_name("extension.pyi").read_text())
    [library] = [node for node in stub.body if getattr(node, "name", None) == "Library"]
    declared = {node.name for node in library.body if isinstance(node, ast.FunctionDef)}
    assert declared == {name for name in dir(abi.library()) if not name.startswith("_")} - {"Handle"}


def test_the_extension_needs_only_the_library_and_pythons_stable_abi():
    def read(*command):
        return subprocess.run([*command, abi.EXTENSION_PATH], capture_output=True, text=True, check=True).stdout

    needed = set(re.findall(r"NEEDED.*\[(lib[a-z]+)", read("readelf", "--dynamic")))
    assert {"libgradwire"} <= needed <= {"libgradwire", "libc", "libpthread"}
    used = set(re.findall(r"\b_?Py\w+", read("nm", "--dynamic", "--undefined-only")))
    source = "#define Py_LIMITED_API 0x030A0000\n#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n"
    preprocess = ["cc", "-E", "-I", sysconfig.get_path("include"), "-xc", "-"]
    stable = re.findall(r"\w+", subprocess.run(preprocess, input=source, capture_output=True, text=True).stdout)
    # Headers from 3.13 on no longer spell the _SizeT names, which stay in the ABI.
    beyond = {name for name in used - set(stable) if not name.endswith("_SizeT")}
    assert beyond == {"PyObject_GetBuffer", "PyBuffer_Release"}


def test_import_loads_no_framework_and_no_library():
    run = python(
        "import sys, gradwire, gradwire.roles\n"
        "gradwire.shutdown()\n"
        "assert not {'torch', 'mxnet', 'ml_dtypes'} & set(sys.modules)\n"
        "assert 'libgradwire' not in open('/proc/self/maps').read()\n"
        "gradwire.build_info()\n"
        "assert 'libgradwire' in open('/proc/self/maps').read()\n"
    )
    assert run.returncode == 0, run.stderr


def test_a_missing_library_is_explained(tmp_path):
    run = python(
        f"import gradwire; gradwire._binding.abi.EXTENSION_PATH = {str(tmp_path / 'gone.so')!r}; gradwire.create()"
    )
    assert re.search(r"ConfigError: .*gone\.so.*make extension", run.stderr)


def test_a_library_that_the_host_has_loaded_is_shared(tmp_path):
    linked = shutil.copy(abi.LIBRARY_PATH, tmp_path)
    run = python(
        f"import ctypes, gradwire; ctypes.CDLL({linked!r}); gradwire.create().close()\n"
        "print(*{line.split()[-1] for line in open('/proc/self/maps') if 'libgradwire' in line})"
    )
    assert run.stdout.split() == [linked], run.stderr


def test_build_info_and_version_agree():
    info = gw.build_info()
    assert info["version"] == gw.__version__
    assert {"protocol", "kernels"} <= set(info)


@pytest.mark.parametrize(("ours", "builtin"), [(gw.TimeoutError, TimeoutError), (gw.ArgumentError, ValueError)])
def test_errors_are_also_builtin_ones(ours, builtin):
    assert issubclass(ours, builtin)
    assert all(issubclass(error, gw.Error) for error in abi.ERRORS.values())
