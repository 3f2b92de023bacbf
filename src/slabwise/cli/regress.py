"""``slabwise regress`` and ``slabwise predict``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.fitting import fitted
from slabwise.cli.options import (
    Report,
    data_command,
    decimal_option,
    encoding_option,
    names,
    out_option,
    overwrite_option,
)
from slabwise.cli.reports import json_numbers


@click.command()
@click.argument("table")
@click.option("--target", required=True, metavar="COLUMN", help="The column to explain.")
@click.option(
    "--family",
    type=click.Choice(["linear", "logistic"]),
    default="linear",
    help="By default linear.",
)
@click.option(
    "--features", metavar="A,B,C", callback=names, help="By default all the other columns."
)
@click.option(
    "--categorical", metavar="A,B", callback=names, help="The features that hold categories."
)
@click.option("--fit-intercept/--no-fit-intercept", default=True, help="By default there is one.")
@click.option("--l2", type=float, help="The ridge penalty. By default 0.")
@click.option(
    "--solver", metavar="qr|newton|gd|lbfgs", help="By default qr, or newton if logistic."
)
@click.option("--n-iter-max", type=int, help="The most steps to take.")
@click.option("--tol", type=float, help="Stop when the gradient, or Newton's step, is smaller.")
@click.option("--step", type=float, help="A fixed step for gd. By default it chooses each.")
@click.option("--drop-missing", is_flag=True, help="Drop the rows that have a missing cell.")
@encoding_option
@decimal_option
@out_option
@overwrite_option
@data_command
def regress(table: str, family: str, out: str | None, overwrite: bool, **options: Any) -> Report:
    """Fit a linear or logistic regression to TABLE: CSV, Parquet, or a quoted glob of them."""
    fit = sw.linear_regression if family == "linear" else sw.logistic_regression
    return fitted(fit, table, out, overwrite, options)


@click.command()
@click.argument("path", metavar="MODEL")
@click.argument("table")
@click.option(
    "--out", metavar="CSV", help="Write the predictions here. By default they are printed."
)
@click.option(
    "--drop-missing/--no-drop-missing",
    default=None,
    help="Give a row with a missing cell no prediction, or stop. By default, as in the fit.",
)
@encoding_option
@decimal_option
@overwrite_option
@data_command
def predict(path: str, table: str, out: str | None, overwrite: bool, **options: Any) -> Report:
    """Give the value or probability that the regression MODEL predicts for each row of TABLE."""
    model = sw.load_model(path)
    if not isinstance(model, sw.Regression):
        raise sw.InputError(f"{path} is no regression. Fit one with slabwise regress.")
    if out is not None:
        written = model.predict(table, out=out, overwrite=overwrite, **options)
        return Report(f"Wrote {written}", {"files": [str(written)]})
    if click.get_current_context().params["as_json"]:
        values = model.predict(table, **options)
        return Report("", {"n_rows": len(values), "predictions": json_numbers(values.tolist())})
    return Report(_print_all_but_the_end(model, table, **options), {})


def _print_all_but_the_end(
    model: Any, table: str, drop_missing: bool | None, engine: Any, **reading: Any
) -> str:
    """Print the predictions as they come, but hold some back: a short table's fault prints none."""
    import pandas as pd

    from slabwise.engine.settings import open_session
    from slabwise.methods.regress.predicting import COLUMN, predictions
    from slabwise.readers.exporting import csv_text
    from slabwise.readers.options import Options

    held = ""
    with open_session(engine) as session:
        runs = predictions(model, table, drop_missing, Options(**reading), session)
        for text in csv_text(pd.DataFrame({COLUMN: run}) for run in runs):
            if len(held) > 1 << 16:
                click.echo(held, nl=False)
                held = ""
            held += text
    return held.removesuffix("\n")
