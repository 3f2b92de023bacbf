"""A store that has been appended to: format version 2.

Nothing that is written is changed again. An append writes a *segment*, which holds the new slices
and those that got late events, and then replaces the header, which lists the segments. Of several
that hold a slice, the last counts. What the header no longer lists stays for a while, for those who
opened the store before.
"""

import copy
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from slabwise.errors import InputError, StoreError
from slabwise.kernels.survey import Survey
from slabwise.store import dense
from slabwise.store.chunks import read_array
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
from slabwise.store.models import write_members
from slabwise.store.sparse import SparseStore

KEPT_SECONDS = 7 * 24 * 3600
LARGE_BYTES = 8 << 20  # a segment with this much in use is read as fast as a longer one
_MERGED_AT_ONCE = 4
_FEW_LABELS = 1 << 12
_NAME = re.compile("[0-9a-f]{16}")


def _slices_of(header: Attributes, segment: dict[str, Any]) -> np.ndarray:
    length, name = segment["shape"][header["slab_mode"]], f"{segment['path']}slices"
    if not segment["path"]:
        return np.arange(length)
    slices = read_array(header.location, name, header["id"])
    bounds = np.concatenate([[-1], slices.ravel(), [header["shape"][header["slab_mode"]]]])
    if slices.shape != (length,) or (np.diff(bounds) <= 0).any():
        raise damaged(header.location, f"{name} does not match its attributes")
    return slices


def joined_segments(header: Attributes) -> JoinedDense | JoinedSparse:
    """The tensor that a store's segments make up."""
    kind: Any = dense.DenseStore if header["kind"] == dense.KIND else SparseStore
    length, dtype = header["shape"][header["slab_mode"]], np.dtype(header["dtype"])
    parts, owners, places = [], np.full(length, -1, np.int32), np.empty(length, np.int64)
    for number, segment in enumerate(header["segments"]):
        parts.append(kind(Attributes(header.location, header | segment), segment["path"]))
        slices = _slices_of(header, segment)
        owners[slices], places[slices] = number, np.arange(len(slices))
    if owners.min() < 0:
        raise damaged(header.location, f"no segment holds slice {owners.argmin()}")
    runs, shape = Runs.of(owners, places), header["shape"]
    is_dense = header["kind"] == dense.KIND
    source = (
        JoinedDense(parts, runs, dtype) if is_dense else JoinedSparse(parts, runs, dtype, shape)
    )
    source.survey = dense.stored_survey(header)
    return source


def last_late(header: Attributes) -> np.ndarray:
    """For each slice, the number of the last append that gave it late events, or 0."""
    numbers = np.zeros(header["shape"][header["slab_mode"]], np.int64)
    for segment in header.get("segments", ())[1:]:
        own = read_array(header.location, f"{segment['path']}last_late", header["id"])
        numbers[_slices_of(header, segment)] = own
    return numbers


class Growth:
    """An append under way. ``header`` is the next one, and counts only once it is published."""

    def __init__(self, before: Attributes) -> None:
        self.header = header = Attributes(before.location, copy.deepcopy(dict(before)))
        self.before, self.names = before, list[str]()
        if before["format_version"] == 1:
            first = {"path": "", "shape": before["shape"], "nnz": before["nnz"]}
            header |= {"format_version": 2, "segments": [first]}
            header |= {"earlier_ids": [], "earlier_lengths": [], "label_arrays": {}, "retired": {}}
            header["members"] = sorted({*before["members"], SEGMENTS})
        header["earlier_ids"].append(before["id"])
        header["earlier_lengths"].append(before["shape"][before["slab_mode"]])
        header["id"] = None  # so that its segments can be read before they are published
        header.pop("checksums", None)

    def new_place(self) -> Location:
        """Where to write the arrays of the segment that is listed next."""
        return self.header.location.child(self._new_path())

    def _new_path(self) -> str:
        self.names.append(uuid.uuid4().hex[:16])
        return f"{SEGMENTS}/{self.names[-1]}"

    def add_slices(self, slices: np.ndarray, nnz: int, dtype: np.dtype) -> None:
        """List a segment that holds new slices, and perhaps old ones that got late events."""
        header = self.header
        is_late = slices < header["earlier_lengths"][-1]
        header["dtype"] = dtype.name
        self._add(slices, nnz, is_late * len(header["earlier_ids"]))

    def add_merged(self, slices: np.ndarray, nnz: int) -> None:
        """List a segment that holds ``slices`` as they were."""
        self._add(slices, nnz, last_late(self.header)[slices])

    def _add(self, slices: np.ndarray, nnz: int, late: np.ndarray) -> None:
        path = f"{SEGMENTS}/{self.names[-1]}/"
        place = self.header.location.child(path[:-1])
        write_members(place, slices=slices, last_late=late)
        place.write(METADATA, group_document({}))
        shape = list(self.header["shape"])
        shape[self.header["slab_mode"]] = len(slices)
        self.header["segments"].append({"path": path, "shape": shape, "nnz": nnz})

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

    def slices_to_merge(self, source: JoinedDense | JoinedSparse) -> np.ndarray:
        """The slices of the segments that have become too many, or are mostly out of use.

        A small segment waits until the later small ones are three times its size. So there are
        few, and an entry is copied once for each fourfold growth, until its segment is large.
        """
        owners = np.repeat(source.runs.parts, np.diff(source.runs.bounds))
        if isinstance(source, JoinedSparse):
            cells = np.bincount(owners, np.diff(source.offsets))
        else:
            cells = np.bincount(owners) * (source.n_cells // source.extents[0])
        used = (cells + np.bincount(owners)) * source.cell_bytes
        stored = np.array([part.n_cells * source.cell_bytes for part in source.parts])
        numbers = np.flatnonzero(used[1:]) + 1  # the first segment stays
        small = numbers[used[numbers] < LARGE_BYTES]
        later = used[small].sum() - np.cumsum(used[small])
        crowded = small[np.cumsum(later >= (_MERGED_AT_ONCE - 1) * used[small]) > 0]
        wasteful = numbers[stored[numbers] > np.maximum(2 * used[numbers], LARGE_BYTES)]
        return np.flatnonzero(np.isin(owners, [*crowded, *wasteful]))

    def publish(self, claim: Claim) -> None:
        header, location, now = self.header, self.header.location, time.time()
        in_use = {0, *joined_segments(header).runs.parts.tolist()}
        header["segments"] = [s for n, s in enumerate(header["segments"]) if n in in_use]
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


def _listed(header: Attributes) -> set[str]:
    """The names in ``segments`` that a header's tensor is made of."""
    paths = [segment["path"] for segment in header.get("segments", ())]
    paths += [path for arrays in header.get("label_arrays", {}).values() for path, _ in arrays]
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
