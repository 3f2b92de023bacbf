"""What holds for every command."""

import json

import pytest
from reading import write

import slabwise as sw
from slabwise.cli.main import commands, main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "x.csv", "a,b,c\nu,v,w\n")

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return command


def test_a_list_of_names_may_come_in_parts(run):
    assert run("ingest --modes a x.csv --modes=b,c --threads 1 --threads 1 -- x")[0] == 0
    assert sw.open_tensor("x").mode_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rank 2 --rank=3", "--rank is given as '2' and again as '3'"),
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
