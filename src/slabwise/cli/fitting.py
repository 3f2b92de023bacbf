"""A command that fits a model, and perhaps saves it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from slabwise.cli.options import Report, check_outputs, given
from slabwise.cli.reports import model_report


def fitted(
    method: Any,
    data: str,
    out: str | None,
    overwrite: bool,
    options: dict[str, Any],
    plot: str | None = None,
) -> Report:
    check_outputs(data, None, out, plot, overwrite)
    model = method(data, **given(options))
    save_model(model, out, overwrite)
    if plot is not None:
        from slabwise.plots.figures import save_figure

        save_figure(model.plot(), plot, overwrite)
    return model_report(model)


def save_model(model: Any, out: str | None, overwrite: bool) -> None:
    from slabwise.store.writing import save_or_rescue

    if out is not None:
        save_or_rescue(model.save, out, overwrite)


def keeping(model: Any, out: str | None) -> AbstractContextManager[None]:
    """For a fit's other outputs: if they fail, a model with no ``out`` is saved all the same."""
    from slabwise.store.writing import rescuing

    return nullcontext() if model is None or out is not None else rescuing(model.save)
