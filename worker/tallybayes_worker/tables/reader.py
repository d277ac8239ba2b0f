"""The one reader behind every command that takes a file. It streams, so memory stays flat.

A file's first bytes tell its format. JSON, xlsx and Parquet are read here, and CSV in `delimited`.
"""

import datetime
import gzip
import io
import json
import re
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, AnyStr, cast

from tallybayes import limits
from tallybayes.data.columns import Batch
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.learning.classifier import Admission, OnlineClassifier
from tallybayes.values import fold, plain, quote
from tallybayes.wire.codec import parse_json
from tallybayes_worker.tables import delimited
from tallybayes_worker.tables.delimited import ROW_CHARS, TOO_LONG, Grid, RawLine
from tallybayes_worker.tables.notation import StoredNumber
from tallybayes_worker.tables.records import FileError, Reading, ReadOptions, Record, Wanted, peek

_CHUNK_ROWS = 5000
_CHUNK_CHARS = 500_000  # few enough that a chunk's tokens are under an entry's limit
_PIPED_BYTES = 256 * 2**20  # of Parquet or xlsx, which must be copied whole before it is read
_BLOCK = 2**16
_SHOWN = 5
_PARQUET, _ZIP, _GZIP = b"PAR1", b"PK\x03\x04", b"\x1f\x8b"

# Well-known formats that are not read. Naming one is kinder than taking it for CSV.
_UNPACK = "unpack it first"
_CONVERT = "save the table as CSV, JSON Lines, Parquet or xlsx"
_OTHER_BINARY = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as xlsx or CSV",
    rb"PK\x03\x04.{26}mimetype": "an OpenDocument file; save it as xlsx or CSV",
    rb"BZh[1-9]1AY": f"compressed with bzip2; {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7z or RAR archive; {_UNPACK}",
    rb".{257}ustar[\0 ][0 ]": f"a tar archive; {_UNPACK}",
    rb"SQLite format 3\0": f"an SQLite database; {_CONVERT}",
    rb"ARROW1\0|FEA1\0": f"an Arrow or Feather file; {_CONVERT}",
    rb"Obj\x01": f"an Avro file; {_CONVERT}",
    rb"ORC[\0-\x08\n-\x1f]": f"an ORC file; {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file; {_CONVERT}",
    rb"\x93NUMPY": f"a NumPy file; {_CONVERT}",
    rb"\x80[\x04\x05]\x95": f"a Python pickle; {_CONVERT}",
    rb"\$FL[23]@|<stata_dta>": f"an SPSS or Stata file; {_CONVERT}",
    rb"%PDF-": f"a PDF file; {_CONVERT}",
}
_OTHER_TEXT = {  # by the first line that is no comment
    r"(?i)@relation\s": f"an ARFF file; {_CONVERT}",
    r"__label__[^\s,;]+ ": f"in fastText's format; {_CONVERT}",
    r"[-+\d.]+( qid:\d+)?( \d+:[-+\d.eE]+)+\s*(#|$)": f"in LIBSVM's format; {_CONVERT}",
    r"[-+\d.]+ ([\d.]+ )?('\w+ ?)?\|\w* [\w:.]+ \w": f"in Vowpal Wabbit's format; {_CONVERT}",
    r"(?i)<(\?xml|!doctype|html|table)\b": f"XML or HTML; {_CONVERT}",
    r"(CREATE TABLE|INSERT INTO) \S+ ?(\(|VALUES)": f"an SQL dump; {_CONVERT}",
}


@dataclass
class TableFile(Reading):
    """A file's records. Each pass over it reads the file again."""

    open: Callable[[], io.BufferedReader]
    size: int | None  # None for a pipe

    @property
    def position(self) -> int:
        """How many bytes of `size` the present pass has read."""
        return self._file.tell() if self.size and not self._file.closed else self.size or 0

    def __iter__(self) -> Iterator[Record]:
        with self.open() as self._file:
            try:
                yield from self._read(self._file)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FileError(f"its gzip data is damaged or cut short ({error})") from None
            except UnicodeError as error:
                raise FileError(f"it does not fit --encoding ({error})") from None

    def _read(self, file: io.BufferedReader) -> Iterator[Record]:
        if is_packed := file.peek(512).startswith(_GZIP):
            file = cast(io.BufferedReader, gzip.GzipFile(fileobj=file))
        _refuse(_OTHER_BINARY, start := file.peek(512))
        if is_packed and start.startswith((_PARQUET, _ZIP, _GZIP)):
            raise FileError(f"its gzip data holds Parquet, xlsx or another archive; {_UNPACK}")
        if self.options.sheet and not start.startswith(_ZIP):
            raise FileError("--sheet is for xlsx workbooks, and this is none")
        read = {_ZIP: _read_xlsx, _PARQUET: _read_parquet}.get(start[:4], _read_text)
        if self.size or read is _read_text:
            yield from read(file, self)
            return
        with TemporaryFile() as copy:  # the other formats have their index last
            while copy.write(file.read(_BLOCK)):
                if copy.tell() > _PIPED_BYTES:
                    limit = f"Parquet or xlsx on a pipe is over the limit of {_PIPED_BYTES:,} bytes"
                    raise FileError(f"{limit}; save it, and pass the file's name")
            yield from read(copy, self)


