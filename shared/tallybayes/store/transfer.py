"""Copying a whole model out of Redis while it trains, and into Redis at one stroke."""

import hashlib
import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

from tallybayes.adaptive import recent_rows
from tallybayes.errors import SpecError
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.cutoff import QUEUED, SUMMARY, Summary, check_cells
from tallybayes.rows import history
from tallybayes.rows.history import Version
from tallybayes.rows.ids import DeferredEvent, Effects, Ledger, Records
from tallybayes.rows.records import (
    DROPPED,
    Answer,
    Layout,
    Learned,
    Served,
    unpack_learned,
)
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import INDEXES, PARTS, REPLICATED, IndexedRow, Snapshot, columns_of
from tallybayes.store import catalog
from tallybayes.store.database import Store, read_meta
from tallybayes.store.replica import Replica
from tallybayes.store.rows import Extent, server_time_us
from tallybayes.store.staging import PAGE_ROWS, DiskCopy, IndexReader, Replaced, Staging, holding
from tallybayes.wire import codec
from tallybayes.wire.entries import pairs, position

_PAGED = (*INDEXES, *chain(*INDEXES.values()), "deferred", "deferred_order", "deferred_ids")
_WHOLE = {name: part.type for name, part in PARTS.items() if name not in (*_PAGED, *REPLICATED)}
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
    forgotten_rows: int = 0  # the same, of rows without ids


def copy_out(store: Store, page_ids: int = PAGE_ROWS) -> Snapshot:
    """The model as it stood at one instant.

    A replica follows the counters, and the large parts are read in pages. One script then reads
    the last changes to both, and the small parts whole.
    """
    while (snapshot := _try_to_copy(store, page_ids)) is None:
        pass
    return snapshot


def _try_to_copy(store: Store, page_rows: int) -> Snapshot | None:
    """None if the model was replaced or went back in time meanwhile."""
    edits, replica, reply = Extent.read(store).edits, Replica.load(store), None
    readers = [IndexReader(store, index, page_rows) for index in ("id_times", "history_times")]
    ids, records, deferred = dict[str, IndexedRow](), DiskCopy(), DeferredReader(store, page_rows)

    def keep_ids(page: list[IndexedRow]) -> None:
        ids.update((row.name, row) for row in page)

    keepers = keep_ids, records.add
    while reply is None or not deferred.take(reply.pop()):
        deferred.read()
        for reader, keep in zip(readers, keepers, strict=True):
            for page in chain(reader.pages(), [[]]):
                keep(page)
                if not replica.catch_up():  # before the log is trimmed past it
                    return None
        reply = store.run_script(
            "snapshot",
            keys=PARTS,
            position=f"{replica.position}-0",
            pages=[reader.next_page() for reader in readers],
            deferred=deferred.next_page(),
            whole=list(_WHOLE.items()),
        )
    head, log, whole, tails = reply
    parts = dict(zip(_WHOLE, map(_contents, whole), strict=True)) | _as_parts(deferred.events)
    if not replica.advance(head, log) or parts["history_stats"].get("edits", 0) != edits:
        return None
    for reader, keep, (tail, _) in zip(readers, keepers, tails, strict=True):
        keep(reader.take(tail))
    # Members leave an index from its oldest end.
    oldest_id, oldest_record = (float(oldest or math.inf) for _, oldest in tails)
    records.drop_before(oldest_record)
    parts |= columns_of("id_times", [row for row in ids.values() if row.time_us >= oldest_id])
    return Snapshot(replica.classifier.spec, Snapshot.of(replica.classifier).parts | parts, records)


def copy_counts(store: Store) -> Snapshot:
    """The counters and what was fitted to them, with nothing that is kept for a single row."""
    classifier = Replica.load(store).classifier
    tally = classifier.dump()
    checks = Summary.read(tally.parameters.get(SUMMARY))
    for name in [*check_cells(tally.parameters), *map(recent_rows.key, range(recent_rows.SLOTS))]:
        tally.parameters.pop(name, None)
    if checks.count:  # the cutoff holds until the new owner's labels give another
        cutoff = Summary(checks.positive, checks.weighted, cutoff=checks.cutoff)
        tally.parameters[SUMMARY] = json.dumps(asdict(cutoff) | {"found_for": checks.found_for})
    return Snapshot(classifier.spec, checkpoint.as_parts(tally))


def copy_in(store: Store, snapshot: Snapshot, replace: bool) -> Kept:
    """Build the model under other keys, then swap them in. The streams are left alone."""
    catalog.refuse_beside_old_workers(store)
    revision = store.call("HGET", "meta", "revision")
    if revision and not replace:
        raise SpecError(f"the model {store.model} exists; pass --replace to overwrite it")
    catalog.adopt(store, snapshot.spec, parent_may_lack=True)  # it may be restored next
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


def mark_erased(
    store: Store, layout: Layout, block: str, rows: list[Version], fields: list[str]
) -> None:
    """Have a restore erase that block's rows that are like one of these in those fields."""
    for digest in {_digest(layout, block, row, fields) for row in rows}:
        store.call("HSET", "erased_rows", f"{block} {digest}", json.dumps(fields))


def _digest(layout: Layout, block: str, version: Version, fields: Iterable[str]) -> str:
    fold = layout.spec.fold
    row = {fold(name): value for name, value in history.as_event(layout, None, version).items()}
    row[fold(layout.spec.label)] = version.label  # as it was learned, since classes get renamed
    values = [row.get(fold(name)) for name in fields]
    return hashlib.blake2b(json.dumps([block, values]).encode(), digest_size=8).hexdigest()


