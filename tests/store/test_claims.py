"""Two writers of one path or checkpoint, and writers that were killed."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from support import KILLED, assert_same_model, planted, play_counts, run_forked, unix_only

import slabwise as sw
from slabwise.store import claims, writing
from slabwise.store.location import Folder, locate

X = planted((6, 7, 8), 2, noise=0.1)
SWEEPS = {"n_iter_max": 3, "tol": 0}


def test_of_two_writers_exactly_one_succeeds(place, monkeypatch):
    barrier, publish = threading.Barrier(2, timeout=20), writing._publish
    monkeypatch.setattr(writing, "_publish", lambda *given: (barrier.wait(), publish(*given)))

    def write(path, number):
        barrier.wait()
        try:
            sw.save_tensor(np.full((2, 3), number), path)
        except sw.InputError:
            return None
        return number

    for path in (f"{place}/{race}" for race in range(3)):
        with ThreadPoolExecutor(2) as pool:
            (winner,) = filter(None, pool.map(write, [path] * 2, [1, 2]))
        assert (sw.open_tensor(path).to_numpy() == winner).all()
        assert locate(path).names() == ["data", "zarr.json"]
    assert locate(place).names() == ["0", "1", "2"]


@pytest.mark.parametrize(
    "pattern", ["run[1]", *(pytest.param(name, marks=unix_only) for name in ("run*", "ru?1"))]
)
def test_a_failed_write_removes_its_own_keys_alone(place, pattern):
    def slices():
        yield from np.ones((8, 60, 60))
        if "://" in place:
            fsspec.url_to_fs(place)[0].pipe_file(f"{place}/{pattern}/notes.txt", b"mine")
        yield np.ones(3)

    sw.save_tensor(X, f"{place}/run1")
    with pytest.raises(sw.InputError, match="Slice 8"):
        sw.save_tensor(slices(), f"{place}/{pattern}", engine=sw.Engine(memory="1.1MB", threads=1))
    sw.open_tensor(f"{place}/run1").verify()
    assert locate(f"{place}/{pattern}").names() == (["notes.txt"] if "://" in place else None)


def test_a_second_fit_is_refused_the_checkpoint(place):
    def second_fit(_):
        with pytest.raises(sw.InputError, match="Another fit is using"):
            sw.cp(X, 2, checkpoint=place, **SWEEPS)
        with pytest.raises(sw.InputError, match="Another fit is using"):
            sw.implicit_als(play_counts(), checkpoint=place)

    model = sw.cp(X, 2, checkpoint=place, callback=second_fit, **SWEEPS)
    assert_same_model(sw.load_model(place), model)
    assert_same_model(sw.cp(X, 2, checkpoint=place, **SWEEPS), model)


@pytest.mark.slow
def test_a_killed_writer_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    code = (
        "import os, sys\n"
        "from slabwise.store.checkpoints import held_checkpoint\n"
        "with held_checkpoint(sys.argv[1]): os.kill(os.getpid(), 9)"
    )
    assert run_forked(code, tmp_path / "saved").returncode == KILLED
    assert os.listdir(tmp_path / "saved")
    monkeypatch.setattr(claims.time, "sleep", pytest.fail)
    with claims.claimed(locate(tmp_path / "saved"), "busy") as claim:
        assert os.listdir(tmp_path / "saved") == [claim.name]


def test_a_writer_on_another_machine_is_known_by_its_beat(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.01)
    location = locate(tmp_path)
    with claims.claimed(location, "busy"):
        monkeypatch.setattr(claims, "host_name", lambda: "elsewhere")
        with pytest.raises(sw.InputError, match="busy"), claims.claimed(location, "busy"):
            pass
    monkeypatch.setattr(claims, "SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(claims.Claim, "beat", lambda *_: None)
    with claims.claimed(location, "busy") as silent:
        monkeypatch.setattr(claims, "host_name", lambda: "yonder")
        with claims.claimed(location, "busy"), pytest.raises(sw.StoreError, match="taken over"):
            silent.check()
    assert not os.listdir(tmp_path)


def test_a_fit_outlives_its_checkpoints_disk(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise sw.StoreError("No space left on device.")

    def callback(_):
        if (tmp_path / "saved/zarr.json").exists():
            monkeypatch.setattr(Folder, "write", fill_the_disk)

    with pytest.warns(RuntimeWarning, match="checkpoint is behind"):
        model = sw.cp(X, 2, checkpoint=tmp_path / "saved", callback=callback, **SWEEPS)
    assert_same_model(model, sw.cp(X, 2, **SWEEPS))
    assert sw.load_model(tmp_path / "saved").n_iter < 3
