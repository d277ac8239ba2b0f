"""Numbers and dates as people write them, put in plain form where that takes no guessing."""

import re
from collections import Counter
from collections.abc import Iterator

import regex

from tallybayes.features.datetime import COMPACT_TIME
from tallybayes.values import fold, quote
from tallybayes_worker.tables.records import FileError, Reading, Record, peek

_SPACES = " \u00a0\u202f'\u2019"
_GROUPING = {".": "," + _SPACES, ",": "." + _SPACES}  # what may part digits, by the decimal mark
_NUMBER = r"[-+\u2212]?(?=.?\d)(?:[1-9]\d{0,2}(?:[%s]\d{3})+|\d*)(?:[%s]\d*)?(?:[eE][-+]?\d+)?"
_FORMS = {mark: re.compile(_NUMBER % (group, mark), re.ASCII) for mark, group in _GROUPING.items()}
_TO_PLAIN = {mark: str.maketrans(mark + "\u2212", ".-", group) for mark, group in _GROUPING.items()}
_NOT_PLAIN = {".": re.compile(f"[,\u2212{_SPACES}]"), ",": re.compile(f"[.,\u2212{_SPACES}]")}
_NEGATIVE = re.compile(r"\s*(?:\((.+)\)|(.+)[-\u2212])\s*")  # as accountants write it
_BRACKETS = re.compile(r"\(([\d.,]+)\)")  # a spreadsheet leaves the currency outside: $ (5.00)
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|[SND][EOK]K|kr\.?|Rs\.?"
_WITH_UNIT = regex.compile(
    rf"(?P<sign>[-+\u2212]?)(?:(?P<before>{_CURRENCY})\s?)?"
    rf"(?P<number>[-\u2212]?[.,]?\d(?:[\d.,{_SPACES}]{{0,40}}\d)?)"
    r"(?P<minus>-)?\s?(?P<after>[%‰°\p{Sc}\p{L}][\p{L}\p{Sc}/²³.]{0,11})?"
)
_MULTIPLIERS = frozenset({"k", "K", "M", "B", "bn", "mn", "million", "billion", "thousand"})
_SERIAL = re.compile(r"\d{5}([.,]\d+)?")  # a spreadsheet's number for a date


class StoredNumber(str):
    """A workbook's cell that holds a number, and so is in plain form whatever the texts are in."""


def in_plain_form(records: Iterator[Record], delimiter: str, reading: Reading) -> Iterator[Record]:
    """Each column's notation is judged by the first rows."""
    head, records = peek(records, lambda record: record.size)
    head = [record for record in head if record.row]
    names = list(head[0].row) if head else []
    dates = [name for name in names if fold(name) in reading.wanted.moments]
    numbers = [
        (column.name, column.plain, bool if column.unit else _NOT_PLAIN[column.mark or "."].search)
        for column in _notations(names, head, delimiter, reading)
    ]
    for record in records:
        row = record.row
        if changes := row and {n: plain(row[n]) for n, plain, needs in numbers if needs(row[n])}:
            record = record.rewritten(changes)
        for name in dates:  # those that a datetime feature would take for epoch times
            if _SERIAL.fullmatch(cell := record.row.get(name, "").strip()):
                error = "it looks like a spreadsheet's number for a date; write ISO 8601"
                record = record.rejected(f"{name}: {error}")
            elif COMPACT_TIME.fullmatch(cell):
                record = record.rewritten({name: f"{cell[:8]}T{cell[8:]}"})
        yield record


