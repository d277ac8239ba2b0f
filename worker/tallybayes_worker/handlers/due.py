"""Events that come from no entry: deferred ones whose request is answered, and default labels."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tallybayes.data.schema import Schema
from tallybayes.learning.cutoff import CheckWindow, waiting_since_ns
from tallybayes.rows.ids import DeferredEvent
from tallybayes.spec import LABEL_ALIAS, Spec, seconds
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store
from tallybayes.store.rows import ids_due, oldest_deferred
from tallybayes.store.streams import Backlog, bounded_read
from tallybayes.wire.entries import (
    Decoder,
    Entry,
    Message,
    Position,
    position,
    raw_columns,
    sent_ms,
)
from tallybayes_worker.runtime.faults import Backoff
from tallybayes_worker.runtime.handle import ModelHandle

_PAGE = 500  # events
_PAGE_BYTES = 2**20
_REQUESTS_PAGE = 2000
_MOST_IDS = 200_000  # of waiting requests; past this, every later id is taken to be waiting


class Due(NamedTuple):
    """Why some messages are events, though they are not the stream's next entries."""

    retried: Sequence[DeferredEvent] = ()  # one for each message
    by_default: bool = False


@dataclass
class DueEvents:
    model: ModelHandle
    learn: Callable[[list[Message], Due], int]  # commits the first; says how many took effect
    commit: Callable[[Commit], str]
    deferred: int = 0  # events, as far as is known
    defaults_due: bool = False

    def __post_init__(self) -> None:
        self.requests = WaitingRequests(self.model.store)
        self._retry_at, self._backoff = 0.0, Backoff(0.005, 0.25)

    def due_at(self) -> float:
        return 0.0 if self.defaults_due else self._retry_at if self.deferred else math.inf

    def run(self, spec: Spec) -> int:
        """At most one commit. Returns how many events it dealt with."""
        if self.deferred and self.model.now() >= self._retry_at:
            return self._retry_deferred(spec)
        return self._give_defaults(spec) if self.defaults_due else 0

    def checks_are_due(self) -> bool:
        """Whether the checks of early labels have waited for `default_after`."""
        replica = self.model.replica
        if not (replica and (after := replica.classifier.spec.default_after)):
            return False
        served_ms = waiting_since_ns(replica.classifier.parameters) / 1e6
        return served_ms + 1000 * seconds(after) < self.model.now_ms

    def _retry_deferred(self, spec: Spec) -> int:
        model, progress, done = self.model, self.requests.progress, 0
        self.requests.refresh(spec)
        if events := oldest_deferred(model.store, _PAGE, _PAGE_BYTES):
            done = self.learn([event.as_message() for event in events], Due(events))
        else:
            self.deferred = 0
        if done or progress != self.requests.progress:
            self._backoff.reset()
        self._retry_at = model.now() + (0 if done else self._backoff.delay())
        return done

    def _give_defaults(self, spec: Spec) -> int:
        self.defaults_due = False
        if not spec.default_after:
            return 0
        # A label that was sent in time may still be among the unlearned events.
        events = Backlog.read(self.model.store, "events")
        now_ms = (events.oldest and sent_ms(events.oldest, events.now_ms)) or events.now_ms
        until_ms = now_ms - 1000 * seconds(spec.default_after)
        ids, more = ids_due(self.model.store, until_ms, _PAGE)
        if not ids and not more:
            return self._release_checks(spec, until_ms)
        rows = [{spec.id_field: id, LABEL_ALIAS: spec.default_label} for id in ids]
        message = Message(b"%d-0" % events.now_ms, [], rows, shape="array")
        done = self.learn([message], Due(by_default=True)) if rows else 0
        self.defaults_due = more or done < len(rows) or self.checks_are_due()
        return done

    def _release_checks(self, spec: Spec, until_ms: float) -> int:
        window, change = CheckWindow(spec, self.model.classifier.parameters), Commit()
        window.release(int(until_ms) * 10**6)
        change.update.added.parameters = window.cells()
        return int(bool(change.update.added.parameters) and self.commit(change) == "ok")


class WaitingRequests:
    """The ids of the requests that no predictor has dealt with, read a page at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_order: deque[tuple[Position, str]] = deque()
        self._sent_ms: dict[str, deque[int]] = {}  # by id, oldest first
        self._last_read = b""
        self._unread_from_ms: int | None = None  # where the index stops short of the stream's end
        self.progress = b"", b""  # changes whenever an answer of `includes` may have

    def refresh(self, spec: Spec) -> None:
        """Call it before the ids' records are read, or a request could slip between the two."""
        backlog = Backlog.read(self._store, "requests")
        went_back = (
            backlog.oldest
            and self.progress[0]
            and position(backlog.oldest) < position(self.progress[0])
        )
        if not backlog.oldest or went_back:
            self._in_order, self._sent_ms, self._last_read = deque(), {}, b""
        while self._in_order and self._in_order[0][0] < position(backlog.oldest):
            self._drop_oldest()
        if not backlog.oldest:
            self._unread_from_ms = None
        elif len(self._in_order) < _MOST_IDS:
            self._read_on(spec, backlog)
        else:
            self._unread_from_ms = sent_ms(self._last_read, backlog.now_ms) or 0
        self.progress = backlog.oldest, self._last_read

    def includes(self, id: str, until_ms: int) -> bool:
        """Whether a request with that id, sent no later than then, may be waiting."""
        if id in self._sent_ms and self._sent_ms[id][0] <= until_ms:
            return True
        return self._unread_from_ms is not None and self._unread_from_ms <= until_ms

    def _drop_oldest(self) -> None:
        _, id = self._in_order.popleft()
        self._sent_ms[id].popleft()
        if not self._sent_ms[id]:
            del self._sent_ms[id]

    def _read_on(self, spec: Spec, backlog: Backlog) -> None:
        resumes = self._last_read and position(self._last_read) >= position(backlog.oldest)
        start = b"(" + self._last_read if resumes else backlog.oldest
        read = bounded_read(self._store, "requests", _REQUESTS_PAGE, start.decode())
        entries, more = self._store.link.run(read)
        for entry, id in _ids_in(entries, spec):
            self._in_order.append((position(entry), id))
            self._sent_ms.setdefault(id, deque()).append(sent_ms(entry, backlog.now_ms) or 0)
        self._last_read = entries[-1][0] if entries else self._last_read
        self._unread_from_ms = (sent_ms(self._last_read, backlog.now_ms) or 0) if more else None


def _ids_in(entries: list[Entry], spec: Spec) -> list[tuple[bytes, str]]:
    """Each row's entry and id. A spec without the features spares cleaning their values."""
    names = {"label": spec.label, "id_field": spec.id_field, "case_sensitive": spec.case_sensitive}
    ids_only = Spec.of({**names, "features": {next(iter(spec.features)): "categorical"}})
    messages = [m for m in map(Decoder(spec, requests=True).decode, entries) if m.keep]
    schema = Schema(ids_only, labelled=False)
    ids = schema.clean(raw_columns(messages, schema)).batch.ids.to_list()
    owners = (message.id for message in messages for _ in range(len(message.rows)))
    return [(entry, id) for entry, id in zip(owners, ids, strict=True) if id]
