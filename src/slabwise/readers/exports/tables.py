"""Tables as a folder of CSV or Parquet files, and a stream of rows as one such file."""

import csv
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.describing import distinct_names
from slabwise.readers.exports.destinations import (
    MARK,
    check_replace,
    destination,
    drafts,
    kind_at,
    new_file,
    publish,
    remove,
)
from slabwise.readers.files.paths import PARQUET, suffix
from slabwise.readers.files.remote import File
from slabwise.readers.files.text import COMPRESSIONS, MAX_LINE_LENGTH, open_text
from slabwise.store.location import DEVICE_NAME

if TYPE_CHECKING:
    import pandas as pd

_MANIFEST = ".slabwise-export"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_PLAIN = re.compile(r"[\w.:+@/-]+")  # needs no quotes, whatever the separator


def begins_with(path: File, start: str) -> bool:
    with open_text(path, None) as file:
        return file.read(len(start)) == start


def write_frames(
    frames: Iterable["pd.DataFrame"],
    path: str | os.PathLike[str],
    workspace: Workspace,
    overwrite: bool = False,
    mark: str | None = None,
) -> File:
    """Write one or more DataFrames, which need never be in memory together, as CSV or Parquet.

    An earlier CSV export is known by its columns: all of them, or those from ``mark`` on.
    """
    target, frames = destination(path), iter(frames)
    if target.suffix.lower() in PARQUET:
        with new_file(target, _is_our_parquet, overwrite, workspace) as draft:
            _write_parquet(frames, draft)
        return target
    if suffix(target) not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"A table is written as CSV or Parquet. End {target} in .csv, .csv.gz or .parquet."
        )
    first, separator = next(frames), "\t" if suffix(target) == ".tsv" else ","
    end = next(csv_text([first.loc[:, mark:].iloc[:0]], separator))
    opener: Any = COMPRESSIONS.get(target.suffix.lower(), open)
    with (
        new_file(target, partial(_header_ends_with, end, separator), overwrite, workspace) as draft,
        opener(draft, "wt", encoding="utf-8", newline="\n") as file,
    ):
        file.writelines(csv_text(itertools.chain([first], frames), separator))
    return target


