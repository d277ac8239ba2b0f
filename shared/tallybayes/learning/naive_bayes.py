"""Naive Bayes: a class scores its log prior plus each feature's log likelihood, each weighted."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import FEW_CLASSES, Evidence, Feature, as_row_scores
from tallybayes.learning.state import ClassCodes, State
from tallybayes.learning.weights import (
    PRIOR,
    WEIGHTS,
    FeatureWeights,
    after_taking_back,
    read_weights,
    soften,
    weighted_sum,
)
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


class Prior:
    """How likely each class is before any feature is read."""

    def __init__(self, spec: Spec) -> None:
        features = list(spec.enabled.values())
        prior = spec.prior or (features[0].default_prior if len(features) == 1 else "learned")
        self._is_imposed = spec.prior not in (None, "learned")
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

    def split(self, events: Floats, classes: list[str]) -> tuple[Floats, Floats]:
        """`log` as a sum: the prior that weights are fitted under, and the swap to the spec's."""
        prior = self.log(events, classes)
        if not self._is_imposed:
            return prior, np.zeros((len(events), 1))
        shares = np.log(events / events.sum(axis=0))
        return shares, np.where(events > 0, prior - shares, 0)


class NaiveBayes:
    """The plain scorer, which the others extend.

    A scorer reads a `State` and never changes it: what it learns goes out in a tally.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._cached: tuple[int, tuple[Any, ...]] = -1, ()  # as of that version of the state
        self.configure()

    @property
    def learns_from_scores(self) -> bool:
        """Whether `tally` alone would not teach it all."""
        return self._weights is not None

    @property
    def next_sequence(self) -> int:
        """The number of the next new row in the order of learning, if it keeps that order."""
        return 0

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it takes, beside the state."""
        return 3 * len(self._state.parameters.get(WEIGHTS, ""))

    def configure(self) -> None:
        """The state has a new spec."""
        spec = self._state.spec
        self._prior = Prior(spec)
        self._weights = FeatureWeights(self._state) if spec.learns_weights else None
        self._vectors = [name for name, feature in spec.enabled.items() if feature.has_vector]

    def follow(self, parameters: Mapping[str, str]) -> None:
        """The state has new values in those parameter cells."""

    def revise(self, revisions: Revisions, labels: Ints, codes: ClassCodes, into: Tally) -> None:
        """Do for those corrections whatever their tallies do not. `into` has the rows added."""
        if len(revisions.old) and (
            cell := into.parameters.get(WEIGHTS, self._state.parameters.get(WEIGHTS))
        ):
            events = self._state.events + sum(into.classes.values()) - len(revisions.old)
            into.parameters[WEIGHTS] = after_taking_back(cell, len(revisions.old), events)

    def working_set(self, batch: Batch, classes: int) -> Ints:
        """By row: how many numbers for each class are held while it is scored."""
        features = self._state.features
        sizes = (features[name].working_set(c, classes) for name, c in batch.features.items())
        return np.broadcast_to(np.ceil(sum(sizes)).astype(np.intp), len(batch))

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores:
        scores = self._score_equally(batch, timeline)
        if not (self._weights and self._weights.in_use):
            return scores
        terms, offset = self._terms(self._weights, scores, timeline.classes)
        return scores._replace(total=weighted_sum(self._weights.vector, terms) + offset)

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        """The sums that a correction can take back."""
        counts = np.bincount(timeline.labels + 1, minlength=len(timeline.classes) + 1)[1:].tolist()
        tally = Tally({label: n for label, n in zip(timeline.classes, counts, strict=True) if n})
        if timeline.learns:
            for name, column in batch.features.items():
                self._state.features[name].tally(column, timeline, tally)
        return tally

    def test_then_tally(
        self, batch: Batch, timeline: Timeline, codes: ClassCodes, served_scores: Sequence[bytes]
    ) -> tuple[Scores, Tally]:
        tally = self.tally(batch, timeline)
        if not (self._weights and timeline.learns):
            return self.score(batch, timeline, codes), tally
        scores = self._score_equally(batch, timeline)
        terms, offset = self._terms(self._weights, scores, timeline.classes)
        total, cell = self._weights.test_then_train(terms, scores.events, timeline, codes)
        weighted = slice(len(batch) - total.shape[1], None)
        scores.total[:, weighted] = total + offset[:, weighted]
        tally.parameters[WEIGHTS] = cell
        return scores, tally

    def score_one(self, row: CleanRow) -> RowScores:
        classes, (prior, events, fitted_prior, offset) = self._state.classes, self._priors_of_one()
        is_weighted = bool(self._weights and self._weights.in_use)
        names, terms, unseen = self._evidence_of_one(row, classes, is_weighted)
        if terms and self._weights and is_weighted:
            total = self._weights.score_one([PRIOR, *names], [fitted_prior, *terms])
            total = total if offset is None else _add(total, [offset])
        else:
            total = _add(prior, terms)
        return RowScores(total, prior, events, bool(terms), unseen, b"", self._novelty_of_one(row))

    def tally_one(self, row: CleanRow, label: str) -> Tally:
        folded = self._state.spec.fold(label)
        tally = Tally({folded: 1}, {folded: label})
        for name, value in row.values.items():
            self._state.features[name].tally_one(value, folded, tally)
        if weights := self._weights:
            tally.parameters[WEIGHTS] = weights.train_one(folded, lambda: self._terms_of_one(row))
        return tally

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Each row's scores, and the terms that add up to them."""
        state, weights = self._state, self._weights
        with np.errstate(all="ignore"):
            scores = self._score_equally(batch, Timeline.fixed(state.classes, len(batch)))
            prior, scales = scores.prior, dict.fromkeys(scores.evidence, 1.0)
            features = {name: found.log_likelihood for name, found in scores.evidence.items()}
            if weights and weights.in_use:
                terms, offset = self._terms(weights, scores, state.classes)
                terms *= weights.vector[:, None, None]
                features = {name: terms[weights.places[name]].sum(axis=0) for name in features}
                scales = {
                    name: float(weights.vector[weights.places[name]].sum()) for name in features
                }
                prior = np.where(scores.given, terms[0] + offset, prior)
        given = {name: found.given for name, found in scores.evidence.items()}
        return explain(state, batch, prior, features, given, scales)

    def describe(self, top: int) -> dict[str, Any]:
        """What the model has learned, for `inspect`."""
        state = self._state
        found = describe(state, self._priors_of_one()[0], top)
        if self._weights and (by_term := self._weights.by_term()):
            found["term_weights"] = by_term
        return found | read_weights(state.spec, state.parameters.get(WEIGHTS, ""))

    def _score_equally(self, batch: Batch, timeline: Timeline) -> Scores:
        """The textbook's scores."""
        events = timeline.running(self._state.events_by_class(timeline.classes))
        prior = self._prior.log(events, timeline.classes)
        total = np.broadcast_to(prior, (len(prior), len(batch))).copy()
        evidence = {}
        for name, column in batch.features.items():
            evidence[name] = self._state.features[name].score(column, timeline)
            total += evidence[name].log_likelihood
        given = np.logical_or.reduce([found.given for found in evidence.values()])
        scores = Scores(total, prior, events, given, evidence)
        if not self._vectors:
            return scores
        novelty = [found.novelty for found in evidence.values() if found.novelty is not None]
        return scores._replace(novelty=np.fmax.reduce([np.full(len(batch), np.nan), *novelty]))

    def _terms(
        self, weights: FeatureWeights, scores: Scores, classes: list[str]
    ) -> tuple[Floats, Floats]:
        """The softened terms, and what is added to their weighted sum by class and row."""
        terms = np.empty((weights.size, *scores.total.shape))
        terms[0], swap = self._prior.split(scores.events, classes)
        for name, found in scores.evidence.items():
            terms[weights.places[name]] = (
                found.log_likelihood if found.terms is None else found.terms
            )
        if not (known := scores.events > 0).all():  # a class yet to come must not be the best
            np.copyto(terms, -np.inf, where=~known)
        return soften(terms), np.where(known, swap, -np.inf)

    def _terms_of_one(self, row: CleanRow) -> tuple[list[str], list[Any]]:
        names, terms, _ = self._evidence_of_one(row, self._state.classes, True)
        return [PRIOR, *names], [self._priors_of_one()[2], *terms]

    def _evidence_of_one(
        self, row: CleanRow, classes: list[str], each_term: bool = False
    ) -> tuple[list[str], list[Any], list[str]]:
        """The features that gave evidence, their terms, and the features with an unseen value."""
        features, names, terms, unseen = self._state.features, [], list[Any](), []
        for name, value in row.values.items():
            found, is_new = features[name].score_one(value, classes)
            if found:
                names.append(name)
                terms += found if each_term else found[:1]
            if is_new:
                unseen.append(name)
        return names, terms, unseen

    def _novelty_of_one(self, row: CleanRow) -> float | None:
        """Of several vectors, the most novel one counts."""
        if not self._vectors:
            return None
        features, classes, values = self._state.features, self._state.classes, row.values
        found = (features[n].novelty_one(values[n], classes) for n in self._vectors if n in values)
        return max((novelty for novelty in found if novelty is not None), default=None)

    def _priors_of_one(self) -> tuple[Any, ...]:
        """As in `RowScores`: the log prior, the events, and `Prior.split` with None for no swap."""
        state = self._state
        if self._cached[0] != state.version:
            events = state.events_by_class(state.classes)[:, None]
            with np.errstate(all="ignore"):
                fitted, swap = self._prior.split(events, state.classes)
            found = [
                as_row_scores(scores[:, 0]) for scores in (fitted + swap, events, fitted, swap)
            ]
            self._cached = state.version, (*found[:3], found[3] if swap.any() else None)
        return self._cached[1]


