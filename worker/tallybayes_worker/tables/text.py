"""Text files as records: CSV, TSV, JSON Lines, or one JSON array."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from tallybayes_worker.tables import delimited, json_rows, signatures
from tallybayes_worker.tables.cells import is_decoded
from tallybayes_worker.tables.header import TITLE_LINES, check_header, find_header, is_title
from tallybayes_worker.tables.records import (
    ROW_CHARS,
    FileError,
    Note,
    ReadOptions,
    Record,
    Wanted,
    peek,
    too_long,
)

# An array of objects, or objects that each take several lines.
_JSON_DOCUMENT = re.compile(r"\ufeff?\s*(\[\s*(\{|\]\s*$)|\{[ \t]*[\r\n])")


def read_text(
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
            return json_rows.from_document(pieces)
        signatures.check_lines(head)
    head, lines = list(_lines(iter(head))), _lines(pieces)
    if _is_json_lines(head) and not options.delimiter and not options.columns:
        return json_rows.from_lines(lines)
    return _delimited(head, lines, options, wanted, note)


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


def _delimited(
    head: list[str], lines: Iterator[str], options: ReadOptions, wanted: Wanted, note: Note
) -> Iterator[Record]:
    readings = []
    for delimiter in [options.delimiter] if options.delimiter else delimited.sniff(head):
        rows = list(delimited.split(head[: 4 * TITLE_LINES], delimiter))
        readings.append((find_header(rows, wanted.names, options.columns), rows, delimiter))
    header, rows, delimiter = max(readings, key=lambda reading: reading[0].fit)
    if len(header.names) == 1 and not options.delimiter:
        delimiter = delimited.NO_DELIMITER
    else:
        header = check_header(header, rows, wanted.names, note)
    if titles := [row.line for row in rows if row.line <= header.line and is_title(row, header)]:
        note(f"what stands above the table, down to line {titles[-1]}, is left out")
    cells = delimited.split(lines, delimiter)
    return delimited.to_records(cells, header, delimiter, options.decimal, wanted, note)
