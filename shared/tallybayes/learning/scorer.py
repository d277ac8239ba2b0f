"""What a classifier asks of its scorer: naive Bayes, or an ensemble that holds one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import Evidence
from tallybayes.learning.class_codes import ClassCodes


class Scores(NamedTuple):
    """By class and row; or in one column for all rows, where they do not differ."""

    total: Floats  # log scores before normalising, with the prior
    prior: Floats
    events: Floats  # how many the class had learned
    given: Mask  # by row: some feature gave evidence
    evidence: dict[str, Evidence]  # by feature
    served_scores: Sequence[bytes] = ()  # by row: what to hand back with a label that comes late
    novelty: Floats | None = None  # by row, of a model with a vector; NaN where the row has none


class RowScores(NamedTuple):
    """`Scores` of one row, by class: in lists for up to FEW_CLASSES, and in arrays for more."""

    total: Any
    prior: Any
    events: Any
    given: bool
    unseen: list[str]  # the features whose value the model had never met
    served_scores: bytes = b""
    novelty: float | None = None


class Revisions(NamedTuple):
    """Rows learned earlier that were corrected or forgotten."""

    old: Batch
    new: Batch
    sequences: dict[int, int | None]  # a row's sequence number -> its row in `new`, if it has one


class Scorer(Protocol):
    """Reads a `State`, and never changes it: what it learns goes out in a tally."""

    learns_from_scores: bool  # so `tally` alone would not teach it all

    @property
    def next_sequence(self) -> int:
        """The number of the next new row in the order of learning, if it keeps that order."""

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it takes, beside the state."""

    def configure(self) -> None:
        """The state has a new spec."""

    def follow(self, memory: Mapping[str, str]) -> None:
        """The state has new values in those memory cells."""

    def working_set(self, batch: Batch, classes: int) -> Ints:
        """By row: how many numbers for each class are held while it is scored."""

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores: ...

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        """The sums that a correction can take back."""

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]: ...

    def revise(self, revisions: Revisions, labels: Ints, codes: ClassCodes, into: Tally) -> None:
        """Do for those corrections whatever their tallies do not."""

    def score_one(self, row: CleanRow) -> RowScores: ...

    def tally_one(self, row: CleanRow, label: str) -> Tally: ...

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]: ...

    def describe(self, top: int) -> dict[str, Any]: ...
