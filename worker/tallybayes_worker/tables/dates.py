"""Dates as people write them, put in ISO 8601 where that takes no guessing."""

import re
from collections.abc import Iterable, Iterator

from tallybayes.inference.times import are_times, parse_date
from tallybayes.values import fold
from tallybayes_worker.tables.records import Record, Wanted

# It names the month or starts with the year, where 01/02/2026 could be January or February.
_UNAMBIGUOUS = re.compile(
    r"(?i)\s*(\d{4}([/.年]|-.* UTC)|(19|20)\d{12}$)"
    r"|.*(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
)
_SERIAL = re.compile(r"\s*\d{5}([.,]\d+)?\s*")  # as epoch seconds it would pass for 1970


def date_columns(head: list[Record], wanted: Wanted) -> list[str]:
    """The spec's datetime features or, with no spec yet, the columns that hold such dates."""
    rows = [record.row for record in head if record.row]
    if wanted.numeric is not None:
        moments = {*map(fold, wanted.moments)}
        return [name for name in (rows[0] if rows else ()) if fold(name) in moments]
    found = []
    for name in rows[0] if rows else ():
        cells = [cell for row in rows if (cell := row[name].strip())]
        is_label = fold(name) in map(fold, wanted.names)
        if cells and not is_label and _UNAMBIGUOUS.match(cells[0][:50]) and are_times(cells):
            found.append(name)
    return found


def rewrite_dates(records: Iterable[Record], names: list[str]) -> Iterator[Record]:
    for record in records:
        row = record.row
        if serial := [name for name in names if _SERIAL.fullmatch(row.get(name, ""))]:
            error = f"{serial[0]}: it looks like a spreadsheet's number for a date; write ISO 8601"
            yield Record(record.line, {}, record.size, error)
            continue
        changes = {
            name: moment.isoformat()
            for name in (names if row else ())
            if _UNAMBIGUOUS.match(row[name][:50]) and (moment := parse_date(row[name].strip()))
        }
        if changes:
            record = record._replace(row=row | changes, original=record.original or row)
        yield record
