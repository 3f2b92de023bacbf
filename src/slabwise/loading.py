"""``load_model``: the one place that knows every kind of model. Each is imported if met."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from slabwise.errors import InputError, StoreError
from slabwise.store import checkpoints
from slabwise.store.header import Attributes, read_header
from slabwise.store.location import PathLike, locate
from slabwise.store.tensor import TENSOR_KINDS

if TYPE_CHECKING:
    from slabwise.methods.compress.model import TuckerModel
    from slabwise.methods.compress.train_model import TrainModel
    from slabwise.methods.cp.model import CPModel
    from slabwise.methods.factorgraph.model import FactorGraphModel
    from slabwise.methods.parafac2.model import Parafac2Model
    from slabwise.methods.recommend.model import Recommender
    from slabwise.methods.regress.model import Regression


def load_model(
    path: PathLike,
) -> (
    CPModel | TuckerModel | TrainModel | Parafac2Model | Recommender | Regression | FactorGraphModel
):
    """Read a saved model, or the model that a checkpoint has reached.

    Parameters
    ----------
    path : str or path
        A folder or an fsspec URL.

    Examples
    --------
    >>> sw.cp(np.ones((2, 3, 4)), 1).save("model.zarr")
    >>> sw.load_model("model.zarr").shape
    (2, 3, 4)
    """
    header = read_header(locate(path))
    if header["kind"] == checkpoints.KIND:
        if (state := checkpoints.latest_state(header)) is None:
            raise StoreError(f"The checkpoint {path} holds no sweep yet. Run the fit again.")
        header = state
    if header["kind"] in TENSOR_KINDS:
        raise InputError(f"{path} holds a tensor, not a model. Open it with open_tensor.")
    if (model := _read(header)) is None:
        raise StoreError(f"{path} is of the unknown kind {header['kind']}. Upgrade Slabwise.")
    return model


def _read(header: Attributes) -> Any:
    match header["kind"]:
        case "cp":
            from slabwise.methods.cp import model, storage

            return model.CPModel(**storage.read_fields(header))
        case "cp-state":
            from slabwise.methods.cp.checkpoint import model_of_state

            return model_of_state(header)
        case "tucker":
            from slabwise.methods.compress.model import read_tucker

            return read_tucker(header)
        case "tensor-train":
            from slabwise.methods.compress.train_model import read_train

            return read_train(header)
        case "parafac2":
            from slabwise.methods.parafac2.model import read_parafac2

            return read_parafac2(header)
        case "recommender":
            from slabwise.methods.recommend.model import Recommender
            from slabwise.methods.recommend.storage import read_fields

            return Recommender(**read_fields(header))
        case "factor-graph":
            from slabwise.methods.factorgraph.model import read_factor_graph

            return read_factor_graph(header)
        case "regression":
            from slabwise.methods.regress.model import read_regression

            return read_regression(header)
    return None
