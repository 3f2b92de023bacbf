import ast
import functools
import graphlib
import pkgutil
from collections import defaultdict
from pathlib import Path

import pytest
from support import run_python

import slabwise as sw

SOURCE = Path(sw.__file__).parent
BASE = ["errors", "version", "limits", "sizes", "machine", "checks", "views", "lookup", "importing"]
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
METHODS = [
    ["algebra"],
    ["compress"],
    ["cp"],
    ["recommend", "regress", "factorgraph", "parafac2", "paracomp"],
]


@functools.cache
def nodes():
    """Every (import, class or call; file), inside functions too."""
    files = sorted(SOURCE.rglob("*.py"))
    kinds = ast.Import, ast.ImportFrom, ast.ClassDef, ast.Call
    every = ((node, file) for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    return [(node, file) for node, file in every if isinstance(node, kinds)]


@functools.cache
def imports():
    """Every (part of the package, module that it imports, file)."""
    found = []
    for node, file in nodes():
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        assert not getattr(node, "level", 0), f"{file} has a relative import"
        part = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        if not part.startswith("__"):
            found += [(part, prefix + alias.name, file) for alias in node.names]
    return found


def called():
    calls = ((node.func, file) for node, file in nodes() if isinstance(node, ast.Call))
    return [(getattr(func, "attr", getattr(func, "id", None)), file) for func, file in calls]


def module_of(file):
    return ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_imports_point_down():
    for part, module, file in imports():
        top, target, *_ = [*module.split("."), "cli"]  # the package as a whole is for the command
        if top == "slabwise" and target != part and not (part in BASE and target in BASE):
            assert HEIGHT[target] < HEIGHT[part], f"{file} imports {module}"


def test_a_method_uses_only_those_below_it():
    """The files that lie directly in ``methods/`` serve them all, so are lowest."""
    heights = {name: height for height, line in enumerate(METHODS, 1) for name in line}
    folders = {file.parent.name for file in SOURCE.glob("methods/*/__init__.py")}
    assert folders <= heights.keys()
    for part, module, file in imports():
        if part == "methods" and module.startswith("slabwise.methods."):
            own, target = file.relative_to(SOURCE).parts[1], module.split(".")[2]
            if target != own and target in heights:
                assert heights[target] < heights.get(own, 0), f"{file} imports {module}"


def test_imports_make_no_circle():
    modules, needs = set(map(module_of, SOURCE.rglob("*.py"))), defaultdict(set)
    for _, name, file in imports():
        needs[module_of(file)].add(name if name in modules else name.rpartition(".")[0])
    graphlib.TopologicalSorter(needs).prepare()


def test_threads_have_one_owner():
    """A writer's claim has a timer of its own, which does no work and lies below the engine."""
    starters = {"Thread", "Timer", "ThreadPoolExecutor", "ThreadPool", "Pool", "prange"}
    users = {module_of(file) for name, file in called() if name in starters}
    assert users == {"slabwise.engine.threads", "slabwise.store.claims"}


def test_nothing_is_called_or_imported_that_only_unix_has():
    """``machine.py`` asks the system what it is, and so may."""
    calls = {"pread", "preadv", "pwrite", "pwritev", "fork", "posix_fadvise", "statvfs", "sysconf"}
    modules = {"resource", "fcntl", "pwd", "grp", "termios", "pty"}
    assert not [file for name, file in called() if name in calls]
    assert {part for part, name, _ in imports() if name.split(".")[0] in modules} == {"machine"}


def test_a_class_name_stands_for_one_class():
    homes = defaultdict(list)
    for node, file in nodes():
        if isinstance(node, ast.ClassDef):
            homes[node.name.lstrip("_")].append(module_of(file))
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


@pytest.mark.parametrize(
    ("library", "owner"),
    [
        ("zarr", "store"),
        ("numba", "kernels"),
        ("matplotlib", "plots"),
        ("distributed", "engine"),
        ("dask.task_spec", "engine"),
        ("dask.local", "engine"),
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
