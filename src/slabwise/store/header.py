"""A store's ``zarr.json``: what kind it is, in which format version, and that it is whole."""

import json
import os
import sys
import uuid
from typing import Any

from slabwise.errors import InputError, StoreError
from slabwise.store.location import Folder, Location

if sys.platform == "win32":  # fastcrc needs a system library that Wine 8 does not have
    from google_crc32c import extend as _extend_crc
else:
    from fastcrc import crc32

    def _extend_crc(crc: int, content: Any) -> int:
        return crc32.iscsi(content, crc)  # which frees the GIL


FORMAT_VERSIONS = (1, 2)
"""A store is written as version 1 unless its attributes say otherwise."""
METADATA = "zarr.json"
SEGMENTS = "segments"
_CHECKSUMS = "checksums"
_OUR_MEMBERS = {"data", "offsets", "coords", "values", "factors", "weights"}


def crc_of(content: Any, crc: int = 0) -> int:
    """The CRC32C of ``bytes`` or a contiguous array, after those whose CRC is ``crc``."""
    return _extend_crc(crc, content)


def _checksums(document: dict[str, Any]) -> dict[str, int]:
    """One for each field and attribute, so that an attribute which a user adds does no harm."""
    fields = document | document["attributes"]
    return {
        name: crc_of(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
        for name, value in fields.items()
        if name not in ("attributes", _CHECKSUMS)
    }


def encode_document(document: dict[str, Any]) -> bytes:
    """A ``zarr.json`` with checksums of its content."""
    plain = json.loads(json.dumps(document, allow_nan=False))  # as a reader will find it
    plain["attributes"][_CHECKSUMS] = _checksums(plain)
    return json.dumps(plain, indent=2).encode()


def group_document(attributes: dict[str, Any]) -> bytes:
    return encode_document({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def header_document(kind: str, attributes: dict[str, Any]) -> bytes:
    marks = {"creator": "slabwise", "kind": kind, "format_version": 1, "id": uuid.uuid4().hex}
    return group_document(marks | attributes)


def write_header(location: Location, kind: str, attributes: dict[str, Any]) -> str:
    """Finish a store whose arrays are written. Returns its id."""
    members = [name for name in location.names() or () if name[0] != "."]
    attributes = attributes | {"id": uuid.uuid4().hex, "members": members}
    location.write(METADATA, header_document(kind, attributes))
    return attributes["id"]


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
    """A ``zarr.json``, checked if it has checksums. Early stores, and others' data, have none."""
    if (content := location.read(key)) is None:
        return None
    try:
        document = dict(json.loads(content))
        attributes = dict(document.get("attributes") or {})
    except (ValueError, TypeError) as error:
        raise damaged(location, f"{key} is not a JSON object ({error})") from error
    stated = attributes.get(_CHECKSUMS)
    is_ours = isinstance(stated, dict) and "zarr_format" in stated
    if is_ours and attributes.get("format_version", 1) in FORMAT_VERSIONS:
        found = _checksums(document)
        if wrong := [name for name, crc in dict(stated or {}).items() if found.get(name) != crc]:
            raise damaged(location, f'its attributes fail their checksum ("{wrong[0]}" in {key})')
    return document


def find_header(location: Location) -> Attributes | None:
    """The attributes of a finished Slabwise store, or None if there is none at ``location``."""
    attributes = (read_document(location, METADATA) or {}).get("attributes") or {}
    return Attributes(location, attributes) if attributes.get("creator") == "slabwise" else None


def has_id(location: Location, store_id: str | None, array: str = "") -> bool:
    """Whether the store is the one that had this id, or has grown from it and keeps ``array``."""
    content = location.read(METADATA) or b""
    segment = array.split("/")[1] if array.startswith(f"{SEGMENTS}/") else ""
    return f'"{store_id}"'.encode() in content and segment.encode() in content


def check_id(location: Location, store_id: str | None, array: str) -> None:
    if store_id and not has_id(location, store_id, array):
        raise StoreError(
            f"The store {location} was replaced or removed after it was opened, or was appended to "
            "over a week ago. Open it again."
        )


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
        there = os.path.exists(location.path) if isinstance(location, Folder) else location.names()
        raise InputError(
            f"{location} is not a Slabwise store. ingest and save_tensor write a tensor's, and a "
            "model's comes from its save method, or from --out."
            if there
            else f"{location} does not exist. Check the path."
        )
    version = header["format_version"]
    if version not in FORMAT_VERSIONS:
        raise StoreError(
            f"The store {location} has format version {version}, and this Slabwise reads "
            f"versions up to {FORMAT_VERSIONS[-1]}. Upgrade Slabwise."
        )
    return header
