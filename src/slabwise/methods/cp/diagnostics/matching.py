"""Data as a model sees it: modes matched by name, rows by label, and cells in the model's units."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.windows import SourceArray
from slabwise.errors import InputError, note
from slabwise.lookup import compare_labels, labels_text, match_labels, match_modes
from slabwise.methods.preprocessing import as_fitted
from slabwise.readers.inputs import SparseInput
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.opening import Opened, open_input, rearranged, sparse_source
from slabwise.readers.routing import stored_batches
from slabwise.sizes import count_text, shape_text
from slabwise.store import boxes
from slabwise.store.labels import Labels, default_names
from slabwise.store.sources import DenseSource, SparseSource

SIDES = ("the data", "the model")


class ModeList(NamedTuple):
    """The lengths, names and labels of a model's modes."""

    shape: tuple[int, ...]
    mode_names: tuple[str, ...]
    labels: Labels

    @classmethod
    def of(cls, model: Any, factors: Sequence[np.ndarray]) -> "ModeList":
        """A peer's model, or a bare pair, has neither names nor labels."""
        names = getattr(model, "mode_names", default_names(len(factors)))
        return cls(tuple(map(len, factors)), names, getattr(model, "labels", (None,) * len(names)))


def opened_for(model: Any, tensor: Any, session: Session, free: int | None = None) -> Opened:
    """``tensor`` in the user's units. One that lacks the mode ``free`` is a slice of it."""
    if isinstance(tensor, list | tuple) and not any(isinstance(each, str) for each in tensor):
        try:
            tensor = np.array(tensor, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"The data is no array of numbers ({error}). Make it one.") from None
    data = _read_as_ingested(model, tensor, session)
    data = data or open_input(tensor, session, least_order=2 if free is None else 1)
    if free is not None and len(data.shape) == len(model.shape) - 1:
        data = _as_slice(data, free, model.mode_names[free], session)
    ours, theirs = getattr(model, "transform", None), data.transform
    data.check_transform(ours)
    if theirs and not ours and getattr(model, "_store_id", None):
        note(f'The data is after "{theirs}", but the store of the model named no transform.')
    return data.unprocessed() if getattr(model, "preprocessing", None) else data


def _read_as_ingested(model: Any, table: Any, session: Session) -> Opened | None:
    """A table of events, by the columns, buckets and transform of the model's store."""
    from slabwise.readers.formats import read_file, table_source

    options = getattr(model, "_table_options", None)
    if not options or table_source(table) is None:
        return None
    data = open_input(read_file(table, session, **options, inherited=frozenset(options)), session)
    return replace(
        data,
        mode_names=model.mode_names,
        transform=options.get("transform"),
        table_options=options,
    )


def _as_slice(data: Opened, mode: int, name: str, session: Session) -> Opened:
    source, labels = data.source.prepared(), data.labels
    if isinstance(source, SparseSource):
        batches = stored_batches(source, entries_per_batch(len(data.shape), session))
        placed = ((np.insert(coords, mode, 0, axis=1), values) for coords, values in batches)
        shape = (*data.shape[:mode], 1, *data.shape[mode:])
        source = sparse_source(SparseInput(shape, placed, source.dtype), mode, session, False)
    else:
        assert isinstance(source, DenseSource)
        session.require(2 * source.n_cells * source.cell_bytes, "Loading the slice")
        cells = SourceArray(source, source.n_cells)[boxes.whole(data.shape)]
        source = open_input(np.expand_dims(cells, mode), session).source
    names = data.mode_names
    if names == default_names(len(names)) or name in names:
        names = default_names(len(names) + 1)
    else:
        names = (*names[:mode], name, *names[mode:])
    own = (*labels[:mode], None, *labels[mode:])
    return Opened(source, names, lambda: own, transform=data.transform)


