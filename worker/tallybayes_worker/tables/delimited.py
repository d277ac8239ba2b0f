"""CSV and TSV as records: cutting lines into cells, finding the header, and naming the cells.

A workbook's sheet takes the last two steps too.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import count
from operator import itemgetter
from typing import NamedTuple

from tallybayes import limits
from tallybayes.values import fold, quote
from tallybayes_worker.tables.notation import (
    notations,
    rewrite_dates,
    rewrite_numbers,
)
from tallybayes_worker.tables.records import (
    ROW_CHARS,
    Cells,
    FileError,
    Note,
    ReadOptions,
    Record,
    Wanted,
    is_decoded,
    peek,
    too_long,
)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column
_COLUMNS = 100_000
_READ_AGAIN = 20  # times a file's size, after stray quotes; more would take quadratic time

csv.field_size_limit(10 * limits.TEXT_CHARS)


def read_delimited(
    head: list[str], lines: Iterator[str], options: ReadOptions, wanted: Wanted, note: Note
) -> Iterator[Record]:
    """The delimiter is the one that gives the best header. `head` is the start of `lines`."""
    readings = []
    for delimiter in [options.delimiter] if options.delimiter else _sniff(head):
        rows = list(_split(head[: 4 * _TITLE_LINES], delimiter))
        readings.append((find_header(rows, wanted.names, options.columns), rows, delimiter))
    header, rows, delimiter = max(readings, key=lambda reading: reading[0].fit)
    if len(header.names) == 1 and not options.delimiter:
        delimiter = _NO_DELIMITER
    else:
        header = check_header(header, rows, wanted.names, note)
    if titles := [row.line for row in rows if row.line <= header.line and _is_title(row, header)]:
        note(f"what stands above the table, down to line {titles[-1]}, is left out")
    return to_records(_split(lines, delimiter), header, delimiter, options.decimal, wanted, note)


def _sniff(lines: list[str]) -> list[str]:
    """The delimiters to try, the likeliest first."""
    with suppress(csv.Error):
        sample = "".join(line[:500] for line in lines[:20])
        likeliest = csv.Sniffer().sniff(sample, _DELIMITERS).delimiter
        return sorted(_DELIMITERS, key=lambda delimiter: delimiter != likeliest)
    return list(_DELIMITERS)


class _RewindableLines:
    """Feeds the parser lines, and can take back those that a stray quote swallowed."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self._row_chars = 0
        self._allowance = ROW_CHARS  # characters that may yet be read again
        self.number = 1  # of the row's first line
        self.taken: list[str] = []  # for this row

    def __iter__(self) -> "_RewindableLines":
        return self

    def __next__(self) -> str:
        if self._returned:
            line = self._returned.popleft()
        else:
            line = next(self._lines)
            self._allowance += _READ_AGAIN * len(line)
        self.taken.append(line)
        self._row_chars += len(line)
        if self._row_chars > ROW_CHARS:
            raise too_long(f"the row at line {self.number}")
        return line

    def next_row(self) -> None:
        self.number, self.taken, self._row_chars = self.number + len(self.taken), [], 0

    def keep_first_line(self) -> str:
        self._allowance -= self._row_chars
        if self._allowance < 0:
            raise FileError(f"line {self.number}: too many quotes are opened and never closed")
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0]


def _split(text: Iterable[str], delimiter: str) -> Iterator[Cells]:
    """Lines as cells. A broken quote costs one line, and never its followers."""
    lines = _RewindableLines(text)
    parser = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            row: Cells | None = Cells(lines.number, next(parser))
        except StopIteration:
            return
        except csv.Error:
            row = None
        if row is None or (delimiter == "\t" and len(lines.taken) > 1 and _each_whole(lines.taken)):
            row = _alone(lines.number, lines.keep_first_line(), delimiter)
        if len(row.cells) > _COLUMNS:
            row = Cells(row.line, [], f"it is over the limit of {_COLUMNS:,} values")
        yield row
        lines.next_row()


def _each_whole(lines: list[str]) -> bool:
    """Much TSV is written with no quoting at all, and then each line has all its tabs."""
    return lines[0].count("\t") == lines[-1].count("\t") > 0


