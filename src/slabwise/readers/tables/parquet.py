"""Parquet files, streamed by Arrow a page at a time."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet, types

from slabwise.engine.threads import read_ahead
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.readers.files.remote import File, RemoteFile, file_size, local_copy
from slabwise.readers.files.shares import Share
from slabwise.readers.files.text import quoted
from slabwise.readers.tables.arrow import distinct_ids, is_text
from slabwise.readers.tables.frames import as_numbers, rows_per_chunk
from slabwise.readers.tables.parts import Chunk, Distinct, row_place

_PAGE_ROWS = 1024  # writers look at a page's size only after so many rows


class ParquetFile:
    is_text, has_header = False, True

    def __init__(self, path: File, workspace: Workspace) -> None:
        self.name, self._workspace = str(path), workspace
        is_web = isinstance(path, RemoteFile) and path.is_web
        self._path = local_copy(path, workspace) if is_web else path
        with self._opened() as file:
            self._schema = file.schema_arrow
        self.columns, self.file = list(self._schema.names), path
        self._groups: list[int] | None = None  # the row groups of a share
        self._n_before = 0

    def shares(self, size: int, workspace: Workspace) -> list[Share]:
        whole, n_bytes = copy.copy(self), file_size(self._path) or 0
        whole._path = self._path.absolute() if isinstance(self._path, Path) else self._path
        whole._workspace = workspace
        if (count := round(n_bytes / size)) < 2:
            return [Share([whole], n_bytes)]
        with self._opened() as file:
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            starts, shares = np.cumsum([0, *(group.num_rows for group in groups)]), []
        owners = starts[:-1] * count // max(starts[-1], 1)
        for owner in np.unique(owners):
            part, own = copy.copy(whole), np.flatnonzero(owners == owner).tolist()
            part._groups, part._n_before = own, int(starts[own[0]])
            shares.append(Share([part], size))
        return shares or [Share([whole], n_bytes)]

    def dtype(self, column: int) -> np.dtype:
        kind = self._schema.field(column).type
        kind = kind.value_type if types.is_dictionary(kind) else kind
        is_whole = types.is_integer(kind) or types.is_boolean(kind)
        return np.dtype(
            "int64" if is_whole else "f4" if kind in (pa.float16(), pa.float32()) else "f8"
        )

    def is_numeric(self, column: int) -> bool:
        kind = self._schema.field(column).type
        return types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        fields = {at: self._schema.field(at) for at in (*ids, *numbers)}
        for field in fields.values():
            if types.is_nested(field.type):
                raise InputError(
                    f"{self.name}: column {quoted(field.name)} holds lists or records. Give each "
                    "row one number, date or string."
                )
        names = [field.name for field in fields.values()]
        texts = [fields[at].name for at in ids if is_text(fields[at].type)]
        with (
            self._opened(texts) as file,
            self._workspace.progress(f"Reading {self._path.name}", file.metadata.num_rows) as bar,
        ):
            step = self._rows_per_batch(file.metadata, set(names))
            batches = file.iter_batches(step, self._groups, columns=names, use_threads=False)
            chunks: Any = self._converted(batches, fields, ids, numbers)
            is_long = file.metadata.num_rows > step and self._workspace.threads > 1
            chunks = read_ahead(chunks) if is_long else chunks
            with closing(chunks):  # before the file is
                for chunk in chunks:
                    yield chunk
                    bar.advance(chunk.numbers.shape[1])

    def _converted(
        self, batches: Any, fields: dict[int, Any], ids: Sequence[int], numbers: Sequence[int]
    ) -> Iterator[Chunk]:
        n_before = self._n_before
        for batch in batches:
            cells = {at: batch.column(field.name) for at, field in fields.items()}
            values = np.empty((len(numbers), len(batch)))
            for index, at in enumerate(numbers):
                values[index] = _numbers(cells[at])
            named = [_ids(cells[at], fields[at]) for at in ids]
            yield Chunk(named, values, partial(self._cell, cells, n_before))
            n_before += len(batch)

    def _rows_per_batch(self, metadata: Any, names: set[str]) -> int:
        """Fewer if the cells are long. A page is read whole, so one must fit in the budget."""
        leaves = [at for at, leaf in enumerate(metadata.schema) if leaf.path in names]
        row_bytes = page_bytes = 1
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            size = sum(group.column(at).total_uncompressed_size for at in leaves)
            row_bytes = max(row_bytes, size // max(group.num_rows, 1))
            page_bytes = max(page_bytes, size * _PAGE_ROWS // max(group.num_rows, _PAGE_ROWS))
        if page_bytes > 2**24:
            self._workspace.require(4 * page_bytes, f"Reading the long rows of {self.name}")
        most = max(self._workspace.memory // (32 * row_bytes), 1)
        return min(rows_per_chunk(len(names), self._workspace), most)

    def _cell(self, cells: dict[int, Any], n_before: int, row: int, at: int) -> tuple[str, str]:
        return row_place(self.name, n_before + row), str(cells[at][row])

    @contextmanager
    def _opened(self, texts: Sequence[str] = ()) -> Iterator[Any]:
        """Each distinct string of the columns ``texts`` is read once."""
        is_local = isinstance(self._path, Path)
        with nullcontext() if is_local else self._path.open("rb") as stream:
            try:
                with pa.OSFile(str(self._path)) if is_local else nullcontext(stream) as source:
                    yield parquet.ParquetFile(
                        source,
                        read_dictionary=texts,
                        buffer_size=2**16 if is_local else 0,
                        pre_buffer=False,
                        page_checksum_verification=True,
                    )
            except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
                cause = str(error).partition("\n")[0].rstrip(". ")
                raise InputError(
                    f"Cannot read {self.name} as Parquet: {cause}. "
                    "Check that the file is whole and is what its name says."
                ) from error


def _numbers(cells: pa.Array) -> np.ndarray:
    kind = cells.type
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if types.is_decimal(kind):  # by way of text, as the direct cast is not correctly rounded
        return cells.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return as_numbers(pd.Series(cells.to_pylist(), dtype=object))


def _ids(cells: pa.Array, field: pa.Field) -> Any:
    """Periods are stored as counts, with their length in the field's type or its metadata."""
    kind, facts = field.type, field.metadata or {}
    if isinstance(kind, pa.BaseExtensionType):
        freq = getattr(kind, "freq", None)
        if freq is None:
            return pd.Series(cells.to_pylist(), dtype=object)
        cells = cells.storage
    elif facts.get(b"ARROW:extension:name") == b"pandas.period":
        freq = json.loads(facts[b"ARROW:extension:metadata"])["freq"]
    elif types.is_floating(kind):  # NaN is missing too
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    else:
        return distinct_ids(cells)
    codes, counts = distinct_ids(cells)
    return Distinct(codes, pd.PeriodIndex.from_ordinals(counts, freq=freq).astype(object))
