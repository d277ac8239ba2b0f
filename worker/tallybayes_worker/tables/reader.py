"""The one reader behind every command that takes a file. It streams, so memory stays flat.

A file's first bytes tell its format. JSON and Parquet are read here. CSV and workbooks have a
header to find and cells to tidy, which `delimited` does for both.
"""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, cast

from tallybayes.data.columns import Batch
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.learning.admission import Admission
from tallybayes.learning.classifier import Classifier
from tallybayes.values import fold
from tallybayes.wire.codec import parse_json
from tallybayes_worker.tables.delimited import read_delimited
from tallybayes_worker.tables.records import (
    ROW_CHARS,
    FileError,
    Note,
    ReadOptions,
    Record,
    Wanted,
    as_written,
    check_unpacked_size,
    is_decoded,
    needs_extra,
    peek,
    too_long,
)
from tallybayes_worker.tables.workbook import read_xlsx

_CHUNK_ROWS = 5000
_CHUNK_CHARS = 500_000  # few enough that a chunk's tokens are under an entry's limit
_PIPED_BYTES = 256 * 2**20  # of Parquet or xlsx, which must be copied whole before it is read
_BLOCK = 2**16
_SHOWN = 5
_PARQUET, _ZIP, _GZIP = b"PAR1", b"PK\x03\x04", b"\x1f\x8b"


class Spool:
    """Copies a pipe to a file only as far as it is read, so bad input is refused early."""

    def __init__(self, pipe: io.BufferedReader, copy: IO[bytes]) -> None:
        self._pipe = pipe
        self._copy = copy
        self._size = 0

    def open(self) -> io.BufferedReader:
        """A new reader, at the start."""
        return io.BufferedReader(_SpoolReader(self), _BLOCK)

    def whole(self, limit: int) -> IO[bytes]:
        """All of the pipe as a file, for the formats whose index comes last."""
        while self._extend():
            if self._size > limit:
                raise FileError(
                    f"Parquet or xlsx on a pipe is over the limit of {limit:,} bytes; "
                    "save it, and pass the file's name"
                )
        self._copy.seek(0)
        return self._copy

    def read(self, start: int, size: int) -> bytes:
        if start == self._size:
            self._extend()
        self._copy.seek(start)
        return self._copy.read(size)

    def _extend(self) -> int:
        self._copy.seek(self._size)
        added = self._copy.write(self._pipe.read(_BLOCK))
        self._size += added
        return added


