"""A model at one instant, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import Classifier
from tallybayes.snapshot import cells
from tallybayes.snapshot.parts import INDEXES
from tallybayes.spec import FORMAT, Spec


class IndexedRow(NamedTuple):
    """A member of an index, with its value in each part that the index lists."""

    name: str
    time_us: int  # of its last write
    values: Sequence[Any]  # None where the part lacks it


@dataclass
class Snapshot:
    spec: Spec
    parts: dict[str, Any] = field(default_factory=dict)  # by their names in `PARTS`
    format: int = FORMAT
    # It can outgrow memory, so it is kept apart, and read as it is needed.
    history: Iterable[IndexedRow] = ()

    @classmethod
    def of(cls, classifier: Classifier) -> Self:
        return cls(classifier.spec, dict(cells.encode(classifier.dump())))

    @property
    def events(self) -> int:
        return sum(self.parts.get("classes", {}).values())

    @property
    def ids(self) -> int:
        return len(self.parts.get("id_times", ()))

    def classifier(self) -> Classifier:
        tally, classifier = cells.decode(self.parts), new_classifier(self.spec)
        if min([1, *tally.classes.values(), *tally.counts.values()]) < 1:
            raise ValueError("a count is under one")
        classifier.set(tally)
        return classifier


def columns_of(index: str, rows: Sequence[IndexedRow]) -> dict[str, dict[str, Any]]:
    """Those rows as the contents of the index and of its parts."""
    return {index: {row.name: row.time_us for row in rows}} | {
        part: {row.name: row.values[at] for row in rows if row.values[at] is not None}
        for at, part in enumerate(INDEXES[index])
    }
