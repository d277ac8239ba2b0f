"""Copying a whole model out of Redis while it trains, and into Redis at one stroke."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from tallybayes.errors import SpecError
from tallybayes.rows.deferred import DeferredEvent
from tallybayes.snapshot.parts import INDEXES, PARTS, REPLICATED
from tallybayes.snapshot.plain import IndexedRow, Snapshot, columns_of
from tallybayes.store import catalog
from tallybayes.store.database import Store
from tallybayes.store.hold import holding
from tallybayes.store.meta import read_meta
from tallybayes.store.migration import refuse_beside_old_workers
from tallybayes.store.open_ids import Kept, OpenIds
from tallybayes.store.paging import PAGE_ROWS, IndexReader, Spool
from tallybayes.store.replica import Replica
from tallybayes.store.rows import Extent, server_time_us
from tallybayes.store.script import Script
from tallybayes.store.staging import Replaced, Staging

_SNAPSHOT = Script("snapshot", "paging")
_PAGED = {*INDEXES, *chain.from_iterable(INDEXES.values())}
_WHOLE = [name for name in PARTS if name not in _PAGED and name not in REPLICATED]
_STAGED_BYTES = 2**21


def copy_out(store: Store, page_ids: int = PAGE_ROWS) -> Snapshot:
    """The model as it stood at one instant.

    A replica follows the counters, and the large parts are read in pages. One script then reads
    the last changes to both, and the small parts whole.
    """
    while (snapshot := _Copy(store, page_ids).take()) is None:
        pass
    return snapshot


def copy_in(store: Store, snapshot: Snapshot, replace: bool) -> Kept:
    """Build the model under other keys, then swap them in. The streams are left alone."""
    refuse_beside_old_workers(store)
    revision = store.link.call("HGET", store.key("meta"), "revision")
    if revision and not replace:
        raise SpecError(f"the model {store.model} exists; pass --replace to overwrite it")
    with Staging(store, PARTS) as staging:
        staging.write(snapshot.parts)
        if snapshot.spec.history and snapshot.events and not snapshot.parts.get("history_stats"):
            staging.write({"history_stats": {"from_us": server_time_us(store)}})  # from Model.save
        for rows in _in_pages(snapshot.history):
            staging.write(columns_of("history_times", rows))
        if revision:
            kept = _replace(staging, snapshot, revision.decode())
        else:
            kept = Kept()
            staging.install(snapshot.spec, None)
    catalog.register(store)
    return kept


def _replace(staging: Staging, snapshot: Snapshot, revision: str) -> Kept:
    store, spec = staging.store, snapshot.spec
    old = spec
    with suppress(ValueError):  # a spec that is damaged must not stand in the way of a restore
        old = read_meta(store).spec
    open_ids = OpenIds(staging, old, spec, snapshot.parts.get("learned", ()))
    with holding(store) as holder:
        _keep_deferred(staging, snapshot, open_ids.kept)
        while not staging.install(spec, Replaced(revision, holder), open_ids.stage()):
            pass
    return open_ids.kept


def _keep_deferred(staging: Staging, snapshot: Snapshot, kept: Kept) -> None:
    """They have left the events stream, so nothing else would bring them back."""
    store, names = staging.store, ("deferred", "deferred_order")
    reads = [
        ("HGETALL", store.key(names[0])),
        ("ZRANGE", store.key(names[1]), 0, -1, "WITHSCORES"),
    ]
    live = dict(zip(names, map(_contents, names, store.link.pipeline(reads)), strict=True))
    if not snapshot.spec.id_field:
        kept.lost_deferred = len(live["deferred"])
        return
    kept.deferred = len(live["deferred"])
    events = (snapshot.parts.get("deferred", {}) | live["deferred"]).values()
    ids = Counter(DeferredEvent.unpack(event).id for event in events)
    staging.write(live | {"deferred_ids": ids})


class _Copy:
    def __init__(self, store: Store, page_rows: int) -> None:
        self._store = store
        self._edits = Extent.read(store).edits
        self._replica = Replica.load(store)
        self._readers = {index: IndexReader(store, index, page_rows) for index in INDEXES}
        self._rows: dict[str, dict[str, IndexedRow]] = {index: {} for index in INDEXES}
        self._history = Spool()

    def take(self) -> Snapshot | None:
        """None if the model was replaced or went back in time meanwhile."""
        reply = None
        while reply is None:
            for index, reader in self._readers.items():
                for page in reader.pages():
                    self._note(index, page)
                    if not self._replica.catch_up():  # before the log is trimmed past it
                        return None
            if not self._replica.catch_up():
                return None
            reply = self._read_the_rest()
        head, log, whole, tails = reply
        parts = {name: _contents(name, flat) for name, flat in zip(_WHOLE, whole, strict=True)}
        edits = parts["history_stats"].get("edits", 0)
        if not self._replica.advance(head, log) or edits != self._edits:
            return None
        for index, (tail, oldest) in zip(self._readers, tails, strict=True):
            self._note(index, self._readers[index].take(tail))
            parts |= self._still_there(index, float(oldest or math.inf))
        counters = Snapshot.of(self._replica.classifier)
        return Snapshot(counters.spec, counters.parts | parts, history=self._history)

    def _read_the_rest(self) -> Any:
        command = _SNAPSHOT(
            self._store.keys("meta", "changes", *PARTS),
            position=f"{self._replica.position}-0",
            pages=[reader.next_page() for reader in self._readers.values()],
            whole=[(name, PARTS[name].type) for name in _WHOLE],
        )
        return self._store.link.run(command)

    def _note(self, index: str, rows: list[IndexedRow]) -> None:
        if index == "history_times":
            self._history.add(rows)
        else:
            self._rows[index].update((row.name, row) for row in rows)

    def _still_there(self, index: str, oldest_us: float) -> dict[str, Any]:
        """Members leave an index from its oldest end."""
        if index == "history_times":
            self._history.drop_before(oldest_us)
            return {}
        rows = [row for row in self._rows[index].values() if row.time_us >= oldest_us]
        return {name: _typed(name, own) for name, own in columns_of(index, rows).items()}


def _contents(name: str, reply: Any) -> Any:
    if isinstance(reply, bytes):
        return reply
    return _typed(name, dict(zip(map(bytes.decode, reply[::2]), reply[1::2], strict=True)))


def _typed(name: str, values: dict[str, Any]) -> dict[str, Any]:
    part = PARTS[name]
    if part.binary:
        return values
    if part.type == "zset":
        return {key: int(float(value)) for key, value in values.items()}
    return {key: int(value) if part.is_numeric else value.decode() for key, value in values.items()}


def _in_pages(rows: Iterable[IndexedRow]) -> Iterator[list[IndexedRow]]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        if (size := size + len(row.values[0])) > _STAGED_BYTES:
            yield page
            page, size = [], 0
    yield page
