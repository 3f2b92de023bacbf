"""``Parafac2Model``: the result of `parafac2`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.errors import InputError
from slabwise.lookup import LabelFinder, factor_frame, label_index
from slabwise.methods.compress.unfoldings import read_large
from slabwise.methods.cp.factors import cancelling_pair
from slabwise.methods.peers import peer
from slabwise.readers.preprocessed import Preprocessing, read_preprocessing
from slabwise.sizes import count_text
from slabwise.store.header import Attributes
from slabwise.store.labels import Labels, read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import (
    read_factor,
    read_history,
    read_member,
    write_factors,
    write_history,
    write_members,
)
from slabwise.store.writing import new_store
from slabwise.views import Summarised

KIND = "parafac2"
_SCALARS = ("fit", "converged", "n_reads", "non_negative", "transform")
_PLOTTED_SLICES = 30


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Parafac2Model(Summarised):
    """Slice k is ``B(k) @ np.diag(weights * A[k]) @ C.T``. Every column has unit length.

    Attributes
    ----------
    weights : numpy.ndarray
        Descending.
    A, C : numpy.ndarray
        (slices, rank) and (columns, rank).
    H, projections, offsets : numpy.ndarray
        ``B(k)`` is ``projections[offsets[k]:offsets[k + 1]] @ H``, and those rows have orthonormal
        columns. If ``projections`` was too large for the budget, it is mapped from scratch space.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``, over all slices.
    history : list of float
        The fit after each sweep, as the slices' stand-ins show it.
    converged, non_negative : bool
    n_reads : int
        The trips over the slices themselves.
    mode_names, labels : tuple
        Of the slices, and of the columns.
    preprocessing
        The ``means`` and ``scales`` of data from `preprocess`, by slice, row and column, or None.
    transform : str or None
        That of the store that was fitted. The model's values are after it.

    Examples
    --------
    >>> model = sw.parafac2({"ann": np.ones((2, 3)), "bo": np.ones((4, 3))}, 1)
    >>> model.predict("bo")[0].round(6)
    array([1., 1., 1.])
    """

    weights: np.ndarray
    A: np.ndarray
    C: np.ndarray
    H: np.ndarray
    projections: np.ndarray
    offsets: np.ndarray
    fit: float
    history: list[float]
    converged: bool
    n_reads: int
    non_negative: bool
    mode_names: tuple[str, ...]
    labels: Labels
    preprocessing: Preprocessing | None = None
    transform: str | None = None

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of slices and of columns."""
        return len(self.A), len(self.C)

    @property
    def n_iter(self) -> int:
        return len(self.history)

    @property
    def doubts(self) -> tuple[str, ...]:
        """Reasons not to trust the components."""
        if not (pair := cancelling_pair(self.weights, [self.A, self.H, self.C])):
            return ()
        other = "" if self.non_negative else ", or non_negative"
        return (
            f"Components {pair[0]} and {pair[1]} are degenerate: they nearly cancel (cosine "
            f"{pair[2]:.3f}), so neither means much. Try a lower rank{other}.",
        )

    def B(self, k: Any) -> np.ndarray:
        """A slice's (rows, rank) profiles. ``k`` is its position if it can be, else its label."""
        place = self._place(k)
        return self.projections[self.offsets[place] : self.offsets[place + 1]] @ self.H

    def predict(self, k: Any) -> np.ndarray:
        """The model of slice ``k``, as for `B`, in the units from before any `preprocess`."""
        place = self._place(k)
        cells = self.B(place) * self.weights * self.A[place] @ self.C.T
        if self.preprocessing is None:
            return cells
        box = slice(place, place + 1), slice(len(cells)), slice(None)
        return self.preprocessing.within(box).restored(cells[None])[0]

    def _place(self, k: Any) -> int:
        count, labels = len(self.A), self.labels[0]
        if isinstance(k, int | np.integer) and -count <= k < count:
            return int(k) % count
        if (place := -1 if labels is None else int(LabelFinder(labels).find([k])[0])) < 0:
            others = "" if labels is None else f', or a label such as "{labels[0]}"'
            raise InputError(f"{k!r:.60} is no slice. Give a number from 0 to {count - 1}{others}.")
        return place

    def to_frame(self, mode: int | str) -> Any:
        """A (mode 0) or C (mode 1) as a DataFrame, with a row for each label."""
        mode = check_mode(mode, self.mode_names)
        return factor_frame((self.A, self.C)[mode], self.mode_names[mode], self.labels[mode])

    def profiles(self) -> Any:
        """Every ``B(k)`` as one DataFrame, indexed by slice and row."""
        import pandas as pd

        lengths = np.diff(self.offsets)
        slices = label_index(self.labels[0], len(self.A), self.mode_names[0]).repeat(lengths)
        rows = pd.Index(np.arange(lengths.sum()) - self.offsets[:-1].repeat(lengths), name="row")
        columns = pd.RangeIndex(self.rank, name="component")
        return pd.DataFrame(self.projections @ self.H, [slices, rows], columns)

    def plot(self) -> Any:
        """A Matplotlib figure of each component: A, C, and the profiles of up to 30 slices."""
        from slabwise.plots.components import plot_components

        shown = np.unique(np.linspace(0, len(self.A) - 1, _PLOTTED_SLICES).astype(int))
        title = f"PARAFAC2 of rank {self.rank}, fit {self.fit:.4f}"
        sides = ([self.A, self.C], self.mode_names, self.labels)
        return plot_components(self.weights, *sides, title, profiles=list(map(self.B, shown)))

    def to_tensorly(self) -> Any:
        """A copy, as TensorLy's ``Parafac2Tensor``."""
        tensorly = peer("tensorly")
        factors = list(map(tensorly.tensor, (self.A, self.H, self.C)))
        projections = list(map(tensorly.tensor, np.split(self.projections, self.offsets[1:-1])))
        parts = (tensorly.tensor(self.weights), factors, projections)
        return tensorly.parafac2_tensor.Parafac2Tensor(parts)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            arrays = {
                name: getattr(self, name) for name in ("weights", "H", "projections", "offsets")
            }
            write_members(location, **arrays)
            write_factors(location, [self.A, self.C])
            write_history(location, self.history)
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= self.preprocessing.write(location) if self.preprocessing else {}
            attributes |= {name: getattr(self, name) for name in ("shape", "rank", *_SCALARS)}

    def _summary(self) -> tuple[str, dict[str, str]]:
        rows = " to ".join(f"{n:,}" for n in np.unique(np.sort(np.diff(self.offsets))[[0, -1]]))
        title = (
            f"PARAFAC2 model of rank {self.rank} for {len(self.A):,} slices of {rows} rows and "
            f"{len(self.C):,} columns ({', '.join(self.mode_names)})"
        )
        state = "converged" if self.converged else "not converged"
        facts = {
            "fit": f"{self.fit:.6f} after {count_text(self.n_iter, 'sweep')} ({state})",
            "weights": ", ".join(f"{weight:.5g}" for weight in self.weights),
        }
        facts |= {"non-negative": "A and C"} if self.non_negative else {}
        facts |= {"values": f"after the transform {self.transform}"} if self.transform else {}
        if self.preprocessing:
            facts["data"] = self.preprocessing.text((self.mode_names[0], "row", self.mode_names[1]))
        return title, facts | ({"doubt": " ".join(self.doubts)} if self.doubts else {})


def read_parafac2(header: Attributes) -> Parafac2Model:
    rank, offsets = header["rank"], read_member(header, "offsets", header["shape"][0] + 1)
    return Parafac2Model(
        weights=read_member(header, "weights", rank),
        A=read_factor(header, 0),
        C=read_factor(header, 1),
        H=read_member(header, "H", rank, rank),
        projections=read_large(header, "projections", int(offsets[-1]), rank),
        offsets=offsets,
        history=read_history(header),
        mode_names=tuple(header["mode_names"]),
        labels=read_labels(header),
        preprocessing=read_preprocessing(header, (header["shape"][0], None, header["shape"][1])),
        **{name: header[name] for name in _SCALARS if name in header},
    )
