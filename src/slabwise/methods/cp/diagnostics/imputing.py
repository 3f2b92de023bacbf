"""``CPModel.impute``: the data, with the model's values in its missing cells."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.settings import Engine, open_session
from slabwise.engine.windows import SourceArray
from slabwise.errors import InputError
from slabwise.lookup import labels_text
from slabwise.methods.cp.diagnostics import matching
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.diagnostics.projection import projected
from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.losses.named import expected
from slabwise.readers.derived import DensifiedSource, DerivedSource
from slabwise.readers.inputs import DenseInput
from slabwise.readers.opening import Opened, temporary_store
from slabwise.readers.preprocessed import Preprocessing
from slabwise.readers.storing.saving import write_input
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.location import PathLike
from slabwise.store.sources import DenseSlab, DenseSource
from slabwise.store.tensor import Tensor, source_of
from slabwise.store.writing import check_destination

_BLOCK_CELLS = 1 << 16


def impute(
    model: Fitted,
    tensor: Any,
    new: int | None,
    out: PathLike | None,
    overwrite: bool,
    engine: Engine | None,
) -> Tensor:
    """The result has the data's own modes and labels. Slices of the mode ``new`` are projected."""
    target = None if out is None else check_destination(out, overwrite)
    with ExitStack() as kept, open_session(engine) as session:
        data = matching.opened_for(model, tensor, session)
        source = data.source.prepared()
        if not isinstance(source, DenseSource):
            if model.missing != "unlisted":
                raise InputError(
                    "To this model a sparse tensor's absent cells are zeros, so none is missing. "
                    'Fit it with missing="unlisted", or pass dense data with NaN in the gaps.'
                )
            source = DensifiedSource(source, np.nan)
        filled = ImputedSource(source, *_for_data(model, data, new, session), model.loss)
        cells = DenseInput(
            SourceArray(filled, max(session.memory // 256, _BLOCK_CELLS)),
            data.mode_names,
            data.labels,
            source.slab_mode,
        )
        target = target or temporary_store(kept.enter_context(open_session(engine)))
        result = write_input(cells, target, session, overwrite=overwrite)
        weakref.finalize(source_of(result), kept.pop_all().close)
        return result


def _for_data(
    model: Fitted, data: Opened, new: int | None, session: Session
) -> tuple[Kruskal, Preprocessing]:
    """The model and its units, with the data's modes and rows."""
    order, factors = matching.mode_order(model, data, new), list(model.factors)
    units = model.preprocessing or Preprocessing()
    if new is not None:
        slices = matching.shared_rows(model, data, new, session)
        slices = matching.in_model_units(model, slices, session, new)
        factors[new] = projected(model, slices.source, new, session)
        units = slices.preprocessing if model.preprocessing and slices.preprocessing else units
    for mode, name in enumerate(model.mode_names):
        labels = data.labels[order[mode]]
        if mode == new or (rows := matching.model_rows(model, mode, labels)) is None:
            continue
        if labels is not None and (rows < 0).any():
            raise InputError(
                f'Mode "{name}" has {labels_text(labels[rows < 0])} only in the data. New slices '
                f'of one mode can be imputed, with mode="{name}".'
            )
        factors[mode] = factors[mode][rows]
        units = units.within([rows if n == mode else slice(None) for n in range(len(order))])
    back = np.argsort(order).tolist()
    units = units.within([slice(None)] * len(back), back)
    return Kruskal(model.weights, [factors[mode] for mode in back]), units


class ImputedSource(DerivedSource):
    """``inner``, with the cells of ``model`` where it has NaN."""

    def __init__(self, inner: DenseSource, model: Kruskal, units: Preprocessing, loss: str) -> None:
        super().__init__(inner, inner.shape, np.result_type(inner.dtype, np.float32), inner.modes)
        self._model = Kruskal(model.weights, [model.factors[mode] for mode in self.modes])
        self._units, self._loss = units, loss

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        for box, cells in self.inner.read(spans):
            yield DenseSlab(box, self._filled(box, cells.astype(self.dtype, "C")))

    def _filled(self, box: Box, cells: np.ndarray) -> np.ndarray:
        steps: Sequence[int] = boxes.grown([1] * cells.ndim, cells.shape, _BLOCK_CELLS)
        for part in boxes.tiles(boxes.whole(cells.shape), steps):
            if (gaps := np.isnan(cells[part])).any():
                own = boxes.shifted(part, box)
                means = expected(self._loss, self._model.cells(own))
                values = self._units.within(own, self.modes).restored(means)
                np.copyto(cells[part], values, where=gaps)
        return cells