@contextmanager
def open_table(
    name: str,
    options: ReadOptions,
    wanted: Wanted,
    note: Callable[[str], None],
    passes: bool = False,
) -> Iterator[TableFile]:
    """`-` is standard input. With `passes`, what is read from a pipe is kept on disk."""
    shown, source = ("standard input", sys.stdin.fileno()) if name == "-" else (name, name)
    size = Path(name).stat().st_size if name != "-" and Path(name).is_file() else None
    note_once = cache(lambda text: note(f"{shown}: {text}"))  # however many passes there are
    with open(source, "rb", closefd=name != "-") as file, ExitStack() as stack:
        copy = stack.enter_context(TemporaryFile()) if passes and size is None else None

        def start() -> io.BufferedReader:
            if size is not None:
                return Path(name).open("rb")
            return io.BufferedReader(_Tee(file, copy), _BLOCK) if copy else file

        try:
            yield TableFile(options, wanted, note_once, start, size)
        except FileError as error:
            raise InputError(f"{shown}: {error}") from None


class _Tee(io.RawIOBase):
    """A pipe from its start: first what is in `copy`, and then more, which is added to it.

    No more is copied than is read, so bad input is refused early.
    """

    def __init__(self, pipe: io.BufferedReader, copy: io.BufferedRandom) -> None:
        self._pipe, self._copy, self._position = pipe, copy, 0

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        self._copy.seek(self._position)
        size = self._copy.readinto(into) or self._copy.write(into[: self._pipe.readinto(into)])
        self._position += size
        return size


def _refuse(formats: dict[AnyStr, str], start: AnyStr) -> None:
    for pattern, what in formats.items():
        if re.match(pattern, start, re.DOTALL):
            raise FileError(f"it is {what}")


def chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    records = iter(records)
    while chunk := peek(records, lambda record: record.size, _CHUNK_ROWS, _CHUNK_CHARS)[0]:
        yield chunk


@dataclass
class Rejects:
    """The rows of a file that could not be used: how many, and the first few with their lines."""

    count: int = 0
    passed: int = 0
    first: list[tuple[int, str]] = field(default_factory=list)

    def add(self, reasons: Iterable[tuple[int, str]]) -> None:
        found = list(reasons)
        self.count += len(found)
        self.first = sorted(self.first + found)[:_SHOWN]

    def screen(self, chunk: list[Record], schema: Schema, classifier: OnlineClassifier) -> Batch:
        """The rows that the classifier may learn. The rest are counted."""
        parsed = schema.parse([record.row for record in chunk])
        usable = Admission(classifier).screen(parsed)
        self.add((chunk[at].line, chunk[at].error or str(e)) for at, e in parsed.rejected.items())
        self.passed += int(usable.sum())
        return parsed.batch.where(usable)

    def summary(self) -> list[str]:
        lines = [f"  line {line}: {reason}" for line, reason in self.first]
        more = [f"  and {self.count - len(lines):,} more"] if self.count > len(lines) else []
        return [f"rows rejected: {self.count:,}", *lines, *more] if self.count else []


# Text: a JSON document, JSON Lines, or else delimited.

# An array of objects, or objects that each take several lines.
_JSON_DOCUMENT = re.compile(r"\ufeff?\s*(\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n])")
_VALUE_START = re.compile(r"[^\s\ufeff,]")


def _read_text(data: IO[bytes], reading: Reading) -> Iterator[Record]:
    options = reading.options
    try:
        text = io.TextIOWrapper(data, options.encoding or "utf-8-sig", "surrogateescape", "")
    except LookupError:
        raise FileError(f"--encoding {options.encoding} is no known text encoding") from None
    head, pieces = peek(iter(partial(text.readline, ROW_CHARS), ""), len)
    # A stray byte costs only its row, unless that is the first or one of many.
    undecoded = [number for number, line in enumerate(head, 1) if delimited.UNDECODED.search(line)]
    if 1 in undecoded or 100 * len(undecoded) > len(head):
        raise FileError(
            f"line {undecoded[0]} is not {options.encoding or 'UTF-8'} text; name the file's "
            "encoding, as in --encoding cp1252 or --encoding utf-16"
        )
    if not options.delimiter:
        if _JSON_DOCUMENT.match("".join(head)):
            return _read_json_document(pieces)
        statements = (line for line in head if line.strip() and not line.startswith(("%", "--")))
        _refuse(_OTHER_TEXT, next(statements, "").strip()[:10_000])
    head, lines = list(_lines(head)), _lines(pieces)
    if _is_json_lines(head) and not options.delimiter and not options.columns:
        return _read_json_lines(lines)
    return delimited.read_delimited(head, lines, reading)


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(pieces, 1):
        if len(line) == ROW_CHARS:
            raise FileError(f"line {number} {TOO_LONG}")
        yield line.removeprefix("\ufeff")  # also where files were joined end to end


