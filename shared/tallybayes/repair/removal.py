"""Taking rows out: those learned in a span of time, or those that have a value in a field.

Each step is an ordinary commit, which subtracts some rows and strikes them from the history. So a
run that is cut short leaves a true model, and running it again finds just the rows that are left.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tallybayes.data.schema import Schema
from tallybayes.errors import InputError, SpecError
from tallybayes.learning.cutoff import QUEUED
from tallybayes.repair.session import Progress, Repair, by_class, in_bulk, no_progress
from tallybayes.rows import history
from tallybayes.rows.history import Span, Version, Where
from tallybayes.rows.ids import DeferredEvent, Ledger, Records
from tallybayes.rows.records import Learned, pack_learned, rows_by_name, unpack_learned
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store
from tallybayes.store.replica import Replica
from tallybayes.store.rows import read_records, require_coverage, require_history, server_time_us
from tallybayes.store.staging import PAGE_ROWS
from tallybayes.store.streams import Backlog, dead_letters
from tallybayes.store.transfer import DeferredReader, mark_erased
from tallybayes.values import join_tags, quote, to_name, to_tags, to_text
from tallybayes.wire.dead_letters import DeadLetter
from tallybayes.wire.entries import Decoder, Message, raw_columns


@dataclass
class Undone:
    """Rows by class."""

    taken_back: Counter[str] = field(default_factory=Counter)
    restored: Counter[str] = field(default_factory=Counter)
    superseded: int = 0  # versions that no longer counted: corrected since, or of a retired class

    @property
    def rows(self) -> int:
        return self.taken_back.total()

    def __bool__(self) -> bool:
        return bool(self.taken_back or self.superseded)


class _Edit(NamedTuple):
    """A record of the history, and then what `history.without` makes of it."""

    name: str
    record: bytes
    versions: list[Version]
    changes: list[history.Change]
    struck: int


class Undo(Repair):
    def __init__(
        self, store: Store, span: Span, where: Mapping[str, str], page_rows: int = PAGE_ROWS
    ) -> None:
        super().__init__(store, page_rows)
        require_history(store, self.live.spec)
        self._span, self._where, self._shown = span, Where(self._layout, where), dict[str, str]()
        require_coverage(store, span.since_us)

    @in_bulk()
    def preview(self) -> Undone:
        undone = Undone()
        for edits in self._edits():
            self._count(edits, undone)
        return undone

    @in_bulk()
    def run(self, progress: Progress = no_progress) -> Undone:
        undone, step = Undone(), self._page_rows
        with self._on_hold():
            require_coverage(self._store, self._span.since_us)
            for edits in self._edits():
                step = self._commit_in_steps(edits, self._take_back, step)
                progress(self._count(edits, undone))
        return undone

    def _edits(self) -> Iterator[list[_Edit]]:
        """A record's place in the index is never before the time of any version in it."""
        reader = self._reader("history_times", self._span.since_us - 1)
        for page in reader.pages(to_present_end=True):
            yield [edit for name, _, (record,) in page if (edit := self._edit(name, record))]

    def _edit(self, name: str, record: bytes) -> _Edit | None:
        id, span, where = history.id_of(name), self._span, self._where
        if id is None and history.time_of(record) not in range(*span):
            return None
        versions = history.unpack(name, record)
        undone = [bool(v.label) and span.holds(v) and where.holds(id, v) for v in versions]
        if not any(undone):
            return None
        return _Edit(name, record, *history.without(versions, undone), sum(undone))

    def _take_back(self, edits: Sequence[_Edit]) -> Commit:
        changes = [each for edit in edits for each in edit.changes]
        change, lasts = Commit(stats=Counter(undone=len(changes))), {}
        history.revise(self._replica.classifier, self._layout, changes, change.update)
        for name, record, versions, changed, _ in edits:
            change.history_edits[name] = history.repack(name, versions, record)
            if (id := history.id_of(name)) and changed and changed[-1][1] is versions[-1]:
                lasts[id] = versions[-1]  # the row that the id's record stands for
        live = self._store.call("HMGET", "learned", *lasts) if lasts else []
        # An id that is left with no label keeps its row, so the right one can be sent.
        learned = {
            id: unpack_learned(record)._replace(label=last.label, row=last.row)
            for (id, last), record in zip(lasts.items(), live, strict=True)
            if record
        }
        change.learned = pack_learned(learned)
        for id, (label, row, _, answer, *_) in learned.items():
            if not label and answer and answer.status in QUEUED:
                change.reopened[id] = self._layout.pack_reopened(row, answer)
        return change

    def _count(self, edits: list[_Edit], into: Undone) -> int:
        """Returns how many rows they take back."""
        changes = [each for edit in edits for each in edit.changes]
        taken_back = by_class(self._layout, Counter(old.label for old, _ in changes), self._shown)
        into.taken_back += taken_back
        into.restored += by_class(self._layout, Counter(v.label for _, v in changes), self._shown)
        into.superseded += sum(edit.struck for edit in edits) - taken_back.total()
        return taken_back.total()


