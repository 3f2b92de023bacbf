"""A CP model as text and as HTML."""

from typing import Any

import numpy as np

from slabwise.sizes import shape_text
from slabwise.views import html_view, label_text, text_view

_SAME = 0.99  # the factor match at which another start has found the same model
_MOST_WEIGHTS = 8
_MOST_COMPONENTS = 24
_TOP = 3


def _title(model: Any) -> str:
    return (
        f"CP model of rank {model.rank} for a {shape_text(model.shape)} tensor "
        f"({', '.join(model.mode_names)})"
    )


def _facts(model: Any) -> dict[str, str]:
    names, ending = model.mode_names, "converged" if model.converged else "not converged"
    bounded = [names[mode] for mode in model.non_negative]
    where = "" if len(bounded) == len(names) else f" in {', '.join(bounded)}"
    settings = [f"non-negative{where}"] * bool(bounded) + [f"l2={model.l2:g}"] * bool(model.l2)
    settings += ["unlisted cells are missing"] * (model.missing == "unlisted")
    facts = {
        "fit": f"{model.fit:.6f} after {model.n_iter} sweeps, {model.n_reads} reads ({ending})",
        "settings": "; ".join(settings),
        "data": model.preprocessing.text(names) if model.preprocessing else "",
        "rows with no observed cell": ", ".join(
            f"{len(rows):,} of {names[mode]}" for mode, rows in model.unobserved.items()
        ),
    }
    if matches := model.other_matches:
        facts["other starts"] = (
            f"{sum(match >= _SAME for match in matches)} of {len(matches)} found the same model "
            f"(lowest factor match {min(matches):.3f}, lowest fit {min(model.other_fits):.6f})"
        )
    return {name: text for name, text in facts.items() if text}


def model_text(model: Any) -> str:
    weights = [f"{weight:.5g}" for weight in model.weights[:_MOST_WEIGHTS]]
    facts = _facts(model) | {"weights": ", ".join(weights + ["..."] * (model.rank > _MOST_WEIGHTS))}
    return text_view(_title(model), facts)


def model_html(model: Any) -> str:
    """The facts, and for each component its weight and each mode's largest loadings."""
    indexes = [model.to_frame(mode).index for mode in range(len(model.shape))]

    def top(mode: int, component: int) -> str:
        column = model.factors[mode][:, component]
        best = np.argsort(-np.abs(column), kind="stable")[:_TOP]
        return ", ".join(f"{label_text(indexes[mode][row])} ({column[row]:.2f})" for row in best)

    rows = [
        [str(component), f"{weight:.5g}", *(top(mode, component) for mode in range(len(indexes)))]
        for component, weight in enumerate(model.weights[:_MOST_COMPONENTS])
    ]
    if model.rank > _MOST_COMPONENTS:
        rows.append([f"{model.rank - _MOST_COMPONENTS} more"])
    return html_view(_title(model), _facts(model), ["component", "weight", *model.mode_names], rows)
