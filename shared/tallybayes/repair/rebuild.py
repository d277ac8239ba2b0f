"""Recounting the history under a new spec, and swapping the result in.

The new model is built aside, with a history and id records of its own, while the old one learns.
A record that is written again meanwhile is met again, and its staged copy says what to take back.
Learning is held only for the last stretch. Nothing live changes before the swap.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Mask
from tallybayes.data.schema import Rejections
from tallybayes.errors import InputError, SpecError
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.features.text import without_encoders
from tallybayes.learning.classifier import Admission
from tallybayes.learning.cutoff import check_cells
from tallybayes.learning.outcomes import OUTCOME, window_size
from tallybayes.repair.session import Progress, Repair, by_class, in_bulk, no_progress
from tallybayes.rows import history
from tallybayes.rows.history import Version, ends_of_rows, in_effect, show_time
from tallybayes.rows.records import Layout, Learned, Row, pack_learned, unpack_learned
from tallybayes.snapshot.parts import INDEXES, REPLICATED, IndexedRow, Snapshot, columns_of
from tallybayes.spec import Spec, changes
from tallybayes.store.catalog import adopt
from tallybayes.store.database import Meta, Store, as_texts, read_meta
from tallybayes.store.rows import HISTORY_KEYS, Extent, require_history
from tallybayes.store.staging import (
    PAGE_ROWS,
    DiskCopy,
    IndexReader,
    Replaced,
    Staging,
    holding,
    interrupted,
)

_SAMPLE_ROWS = 5000
_CHUNK_ROWS = 4000
_CHUNK_BYTES = 2**19
_REBUILT = (*REPLICATED, "window", "id_times", *INDEXES["id_times"], *HISTORY_KEYS)
_PASSES = 3  # before learning is held: each has only what came during the one before
_UNLABELLED = InputError("the row has no label")


class Converter:
    """Rewrites a version that one spec stored as another would have."""

    def __init__(self, old: Spec, new: Spec) -> None:
        self.old, self.new = Layout(old), Layout(new)
        self._same_places = list(old.features) == list(new.enabled) == list(new.features)
        # Where the new spec counts a missing value, a field that was not sent is one. That holds
        # only for the fields that the old spec kept, and for rows that came after they were added.
        kept = dict.fromkeys(map(old.fold, old.extra_fields), -1)
        kept |= {old.fold(name): at for at, name in enumerate(old.features)}
        self._counting_missing = {
            name: kept[old.fold(name)]
            for name, feature in new.enabled.items()
            if feature.parser(name, new).when_missing is not None and old.fold(name) in kept
        }

    def __call__(self, version: Version) -> Version:
        label = self.old.rules.counted(version.label)
        if label and label == self.new.rules.counted(version.label):
            label = version.label  # a restore knows an erased row by the label as it was learned
        return Version(label, self.row(version.row), *version[2:])

    def row(self, row: Row) -> Row:
        if self._same_places and not (row.others or row.clean or self._counting_missing):
            return row
        fields, clean = self.old.portable(row)
        empty = {name: "" for name, at in self._counting_missing.items() if at < len(row.values)}
        return self.new.arrange(empty | fields, clean)


class Recount:
    """A new model for the history's rows."""

    def __init__(self, spec: Spec) -> None:
        self.classifier, self.layout = new_classifier(spec), Layout(spec)

    def screen(self, versions: Sequence[Version]) -> tuple[Batch, Mask, Rejections]:
        """Their batch, which of them it would take as events, and why it rejects any label."""
        batch, rejected = parsed = history.parse(self.layout, versions)
        rejected |= {at: _UNLABELLED for at, version in enumerate(versions) if not version.label}
        taken = Admission(self.classifier).screen(parsed)
        return batch, taken, {at: error for at, error in rejected.items() if versions[at].label}


@in_bulk()
def plan(live: Spec, given: Spec, pages: Iterable[Sequence[Version]]) -> tuple[Spec, Counter[str]]:
    """The new spec, fitted on rows spread evenly over the history, and those rows by class."""
    spec, layout = _inherit(given, live), Layout(live)
    sample, stride, labels = list[Version](), 1, Counter[str]()
    for versions in pages:
        rows = [version for version in versions if layout.rules.counted(version.label)]
        sample += rows[-labels.total() % stride :: stride]
        labels.update(version.label for version in rows)
        while len(sample) >= 2 * _SAMPLE_ROWS:
            sample, stride = sample[::2], 2 * stride
    sample = [v._replace(row=v.row._replace(clean=())) for v in map(Converter(live, spec), sample)]
    batch, rejected = history.parse(Layout(without_encoders(spec)), sample)
    usable = batch.where(~np.isin(np.arange(len(batch)), list(rejected)))
    return fit_spec(spec, usable), by_class(layout, labels, {})