class Forget(Repair):
    """An id goes whole if any of its versions, its request or a deferred event has the value."""

    def __init__(self, store: Store, where: Mapping[str, str], page_rows: int = PAGE_ROWS) -> None:
        super().__init__(store, page_rows)
        spec = self._spec = self.live.spec
        if not (spec.id_field or spec.history):
            raise SpecError(
                f"the model {store.model} keeps no field {quote(min(where))}: "
                "with no id_field and no history, it has only counts"
            )
        self._where, self._fields = Where(self._layout, where), [*map(spec.fold, where)]
        self._values = [spec.fold(to_name(value)) for value in where.values()]
        if not all(self._values):  # as from a shell variable that is not set
            raise InputError("the value is empty, and would match every row that lacks the field")
        self._decoder, self._schema = Decoder(spec), Schema(spec, labelled=True)
        self._id_pages, self._history_pages = map(self._reader, ("id_times", "history_times"))
        self._ids, self._blocks = set[str](), Counter[str]()  # with the value
        self.unreached = Counter[str]()  # what may hold the value too, and cannot be searched

        events, searchable = self._read_events(), self._search()
        self._search_dead_letters()
        self.unreached["rows_no_longer_kept"] = max(events - len(searchable), 0)
        self.unreached["rows_without_the_field"] = searchable.count(False)

    @property
    def found(self) -> Counter[str]:
        found = Counter(ids=len(self._ids), rows_without_ids=self._blocks.total())
        found["deferred_events"] = sum(len(self._deferred.get(id, ())) for id in self._ids)
        found["dead_letters"] = len(self._letters)
        return found

    @in_bulk()
    def run(self) -> None:
        if self._ids or self._blocks:
            with self._on_hold():
                self._search()
                self._erase_dead_letters()  # first, as some are known only by these ids
                self._commit_in_steps(sorted(self._ids), self._erase_ids)
                self._commit_in_steps(list(self._blocks), self._erase_rows)
        elif self._letters:
            self._erase_dead_letters()
        self._write_checkpoint()
        backlogs = Backlog.read(self._store, "events"), Backlog.read(self._store, "requests")
        self.unreached["waiting_entries"] = sum(each.unread + each.pending for each in backlogs)

    # Searching.

    def _search(self) -> bytes:
        """Reads on from the last search. Returns, by counted row, whether it has the fields."""
        searchable: dict[str, bytes] = {}
        for name, versions in self._kept():
            id, counted = history.id_of(name), self._layout.rules.counted
            rows = (v.row for v in history.in_effect(versions) if counted(v.label))
            searchable[name] = bytes(map(self._where.can_search, rows))
            if matches := sum(self._where.holds(id, version) for version in versions):
                if id:
                    self._ids.add(id)
                else:
                    self._blocks[name] = matches
        self._deferred: dict[str, list[DeferredEvent]] = {}
        for event in DeferredReader(self._store, self._page_rows).read():
            if event.op != "forget":  # which must still erase its request
                self._deferred.setdefault(event.id, []).append(event)
        self._ids.update(id for id in self._deferred if self._has_value(id, Records()))
        return b"".join(searchable.values())

    def _kept(self) -> Iterator[tuple[str, list[Version]]]:
        """The ids' records, named as in the history, and then the history's."""
        for page in self._id_pages.pages(to_present_end=True):
            for id, _, (learned, served) in page:
                (records := Records()).add(self._layout, id, (learned, served, None), 0)
                yield history.name_for(id), _versions(records, id)
        for page in self._history_pages.pages(to_present_end=True):
            yield from ((name, history.unpack(name, record)) for name, _, (record,) in page)

    def _has_value(self, id: str, records: Records) -> bool:
        events = self._deferred.get(id, ())
        deferred = [version for event in events for _, version in self._rows(event.as_message())]
        return any(self._where.holds(id, each) for each in _versions(records, id) + deferred)

    def _rows(self, message: Message) -> Iterator[tuple[str, Version]]:
        """The ids and rows of an entry, whether or not a trainer would take them."""
        spec = self._spec
        for part in raw_columns([message], self._schema):
            for at, fields in enumerate(rows_by_name(part.columns, part.rows)):
                id = label = ""
                with suppress(InputError):
                    id, sent = to_text(fields.get(spec.id_field or "")), fields.get(spec.label)
                    tags = spec.multilabel and to_tags(sent, spec.label_separator)
                    label = join_tags(tags or ()) if spec.multilabel else to_name(sent)
                if at not in part.rejected:
                    yield id, Version(label, self._layout.arrange(fields))

    def _search_dead_letters(self) -> None:
        self._letters, self.unreached["cut_dead_letters"] = list[str](), 0
        for letter in dead_letters(self._store):
            if self._is_letter_with_value(letter):
                self._letters.append(letter.id)
            elif letter.cut and not letter.whole:
                self.unreached["cut_dead_letters"] += 1

    def _is_letter_with_value(self, letter: DeadLetter) -> bool:
        """One that cannot be read as rows is searched as text, for each value as whole words."""
        if rows := list(self._rows(self._decoder.decode((b"0-0", letter.as_event())))):
            return any(id in self._ids or self._where.holds(id, version) for id, version in rows)
        text, escapes = letter.original, r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+'
        for _ in range(2):  # it is JSON, and may hold a payload that is JSON too
            text = re.sub(escapes, lambda found: json.loads(f'"{found[0]}"'), text)
        text = self._spec.fold(text)
        return all(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) for value in self._values)

    # Erasing.

    def _erase_dead_letters(self) -> None:
        self._search_dead_letters()
        if self._letters:
            self._store.call("XDEL", "dead", *self._letters)

    def _erase_ids(self, ids: Sequence[str]) -> Commit:
        now_ms = server_time_us(self._store) // 1000
        records, _ = read_records(self._store, self._layout, ids, now_ms, 2**40)
        # Since the search, an id may have been forgotten and given to another row.
        ids = [id for id in ids if self._has_value(id, records)]
        change = Commit(released=[event for id in ids for event in self._deferred.get(id, ())])
        marks = {id: records.learned.get(id, Learned()).forgotten_ms for id in ids}
        ledger = Ledger(self._replica.classifier, self._layout, records, change)
        ledger.forget({id: max(now_ms, mark + 1) for id, mark in marks.items()})
        return change

    def _erase_rows(self, blocks: Sequence[str]) -> Commit:
        edits, gone, has_value = {}, list[Version](), partial(self._where.holds, None)
        for name, record in zip(blocks, self._store.call("HMGET", "history", *blocks), strict=True):
            if record:  # or it has been trimmed since the search
                edits[name], erased = history.split_block(name, record, has_value)
                mark_erased(self._store, self._layout, name, erased, self._fields)
                gone += erased
        update = history.taking_out(self._replica.classifier, self._layout, gone)
        return Commit(update=update, history_edits=edits, stats=Counter(forgotten=len(gone)))

    def _write_checkpoint(self) -> None:
        """The log spells the words of the erased rows until it is folded and trimmed."""
        until, folded = self._store.run_script("erased")
        while folded < until:
            replica = Replica.load(self._store)
            while replica.fold(until):
                pass
            erased, folded = self._store.run_script("erased")
            until = min(until, erased)  # less if the model was replaced meanwhile


def _versions(records: Records, id: str) -> list[Version]:
    """All that is kept of an id's row."""
    versions, learned = list(records.versions.get(id, ())), records.learned.get(id)
    if learned and learned.label is not None:
        versions.append(Version(learned.label, learned.row))
    if id in records.served:
        versions.append(Version(row=records.served[id].row))
    return versions
