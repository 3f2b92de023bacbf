import re
from pathlib import Path

import pytest

import slabwise as sw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_page_s_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:|#)([^)#]+)", text(page))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_notebook_is_listed():
    listed = re.findall(r"notebooks/(\w+\.ipynb)", text(ROOT / "docs/notebooks.md"))
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("notebooks/*.ipynb"))


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^- `slabwise\.(\w+)`$", text(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(sw.__all__)
