import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import write

import slabwise as sw
from slabwise.cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return stop.value.code, printed.err if stop.value.code else printed.out

    return command


def test_ingest_takes_a_table_with_its_flags(run, tmp_path):
    text = "Città;Year, fiscal;Sold\nRoma;2;1.000\nRoma;2;600\nBari;1;\nBari;10;4\n"
    write(tmp_path / "x.csv", text.encode("cp1252"))
    flags = ("--modes", 'città,"year, fiscal"', "--value", "sold", "--decimal", ",", "--json")
    flags += ("--drop-missing", "--transform", "sqrt", "--dtype", "float32", "--slab-mode", "0")
    status, message = run("ingest", "x.csv", "x.zarr", *flags)
    assert (status, "--encoding" in message, "Traceback" in message) == (2, True, False)
    status, printed = run("ingest", "x.csv", "x.zarr", *flags, "--encoding", "cp1252")
    fields = json.loads(printed)
    assert (status, fields["slab_mode"], fields["dtype"]) == (0, 0, "float32")
    assert sw.open_tensor("x.zarr").to_numpy().tolist() == [[0, 2], [40, 0]]


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ((), [1, 2]),
        (("--index-base", "0"), [2, 3]),
        (("--no-value", "--index-base", "1,0,1"), [1, 3, 3]),
        (("--shape", "4,5"), [4, 5]),
    ],
)
def test_ingest_takes_coordinate_text_with_its_flags(run, tmp_path, flags, shape):
    write(tmp_path / "x.tns", "1 2 3\n")
    assert json.loads(run("ingest", "x.tns", "x.zarr", "--json", *flags)[1])["shape"] == shape


@pytest.mark.parametrize("flags", [("--shape", "4x5"), ("--no-value", "--value", "v")])
def test_bad_flags_are_bad_input(run, tmp_path, flags):
    status, message = run("ingest", write(tmp_path / "x.tns", "1 2 3\n"), "x.zarr", *flags)
    assert (status, flags[0] in message) == (2, True)


def test_an_exported_tensor_is_ingested_as_it_was(run):
    cube = np.zeros((2, 3, 4))
    cube[0, 1, 2] = 1 / 3
    sw.save_tensor(cube, "x.zarr")
    assert run("export", "x.zarr", "x.tns") == (0, "Wrote x.tns\n")
    assert run("export", "x.zarr", "x.tns")[0] == 2
    assert run("export", "x.zarr", "x.csv")[0] == 2
    assert run("ingest", "x.tns", "y.zarr")[0] == 0
    assert np.array_equal(sw.open_tensor("y.zarr").to_numpy(), cube)


def test_an_exported_model_multiplies_out_to_its_tensor(run):
    matrix, names = np.outer([3.0, 4], [1, 2, 2]), ["weights", "day"]
    tensor = sw.save_tensor(matrix, "x.zarr", mode_names=names, labels=[["=1+1", "b"], None])
    sw.cp(tensor, 1).save("model.zarr")
    files = json.loads(run("export", "model.zarr", "out", "--json")[1])["files"]
    assert files == [str(Path("out", f"{stem}.csv")) for stem in ("weights", "day", "weights_")]
    rows, columns, weights = (pd.read_csv(path, index_col=0) for path in files)
    assert (list(rows.index), list(rows)) == (["'=1+1", "b"], ["component_0"])
    assert np.allclose(rows * weights["weight"].to_numpy() @ columns.T, matrix)


def test_cp_runs_on_every_real_file_that_needs_no_option(run, real_data):
    folder = real_data / "tensors"
    paths = [*folder.glob("*.tns"), folder / "C_sptensor.txt", folder / "aminoacids.mat"]
    for path in paths:
        status, printed = run("cp", path, "--rank", 3, "--n-iter-max", 3, "--json")
        assert (path.name, status) == (path.name, 0), printed
        assert 0 < json.loads(printed)["fit"] <= 1
