"""Numbers as people write them: decimal commas, and digits in groups."""

import re
from collections.abc import Iterable, Iterator

from tallybayes.values import fold, quote
from tallybayes_worker.tables.records import FileError, Record, Wanted

_SPACES = " \u00a0\u202f'\u2019"
_UNUSUAL = {".": re.compile(f"[,\u2212{_SPACES}]"), ",": re.compile(f"[.,\u2212{_SPACES}]")}


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)"
    return re.compile(rf"[-+\u2212]?(?=.?\d){whole}(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    mark: str.maketrans({**dict.fromkeys(_SPACES + group), mark: ".", "\u2212": "-"})
    for mark, group in (".,", ",.")
}


def decimal_marks(
    head: list[Record], wanted: Wanted, delimiter: str, given: str | None
) -> dict[str, str]:
    """Each numeric column's decimal mark, or "" if nothing so far has shown one."""
    columns = _numeric_columns(head, wanted)
    shown = {name: _shown(cells.values()) for name, cells in columns.items()}
    in_file = set().union(*shown.values()) - {delimiter or ","}
    marks = {}
    for name, cells in columns.items():
        evidence = {given} if given else shown[name] or in_file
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


def rewrite(records: Iterable[Record], marks: dict[str, str], delimiter: str) -> Iterator[Record]:
    """Put numbers in their plain form. What is no number under its column's mark stays as it is."""
    usual = "," if delimiter == ";" else "."
    checks = [(name, mark, _UNUSUAL[mark or "."].search) for name, mark in marks.items()]
    for record in records:
        row, changes = record.row, {}
        for name, mark, unusual in checks if row else ():
            if unusual(row[name]):
                readings = _readings(row[name].strip())
                if not mark and len(readings) == 1:
                    changes[name] = next(iter(readings.values()))
                elif (mark or usual) in readings and (mark or usual == "," or "," not in row[name]):
                    changes[name] = readings[mark or usual]
        yield record._replace(row=row | changes, original=row) if changes else record


def _readings(cell: str) -> dict[str, str]:
    """The plain number that a cell is, under each mark that makes it one."""
    return {m: cell.translate(_PLAIN[m]) for m, form in _PATTERNS.items() if form.fullmatch(cell)}


def _shown(cells: Iterable[str]) -> set[str]:
    """The mark that most of the cells which tell have. A few typos do not outvote it."""
    votes = [next(iter(readings)) for readings in map(_readings, cells) if len(readings) == 1]
    return {mark for mark in _PATTERNS if 10 * votes.count(mark) > len(votes)}


def _numeric_columns(head: list[Record], wanted: Wanted) -> dict[str, dict[int, str]]:
    rows = [record for record in head if record.row]
    named = {*map(fold, wanted.names if wanted.numeric is None else wanted.numeric)}
    columns = {}
    for name in rows[0].row if rows else ():
        if (fold(name) in named) == (wanted.numeric is None):
            continue
        cells = {record.line: record.row[name].strip() for record in rows}
        distinct = [cell for cell in {*cells.values()} if len(cell) > 4 or cell[-1:].isdigit()]
        if wanted.numeric or 10 * sum(map(bool, map(_readings, distinct))) >= 9 * len(distinct):
            columns[name] = cells
    return columns
