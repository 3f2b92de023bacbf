"""What the tests and the docstrings' examples share."""

import gc

import numpy as np
import pytest
from quick import Timings

import slabwise as sw


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="only the tests that take least time")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "cache"):
        config.pluginmanager.register(Timings(config))


def pytest_collection_finish() -> None:
    gc.freeze()  # or each full collection would walk through every library that the tests import


@pytest.fixture(autouse=True)
def _doctest_setting(request: pytest.FixtureRequest) -> None:
    """Examples run in an empty folder, with ``np`` and ``sw`` imported."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(np=np, sw=sw)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
