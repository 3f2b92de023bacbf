"""What the tests and the docstrings' examples share."""

import ctypes
import gc
import os
import sys
from collections.abc import Generator, Iterator
from unittest import mock

import numpy as np
import pytest
from quick import Timings

import slabwise as sw
from slabwise.importing import collector_paused


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="only the tests that take least time")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "cache"):
        config.pluginmanager.register(Timings(config))
    if sys.platform == "linux":  # freed arrays are reused, where new ones would fault in each page
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    with collector_paused():
        outcome = yield
    gc.freeze()  # or each full collection would walk through every library that the tests import
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    return outcome


@pytest.fixture(autouse=True)
def _no_wait_for_the_disk(request: pytest.FixtureRequest) -> Iterator[None]:
    """A sync takes milliseconds, and the tests write many thousands of files."""
    syncs = request.node.get_closest_marker("syncs")
    with mock.patch.object(os, "fsync", os.fsync if syncs else os.fstat):
        yield


@pytest.fixture(autouse=True)
def _doctest_setting(request: pytest.FixtureRequest) -> None:
    """Examples run in an empty folder, with ``np`` and ``sw`` imported."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(np=np, sw=sw)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
