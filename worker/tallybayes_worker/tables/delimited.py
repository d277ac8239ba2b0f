"""CSV and TSV as records: cutting lines into cells, finding the header, and naming the cells.

A workbook's sheet takes the last two steps too.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from statistics import mode
from typing import NamedTuple

from tallybayes import limits
from tallybayes.values import fold, quote
from tallybayes_worker.tables.notation import in_plain_form
from tallybayes_worker.tables.records import FileError, Reading, Record

ROW_CHARS = limits.ENTRY_BYTES
TOO_LONG = f"is over the limit of {ROW_CHARS:,} characters"
NO_HEADER = "if the file has no header, name its columns with --columns"
UNDECODED = re.compile("[\ud800-\udfff]")  # what stands for a byte that does not fit the encoding

_NOT_TEXT = "it holds bytes that are not text; if the file is not UTF-8, pass --encoding"
_DELIMITERS = "\t;|,"  # of two that fit equally well, the later is likelier to be part of a value
_NO_DELIMITER = "\x1f"  # for a file of one column
_COLUMNS = 100_000
_READ_AGAIN = 20  # times a file's size, after stray quotes; more would take quadratic time
_TITLE_LINES = 50  # the most that may stand above a header
_ENOUGH_ROWS = 10  # to tell that a column has no values but those seen
_NUMBER = re.compile(r"\W{0,2}\d[\d.,:/ +-]*\W?")
_TOTALS = frozenset({"total", "totals", "grand total", "sum"})
# What a formula that failed leaves in its cell, in a workbook and in the CSV saved from it.
_FORMULA_ERROR = re.compile(r"\s*#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!|NAME\?)\s*")
_RULE = re.compile(r"\s*:?[-=]{3,}:?\s*")  # under the header, in Markdown and from SQL shells

csv.field_size_limit(10 * limits.TEXT_CHARS)


class RawLine(NamedTuple):
    """One line of a delimited file, or one row of a sheet, before it is given names."""

    line: int
    cells: list[str]
    error: str | None = None


def read_delimited(head: list[str], lines: Iterator[str], reading: Reading) -> Iterator[Record]:
    """The delimiter gives the best header, and then the most rows. `head` starts `lines`."""
    given, head = reading.options.delimiter, head[: 4 * _TITLE_LINES]
    grids = {each: Grid(_split(head, each), reading) for each in given or _DELIMITERS}
    delimiter, grid = max(grids.items(), key=lambda item: (item[1].fit, item[1].shape))
    if len(grid.names) == 1 and not given:
        delimiter = _NO_DELIMITER
    else:
        grid.check_header()
    above = [row for row in grid.head if row.line <= grid.line]
    if titles := [row.line for row in above if _folded(row.cells) != _folded(grid.written)]:
        reading.note(f"what stands above the table, down to line {titles[-1]}, is left out")
    return grid.records(_split(lines, delimiter), delimiter)


def _split(text: Iterable[str], delimiter: str) -> Iterator[RawLine]:
    """Lines as cells. A broken quote costs one line: those that it swallowed are read again."""
    unread, again, taken = iter(text), deque[str](), list[str]()
    number, size = 1, 0  # the row's first line, and its characters so far
    allowance = ROW_CHARS  # characters that may yet be read again

    def take_line() -> str | None:
        nonlocal size
        if (line := again.popleft() if again else next(unread, None)) is not None:
            taken.append(line)
            if (size := size + len(line)) > ROW_CHARS:
                raise FileError(f"the row at line {number} {TOO_LONG}")
        return line

    parser = _parser(iter(take_line, None), delimiter)
    while True:
        try:
            row: RawLine | None = RawLine(number, next(parser))
        except StopIteration:
            return
        except csv.Error:
            row = None
        # Much TSV is written with no quoting at all, and then each line has all its tabs.
        is_tsv = len(taken) > 1 and delimiter == "\t"
        if row is None or (is_tsv and taken[0].count("\t") == taken[-1].count("\t") > 0):
            if (allowance := allowance - size) < 0:
                raise FileError(f"line {number}: too many quotes are opened and never closed")
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            row, size = _alone(number, taken[0], delimiter), len(taken[0])
            parser = _parser(iter(take_line, None), delimiter)
        if len(row.cells) > _COLUMNS:
            row = RawLine(number, [], f"it is over the limit of {_COLUMNS:,} values")
        yield row
        number, size, allowance = number + len(taken), 0, allowance + _READ_AGAIN * size
        taken.clear()


def _parser(lines: Iterable[str], delimiter: str, strict: bool = True) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _alone(number: int, line: str, delimiter: str) -> RawLine:
    if delimiter == "\t":
        return RawLine(number, line.rstrip("\r\n").split("\t"))
    if line.count('"') % 2:
        return RawLine(number, [], "a quote is opened and never closed")
    try:
        return RawLine(number, next(_parser([line], delimiter, strict=False)))
    except csv.Error as error:
        return RawLine(number, [], str(error))


class Grid:
    """The first rows of a table, and which of them is its header."""

    def __init__(self, head: Iterable[RawLine], reading: Reading) -> None:
        self._reading = reading
        self.head = [row for row in head if _filled(row.cells)]
        self.fit: tuple[int, ...] = ()  # of several readings of a file, the greatest is right
        self.line = 0  # the rows start after it
        self.names = list(reading.options.columns or ())
        self.written = self.names  # as the file has them, which --columns may override
        if self.names:
            self._place_given_names()
        elif self.head:
            self._find_header()
        self.below = [row.cells for row in self.head if row.line > self.line]
        width = len(self.names)
        self.shape = sum(len(row.cells) == width > 1 for row in self.head), width  # of full rows

    def _find_header(self) -> None:
        """The row with the most wanted names or, failing any, the first of the usual width."""
        wanted = {*map(fold, self._reading.wanted.names)}
        usual = mode(_filled(row.cells) for row in self.head)

        def known(row: RawLine) -> int:
            return len(wanted.intersection(map(fold, row.cells)))

        header = max(self.head[:_TITLE_LINES], key=lambda r: (known(r), _filled(r.cells) >= usual))
        self.fit, self.line = (known(header), usual > 1), header.line
        self.names = self.written = [cell.strip() for cell in header.cells]

    def _place_given_names(self) -> None:
        fitting = [row for row in self.head if _fits(row.cells, len(self.names))]
        self.fit = (len(fitting),)
        for line, cells, _ in fitting[:1]:
            if _is_header(cells, [row.cells for row in fitting if row.cells != cells], self.names):
                self.line, self.written = line, cells
            elif all(_filled(row.cells) == 1 for row in self.head if row.line < line):  # titles
                self.line = line - 1

    def cells_under(self, name: str) -> Iterator[list[str]]:
        """For each row below the header, its cells in the columns of that name."""
        places = [at for at, each in enumerate(self.names) if fold(each) == fold(name)]
        return ([cells[at] for at in places if at < len(cells)] for cells in self.below)

    def check_header(self) -> None:
        """Refuse a header that is in doubt, and tell apart the columns that share a name."""
        names, label = [name for name in self.names if name], self._reading.wanted.label
        if not names:
            raise FileError("it has no rows")
        if any("\0" in name for name in names):
            raise FileError(f"line {self.line}: {_NOT_TEXT}")
        if self.fit == (0,):
            raise FileError(f"no row has the {len(names)} values that --columns names")
        repeated = [name for name, n in Counter(names).items() if n > 1]
        if repeated and label and not self.fit[0]:
            raise FileError(f"no line names the column {quote(label)}; {NO_HEADER}")
        for name in repeated:
            differ = (len({*map(fold, cells)}) > 1 for cells in self.cells_under(name))
            if not label or (fold(name) == fold(label) and any(differ)):
                raise FileError(f"two columns are named {quote(name)}; rename with --columns")
        # A value that happens to be a wanted name has similar rows above it, and recurs below.
        above = any(r.line < self.line and _filled(r.cells) == len(names) for r in self.head)
        below = [cells for cells in self.below if cells != self.written]
        recurs = any(a == b != "" for r in below for a, b in zip(r, self.written, strict=False))
        if recurs and (above or repeated):
            raise FileError(f"line {self.line} looks like data, not a header; {NO_HEADER}")
        if _folded(self.written) != _folded(self.names):
            note = f"line {self.line} is taken for a header, whose names --columns replaces"
            self._reading.note(note)
        self._number_copies()

    def _number_copies(self) -> None:
        """Sprint, Sprint (2), Sprint (3). A spec may tell two names apart by their case alone."""
        taken, copies = {*map(fold, self.names)}, Counter[str]()
        spellings, self.names = Counter(map(fold, self._reading.wanted.names)), [*self.names]
        for at, name in enumerate(self.names):
            twin = name if spellings[fold(name)] > 1 else fold(name)
            copies[twin] += 1
            if name and copies[twin] > 1:
                free = (f"{name} ({n})" for n in count(copies[twin]))
                self.names[at] = new = next(other for other in free if fold(other) not in taken)
                taken.add(fold(new))
                if copies[twin] == 2:
                    note = f"columns share the name {quote(name)}; the second is read as"
                    self._reading.note(f"{note} {quote(new)}")

    def records(self, rows: Iterable[RawLine], delimiter: str = "") -> Iterator[Record]:
        """Those of the rows that are below the header, with numbers and dates in plain form."""
        return in_plain_form(_without_total(self._named(rows)), delimiter, self._reading)

    def _named(self, rows: Iterable[RawLine]) -> Iterator[Record]:
        names, note, header = self.names, self._reading.note, [*map(str.strip, self.written)]
        places = [at for at, name in enumerate(names) if name]
        nameless, width, first = {*range(len(names))} - {*places}, len(names), places[0]
        for line, cells, error in rows:
            text = "".join(cells)
            if line <= self.line or not (error or text.strip()):
                continue
            if len(cells) != width and not error and not _fits(cells, places[-1] + 1, width):
                error = f"it has {len(cells)} values where {len(places)} columns are named"
            elif not text.isascii() and UNDECODED.search(text):
                error = _NOT_TEXT
            if error:
                yield Record(line, {}, len(text), error)
                continue
            if cells[first].strip() == header[first] and [*map(str.strip, cells)] == header:
                continue  # the header again, where files were joined end to end
            if line == self.line + 1 and all(_RULE.fullmatch(cells[at]) for at in places):
                continue
            for at in nameless and [at for at in nameless if at < len(cells) and cells[at].strip()]:
                note(f"column {at + 1} has no name, so its values (line {line}) are left out")
                nameless.remove(at)
            row = dict(zip(names, cells, strict=False))
            row.pop("", None)
            record = Record(line, row, len(text) + width)
            if failed := "#" in text and [n for n in row if _FORMULA_ERROR.fullmatch(row[n])]:
                note("cells that hold a formula's error, such as #N/A, are read as missing")
                record = record.rewritten(dict.fromkeys(failed, ""))
            yield record


def _is_header(first: list[str], below: list[list[str]], given: list[str]) -> bool:
    """A header is like the rows below it in no column, and plainly unlike them in one."""
    cells, names = _folded(first), _folded(given)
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


def is_copy(name: str, of: str) -> bool:
    """Whether `name` is what a later column named `of` is called."""
    return bool(re.fullmatch(rf"{re.escape(fold(of))} \(\d+\)", fold(name)))


def _folded(cells: list[str]) -> list[str]:
    return list(map(fold, cells))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fits(cells: list[str], needed: int, width: int = 0) -> bool:
    """Whether there are enough cells, and any beyond the table's width are empty."""
    return len(cells) >= needed and not _filled(cells[max(needed, width) :])


def _without_total(records: Iterable[Record]) -> Iterator[Record]:
    """Reject a last row that starts with a word for "total", unless other rows do too."""
    end, totals = Record(0, {}, 0), 0
    for record, following in pairwise(chain(records, [end])):
        is_total = next(iter(record.row.values()), "").strip(" :").lower() in _TOTALS
        totals += is_total
        is_footer = is_total and totals == 1 and following is end
        yield record.rejected("it looks like a row of totals") if is_footer else record
