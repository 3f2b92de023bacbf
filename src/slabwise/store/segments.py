"""A store that has been appended to: format version 2.

Nothing that is written is changed again. An append writes a *segment*, which holds the new slices
and those that got late events, and an *index*, which says where each slice now lies. It then
replaces the header, which lists them. What the header no longer lists stays for a while, for those
who opened the store before.
"""

import json
import math
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from slabwise.errors import InputError, StoreError
from slabwise.kernels.survey import Survey
from slabwise.store import dense
from slabwise.store.chunks import ChunkedArray, read_array, write_array
from slabwise.store.claims import Claim, claimed
from slabwise.store.header import (
    METADATA,
    SEGMENTS,
    Attributes,
    damaged,
    group_document,
    read_header,
)
from slabwise.store.joined import JoinedDense, JoinedSparse, Runs
from slabwise.store.labels import Labels, label_arrays, write_mode_labels
from slabwise.store.location import Location
from slabwise.store.sources import storage_order
from slabwise.store.sparse import SparseStore

KEPT_SECONDS = 7 * 24 * 3600
LARGE_BYTES = 8 << 20  # a segment with this much in use is read as fast as a longer one
_MERGED_AT_ONCE = 4
_FEW_LABELS = 1 << 12
_NAME = re.compile("[0-9a-f]{16}")
_SEGMENT, _FIRST, _COUNT, LAST_LATE = range(4)  # the columns of the index

Joined = JoinedDense | JoinedSparse


def read_index(header: Attributes) -> np.ndarray:
    """For each slice: its segment, its first row there, its count of rows, and ``LAST_LATE``.

    A row is a slice of a dense segment, and an entry of a sparse one.
    """
    index = read_array(header.location, header["index"], header["id"])
    mode, is_dense = header["slab_mode"], header["kind"] == dense.KIND
    ends = np.array([s["shape"][mode] if is_dense else s["nnz"] for s in header["segments"]])
    if (
        index.shape != (header["shape"][mode], 4)
        or index.min() < 0
        or index[:, _SEGMENT].max() >= len(ends)
        or (index[:, _FIRST] + index[:, _COUNT] > ends[index[:, _SEGMENT]]).any()
    ):
        raise damaged(header.location, "its index does not match its segments")
    return index


def joined_segments(header: Attributes, index: np.ndarray | None = None) -> Joined:
    """The tensor that a store's segments make up. None is opened before it is read."""
    index = read_index(header) if index is None else index
    parts: list[Any] = [_segment(header, segment) for segment in header["segments"]]
    bounds, dtype = np.append(0, np.cumsum(index[:, _COUNT])), np.dtype(header["dtype"])
    runs = Runs.of(index[:, _SEGMENT], index[:, _FIRST], bounds)
    source = (
        JoinedDense(parts, runs, dtype)
        if header["kind"] == dense.KIND
        else JoinedSparse(parts, runs, dtype, header["shape"], bounds)
    )
    source.survey = dense.stored_survey(header)
    return source


def _segment(header: Attributes, segment: dict[str, Any]) -> dense.DenseStore | SparseStore:
    own, shape = Attributes(header.location, header | segment), segment["shape"]

    def array(name: str, shape: Any, chunks: Any, dtype: Any, order: Any = None) -> ChunkedArray:
        path = segment["path"] + name
        return ChunkedArray(header.location, path, shape, chunks, dtype, order, header["id"])

    if header["kind"] == dense.KIND:
        modes = storage_order(len(shape), header["slab_mode"])
        extents = [shape[mode] for mode in modes]
        return dense.DenseStore(own, array("data", extents, own["chunks"], own["dtype"], modes))
    count, chunks, width = own["nnz"], own["chunks"], len(shape) - 1
    coords = array("coords", [count, width], [*chunks, width], np.uint32)
    return SparseStore(own, coords, array("values", [count], chunks, own["dtype"]))


class Written(NamedTuple):
    """The arrays of a segment. ``offsets`` bound the rows of its slices."""

    dtype: np.dtype
    chunks: Sequence[int]
    offsets: np.ndarray
    survey: Survey = Survey()


