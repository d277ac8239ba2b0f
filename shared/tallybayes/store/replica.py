"""A model in memory that follows the store: a checkpoint, and then a log of deltas.

Each entry of the log names the one before it by a random token. Whenever that chain breaks, or the
head is a token that the replica has not met (Redis has gone back in time, the model was replaced,
or the log was trimmed past the replica), it is loaded afresh. So no delta is ever applied twice.
"""

import json
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import groupby
from typing import Any, Self

from tallybayes.counts.tally import EVERYTHING, KeyRange, Place, Tally
from tallybayes.errors import TallybayesError
from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.checkpoint import Damaged, Segment
from tallybayes.spec import Spec
from tallybayes.store.catalog import migrating
from tallybayes.store.connection import Command
from tallybayes.store.database import Store, read_meta
from tallybayes.wire.entries import Entry

_LOG_PAGE = 8  # entries in one read, so that catching up never holds a worker or Redis for long
_ENTRY_BYTES = 4096  # what an entry adds to the log's position beside its body; log.lua agrees
_APPLIED_AT_ONCE = 2**16  # bytes of the log, in one step of loading
_PARAMETERS_PAGE = 2000


class Freshness(Enum):
    CURRENT = auto()
    BEHIND = auto()  # there are more changes to poll for
    BROKEN = auto()  # the log cannot bring it up to date, so it must be loaded again


class _ChainBroke(Exception):
    """While it was loading."""


