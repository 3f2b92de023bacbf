"""``slabwise hopm``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.cp import save_outputs, start_from
from slabwise.cli.options import (
    Report,
    check_outputs,
    data_command,
    given,
    out_option,
    overwrite_option,
)
from slabwise.cli.reports import model_report


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--n-iter-max", type=int, help="The most sweeps to run. By default 1000.")
@click.option("--tol", type=float, help="Stop when the vectors move by less. By default 1e-9.")
@click.option("--init", default="svd", metavar="svd|random|MODEL", help="Where to start.")
@click.option("--random-state", type=int, help="The seed of the start. By default 0.")
@out_option
@click.option("--plot", metavar="PNG", help="Save a picture of the vectors here.")
@overwrite_option
@data_command
def hopm(
    tensor: str, init: str, out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> Report:
    """Find the best rank-1 approximation of INPUT, a store or a file."""
    check_outputs(tensor, None, out, plot, overwrite)
    model = sw.hopm(tensor, init=start_from(init), **given(options))
    save_outputs(model, out, model.plot, plot, overwrite)
    return model_report(model)
