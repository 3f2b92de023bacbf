import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import sparse
from support import KILLED, assert_same_model, run_forked, unix_only, with_zeros

import slabwise as sw
from slabwise.methods import checkpointing

X = with_zeros((8, 9, 10))


def fit(tensor, n_iter_max, **options):
    return sw.cp(tensor, options.pop("rank", 3), n_iter_max=n_iter_max, tol=0, **options)


@pytest.mark.parametrize(
    "tensor", [X, X.astype(np.float32), sparse.COO(X)], ids=["dense", "float32", "sparse"]
)
def test_a_longer_call_resumes_and_gives_an_unbroken_run_s_bits(tensor, tmp_path):
    path, seen = tmp_path / "checkpoint", []
    fit(tensor, 4, checkpoint=path)
    assert sw.load_model(path).n_iter == 4
    resumed, unbroken = fit(tensor, 9, checkpoint=path, callback=seen.append), fit(tensor, 9)
    assert [model.n_iter for model in seen] == [5, 6, 7, 8, 9]
    assert resumed.history == unbroken.history
    assert_same_model(resumed, unbroken, 0)
    assert_same_model(fit(tensor, 9, checkpoint=path, callback=pytest.fail), unbroken, 0)


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (X[::-1].copy(), {}, "other data"),
        (2 * X, {}, "other data"),
        (X[:5], {}, "other data"),
        (X, {"rank": 2}, "rank=3, not 2"),
        (X, {"random_state": 1}, "random_state=0, not 1"),
        (X, {"init": "svd"}, "init=random, not svd"),
        (X, {"n_iter_max": 1}, "beyond n_iter_max"),
    ],
)
def test_a_checkpoint_of_another_call_is_refused_and_kept(tensor, options, message, tmp_path):
    fit(X, 2, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(sw.InputError, match=message):
        fit(tensor, checkpoint=tmp_path / "checkpoint", **{"n_iter_max": 5} | options)
    assert sw.load_model(tmp_path / "checkpoint").n_iter == 2


def test_a_rewritten_store_is_other_data_and_is_no_checkpoint(tmp_path):
    fit(sw.save_tensor(X, tmp_path / "x"), 2, checkpoint=tmp_path / "checkpoint")
    tensor = sw.save_tensor(-X, tmp_path / "x", overwrite=True)
    with pytest.raises(sw.InputError, match="other data"):
        fit(tensor, 5, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(sw.InputError, match="not a checkpoint"):
        fit(tensor, 5, checkpoint=tmp_path / "x")


def test_checkpoints_take_under_a_twentieth_of_the_time(monkeypatch):
    clock, written = [0.0], []
    monkeypatch.setattr(checkpointing.time, "monotonic", lambda: clock[0])

    def write(state):
        written.append(state)
        clock[0] += 2

    with checkpointing.checkpointed(write) as offer:
        for sweep in range(1000):
            clock[0] += 1
            offer(sweep)
    assert (written[0], written[-1]) == (0, 999)
    assert 0.02 < 2 * len(written) / clock[0] < 0.05


def test_a_kill_during_a_write_resumes_from_the_checkpoint_before(tmp_path):
    tensor, path = sw.save_tensor(X, tmp_path / "x"), tmp_path / "checkpoint"
    fit(tensor, 3, checkpoint=path)
    code = (
        "import os, sys, slabwise as sw\n"
        "def watch(event, args):\n"
        "    if event == 'open' and args[1] == 'w' and f'factors{os.sep}1' in str(args[0]):\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(watch)\n"
        "sw.cp(sys.argv[1], 3, n_iter_max=9, tol=0, checkpoint=sys.argv[2])"
    )
    assert run_forked(code, tensor.path, path).returncode == KILLED
    assert (len(list(path.glob("state-*"))), sw.load_model(path).n_iter) == (2, 3)
    assert_same_model(fit(tensor, 9, checkpoint=path), fit(tensor, 9), 0)
    assert len(os.listdir(path)) == 2


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@unix_only
def test_an_interrupted_command_keeps_its_last_whole_sweep(stop, tmp_path):
    tensor, path = sw.save_tensor(X, tmp_path / "x"), tmp_path / "checkpoint"
    options = f"--rank 3 --tol 0 --n-iter-max 1000000 --slices-per-task 3 --checkpoint {path}"
    code = (  # a shell's background jobs ignore SIGINT, and so would their children
        "import signal, slabwise.cli.main as cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); cli.main()"
    )
    command = [sys.executable, "-c", code, "cp", tensor.path, *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not list(path.glob("state-*")) and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == 1
    saved = sw.load_model(path)
    assert_same_model(saved, fit(tensor, saved.n_iter, engine=sw.Engine(slices_per_task=3)), 0)


def test_an_interrupt_saves_the_latest_sweep(tmp_path):
    def interrupt(model):
        if model.n_iter == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(X, 100, checkpoint=tmp_path / "checkpoint", callback=interrupt)
    assert_same_model(sw.load_model(tmp_path / "checkpoint"), fit(X, 7), 0)


def test_the_models_of_a_callback_and_of_a_checkpoint_read_tables_as_the_result_does(tmp_path):
    rows = [f"u{i},m{j},{(i + 1) * (j + 2)}" for i in range(4) for j in range(3)]
    (table := tmp_path / "t.csv").write_text("\n".join(["user,item,n", *rows]))
    columns = {"modes": ["user", "item"], "value": "n", "transform": "log1p"}
    store, seen = sw.ingest(table, tmp_path / "x", **columns), []
    model = sw.cp(store, 1, checkpoint=tmp_path / "c", callback=seen.append)
    for other in (seen[-1], sw.load_model(tmp_path / "c")):
        assert other.transform == "log1p"
        assert other.project(table, "user") == pytest.approx(model.factors[0], abs=1e-6)
