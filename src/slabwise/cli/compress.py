"""``slabwise tucker``, ``slabwise tensor-train`` and ``slabwise paracomp``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.fitting import fitted
from slabwise.cli.options import (
    Report,
    data_command,
    integers,
    out_option,
    overwrite_option,
)


def _lengths(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    """One number for all modes, or one for each."""
    numbers = integers(context, parameter, text)
    return numbers[0] if numbers and len(numbers) == 1 else numbers


_error_option = click.option(
    "--error", type=float, help="In place of --ranks: the most relative error, such as 0.01."
)
_plot_option = click.option("--plot", metavar="PNG", help="Draw the error against the size.")


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--ranks", metavar="P,Q,R", callback=_lengths, help="The core's shape.")
@_error_option
@click.option("--non-negative", is_flag=True, help="Keep the core and the factors at 0 or more.")
@click.option("--missing", metavar="nan|unlisted", help="Which cells are gaps. By default NaN.")
@click.option("--n-iter-max", type=int, help="The most HOOI sweeps to add. By default 0.")
@click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-7.")
@click.option("--random-state", type=int, help="The seed of the sketch. By default 0.")
@_plot_option
@out_option
@overwrite_option
@data_command
def tucker(
    tensor: str, out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> Report:
    """Fit a Tucker model to INPUT, a store or a file, in a few reads."""
    return fitted(sw.tucker, tensor, out, overwrite, options, plot)


@click.command("tensor-train")
@click.argument("tensor", metavar="INPUT")
@click.option("--ranks", metavar="P,Q", callback=_lengths, help="Between each mode and the next.")
@_error_option
@click.option("--random-state", type=int, help="The seed of the sketch. By default 0.")
@_plot_option
@out_option
@overwrite_option
@data_command
def tensor_train(
    tensor: str, out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> Report:
    """Fit a tensor train to INPUT, a store or a file, in at most 4 reads."""
    return fitted(sw.tensor_train, tensor, out, overwrite, options, plot)


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--rank", type=int, required=True, help="The count of components.")
@click.option("--replica-shape", metavar="L,M,N", callback=_lengths, help="By default, chosen.")
@click.option("--n-replicas", type=int, help="By default, enough with some to spare.")
@click.option("--refine", type=int, help="The ALS sweeps over the data to add. By default 2.")
@click.option("--random-state", type=int, help="The seed of the replicas. By default 0.")
@out_option
@overwrite_option
@data_command
def paracomp(tensor: str, out: str | None, overwrite: bool, **options: Any) -> Report:
    """Fit a CP model to INPUT by way of small random replicas."""
    return fitted(sw.paracomp, tensor, out, overwrite, options)
