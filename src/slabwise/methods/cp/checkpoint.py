"""The checkpoints of a CP fit. They hold the raw state, so a resumed fit gives the same bits."""

from typing import Any

import numpy as np

from slabwise.kernels.rows import padded
from slabwise.methods.checkpointing import check_settings, foreign_checkpoint
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.state import State
from slabwise.methods.cp.storage import STATE_KIND, read_factor, read_history, write_factors
from slabwise.methods.cp.update import Factor
from slabwise.readers.opening import Opened
from slabwise.store.checkpoints import find_checkpoint, new_state
from slabwise.store.chunks import read_array, write_array
from slabwise.store.header import Attributes
from slabwise.store.labels import read_labels, write_labels
from slabwise.store.location import PathLike

_SAME_DATA = 1e-11  # between fingerprints, in units of the data's norm


class Checkpoint:
    """One call's checkpoint. Making it refuses at once one whose settings differ."""

    def __init__(
        self, path: PathLike, data: Opened, settings: dict[str, Any], n_iter_max: int
    ) -> None:
        self._location, self._saved = find_checkpoint(path)
        self._data, self._settings = data, settings | {"modes in storage": list(data.source.modes)}
        self._fingerprint: list[float] = []
        if (saved := self._saved) is None:
            return
        if saved["kind"] != STATE_KIND:
            raise foreign_checkpoint(saved, "by another method")
        if tuple(saved["shape"]) != data.source.shape or saved["store_id"] != data.store_id:
            raise foreign_checkpoint(saved, "for other data")
        check_settings(saved, self._settings)
        if saved["n_iter"] > n_iter_max:
            raise foreign_checkpoint(saved, f"after {saved['n_iter']} sweeps, beyond n_iter_max")

    def resume(self, fingerprint: list[float]) -> State | None:
        """The saved state, if any. ``fingerprint`` tells apart data that has no store's id."""
        self._fingerprint = fingerprint
        if self._saved is None:
            return None
        theirs = self._saved["fingerprint"]
        if not np.allclose(theirs, fingerprint, rtol=0, atol=_SAME_DATA * fingerprint[0]):
            raise foreign_checkpoint(self._saved, "for other data")
        return read_state(self._saved)

    def write(self, state: State) -> None:
        data = self._data
        with new_state(self._location, STATE_KIND) as (location, attributes):
            by_mode = [state.factors[axis] for axis in np.argsort(state.modes)]
            write_factors(location, [factor.matrix[:, : state.rank] for factor in by_mode])
            write_array(location, "grams", np.array([factor.gram for factor in by_mode]))
            write_array(location, "history", np.array(state.history))
            attributes |= write_labels(location, data.mode_names, data.read_labels())
            attributes |= {
                "shape": data.source.shape,
                "rank": state.rank,
                "modes": state.modes,
                "norm": state.norm,
                "n_iter": len(state.history),
                "n_reads": state.n_reads,
                "settings": self._settings,
                "store_id": data.store_id,
                "fingerprint": self._fingerprint,
            }


def read_state(header: Attributes) -> State:
    grams, factors = read_array(header.location, "grams", header["id"]), []
    for mode in header["modes"]:
        matrix = read_factor(header, mode)
        factors.append(Factor(padded(matrix, matrix.dtype), grams[mode]))
    modes, history = tuple(header["modes"]), read_history(header)
    return State(factors, modes, header["rank"], header["norm"], history, header["n_reads"])


def model_of_state(header: Attributes) -> CPModel:
    return read_state(header).model(tuple(header["mode_names"]), read_labels(header), False)
