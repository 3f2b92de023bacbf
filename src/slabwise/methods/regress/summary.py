"""A regression's tests and intervals, and how they print."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from slabwise.checks import check_real
from slabwise.errors import InputError
from slabwise.methods.regress.design import level_text
from slabwise.views import html_view, label_text, text_view

if TYPE_CHECKING:
    from slabwise.methods.regress.model import Regression

_OUTLINE_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """``table`` has a row for each coefficient, and ``statistics`` measure the whole fit."""

    table: pd.DataFrame
    statistics: dict[str, float]
    _title: str
    _facts: dict[str, str]

    def _cells(self) -> list[list[str]]:
        digits = {"p": ".3g", "t": ".3f", "z": ".3f"}
        forms = [digits.get(name, ".6g") for name in self.table]
        return [["", *self.table]] + [
            [
                label_text(name),
                *("-" if x != x else format(x, f) for x, f in zip(row, forms, strict=True)),
            ]
            for name, *row in self.table.itertuples()
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        rows = [
            "  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in cells
        ]
        return "\n".join([text_view(self._title, self._facts), "", *rows])

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        return html_view(self._title, self._facts, header, rows)


def outline(model: "Regression") -> Summary:
    table, facts = _estimates(model), _facts(model)
    if len(table) > _OUTLINE_ROWS:
        facts["shown"] = f"{_OUTLINE_ROWS} of {len(table):,} coefficients; summary() has them all"
    return Summary(table[:_OUTLINE_ROWS], {}, _title(model), facts)


def summarise(model: "Regression", level: float) -> Summary:
    from scipy import special

    if not 0 < (level := check_real("level", level)) < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, but it is {level:g}.")
    table, facts, freedom = _estimates(model), _facts(model), model.n_rows - model._rank
    with np.errstate(all="ignore"):
        ratios = table["coef"] / table["stderr"] * (math.nan if model.l2 else 1)
        if model.family == "linear":
            table["t"], table["p"] = ratios, 2 * special.stdtr(freedom, -abs(ratios))
            reach, statistics = special.stdtrit(freedom, (1 + level) / 2), _linear(model, facts)
        else:
            table["z"], table["p"] = ratios, 2 * special.ndtr(-abs(ratios))
            reach, statistics = special.ndtri((1 + level) / 2), _logistic(model, facts)
    for name, sign in (("lower", -1), ("upper", 1)):
        table[name] = table["coef"] + sign * (math.nan if model.l2 else reach) * table["stderr"]
    facts["intervals"] = (
        "none, and no tests, as the penalty biases the estimates"
        if model.l2
        else f"{100 * level:g}%"
    )
    statistics = {name: float(value) for name, value in statistics.items()}
    return Summary(table, statistics, _title(model), facts)


def _title(model: "Regression") -> str:
    return f"{model.family.capitalize()} regression of {label_text(model.target)}"


def _estimates(model: "Regression") -> pd.DataFrame:
    columns = {
        "coef": [model.intercept, *model.coef],
        "stderr": [model.intercept_stderr, *model.stderr],
    }
    return pd.DataFrame(columns, ["Intercept", *model.coef.index])[1 - model.fit_intercept :].copy()


def _facts(model: "Regression") -> dict[str, str]:
    dropped = f" ({model.n_dropped:,} more were dropped)" if model.n_dropped else ""
    facts = {"rows": f"{model.n_rows:,}{dropped}"}
    if model.classes:
        facts["classes"] = "{1} counts as 1, and {0} as 0".format(*map(level_text, model.classes))
    if bases := [name for name in model.categories if model._design.n_base(name)]:
        pairs = (f"{label_text(name)}[{level_text(model.categories[name][0])}]" for name in bases)
        facts["base categories"] = ", ".join(pairs)
    end = "converged" if model.converged else "not converged"
    steps = "" if model.solver == "qr" else f", {model.n_iter:,} steps ({end})"
    facts["solver"] = model.solver + steps
    facts["loss"] = f"{model.loss:.9g}" + (f", with l2 = {model.l2:g}" if model.l2 else "")
    return facts


def _linear(model: "Regression", facts: dict[str, str]) -> dict[str, float]:
    """With no intercept, R² is measured about 0, as is usual."""
    from scipy import special

    residual, total = np.float64(model._data_loss), np.float64(model._null_loss or math.nan)
    used, left = model._rank - model.fit_intercept, model.n_rows - model._rank
    statistics: dict[str, float] = {"r_squared": 1 - residual / total}
    facts["R²"] = f"{statistics['r_squared']:.6f}"
    if not model.l2 and left > 0:
        adjusted, error = 1 - residual / total * (used + left) / left, np.sqrt(residual / left)
        f = max(total - residual, 0) / np.float64(used) / (residual / left)
        p = special.fdtrc(used, left, f)
        statistics |= {"adjusted_r_squared": adjusted, "residual_stderr": error, "f": f, "p": p}
        facts["R²"] += f", adjusted {adjusted:.6f}"
        facts["residual standard error"] = f"{error:.6g} on {left:,} degrees of freedom"
        facts["F test"] = f"{f:.6g} on {used:,} and {left:,} degrees of freedom, p = {p:.3g}"
    return statistics


def _logistic(model: "Regression", facts: dict[str, str]) -> dict[str, float]:
    from scipy import special

    loss, used = model._data_loss, model._rank - model.fit_intercept
    statistics = {"log_likelihood": -loss, "pseudo_r_squared": 1 - loss / model._null_loss}
    facts["log-likelihood"] = f"{-loss:.9g}"
    facts["McFadden's R²"] = f"{statistics['pseudo_r_squared']:.6f}"
    if not model.l2:
        chi_squared = 2 * max(model._null_loss - loss, 0)
        p, aic = special.chdtrc(used, chi_squared), 2 * (loss + model._rank)
        statistics |= {"aic": aic, "chi_squared": chi_squared, "p": p}
        facts["AIC"] = f"{aic:.9g}"
        facts["likelihood-ratio test"] = (
            f"{chi_squared:.6g} on {used:,} degrees of freedom, p = {p:.3g}"
        )
    return statistics
