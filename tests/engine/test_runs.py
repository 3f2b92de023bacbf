import gc
import io
import sys
import threading
import time
import tracemalloc

import pytest
from dask.callbacks import Callback
from support import planted
from threadpoolctl import threadpool_info, threadpool_limits

import slabwise as sw
from slabwise.engine import progress
from slabwise.engine.passes import Pass
from slabwise.engine.settings import open_session
from slabwise.store.borrowed import ArraySource

X = planted((12, 30, 20), 3, noise=0.1)
GRAPH = sw.Engine(threads=2, slices_per_task=3)
ANY = Pass(list, list.__add__, whole_slices=True, seconds_per_cell=1.0)


def each_task(function, source, engine):
    with (
        open_session(engine) as session,
        session.open(session.plan(source, [ANY], "")) as job,
    ):
        return job.compute(lambda flow: flow.call(list, flow.each(function)))


def blas_threads():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


def test_each_sweep_is_one_graph_of_one_size_and_memory_does_not_grow(tmp_path):
    tensor, sizes, held = sw.save_tensor(X, tmp_path / "x"), [], []

    def record(model):
        if model.n_iter in (10, 50):
            gc.collect()  # Dask leaves a cycle of keys behind when it orders a graph
            held.append(tracemalloc.get_traced_memory()[0])

    sw.cp(tensor, 3, n_iter_max=2, tol=0, engine=GRAPH)  # so that no import is counted
    tracemalloc.start()
    with Callback(start=lambda graph: sizes.append(len(graph))):
        sw.cp(tensor, 3, n_iter_max=50, tol=0, engine=GRAPH, callback=record)
    tracemalloc.stop()
    assert sizes == [sw.plan_cp(tensor, 3, engine=GRAPH).n_tasks] * 50
    assert held[1] - held[0] < 300_000


def test_a_step_that_runs_alone_stays_on_the_caller_s_thread():
    def build(flow):
        readers = flow.each(lambda _: threading.get_ident())
        return flow.call(lambda *ids: (threading.get_ident(), ids), *readers)

    with (
        open_session(sw.Engine(threads=2)) as session,
        session.open(session.plan(ArraySource(X), [ANY], "")) as job,
    ):
        last, readers = job.compute(build)
    assert last == threading.get_ident() not in readers


def test_a_small_job_needs_no_graph():
    with Callback(start=pytest.fail):
        assert sw.cp(X, 3).fit > 0.8


def test_tasks_have_one_blas_thread_and_the_caller_keeps_its_own():
    with threadpool_limits(2):
        own = blas_threads()
        assert each_task(lambda _: blas_threads(), ArraySource(X), GRAPH) == [{1}] * 4
        with pytest.raises(ZeroDivisionError):
            each_task(lambda _: 1 / 0, ArraySource(X), GRAPH)
        assert blas_threads() == own


class Logged(ArraySource):
    """A source that is read a slice at a time, and that signals each read."""

    in_memory, chunks = False, (1, 30, 20)

    def __init__(self):
        super().__init__(X)
        self.reads = threading.Semaphore(0)

    def read(self, spans):
        for slab in super().read(spans):
            self.reads.release()
            yield slab


def test_the_next_slab_is_read_while_one_is_in_use():
    source = Logged()

    def wait_for_two_reads(slabs):
        next(slabs)
        return [source.reads.acquire(timeout=10) for _ in range(2)]

    assert each_task(wait_for_two_reads, source, sw.Engine(threads=1)) == [[True, True]]


def test_when_one_task_fails_the_others_stop_at_their_next_slab():
    started, seen = threading.Event(), []

    def work(slabs):
        for slab in slabs:
            if slab.box[0].start == 0:
                started.wait(10)
                raise KeyboardInterrupt
            started.set()
            seen.append(threading.Event().wait(0.5))

    with pytest.raises(KeyboardInterrupt):
        each_task(work, Logged(), sw.Engine(threads=2))
    assert 1 <= len(seen) < 6


def test_long_work_shows_a_bar_in_a_terminal_and_none_in_a_pipe(monkeypatch):
    def shown(is_terminal, seconds):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "_DELAY_SECONDS", seconds)
        sw.cp(X, 3, n_iter_max=3, tol=0, callback=lambda _: time.sleep(0.11))
        return stream.getvalue()

    assert "sweep 2, fit 0." in shown(True, 0.1)
    assert "sweep" not in shown(True, 100) + shown(False, 0.1)


@pytest.mark.slow
def test_long_work_shows_a_bar_in_jupyter():
    from jupyter_client.manager import run_kernel

    work = (
        "import time; from slabwise.engine.progress import progress_bar\n"
        "with progress_bar(None, 'Waiting', 2) as bar: time.sleep(1.1); bar.advance(1)"
    )
    shown = io.StringIO()
    with run_kernel(kernel_name="python3") as kernel:
        keep = lambda message: shown.write(message["content"].get("text", ""))  # noqa: E731
        kernel.execute_interactive(work, output_hook=keep, timeout=100)
    assert "Waiting:  50%" in shown.getvalue()
