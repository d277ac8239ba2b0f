"""What every file format gives: records with their line numbers, and what reading needs to know."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from tallybayes.errors import InputError
from tallybayes.spec import Spec
from tallybayes.values import fold

T = TypeVar("T")


class FileError(InputError):
    """The file as a whole cannot be read. Whoever opened it adds its name."""


class Record(NamedTuple):
    line: int
    row: dict[str, Any]
    size: int  # in characters, roughly
    error: str | None = None  # why the line is no row at all
    original: dict[str, Any] | None = None  # as written, where `row` had its values rewritten

    def rejected(self, error: str) -> "Record":
        return Record(self.line, {}, self.size, error)

    def rewritten(self, cells: dict[str, str]) -> "Record":
        return self._replace(row=self.row | cells, original=self.original or self.row)


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said of a file."""

    encoding: str | None = None
    delimiter: str | None = None
    columns: Sequence[str] | None = None
    decimal: str | None = None
    sheet: str | None = None


class Wanted(NamedTuple):
    """The columns that the reader looks for."""

    names: Sequence[str] = ()  # by which the header is recognised, the label's first
    numeric: Collection[str] | None = None  # folded; None for any other column that looks it
    moments: Collection[str] = ()  # the datetime features, folded

    @property
    def label(self) -> str:
        return self.names[0] if self.names else ""

    @classmethod
    def of(cls, *specs: Spec) -> "Wanted":
        names = [n for s in specs for n in (s.label, *s.features, *s.extra_fields, s.id_field) if n]
        features = [item for spec in specs for item in spec.features.items()]
        numeric = {fold(name) for name, feature in features if feature.numeric}
        moments = {fold(name) for name, feature in features if feature.kind == "datetime"}
        return cls(list(dict.fromkeys(names)), numeric, moments)

    def alone(self, records: list[Record]) -> list[Record]:
        """Records that were read for several specs, less what was rewritten only for the others."""
        rewritten = {*(self.numeric or ()), *self.moments}

        def restored(record: Record, original: dict[str, Any]) -> Record:
            others = [name for name in original if record.row[name] and fold(name) not in rewritten]
            return record._replace(row=record.row | {name: str(original[name]) for name in others})

        return [restored(each, each.original) if each.original else each for each in records]


@dataclass
class Reading:
    """What the reader of any format goes by."""

    options: ReadOptions
    wanted: Wanted
    note: Callable[[str], None]  # tells the user of a choice that was made for them


def peek(
    items: Iterator[T], size: Callable[[T], int], most: int = 1000, most_size: int = 2**20
) -> tuple[list[T], Iterator[T]]:
    """The first few items, and then all of them. By default, enough to judge a file's layout."""
    head = []
    for item in islice(items, most):
        head.append(item)
        if (most_size := most_size - size(item)) < 0:
            break
    return head, chain(head, items)