def mode_order(modes: Any, data: Opened, free: int | None = None) -> tuple[int, ...]:
    """For each of a model's modes, the data's. Those that labels do not pair have one length."""
    order = tuple(range(len(modes.shape)))
    if len(data.shape) == len(order):
        order, given = match_modes(data.mode_names, modes.mode_names, SIDES), data.labels
        if all(
            mode == free
            or data.shape[theirs] == modes.shape[mode]
            or not (given[theirs] is None or modes.labels[mode] is None)
            for mode, theirs in enumerate(order)
        ):
            return order
    wanted = " × ".join("any" if n == free else f"{m:,}" for n, m in enumerate(modes.shape))
    raise InputError(
        f"The data has the shape {shape_text(data.shape)}, but the model needs {wanted}. "
        "Pass data with the model's modes, in its order or with its names and labels."
    )


def same_rows(modes: Any, data: Opened, session: Session) -> Opened:
    """The data in a model's order. A label on one side only is an error."""
    order, given = mode_order(modes, data), data.labels
    sides = zip(order, modes.labels, modes.mode_names, strict=True)
    rows = [match_labels(given[theirs], ours, name, SIDES) for theirs, ours, name in sides]
    return replace(data, source=rearranged(data.source, order, rows, session))


def shared_rows(model: Any, data: Opened, free: int, session: Session) -> Opened:
    """The data in a model's order, but for the mode ``free``, whose rows and labels stay.

    Labels that the model lacks are skipped. Those that the data lacks are cells that it does not
    list, if it is sparse, and missing cells if it is dense.
    """
    order, given = mode_order(model, data, free), data.labels
    rows: list[np.ndarray | None] = [None] * len(order)
    unknown, lacking, n_kept = [], [], list(data.shape)
    for mode, (theirs, ours) in enumerate(zip(order, model.labels, strict=True)):
        name, labels = model.mode_names[mode], given[theirs]
        if mode == free or ours is None or labels is None:
            continue
        rows[mode], absent, extra = compare_labels(labels, ours, name, SIDES)
        if len(extra) == len(labels):
            raise InputError(
                f'Mode "{name}" has {labels_text(labels)} in the data, but {labels_text(ours)} in '
                "the model, and no label in both. Give the data the model's labels."
            )
        unknown += [_counted(labels[extra], name)] if len(extra) else []
        lacking += [_counted(ours[absent], name)] if len(absent) else []
        n_kept[theirs] -= len(extra)
    source = rearranged(data.source, order, rows, session)
    is_dense = isinstance(source, DenseSource)
    if unknown:
        count = data.source.n_cells - (math.prod(n_kept) if is_dense else source.n_cells)
        what = "cell" + "s" * (count != 1) if is_dense else "entry" if count == 1 else "entries"
        note(f"Skipped {count:,} {what}, as the model does not know {', or '.join(unknown)}.")
    if lacking and is_dense:
        note(f"The data lacks {', and '.join(lacking)}. Those cells count as missing.")
    own = (*model.labels[:free], given[order[free]], *model.labels[free + 1 :])
    return replace(data, source=source, mode_names=model.mode_names, read_labels=lambda: own)


def _counted(labels: np.ndarray, name: str) -> str:
    return f'{count_text(len(labels), "label")} of "{name}" ({labels_text(labels)})'


def model_rows(model: Any, mode: int, labels: np.ndarray | None) -> np.ndarray | None:
    """The model's row for each of the data's ``labels``, or -1. None if positions serve."""
    known = model.labels[mode]
    if known is None or labels is None:
        return None
    rows = compare_labels(known, labels, model.mode_names[mode], SIDES[::-1]).rows
    return None if np.array_equal(rows, np.arange(len(known))) else rows


def in_model_units(model: Any, data: Opened, session: Session, new: int | None = None) -> Opened:
    """Centred and scaled as the model's data was. The slices of ``new`` are not the model's."""
    preprocessing = getattr(model, "preprocessing", None)
    return data if preprocessing is None else as_fitted(data, preprocessing, session, new)
