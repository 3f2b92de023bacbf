"""The checkpoints of a CP fit. They hold the raw state, so a resumed fit gives the same bits."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.blocks import BlockMatrix, BlockShelf
from slabwise.engine.session import Session
from slabwise.kernels.rows import padded, padded_width
from slabwise.methods.checkpointing import foreign_checkpoint, own_checkpoint
from slabwise.methods.cp.ending import best_model
from slabwise.methods.cp.factors import Factor, laid_out, with_gram
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.options import FitOptions
from slabwise.methods.cp.starts.base import Start
from slabwise.methods.cp.state import Iterate
from slabwise.methods.cp.storage import STATE_KIND, read_unobserved, write_unobserved
from slabwise.readers.opening import Opened
from slabwise.readers.preprocessed import read_preprocessing
from slabwise.store.checkpoints import new_state
from slabwise.store.chunks import write_array
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels
from slabwise.store.location import Location, PathLike
from slabwise.store.matrices import SMALL_BYTES, read_if_small
from slabwise.store.models import (
    read_history,
    read_member,
    stored_factor,
    write_factors,
    write_group,
    write_history,
)
from slabwise.store.unread_labels import labels_on_demand, write_any_labels

_SAME_DATA = 1e-11  # between fingerprints, in units of the data's norm


class Reached(NamedTuple):
    """Every start's state, the reads that it took to get there, and how it began.

    ``delta`` and ``upright`` are the options that a model of it needs beside the settings.
    """

    states: list[Iterate]
    n_reads: int
    start: str
    delta: float = 0.0
    upright: bool = False


class SweepCheckpoint:
    """One call's checkpoint. Making it refuses at once one whose settings differ."""

    def __init__(
        self,
        path: PathLike,
        data: Opened,
        start: Start,
        settings: dict[str, Any],
        n_iter_max: int,
        session: Session,
    ) -> None:
        settings = settings | start.settings | {"modes in storage": list(data.source.modes)}
        self._data, self._settings = data, dict(settings)
        init = settings.pop("init")
        self._fingerprint: list[float] = []
        same_data = {"shape": list(data.source.shape), "store_id": data.store_id}
        self._location, self._saved = own_checkpoint(
            path, STATE_KIND, settings, n_iter_max, same_data, workspace=session
        )
        if self._saved is not None and not start.resumes(theirs := self._saved["settings"]["init"]):
            raise foreign_checkpoint(self._saved, f"with init={theirs}, not {init}")

    def resume(self, fingerprint: list[float], placed: Callable[[Any], Any]) -> Reached | None:
        """The saved state, if any. ``fingerprint`` is the norm, and what else tells data apart."""
        self._fingerprint = fingerprint
        if self._saved is None:
            return None
        theirs = self._saved["fingerprint"]
        if not np.allclose(theirs, fingerprint, rtol=0, atol=_SAME_DATA * fingerprint[0]):
            raise foreign_checkpoint(self._saved, "for other data")
        return read_reached(self._saved, placed)

    def write(self, reached: Reached) -> None:
        data, modes, first = self._data, self._data.source.modes, reached.states[0]
        with new_state(self._location, STATE_KIND) as (location, attributes):
            pairs = zip(modes, first.unobserved, strict=True)
            attributes |= write_unobserved(location, {m: rows for m, rows in pairs if len(rows)})
            attributes |= write_any_labels(location, data.mode_names, data.read_labels())
            attributes |= data.preprocessing.write(location) if data.preprocessing else {}
            attributes |= {
                "transform": data.transform,
                "table_options": data.table_options,
                "shape": data.source.shape,
                "rank": first.rank,
                "sharded": isinstance(first.factors[0].matrix, BlockMatrix),
                "modes": modes,
                "norm": self._fingerprint[0],
                "starts": [
                    _write_start(location, number, state, modes)
                    for number, state in enumerate(reached.states)
                ],
                "n_iter": max(len(state.history) for state in reached.states),
                **{name: getattr(reached, name) for name in Reached._fields[1:]},
                "settings": self._settings,
                "store_id": data.store_id,
                "fingerprint": self._fingerprint,
            }


def _name(array: str, start: int) -> str:
    return f"{array}-{start}" if start else array


