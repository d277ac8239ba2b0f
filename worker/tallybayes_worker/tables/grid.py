"""From rows of cells to records: finding the header, and what does not fit under it."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from tallybayes.values import fold, quote
from tallybayes_worker.tables.delimited import Cells
from tallybayes_worker.tables.records import FileError, Record

TITLE_LINES = 50  # the most that may stand above a header
_TOTALS = frozenset({"total", "totals", "grand total", "sum"})
NO_HEADER = "if the file has no header, name its columns with --columns"


class Header(NamedTuple):
    fit: tuple[int, ...]  # of several readings of a file, the greatest is the right one
    line: int  # the rows start after it
    names: list[str]


def find_header(
    head: list[Cells], wanted: Collection[str], given: Collection[str] | None
) -> Header:
    """The row that holds the most wanted names or, failing any, the first of the usual width."""
    rows = [row for row in head if _filled(row.cells)]
    if given:
        fitting = [row for row in rows if _fits(row.cells, len(given))]
        if not fitting:
            return Header((0,), 0, list(given))
        first, above = fitting[0], rows[: rows.index(fitting[0])]
        titles = first.line - 1 if all(_filled(row.cells) == 1 for row in above) else 0
        is_header = [*map(fold, first.cells)] == [*map(fold, given)]
        return Header((len(fitting),), first.line if is_header else titles, list(given))
    if not rows:
        return Header((), 0, [])
    folded = {*map(fold, wanted)}
    usual = Counter(_filled(row.cells) for row in rows).most_common(1)[0][0]

    def known(row: Cells) -> int:
        return len(folded & {*map(fold, row.cells)})

    header = max(rows[:TITLE_LINES], key=lambda row: (known(row), _filled(row.cells) >= usual))
    names = [cell.strip() for cell in header.cells]
    return Header((known(header), usual > 1), header.line, names)


def check_header(header: Header, head: list[Cells], wanted: Collection[str]) -> None:
    """Refuse a header that is in doubt."""
    names = [name for name in header.names if name]
    if not names:
        raise FileError("it has no rows")
    if header.fit == (0,):
        raise FileError(f"no row has the {len(names)} values that --columns names")
    if repeated := [name for name, n in Counter(names).items() if n > 1]:
        if not wanted or header.fit[0]:
            raise FileError(f"two columns are named {quote(repeated[0])}; or, {NO_HEADER}")
        raise FileError(f"no line names the column {quote(next(iter(wanted)))}; {NO_HEADER}")
    # A value that happens to be a wanted name has rows like its own above it, and recurs below.
    above = [r for r in head if r.line < header.line and _filled(r.cells) == len(names)]
    below = [r.cells for r in head if r.line > header.line and r.cells != header.names]
    if above and any(a == b != "" for r in below for a, b in zip(r, header.names, strict=False)):
        raise FileError(f"line {header.line} looks like data, not a header; {NO_HEADER}")


def is_title(row: Cells, header: Header) -> bool:
    return bool(_filled(row.cells)) and [*map(fold, row.cells)] != [*map(fold, header.names)]


def no_such_column(name: str, columns: Collection[str]) -> FileError:
    by_fold = {fold(column): column for column in columns}
    if close := difflib.get_close_matches(fold(name), by_fold, n=1):
        return FileError(f"there is no column {quote(name)}; did you mean {by_fold[close[0]]!r}?")
    listed = ", ".join(map(quote, list(columns)[:8])) + (", ..." if len(columns) > 8 else "")
    return FileError(
        f"there is no column {quote(name)} among {listed}; {NO_HEADER}, "
        "and if those are split wrongly, pass --delimiter"
    )


def records(rows: Iterable[Cells], header: Header, note: Callable[[str], None]) -> Iterator[Record]:
    places = [at for at, name in enumerate(header.names) if name]
    names, width = [header.names[at] for at in places], len(header.names)
    pick = itemgetter(*places, 0)  # with one more, so that it always gives a tuple
    nameless = {at for at, name in enumerate(header.names) if not name}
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
        elif cells[places[0]] != names[0] or cells != header.names:
            if nameless:
                for at in [at for at in nameless if at < len(cells) and cells[at].strip()]:
                    note(f"column {at + 1} has no name, so its values (line {line}) are left out")
                    nameless.remove(at)
            yield Record(line, dict(zip(names, pick(cells), strict=False)), len(text))


def without_total(rows: Iterable[Record]) -> Iterator[Record]:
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


def is_decoded(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fits(cells: list[str], needed: int, width: int = 0) -> bool:
    return len(cells) >= needed and not _filled(cells[max(needed, width) :])
