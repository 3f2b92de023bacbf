"""``TrainModel``: the result of `tensor_train`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_mode
from slabwise.methods.compress.compressed import CompressedModel
from slabwise.methods.compress.networks import Train
from slabwise.methods.peers import peer
from slabwise.readers.preprocessed import Preprocessing, read_preprocessing
from slabwise.sizes import shape_text
from slabwise.store.header import Attributes
from slabwise.store.labels import Labels, read_labels, write_labels
from slabwise.store.location import PathLike
from slabwise.store.models import read_member, write_group
from slabwise.store.writing import new_store

KIND = "tensor-train"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrainModel(CompressedModel):
    """A chain of three-way cores. A cell is the product of one matrix from each.

    ``model[...]`` gives a region, by integers and slices, without making the rest.

    Attributes
    ----------
    cores : list of numpy.ndarray
        For mode n, an array of the shape ``(ranks[n], length, ranks[n + 1])``.
    ranks : tuple of int
        With a 1 at each end, as in TensorLy.
    fit : float
        ``1 - ‖X - M‖ / ‖X‖``.
    n_reads : int
        The trips over the data.
    mode_names : tuple of str
    labels : tuple
        For each mode, an array of its labels, or None.
    transform : str or None
        That of the store that was fitted. The model's values are after it.

    Examples
    --------
    >>> model = sw.tensor_train(np.arange(24).reshape(2, 3, 4), error=1e-6)
    >>> model[1, :, 0].round(6)
    array([12., 16., 20.])
    """

    cores: list[np.ndarray]
    fit: float
    n_reads: int
    mode_names: tuple[str, ...]
    labels: Labels
    preprocessing: Preprocessing | None = None
    transform: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return (1, *(core.shape[2] for core in self.cores))

    @property
    def _network(self) -> Train:
        return Train(self.cores)

    def to_frame(self, mode: int | str) -> Any:
        """One mode's core: a row for each label and ``left`` rank, a column a ``right`` rank."""
        import pandas as pd

        from slabwise.lookup import label_index

        mode = check_mode(mode, self.mode_names)
        left, length, right = (core := self.cores[mode]).shape
        labels = label_index(self.labels[mode], length, self.mode_names[mode])
        index = pd.MultiIndex.from_product([labels, pd.RangeIndex(left, name="left")])
        cells = core.transpose(1, 0, 2).reshape(-1, right)
        return pd.DataFrame(cells, index, pd.RangeIndex(right, name="right"), copy=True)

    def to_tensorly(self) -> Any:
        """A copy in float64, as TensorLy's ``TTTensor``."""
        tensorly = peer("tensorly")
        return tensorly.tt_tensor.TTTensor([tensorly.tensor(c.astype(float)) for c in self.cores])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as a store, in a folder or at an fsspec URL. See `load_model`."""
        with new_store(path, KIND, overwrite=overwrite) as (location, attributes):
            write_group(location, "cores", dict(enumerate(self.cores)))
            attributes |= write_labels(location, self.mode_names, self.labels)
            attributes |= self.preprocessing.write(location) if self.preprocessing else {}
            attributes |= {
                name: getattr(self, name)
                for name in ("shape", "ranks", "fit", "n_reads", "transform")
            }

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = (
            f"Tensor train of ranks {', '.join(map(str, self.ranks[1:-1]))} for a "
            f"{shape_text(self.shape)} tensor ({', '.join(self.mode_names)})"
        )
        return title, self._facts()


def read_train(header: Attributes) -> TrainModel:
    shapes = zip(header["ranks"], header["shape"], header["ranks"][1:], strict=False)
    return TrainModel(
        cores=[read_member(header, f"cores/{mode}", *shape) for mode, shape in enumerate(shapes)],
        fit=header["fit"],
        n_reads=header["n_reads"],
        mode_names=tuple(header["mode_names"]),
        labels=read_labels(header),
        preprocessing=read_preprocessing(header),
        transform=header.get("transform"),
    )
