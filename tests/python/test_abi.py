"""The binding against the header, and what importing does not do."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradwire as gw
from gradwire import _abi

HEADER = Path(__file__).parents[2] / "include/gradwire.h"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_layouts_and_numbers_match_the_header(tmp_path):
    expected = {"sizeof(gw_tensor)": _abi.TENSOR.size, "sizeof(gw_key)": _abi.KEY.size}
    options = _abi.Options, _abi.TableOptions
    for structure in (*options, _abi.CollectiveArgs, _abi.Setting, _abi.Parameter, _abi.Key, _abi.Tensor, _abi.Event):
        name = "gw_" + "_".join(re.findall("[A-Z][a-z]+", structure.__name__)).lower()
        expected[f"sizeof({name})"] = ctypes.sizeof(structure)
        expected |= {f"offsetof({name}, {field})": getattr(structure, field).offset for field, _ in structure._fields_}
    numbers = _abi.DTYPES | _abi.OPS | _abi.INITIALIZERS | {kind.name: kind.value for kind in _abi.Kind}
    numbers |= {name: getattr(_abi, name) for name in ("OK", "PENDING", "UNSET", "MAX_NDIM", "ALL_SERVERS")}
    numbers |= {
        name: getattr(_abi, name) for name in ("MAX_COMMAND_BYTES", "EVENT_UPDATE", "EVENT_COMMAND", "MAX_ROW_ELEMENTS")
    }
    numbers |= {f"ROLE_{name}": number for name, number in _abi.ROLES.items()}
    for status, error in _abi.ERRORS.items():
        numbers["ERR_" + "_".join(re.findall("[A-Z][a-z]+", error.__name__)[:-1])] = status
    expected |= {f"GW_{name.upper()}": number for name, number in numbers.items()}

    source = tmp_path / "check.c"
    source.write_text("".join(f'_Static_assert({term} == {value}, "{term}");\n' for term, value in expected.items()))
    compiled = subprocess.run(["cc", "-fsyntax-only", "-include", HEADER, source], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert len(set(re.findall(r"GW_ERR_\w+", HEADER.read_text()))) == len(_abi.ERRORS)


def test_signatures_have_the_headers_parameter_counts():
    declared = dict(re.findall(r"gw_status (gw_\w+)\(([^)]*)\);", HEADER.read_text()))
    for name, parameters in _abi.SIGNATURES.items():
        assert len(parameters) == declared[name].count(",") + 1, name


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
    run = python(f"import gradwire; gradwire._abi.LIBRARY_PATH = {str(tmp_path / 'gone.so')!r}; gradwire.create()")
    assert re.search(r"ConfigError: .*gone\.so.*make lib", run.stderr)


def test_a_library_that_the_host_has_loaded_is_shared(tmp_path):
    linked = shutil.copy(_abi.LIBRARY_PATH, tmp_path)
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
    assert all(issubclass(error, gw.Error) for error in _abi.ERRORS.values())
