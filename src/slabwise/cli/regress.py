"""``slabwise regress``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    given,
    names,
    out_option,
    overwrite_option,
    table_options,
)
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import (
    Report,
)


@click.command()
@click.argument("table")
@click.option("--target", metavar="COLUMN", help="The column to explain. libsvm text needs none.")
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
@click.option("--weights", metavar="COLUMN", help="The column of the rows' weights.")
@click.option("--fit-intercept/--no-fit-intercept", default=True, help="By default there is one.")
@click.option("--l2", type=float, help="The ridge penalty. By default 0.")
@click.option(
    "--solver", metavar="qr|newton|gd|lbfgs", help="By default qr, or newton if logistic."
)
@click.option("--n-iter-max", type=int, help="The most steps to take.")
@click.option("--tol", type=float, help="Stop when the gradient, or Newton's step, is smaller.")
@click.option("--step", type=float, help="A fixed step for gd. By default it chooses each.")
@click.option("--drop-missing", is_flag=True, help="Drop the rows that have a missing cell.")
@table_options
@out_option
@overwrite_option
@data_command
def regress(table: str, family: str, **options: Any) -> Report:
    """Fit a linear or logistic regression.

    TABLE is CSV, Parquet or libsvm text, or a quoted glob of such files.
    """
    outputs = Outputs.taken_from(options, table)
    fit = sw.linear_regression if family == "linear" else sw.logistic_regression
    return outputs.deliver(fit(table, **given(options)))
