"""``--quick``: as many tests as fit in the loop of editing, by their times in earlier runs."""

import itertools
from collections import defaultdict

import pytest

BUDGET_SECONDS = 40  # of all the tests together; two workers share it
KEY = "slabwise/seconds"
SLOW_FIXTURES = {"client", "expendable", "ports", "real_data", "s3"}
SLOW_NAMES = {"added_memory", "run_forked", "run_python", "subprocess"}


class Timings:
    """A plugin. It keeps each test's least time, since imports and compiling add to a first one."""

    def __init__(self, config):
        self._config, self._seconds = config, config.cache.get(KEY, {})
        self._setups = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        for item in filter(starts_something, items):
            item.add_marker(pytest.mark.slow)
        if hasattr(self._config, "workerinput"):
            items[:] = slow_files_first(items)
        if self._config.getoption("quick"):
            names = [item.nodeid for item in items if not item.get_closest_marker("slow")]
            chosen = cheapest(names, self._seconds, BUDGET_SECONDS)
            self._config.hook.pytest_deselected(items=[i for i in items if i.nodeid not in chosen])
            items[:] = [item for item in items if item.nodeid in chosen]

    def pytest_runtest_logreport(self, report):
        name = report.nodeid
        if report.failed:
            self._seconds.pop(name, None)  # so that it runs until it passes
        elif report.when == "setup":
            self._setups[name] = report.duration
        elif report.when == "call":
            seconds = report.duration + self._setups.pop(name, 0)
            self._seconds[name] = min(seconds, self._seconds.get(name, seconds))

    def pytest_sessionfinish(self):
        if not hasattr(self._config, "workerinput"):
            self._config.cache.set(KEY, self._seconds)


def starts_something(item):
    """Whether a test needs a cluster, a server, a process or real data."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    fixtures, names = getattr(item, "fixturenames", ()), code.co_names if code else ()
    return not (SLOW_FIXTURES.isdisjoint(fixtures) and SLOW_NAMES.isdisjoint(names))


def slow_files_first(items):
    """Files are handed out in order, and a long one at the end would leave a worker idle."""
    marks = defaultdict(list)
    for item in items:
        marks[item.path].append(item.get_closest_marker("slow") is not None)
    return sorted(items, key=lambda item: -sum(marks[item.path]) / len(marks[item.path]))


def cheapest(names, seconds, budget):
    """Those that fit the budget. A test with no time yet is always among them."""
    ordered = sorted(names, key=lambda name: seconds.get(name, 0))
    totals = itertools.accumulate(seconds.get(name, 0) for name in ordered)
    return {name for name, total in zip(ordered, totals, strict=True) if total <= budget}
