"""NetCDF, HDF5 and Zarr, held to their own rules and to what their own libraries give."""

import functools
import http.server
import threading

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
import zarr
from reading import convert, read, refusal, write

import slabwise as sw

CUBE = np.arange(24.0).reshape(2, 3, 4)
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:.*multiple fill")


def netcdf(path, dtype, row, form="NETCDF4", **attributes):
    """The variable t, whose second row is never written."""
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("y", 2)
        file.createDimension("x", len(row))
        variable = file.createVariable(
            "t", dtype, ("y", "x"), fill_value=attributes.pop("fill", None)
        )
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[0] = row
    return path


@pytest.mark.parametrize(
    ("dtype", "row", "attributes"),
    [
        ("i2", [0, 100, 16000, -1], {"valid_range": np.int16([0, 100])}),
        ("i2", [2, 4, 300], {"scale_factor": 0.5}),
        ("i2", [2, 4, 300], {"scale_factor": -0.5, "add_offset": 7.0, "valid_max": np.int16(4)}),
        ("i4", [1, 2, 3], {}),
        ("u2", [1, 2, 3], {"missing_value": np.uint16([1, 3])}),
        ("f4", [0.1, 0.05, -9.9], {"valid_min": np.float32(0.1), "fill": -9.9}),
        ("f8", [1, 2, -5], {"missing_value": -5.0}),
        ("i1", [-2, -100, 3], {"_Unsigned": "true", "fill": -1, "valid_max": np.int8(-50)}),
    ],
)
def test_netcdf_values_are_those_of_netcdf4_by_every_route(tmp_path, dtype, row, attributes):
    path = netcdf(tmp_path / "x.nc", dtype, row, **attributes)
    with netCDF4.Dataset(path) as file:
        expected = file["t"][:].astype(float).filled(np.nan)
        results = [convert(file["t"])]
        assert np.ma.is_masked(file["t"][:])  # its owner's settings are as they were
    results.append(read(path))
    for options in ({}, {"decode_cf": False}, {"chunks": 1}):
        with xarray.open_dataset(path, **options) as dataset:
            results += [convert(dataset["t"]), convert(dataset["t"].load())]
    assert np.isnan(expected[1]).all()
    for result in results:
        np.testing.assert_array_equal(result.dense, expected)
        assert result.names == ("y", "x")


