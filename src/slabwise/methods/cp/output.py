"""Where a fitted model's factors end up: at ``out``, in memory, or in scratch space."""

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.cp.model import CPModel
from slabwise.store.header import read_header
from slabwise.store.location import PathLike, locate
from slabwise.store.matrices import StoredMatrix, column_products
from slabwise.store.models import stored_factor
from slabwise.store.unread_labels import UnreadLabels
from slabwise.store.writing import check_writable, overlaps, save_or_rescue


def check_out(out: PathLike | None, overwrite: bool, tensor: Any, checkpoint: Any) -> None:
    """Refuse now what would otherwise be refused after the fit."""
    if out is None:
        return
    if overlaps(out, getattr(tensor, "path", tensor), checkpoint):
        raise InputError(
            f"out={locate(out)} overlaps the input or the checkpoint. Choose another path."
        )
    check_writable(out, overwrite)


def at_hand(model: CPModel, session: Session) -> CPModel:
    """With its factors and labels in memory, if this process and each worker has ample room."""
    room = session.least_budget // 2
    stored = sum(f.nbytes for f in model.factors if isinstance(f, StoredMatrix))
    if 0 < stored <= room:
        model, room = replace(model, factors=list(map(np.asarray, model.factors))), room - stored
    if isinstance(labels := model.labels, UnreadLabels) and labels.n_bytes <= room:
        model = replace(model, labels=tuple(labels))
    return model


def written_to(model: CPModel, out: PathLike, overwrite: bool) -> CPModel:
    """The model, saved, with its large factors read from there on demand."""
    save_or_rescue(model.save, out, overwrite)
    header = read_header(locate(out))
    pairs = enumerate(map(column_products, model.factors))
    factors = [stored_factor(header, mode, gram=gram) for mode, gram in pairs]
    labels: Any = UnreadLabels(header) if isinstance(model.labels, UnreadLabels) else model.labels
    return replace(model, factors=factors, labels=labels)
