"""``slabwise cp``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import Report, check_outputs, data_command, overwrite_option
from slabwise.cli.reports import model_report, plan_report


@click.command()
@click.argument("tensor", metavar="INPUT")
@click.option("--rank", type=int, required=True, help="The count of components.")
@click.option("--n-iter-max", type=int, help="The most sweeps to run. By default 500.")
@click.option("--tol", type=float, help="Stop when the fit changes by less. By default 1e-7.")
@click.option("--init", default="random", metavar="random|svd|sketch|MODEL", help="Where to start.")
@click.option("--random-state", type=int, help="The seed of the start. By default 0.")
@click.option("--checkpoint", metavar="PATH", help="Save progress here, and resume from it.")
@click.option("--out", metavar="MODEL", help="Save the model here.")
@click.option("--plot", metavar="PNG", help="Save a picture of the components here.")
@click.option("--dry-run", is_flag=True, help="Show tasks, reads and memory, and fit nothing.")
@overwrite_option
@data_command
def cp(
    tensor: str,
    rank: int,
    init: str,
    out: str | None,
    plot: str | None,
    dry_run: bool,
    overwrite: bool,
    engine: Any,
    **options: Any,
) -> Report:
    """Fit a CP model to INPUT, a store or a file."""
    check_outputs(tensor, options["checkpoint"], out, plot, overwrite)
    start = _start(init)
    if dry_run:
        return plan_report(sw.plan_cp(tensor, rank, init=start, engine=engine))
    given = {name: value for name, value in options.items() if value is not None}
    model = sw.cp(tensor, rank, init=start, engine=engine, **given)
    if out is not None:
        model.save(out, overwrite=overwrite)
    if plot is not None:
        from slabwise.plots.figures import save_figure

        save_figure(model.plot(), plot, overwrite)
    return model_report(model)


def _start(init: str) -> Any:
    from slabwise.store.header import find_header
    from slabwise.store.location import locate

    named = init in ("random", "svd", "sketch") or find_header(locate(init)) is None
    return init if named else sw.load_model(init)
