"""``load_model``: the one place that knows every kind of model."""

from slabwise.errors import InputError, StoreError
from slabwise.methods.compress import model as tucker
from slabwise.methods.compress import train_model
from slabwise.methods.compress.model import TuckerModel
from slabwise.methods.compress.train_model import TrainModel
from slabwise.methods.cp.model import CPModel
from slabwise.methods.cp.storage import MODEL_KIND, STATE_KIND, read_fields
from slabwise.methods.factorgraph import model as factor_graph
from slabwise.methods.factorgraph.model import FactorGraphModel
from slabwise.methods.parafac2 import model as parafac2
from slabwise.methods.parafac2.model import Parafac2Model
from slabwise.methods.recommend import storage as recommend
from slabwise.methods.recommend.model import Recommender
from slabwise.methods.regress import model as regress
from slabwise.methods.regress.model import Regression
from slabwise.store import checkpoints
from slabwise.store.header import read_header
from slabwise.store.location import PathLike, locate
from slabwise.store.tensor import TENSOR_KINDS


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
    if header["kind"] == MODEL_KIND:
        return CPModel(**read_fields(header))
    if header["kind"] == STATE_KIND:
        from slabwise.methods.cp.checkpoint import model_of_state

        return model_of_state(header)
    if header["kind"] == tucker.KIND:
        return tucker.read_tucker(header)
    if header["kind"] == train_model.KIND:
        return train_model.read_train(header)
    if header["kind"] == parafac2.KIND:
        return parafac2.read_parafac2(header)
    if header["kind"] == recommend.KIND:
        return Recommender(**recommend.read_fields(header))
    if header["kind"] == factor_graph.KIND:
        return factor_graph.read_factor_graph(header)
    if header["kind"] == regress.KIND:
        return regress.read_regression(header)
    if header["kind"] in TENSOR_KINDS:
        raise InputError(f"{path} holds a tensor, not a model. Open it with open_tensor.")
    raise StoreError(f"{path} is of the unknown kind {header['kind']}. Upgrade Slabwise.")
