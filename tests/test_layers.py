import ast
import pkgutil
from pathlib import Path

import pytest
from support import run_python

import slabwise as sw

SOURCE = Path(sw.__file__).parent
BASE = ["errors", "version", "limits", "sizes", "machine", "checks", "views", "lookup"]
LAYERS = [
    BASE,
    ["kernels"],
    ["store"],
    ["engine"],
    ["readers", "plots"],
    ["methods"],
    ["loading"],
    ["cli"],
    ["estimators"],
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imports():
    """Every (part of the package, module that it imports, file)."""
    for file in SOURCE.rglob("*.py"):
        part = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        if part.startswith("__"):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((part, alias.name, file) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from ((part, f"{node.module}.{alias.name}", file) for alias in node.names)


def test_imports_point_down():
    for part, module, file in imports():
        top, target, *_ = [*module.split("."), "cli"]  # the package as a whole is for the command
        if top == "slabwise" and target != part and not (part in BASE and target in BASE):
            assert HEIGHT[target] < HEIGHT[part], f"{file} imports {module}"


@pytest.mark.parametrize(
    ("library", "owner"),
    [
        ("zarr", "store"),
        ("numba", "kernels"),
        ("matplotlib", "plots"),
        ("distributed", "engine"),
        ("dask.task_spec", "engine"),
        ("dask.threaded", "engine"),
        ("click", "cli"),
    ],
)
def test_a_library_is_imported_by_one_layer_only(library, owner):
    assert {part for part, module, _ in imports() if f"{module}.".startswith(f"{library}.")} == {
        owner
    }


def test_no_module_shares_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules([SOURCE])} & set(sw.__all__)


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(sw, name).__doc__ for name in sw.__all__)


def test_the_package_and_the_help_load_no_heavy_module():
    code = "import sys, slabwise.cli.main; print(*sys.modules)"
    loaded = set(run_python(code).stdout.split())
    assert "slabwise.cli.main" in loaded
    assert not loaded & {"numpy", "numba", "dask", "zarr", "pandas", "scipy", "matplotlib"}
