"""Runs the readers on their own, and gathers what they give in the plainest way."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from slabwise import InputError
from slabwise.engine.workspace import Workspace
from slabwise.readers.formats import read_file
from slabwise.readers.inputs import DenseInput
from slabwise.readers.objects import read_object


@dataclass
class Result:
    shape: tuple
    dtype: np.dtype
    names: tuple | None
    labels: list | None
    entries: dict | None = None
    array: np.ndarray | None = None

    @property
    def dense(self):
        if self.array is not None:
            return self.array
        array = np.zeros(self.shape)
        for cell, value in self.entries.items():
            array[cell] = value
        return array

    @property
    def by_label(self):
        return {
            tuple(labels[at] for labels, at in zip(self.labels, cell, strict=True)): value
            for cell, value in self.entries.items()
        }


def _listed(labels):
    return (labels.astype("M8[us]") if labels.dtype.kind == "M" else labels).tolist()


def _gather(data):
    labels = data.labels and [each if each is None else _listed(each) for each in data.labels]
    if isinstance(data, DenseInput):
        array = np.array(data.array[(slice(None),) * len(data.array.shape)], subok=True)
        return Result(array.shape, array.dtype, data.mode_names, labels, array=array)
    entries = defaultdict(float)
    for coords, values in data.batches:
        assert coords.dtype.kind in "iu"
        assert ((coords >= 0) & (coords < data.shape)).all()
        for cell, value in zip(coords.tolist(), values.tolist(), strict=True):
            entries[tuple(cell)] += value
    return Result(data.shape, data.dtype, data.mode_names, labels, dict(entries))


def read(file, *, memory=10**9, threads=2, **options):
    with Workspace(memory, threads) as workspace:
        return _gather(read_file(file, workspace, **options))


def convert(obj, *, memory=10**9):
    with Workspace(memory, 1) as workspace:
        return _gather(read_object(obj, workspace))


def refusal(file, **options):
    """The message with which a file is refused."""
    with pytest.raises(InputError) as caught:
        read(file, **options)
    return str(caught.value)


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def mutate(data, generator, alphabet):
    """``data`` with a few bytes changed, dropped, added or repeated."""
    data = bytearray(data)
    for _ in range(generator.integers(1, 4)):
        at, kind = int(generator.integers(len(data) + 1)), generator.integers(5)
        new = alphabet[generator.integers(len(alphabet))]
        if kind == 0:
            del data[at:]
        elif kind == 1:
            data[at:at] = data[at : at + 8]
        else:
            data[at : at + kind - 2] = new
    return bytes(data)


def store_files(tensor):
    """Every byte of a store, but for its id and the checksums of its header."""
    root = Path(tensor.path)
    files = {str(x.relative_to(root)): x.read_bytes() for x in root.rglob("*") if x.is_file()}
    header = json.loads(files.pop("zarr.json"))["attributes"]
    return files | {name: header[name] for name in header.keys() - {"id", "checksums"}}
