"""``slabwise hopm``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.compress import fitted
from slabwise.cli.options import Report, data_command, overwrite_option


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--n-iter-max", type=int, help="The most sweeps to run. By default 1000.")
@click.option("--tol", type=float, help="Stop when the vectors move by less. By default 1e-9.")
@click.option("--init", metavar="svd|random", help="Where to start. By default svd.")
@click.option("--random-state", type=int, help="The seed of the start. By default 0.")
@click.option("--out", metavar="MODEL", help="Save the model here.")
@overwrite_option
@data_command
def hopm(tensor: str, out: str | None, overwrite: bool, **options: Any) -> Report:
    """Find the best rank-1 approximation of INPUT, a store or a file."""
    return fitted(sw.hopm, tensor, out, overwrite, options)