def _alone(number: int, line: str, delimiter: str) -> Cells:
    if delimiter == "\t":
        return Cells(number, line.rstrip("\r\n").split("\t"))
    if line.count('"') % 2:
        return Cells(number, [], "a quote is opened and never closed")
    try:
        return Cells(number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error as error:
        return Cells(number, [], str(error))


_TITLE_LINES = 50  # the most that may stand above a header
NO_HEADER = "if the file has no header, name its columns with --columns"

_NUMBER = re.compile(r"\W{0,2}\d[\d.,:/ +-]*\W?")
_ENOUGH_ROWS = 10  # to tell that a column has no values but those seen


class Header(NamedTuple):
    fit: tuple[int, ...]  # of several readings of a file, the greatest is the right one
    line: int  # the rows start after it
    names: list[str]
    written: list[str]  # as the file has them, which --columns may override


def find_header(
    head: list[Cells], wanted: Collection[str], given: Collection[str] | None
) -> Header:
    """The row that holds the most wanted names or, failing any, the first of the usual width."""
    rows = [row for row in head if _filled(row.cells)]
    if given:
        return _under_given_names(rows, list(given))
    if not rows:
        return Header((), 0, [], [])
    folded = {*map(fold, wanted)}
    usual = Counter(_filled(row.cells) for row in rows).most_common(1)[0][0]

    def known(row: Cells) -> int:
        return len(folded & {*map(fold, row.cells)})

    header = max(rows[:_TITLE_LINES], key=lambda row: (known(row), _filled(row.cells) >= usual))
    names = [cell.strip() for cell in header.cells]
    return Header((known(header), usual > 1), header.line, names, names)


def check_header(header: Header, head: list[Cells], wanted: Collection[str], note: Note) -> Header:
    """Refuse a header that is in doubt, and tell apart the columns that share a name."""
    names = [name for name in header.names if name]
    if not names:
        raise FileError("it has no rows")
    if header.fit == (0,):
        raise FileError(f"no row has the {len(names)} values that --columns names")
    if repeated := [name for name, n in Counter(names).items() if n > 1]:
        label = next(iter(wanted), "")
        if label and not header.fit[0]:
            raise FileError(f"no line names the column {quote(label)}; {NO_HEADER}")
        for name in repeated:
            if not label or (fold(name) == fold(label) and _differ(name, header, head)):
                raise FileError(f"two columns are named {quote(name)}; rename with --columns")
    # A value that happens to be a wanted name has rows like its own above it, and recurs below.
    above = [r for r in head if r.line < header.line and _filled(r.cells) == len(names)]
    below = [r.cells for r in head if r.line > header.line and r.cells != header.written]
    recurs = any(a == b != "" for r in below for a, b in zip(r, header.written, strict=False))
    if recurs and (above or repeated):
        raise FileError(f"line {header.line} looks like data, not a header; {NO_HEADER}")
    if [*map(fold, header.written)] != [*map(fold, header.names)]:
        note(f"line {header.line} is taken for a header, whose names --columns replaces")
    return header._replace(names=_numbered(header.names, wanted, note))


def _is_title(row: Cells, header: Header) -> bool:
    return bool(_filled(row.cells)) and [*map(fold, row.cells)] != [*map(fold, header.written)]


def is_copy(name: str, of: str) -> bool:
    """Whether `name` is what a later column named `of` is called."""
    return bool(re.fullmatch(rf"{re.escape(fold(of))} \(\d+\)", fold(name)))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fits(cells: list[str], needed: int, width: int = 0) -> bool:
    """Whether there are enough cells, and any beyond the table's width are empty."""
    return len(cells) >= needed and not _filled(cells[max(needed, width) :])


def _differ(name: str, header: Header, head: list[Cells]) -> bool:
    """Whether the columns of that name disagree in some row."""
    rows = (zip(header.names, r.cells, strict=False) for r in head if r.line > header.line)
    return any(len({fold(cell) for at, cell in row if at == name}) > 1 for row in rows)


def _numbered(names: list[str], wanted: Collection[str], note: Note) -> list[str]:
    """Sprint, Sprint (2), Sprint (3). A spec may tell two names apart by their case alone."""
    taken, copies, result = {*map(fold, names)}, Counter[str](), []
    spellings = Counter(map(fold, wanted))
    for name in names:
        twin = name if spellings[fold(name)] > 1 else fold(name)
        copies[twin] += 1
        if name and copies[twin] > 1:
            free = (f"{name} ({n})" for n in count(copies[twin]))
            renamed = next(other for other in free if fold(other) not in taken)
            taken.add(fold(renamed))
            if copies[twin] == 2:
                note(
                    f"columns share the name {quote(name)}; the second is read as {quote(renamed)}"
                )
            name = renamed
        result.append(name)
    return result


def _under_given_names(rows: list[Cells], given: list[str]) -> Header:
    fitting = [row for row in rows if _fits(row.cells, len(given))]
    if not fitting:
        return Header((0,), 0, given, given)
    first, above = fitting[0], rows[: rows.index(fitting[0])]
    below = [row.cells for row in fitting if row.cells != first.cells]
    if _is_header(first.cells, below, given):
        return Header((len(fitting),), first.line, given, first.cells)
    titles = first.line - 1 if all(_filled(row.cells) == 1 for row in above) else 0
    return Header((len(fitting),), titles, given, given)


def _is_header(first: list[str], below: list[list[str]], given: list[str]) -> bool:
    """A header is like the rows below it in no column, and plainly unlike them in one."""
    cells, names = [*map(fold, first)], [*map(fold, given)]
    if cells == names:
        return True
    unlike = bool({*cells} & {*names} - {""})
    for at, cell in enumerate(cells[: len(given)]):
        values = Counter(value for row in below if (value := fold(row[at])))
        if cell in values or _NUMBER.fullmatch(cell):
            return False
        if any(map(str.isalpha, cell)) and values:
            numeric = all(map(_NUMBER.fullmatch, values))
            unlike |= numeric or (values.total() >= _ENOUGH_ROWS and min(values.values()) > 1)
    return unlike


_TOTALS = frozenset({"total", "totals", "grand total", "sum"})
# What a formula that failed leaves in its cell, in a workbook and in the CSV saved from it.
_FORMULA_ERROR = re.compile(r"\s*#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!|NAME\?)\s*")
_RULE = re.compile(r"\s*:?[-=]{3,}:?\s*")  # under the header, in Markdown and from SQL shells


def to_records(
    rows: Iterable[Cells],
    header: Header,
    delimiter: str,
    decimal: str | None,
    wanted: Wanted,
    note: Note,
) -> Iterator[Record]:
    """The rows below the header, with their numbers and dates in plain form."""
    head, found = peek(_without_total(_named(rows, header, note)), lambda record: record.size)
    found = rewrite_numbers(found, notations(head, wanted, delimiter, decimal, note))
    return rewrite_dates(found, head, wanted) if wanted.moments else found


def _named(rows: Iterable[Cells], header: Header, note: Note) -> Iterator[Record]:
    places = [at for at, name in enumerate(header.names) if name]
    names, width = [header.names[at] for at in places], len(header.names)
    pick = itemgetter(*places, 0)  # with one more, so that it always gives a tuple
    nameless = {at for at, name in enumerate(header.names) if not name}
    written = [cell.strip() for cell in header.written]
    for line, cells, error in rows:
        text = "".join(cells)
        if line <= header.line or not (error or text.strip()):
            continue
        if len(cells) != width and not error and not _fits(cells, places[-1] + 1, width):
            error = f"it has {len(cells)} values where {len(names)} columns are named"
        elif not text.isascii() and not is_decoded(text):
            error = "it holds bytes that are not text; if the file is not UTF-8, pass --encoding"
        if error:
            yield Record(line, {}, len(text), error)
            continue
        if cells[places[0]].strip() == written[places[0]] and [*map(str.strip, cells)] == written:
            continue  # the header again, where files were joined end to end
        if line == header.line + 1 and all(_RULE.fullmatch(cells[at]) for at in places):
            continue
        for at in nameless and [at for at in nameless if at < len(cells) and cells[at].strip()]:
            note(f"column {at + 1} has no name, so its values (line {line}) are left out")
            nameless.remove(at)
        record = Record(line, dict(zip(names, pick(cells), strict=False)), len(text) + width)
        yield _without_formula_errors(record, note) if "#" in text else record


def _without_formula_errors(record: Record, note: Note) -> Record:
    failed = [name for name, cell in record.row.items() if _FORMULA_ERROR.fullmatch(cell)]
    if not failed:
        return record
    note("cells that hold a formula's error, such as #N/A, are read as missing")
    return record._replace(row=record.row | dict.fromkeys(failed, ""), original=record.row)


def _without_total(rows: Iterable[Record]) -> Iterator[Record]:
    """Reject a last row that starts with a word for "total", unless other rows do too."""
    last, met = None, False
    for record in rows:
        if last:
            yield last
        first = next(iter(record.row.values()), "")
        if not met and first.strip(" :").lower() in _TOTALS:
            last, met = record, True
        else:
            last = None
            yield record
    if last:
        yield Record(last.line, {}, last.size, "it looks like a row of totals")
