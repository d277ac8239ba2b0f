"""Taking back what was learned in a span of time.

Each step is an ordinary commit, which subtracts some rows and strikes them from the history. So a
run that is cut short leaves a true model, and running it again finds just the rows that are left.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tallybayes.data.schema import Schema
from tallybayes.errors import InputError, SpecError
from tallybayes.learning.cutoff import QUEUED
from tallybayes.repair.session import (
    ModelOnHold,
    Progress,
    by_class,
    no_progress,
    on_hold,
    read_events,
)
from tallybayes.rows import history
from tallybayes.rows.history import (
    Change,
    Span,
    Version,
    Where,
    by_row,
    in_effect,
    readable,
    without,
)
from tallybayes.rows.ids import DeferredEvent, Ledger, Records
from tallybayes.rows.records import Layout, Learned, pack_learned, unpack_learned
from tallybayes.snapshot.parts import IndexedRow
from tallybayes.store.catalog import migrate
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store
from tallybayes.store.replica import Replica
from tallybayes.store.rows import read_records, require_coverage, require_history, server_time_us
from tallybayes.store.staging import PAGE_ROWS, IndexReader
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
    row: IndexedRow
    versions: list[Version]
    changes: list[Change]
    last_changed: bool  # which is the row that the id's record stands for
    superseded: int


class Undo:
    def __init__(
        self, store: Store, span: Span, where: Mapping[str, str], page_rows: int = PAGE_ROWS
    ) -> None:
        self._store, self._span, self._page_rows = store, span, page_rows
        self._meta = migrate(store)
        spec = self._meta.spec
        require_history(store, spec)
        self._where, self._layout = Where(spec, where), Layout(spec)
        self._shown: dict[str, str] = {}
        require_coverage(self._store, self._span.since_us)

    def preview(self) -> Undone:
        undone = Undone()
        for edits in self._edits():
            self._count(edits, undone)
        return undone

    def run(self, progress: Progress = no_progress) -> Undone:
        undone, step = Undone(), self._page_rows
        with on_hold(self._store, self._meta) as model:
            require_coverage(self._store, self._span.since_us)
            for edits in self._edits():
                before = undone.rows
                step = model.commit_in_steps(edits, partial(self._commit, model), step)
                self._count(edits, undone)
                progress(undone.rows - before)
        return undone

    def _edits(self) -> Iterator[list[_Edit]]:
        """A record's place in the index is never before the time of any version in it."""
        reader = IndexReader(self._store, "history_times", self._page_rows, self._span.since_us - 1)
        for page in reader.pages(to_present_end=True):
            yield [edit for row in page if (edit := self._edit(row))]

    def _edit(self, row: IndexedRow) -> _Edit | None:
        id, record = history.id_of(row.name), row.values[0]
        if id is None and history.time_of(record) not in range(*self._span):
            return None

        def is_undone(version: Version) -> bool:
            return (
                bool(version.label) and self._span.holds(version) and self._where.holds(id, version)
            )

        kept, changes, struck, changed = list[Version](), list[Change](), 0, False
        for versions in by_row(history.unpack(row.name, record)):
            doomed = sum(map(is_undone, versions))
            kept += without(versions, is_undone) if doomed else versions
            if changed := bool(doomed) and is_undone(versions[-1]):
                changes.append((versions[-1], kept[-1]))
            struck += doomed
        return _Edit(row, kept, changes, changed, struck - len(changes)) if struck else None

    def _commit(self, model: ModelOnHold, edits: list[_Edit]) -> Commit:
        changes = [each for edit in edits for each in edit.changes]
        change = Commit(stats=Counter(undone=len(changes)))
        history.revise(model.replica.classifier, self._layout, changes, change.update)
        for (name, _, (record,)), versions, *_ in edits:
            change.history_edits[name] = history.repack(name, versions, record)
        records = self._id_records(edits)
        change.learned = pack_learned(records)
        change.reopened = {
            id: self._layout.pack_reopened(record.row, record.answer)
            for id, record in records.items()
            if not record.label and record.answer and record.answer.status in QUEUED
        }
        return change

    def _id_records(self, edits: list[_Edit]) -> dict[str, Learned]:
        """An id that is left with no label keeps its row, so the right one can be sent."""
        lasts = {
            id: edit.versions[-1]
            for edit in edits
            if edit.last_changed and (id := history.id_of(edit.row.name))
        }
        live = self._store.link.call("HMGET", self._store.key("learned"), *lasts) if lasts else []
        return {
            id: unpack_learned(record)._replace(label=last.label, row=last.row)
            for (id, last), record in zip(lasts.items(), live, strict=True)
            if record
        }

    def _count(self, edits: list[_Edit], into: Undone) -> None:
        changes = [each for edit in edits for each in edit.changes]
        into.superseded += sum(edit.superseded for edit in edits)
        into.superseded += sum(self._layout.rules.is_retired(old.label) for old, _ in changes)
        for at, counts in enumerate((into.taken_back, into.restored)):
            counts += by_class(self._meta.spec, Counter(c[at].label for c in changes), self._shown)


