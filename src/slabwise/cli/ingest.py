"""``slabwise ingest`` and ``slabwise append``, and the flags that say how their files are read."""

import os
from pathlib import Path
from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import (
    data_command,
    given,
    integers,
    mode_of,
    names,
    one_mode,
    options_of,
    overwrite_option,
    table_options,
    value_column,
)
from slabwise.cli.reports import (
    Report,
    tensor_report,
)
from slabwise.cli.stores import stored_at
from slabwise.errors import InputError


def _buckets(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
    pairs = [text.rpartition("=") for text in texts]
    if not all(mode for mode, _, _ in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise click.BadParameter("Give MODE=LENGTH, as in time=1D, once for each mode.")
    return {mode_of(mode): freq for mode, _, freq in pairs} or None


_reading_options = options_of(
    click.option("--modes", metavar="A,B,C", callback=names, help="A table's columns of ids."),
    click.option(
        "--value", metavar="COLUMN", help="Its column of values. By default rows are counted."
    ),
    click.option("--no-value", is_flag=True, help="Every column of coordinate text is an index."),
    click.option("--transform", metavar="log1p|sqrt|binary", help="Applied to summed duplicates."),
    click.option("--aggregate", metavar="sum|mean", help="Of duplicates. By default the sum."),
    click.option(
        "--bucket",
        metavar="MODE=LENGTH",
        multiple=True,
        callback=_buckets,
        help="Gather a mode's times by 1h, 1D, W, MS or the like.",
    ),
    click.option(
        "--index-base", metavar="0|1", callback=integers, help="For all modes, or each as in 1,1,0."
    ),
    click.option("--shape", metavar="I,J,K", callback=integers, help="Of coordinate text."),
    click.option("--variable", metavar="NAME", help="The array to read, if there are several."),
    table_options,
    click.option("--drop-missing", is_flag=True, help="Drop rows that lack an id or the value."),
    click.option(
        "--labels",
        metavar="[MODE=]PATH",
        multiple=True,
        help="Take labels from a store or a model, or one mode's from a file with one on each "
        "line.",
    ),
)


def _reading_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options as arguments, without those that were left out."""
    options = dict(options)
    options["value"] = value_column(options["value"], options.pop("no_value"))
    options["labels"] = _labels(options["labels"], options["encoding"])
    options["drop_missing"] = options["drop_missing"] or None
    if len(options["index_base"] or ()) == 1:
        (options["index_base"],) = options["index_base"]
    return given(options)


@click.command()
@click.argument("file", nargs=-1, required=True)
@click.argument("store")
@_reading_options
@click.option("--mode-names", metavar="A,B,C", callback=names, help="Names for the modes.")
@click.option(
    "--slab-mode",
    metavar="MODE",
    callback=one_mode,
    help="The mode to cut along, by number or name.",
)
@click.option("--dtype", metavar="TYPE", help="The type to store values in, such as float32.")
@overwrite_option
@data_command
def ingest(file: tuple[str, ...], store: str, **options: Any) -> Report:
    """Read each FILE, and write them as the store STORE.

    FILE is coordinate text (.tns, .mtx), a table (CSV, Parquet), an array file (.npy, .npz, .mat,
    HDF5, NetCDF, Zarr), a folder, a quoted glob or a URL.
    """
    source = file[0] if len(file) == 1 else list(file)
    return tensor_report(sw.ingest(source, store, **_reading_arguments(options)))


@click.command()
@click.argument("store")
@click.argument("file", nargs=-1, required=True)
@_reading_options
@click.option("--again", is_flag=True, help="Take a file even if it has been added before.")
@data_command
def append(store: str, file: tuple[str, ...], **options: Any) -> Report:
    """Add the data of each FILE to the store STORE.

    FILE is another store, or whatever `slabwise ingest` reads. It is read as STORE was ingested,
    unless flags say otherwise.
    """
    source = file[0] if len(file) == 1 else list(file)
    return tensor_report(sw.append(store, source, **_reading_arguments(options)))


def _labels(texts: tuple[str, ...], encoding: str | None) -> Any:
    found: dict[int | str, Any] = {}
    for text in texts:
        name, _, path = ("", "", text) if os.path.exists(text) else text.partition("=")
        if not (name and path):
            if len(texts) > 1:
                raise InputError(
                    f"--labels {text} is for all modes. Give it alone, or as MODE=PATH."
                )
            return _labelled(text)
        if (mode := mode_of(name)) in found:
            raise InputError(f"--labels names the mode {name} twice. Name it once.")
        found[mode] = _lines(Path(path), encoding) if os.path.isfile(path) else _of_mode(path, mode)
    return found or None


def _labelled(path: str) -> Any:
    found = stored_at(path)
    if not any(each is not None for each in getattr(found, "labels", ())):
        raise InputError(f"{path} has no labelled mode. Name a store or a model that has.")
    return found


def _of_mode(path: str, mode: int | str) -> Any:
    from slabwise.checks import check_mode

    found = _labelled(path)
    if (labels := found.labels[check_mode(mode, found.mode_names, "--labels' mode")]) is None:
        raise InputError(f"Mode {mode} of {path} has no labels. Leave it out of --labels.")
    return labels


def _lines(path: Path, encoding: str | None) -> Any:
    import pandas as pd

    from slabwise.readers.files.text import open_text, read_lines
    from slabwise.readers.labels import sorted_labels

    with open_text(path, encoding) as file:
        texts = list(filter(None, map(str.strip, read_lines(file, path))))
    if not texts:
        raise InputError(f"{path} is empty. Write one label on each line.")
    labels, places = sorted_labels(pd.Index(texts, object), path.name)
    return labels[places]
