"""A regression's tests and intervals, and how they print."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from slabwise.checks import check_real
from slabwise.errors import InputError
from slabwise.views import html_view, label_text, text_view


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
                ": ".join(map(label_text, name if isinstance(name, tuple) else [name])),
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


def add_tests(table: pd.DataFrame, level: float, freedom: int | None, penalised: bool) -> str:
    """Add tests and intervals: by t with ``freedom``, or else by z. Returns what the latter are."""
    from scipy import special

    if not 0 < (level := check_real("level", level)) < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, but it is {level:g}.")
    errors = table["stderr"] * (math.nan if penalised else 1)
    ratios = table["coef"] / errors
    if freedom is None:
        table["z"], table["p"] = ratios, 2 * special.ndtr(-abs(ratios))
        reach = special.ndtri((1 + level) / 2)
    else:
        table["t"], table["p"] = ratios, 2 * special.stdtr(freedom, -abs(ratios))
        reach = special.stdtrit(freedom, (1 + level) / 2)
    table["lower"], table["upper"] = table["coef"] - reach * errors, table["coef"] + reach * errors
    if penalised:
        return "none, and no tests, as the penalty biases the estimates"
    return f"{100 * level:g}%"


def linear_statistics(
    loss: float, null: float, used: int, left: int, penalised: bool, facts: dict[str, str]
) -> dict[str, float]:
    """``used`` and ``left`` are degrees of freedom. With no intercept, R² is uncentred."""
    from scipy import special

    residual, total = np.float64(loss), np.float64(null or math.nan)
    statistics: dict[str, float] = {"r_squared": 1 - residual / total}
    facts["R²"] = f"{statistics['r_squared']:.6f}"
    if not penalised and left > 0:
        adjusted, error = 1 - residual / total * (used + left) / left, np.sqrt(residual / left)
        f = max(total - residual, 0) / np.float64(used) / (residual / left)
        p = special.fdtrc(used, left, f)
        statistics |= {"adjusted_r_squared": adjusted, "residual_stderr": error, "f": f, "p": p}
        facts["R²"] += f", adjusted {adjusted:.6f}"
        facts["residual standard error"] = f"{error:.6g} on {left:,} degrees of freedom"
        facts["F test"] = f"{f:.6g} on {used:,} and {left:,} degrees of freedom, p = {p:.3g}"
    return statistics


def logistic_statistics(
    loss: float, null: float, used: int, rank: int, penalised: bool, facts: dict[str, str]
) -> dict[str, float]:
    from scipy import special

    statistics = {"log_likelihood": -loss, "pseudo_r_squared": 1 - loss / null}
    facts["log-likelihood"] = f"{-loss:.9g}"
    facts["McFadden's R²"] = f"{statistics['pseudo_r_squared']:.6f}"
    if not penalised:
        chi_squared = 2 * max(null - loss, 0)
        p, aic = special.chdtrc(used, chi_squared), 2 * (loss + rank)
        statistics |= {"aic": aic, "chi_squared": chi_squared, "p": p}
        facts["AIC"] = f"{aic:.9g}"
        facts["likelihood-ratio test"] = (
            f"{chi_squared:.6g} on {used:,} degrees of freedom, p = {p:.3g}"
        )
    return statistics
