import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import planted

import slabwise as sw

X = planted((6, 7, 8), 2, noise=0.1)


@pytest.fixture
def run(command_line):
    """Run a command line in a folder that has x.zarr. Gives the status, output and errors."""
    sw.save_tensor(X, "x.zarr", labels={0: list("abcdef")})
    return command_line


def test_cp_gives_the_library_s_model_and_a_picture(run):
    status, output, _ = run(
        "cp x.zarr --rank 2 --init svd --tol 1e-5 --out m.zarr --plot m.png --json"
    )
    expected, fields = sw.cp("x.zarr", 2, init="svd", tol=1e-5), json.loads(output)
    assert (status, fields["fit"], fields["n_iter"]) == (0, expected.fit, expected.n_iter)
    assert sw.load_model("m.zarr").fit == expected.fit
    assert os.path.getsize("m.png") > 10_000
    assert "Component 1" in run("info m.zarr")[1]
    assert json.loads(run("cp x.zarr --rank 2 --init m.zarr --json")[1])["fit"] >= expected.fit


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--non-negative --l2 0.1", {"non_negative": True, "l2": 0.1}),
        ("--non-negative-modes 0,mode_2", {"non_negative": [0, 2]}),
        ("--n-starts 2 --no-accelerate --missing nan", {"n_starts": 2, "accelerate": False}),
    ],
)
def test_cp_passes_its_options_on(run, flags, options):
    fields = json.loads(run(f"cp {flags} x.zarr --rank 2 --json")[1])
    assert fields["fit"] == sw.cp("x.zarr", 2, **options).fit
    fields = json.loads(run(f"cp x.zarr --rank 2 {flags} --dry-run --json")[1])
    assert fields["peak_memory"] == sw.plan_cp("x.zarr", 2, **options).peak_memory


def test_ranks_suggests_a_rank_and_saves_its_model(run):
    status, output, _ = run("ranks x.zarr --ranks 1-2,4 --n-starts 1 --out m --plot s.png --json")
    fields = json.loads(output)
    assert (status, fields["suggested_rank"], sw.load_model("m").rank) == (0, 2, 2)
    assert [(row["rank"], row["agreement"]) for row in fields["table"]] == [
        (rank, None) for rank in (1, 2, 4)
    ]
    assert os.path.getsize("s.png") > 10_000
    assert run("ranks x.zarr --ranks 3-1")[0] == run("ranks x.zarr --ranks 0-1")[0] == 2


def test_info_and_a_dry_run(run):
    fields = json.loads(run("info x.zarr --verify --json")[1])
    assert (fields["shape"], fields["nnz"], fields["verified"]) == ([6, 7, 8], X.size, True)
    assert fields["norm"] == pytest.approx(np.linalg.norm(X))
    plan = json.loads(run("cp x.zarr --rank 2 --dry-run --memory 10MB --out m.zarr --json")[1])
    assert plan["peak_memory"] < plan["memory"] == 10**7
    assert os.listdir() == ["x.zarr"]


def test_cp_on_a_scheduler(run, client):
    _, output, _ = run(
        f"cp x.zarr --rank 2 --tol 0 --n-iter-max 3 --scheduler {client.scheduler.address} --json"
    )
    assert json.loads(output)["fit"] == pytest.approx(sw.cp("x.zarr", 2, tol=0, n_iter_max=3).fit)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cp absent.zarr --rank 2", "absent.zarr"),
        ("cp x.zarr --rank 0", "rank must be"),
        ("cp x.zarr --rank two", "not a valid integer"),
        ("cp x.zarr --rank 2 --memory 1kB", "--memory"),
        ("cp x.zarr --rank 2 --memory plenty", "memory must be"),
        ("cp x.zarr --rank 2 --init best", "unknown"),
        ("cp x.zarr --rank 2 --out x.zarr --overwrite", "overlaps the input"),
        ("cp x.zarr --rank 2 --out run --checkpoint run/state", "overlaps"),
        ("cp x.zarr --rank 2 --scheduler=", "address"),
        ("cp x.zarr --rank 2 --out m.zarr --plot m.txt", "no name for a picture"),
        ("info .", "not a Slabwise store"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(run, line, message):
    status, output, errors = run(line)
    assert (status, output, os.listdir()) == (2, "", ["x.zarr"])
    assert message in errors


def test_a_damaged_store_exits_1(run):
    os.remove("x.zarr/data/c/0/0/0")
    assert run("info x.zarr")[0] == 0
    status, _, errors = run("info x.zarr --verify")
    assert status == 1
    assert "data/c/0/0/0 is missing" in errors


def test_notes_go_to_standard_error_unless_quiet(run):
    line = [
        sys.executable,
        "-m",
        "slabwise",
        "cp",
        "x.zarr",
        "--rank=2",
        "--n-iter-max=1",
        "--json",
    ]
    loud, quiet = (
        subprocess.run(line + more, capture_output=True, text=True) for more in ([], ["--quiet"])
    )
    assert json.loads(loud.stdout) == json.loads(quiet.stdout)
    assert "not converged" in loud.stderr
    assert quiet.stderr == ""


def test_the_demo_finds_airlines_and_their_hubs_and_runs_twice(run):
    status, output, _ = run("demo")
    assert status == 0
    components = output.split("Component")
    for airline, hub in [("Delta", "ATL"), ("United", "IAH"), ("US Airways", "CLT")]:
        assert any(airline in text and f" {hub} (" in text for text in components), airline
    assert sw.open_tensor("slabwise-demo/flights.zarr").to_numpy().sum() == 336_776
    assert sw.load_model("slabwise-demo/model.zarr").fit == pytest.approx(0.962, abs=5e-4)
    assert json.loads(run("demo --json")[1])["shape"] == [365, 16, 105]
    assert sorted(os.listdir("slabwise-demo-2")) == ["components.png", "flights.zarr", "model.zarr"]


def test_a_tucker_model_is_fitted_shown_and_exported(run):
    status, output, _ = run("tucker x.zarr --ranks 2,3,2 --out m.zarr --json")
    expected, fields = sw.tucker("x.zarr", (2, 3, 2)), json.loads(output)
    assert (status, fields["fit"], fields["ranks"]) == (0, expected.fit, [2, 3, 2])
    assert json.loads(run("info m.zarr --json")[1]) == fields
    assert run("export m.zarr tables")[0] == 0
    cells = np.loadtxt("tables/core.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(expected.core[tuple(cells[:, :3].T.astype(int))], cells[:, 3])
    assert run("tucker x.zarr --ranks 2 --out m.zarr")[0] == 2
    assert run("tucker x.zarr --ranks 2,x")[0] == 2


def test_paracomp_and_a_sketched_start(run):
    line = (
        "paracomp x.zarr --rank 2 --replica-shape 6 --n-replicas 4 --refine 1 --out m.zarr --json"
    )
    expected = sw.paracomp("x.zarr", 2, replica_shape=6, n_replicas=4, refine=1)
    assert json.loads(run(line)[1])["fit"] == sw.load_model("m.zarr").fit == expected.fit
    assert run("paracomp x.zarr --rank 2 --replica-shape 4 --n-replicas 1")[0] == 2
    sketched = json.loads(run("cp x.zarr --rank 2 --init sketch --json")[1])
    assert sketched["fit"] == sw.cp("x.zarr", 2, init="sketch").fit
