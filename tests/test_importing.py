"""A small job's time goes mostly on imports, so it must load only what it uses."""

import gc

import numpy as np
import pytest
from support import run_python

from slabwise.importing import collector_paused

JOBS = """
import sys
from slabwise.cli.main import main

for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 0, line
print(*sys.modules)
"""
PAUSE = """
import gc
from slabwise.importing import collector_paused

gc.freeze()
with collector_paused():
    before = gc.get_stats()
    import dask.array
    assert gc.get_stats() == before
dask.array.ones(9)[:3]
assert gc.isenabled() and gc.get_freeze_count()
"""
UNUSED = {"pandas", "pyarrow", "zarr", "fsspec", "xarray", "dask", "distributed", "matplotlib"}
UNUSED |= {"tqdm", "scipy.sparse", "scipy.optimize", "scipy.special"}
UNUSED |= {
    f"slabwise.methods.{name}"
    for name in ("algebra", "recommend", "regress", "factorgraph", "parafac2", "paracomp")
}


def test_a_small_fit_loads_only_what_it_uses(tmp_path):
    x = np.einsum("i,j,k", *np.random.default_rng(0).random((3, 6)))
    np.save(tmp_path / "x.npy", x)
    lines = [f"{i + 1} {j + 1} {k + 1} {x[i, j, k]}\n" for i, j, k in np.ndindex(x.shape)]
    (tmp_path / "x.tns").write_text("".join(lines), "utf-8")
    jobs = ["cp x.tns --rank 1", "ingest x.npy x", "cp x --rank 1 --out model", "info model"]
    result = run_python(JOBS, *jobs, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    loaded = set(result.stdout.splitlines()[-1].split())
    assert "slabwise.methods.cp.fit" in loaded
    assert not loaded & UNUSED


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_if_an_import_fails(enabled):
    before = (enabled, gc.get_threshold(), gc.get_freeze_count())
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), collector_paused():
            raise ImportError
        assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == before
    finally:
        gc.enable()


def test_a_pause_collects_nothing_and_leaves_no_trace_in_a_library_or_in_frozen_objects():
    result = run_python(PAUSE)
    assert result.returncode == 0, result.stderr
