"""Damaged text, from a fixed seed: each file gives a result or an InputError, and soon."""

import logging
import resource
from collections import Counter

import numpy as np
import psutil

from benchmarks.harness import in_new_process, megabytes, print_table, timed
from slabwise import InputError
from slabwise.engine.workspace import Workspace
from slabwise.readers.formats import read_file

_TABLE = {"modes": ["t", "id"], "value": "v"}
_SAMPLES = {
    "comma.csv": ('Title\nt,id,v\n1,"a,""b""\nc",1.5\n,,\n2.0, "d" ,1e3,\n2,d,NA\n', _TABLE),
    "semicolon.csv": ("t;id;v\n250,5;007;1.234,5\n3;7;−2\n", _TABLE | {"decimal": ","}),
    "spaces.txt": ('# note\nt id v\n1  "a b"\t2\n3 c 4\n', _TABLE),
    "headless.csv": ("1::a::2\n3::b::4\n", {"modes": ["column1", "column2"]}),
    "times.csv": (
        "t,id,v\n2024-01-31T09:30+01:00,a,1\n13/02/2024 10:00,b,2\n1706700000,a,3\n1 Feb 24,a,1\n",
        _TABLE | {"bucket": {"t": "1D"}},
    ),
    "frostt.tns": ("# note\n1 2 3 1.5\n2 1 1 -2e3\n", {}),
    "toolbox.txt": ("sptensor\n3\n2 2 3\n2\n1 2 3 1.5\n2 1 1 2\n", {}),
    "matrix.txt": ("matrix\n2\n2 3\n1 2 3\n4 5 6\n", {}),
    "market.mtx": ("%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1.5\n3 3 2\n", {}),
}
_WORDS = [bytes([byte]) for byte in b'0129a,;:"" \t\n\r.-+e#%/\0\xff'] + [b"9" * 30, "٣".encode()]
_MOST_SECONDS, _MOST_BYTES = 5, 2 * 2**30


def _damaged(text, generator):
    data = bytearray(text.encode())
    for _ in range(generator.integers(1, 4)):
        at, word = generator.integers(len(data) + 1), _WORDS[generator.integers(len(_WORDS))]
        run = 20_000 if generator.random() < 0.03 else generator.integers(3)
        data[at : at + generator.integers(3)] = word * run
    return data


def _outcome(path, options):
    try:
        with Workspace(10**8, 1) as workspace:
            for _ in getattr(read_file(path, workspace, **options), "batches", ()):
                pass
    except InputError:
        return "refused"
    except Exception as error:
        raise AssertionError(f"{path.read_bytes()[:300]} raised {error!r}") from error
    return "read"


def _fuzz(folder, count):
    logging.getLogger("slabwise").setLevel(logging.ERROR)
    generator, rows = np.random.default_rng(0), []
    for name, (text, options) in _SAMPLES.items():
        options = options | ({"drop_missing": True} if "modes" in options else {})
        (path := folder / name).write_text(text, "utf-8")
        assert _outcome(path, options) == "read"
        room = psutil.Process().memory_info().vms + _MOST_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
        outcomes, slowest = Counter(), 0.0
        for _ in range(count):
            path.write_bytes(_damaged(text, generator))
            seconds, outcome = timed(_outcome, path, options)
            assert seconds < _MOST_SECONDS, path.read_bytes()[:300]
            outcomes[outcome], slowest = outcomes[outcome] + 1, max(slowest, seconds)
        rows.append((name, outcomes["read"], outcomes["refused"], slowest))
    return rows


def run(settings):
    _, peak, rows = in_new_process(_fuzz, settings.folder, settings.scaled(10_000))
    header = ["Sample", "Read", "Refused", "Most seconds"]
    print_table(f"Damaged files, with a peak of {megabytes(peak)}", header, rows)
