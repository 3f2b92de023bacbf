import dataclasses
import io

import numpy as np
import pytest
from support import planted

import slabwise as sw

AWKWARD = np.array(["=1+1", "<b>", "$x^$", 'a"b', "plain"], object)


@pytest.fixture(scope="module")
def model():
    """Five categories, and 100,000 each of names, times and numbered rows with a few spikes."""
    rng, n = np.random.default_rng(0), 100_000
    wave = np.sin(np.linspace(0, 9, n))[:, None] * [1, -1]
    wave[777] = 3
    factors = [rng.random((5, 2)), rng.random((n, 2)), wave, rng.pareto(1, (n, 2))]
    names = np.array([f"user{n}" for n in range(n)], object)
    return dataclasses.replace(
        sw.cp(planted((3, 4, 5, 6), 2, 0.1), 2),
        factors=factors,
        mode_names=("<i>$a^$", "user", "time", "item"),
        labels=(AWKWARD, names, np.datetime64("2001-01-01T00") + np.arange(n), None),
    )


def test_each_mode_gets_the_picture_that_suits_it(model):
    figure = model.plot()
    figure.savefig(io.BytesIO(), format="png")  # which would fail if $x^$ were typeset
    kinds, users, times, items = figure.axes[:4]
    assert [text.get_text() for text in kinds.get_yticklabels()] == list(AWKWARD)
    assert users.get_yticklabels()[0].get_text() == f"user{model.factors[1][:, 0].argmax()}"
    assert items.get_yticklabels()[0].get_text() == str(model.factors[3][:, 0].argmax())
    drawn = times.lines[-1].get_ydata()
    assert (len(drawn) <= 2000, drawn.max(), len(times.patches)) == (True, 3, 0)


def test_the_convergence_plot_shows_the_history(model):
    assert list(model.plot_convergence().axes[0].lines[0].get_ydata()) == model.history
    assert dataclasses.replace(model, history=[0.5]).plot_convergence()._repr_png_()


def test_labels_stay_text_in_html(model, tmp_path):
    tensor = sw.save_tensor(
        np.ones((5, 2)), tmp_path / "x", mode_names=["<i>", "b"], labels=[AWKWARD, None]
    )
    for page in (tensor._repr_html_(), sw.cp(tensor, 1)._repr_html_()):
        assert "&lt;b&gt;" in page
        assert "<b>" not in page
        assert "<i>" not in page
    assert len(model._repr_html_()) < 5000
    assert "peak memory" in sw.plan_cp(tensor, 1)._repr_html_()
