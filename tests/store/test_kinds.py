"""What holds for a new store of every kind."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sparse
import xarray
from support import planted

import slabwise as sw

FIXTURES = Path(__file__).parent / "fixtures/v1"
FIRST_RELEASE = "80abec5"
NAMES = ["who", "where", "when"]
LABELS = [["ann", "bo"], [10, 20, 30], np.arange(4).astype("datetime64[D]")]
KINDS = [
    "dense",
    "sparse",
    "cp",
    "checkpoint",
    "tucker",
    "recommender",
    "regression",
    "factor-graph",
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("kinds"), planted((2, 3, 4), 2)
    sw.save_tensor(sparse.COO(x), folder / "sparse", mode_names=NAMES, labels=LABELS)
    tensor = sw.save_tensor(x, folder / "dense", mode_names=NAMES, labels=LABELS)
    sw.cp(tensor, 1, n_iter_max=2, tol=0, checkpoint=folder / "checkpoint").save(folder / "cp")
    sw.append(sw.save_tensor(folder / "sparse", folder / "grown"), x[..., 0], labels={2: ["2000"]})
    sw.tucker(tensor, (1, 2, 2)).save(folder / "tucker")
    for kind in KINDS[-3:]:
        sw.load_model(FIXTURES / kind).save(folder / kind)
    return folder


def everything_in(path):
    if path.name not in ("dense", "sparse", "grown"):
        return pickle.dumps(sw.load_model(path))
    tensor = sw.open_tensor(path)
    return pickle.dumps((tensor.to_numpy(), tensor.labels, tensor.mode_names, sw.norm(path)))


@pytest.mark.parametrize("kind", [*KINDS, "grown"])
def test_a_flipped_bit_in_any_file_is_an_error_or_changes_nothing(stores, kind, tmp_path):
    path, rng = shutil.copytree(stores / kind, tmp_path / kind), np.random.default_rng(0)
    expected, n_errors = everything_in(path), 0
    for file in sorted(filter(Path.is_file, path.rglob("*"))):
        whole = file.read_bytes()
        for bit in rng.integers(8 * len(whole), size=20 if file.parent == path else 1):
            flipped = bytearray(whole)
            flipped[bit // 8] ^= 1 << bit % 8
            file.write_bytes(flipped)
            try:
                assert everything_in(path) == expected, (file, bit)
            except sw.SlabwiseError:
                n_errors += 1
        file.write_bytes(whole)
    assert n_errors


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("cp/zarr.json", '"who"', '"whn"'),
        ("cp/zarr.json", '"n_iter": 2', '"n_iter": 3'),
        ("cp/zarr.json", '"fit": 0', '"fit": 1'),
        ("dense/labels/1/zarr.json", "3\n", "2\n"),
        ("dense/labels/2/zarr.json", '"scale_factor": 1', '"scale_factor": 3'),
    ],
)
def test_metadata_that_still_parses_is_checked(stores, tmp_path, file, old, new):
    kind = file.partition("/")[0]
    shutil.copytree(stores / kind, tmp_path / kind)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new, 1))
    with pytest.raises(sw.StoreError, match="checksum"):
        everything_in(tmp_path / kind)


def test_xarray_finds_the_labels_as_coordinates(stores):
    def opened(kind, group=None):
        return xarray.open_zarr(stores / kind, group=group, consolidated=False)

    tensor, model = sw.open_tensor(stores / "dense"), sw.load_model(stores / "cp")
    cell = opened("dense")["data"].sel(who="bo", where=20, when="1970-01-03")
    assert cell == tensor[1, 1, 2]
    assert set(opened("cp").coords) == set(opened("tucker").coords) == set(NAMES)
    np.testing.assert_array_equal(opened("cp")["weights"], model.weights)
    np.testing.assert_array_equal(opened("cp", "factors")["0"].sel(who="bo"), model.factors[0][1])
    assert opened("tucker", "factors")["1"].dims == ("where", "where_component")
    for kind in KINDS[-3:]:
        assert "history" in opened(kind)


@pytest.mark.slow
def test_the_first_release_opens_what_is_written_now(stores, tmp_path):
    root = Path(__file__).parents[2]
    export = f"git -C '{root}' archive {FIRST_RELEASE} src | tar -x -C '{tmp_path}'"
    if subprocess.run(export, shell=True, capture_output=True).returncode or not any(
        tmp_path.iterdir()
    ):
        pytest.skip("The project's history is not at hand")
    code = (
        "import sys, slabwise as sw\n"
        "assert sw.__file__.startswith(sys.argv[1])\n"
        "for path in sys.argv[2:4]: sw.open_tensor(path).verify()\n"
        "for path in sys.argv[4:]: sw.load_model(path)"
    )
    paths = [tmp_path, *(stores / kind for kind in KINDS)]
    subprocess.run([sys.executable, "-c", code, *paths], cwd=tmp_path / "src", check=True)
