import os
from pathlib import Path

import numpy as np
import pytest
from support import KILLED, run_forked, unix_only

import slabwise as sw
from slabwise.store import writing

pytestmark = pytest.mark.syncs
OLD, NEW = np.ones((3, 4, 5)), np.arange(24.0).reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    sw.save_tensor(OLD, tmp_path / "x")
    return tmp_path / "x"


def assert_only(path, x):
    np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), x)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_store_is_replaced_only_on_request(path, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(writing, "_exchange", lambda *_: False)
    with pytest.raises(sw.InputError, match="overwrite=True"):
        sw.save_tensor(NEW, path)
    assert_only(path, OLD)
    sw.save_tensor(NEW, path, overwrite=True)
    assert_only(path, NEW)


def test_what_is_not_ours_is_never_overwritten(path, tmp_path):
    (path / "notes.txt").write_text("mine")
    for target in (path, path / "notes.txt", path / "notes.txt/inside", tmp_path):
        with pytest.raises(sw.InputError, match=r"Choose another path|choose another path"):
            sw.save_tensor(NEW, target, overwrite=True)
    assert (path / "notes.txt").read_text() == "mine"
    assert_only(path, OLD)


def test_a_store_can_be_rewritten_from_itself(path):
    assert sw.save_tensor(path, path, slab_mode=0, overwrite=True).slab_mode == 0
    sw.save_tensor(2 * sw.open_tensor(path).to_dask(), path, overwrite=True)
    assert_only(path, 2 * OLD)


@pytest.mark.slow
def test_a_killed_write_leaves_the_old_store_and_a_draft_that_never_opens(path):
    code = (
        "import os, sys, numpy as np, slabwise as sw\n"
        "def slices():\n"
        "    yield from np.zeros((50, 100, 100))\n"
        "    os.kill(os.getpid(), 9)\n"
        "sw.save_tensor(slices(), sys.argv[1], overwrite=True, engine=sw.Engine(memory='2MB'))"
    )
    assert run_forked(code, path).returncode == KILLED
    np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), OLD)
    (draft,) = set(path.parent.iterdir()) - {path}
    with pytest.raises(sw.StoreError, match="unfinished"):
        sw.open_tensor(draft)
    sw.save_tensor(NEW, path, overwrite=True)
    assert_only(path, NEW)


@pytest.mark.slow
@unix_only
def test_a_full_disk_leaves_the_old_store(path):
    code = (
        "import resource, sys, numpy as np, slabwise as sw\n"
        "save = sw.save_tensor\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "save(np.ones((50, 50, 50)), sys.argv[1], overwrite=True)"
    )
    last_line = run_forked(code, path).stderr.splitlines()[-1]
    assert "StoreError: Cannot write" in last_line
    assert "free space" in last_line
    assert_only(path, OLD)


def test_an_error_in_the_source_leaves_nothing(tmp_path):
    def slices():
        yield from np.zeros((50, 100, 100))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sw.save_tensor(slices(), tmp_path / "x", engine=sw.Engine(memory="2MB"))
    assert not os.listdir(tmp_path)


@unix_only
def test_a_replaced_store_keeps_its_permissions(path):
    path.chmod(0o700)
    sw.save_tensor(NEW, path, overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Path("s3://bucket/x"), "is a URL"),
        pytest.param("~no-such-user/x", "no user", marks=unix_only),
        ("a\0b", "as a path"),
    ],
)
def test_a_path_that_is_not_what_it_seems_is_refused(given, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (sw.open_tensor, sw.norm, lambda path: sw.save_tensor(NEW, path)):
        with pytest.raises(sw.InputError, match=message):
            call(given)
    assert not os.listdir()


def test_output_beyond_the_free_space_is_refused_before_it_is_begun(tmp_path):
    with pytest.raises(sw.InputError, match=r"would take 8PB.*free space"):
        sw.save_tensor(np.broadcast_to(1.0, (100_000,) * 3), tmp_path / "x")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "flag", ["--out model", pytest.param("--plot model/a.svg", marks=pytest.mark.slow)]
)
def test_a_model_whose_output_cannot_be_written_is_saved_elsewhere(command_line, monkeypatch, flag):
    def fit_while_the_path_is_taken(*arguments, fit=sw.cp, **options):
        def take(_):
            Path("model").rmdir()
            Path("model").write_text("someone else's")
            return True

        return fit(*arguments, callback=take, **options)

    np.save("x.npy", OLD)
    os.mkdir("model")
    monkeypatch.setattr(sw, "cp", fit_while_the_path_is_taken)
    status, _, errors = command_line(f"cp x.npy --rank 1 {flag}")
    assert (status, Path("model").read_text()) == (1, "someone else's"), errors
    (rescued,) = Path.cwd().glob("rescued-*")
    assert str(rescued) in errors
    assert sw.load_model(rescued).fit > 0.999
