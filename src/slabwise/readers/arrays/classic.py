"""The size that a classic NetCDF file must have. Its library reads an absent end as zeros."""

import math
from pathlib import Path
from typing import BinaryIO

_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))


def is_cut_short(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return False
        try:
            return size < _ClassicHeader(file, size).data_end()
        except EOFError:
            return True


class _ClassicHeader:
    """Walks the header, as the NetCDF Users Guide lays it out for CDF-1, CDF-2 and CDF-5."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        version = self._number(1)
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def data_end(self) -> int:
        n_records, lengths = self._count(), []
        for _ in self._list():
            self._skip(self._count())
            lengths.append(self._count())
        self._skip_attributes()
        variables = [self._variable(lengths) for _ in self._list()]
        records = [size for _, size, in_records in variables if in_records]
        stride = sum(map(_padded, records)) if len(records) > 1 else sum(records)
        is_streamed = n_records == 256**self._count_bytes - 1
        return max(
            (
                start + size + in_records * (n_records - 1) * stride
                for start, size, in_records in variables
                if not in_records or (n_records and not is_streamed)
            ),
            default=0,
        )

    def _variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        """Where it starts, its bytes, and whether it has so many in each record."""
        self._skip(self._count())
        shape = [lengths[self._count()] for _ in range(self._count())]
        self._skip_attributes()
        size = _TYPE_BYTES[self._number(4)] * math.prod(filter(None, shape))
        self._count()  # the size again, which overflows at 4 GB
        return self._number(self._offset_bytes), size, 0 in shape

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())
            self._skip(_TYPE_BYTES[self._number(4)] * self._count())

    def _list(self) -> range:
        self._number(4)
        return range(self._count())

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _number(self, n_bytes: int) -> int:
        if len(content := self._file.read(n_bytes)) < n_bytes:
            raise EOFError
        return int.from_bytes(content, "big")

    def _skip(self, n_bytes: int) -> None:
        self._file.seek(min(self._file.tell() + _padded(n_bytes), self._size))


def _padded(n_bytes: int) -> int:
    return -(-n_bytes // 4) * 4
