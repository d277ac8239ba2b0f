"""Naive Bayes: a class scores its log prior plus each feature's log likelihood, each weighted."""

import heapq
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Batch, Column, Floats, Ints, Mask
from tallybayes.data.schema import CleanRow
from tallybayes.features.base import FEW_CLASSES, Evidence, as_row_scores
from tallybayes.learning import weights
from tallybayes.learning.state import ClassCodes, State
from tallybayes.learning.weights import PRIOR, WEIGHTS, FeatureWeights

TIE = 1e-9  # log scores this close are equal, and the class that sorts first wins
WORKING_SET = 2**19  # values times classes scored at once
EXPLAINED_TOKENS = 10

_LOWEST = -sys.float_info.max  # the top score where every class is ruled out


class Scores(NamedTuple):
    """By class and row; or in one column for all rows, where they do not differ."""

    total: Floats  # log scores before normalising, with the prior
    prior: Floats
    events: Floats  # how many the class had learned
    given: Mask  # by row: some feature gave evidence
    novelty: Floats  # by row: of its most novel vector; NaN where it has none
    evidence: dict[str, Evidence]  # by feature
    served_scores: Sequence[bytes] = ()  # by row: what to hand back with a label that comes late

    @classmethod
    def of(cls, total: Floats, prior: Floats, events: Floats, found: dict[str, Evidence]) -> Self:
        given = np.logical_or.reduce([each.given for each in found.values()])
        measured = (each.novelty for each in found.values() if each.novelty is not None)
        novelty = reduce(np.fmax, measured, np.full(len(given), np.nan))
        return cls(total, prior, events, given, novelty, found)

    def normalised(self) -> tuple[Floats, Floats, Mask]:
        """The probabilities, the log scores less the top one, and which rows are informed.

        The other rows have no evidence, or it rules out every class, so they get the prior.
        """
        scores, top = self.total, self.total.max(axis=0, initial=_LOWEST)
        informed = self.given & (top > _LOWEST)
        if not informed.all():
            scores = np.where(informed, scores, self.prior)
            top = scores.max(axis=0, initial=_LOWEST)
        probabilities = np.exp(scores := scores - top)
        probabilities /= np.maximum(probabilities.sum(axis=0), 1)
        return probabilities, scores, informed


class RowScores(NamedTuple):
    """`Scores` of one row, by class: in lists for up to FEW_CLASSES, and in arrays for more."""

    total: Any
    prior: Any
    events: Any
    given: bool
    unseen: list[str]  # the features whose value the model had never met
    served_scores: bytes = b""
    novelty: float | None = None

    def as_batch(self) -> Scores:
        total, prior, events = (np.array(part, float)[:, None] for part in self[:3])
        novelty = np.array([self.novelty], float)
        return Scores(total, prior, events, np.array([self.given]), novelty, {})

    def normalised(self) -> tuple[list[float], int] | None:
        """The probabilities and the best class; None if the row is not informed."""
        scores, is_array = self.total, len(self.total) > FEW_CLASSES
        top = scores.max() if is_array else max(scores, default=-math.inf)
        if not self.given or top == -math.inf:
            return None
        if is_array:
            odds = np.exp(scores - top)
            return (odds / odds.sum()).tolist(), int((scores >= top - TIE).argmax())
        odds = [math.exp(score - top) for score in scores]
        total, best = sum(odds), next(at for at, score in enumerate(scores) if score >= top - TIE)
        return [share / total for share in odds], best


class Revisions(NamedTuple):
    """Rows learned earlier that were corrected or forgotten."""

    old: Batch
    new: Batch
    sequences: dict[int, int | None]  # a row's sequence number -> its row in `new`, if it has one


class Prior:
    """How likely each class is before any feature is read."""

    def __init__(self, state: State) -> None:
        spec, features = state.spec, list(state.spec.enabled.values())
        prior = spec.prior or (features[0].default_prior if len(features) == 1 else "learned")
        self._table, self._is_uniform = state.prior_table, prior == "uniform"
        self._is_imposed = spec.prior not in (None, "learned")
        self._extra = spec.alpha * len(features) if spec.smoothing == "feature_count" else 0.0

    def log(self, events: Floats, classes: list[str]) -> Floats:
        """From events by class and row. A class that has not yet appeared is impossible."""
        if self._table:
            odds = (events > 0) * np.array([self._table.get(c, 0) for c in classes])[:, None]
        else:
            odds = (events > 0) * (1.0 if self._is_uniform else events + self._extra)
        prior: Floats = np.log(odds / np.maximum(odds.sum(axis=0), 1e-300))
        return prior

    def split(self, events: Floats, classes: list[str]) -> tuple[Floats, Floats]:
        """`log` as a sum: the prior that weights are fitted under, and the swap to the spec's."""
        prior = self.log(events, classes)
        if not self._is_imposed:
            return prior, np.zeros((len(events), 1))
        shares = np.log(events / events.sum(axis=0))
        return shares, np.where(events > 0, prior - shares, 0)


