"""A table as a sparse tensor: a mode for each column of ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.limits import MAX_ORDER
from slabwise.readers.inputs import SparseInput
from slabwise.readers.options import Options
from slabwise.readers.tables.parts import list_columns
from slabwise.readers.tables.table import open_table, read_rows


def read_table(source: list[Path] | Any, options: Options, workspace: Workspace) -> SparseInput:
    given: Any = options.modes
    if isinstance(given, str):
        given = given.split(",")
    modes = list(given) if isinstance(given, Iterable) else []
    values = [] if options.value is None or options.value is False else [options.value]
    parts = open_table(source, options, workspace, [*modes, *values])
    if not 2 <= len(modes) <= MAX_ORDER:
        raise InputError(
            f"{parts[0].name} is a table. Name 2 to {MAX_ORDER} of its columns as the modes, with "
            "ingest(..., modes=[...]) or slabwise ingest --modes a,b,c. "
            f"Choose from: {list_columns(parts[0])}."
        )
    rows = read_rows(parts, modes, values, workspace, options.drop_missing)
    return SparseInput(
        shape=tuple(map(len, rows.labels)),
        batches=((at, cells[:, 0] if values else np.ones(len(at))) for at, cells in rows.batches),
        dtype=rows.dtypes[0] if values else np.dtype(np.int64),
        mode_names=rows.names[: len(modes)],
        labels=rows.labels,
        counting=not values,
    )
