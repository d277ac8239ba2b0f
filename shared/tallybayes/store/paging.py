"""Reading a large part a page at a time, while it is being written.

A write moves a field to the end of its index. So a reader that reaches the end has met the latest
value of each, though it may have met some of them twice.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tallybayes.snapshot.parts import INDEXES, PARTS
from tallybayes.snapshot.plain import IndexedRow
from tallybayes.store.database import Store
from tallybayes.store.script import Script

PAGE_ROWS = 2000
_PAGE_BYTES = 2**20
_PAGE = Script("page", "paging")


class IndexReader:
    def __init__(self, store: Store, index: str, count: int = PAGE_ROWS, after_us: int = 0) -> None:
        self._store, self._index, self._count = store, index, count
        self.after_us = after_us

    def pages(self, to_present_end: bool = False) -> Iterator[list[IndexedRow]]:
        """Read on to the end. A reader that may be slower than the writers stops at the present."""
        keys, more = self._store.keys(self._index, *INDEXES[self._index]), True
        last = (
            self._store.link.call("ZRANGE", keys[0], -1, -1, "WITHSCORES") if to_present_end else ()
        )
        while more and not (last and self.after_us >= float(last[1])):
            page, more = self._store.link.run(_PAGE(keys, **self.next_page()))
            if page:
                yield self.take(page)

    def next_page(self, parts: Sequence[str] = ()) -> dict[str, object]:
        """What `read_page` needs, in any script."""
        return {
            "index": self._index,
            "parts": [(name, PARTS[name].type) for name in parts or INDEXES[self._index]],
            "after_us": str(self.after_us),
            "count": self._count,
            "bytes": _PAGE_BYTES,
        }

    def take(self, page: list[list[Any]]) -> list[IndexedRow]:
        """Read what `read_page` gave, and move on past it."""
        rows = [IndexedRow(row[0].decode(), int(float(row[1])), row[2:]) for row in page]
        self.after_us = rows[-1].time_us if rows else self.after_us
        return rows


class DiskCopy:
    """The latest value of each field of one part, in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file = sqlite3.connect("", check_same_thread=False)  # any thread may collect it
        self._file.execute("CREATE TABLE rows (name TEXT UNIQUE, time INTEGER, value BLOB)")

    def add(self, rows: Iterable[IndexedRow]) -> None:
        flat = ((name, time_us, *values) for name, time_us, values in rows if values[0])
        self._file.executemany("REPLACE INTO rows VALUES (?, ?, ?)", flat)

    def drop_before(self, time_us: float) -> None:
        self._file.execute("DELETE FROM rows WHERE time < ?", [time_us])

    def __iter__(self) -> Iterator[IndexedRow]:
        """In the order of their last writes."""
        for name, time_us, value in self._file.execute("SELECT * FROM rows ORDER BY rowid"):
            yield IndexedRow(name, time_us, [value])

    def __del__(self) -> None:
        self._file.close()
