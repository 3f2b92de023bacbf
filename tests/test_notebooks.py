from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parent.parent / "notebooks"
SHOWN = {
    "compression": [
        "Tucker model of ranks",
        "within 0.1%: True",
        "Tensor train of ranks",
        "soot is kept: True",
    ],
    "factor_graph": ["(converged)", "Edges add over 20 points: True", "whole graph's labels: True"],
    "ragged": ["PARAFAC2 model of rank 3", "same cross-products: True"],
    "recommend": ["Recommender of rank 8", "jazz-", "10 of the newcomer's ten are jazz"],
    "regression": ["purpose[travel]", "lbfgs agrees: True", "gd agrees: True", '"boat" in column'],
    "flights": ["fit: 0.96", "Saturday", "2013-11-28"],
    "flights_daily": ["08 Feb, 09 Feb,", "on the slice of the last update"],
    "fluorescence": ["Suggested rank: 3", "find the same components", "true amounts: True"],
    "cluster": ["of a budget of 60MB", "needs a memory budget of at least", "(converged)"],
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_it_says(path, tmp_path, request):
    if path.stem == "ragged":
        request.getfixturevalue("real_data")
    book = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in book.cells), "Clear the outputs."
    NotebookClient(book, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    text = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    assert not [words for words in SHOWN[path.stem] if words not in text], text
    assert "Warning" not in text
    assert text.count("<Picture") + text.count("<Figure") == sum(
        "image/png" in o.get("data", {}) for o in outputs
    )
    assert not list(tmp_path.iterdir())
