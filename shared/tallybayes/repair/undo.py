"""Taking back what was learned in a span of time.

Each step is an ordinary commit, which subtracts some rows and strikes them from the history. So a
run that is cut short leaves a true model, and running it again finds just the rows that are left.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tallybayes.learning.cutoff import QUEUED
from tallybayes.repair.session import ModelOnHold, Progress, by_class, no_progress, on_hold
from tallybayes.rows import history
from tallybayes.rows.history import Change, Span, Version, Where, by_row, without
from tallybayes.rows.records import Layout, Learned, pack_learned, unpack_learned
from tallybayes.snapshot.parts import IndexedRow
from tallybayes.store.catalog import migrate
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store
from tallybayes.store.rows import require_coverage, require_history
from tallybayes.store.staging import PAGE_ROWS, IndexReader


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
