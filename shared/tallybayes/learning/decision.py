"""From scores to an answer and its status: ties, thresholds, `min_events` and the cutoff."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import MISSING, Floats, Ints, Mask
from tallybayes.features.base import FEW_CLASSES
from tallybayes.learning.cutoff import SUMMARY, CheckWindow, Claims, log_odds
from tallybayes.learning.naive_bayes import Prior, RowScores, Scores
from tallybayes.learning.prediction import STATUSES, Status
from tallybayes.learning.state import State

TIE = 1e-9  # log scores this close are equal, and the class that sorts first wins

_OK, _INCONCLUSIVE, _UNTRAINED = map(STATUSES.index, STATUSES[:3])


class Verdicts(NamedTuple):
    probabilities: Floats  # by class and row
    answers: Ints  # positions among the classes; MISSING where the model was empty
    statuses: Ints  # positions in STATUSES
    log_scores: Floats  # by class and row; the top one is zero, and they do not saturate


class Decision:
    """The policy of one spec. Classes always come folded and sorted."""

    def __init__(self, state: State) -> None:
        spec = self._spec = state.spec
        self.weights = Prior(spec).weights  # where the spec has a table, the only classes allowed
        self._parameters = state.parameters
        self._positive = spec.fold(spec.positive or "")
        self._threshold = (spec.threshold or 0.0) * (1 - TIE)
        self._min_confidence = spec.min_confidence * (1 - TIE)
        self._max_novelty = math.inf if spec.max_novelty is None else spec.max_novelty
        self._cutoff: tuple[str | None, float] = None, math.inf  # with the summary that gave it

    @property
    def cutoff(self) -> float:
        """In log-odds; infinite until there is one."""
        if (summary := self._parameters.get(SUMMARY)) != self._cutoff[0]:
            self._cutoff = summary, CheckWindow(self._spec, self._parameters).cutoff
        return self._cutoff[1]

    def claims(self, answers: Ints, classes: list[str]) -> Ints:
        """The class that each row's check is about."""
        if not self._positive:
            return answers
        at = classes.index(self._positive) if self._positive in classes else MISSING
        return np.full(len(answers), at)

    def decide(
        self, scored: Scores, classes: list[str], follow: Callable[[Claims], Floats] | None = None
    ) -> Verdicts:
        """`follow` checks rows as they are learned, and says which cutoff each of them met."""
        scores, prior, rows = scored.total, scored.prior, scored.total.shape[1]
        known = np.broadcast_to((prior > -np.inf).sum(axis=0), rows)
        top = scores.max(axis=0, initial=-np.inf)
        informed = scored.given & (top > -np.inf)
        if not informed.all():
            scores = np.where(informed, scores, prior)
            top = np.where(known > 0, scores.max(axis=0, initial=-np.inf), 0)
        scores = scores - top
        probabilities = np.exp(scores)
        total = np.maximum(probabilities.sum(axis=0), 1)
        probabilities /= total

        sure = informed & (known > 1) & (1 / total >= self._min_confidence)
        if scored.novelty is not None:
            sure &= ~(scored.novelty > self._max_novelty)

        # Each row's answer is its claim if that is made, and otherwise the best of the others.
        others = _first(scores >= -TIE)
        claims, made = self.claims(others, classes), np.full(rows, not self._positive)
        if self._positive in classes:
            at = classes.index(self._positive)
            made = (prior[at] > -np.inf) & (probabilities[at] >= self._threshold)
            rest = np.where(np.arange(len(scores))[:, None] == at, -np.inf, scores)
            others = _first(rest >= rest.max(axis=0) - TIE)
            others[rest.max(axis=0) == -np.inf] = at

        if classes and (follow or self._spec.precision):
            odds = log_odds(probabilities, claims)
            eligible = sure & made & self._have_enough_events(claims, scored.events)
            cutoffs = follow(Claims(claims, odds, known > 1, eligible)) if follow else self.cutoff
            if self._spec.precision:
                made = made & (odds >= cutoffs)
                sure &= cutoffs < math.inf if self._positive else made

        answers = np.where(made, claims, others)
        answers[known == 0] = MISSING
        if classes and self._spec.min_events:
            sure &= self._have_enough_events(answers, scored.events)
        statuses = np.where(sure, _OK, _INCONCLUSIVE)
        statuses[known < 2] = _UNTRAINED
        return Verdicts(probabilities, answers, statuses, scores)

    def decide_one(
        self, row: RowScores, classes: list[str], follow: Callable[[Claims], Floats] | None = None
    ) -> tuple[list[float], int, Status]:
        """`decide` for one row of a model that has a class: its probabilities, answer and status.

        A plain answer is worked out here, since NumPy's overhead would outweigh the work.
        """
        is_plain = not (follow or self._spec.precision or self._spec.min_events)
        if is_plain and row.given and len(classes) > 1 and (found := _normalise(row.total)):
            shares, answer, top_share = found
            at = (
                classes.index(self._positive)
                if self._positive and self._positive in classes
                else None
            )
            if at is not None and shares[at] >= self._threshold:
                answer = at
            if at != answer or shares[answer] >= self._threshold:
                is_novel = row.novelty is not None and row.novelty > self._max_novelty
                sure = top_share >= self._min_confidence and not is_novel
                return shares, answer, "ok" if sure else "inconclusive"
        total, prior, events = (np.array(part, float)[:, None] for part in row[:3])
        novelty = None if row.novelty is None else np.array([row.novelty])
        scores = Scores(total, prior, events, np.array([row.given]), {}, novelty=novelty)
        with np.errstate(all="ignore"):
            probabilities, answers, statuses, _ = self.decide(scores, classes, follow)
        return probabilities[:, 0].tolist(), int(answers[0]), STATUSES[statuses[0]]

    def _have_enough_events(self, answers: Ints, events: Floats) -> Mask:
        rows = np.arange(len(answers)) if events.shape[1] > 1 else 0
        enough: Mask = events[answers, rows] >= self._spec.min_events
        return enough


def _normalise(scores: Any) -> tuple[list[float], int, float] | None:
    """One row's probabilities, best class and top probability; None if all are ruled out."""
    is_array = len(scores) > FEW_CLASSES
    if (top := scores.max() if is_array else max(scores)) == -math.inf:
        return None
    if is_array:
        odds = np.exp(scores - top)
        total = odds.sum()
        return (odds / total).tolist(), int((scores >= top - TIE).argmax()), float(1 / total)
    odds = [math.exp(score - top) for score in scores]
    total = sum(odds)
    best = next(at for at, score in enumerate(scores) if score >= top - TIE)
    return [share / total for share in odds], best, 1 / total


def _first(mask: Mask) -> Ints:
    """The first true class of each row."""
    if len(mask) > 8:  # argmax is slow along a short axis
        first: Ints = mask.argmax(axis=0)
        return first
    first = np.zeros(mask.shape[1], np.intp)
    for position in reversed(range(len(mask))):
        first[mask[position]] = position
    return first
