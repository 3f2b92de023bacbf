"""The flags that every command shares, and the printing of results."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

import slabwise as sw
from slabwise.errors import InputError

overwrite_option = click.option("--overwrite", is_flag=True, help="Replace earlier output.")
out_option = click.option("--out", metavar="MODEL", help="Save the model here.")
encoding_option = click.option(
    "--encoding", metavar="NAME", help="Of text that is not UTF-8, such as cp1252."
)
decimal_option = click.option(
    "--decimal", metavar=".|,", help="A table's decimal mark, if it is in doubt."
)

_SHARED = (
    click.option("--memory", metavar="SIZE", help="Memory budget for each process, such as 2GB."),
    click.option("--threads", type=int, help="Threads to use. By default, one for each core."),
    click.option("--scratch", metavar="FOLDER|URL", help="Where spills and temporary stores go."),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    click.option("--slices-per-task", type=int, help="Override the planner's choice."),
    click.option("--quiet", is_flag=True, help="Show no progress and no notes."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
)


@dataclass(frozen=True)
class Report:
    """A command's result, for people and for ``--json``."""

    text: str
    fields: dict[str, Any]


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

    for option in reversed(_SHARED):
        run = option(run)
    return run


def table_options(command: Any) -> Any:
    """Add the flags that say how a text table is written."""
    sep = click.option(
        "--sep", metavar="MARK", help=r"What splits a table's cells, such as ';', '\t' or ' '."
    )
    header = click.option(
        "--header/--no-header", default=None, help="Whether a table's first row names its columns."
    )
    return encoding_option(decimal_option(sep(header(command))))


def names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    """Names between commas. One that holds a comma goes in double quotes, as in CSV."""
    import csv

    return None if text is None else next(csv.reader([text.replace("\n", " ")]), [])


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The flags as arguments. For those that were left out, the function's defaults hold."""
    return {name: value for name, value in options.items() if value is not None}


def integers(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not whole numbers between commas.") from None


def value_column(value: str | None, no_value: bool) -> Any:
    """``--value`` and ``--no-value`` as the one argument ``value``."""
    if no_value and value is not None:
        raise InputError("--value and --no-value contradict each other. Leave one out.")
    return False if no_value else value


def check_outputs(
    tensor: str, checkpoint: str | None, out: str | None, plot: str | None, overwrite: bool
) -> None:
    """Refuse now what would otherwise be refused after the fit."""
    from slabwise.store.writing import check_writable, overlaps

    if out is not None:
        if overlaps(out, tensor, checkpoint):
            raise InputError(
                f"--out {out} overlaps the input or the checkpoint. Choose another path."
            )
        check_writable(out, overwrite)
    if plot is not None:
        from slabwise.plots.figures import check_picture_path

        check_picture_path(plot, overwrite)
