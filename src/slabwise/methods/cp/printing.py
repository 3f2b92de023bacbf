"""A CP model as text, as HTML, and as a table of its largest loadings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.methods.cp.doubts import twins, unfinished, unfounded_cells, unsound_components
from slabwise.methods.cp.fitted import Fitted
from slabwise.sizes import count_text, shape_text
from slabwise.store.matrices import largest_rows
from slabwise.store.unread_labels import labels_at
from slabwise.views import html_view, label_text, text_view

_SAME = 0.99  # the factor match at which another start has found the same model
_MOST_WEIGHTS = 8
_MOST_COMPONENTS = 24
_TOP = 3


def _title(model: Fitted) -> str:
    return (
        f"CP model of rank {model.rank} for a {shape_text(model.shape)} tensor "
        f"({', '.join(model.mode_names)})"
    )


def _fit_text(model: Fitted) -> str:
    work = f"after {count_text(model.n_iter, 'sweep')}, {count_text(model.n_reads, 'read')}"
    if model.n_updated:
        slices = "slice" if model.n_updated == 1 else f"{model.n_updated:,} slices"
        return f"{model.fit:.6f} on the {slices} of the last update alone, {work}"
    return f"{model.fit:.6f} {work} ({'converged' if model.converged else 'not converged'})"


def _loss_text(model: Fitted) -> str:
    if model.loss == "gaussian":
        return ""
    delta = f" with delta {model.delta:.4g}" if model.delta else ""
    return model.loss + delta + (f", deviance {model.deviance:,.7g}" if model.deviance else "")


def _settings(model: Fitted) -> Iterator[str]:
    names, modes = model.mode_names, {"non-negative": list(model.non_negative)}
    for mode, own in model.constraints.items():
        for each in own:
            if each != "non_negative":
                text = each if isinstance(each, str) else f"{each[0]}={each[1]:g}"
                modes.setdefault(text, []).append(mode)
    for text, held in modes.items():
        where = "" if len(held) == len(names) else f" in {', '.join(names[n] for n in held)}"
        yield from [text + where] * bool(held)
    yield from [f"l2={model.l2:g}"] * bool(model.l2)
    yield from ["unlisted cells are missing"] * (model.missing == "unlisted")


def _facts(model: Fitted) -> dict[str, str]:
    names, explained = model.mode_names, model.explained_variance
    steps = [f"values after the transform {model.transform}"] * bool(model.transform)
    steps += [model.preprocessing.text(names)] if model.preprocessing else []
    facts = {
        "fit": _fit_text(model),
        "loss": _loss_text(model),
        "explained variance": "" if explained is None else f"{explained:.2%}",
        "start": model.start,
        "settings": "; ".join(_settings(model)),
        "data": "; ".join(steps),
        "rows with no observed cell": ", ".join(
            f"{len(rows):,} of {names[mode]}" for mode, rows in model.unobserved.items()
        ),
    }
    if matches := model.other_matches:
        facts["other starts"] = (
            f"{sum(match >= _SAME for match in matches)} of {len(matches)} found the same model "
            f"(lowest factor match {min(matches):.3f}, lowest fit {min(model.other_fits):.6f})"
        )
    kinds = (unfinished, unsound_components, twins, unfounded_cells)
    facts["doubts"] = "\n    ".join(message for kind in kinds for message in kind(model))
    return {name: text for name, text in facts.items() if text}


def model_text(model: Fitted) -> str:
    weights = [f"{weight:.5g}" for weight in model.weights[:_MOST_WEIGHTS]]
    facts = _facts(model) | {"weights": ", ".join(weights + ["..."] * (model.rank > _MOST_WEIGHTS))}
    return text_view(_title(model), facts)


def model_html(model: Fitted) -> str:
    """The facts, and for each component its weight and each mode's largest loadings."""
    largest = [_largest(model, mode, _TOP) for mode in range(len(model.shape))]

    def top(mode: int, component: int) -> str:
        pairs = largest[mode][component] if model.weights[component] else []
        return ", ".join(f"{label_text(label)} ({loading:.2f})" for label, loading in pairs)

    rows = [
        [str(component), f"{weight:.5g}", *(top(mode, component) for mode in range(len(largest)))]
        for component, weight in enumerate(model.weights[:_MOST_COMPONENTS])
    ]
    if model.rank > _MOST_COMPONENTS:
        rows.append([f"{model.rank - _MOST_COMPONENTS} more"])
    return html_view(_title(model), _facts(model), ["component", "weight", *model.mode_names], rows)


def top_table(model: Fitted, n: int) -> Any:
    import pandas as pd

    largest, rows = [_largest(model, mode, n) for mode in range(len(model.factors))], []
    for component in np.flatnonzero(model.weights > 0):
        for name, own in zip(model.mode_names, largest, strict=True):
            rows += [(component, name, label, loading) for label, loading in own[component]]
    table = pd.DataFrame(rows, columns=["component", "mode", "label", "loading"], dtype=object)
    return table.astype({"component": int, "mode": str, "loading": float})


def _largest(model: Fitted, mode: int, n: int) -> list[list[tuple[Any, float]]]:
    """For each component, the labels and loadings that are largest in size."""
    import pandas as pd

    best = largest_rows(factor := model.factors[mode], n).T
    labels = iter(pd.Index(labels_at(model.labels, mode, best.ravel())))
    loadings = factor[best, np.arange(model.rank)[:, None]]
    return [[(next(labels), loading) for loading in own] for own in loadings]
