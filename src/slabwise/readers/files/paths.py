"""From the names that a user gave to the files that they mean."""

import csv
import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from slabwise.errors import InputError, note
from slabwise.lookup import plain_spelling
from slabwise.readers.files.delta import live_files
from slabwise.readers.files.remote import File, RemoteFile, file_size, find_remote, is_pattern
from slabwise.readers.files.text import COMPRESSIONS, open_text
from slabwise.store.location import expanded

PARQUET = (".parquet", ".pq", ".parq")
_PAPERS = {".md", ".rst", ".pdf", ".html", ".png", ".log", ".py", ".ipynb", ".sql", ".crc"}
_PAPERS |= {".json", ".yaml", ".yml", ".toml", ".xml", ".ini", ".avsc", ".sh", ".r", ".md5", ".db"}
_PAPERS |= {".jpg", ".jpeg", ".svg", ".docx", ".bak", ".old", ".orig", ".tmp"}
_HEAD_BYTES, _HEAD_ROWS = 1 << 16, 20


def names_files(given: Any) -> bool:
    """Whether it is a path, a pattern or a URL, or a list of those."""
    return isinstance(given, str | os.PathLike) or is_file_list(given)


def is_file_list(given: Any) -> bool:
    return (
        isinstance(given, list | tuple)
        and len(given) > 0
        and all(isinstance(each, str | os.PathLike) for each in given)
    )


def find_files(name: str | os.PathLike[str] | Sequence[Any]) -> list[File]:
    """One file, or the matches of a pattern or a folder's data by name; or those of a list."""
    if not isinstance(name, str | os.PathLike):
        return _each_once([file for each in name for file in find_files(each)])
    text = expanded(name)
    found: Sequence[File]
    found, folder = find_remote(text) if "://" in text else _find_local(text)
    if folder is None and len(found) == 1 and not is_pattern(text):
        return list(found)
    if folder is not None:
        found = [each for each in found if not _is_record(each.parts[len(folder.parts) :])]
    elif os.path.basename(text) == "*":
        found = [each for each in found if not _is_record(each.parts[-1:])] or found
    files = _with_content(live_files(found), name) if found else []
    if files := files if folder is None else _folder_data(files, name):
        return files
    if folder is not None:
        raise InputError(f"{name} is a folder with no data in it. Name a file, or a pattern.")
    raise InputError(f"{name} does not exist. Check the name, and the folder that you are in.")


def _find_local(name: str) -> tuple[list[Path], Path | None]:
    path = Path(name)
    if os.path.isdir(name):
        return sorted(each for each in path.rglob("*") if not each.is_dir()), path
    if os.path.isfile(path):
        return [path], None
    if os.path.exists(name):
        raise InputError(f"{name} is a pipe or a device. Save its data to a file first.")
    matches = map(Path, glob.glob(str(path), recursive=True))
    return sorted(each for each in matches if each.is_file()), None


def _is_record(parts: Sequence[str]) -> bool:
    """Spark and Delta keep their own records under names that start with _ or a dot."""
    return any(part.startswith(("_", ".")) and "=" not in part for part in parts)


def _with_content(files: Sequence[File], name: object) -> list[File]:
    for file in files:
        if isinstance(file, Path) and not file.is_file():
            raise InputError(f"{file} is a broken link, a pipe or a device. Mend or remove it.")
    kept = [file for file in files if file_size(file) != 0]
    if kept and len(kept) < len(files):
        empty = [file for file in files if file_size(file) == 0]
        note(f"{name}: skipped {len(empty):,} empty file(s): {_listed(empty)}.")
    return kept or list(files)


