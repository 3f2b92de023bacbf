"""Sphinx's settings. The site is the README, the pages and the notebooks, as they lie.

Its contents come from the README's table of pages, so a new page needs only a row there.
"""

import gc
import json
import re
import shutil
from pathlib import Path

import slabwise

project, release = "Slabwise", slabwise.__version__
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "benchmarks", "site", "src", "tests"]  # not even to be walked
source_suffix = {".md": "markdown", ".ipynb": "markdown"}
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
smartquotes = False  # or --flag would get a dash

default_role = "py:obj"
autodoc_typehints = "none"  # the docstrings have them, in plainer words
autodoc_default_options = {"members": True, "inherited-members": "BaseException"}
napoleon_google_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_show_sphinx = html_use_index = html_domain_indices = False
html_copy_source = False


def contents(readme):
    """A list for each bold row of the table, of the pages below it; and one of the notebooks."""
    _, *parts = re.split(r"^\| \*\*(.+?)\*\* \|", readme, flags=re.MULTILINE)
    lists = {
        title: re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", rows, re.MULTILINE)
        for title, rows in zip(parts[::2], parts[1::2], strict=True)
    }
    entries = {title: [f"{a} <{b}>" for a, b in pages] for title, pages in lists.items()}
    entries["Worked examples"] = [":glob:", "notebooks/*"]
    return "".join(
        "\n".join(["\n```{toctree}", ":hidden:", f":caption: {title}", *lines, "```\n"])
        for title, lines in entries.items()
    )


def notebook_page(text, name):
    """The cells as Markdown. They are not run here, since the tests run them."""
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    blocks = [f"```python\n{source}\n```" if kind == "code" else source for kind, source in cells]
    blocks.insert(1, f"To see the results, {{download}}`get the notebook </{name}.ipynb>`.")
    return "\n\n".join(blocks)


def with_docstrings(page):
    """Each list item that is just a name, such as ``- `slabwise.cp` ``, becomes its docstring."""

    def directive(match):
        is_class = match[1].rpartition(".")[2][0].isupper()
        return f"```{{eval-rst}}\n.. auto{'class' if is_class else 'function'}:: {match[1]}\n```"

    return re.sub(r"^- `(slabwise\.[\w.]+)`$", directive, page, flags=re.MULTILINE)


def prepare(app, name, source):
    if name == root_doc:
        source[0] += contents(source[0])
    elif name == "docs/api":
        source[0] = with_docstrings(source[0])
    elif name.startswith("notebooks/"):
        source[0] = notebook_page(source[0], name)


def skip_foreign(app, what, name, member, skip, options):
    """scikit-learn's own methods are in its manual."""
    return (getattr(member, "__module__", None) or "").startswith("sklearn") or None


def add_front_page(app, error):
    if error is None and app.builder.name == "html":
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    gc.disable()  # the build is short, and would spend much of its time collecting
    app.connect("source-read", prepare)
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("build-finished", add_front_page)
