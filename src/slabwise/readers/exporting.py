"""Tensors as ``.tns`` text, tables as a folder of CSV files, and a stream of rows as one.

Each file appears whole or not at all, and only an earlier export is ever replaced.
"""

import csv
import glob
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError, StoreError
from slabwise.readers.coordinates.header import SHAPE_COMMENT
from slabwise.readers.inputs import Batch
from slabwise.readers.paths import suffix
from slabwise.readers.routing import stored_batches
from slabwise.readers.text import COMPRESSIONS, MAX_LINE_LENGTH, open_text
from slabwise.store.boxes import grown, tiles, whole
from slabwise.store.dense import DenseStore
from slabwise.store.sparse import SparseStore
from slabwise.store.tensor import Tensor, source_of

if TYPE_CHECKING:
    import pandas as pd

_MANIFEST = ".slabwise-export"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_PLAIN = re.compile(r"[\w.:+@/-]+")  # needs no quotes, whatever the separator
_BYTES_A_NUMBER = 160  # as an array element, a Python object and text


def write_tns(
    tensor: Tensor, path: str | os.PathLike[str], workspace: Workspace, overwrite: bool = False
) -> Path:
    """Write FROSTT text, counted from 1, with the shape in a comment. Dense zeros are left out."""
    target = _local(path)
    if suffix(target) not in (".tns", ".txt"):
        raise InputError(f"A tensor is exported as .tns text. End {target} in .tns or .tns.gz.")
    if os.path.lexists(target):
        _check_replace(target, _begins_with(target, SHAPE_COMMENT), overwrite)
    source = source_of(tensor)
    if source.survey is not None and source.survey.n_missing:
        raise InputError(
            f"The tensor has missing cells, such as {tuple(source.survey.missing or ())}, and "
            ".tns text cannot mark them. Save tensor.to_numpy() or tensor.to_dask() instead."
        )
    step = max(1, min(2**16, workspace.memory // (2 * _BYTES_A_NUMBER * (tensor.ndim + 1))))
    opener: Any = COMPRESSIONS.get(target.suffix.lower(), open)
    line = "%d " * tensor.ndim + "%r\n"
    with _drafts(target.parent) as drafts, workspace.progress("Exporting", tensor.nnz) as progress:
        with opener(drafts / target.name, "wt", encoding="ascii", newline="\n") as file:
            file.write(f"{SHAPE_COMMENT} {' '.join(map(str, tensor.shape))}\n")
            for (coords, values), n_cells in _entries(source, step):
                numbers = values.astype(np.uint8) if values.dtype == bool else values
                rows = zip(*(coords + 1).T.tolist(), numbers.tolist(), strict=True)
                file.write("".join([line % row for row in rows]))
                progress.advance(n_cells)
        _publish(drafts / target.name, target)
    return target


def _entries(source: DenseStore | SparseStore, step: int) -> Iterator[tuple[Batch, int]]:
    """Batches to list, each with the count of stored cells that it came from."""
    if isinstance(source, SparseStore):
        yield from ((batch, len(batch[1])) for batch in stored_batches(source, step))
        return
    chunks = source.chunks or source.extents
    steps = grown((1,) * len(chunks), chunks, step)
    boxes = (box for chunk in tiles(whole(source.extents), chunks) for box in tiles(chunk, steps))
    for box, cells in source.read(boxes):
        coords = np.argwhere(cells) + np.array([side.start for side in box])
        yield (coords[:, np.argsort(source.modes)], cells[cells != 0]), cells.size


def _begins_with(path: Path, start: str) -> bool:
    try:
        with open_text(path, None) as file:
            return file.read(len(start)) == start
    except InputError:
        return False


def write_frames(
    frames: Iterable["pd.DataFrame"],
    path: str | os.PathLike[str],
    workspace: Workspace,
    overwrite: bool = False,
    mark: str | None = None,
) -> Path:
    """Write one or more DataFrames, which need never be in memory together, as CSV or Parquet.

    An earlier CSV export is known by its columns: all of them, or those from ``mark`` on.
    """
    target, frames = _local(path), iter(frames)
    as_parquet = target.suffix.lower() in (".parquet", ".pq")
    if not as_parquet and suffix(target) not in (".csv", ".tsv", ".txt"):
        raise InputError(
            f"A table is written as CSV or Parquet. End {target} in .csv, .csv.gz or .parquet."
        )
    first, separator = next(frames), "\t" if suffix(target) == ".tsv" else ","
    if os.path.lexists(target):
        own = first.loc[:, mark:].iloc[:0]
        is_ours = (
            _is_our_parquet(target, workspace)
            if as_parquet
            else _header_ends_with(target, next(csv_text([own], separator)), separator)
        )
        _check_replace(target, is_ours, overwrite)
    frames = itertools.chain([first], frames)
    with _drafts(target.parent) as drafts:
        if as_parquet:
            _write_parquet(frames, drafts / target.name, workspace)
        else:
            opener: Any = COMPRESSIONS.get(target.suffix.lower(), open)
            with opener(drafts / target.name, "wt", encoding="utf-8", newline="\n") as file:
                file.writelines(csv_text(frames, separator))
        _publish(drafts / target.name, target)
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


def _header_ends_with(path: Path, end: str, separator: str) -> bool:
    try:
        with open_text(path, None) as file:
            return (separator + file.readline(MAX_LINE_LENGTH)).endswith(separator + end)
    except InputError:
        return False


def _write_parquet(frames: Iterable["pd.DataFrame"], path: Path, workspace: Workspace) -> None:
    """DuckDB cannot add to a file, so each frame becomes one, and one query joins them."""
    import duckdb

    from slabwise.readers.tables.database import connect

    rows = max(min(workspace.memory // 2048, 2**17), 2048)
    options = f"FORMAT parquet, ROW_GROUP_SIZE {rows}, KV_METADATA {{creator: 'slabwise'}}"
    try:
        with connect(workspace) as connection, connection.cursor() as database:
            parts: list[str] = []
            for frame in frames:
                part = str(path.with_name(f"{len(parts)}.part").absolute())
                texts = {name: "string" for name in frame if frame[name].dtype == object}
                database.from_df(frame.astype(texts)).write_parquet(part)
                parts.append(glob.escape(part))
            source = "read_parquet($parts, union_by_name = true, hive_partitioning = false)"
            query = f"COPY (FROM {source}) TO $path ({options})"
            database.execute(query, {"parts": parts, "path": str(path.absolute())})
    except duckdb.Error as error:
        raise OSError(str(error).splitlines()[0]) from error


def _is_our_parquet(path: Path, workspace: Workspace) -> bool:
    import duckdb

    from slabwise.readers.tables.database import connect

    query = "FROM parquet_kv_metadata($path) WHERE key = 'creator' AND value = 'slabwise'"
    try:
        with connect(workspace) as connection, connection.cursor() as database:
            return bool(database.execute(query, {"path": glob.escape(str(path))}).fetchall())
    except duckdb.Error:
        return False


def write_tables(
    tables: Mapping[str, "pd.DataFrame"], path: str | os.PathLike[str], overwrite: bool = False
) -> list[Path]:
    """Write each table as ``<name>.csv`` in a folder, and return the paths.

    The index is written too, unless it is an unnamed count of the rows.
    """
    folder, names = _local(path), _file_names(list(tables))
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} exists and is not a folder. Choose another path.")
    earlier = _earlier_export(folder)
    for name in (*names, *earlier):
        if os.path.lexists(folder / name):
            _check_replace(folder / name, name in earlier, overwrite)
    existed = folder.is_dir()
    with _drafts(folder if existed else folder.parent) as drafts:
        (draft := drafts / "export").mkdir()
        for name, table in zip(names, tables.values(), strict=True):
            _write_csv(table, draft / name)
        (draft / _MANIFEST).write_text(json.dumps(names))
        if not existed:
            _publish(draft, folder)
        else:
            for name in set(earlier) - set(names):
                (folder / name).unlink()
            for name in (_MANIFEST, *names):
                _publish(draft / name, folder / name)
    return [folder / name for name in names]


def check_csv_path(path: str | os.PathLike[str], header: str, overwrite: bool) -> Path:
    """Refuse a path that ``write_csv`` would. An earlier export begins with the text ``header``."""
    target = _local(path)
    if os.path.lexists(target):
        _check_replace(target, _begins_with(target, header), overwrite)
    return target


def write_csv(
    table: "pd.DataFrame", path: str | os.PathLike[str], header: str, overwrite: bool = False
) -> Path:
    """Write one table as one file."""
    target = check_csv_path(path, header, overwrite)
    with _drafts(target.parent) as drafts:
        _write_csv(table, drafts / target.name)
        _publish(drafts / target.name, target)
    return target


def _file_names(names: list[str]) -> list[str]:
    """Names that stay inside the folder, and differ even where letter case does not count."""
    taken: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w -]", "_", name).strip()[:60] or "_"
        while stem.casefold() in taken:
            stem += "_"
        taken[stem.casefold()] = f"{stem}.csv"
    return list(taken.values())


def _earlier_export(folder: Path) -> list[str]:
    """The files in ``folder`` that the last export wrote."""
    try:
        listed = json.loads((folder / _MANIFEST).read_bytes())
        return [name for name in os.listdir(folder) if name in listed]
    except (OSError, ValueError, TypeError):
        return []


def _write_csv(table: "pd.DataFrame", path: Path) -> None:
    import pandas as pd

    if not isinstance(table.index, pd.RangeIndex) or table.index.name is not None:
        table = table.reset_index(allow_duplicates=True)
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


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise InputError(f"Exports go to this machine, and {path} is a URL. Name a local path.")
    return Path(os.path.expanduser(path))


def _check_replace(path: Path, is_ours: bool, overwrite: bool) -> None:
    if not is_ours:
        raise InputError(
            f"{path} exists and is not an export of Slabwise's, so it is never overwritten. "
            "Choose another path."
        )
    if not overwrite:
        raise InputError(
            f"{path} already exists. Choose another path, or replace it with --overwrite."
        )


@contextmanager
def _drafts(folder: Path) -> Iterator[Path]:
    """A hidden folder inside ``folder``, from which a rename publishes a file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".slabwise-draft-", dir=folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Choose another path.") from error
    try:
        with drafts as name:
            yield Path(name)
    except OSError as error:
        raise StoreError(
            f"Cannot write to {folder}: {error}. Free some space, or choose another path."
        ) from error


def _publish(draft: Path, target: Path) -> None:
    for path in draft.iterdir() if draft.is_dir() else [draft]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    os.replace(draft, target)
