"""``Plan``: what a fit will take, worked out before it runs."""

from dataclasses import dataclass
from typing import Any

from slabwise.engine.flow import Step
from slabwise.engine.planner import Layout
from slabwise.sizes import bytes_text
from slabwise.store.location import PathLike
from slabwise.views import Summarised


@dataclass(frozen=True, repr=False)
class Plan(Summarised):
    """What one sweep will take. Get one from `plan_cp`.

    Attributes
    ----------
    n_tasks : int
        Tasks in the sweep's graph.
    n_reads : int
        Trips over the data in a sweep.
    peak_memory : int
        The most bytes that the fit adds to a process.
    memory : int
        The budget that the plan keeps to, in bytes.
    graph : dict
        The sweep's Dask graph, for inspection: it has no factors, so it cannot be run.

    Examples
    --------
    >>> sw.plan_cp(np.ones((20, 300, 400)), 3).n_reads
    2
    """

    n_tasks: int
    n_reads: int
    peak_memory: int
    memory: int
    graph: dict[Any, Any]

    def visualize(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Draw the task graph into a picture file, such as a ``.png`` or an ``.svg``."""
        from slabwise.engine.graph import step_name
        from slabwise.plots.figures import save_figure
        from slabwise.plots.tasks import plot_tasks

        numbers = {key: number for number, key in enumerate(self.graph)}
        needs = [sorted(map(numbers.__getitem__, t.dependencies)) for t in self.graph.values()]
        save_figure(plot_tasks(list(map(step_name, self.graph)), needs), path, overwrite)

    def _summary(self) -> tuple[str, dict[str, str]]:
        return "Plan of one sweep", {
            "tasks": f"{self.n_tasks:,}",
            "reads": str(self.n_reads),
            "peak memory": f"{bytes_text(self.peak_memory)} in each process, "
            f"of a budget of {bytes_text(self.memory)}",
        }


def make_plan(layout: Layout, build: Step, *args: Any) -> Plan:
    from slabwise.engine.graph import GraphFlow, TaskSet

    flow = GraphFlow(TaskSet(None, layout.tasks))
    build(flow, *args)
    return Plan(len(flow.graph), flow.n_reads, layout.peak_memory, layout.budget, flow.graph)
