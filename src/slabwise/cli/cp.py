"""``slabwise cp`` and ``slabwise hopm``, and the flags of a fit that other commands share."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    checkpoint_option,
    data_command,
    given,
    input_argument,
    mode_of,
    options_of,
    out_option,
    overwrite_option,
    plot_option,
    rank_option,
)
from slabwise.cli.outputs import Outputs
from slabwise.cli.reports import Report, cp_report, plan_report

_UNPLANNED = ("n_iter_max", "random_state", "checkpoint")


def _modes(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    return None if text is None else [mode_of(word.strip()) for word in text.split(",")]


def _constraints(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    found: dict[Any, list[Any]] = {}
    for text in texts:
        mode, equals, name = text.rpartition("=")
        name, colon, strength = name.strip().replace("non-", "non_").partition(":")
        try:
            constraint = (name, float(strength)) if colon else name
        except ValueError:
            equals = ""
        if not equals:
            raise click.BadParameter(f"{text!r} is not as in time=unimodal, or 0=smooth:10.")
        for own in _modes(context, flag, mode):
            found.setdefault(own, []).append(constraint)
    return found or None


def _loss(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    name, colon, delta = (text or "").partition(":")
    try:
        return (name, float(delta)) if colon else text
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not as in poisson, or huber:0.5.") from error


fit_options = options_of(
    click.option(
        "--loss",
        metavar="NAME",
        callback=_loss,
        help="gaussian (the default), poisson, bernoulli, huber or huber:DELTA.",
    ),
    click.option("--n-iter-max", type=int, help="The most sweeps to run. By default 500."),
    click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-7."),
    click.option("--random-state", type=int, help="The seed of the starts. By default 0."),
    click.option("--non-negative", is_flag=True, help="Keep all factors at 0 or above."),
    click.option(
        "--non-negative-modes", metavar="A,B", callback=_modes, help="Or only those of these modes."
    ),
    click.option(
        "--constraints",
        metavar="MODE=NAME[:STRENGTH]",
        multiple=True,
        callback=_constraints,
        help="non-negative, unimodal, orthogonal, simplex, l1:S or smooth:S. Repeat it for more.",
    ),
    click.option("--l2", type=float, help="The penalty on the factors' squared norms."),
    click.option("--missing", metavar="nan|unlisted", help="Which cells are unknown."),
    click.option(
        "--accelerate/--no-accelerate", default=None, help="By default on, unless --tol is 0."
    ),
)


def fit_arguments(options: dict[str, Any]) -> dict[str, Any]:
    arguments = given(options)
    arguments["non_negative"] = arguments.pop("non_negative_modes", options["non_negative"])
    return arguments


@click.command()
@input_argument
@rank_option
@click.option(
    "--init", default="auto", metavar="auto|random|svd|sketch|MODEL", help="Where to start."
)
@click.option("--n-starts", type=int, help="Starts to run, of which the best is kept.")
@click.option(
    "--fixed-modes", metavar="A,B", callback=_modes, help="Keep these as the model --init has them."
)
@fit_options
@checkpoint_option
@out_option
@plot_option("Save a picture of the components here.")
@click.option("--dry-run", is_flag=True, help="Show tasks, reads and memory, and fit nothing.")
@overwrite_option
@data_command
def cp(tensor: str, init: str, dry_run: bool, **options: Any) -> Report:
    """Fit a CP model to INPUT, a store or a file."""
    outputs = Outputs.taken_from(options, tensor)
    options = fit_arguments(options) | {"init": start_from(init)}
    if dry_run:
        planned = {name: value for name, value in options.items() if name not in _UNPLANNED}
        return plan_report(sw.plan_cp(tensor, **planned))
    model = sw.cp(tensor, out=outputs.out, overwrite=outputs.overwrite, **options)
    outputs.draw(model.plot, model)
    return cp_report(model)


@click.command()
@input_argument
@click.option("--n-iter-max", type=int, help="The most sweeps to run. By default 1000.")
@click.option("--tol", type=float, help="Stop when the vectors move by less. By default 1e-9.")
@click.option("--init", default="svd", metavar="svd|random|MODEL", help="Where to start.")
@click.option("--random-state", type=int, help="The seed of the start. By default 0.")
@out_option
@plot_option("Save a picture of the vectors here.")
@overwrite_option
@data_command
def hopm(tensor: str, init: str, **options: Any) -> Report:
    """Find the best rank-1 approximation of INPUT, a store or a file."""
    outputs = Outputs.taken_from(options, tensor)
    return outputs.deliver(sw.hopm(tensor, init=start_from(init), **given(options)))


def start_from(init: str) -> Any:
    from slabwise.store.header import find_header
    from slabwise.store.location import locate

    named = init in ("auto", "random", "svd", "sketch") or find_header(locate(init)) is None
    return init if named else sw.load_model(init)
