"""Folders named ``key=value``, as Hive, Spark and pandas write them, as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from slabwise.engine.workspace import Workspace
from slabwise.readers.files.remote import File
from slabwise.readers.files.shares import Share
from slabwise.readers.tables.frames import as_numbers
from slabwise.readers.tables.parts import Chunk, Distinct, Part, plain_name

_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")


def with_partitions(
    parts: list[Part], files: Sequence[File], expected: Sequence[object]
) -> list[Part]:
    """Only the folders below the table count, and none replaces a column of the file.

    Where one partition is read by itself, its own key is a column if it is ``expected``.
    """
    folders = [(x.absolute() if isinstance(x, Path) else x).parts[:-1] for x in files]
    levels = map(set, zip(*folders, strict=False))
    shared = top = len(list(takewhile(lambda names: len(names) == 1, levels)))
    while top and "=" in folders[0][top - 1]:
        top -= 1
    wanted, result = set(map(plain_name, expected)), []
    for part, names in zip(parts, folders, strict=True):
        keys = {}
        for depth, name in enumerate(names[top:], top):
            key, is_pair, value = map(unquote, name.partition("="))
            if key and is_pair and (depth >= shared or plain_name(key) in wanted):
                keys[key] = value
        own = set(map(plain_name, part.columns)) if keys else ()
        keys = {key: value for key, value in keys.items() if plain_name(key) not in own}
        result.append(Partition(part, keys) if keys else part)
    return result


class Partition:
    """A file's columns, and then one for each of ``keys``, which is the same in every row."""

    def __init__(self, part: Any, keys: dict[str, str]) -> None:
        self._keys = keys
        self._part, self._values = part, dict(enumerate(keys.values(), len(part.columns)))
        self.name, self.is_text, self.has_header = part.name, part.is_text, part.has_header
        self.columns = [*part.columns, *keys]

    @property
    def file(self) -> File:
        return self._part.file

    def shares(self, size: int, workspace: Workspace) -> list[Share]:
        shares = self._part.shares(size, workspace)
        return [replace(each, parts=[Partition(each.parts[0], self._keys)]) for each in shares]

    def dtype(self, column: int) -> np.dtype:
        return np.dtype(np.float64) if column in self._values else self._part.dtype(column)

    def is_numeric(self, column: int) -> bool:
        return column not in self._values and self._part.is_numeric(column)

    def chunks(self, ids: Sequence[int], numbers: Sequence[int]) -> Iterator[Chunk]:
        own_ids, own = ([at for at in each if at not in self._values] for each in (ids, numbers))
        texts = {at: "" if text in _NO_VALUE else text for at, text in self._values.items()}
        for chunk in self._part.chunks(own_ids if own_ids or own else [0], own):
            n_rows, named = chunk.numbers.shape[1], dict(zip(own_ids, chunk.ids, strict=False))
            for at in texts.keys() & set(ids):
                codes = np.full(n_rows, 0 if texts[at] else -1)
                named[at] = Distinct(codes, pd.Index([texts[at]], object))
            values = chunk.numbers
            for index, at in enumerate(numbers):
                if at in texts:
                    values = np.insert(values, index, as_numbers(pd.Series([texts[at]]))[0], axis=0)
            yield Chunk([named[at] for at in ids], values, partial(self._cell, chunk))

    def _cell(self, chunk: Chunk, row: int, column: int) -> tuple[str, str]:
        if column in self._values:
            return self.name, self._values[column]
        return chunk.cell(row, column)
