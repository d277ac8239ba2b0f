"""Changing a live model as a whole: holding its trainers, paging through it, and swapping parts.

While a command has the hold, trainers commit nothing, and events wait in their stream. Answers go
on. The hold is a lease, so that learning resumes by itself if the command is killed.
"""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, Self

from tallybayes.errors import SetupError, TallybayesError
from tallybayes.snapshot.parts import INDEXES, OLD_PARTS, PARTS, IndexedRow
from tallybayes.spec import Spec
from tallybayes.store.connection import Command
from tallybayes.store.database import Store, new_token, spec_options
from tallybayes.store.rows import reindex

Page = dict[str, object]  # the options that tell `lua/lib/paging.lua` which page to read

PAGE_ROWS = 2000
_PAGE_BYTES = 2**20
_WRITTEN_AT_ONCE = 5000
_EXPIRY_S = 600  # since the last write, so that the staged keys of a command that died do not stay


@contextmanager
def holding(store: Store, lease_s: float = 5.0) -> Iterator[str]:
    """Gives the holder's token, which a write must show."""
    holder, done = new_token(), threading.Event()

    def lease(seconds: float, take: bool = False) -> bool:
        lease_ms = int(seconds * 1000)
        return bool(store.run_script("hold", holder=holder, lease_ms=lease_ms, take=take))

    def renew() -> None:
        while not done.wait(lease_s / 4):
            with suppress(TallybayesError):
                lease(lease_s)

    deadline = time.monotonic() + 1.2 * lease_s  # enough for a dead holder's lease to end
    while not lease(lease_s, take=True):
        if time.monotonic() > deadline:
            raise SetupError(f"another command is changing the model {store.model}; let it finish")
        time.sleep(lease_s / 100)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield holder
    finally:
        done.set()
        renewer.join()
        with suppress(TallybayesError):
            lease(0)


def interrupted(store: Store) -> SetupError:
    return SetupError(f"the model {store.model} was changed from elsewhere meanwhile; try again")


class IndexReader:
    """Reads a large part a page at a time, while it is being written.

    A write moves a field to the end of its index. So a reader that reaches the end has met the
    latest value of each, though it may have met some of them twice.
    """

    def __init__(self, store: Store, index: str, count: int = PAGE_ROWS, after_us: int = 0) -> None:
        self._store, self._index, self._count = store, index, count
        self.after_us = after_us

    def pages(self, to_present_end: bool = False) -> Iterator[list[IndexedRow]]:
        """Read on to the end. A reader that may be slower than the writers stops at the present."""
        store, keys, more = self._store, [self._index, *INDEXES[self._index]], True
        last = to_present_end and store.call("ZRANGE", self._index, -1, -1, "WITHSCORES")
        while more and not (last and self.after_us >= float(last[1])):
            page, more = store.run_script("page", keys=keys, **self.next_page())
            if page:
                yield self.take(page)

    def next_page(self, parts: Sequence[str] = ()) -> Page:
        where = {"index": self._index, "parts": parts or INDEXES[self._index]}
        return {**where, "after_us": str(self.after_us), "count": self._count, "bytes": _PAGE_BYTES}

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


class Replaced(NamedTuple):
    """The live model that an install expects to find."""

    revision: str
    holder: str
    head: str | Literal[False] = False  # given if the new state was worked out from the old


class Staging:
    """Parts built under other keys. All those named replace the live ones, even if left empty."""

    def __init__(self, store: Store, parts: Iterable[str]) -> None:
        self.store = store
        self._stem = f"staged:{new_token()}:"
        self._sizes = dict.fromkeys(parts, 0)  # as they must be, unless a key was evicted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(TallybayesError):
            self.store.link.call("UNLINK", *map(self._key, self._sizes))

    def write(self, parts: Mapping[str, Any]) -> None:
        for name, contents in parts.items():
            if isinstance(contents, bytes):
                self._sizes[name] = len(contents)
                self._run(("SET", self._key(name), contents))
                continue
            scored = PARTS[name].type == "zset"
            pairs = (pair[::-1] for pair in contents.items()) if scored else iter(contents.items())
            while page := list(chain.from_iterable(islice(pairs, _WRITTEN_AT_ONCE))):
                command = ("ZADD" if scored else "HSET", self._key(name), *page)
                self._sizes[name] += self._run(command)

    def rewrite(self, parts: Mapping[str, Any]) -> None:
        """Like `write`, in place of what those parts had."""
        self.store.link.call("UNLINK", *map(self._key, parts))
        self._sizes |= dict.fromkeys(parts, 0)
        self.write(parts)

    def read(self, name: str, fields: Sequence[str]) -> list[bytes | None]:
        return self.store.call("HMGET", self._stem + name, *fields) if fields else []

    def remove(self, name: str, fields: Sequence[str]) -> None:
        if fields:
            self._sizes[name] -= self._run(("HDEL", self._key(name), *fields))

    def install(self, spec: Spec, replaced: Replaced | None, open_ids: Page | None = None) -> bool:
        """False, with nothing changed, if more must be staged: `open_ids` is over a page."""
        store, keys = self.store, [*PARTS, *OLD_PARTS, *(self._stem + n for n in self._sizes)]
        options = spec_options(spec) | (replaced._asdict() if replaced else {})
        options |= {"staged": self._stem, "sizes": self._sizes, "open_ids": open_ids or False}
        verdict: bytes = store.run_script("install", keys=keys, **options)
        if verdict == b"evicted":
            raise SetupError(
                f"Redis at {store.link.address} dropped part of the new copy before it was whole, "
                "so nothing was changed; give it more memory, and maxmemory-policy noeviction"
            )
        if verdict == b"changed":
            raise interrupted(store)
        reindex(store)
        return verdict == b"ok"

    def _key(self, name: str) -> str:
        return self.store.key(self._stem + name)

    def _run(self, command: Command) -> Any:
        keys = {command[1], *(self._key(name) for name, size in self._sizes.items() if size)}
        return self.store.link.pipeline([command, *(("EXPIRE", k, _EXPIRY_S) for k in keys)])[0]
