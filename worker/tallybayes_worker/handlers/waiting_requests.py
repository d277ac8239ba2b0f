"""Which ids have a request that no predictor has dealt with yet."""

from collections import deque

from tallybayes.data.schema import Schema
from tallybayes.spec import Spec
from tallybayes.store.database import Store
from tallybayes.store.streams import Backlog, bounded_read
from tallybayes.wire.entries import Decoder, Entry, Position, parse_messages, position, sent_ms

_PAGE = 2000
_MOST_IDS = 200_000  # past this it reads no further, and takes every later id to be waiting


class WaitingRequests:
    """An index of the unacknowledged requests, read a page at a time as it is needed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_order: deque[tuple[Position, str]] = deque()
        self._sent_ms: dict[str, deque[int]] = {}  # by id, oldest first
        self._last_read = b""
        self._unread_from_ms: int | None = None  # where the index stops short of the stream's end
        self.progress = b"", b""  # changes whenever an answer of `holds` may have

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

    def holds(self, id: str, until_ms: int) -> bool:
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
        read = bounded_read(self._store, "requests", _PAGE, start.decode())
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
    ids = parse_messages(messages, Schema(ids_only, labelled=False)).batch.ids.to_list()
    owners = (message.id for message in messages for _ in range(len(message.rows)))
    return [(entry, id) for entry, id in zip(owners, ids, strict=True) if id]
