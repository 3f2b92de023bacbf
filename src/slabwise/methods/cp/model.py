"""``CPModel``: the result of a CP fit."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_mode
from slabwise.engine.settings import Engine
from slabwise.errors import SlabwiseError
from slabwise.methods.cp.printing import model_html, model_text
from slabwise.readers.describing import distinct_names
from slabwise.readers.preprocessed import Preprocessing, read_preprocessing
from slabwise.store.header import Attributes
from slabwise.store.labels import Labels, read_labels, write_labels
from slabwise.store.location import Location, PathLike
from slabwise.store.models import (
    read_factor,
    read_history,
    read_member,
    write_factors,
    write_group,
    write_history,
    write_members,
)
from slabwise.store.writing import new_store

MODEL_KIND = "cp"
STATE_KIND = "cp-state"
_PREDICT_ROWS = 1 << 16


@dataclass(frozen=True, eq=False, kw_only=True)
class CPModel:
    """A sum of weighted rank-1 tensors. It unpacks as ``(weights, factors)``.

    Attributes
    ----------
    weights : numpy.ndarray
        One for each component, descending.
    factors : list of numpy.ndarray
        For each mode, a (length, rank) matrix with columns of norm 1. A column's largest entry in
        size is positive, except in the last mode that may be negative.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``, over the observed cells.
    history : list of float
        The fit after each sweep.
    n_iter, n_reads : int
        The sweeps, and all the trips over the data.
    converged : bool
        Whether the fit met ``tol``.
    mode_order : tuple of int
        The order in which each sweep updated the modes.
    mode_names : tuple of str
    labels : tuple
        For each mode, an array of its labels, or None.
    non_negative, l2, missing
        What `cp` was asked for. ``non_negative`` lists the modes.
    unobserved : dict
        For each mode that has any, the indices of the rows with no observed cell. They are zero.
    runaways : tuple of int
        The components that lie almost wholly in missing cells, so that no data supports them.
    other_fits, other_matches : tuple of float
        For each of the other starts, the best first: its fit, and its `factor_match` with this.
    preprocessing
        The ``means`` and ``scales``, by mode, of data that came from `preprocess`, or else None.

    Examples
    --------
    >>> model = sw.cp(np.outer([1.0, 2.0], [3.0, 4.0]), 1)
    >>> weights, factors = model
    >>> model.predict([[1, 1]]).round(6)
    array([8.])
    """

    weights: np.ndarray
    factors: list[np.ndarray]
    fit: float
    history: list[float]
    n_iter: int
    converged: bool
    n_reads: int
    mode_order: tuple[int, ...]
    mode_names: tuple[str, ...]
    labels: Labels
    non_negative: tuple[int, ...] = ()
    l2: float = 0.0
    missing: str = "nan"
    unobserved: dict[int, np.ndarray] = field(default_factory=dict)
    runaways: tuple[int, ...] = ()
    other_fits: tuple[float, ...] = ()
    other_matches: tuple[float, ...] = ()
    preprocessing: Preprocessing | None = None

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.factors))

    def __getitem__(self, index: Any) -> Any:
        return (self.weights, self.factors)[index]

    def __len__(self) -> int:
        return 2

    def predict(self, coords: Any) -> np.ndarray:
        """The model's values at some cells, in the data's units from before any `preprocess`.

        ``coords`` is an (n, ndim) array of indices, or a DataFrame of labels with a column named
        for each mode.
        """
        from slabwise.methods.cp.cells import cell_positions

        positions = cell_positions(coords, self.shape, self.mode_names, self.labels)
        values = np.empty(len(positions[0]))
        for start in range(0, len(values), _PREDICT_ROWS):
            rows, terms = slice(start, start + _PREDICT_ROWS), self.weights
            for factor, indices in zip(self.factors, positions, strict=True):
                terms = terms * factor[indices[rows]]
            values[rows] = terms.sum(axis=1)
        return self.preprocessing.at(positions).restored(values) if self.preprocessing else values

    def project(self, new_slices: Any, mode: int | str, *, engine: Engine | None = None) -> Any:
        """The loadings of new slices along ``mode``: (n_new, rank), scaled as ``factors[mode]``.

        ``new_slices`` is a tensor with the model's order, and with its shape in the other modes.
        The model's ``non_negative``, ``l2`` and ``missing`` apply, and NaN cells are left out. It
        takes one read, or three for an array that turns out to hold NaN.
        """
        from slabwise.methods.cp.diagnostics.projection import project

        return project(self, new_slices, check_mode(mode, self.mode_names), engine)

    def residuals(self, tensor: Any, mode: int | str, *, engine: Engine | None = None) -> Any:
        """How far each slice along ``mode`` lies from the model, from one read of ``tensor``.

        Returns a DataFrame with a row for each label, and over that slice's observed cells the
        ``residual`` ``‖X - M‖``, the ``norm`` ``‖X‖``, the ``fit`` (NaN where the norm is 0) and
        their count, ``n_observed``. Outliers have a large residual or a low fit.
        """
        import pandas as pd

        from slabwise.methods.cp.diagnostics.residuals import slice_residuals

        mode = check_mode(mode, self.mode_names)
        return pd.DataFrame(slice_residuals(self, tensor, mode, engine), self._index(mode))

    def top(self, n: int = 5) -> Any:
        """For each component and mode, the ``n`` loadings that are largest in size.

        Returns a DataFrame with the columns ``component``, ``mode`` (its name), ``label`` and
        ``loading``. A mode with no labels gives indices.
        """
        import pandas as pd

        n, rows = check_count("n", n), []
        indexes = list(map(self._index, range(len(self.factors))))
        for component in range(self.rank):
            for name, factor, index in zip(self.mode_names, self.factors, indexes, strict=True):
                best = np.argsort(-np.abs(factor[:, component]), kind="stable")[:n]
                pairs = zip(index[best], factor[best, component], strict=True)
                rows += [(component, name, label, loading) for label, loading in pairs]
        table = pd.DataFrame(rows, columns=["component", "mode", "label", "loading"], dtype=object)
        return table.astype({"component": int, "mode": str, "loading": float})

    def to_frame(self, mode: int | str) -> Any:
        """One mode's factor as a DataFrame, with a row for each label and a column a component."""
        from slabwise.lookup import factor_frame

        mode = check_mode(mode, self.mode_names)
        return factor_frame(self.factors[mode], self.mode_names[mode], self.labels[mode])

    def _index(self, mode: int) -> Any:
        from slabwise.lookup import label_index

        return label_index(self.labels[mode], self.shape[mode], self.mode_names[mode])

    def plot(self) -> Any:
        """A Matplotlib figure with a row for each component and a column for each mode."""
        from slabwise.plots.components import plot_components

        title = f"CP model of rank {self.rank}, fit {self.fit:.4f}"
        return plot_components(self.weights, self.factors, self.mode_names, self.labels, title)

    def plot_convergence(self) -> Any:
        """A Matplotlib figure of the fit after each sweep, and of its changes."""
        from slabwise.plots.fits import plot_convergence

        ending = "converged" if self.converged else "not converged"
        return plot_convergence(self.history, f"Rank {self.rank}: fit {self.fit:.6f}, {ending}")

    def to_tensorly(self) -> Any:
        """A copy, as TensorLy's ``CPTensor``."""
        tensorly = _peer("tensorly")
        factors = [tensorly.tensor(factor) for factor in self.factors]
        return tensorly.cp_tensor.CPTensor((tensorly.tensor(self.weights), factors))

    def to_pyttb(self) -> Any:
        """A copy, as pyttb's ``ktensor``."""
        return _peer("pyttb").ktensor(self.factors, self.weights, copy=True)

    def to_dask(self) -> Any:
        """The full tensor that the model stands for, as a lazy Dask array."""
        import dask.array

        ndim = len(self.factors)
        sides = dask.array.core.normalize_chunks("auto", self.shape, dtype=np.float64)
        operands: list[Any] = [dask.array.from_array(self.weights, -1), (ndim,)]
        for mode, factor in enumerate(self.factors):
            operands += [dask.array.from_array(factor, (sides[mode], -1)), (mode, ndim)]
        full = dask.array.blockwise(_full, range(ndim), *operands, dtype=float, concatenate=True)
        return self.preprocessing.restored(full) if self.preprocessing else full

    def to_xarray(self) -> Any:
        """A copy, as an xarray Dataset with the labels as coordinates.

        It has ``weights`` along ``component``, and for each mode, such as ``day``, the variable
        ``day_factor`` along ``day`` and ``component``.
        """
        names, ndim = self.mode_names, len(self.factors)
        wanted = (*names, *(f"{name}_factor" for name in names), "weights", "component")
        *titles, weights, component = distinct_names(wanted)[ndim:]
        variables = {weights: ((component,), self.weights)} | {
            title: ((name, component), factor)
            for title, name, factor in zip(titles, names, self.factors, strict=True)
        }
        coords = {
            name: own for name, own in zip(names, self.labels, strict=True) if own is not None
        }
        coords[component] = np.arange(self.rank)
        return _peer("xarray").Dataset(variables, coords, {"fit": self.fit}).copy(deep=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, MODEL_KIND, overwrite=overwrite) as (location, attributes):
            write_members(location, weights=self.weights)
            write_history(location, self.history)
            write_factors(location, self.factors)
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= write_unobserved(location, self.unobserved)
            attributes |= self.preprocessing.write(location) if self.preprocessing else {}
            attributes |= {
                name: getattr(self, name) for name in ("shape", "rank", *_SCALARS, *_TUPLES)
            }

    def __repr__(self) -> str:
        return model_text(self)

    def _repr_html_(self) -> str:
        return model_html(self)