def _inherit(given: Spec, live: Spec) -> Spec:
    spec = changes.inherit_class_changes(changes.keep_former_defaults(given, live), live)
    changes.check_class_changes(live, spec)
    changes.check_rebuild(live, spec)
    if list(spec.features)[: len(live.features)] == list(live.features):
        spec = spec.but(earlier_lengths=changes.inherit(spec, live).earlier_lengths)
    if not spec.history:
        taken = {*map(spec.fold, (*spec.features, spec.label, spec.id_field or ""))}
        fields = [name for name in live.history_fields if spec.fold(name) not in taken]
        spec = spec.but(history=live.history, max_history=live.max_history, history_fields=fields)
    return spec


class Chunk(NamedTuple):
    ids: list[str | None]
    versions: list[Version]


class HistoryRows:
    """A copy of the history as of one instant, on disk. It can be read many times."""

    def __init__(self, store: Store, meta: Meta, since_us: int = 0) -> None:
        require_history(store, meta.spec)
        self.spec: Spec = meta.spec
        self._copy, edits = DiskCopy(), Extent.read(store).edits
        for page in IndexReader(store, "history_times", after_us=since_us - 1).pages():
            self._copy.add(page)
        self.extent = Extent.read(store)
        revision = store.call("HGET", "meta", "revision")
        if (self.extent.edits, revision) != (edits, meta.revision.encode()):
            raise interrupted(store)

    def __iter__(self) -> Iterator[Chunk]:
        """In the order in which they were last written, without those of retired classes."""
        counted, chunk, size = changes.label_rules(self.spec).counted, Chunk([], []), 0
        for name, _, (record,) in self._copy:
            found = [v for v in in_effect(history.unpack(name, record)) if counted(v.label)]
            chunk.ids.extend([history.id_of(name)] * len(found))
            chunk.versions.extend(found)
            if (size := size + len(record)) > _CHUNK_BYTES or len(chunk.ids) >= _CHUNK_ROWS:
                yield chunk
                chunk, size = Chunk([], []), 0
        if chunk.ids:
            yield chunk


