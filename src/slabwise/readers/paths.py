"""From the name that a user gave to the files that it means."""

import glob
import os
from pathlib import Path

from slabwise.errors import InputError
from slabwise.readers.text import COMPRESSIONS

_PARQUET = (".parquet", ".pq", ".parq")


def find_files(name: str | os.PathLike[str]) -> list[Path]:
    """One file, the matches of a pattern, or the Parquet files in a folder, sorted by name."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) and name != "":
        # Spark and Delta keep their own records under names that start with _ or a dot.
        found = [
            each
            for each in path.rglob("*")
            if each.suffix.lower() in _PARQUET
            and not any(part.startswith(("_", ".")) for part in each.relative_to(path).parts)
        ]
        cure = f'is a folder with no Parquet files. Name a file, or a pattern: "{path}/*.csv"'
    elif os.path.isfile(path):
        return [path]
    elif os.path.exists(name):
        found, cure = [], "is a pipe or a device. Save its data to a file first"
    else:
        found = [Path(each) for each in glob.glob(str(path), recursive=True)]
        cure = "does not exist. Check the name, and the folder that you are in"
    if files := sorted(each for each in found if each.is_file()):
        return files
    raise InputError(f"{name} {cure}.")


def suffix(path: Path) -> str:
    """The ending that names the format, in lower case: ``.tns`` for ``X.TNS.gz``."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def first_bytes(path: Path, n: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(n)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def is_parquet(path: Path) -> bool:
    return suffix(path) in _PARQUET or first_bytes(path, 5) == b"PAR1\x15"
