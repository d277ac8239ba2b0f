"""The parts of a model's stored state. Commit, export, import and delete all go by this table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from tallybayes.factory import new_classifier
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.snapshot import checkpoint
from tallybayes.spec import Spec
from tallybayes.values import count_events

# How a commit's values join the stored ones. See `store/lua/lib/merge.lua` and `history.lua`.
Merge = Literal[
    "add",
    "overwrite",
    "remove_unchanged",
    "fill",
    "increment",
    "append",
    "strike",
    "score",
    "history",
    "history_edit",
]


class Part(NamedTuple):
    """One Redis key. As plain data, a hash or a sorted set is a dict, and a string is bytes."""

    type: Literal["hash", "zset", "string"]
    merge: Merge
    binary: bool = False  # its values are bytes, not text or numbers
    # For a part that can be large: the sorted set that lists its fields by their last write.
    listed_in: str | None = None

    @property
    def is_numeric(self) -> bool:
        """Whether its values are whole numbers."""
        return self.merge in ("add", "increment", "score")


PARTS: dict[str, Part] = {
    "classes": Part("hash", "add"),
    "names": Part("hash", "overwrite"),
    "checkpoint": Part("hash", "overwrite", binary=True),
    "segments": Part("zset", "score"),
    "memory": Part("hash", "overwrite"),
    "stats": Part("hash", "increment"),
    "window": Part("string", "append", binary=True),
    "served_window": Part("string", "append", binary=True),
    "statuses": Part("string", "append", binary=True),
    "learned": Part("hash", "overwrite", binary=True, listed_in="id_times"),
    "served": Part("hash", "remove_unchanged", binary=True, listed_in="id_times"),
    "id_times": Part("zset", "score"),
    "deferred": Part("hash", "overwrite", binary=True),
    "deferred_order": Part("zset", "score"),
    "deferred_ids": Part("hash", "add"),
    "history": Part("hash", "history", binary=True, listed_in="history_times"),
    "history_times": Part("zset", "score"),
    "history_stats": Part("hash", "increment"),
}

REPLICATED = ("classes", "names", "checkpoint", "segments", "memory")  # what a replica can give
# Each index, with the parts that it lists.
INDEXES = {
    index: tuple(name for name, part in PARTS.items() if part.listed_in == index)
    for index in dict.fromkeys(part.listed_in for part in PARTS.values() if part.listed_in)
}


class IndexedRow(NamedTuple):
    """A member of an index, with its value in each part that the index lists."""

    name: str
    time_us: int  # of its last write
    values: Sequence[Any]  # None where the part lacks it


@dataclass
class Snapshot:
    """A model at one instant, as plain data."""

    spec: Spec
    parts: dict[str, Any] = field(default_factory=dict)  # by their names in `PARTS`
    # It can outgrow memory, so it is kept apart, and read as it is needed.
    history: Iterable[IndexedRow] = ()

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
