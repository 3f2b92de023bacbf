"""Figures that need no pyplot, and saving them."""

import io
import os
import uuid
from pathlib import Path

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from slabwise.errors import InputError


class Picture(Figure):
    """A figure that Jupyter shows as a cell's result, though pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def check_picture_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if (
        "://" in str(path)
        or target.suffix[1:].lower() not in FigureCanvasAgg.get_supported_filetypes()
    ):
        raise InputError(f"{path} is no name for a picture. Give a local .png, .svg or .pdf file.")
    if target.is_dir() or (target.exists() and not overwrite):
        cure = "" if target.is_dir() else ", or replace it with overwrite=True or --overwrite"
        raise InputError(f"{path} already exists. Choose another path{cure}.")
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"Cannot write {path}, as {nearest} is no writable folder. Choose another."
        )
    return target


def save_figure(figure: Figure, path: str | os.PathLike[str], overwrite: bool) -> None:
    target = check_picture_path(path, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        figure.savefig(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
