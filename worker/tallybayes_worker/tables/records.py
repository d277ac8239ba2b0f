"""What every file format gives: records with their line numbers, and what reading needs to know."""

import datetime
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from tallybayes import limits
from tallybayes.errors import InputError
from tallybayes.spec import Spec
from tallybayes.values import fold, plain

Note = Callable[[str], None]  # tells the user of a choice that was made for them
T = TypeVar("T")

ROW_CHARS = limits.ENTRY_BYTES
HEAD_ROWS = 1000  # the start of a file, by which its layout is judged
HEAD_CHARS = 2**20
_PLAIN = frozenset({str, int, float, bool, type(None)})
_UNPACKED_FREELY = 64 * 2**20
_COMPRESSION_RATIO = 200  # real tables reach about 30


class Record(NamedTuple):
    line: int
    row: dict[str, Any]
    size: int  # in characters, roughly
    error: str | None = None  # why the line is no row at all
    original: dict[str, Any] | None = None  # as written, where `row` had its values rewritten


@dataclass(frozen=True)
class ReadOptions:
    """What the user has said of a file."""

    encoding: str | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = None
    decimal: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Wanted:
    """The names by which the header is recognised, the label's first."""

    names: Collection[str] = ()
    numeric: Collection[str] | None = None  # None: any other column that looks it
    moments: Collection[str] = ()  # the datetime features

    @property
    def label(self) -> str:
        return next(iter(self.names), "")

    @classmethod
    def of(cls, spec: Spec) -> "Wanted":
        numeric = [name for name, f in spec.features.items() if f.numeric]
        moments = [name for name, f in spec.features.items() if f.kind == "datetime"]
        return cls(
            [spec.label, *spec.features, *spec.extra_fields, *filter(None, [spec.id_field])],
            numeric,
            moments,
        )

    @classmethod
    def by_any(cls, specs: Sequence[Spec]) -> "Wanted":
        each = [cls.of(spec) for spec in specs]
        return cls(
            list(dict.fromkeys(name for wanted in each for name in wanted.names)),
            [name for wanted in each for name in wanted.numeric or ()],
            [name for wanted in each for name in wanted.moments],
        )

    def alone(self, records: list[Record]) -> list[Record]:
        """Records that were read for several specs, less what was rewritten only for the others."""
        rewritten = {*map(fold, [*(self.numeric or ()), *self.moments])}

        def restored(record: Record) -> Record:
            if not (original := record.original):
                return record
            cells = record.row.items()
            as_read = {
                n: str(original[n]) for n, cell in cells if cell and fold(n) not in rewritten
            }
            return record._replace(row=record.row | as_read)

        return list(map(restored, records))


class FileError(InputError):
    """The file as a whole cannot be read. Whoever opened it adds its name."""


def needs_extra(extra: str, what: str) -> FileError:
    return FileError(f"{what} needs the {extra} extra: pip install 'tallybayes[{extra}]'")


def too_long(what: str) -> FileError:
    return FileError(f"{what} is over the limit of {ROW_CHARS:,} characters")


def check_unpacked_size(what: str, packed: int, unpacked: int) -> None:
    """Refuse a small part of a file that would fill the memory once it is decompressed."""
    if unpacked > max(_UNPACKED_FREELY, _COMPRESSION_RATIO * packed):
        raise FileError(
            f"{what} unpacks to {unpacked // 2**20:,} MiB, over the limit of "
            f"{_COMPRESSION_RATIO} times its packed size; save the table as CSV"
        )


def peek(
    items: Iterator[T],
    size: Callable[[T], int],
    most: int = HEAD_ROWS,
    most_size: int = HEAD_CHARS,
) -> tuple[list[T], Iterator[T]]:
    """The first few items, and then all of them."""
    head = []
    for item in islice(items, most):
        head.append(item)
        if (most_size := most_size - size(item)) < 0:
            break
    return head, chain(head, items)


class Cells(NamedTuple):
    """One line of a delimited file, or one row of a sheet, before it is given names."""

    line: int
    cells: list[str]
    error: str | None = None


class StoredNumber(str):
    """A workbook's cell that holds a number, and so is in plain form whatever the texts are in."""

    __slots__ = ()


def is_decoded(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def as_written(value: Any, moments: Collection[str] = (), name: str = "") -> Any:
    """A typed value, or a row of them, as a CSV file would hold it.

    Stored categories have midnight as a bare date. The fields in `moments` keep its offset.
    """
    if isinstance(value, dict):
        return {
            key: item if type(item) in _PLAIN else as_written(item, moments, f"{name}.{key}")
            for key, item in value.items()
        }
    midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    if midnight and fold(name[1:]) not in moments:
        return value.date().isoformat()
    return plain(value)
