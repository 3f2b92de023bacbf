from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parent.parent / "notebooks"
HASTE = "import gc, os; gc.set_threshold(100_000); os.fsync = os.fstat"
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
    import nbformat  # here, so that only the worker that runs these waits for it
    from nbclient import NotebookClient

    if path.stem == "ragged":
        request.getfixturevalue("real_data")
    book = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in book.cells), "Clear the outputs."
    book.cells.insert(0, nbformat.v4.new_code_cell(f"exec({HASTE!r}, {{}})"))
    options = {"timeout": 300, "shutdown_kernel": "immediate"}
    NotebookClient(book, resources={"metadata": {"path": tmp_path}}, **options).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    text = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    assert not [words for words in SHOWN[path.stem] if words not in text], text
    assert "Warning" not in text
    assert text.count("<Picture") + text.count("<Figure") == sum(
        "image/png" in o.get("data", {}) for o in outputs
    )
    assert not list(tmp_path.iterdir())
