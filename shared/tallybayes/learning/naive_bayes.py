"""The plain scorer: a class's log prior, plus each feature's log likelihood."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Ints
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import FEW_CLASSES, as_row_scores
from tallybayes.learning import explanation
from tallybayes.learning.class_codes import ClassCodes
from tallybayes.learning.prior import Prior
from tallybayes.learning.scorer import Revisions, RowScores, Scores
from tallybayes.learning.state import State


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