def csv_text(frames: Iterable["pd.DataFrame"], separator: str = ",") -> Iterator[str]:
    """The header, and then the lines. A gap is two quotes, since readers skip blank lines."""
    for number, frame in enumerate(frames):
        if not number:
            yield separator.join(map(_csv_cell, frame.columns)) + "\n"
        step = max(2**14 // frame.shape[1], 1)
        for start in range(0, len(frame), step):
            columns = (_csv_cells(column) for _, column in frame.iloc[start : start + step].items())
            yield "\n".join(map(separator.join, zip(*columns, strict=True))) + "\n"


def _csv_cells(column: "pd.Series") -> list[str]:
    if column.dtype == np.float64 and not column.hasnans:
        return list(map(repr, column.tolist()))
    codes, distinct = column.factorize()
    return np.array([*map(_csv_cell, distinct), '""'], object)[codes].tolist()


def _csv_cell(cell: Any) -> str:
    text = _as_text(cell) if isinstance(cell, str) else str(cell).removesuffix(" 00:00:00")
    return text if _PLAIN.fullmatch(text) else '"{}"'.format(text.replace('"', '""'))


def _header_ends_with(end: str, separator: str, path: File) -> bool:
    with open_text(path, None) as file:
        return (separator + file.readline(MAX_LINE_LENGTH)).endswith(separator + end)


def _write_parquet(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    """The first frame gives the columns their types, but one of integers may turn into text."""
    import pyarrow as pa

    def as_table(frame: "pd.DataFrame") -> Any:
        kinds = {name: "string" for name in frame if frame[name].dtype == object}
        return pa.Table.from_pandas(frame.astype(kinds), preserve_index=False, nthreads=1)

    _write_arrow(map(as_table, frames), path)


def _write_arrow(tables: Iterator[Any], path: Path, schema: Any = None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def widened(old: Any, new: Any) -> Any:
        is_text = pa.types.is_string(new.type) or pa.types.is_large_string(new.type)
        return new if is_text and pa.types.is_integer(old.type) else old

    table = next(tables)
    schema = table.schema if schema is None else schema
    with path.open("wb") as file, pq.ParquetWriter(file, schema.with_metadata(MARK)) as writer:
        while (wider := pa.schema(map(widened, schema, table.schema))).equals(schema):
            writer.write_table(table.cast(schema))
            del table
            if (table := next(tables, None)) is None:
                return
    earlier = path.rename(path.with_name(f"{uuid.uuid4().hex}.parquet"))
    with earlier.open("rb") as content:
        written = pq.ParquetFile(content)
        again = map(written.read_row_group, range(written.num_row_groups))
        _write_arrow(itertools.chain(again, [table], tables), path, wider)
    earlier.unlink()


def _is_our_parquet(path: File) -> bool:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        marks = pq.read_metadata(file).metadata or {}
    return all(marks.get(key.encode()) == value.encode() for key, value in MARK.items())


def write_tables(
    tables: Mapping[str, "pd.DataFrame"],
    path: str | os.PathLike[str],
    overwrite: bool = False,
    form: str = "csv",
) -> list[File]:
    """Write each table as ``<name>.csv``, or ``<name>.parquet``, in a folder. Returns the paths.

    The index is written too, unless it is an unnamed count of the rows.
    """
    folder, names = destination(path), [f"{stem}.{form}" for stem in _file_stems(list(tables))]
    if (kind := kind_at(folder)) not in (None, "directory"):
        raise InputError(f"{folder} exists and is not a folder. Choose another path.")
    earlier = _earlier_export(folder)
    for name in (*names, *earlier):
        check_replace(folder / name, lambda file: file.name in earlier, overwrite)
    at_once = kind is None and isinstance(folder, Path)
    with drafts(folder.parent if at_once else folder) as hidden:
        (draft := hidden / "export").mkdir()
        for name, table in zip(names, tables.values(), strict=True):
            if form == "csv":
                _write_csv(table, draft / name)
            else:
                flat = _with_index(table)
                columns = distinct_names(map(str, flat.columns))
                _write_parquet(iter([flat.set_axis(list(columns), axis=1)]), draft / name)
        (draft / _MANIFEST).write_text(json.dumps(names))
        if at_once:
            publish(draft, folder)
        else:
            for name in set(earlier) - set(names):
                remove(folder / name)
            for name in (_MANIFEST, *names):
                publish(draft / name, folder / name)
    return [folder / name for name in names]


def check_csv_path(path: str | os.PathLike[str], header: str, overwrite: bool) -> None:
    """Refuse a path that ``write_csv`` would. An earlier export begins with the text ``header``."""
    check_replace(destination(path), partial(begins_with, start=header), overwrite)


def write_csv(
    table: "pd.DataFrame", path: str | os.PathLike[str], header: str, overwrite: bool = False
) -> File:
    """Write one table as one file."""
    target = destination(path)
    with new_file(target, partial(begins_with, start=header), overwrite) as draft:
        _write_csv(table, draft)
    return target


def _file_stems(names: list[str]) -> list[str]:
    """Names that stay inside the folder, and differ even where letter case does not count."""
    taken: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w -]", "_", name).strip()[:60] or "_"
        while stem.casefold() in taken or DEVICE_NAME.fullmatch(stem):
            stem += "_"
        taken[stem.casefold()] = stem
    return list(taken.values())


def _earlier_export(folder: File) -> list[str]:
    """The files in ``folder`` that the last export wrote."""
    try:
        with (folder / _MANIFEST).open("rb") as file:
            listed = [name for name in json.load(file) if Path(name).name == name]
    except (OSError, ValueError, TypeError):
        return []
    return [name for name in listed if kind_at(folder / name) == "file"]


def _with_index(table: "pd.DataFrame") -> "pd.DataFrame":
    import pandas as pd

    counts = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    return table if counts else table.reset_index(allow_duplicates=True)


def _write_csv(table: "pd.DataFrame", path: Path) -> None:
    table = _with_index(table)
    header = [_as_text(str(name)) for name in table.columns]
    table = table.set_axis(range(len(header)), axis=1)
    texts = {at: table[at].map(_as_text) for at in table if table[at].dtype.kind == "O"}
    for at, column in texts.items():
        table[at] = column
    # Without a byte-order mark, Excel takes UTF-8 for the local code page.
    plain = all(str(text).isascii() for column in (header, *texts.values()) for text in column)
    encoding = "utf-8" if plain else "utf-8-sig"
    table.to_csv(path, index=False, header=header, encoding=encoding, quoting=csv.QUOTE_NONNUMERIC)


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE.fullmatch(cell)
    return f"'{cell}" if runs else cell
