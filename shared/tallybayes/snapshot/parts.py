"""The parts of a model's stored state. Commit, export, import and delete all go by this table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.snapshot import checkpoint
from tallybayes.spec import Spec
from tallybayes.values import count_events


class Part(NamedTuple):
    """One Redis key. As plain data, a hash or a sorted set is a dict, and a string is bytes."""

    type: Literal["hash", "zset", "string"]
    values: Callable[[Any], int | str | bytes]  # their type


PARTS = {
    "classes": Part("hash", int),
    "names": Part("hash", str),
    "checkpoint": Part("hash", bytes),
    "segments": Part("zset", int),
    "memory": Part("hash", str),
    "stats": Part("hash", int),
    "window": Part("string", bytes),
    "served_window": Part("string", bytes),
    "statuses": Part("string", bytes),
    "learned": Part("hash", bytes),
    "served": Part("hash", bytes),
    "id_times": Part("zset", int),
    "deferred": Part("hash", bytes),
    "deferred_order": Part("zset", int),
    "deferred_ids": Part("hash", int),
    "history": Part("hash", bytes),
    "history_times": Part("zset", int),
    "history_stats": Part("hash", int),
}
OLD_PARTS = ("counts", "moments", "vectors")  # of formats 1 and 2
REPLICATED = ("classes", "names", "checkpoint", "segments", "memory")  # what a replica can give
# The hashes that can be large, under the sorted set that lists their fields by their last write.
INDEXES = {"id_times": ("learned", "served"), "history_times": ("history",)}


class IndexedRow(NamedTuple):
    """A member of an index, with its value in each part that the index lists."""

    name: str
    time_us: int  # of its last write
    values: Sequence[Any]  # None where the part lacks it


@dataclass
class Snapshot:
    """A model at one instant, as plain data."""

    spec: Spec
    parts: dict[str, Any]  # by their names in `PARTS`
    history: Iterable[IndexedRow] = ()  # it can outgrow memory, so it is read as it is needed

    @classmethod
    def of(cls, classifier: OnlineClassifier) -> Self:
        return cls(classifier.spec, checkpoint.as_parts(classifier.dump()))

    @property
    def events(self) -> int:
        return count_events(self.parts.get("classes", {}))

    @property
    def ids(self) -> int:
        return len(self.parts.get("id_times", ()))

    def classifier(self) -> OnlineClassifier:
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