class NaiveBayes:
    """The plain scorer, which those of tags and of adaptive mode extend.

    A scorer reads a `State` and never changes it: what it learns goes out in a tally.
    """

    most_at_once = WORKING_SET

    def __init__(self, state: State) -> None:
        self._state = state
        self._cached: tuple[int, tuple[Any, ...]] = -1, ()  # as of that version of the state
        self.configure()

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
        spec, self._prior = self._state.spec, Prior(self._state)
        is_weighted = spec.learns_weights and not spec.multilabel  # tags have weights of their own
        self._weights = FeatureWeights(self._state) if is_weighted else None
        self._vectors = [name for name, feature in spec.enabled.items() if feature.has_vector]

    def follow(self, parameters: Mapping[str, str]) -> None:
        """The state has new values in those parameter cells."""

    def working_set(self, batch: Batch, classes: int) -> Ints:
        """By row: how many numbers for each class are held while it is scored."""
        features = self._state.features
        sizes = (features[name].working_set(c, classes) for name, c in batch.features.items())
        return np.broadcast_to(np.ceil(sum(sizes)).astype(np.intp), len(batch))

    def parts(self, batch: Batch, classes: int) -> Iterator[tuple[slice, Batch]]:
        """Cut a batch so that memory stays bounded, however many classes there are."""
        sizes, cuts = self.working_set(batch, classes or 1), [0, len(batch)]
        most = max(self.most_at_once // (classes or 1), 1)
        if sizes[1:].sum() >= most:  # so a part is never cut again
            cuts[1:1] = (np.flatnonzero(np.diff(np.cumsum(sizes) // most)) + 1).tolist()
        for start, stop in pairwise(cuts):
            yield slice(start, stop), batch.take(np.arange(start, stop)) if cuts[2:] else batch

    def score(self, batch: Batch, timeline: Timeline, codes: ClassCodes) -> Scores:
        scores = self._score_equally(batch, timeline)
        if not (self._weights and self._weights.in_use):
            return scores
        terms, offset = self._terms(self._weights, scores, timeline.classes)
        return scores._replace(total=weights.weighted_sum(self._weights.vector, terms) + offset)

    def tally(self, batch: Batch, timeline: Timeline) -> Tally:
        """The sums that a correction can take back."""
        counts = np.bincount(timeline.labels + 1, minlength=len(timeline.classes) + 1)[1:].tolist()
        tally = Tally({label: n for label, n in zip(timeline.classes, counts, strict=True) if n})
        for name, column in batch.features.items() if timeline.learns else ():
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

    def revise(self, revisions: Revisions, labels: Ints, codes: ClassCodes, into: Tally) -> None:
        """Do for those corrections whatever their tallies do not. `into` has the rows added."""
        cell = into.parameters.get(WEIGHTS, self._state.parameters.get(WEIGHTS))
        if cell and (rows := len(revisions.old)):
            events = self._state.events + sum(into.classes.values()) - rows
            into.parameters[WEIGHTS] = weights.after_taking_back(cell, rows, events)

    def _scored_columns(self, batch: Batch) -> list[tuple[str, Column]]:
        """Stored rows also bring their disabled features, which are counted and not scored."""
        options = self._state.spec.features
        return [(name, column) for name, column in batch.features.items() if options[name].enabled]

    def _score_equally(self, batch: Batch, timeline: Timeline) -> Scores:
        """The textbook's scores."""
        events = timeline.running(self._state.events_by_class(timeline.classes))
        prior, evidence = self._prior.log(events, timeline.classes), {}
        total = np.broadcast_to(prior, (len(prior), len(batch))).copy()
        for name, column in self._scored_columns(batch):
            evidence[name] = self._state.features[name].score(column, timeline)
            total += evidence[name].log_likelihood
        return Scores.of(total, prior, events, evidence)

    def _terms(self, fit: FeatureWeights, scores: Scores, classes: list[str]) -> tuple[Floats, ...]:
        """The softened terms, and what is added to their weighted sum by class and row."""
        terms = np.empty((fit.size, *scores.total.shape))
        terms[0], swap = self._prior.split(scores.events, classes)
        for name, found in scores.evidence.items():
            terms[fit.places[name]] = found.log_likelihood if found.terms is None else found.terms
        if not (known := scores.events > 0).all():  # a class yet to come must not be the best
            np.copyto(terms, -np.inf, where=~known)
        return weights.soften(terms), np.where(known, swap, -np.inf)

    # One row, where NumPy's overhead would outweigh the work.

    def score_one(self, row: CleanRow) -> RowScores:
        prior, events, fitted_prior, offset = self._priors_of_one()
        fit = self._weights if self._weights and self._weights.in_use else None
        names, terms, unseen = self._evidence_of_one(row, self._state.classes, bool(fit))
        if terms and fit:
            total = fit.score_one([PRIOR, *names], [fitted_prior, *terms])
            total = total if offset is None else _add(total, [offset])
        else:
            total = _add(prior, terms)
        return RowScores(total, prior, events, bool(terms), unseen, b"", self._novelty_of_one(row))

    def tally_one(self, row: CleanRow, label: str) -> Tally:
        def terms() -> tuple[list[str], list[Any]]:
            names, found, _ = self._evidence_of_one(row, self._state.classes, each_term=True)
            return [PRIOR, *names], [self._priors_of_one()[2], *found]

        folded = self._state.spec.fold(label)
        tally = Tally({folded: 1}, {folded: label})
        for name, value in row.values.items():
            self._state.features[name].tally_one(value, folded, tally)
        if self._weights:
            tally.parameters[WEIGHTS] = self._weights.train_one(folded, terms)
        return tally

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
            found = [as_row_scores(each[:, 0]) for each in (fitted + swap, events, fitted, swap)]
            self._cached = state.version, (*found[:3], found[3] if swap.any() else None)
        return self._cached[1]

    # For people to read: why a row got its scores, and what the model has learned.

    def explain(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Each row's log scores by class, and the weighted terms that add up to them."""
        (scores, terms), shown = self._weighted_terms(batch), self._state.shown
        total = sum(terms.values(), scores.prior)
        prior = np.broadcast_to(scores.prior, total.shape)
        values = {name: column.to_list() for name, column in batch.features.items()}
        for row in range(len(batch)):
            given = [name for name in terms if scores.evidence[name].given[row]]
            tokens = {n: self._tokens(n, v[row]) for n, v in values.items() if v[row] is not None}
            yield {
                "score": by_class(shown, total[:, row]),
                "prior": by_class(shown, prior[:, row]),
                "features": {name: by_class(shown, terms[name][:, row]) for name in given},
                "tokens": {name: found for name, found in tokens.items() if found},
            }

    @np.errstate(all="ignore")
    def describe(self, top: int) -> dict[str, Any]:
        """What `inspect` shows. Lists follow `classes`."""
        state, features = self._state, dict[str, Any]()
        for name, options in state.spec.features.items():
            learned = state.features[name].describe(state.classes, top) if state.classes else {}
            features[name] = {"kind": options.kind, "enabled": options.enabled} | learned
            for item in learned.get("telling", ()):
                item["class"] = state.shown[item["class"]]
        found = {
            "events": state.events,
            "classes": list(state.shown),
            "counts": [state.class_counts[label] for label in state.classes],
            "priors": list(map(math.exp, self._priors_of_one()[0])),
            "features": features,
        }
        if self._weights and (by_term := self._weights.by_term()):
            found["term_weights"] = by_term
        return found | weights.read_weights(state.spec, state.parameters.get(WEIGHTS, ""))

    @np.errstate(all="ignore")
    def _weighted_terms(self, batch: Batch) -> tuple[Scores, dict[str, Floats]]:
        """The scores with their prior weighted, and each feature's weighted term."""
        classes, fit = self._state.classes, self._weights
        scores = self._score_equally(batch, Timeline.fixed(classes, len(batch)))
        if not (fit and fit.in_use):
            return scores, {name: each.log_likelihood for name, each in scores.evidence.items()}
        terms, offset = self._terms(fit, scores, classes)
        terms *= fit.vector[:, None, None]
        scores = scores._replace(prior=np.where(scores.given, terms[0] + offset, scores.prior))
        return scores, {name: terms[fit.places[name]].sum(axis=0) for name in scores.evidence}

    @np.errstate(all="ignore")
    def _tokens(self, name: str, value: Any) -> dict[str, Any]:
        """The weighted terms of the tokens of one value that most tell the classes apart."""
        state, fit = self._state, self._weights
        weight = fit.vector[fit.places[name]].sum() if fit and fit.in_use else 1.0
        tokens = state.features[name].contributions(value, state.classes)
        top = heapq.nlargest(EXPLAINED_TOKENS, tokens, key=lambda token: _spread(token[1]))
        return {token: by_class(state.shown, weight * term) for token, term in top}


def by_class(shown: list[str], scores: Floats) -> dict[str, float | None]:
    """JSON has no infinity, so a class that is ruled out gets None."""
    pairs = zip(shown, scores.tolist(), strict=True)
    return {label: score if math.isfinite(score) else None for label, score in pairs}


def _spread(scores: Floats) -> float:
    return float(np.ptp(np.nan_to_num(scores, neginf=-1e9, posinf=1e9)))


def _add(first: Any, others: list[Any]) -> Any:
    """Add up one row's scores by class."""
    if len(first) > FEW_CLASSES:
        return sum(others, first)
    return list(map(sum, zip(first, *others, strict=True)))
