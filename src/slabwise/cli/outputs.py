"""What a command writes: checked before the work, and saved after it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from slabwise.cli.reports import Report, files_report, model_report
from slabwise.errors import InputError


@dataclass(frozen=True)
class Outputs:
    """The paths of ``--out`` and ``--plot``. Either may be None."""

    out: str | None
    plot: str | None
    overwrite: bool

    @classmethod
    def taken_from(cls, options: dict[str, Any], *inputs: str | None) -> "Outputs":
        """Take them out of ``options``. Refuse now what would be refused after the fit."""
        from slabwise.store.writing import check_writable, overlaps

        out, plot = options.pop("out", None), options.pop("plot", None)
        overwrite = options.pop("overwrite")
        if out is not None:
            if overlaps(out, *inputs, options.get("checkpoint")):
                raise InputError(
                    f"--out {out} overlaps the input or the checkpoint. Choose another path."
                )
            check_writable(out, overwrite)
        if plot is not None:
            from slabwise.plots.figures import check_picture_path

            check_picture_path(plot, overwrite)
        return cls(out, plot, overwrite)

    def deliver(self, model: Any) -> Report:
        """Save the model and its own picture, and report it."""
        self.save(model)
        self.draw(lambda: model.plot(), model)
        return model_report(model)

    def save(self, model: Any) -> None:
        from slabwise.store.writing import save_or_rescue

        if self.out is not None:
            save_or_rescue(model.save, self.out, self.overwrite)

    def draw(self, picture: Callable[[], Any], model: Any = None) -> None:
        if self.plot is not None:
            from slabwise.plots.figures import save_figure

            with self.keeping(model):
                save_figure(picture(), self.plot, self.overwrite)

    def keeping(self, model: Any) -> AbstractContextManager[None]:
        """For a fit's other outputs: if they fail, a model with no ``out`` is still saved."""
        from slabwise.store.writing import rescuing

        return nullcontext() if model is None or self.out is not None else rescuing(model.save)


def write_table(
    table: Any, out: str, overwrite: bool, engine: Any, mark: str | None = None
) -> Report:
    """``mark`` is a column by which to know an earlier table of the same kind."""
    from slabwise.engine.settings import open_session
    from slabwise.readers.exports.tables import write_frames

    with open_session(engine) as session:
        return files_report(write_frames([table], out, session, overwrite, mark))
