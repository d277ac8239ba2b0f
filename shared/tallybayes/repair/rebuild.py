"""Recounting the history under a new spec, and swapping the result in.

The new model is built aside, with a history and id records of its own, while the old one learns.
A record that is written again meanwhile is met again, and its staged copy says what to take back.
Learning is held only for the last stretch. Nothing live changes before the swap.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from tallybayes.counts.tally import Tally
from tallybayes.errors import SpecError
from tallybayes.learning.cutoff import check_cells
from tallybayes.learning.outcomes import OUTCOME
from tallybayes.repair.recount import Converter, Recount, Screened, plan
from tallybayes.repair.session import Progress, no_progress
from tallybayes.rows import history
from tallybayes.rows.history import Version, ends_of_rows, in_effect, show_time
from tallybayes.rows.records import Learned, pack_learned, unpack_learned
from tallybayes.snapshot.parts import INDEXES, REPLICATED, IndexedRow, Snapshot, columns_of
from tallybayes.spec import Spec
from tallybayes.store.database import Store, read_meta
from tallybayes.store.migration import migrate
from tallybayes.store.rows import HISTORY_KEYS, Extent, require_history
from tallybayes.store.staging import PAGE_ROWS, IndexReader, Replaced, Staging, holding, interrupted
from tallybayes.store.status import as_texts

_REBUILT = (*REPLICATED, "window", "id_times", *INDEXES["id_times"], *HISTORY_KEYS)
_PASSES = 3  # before learning is held: each has only what came during the one before
_ADVICE = "pass --partial to accept the loss"


class Rebuild:
    def __init__(
        self, store: Store, spec: Spec, partial: bool = False, page_rows: int = PAGE_ROWS
    ) -> None:
        self._store, self._partial, self._page_rows = store, partial, page_rows
        self.live = migrate(store)
        require_history(store, self.live.spec)
        events, extent = _events(store), Extent.read(store)
        self._edits, self.live_events = extent.edits, events
        if extent.from_us and extent.rows < events:  # which was read first, and so is no newer
            self._check_coverage(extent.rows, events)
        self.spec, self.classes = plan(self.live.spec, spec, self._rows_in_effect())
        self.left_out = 0  # rows that the new spec does not take
        self._convert, self._recount = Converter(self.live.spec, self.spec), Recount(self.spec)
        self._lacking = self._convert.new.features_unlike(self._convert.old)
        self._window, self._rows = np.empty(0, OUTCOME), 0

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
                self._check_coverage(classifier.events, _events(store))
                extent = Extent(self._rows, 0, self._edits + 1)._asdict()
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
        self._take_back([row.name for row in page if history.id_of(row.name)], staging)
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

    def _take_back(self, names: list[str], staging: Staging) -> None:
        earlier = zip(names, staging.read("history", names), strict=True)
        gone = [v for name, old in earlier if old for v in in_effect(history.unpack(name, old))]
        self._recount.take_back(gone)
        self._rows -= len(gone)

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
        self._rows += len(outcomes)
        self._window = np.concatenate([self._window, outcomes])[-self.spec.window :]
        return screened

    def _check_losses(self, lasts: list[Version], screened: Screened) -> None:
        self.left_out += len(screened.rejected)
        if self._partial:
            return
        if screened.rejected:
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
                id: self._rebuilt(
                    unpack_learned(live[id]), unpack_learned(record) if record else None
                )
                for id, record in staged
            }
            served = {
                id: self._convert.old.portable_served(record) for id, record in served.items()
            }
            self._staging.write(parts | {"learned": pack_learned(learned), "served": served})
            self._staging.remove("served", [row.name for row in page if row.name not in served])
        return self._reader.next_page(["served"])

    def _rebuilt(self, live: Learned, counted: Version | Learned | None) -> Learned:
        if live.label is None:
            return live
        if not counted or counted.label is None:
            return live._replace(label="", row=self._convert.row(live.row))
        return live._replace(label=counted.label, row=counted.row, sequence=counted.sequence)


def _events(store: Store) -> int:
    return sum(map(int, store.link.call("HVALS", store.key("classes"))))