class DeferredReader:
    """Reads the deferred events by the page. They arrive at the end, and most leave in order."""

    def __init__(self, store: Store, count: int = PAGE_ROWS) -> None:
        self._store, self._count, self.events = store, count, deque[DeferredEvent]()

    def read(self) -> Iterable[DeferredEvent]:
        while not self.take(self._store.run_script("deferred", **self.next_page())):
            pass
        return self.events

    def next_page(self) -> dict[str, object]:
        after = self.events[-1].name if self.events else ""
        return {"after": after, "count": self._count, "bytes": _STAGED_BYTES}

    def take(self, page: list[Any]) -> bool:
        """Whether `events` are now all that there were when the page was read."""
        before, first, records, more = page
        while self.events and self.events[0].name < first.decode():
            self.events.popleft()
        if len(self.events) != before:  # one has left from among those read
            self.events.clear()
            return False
        self.events += map(DeferredEvent.unpack, records)
        return not more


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
            self._keep_deferred(self._forget_again())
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
            was_queued = learned.answer.status in QUEUED
            request = Served(learned.row, Answer(None, DROPPED), b"", was_queued)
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
        """Erase from the staged model what has been forgotten since. Returns those ids."""
        ids = list(filter(self._is_news, self._forgets)) if self._new.spec.id_field else []
        marks = self._erased_rows()
        if not (ids or marks):
            return set()
        classifier, rows = self._snapshot.classifier(), 0
        for start in range(0, len(ids), PAGE_ROWS):
            rows += self._forget_ids(classifier, ids[start : start + PAGE_ROWS])
        for block, digests in marks.items():
            self._kept.forgotten_rows += self._forget_rows(classifier, block, digests)
        self._staging.rewrite(Snapshot.of(classifier).parts)
        if rows := rows + self._kept.forgotten_rows:
            left = self._exported("history_stats", "rows") - rows
            self._staging.write({"history_stats": {"rows": left}})
        return set(ids)

    def _forget_ids(self, classifier: OnlineClassifier, ids: list[str]) -> int:
        """Leaves their marks for the next restore. Returns how many rows the history loses."""
        staging, layout, records = self._staging, self._new, Records()
        names = list(map(history.name_for, ids))
        for id, versions in zip(ids, staging.read("history", names), strict=True):
            records.add(layout, id, (self._exported("learned", id), None, versions), 0)
            has_row = records.learned.get(id, Learned()).label is not None
            self._kept.forgotten += bool(has_row or self._exported("served", id))
        rows = sum(len(history.in_effect(versions)) for versions in records.versions.values())
        ledger = Ledger(classifier, layout, records, effects := Effects())
        ledger.forget({id: self._forgets[id][0] for id in ids})
        effects.update.apply_to(classifier)
        times = {id: self._forgets[id][1] for id in ids}
        staging.write({"learned": effects.learned, "id_times": times})
        staging.remove("served", [id for id in ids if id not in self._kept.ids])
        if layout.spec.history:
            placed = dict(zip(names, times.values(), strict=True))
            stamped = {n: b"%d %b" % (placed[n], r) for n, r in effects.history.items()}
            staging.write({"history": stamped, "history_times": placed})
        return rows

    def _erased_rows(self) -> dict[str, dict[str, str]]:
        """What `mark_erased` has stored: by block, each digest with its fields."""
        marks = defaultdict[str, Any](dict)
        for page in self._store.scan("erased_rows"):
            for mark, fields in page.items():
                block, digest = mark.split()
                marks[block][digest] = fields
        return marks

    def _forget_rows(self, classifier: OnlineClassifier, block: str, marks: dict[str, str]) -> int:
        if not (record := self._staging.read("history", [block])[0]):
            return 0
        lists = [*map(json.loads, {*marks.values()})]
        record, gone = history.split_block(
            block, record, lambda v: any(_digest(self._new, block, v, f) in marks for f in lists)
        )
        self._staging.write({"history": {block: record}})
        history.taking_out(classifier, self._new, gone).apply_to(classifier)
        return len(history.in_effect(gone))

    def _keep_deferred(self, forgotten: set[str]) -> None:
        """They have left the events stream, so nothing else would bring them back."""
        live = list(DeferredReader(self._store).read())
        if not self._new.spec.id_field:
            self._kept.lost_deferred = len(live)
            return
        self._kept.deferred = len(live)
        exported = map(DeferredEvent.unpack, self._snapshot.parts.get("deferred", {}).values())
        self._staging.rewrite(_as_parts([*(e for e in exported if e.id not in forgotten), *live]))

    def _exported(self, part: str, name: str) -> Any:
        return self._snapshot.parts.get(part, {}).get(name)


def _as_parts(deferred: Iterable[DeferredEvent]) -> dict[str, Any]:
    events = {event.name: event for event in deferred}
    return {
        "deferred": {name: codec.pack(event) for name, event in events.items()},
        "deferred_order": {name: position(event.entry)[0] for name, event in events.items()},
        "deferred_ids": Counter(event.id for event in events.values()),
    }


def _contents(reply: Any) -> Any:
    """Of a string, or of a hash of totals."""
    return reply if isinstance(reply, bytes) else {k.decode(): int(n) for k, n in pairs(reply)}


def _in_pages(rows: Iterable[IndexedRow]) -> Iterator[list[IndexedRow]]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        if (size := size + len(row.values[0])) > _STAGED_BYTES:
            yield page
            page, size = [], 0
    yield page
