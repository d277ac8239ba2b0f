"""Votes of the nearest rows, which find the boundaries that are neither straight nor additive.

A vote fades to nothing at the edge of the neighbourhood, so rounding cannot swing an answer.
"""

import math
from typing import NamedTuple

import numpy as np

from tallybayes.adaptive.periods import runs
from tallybayes.data.columns import MISSING, Floats, Ints

REACH = 2048
_VOTE_PERIOD = 64
_NEAREST = 26
_HALF_LIFE = 200  # of a fading vote
_RECENT_VOTERS = 256
_RECENT_NEAREST = 6
_RECENT_AGE = 50  # at which a recent row counts as twice as far
_SLACK = 1e-5  # on every distance and on the edge, so that rows which tie there all vote
_FAR = 1e30  # the distance of a row that is forgotten, or not yet learned
_LEAST_RELEVANCE = 0.1  # a feature that says nothing alone may say much with another
_DOUBT = 0.05  # of a vote, shared among the classes met

# Tables by a row's position in its period, and that of a recent row.
_AGES = np.arange(_VOTE_PERIOD)[:, None] - np.arange(-_RECENT_VOTERS, _VOTE_PERIOD)
_STRETCH = 1 + abs(_AGES) / _RECENT_AGE
_UNLEARNED = _AGES[:, _RECENT_VOTERS:] <= 0


class Neighbours:
    """The rows from number `first` on, in a metric that stresses the relevant dimensions."""

    def __init__(self, first: int, stop: int, relevance: Floats, met: int) -> None:
        self._first = first
        self._doubt = _DOUBT / max(met, 2)
        self._stress = _LEAST_RELEVANCE + relevance / (relevance.max(initial=0) + 1e-6)
        # One product with (point, its norm, 1) gives the squared distances.
        self._terms = np.ones((len(relevance) + 2, stop - first))
        self._labels = np.zeros(stop - first, np.intp)

    def set(self, rows: slice, points: Floats, labels: Ints) -> None:
        norms = points**2 @ self._stress
        self._terms[:-2, rows] = (-2 * self._stress * points).T
        self._terms[-1, rows] = np.where(labels == MISSING, _FAR, norms)
        self._labels[rows] = np.maximum(labels, 0)

    def score(self, points: Floats, sequences: Ints, classes: int) -> Floats:
        """By expert, class and point: plain votes, votes that fade with age, and recent rows'."""
        norms = points**2 @ self._stress + _SLACK
        points = np.column_stack([points, norms, np.ones(len(norms))])
        votes = np.empty((3, classes, len(points)))
        room = np.empty(
            min(len(points), _VOTE_PERIOD) * (REACH + _VOTE_PERIOD)
        )  # fresh memory is slow
        for run, period in runs(sequences, _VOTE_PERIOD, _VOTE_PERIOD):
            reach = slice(max(period.start - REACH, 0) - self._first, period.stop - self._first)
            labels, ahead = self._labels[reach], sequences[run] - period.start
            distances = room[: len(ahead) * len(labels)].reshape(len(ahead), -1)
            np.matmul(points[run], self._terms[:, reach], out=distances)
            distances[:, -len(period) :][_UNLEARNED[ahead, : len(period)]] = _FAR
            votes[:, :, run] = _poll(distances, labels, ahead, period, classes)
        scores: Floats = np.log(votes / (votes.sum(axis=1, keepdims=True) + 1e-30) + self._doubt)
        return scores


class _Voters(NamedTuple):
    owners: Ints  # the point that each votes on
    columns: Ints
    weights: Floats


def _poll(
    distances: Floats, labels: Ints, ahead: Ints, period: range, classes: int
) -> list[Floats]:
    def count(voters: _Voters, labels: Ints, fading: Floats | float = 1.0) -> Floats:
        cells = labels.take(voters.columns) * len(ahead) + voters.owners
        votes = np.bincount(cells, voters.weights * fading, classes * len(ahead))
        return votes.reshape(classes, -1).astype(float)

    most = max(math.isqrt(2 * period.start), 1)
    near = _nearest(distances, min(most, _NEAREST))
    fading = np.exp2((near.columns - len(labels)) / _HALF_LIFE)

    stop = _RECENT_VOTERS + len(period)
    latest = min(stop, len(labels))
    stretched = distances[:, -latest:] * _STRETCH[ahead, stop - latest : stop]
    recent = _nearest(stretched, min(most, _RECENT_NEAREST))
    return [count(near, labels), count(near, labels, fading), count(recent, labels[-latest:])]


def _nearest(distances: Floats, at_least: int) -> _Voters:
    rows, width = distances.shape
    # Ranking only the nearest of each lane is several times faster, and lets in a few more.
    lanes = (
        distances if width % _VOTE_PERIOD else distances.reshape(rows, -1, _VOTE_PERIOD).min(axis=1)
    )
    edges = np.partition(lanes, at_least, axis=1)[:, at_least].clip(0, _FAR / 2) + _SLACK
    within = np.flatnonzero(distances < edges[:, None])
    owners, columns = np.divmod(within, width)
    return _Voters(owners, columns, np.square(1 - distances.take(within) / edges.take(owners)))
