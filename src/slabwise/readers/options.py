"""How the user asked for a file to be read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from slabwise.errors import InputError
from slabwise.readers.files.text import check_encoding


@dataclass(frozen=True)
class Options:
    """The reading options of ``ingest``, which describes them."""

    modes: Sequence[Any] | None = None
    value: Any = None
    transform: str | None = None
    index_base: int | Sequence[int] | None = None
    shape: Sequence[int] | None = None
    variable: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    sep: str | None = None
    header: bool | None = None
    drop_missing: bool = False
    bucket: Any = None
    aggregate: str | None = None
    day_first: Mapping[str, bool] | None = None
    """By column, what the dates of a store's earlier files showed."""
    stacked: bool | None = None
    """Whether a store's earlier files were each a slice, so that a lone file is one too."""
    inherited: Collection[str] = ()
    """The options that a store remembers. They are passed over where they do not apply."""

    def __post_init__(self) -> None:
        if self.transform is not None:
            from slabwise.readers.storing.sorting import TRANSFORMS

            if self.transform not in list(TRANSFORMS):
                raise InputError(
                    f"transform must be one of {', '.join(TRANSFORMS)}, not {self.transform!r}."
                )
        if self.aggregate not in (None, "sum", "mean"):
            raise InputError(f'aggregate must be "sum" or "mean", not {self.aggregate!r:.60}.')
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.sep is not None and not (
            isinstance(self.sep, str) and self.sep and set(self.sep).isdisjoint('"\r\n\0')
        ):
            raise InputError(f'sep must be what splits cells, such as ";", not {self.sep!r:.60}.')
        if self.header is not None and not isinstance(self.header, bool):
            raise InputError(
                f"header must be True, False or None, not {self.header!r:.60}. Lines of text above "
                "the header are skipped as they are."
            )

    def only(self, takes: Collection[str], what: str) -> None:
        """Refuse any option that was given but is not in ``takes``: ``what`` would ignore it."""
        takes = (*takes, "aggregate") if "transform" in takes else takes  # both go with any sort
        takes = (*takes, *self.inherited, "inherited")
        for field in fields(self):
            if field.name not in takes and getattr(self, field.name) is not field.default:
                raise InputError(
                    f"{field.name} (--{field.name.replace('_', '-')}) does not apply to {what}. "
                    "Leave it out."
                )
