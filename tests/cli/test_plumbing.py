"""What holds for every command."""

import json

import numpy as np
import pytest
from reading import write

import slabwise as sw
from slabwise.cli.main import commands


@pytest.fixture
def run(command_line, tmp_path):
    write(tmp_path / "x.csv", "a,b,c\nu,v,w\n")
    return command_line


def test_a_list_of_names_may_come_in_parts(run):
    assert run("ingest --modes a x.csv --modes=b,c --threads 1 --threads 1 -- x")[0] == 0
    assert sw.open_tensor("x").mode_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rank 2 --out a --out=b", "--out is given as 'a' and again as 'b'"),
        ("--rank 2 --accelerate --no-accelerate", "contradict"),
    ],
)
def test_a_flag_with_two_values_is_refused(run, flags, expected):
    status, _, message = run(f"cp x.npy {flags}")
    assert (status, expected in message) == (2, True)


@pytest.mark.parametrize(
    ("line", "status", "kind", "words"),
    [
        ("cp absent.npy --rank 2", 2, "InputError", "does not exist"),
        ("cp x.csv --rank two", 2, "InputError", "--rank"),
        ("fit", 2, "InputError", "No such command"),
        ("info broken", 1, "StoreError", "damaged"),
    ],
)
def test_with_json_a_failure_is_a_json_object(run, tmp_path, line, status, kind, words):
    (tmp_path / "broken").mkdir()
    write(tmp_path / "broken/zarr.json", "{")
    assert run(line)[:2] == (status, "")
    code, printed, message = run(f"{line} --json")
    failure = json.loads(printed)
    assert (code, failure["exit_code"], failure["type"]) == (status, status, kind)
    assert words in failure["error"]
    assert failure["error"] in message


def test_the_help_cuts_no_summary_short(run):
    status, printed, _ = run("--help")
    assert status == 0
    for command in commands.commands.values():
        assert "".join(command.help.partition("\n\n")[0].split()) in "".join(printed.split())


def test_a_setting_may_be_overridden(run, caplog):
    assert run("ingest x.csv x --modes a,b --memory 1kB --memory 1GB")[0] == 0
    assert "The last counts: 1GB" in caplog.text


def test_a_number_may_be_overridden(run, caplog):
    np.save("x.npy", np.ones((2, 3, 4)))
    status, printed, _ = run("cp x.npy --rank 2 --rank=1 --json")
    assert (status, json.loads(printed)["rank"]) == (0, 1)
    assert "The last counts: 1" in caplog.text


@pytest.mark.parametrize("line", ["cp x.npy --rank 1", "hopm x.npy", "tucker x.npy --ranks 1"])
def test_a_model_outlives_a_picture_that_cannot_be_written(run, tmp_path, monkeypatch, line):
    def full_disk(*_):
        raise OSError("No space is left.")

    np.save("x.npy", np.ones((2, 3, 4)))
    monkeypatch.setattr("slabwise.plots.figures.save_figure", full_disk)
    status, _, message = run(f"{line} --plot x.png")
    assert (status, "not lost" in message) == (1, True)
    assert sw.load_model(*tmp_path.glob("rescued-model-*")).shape == (2, 3, 4)
