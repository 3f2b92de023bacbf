"""A checkpoint: a store whose header points to the latest whole state, itself a store inside it.

Replacing one small file is atomic on a local disk and on an object store alike.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from slabwise.errors import InputError, StoreError
from slabwise.store.claims import Claim, claimed, contents
from slabwise.store.header import (
    METADATA,
    Attributes,
    damaged,
    find_header,
    header_document,
    read_header,
    write_header,
)
from slabwise.store.location import Location, PathLike, locate
from slabwise.store.writing import check_destination

KIND = "checkpoint"
_STATE = "state-"
_LEFTOVERS = (_STATE, f".{_STATE}", f".{METADATA}.")


@contextmanager
def held_checkpoint(path: PathLike) -> Iterator[tuple[Claim, Attributes | None]]:
    """The claim on a checkpoint, and its latest state if it has one. Other stores are refused."""
    location = locate(path)
    _checkpoint_header(location)
    refusal = (
        f"Another fit is using the checkpoint {location}. Wait for it to end, or give each fit a "
        "checkpoint of its own."
    )
    with claimed(location, refusal) as claim:
        header = _checkpoint_header(location)
        yield claim, None if header is None else latest_state(header)


def _checkpoint_header(location: Location) -> Attributes | None:
    names = contents(location)
    if names is not None and all(name.startswith(f".{METADATA}.") for name in names):
        return None
    if find_header(location) is None:
        check_destination(location, overwrite=False)
        return None
    header = read_header(location)
    if header["kind"] != KIND:
        raise InputError(
            f"{location} is a store of kind {header['kind']}, not a checkpoint. "
            "Give the checkpoint a path of its own."
        )
    return header


def latest_state(header: Attributes) -> Attributes | None:
    for name in header["members"]:
        if find_header(location := header.location.child(name)) is None:
            raise damaged(header.location, f"{name} is missing")
        return read_header(location)
    return None


@contextmanager
def new_state(claim: Claim, kind: str) -> Iterator[tuple[Location, dict[str, Any]]]:
    """As ``new_store``, for the next state. The one before is removed once this one is whole."""
    location, name = claim.location, _STATE + uuid.uuid4().hex[:12]
    attributes: dict[str, Any] = {}
    claim.check()
    if find_header(location) is None:
        location.replace(METADATA, header_document(KIND, {"members": []}))
    try:
        yield (state := location.child(name)), attributes
        write_header(state, kind, attributes)
        state.sync()
        claim.check()
        location.replace(METADATA, header_document(KIND, {"members": [name]}))
    finally:
        with suppress(StoreError, InputError):
            needed, is_held = read_header(location)["members"], claim.is_held()
            for other in (location.names() or ()) if is_held else [name]:
                if other.startswith(_LEFTOVERS) and other not in needed:
                    location.child(other).remove()
