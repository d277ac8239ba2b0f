"""From scores to an answer: normalising, ties, thresholds and the status."""

import math
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import MISSING, Floats, Ints, Mask
from tallybayes.features.base import FEW_CLASSES
from tallybayes.learning.naive_bayes import Prior, RowScores, Scores
from tallybayes.learning.prediction import STATUSES, Status
from tallybayes.learning.state import State

TIE = 1e-9  # log scores this close are equal, and the class that sorts first wins


class Verdicts(NamedTuple):
    probabilities: Floats  # by class and row
    answers: Ints  # positions among the classes; MISSING where the model was empty
    statuses: Ints  # positions in STATUSES
    log_scores: Floats  # by class and row; the top one is zero, and they do not saturate


class Decision:
    """The policy of one spec. Classes always come folded and sorted."""

    def __init__(self, state: State) -> None:
        spec = state.spec
        self.weights = Prior(spec).weights  # where the spec has a table, the only classes allowed
        self._min_confidence = spec.min_confidence
        self._max_novelty = math.inf if spec.max_novelty is None else spec.max_novelty
        self._positive = spec.fold(spec.positive or "")
        self._threshold = spec.threshold or 0.0

    def decide(self, scored: Scores, classes: list[str]) -> Verdicts:
        scores, prior, given = scored.total, scored.prior, scored.given
        rows = scores.shape[1]
        known = np.broadcast_to((prior > -np.inf).sum(axis=0), rows)
        top = scores.max(axis=0, initial=-np.inf)
        informed = given & (top > -np.inf)
        if not informed.all():
            scores = np.where(informed, scores, prior)
            top = np.where(known > 0, scores.max(axis=0, initial=-np.inf), 0)
        scores = scores - top
        probabilities = np.exp(scores)
        total = np.maximum(probabilities.sum(axis=0), 1)
        probabilities /= total

        answers = _first(scores >= -TIE)
        if self._positive in classes:
            at = classes.index(self._positive)
            exists = prior[at] > -np.inf
            others = scores.copy()
            others[at] = -np.inf
            best = others.max(axis=0)
            reached = (probabilities[at] >= self._threshold * (1 - TIE)) | (best == -np.inf)
            answers = np.where(exists & reached, at, _first(others >= best - TIE))
        answers[known == 0] = MISSING

        sure = informed & (1 / total >= self._min_confidence * (1 - TIE))
        if scored.novelty is not None:
            sure &= ~(scored.novelty > self._max_novelty)
        statuses = np.where(sure, STATUSES.index("ok"), STATUSES.index("inconclusive"))
        statuses[known < 2] = STATUSES.index("untrained")
        return Verdicts(probabilities, answers, statuses, scores)

    def decide_one(self, row: RowScores, classes: list[str]) -> tuple[list[float], int, Status]:
        """`decide` for one row of a model that has a class, without the overhead of a batch."""
        found = _normalise(row.total) if row.given else None
        probabilities, answer, top_share = found or _normalise(row.prior) or ([], 0, 0.0)
        if self._positive and self._positive in classes and len(classes) > 1:
            answer = classes.index(self._positive)
            if probabilities[answer] < self._threshold * (1 - TIE):
                answer = _best_other(row.total if found else row.prior, answer)
        if len(classes) < 2:
            return probabilities, answer, "untrained"
        sure = found and top_share >= self._min_confidence * (1 - TIE)
        familiar = row.novelty is None or row.novelty <= self._max_novelty
        return probabilities, answer, "ok" if sure and familiar else "inconclusive"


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


def _best_other(scores: Any, excluded: int) -> int:
    others = list(scores)
    others[excluded] = -math.inf
    top = max(others)
    return next(at for at, score in enumerate(others) if score >= top - TIE)


def _first(mask: Mask) -> Ints:
    """The first true class of each row."""
    if len(mask) > 8:  # argmax is slow along a short axis
        first: Ints = mask.argmax(axis=0)
        return first
    first = np.zeros(mask.shape[1], np.intp)
    for position in reversed(range(len(mask))):
        first[mask[position]] = position
    return first