class Growth:
    """An append under way. ``header`` is the next one, and counts only once it is published."""

    def __init__(self, before: Attributes) -> None:
        self.header = header = Attributes(before.location, json.loads(json.dumps(before)))
        self.before, self.names, length = before, list[str](), before["shape"][before["slab_mode"]]
        if before["format_version"] == 1:
            header |= {"format_version": 2, "members": sorted({*before["members"], SEGMENTS})}
            header |= {"segments": [], "label_arrays": {}, "retired": {}}
            header |= {"earlier_ids": [], "earlier_lengths": []}
            self._index = np.zeros((0, 4), np.int64)
            self._list("", np.arange(length), _first_segment(before))
        else:
            self._index = read_index(before)
        header["earlier_ids"].append(before["id"])
        header["earlier_lengths"].append(length)
        header["id"] = None  # so that its segments can be read before they are published
        header.pop("checksums", None)

    def source(self) -> Joined:
        """The tensor as it is so far."""
        return joined_segments(self.header, self._index)

    def new_place(self) -> Location:
        """Where to write the arrays of the segment that is added next."""
        return self.header.location.child(self._new_path())

    def _new_path(self) -> str:
        self.names.append(uuid.uuid4().hex[:16])
        return f"{SEGMENTS}/{self.names[-1]}"

    def add_segment(self, slices: np.ndarray, written: Written, *, is_news: bool) -> None:
        """``slices`` now lie there. If it ``is_news``, those that were there got late events."""
        header, path = self.header, f"{SEGMENTS}/{self.names[-1]}/"
        header.location.write(path + METADATA, group_document({}))
        self._list(path, slices, written)
        if is_news:
            late = slices[slices < header["earlier_lengths"][-1]]
            self._index[late, LAST_LATE] = len(header["earlier_ids"])

    def _list(self, path: str, slices: np.ndarray, written: Written) -> None:
        header, shape = self.header, list(self.header["shape"])
        length, shape[header["slab_mode"]] = shape[header["slab_mode"]], len(slices)
        self._index = index = np.pad(self._index, [(0, length - len(self._index)), (0, 0)])
        index[slices, _SEGMENT] = len(header["segments"])
        index[slices, _FIRST] = written.offsets[:-1]
        index[slices, _COUNT] = np.diff(written.offsets)
        nnz = math.prod(shape) if header["kind"] == dense.KIND else int(written.offsets[-1])
        header["dtype"] = written.dtype.name
        layout = {"dtype": written.dtype.name, "chunks": list(map(int, written.chunks))}
        header["segments"].append({"path": path, "shape": shape, "nnz": nnz} | layout)

    def add_labels(self, before: Labels, grown: Labels) -> None:
        for mode, (known, labels) in enumerate(zip(before, grown, strict=True)):
            if known is not None and labels is not None:
                self._add_labels(mode, known, labels)

    def _add_labels(self, mode: int, known: np.ndarray, labels: np.ndarray) -> None:
        """``labels`` continue ``known``. Short arrays at the end are written again with the new."""
        header, start = self.header, len(known)
        if labels.dtype.kind != known.dtype.kind:
            arrays, start = [], 0
        elif len(labels) == start:
            return
        else:
            arrays = label_arrays(self.before, mode)
        while arrays and arrays[-1][1] <= max(len(labels) - start, _FEW_LABELS):
            start -= arrays.pop()[1]
        path = self._new_path()
        write_mode_labels(header.location, path, f"labels_{self.names[-1]}", labels[start:])
        header["label_arrays"][str(mode)] = [*arrays, (path, len(labels) - start)]

    def set_totals(self, nnz: int, found: Survey) -> None:
        header = self.header
        header |= dense.tensor_attributes(header["shape"], header["slab_mode"], nnz, found)

    def slices_to_merge(self) -> np.ndarray:
        """The slices of the segments that have become too many, or are mostly out of use.

        A small segment waits until the later small ones are three times its size. So there are
        few, and an entry is copied once for each fourfold growth, until its segment is large.
        """
        header, owners = self.header, self._index[:, _SEGMENT]
        cell_bytes, row_cells = np.dtype(header["dtype"]).itemsize, 1
        if header["kind"] == dense.KIND:
            row_cells = header["nnz"] // len(owners)
        else:
            cell_bytes += 4 * (len(header["shape"]) - 1)
        used = np.bincount(owners, self._index[:, _COUNT] * float(row_cells) + 1) * cell_bytes
        stored = np.array([segment["nnz"] * cell_bytes for segment in header["segments"]])
        numbers = np.flatnonzero(used[1:]) + 1  # the first segment stays
        small = numbers[used[numbers] < LARGE_BYTES]
        later = used[small].sum() - np.cumsum(used[small])
        crowded = small[np.cumsum(later >= (_MERGED_AT_ONCE - 1) * used[small]) > 0]
        wasteful = numbers[stored[numbers] > np.maximum(2 * used[numbers], LARGE_BYTES)]
        return np.flatnonzero(np.isin(owners, [*crowded, *wasteful]))

    def publish(self, claim: Claim) -> None:
        header, location, now = self.header, self.header.location, time.time()
        in_use, numbers = np.unique(np.append(0, self._index[:, _SEGMENT]), return_inverse=True)
        header["segments"] = [header["segments"][number] for number in in_use]
        self._index[:, _SEGMENT], header["index"] = numbers[1:], self._new_path()
        write_array(location, header["index"], self._index)
        listed = _listed(header)
        retired = header["retired"] | dict.fromkeys(sorted(_listed(self.before) - listed), now)
        header["retired"] = {n: int(t) for n, t in retired.items() if now - t < KEPT_SECONDS}
        header["id"] = uuid.uuid4().hex
        if self.before["format_version"] == 1:
            location.write(f"{SEGMENTS}/{METADATA}", group_document({}))
            location.sync()
        for name in listed.intersection(self.names):
            location.child(f"{SEGMENTS}/{name}").sync()
        claim.check()
        location.replace(METADATA, group_document(header))


