"""The id records of a rebuilt model, so that labels, corrections and forgets go on working."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tallybayes.history.versions import Version
from tallybayes.learning.ids import FeatureValues, Learned
from tallybayes.snapshot.plain import IndexedRow, columns_of
from tallybayes.spec.changes import FeatureMatch
from tallybayes.store.paging import IndexReader
from tallybayes.store.records import pack_learned, unpack_learned, with_features
from tallybayes.store.staging import Staging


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