class Rebuild(Repair):
    def __init__(
        self,
        store: Store,
        spec: Spec | Callable[[Spec], Spec],
        partial: bool = False,
        page_rows: int = PAGE_ROWS,
    ) -> None:
        super().__init__(store, page_rows)
        require_history(store, live := self.live.spec)
        self.live_events, extent = self._read_events(), Extent.read(store)
        self._partial, self._edits = partial, extent.edits
        if extent.from_us and extent.rows < self.live_events:  # read first, and so no newer
            self._check_coverage(extent.rows, self.live_events)
        pages = map(_in_effect, self._reader("history_times").pages(to_present_end=True))
        self.spec, self.classes = plan(live, spec(live) if callable(spec) else spec, pages)
        adopt(store, self.spec, live, dry_run=True)
        self.left_out = 0  # rows that the new spec does not take
        self._convert, self._recount = Converter(live, self.spec), Recount(self.spec)
        self._lacking = self._convert.new.features_unlike(self._layout)
        self._history_pages, self._id_pages = map(self._reader, ("history_times", "id_times"))
        self._staging, self._window = Staging(store, _REBUILT), np.empty(0, OUTCOME)

    @in_bulk()
    def run(self, progress: Progress = no_progress) -> int:
        """Returns how many events the new model holds."""
        store, classifier = self._store, self._recount.classifier
        with self._staging as staging:
            for _ in range(_PASSES):
                self._catch_up(progress)
            with holding(store) as holder:
                meta = read_meta(store)
                if (meta.revision, Extent.read(store).edits) != (self.live.revision, self._edits):
                    raise interrupted(store)
                self._catch_up(progress)
                self._check_coverage(classifier.events, self._read_events())
                adopt(store, self.spec, self.live.spec)
                # The history ends with labels whose defaults are yet to come: no fair sample.
                if self.spec.default_label:
                    checks = dict.fromkeys(check_cells(classifier.parameters), "")
                    checks |= check_cells(as_texts(store.call("HGETALL", "memory")))
                    classifier.add(Tally(parameters=checks))
                extent = Extent(classifier.events, 0, self._edits + 1)._asdict()
                staging.write(Snapshot.of(classifier).parts)
                staging.write({"window": self._window.tobytes(), "history_stats": extent})
                replaced, ids = Replaced(meta.revision, holder, meta.head), self._id_pages
                while not staging.install(self.spec, replaced, ids.next_page(["served"])):
                    self._stage_ids()
        return classifier.events

    def _catch_up(self, progress: Progress) -> None:
        """Ids are staged from the staged history, so any written meanwhile are read again later."""
        newest = self._store.call("ZRANGE", "id_times", -1, -1, "WITHSCORES")
        for page in self._history_pages.pages(to_present_end=True):
            progress(self._replay(page))
        self._stage_ids()
        self._id_pages.after_us = int(float(newest[1])) if newest else 0

    def _replay(self, page: list[IndexedRow]) -> int:
        """Count those records, in place of what was staged for them. Returns how many rows."""
        classifier, staging = self._recount.classifier, self._staging
        ids = [id for row in page if (id := history.id_of(row.name))]
        gone = [version for versions in self._staged(ids) for version in in_effect(versions)]
        history.taking_out(classifier, self._recount.layout, gone).apply_to(classifier)
        staging.remove("learned", ids)  # for good, if the id has expired since

        stored = [history.unpack(name, record) for name, _, (record,) in page]
        # A row of which only clean values were kept cannot give another kind of them.
        if self._lacking and not all(v.row.is_as_sent for each in stored for v in in_effect(each)):
            self._lose(
                "some rows were first sent before the history was turned on, "
                f"so it lacks their values of {self._lacking[0]};"
            )
        converted = [list(map(self._convert, versions)) for versions in stored]
        rows = self._learn([(each, at) for each in converted for at in ends_of_rows(each)])
        records = {
            name: history.repack(name, versions, record)
            for (name, _, (record,)), versions in zip(page, converted, strict=True)
        }
        staging.write({"history": records, "history_times": {r.name: r.time_us for r in page}})
        return rows

    def _learn(self, ends: list[tuple[list[Version], int]]) -> int:
        """Learn those versions, and note in each whether it counts, and in which place."""
        classifier, lasts = self._recount.classifier, [versions[at] for versions, at in ends]
        (batch, taken, rejected), sequence = self._recount.screen(lasts), classifier.next_sequence
        if rejected:
            at, error = min(rejected.items())
            row = f"the row learned at {show_time(lasts[at].time_us or 0)}"
            self._lose(f"the new spec cannot take {row} ({error}); change the spec, or")
            self.left_out += len(rejected)
        update = classifier.test_then_tally(batch.where(taken))
        classifier.add(update.added)
        classifier.prune()
        self._window = np.concatenate([self._window, update.window])[-window_size(self.spec) :]
        rows = self._recount.layout.with_vectors([last.row for last in lasts], batch)
        for (versions, at), kept, counts in zip(ends, rows, taken.tolist(), strict=True):
            label, _, _, time_us, corrects = versions[at]
            versions[at] = Version(label if counts else "", kept, sequence, time_us, corrects)
            sequence += counts
        return int(taken.sum())

    def _stage_ids(self) -> None:
        """So that labels, corrections and forgets go on working."""
        for page in self._id_pages.pages(to_present_end=True):
            parts = columns_of("id_times", page)
            learned = {id: unpack_learned(record) for id, record in parts["learned"].items()}
            for (id, live), versions in zip(learned.items(), self._staged(learned), strict=True):
                if live.label is not None:
                    last = versions[-1] if versions else Version("", self._convert.row(live.row))
                    learned[id] = Learned(last.label, last.row, last.sequence, *live[3:])
            served = {id: self._layout.portable_served(old) for id, old in parts["served"].items()}
            self._staging.write(parts | {"learned": pack_learned(learned), "served": served})
            self._staging.remove("served", [row.name for row in page if row.name not in served])

    def _staged(self, ids: Iterable[str]) -> Iterator[list[Version]]:
        names = list(map(history.name_for, ids))
        for name, record in zip(names, self._staging.read("history", names), strict=True):
            yield history.unpack(name, record) if record else []

    def _check_coverage(self, rows: int, events: int) -> None:
        if rows != events:
            since = Extent.read(self._store).from_us
            self._lose(
                f"the history of {self._store.model} has {rows:,} of its {events:,} events"
                f"{f', and is whole since {show_time(since)}' if since else ''};"
            )

    def _lose(self, loss: str) -> None:
        if not self._partial:
            raise SpecError(f"{loss} pass --partial to accept the loss")


def _in_effect(page: list[IndexedRow]) -> list[Version]:
    return [v for name, _, (record,) in page for v in in_effect(history.unpack(name, record))]
