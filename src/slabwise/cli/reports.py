"""Tensors, models, tables and files, as a command reports them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from slabwise.errors import without_secrets
from slabwise.views import label_text


@dataclass(frozen=True)
class Report:
    """A command's result, for people and for ``--json``."""

    text: str
    fields: dict[str, Any]


def files_report(*paths: Any) -> Report:
    return Report("\n".join(f"Wrote {path}" for path in paths), {"files": list(map(str, paths))})


def json_rows(table: Any) -> list[dict[str, Any]]:
    """NaN is null."""
    return json.loads(table.to_json(orient="records", double_precision=15, date_format="iso"))


def tensor_report(tensor: Any) -> Report:
    names = ("path", "shape", "ndim", "nnz", "is_sparse", "slab_mode", "mode_names", "transform")
    fields = {"kind": "tensor", "dtype": str(tensor.dtype)} | _fields(tensor, names)
    return Report(repr(tensor), fields | {"path": without_secrets(tensor.path)})


def model_report(model: Any) -> Report:
    """It goes by the name of the model's class: to name the classes would import every method."""
    reports: dict[str, Callable[[Any], Report]] = {
        "CPModel": cp_report,
        "FactorGraphModel": _factor_graph_report,
        "Parafac2Model": _parafac2_report,
        "Recommender": _recommender_report,
        "Regression": _regression_report,
        "TrainModel": partial(_compressed_report, "tensor-train"),
        "TuckerModel": partial(_compressed_report, "tucker"),
    }
    return reports[type(model).__name__](model)


def cp_report(model: Any, n_top: int = 3) -> Report:
    """The model's summary and, for modes that have labels, each component's top ones."""
    from slabwise.store.unread_labels import labelled_modes

    names = ("shape", "rank", "fit", "n_iter", "converged", "n_reads", "mode_order", "mode_names")
    fields = {"kind": "cp", "weights": model.weights.tolist()} | _fields(model, names)
    fields |= _fields(model, ("non_negative", "l2", "missing", "other_fits", "other_matches"))
    fields |= _fields(model, ("runaways", "doubts", "explained_variance", "transform", "n_updated"))
    fields |= _fields(model, ("loss", "deviance", "delta"))
    fields["constraints"] = {model.mode_names[m]: own for m, own in model.constraints.items()}
    fields["n_unobserved"] = {model.mode_names[m]: len(r) for m, r in model.unobserved.items()}
    lines = [repr(model)]
    labelled = [model.mode_names[mode] for mode in labelled_modes(model.labels)]
    if labelled:
        top = model.top(n_top)
        for component, rows in top[top["mode"].isin(labelled)].groupby("component"):
            lines.append(f"\nComponent {component}, weight {model.weights[component]:.5g}")
            for name, best in rows.groupby("mode", sort=False):
                text = ", ".join(map(_loading_text, best["label"], best["loading"]))
                lines.append(f"  {name:<{max(map(len, labelled))}}  {text}")
    return Report("\n".join(lines), fields)


def _compressed_report(kind: str, model: Any) -> Report:
    names = ("shape", "ranks", "fit", "compression_ratio", "n_reads", "mode_names", "transform")
    return Report(repr(model), {"kind": kind} | _fields(model, names))


def _parafac2_report(model: Any) -> Report:
    names = ("shape", "rank", "fit", "n_iter", "converged", "n_reads", "doubts", "transform")
    fields = {"kind": "parafac2", "weights": model.weights.tolist()}
    return Report(repr(model), fields | _fields(model, names))


def _recommender_report(model: Any) -> Report:
    names = ("shape", "nnz", "rank", "alpha", "l2", "n_iter", "history", "global_mean")
    return Report(repr(model), {"kind": "recommender"} | _fields(model, names))


def _factor_graph_report(model: Any) -> Report:
    names = ("accuracy", "f1", "parts", "cut_fraction", "cut_edges", "n_iter", "converged")
    fields = {"kind": "factor-graph", "n_nodes": len(model.marginals)} | _fields(model, names)
    return Report(repr(model), fields | {"classes": model.classes.tolist()})


def _regression_report(model: Any) -> Report:
    summary = model.summary()
    names = ("family", "target", "weights", "features", "classes", "loss", "n_iter", "converged")
    fields = _fields(model, (*names, "n_rows", "n_dropped", "n_reads", "solver", "l2"))
    for name in ("coef", "stderr", "intercept", "intercept_stderr"):
        fields[name] = _json_numbers(getattr(model, name))
    fields["statistics"] = _json_numbers(summary.statistics)
    return Report(repr(summary), {"kind": "regression"} | fields)


def _json_numbers(numbers: Any) -> Any:
    """A number, or numbers by name. JSON has no NaN or infinity, so they become null."""
    if isinstance(numbers, float):
        return numbers if math.isfinite(numbers) else None
    return {str(name): _json_numbers(each) for name, each in numbers.items()}


def plan_report(plan: Any) -> Report:
    return Report(repr(plan), _fields(plan, ("n_tasks", "n_reads", "peak_memory", "memory")))


def _fields(result: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names}


def _loading_text(label: Any, loading: float) -> str:
    return f"{label_text(label)} ({loading:.2f})"
