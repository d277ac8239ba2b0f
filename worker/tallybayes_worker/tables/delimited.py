"""Lines of CSV or TSV as lists of cells. A broken quote costs one line, and never its followers."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tallybayes import limits

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a file of one column

csv.field_size_limit(10 * limits.TEXT_CHARS)


class Cells(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None


def sniff(lines: list[str]) -> list[str]:
    """The delimiters to try, the likeliest first."""
    with suppress(csv.Error):
        sample = "".join(line[:500] for line in lines[:20])
        likeliest = csv.Sniffer().sniff(sample, DELIMITERS).delimiter
        return sorted(DELIMITERS, key=lambda delimiter: delimiter != likeliest)
    return list(DELIMITERS)


class _Tape:
    """Feeds the parser lines, and can take back those that a stray quote swallowed."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self.returned: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Tape":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else next(self._lines)
        self.taken.append(line)
        return line


def split(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    tape, number = _Tape(lines), 1
    parser = csv.reader(tape, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken = tape.taken = []
        try:
            cells: list[str] | None = next(parser)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is None or (len(taken) > 1 and delimiter == "\t" and _each_whole(taken)):
            tape.returned.extendleft(reversed(taken[1:]))
            yield _alone(number, taken[0], delimiter)
            number += 1
        else:
            yield Cells(number, cells)
            number += len(taken)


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