def _add(first: Any, others: list[Any]) -> Any:
    """Add up one row's scores by class."""
    if len(first) > FEW_CLASSES:
        return sum(others, first)
    return list(map(sum, zip(first, *others, strict=True)))


# For people to read: why a row got its scores, and what a model has learned.


_TOP_TOKENS = 10


def explain(
    state: State,
    batch: Batch,
    prior: Floats,
    features: Mapping[str, Floats],
    given: Mapping[str, Mask],
    weights: Mapping[str, float],
) -> Iterator[dict[str, Any]]:
    """Each row's log scores by class, and the terms that add up to them.

    The prior and the features' terms, by class and row, have their weights already. Tokens do not.
    """
    shown, score = state.shown(state.classes), sum(features.values(), prior)
    prior = np.broadcast_to(prior, score.shape)
    values = {name: column.to_list() for name, column in batch.features.items()}
    for row in range(len(batch)):
        tokens = {
            name: _top_tokens(state.features[name], column[row], state.classes)
            for name, column in values.items()
            if column[row] is not None
        }
        yield {
            "score": by_class(shown, score[:, row]),
            "prior": by_class(shown, prior[:, row]),
            "features": {
                name: by_class(shown, terms[:, row])
                for name, terms in features.items()
                if given[name][row]
            },
            "tokens": {
                name: {token: by_class(shown, terms, weights[name]) for token, terms in found}
                for name, found in tokens.items()
                if found
            },
        }


