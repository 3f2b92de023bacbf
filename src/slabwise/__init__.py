"""Factorise tensors that are too big for memory.

Only the names in ``__all__`` are public. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from slabwise.errors import ConvergenceWarning, InputError, SlabwiseError, StoreError
from slabwise.importing import collector_paused as _collector_paused
from slabwise.version import __version__ as __version__

if TYPE_CHECKING:
    from slabwise.engine.settings import Engine
    from slabwise.loading import load_model
    from slabwise.methods.algebra.cellwise import axpy, inner, norm, scale
    from slabwise.methods.algebra.products import outer, ttm, ttt, ttv
    from slabwise.methods.compress.model import TuckerModel
    from slabwise.methods.compress.product import compress, compress_replicas
    from slabwise.methods.compress.train import tensor_train
    from slabwise.methods.compress.train_model import TrainModel
    from slabwise.methods.compress.tucker import tucker
    from slabwise.methods.cp.diagnostics.comparing import core_consistency, factor_match
    from slabwise.methods.cp.diagnostics.halves import SplitHalf, split_half
    from slabwise.methods.cp.diagnostics.scan import RankScan, scan_ranks
    from slabwise.methods.cp.fit import cp, plan_cp
    from slabwise.methods.cp.hopm import hopm
    from slabwise.methods.cp.model import CPModel
    from slabwise.methods.cp.mttkrp.product import mttkrp
    from slabwise.methods.factorgraph.fit import fit_factor_graph
    from slabwise.methods.factorgraph.model import FactorGraphModel
    from slabwise.methods.paracomp.fit import paracomp
    from slabwise.methods.paracomp.sparse_factors import sparse_factor_cp
    from slabwise.methods.parafac2.fit import parafac2
    from slabwise.methods.parafac2.model import Parafac2Model
    from slabwise.methods.plan import Plan
    from slabwise.methods.preprocessing import preprocess
    from slabwise.methods.recommend.fit import explicit_als, implicit_als
    from slabwise.methods.recommend.model import Recommender
    from slabwise.methods.regress.fit import linear_regression, logistic_regression
    from slabwise.methods.regress.model import Regression
    from slabwise.readers.appending.append import append
    from slabwise.readers.graphs.graph import Graph
    from slabwise.readers.graphs.reading import read_graph
    from slabwise.readers.storing.ingesting import ingest
    from slabwise.readers.storing.saving import save_tensor
    from slabwise.store.tensor import Tensor, open_tensor

__all__ = [
    "CPModel",
    "ConvergenceWarning",
    "Engine",
    "FactorGraphModel",
    "Graph",
    "InputError",
    "Parafac2Model",
    "Plan",
    "RankScan",
    "Recommender",
    "Regression",
    "SlabwiseError",
    "SplitHalf",
    "StoreError",
    "Tensor",
    "TrainModel",
    "TuckerModel",
    "append",
    "axpy",
    "compress",
    "compress_replicas",
    "core_consistency",
    "cp",
    "explicit_als",
    "factor_match",
    "fit_factor_graph",
    "hopm",
    "implicit_als",
    "ingest",
    "inner",
    "linear_regression",
    "load_model",
    "logistic_regression",
    "mttkrp",
    "norm",
    "open_tensor",
    "outer",
    "paracomp",
    "parafac2",
    "plan_cp",
    "preprocess",
    "read_graph",
    "save_tensor",
    "scale",
    "scan_ranks",
    "sparse_factor_cp",
    "split_half",
    "tensor_train",
    "ttm",
    "ttt",
    "ttv",
    "tucker",
]

_HOMES = {
    "CPModel": "methods.cp.model",
    "Engine": "engine.settings",
    "FactorGraphModel": "methods.factorgraph.model",
    "Graph": "readers.graphs.graph",
    "Parafac2Model": "methods.parafac2.model",
    "Plan": "methods.plan",
    "RankScan": "methods.cp.diagnostics.scan",
    "Recommender": "methods.recommend.model",
    "Regression": "methods.regress.model",
    "SplitHalf": "methods.cp.diagnostics.halves",
    "Tensor": "store.tensor",
    "TrainModel": "methods.compress.train_model",
    "TuckerModel": "methods.compress.model",
    "append": "readers.appending.append",
    "axpy": "methods.algebra.cellwise",
    "compress": "methods.compress.product",
    "compress_replicas": "methods.compress.product",
    "core_consistency": "methods.cp.diagnostics.comparing",
    "cp": "methods.cp.fit",
    "explicit_als": "methods.recommend.fit",
    "factor_match": "methods.cp.diagnostics.comparing",
    "fit_factor_graph": "methods.factorgraph.fit",
    "hopm": "methods.cp.hopm",
    "implicit_als": "methods.recommend.fit",
    "ingest": "readers.storing.ingesting",
    "inner": "methods.algebra.cellwise",
    "linear_regression": "methods.regress.fit",
    "load_model": "loading",
    "logistic_regression": "methods.regress.fit",
    "mttkrp": "methods.cp.mttkrp.product",
    "norm": "methods.algebra.cellwise",
    "open_tensor": "store.tensor",
    "outer": "methods.algebra.products",
    "paracomp": "methods.paracomp.fit",
    "parafac2": "methods.parafac2.fit",
    "plan_cp": "methods.cp.fit",
    "preprocess": "methods.preprocessing",
    "read_graph": "readers.graphs.reading",
    "save_tensor": "readers.storing.saving",
    "scale": "methods.algebra.cellwise",
    "scan_ranks": "methods.cp.diagnostics.scan",
    "sparse_factor_cp": "methods.paracomp.sparse_factors",
    "tensor_train": "methods.compress.train",
    "split_half": "methods.cp.diagnostics.halves",
    "ttm": "methods.algebra.products",
    "ttt": "methods.algebra.products",
    "ttv": "methods.algebra.products",
    "tucker": "methods.compress.tucker",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'slabwise' has no attribute {name!r}")
    with _collector_paused():
        home = importlib.import_module(f"slabwise.{_HOMES[name]}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
