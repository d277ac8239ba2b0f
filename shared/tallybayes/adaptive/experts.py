"""The experts that learn from the recent rows: short memories, discriminants and neighbours.

A short memory is naive Bayes with weights that halve every so many rows. The others see rows as
points, and are refitted once a period. A fit is checked against the hashes of the rows that it was
made from, so it need not be told of a commit, a correction or a batch that was refused.
"""

import math
from collections.abc import Iterator

import numpy as np

from tallybayes.adaptive import recent_rows
from tallybayes.adaptive.recent_rows import Index, Items, PastRows, RowEncoder, Rows, buckets, runs
from tallybayes.counts.running import Timeline, sum_before
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints
from tallybayes.learning.state import ClassCodes

_HALF_LIVES = np.array([200, 20, 1])  # the last is for the labels alone
_REACH = 1024
_PERIOD = 256  # in which no weight grows so large that sums lose their precision
_PSEUDO_COUNT = 0.3
_LAST_PSEUDO_COUNT = 0.1
_CACHED_TERMS = 10_000  # items times classes

# By half-life, the weights of the past rows, newest last. The floor avoids slow subnormals.
_DECAY = np.exp2(np.maximum(np.arange(-_REACH - _PERIOD, 0) / _HALF_LIVES[:, None], -100))


