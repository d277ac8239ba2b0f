"""Keeping the live model's open ids, those that await a label, when its state is replaced."""

from collections.abc import Container
from dataclasses import dataclass, field

from tallybayes.rows.records import DROPPED, Answer, Layout, Served, unpack_learned
from tallybayes.snapshot.parts import INDEXES
from tallybayes.snapshot.plain import IndexedRow
from tallybayes.spec import Spec
from tallybayes.store.paging import IndexReader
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
    """Stages the ids that were served since an export.

    One that was labelled since is opened again, so that its label can be sent once more.
    """

    def __init__(self, staging: Staging, old: Spec, new: Spec, exported: Container[str]) -> None:
        self._staging, self._exported = staging, exported
        self._reader = IndexReader(staging.store, "id_times")
        self._old, self._new = Layout(old), Layout(new)
        self.kept = Kept()

    def stage(self) -> dict[str, object] | None:
        """Stage those served so far. Returns what an install needs to take the last few along."""
        for page in self._reader.pages():
            records = {row.name: record for row in page if (record := self._record(row))}
            times = {row.name: row.time_us for row in page if row.name in records}
            self._staging.write({"served": records, "id_times": times})
        if not self._new.spec.id_field:
            return None
        return self._reader.next_page(["served"]) | {"as_is": True}

    def _record(self, row: IndexedRow) -> bytes | None:
        parts, spec = dict(zip(INDEXES["id_times"], row.values, strict=True)), self._new.spec
        record = parts["served"] and self._old.portable_served(parts["served"])
        if not (record := record or self._reopened(row, parts["learned"])):
            return None
        values, _, clean = self._new.unpack_served(record, 0).row
        is_usable = spec.id_field and any(value is not None for value in (*values, *clean))
        (self.kept.ids if is_usable else self.kept.lost_ids).add(row.name)
        if spec.id_field and not self.kept.unmatched_features:
            names = {*map(spec.fold, spec.features)}
            lacking = [name for name in self._old.spec.features if spec.fold(name) not in names]
            self.kept.unmatched_features = lacking
        return record if is_usable else None

    def _reopened(self, row: IndexedRow, record: bytes | None) -> bytes | None:
        if not record or row.name in self._exported:
            return None
        learned, entry = unpack_learned(record), b"%d-0" % (row.time_us // 1000)
        request = Served(learned.row, Answer(None, DROPPED))
        return self._old.pack_served(entry, request) if learned.answer else None