_SCALARS = ("fit", "n_iter", "converged", "n_reads", "l2", "missing")
_TUPLES = ("mode_order", "mode_names", "non_negative", "runaways", "other_fits", "other_matches")


def read_model(header: Attributes) -> CPModel:
    small: dict[str, Any] = {name: header[name] for name in _SCALARS if name in header}
    small |= {name: tuple(header[name]) for name in _TUPLES if name in header}
    return CPModel(
        weights=read_member(header, "weights", header["rank"]),
        factors=[read_factor(header, mode) for mode in range(len(header["shape"]))],
        history=read_history(header),
        labels=read_labels(header),
        unobserved=read_unobserved(header),
        preprocessing=read_preprocessing(header),
        **small,
    )


def write_unobserved(location: Location, rows: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """Write the arrays ``unobserved/<mode>``, and return the attribute that goes with them."""
    if rows:
        write_group(location, "unobserved", rows)
    return {"unobserved_modes": list(rows)}


def read_unobserved(header: Attributes) -> dict[int, np.ndarray]:
    return {
        mode: read_member(header, f"unobserved/{mode}")
        for mode in header.get("unobserved_modes", [])
    }


def _full(weights: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    """One block of the full tensor. The longest mode goes last, to keep the products small."""
    *others, last = np.argsort(list(map(len, factors)), kind="stable")
    block = weights
    for mode in others:
        block = block[..., None, :] * factors[mode]
    return (block @ factors[last].T).transpose(np.argsort([*others, last]))


def _peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SlabwiseError(f"This needs {name}. Install it with `pip install {name}`.") from error
