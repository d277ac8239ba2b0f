"""The experts that see rows as points: two linear discriminants, and three votes of neighbours.

They are refitted once a period. A fit is checked against the hashes of the rows that it was made
from, so it need not be told of a commit, a correction or a batch that was refused.
"""

import math
from typing import NamedTuple

import numpy as np

from tallybayes.adaptive.recent_rows import (
    PERIOD,
    WINDOW,
    Index,
    PastRows,
    RowEncoder,
    Rows,
    feature_indexes,
    runs,
)
from tallybayes.data.columns import MISSING, Floats, Ints

_INDICATORS = 128
_PRESENT = 1.5  # two categories then lie about as far apart as a number's low and high values
_CLIP = 6.0  # standard deviations
_OUTLIER = 10.0


class Space:
    """Standardised numbers, and indicators of the commonest categories and tokens.

    It is fitted to some rows. A missing number stands at the mean.
    """

    def __init__(self, rows: Rows, encoder: RowEncoder) -> None:
        numbers = np.where(encoder.live_numbers, rows.numbers, np.nan)
        self._centre, spread = _moments(numbers)
        # Once more without the outliers, of which one alone could flatten a feature.
        wild = abs(numbers - self._centre) > _OUTLIER * spread
        if wild.any():
            centre, narrower = _moments(np.where(wild, np.nan, numbers))
            self._centre = np.where(narrower > 0, centre, self._centre)
            spread = np.where(narrower > 0, narrower, spread)
        self._scale = np.where(spread > 1e-12 * abs(self._centre), 1 / spread, 0)

        items, counts = np.unique(rows.items, return_counts=True)
        usable = (
            (items != 0) & (counts > 1) & encoder.nominal.take(feature_indexes(items), mode="clip")
        )
        commonest = items[usable][np.argsort(-counts[usable], kind="stable")[:_INDICATORS]]
        self._index = Index(commonest) if len(commonest) else None
        self.size = len(spread) + len(commonest)

    def points(self, rows: Rows) -> Floats:
        points, numeric = np.zeros((len(rows), self.size)), len(self._scale)
        standard = ((rows.numbers - self._centre) * self._scale).clip(-_CLIP, _CLIP)
        np.copyto(points[:, :numeric], standard, where=~np.isnan(standard))
        if self._index:
            owners, codes = self._index.find(rows.items)
            points[owners, numeric + codes] = _PRESENT
        return points


