"""What differs on Windows. Its refusals are imitated, so that these run everywhere."""

import ctypes
import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import run_python

import slabwise as sw
from slabwise.readers.arrays import netcdf
from slabwise.store import location, writing

pytestmark = pytest.mark.syncs
X = np.arange(24.0).reshape(2, 3, 4)


@pytest.fixture
def refusing(monkeypatch):
    """Makes the next ``n`` renames of what lies at ``path`` fail, as if a file in it were open."""

    def refuse(path, n):
        turns, rename = iter(range(n)), os.rename

        def guarded(old, new):
            if old == path and next(turns, None) is not None:
                raise PermissionError(13, "Access is denied")
            rename(old, new)

        monkeypatch.setattr(os, "rename", guarded)

    monkeypatch.setattr(location, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(location, "RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(writing, "_exchange", lambda *_: False)
    return refuse


def test_a_store_that_is_open_for_a_moment_is_replaced(refusing, tmp_path):
    sw.save_tensor(X, path := tmp_path / "x")
    refusing(path, 3)
    np.testing.assert_array_equal(sw.save_tensor(-X, path, overwrite=True).to_numpy(), -X)
    assert os.listdir(tmp_path) == ["x"]


def test_a_store_that_stays_open_is_kept(refusing, tmp_path):
    sw.save_tensor(X, path := tmp_path / "x")
    refusing(path, 4)
    with pytest.raises(sw.StoreError, match="Close whatever has its files open"):
        sw.save_tensor(-X, path, overwrite=True)
    np.testing.assert_array_equal(sw.open_tensor(path).to_numpy(), X)
    assert os.listdir(tmp_path) == ["x"]


def test_a_file_url_may_name_a_drive(monkeypatch):
    monkeypatch.setattr(location, "sys", SimpleNamespace(platform="win32"))
    assert location.expanded("file:///C:/data/x.zarr") == "C:/data/x.zarr"


def test_a_pattern_is_no_valid_name_and_is_read_all_the_same(monkeypatch, tmp_path):
    def read_bytes(path, read=Path.read_bytes):
        if "*" in str(path):
            raise OSError(errno.EINVAL, "Invalid argument")
        return read(path)

    monkeypatch.setattr(location, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    for number, matrix in enumerate(X):
        np.save(tmp_path / f"{number}.npy", matrix)
    np.testing.assert_array_equal(sw.ingest(str(tmp_path / "*.npy"), tmp_path / "x").to_numpy(), X)


def test_a_file_can_be_removed_as_soon_as_it_has_been_read(tmp_path):
    """Windows removes no file that is mapped, so no map may wait for the garbage collector."""
    np.save(file := tmp_path / "x.npy", X)
    sw.ingest(file, tmp_path / "x")
    if sys.platform == "linux":
        assert str(file) not in Path("/proc/self/maps").read_text()
    file.unlink()


def test_netcdf_is_written_and_read_under_a_name_in_any_script(command_line):
    sw.save_tensor(X, "x")
    for _ in range(2):
        assert command_line("export x Plön/東京.nc --overwrite")[0] == 0
    assert os.listdir("Plön") == ["東京.nc"]
    np.testing.assert_array_equal(sw.ingest("Plön/東京.nc", "back").to_numpy(), X)


def test_a_netcdf_file_with_no_name_in_ascii_is_refused_with_the_cure(monkeypatch, tmp_path):
    def same_name(name, short, _):
        short.value = name

    windows = SimpleNamespace(kernel32=SimpleNamespace(GetShortPathNameW=same_name))
    monkeypatch.setattr(netcdf, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "windll", windows, raising=False)
    (file := tmp_path / "ö.nc").write_bytes(b"CDF\x01" + bytes(28))
    with pytest.raises(sw.InputError, match="outside ASCII"):
        sw.ingest(file, tmp_path / "x")


def test_no_file_is_named_after_a_device(command_line):
    labels = [["a"], ["b", "c"]]
    tensor = sw.save_tensor([[1.0, 2.0]], "x", mode_names=["Aux", "com1"], labels=labels)
    sw.cp(tensor, 1).save("model")
    assert command_line("export model tables")[0] == 0
    stems = {path.stem.lower() for path in Path().rglob("*")}
    assert stems & {"aux", "com1", "aux_", "com1_"} == {"aux_", "com1_"}
    assert list(map(list, sw.load_model("model").labels)) == labels


def test_the_command_takes_a_pattern_whole_and_pipes_any_label(tmp_path):
    tensor = sw.save_tensor([[1.0, 2.0]], tmp_path / "x", labels=[["東京"], ["a", "b"]])
    sw.cp(tensor, 1).save(tmp_path / "model")
    for column in "ab":
        (tmp_path / f"{column}.csv").write_text(f"row,column\n東京,{column}\n", encoding="utf-8")
    line = ["predict", "model", "*.csv", "--modes", "row,column"]
    code = "from slabwise.cli.main import main; main()"
    result = run_python(code, *line, cwd=tmp_path, encoding="utf-8")
    assert result.stdout.count("東京") == 2, result.stderr
