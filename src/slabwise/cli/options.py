"""The flags that commands share, and the reading of their values."""

import csv
import functools
import json
import logging
from collections.abc import Callable
from typing import Any

import click

import slabwise as sw
from slabwise.cli.reports import Report
from slabwise.errors import InputError


def options_of(*options: Any) -> Any:
    """One decorator for several, which keeps their order."""
    return lambda command: functools.reduce(lambda c, option: option(c), options[::-1], command)


def plot_option(text: str) -> Any:
    return click.option("--plot", metavar="PNG", help=text)


input_argument = click.argument("tensor", metavar="INPUT")
model_argument = click.argument("path", metavar="MODEL")
rank_option = click.option("--rank", type=int, required=True, help="The count of components.")
checkpoint_option = click.option(
    "--checkpoint", metavar="PATH", help="Save progress here, and resume from it."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace earlier output.")
out_option = click.option("--out", metavar="MODEL", help="Save the model here.")
out_table_option = click.option(
    "--out", metavar="FILE", help="Write CSV or Parquet here. By default CSV is printed."
)
table_options = options_of(
    click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, such as cp1252."),
    click.option("--decimal", metavar=".|,", help="A table's decimal mark, if it is in doubt."),
    click.option(
        "--sep", metavar="MARK", help=r"What splits a table's cells, such as ';', '\t' or ' '."
    ),
    click.option(
        "--header/--no-header", default=None, help="Whether a table's first row names its columns."
    ),
)
_shared_options = options_of(
    click.option("--memory", metavar="SIZE", help="Memory budget for each process, such as 2GB."),
    click.option("--threads", type=int, help="Threads to use. By default, one for each core."),
    click.option("--scratch", metavar="FOLDER|URL", help="Where spills and temporary stores go."),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    click.option("--slices-per-task", type=int, help="Override the planner's choice."),
    click.option("--quiet", is_flag=True, help="Show no progress and no notes."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
)


def data_command(function: Callable[..., Report]) -> Callable[..., None]:
    """Add the shared flags to a command, which gets them as ``engine`` and returns a report."""

    @functools.wraps(function)
    def run(*, scheduler: str | None, quiet: bool, as_json: bool, **options: Any) -> None:
        settings = {
            name: options.pop(name) for name in ("memory", "threads", "scratch", "slices_per_task")
        }
        engine = sw.Engine(scheduler, progress=False if quiet else None, **settings)
        log = logging.getLogger("slabwise")
        level = log.level
        log.setLevel(logging.ERROR if quiet else level)
        try:
            report = function(engine=engine, **options)
        finally:
            log.setLevel(level)
        click.echo(json.dumps(report.fields) if as_json else report.text)

    return _shared_options(run)


def names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    """Names between commas. One that holds a comma goes in double quotes, as in CSV."""
    return None if text is None else next(csv.reader([text.replace("\n", " ")]), [])


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The flags as arguments. For those that were left out, the function's defaults hold."""
    return {name: value for name, value in options.items() if value is not None}


def mode_of(text: str | None) -> Any:
    """A mode's number, or else its name."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def one_mode(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    return mode_of(text)


def _numbers(kind: type, what: str, _: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else [kind(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not {what} between commas.") from None


integers = functools.partial(_numbers, int, "whole numbers")
reals = functools.partial(_numbers, float, "numbers")


def value_column(value: str | None, no_value: bool) -> Any:
    """``--value`` and ``--no-value`` as the one argument ``value``."""
    if no_value and value is not None:
        raise InputError("--value and --no-value contradict each other. Leave one out.")
    return False if no_value else value
