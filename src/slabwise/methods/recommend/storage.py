"""Recommenders as stores. The state of a checkpoint is a whole recommender too."""

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.kernels.rows import aligned
from slabwise.methods.checkpointing import foreign_checkpoint, own_checkpoint
from slabwise.methods.recommend.losses import Biases, RatingLoss, StarScale
from slabwise.methods.recommend.seen import Seen
from slabwise.store import boxes
from slabwise.store.checkpoints import new_state
from slabwise.store.chunks import ChunkedArray
from slabwise.store.header import Attributes, damaged
from slabwise.store.labels import read_labels, write_labels
from slabwise.store.location import Location, PathLike
from slabwise.store.models import (
    read_factor,
    read_history,
    read_member,
    write_factors,
    write_history,
    write_members,
)

KIND = "recommender"
_PLAIN = ("alpha", "l2", "solver")


def write_recommender(model: Any, location: Location) -> dict[str, Any]:
    """Write the arrays, and return the attributes."""
    write_factors(location, [model.user_factors, model.item_factors])
    write_history(location, model.history)
    write_members(location, seen_offsets=model._seen.offsets, seen_items=model._seen.items)
    attributes = write_labels(location, model.mode_names, (model.user_ids, model.item_ids))
    attributes |= {name: getattr(model, name) for name in ("shape", "rank", "n_iter", *_PLAIN)}
    if (biases := model._biases) is not None:  # a reader of version 1 would score without them
        write_members(location, user_biases=biases.users, item_biases=biases.items)
        attributes |= {"format_version": 2, "scale": biases.scale._asdict()}
    return attributes | {"columns": model._columns}


def read_fields(header: Attributes) -> dict[str, Any]:
    """The arguments of `Recommender`. The kernels check no bounds, so they are checked here."""
    offsets, items = (read_member(header, name) for name in ("seen_offsets", "seen_items"))
    (n_users, n_items), (user_ids, item_ids) = header["shape"], read_labels(header)
    if (
        [np.size(np.asarray(ids)) for ids in (user_ids, item_ids)] != [n_users, n_items]
        or (offsets.shape, offsets[0], offsets[-1]) != ((n_users + 1,), 0, len(items))
        or (np.diff(offsets) < 0).any()
    ):
        raise damaged(header.location, "its ids or seen items do not match its shape")
    return {name: header[name] for name in _PLAIN} | {
        "user_factors": read_factor(header, 0),
        "item_factors": read_factor(header, 1),
        "user_ids": user_ids,
        "item_ids": item_ids,
        "history": read_history(header),
        "mode_names": tuple(header["mode_names"]),
        "_columns": tuple(header["columns"]),
        "_seen": Seen(offsets, items),
        "_biases": _read_biases(header),
    }


def _read_biases(header: Attributes) -> Biases | None:
    if "scale" not in header:
        return None
    n_users, n_items = header["shape"]
    sides = read_member(header, "user_biases", n_users), read_member(header, "item_biases", n_items)
    return Biases(StarScale(**header["scale"]), *sides)


class RecommenderCheckpoint:
    """One call's checkpoint. Making it refuses at once one whose settings differ."""

    def __init__(self, path: PathLike, settings: Any, session: Session) -> None:
        self._binding = settings.binding
        self._location, self._saved = own_checkpoint(
            path, KIND, self._binding, settings.n_iter_max, workspace=session
        )
        self._settings = settings
        self._fingerprint: list[int] = []

    def resume(
        self, shape: tuple[int, ...], fingerprint: list[int], loss: RatingLoss
    ) -> tuple[list[np.ndarray], list[float], RatingLoss] | None:
        """The saved factors, padded for the kernels, the history, and the loss with its l2."""
        self._fingerprint = fingerprint
        if (saved := self._saved) is None:
            return None
        if (tuple(saved["shape"]), saved["fingerprint"]) != (shape, fingerprint):
            raise foreign_checkpoint(saved, "for other data")
        factors = [
            aligned((length, self._settings.width), self._settings.dtype) for length in shape
        ]
        biases = _read_biases(saved)
        for mode, factor in enumerate(factors):  # a chunk at a time: the plan has no second copy
            stored = ChunkedArray.open(saved.location, f"factors/{mode}", saved["id"])
            if stored.shape != (len(factor), self._settings.rank):
                raise damaged(saved.location, f"factors/{mode} has the wrong shape")
            for box in boxes.tiles(boxes.whole(stored.shape), stored.chunks):
                factor[box] = stored.read(box)
            loss.prepare(factor, mode, biases and (biases.users, biases.items)[mode])
        return factors, read_history(saved), replace(loss, l2=saved["l2"])

    def write(self, model: Any) -> None:
        with new_state(self._location, KIND) as (location, attributes):
            attributes |= write_recommender(model, location)
            attributes |= {"settings": self._binding, "fingerprint": self._fingerprint}