def test_float_limits_of_packed_integers_are_values_and_bytes_have_no_default_fill(tmp_path):
    packed = {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": np.float32([150, 400])}
    result = read(netcdf(tmp_path / "a.nc", "i2", [-15000, -15001, 10000, 10001], **packed))
    np.testing.assert_array_equal(result.dense[0], [150, np.nan, 400, np.nan])
    assert read(netcdf(tmp_path / "b.nc", "u1", [255, 0])).dense[0].tolist() == [255, 0]


def test_a_valid_range_does_not_outlive_arithmetic(tmp_path):
    path = netcdf(tmp_path / "x.nc", "f8", [280, 290], valid_range=[200.0, 350.0], fill=-1)
    with xarray.open_dataarray(path) as kelvin, xarray.set_options(keep_attrs=True):
        assert convert(kelvin - 273).dense[0].tolist() == [7, 17]


@pytest.mark.parametrize("form", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize(("length", "others"), [(3, 0), (None, 0), (None, 1)])
def test_a_classic_file_that_lacks_any_byte_of_data_is_refused(tmp_path, form, length, others):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format=f"NETCDF3_{form}") as file:
        file.history = "made by hand " * 500
        file.createDimension("time", length)
        file.createDimension("x", 3)
        if others:
            file.createVariable("flag", "i1", ("time",))[:3] = 1
        file.createVariable("t", "i2", ("time", "x"))[:3] = np.full((3, 3), 257)
    whole = path.read_bytes()
    whole = whole[: whole.rindex(b"\1\1") + 2]  # without the padding
    assert read(write(path, whole)).dense.tolist() == [[257] * 3] * 3
    for size in (len(whole) - 1, 3000):
        assert "cut short" in refusal(write(path, whole[:size]))


def test_netcdf_attributes_that_name_other_variables_hide_none(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "x.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, length in {"t": 2, "n": 3, "letters": 4}.items():
            file.createDimension(name, length)
        file.createVariable("n", "S1", ("n", "letters"))[:] = np.frombuffer(
            b"ab\0\0c   defg", "S1"
        ).reshape(3, 4)
        file.createVariable("t", "f4", ("t",))[:] = [0.5, 1]
        file["t"].formula_terms = "a: hyam ps: ps"
        file.createVariable("ps", "f8", ("t", "n"))[:] = CUBE[:, :, 0]
        file.createVariable("cov", "f8", ("n", "n", "t"))[:] = CUBE[:, :, :3].T
        file["cov"].grid_mapping = "Lambert conformal, see: the manual"
    result = read(path)
    assert np.array_equal(result.dense, CUBE[:, :, :3].T)
    assert result.names == ("n", "n_2", "t")
    assert result.labels == [["ab", "c", "defg"], ["ab", "c", "defg"], [0.5, 1]]
    assert np.array_equal(read(path, variable="ps").dense, CUBE[:, :, 0])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_what_xarray_wrote_as_zarr_is_the_same_by_path_and_as_an_object(tmp_path, version, dtype):
    values = np.where(CUBE == 5, np.nan, CUBE)
    months = ("time", [0, 1], {"units": "months since 1960-01-01"})
    dataset = xarray.Dataset({"t": (("time", "y", "x"), values)}, {"time": months})
    encoding = {"t": {"_FillValue": -9999, "dtype": dtype}}
    dataset.to_zarr(tmp_path / "x", zarr_format=version, encoding=encoding)
    objects = zarr.open(tmp_path / "x")["t"], zarr.open(tmp_path / "x" / "t")
    for result in (read(tmp_path / "x"), *map(convert, objects)):
        np.testing.assert_array_equal(result.dense, values)
        assert (result.names, result.labels) == (("time", "y", "x"), [[0, 1], None, None])


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_array_has_its_own_shape_whatever_was_consolidated(tmp_path, version, caplog):
    group = zarr.open_group(path := tmp_path / "x", mode="w", zarr_format=version)
    array = group.create_array("t", data=CUBE[:1])
    zarr.consolidate_metadata(path)
    array.append(CUBE[1:])
    assert np.array_equal(sw.ingest(path, tmp_path / "store").to_numpy(), CUBE)
    for source in (path, zarr.open(path)["t"]):
        assert sw.norm(source) == pytest.approx(np.linalg.norm(CUBE))
    assert "out of date" in caplog.text


def test_zarr_dimensions_may_repeat_and_a_pyramid_keeps_its_zeros(tmp_path):
    group = zarr.open_group(tmp_path / "a", mode="w")
    group.create_array("cov", data=CUBE[:, :2], dimension_names=["n", "n", "t"])
    group.create_array("n", data=np.array([7, 0]), dimension_names=["n"])
    result = read(tmp_path / "a")
    assert (result.names, result.labels) == (("n", "n_2", "t"), [[7, 0], [7, 0], None])
    scales = [{"axes": [{"name": n} for n in "cyx"], "datasets": [{"path": "0"}, {"path": "1"}]}]
    for version, attributes in {
        2: {"multiscales": scales},
        3: {"ome": {"multiscales": scales}},
    }.items():
        path = tmp_path / f"image{version}"
        group = zarr.open_group(path, mode="w", zarr_format=version, attributes=attributes)
        names = {"attributes": {"_ARRAY_DIMENSIONS": list("cyx")}, "dimension_names": list("cyx")}
        names.pop("dimension_names" if version == 2 else "attributes")
        levels = CUBE.astype("u2"), CUBE[:, ::2, ::2].astype("u2")
        for name, level in zip("01", levels, strict=True):
            group.create_array(name, data=level, **names)
        for result, level in [
            (read(path), 0),
            (read(path, variable="1"), 1),
            (read(path / "1"), 1),
        ]:
            np.testing.assert_array_equal(result.dense, levels[level], strict=True)
            assert result.names == ("c", "y", "x")


@pytest.mark.parametrize("attributes", [{}, {"scale_factor": 2}])
def test_a_damaged_zarr_chunk_is_a_store_error_when_it_is_copied(tmp_path, attributes):
    zarr.create_array(tmp_path / "x", data=CUBE, attributes=attributes)
    write(tmp_path / "x/c/0/0/0", b"half")
    with pytest.raises(sw.StoreError, match="Zarr array"):
        sw.ingest(tmp_path / "x", tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize(("status", "version"), [(403, 2), (404, 3)])
def test_zarr_is_read_from_a_server_that_lists_no_folders(tmp_path, status, version):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, _):
            self.send_error(status)

        def log_message(self, *_):
            pass

    dataset = xarray.Dataset({"t": (("a", "b", "c"), CUBE)}, {"a": [7, 5]})
    dataset.to_zarr(tmp_path / "x", zarr_format=version)
    dataset.to_zarr(tmp_path / "loose", zarr_format=version, consolidated=False)
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("x", "loose/t"):
            assert sw.norm(f"{url}/{name}") == pytest.approx(np.linalg.norm(CUBE))
        tensor = sw.ingest(f"{url}/loose", tmp_path / "store", variable="t")
        assert "variable" in refusal(f"{url}/loose")
        server.shutdown()
    assert np.array_equal(tensor.to_numpy(), CUBE)
    assert tensor.labels[0].tolist() == [7, 5]


def test_hdf5_links_are_followed_and_scales_are_labels(tmp_path):
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file["entry/X"], file["entry/nm"] = CUBE, [250.5, 260, 270]
        file["entry/nm"].make_scale()
        file["entry/X"].dims[1].attach_scale(file["entry/nm"])
        file["alias"], file["folder"] = h5py.SoftLink("/entry/X"), h5py.SoftLink("/entry")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["far"] = h5py.ExternalLink("raw.h5", "/entry/X")
        file["gone"] = h5py.ExternalLink("gone.h5", "/X")
    for name, variable in [("raw", None), ("raw", "alias"), ("raw", "folder/X"), ("x", None)]:
        result = read(tmp_path / f"{name}.h5", variable=variable)
        assert np.array_equal(result.dense, CUBE)
        assert (result.names[1], result.labels[1]) == ("nm", [250.5, 260, 270])
    assert "gone.h5" in refusal(tmp_path / "x.h5", variable="gone")


def test_an_hdf5_dataset_whose_cells_lie_in_a_lost_file_is_refused(tmp_path):
    layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
    for k, cells in enumerate(CUBE):
        with h5py.File(tmp_path / f"part{k}.h5", "w") as file:
            file["X"] = cells
        layout[k] = h5py.VirtualSource(f"part{k}.h5", "X", cells.shape)
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", data=CUBE, external=str(tmp_path / "cells.bin"))
    for variable in ("virtual", "raw"):
        assert np.array_equal(read(path, variable=variable).dense, CUBE)
    write(tmp_path / "cells.bin", CUBE.tobytes()[:-8])
    assert "cells.bin" in refusal(path, variable="raw")
    h5py.File(tmp_path / "part1.h5", "w").close()
    assert "part1.h5" in refusal(path, variable="virtual")
    (tmp_path / "part0.h5").unlink()
    with h5py.File(path) as file, pytest.raises(sw.InputError, match=r"part0\.h5"):
        sw.norm(file["virtual"])


@pytest.mark.parametrize("library", [h5py.File, netCDF4.Dataset])
def test_a_damaged_chunk_names_its_file(tmp_path, library):
    noise = xarray.DataArray(np.random.default_rng(0).random((40, 40, 10)), name="t")
    noise.to_netcdf(path := tmp_path / "x.nc", encoding={"t": {"zlib": True}})
    whole = path.read_bytes()
    write(path, whole[:50_000] + bytes(100) + whole[50_100:])
    with library(path) as file:
        for source in (path, file["t"]):
            with pytest.raises(sw.InputError, match=r"Cannot read .*x\.nc"):
                sw.norm(source)
