"""What a store remembers of how it was ingested, so that more of the same can be added."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.errors import InputError, held_notes
from slabwise.readers.files.paths import find_files, first_bytes, is_file_list, is_parquet
from slabwise.readers.files.remote import File, RemoteFile, file_size
from slabwise.readers.files.text import open_text
from slabwise.readers.formats import is_zarr
from slabwise.readers.inputs import Input

_END_BYTES, _END_ROWS = 2**21, 10_000
_START_LENGTH, _LEAST_LINES = 2**16, 6  # two small files may well start alike


def ingest_record(source: Any, given: Mapping[str, Any], data: Input, dtype: Any) -> dict[str, Any]:
    """The attribute ``ingest``. ``given`` are the options with which ``data`` was read."""
    options = {name: each for name, each in given.items() if each is not None and name != "shape"}
    options |= data.settled
    options = json.loads(json.dumps(options, default=lambda each: np.asarray(each).tolist()))
    files = files_of(source)
    record = {"options": options, "files": fingerprints(source, files)}
    if starts := [mark for _, text in text_starts(files, options) for mark in marked(text)]:
        record["starts"] = starts
    if dtype is not None:
        record["dtype"] = check_dtype(dtype, "The requested dtype").name
    return record


def remembered_options(header: Mapping[str, Any]) -> dict[str, Any]:
    """Options for ``read_file``. There are none in a store that ``ingest`` did not write."""
    return dict(header.get("ingest", {}).get("options", {}))


def files_of(source: Any) -> list[File]:
    if is_file_list(source) or (isinstance(source, str | os.PathLike) and not is_zarr(source)):
        with held_notes():  # its reader gives them
            return find_files(source)
    return []


def text_starts(files: list[File], options: Mapping[str, Any]) -> Iterator[tuple[File, str]]:
    """How each text table starts, which still holds once it has grown or been compressed."""
    for file in files if "modes" in options else ():
        if not is_parquet(file):
            start = ""
            with suppress(InputError), open_text(file, options.get("encoding")) as text:
                start = text.read(_START_LENGTH)  # if it is no text, that is for its reader
            yield file, f"{_keys(file)}:{start}"


def marked(start: str) -> list[list[Any]]:
    """The length and the hash of a file's start, if it is long enough to tell by."""
    is_telling = start.count("\n") >= _LEAST_LINES
    return [[len(start), _digest(0, start.encode(errors="replace"))]] if is_telling else []


def starts_as(start: str, marks: list[list[Any]]) -> bool:
    lengths = {length for length, _ in marks if length <= len(start)}
    return any(mark in marks for length in lengths for mark in marked(start[:length]))


def fingerprints(source: Any, files: list[File] | None = None) -> list[str]:
    """One for each file, or for a pandas DataFrame, by its size and its two ends.

    They tell one day's data from another's under any name, at a cost that does not grow with it.
    """
    if (pd := sys.modules.get("pandas")) and isinstance(source, pd.DataFrame):
        ends = pd.concat([source.head(_END_ROWS), source.tail(_END_ROWS)])
        ends = ends.astype(str) if any(kind.kind == "O" for kind in ends.dtypes) else ends
        rows = pd.util.hash_pandas_object(ends, index=any(ends.index.names))
        return [_digest(len(source), rows.to_numpy().tobytes())]
    return list(map(_of_file, files or files_of(source)))


def _of_file(file: File) -> str:
    size, content = file_size(file) or 0, first_bytes(file, _END_BYTES)
    if size > _END_BYTES and not (isinstance(file, RemoteFile) and file.is_web):
        with file.open("rb") as stream:
            stream.seek(max(size - _END_BYTES, _END_BYTES))
            content += stream.read()
    return _digest(size, os.fsencode(_keys(file)) + content)


def _keys(file: File) -> str:
    """Partitions with the same rows differ by the names of their folders."""
    return "/".join(name for name in file.parts[:-1] if "=" in name)


def _digest(size: int, content: bytes) -> str:
    return hashlib.sha256(b"%d:%s" % (size, content)).hexdigest()[:32]
