"""The package's modules depend one way, and so do its subpackages. Imports inside functions and for types count too."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "python"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import, which this test cannot follow"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in names)
    return found & MODULES.keys()


IMPORTS = {module: imports_of(module) for module in MODULES}


@pytest.mark.parametrize("depth", [2, 3, 4], ids=["subpackages", "theirs", "modules"])
def test_imports_have_no_cycle(depth):
    def unit(module):
        return ".".join(module.split(".")[:depth])

    graph = {unit(module): set() for module in MODULES}
    for module, imported in IMPORTS.items():
        graph[unit(module)].update({unit(other) for other in imported} - {unit(module)})
    assert graph["gradwire.store"]
    graphlib.TopologicalSorter(graph).prepare()


def test_torchs_subpackages_import_in_the_order_that_its_docstring_gives():
    order = ["_ddp", "_horovod", "_embedding", "_servers", "_backend", "_common"]
    ranks = {
        module: rank
        for module in MODULES
        for rank, name in enumerate(order)
        if module.startswith(f"gradwire.torch.{name}.")
    }
    assert len(set(ranks.values())) == len(order)
    assert [(a, b) for a in ranks for b in IMPORTS[a] if ranks.get(b, len(order)) < ranks[a]] == []


def test_every_package_says_what_it_is_for():
    packages = [path for path in MODULES.values() if path.name == "__init__.py"]
    # A folder with no __init__.py would be left out of the wheel.
    assert {path.parent for path in MODULES.values()} - {path.parent for path in packages} == {SOURCE}
    assert [path for path in packages if not ast.get_docstring(ast.parse(path.read_text()))] == []
