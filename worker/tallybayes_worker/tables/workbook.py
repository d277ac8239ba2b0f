"""Excel workbooks as records: which sheet holds the table, and its rows."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import IO, Any, NamedTuple

from tallybayes import limits
from tallybayes.values import fold, quote
from tallybayes_worker.tables.delimited import Header, check_header, find_header, to_records
from tallybayes_worker.tables.records import (
    ROW_CHARS,
    Cells,
    FileError,
    Note,
    ReadOptions,
    Record,
    StoredNumber,
    Wanted,
    as_written,
    check_unpacked_size,
    needs_extra,
    peek,
    too_long,
)

_SHEET_ROWS = 2**20  # Excel's own limit


class _Sheet(NamedTuple):
    title: str
    header: Header
    head: list[Cells]
    rows: Iterator[Cells]


def read_xlsx(
    data: IO[bytes], options: ReadOptions, wanted: Wanted, note: Note
) -> Iterator[Record]:
    worksheets, sheets = _open(data), []
    visible = [sheet for sheet in worksheets if sheet.sheet_state == "visible"]
    hidden = ", ".join(quote(sheet.title) for sheet in worksheets if sheet not in visible)
    if hidden and not options.sheet:
        note(f"hidden sheets are passed over, unless --sheet names one: {hidden}")
    for worksheet in _named(worksheets, options.sheet) if options.sheet else visible:
        head, rows = peek(_rows(worksheet), lambda row: sum(map(len, row.cells)) + len(row.cells))
        header = find_header(head, wanted.names, options.columns)
        sheets.append(_Sheet(worksheet.title, header, head, rows))
    if not sheets:
        raise FileError("it has no rows")
    tables = [a for a in sheets if not any(_describes(a, b) for b in sheets if b is not a)]
    sheet = max(tables or sheets, key=lambda s: (s.header.fit, _repeats(s, wanted)))
    if len(sheets) > 1:
        note(f"reading the sheet {sheet.title!r}, one of {len(sheets)}; --sheet names another")
    header = check_header(sheet.header, sheet.head, wanted.names, note)
    records = to_records(sheet.rows, header, "", options.decimal, wanted, note)
    return (r._replace(row={name: str(cell) for name, cell in r.row.items()}) for r in records)


def _open(data: IO[bytes]) -> list[Any]:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise needs_extra("xlsx", "reading a workbook") from None
    with _naming_damage(), warnings.catch_warnings(action="ignore"):  # of styles that it lacks
        parts = zipfile.ZipFile(data).infolist()
        if not any(part.filename == "[Content_Types].xml" for part in parts):
            raise FileError("it is a zip archive, and no xlsx workbook; unpack it first")
        packed, unpacked = sum(p.compress_size for p in parts), sum(p.file_size for p in parts)
        check_unpacked_size("the workbook", packed, unpacked)
        return list(load_workbook(data, read_only=True, data_only=True).worksheets)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError) as error:
        raise FileError(f"it is a zip file, but no whole xlsx workbook ({error})") from None


def _named(worksheets: list[Any], name: str) -> list[Any]:
    if found := [sheet for sheet in worksheets if fold(sheet.title) == fold(name)]:
        return found[:1]
    titles = ", ".join(quote(sheet.title) for sheet in worksheets)
    raise FileError(f"there is no sheet {quote(name)} among {titles}")


def _describes(sheet: _Sheet, other: _Sheet) -> bool:
    """A data dictionary lists another sheet's column names down one of its own columns."""
    names = {*map(fold, other.header.names)} - {""}
    columns = zip_longest(*(row.cells[:5] for row in sheet.head), fillvalue="")
    return any(len(names & {*map(fold, column)}) > max(len(names) / 2, 1) for column in columns)


def _repeats(sheet: _Sheet, wanted: Wanted) -> bool:
    """Labels come again in a table of events, and do not in a summary of it."""
    names, label = [*map(fold, sheet.header.names)], fold(next(iter(wanted.names), ""))
    if label not in names:
        return False
    at = names.index(label)
    below = [row.cells for row in sheet.head if row.line > sheet.header.line]
    labels = [cells[at] for cells in below if at < len(cells) and cells[at]]
    return len({*labels}) < len(labels)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return StoredNumber(value)
    return "" if value is None else str(as_written(value))


def _rows(sheet: Any) -> Iterator[Cells]:
    width = sheet.max_column or 0
    sheet.reset_dimensions()  # some writers state them wrongly
    with _naming_damage():
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > _SHEET_ROWS:
                raise FileError(f"the sheet is over Excel's limit of {_SHEET_ROWS:,} rows")
            if not row:
                continue
            width = max(min(width, 2 * limits.FEATURES), len(row))
            cells = list(map(_cell, row))
            if sum(map(len, cells)) > ROW_CHARS:
                raise too_long(f"row {number}")
            yield Cells(number, cells + [""] * (width - len(cells)))
