"""HDF5 files, and h5py's datasets. Files that NetCDF's library wrote are read as NetCDF."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slabwise.errors import InputError, note
from slabwise.readers.arrays.choosing import choose, import_extra, reading
from slabwise.readers.arrays.labelled import coordinate_labels, describing_variables
from slabwise.readers.arrays.lazy import LazyArray, unpacked
from slabwise.readers.arrays.netcdf import CACHE_BYTES, read_netcdf
from slabwise.readers.arrays.packing import packing_of, text_of
from slabwise.readers.describing import distinct_names
from slabwise.readers.files.text import quoted
from slabwise.readers.inputs import DenseInput

_FORM = "HDF5"
_NO_COORDINATE = "This is a netCDF dimension but not a netCDF variable"


def read_hdf5(path: Path, variable: str | None, files: ExitStack) -> DenseInput:
    h5py = import_extra("h5py", "hdf5", path)
    with reading(path, _FORM):
        file = files.enter_context(h5py.File(path, "r", rdcc_nbytes=CACHE_BYTES))
        if "_NCProperties" not in file.attrs:
            return read_dataset(_chosen(h5py, file, path, variable))
        file.close()
    return read_netcdf(path, variable, files)


def _chosen(h5py: Any, file: Any, path: Path, variable: str | None) -> Any:
    """Soft and external links are followed. A dataset with several names counts once."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    names = sorted(links, key=lambda name: not isinstance(links[name], h5py.HardLink))
    if variable is not None:  # it may lie below a link to a group
        names.append(str(variable).strip("/") or "/")
    datasets, first_names = {}, dict[Any, str]()
    for name in names:
        item = file.get(name)
        if item is None and name in links and (variable is None or name == names[-1]):
            _report_broken(path, name, links[name], wanted=variable is not None)
        if isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "biufc":
            datasets[name] = item
            first_names.setdefault(item.id, name)
    lesser = describing_variables((name, item.attrs) for name, item in datasets.items())
    lesser |= datasets.keys() - first_names.values()
    shapes = {name: item.shape for name, item in datasets.items()}
    return datasets[choose(path, shapes, variable, lesser)]


def _report_broken(path: Path, name: str, link: Any, *, wanted: bool) -> None:
    target = f"{getattr(link, 'filename', '')} {getattr(link, 'path', '')}".strip()
    fault = f"{path}: {quoted(name)} leads to {quoted(target)}, which cannot be opened"
    if wanted:
        raise InputError(f"{fault}. Restore it.")
    note(f"{fault}, so it is left out.")


def read_dataset(dataset: Any) -> DenseInput:
    """An ``h5py.Dataset``. Its dimensions' labels are mode names, and their scales are labels."""
    with reading("the dataset", _FORM):
        where = dataset.file.filename
    with reading(where, _FORM):
        check_sources(dataset)
        stored = LazyArray(dataset, dataset.chunks, where, _FORM)
        cells = unpacked(stored, packing_of(dataset.attrs, dataset.dtype, where))
        names, labels = [], []
        for dimension, length in zip(dataset.dims, dataset.shape, strict=True):
            scale: Any = dimension[0] if len(dimension) else None
            names.append(dimension.label or (scale and scale.name.rpartition("/")[2]))
            is_real = scale and not text_of(scale.attrs.get("NAME")).startswith(_NO_COORDINATE)
            labels.append(
                coordinate_labels(names[-1], scale[...], scale.attrs, length) if is_real else None
            )
    labelled = any(each is not None for each in labels)
    return DenseInput(
        cells, distinct_names(names) if any(names) else None, tuple(labels) if labelled else None
    )


def check_sources(dataset: Any) -> None:
    """Refuse a dataset whose cells lie in files that are gone. HDF5 would give zeros for them."""
    what = f"The dataset {quoted(dataset.name)} of {dataset.file.filename}"
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        if not os.path.isfile(name) or os.path.getsize(name) < offset + min(size, left):
            raise InputError(f"{what} lies in {name}, which is absent or cut short. Restore it.")
        left -= min(size, left)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if "%b" in source.file_name + source.dset_name:  # a series, which ends where its files do
            continue
        with ExitStack() as files:
            inner = _source_dataset(dataset.file, source, files)
            bounds = source.src_space.get_select_bounds() if source.src_space.shape else None
            if inner is None or (bounds and any(map(int.__ge__, bounds[1], inner.shape))):
                raise InputError(
                    f"{what} is virtual, and its source {quoted(source.dset_name)} in "
                    f"{source.file_name} is absent or too small. Restore it."
                )
            check_sources(inner)


def _source_dataset(file: Any, source: Any, files: ExitStack) -> Any:
    """Looked for in the places where HDF5 looks, in its order."""
    name, inside = (text.replace("%%", "%") for text in (source.file_name, source.dset_name))
    if name == ".":
        return file.get(inside)
    own = os.path.dirname(os.path.abspath(file.filename))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", own).split(os.pathsep)
    places, short = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    places += [os.path.join(folder, short) for folder in (*filter(None, prefixes), own, "")]
    place = next(filter(os.path.isfile, places), None)
    return place and files.enter_context(type(file)(place, "r")).get(inside)
