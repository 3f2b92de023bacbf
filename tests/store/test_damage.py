import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import sparse
import zarr
from support import planted

import slabwise as sw
from slabwise.store import chunks
from slabwise.store.dense import attributes_crc
from slabwise.store.header import encode_document

X = planted((30, 40, 50), 2)
TINY = sw.Engine(memory="1.1MB", threads=1)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


faults = pytest.mark.parametrize(
    "fault",
    [os.remove, lambda path: os.truncate(path, path.stat().st_size - 3), flip_a_bit],
    ids=["deleted", "short", "flipped"],
)


def edit_attributes(path, **changes):
    document = json.loads((path / "zarr.json").read_text())
    document["attributes"] |= changes
    (path / "zarr.json").write_text(json.dumps(document))


@faults
@pytest.mark.parametrize("chunk", ["data/c/0/0/1", "values/c/1", "coords/c/2/0", "offsets/c/0"])
def test_a_bad_chunk_is_named_and_gives_no_number(tmp_path, fault, chunk):
    source = X if chunk.startswith("data") else sparse.COO(X)
    tensor = sw.save_tensor(source, tmp_path / "x", engine=TINY)
    tensor.verify()
    fault(tmp_path / "x" / chunk)
    threads = sw.Engine(threads=2, slices_per_task=7)
    reads = [
        tensor.verify,
        lambda: sw.open_tensor(tensor.path).to_numpy(),
        lambda: sw.cp(tensor.path, 2),
        lambda: sw.cp(tensor.path, 2, engine=threads),
    ]
    for read in reads:
        with pytest.raises(sw.StoreError, match=chunk):
            read()


