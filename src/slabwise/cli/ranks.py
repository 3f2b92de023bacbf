"""``slabwise ranks``."""

import re
from typing import Any

import click

import slabwise as sw
from slabwise.cli.cp import fit_arguments, fit_options
from slabwise.cli.options import data_command, input_argument, overwrite_option, plot_option, reals
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import Report, json_rows


def _ranks(_: click.Context, __: click.Parameter, text: str) -> list[int]:
    ranks: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r" *(\d{1,5}) *(?:- *(\d{1,5}) *)?", part)
        if ends is None or not (run := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise click.BadParameter(f"{text!r} is no list of ranks. Write 1-8, or 2,4,6-8.")
        ranks += run
    return ranks


@click.command()
@input_argument
@click.option("--ranks", required=True, metavar="1-8", callback=_ranks, help="Or as in 2,4,6-8.")
@click.option("--n-starts", type=int, help="Starts for each rank. By default 4.")
@fit_options
@click.option("--holdout", type=float, help="A share of the cells, such as 0.1, to predict.")
@click.option("--l2-choices", metavar="A,B,C", callback=reals, help="For --holdout to choose from.")
@click.option("--out", metavar="MODEL", help="Save the model of the suggested rank here.")
@plot_option("Save a picture of the scan here.")
@overwrite_option
@data_command
def ranks(tensor: str, **options: Any) -> Report:
    """Fit CP models of several ranks to INPUT, a store or a file, and suggest one."""
    outputs = Outputs.taken_from(options, tensor)
    if choices := options.pop("l2_choices"):
        options["l2"] = choices if options["l2"] is None else [*choices, options["l2"]]
    scan = sw.scan_ranks(tensor, **fit_arguments(options))
    outputs.save(model := scan.models[scan.suggested_rank])
    outputs.draw(scan.plot, model)
    fields = {name: getattr(scan, name) for name in ("suggested_rank", "reason", "n_reads")}
    return Report(repr(scan), fields | {"table": json_rows(scan.table)})
