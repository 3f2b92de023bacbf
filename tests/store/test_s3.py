"""Stores on a real S3 server process."""

import os
import pickle
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import s3fs
import sparse
import zarr
from support import assert_same_model, planted

import slabwise as sw
from slabwise.store import connections
from slabwise.store.borrowed import ZarrSource

X = planted((20, 30, 40), 2, noise=0.1)
SWEEPS = {"n_iter_max": 3, "tol": 0}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO])
def test_a_store_and_its_model_round_trip(s3, kind, tmp_path):
    url = f"s3://bucket/{kind.__name__}"
    sw.save_tensor(kind(X), url, labels={0: range(20)}, engine=sw.Engine(memory="1.1MB", threads=1))
    tensor = sw.open_tensor(url)
    tensor.verify()
    np.testing.assert_array_equal(tensor.to_numpy(), X)
    assert zarr.open_group(url, mode="r")["labels/0"][:].tolist() == list(range(20))
    sw.cp(url, 2, engine=sw.Engine(slices_per_task=9), **SWEEPS).save(f"{url}-model")
    local = sw.cp(sw.save_tensor(X, tmp_path / "x"), 2, **SWEEPS)
    assert_same_model(sw.load_model(f"{url}-model"), local)


def test_workers_read_with_their_own_credentials(s3, client):
    tensor = sw.save_tensor(X, "s3://bucket/for-workers")
    client.run(lambda values: os.environ.update(values), s3[1])
    try:
        on_cluster = sw.cp(tensor, 2, engine=sw.Engine(client), **SWEEPS)
    finally:
        client.run(lambda names: [os.environ.pop(name) for name in names], list(s3[1]))
    assert_same_model(on_cluster, sw.cp(tensor, 2, **SWEEPS))


def test_a_checkpoint_resumes(s3):
    sw.cp(X, 2, n_iter_max=2, tol=0, checkpoint="s3://bucket/checkpoint")
    seen = []
    resumed = sw.cp(X, 2, checkpoint="s3://bucket/checkpoint", callback=seen.append, **SWEEPS)
    assert_same_model(resumed, sw.cp(X, 2, **SWEEPS))
    assert (len(seen), len(s3[0].ls("bucket/checkpoint"))) == (1, 2)


def test_overwriting_is_refused(s3):
    sw.save_tensor(X, "s3://bucket/kept")
    with pytest.raises(sw.InputError, match="cannot overwrite"):
        sw.save_tensor(2 * X, "s3://bucket/kept", overwrite=True)
    np.testing.assert_array_equal(sw.open_tensor("s3://bucket/kept").to_numpy(), X)


def test_damage_is_named(s3):
    url, chunk = "s3://bucket/damaged", "data/c/0/0/0"
    sw.save_tensor(X, url)
    s3[0].pipe(f"{url}/{chunk}", bytes(X.nbytes + 4))
    with pytest.raises(sw.StoreError, match=f"{chunk} fails its checksum"):
        sw.cp(url, 2)
    s3[0].rm(f"{url}/{chunk}")
    with pytest.raises(sw.StoreError, match=f"{chunk} is missing"):
        sw.cp(url, 2)


def test_a_missing_bucket_and_a_failed_write_are_reported(s3):
    with pytest.raises(sw.StoreError, match="Cannot write s3://absent/x"):
        sw.save_tensor(X, "s3://absent/x")
    slices = iter([*np.ones((50, 60, 60)), np.ones(3)])
    with pytest.raises(sw.InputError, match="Slice 50"):
        sw.save_tensor(slices, "s3://bucket/failed", engine=sw.Engine(memory="1.1MB"))
    assert not s3[0].exists("bucket/failed")


def test_a_failed_write_removes_only_its_own_and_a_second_writer_is_refused(s3):
    def slices():
        yield np.ones(3)
        sw.save_tensor(X, "s3://own-bucket")

    s3[0].mkdir("own-bucket")
    with pytest.raises(sw.InputError, match="Another process is writing"):
        sw.save_tensor(slices(), "s3://own-bucket")
    assert s3[0].ls("own-bucket") == []


def test_the_marker_of_an_empty_folder_is_no_obstacle(s3):
    s3[0].call_s3("put_object", Bucket="bucket", Key="marked/", Body=b"")
    np.testing.assert_array_equal(sw.save_tensor(X, "s3://bucket/marked").to_numpy(), X)


def test_a_bucket_with_no_right_to_delete_takes_a_model(s3, command_line, monkeypatch):
    async def refuse(*_, **__):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(s3fs.S3FileSystem, "_rm_file", refuse)
    monkeypatch.setattr(connections, "_kept", {})  # a client binds its methods when it is made
    np.save("x.npy", X)
    for sweeps, out in [(2, "kept-for-ever"), (3, "model[r2]")]:
        status, _, errors = command_line(
            f"cp x.npy --rank 2 --tol 0 --n-iter-max {sweeps} --out s3://bucket/{out} "
            "--checkpoint s3://bucket/crowded"
        )
        assert status == 0, errors
    assert_same_model(sw.load_model("s3://bucket/model[r2]"), sw.cp(X, 2, **SWEEPS))


def test_no_key_travels_with_a_foreign_array(s3, monkeypatch):
    url, keys = "s3://bucket/foreign", {"key": "name", "secret": "sesame"}
    zarr.create_array(url, data=X)
    given = ZarrSource(zarr.open_array(url, mode="r", storage_options=keys))
    monkeypatch.setitem(fsspec.config.conf, "s3", keys)
    configured = ZarrSource(zarr.open_array(url, mode="r"))
    assert (given.private, configured.private) == (True, False)
    assert b"sesame" not in pickle.dumps([given, configured])
    sent = pickle.loads(pickle.dumps(configured))
    (slab,) = sent.read([tuple(slice(0, length) for length in X.shape)])
    np.testing.assert_array_equal(slab.cells, X)
    assert sent.unreachable() is None


def test_calls_share_a_client_until_the_credentials_may_have_changed(s3, monkeypatch):
    def fail():
        with pytest.raises(sw.StoreError):
            sw.save_tensor(X, "s3://absent/x")

    later = SimpleNamespace(monotonic=lambda: 1e12)
    changes = [
        fail,
        lambda: monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another"),
        lambda: monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "name", "secret": "sesame"}),
        lambda: monkeypatch.setattr(connections, "time", later),
    ]
    monkeypatch.setattr(connections, "_kept", {})
    for change in changes:
        before, _ = connections.connect("s3://bucket/a")
        assert connections.connect("s3://other/b") == (before, "other/b")
        assert connections.connect("s3://bucket/a")[0] is before
        change()
        assert connections.connect("s3://bucket/a")[0] is not before
