import numpy as np
import pytest

import slabwise as sw
from slabwise.lookup import LabelFinder, compare_labels, match_labels, match_modes

SIDES = ("the model", "the data")
DAYS = np.array(["2024-01-01", "2024-01-02"], "M8[D]")


def texts(line):
    return np.array(line.split(), dtype=object)


@pytest.mark.parametrize(
    ("names", "wanted", "order"),
    [
        ("a b c", "c a b", (2, 0, 1)),
        ("a b c", "x y z", (0, 1, 2)),
        ("a b c", "new c b", (0, 2, 1)),
        ("a b c", "x b z", (0, 1, 2)),
        ("mode_1 mode_2", "mode_0 mode_1", (0, 1)),
        ("dim_1 dim_2", "dim_0 dim_1", (0, 1)),
        ("dim_1 dim_0", "dim_0 dim_1", (1, 0)),
    ],
)
def test_modes_pair_by_name_and_otherwise_by_position(names, wanted, order):
    assert match_modes(names.split(), wanted.split(), SIDES) == order


@pytest.mark.parametrize(("wanted", "words"), [("x a y", "cannot be paired"), ("a b", "has 2")])
def test_modes_that_cannot_be_paired_are_refused(wanted, words):
    with pytest.raises(sw.InputError, match=words):
        match_modes(["a", "b", "c"], wanted.split(), SIDES)


@pytest.mark.parametrize(
    ("known", "wanted"),
    [
        (texts("a b"), texts("b a")),
        (np.array([1, 2]), texts("2 1")),
        (texts("1 2"), np.array([2, 1])),
        (np.array([1, 2]), np.array([2.0, 1.0])),
        (DAYS.astype("M8[s]"), DAYS[::-1].astype("M8[ns]")),
        (texts("2024-01-01 2024-01-02"), DAYS[::-1].astype("M8[ns]")),
    ],
)
def test_labels_are_found_however_they_were_saved(known, wanted):
    assert match_labels(known, wanted, "m", SIDES).tolist() == [1, 0]
    assert match_labels(known, wanted[::-1], "m", SIDES) is None
    assert match_labels(known, None, "m", SIDES) is None


def test_a_label_on_one_side_is_named_or_reported():
    known, wanted = texts("a b c"), texts("c x a")
    with pytest.raises(sw.InputError, match='"b" only in the model, and "x" only in the data'):
        match_labels(known, wanted, "m", SIDES)
    found = compare_labels(known, wanted, "m", SIDES)
    assert [part.tolist() for part in found] == [[2, -1, 0], [1], [1]]


def test_repeated_labels_match_only_in_the_same_order():
    assert match_labels(texts("a a b"), texts("a a b"), "m", SIDES) is None
    assert compare_labels(texts("a a"), texts("a a b"), "m", SIDES).new.tolist() == [2]
    with pytest.raises(sw.InputError, match='"a" on several indices'):
        match_labels(texts("a a b"), texts("b a a"), "m", SIDES)


def test_float32_finds_its_text_and_nothing_else_does():
    singles = np.float32([0.1, 250.3])
    codes = LabelFinder(np.array(["x", "250.3", "0.10"], object))
    assert codes.find(singles).tolist() == [2, 1]
    assert codes.find(singles + 1).tolist() == [-1, -1]
    measures = LabelFinder(np.append(singles, 3000000.25).astype(float))
    wanted = ["250.3", 0.1, None, "x", (1, 2), np.inf, 3000000.2]
    assert measures.find(wanted).tolist() == [1, 0, -1, -1, -1, -1, -1]
