"""Keeping the live model's open ids, those that await a label, when its state is replaced."""

from collections.abc import Container
from dataclasses import dataclass, field

from tallybayes.rows.ids import UNANSWERED, Served
from tallybayes.snapshot.parts import INDEXES
from tallybayes.snapshot.plain import IndexedRow
from tallybayes.spec import Spec
from tallybayes.spec.changes import FeatureMatch
from tallybayes.store.paging import IndexReader
from tallybayes.store.rows import pack_served, unpack_learned, with_features
from tallybayes.store.staging import Staging


@dataclass
class Kept:
    """What an import kept of the model that it replaced, and what it could not."""

    ids: set[str] = field(default_factory=set)
    lost_ids: set[str] = field(default_factory=set)
    unmatched_features: list[str] = field(default_factory=list)
    deferred: int = 0
    lost_deferred: int = 0


class OpenIds:
    """Stages the ids that were served since an export, with their features in its spec's order.

    One that was labelled since is opened again, so that its label can be sent once more.
    """

    def __init__(self, staging: Staging, old: Spec, new: Spec, exported: Container[str]) -> None:
        self._staging, self._exported = staging, exported
        self._reader = IndexReader(staging.store, "id_times")
        self._match, self._new = FeatureMatch(old, new), new
        self._as_is = self._match.is_identity and bool(new.history or not old.history)
        self.kept = Kept()

    def stage(self) -> dict[str, object] | None:
        """Stage those served so far. Returns what an install needs to take the last few along."""
        for page in self._reader.pages():
            records = {row.name: record for row in page if (record := self._record(row))}
            times = {row.name: row.time_us for row in page if row.name in records}
            self._staging.write({"served": records, "id_times": times})
        if not self._new.id_field:
            return None
        return self._reader.next_page(["served"]) | {"as_is": self._as_is}

    def _record(self, row: IndexedRow) -> bytes | None:
        parts = dict(zip(INDEXES["id_times"], row.values, strict=True))
        if not (record := parts["served"] or self._reopened(row, parts["learned"])):
            return None
        if not self._new.id_field:
            record = None
        elif not self._as_is:
            record = with_features(record, self._match.convert, bool(self._new.history))
            self.kept.unmatched_features = self._match.dropped
        (self.kept.ids if record else self.kept.lost_ids).add(row.name)
        return record

    def _reopened(self, row: IndexedRow, record: bytes | None) -> bytes | None:
        if not record or row.name in self._exported:
            return None
        learned, entry = unpack_learned(record), b"%d-0" % (row.time_us // 1000)
        return (
            pack_served(entry, Served(0, learned.features, UNANSWERED)) if learned.scored else None
        )
