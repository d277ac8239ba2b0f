"""Excel workbooks and Parquet as records. Their libraries are extras, imported when needed."""

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import IO, Any

from tallybayes import limits
from tallybayes.errors import InputError
from tallybayes.values import fold, plain, quote
from tallybayes_worker.tables.delimited import Grid, RawLine
from tallybayes_worker.tables.records import (
    ROW_CHARS,
    FileError,
    Reading,
    Record,
    StoredNumber,
    peek,
    too_long,
)

_UNPACKED_FREELY = 64 * 2**20
_COMPRESSION_RATIO = 200  # real tables reach about 30
_SHEET_ROWS = 2**20  # Excel's limit
_BATCH_ROWS = 1000  # of Parquet
_BATCH_BYTES = 32 * 2**20
_PLAIN = frozenset({str, int, float, bool, type(None)})


def read_xlsx(data: IO[bytes], reading: Reading) -> Iterator[Record]:
    """Of several sheets, the first with the best header, if it does not merely describe another."""
    sheets = {}
    for sheet in _chosen(_open(data), reading):
        head, rows = peek(_rows(sheet), lambda row: sum(map(len, row.cells)) + len(row.cells))
        sheets[Grid(head, reading)] = sheet.title, rows
    if not sheets:
        raise FileError("it has no rows")
    tables = [a for a in sheets if not any(_describes(a, b) for b in sheets if b is not a)]
    grid = max(tables or sheets, key=lambda grid: (grid.fit, _repeats(grid, reading.wanted.label)))
    title, rows = sheets[grid]
    if len(sheets) > 1:
        reading.note(f"reading the sheet {title!r}, one of {len(sheets)}; --sheet names another")
    grid.check_header()
    records = grid.records(rows)
    return (r._replace(row={name: str(cell) for name, cell in r.row.items()}) for r in records)


def _open(data: IO[bytes]) -> list[Any]:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise _needs_extra("xlsx", "reading a workbook") from None
    with _naming_damage(), warnings.catch_warnings(action="ignore"):  # of styles that it lacks
        parts = zipfile.ZipFile(data).infolist()
        if not any(part.filename == "[Content_Types].xml" for part in parts):
            raise FileError("it is a zip archive, and no xlsx workbook; unpack it first")
        packed, unpacked = sum(p.compress_size for p in parts), sum(p.file_size for p in parts)
        _check_unpacked_size("the workbook", packed, unpacked)
        return list(load_workbook(data, read_only=True, data_only=True).worksheets)


@contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError) as error:
        raise FileError(f"it is a zip file, but no whole xlsx workbook ({error})") from None


