"""``slabwise cp``, and the flags that ``slabwise ranks`` shares with it."""

from collections.abc import Callable
from typing import Any

import click

import slabwise as sw
from slabwise.cli.fitting import keeping, save_model
from slabwise.cli.options import (
    Report,
    check_outputs,
    data_command,
    given,
    out_option,
    overwrite_option,
)
from slabwise.cli.reports import model_report, plan_report

_UNPLANNED = ("n_iter_max", "random_state", "checkpoint")


def _modes(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    return [int(word) if word.removeprefix("-").isdecimal() else word for word in words]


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


_FIT_OPTIONS = (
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


def fit_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_FIT_OPTIONS):
        command = option(command)
    return command


def fit_arguments(options: dict[str, Any]) -> dict[str, Any]:
    arguments = given(options)
    arguments["non_negative"] = arguments.pop("non_negative_modes", options["non_negative"])
    return arguments


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--rank", type=int, required=True, help="The count of components.")
@click.option(
    "--init", default="auto", metavar="auto|random|svd|sketch|MODEL", help="Where to start."
)
@click.option("--n-starts", type=int, help="Starts to run, of which the best is kept.")
@click.option(
    "--fixed-modes", metavar="A,B", callback=_modes, help="Keep these as the model --init has them."
)
@fit_options
@click.option("--checkpoint", metavar="PATH", help="Save progress here, and resume from it.")
@out_option
@click.option("--plot", metavar="PNG", help="Save a picture of the components here.")
@click.option("--dry-run", is_flag=True, help="Show tasks, reads and memory, and fit nothing.")
@overwrite_option
@data_command
def cp(
    tensor: str,
    init: str,
    out: str | None,
    plot: str | None,
    dry_run: bool,
    overwrite: bool,
    **options: Any,
) -> Report:
    """Fit a CP model to INPUT, a store or a file."""
    check_outputs(tensor, options["checkpoint"], out, plot, overwrite)
    options = fit_arguments(options) | {"init": start_from(init)}
    if dry_run:
        planned = {name: value for name, value in options.items() if name not in _UNPLANNED}
        return plan_report(sw.plan_cp(tensor, **planned))
    model = sw.cp(tensor, out=out, overwrite=overwrite, **options)
    save_plot(model, out, model.plot, plot, overwrite)
    return model_report(model)


def save_outputs(
    model: Any, out: str | None, draw: Callable[[], Any], plot: str | None, overwrite: bool
) -> None:
    save_model(model, out, overwrite)
    save_plot(model, out, draw, plot, overwrite)


def save_plot(
    model: Any, out: str | None, draw: Callable[[], Any], plot: str | None, overwrite: bool
) -> None:
    if plot is not None:
        from slabwise.plots.figures import save_figure

        with keeping(model, out):
            save_figure(draw(), plot, overwrite)


def start_from(init: str) -> Any:
    from slabwise.store.header import find_header
    from slabwise.store.location import locate

    named = init in ("auto", "random", "svd", "sketch") or find_header(locate(init)) is None
    return init if named else sw.load_model(init)
