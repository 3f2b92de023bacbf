"""What a method keeps of its data's transform and labels."""

import numpy as np
import pandas as pd
import pytest
import xarray

import slabwise as sw


@pytest.mark.parametrize("method", [sw.tucker, sw.tensor_train])
def test_a_compressed_model_keeps_the_transform(tmp_path, method):
    table = pd.DataFrame({"a": [0, 1, 1], "b": [0, 0, 1], "n": [1, 5, 9]})
    logs, roots = (
        sw.ingest(table, tmp_path / name, modes=["a", "b"], value="n", transform=name)
        for name in ("log1p", "sqrt")
    )
    method(logs, 1).save(tmp_path / "model")
    model = sw.load_model(tmp_path / "model")
    assert model.transform == "log1p"
    assert "after the transform log1p" in repr(model)
    with pytest.raises(sw.InputError, match='the data is after "sqrt"'):
        model.residuals(roots, "a")


def test_a_factor_in_a_data_frame_is_matched_by_label():
    rng = np.random.default_rng(0)
    x = xarray.DataArray(rng.random((3, 4, 2)), {"a": list("xyz")}, list("abc"))
    factors = [rng.random((n, 2)) for n in x.shape]
    turned = [pd.DataFrame(factors[0], list("xyz")).iloc[[2, 0, 1]], *factors[1:]]
    np.testing.assert_allclose(
        sw.mttkrp(x, turned, 1), np.einsum("abc,ar,cr->br", x, *factors[::2])
    )
    fits = [sw.cp(x.T, 2, init=own[::-1], n_iter_max=1, tol=0).fit for own in (factors, turned)]
    fits += [sw.cp(x, 2, init=own, n_iter_max=1, tol=0).fit for own in (factors, turned)]
    assert fits[::2] == fits[1::2]


def test_parafac2_keeps_the_transform(tmp_path):
    table = pd.DataFrame({"a": [0, 1, 1], "b": [0, 0, 1], "c": [0, 1, 1]})
    logs = sw.ingest(table, tmp_path / "x", modes=["a", "b", "c"], transform="log1p")
    sw.parafac2(logs, 1, n_starts=1, n_iter_max=1, tol=0).save(tmp_path / "model")
    assert "after the transform log1p" in repr(sw.load_model(tmp_path / "model"))
