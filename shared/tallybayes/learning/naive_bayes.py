"""What a classifier asks of its scorer: naive Bayes, or an ensemble that holds one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import FEW_CLASSES, Evidence, as_row_scores
from tallybayes.learning import explanation
from tallybayes.learning.class_codes import ClassCodes
from tallybayes.learning.state import State
from tallybayes.spec import Spec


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


# How likely each class is before any feature is read.


class Prior:
    def __init__(self, spec: Spec) -> None:
        features = list(spec.enabled.values())
        prior = spec.prior or (features[0].default_prior if len(features) == 1 else "learned")
        self._uniform = prior == "uniform"
        self._extra = spec.alpha * len(features) if spec.smoothing == "feature_count" else 0.0
        self.weights = (
            {spec.fold(name): w for name, w in prior.items()} if isinstance(prior, dict) else None
        )

    def log(self, events: Floats, classes: list[str]) -> Floats:
        """From events by class and row. A class that has not yet appeared is impossible."""
        if self.weights is not None:
            weights = (events > 0) * np.array([self.weights.get(c, 0) for c in classes])[:, None]
        else:
            weights = (events > 0) * (1.0 if self._uniform else events + self._extra)
        prior: Floats = np.log(weights / np.maximum(weights.sum(axis=0), 1e-300))
        return prior


# The plain scorer: a class's log prior, plus each feature's log likelihood.


class NaiveBayes:
    """A `Scorer` whose answers do not depend on the order of learning."""

    learns_from_scores = False
    next_sequence = 0
    nbytes = 0

    def __init__(self, state: State) -> None:
        self._state = state
        self._cached: tuple[int, Any, Any] = -1, [], []  # as of that version of the state
        self.configure()

    def configure(self) -> None:
        self.prior = Prior(self._state.spec)
        self._vectors = [name for name, own in self._state.spec.enabled.items() if own.has_vector]

    def follow(self, memory: Mapping[str, str]) -> None:
        """It keeps nothing there."""

    def revise(self, revisions: Revisions, labels: Ints, codes: ClassCodes, into: Tally) -> None:
        """The tallies do it all."""

    def working_set(self, batch: Batch, classes: int) -> Ints:
        features = self._state.features
        sizes = (features[name].working_set(c, classes) for name, c in batch.features.items())
        return np.broadcast_to(np.ceil(sum(sizes)).astype(np.intp), len(batch))

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes | None = None) -> Scores:
        events = timeline.running(self._state.events_by_class(timeline.classes))
        prior = self.prior.log(events, timeline.classes)
        total = np.broadcast_to(prior, (len(prior), len(batch))).copy()
        evidence = {}
        for name, column in batch.features.items():
            evidence[name] = self._state.features[name].score(column, timeline)
            total += evidence[name].log_likelihood
        given = np.logical_or.reduce([own.given for own in evidence.values()])
        scores = Scores(total, prior, events, given, evidence)
        if not self._vectors:
            return scores
        found = [own.novelty for own in evidence.values() if own.novelty is not None]
        return scores._replace(novelty=np.fmax.reduce([np.full(len(batch), np.nan), *found]))

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        counts = np.bincount(timeline.labels + 1, minlength=len(timeline.classes) + 1)[1:].tolist()
        tally = Tally({label: n for label, n in zip(timeline.classes, counts, strict=True) if n})
        if timeline.learns:
            for name, column in batch.features.items():
                self._state.features[name].tally(column, timeline, tally)
        return tally

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]:
        return self.score(batch, timeline), self.tally(batch, timeline)

    def score_one(self, row: CleanRow) -> RowScores:
        classes, (prior, events) = self._state.classes, self.prior_and_events()
        terms, unseen = self.evidence_of_one(row, classes)
        if len(classes) > FEW_CLASSES:
            total = sum(terms, prior)
        else:
            total = list(map(sum, zip(prior, *terms, strict=True)))
        return RowScores(total, prior, events, bool(terms), unseen, b"", self.novelty_of_one(row))

    def novelty_of_one(self, row: CleanRow) -> float | None:
        """Of several vectors, the most novel one counts."""
        if not self._vectors:
            return None
        features, classes, values = self._state.features, self._state.classes, row.values
        found = (features[n].novelty_one(values[n], classes) for n in self._vectors if n in values)
        return max((novelty for novelty in found if novelty is not None), default=None)

    def evidence_of_one(self, row: CleanRow, classes: list[str]) -> tuple[list[Any], list[str]]:
        """The log likelihoods of each feature that gave any, and those with an unseen value."""
        features, terms, unseen = self._state.features, [], []
        for name, value in row.values.items():
            scores, is_new = features[name].score_one(value, classes)
            if scores is not None:
                terms.append(scores)
            if is_new:
                unseen.append(name)
        return terms, unseen

    def tally_one(self, row: CleanRow, label: str) -> Tally:
        folded = self._state.spec.fold(label)
        tally = Tally({folded: 1}, {folded: label})
        for name, value in row.values.items():
            self._state.features[name].tally_one(value, folded, tally)
        return tally

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        with np.errstate(all="ignore"):
            scores = self.score(batch, Timeline.still(self._state.classes, len(batch)))
        return explanation.explain(self._state, batch, scores)

    def describe(self, top: int) -> dict[str, Any]:
        return explanation.describe(self._state, self.prior_and_events()[0], top)

    def prior_and_events(self) -> tuple[Any, Any]:
        """Each class's log prior and count, in the form of `RowScores`."""
        state = self._state
        if self._cached[0] != state.version:
            events = state.events_by_class(state.classes)
            with np.errstate(all="ignore"):
                prior = self.prior.log(events[:, None], state.classes)[:, 0]
            self._cached = state.version, as_row_scores(prior), as_row_scores(events)
        return self._cached[1:]
