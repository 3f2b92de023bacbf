"""Labels that stay in their store, for a model whose factors do."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.store import matrices
from slabwise.store.header import METADATA, Attributes, check_id, crc_of, damaged, read_document
from slabwise.store.labels import (
    Labels,
    decoded,
    finish_labels,
    label_arrays,
    read_labels,
    read_mode_labels,
    reading_bytes,
    write_labels,
    write_mode_labels,
)
from slabwise.store.location import Location, pieces_of

_CHECKSUM_BYTES = _COUNT_BYTES = 4


class UnreadLabels(Sequence[Any]):
    """`Labels`, of which a mode's are read when they are first asked for."""

    def __init__(self, header: Attributes) -> None:
        self.header = header
        self._read: dict[int, np.ndarray] = {}

    @functools.cached_property
    def n_bytes(self) -> int:
        return reading_bytes(self.header)

    def __len__(self) -> int:
        return len(self.header["mode_names"])

    def __repr__(self) -> str:
        return f"<labels, read on demand from {self.header.location}>"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(mode := range(len(self))[index], range):
            return tuple(map(self.__getitem__, mode))
        if mode not in self._read and mode in self.header["labelled_modes"]:
            self._read[mode] = read_mode_labels(self.header, mode)
            self._check_identity()
        return self._read.get(mode)

    def at(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Those of a few rows, from one pass over the mode's files."""
        wanted, places = np.unique(rows, return_inverse=True)
        found, first = [], 0
        for name, length in label_arrays(self.header, mode):
            if len(own := wanted[(wanted >= first) & (wanted < first + length)] - first):
                found.append(self._picked(name, length, own.tolist()))
            first += length
        return np.concatenate(found)[places]

    def copy(self, location: Location, mode: int, mode_name: str) -> None:
        (name, _), *appended = label_arrays(self.header, mode)
        if appended:
            return write_mode_labels(location, f"labels/{mode}", mode_name, self[mode])
        location.stream(f"labels/{mode}/c/0", self._pieces(name))
        document = self.header.location.read(f"{name}/{METADATA}")
        self._check_identity()
        return location.write(f"labels/{mode}/{METADATA}", document)

    def _picked(self, name: str, length: int, rows: list[int]) -> np.ndarray:
        location = self.header.location
        document = read_document(location, f"{name}/{METADATA}") or {}
        is_text = any(codec["name"] == "vlen-utf8" for codec in document.get("codecs", ()))
        size = 0 if is_text else (location.size(f"{name}/c/0") - _CHECKSUM_BYTES) // length
        items = _items_at(pieces := self._pieces(name), rows, size)
        for _ in pieces:  # the checksum comes last
            pass
        chunk = len(rows).to_bytes(_COUNT_BYTES, "little") * is_text + b"".join(items)
        document["shape"] = document["chunk_grid"]["configuration"]["chunk_shape"] = [len(rows)]
        crc = crc_of(chunk).to_bytes(_CHECKSUM_BYTES, "little")
        return decoded(location, name, document, chunk + crc)

    def _pieces(self, name: str) -> Iterator[bytes]:
        crc, last = 0, b""
        for piece in pieces_of(self.header.location, f"{name}/c/0"):
            joined = last + piece
            crc, last = crc_of(joined[:-4], crc), joined[-4:]
            yield piece
        self._check_identity()
        if last != crc.to_bytes(_CHECKSUM_BYTES, "little"):
            raise damaged(self.header.location, f"chunk {name}/c/0 fails its checksum")

    def _check_identity(self) -> None:
        name = label_arrays(self.header, self.header["labelled_modes"][0])[0][0]
        check_id(self.header.location, self.header.get("id"), name)


def _items_at(pieces: Iterator[bytes], rows: list[int], size: int) -> list[bytes]:
    """Of a chunk whose items have this ``size``, or with 0 each begin with their length."""
    items, wanted, rest = [], iter(rows), b""
    row, at, next_row = 0, 0 if size else _COUNT_BYTES, next(wanted)
    for piece in pieces:
        content = rest + piece
        while at + _COUNT_BYTES <= len(content):
            if size:
                skipped = min(next_row - row, (len(content) - at) // size)
                row, at = row + skipped, at + skipped * size
            end = at + (size or _COUNT_BYTES + int.from_bytes(content[at : at + 4], "little"))
            if end > len(content):
                break
            if row == next_row:
                items.append(content[at:end])
                if (next_row := next(wanted, -1)) < 0:
                    return items
            row, at = row + 1, end
        rest, at = content[at:], 0
    return items


def labels_on_demand(header: Attributes) -> Any:
    """A store's labels, which are read now if they are few."""
    unread = UnreadLabels(header)
    return unread if unread.n_bytes > matrices.SMALL_BYTES else read_labels(header)


def labelled_modes(labels: Labels) -> list[int]:
    if isinstance(labels, UnreadLabels):
        return list(labels.header["labelled_modes"])
    return [mode for mode, own in enumerate(labels) if own is not None]


def labels_at(labels: Labels, mode: int, rows: np.ndarray) -> np.ndarray:
    """The labels of a few rows or, for a mode that has none, the rows."""
    if mode not in labelled_modes(labels):
        return rows
    return labels.at(mode, rows) if isinstance(labels, UnreadLabels) else labels[mode][rows]  # type: ignore[index]


def write_any_labels(location: Location, names: Sequence[str], labels: Labels) -> dict[str, Any]:
    """`write_labels`, which copies the files of those that are unread."""
    if not isinstance(labels, UnreadLabels):
        return write_labels(location, names, labels)
    for mode in (modes := labelled_modes(labels)):
        labels.copy(location, mode, names[mode])
    marks = tuple(np.empty(0) if mode in modes else None for mode in range(len(names)))
    return finish_labels(location, names, marks)
