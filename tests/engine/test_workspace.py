import shutil
import subprocess
import sys

import numpy as np
import pytest

import slabwise as sw
from slabwise.engine.settings import open_session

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
