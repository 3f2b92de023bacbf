"""Iterators of labelled slices."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slabwise as sw
from slabwise.engine.settings import open_session
from slabwise.readers.ragged import open_ragged

DAYS = pd.date_range("2024-01-01", periods=3)
X = xr.DataArray(np.arange(12.0).reshape(2, 2, 3), {"r": [7, 5], "c": ["a", "b"], "day": DAYS})


@pytest.mark.parametrize("as_frames", [False, True])
def test_slices_are_aligned_with_the_first(tmp_path, as_frames):
    slices = [X[..., 0], X[::-1, ::-1, 1], X[:, ::-1, 2].T]
    tensor = sw.save_tensor((s.to_pandas() if as_frames else s for s in slices), tmp_path / "x")
    np.testing.assert_array_equal(tensor, X)
    assert [labels.tolist() for labels in tensor.labels[:2]] == [[7, 5], ["a", "b"]]
    assert tensor.mode_names == ("r", "c", "mode_2" if as_frames else "day")
    assert tensor.labels[2] is None if as_frames else (tensor.labels[2] == DAYS).all()


def test_given_labels_are_added_to_the_slices_own(tmp_path):
    frames = [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [4], "a": [3]})]
    tensor = sw.save_tensor(iter(frames), tmp_path / "x", slab_mode=0, labels={0: ["x", "y"]})
    assert tensor.to_numpy().tolist() == [[[1, 2]], [[3, 4]]]
    assert [v if v is None else list(v) for v in tensor.labels] == [["x", "y"], None, ["a", "b"]]


def test_a_label_that_the_first_slice_lacks_is_named(tmp_path):
    frames = [pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"a": [3], "z": [4]})]
    with pytest.raises(sw.InputError, match='"z" only in slice 1, and "b" only in slice 0'):
        sw.save_tensor(iter(frames), tmp_path / "x")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index", [None, pd.date_range("2024-01-01", periods=6)])
def test_groups_of_one_long_table_are_stacked_by_position(tmp_path, caplog, index):
    table = pd.DataFrame(np.arange(12).reshape(6, 2), index)
    groups = (group for _, group in table.groupby(np.arange(6) // 2))
    tensor = sw.save_tensor(groups, tmp_path / "x", slab_mode=0)
    np.testing.assert_array_equal(tensor, table.to_numpy().reshape(3, 2, 2))
    assert tensor.labels[1] is None
    assert "by position" in caplog.text


def test_ragged_slices_keep_a_name_that_only_starts_as_a_made_up_one():
    frame = pd.DataFrame(np.eye(2), columns=pd.Index(["bus", "car"], name="mode_of_travel"))
    with open_session(None) as session:
        assert open_ragged([frame], None, session).mode_names == ("slice", "mode_of_travel")
