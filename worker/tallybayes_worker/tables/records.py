"""What every file format gives: records with their line numbers, and what reading needs to know."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import regex

from tallybayes import limits
from tallybayes.errors import InputError
from tallybayes.features.datetime import COMPACT_TIME
from tallybayes.spec import Spec
from tallybayes.values import fold, quote

T = TypeVar("T")

ROW_CHARS = limits.ENTRY_BYTES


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
    def of(cls, *specs: Spec) -> "Wanted":
        names = [n for s in specs for n in (s.label, *s.features, *s.extra_fields, s.id_field) if n]
        features = [item for spec in specs for item in spec.features.items()]
        numeric = [name for name, f in features if f.numeric]
        moments = [name for name, f in features if f.kind == "datetime"]
        return cls(list(dict.fromkeys(names)), numeric, moments)

    def alone(self, records: list[Record]) -> list[Record]:
        """Records that were read for several specs, less what was rewritten only for the others."""
        rewritten = {*map(fold, [*(self.numeric or ()), *self.moments])}

        def restored(record: Record) -> Record:
            original = record.original or {}
            others = [name for name in original if record.row[name] and fold(name) not in rewritten]
            return record._replace(row=record.row | {name: str(original[name]) for name in others})

        return [restored(record) if record.original else record for record in records]


@dataclass
class Reading:
    """What the reader of any format goes by."""

    options: ReadOptions
    wanted: Wanted
    note: Callable[[str], None]  # tells the user of a choice that was made for them


class FileError(InputError):
    """The file as a whole cannot be read. Whoever opened it adds its name."""


def too_long(what: str) -> FileError:
    return FileError(f"{what} is over the limit of {ROW_CHARS:,} characters")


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


class StoredNumber(str):
    """A workbook's cell that holds a number, and so is in plain form whatever the texts are in."""

    __slots__ = ()


