"""``TuckerModel``: the result of `tucker`."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.sizes import shape_text
from slabwise.store.chunks import read_array, write_array
from slabwise.store.header import METADATA, Attributes, damaged, group_document
from slabwise.store.labels import Labels, read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.writing import new_store

KIND = "tucker"


@dataclass(frozen=True, eq=False, kw_only=True)
class TuckerModel:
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
        from slabwise.methods.lookup import factor_frame

        mode = check_mode(mode, self.mode_names)
        return factor_frame(self.factors[mode], self.mode_names[mode], self.labels[mode])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_array(location, "core", self.core)
            location.write(f"factors/{METADATA}", group_document({}))
            for mode, factor in enumerate(self.factors):
                write_array(location, f"factors/{mode}", factor)
            write_array(location, "history", np.array(self.history))
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= {
                name: getattr(self, name) for name in ("shape", "ranks", "fit", "n_reads")
            }

    def __repr__(self) -> str:
        return (
            f"Tucker model of ranks {shape_text(self.ranks)} for a {shape_text(self.shape)} tensor "
            f"({', '.join(self.mode_names)})\n  fit: {self.fit:.6f} after {self.n_reads} reads"
        )

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def read_tucker(header: Attributes) -> TuckerModel:
    def read(name: str) -> np.ndarray:
        return read_array(header.location, name, header["id"])

    core, shape = read("core"), header["shape"]
    factors = [read(f"factors/{mode}") for mode in range(len(shape))]
    if [factor.shape for factor in factors] != list(zip(shape, core.shape, strict=False)):
        raise damaged(header.location, "its factors do not match its core")
    return TuckerModel(
        core=core,
        factors=factors,
        fit=header["fit"],
        history=read("history").tolist(),
        n_reads=header["n_reads"],
        mode_names=tuple(header["mode_names"]),
        labels=read_labels(header),
    )