class RecentExperts:
    """Three short memories, two discriminants and three votes of neighbours, in that order."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._fit: _Fit | None = None
        # For single rows, each item's terms are cached. New rows must reset `cached_for`.
        self._terms: dict[int, Floats] = {}
        self.cached_for: ClassCodes | None = None

    @property
    def nbytes(self) -> int:
        return self._fit.nbytes if self._fit else 0

    def score(self, past: PastRows, rows: Rows, into: Floats) -> None:
        """Write the scores by expert, class and row."""
        sequences, short = past.sequences, len(_HALF_LIVES)
        if past.cells or len(rows) > 1:
            into[:short] = _short_memories(past, rows, sequences)
        else:
            into[:short, :, 0] = self._short_memories_of_one(past, rows.items[0].tolist())
        for run, period in runs(sequences, recent_rows.PERIOD, 2 * recent_rows.PERIOD):
            hashes = past.hashes(period.start - recent_rows.WINDOW, period.start).tobytes()
            basis = period, past.classes.names, hashes
            if self._fit is None or self._fit.basis != basis:
                self._fit = _Fit(past, period, self._encoder, basis)
            self._fit.follow(past, int(sequences[run.stop - 1]))
            self._fit.score(rows[run], sequences[run], into[short:, :, run])

    def _short_memories_of_one(self, past: PastRows, items: list[int]) -> Floats:
        classes = past.classes
        if classes is not self.cached_for or len(self._terms) * len(classes) > _CACHED_TERMS:
            self._terms, self.cached_for = {}, classes
        if new := [item for item in [0, *items] if item not in self._terms]:
            # Each is scored in a row that holds it alone. Zero is no item, so it gives the prior.
            alone = np.array([0, *new], np.int32)[:, None]
            rows = Rows(np.empty((len(alone), 0)), alone, np.full(len(alone), MISSING))
            sequences = past.sequences.repeat(len(rows))
            scores = _short_memories(past, rows, sequences).transpose(2, 0, 1)
            self._prior = scores[0].copy()
            self._terms.update(zip(new, scores[1:] - self._prior, strict=True))
        total: Floats = sum(map(self._terms.__getitem__, items), self._prior)
        return total


def _short_memories(past: PastRows, rows: Rows, sequences: Ints) -> Floats:
    scores = np.empty((len(_HALF_LIVES), len(past.classes), len(rows)))
    for run, period in runs(sequences, _PERIOD, 2 * _PERIOD):
        earlier = past.rows(period.start - _REACH, int(sequences[run.start]))
        scores[:, :, run] = _FadingCounts(earlier, rows[run], past.classes.names).score()
    return scores


class _FadingCounts:
    """Decayed counts as each row meets them, by half-life and class.

    Rather than shrink the old rows at each step, it lets the new ones grow, and divides.
    """

    def __init__(self, past: Rows, rows: Rows, classes: list[str]) -> None:
        self._past, self._rows, self._classes = past, rows, len(classes)
        self._timeline = Timeline(classes, rows.labels)
        self._growth = np.exp2(sum_before(self._timeline.learned) / _HALF_LIVES[:, None])
        self._labels = np.maximum(past.labels, 0)
        self._weights = _DECAY[:, _DECAY.shape[1] - len(past) :] * (past.labels != MISSING)

    def score(self) -> Floats:
        totals = self._by_class(1.0, 1.0)
        totals[:-1] += _PSEUDO_COUNT
        totals[-1] += _LAST_PSEUDO_COUNT
        scores = np.log(totals)
        present = self._rows.items != 0
        owners = present.nonzero()[0]
        if len(owners):
            sizes = present.sum(axis=1)
            filled = sizes.nonzero()[0]
            terms = self._terms(self._rows.items[present], owners, sizes)
            scores[:-1, :, filled] += np.add.reduceat(terms, owners.searchsorted(filled), axis=2)
        return scores

    def _terms(self, items: Items, owners: Ints, sizes: Ints) -> Floats:
        """Each item's count, set against what it would be if it said nothing of the class."""
        past_sizes = (self._past.items != 0) @ np.ones(self._past.items.shape[1])
        shares = self._by_class(past_sizes, sizes)[:-1]
        shares /= shares.sum(axis=1, keepdims=True) + 1e-300
        counts, expected = self._by_item(items, owners), shares.take(owners, axis=2)
        expected *= counts.sum(axis=1, keepdims=True)
        expected += _PSEUDO_COUNT
        counts += _PSEUDO_COUNT
        counts /= expected
        return np.log(counts, out=counts)

    def _by_class(self, old: Floats | float, new: Ints | float) -> Floats:
        sums = [np.bincount(self._labels, row, self._classes) for row in self._weights * old]
        totals = np.array(sums, float)[:, :, None]
        if not self._timeline.learns:
            return totals.repeat(len(self._rows), axis=2)
        growth = self._growth[:, None]
        added = sum_before(self._timeline.one_hot * (growth * new))
        running: Floats = (totals + added) / growth
        return running

    def _by_item(self, items: Items, owners: Ints) -> Floats:
        wanted = np.unique(buckets(items))
        index, width = Index(wanted), len(wanted) + 1
        rows, codes = index.find(self._past.items)
        cells = (self._labels * width).take(rows) + codes
        column = DictionaryColumn[str]([], index.find(items[:, None])[1])
        counts = np.empty((len(_HALF_LIVES) - 1, self._classes, len(items)))
        for into, weights, growth in zip(counts, self._weights, self._growth, strict=False):
            stored = np.bincount(cells, weights.take(rows), self._classes * width).astype(float)
            grown = growth.take(owners)
            running = self._timeline.running_by_value(
                stored.reshape(-1, width), column, owners, grown
            )
            np.divide(running, grown, out=into)
        return counts


_INDICATORS = 128
_PRESENT = 1.5  # two categories then lie about as far apart as a number's low and high values
_CLIP = 6.0  # standard deviations
_OUTLIER = 10.0