def _first_segment(header: Attributes) -> Written:
    if header["kind"] == dense.KIND:
        cells = dense.DenseStore(header)
        return Written(cells.dtype, cells.chunks, np.arange(cells.extents[0] + 1))
    entries = SparseStore(header)
    return Written(entries.dtype, [entries.chunk_entries], entries.offsets)


def _listed(header: Attributes) -> set[str]:
    """The names in ``segments`` that a header's tensor is made of."""
    if header["format_version"] == 1:
        return set()
    paths = [header["index"], *(segment["path"] for segment in header["segments"])]
    paths += [path for arrays in header["label_arrays"].values() for path, _ in arrays]
    return {path.split("/")[1] for path in paths if path.startswith(f"{SEGMENTS}/")}


@contextmanager
def growing(location: Location) -> Iterator[Growth]:
    """Be the only writer of a tensor's store. The append is published on leaving."""
    refusal = f"Another process is writing {location}. Wait for it to end, and append again."
    with claimed(location, refusal) as claim:
        growth = Growth(read_header(location))
        try:
            yield growth
            growth.publish(claim)
        finally:
            with suppress(StoreError, InputError):
                _tidy(claim, growth.names)


def _tidy(claim: Claim, own_names: list[str]) -> None:
    """Remove what the header has no use for: also what failed and killed appends left."""
    location, folder = claim.location, claim.location.child(SEGMENTS)
    # Listed first, so that nothing is among them that a later holder of the claim is writing.
    names, drafts = folder.names() or [], location.names() or []
    if not claim.is_held():
        names, drafts = own_names, []
    header = read_header(location)
    for name in set(names) - _listed(header) - set(header.get("retired", ())):
        if _NAME.fullmatch(name):
            folder.child(name).remove()
    for name in drafts:
        if name.startswith(f".{METADATA}."):
            location.child(name).remove()
    if SEGMENTS in drafts and header["format_version"] == 1 and folder.names() in ([], [METADATA]):
        folder.remove()
