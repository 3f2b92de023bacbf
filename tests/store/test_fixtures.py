"""Stores as a release wrote them. Every later one must read them, so none is ever written again.

The plain store of each kind is tested beside its method. These are the variants.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import slabwise as sw
from slabwise.store import matrices

FIXTURES = Path(__file__).parent / "fixtures"
X = np.einsum("i,j,k", np.arange(1.0, 21), [1, 3], [1, 5, 7])
RATINGS = pd.DataFrame({"user": list("aabbcc"), "item": list("xyyzxz"), "n": [5, 3, 4, 1, 4, 2]})


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v*/*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_every_fixture_is_whole(path, command_line):
    status, _, errors = command_line(f"info {shutil.copytree(path, 'store')} --verify")
    assert status == 0, errors


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("poisson-cp", {"loss": "poisson", "non_negative": (0, 1, 2)}),
        ("poisson-checkpoint", {"loss": "poisson", "n_iter": 2}),
        ("huber-cp", {"loss": "huber", "delta": 0.5}),
        ("constrained-cp", {"fixed_modes": (2,)}),
        ("sharded-checkpoint", {"n_iter": 2}),
    ],
)
def test_a_cp_model_has_its_cells_and_its_options(name, fields):
    model = sw.load_model(FIXTURES / "v1" / name)
    np.testing.assert_allclose(model.predict(np.argwhere(X)), X.ravel(), rtol=1e-5)
    assert {field: getattr(model, field) for field in fields} == fields


def test_constraints_keep_their_strengths():
    constraints = sw.load_model(FIXTURES / "v1/constrained-cp").constraints
    assert {"unimodal", ("smooth", 0.5)} <= set(constraints[0])
    assert constraints[1] == ("non_negative",)


def test_a_bernoulli_model_gives_probabilities_and_is_of_format_2(tmp_path):
    """It was fitted to the identity matrix of order 4, at rank 1."""
    model = sw.load_model(FIXTURES / "v2/bernoulli-cp")
    np.testing.assert_allclose(model.predict([[0, 0], [1, 3]]), 0.25, atol=1e-3)
    model.save(tmp_path / "model")
    assert '"format_version": 2,' in (tmp_path / "model/zarr.json").read_text()


def test_a_model_that_tasks_wrote_is_read_on_demand(monkeypatch):
    monkeypatch.setattr(matrices, "SMALL_BYTES", 100)
    model = sw.load_model(FIXTURES / "v1/on-demand-cp")
    assert isinstance(model.factors[0], matrices.StoredMatrix)
    np.testing.assert_allclose(model.predict(np.argwhere(X)), X.ravel())
    assert list(model.labels[1]) == ["ann", "bo"]


@pytest.mark.parametrize("kind", ["tucker", "tensor-train", "checkpoint"])
def test_a_model_of_preprocessed_data_gives_the_original_units(kind):
    model = sw.load_model(FIXTURES / f"v2/preprocessed-{kind}")
    np.testing.assert_allclose(model.predict(np.argwhere(X)), X.ravel() + 100)


@pytest.mark.parametrize(("name", "loss"), [("sharded", "gaussian"), ("poisson", "poisson")])
def test_a_checkpoint_of_cp_resumes(name, loss, copy_of):
    path, sweeps = copy_of(f"v1/{name}-checkpoint"), []
    model = sw.cp(X, 1, loss=loss, n_iter_max=3, tol=0, checkpoint=path, callback=sweeps.append)
    assert (len(sweeps), model.n_iter) == (1, 3)
    np.testing.assert_allclose(model.predict(np.argwhere(X)), X.ravel())


@pytest.mark.parametrize(
    ("version", "fit", "options"),
    [("v1", "implicit_als", {}), ("v2", "explicit_als", {"l2": 0.1})],
)
def test_a_checkpoint_of_a_recommender_resumes(version, fit, options, copy_of):
    path = copy_of(f"{version}/recommender-checkpoint")
    before = list(sw.load_model(path).history)
    model = getattr(sw, fit)(RATINGS, rank=2, n_iter_max=3, checkpoint=path, **options)
    assert list(model.history[:2]) == before
    assert model.history[2] < before[1]


def test_an_ingested_store_reads_the_next_file_as_its_first(copy_of, tmp_path):
    """Its own had two events of ann's on the first day, and one of bo's on the second."""
    (file := tmp_path / "next.csv").write_text("user;time\nbo;2024-01-02 10:00\nbo;2024-01-04\n")
    tensor = sw.append(copy_of("v1/ingested"), file)
    np.testing.assert_allclose(tensor.to_numpy(), np.sqrt([[2, 0, 0, 0], [0, 2, 0, 1]]))