def _chosen(sheets: list[Any], reading: Reading) -> list[Any]:
    """The sheet that was named, or else those that are not hidden."""
    if name := reading.options.sheet:
        if found := [sheet for sheet in sheets if fold(sheet.title) == fold(name)]:
            return found[:1]
        titles = ", ".join(quote(sheet.title) for sheet in sheets)
        raise FileError(f"there is no sheet {quote(name)} among {titles}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if hidden := ", ".join(quote(sheet.title) for sheet in sheets if sheet not in visible):
        reading.note(f"hidden sheets are passed over, unless --sheet names one: {hidden}")
    return visible


def _describes(grid: Grid, other: Grid) -> bool:
    """A data dictionary lists another sheet's column names down one of its columns."""
    names = {*map(fold, other.names)} - {""}
    columns = zip_longest(*(row.cells[:5] for row in grid.head), fillvalue="")
    return any(len(names & {*map(fold, column)}) > max(len(names) / 2, 1) for column in columns)


def _repeats(grid: Grid, label: str) -> bool:
    """Labels come again in a table of events, and do not in a summary of it."""
    labels = [cells[0] for cells in grid.cells_under(label) if cells and cells[0]]
    return len({*labels}) < len(labels)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return StoredNumber(value)
    return "" if value is None else str(_as_written(value))


def _rows(sheet: Any) -> Iterator[RawLine]:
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
            yield RawLine(number, cells + [""] * (width - len(cells)))


def read_parquet(data: IO[bytes], reading: Reading) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise _needs_extra("parquet", "reading Parquet") from None
    names, moments = [*map(fold, reading.wanted.names)], {*map(fold, reading.wanted.moments)}
    used = {*names, *(name.partition(".")[0] for name in names)}
    line = 0
    try:
        file = parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False)
        for group in range(file.num_row_groups):
            rows = _rows_at_once(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], use_threads=False):
                if (size := batch.nbytes // max(batch.num_rows, 1)) > ROW_CHARS:
                    raise too_long(f"row {line + 1}")
                columns = batch.schema.names
                for values in zip(*map(_python_values, batch.columns), strict=True):
                    row = _as_written(dict(zip(columns, values, strict=True)), moments)
                    yield _without_unreadable(Record(line := line + 1, row, size), used)
    except (ArrowException, OSError) as error:
        raise FileError(f"it is no whole Parquet file ({error})") from None


def _without_unreadable(record: Record, used: set[str]) -> Record:
    """An unreadable value costs its row only if its column is used."""
    for name, value in record.row.items():
        if type(value) is InputError:
            if fold(name) in used:
                return record.rejected(f"{name}: {value}")
            record.row[name] = None
    return record


def _python_values(column: Any) -> list[Any]:
    """A value that Python cannot hold, such as a time after the year 9999, becomes its error."""
    from pyarrow import timestamp, types

    if types.is_timestamp(column.type) and column.type.unit == "ns":  # which would need pandas
        column = column.cast(timestamp("us", column.type.tz), safe=False)
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [InputError(f"the value cannot be read as {column.type} ({error})")]
    return [_python_values(column.slice(at, 1))[0] for at in range(len(column))]


def _rows_at_once(group: Any) -> int:
    """How many rows of a group fit in a batch, judged before anything is decompressed."""
    mean = shared = 0
    for column in map(group.column, range(group.num_columns)):
        packed, unpacked = column.total_compressed_size, column.total_uncompressed_size
        _check_unpacked_size(f"the column {column.path_in_schema!r}", packed, unpacked)
        mean += max(unpacked, 8 * column.num_values) // max(group.num_rows, 1)
        if column.has_dictionary_page and column.physical_type == "BYTE_ARRAY":
            # A value is stored once, however many rows hold it, and may fill the dictionary.
            dictionary = column.data_page_offset - column.dictionary_page_offset
            shared = max(shared, dictionary * unpacked // max(packed, 1))
    if mean > ROW_CHARS:
        raise too_long("a row")
    return min(max(_BATCH_BYTES // (mean + shared + 1), 1), _BATCH_ROWS)


def _as_written(value: Any, moments: Collection[str] = (), name: str = "") -> Any:
    """A typed value, or a row of them, as a CSV file would hold it.

    Stored categories have midnight as a bare date. The fields in `moments` keep its offset.
    """
    if isinstance(value, dict):
        return {
            key: item if type(item) in _PLAIN else _as_written(item, moments, f"{name}.{key}")
            for key, item in value.items()
        }
    midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    if midnight and fold(name[1:]) not in moments:
        return value.date().isoformat()
    return plain(value)


def _check_unpacked_size(what: str, packed: int, unpacked: int) -> None:
    """Refuse a small part of a file that would fill the memory once it is decompressed."""
    if unpacked > max(_UNPACKED_FREELY, _COMPRESSION_RATIO * packed):
        raise FileError(
            f"{what} unpacks to {unpacked // 2**20:,} MiB, over the limit of "
            f"{_COMPRESSION_RATIO} times its packed size; save the table as CSV"
        )


def _needs_extra(extra: str, what: str) -> FileError:
    return FileError(f"{what} needs the {extra} extra: pip install 'tallybayes[{extra}]'")
