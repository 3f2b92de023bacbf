"""Docstring examples run in an empty folder, with ``np`` and ``sw`` imported."""

import numpy as np
import pytest

import slabwise as sw


@pytest.fixture(autouse=True)
def _doctest_setting(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("doctest_namespace").update(np=np, sw=sw)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
