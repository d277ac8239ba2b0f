"""Copying a whole model out of Redis while it trains, and into Redis at one stroke."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tallybayes.errors import SpecError
from tallybayes.learning.audits import QUEUED
from tallybayes.rows import history
from tallybayes.rows.deferred import DeferredEvent
from tallybayes.rows.ids import Ledger, Records
from tallybayes.rows.records import (
    DROPPED,
    Answer,
    Layout,
    Learned,
    Served,
    pack_learned,
    unpack_learned,
)
from tallybayes.snapshot.parts import INDEXES, PARTS, REPLICATED, IndexedRow, Snapshot, columns_of
from tallybayes.store import catalog
from tallybayes.store.database import Store, read_meta
from tallybayes.store.migration import refuse_beside_old_workers
from tallybayes.store.replica import Replica
from tallybayes.store.rows import Extent, server_time_us
from tallybayes.store.staging import PAGE_ROWS, DiskCopy, IndexReader, Replaced, Staging, holding

_PAGED = {*INDEXES, *chain.from_iterable(INDEXES.values())}
_WHOLE = [name for name in PARTS if name not in _PAGED and name not in REPLICATED]
_STAGED_BYTES = 2**21


@dataclass
class Kept:
    """What an import kept of the model that it replaced, and what it could not."""

    ids: set[str] = field(default_factory=set)  # that await a label
    lost_ids: set[str] = field(default_factory=set)
    unmatched_features: list[str] = field(default_factory=list)
    deferred: int = 0
    lost_deferred: int = 0
    forgotten: int = 0  # ids that the export had, and that were forgotten since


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
            kept = _Restore(staging, snapshot).install(revision.decode())
        else:
            kept = Kept()
            staging.install(snapshot.spec, None)
    catalog.register(store)
    return kept


class _Restore:
    """Replaces a live model, but keeps its open ids, its deferred events and its forgets."""

    def __init__(self, staging: Staging, snapshot: Snapshot) -> None:
        self._staging, self._store, self._snapshot = staging, staging.store, snapshot
        self._old = self._new = Layout(snapshot.spec)
        with suppress(ValueError):  # a spec that is damaged must not stand in the way of a restore
            self._old = Layout(read_meta(self._store).spec)
        self._ids = IndexReader(self._store, "id_times")
        self._history = IndexReader(self._store, "history_times")
        # By id: when it was forgotten, in ms, and when it was last written.
        self._forgets: dict[str, tuple[int, int]] = {}
        self._kept = Kept()

    def install(self, revision: str) -> Kept:
        spec, staging, kept = self._new.spec, self._staging, self._kept
        self._catch_up()
        with holding(self._store) as holder:
            self._catch_up()
            forgotten = self._forget_again() if spec.id_field else set()
            self._keep_deferred(forgotten)
            while not staging.install(spec, Replaced(revision, holder), self._catch_up()):
                pass
        if spec.id_field and (kept.ids or kept.lost_ids):
            names = {*map(spec.fold, spec.features)}
            lacking = (name for name in self._old.spec.features if spec.fold(name) not in names)
            kept.unmatched_features = list(lacking)
        return kept

    def _catch_up(self) -> dict[str, object] | None:
        """Stage the open ids, and note the forgets. Returns what an install needs for the rest."""
        for page in self._ids.pages():
            were_open = self._kept.ids.intersection(row.name for row in page)
            self._kept.ids -= were_open
            served = {row.name: record for row in page if (record := self._request(row))}
            times = {row.name: row.time_us for row in page if row.name in served}
            self._staging.write({"served": served, "id_times": times})
            self._staging.remove("served", list(were_open.difference(served)))
        if not self._new.spec.id_field:
            return None
        for page in self._history.pages():  # it knows of a forget for longer than `remember`
            for name, time_us, (record,) in page:
                if (id := history.id_of(name)) and history.is_erased(record):
                    self._forgets.setdefault(id, (time_us // 1000, time_us))
        return self._ids.next_page(["served"])

    def _request(self, row: IndexedRow) -> bytes | None:
        """An id that was labelled since the export is opened again, to take its label once more."""
        id, parts = row.name, dict(zip(INDEXES["id_times"], row.values, strict=True))
        learned = unpack_learned(parts["learned"]) if parts["learned"] else Learned()
        if learned.forgotten_ms:
            self._forgets[id] = learned.forgotten_ms, row.time_us
        if parts["served"]:
            record = self._old.portable_served(parts["served"])
        elif learned.answer and (not self._exported("learned", id) or self._is_news(id)):
            request = Served(
                learned.row, Answer(None, DROPPED), b"", learned.answer.status in QUEUED
            )
            record = self._old.pack_served(b"%d-0" % (row.time_us // 1000), request)
        else:
            return None
        values, _, clean = self._new.unpack_served(record, 0).row
        is_usable = self._new.spec.id_field and any(v is not None for v in (*values, *clean))
        (self._kept.ids if is_usable else self._kept.lost_ids).add(id)
        return record if is_usable else None

    def _is_news(self, id: str) -> bool:
        """Whether the id has a forget that the export does not know of."""
        if id not in self._forgets:
            return False
        record = self._exported("learned", id)
        return not record or unpack_learned(record).forgotten_ms < self._forgets[id][0]

    def _forget_again(self) -> set[str]:
        """Erase those ids from the staged model, and leave their marks for the next restore."""
        staging, layout, ids = self._staging, self._new, list(filter(self._is_news, self._forgets))
        classifier, rows = self._snapshot.classifier() if ids else None, 0
        for start in range(0, len(ids), PAGE_ROWS):
            assert classifier
            page, records = ids[start : start + PAGE_ROWS], Records()
            names = list(map(history.name_for, page))
            for id, versions in zip(page, staging.read("history", names), strict=True):
                records.add(layout, id, self._exported("learned", id), None, versions, 0)
                has_row = records.learned.get(id, Learned()).label is not None
                self._kept.forgotten += bool(has_row or self._exported("served", id))
                rows += len(history.in_effect(records.versions.get(id, ())))
            ledger = Ledger(classifier, layout, records)
            ledger.forget({id: self._forgets[id][0] for id in page})
            classifier.add(ledger.update.added)
            classifier.add(-ledger.update.removed)
            times = {id: self._forgets[id][1] for id in page}
            staging.write({"learned": pack_learned(ledger.written), "id_times": times})
            staging.remove("served", [id for id in page if id not in self._kept.ids])
            if layout.spec.history:
                placed, erased = (
                    dict(zip(names, times.values(), strict=True)),
                    ledger.history_records(0),
                )
                stamped = {name: b"%d %b" % (placed[name], erased[name]) for name in names}
                staging.write({"history": stamped, "history_times": placed})
        if classifier and self._kept.forgotten:
            staging.rewrite(Snapshot.of(classifier).parts)
        if rows:
            staging.write(
                {"history_stats": {"rows": self._exported("history_stats", "rows") - rows}}
            )
        return set(ids)

    def _keep_deferred(self, forgotten: set[str]) -> None:
        """They have left the events stream, so nothing else would bring them back."""
        store, names = self._store, ("deferred", "deferred_order")
        reads = [
            ("HGETALL", store.key(names[0])),
            ("ZRANGE", store.key(names[1]), 0, -1, "WITHSCORES"),
        ]
        live, order = map(_contents, names, store.link.pipeline(reads))
        if not self._new.spec.id_field:
            self._kept.lost_deferred = len(live)
            return
        self._kept.deferred, parts = len(live), self._snapshot.parts
        exported = parts.get("deferred", {}).items()
        events = {n: e for n, e in exported if DeferredEvent.unpack(e).id not in forgotten} | live
        order = parts.get("deferred_order", {}) | order
        self._staging.rewrite(
            {
                "deferred": events,
                "deferred_order": {name: order[name] for name in events},
                "deferred_ids": Counter(DeferredEvent.unpack(e).id for e in events.values()),
            }
        )

    def _exported(self, part: str, name: str) -> Any:
        return self._snapshot.parts.get(part, {}).get(name)


class _Copy:
    def __init__(self, store: Store, page_rows: int) -> None:
        self._store = store
        self._edits = Extent.read(store).edits
        self._replica = Replica.load(store)
        self._readers = {index: IndexReader(store, index, page_rows) for index in INDEXES}
        self._rows: dict[str, dict[str, IndexedRow]] = {index: {} for index in INDEXES}
        self._history = DiskCopy()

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
            parts |= self._not_evicted(index, float(oldest or math.inf))
        counters = Snapshot.of(self._replica.classifier)
        return Snapshot(counters.spec, counters.parts | parts, history=self._history)

    def _read_the_rest(self) -> Any:
        return self._store.run_script(
            "snapshot",
            keys=PARTS,
            position=f"{self._replica.position}-0",
            pages=[reader.next_page() for reader in self._readers.values()],
            whole=[(name, PARTS[name].type) for name in _WHOLE],
        )

    def _note(self, index: str, rows: list[IndexedRow]) -> None:
        if index == "history_times":
            self._history.add(rows)
        else:
            self._rows[index].update((row.name, row) for row in rows)

    def _not_evicted(self, index: str, oldest_us: float) -> dict[str, Any]:
        """Members leave an index from its oldest end."""
        if index == "history_times":
            self._history.drop_before(oldest_us)
            return {}
        rows = [row for row in self._rows[index].values() if row.time_us >= oldest_us]
        return {name: _typed(name, part) for name, part in columns_of(index, rows).items()}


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