class _SpoolReader(io.RawIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._spool.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class TableFile:
    """A file's records. Each pass over it reads the file again."""

    def __init__(
        self,
        source: Path | Spool | io.BufferedReader,
        options: ReadOptions,
        wanted: Wanted,
        note: Note,
    ) -> None:
        self.wanted = wanted
        self.size = source.stat().st_size if isinstance(source, Path) else None
        self._source = source
        self._options = options
        self._note = note
        self._noted: set[str] = set()
        self._file: IO[bytes] | None = None

    def __iter__(self) -> Iterator[Record]:
        with ExitStack() as stack:
            try:
                yield from self._read(stack)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FileError(f"its gzip data is damaged or cut short ({error})") from None
            except UnicodeError as error:
                raise FileError(f"it does not fit --encoding ({error})") from None

    @property
    def position(self) -> int:
        """How many bytes of `size` the present pass has read."""
        file = self._file
        return file.tell() if self.size and file and not file.closed else self.size or 0

    def note(self, text: str) -> None:
        """Tell the user, once however many passes there are."""
        if text not in self._noted:
            self._noted.add(text)
            self._note(text)

    def _read(self, stack: ExitStack) -> Iterator[Record]:
        source = self._source
        if isinstance(source, Path):
            file = stack.enter_context(source.open("rb"))
        else:
            file = source.open() if isinstance(source, Spool) else source
        self._file, start = file, file.peek(512)
        _refuse_known_binary(start)
        if self._options.sheet and not start.startswith(_ZIP):
            raise FileError("--sheet is for xlsx workbooks, and this is none")
        if start.startswith(_PARQUET):
            return _read_parquet(self._seekable(file, stack), self.wanted)
        if start.startswith(_ZIP):
            return read_xlsx(self._seekable(file, stack), self._options, self.wanted, self.note)
        text = _unzipped(file) if start.startswith(_GZIP) else file
        return _read_text(text, self._options, self.wanted, self.note)

    def _seekable(self, file: io.BufferedReader, stack: ExitStack) -> IO[bytes]:
        if isinstance(self._source, Path):
            return file
        if isinstance(self._source, Spool):
            return self._source.whole(_PIPED_BYTES)
        return Spool(file, stack.enter_context(TemporaryFile())).whole(_PIPED_BYTES)


def _unzipped(file: IO[bytes]) -> IO[bytes]:
    inner = gzip.GzipFile(fileobj=file)
    _refuse_known_binary(start := inner.peek(512))
    if start.startswith((_PARQUET, _ZIP, _GZIP)):
        raise FileError("its gzip data holds Parquet, xlsx or another archive; unpack it first")
    return cast(IO[bytes], inner)


@contextmanager
def open_table(
    name: str, options: ReadOptions, wanted: Wanted, note: Note, passes: bool = False
) -> Iterator[TableFile]:
    """`-` is standard input. With `passes`, what is read from a pipe is kept on disk."""
    shown = "standard input" if name == "-" else name
    with ExitStack() as stack:
        source: Path | Spool | io.BufferedReader = Path(name)
        if name == "-" or not Path(name).is_file():
            target = sys.stdin.fileno() if name == "-" else name
            source = stack.enter_context(open(target, "rb", closefd=name != "-"))
            if passes:
                source = Spool(source, stack.enter_context(TemporaryFile()))
        try:
            yield TableFile(source, options, wanted, lambda text: note(f"{shown}: {text}"))
        except FileError as error:
            raise InputError(f"{shown}: {error}") from None


def chunks(records: Iterable[Record], rows: int = _CHUNK_ROWS) -> Iterator[list[Record]]:
    records = iter(records)
    while chunk := peek(records, lambda record: record.size, rows, _CHUNK_CHARS)[0]:
        yield chunk


class Rejects:
    """The rows of a file that could not be used: how many, and the first few."""

    def __init__(self) -> None:
        self.count = self.passed = 0
        self.first: list[tuple[int, str]] = []

    def add(self, reasons: Iterable[tuple[int, str]]) -> None:
        found = list(reasons)
        self.count += len(found)
        self.first = sorted(self.first + found)[:_SHOWN]

    def screen(self, chunk: list[Record], schema: Schema, classifier: Classifier) -> Batch:
        """The rows that the classifier may learn. The rest are counted."""
        parsed = schema.parse([record.row for record in chunk])
        usable = Admission(classifier).screen(parsed)
        self.add((chunk[at].line, chunk[at].error or str(e)) for at, e in parsed.rejected.items())
        self.passed += int(usable.sum())
        return parsed.batch.where(usable)

    def summary(self) -> list[str]:
        if not self.count:
            return []
        lines = [f"  line {line}: {reason}" for line, reason in self.first]
        more = [f"  and {self.count - len(lines):,} more"] if self.count > len(lines) else []
        return [f"rows rejected: {self.count:,}", *lines, *more]


# Well-known formats that are not read. Naming one is kinder than taking it for CSV.


_UNPACK = "unpack it first"
_CONVERT = "save the table as CSV, JSON Lines, Parquet or xlsx"

_BINARY = [
    (rb"\xd0\xcf\x11\xe0", "an old or encrypted Excel file", "save it as xlsx or CSV"),
    (rb"PK\x03\x04.{26}mimetype", "an OpenDocument file", "save it as xlsx or CSV"),
    (rb"BZh[1-9]1AY", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7z or RAR archive", _UNPACK),
    (rb".{257}ustar[\0 ][0 ]", "a tar archive", _UNPACK),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"ARROW1\0|FEA1\0", "an Arrow or Feather file", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"ORC[\0-\x08\n-\x1f]", "an ORC file", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy file", _CONVERT),
    (rb"\x80[\x04\x05]\x95", "a Python pickle", _CONVERT),
    (rb"\$FL[23]@|<stata_dta>", "an SPSS or Stata file", _CONVERT),
    (rb"%PDF-", "a PDF file", _CONVERT),
]
_TEXT = [
    (r"(?i)@relation\s", "an ARFF file"),
    (r"__label__[^\s,;]+ ", "in fastText's format"),
    (r"[-+\d.]+( qid:\d+)?( \d+:[-+\d.eE]+)+\s*(#|$)", "in LIBSVM's format"),
    (r"[-+\d.]+ ([\d.]+ )?('\w+ ?)?\|\w* [\w:.]+ \w", "in Vowpal Wabbit's format"),
    (r"(?i)<(\?xml|!doctype|html|table)\b", "XML or HTML"),
    (r"(CREATE TABLE|INSERT INTO) \S+ ?(\(|VALUES)", "an SQL dump"),
]


def _refuse_known_binary(start: bytes) -> None:
    for pattern, name, advice in _BINARY:
        if re.match(pattern, start, re.DOTALL):
            raise FileError(f"it is {name}; {advice}")


def _refuse_known_text(head: list[str]) -> None:
    """Judge by the first line that is no comment."""
    first = next((line for line in head if line.strip() and not line.startswith(("%", "--"))), "")
    for pattern, name in _TEXT:
        if re.match(pattern, first.strip()[:10_000]):
            raise FileError(f"it is {name}; {_CONVERT}")


# An array of objects, or objects that each take several lines.
_JSON_DOCUMENT = re.compile(r"\ufeff?\s*(\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n])")


def _read_text(
    data: IO[bytes], options: ReadOptions, wanted: Wanted, note: Note
) -> Iterator[Record]:
    try:
        text = io.TextIOWrapper(data, options.encoding or "utf-8-sig", "surrogateescape", "")
    except LookupError:
        raise FileError(f"--encoding {options.encoding} is no known text encoding") from None
    head, pieces = peek(iter(partial(text.readline, ROW_CHARS), ""), len)
    _check_encoding(head, options)
    if not options.delimiter:
        if _JSON_DOCUMENT.match("".join(head)):
            return _read_json_document(pieces)
        _refuse_known_text(head)
    head, lines = list(_lines(iter(head))), _lines(pieces)
    if _is_json_lines(head) and not options.delimiter and not options.columns:
        return _read_json_lines(lines)
    return read_delimited(head, lines, options, wanted, note)


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(pieces, 1):
        if len(line) == ROW_CHARS:
            raise too_long(f"line {number}")
        yield line.removeprefix("\ufeff")  # also where files were joined end to end


def _is_json_lines(head: list[str]) -> bool:
    """By the first line or, below a comment or a title, by most of the others."""
    lines = [text for line in head if (text := line.strip())]
    objects = sum(line.startswith('{"') and line.endswith("}") for line in lines)
    return bool(lines) and (lines[0].startswith("{") or 2 * objects > len(lines))


def _check_encoding(head: list[str], options: ReadOptions) -> None:
    """UTF-16 read as UTF-8 has a NUL beside each ASCII character."""
    undecoded = [
        number
        for number, line in enumerate(head, 1)
        if not is_decoded(line) or 4 * line.count("\0") > len(line)
    ]
    if 100 * len(undecoded) > len(head):
        if len(head[0]) == ROW_CHARS:
            raise too_long("line 1")
        raise FileError(
            f"line {undecoded[0]} is not {options.encoding or 'UTF-8'} text; name the file's "
            "encoding, as in --encoding cp1252 or --encoding utf-16"
        )


_NOT_AN_OBJECT = "it is not a JSON object"
_BETWEEN = re.compile(r"[\s\ufeff,]*")


def _read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = parse_json(line.encode(errors="surrogateescape"))
                if not isinstance(row, dict):
                    raise InputError(_NOT_AN_OBJECT)
                yield Record(number, row, len(line))
            except InputError as error:
                yield Record(number, {}, len(line), str(error).replace("the payload", "it"))


def _read_json_document(pieces: Iterator[str]) -> Iterator[Record]:
    """The objects of an array, or objects one after another, decoded one at a time."""
    document, in_array = _JsonWindow(pieces), False
    while char := document.next_char():
        if char == ("]" if in_array else "["):
            in_array = not in_array
            document.advance(1)
        else:
            yield document.take_row()
    if in_array:
        raise FileError("its JSON array is cut short")


class _JsonWindow:
    """A window on the text, which grows only until it holds one value.

    The standard decoder reads each row, as the streaming parsers fail a whole file for one NaN,
    one integer over 64 bits or one bad byte.
    """

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def next_char(self) -> str:
        """What follows any spaces and commas; empty at the end."""
        while True:
            between = _BETWEEN.match(self._text, self._at)
            self.advance(len(between[0]) if between else 0)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self, chars: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + chars)
        self._at += chars

    def take_row(self) -> Record:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                self._read_past(error)
        line, size = self._line, end - self._at
        self.advance(size)
        if isinstance(value, dict):
            return Record(line, value, size)
        return Record(line, {}, size, _NOT_AN_OBJECT)

    def _read_past(self, error: Exception) -> None:
        """A value that does not decode may only be cut off by the end of the window."""
        over = len(self._text) - self._at > ROW_CHARS
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        at_end = cause.startswith("Unterminated") or getattr(error, "pos", 0) > len(self._text) - 10
        if over and at_end:
            raise too_long(f"the row at line {self._line}")
        if not at_end or not self._read_more():
            raise FileError(f"the row at line {self._line} is not valid JSON: {cause}") from None

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = "".join(peek(self._pieces, len, ROW_CHARS, max(len(rest), 2**16))[0])
        self._text, self._at = rest + more, 0
        return bool(more)


_BATCH_ROWS = 1000
_BATCH_BYTES = 32 * 2**20


def _read_parquet(data: IO[bytes], wanted: Wanted) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise needs_extra("parquet", "reading Parquet") from None
    line, moments = 0, {*map(fold, wanted.moments)}
    used = {part for name in map(fold, wanted.names) for part in (name, name.partition(".")[0])}
    try:
        file = parquet.ParquetFile(data, buffer_size=2**20, pre_buffer=False)
        for group in range(file.num_row_groups):
            rows = _rows_at_once(file.metadata.row_group(group))
            for batch in file.iter_batches(rows, [group], use_threads=False):
                if (size := batch.nbytes // max(batch.num_rows, 1)) > ROW_CHARS:
                    raise too_long(f"row {line + 1}")
                for row in _python_rows(batch):
                    yield _parquet_record(line := line + 1, row, size, used, moments)
    except (ArrowException, OSError) as error:
        raise FileError(f"it is no whole Parquet file ({error})") from None


def _python_rows(batch: Any) -> Iterator[dict[str, Any]]:
    columns = map(_python_values, batch.columns)
    names = batch.schema.names
    return (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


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


def _parquet_record(
    line: int, row: dict[str, Any], size: int, used: set[str], moments: set[str]
) -> Record:
    """An unreadable value costs its row only if its column is used."""
    for name, value in row.items():
        if type(value) is InputError:
            if fold(name) in used:
                return Record(line, {}, size, f"{name}: {value}")
            row[name] = None
    return Record(line, as_written(row, moments), size)


def _rows_at_once(group: Any) -> int:
    """How many rows of a group fit in a batch, judged before anything is decompressed."""
    mean = shared = 0
    for column in map(group.column, range(group.num_columns)):
        packed, unpacked = column.total_compressed_size, column.total_uncompressed_size
        check_unpacked_size(f"the column {column.path_in_schema!r}", packed, unpacked)
        mean += max(unpacked, 8 * column.num_values) // max(group.num_rows, 1)
        if column.has_dictionary_page and column.physical_type == "BYTE_ARRAY":
            # A value is stored once, however many rows hold it, and may fill the dictionary.
            dictionary = column.data_page_offset - column.dictionary_page_offset
            shared = max(shared, dictionary * unpacked // max(packed, 1))
    if mean > ROW_CHARS:
        raise too_long("a row")
    return min(max(_BATCH_BYTES // (mean + shared + 1), 1), _BATCH_ROWS)