def is_decoded(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


# Numbers and dates as people write them, put in plain form where that takes no guessing.


_SPACES = " \u00a0\u202f'\u2019"
_UNUSUAL = {".": re.compile(f"[,\u2212{_SPACES}]"), ",": re.compile(f"[.,\u2212{_SPACES}]")}
_NEGATIVE = re.compile(r"\s*(?:\((.+)\)|(.+)[-\u2212])\s*")  # as accountants write it
_BRACKETS = re.compile(r"\(([\d.,]+)\)")  # a spreadsheet leaves the currency outside: $ (5.00)

_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|[SND][EOK]K|kr\.?|Rs\.?"
_WITH_UNIT = regex.compile(
    rf"(?P<sign>[-+\u2212]?)(?:(?P<before>{_CURRENCY})\s?)?"
    rf"(?P<number>[-\u2212]?[.,]?\d(?:[\d.,{_SPACES}]{{0,40}}\d)?)"
    r"(?P<minus>-)?\s?(?P<after>[%‰°\p{Sc}\p{L}][\p{L}\p{Sc}/²³.]{0,11})?"
)
_SERIAL = re.compile(r"\d{5}([.,]\d+)?")  # a spreadsheet's number for a date
_MULTIPLIERS = frozenset({"k", "K", "M", "B", "bn", "mn", "million", "billion", "thousand"})


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)"
    return re.compile(rf"[-+\u2212]?(?=.?\d){whole}(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    mark: str.maketrans({**dict.fromkeys(_SPACES + group), mark: ".", "\u2212": "-"})
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class _Notation:
    """How one column writes its numbers."""

    mark: str  # the decimal mark, or "" if nothing so far has shown one
    usual_mark: str  # in files with this delimiter
    unit: str

    def plain(self, cell: str) -> str:
        """The number in plain form. What is no number in this notation stays as it is."""
        if isinstance(cell, StoredNumber):
            return cell
        number = _without(self.unit, cell) if self.unit else cell
        if not _UNUSUAL[self.mark or "."].search(number):
            return number
        readings, mark = _readings(number), self.mark or self.usual_mark
        if not self.mark and len(readings) == 1:
            return next(iter(readings.values()))
        if mark in readings and (self.mark or mark == "," or "," not in number):
            return readings[mark]
        return cell


def in_plain_form(records: Iterator[Record], delimiter: str, reading: Reading) -> Iterator[Record]:
    """Each column's notation is judged by the first rows."""
    head, records = peek(records, lambda record: record.size)
    head, moments = [record for record in head if record.row], {*map(fold, reading.wanted.moments)}
    names = list(head[0].row) if head else []
    dates = [name for name in names if fold(name) in moments]
    numbers = [
        (name, notation.plain, bool if notation.unit else _UNUSUAL[notation.mark or "."].search)
        for name, notation in _notations(names, head, delimiter, reading).items()
    ]

    def rewritten(record: Record) -> Record:
        row = record.row
        if changes := row and {n: plain(row[n]) for n, plain, needs in numbers if needs(row[n])}:
            record = record.rewritten(changes)
        for name in dates:  # those that a datetime feature would take for epoch times
            if _SERIAL.fullmatch(cell := record.row.get(name, "").strip()):
                error = "it looks like a spreadsheet's number for a date; write ISO 8601"
                return record.rejected(f"{name}: {error}")
            if COMPACT_TIME.fullmatch(cell):
                record = record.rewritten({name: f"{cell[:8]}T{cell[8:]}"})
        return record

    return map(rewritten, records)


def _notations(
    names: list[str], head: list[Record], delimiter: str, reading: Reading
) -> dict[str, _Notation]:
    """Of each column that the spec takes for numbers or, without a spec, that looks it."""
    wanted, given, columns, units = reading.wanted, reading.options.decimal, {}, {}
    named = {*map(fold, wanted.names if wanted.numeric is None else wanted.numeric)}
    for name in names:
        if (fold(name) in named) == (wanted.numeric is None):
            continue
        cells = {record.line: _as_evidence(record.row[name]) for record in head}
        if unit := _unit(cells.values()):
            cells = {line: _without(unit, cell) for line, cell in cells.items()}
        if wanted.numeric or _mostly_numbers(cells.values()):
            columns[name], units[name] = cells, unit
            if unit:
                reading.note(f"{quote(name)} is read as numbers, without the {quote(unit)}")
    usual = "," if delimiter == ";" else "."
    marks = dict.fromkeys(columns, given) if given else _decimal_marks(columns, delimiter)
    return {name: _Notation(mark, usual, units[name]) for name, mark in marks.items()}


def _decimal_marks(columns: dict[str, dict[int, str]], delimiter: str) -> dict[str, str]:
    shown = {name: _shown(cells.values()) for name, cells in columns.items()}
    in_file = set().union(*shown.values()) - {delimiter}
    marks = {}
    for name, cells in columns.items():
        evidence = shown[name] or in_file
        marks[name] = next(iter(evidence)) if len(evidence) == 1 else ""
        for line, cell in () if marks[name] else cells.items():
            if len({*_readings(cell).values()}) < 2:
                continue
            if ("," in cell) != (delimiter == ";") or shown[name]:
                raise FileError(
                    f"line {line}: {name}: {quote(cell)} may have a decimal mark or a thousands "
                    "separator; pass --decimal . or --decimal ,"
                )
            marks[name] = "," if delimiter == ";" else "."
    return marks


def _readings(cell: str) -> dict[str, str]:
    """The plain number that a cell is, under each mark that makes it one."""
    cell = _signed(cell)
    return {m: cell.translate(_PLAIN[m]) for m, form in _PATTERNS.items() if form.fullmatch(cell)}


def _shown(cells: Iterable[str]) -> set[str]:
    """The mark that most of the cells which tell have. A few typos do not outvote it."""
    votes = [next(iter(readings)) for readings in map(_readings, cells) if len(readings) == 1]
    return {mark for mark in _PATTERNS if 10 * votes.count(mark) > len(votes)}


def _signed(cell: str) -> str:
    match = _NEGATIVE.fullmatch(cell)
    return "-" + (match[1] or match[2]).strip() if match else cell.strip()


def _split_unit(cell: str) -> tuple[str, str] | None:
    """A cell's unit and its number."""
    match = _WITH_UNIT.fullmatch(_signed(_BRACKETS.sub(r"-\1", cell)))
    if not match or (match["before"] and match["after"]):
        return None
    if match["minus"] and match["after"] and match["after"].islower():  # as in 5-star
        return None
    sign = match["sign"] + (match["minus"] or "")
    return match["before"] or match["after"] or "", sign + match["number"]


def _without(unit: str, cell: str) -> str:
    if unit in cell and cell.replace(unit, "").strip() == "-":  # a spreadsheet's zero: $ -
        return "0"
    found = _split_unit(cell)
    return found[1] if found and found[0] == unit else cell


def _unit(cells: Iterable[str]) -> str:
    """The unit that nearly all of the numbers have. Among mixed units none is safe to drop."""
    units = Counter(found[0] for found in map(_split_unit, cells) if found and found[1] != "0")
    for unit, n in units.most_common(1):
        if 10 * n >= 9 * units.total() and unit not in _MULTIPLIERS:
            return unit
    return ""


def _mostly_numbers(cells: Iterable[str]) -> bool:
    """Short words do not count against a column, as they may stand for a missing value."""
    distinct = [cell for cell in {*cells} if len(cell) > 4 or cell[-1:].isdigit()]
    return 10 * sum(map(bool, map(_readings, distinct))) >= 9 * len(distinct)


def _as_evidence(cell: str) -> str:
    """A stored number shows that the column holds numbers, and nothing of how texts write them."""
    return "0" if isinstance(cell, StoredNumber) else cell.strip()
