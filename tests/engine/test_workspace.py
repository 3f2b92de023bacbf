import os
import shutil
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from support import assert_same_model, with_zeros

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.store.claims import host_name
from slabwise.store.location import Remote
from slabwise.store.rows import RowWriter

HOLDER = """
import sys
from slabwise.engine.workspace import Workspace
with Workspace(1, 1, sys.argv[1]) as workspace:
    (workspace.folder() / "spill").write_text("x")
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_the_next_run_clears_the_scratch_of_a_killed_one_and_nothing_else(tmp_path):
    def left():
        sw.norm(np.ones((2, 2)), engine=sw.Engine(scratch=tmp_path))
        return set(tmp_path.iterdir())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        (its_own,) = left()
        assert list(its_own.rglob("spill"))
        holder.kill()
    copy = shutil.copytree(its_own, tmp_path / "slabwise-copy")
    (mine := tmp_path / "slabwise-results").mkdir()
    assert left() == {copy, mine}


def test_a_call_leaves_the_scratch_of_another_in_its_own_process(tmp_path):
    engine = sw.Engine(scratch=tmp_path)
    with open_session(engine) as first:
        folder = first.folder()
        with open_session(engine) as second:
            second.folder()
        assert folder.is_dir()
    assert not list(tmp_path.iterdir())


def test_workers_read_temporary_stores_at_a_url(s3, client, tmp_path):
    filesystem, environment = s3
    dead, alive, foreign = (
        f"bucket/scratch/slabwise-{host}-{pid}-{'0' * 32}"
        for host, pid in [(host_name(), 2**30), (host_name(), os.getpid()), ("far", 2**30)]
    )
    filesystem.pipe({f"{prefix}/left": b"x" for prefix in (dead, alive, foreign)})
    x, seen = da.from_array(with_zeros((6, 7, 8)), 4), []
    options = {"n_iter_max": 2, "tol": 0}
    client.run(lambda values: os.environ.update(values), environment)
    try:
        model = sw.cp(
            x,
            2,
            engine=sw.Engine(client, scratch="s3://bucket/scratch"),
            callback=lambda _: seen.extend(filesystem.find("bucket/scratch")),
            **options,
        )
    finally:
        client.run(lambda names: [os.environ.pop(name) for name in names], list(environment))
    assert_same_model(model, sw.cp(x, 2, **options))
    assert any(key.endswith("tensor.zarr/zarr.json") for key in seen)
    assert set(filesystem.ls("bucket/scratch")) == {alive, foreign}


def test_rows_and_parts_may_lie_at_a_url_too(monkeypatch):
    written, write = set(), Remote.write
    monkeypatch.setattr(Remote, "write", lambda *args: written.add(args[0].url) or write(*args))
    engine = sw.Engine(scratch="memory://scratch")
    graph = sw.Graph(np.eye(4), [0, 1, -1, 1], [[0, 1], [1, 2], [2, 3]])
    on_disk, at_url = (sw.fit_factor_graph(graph, parts=2, engine=e) for e in (None, engine))
    np.testing.assert_array_equal(on_disk.marginals, at_url.marginals)
    assert any("parts.zarr" in url for url in written)
    with open_session(engine) as session:
        writer = RowWriter(3, 48, 0, session.place)
        writer.add([rows := np.arange(30.0).reshape(10, 3)])
        np.testing.assert_array_equal(writer.finish(False).rows(1, 9)[0], rows[1:9, :2])
    assert not Remote("memory://scratch").names()


def test_a_scratch_folder_that_cannot_be_made_is_blamed(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(sw.InputError, match=r"scratch folder.*file"),
        open_session(sw.Engine(scratch=tmp_path / "file")) as session,
    ):
        session.folder()


def test_memory_that_the_system_refuses_is_explained():
    with (
        pytest.raises(sw.SlabwiseError, match="no more memory, under a budget of 5MB") as caught,
        open_session(sw.Engine(memory="5MB")),
    ):
        np.empty(2**59)
    assert isinstance(caught.value, MemoryError)