def _moments(numbers: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and standard deviation, without its NaNs."""
    present = ~np.isnan(numbers)
    n = np.maximum(present.sum(axis=0), 1)
    mean = np.where(present, numbers, 0).sum(axis=0) / n
    gaps = np.where(present, numbers - mean, 0)
    return mean, np.sqrt((gaps * gaps).sum(axis=0) / n)


_RIDGE = 1.0  # imagined rows for each dimension, in which the features are independent
_FLOOR = 0.01  # added to every variance, however many rows there are
_CLASS_PSEUDO_COUNT = 0.5


class Discriminant:
    """Normal classes that share one covariance, so correlated features are weighed together."""

    def __init__(
        self, points: Floats, labels: Ints, classes: int, half_life: float = math.inf
    ) -> None:
        weights = np.exp2(np.arange(-len(labels), 0) / half_life) * (labels != MISSING)
        labels, size = np.maximum(labels, 0), points.shape[1]
        counts, total = np.bincount(labels, weights, classes), weights.sum() + 1e-9
        sums = _sums(points, labels, weights, classes)
        self._centre = sums.sum(axis=0) / total

        gaps = points - (sums / np.maximum(counts, 1e-300)[:, None]).take(labels, axis=0)
        gaps *= np.sqrt(weights)[:, None]
        scatter = gaps.T @ gaps
        means = (sums - counts[:, None] * self._centre) / (counts[:, None] + _CLASS_PSEUDO_COUNT)
        between = counts @ means**2
        # By dimension, the share of its variance that lies between the classes.
        self.relevance: Floats = between / (between + scatter.diagonal() + 1e-6)

        scatter.flat[:: size + 1] += _RIDGE * size + _FLOOR * total
        self._slopes = np.linalg.solve(scatter / (total + _RIDGE * size), means.T).T
        self._offsets = (
            np.log(counts + _CLASS_PSEUDO_COUNT) - (self._slopes * means).sum(axis=1) / 2
        )

    def score(self, points: Floats) -> Floats:
        """By class and point."""
        scores: Floats = self._slopes @ (points - self._centre).T + self._offsets[:, None]
        return scores


def _sums(points: Floats, labels: Ints, weights: Floats, classes: int) -> Floats:
    """Weighted sums by class, a few classes at a time so that memory stays bounded."""
    groups = (np.arange(first, min(first + 64, classes)) for first in range(0, classes, 64))
    return np.vstack([((labels == group[:, None]) * weights) @ points for group in groups])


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
    """The rows from number `first` on, in a metric that stresses the relevant dimensions.

    A vote fades to nothing at the edge of the neighbourhood, so rounding cannot swing an answer.
    """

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


_NAMES = ("linear", "recent_linear", "neighbours", "fading_neighbours", "recent_neighbours")
_RECENT_PERIOD = 64
_RECENT_HALF_LIFE = 100
_RECENT_REACH = 512


class Geometry:
    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._fit: _Fit | None = None

    @property
    def nbytes(self) -> int:
        return self._fit.nbytes if self._fit else 0

    def score(self, past: PastRows, rows: Rows, sequences: Ints) -> dict[str, Floats]:
        """By expert, class and row."""
        scores = np.empty((len(_NAMES), len(past.classes.names), len(rows)))
        for run, period in runs(sequences, PERIOD, 2 * PERIOD):
            hashes = past.hashes(period.start - WINDOW, period.start).tobytes()
            basis = period, past.classes.names, hashes
            if self._fit is None or self._fit.basis != basis:
                self._fit = _Fit(past, period, self._encoder, basis)
            self._fit.follow(past, int(sequences[run.stop - 1]))
            self._fit.score(rows[run], sequences[run], scores[:, :, run])
        return dict(zip(_NAMES, scores, strict=True))


class _Fit:
    """What is fitted at the start of a period, and the points of the rows around it."""

    def __init__(self, past: PastRows, period: range, encoder: RowEncoder, basis: object) -> None:
        self.basis = basis
        self._classes = len(past.classes.names)
        window = past.rows(period.start - WINDOW, period.start)
        self._space = Space(window[-REACH:], encoder)
        self._linear = Discriminant(self._space.points(window), window.labels, self._classes)

        self._first = max(period.start - REACH, 0)
        self._points = np.zeros((period.stop - self._first, self._space.size))
        self._labels = np.full(len(self._points), MISSING)
        self._hashes = np.full(len(self._points), -1)  # no hash is -1
        met = np.count_nonzero(np.bincount(window.labels + 1)[1:])
        self._neighbours = Neighbours(self._first, period.stop, self._linear.relevance, int(met))
        self.nbytes = 2 * self._points.nbytes + 2**18  # the neighbours' copy, and an `Index`
        self._recent: tuple[int, Discriminant] | None = None

    def follow(self, past: PastRows, stop: int) -> None:
        """Bring the points up to that sequence number."""
        hashes = past.hashes(self._first, stop)
        stale = np.flatnonzero(hashes != self._hashes[: len(hashes)])
        if not len(stale):
            return
        span = slice(int(stale[0]), len(hashes))
        rows = past.rows(self._first + span.start, stop)
        self._points[span], self._labels[span] = self._space.points(rows), rows.labels
        self._hashes[span] = hashes[span]
        self._neighbours.set(span, self._points[span], rows.labels)
        if self._recent and self._recent[0] > span.start:
            self._recent = None

    def score(self, rows: Rows, sequences: Ints, into: Floats) -> None:
        points = self._space.points(rows)
        into[0] = self._linear.score(points)
        for run, period in runs(sequences, _RECENT_PERIOD):
            into[1, :, run] = self._recent_linear(period.start - self._first).score(points[run])
        into[2:] = self._neighbours.score(points, sequences, self._classes)

    def _recent_linear(self, stop: int) -> Discriminant:
        if self._recent is None or self._recent[0] != stop:
            span = slice(max(stop - _RECENT_REACH, 0), stop)
            points, labels = self._points[span], self._labels[span]
            self._recent = stop, Discriminant(points, labels, self._classes, _RECENT_HALF_LIFE)
        return self._recent[1]
