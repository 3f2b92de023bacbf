"""``slabwise parafac2``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    given,
    one_mode,
    out_option,
    overwrite_option,
    plot_option,
    rank_option,
    table_options,
)
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import (
    Report,
)


@click.command()
@click.argument("slices", metavar="INPUT...", nargs=-1, required=True)
@rank_option
@click.option(
    "--slice-mode", metavar="MODE", callback=one_mode, help="Of a three-way tensor. By default 0."
)
@click.option("--non-negative", is_flag=True, help="Keep A and C at 0 or more.")
@click.option("--n-starts", type=int, help="By default 6.")
@click.option("--n-iter-max", type=int, help="The most sweeps. By default 2000.")
@click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-8.")
@click.option("--random-state", type=int, help="The seed of the starts. By default 0.")
@click.option("--variable", metavar="NAME", help="The array to read, if each file holds several.")
@table_options
@plot_option("Draw the components.")
@out_option
@overwrite_option
@data_command
def parafac2(slices: tuple[str, ...], **options: Any) -> Report:
    """Fit PARAFAC2 to INPUT: files that each hold a matrix, a pattern, or a three-way tensor."""
    outputs = Outputs.taken_from(options, *slices)
    return outputs.deliver(sw.parafac2(list(slices) if slices[1:] else slices[0], **given(options)))
