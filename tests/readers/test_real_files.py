"""Other projects' files, against the figures that their own tools give."""

import numpy as np
import pytest
from reading import read, refusal


@pytest.mark.parametrize(
    ("name", "options", "shape", "count", "norm"),
    [
        ("aminoacids.mat", {}, (5, 201, 61), 61305, 47991.950132),
        ("claus.mat", {"variable": "X"}, (5, 201, 61), 61305, 47991.950132),
        ("dorrit.mat", {"variable": "EEM"}, (27, 551, 24), 357048 - 2848, 77349.864589),
        ("sugar.mat", {"variable": "X"}, (268, 53, 7), 99428 - 4288, 27063.352355),
        ("med.tns", {}, (2425, 10816, 29567), 100_000, 1252.366560),
        ("med4.tns", {}, (60114, 83826, 23034, 1132), 100_000, 182.510605),
        ("small.tns", {}, (2, 3, 2), 6, 9.539392),
        ("small4.tns", {}, (2, 2, 3, 3), 8, 9.848858),
        ("small4_zeroidx.tns", {}, (3, 3, 4, 3), 8, 9.848858),
        ("small4_zeroidx.tns", {"index_base": [1, 1, 1, 0]}, (2, 2, 3, 3), 8, 9.848858),
        ("sptensor.tns", {}, (5, 4, 3), 18, 45.923850),
        ("sptensor_0_based.tns", {}, (5, 4, 3), 18, 45.923850),
        ("tensor.tns", {}, (3, 3, 3), 27, 83.246622),
        ("C_sptensor.txt", {}, (4, 3, 2), 5, 7.416198),
        ("3d_3_8.tns", {}, (3, 3, 3), 8, 18.574176),
    ],
)
def test_shape_count_and_norm(real_data, name, options, shape, count, norm):
    result = read(real_data / "tensors" / name, **options)
    values = np.ravel(list(result.entries.values()) if result.entries else result.array)
    values = values[~np.isnan(values)]
    assert (result.shape, len(values)) == (shape, count)
    assert np.linalg.norm(values) == pytest.approx(norm, abs=1e-6)


def test_a_workspace_of_several_arrays_lists_the_tensor_first(real_data):
    assert 'from: "EEM" (27 × 551 × 24)' in refusal(real_data / "tensors" / "dorrit.mat")


def test_a_real_dataset_object_has_labels(real_data, caplog):
    result = read(real_data / "tensors" / "dorrit.mat", variable="EEM")
    assert result.names == ("Sample", "Emission", "Excitation")
    assert [own[:2] for own in result.labels] == [["PAM", "QAB"], [200, 201], [200, 205]]
    assert 'includ leaves out 4 of the 27 rows of "Sample"' in caplog.text


def test_movielens_ratings(real_data):
    path = real_data / "ratings" / "ml-latest-small" / "ratings.csv"
    result = read(path, modes=["userid", "movieid"], value="rating")
    assert (result.shape, len(result.entries)) == ((610, 9724), 100_836)