class Replica:
    classifier: OnlineClassifier
    revision: str
    position: int  # in the log

    def __init__(self, store: Store) -> None:
        self._store = store
        self._log_page = _LOG_PAGE
        self._unapplied: deque[Entry] | None = None  # while the checkpoint is being read
        self.head = ""

    @classmethod
    def load(cls, store: Store) -> Self:
        replica = cls(store)
        for _ in replica.loading():
            pass
        return replica

    # Following the log.

    def poll(self) -> list[Command]:
        """Commands for `follow`. The head is read first, so the log that follows reaches it."""
        log = self._store.key("changes"), f"{self.position}-0"
        return [
            ("HGET", self._store.key("meta"), "head"),
            ("XREAD", "COUNT", self._log_page, "STREAMS", *log),
        ]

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
        while (found := self.follow(*self._store.link.pipeline(self.poll()))) is Freshness.BEHIND:
            pass
        return found is Freshness.CURRENT

    def advance(self, head: bytes | None, entries: Sequence[Entry]) -> bool:
        """Apply the log's next entries. False, with no change, unless they chain to `head`."""
        chain = [self.head, *(fields[3].decode() for _, fields in entries)]
        afters = [fields[1].decode() for _, fields in entries]
        if head is None or head.decode() not in chain or afters != chain[:-1]:
            return False
        for entry, token in zip(entries, chain[1:], strict=True):
            *_, kind, body = entry[1]
            if kind == b"spec":
                self.classifier.configure(Spec.from_stored(json.loads(body)))
                self.revision = token
            elif self._unapplied is None:
                self._apply(entry)
            else:
                self._unapplied.append(entry)
            self.head, self.position = token, _position(entry)
        return True

    def _apply(self, entry: Entry, spans: Sequence[KeyRange] = (EVERYTHING,)) -> None:
        with self._reporting_damage(f"the entry {entry[0].decode()} of its log"):
            added, removed = checkpoint.unpack_delta(entry[1][-1])
        for tally in filter(None, (added, -removed)):
            if spans == (EVERYTHING,):
                self.classifier.add(tally)
            else:
                for part in [*map(tally.within, spans), Tally(parameters=tally.parameters)]:
                    self.classifier.add(part)

    # Loading.

    def loading(self) -> Iterator[None]:
        """Load it a step at a time, so that neither Redis nor the caller is held long."""
        while True:
            yield from migrating(self._store)
            with suppress(_ChainBroke):
                return (yield from self._load())

    def _load(self) -> Iterator[None]:
        """Read the log first, and follow it throughout.

        Segments are replaced and the log is trimmed while this runs. That way the log holds
        whatever a segment that is read later may lack.
        """
        spec, self.revision, self.head, self.position, _ = read_meta(self._store)
        self.classifier = new_classifier(spec)
        log = yield from self._read_log_so_far()
        whole_from = _start(log[0]) if log else self.position
        self._unapplied = deque(entry for entry in log if entry[1][-2] == b"delta")
        positions: list[tuple[KeyRange, int]] = []
        start: Place | None = EVERYTHING.start
        while start:
            name = checkpoint.segment_name(start)
            data = self._read_and_follow("HGET", "checkpoint", name)
            with self._reporting_damage(f"the segment {name!r} of its checkpoint"):
                segment = Segment(EVERYTHING, 0, Tally())  # of a model that has only a log
                if data is not None or whole_from or positions:
                    segment = checkpoint.unpack_segment(start, data)
                if not whole_from <= segment.position <= self.position:
                    raise Damaged("the log lacks what came after it")
            self.classifier.add(segment.tally)
            positions.append((segment.span, segment.position))
            start = segment.span.end
            yield
        yield from self._read_parameters()
        while self.catch_up():
            until = _start(self._unapplied[0]) + _APPLIED_AT_ONCE if self._unapplied else 0
            while self._unapplied and _start(self._unapplied[0]) < until:
                entry = self._unapplied.popleft()
                self._apply(entry, _lacking(positions, _position(entry)))
            if not self._unapplied:
                self._unapplied = None
                return
            yield
        raise _ChainBroke

    def _read_and_follow(self, command: str, key: str, *fields: str) -> Any:
        """In one round trip, or a failover could put what it has lost beside another log."""
        read, found = (command, self._store.key(key), *fields), Freshness.BEHIND
        while found is Freshness.BEHIND:
            reply, head, log = self._store.link.pipeline([read, *self.poll()])
            found = self.follow(head, log)
        if found is Freshness.BROKEN:
            raise _ChainBroke
        return reply

    def _read_log_so_far(self) -> Generator[None, None, list[Entry]]:
        """The entries that lead up to the head with no gap, oldest first."""
        log: list[Entry] = []
        key, last, token = self._store.key("changes"), self.position, self.head.encode()
        while page := self._store.link.call("XREVRANGE", key, f"{last}-0", "-", "COUNT", _LOG_PAGE):
            for entry in page:
                if entry[1][3:4] != [token]:
                    return log[::-1]
                log.append(entry)
                last, token = _position(entry) - 1, entry[1][1]
            yield
        return log[::-1]

    def _read_parameters(self) -> Iterator[None]:
        """Its cells are overwritten, so the log that is applied afterwards leaves the latest.

        They are read by name, as a scan's cursor means nothing to the server after a failover.
        """
        names = list(map(bytes.decode, self._read_and_follow("HKEYS", "memory")))
        for start in range(0, len(names), _PARAMETERS_PAGE):
            page = names[start : start + _PARAMETERS_PAGE]
            cells = zip(page, self._read_and_follow("HMGET", "memory", *page), strict=True)
            self.classifier.add(Tally(parameters={n: cell.decode() for n, cell in cells if cell}))
            yield

    @contextmanager
    def _reporting_damage(self, part: str) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            raise TallybayesError(
                f"the model {self._store.model} is damaged, in {part}: {error}; "
                "restore it with `tallybayes import --replace`"
            ) from None

    # Folding the log into the checkpoint.

    def fold(self, until: int, segment_bytes: int = checkpoint.SEGMENT_BYTES) -> bool:
        """Rewrite the oldest segment from this replica, if it lacks the log up to that position.

        False if there is none, or if another worker or a change of the model came first.
        """
        store = self._store
        flat = store.call("ZRANGE", "segments", 0, -1, "WITHSCORES")
        flat = flat or [checkpoint.segment_name(EVERYTHING.start).encode(), 0]
        starts = [checkpoint.segment_start(name.decode()) for name in flat[::2]]
        if (was := int(float(flat[1]))) >= min(until, self.position):
            return False
        span = KeyRange(starts[0], min((s for s in starts if s > starts[0]), default=None))
        segment = Segment(span, self.position, self.classifier.state.dump(span))
        segment.tally.parameters = {}
        packed = checkpoint.pack_segments(segment, segment_bytes)
        replaced = store.run_script(
            "fold",
            list(packed),
            list(packed.values()),
            revision=self.revision,
            head=self.head,
            position=self.position,
            was=was,
        )
        return bool(replaced)


def _lacking(positions: list[tuple[KeyRange, int]], entry: int) -> tuple[KeyRange, ...]:
    """The ranges of the segments that do not include that entry, with neighbours joined."""
    runs = groupby(positions, lambda segment: segment[1] < entry)
    spans = ([span for span, _ in run] for lacks, run in runs if lacks)
    return tuple(KeyRange(run[0].start, run[-1].end) for run in spans)


def _position(entry: Entry) -> int:
    return int(entry[0].partition(b"-")[0])


def _start(entry: Entry) -> int:
    """The position of the entry before it."""
    return _position(entry) - len(entry[1][-1]) - _ENTRY_BYTES
