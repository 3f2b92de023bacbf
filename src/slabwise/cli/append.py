"""``slabwise append``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.ingest import labels_argument, labels_option, reading_arguments, reading_options
from slabwise.cli.options import Report, data_command
from slabwise.cli.reports import tensor_report


@click.command()
@click.argument("store")
@click.argument("file", nargs=-1, required=True)
@reading_options
@labels_option
@click.option("--again", is_flag=True, help="Take a file even if it has been added before.")
@data_command
def append(store: str, file: tuple[str, ...], labels: tuple[str, ...], **options: Any) -> Report:
    """Add the data of each FILE to the store STORE.

    FILE is another store, or whatever `slabwise ingest` reads. It is read as STORE was ingested,
    unless flags say otherwise.
    """
    options["labels"] = labels_argument(labels, options["encoding"])
    source = file[0] if len(file) == 1 else list(file)
    return tensor_report(sw.append(store, source, **reading_arguments(options)))