def _folder_data(files: list[File], folder: object) -> list[File]:
    """Text beside Parquet files may be their source, or more rows."""
    data = [file for file in files if not _is_paper(file)]
    typed = {file for file in data if is_parquet(file)}
    if typed and len(typed) < len(data):
        tables = [file for file in data if file in typed]
        data = [file for file in data if file in typed or _may_add_rows(file, tables)]
    if len(data) < len(files):
        note(f"{folder}: left out {_listed(sorted(set(files) - set(data), key=str))}.")
    if typed and (others := [file for file in data if file not in typed]):
        raise InputError(
            f"{folder} holds Parquet files, and also {_listed(others)}. Name the files to read "
            f'with a pattern: "{folder}/**/*.parquet", or "{folder}/**/*" for all.'
        )
    return data


def _is_paper(file: File) -> bool:
    name = file.name.upper()
    return suffix(file) in _PAPERS or name.startswith(("README", "LICENSE")) or name.endswith("~")


def _parquet_head(file: File) -> list[list[str]]:
    """The names of the columns, and then the first rows."""
    import pyarrow as pa
    from pyarrow import parquet

    with suppress(pa.ArrowException, OSError, OverflowError, ValueError), file.open("rb") as stream:
        table = parquet.ParquetFile(stream, buffer_size=_HEAD_BYTES, pre_buffer=False)
        names = [name for name in table.schema_arrow.names if not name.startswith("__index_level")]
        batches = islice(table.iter_batches(_HEAD_ROWS, columns=names, use_threads=False), 1)
        rows = [row.values() for batch in batches for row in batch.to_pylist()]
        return [[_plain_cell(x) for x in row if x is not None] for row in (names, *rows)]
    return [[]]  # its reader will say what is wrong


def _plain_cell(cell: object) -> str:
    """The same for a typed cell and for its text."""
    text = plain_spelling(str(cell).strip('" ')).casefold()
    with suppress(ValueError):
        return text if text.isdecimal() else f"{float(text.replace(',', '.')):.6g}"
    return text


def _may_add_rows(file: File, tables: list[File]) -> bool:
    """Whether a file names two of the table's columns, or is as wide, and is no copy."""
    start = b""
    with suppress(InputError), open_text(file, "latin-1") as text:
        start = text.read(_HEAD_BYTES).encode("latin-1")
    if not start or b"\0" in start:  # packed, or in UTF-16
        return suffix(file) in ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".orc", ".deflate")
    lines = start.decode("utf-8-sig", "replace").splitlines()[: _HEAD_ROWS + 1]
    mark = max("\t;|\x01,", key=start.partition(b"\n")[0].decode("latin-1").count)
    rows = [list(map(_plain_cell, row)) for row in csv.reader(lines, delimiter=mark)]
    columns = _parquet_head(tables[0])[0]
    if not any(len({*columns} & {*row}) > 1 or len(row) == len(columns) for row in rows):
        return False

    def is_copy_of(table: File) -> bool:
        """One row may be the same by chance, unless the files have one name too."""
        pairs = list(zip(_parquet_head(table), rows, strict=False))
        n_needed = 2 if table.stem == file.name.partition(".")[0] else 3
        return len(pairs) >= n_needed and all({*typed} <= {*row} for typed, row in pairs)

    return not any(map(is_copy_of, tables))


def _each_once(files: list[File]) -> list[File]:
    seen = set()
    for file in files:
        place = (str(file), file.key) if isinstance(file, RemoteFile) else os.path.realpath(file)
        if place in seen:
            raise InputError(f"{file} is named twice, so its rows would count twice. Name it once.")
        seen.add(place)
    return files


def _listed(files: Sequence[File]) -> str:
    more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
    return ", ".join(file.name for file in files[:5]) + more


def suffix(path: File) -> str:
    """The ending that names the format, in lower case: ``.tns`` for ``X.TNS.gz``."""
    name = path.stem if path.suffix.lower() in COMPRESSIONS else path.name
    return PurePosixPath(name).suffix.lower()


def first_bytes(path: File, n: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(n)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def is_parquet(path: File) -> bool:
    return suffix(path) in PARQUET or first_bytes(path, 5) == b"PAR1\x15"
