"""``slabwise ranks``."""

import json
import re
from typing import Any

import click

import slabwise as sw
from slabwise.cli.cp import fit_arguments, fit_options, save_outputs
from slabwise.cli.options import Report, check_outputs, data_command, overwrite_option


def _ranks(_: click.Context, __: click.Parameter, text: str) -> list[int]:
    ranks: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r" *(\d{1,5}) *(?:- *(\d{1,5}) *)?", part)
        if ends is None or not (run := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise click.BadParameter(f"{text!r} is no list of ranks. Write 1-8, or 2,4,6-8.")
        ranks += run
    return ranks


def _numbers(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not numbers between commas.") from None


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--ranks", required=True, metavar="1-8", callback=_ranks, help="Or as in 2,4,6-8.")
@click.option("--n-starts", type=int, help="Starts for each rank. By default 4.")
@fit_options
@click.option("--holdout", type=float, help="A share of the cells, such as 0.1, to predict.")
@click.option(
    "--l2-choices", metavar="A,B,C", callback=_numbers, help="For --holdout to choose from."
)
@click.option("--out", metavar="MODEL", help="Save the model of the suggested rank here.")
@click.option("--plot", metavar="PNG", help="Save a picture of the scan here.")
@overwrite_option
@data_command
def ranks(
    tensor: str, out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> Report:
    """Fit CP models of several ranks to INPUT, a store or a file, and suggest one."""
    check_outputs(tensor, None, out, plot, overwrite)
    if choices := options.pop("l2_choices"):
        options["l2"] = choices if options["l2"] is None else [*choices, options["l2"]]
    scan = sw.scan_ranks(tensor, **fit_arguments(options))
    save_outputs(scan.models[scan.suggested_rank], out, scan.plot, plot, overwrite)
    fields = {name: getattr(scan, name) for name in ("suggested_rank", "reason", "n_reads")}
    table = json.loads(scan.table.to_json(orient="records", double_precision=15))  # NaN is null
    return Report(repr(scan), fields | {"table": table})
