"""A tensor that is centred and scaled as it is read, and the record that a model keeps of that."""

import copy
import functools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from slabwise.engine.windows import BoxReader
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey
from slabwise.readers.derived import DerivedSource
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.chunks import CHUNK_BYTES
from slabwise.store.header import Attributes, damaged
from slabwise.store.labels import Labels
from slabwise.store.location import Location
from slabwise.store.models import read_member, write_group
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSource, SparseView
from slabwise.store.tensor import Tensor
from slabwise.views import html_view, text_view

_SURVEY_ENTRIES = 1 << 14


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """A cell ``x`` becomes ``(x - sum of means) / product of scales``.

    Both are by mode, and broadcast against the tensor: ``means[m]`` has length 1 in mode m, and
    ``scales[m]`` in every other mode. A fibre with no observed cell has the mean NaN.
    """

    means: Mapping[int, np.ndarray] = field(default_factory=dict)
    scales: Mapping[int, np.ndarray] = field(default_factory=dict)

    @property
    def n_bytes(self) -> int:
        return sum(each.nbytes for each in (*self.means.values(), *self.scales.values()))

    def text(self, mode_names: Sequence[str]) -> str:
        steps = {"centred across": self.means, "scaled within": self.scales}
        return "; ".join(
            f"{words} {' and '.join(mode_names[mode] for mode in modes)}"
            for words, modes in steps.items()
            if modes
        )

    def source(self, raw: Source) -> Source:
        """``raw`` with its cells centred and scaled."""
        if self.means:
            refuse_sparse(raw)
        if isinstance(raw, SparseSource):
            return ScaledSource(raw, self)
        return CentredSource(raw, self)

    def applied(self, cells: np.ndarray) -> np.ndarray:
        """A preprocessed copy of ``cells``, as float64."""
        cells = cells.astype(np.float64, "C")
        for mean in self.means.values():
            cells -= mean
        for scale in self.scales.values():
            cells /= scale
        return cells

    def restored(self, cells: Any) -> Any:
        """The reverse of ``applied``: ``cells`` in the user's units."""
        for scale in self.scales.values():
            cells = cells * scale
        for mean in self.means.values():
            cells = cells + mean
        return cells

    def within(self, box: Sequence[Any], modes: Sequence[int] | None = None) -> "Preprocessing":
        """For the cells of ``box``, whose axes are ``modes`` if they are in another order."""

        def part(array: np.ndarray) -> np.ndarray:
            array = array if modes is None else array.transpose(modes)
            sides = zip(box, array.shape, strict=True)
            return array[tuple(side if length > 1 else slice(None) for side, length in sides)]

        return self._each(part)

    def transposed(self, modes: Sequence[int]) -> "Preprocessing":
        """For the tensor whose modes are these."""
        groups = self.means, self.scales
        return Preprocessing(
            *({modes.index(m): a.transpose(modes) for m, a in each.items()} for each in groups)
        )

    def at(self, indices: Sequence[np.ndarray]) -> "Preprocessing":
        """For a list of cells, given as a vector of indices for each mode."""

        def picked(array: np.ndarray) -> np.ndarray:
            sides = zip(indices, array.shape, strict=True)
            return array[tuple(own if length > 1 else 0 for own, length in sides)]

        return self._each(picked)

    def _each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Preprocessing":
        groups = self.means, self.scales
        return Preprocessing(*({m: change(a) for m, a in each.items()} for each in groups))

    def shared_along(self, mode: int) -> "Preprocessing":
        """What holds for any slice of ``mode``, a new one too."""
        return Preprocessing(
            {m: each for m, each in self.means.items() if m == mode},
            {m: each for m, each in self.scales.items() if m != mode},
        )

    def write(self, location: Location) -> dict[str, Any]:
        """Write the arrays of a model's store, and return the attributes that go with them.

        It takes format version 2, since a reader that overlooked them would predict wrongly.
        """
        for group, arrays in (("means", self.means), ("scales", self.scales)):
            if arrays:
                write_group(location, group, arrays)
        return {"center": list(self.means), "scale": list(self.scales), "format_version": 2}


def refuse_sparse(raw: Source) -> None:
    if isinstance(raw, SparseSource):
        raise InputError(
            "Centring would fill every cell of this sparse tensor. Only scale it, or pass it as a "
            "dense array, such as tensor.to_numpy()."
        )