def _write_start(
    location: Location, number: int, state: Iterate, modes: tuple[int, ...]
) -> dict[str, Any]:
    by_mode = [state.factors[axis] for axis in np.argsort(modes)]
    write_factors(location, [f.matrix[:, : state.rank] for f in by_mode], _name("factors", number))
    grams = np.array([factor.gram[: state.rank, : state.rank] for factor in by_mode])
    write_array(location, _name("grams", number), grams)
    write_history(location, list(state.history), _name("history", number))
    if state.previous is not None:
        previous = zip(modes[-len(state.previous) :], state.previous, strict=True)
        write_group(
            location, _name("previous", number), {n: m[:, : state.rank] for n, m in previous}
        )
    if state.foreseen and state.foresees(state.factors):
        write_array(location, _name("foreseen", number), state.foreseen[0].matrix[:, : state.rank])
    names = ("penalty", "streak", "runaways", "restarts", "misfit", "promised")
    small = {name: getattr(state, name) for name in names}
    return small | {"moving": state.previous is not None, "foresees": state.foresees(state.factors)}


def read_reached(header: Attributes, placed: Callable[[Any], Any]) -> Reached:
    """``placed`` brings a stored matrix to where the factors lie."""
    modes, listed = tuple(header["modes"]), read_unobserved(header)
    unobserved = tuple(listed.get(mode, np.empty(0, np.int64)) for mode in modes)

    def matrices(group: str, modes: tuple[int, ...]) -> list[np.ndarray]:
        return [laid_out(m := placed(stored_factor(header, n, group)), m.dtype) for n in modes]

    def state(number: int, start: dict[str, Any]) -> Iterate:
        grams = read_member(header, _name("grams", number))[list(modes)]
        padding = (0, padded_width(header["rank"]) - header["rank"])
        grams = np.pad(grams, [(0, 0), padding, padding])
        moving = modes if start.get("misfit") is not None else modes[1:]
        factors = list(map(Factor, matrices(_name("factors", number), modes), grams))
        foreseen = None
        if start.get("foresees"):
            sums = read_member(header, _name("foreseen", number))
            foreseen = [with_gram(padded(sums, sums.dtype)), *factors[1:]]
        return Iterate(
            factors,
            header["rank"],
            tuple(read_history(header, _name("history", number))),
            start["penalty"],
            unobserved,
            matrices(_name("previous", number), moving) if start["moving"] else None,
            start["streak"],
            tuple(start["runaways"]),
            start["restarts"],
            start.get("misfit"),
            foreseen=foreseen,
            promised=start.get("promised"),
        )

    states = [state(*pair) for pair in enumerate(header["starts"])]
    later = {name: header[name] for name in Reached._field_defaults if name in header}
    return Reached(states, header["n_reads"], header.get("start", ""), **later)


def model_of_state(header: Attributes) -> CPModel:
    """The factors of a sharded fit, or of one too large for this machine, go to scratch space."""
    with Session(threads=1) as session:
        n_bytes = 8 * header["rank"] * sum(header["shape"]) * len(header["starts"])
        if not header.get("sharded") and 4 * n_bytes < session.memory:
            return _model_of(header, np.asarray)
        options, rank = FitOptions.from_settings(header["settings"]), header["rank"]
        uncut = [header["shape"][mode] for mode in options.uncut_modes(len(header["shape"]))]
        shelf = BlockShelf(session, None, rank, max(SMALL_BYTES // (16 * rank), 1), uncut)
        model = _model_of(header, shelf.copy_of)
        return replace(model, factors=list(map(read_if_small, model.factors)))


def _model_of(header: Attributes, placed: Callable[[Any], Any]) -> CPModel:
    states, n_reads, start, delta, upright = read_reached(header, placed)
    options = FitOptions.from_settings(header["settings"])
    return best_model(
        states,
        [False] * len(states),
        replace(options, upright=upright, delta=delta or None),
        tuple(header["modes"]),
        header["norm"],
        start=start,
        n_reads=n_reads,
        mode_names=tuple(header["mode_names"]),
        labels=(labels_on_demand if header.get("sharded") else read_labels)(header),
        preprocessing=read_preprocessing(header),
        transform=header.get("transform"),
        _store_id=header.get("store_id"),
        _table_options=header.get("table_options"),
    )
