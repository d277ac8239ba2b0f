"""Votes of the nearest rows, which find the boundaries that are neither straight nor additive.

A vote fades to nothing at the first row left out, so rounding cannot change who wins a tie.
"""

import math

import numpy as np

from tallybayes.columns import MISSING, Floats, Ints

REACH = 2048
_NEAREST = 32
_RECENT_REACH = 256
_RECENT_NEAREST = 8
_RECENT_AGE = 50  # at which a row counts as twice as far
_TIE = 1e-6  # per row of age: of rows equally near, the newer is nearer
_FAR = 1e30
_LEAST_RELEVANCE = 0.1  # a feature that says nothing alone may say much with another
_DOUBT = 0.05  # votes shared among all the classes


class Neighbours:
    """The rows from place `first` on, in a metric that stresses the relevant dimensions."""

    def __init__(self, first: int, stop: int, relevance: Floats) -> None:
        self._first = first
        self._stress = _LEAST_RELEVANCE + relevance / (relevance.max(initial=0) + 1e-6)
        # One product with (point, 1) gives the squared distance, less the point's own norm.
        self._terms = np.zeros((stop - first, len(relevance) + 1))
        self._labels = np.zeros(stop - first, np.intp)

    def set(self, rows: slice, points: Floats, labels: Ints) -> None:
        ages = -np.arange(rows.start, rows.stop)
        norms = points**2 @ self._stress + _TIE * ages
        self._terms[rows, :-1] = -2 * self._stress * points
        self._terms[rows, -1] = np.where(labels == MISSING, _FAR, norms)
        self._labels[rows] = np.maximum(labels, 0)

    def score(self, points: Floats, places: Ints, period: range, classes: int) -> list[Floats]:
        """Scores by class and point: from all the rows in reach, and from the latest."""
        start, stop = period.start - self._first, period.stop - self._first
        reach, now = slice(max(start - REACH, 0), stop), places - self._first
        partial = np.hstack([points, np.ones((len(points), 1))]) @ self._terms[reach].T
        own = (points**2 @ self._stress + _TIE * now)[:, None]
        ages = now[:, None] - np.arange(max(start - _RECENT_REACH, 0), stop)
        np.copyto(partial[:, -len(period) :], _FAR, where=ages[:, -len(period) :] <= 0)
        recent = (partial[:, -ages.shape[1] :] + own) * (1 + abs(ages) / _RECENT_AGE)

        labels, most = self._labels[reach], max(math.isqrt(2 * period.start), 1)
        return [
            _vote(partial, own, labels, min(most, _NEAREST), classes),
            _vote(recent, 0, labels[-ages.shape[1] :], min(most, _RECENT_NEAREST), classes),
        ]


def _vote(partial: Floats, own: Floats | float, labels: Ints, voters: int, classes: int) -> Floats:
    rows = np.arange(len(partial))[:, None]
    nearest = partial.argpartition(voters, axis=1)[:, : voters + 1]
    distances = (partial[rows, nearest] + own).clip(_TIE / 2, _FAR)
    weights = np.square(1 - distances / distances[:, -1:])
    weights /= weights.sum(axis=1, keepdims=True) + 1e-300
    cells = labels.take(nearest) * len(rows) + rows
    votes = np.bincount(cells.ravel(), weights.ravel(), classes * len(rows))
    scores: Floats = np.log(votes.reshape(classes, -1) + _DOUBT / classes)
    return scores