def read_preprocessing(
    header: Attributes, shape: Sequence[int | None] | None = None
) -> Preprocessing | None:
    """``shape`` is the tensor's, if that is not the model's. None in it is any length."""
    if "center" not in header:
        return None
    shape = shape or header["shape"]
    means, scales = (
        {mode: read_member(header, f"{group}/{mode}") for mode in header[modes]}
        for group, modes in (("means", "center"), ("scales", "scale"))
    )
    for array in (*means.values(), *scales.values()):
        lengths = zip(array.shape, shape, strict=False)
        if array.ndim != len(shape) or any(n not in (1, full or n) for n, full in lengths):
            raise damaged(header.location, "its means or scales have the wrong shape")
    return Preprocessing(means, scales)


def _float_type(raw: Source) -> np.dtype:
    return np.dtype(np.float32 if raw.dtype.kind == "f" and raw.dtype.itemsize == 4 else np.float64)


class CentredSource(DerivedSource):
    """Dense cells, centred and scaled. Every slab is a new array, even of data in memory."""

    def __init__(self, raw: Source, preprocessing: Preprocessing) -> None:
        super().__init__(raw, raw.shape, _float_type(raw), raw.modes)
        self._preprocessing = preprocessing
        self.in_memory, self.private = False, raw.private or raw.in_memory
        self.read_copies += (not raw.in_memory) + 2 * (self.dtype == np.float32)
        self.held_bytes += preprocessing.n_bytes
        self.contiguous = True

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        for box, cells in self.inner.read(spans):
            cells = self._preprocessing.within(box, self.modes).applied(cells)
            cells = cells.astype(self.dtype, copy=False)
            yield DenseSlab(box, cells)
            del cells


class ScaledSource(SparseView):
    """Sparse entries, scaled."""

    def __init__(self, raw: SparseSource, preprocessing: Preprocessing) -> None:
        super().__init__(raw, _float_type(raw))
        self._scales = preprocessing.scales
        self.in_memory, self.private = False, raw.private or raw.in_memory
        self.read_copies += 3
        self.held_bytes += preprocessing.n_bytes

    @functools.cached_property
    def survey(self) -> Survey:  # type: ignore[override]
        """Every sparse source has one. This one's takes a read."""
        parts = BoxReader(self, _SURVEY_ENTRIES).parts(boxes.whole(self.extents))
        norms = (float(np.linalg.norm(part.values.astype(np.float64))) for part in parts)
        return Survey(functools.reduce(math.hypot, norms, 0.0))

    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        runs = list(runs)
        for run, (coords, values) in zip(runs, self.inner.read_entries(runs), strict=True):
            values = values.astype(np.float64)
            for mode, scale in self._scales.items():
                if axis := self.modes.index(mode):
                    indices = coords[:, axis - 1]
                else:
                    indices = self.offsets.searchsorted(np.arange(run.start, run.stop), "right") - 1
                values /= scale.ravel()[indices]
            yield coords, values.astype(self.dtype, copy=False)


class PreprocessedTensor(Tensor):
    """What `preprocess` returns. It has no store of its own: ``raw`` is read at each use."""

    def __init__(
        self, raw: Source, preprocessing: Preprocessing, facts: dict[str, Any], labels: Labels
    ) -> None:
        """``facts`` are the attributes that a store would have, such as ``mode_names``."""
        self._raw, self._preprocessing, self.labels = raw, preprocessing, labels
        self._header: Any = facts | {"id": uuid.uuid4().hex}
        self._whole = preprocessing.source(raw)
        self._source = source = cast(Any, copy.copy(self._whole))
        if isinstance(raw, DenseSource) and raw.chunks is None:  # for indexing, and for Dask
            grain = raw.grain or [1] * len(raw.shape)
            source.chunks = boxes.grown(grain, raw.extents, CHUNK_BYTES // 8)

    @property
    def path(self) -> str:
        raise InputError("A preprocessed tensor has no store. Write one with save_tensor.")

    def verify(self) -> None:
        getattr(self._raw, "verify", self._source.check_identity)()

    def __reduce__(self) -> tuple:
        return PreprocessedTensor, (self._raw, self._preprocessing, self._header, self.labels)

    def _facts(self) -> dict[str, str]:
        names = self.mode_names
        return {"modes": ", ".join(names), "read": self._preprocessing.text(names)}

    def __repr__(self) -> str:
        return text_view(self._title(), self._facts())

    def _repr_html_(self) -> str:
        return html_view(self._title(), self._facts())


def parts_of(tensor: PreprocessedTensor) -> tuple[Source, Preprocessing, Any]:
    """The source for a method to read, what it does to the cells, and how its table was read."""
    return tensor._whole, tensor._preprocessing, tensor._header.get("table_options")
