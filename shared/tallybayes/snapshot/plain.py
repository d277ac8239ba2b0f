"""A model at one instant, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import Classifier
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import INDEXES
from tallybayes.spec import Spec


class IndexedRow(NamedTuple):
    """A member of an index, with its value in each part that the index lists."""

    name: str
    time_us: int  # of its last write
    values: Sequence[Any]  # None where the part lacks it


@dataclass
class Snapshot:
    spec: Spec
    parts: dict[str, Any] = field(default_factory=dict)  # by their names in `PARTS`
    # It can outgrow memory, so it is kept apart, and read as it is needed.
    history: Iterable[IndexedRow] = ()

    @classmethod
    def of(cls, classifier: Classifier) -> Self:
        return cls(classifier.spec, checkpoint.as_parts(classifier.dump()))

    @property
    def events(self) -> int:
        return sum(self.parts.get("classes", {}).values())

    @property
    def ids(self) -> int:
        return len(self.parts.get("id_times", ()))

    def classifier(self) -> Classifier:
        classifier = new_classifier(self.spec)
        for tally in checkpoint.tallies(self.parts):
            classifier.add(tally)
        if classifier.class_counts != self.parts["classes"]:
            raise ValueError("its classes are not those of its checkpoint")
        return classifier


def columns_of(index: str, rows: Sequence[IndexedRow]) -> dict[str, dict[str, Any]]:
    """Those rows as the contents of the index and of its parts."""
    return {index: {row.name: row.time_us for row in rows}} | {
        part: {row.name: row.values[at] for row in rows if row.values[at] is not None}
        for at, part in enumerate(INDEXES[index])
    }
