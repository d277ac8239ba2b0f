"""From rows of cells to records, rejecting those that do not fit under the header."""

import re
from collections.abc import Iterable, Iterator
from operator import itemgetter

from tallybayes_worker.tables.cells import Cells, fits, is_decoded
from tallybayes_worker.tables.dates import date_columns, rewrite_dates
from tallybayes_worker.tables.header import Header
from tallybayes_worker.tables.notation import notations, rewrite_numbers
from tallybayes_worker.tables.records import Note, Record, Wanted, peek

_TOTALS = frozenset({"total", "totals", "grand total", "sum"})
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
    dated = date_columns(head, wanted)
    return rewrite_dates(found, dated) if dated else found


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
        if len(cells) != width and not error and not fits(cells, places[-1] + 1, width):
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
        yield Record(line, dict(zip(names, pick(cells), strict=False)), len(text) + width)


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