# Erasing every row that has a value in a field, such as all the rows of one person.
#
# An id is forgotten whole if any of its versions, its request or a deferred event has the value.
# Each step is an ordinary commit, so a run that is cut short leaves a true model, and the next one
# finds what is left.
#


class Forget:
    """It searches when it is made, and changes nothing until it is run."""

    def __init__(self, store: Store, where: Mapping[str, str], page_rows: int = PAGE_ROWS) -> None:
        self._store, self._meta, self._page_rows = store, migrate(store), page_rows
        spec = self._spec = self._meta.spec
        if not (spec.id_field or spec.history):
            raise SpecError(
                f"the model {store.model} keeps no field {quote(min(where))}: "
                "with no id_field and no history, it has only counts"
            )
        self._where, self._layout = Where(spec, where), Layout(spec)
        self._decoder, self._schema = Decoder(spec), Schema(spec, labelled=True)
        self._values = [spec.fold(to_name(value)) for value in where.values()]
        if not all(self._values):  # as from a shell variable that is not set
            raise InputError("the value is empty, and would match every row that lacks the field")
        self._fields = [*map(spec.fold, where)]
        self._id_pages = IndexReader(store, "id_times", page_rows)
        self._history_pages = IndexReader(store, "history_times", page_rows)
        self._ids, self._blocks = set[str](), Counter[str]()
        self._deferred: dict[str, list[DeferredEvent]] = {}
        self.unreached = Counter[str]()  # what may hold the value too, and cannot be searched

        events, counted = read_events(store), self._search()
        self._search_dead_letters()
        self.unreached["rows_no_longer_kept"] = max(events - sum(n for n, _ in counted.values()), 0)
        self.unreached["rows_without_the_field"] = sum(n for _, n in counted.values())

    @property
    def found(self) -> Counter[str]:
        found = Counter(ids=len(self._ids), rows_without_ids=self._blocks.total())
        found["deferred_events"] = sum(len(self._deferred.get(id, ())) for id in self._ids)
        found["dead_letters"] = len(self._letters)
        return found

    def run(self) -> None:
        store = self._store
        if self._ids or self._blocks:
            with on_hold(store, self._meta) as model:
                self._search()
                self._erase_dead_letters()  # first, as some are known only by these ids
                model.commit_in_steps(sorted(self._ids), partial(self._erase_ids, model), 1)
                model.commit_in_steps(list(self._blocks), partial(self._erase_rows, model), 1)
        elif self._letters:
            self._erase_dead_letters()
        self._write_checkpoint()
        backlogs = [Backlog.read(store, "events"), Backlog.read(store, "requests")]
        self.unreached["waiting_entries"] = sum(each.unread + each.pending for each in backlogs)

    # Searching.

    def _search(self) -> dict[str, tuple[int, int]]:
        """Reads on from where the last search ended. Returns `_count` for each record."""
        counted = {}
        for page in self._id_pages.pages(to_present_end=True):
            for id, _, (learned, served, *_) in page:
                (records := Records()).add(self._layout, id, (learned, served, None), 0)
                versions = _versions(records, id)
                counted[history.name_for(id)] = self._count(versions)
                if self._any(id, versions):
                    self._ids.add(id)
        for page in self._history_pages.pages(to_present_end=True):
            for name, _, (record,) in page:
                id, versions = history.id_of(name) or "", history.unpack(name, record)
                counted[name] = self._count(in_effect(versions))
                if id and self._any(id, versions):
                    self._ids.add(id)
                elif not id and (rows := sum(self._where.holds(None, v) for v in versions)):
                    self._blocks[name] = rows
        self._deferred = {}
        for event in DeferredReader(self._store, self._page_rows).read():
            if event.op != "forget":  # which must still erase its request
                self._deferred.setdefault(event.id, []).append(event)
        self._ids.update(filter(self._is_deferred_with_value, self._deferred))
        return counted

    def _any(self, id: str, versions: list[Version]) -> bool:
        return any(self._where.holds(id, version) for version in versions)

    def _count(self, versions: list[Version]) -> tuple[int, int]:
        """How many of them the model counts, and how many of those lack a field to search."""
        spec, fold = self._spec, self._spec.fold
        wanted = {*self._fields} - {fold(spec.label), fold(spec.id_field or "")}
        rows = [readable(self._layout, v.row) for v in versions if self._is_counted(v)]
        # Formats 1 and 2 kept an id's text as a list of tokens.
        present = ({fold(n) for n, v in row.items() if not isinstance(v, list)} for row in rows)
        return len(rows), sum(not wanted <= names for names in present)

    def _is_counted(self, version: Version) -> bool:
        return bool(version.label and self._layout.rules.counted(version.label))

    def _is_deferred_with_value(self, id: str) -> bool:
        messages = (event.as_message() for event in self._deferred.get(id, ()))
        return any(self._where.holds(*row) for each in messages for row in self._rows(each))

    def _rows(self, message: Message) -> Iterator[tuple[str, Version]]:
        """The ids and rows of an entry, whether or not a trainer would take them."""
        spec = self._spec
        for part in raw_columns([message], self._schema):
            lists = {n: c if isinstance(c, list) else c.to_list() for n, c in part.columns.items()}
            for at in sorted({*range(part.rows)} - {*part.rejected}):
                fields, id, label = {name: column[at] for name, column in lists.items()}, "", ""
                with suppress(InputError):
                    id, sent = to_text(fields.get(spec.id_field or "")), fields.get(spec.label)
                    tags = spec.multilabel and to_tags(sent, spec.label_separator)
                    label = join_tags(tags or ()) if spec.multilabel else to_name(sent)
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
        text = letter.original
        for _ in range(2):  # it is JSON, and may hold a payload that is JSON too
            text = re.sub(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+', _unescaped, text)
        text = self._spec.fold(text)
        return all(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) for value in self._values)

    # Erasing.

    def _erase_dead_letters(self) -> None:
        self._search_dead_letters()
        if self._letters:
            self._store.link.call("XDEL", self._store.key("dead"), *self._letters)

    def _erase_ids(self, model: ModelOnHold, ids: list[str]) -> Commit:
        now_ms = server_time_us(self._store) // 1000
        records, _ = read_records(self._store, self._layout, ids, now_ms, 2**40)
        # Since the search, an id may have been forgotten and given to another row.
        ids = [
            i for i in ids if self._any(i, _versions(records, i)) or self._is_deferred_with_value(i)
        ]
        change = Commit(released=[event for id in ids for event in self._deferred.get(id, ())])
        marks = {id: records.learned.get(id, Learned()).forgotten_ms for id in ids}
        ledger = Ledger(model.replica.classifier, self._layout, records, change)
        ledger.forget({id: max(now_ms, mark + 1) for id, mark in marks.items()})
        return change

    def _erase_rows(self, model: ModelOnHold, blocks: list[str]) -> Commit:
        edits, gone, has_value = {}, list[Version](), partial(self._where.holds, None)
        records = self._store.link.call("HMGET", self._store.key("history"), *blocks)
        for name, record in zip(blocks, records, strict=True):
            if record:  # or it has been trimmed since the search
                edits[name], erased = history.split_block(name, record, has_value)
                mark_erased(self._store, self._layout, name, erased, self._fields)
                gone += erased
        update = history.taking_out(model.replica.classifier, self._layout, gone)
        return Commit(update=update, history_edits=edits, stats=Counter(forgotten=len(gone)))

    def _write_checkpoint(self) -> None:
        """The log spells the words of the erased rows until it is folded and trimmed."""
        trim = self._store.script("erased")
        until, folded = self._store.link.run(trim)
        while folded < until:
            replica = Replica.load(self._store)
            while replica.fold(until):
                pass
            erased, folded = self._store.link.run(trim)
            until = min(until, erased)  # less if the model was replaced meanwhile


def _versions(records: Records, id: str) -> list[Version]:
    """All that is kept of an id's row."""
    versions, learned = list(records.versions.get(id, ())), records.learned.get(id)
    if learned and learned.label is not None:
        versions.append(Version(learned.label, learned.row))
    if id in records.served:
        versions.append(Version(row=records.served[id].row))
    return versions


def _unescaped(escapes: re.Match[str]) -> str:
    return str(json.loads(f'"{escapes[0]}"'))