class _Notation:
    """How one column writes its numbers."""

    mark = ""  # the decimal mark, or "" if the first rows do not show it

    def __init__(self, name: str, head: list[Record], delimiter: str) -> None:
        self.name, self._usual_mark = name, "," if delimiter == ";" else "."
        # A stored number shows that the column holds numbers, and nothing of how texts write them.
        given = ((record.line, record.row[name]) for record in head)
        cells = {line: "0" if type(cell) is StoredNumber else cell.strip() for line, cell in given}
        self.unit = _common_unit(list(cells.values()))
        self._cells = {line: self._without_unit(cell) for line, cell in cells.items()}
        # The marks of the cells that have only one reading. A few typos do not count.
        votes = [min(found) for found in map(_readings, self._cells.values()) if len(found) == 1]
        self.shown = {mark for mark in _FORMS if 10 * votes.count(mark) > len(votes)}

    def mostly_numbers(self) -> bool:
        """Short words do not count against a column, as they may stand for a missing value."""
        distinct = {cell for cell in self._cells.values() if len(cell) > 4 or cell[-1:].isdigit()}
        return 10 * sum(map(bool, map(_readings, distinct))) >= 9 * len(distinct)

    def decimal_mark(self, shown_in_file: set[str]) -> str:
        """The one that the column shows, or else the file, or else the usual for its delimiter."""
        if len(shown := self.shown or shown_in_file) == 1:
            return min(shown)
        unclear = {n: c for n, c in self._cells.items() if len({*_readings(c).values()}) > 1}
        for line, cell in unclear.items():
            if self.shown or self._usual_mark not in cell:
                raise FileError(
                    f"line {line}: {self.name}: {quote(cell)} may have a decimal mark or a "
                    "thousands separator; pass --decimal . or --decimal ,"
                )
        return self._usual_mark if unclear else ""

    def plain(self, cell: str) -> str:
        """The number in plain form. What is no number in this notation stays as it is."""
        if isinstance(cell, StoredNumber):
            return cell
        if not _NOT_PLAIN[self.mark or "."].search(number := self._without_unit(cell)):
            return number
        readings, mark = _readings(number), self.mark or self._usual_mark
        if not self.mark and len(readings) == 1:
            return min(readings.values())
        is_unclear = not self.mark and mark == "." and "," in number
        return cell if is_unclear else readings.get(mark, cell)

    def _without_unit(self, cell: str) -> str:
        if not self.unit:
            return cell
        if self.unit in cell and cell.replace(self.unit, "").strip() == "-":  # a spreadsheet's zero
            return "0"
        unit, number = _split_unit(cell)
        return number if unit == self.unit else cell


def _notations(
    names: list[str], head: list[Record], delimiter: str, reading: Reading
) -> list[_Notation]:
    """Of each column that the spec takes for numbers or, without a spec, that looks it."""
    given, named = reading.wanted.numeric, {*map(fold, reading.wanted.names)}
    numeric = {*map(fold, names)} - named if given is None else given
    columns = [_Notation(name, head, delimiter) for name in names if fold(name) in numeric]
    columns = [column for column in columns if given or column.mostly_numbers()]
    shown = {mark for column in columns for mark in column.shown} - {delimiter}
    for column in columns:
        if unit := column.unit:
            reading.note(f"{quote(column.name)} is read as numbers, without the {quote(unit)}")
        column.mark = reading.options.decimal or column.decimal_mark(shown)
    return columns


def _readings(cell: str) -> dict[str, str]:
    """The plain number that a cell is, under each decimal mark that makes it one."""
    cell = _signed(cell)
    return {m: cell.translate(_TO_PLAIN[m]) for m, form in _FORMS.items() if form.fullmatch(cell)}


def _signed(cell: str) -> str:
    match = _NEGATIVE.fullmatch(cell)
    return "-" + (match[1] or match[2]).strip() if match else cell.strip()


def _split_unit(cell: str) -> tuple[str, str]:
    """A cell's unit and its number. Both are empty if it is no number."""
    if not (match := _WITH_UNIT.fullmatch(_signed(_BRACKETS.sub(r"-\1", cell)))):
        return "", ""
    sign, before, number, minus, after = match.groups("")
    if (before and after) or (minus and after.islower()):  # the latter as in 5-star
        return "", ""
    return before or after, sign + minus + number


def _common_unit(cells: list[str]) -> str:
    """The unit that nearly all of the numbers have. Among mixed units none is safe to drop."""
    units = Counter(unit for unit, number in map(_split_unit, cells) if number not in ("", "0"))
    unit = max(units, key=units.__getitem__, default="")
    return unit if 10 * units[unit] >= 9 * units.total() and unit not in _MULTIPLIERS else ""