def test_a_store_that_is_opened_again_is_checked_only_where_it_changed(tmp_path, monkeypatch):
    path, checks, file_crc = sw.save_tensor(X, tmp_path / "x").path, [], chunks._file_crc
    monkeypatch.setattr(chunks, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(chunks, "_file_crc", lambda *args: checks.append(1) or file_crc(*args))
    os.utime(tmp_path / "x/data/c/0/0/0", (0, 0))
    for _ in range(3):
        sw.open_tensor(path).to_numpy()
    assert len(checks) == 1
    sw.open_tensor(path).verify()
    assert len(checks) == 2
    flip_a_bit(tmp_path / "x/data/c/0/0/0")
    with pytest.raises(sw.StoreError, match="data/c/0/0/0"):
        sw.open_tensor(path).to_numpy()


def test_damage_after_a_first_read_is_seen(tmp_path):
    tensor = sw.save_tensor(X, tmp_path / "x")
    chunk = tmp_path / "x/data/c/0/0/0"
    os.utime(chunk, (0, 0))
    tensor.to_numpy()
    flip_a_bit(chunk)
    with pytest.raises(sw.StoreError, match="checksum"):
        tensor.to_numpy()


@faults
@pytest.mark.parametrize("chunk", ["factors/1/c/0/0", "weights/c/0", "labels/0/c/0"])
def test_a_bad_chunk_of_a_model_is_named(tmp_path, fault, chunk):
    tensor = sw.save_tensor(X, tmp_path / "x", labels={0: [f"row {n}" for n in range(30)]})
    sw.cp(tensor, 2).save(tmp_path / "model")
    fault(tmp_path / "model" / chunk)
    with pytest.raises(sw.StoreError, match=chunk):
        sw.load_model(tmp_path / "model")


def test_an_edit_that_would_leave_the_norm_stale_is_refused(tmp_path):
    for name in ("cells", "norm"):
        sw.save_tensor(X, tmp_path / name)
    zarr.open_group(tmp_path / "cells", mode="r+")["data"][0, 0, 0] = 100
    edit_attributes(tmp_path / "norm", norm=0.9 * np.linalg.norm(X))
    for path, message in [
        ("cells", "was changed"),
        ("cells/data", "was changed"),
        ("norm", "attributes fail"),
    ]:
        with pytest.raises(sw.StoreError, match=message):
            sw.cp(tmp_path / path, 2)


def test_a_newer_format_is_refused_by_name(tmp_path):
    sw.save_tensor(X, tmp_path / "x")
    edit_attributes(tmp_path / "x", format_version=3)
    with pytest.raises(sw.StoreError, match="format version 3"):
        sw.cp(tmp_path / "x", 2)


def test_a_store_with_no_header_is_unfinished(tmp_path):
    sw.save_tensor(X, tmp_path / "x")
    os.remove(tmp_path / "x/zarr.json")
    for read in (sw.open_tensor, lambda path: sw.cp(path, 2)):
        with pytest.raises(sw.StoreError, match="unfinished"):
            read(tmp_path / "x")


def test_coordinates_outside_an_edited_shape_never_reach_a_kernel(tmp_path):
    sw.save_tensor(sparse.COO(X), tmp_path / "x")
    forged = {**zarr.open_group(tmp_path / "x").attrs, "shape": [3, 40, 50]}
    edit_attributes(tmp_path / "x", **forged | {"crc32c": attributes_crc(forged)})
    header = tmp_path / "x/zarr.json"
    header.write_bytes(encode_document(json.loads(header.read_text())))
    with pytest.raises(sw.StoreError, match="outside its shape"):
        sw.cp(tmp_path / "x", 2)


def test_a_tensor_whose_store_was_replaced_says_so(tmp_path):
    old = sw.save_tensor(X, tmp_path / "x")
    sw.save_tensor(2 * X, tmp_path / "x", overwrite=True)
    with pytest.raises(sw.StoreError, match="replaced"):
        sw.cp(old, 2)


def test_the_wrong_thing_to_open_is_named(tmp_path):
    sw.cp(sw.save_tensor(X, tmp_path / "x"), 2).save(tmp_path / "model")
    for call, name, message in [
        (sw.open_tensor, "model", "load_model"),
        (sw.load_model, "x", "open_tensor"),
        (sw.open_tensor, "absent", "does not exist"),
        (sw.open_tensor, ".", "not a Slabwise store"),
    ]:
        with pytest.raises(sw.InputError, match=message):
            call(tmp_path / name)


def test_reading_a_read_only_store_changes_nothing(tmp_path):
    sw.save_tensor(X, tmp_path / "x")
    paths = [tmp_path / "x", *(tmp_path / "x").rglob("*")]
    for path in paths:
        path.chmod(0o555)
    times = [path.stat().st_mtime_ns for path in paths]
    assert sw.cp(tmp_path / "x", 2).fit > 0.9999
    assert [path.stat().st_mtime_ns for path in paths] == times
    for path in paths:
        path.chmod(0o755)


@pytest.mark.parametrize("kind", ["dense", "sparse", "cp", "checkpoint", "tucker", "tensor-train"])
def test_stores_of_format_1_open(kind, tmp_path):
    """The fixtures hold the outer product of [1, 2], [1, 3] and [1, 5, 7], with labels."""
    path = shutil.copytree(Path(__file__).parent / "fixtures/v1" / kind, tmp_path / kind)
    x = np.einsum("i,j,k->ijk", [1, 2], [1, 3], [1, 5, 7])
    if kind in ("dense", "sparse"):
        found = sw.open_tensor(path)
        np.testing.assert_array_equal(found.to_numpy(), x)
    elif kind == "tucker":
        found = sw.load_model(path)
        np.testing.assert_allclose(np.einsum("abc,ia,jb,kc", found.core, *found.factors), x)
    else:
        found = sw.load_model(path)
        np.testing.assert_allclose(found.predict(np.argwhere(x)), x.ravel())
    assert found.mode_names == ("who", "where", "when")
    assert [list(labels) for labels in found.labels[:2]] == [["ann", "bo"], [10, 20]]


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    fixtures = shutil.copytree(Path(__file__).parent / "fixtures/v1", tmp_path / "v1")
    sweeps = []
    model = sw.cp(fixtures / "dense", 1, checkpoint=fixtures / "checkpoint", callback=sweeps.append)
    assert model.fit > 0.999999
    assert model.n_iter == len(sweeps) + 2


def test_an_attribute_of_the_users_own_and_consolidation_are_no_damage(tmp_path):
    sw.save_tensor(X, tmp_path / "x", labels={0: range(30)})
    group = zarr.open_group(tmp_path / "x", mode="r+")
    group.attrs["author"] = group["data"].attrs["unit"] = "mine"
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "x")
    sw.open_tensor(tmp_path / "x").verify()


@pytest.mark.parametrize("codec", [zarr.codecs.GzipCodec(), zarr.codecs.ZstdCodec(), None])
def test_half_a_chunk_of_a_foreign_array_is_a_store_error(tmp_path, codec):
    zarr.create_array(tmp_path / "x", data=X, chunks=(10, 40, 50), compressors=codec)
    chunk = tmp_path / "x/c/1/0/0"
    os.truncate(chunk, chunk.stat().st_size // 2)
    with pytest.raises(sw.StoreError, match="of the Zarr array"):
        sw.norm(tmp_path / "x")
