"""Recounting the history under a new spec, and swapping the result in.

The new model is built aside, with a history and id records of its own, while the old one learns.
A record that is written again meanwhile is met again, and its staged copy says what to take back.
Learning is held only for the last stretch. Nothing live changes before the swap.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from tallybayes.learning.outcomes import OUTCOME, Outcomes, window_size
from tallybayes.repair.session import Progress, by_class, no_progress, read_events
from tallybayes.rows import history
from tallybayes.rows.history import Version, ends_of_rows, in_effect, show_time
from tallybayes.rows.records import Layout, Learned, Row, pack_learned, unpack_learned
from tallybayes.snapshot.parts import INDEXES, REPLICATED, IndexedRow, Snapshot, columns_of
from tallybayes.spec import Spec, changes
from tallybayes.store.catalog import adopt, migrate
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
_ADVICE = "pass --partial to accept the loss"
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


class Screened(NamedTuple):
    batch: Batch  # with every row
    taken: Mask
    rejected: Rejections  # of the rows that have a label


class Recount:
    def __init__(self, spec: Spec) -> None:
        self.classifier = new_classifier(spec)
        self.layout = Layout(spec)

    def screen(self, versions: Sequence[Version]) -> Screened:
        """Which of them the spec would take as events."""
        parsed = history.parse(self.layout, versions)
        unlabelled = [at for at, version in enumerate(versions) if not version.label]
        parsed.rejected.update(dict.fromkeys(unlabelled, _UNLABELLED))
        taken = Admission(self.classifier).screen(parsed)
        rejected = {at: error for at, error in parsed.rejected.items() if versions[at].label}
        return Screened(parsed.batch, taken, rejected)

    def learn(self, screened: Screened) -> Outcomes:
        update = self.classifier.test_then_tally(screened.batch.where(screened.taken))
        self.classifier.add(update.added)
        self.classifier.prune()
        return update.window


def plan(live: Spec, given: Spec, pages: Iterable[Sequence[Version]]) -> tuple[Spec, Counter[str]]:
    """The new spec, fitted on rows spread evenly over the history, and those rows by class."""
    spec, counted = _inherit(given, live), changes.label_rules(live).counted
    sample, stride, labels = list[Version](), 1, Counter[str]()
    for versions in pages:
        rows = [version for version in versions if counted(version.label)]
        sample += rows[-labels.total() % stride :: stride]
        labels.update(version.label for version in rows)
        while len(sample) >= 2 * _SAMPLE_ROWS:
            sample, stride = sample[::2], 2 * stride
    sample = [v._replace(row=v.row._replace(clean=())) for v in map(Converter(live, spec), sample)]
    batch, rejected = history.parse(Layout(without_encoders(spec)), sample)
    usable = batch.where(~np.isin(np.arange(len(batch)), list(rejected)))
    return fit_spec(spec, usable), by_class(live, labels, {})


def _inherit(given: Spec, live: Spec) -> Spec:
    spec = changes.inherit_class_changes(changes.keep_former_defaults(given, live), live)
    changes.check_class_changes(live, spec)
    if live.multilabel != spec.multilabel:
        raise SpecError(
            "multilabel cannot change; write the rows out with `tallybayes history`, "
            "and publish them to a new model"
        )
    if live.id_field and not spec.id_field:
        raise SpecError("the history holds rows by id, so the new spec needs an id_field too")
    if live.fold(spec.label) in map(live.fold, (*live.features, *live.history_fields)):
        raise SpecError(
            f"the labels in the history are {live.label}, not {spec.label}; to predict another "
            "field, write the rows out with `tallybayes history`, and publish them to a new model"
        )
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
        revision = store.link.call("HGET", store.key("meta"), "revision")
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


class Rebuild:
    def __init__(
        self,
        store: Store,
        spec: Spec | Callable[[Spec], Spec],
        partial: bool = False,
        page_rows: int = PAGE_ROWS,
    ) -> None:
        self._store, self._partial, self._page_rows = store, partial, page_rows
        self.live = migrate(store)
        require_history(store, self.live.spec)
        events, extent = read_events(store), Extent.read(store)
        self._edits, self.live_events = extent.edits, events
        if extent.from_us and extent.rows < events:  # which was read first, and so is no newer
            self._check_coverage(extent.rows, events)
        given = spec(self.live.spec) if callable(spec) else spec
        self.spec, self.classes = plan(self.live.spec, given, self._rows_in_effect())
        adopt(store, self.spec, self.live.spec, dry_run=True)
        self.left_out = 0  # rows that the new spec does not take
        self._convert, self._recount = Converter(self.live.spec, self.spec), Recount(self.spec)
        self._lacking = self._convert.new.features_unlike(self._convert.old)
        self._window = np.empty(0, OUTCOME)

    def run(self, progress: Progress = no_progress) -> int:
        """Returns how many events the new model holds."""
        store, classifier = self._store, self._recount.classifier
        reader = IndexReader(store, "history_times", self._page_rows)
        with Staging(store, _REBUILT) as staging:
            ids = _Ids(staging, self._convert, self._page_rows)

            def catch_up() -> None:
                for page in reader.pages(to_present_end=True):
                    progress(self._replay(page, staging, ids))
                ids.catch_up()

            for _ in range(_PASSES):
                catch_up()
            with holding(store) as holder:
                meta = read_meta(store)
                if (meta.revision, Extent.read(store).edits) != (self.live.revision, self._edits):
                    raise interrupted(store)
                catch_up()
                self._check_coverage(classifier.events, read_events(store))
                adopt(store, self.spec, self.live.spec)
                extent = Extent(classifier.events, 0, self._edits + 1)._asdict()
                if self.spec.default_label:
                    self._keep_live_checks()
                staging.write(Snapshot.of(classifier).parts)
                staging.write({"window": self._window.tobytes(), "history_stats": extent})
                replaced = Replaced(meta.revision, holder, meta.head)
                while not staging.install(self.spec, replaced, ids.catch_up()):
                    pass
        return classifier.events

    def _keep_live_checks(self) -> None:
        """The history ends with labels whose defaults are yet to come: no fair sample."""
        classifier, store = self._recount.classifier, self._store
        live = check_cells(as_texts(store.link.call("HGETALL", store.key("memory"))))
        classifier.add(
            Tally(parameters=dict.fromkeys(check_cells(classifier.parameters), "") | live)
        )

    def _rows_in_effect(self) -> Iterator[list[Version]]:
        reader = IndexReader(self._store, "history_times", self._page_rows)
        for page in reader.pages(to_present_end=True):
            yield [
                v for name, _, (record,) in page for v in in_effect(history.unpack(name, record))
            ]

    def _check_coverage(self, rows: int, events: int) -> None:
        if rows != events and not self._partial:
            since = Extent.read(self._store).from_us
            raise SpecError(
                f"the history of {self._store.model} has {rows:,} of its {events:,} events"
                f"{f', and is whole since {show_time(since)}' if since else ''}; {_ADVICE}"
            )

    def _replay(self, page: list[IndexedRow], staging: Staging, ids: "_Ids") -> int:
        classifier = self._recount.classifier
        names = [row.name for row in page if history.id_of(row.name)]
        earlier = zip(names, staging.read("history", names), strict=True)
        gone = [v for name, old in earlier if old for v in in_effect(history.unpack(name, old))]
        history.taking_out(classifier, self._recount.layout, gone).apply_to(classifier)

        stored = [history.unpack(name, record) for name, _, (record,) in page]
        self._check_as_sent(stored)
        converted = [list(map(self._convert, versions)) for versions in stored]
        screened = self._learn([(each, at) for each in converted for at in ends_of_rows(each)])

        staged, lasts = {}, {}
        for (name, time_us, (record,)), versions in zip(page, converted, strict=True):
            staged[name] = history.repack(name, versions, record)
            if id := history.id_of(name):
                lasts[id] = time_us, versions[-1] if versions else None
        staging.write({"history": staged, "history_times": {r.name: r.time_us for r in page}})
        ids.stage(lasts)
        return int(screened.taken.sum())

    def _learn(self, ends: list[tuple[list[Version], int]]) -> Screened:
        """Learn those versions, and note in each whether it counts, and in which place."""
        lasts = [versions[at] for versions, at in ends]
        screened, sequence = self._recount.screen(lasts), self._recount.classifier.next_sequence
        self._check_losses(lasts, screened)
        outcomes = self._recount.learn(screened)
        rows = self._recount.layout.with_vectors([last.row for last in lasts], screened.batch)
        for (versions, at), row, taken in zip(ends, rows, screened.taken.tolist(), strict=True):
            last = versions[at]
            versions[at] = Version(last.label if taken else "", row, sequence, *last[3:])
            sequence += taken
        self._window = np.concatenate([self._window, outcomes])[-window_size(self.spec) :]
        return screened

    def _check_losses(self, lasts: list[Version], screened: Screened) -> None:
        self.left_out += len(screened.rejected)
        if screened.rejected and not self._partial:
            at, error = min(screened.rejected.items())
            raise SpecError(
                f"the new spec cannot take the row learned at {show_time(lasts[at].time_us or 0)} "
                f"({error}); change the spec, or {_ADVICE}"
            )

    def _check_as_sent(self, stored: list[list[Version]]) -> None:
        """A row of which only clean values were kept cannot give another kind of them."""
        rows = (version.row for versions in stored for version in in_effect(versions))
        if self._lacking and not self._partial and not all(row.is_as_sent for row in rows):
            raise SpecError(
                "some rows were first sent before the history was turned on, "
                f"so it lacks their values of {self._lacking[0]}; {_ADVICE}"
            )


class _Ids:
    """The new model's id records, so that labels, corrections and forgets go on working."""

    def __init__(self, staging: Staging, convert: Converter, page_rows: int) -> None:
        self._staging, self._convert = staging, convert
        self._reader = IndexReader(staging.store, "id_times", page_rows)

    def stage(self, recounted: Mapping[str, tuple[int, Version | None]]) -> None:
        """Takes each id's time and last version. One that is not remembered gets no record."""
        store, learned = self._staging.store, {}
        live = store.link.call("HMGET", store.key("learned"), *recounted) if recounted else []
        for (id, (_, last)), record in zip(recounted.items(), live, strict=True):
            if record:
                learned[id] = self._rebuilt(unpack_learned(record), last)
        times = {id: recounted[id][0] for id in learned}
        self._staging.write({"learned": pack_learned(learned), "id_times": times})
        self._staging.remove("learned", [id for id in recounted if id not in learned])

    def catch_up(self) -> dict[str, object]:
        """Stage every id that was written since. Returns what an install needs for the last few."""
        for page in self._reader.pages(to_present_end=True):
            parts = columns_of("id_times", page)
            live, served = parts["learned"], parts["served"]
            staged = zip(live, self._staging.read("learned", list(live)), strict=True)
            learned = {
                id: self._rebuilt(unpack_learned(live[id]), unpack_learned(old) if old else None)
                for id, old in staged
            }
            served = {id: self._convert.old.portable_served(old) for id, old in served.items()}
            self._staging.write(parts | {"learned": pack_learned(learned), "served": served})
            self._staging.remove("served", [row.name for row in page if row.name not in served])
        return self._reader.next_page(["served"])

    def _rebuilt(self, live: Learned, counted: Version | Learned | None) -> Learned:
        if live.label is None:
            return live
        if not counted or counted.label is None:
            return live._replace(label="", row=self._convert.row(live.row))
        return live._replace(label=counted.label, row=counted.row, sequence=counted.sequence)
