"""The id records of a rebuilt model, so that labels, corrections and forgets go on working."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallybayes.errors import SpecError
from tallybayes.learning.outcomes import OUTCOME
from tallybayes.repair.recount import Converter, Recount, Screened, plan
from tallybayes.repair.session import Progress, no_progress
from tallybayes.rows import history as records
from tallybayes.rows.history import Version, ends_of_rows, in_effect, show_time
from tallybayes.rows.ids import FeatureValues, Learned
from tallybayes.snapshot.parts import INDEXES, REPLICATED
from tallybayes.snapshot.plain import IndexedRow, Snapshot, columns_of
from tallybayes.spec import Spec
from tallybayes.spec.changes import FeatureMatch
from tallybayes.store.catalog import read_meta
from tallybayes.store.database import Store
from tallybayes.store.hold import holding, interrupted
from tallybayes.store.paging import PAGE_ROWS, IndexReader
from tallybayes.store.rows import (
    HISTORY_KEYS,
    Extent,
    pack_learned,
    require_history,
    unpack_learned,
    with_features,
)
from tallybayes.store.staging import Replaced, Staging


class LastVersion(NamedTuple):
    version: Version | None  # None if the id was forgotten
    row: int  # in the batch that it was recounted in
    time_us: int


class RebuiltIds:
    def __init__(self, staging: Staging, match: FeatureMatch, page_rows: int) -> None:
        self._staging, self._match = staging, match
        self._reader = IndexReader(staging.store, "id_times", page_rows)

    def stage_learned(
        self, lasts: Mapping[str, LastVersion], features: Sequence[FeatureValues]
    ) -> None:
        """For ids in the history. One that is no longer remembered gets no record."""
        store, learned = self._staging.store, {}
        live = store.link.call("HMGET", store.key("learned"), *lasts)
        for (id, (version, row, _)), record in zip(lasts.items(), live, strict=True):
            if record and version:
                learned[id] = unpack_learned(record)._replace(
                    label=version.label, features=features[row], sequence=version.sequence
                )
            elif record:
                learned[id] = Learned()
        self._write(learned)
        self._staging.write({"id_times": {id: lasts[id].time_us for id in learned}})
        self._staging.remove("learned", [id for id in lasts if id not in learned])

    def stage_others(self) -> dict[str, object]:
        """The rest of the ids. Returns what an install needs to take the last few along."""
        for page in self._reader.pages(to_present_end=True):
            self._stage_page(page)
        # A request that is served while there is a history keeps its values as they were sent.
        return self._reader.next_page(["served"]) | {"as_is": True}

    def _stage_page(self, page: list[IndexedRow]) -> None:
        parts, convert = columns_of("id_times", page), self._match.convert
        live = parts.pop("learned")
        staged = zip(live, self._staging.read("learned", list(live)), strict=True)
        uncounted = {id: unpack_learned(live[id]) for id, record in staged if not record}
        self._write(
            {
                id: old
                if old.label is None
                else old._replace(label="", features=convert(old.features))
                for id, old in uncounted.items()
            }
        )
        served = {id: with_features(record, convert) for id, record in parts["served"].items()}
        self._staging.write(parts | {"served": {id: new for id, new in served.items() if new}})
        self._staging.remove("served", [row.name for row in page if not served.get(row.name)])

    def _write(self, learned: dict[str, Learned]) -> None:
        self._staging.write({"learned": dict(zip(learned, pack_learned(learned), strict=True))})


# Recounting the history under a new spec, and swapping the result in.
#
# The new model is built aside, with a history and id records of its own, while the old one learns.
# A record that is written again meanwhile is met again, and its staged copy says what to take back.
# Learning is held only for the last stretch. Nothing live changes before the swap.
#


_REBUILT = (*REPLICATED, "window", "id_times", *INDEXES["id_times"], *HISTORY_KEYS)
_PASSES = 3  # before learning is held: each has only what came during the one before
_ADVICE = "pass --partial to accept the loss"


class Rebuild:
    def __init__(
        self, store: Store, spec: Spec, partial: bool = False, page_rows: int = PAGE_ROWS
    ) -> None:
        self._store, self._partial, self._page_rows = store, partial, page_rows
        self.live = read_meta(store)
        require_history(store, self.live.spec)
        events, extent = _events(store), Extent.read(store)
        self._edits, self.live_events = extent.edits, events
        if extent.from_us and extent.rows < events:  # which was read first, and so is no newer
            self._check_coverage(extent.rows, events)
        self.spec, self.classes = plan(self.live.spec, spec, self._rows_in_effect())
        self.left_out = 0  # rows that the new spec does not take
        self._convert, self._recount = Converter(self.live.spec, self.spec), Recount(self.spec)
        self._window, self._rows = np.empty(0, OUTCOME), 0

    def run(self, progress: Progress = no_progress) -> int:
        """Returns how many events the new model holds."""
        store, classifier = self._store, self._recount.classifier
        reader = IndexReader(store, "history_times", self._page_rows)
        with Staging(store, _REBUILT) as staging:
            ids = RebuiltIds(staging, self._convert.match, self._page_rows)

            def catch_up() -> None:
                for page in reader.pages(to_present_end=True):
                    progress(self._replay(page, staging, ids))
                ids.stage_others()

            for _ in range(_PASSES):
                catch_up()
            with holding(store) as holder:
                meta = read_meta(store)
                if (meta.revision, Extent.read(store).edits) != (self.live.revision, self._edits):
                    raise interrupted(store)
                catch_up()
                self._check_coverage(classifier.events, _events(store))
                extent = Extent(self._rows, 0, self._edits + 1)._asdict()
                staging.write(Snapshot.of(classifier).parts)
                staging.write({"window": self._window.tobytes(), "history_stats": extent})
                replaced = Replaced(meta.revision, holder, meta.head)
                while not staging.install(self.spec, replaced, ids.stage_others()):
                    pass
        return classifier.events

    def _rows_in_effect(self) -> Iterator[list[Version]]:
        reader = IndexReader(self._store, "history_times", self._page_rows)
        for page in reader.pages(to_present_end=True):
            yield [
                v for name, _, (record,) in page for v in in_effect(records.unpack(name, record))
            ]

    def _check_coverage(self, rows: int, events: int) -> None:
        if rows != events and not self._partial:
            since = Extent.read(self._store).from_us
            raise SpecError(
                f"the history of {self._store.model} has {rows:,} of its {events:,} events"
                f"{f', and is whole since {show_time(since)}' if since else ''}; {_ADVICE}"
            )

    def _replay(self, page: list[IndexedRow], staging: Staging, ids: RebuiltIds) -> int:
        self._take_back([row.name for row in page if records.id_of(row.name)], staging)
        converted = [[*map(self._convert, records.unpack(n, record))] for n, _, (record,) in page]
        ends = [(versions, at) for versions in converted for at in ends_of_rows(versions)]
        screened = self._learn(ends)

        staged, lasts, row = {}, {}, -1
        for (name, time_us, (record,)), versions in zip(page, converted, strict=True):
            staged[name] = records.repack(name, versions, record)
            row += len(ends_of_rows(versions))
            if id := records.id_of(name):
                lasts[id] = LastVersion(versions[-1] if versions else None, row, time_us)
        staging.write({"history": staged, "history_times": {r.name: r.time_us for r in page}})
        if lasts:
            ids.stage_learned(lasts, self._recount.schema.flatten(screened.batch))
        return int(screened.taken.sum())

    def _take_back(self, names: list[str], staging: Staging) -> None:
        earlier = zip(names, staging.read("history", names), strict=True)
        gone = [v for name, old in earlier if old for v in in_effect(records.unpack(name, old))]
        self._recount.take_back(gone)
        self._rows -= len(gone)

    def _learn(self, ends: list[tuple[list[Version], int]]) -> Screened:
        """Learn those versions, and note in each whether it counts, and in which place."""
        lasts = [versions[at] for versions, at in ends]
        screened, sequence = self._recount.screen(lasts), self._recount.classifier.next_sequence
        self._check_losses(lasts, screened)
        outcomes = self._recount.learn(screened)
        for (versions, at), last, taken in zip(ends, lasts, screened.taken.tolist(), strict=True):
            versions[at] = last._replace(label=last.label if taken else "", sequence=sequence)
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
        lacking = [name for name in self._convert.match.empty if name in self.spec.enabled]
        if lacking and any(version.clean and version.label for version in lasts):
            raise SpecError(
                "some rows were first sent before the history was turned on, "
                f"so it lacks their values of {lacking[0]}; {_ADVICE}"
            )


def _events(store: Store) -> int:
    return sum(map(int, store.link.call("HVALS", store.key("classes"))))
