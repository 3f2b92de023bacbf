"""Results as a terminal and Jupyter show them. All HTML is escaped here."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

_UNSHOWN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_CELL = 'style="text-align:left;vertical-align:top"'
# Jupyter would typeset what stands between two dollar signs, but skips these classes.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'


def label_text(label: object) -> str:
    """A label on one line. A date at midnight has no time."""
    text = str(label).removesuffix(" 00:00:00")
    return text if text.isprintable() else repr(text)


class Summarised:
    """A result that prints as a title and named facts. A dataclass needs ``repr=False``."""

    def _summary(self) -> tuple[str, dict[str, str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text_view(*self._summary())

    def _repr_html_(self) -> str:
        return html_view(*self._summary())


def text_view(title: str, facts: Mapping[str, str]) -> str:
    return _shown("\n  ".join([title, *(f"{name}: {text}" for name, text in facts.items())]))


def _shown(text: str) -> str:
    """With escapes for what would steer a terminal, or cannot be encoded."""
    return _UNSHOWN.sub(lambda found: ascii(found[0])[1:-1], text)


def html_view(
    title: str,
    facts: Mapping[str, str],
    header: Sequence[str] = (),
    rows: Iterable[Sequence[str]] = (),
) -> str:
    """A title, named facts, and perhaps a table."""
    listed = "".join(
        f"<tr>{_cells('th', [name])}{_cells('td', [text])}</tr>" for name, text in facts.items()
    )
    body = "".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{_cells('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    return (
        f"<div {_NO_MATH}><p><strong>{html.escape(_shown(title))}</strong></p>"
        f"<table><tbody>{listed}</tbody></table>{table if header else ''}</div>"
    )


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag} {_CELL}>{html.escape(_shown(text))}</{tag}>" for text in texts)