def _is_json_lines(head: list[str]) -> bool:
    """By the first line or, below a comment or a title, by most of the others."""
    lines = [text for line in head if (text := line.strip())]
    objects = sum(line.startswith('{"') and line.endswith("}") for line in lines)
    return bool(lines) and (lines[0].startswith("{") or 2 * objects > len(lines))


def _json_record(line: int, value: object, size: int) -> Record:
    if isinstance(value, dict):
        return Record(line, value, size)
    return Record(line, {}, size, "it is not a JSON object")


def _read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                value = parse_json(line.encode(errors="surrogateescape"))
                yield _json_record(number, value, len(line))
            except InputError as error:
                yield Record(number, {}, len(line), str(error).replace("the payload", "it"))


def _read_json_document(pieces: Iterator[str]) -> Iterator[Record]:
    """The objects of an array, or objects one after another, decoded one at a time.

    The standard decoder reads each row, as the streaming parsers fail a whole file for one NaN,
    one integer over 64 bits or one bad byte. `text` grows only until it holds one value.
    """
    decode, text, at, line, in_array = json.JSONDecoder().raw_decode, "", 0, 1, False
    while True:
        start = found.start() if (found := _VALUE_START.search(text, at)) else len(text)
        line += text.count("\n", at, start)
        if text.startswith("]" if in_array else "[", start):
            in_array, at = not in_array, start + 1
            continue
        try:
            value, at = decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            is_cut = cause.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 10
            rest = text[start:]
            if is_cut and len(rest) > ROW_CHARS:
                raise FileError(f"the row at line {line} {TOO_LONG}") from None
            more = "".join(peek(pieces, len, ROW_CHARS, max(len(rest), _BLOCK))[0])
            if rest and not (is_cut and more):
                raise FileError(f"the row at line {line} is not valid JSON: {cause}") from None
            if not more:
                break
            text, at = rest + more, 0
        else:
            yield _json_record(line, value, at - start)
            line += text.count("\n", start, at)
    if in_array:
        raise FileError("its JSON array is cut short")


# Excel workbooks and Parquet. Their libraries are extras, imported when needed.

_UNPACKED_FREELY = 64 * 2**20
_COMPRESSION_RATIO = 200  # real tables reach about 30
_SHEET_ROWS = 2**20  # Excel's limit
_BATCH_ROWS = 1000  # of Parquet
_BATCH_BYTES = 32 * 2**20
_PLAIN = frozenset({str, int, float, bool, type(None)})


def _read_xlsx(data: IO[bytes], reading: Reading) -> Iterator[Record]:
    try:
        grid, rows = _best_sheet(_sheets(data, reading), reading)
        grid.check_header()
        for record in grid.records(rows):
            yield record._replace(row={name: str(cell) for name, cell in record.row.items()})
    except FileError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, SyntaxError, ValueError) as error:
        raise FileError(f"it is a zip file, but no whole xlsx workbook ({error})") from None


