"""``slabwise parafac2``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.fitting import fitted
from slabwise.cli.options import Report, data_command, out_option, overwrite_option, table_options


@click.command()
@click.argument("slices", metavar="INPUT...", nargs=-1, required=True)
@click.option("--rank", type=int, required=True, help="The count of components.")
@click.option("--slice-mode", metavar="MODE", help="Of a three-way tensor. By default 0.")
@click.option("--non-negative", is_flag=True, help="Keep A and C at 0 or more.")
@click.option("--n-starts", type=int, help="By default 6.")
@click.option("--n-iter-max", type=int, help="The most sweeps. By default 2000.")
@click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-8.")
@click.option("--random-state", type=int, help="The seed of the starts. By default 0.")
@click.option("--variable", metavar="NAME", help="The array to read, if each file holds several.")
@table_options
@click.option("--plot", metavar="PNG", help="Draw the components.")
@out_option
@overwrite_option
@data_command
def parafac2(
    slices: tuple[str, ...], out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> Report:
    """Fit PARAFAC2 to INPUT: files that each hold a matrix, a pattern, or a three-way tensor."""
    if (options["slice_mode"] or "").removeprefix("-").isdecimal():
        options["slice_mode"] = int(options["slice_mode"])

    def method(first: str, **given: Any) -> Any:
        return sw.parafac2(list(slices) if slices[1:] else first, **given)

    return fitted(method, slices[0], out, overwrite, options, plot)
