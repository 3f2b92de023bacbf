"""``CPModel``: the result of a CP fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.checks import check_count, check_mode, check_real
from slabwise.engine.settings import Engine
from slabwise.errors import InputError, warn
from slabwise.methods.cp.doubts import all_doubts, unfounded_cells, unobserved_rows
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.losses.named import expected
from slabwise.methods.cp.printing import model_html, model_text, top_table
from slabwise.methods.cp.storage import MODEL_KIND, write_fields
from slabwise.methods.peers import peer
from slabwise.readers.describing import distinct_names
from slabwise.store.location import PathLike
from slabwise.store.tensor import Tensor
from slabwise.store.writing import new_store


@dataclass(frozen=True, eq=False, kw_only=True)
class CPModel(Fitted):
    """A sum of weighted rank-1 tensors. It unpacks as ``(weights, factors)``.

    Attributes
    ----------
    weights : numpy.ndarray
        One for each component: descending, unless modes are fixed or `update` has moved them.
    factors : list of numpy.ndarray
        For each mode, a (length, rank) matrix with columns of norm 1. A column's largest entry in
        size is positive, except in one mode: the last that may be negative or, rather than turn a
        one-sided column upside down, the most two-sided. A simplex mode has rows of sum 1 instead.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``, over the observed cells. Under a loss other than ``"gaussian"``,
        ``1 - deviance / (that of the best constant)``.
    loss : str
        What the fit minimised.
    deviance : float or None
        Over the observed cells, the sum of ``(x - m)²``; for ``"poisson"`` of
        ``2 (x log(x / m) - x + m)``; for ``"bernoulli"`` of ``-2 log P(x)``; and for ``"huber"``
        of ``r²`` where ``r = |x - m|`` is under ``delta``, and ``2 delta r - delta²`` where not.
    delta : float or None
        For ``"huber"``, the size of residual from which a cell counts as an outlier.
    explained_variance : float or None
        ``1 - ‖X - M‖² / ‖X - mean‖²``. Unlike the fit, it gives no credit for an offset. It is
        None under other losses, whose fit gives none.
    doubts : tuple of str
        What to know before trusting the model. ``print`` shows them.
    history : list of float
        The fit after each sweep.
    n_iter, n_reads : int
        The sweeps, and all the trips over the data.
    converged : bool
        Whether the fit met ``tol``.
    start : str
        How the fit began: what ``init`` named, ``"given"``, or the route that ``"auto"`` took.
    mode_order : tuple of int
        The order in which each sweep updated the modes.
    mode_names : tuple of str
    labels : tuple
        For each mode, an array of its labels, or None.
    non_negative, constraints, fixed_modes, l2, missing
        What `cp` was asked for. ``constraints`` is by mode, and has ``"fixed"`` for fixed modes.
    unobserved : dict
        For each mode that has any, the indices of the rows with no observed cell. They are zero.
    runaways : tuple of int
        The components that lie almost wholly in missing cells, so that no data supports them.
    peak_ratio : float or None
        For data with gaps, the model's largest cell over the largest observed one. Under Huber's
        loss, an observed cell counts only as far as the model fits it.
    other_fits, other_matches : tuple of float
        For each of the other starts, the best first: its fit, and its `factor_match` with this.
    preprocessing
        The ``means`` and ``scales``, by mode, of data that came from `preprocess`, or else None.
    transform : str or None
        That of the store that was fitted. The model's values are after it.
    n_updated : int
        The slices that the last `update` read, if it did not read all. ``fit`` is then theirs.

    Examples
    --------
    >>> model = sw.cp(np.outer([1.0, 2.0], [3.0, 4.0]), 1)
    >>> weights, factors = model
    >>> model.predict([[1, 1]]).round(6)
    array([8.])
    """

    @property
    def doubts(self) -> tuple[str, ...]:
        return all_doubts(self)

    def predict(self, coords: Any) -> np.ndarray:
        """The model's values at some cells, in the data's units from before any `preprocess`.

        ``coords`` is an (n, ndim) array of indices, or a DataFrame of labels with a column named
        for each mode. The values are after the ``transform``, if there is one. Under
        ``"bernoulli"`` they are probabilities.
        """
        from slabwise.methods.cells import cell_positions
        from slabwise.methods.cp.diagnostics.against import Kruskal

        positions = cell_positions(coords, self.shape, self.mode_names, self.labels)
        values = Kruskal(self.weights, self.factors).entries(positions)
        values = expected(self.loss, values)
        return self.preprocessing.at(positions).restored(values) if self.preprocessing else values

    def project(
        self,
        new_slices: Any,
        mode: int | str,
        *,
        as_frame: bool = False,
        engine: Engine | None = None,
    ) -> Any:
        """The loadings of new slices along ``mode``: (n_new, rank), scaled as ``factors[mode]``.

        ``new_slices`` is a tensor, one slice, or a table like that which the model's store was
        ingested from. Its modes are matched by name and its rows by label, and a note counts the
        cells whose labels the model lacks, which are skipped. The model's constraints apply, and
        missing cells are left out. A slice with no other gets NaN.

        With ``as_frame``, it gives a DataFrame by label: ``component_0`` and so on, and the
        columns of `residuals`.
        """
        from slabwise.methods.cp.diagnostics.residuals import project

        return project(self, new_slices, check_mode(mode, self.mode_names), as_frame, engine)

    def residuals(self, tensor: Any, mode: int | str, *, engine: Engine | None = None) -> Any:
        """How far each slice of ``tensor`` along ``mode`` lies from the model, and from the others.

        Returns a DataFrame with a row for each label, and over that slice's observed cells the
        ``residual`` ``‖X - M‖``, the ``norm`` ``‖X‖``, the ``fit`` (NaN where the norm is 0) and
        their count, ``n_observed``. Its ``leverage`` says how far its loadings lie from those of
        the model's n slices, where it averages ``(rank + 1) / n``. An outlier has a large residual
        or a large leverage. Labels are matched as in `project`, and new slices are projected.

        A loss other than ``"gaussian"`` adds each slice's ``deviance``. Under ``"bernoulli"`` the
        residual is its root, and the fit is against the slice's best constant.
        """
        from slabwise.methods.cp.diagnostics.residuals import residuals

        return residuals(self, tensor, check_mode(mode, self.mode_names), engine)

    def impute(
        self,
        tensor: Any,
        out: PathLike | None = None,
        *,
        mode: int | str | None = None,
        overwrite: bool = False,
        engine: Engine | None = None,
    ) -> Tensor:
        """``tensor`` as a dense store, with the model's values in its missing cells.

        The store is at ``out``, or else in scratch space for as long as the result lives. If the
        slices of a ``mode`` are new to the model, name it, and they are projected first.
        """
        from slabwise.methods.cp.diagnostics.imputing import impute

        new = None if mode is None else check_mode(mode, self.mode_names)
        result = impute(self, tensor, new, out, overwrite, engine)
        for message in (*unfounded_cells(self), *unobserved_rows(self)):
            warn(message)
        return result

    def update(
        self,
        tensor: Any,
        *,
        mode: int | str | None = None,
        half_life: float | None = None,
        n_iter_max: int = 3,
        reread: bool = False,
        engine: Engine | None = None,
    ) -> "CPModel":
        """The model of a tensor that has grown, from its new slices alone.

        New labels get rows after the old ones, and all factors move, under the model's constraints.
        Components keep their order and sign.

        Parameters
        ----------
        tensor : tensor
            The store after `append`, whose slices with late events are read too. Any other tensor
            is matched by label, and may then hold the new slices only.
        mode : int or str, optional
            The mode of the new slices, if several have grown. For a store, its slab mode.
        half_life : float, optional
            Forget gradually: a slice counts half once so many have come after it. Under a loss
            other than ``"gaussian"``, the slices that one call reads all count alike.
        n_iter_max : int
            The sweeps over the new slices.
        reread : bool
            Read the old slices too, so that ``fit`` is that of all the data.
        engine : Engine, optional

        Examples
        --------
        >>> x = np.einsum("i,j,k->ijk", [1.0, 2.0], [1.0, 3.0], [1.0, 5.0, 2.0])
        >>> sw.cp(x[:, :, :2], 1).update(x).predict([[1, 1, 2]]).round(6)
        array([12.])
        """
        from slabwise.methods.cp.updating import updated_fields

        grown = None if mode is None else check_mode(mode, self.mode_names)
        if half_life is not None and check_real("half_life", half_life) <= 0:
            raise InputError(f"half_life must be a count of slices above 0, not {half_life!r}.")
        n_iter = check_count("n_iter_max", n_iter_max)
        fields = updated_fields(self, tensor, grown, half_life, n_iter, reread, engine)
        model = replace(self, **fields)
        for message in unfounded_cells(model):
            warn(message)
        return model

    def top(self, n: int = 5) -> Any:
        """For each component and mode, the ``n`` loadings that are largest in size.

        Returns a DataFrame with the columns ``component``, ``mode`` (its name), ``label`` and
        ``loading``. A mode with no labels gives indices, and a component of weight 0 no rows.
        """
        return top_table(self, check_count("n", n))

    def to_frame(self, mode: int | str) -> Any:
        """One mode's factor as a DataFrame, with a row for each label and a column a component."""
        from slabwise.lookup import factor_frame

        mode = check_mode(mode, self.mode_names)
        return factor_frame(self.factors[mode], self.mode_names[mode], self.labels[mode])

    def plot(self) -> Any:
        """A Matplotlib figure with a row for each component and a column for each mode."""
        from slabwise.plots.components import plot_components

        title = f"CP model of rank {self.rank}, fit {self.fit:.4f}"
        factors = [factor * (self.weights > 0) for factor in self.factors]
        return plot_components(self.weights, factors, self.mode_names, self.labels, title)

    def plot_loadings(self, mode: int | str, *, ax: Any = None) -> Any:
        """One mode's columns overlaid, as spectra are. It draws on ``ax``, and gives the figure."""
        from slabwise.plots.overlays import plot_loadings

        mode = check_mode(mode, self.mode_names)
        factor = self.factors[mode] * (self.weights > 0)
        return plot_loadings(self.mode_names[mode], self.labels[mode], factor, ax)

    def plot_scores(
        self,
        mode: int | str,
        *,
        groups: Any = None,
        components: Sequence[int] = (0, 1),
        ax: Any = None,
    ) -> Any:
        """Two components' loadings times their weights, with a point for each slice of ``mode``.

        ``groups`` colours them: a Series or a dict by label, or a value for each row.
        """
        from slabwise.lookup import label_index
        from slabwise.methods.cp.diagnostics.grouping import checked_pair, rows_by_group
        from slabwise.plots.overlays import plot_scores

        mode, pair = check_mode(mode, self.mode_names), checked_pair(components, self.rank)
        scores = (self.factors[mode] * self.weights)[:, pair]
        index = label_index(self.labels[mode], self.shape[mode], self.mode_names[mode])
        return plot_scores(scores, pair, rows_by_group(groups, index), ax)

    def plot_leverage(self, table: Any, *, n: int = 3, ax: Any = None) -> Any:
        """Residual against leverage, from a ``table`` of `residuals`. The top ``n`` are named.

        A dotted line stands at three times the mean leverage of the model's own slices.
        """
        from slabwise.plots.overlays import plot_leverage

        if not {"leverage", "residual"} <= set(getattr(table, "columns", ())):
            raise InputError("table must be a DataFrame from model.residuals(tensor, mode).")
        name = table.index.name
        length = self.shape[self.mode_names.index(name)] if name in self.mode_names else len(table)
        return plot_leverage(table, 3 * (self.rank + 1) / length, check_count("n", n, 0), ax)

    def plot_convergence(self) -> Any:
        """A Matplotlib figure of the fit after each sweep, and of its changes."""
        from slabwise.plots.fits import plot_convergence

        ending = "converged" if self.converged else "not converged"
        return plot_convergence(self.history, f"Rank {self.rank}: fit {self.fit:.6f}, {ending}")

    def to_tensorly(self) -> Any:
        """A copy, as TensorLy's ``CPTensor``."""
        tensorly = peer("tensorly")
        factors = [tensorly.tensor(factor) for factor in self.factors]
        return tensorly.cp_tensor.CPTensor((tensorly.tensor(self.weights), factors))

    def to_pyttb(self) -> Any:
        """A copy, as pyttb's ``ktensor``."""
        return peer("pyttb").ktensor(list(map(np.asarray, self.factors)), self.weights, copy=True)

    def to_dask(self) -> Any:
        """The full tensor that the model stands for, as a lazy Dask array."""
        import dask.array

        ndim = len(self.factors)
        sides = dask.array.core.normalize_chunks("auto", self.shape, dtype=np.float64)
        operands: list[Any] = [dask.array.from_array(self.weights, -1), (ndim,)]
        for mode, factor in enumerate(self.factors):
            operands += [dask.array.from_array(factor, (sides[mode], -1)), (mode, ndim)]
        full = dask.array.blockwise(_full, range(ndim), *operands, dtype=float, concatenate=True)
        full = expected(self.loss, full)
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
        return peer("xarray").Dataset(variables, coords, {"fit": self.fit}).copy(deep=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, MODEL_KIND, overwrite=overwrite) as (location, attributes):
            attributes |= write_fields(location, self)

    def __repr__(self) -> str:
        return model_text(self)

    def _repr_html_(self) -> str:
        return model_html(self)


def _full(weights: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    """One block of the full tensor. The longest mode goes last, to keep the products small."""
    *others, last = np.argsort(list(map(len, factors)), kind="stable")
    block = weights
    for mode in others:
        block = block[..., None, :] * factors[mode]
    return (block @ factors[last].T).transpose(np.argsort([*others, last]))
