"""``slabwise tucker``, ``slabwise tensor-train`` and ``slabwise paracomp``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    given,
    input_argument,
    integers,
    out_option,
    overwrite_option,
    plot_option,
    rank_option,
)
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import (
    Report,
)


def _lengths(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    """One number for all modes, or one for each."""
    numbers = integers(context, parameter, text)
    return numbers[0] if numbers and len(numbers) == 1 else numbers


_error_option = click.option(
    "--error", type=float, help="In place of --ranks: the most relative error, such as 0.01."
)
_size_plot_option = plot_option("Draw the error against the size.")


@click.command()
@input_argument
@click.option("--ranks", metavar="P,Q,R", callback=_lengths, help="The core's shape.")
@_error_option
@click.option("--non-negative", is_flag=True, help="Keep the core and the factors at 0 or more.")
@click.option("--missing", metavar="nan|unlisted", help="Which cells are gaps. By default NaN.")
@click.option("--n-iter-max", type=int, help="The most HOOI sweeps to add. By default 0.")
@click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-7.")
@click.option("--random-state", type=int, help="The seed of the sketch. By default 0.")
@_size_plot_option
@out_option
@overwrite_option
@data_command
def tucker(tensor: str, **options: Any) -> Report:
    """Fit a Tucker model to INPUT, a store or a file, in a few reads."""
    outputs = Outputs.taken_from(options, tensor)
    return outputs.deliver(sw.tucker(tensor, **given(options)))


@click.command("tensor-train")
@input_argument
@click.option("--ranks", metavar="P,Q", callback=_lengths, help="Between each mode and the next.")
@_error_option
@click.option("--random-state", type=int, help="The seed of the sketch. By default 0.")
@_size_plot_option
@out_option
@overwrite_option
@data_command
def tensor_train(tensor: str, **options: Any) -> Report:
    """Fit a tensor train to INPUT, a store or a file, in at most 4 reads."""
    outputs = Outputs.taken_from(options, tensor)
    return outputs.deliver(sw.tensor_train(tensor, **given(options)))


@click.command()
@input_argument
@rank_option
@click.option("--replica-shape", metavar="L,M,N", callback=_lengths, help="By default, chosen.")
@click.option("--n-replicas", type=int, help="By default, enough with some to spare.")
@click.option("--refine", type=int, help="The ALS sweeps over the data to add. By default 2.")
@click.option("--random-state", type=int, help="The seed of the replicas. By default 0.")
@out_option
@overwrite_option
@data_command
def paracomp(tensor: str, **options: Any) -> Report:
    """Fit a CP model to INPUT by way of small random replicas."""
    outputs = Outputs.taken_from(options, tensor)
    return outputs.deliver(sw.paracomp(tensor, **given(options)))
