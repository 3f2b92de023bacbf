"""``TuckerModel``: the result of `tucker`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_mode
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
from slabwise.views import Summarised

KIND = "tucker"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TuckerModel(Summarised):
    """A small core, times a factor along each mode. It unpacks as ``(core, factors)``.

    Attributes
    ----------
    core : numpy.ndarray
        Of the shape ``ranks``. Along each mode, its slices descend in norm.
    factors : list of numpy.ndarray
        For each mode, a (length, rank) matrix with orthonormal columns. A column's largest entry
        in size is positive.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``.
    history : list of float
        The fit after each read.
    n_reads : int
        The trips over the data.
    mode_names : tuple of str
    labels : tuple
        For each mode, an array of its labels, or None.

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

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.core.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.core, self.factors))

    def __getitem__(self, index: Any) -> Any:
        return (self.core, self.factors)[index]

    def __len__(self) -> int:
        return 2

    def to_frame(self, mode: int | str) -> Any:
        """One mode's factor as a DataFrame, with a row for each label and a column a component."""
        from slabwise.lookup import factor_frame

        mode = check_mode(mode, self.mode_names)
        return factor_frame(self.factors[mode], self.mode_names[mode], self.labels[mode])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_members(location, core=self.core)
            write_factors(location, self.factors)
            write_history(location, self.history)
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= {
                name: getattr(self, name) for name in ("shape", "ranks", "fit", "n_reads")
            }

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = (
            f"Tucker model of ranks {shape_text(self.ranks)} for a {shape_text(self.shape)} tensor "
            f"({', '.join(self.mode_names)})"
        )
        return title, {"fit": f"{self.fit:.6f} after {self.n_reads} reads"}


def read_tucker(header: Attributes) -> TuckerModel:
    sides = enumerate(zip(header["shape"], header["ranks"], strict=True))
    return TuckerModel(
        core=read_member(header, "core", *header["ranks"]),
        factors=[read_member(header, f"factors/{mode}", *shape) for mode, shape in sides],
        fit=header["fit"],
        history=read_history(header),
        n_reads=header["n_reads"],
        mode_names=tuple(header["mode_names"]),
        labels=read_labels(header),
    )
