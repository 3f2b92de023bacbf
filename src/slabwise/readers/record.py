"""What a store remembers of how it was ingested, so that more of the same can be added."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.checks import check_dtype
from slabwise.readers.files import is_zarr
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.paths import find_files, first_bytes, is_file_list
from slabwise.readers.remote import File, RemoteFile, file_size

_END_BYTES, _END_ROWS = 2**21, 10_000


def ingest_record(
    source: Any, given: Mapping[str, Any], data: DenseInput | SparseInput, dtype: Any
) -> dict[str, Any]:
    """The attribute ``ingest``. ``given`` are the options with which ``data`` was read."""
    options = {name: each for name, each in given.items() if each is not None and name != "shape"}
    options |= getattr(data, "settled", {})
    options = json.loads(json.dumps(options, default=lambda each: np.asarray(each).tolist()))
    record = {"options": options, "files": fingerprints(source)}
    return (
        record
        if dtype is None
        else record | {"dtype": check_dtype(dtype, "The requested dtype").name}
    )


def remembered_options(header: Mapping[str, Any]) -> dict[str, Any]:
    """Options for ``read_file``. There are none in a store that ``ingest`` did not write."""
    return dict(header.get("ingest", {}).get("options", {}))


def fingerprints(source: Any) -> list[str]:
    """One for each file, or for a pandas DataFrame, by its size and its two ends.

    They tell one day's data from another's under any name, at a cost that does not grow with it.
    """
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        ends = pd.concat([source.head(_END_ROWS), source.tail(_END_ROWS)])
        ends = ends.astype(str) if any(kind.kind == "O" for kind in ends.dtypes) else ends
        rows = pd.util.hash_pandas_object(ends, index=any(ends.index.names))
        return [_digest(len(source), rows.to_numpy().tobytes())]
    if is_file_list(source) or (isinstance(source, str | os.PathLike) and not is_zarr(source)):
        return list(map(_of_file, find_files(source)))
    return []


def _of_file(file: File) -> str:
    """Partitions with the same rows differ by the names of their folders."""
    size, content = file_size(file) or 0, first_bytes(file, _END_BYTES)
    if size > _END_BYTES and not (isinstance(file, RemoteFile) and file.is_web):
        with file.open("rb") as stream:
            stream.seek(max(size - _END_BYTES, _END_BYTES))
            content += stream.read()
    keys = "/".join(name for name in file.parts[:-1] if "=" in name)
    return _digest(size, os.fsencode(keys) + content)


def _digest(size: int, content: bytes) -> str:
    return hashlib.sha256(b"%d:%s" % (size, content)).hexdigest()[:32]
