"""Delta tables, whose folders keep replaced and deleted rows until they are vacuumed."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from slabwise.errors import InputError, note
from slabwise.readers.files.remote import File, RemoteFile

_LOG = "_delta_log"
_ENTRY = re.compile(r"(\d{20})\.(json|checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet)")
_CURE = "Read it with deltalake.DeltaTable(path).to_pandas(), and pass the DataFrame."


def live_files(files: Sequence[File]) -> list[File]:
    """``files``, without those that the log of their Delta table does not hold as current."""
    logs: dict[tuple[str, ...], set[tuple[str, ...]] | None] = {}
    kept = []
    for file in files:
        whole = file.absolute() if isinstance(file, Path) else file
        root = whole.parent
        while "=" in root.name:
            root = root.parent
        if root.parts not in logs:
            logs[root.parts] = _replay(root)
        live = logs[root.parts]
        if live is None or file.suffix != ".parquet" or whole.parts[len(root.parts) :] in live:
            kept.append(file)
    if not kept:
        raise InputError(f"{root} is a Delta table, and all of these rows are deleted or replaced.")
    if n_dead := len(files) - len(kept):
        note(f"{root}: left out {n_dead:,} file(s) that are not in the Delta table's last version.")
    return kept


def _files_in(folder: File) -> list[Any]:
    if isinstance(folder, RemoteFile):
        return [] if folder.is_web else folder.files()
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _replay(root: File) -> set[tuple[str, ...]] | None:
    """The paths of the current files, or None if ``root`` is no Delta table."""
    if not (entries := _files_in(root / _LOG)):
        return None
    live: dict[str, Any] = {}
    settings = {}
    try:
        for action in _actions(entries, root):
            if added := action.get("add"):
                live[added["path"]] = added.get("deletionVector")
            elif (gone := action.get("remove")) and not live.get(gone["path"]):
                live.pop(gone["path"], None)
            elif gone and live[gone["path"]] == gone.get("deletionVector"):
                del live[gone["path"]]
            elif facts := action.get("metaData"):
                settings = dict(facts.get("configuration") or {})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Cannot read the log of the Delta table {root}. {_CURE}") from error
    is_mapped = settings.get("delta.columnMapping.mode", "none") != "none"
    paths = {tuple(unquote(path).split("/")) for path in live}
    if is_mapped or any(live.values()) or any("=" not in x for path in paths for x in path[:-1]):
        raise InputError(
            f"{root} is a Delta table with deletion vectors, renamed columns or files in other "
            f"folders, so its files alone do not give its rows. {_CURE}"
        )
    there = root.files() if isinstance(root, RemoteFile) else root.rglob("*")
    if lost := paths - {each.parts[len(root.parts) :] for each in there}:
        raise InputError(
            f"The Delta table {root} lacks its file {'/'.join(min(lost))}. Restore it."
        )
    return paths


def _actions(entries: list[File], root: File) -> Iterator[dict[str, Any]]:
    """Those of the last whole checkpoint, and then of each later commit."""
    commits: dict[int, File] = {}
    checkpoints: dict[tuple[int, int], list[File]] = {}
    for file in entries:
        if (match := _ENTRY.fullmatch(file.name)) and file.parts[-2] == _LOG:
            if match[2] == "json":
                commits[int(match[1])] = file
            else:
                checkpoints.setdefault((int(match[1]), int(match[3] or 1)), []).append(file)
    whole = (key for key, parts in checkpoints.items() if len(parts) == key[1])
    start = max(whole, default=(-1, 0))
    versions = range(start[0] + 1, max([*commits, start[0], 0]) + 1)
    if any(version not in commits for version in versions):
        raise InputError(f"The log of the Delta table {root} lacks a version. {_CURE}")
    for file in checkpoints.get(start, ()):
        from pyarrow import parquet

        with file.open("rb") as stream:
            for batch in parquet.ParquetFile(stream).iter_batches(1024, use_threads=False):
                yield from batch.to_pylist()
    for version in versions:
        with commits[version].open("rb") as stream:
            yield from map(json.loads, filter(bytes.strip, stream.read().splitlines()))
