"""Stores under two writers at once, killed writers and flipped bits: on a disk and on a mock S3."""

import functools
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import sparse

import slabwise as sw
from benchmarks.harness import print_table
from slabwise.store.location import Folder, Remote, locate

FIXTURES = Path(__file__).parents[1] / "tests/store/fixtures"
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["s3fs", "slabwise.readers.appending.append"])
ENGINE = sw.Engine(threads=1, progress=False)


@contextmanager
def mock_s3():
    """Yields a bucket's URL. Processes that start later find it by their environment."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    before = dict(os.environ)
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir("bucket")
        yield "s3://bucket"
    finally:
        server.kill()
        server.wait()
        os.environ.clear()
        os.environ |= before


_root = functools.cache(locate)  # making a client of S3 takes longer than a race


def _place(path):
    root, _, name = path.rpartition("/")
    return _root(root).child(name)


def _write(path, number):
    sw.save_tensor(np.full((3, 1), number), _place(path), engine=ENGINE)


def _append(path, number):
    sw.append(_place(path), np.full((3, 1), number), engine=ENGINE)


def _racer(number, barrier, pipe):
    for action, path in iter(pipe.recv, None):
        barrier.wait()
        try:
            action(path, number)
        except sw.InputError:
            pipe.send(None)
        else:
            pipe.send(number)


def _races(root, action, count):
    """How many races had a loser, and how many went wrong."""
    barrier, pipes = PROCESSES.Barrier(2), [PROCESSES.Pipe() for _ in range(2)]
    for number, (_, theirs) in enumerate(pipes, 1):
        PROCESSES.Process(target=_racer, args=(number, barrier, theirs), daemon=True).start()
    n_refused = n_wrong = 0
    for _ in range(count):
        path, start = f"{root}/{uuid.uuid4().hex}", [0] * (action is _append)
        if start:
            _write(path, 0)
        for ours, _ in pipes:
            ours.send((action, path))
        winners = list(filter(None, [ours.recv() for ours, _ in pipes]))
        (tensor := sw.open_tensor(_place(path))).verify()
        n_refused += len(winners) == 1
        n_wrong += not winners or sorted(tensor[0]) != start + winners
    for ours, _ in pipes:
        ours.send(None)
    return n_refused, n_wrong


def _append_and_die(path, n_writes):
    counter = itertools.count(1)
    for kind in (Folder, Remote):

        def write(*arguments, write=kind.write):
            write(*arguments)
            if next(counter) == n_writes:
                os.kill(os.getpid(), signal.SIGKILL)

        kind.write = write
    _append(path, 4)


def _kills(root):
    """An append that also merges segments is killed after its first write, its second, ..."""
    path, n_wrong = f"{root}/{uuid.uuid4().hex}", 0
    sw.save_tensor(sparse.COO(np.full((3, 1), 9)), path)
    for number in (1, 2, 3):
        _append(path, number)
    for n_writes in itertools.count(1):
        (process := PROCESSES.Process(target=_append_and_die, args=(path, n_writes))).start()
        process.join()
        (tensor := sw.open_tensor(_place(path))).verify()
        if (row := tensor[0].todense().tolist()) == [9, 1, 2, 3, 4]:
            return n_writes, n_wrong
        n_wrong += row != [9, 1, 2, 3]
        assert process.exitcode == -signal.SIGKILL


def _writers(folder, settings):
    with mock_s3() as bucket:
        for name, root in (("Disk", folder), ("Mock S3", bucket)):
            if not settings.chosen([name.split()[-1].lower()]):
                continue
            for what, action, count in (("Two writers", _write, 200), ("Two appends", _append, 50)):
                count = settings.scaled(count)
                yield name, what, count, *_races(root, action, count)
            n_kills, n_wrong = _kills(root)
            yield name, "An append killed after each write", n_kills, "", n_wrong


def _new_stores(folder):
    """One of each kind, written now."""
    folder.mkdir()
    x, labels = np.arange(24.0).reshape(2, 3, 4), [["a", "b"], [10, 20, 30], None]
    for name, kind in (("dense", np.asarray), ("sparse", sparse.COO)):
        sw.save_tensor(kind(x), folder / name, labels=labels)
        sw.save_tensor(kind(x), folder / f"{name}, appended", labels={2: range(4)})
        for day in (4, 5):
            sw.append(folder / f"{name}, appended", x[..., 0], labels={2: [day]})
    sw.cp(folder / "dense", 1, n_iter_max=2, tol=0, checkpoint=folder / "checkpoint")
    for fixture in sorted(FIXTURES.glob("*/*")):
        if fixture.name not in ("dense", "sparse", "ingested") and "checkpoint" not in fixture.name:
            sw.load_model(fixture).save(folder / f"{fixture.name}, {fixture.parent.name}")
    return sorted(folder.iterdir())


def _everything_in(path):
    if not path.name.startswith(("dense", "sparse")):
        return pickle.dumps(sw.load_model(path))
    tensor = sw.open_tensor(path)
    return pickle.dumps((tensor.to_numpy(), tensor.labels, tensor.mode_names, sw.norm(path)))


def _flips(folder, per_file):
    rng = np.random.default_rng(0)
    for path in _new_stores(folder):
        expected, outcomes = _everything_in(path), [0, 0, 0]
        files = sorted(filter(Path.is_file, path.rglob("*")))
        for file in files:
            whole = file.read_bytes()
            for bit in rng.integers(
                8 * len(whole), size=per_file * (1 + 9 * (file.parent == path))
            ):
                flipped = bytearray(whole)
                flipped[bit // 8] ^= 1 << bit % 8
                file.write_bytes(flipped)
                try:
                    outcomes[1 if _everything_in(path) == expected else 2] += 1
                except sw.SlabwiseError:
                    outcomes[0] += 1
            file.write_bytes(whole)
        yield path.name, len(files), *outcomes


def run(settings):
    (folder := settings.folder / f"integrity-{uuid.uuid4().hex[:8]}").mkdir()
    print_table(
        "Writers in two processes",
        ["Place", "Case", "Trials", "One was refused", "Wrong"],
        _writers(folder, settings),
    )
    if settings.chosen(["flips"]):
        print_table(
            "One flipped bit at a time, in every file",
            ["Store", "Files", "An error", "The same result", "Wrong"],
            _flips(folder / "kinds", settings.scaled(20)),
        )
