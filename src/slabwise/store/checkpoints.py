"""A checkpoint: a store whose header points to the latest whole state, itself a store inside it.

Replacing one small file is atomic on a local disk and on an object store alike.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slabwise.errors import InputError
from slabwise.store.header import (
    METADATA,
    Attributes,
    damaged,
    find_header,
    header_document,
    read_header,
)
from slabwise.store.location import Location, PathLike, locate
from slabwise.store.writing import check_destination, new_store

KIND = "checkpoint"
_STATE = "state-"


def find_checkpoint(path: PathLike) -> tuple[Location, Attributes | None]:
    """The checkpoint's location, and its latest state if it has one. Other stores are refused."""
    location = locate(path)
    if find_header(location) is None:
        return check_destination(location, overwrite=False), None
    header = read_header(location)
    if header["kind"] != KIND:
        raise InputError(
            f"{location} is a store of kind {header['kind']}, not a checkpoint. "
            "Give the checkpoint a path of its own."
        )
    return location, latest_state(header)


def latest_state(header: Attributes) -> Attributes | None:
    for name in header["members"]:
        if (state := find_header(header.location.child(name))) is None:
            raise damaged(header.location, f"{name} is missing")
        return state
    return None


@contextmanager
def new_state(location: Location, kind: str) -> Iterator[tuple[Location, dict[str, Any]]]:
    """As ``new_store``, for the next state. The one before is removed once this one is whole."""
    if find_header(location) is None:
        with new_store(location, KIND):
            pass
    name = _STATE + uuid.uuid4().hex[:12]
    with new_store(location.child(name), kind) as draft:
        yield draft
    location.replace(METADATA, header_document(KIND, uuid.uuid4().hex, {"members": [name]}))
    for other in location.names() or ():
        if other != name and other.startswith((_STATE, f".{_STATE}", f".{METADATA}.")):
            location.child(other).remove()
