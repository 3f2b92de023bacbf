"""A crew of a cluster's workers. What they hand one another lies in shared scratch space."""

import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
from dask.task_spec import DataNode, Task, TaskRef

from slabwise.engine.cluster import LOST, Cluster
from slabwise.engine.crew import Crew
from slabwise.engine.threads import one_blas_thread
from slabwise.engine.workspace import Workspace
from slabwise.errors import SlabwiseError, held_notes, note
from slabwise.store.location import Location
from slabwise.store.sharing import Mark, SharedShelf, marked, shared_draft

_FILE_BYTES = 32 << 20
_PATIENCE_SECONDS = 30  # for tasks to stop, after an error


class _TaskWorkspace(Workspace):
    def __init__(self, memory: int, mark: Mark) -> None:
        super().__init__(memory, 1, progress=False)
        self.shared = SharedShelf(mark, min(_FILE_BYTES, memory // 16))

    def shelf(self, room: int = 0) -> Any:
        return self.shared

    def check_wanted(self) -> None:
        self.shared.check()


class _TaskOutcome(NamedTuple):
    value: Any
    notes: list[str]
    error: SlabwiseError | None


def _run_task(memory: int, mark: Mark, function: bytes, item: bytes) -> bytes:
    """Arguments come pickled, so that the task may change them, and Dask never looks inside."""
    value = error = None
    with held_notes() as notes, one_blas_thread():
        try:
            with _TaskWorkspace(memory, mark) as workspace:
                workspace.check_wanted()
                value = pickle.loads(function)(workspace, pickle.loads(item))
                workspace.shared.flush()
        except SlabwiseError as raised:
            error = raised
    return pickle.dumps(_TaskOutcome(value, notes, error))


class ClusterCrew(Crew):
    """``workspace`` has the budget of one task. ``own`` is the caller's, and ``scratch`` shared."""

    is_remote = True

    def __init__(
        self, cluster: Cluster, own: Workspace, memory: int | None, scratch: Location
    ) -> None:
        capacity = cluster.capacity(memory)
        super().__init__(Workspace(capacity.memory // capacity.threads, 1, progress=False))
        self.memory, self._threads = capacity.memory, capacity.threads
        self._cluster, self._own, self._scratch = cluster, own, scratch
        self._noted: set[str] = set()

    def takes(self, location: Location, files: Sequence[Any] = ()) -> bool:
        """Whether the workers can work from ``files`` into ``location``. A note says if not."""
        if location.private:
            return False
        with marked(location) as mark:
            unseen = self._cluster.unseen([*files, mark])
        if unseen:
            note(
                f"The worker {unseen[0]} cannot see {unseen[1]}, so this process does its work. "
                "Put the files, the store and Engine(scratch=...) where workers see them."
            )
        return not unseen

    def n_tasks(self, work: int, least: int, most: int) -> int:
        """Whole rounds of the threads that there are now, and two at least, to even them out."""
        width = self._threads * max(len(self._cluster.running()), 1)
        return max(min(work // least, width * max(-(-work // (most * width)), 2)), 1)

    @contextmanager
    def writing(self, draft: Location, members: Iterable[str]) -> Iterator[tuple[Crew, Location]]:
        if not self.takes(draft):
            yield Crew(self._own), draft
            return
        with shared_draft(draft, members) as shared:
            yield self, shared

    def map(
        self, function: Callable, items: Sequence[Any], title: str
    ) -> Generator[Any, None, None]:
        futures: dict[int, Any] = {}
        try:
            with marked(self._scratch) as mark, self._own.progress(title, len(items)) as bar:
                sent = cloudpickle.dumps(function), list(map(cloudpickle.dumps, items))
                submit = partial(self._submit, title, mark, *sent)
                for number in bar.counted(range(len(items))):
                    found = self._cluster.retrying(partial(self._result, number, futures, submit))
                    value, notes, error = pickle.loads(found)
                    for text in notes:
                        if text not in self._noted:
                            note(text)
                            self._noted.add(text)
                    if error is not None:
                        raise error
                    yield value
        finally:
            self._await_stop(list(futures.values()))

    def _submit(
        self, title: str, mark: Mark, function: bytes, items: list[bytes], first: int
    ) -> dict[int, Any]:
        """The function is a node of the graph, so the scheduler can send it to any new worker."""
        name, token = title.split()[0].lower(), uuid.uuid4().hex
        shared = f"function-{token}"
        keys = {number: (f"{name}-{token}", number) for number in range(first, len(items))}
        run = partial(_run_task, self.workspace.memory, mark)
        graph: dict[Any, Any] = {shared: DataNode(shared, function)}
        graph |= {key: Task(key, run, TaskRef(shared), items[n]) for n, key in keys.items()}
        futures = self._cluster.client.get(graph, list(keys.values()), sync=False)
        return dict(zip(keys, futures, strict=True))

    def _result(self, number: int, futures: dict[int, Any], submit: Callable) -> bytes:
        """Dask runs a dead worker's tasks again. After anything worse, the rest are sent anew."""
        cluster = self._cluster
        try:
            if not futures:
                cluster.workers()
                futures |= submit(number)
            future = futures[number]
            cluster.wait(future, lambda: future.key in cluster.stranded(cluster.workers()))
            found = future.result()
            futures.pop(number).release()
            return found
        except LOST:
            futures.clear()
            raise

    def _await_stop(self, futures: list[Any]) -> None:
        """Without their mark, tasks stop before they next write. Only then is it safe to tidy."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(*LOST):
            while not all(future.done() for future in futures):
                if time.monotonic() > deadline or not self._cluster.running():
                    break
                time.sleep(0.05)
