"""What a Tucker model and a tensor train share: regions, a lazy array, residuals and a plot."""

import math
import uuid
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.lookup import label_index
from slabwise.machine import free_memory
from slabwise.methods.compress.residuals import TensorNetwork, matched, slice_residuals
from slabwise.readers.opening import open_input
from slabwise.readers.preprocessed import Preprocessing
from slabwise.sizes import bytes_text, count_text
from slabwise.store.indexing import parse_key
from slabwise.store.labels import Labels
from slabwise.views import Summarised

_UNCHECKED_CELLS = 1 << 22  # asking for the free memory takes longer than a small region does


class CompressedModel(Summarised):
    """A few arrays that stand for a tensor."""

    fit: float
    n_reads: int
    mode_names: tuple[str, ...]
    labels: Labels
    preprocessing: Preprocessing | None
    transform: str | None

    @property
    def _network(self) -> TensorNetwork:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self._network.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._network.arrays[0].dtype

    @property
    def compression_ratio(self) -> float:
        """The tensor's cells over the numbers that the model stores."""
        return math.prod(self.shape) / sum(array.size for array in self._network.arrays)

    def __getitem__(self, index: Any) -> Any:
        ranges, picked = parse_key(index, self.shape)
        lengths = list(map(len, ranges))
        if not all(lengths):
            return np.empty(lengths, self.dtype)[picked]
        if (count := math.prod(lengths)) > _UNCHECKED_CELLS and 12 * count > free_memory():
            raise InputError(
                f"That region would take {bytes_text(12 * count)} of memory, and there is room for "
                f"{bytes_text(free_memory())}. Ask for a smaller one, or use to_dask()."
            )
        box = [slice(own.start, own[-1] + 1, own.step) for own in ranges]
        cells = self._network.cells(box)
        cells = self.preprocessing.within(box).restored(cells) if self.preprocessing else cells
        return cells.astype(self.dtype, copy=False)[picked]

    def predict(self, coords: Any) -> np.ndarray:
        """The model at some cells: an (n, order) array of indices, or a DataFrame of labels."""
        from slabwise.methods.cells import cell_positions

        indices = cell_positions(coords, self.shape, self.mode_names, self.labels)
        values = self._network.entries(indices) if len(indices[0]) else np.empty(0)
        return self.preprocessing.at(indices).restored(values) if self.preprocessing else values

    def to_dask(self) -> Any:
        """The tensor that the model stands for, as a lazy Dask array."""
        import dask.array

        name, meta = f"slabwise-{uuid.uuid4().hex}", np.empty((0,) * self.ndim, self.dtype)
        return dask.array.from_array(self, "auto", name, asarray=False, fancy=False, meta=meta)

    def residuals(
        self, tensor: Any, mode: int | str, *, missing: str = "nan", engine: Engine | None = None
    ) -> Any:
        """How far each slice along ``mode`` lies from the model, from one read of ``tensor``.

        Returns a DataFrame with a row for each label, and over that slice's observed cells the
        ``residual`` ``‖X - M‖``, the ``norm`` ``‖X‖``, their ratio the ``error``, the ``fit``
        (both NaN where the norm is 0) and their count, ``n_observed``. A slice of small values can
        have a large error though the whole tensor's is small. ``missing`` is as in `tucker`.
        """
        import pandas as pd

        mode = check_mode(mode, self.mode_names)
        with open_session(engine) as session:
            data = open_input(tensor, session)
            data.check_transform(self.transform)
            data = data.unprocessed() if self.preprocessing else data
            source = matched(data, self.shape, self.mode_names, self.labels, session)
            source = self.preprocessing.source(source) if self.preprocessing else source
            columns = slice_residuals(self._network, source, mode, missing, session)
        index = label_index(self.labels[mode], self.shape[mode], self.mode_names[mode])
        return pd.DataFrame(columns, index)

    def plot(self) -> Any:
        """A Matplotlib figure of the error against the size, for this model and cuts of it."""
        from slabwise.plots.fits import plot_compression

        (sizes, dropped), lost = self._network.smaller(), (1 - self.fit) ** 2
        errors = np.sqrt(lost + (1 - lost) * np.maximum(dropped, 0))
        own = (sum(array.size for array in self._network.arrays), 1 - self.fit)
        return plot_compression(sizes, errors, own, math.prod(self.shape), self._summary()[0])

    def _facts(self) -> dict[str, str]:
        size = bytes_text(sum(array.nbytes for array in self._network.arrays))
        steps = [f"values after the transform {self.transform}"] * bool(self.transform)
        steps += [self.preprocessing.text(self.mode_names)] if self.preprocessing else []
        return {
            "fit": f"{self.fit:.6f} after {count_text(self.n_reads, 'read')}",
            "relative error": f"{1 - self.fit:.3g}",
            "compression": f"{self.compression_ratio:,.2f} times, to {size} of {self.dtype}",
        } | ({"data": "; ".join(steps)} if steps else {})
