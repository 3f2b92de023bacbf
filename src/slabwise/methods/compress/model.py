"""``TuckerModel``: the result of `tucker`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.methods.compress.compressed import CompressedModel
from slabwise.methods.compress.networks import Tucker
from slabwise.methods.compress.unfoldings import read_large
from slabwise.methods.peers import peer
from slabwise.readers.preprocessed import Preprocessing, read_preprocessing
from slabwise.sizes import shape_text
from slabwise.store.header import Attributes
from slabwise.store.labels import Labels, read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import (
    read_history,
    read_member,
    write_factors,
    write_history,
    write_members,
)
from slabwise.store.writing import new_store

KIND = "tucker"
_SCALARS = ("fit", "n_reads", "non_negative", "converged", "transform")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TuckerModel(CompressedModel):
    """A small core, times a factor along each mode. It unpacks as ``(core, factors)``.

    ``model[i, :, 2:9]`` gives a region, by integers and slices, without making the rest. With no
    comma, ``model[0]`` and ``model[1]`` are the core and the factors: slice 0 is ``model[0, ...]``.

    Attributes
    ----------
    core : numpy.ndarray
        Of the shape ``ranks``. If it was too large for the budget, it is mapped from scratch space.
    factors : list of numpy.ndarray
        For each mode, a (length, rank) matrix with orthonormal columns. A column's largest entry
        in size is positive. If ``non_negative``, the columns have unit length, but may overlap.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``.
    history : list of float
        The fit after each read.
    n_reads : int
        The trips over the data.
    non_negative : bool
    converged : bool
        False if a fit with gaps or with ``non_negative`` was still improving when it stopped.
    mode_names : tuple of str
    labels : tuple
        For each mode, an array of its labels, or None.
    transform : str or None
        That of the store that was fitted. The model's values are after it.

    Examples
    --------
    >>> core, (u, v) = sw.tucker(np.outer([1.0, 2.0], [3.0, 4.0]), 1)
    >>> (u @ core @ v.T).round(6)
    array([[3., 4.],
           [6., 8.]])
    """

    core: np.ndarray
    factors: list[np.ndarray]
    fit: float
    history: list[float]
    n_reads: int
    mode_names: tuple[str, ...]
    labels: Labels
    non_negative: bool = False
    converged: bool = True
    preprocessing: Preprocessing | None = None
    transform: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.core.shape

    @property
    def _network(self) -> Tucker:
        return Tucker(self.core, self.factors)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.core, self.factors))

    def __getitem__(self, index: Any) -> Any:
        if _picks_from_pair(index):
            return (self.core, self.factors)[index]
        return super().__getitem__(index)

    def __len__(self) -> int:
        return 2

    def to_frame(self, mode: int | str) -> Any:
        """One mode's factor as a DataFrame, with a row for each label and a column a component."""
        from slabwise.lookup import factor_frame

        mode = check_mode(mode, self.mode_names)
        return factor_frame(self.factors[mode], self.mode_names[mode], self.labels[mode])

    def to_tensorly(self) -> Any:
        """A copy in float64, as TensorLy's ``TuckerTensor``."""
        tensorly = peer("tensorly")
        *factors, core = (tensorly.tensor(np.array(a, float)) for a in self._network.arrays)
        return tensorly.tucker_tensor.TuckerTensor((core, factors))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_members(location, core=self.core)
            write_factors(location, self.factors)
            write_history(location, self.history)
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= self.preprocessing.write(location) if self.preprocessing else {}
            attributes |= {name: getattr(self, name) for name in ("shape", "ranks", *_SCALARS)}

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = (
            f"Tucker model of ranks {shape_text(self.ranks)} for a {shape_text(self.shape)} tensor "
            f"({', '.join(self.mode_names)})"
        )
        facts = self._facts()
        facts["fit"] += "" if self.converged else " (not converged)"
        return title, facts | ({"non-negative": "every array"} if self.non_negative else {})


def _picks_from_pair(index: Any) -> bool:
    if isinstance(index, slice):
        return all(end in (None, -2, -1, 0, 1, 2) for end in (index.start, index.stop))
    return isinstance(index, int | np.integer) and index in (-2, -1, 0, 1)


def read_tucker(header: Attributes) -> TuckerModel:
    sides = enumerate(zip(header["shape"], header["ranks"], strict=True))
    return TuckerModel(
        core=read_large(header, "core", *header["ranks"]),
        factors=[read_member(header, f"factors/{mode}", *shape) for mode, shape in sides],
        history=read_history(header),
        mode_names=tuple(header["mode_names"]),
        labels=read_labels(header),
        preprocessing=read_preprocessing(header),
        **{name: header[name] for name in _SCALARS if name in header},
    )