def by_class(shown: list[str], scores: Floats, weight: float = 1.0) -> dict[str, float | None]:
    """JSON has no infinity, so a class that is ruled out gets None."""
    pairs = zip(shown, scores.tolist(), strict=True)
    return {label: weight * score if math.isfinite(score) else None for label, score in pairs}


def describe(state: State, log_prior: Floats, top: int) -> dict[str, Any]:
    """What `inspect` shows. Lists follow `classes`."""
    classes, shown = state.classes, state.shown(state.classes)
    with np.errstate(all="ignore"):
        features: dict[str, dict[str, Any]] = {
            name: {"kind": feature.kind, "enabled": feature.enabled}
            | (state.features[name].describe(classes, top) if classes else {})
            for name, feature in state.spec.features.items()
        }
    for feature in features.values():
        for item in feature.get("telling", ()):
            item["class"] = shown[item["class"]]
    return {
        "events": state.events,
        "classes": shown,
        "counts": [state.class_counts[label] for label in classes],
        "priors": list(map(math.exp, log_prior)),
        "features": features,
    }


def _top_tokens(feature: Feature[Any], value: Any, classes: list[str]) -> list[tuple[str, Floats]]:
    def spread(item: tuple[str, Floats]) -> float:
        return float(np.ptp(np.nan_to_num(item[1], neginf=-1e9, posinf=1e9)))

    with np.errstate(all="ignore"):
        return heapq.nlargest(_TOP_TOKENS, feature.contributions(value, classes), key=spread)