def _sheets(data: IO[bytes], reading: Reading) -> list[Any]:
    """The sheet that was named, or else those that are not hidden."""
    openpyxl = _import_extra("openpyxl", "xlsx", "a workbook")
    parts = zipfile.ZipFile(data).infolist()
    if not any(part.filename == "[Content_Types].xml" for part in parts):
        raise FileError(f"it is a zip archive, and no xlsx workbook; {_UNPACK}")
    packed, unpacked = sum(p.compress_size for p in parts), sum(p.file_size for p in parts)
    _check_unpacked_size("the workbook", packed, unpacked)
    with warnings.catch_warnings(action="ignore"):  # of styles that it lacks
        sheets = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
    if name := reading.options.sheet:
        if found := [sheet for sheet in sheets if fold(sheet.title) == fold(name)]:
            return found[:1]
        titles = ", ".join(quote(sheet.title) for sheet in sheets)
        raise FileError(f"there is no sheet {quote(name)} among {titles}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if hidden := ", ".join(quote(sheet.title) for sheet in sheets if sheet not in visible):
        reading.note(f"hidden sheets are passed over, unless --sheet names one: {hidden}")
    return visible


def _best_sheet(sheets: list[Any], reading: Reading) -> tuple[Grid, Iterator[RawLine]]:
    """The first with the best header, if it does not merely describe another."""
    if not sheets:
        raise FileError("it has no rows")
    grids = {}
    for sheet in sheets:
        head, rows = peek(_rows(sheet), lambda row: sum(map(len, row.cells)) + len(row.cells))
        grids[Grid(head, reading)] = sheet.title, rows
    tables = [a for a in grids if not any(_describes(a, b) for b in grids if b is not a)]
    grid = max(tables or grids, key=lambda grid: (grid.fit, _repeats(grid, reading.wanted.label)))
    title, rows = grids[grid]
    if len(grids) > 1:
        reading.note(f"reading the sheet {title!r}, one of {len(grids)}; --sheet names another")
    return grid, rows


def _describes(grid: Grid, other: Grid) -> bool:
    """A data dictionary lists another sheet's column names down one of its columns."""
    names = {*map(fold, other.names)} - {""}
    columns = zip_longest(*(row.cells[:5] for row in grid.head), fillvalue="")
    return any(len(names & {*map(fold, column)}) > max(len(names) / 2, 1) for column in columns)


def _repeats(grid: Grid, label: str) -> bool:
    """Labels come again in a table of events, and do not in a summary of it."""
    labels = [cells[0] for cells in grid.cells_under(label) if cells and cells[0]]
    return len({*labels}) < len(labels)


def _rows(sheet: Any) -> Iterator[RawLine]:
    width = sheet.max_column or 0
    sheet.reset_dimensions()  # some writers state them wrongly
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > _SHEET_ROWS:
            raise FileError(f"the sheet is over Excel's limit of {_SHEET_ROWS:,} rows")
        if cells := list(map(_cell, row)):
            if sum(map(len, cells)) > ROW_CHARS:
                raise FileError(f"row {number} {TOO_LONG}")
            width = max(min(width, 2 * limits.FEATURES), len(cells))
            yield RawLine(number, cells + [""] * (width - len(cells)))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return StoredNumber(value)
    return "" if value is None else str(_as_written(value))


def _read_parquet(data: IO[bytes], reading: Reading) -> Iterator[Record]:
    """A value that cannot be read costs its row only if its column is used."""
    parquet = _import_extra("pyarrow.parquet", "parquet", "Parquet")
    from pyarrow import ArrowException

    names, moments, line = [*map(fold, reading.wanted.names)], reading.wanted.moments, 0
    used = {*names, *(name.partition(".")[0] for name in names)}
    try:
        file = parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False)
        for group in range(file.num_row_groups):
            rows = _rows_at_once(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], use_threads=False):
                if (size := batch.nbytes // max(batch.num_rows, 1)) > ROW_CHARS:
                    raise FileError(f"row {line + 1} {TOO_LONG}")
                columns = zip(fields := batch.schema.names, batch.columns, strict=True)
                lists = [_python_values(c, name, fold(name) in used) for name, c in columns]
                for values in zip(*lists, strict=True):
                    row = _as_written(dict(zip(fields, values, strict=True)), moments)
                    errors = [str(value) for value in values if type(value) is InputError]
                    record = Record(line := line + 1, row, size)
                    yield record.rejected(errors[0]) if errors else record
    except (ArrowException, OSError) as error:
        raise FileError(f"it is no whole Parquet file ({error})") from None


def _python_values(column: Any, name: str, is_used: bool) -> list[Any]:
    """A value that Python cannot hold, such as a time after the year 9999, becomes its error."""
    from pyarrow import timestamp, types

    if types.is_timestamp(column.type) and column.type.unit == "ns":  # which would need pandas
        column = column.cast(timestamp("us", column.type.tz), safe=False)
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            reason = f"{name}: the value cannot be read as {column.type} ({error})"
            return [InputError(reason) if is_used else None]
    return [_python_values(column.slice(at, 1), name, is_used)[0] for at in range(len(column))]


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
        raise FileError(f"a row {TOO_LONG}")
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
    return value.date().isoformat() if midnight and fold(name[1:]) not in moments else plain(value)


def _check_unpacked_size(what: str, packed: int, unpacked: int) -> None:
    """Refuse a small part of a file that would fill the memory once it is decompressed."""
    if unpacked > max(_UNPACKED_FREELY, _COMPRESSION_RATIO * packed):
        raise FileError(
            f"{what} unpacks to {unpacked // 2**20:,} MiB, over the limit of "
            f"{_COMPRESSION_RATIO} times its packed size; save the table as CSV"
        )


def _import_extra(module: str, extra: str, what: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        advice = f"pip install 'tallybayes[{extra}]'"
        raise FileError(f"reading {what} needs the {extra} extra: {advice}") from None
