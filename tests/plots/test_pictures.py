import calendar
import dataclasses
import io

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from support import planted

import slabwise as sw
from slabwise.plots.components import plot_components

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


@pytest.mark.parametrize(
    "ordered",
    [
        ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
        list(calendar.month_name)[1:],
        [f"{hour:02}" for hour in range(5, 24)],
        [f"week {n}" for n in range(1, 31)],
    ],
)
def test_ordered_labels_keep_their_order_and_all_their_bars(ordered):
    labels = np.array(sorted(ordered, reverse=True), object)
    loadings = np.array([[ordered.index(label)] for label in labels], float)
    axes = plot_components(np.ones(1), [loadings], ["when"], [labels], "").axes[0]
    assert [text.get_text() for text in axes.get_yticklabels()] == ordered
    assert [bar.get_width() for bar in axes.patches] == list(range(len(ordered)))


def test_the_figures_for_a_paper_draw_on_the_caller_s_axes():
    coords = {"$s^$": AWKWARD, "nm": np.arange(310.0, 300, -1), "c": list("abc")}
    x = xr.DataArray(planted((5, 10, 3), 2, 0.1), coords)
    model, figure = sw.cp(x, 2), Figure()
    spectra, scores, outliers = figure.subplots(1, 3)
    assert model.plot_loadings("nm", ax=spectra) is figure
    np.testing.assert_allclose(
        spectra.lines[1].get_xydata().T, [x["nm"][::-1], model[1][1][::-1, 1]]
    )
    model.plot_scores(
        0, groups=dict(zip(AWKWARD[::-1], ["_$x^$", *"bbbb"], strict=True)), ax=scores
    )
    assert [text.get_text() for text in scores.get_legend().get_texts()] == ["_$x^$", "b"]
    np.testing.assert_allclose(scores.collections[0].get_offsets(), model[1][0][4:] * model.weights)
    model.plot_leverage(table := model.residuals(x, 0), n=1, ax=outliers)
    assert {t.get_text() for t in outliers.texts} == set(table[["leverage", "residual"]].idxmax())
    figure.savefig(io.BytesIO(), format="svg")
    assert len(sw.split_half(x, 2, "nm").plot().axes[0].lines) == 4
    with pytest.raises(sw.InputError, match="groups lacks"):
        model.plot_scores(0, groups={"plain": 1})


def test_a_mode_s_name_in_the_reason_for_a_rank_stays_text():
    scan = sw.scan_ranks(planted((5, 4, 3), 1), [1], n_starts=1)
    figure = dataclasses.replace(scan, reason='Fibres along "$s^$" were left out.').plot()
    figure.savefig(io.BytesIO(), format="svg")
