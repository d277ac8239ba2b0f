"""A model in memory that follows the store.

The change log holds cells' new values, so replaying an entry is harmless, and each entry names
the one before it. Whenever that chain breaks, or the head is a token that the replica has not met
(Redis has gone back in time, or the model was replaced), the hashes are read afresh.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple, Self

from tallybayes.counts.tally import Tally
from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import Classifier
from tallybayes.snapshot import cells
from tallybayes.snapshot.parts import REPLICATED
from tallybayes.spec import Spec
from tallybayes.store.catalog import read_meta
from tallybayes.store.database import Store
from tallybayes.store.script import Command
from tallybayes.wire.entries import Entry

PAGE_CELLS = 5000
_LOG_PAGE = 8  # changes in one poll, so that catching up never holds a worker for long


class Freshness(Enum):
    CURRENT = auto()
    BEHIND = auto()  # there are more changes to poll for
    BROKEN = auto()  # the log cannot bring it up to date, so it must be loaded again


class _Anticipated(NamedTuple):
    token: str
    added: Tally
    before: Tally  # but for the counts, which are many, and subtract exactly


class Replica:
    classifier: Classifier
    revision: str
    position: str

    def __init__(self, store: Store, page_cells: int = PAGE_CELLS) -> None:
        self._store = store
        self._page_cells = page_cells
        self._log_page = _LOG_PAGE
        self._anticipated: _Anticipated | None = None
        self.head = ""
        self.changes = 0  # how many it has followed

    @classmethod
    def load(cls, store: Store) -> Self:
        replica = cls(store)
        for _ in replica.loading():
            pass
        return replica

    def loading(self) -> Iterator[None]:
        """Read the hashes a page at a time, so that neither Redis nor the caller is held long."""
        whole = False
        while not whole:
            spec, self.revision, self.head, self.position, _ = read_meta(self._store)
            self.classifier = new_classifier(spec)
            for whole in (chained for name in REPLICATED for chained in self._pages(name)):
                yield
                if not whole:
                    break

    def anticipate(self, token: str, added: Tally) -> None:
        """Count a commit that is on its way. It is taken back unless it is the log's next entry."""
        before = self.classifier.state.get(replace(added, counts={}))
        self.classifier.add(added)
        self._anticipated = _Anticipated(token, added, before)

    def poll(self) -> list[Command]:
        """Commands that fetch the next changes, for `follow`."""
        return self._read_log("COUNT", self._log_page)

    def follow(self, head: bytes | None, log: Any) -> Freshness:
        entries: list[Entry] = log[0][1] if log else []
        if self.advance(head, entries):
            self._log_page = _LOG_PAGE
            return Freshness.CURRENT
        if len(entries) == self._log_page and self.advance(entries[-1][1][3], entries):
            self._log_page *= 2  # or a busy trainer could stay ahead for ever
            return Freshness.BEHIND
        return Freshness.BROKEN

    def catch_up(self) -> bool:
        """Apply every change so far. False if it must be loaded again."""
        head, log = self._store.link.pipeline(self._read_log())
        return self.advance(head, log[0][1] if log else ())

    def advance(
        self, head: bytes | None, entries: Sequence[Entry], page: Tally | None = None
    ) -> bool:
        """Apply a page of a scan, then the log. False, and no change, if they don't chain."""
        chain = [self.head, *(fields[3].decode() for _, fields in entries)]
        if head is None or head.decode() not in chain:
            return False
        if any(
            fields[1].decode() != token for (_, fields), token in zip(entries, chain, strict=False)
        ):
            return False
        counted = self._settle_anticipation(chain[1:2])
        # Specs go first: the page may hold cells of a feature that one of them adds.
        for _, (*_, token, kind, body) in entries:
            if kind == b"spec":
                self.classifier.configure(Spec.from_stored(json.loads(body)))
                self.revision = token.decode()
        if page is not None:
            self.classifier.set(page)
        for position, (*_, token, kind, body) in entries:
            if kind == b"cells" and token.decode() != counted:
                self.classifier.set(cells.decode_change(body))
            self.position = position.decode()
        self.head, self.changes = chain[-1], self.changes + len(entries)
        return True

    def _settle_anticipation(self, next_tokens: list[str]) -> str | None:
        """The token of the entry that is counted already, if there is one."""
        own, self._anticipated = self._anticipated, None
        if own and own.token not in next_tokens:
            self.classifier.add(-Tally(counts=own.added.counts))
            self.classifier.set(own.before)
            return None
        return own.token if own else None

    def _read_log(self, *count: str | int) -> list[Command]:
        """The head is read first, so the log that follows reaches it."""
        return [
            ("HGET", self._store.key("meta"), "head"),
            ("XREAD", *count, "STREAMS", self._store.key("changes"), self.position),
        ]

    def _pages(self, name: str) -> Iterator[bool]:
        """Each page is followed by the log, and is parsed while Redis scans the next one."""

        def scan(cursor: bytes) -> Command:
            return ("HSCAN", self._store.key(name), cursor, "COUNT", self._page_cells)

        scanned = [self._store.link.run(scan(b"0"))]
        while scanned:
            cursor, flat = scanned[0]
            page = cache(partial(cells.decode_page, name, flat))
            commands = self._read_log() + ([] if cursor == b"0" else [scan(cursor)])
            head, log, *scanned = self._store.link.pipeline(commands, meanwhile=page)
            yield self.advance(head, log[0][1] if log else (), page())
