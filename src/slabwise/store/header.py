"""A store's ``zarr.json``: what kind it is, in which format version, and that it is whole."""

import json
from typing import Any

from slabwise.errors import InputError, StoreError
from slabwise.store.location import Folder, Location

FORMAT_VERSION = 1
METADATA = "zarr.json"
_OUR_MEMBERS = {"data", "offsets", "coords", "values", "factors", "weights"}


def group_document(attributes: dict[str, Any]) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    return json.dumps(document, indent=2, allow_nan=False).encode()


def header_document(kind: str, store_id: str, attributes: dict[str, Any]) -> bytes:
    marks = {"creator": "slabwise", "kind": kind, "format_version": FORMAT_VERSION, "id": store_id}
    return group_document(marks | attributes)


def damaged(location: Location, fault: str) -> StoreError:
    return StoreError(
        f"The store {location} is damaged: {fault}. Restore it, or remove it and write it again."
    )


class Attributes(dict[str, Any]):
    """A store's attributes. The lack of one is damage."""

    def __init__(self, location: Location, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.location = location

    def __reduce__(self) -> tuple:
        return Attributes, (self.location, dict(self))

    def __missing__(self, name: str) -> Any:
        raise damaged(self.location, f'{METADATA} lacks the attribute "{name}"')


def read_document(location: Location, key: str) -> dict[str, Any] | None:
    content = location.read(key)
    try:
        return None if content is None else dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise damaged(location, f"{key} is not a JSON object ({error})") from error


def find_header(location: Location) -> Attributes | None:
    """The attributes of a finished Slabwise store, or None if there is none at ``location``."""
    attributes = (read_document(location, METADATA) or {}).get("attributes") or {}
    return Attributes(location, attributes) if attributes.get("creator") == "slabwise" else None


def has_id(location: Location, store_id: str | None) -> bool:
    header = find_header(location)
    return header is not None and header.get("id") == store_id


def is_unfinished(location: Location) -> bool:
    """Whether ``location`` has our arrays but not the header, which is written last."""
    names = set(location.names() or ())
    members = names & _OUR_MEMBERS
    if not members or names & {METADATA, ".zgroup", ".zarray"}:
        return False
    return any({"c", "0", METADATA} & set(location.child(name).names() or ()) for name in members)


def read_header(location: Location) -> Attributes:
    """The attributes of the store at ``location``, or an error that says why there are none."""
    header = find_header(location)
    if header is None:
        if is_unfinished(location):
            raise StoreError(
                f"The store {location} is unfinished: it has no {METADATA}, so its write was "
                "cut short. Remove it, and write it again."
            )
        there = location.path.exists() if isinstance(location, Folder) else location.names()
        raise InputError(
            f"{location} is not a Slabwise store. ingest and save_tensor write a tensor's, and a "
            "model's comes from its save method, or from --out."
            if there
            else f"{location} does not exist. Check the path."
        )
    version = header["format_version"]
    if version != FORMAT_VERSION:
        raise StoreError(
            f"The store {location} has format version {version}, and this Slabwise reads "
            f"version {FORMAT_VERSION}. Upgrade Slabwise."
        )
    return header
