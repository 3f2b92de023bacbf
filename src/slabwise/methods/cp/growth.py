"""What a tensor holds that a model of its older self has not seen."""

import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.session import Session
from slabwise.errors import InputError, note
from slabwise.lookup import labels_text, match_modes
from slabwise.methods.cp.diagnostics import matching
from slabwise.methods.cp.fitted import Fitted
from slabwise.readers.opening import Opened, rearranged
from slabwise.readers.preprocessed import Preprocessing
from slabwise.store.header import find_header
from slabwise.store.joined import some_slices
from slabwise.store.labels import Labels
from slabwise.store.location import locate
from slabwise.store.tensor import changed_slices, open_tensor


class Arrivals(NamedTuple):
    """The grown model's ``shape`` and ``labels``, and which ``slices`` of ``mode`` are to be read.

    ``data`` holds those alone, in the model's order. ``density`` is the share of cells that the
    whole tensor lists.
    """

    shape: tuple[int, ...]
    labels: Labels
    mode: int
    slices: np.ndarray
    data: Opened
    density: float


def arrivals(
    model: Fitted, tensor: Any, mode: int | None, reread: bool, session: Session
) -> Arrivals | None:
    """Old labels keep their rows, and new ones follow. None if there is nothing to read."""
    if isinstance(tensor, str | os.PathLike) and find_header(locate(tensor)) is not None:
        tensor = open_tensor(tensor)  # once, as it may grow meanwhile
    data = matching.opened_for(model, tensor, session)
    if data.preprocessing is not None:
        raise InputError("The model's data was not preprocessed. Pass the tensor as it is.")
    order, given = match_modes(data.mode_names, model.mode_names, matching.SIDES), data.labels
    united = (
        _united(model, n, given[theirs], data.shape[theirs]) for n, theirs in enumerate(order)
    )
    labels, rows = map(list, zip(*united, strict=True))
    shape, slab_mode = tuple(map(len, rows)), order.index(data.source.slab_mode)
    late = changed_slices(tensor, model._store_id) if data.store_id else None
    if mode is None:
        by_slab = late is not None or (reread and shape == model.shape)
        mode = slab_mode if by_slab else _grown_mode(model, shape, labels, slab_mode, data)
    if reread:
        slices = np.flatnonzero(rows[mode] >= 0)
    else:
        slices = np.arange(model.shape[mode], shape[mode])
        if late is not None and mode == slab_mode:
            slices = np.append(np.flatnonzero(np.isin(rows[mode], late)), slices)
        elif (data.store_id or data.table_options) and (rows[mode][: model.shape[mode]] >= 0).any():
            cure = "reread=True or --reread reads them too"
            if not data.store_id:  # a table's late events are only a part of their slices
                cure = "To count late events, append them, and update from the store"
            note(
                f'The slices of "{model.mode_names[mode]}" that the model has are taken to be '
                f"unchanged, as this data cannot tell. {cure}."
            )
    if not len(slices):
        return None
    source, rows[mode] = data.source, rows[mode][slices]
    density = source.n_cells / math.prod(source.shape)
    if mode == slab_mode and (np.diff(rows[mode]) > 0).all():
        source, rows[mode] = some_slices(source, rows[mode]), np.arange(len(slices))
    data = replace(
        data, source=rearranged(source, order, rows, session), mode_names=model.mode_names
    )
    new = Arrivals(shape, tuple(labels), mode, slices, data, density)
    return new if model.preprocessing is None else _preprocessed(model, new, session)


def _united(
    model: Fitted, mode: int, given: np.ndarray | None, length: int
) -> tuple[np.ndarray | None, np.ndarray]:
    """The labels of both, and for each the data's row, or -1."""
    known, name, n_old = model.labels[mode], model.mode_names[mode], model.shape[mode]
    if known is None or given is None:
        if length < n_old or (known is not None and length > n_old):
            raise InputError(
                f'Mode "{name}" has {length:,} rows in the data and {n_old:,} in the model, and '
                "only labels on both could pair them. Pass the whole grown tensor, with its labels "
                "if the model has any."
            )
        return given if known is None else known, np.arange(length)
    if (places := matching.model_rows(model, mode, given)) is None:
        return known, np.arange(length)
    new = np.flatnonzero(places < 0)
    places[new] = np.arange(n_old, n_old + len(new))
    rows = np.full(n_old + len(new), -1)
    rows[places] = np.arange(length)
    if known.dtype.kind == given.dtype.kind or not len(new):
        return np.concatenate([known, given[new]]) if len(new) else known, rows
    if (rows >= 0).all():
        return given[rows], rows
    raise InputError(
        f'Mode "{name}" has labels such as {labels_text(known)} in the model, but of another kind, '
        f"{labels_text(given[new])}, in the data. Give both one kind."
    )


def _grown_mode(
    model: Fitted, shape: tuple[int, ...], labels: list[Any], slab_mode: int, data: Opened
) -> int:
    """The one mode that is longer, or else the one of times, or else a store's slab mode."""
    grown = [mode for mode, length in enumerate(shape) if length > model.shape[mode]]
    timed = [mode for mode in grown if labels[mode] is not None and labels[mode].dtype.kind == "M"]
    for modes in (grown, timed):
        if len(modes) == 1:
            return modes[0]
    if not grown or (data.store_id and slab_mode in grown):
        return slab_mode
    names = " and ".join(f'"{model.mode_names[mode]}"' for mode in grown)
    raise InputError(f"The modes {names} have all grown. Name that of the new slices with mode=.")


def _preprocessed(model: Fitted, new: Arrivals, session: Session) -> Arrivals:
    """The old means and scales serve. Those that belong to single slices gain the new ones'."""
    for mode, name in enumerate(model.mode_names):
        if mode != new.mode and new.shape[mode] > model.shape[mode]:
            raise InputError(
                f'The model has no means or scales for the new labels of "{name}". Preprocess '
                "the grown tensor, and fit it with cp(init=model)."
            )
    data = matching.in_model_units(model, new.data, session, new.mode)
    old, own = model.preprocessing, data.preprocessing
    assert old is not None
    assert own is not None

    def grown(before: np.ndarray, added: np.ndarray) -> np.ndarray:
        whole = before.take(range(new.shape[new.mode]), new.mode, mode="clip")
        np.moveaxis(whole, new.mode, 0)[new.slices] = np.moveaxis(added, new.mode, 0)
        return whole

    means = {m: a if m == new.mode else grown(a, own.means[m]) for m, a in old.means.items()}
    scales = {m: grown(a, own.scales[m]) if m == new.mode else a for m, a in old.scales.items()}
    units = Preprocessing(means, scales)
    return new._replace(data=replace(data, store_id=new.data.store_id, preprocessing=units))