class Space:
    """Standardised numbers, and indicators of the commonest categories and tokens.

    It is fitted to some rows. A missing number stands at the mean.
    """

    def __init__(self, rows: Rows, encoder: RowEncoder) -> None:
        numbers = np.where(encoder.enabled_numbers, rows.numbers, np.nan)
        self._centre, spread = _moments(numbers)
        # Once more without the outliers, of which one alone could flatten a feature.
        wild = abs(numbers - self._centre) > _OUTLIER * spread
        if wild.any():
            centre, narrower = _moments(np.where(wild, np.nan, numbers))
            self._centre = np.where(narrower > 0, centre, self._centre)
            spread = np.where(narrower > 0, narrower, spread)
        self._scale = np.where(spread > 1e-12 * abs(self._centre), 1 / spread, 0)

        items, counts = np.unique(rows.items, return_counts=True)
        usable = (counts > 1) & encoder.are_nominal(items)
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
        # A few classes at a time, so that memory stays bounded.
        groups = np.split(np.arange(classes)[:, None], range(64, classes, 64))
        sums = np.vstack([((labels == group) * weights) @ points for group in groups])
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


_VOTERS = 2048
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
        # One buffer serves every run, because fresh memory is slow.
        room = np.empty(min(len(points), _VOTE_PERIOD) * (_VOTERS + _VOTE_PERIOD))
        for run, period in runs(sequences, _VOTE_PERIOD, _VOTE_PERIOD):
            reach = slice(max(period.start - _VOTERS, 0) - self._first, period.stop - self._first)
            labels, ahead = self._labels[reach], sequences[run] - period.start
            distances = room[: len(ahead) * len(labels)].reshape(len(ahead), -1)
            np.matmul(points[run], self._terms[:, reach], out=distances)
            distances[:, -len(period) :][_UNLEARNED[ahead, : len(period)]] = _FAR
            for expert, (cells, weights) in enumerate(_ballots(distances, labels, ahead, period)):
                counted = np.bincount(cells, weights, classes * len(ahead))
                votes[expert, :, run] = counted.reshape(classes, -1)
        scores: Floats = np.log(votes / (votes.sum(axis=1, keepdims=True) + 1e-30) + self._doubt)
        return scores


def _ballots(
    distances: Floats, labels: Ints, ahead: Ints, period: range
) -> Iterator[tuple[Ints, Floats]]:
    """For each of the three votes: its voters' cells by class and point, and their weights."""
    most = max(math.isqrt(2 * period.start), 1)
    cells, weights, columns = _nearest(distances, labels, min(most, _NEAREST))
    yield cells, weights
    yield cells, weights * np.exp2((columns - len(labels)) / _HALF_LIFE)

    stop = _RECENT_VOTERS + len(period)
    latest = min(stop, len(labels))
    stretched = distances[:, -latest:] * _STRETCH[ahead, stop - latest : stop]
    yield _nearest(stretched, labels[-latest:], min(most, _RECENT_NEAREST))[:2]


def _nearest(distances: Floats, labels: Ints, at_least: int) -> tuple[Ints, Floats, Ints]:
    rows, width = distances.shape
    # Ranking only the nearest of each lane is several times faster, and lets in a few more.
    lanes = distances
    if not width % _VOTE_PERIOD:
        lanes = distances.reshape(rows, -1, _VOTE_PERIOD).min(axis=1)
    edges = np.partition(lanes, at_least, axis=1)[:, at_least].clip(0, _FAR / 2) + _SLACK
    within = np.flatnonzero(distances < edges[:, None])
    owners, columns = np.divmod(within, width)
    weights = np.square(1 - distances.take(within) / edges.take(owners))
    return labels.take(columns) * rows + owners, weights, columns


_RECENT_PERIOD = 64
_RECENT_HALF_LIFE = 100
_RECENT_REACH = 512


class _Fit:
    """What is fitted at the start of a period, and the points of the rows around it."""

    def __init__(self, past: PastRows, period: range, encoder: RowEncoder, basis: object) -> None:
        self.basis = basis
        self._classes = len(past.classes)
        window = past.rows(period.start - recent_rows.WINDOW, period.start)
        self._space = Space(window[-_VOTERS:], encoder)
        self._linear = Discriminant(self._space.points(window), window.labels, self._classes)

        self._first = max(period.start - _VOTERS, 0)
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
