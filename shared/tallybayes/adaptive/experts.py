"""The experts that learn from the recent rows: short memories, discriminants and neighbours.

A short memory is naive Bayes with weights that halve every so many rows. The others see rows as
points, and are refitted once a period. A fit is checked against the hashes of the rows that it was
made from, so it need not be told of a commit, a correction or a batch that was refused.
"""

import math

import numpy as np

from tallybayes.adaptive import recent_rows
from tallybayes.adaptive.recent_rows import Index, PastRows, RowEncoder, Rows, buckets, runs
from tallybayes.counts.running import Timeline, sum_before
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints
from tallybayes.learning.state import ClassCodes

_HALF_LIVES = np.array([200, 20, 1])  # the last is for the labels alone
_REACH = 1024
_PERIOD = 256  # in which no weight grows so large that sums lose their precision
_PSEUDO_COUNTS = 0.3, 0.3, 0.1
_CACHED_TERMS = 10_000  # items times classes

# By half-life, the weights of the past rows, newest last. The floor avoids slow subnormals.
_DECAY = np.exp2(np.maximum(np.arange(-_REACH - _PERIOD, 0) / _HALF_LIVES[:, None], -100))


class RecentExperts:
    """Three short memories, two discriminants and three votes of neighbours, in that order."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._fit: _Fit | None = None
        # For single rows, the scores of each item alone. New rows must reset `cached_for`.
        self._alone: dict[int, Floats] = {}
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
        if classes is not self.cached_for or len(self._alone) * len(classes) > _CACHED_TERMS:
            self._alone, self.cached_for = {}, classes
        # Zero is no item, so it gives the prior, which the scores of every item include.
        if new := [item for item in [0, *items] if item not in self._alone]:
            alone = np.array(new, np.int32)[:, None]
            rows = Rows(np.empty((len(new), 0)), alone, np.full(len(new), MISSING))
            scores = _short_memories(past, rows, past.sequences.repeat(len(new)))
            self._alone.update(zip(new, scores.transpose(2, 0, 1), strict=True))
        return sum(map(self._alone.__getitem__, items), (1 - len(items)) * self._alone[0])


def _short_memories(past: PastRows, rows: Rows, sequences: Ints) -> Floats:
    """By half-life, class and row."""
    scores = np.empty((len(_HALF_LIVES), len(past.classes), len(rows)))
    for run, period in runs(sequences, _PERIOD, 2 * _PERIOD):
        earlier = past.rows(period.start - _REACH, int(sequences[run.start]))
        scores[:, :, run] = _fading_scores(earlier, rows[run], past.classes.names)
    return scores


def _fading_scores(past: Rows, rows: Rows, classes: list[str]) -> Floats:
    """Rather than shrink the old rows at each step, it lets the new ones grow, and divides."""
    timeline, labels = Timeline(classes, rows.labels), np.maximum(past.labels, 0)
    weights = _DECAY[:, _DECAY.shape[1] - len(past) :] * (past.labels != MISSING)
    growth = np.exp2(sum_before(timeline.learned) / _HALF_LIVES[:, None])

    def totals(memory: int, old: Floats | float, new: Ints | float) -> Floats:
        """By class and row, where the past rows and the batch's each add so much."""
        stored = np.bincount(labels, weights[memory] * old, len(classes)).astype(float)
        running: Floats = timeline.running(stored, growth[memory] * new) / growth[memory]
        return running

    scores: Floats = np.log([totals(at, 1, 1) + n for at, n in enumerate(_PSEUDO_COUNTS)])
    if not len(wanted := np.unique(buckets(rows.items[rows.items != 0]))):
        return scores
    index, width = Index(wanted), len(wanted) + 1
    (owners, codes), (past_owners, past_codes) = index.find(rows.items), index.find(past.items)
    column, cells = DictionaryColumn[str]([], codes), labels.take(past_owners) * width + past_codes
    sizes = np.bincount(owners, minlength=len(rows))
    past_sizes, filled = (past.items != 0) @ np.ones(past.items.shape[1]), sizes.nonzero()[0]
    for memory, pseudo_count in enumerate(_PSEUDO_COUNTS[:-1]):
        stored = np.bincount(cells, weights[memory].take(past_owners), len(classes) * width)
        grown, block = growth[memory].take(owners), stored.astype(float).reshape(-1, width)
        counts = timeline.running_by_value(block, column, owners, grown) / grown
        # Each item's count is set against what it would be if it said nothing of the class.
        shares = totals(memory, past_sizes, sizes)
        shares /= shares.sum(axis=0) + 1e-300
        expected = shares.take(owners, axis=1) * counts.sum(axis=0)
        terms = np.log((counts + pseudo_count) / (expected + pseudo_count))
        scores[memory][:, filled] += np.add.reduceat(terms, owners.searchsorted(filled), axis=1)
    return scores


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
        self._size = len(spread) + len(commonest)

    def points(self, rows: Rows) -> Floats:
        points, numeric = np.zeros((len(rows), self._size)), len(self._scale)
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
        prior = np.log(counts + _CLASS_PSEUDO_COUNT)
        self._offsets = prior - (self._slopes * means).sum(axis=1) / 2

    def score(self, points: Floats) -> Floats:
        """By class and point."""
        scores: Floats = self._slopes @ (points - self._centre).T + self._offsets[:, None]
        return scores


_VOTERS = 2048
_SHORT_PERIOD = 64  # of the votes, and of the recent discriminant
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
_AGES = np.arange(_SHORT_PERIOD)[:, None] - np.arange(-_RECENT_VOTERS, _SHORT_PERIOD)
_STRETCH = 1 + abs(_AGES) / _RECENT_AGE
_UNLEARNED = _AGES[:, _RECENT_VOTERS:] <= 0


class Neighbours:
    """The rows from number `first` on, in a metric that stresses the relevant dimensions.

    A vote fades to nothing at the edge of the neighbourhood, so rounding cannot swing an answer.
    """

    def __init__(self, first: int, stop: int, relevance: Floats, met: int) -> None:
        self.first = first
        self.points = np.zeros((stop - first, len(relevance)))
        self.labels = np.full(stop - first, MISSING)
        self._doubt = _DOUBT / max(met, 2)
        self._stress = _LEAST_RELEVANCE + relevance / (relevance.max(initial=0) + 1e-6)
        # One product with (point, its norm, 1) gives the squared distances.
        self._terms = np.ones((len(relevance) + 2, stop - first))

    def set(self, rows: slice, points: Floats, labels: Ints) -> None:
        self.points[rows], self.labels[rows] = points, labels
        self._terms[:-2, rows] = (-2 * self._stress * points).T
        self._terms[-1, rows] = np.where(labels == MISSING, _FAR, points**2 @ self._stress)

    def score(self, points: Floats, sequences: Ints, period: range, classes: int) -> Floats:
        """By expert, class and point: plain votes, votes that fade with age, and recent rows'."""
        reach = slice(max(period.start - _VOTERS, 0) - self.first, period.stop - self.first)
        labels, ahead = self.labels[reach], sequences - period.start
        norms = points**2 @ self._stress + _SLACK
        distances = np.column_stack([points, norms, np.ones(len(norms))]) @ self._terms[:, reach]
        distances[:, -len(period) :][_UNLEARNED[ahead, : len(period)]] = _FAR

        most = max(math.isqrt(2 * period.start), 1)
        cells, weights, columns = _nearest(distances, labels, min(most, _NEAREST))
        faded = weights * np.exp2((columns - len(labels)) / _HALF_LIFE)
        stop = _RECENT_VOTERS + len(period)
        latest = min(stop, len(labels))
        stretched = distances[:, -latest:] * _STRETCH[ahead, stop - latest : stop]
        recent = _nearest(stretched, labels[-latest:], min(most, _RECENT_NEAREST))[:2]

        ballots = (cells, weights), (cells, faded), recent
        votes = np.array([np.bincount(*ballot, classes * len(points)) for ballot in ballots])
        votes = votes.reshape(len(ballots), classes, -1)
        scores: Floats = np.log(votes / (votes.sum(axis=1, keepdims=True) + 1e-30) + self._doubt)
        return scores


def _nearest(distances: Floats, labels: Ints, at_least: int) -> tuple[Ints, Floats, Ints]:
    """For each voter: its cell among those by class and point, its weight, and its column."""
    rows, width = distances.shape
    # Ranking only the nearest of each lane is several times faster, and lets in a few more.
    lanes = distances
    if not width % _SHORT_PERIOD:
        lanes = distances.reshape(rows, -1, _SHORT_PERIOD).min(axis=1)
    edges = np.partition(lanes, at_least, axis=1)[:, at_least].clip(0, _FAR / 2) + _SLACK
    within = np.flatnonzero(distances < edges[:, None])
    owners, columns = np.divmod(within, width)
    weights = np.square(1 - distances.take(within) / edges.take(owners))
    return labels.take(columns) * rows + owners, weights, columns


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

        first, met = max(period.start - _VOTERS, 0), len({*window.labels.tolist()} - {MISSING})
        self._voters = Neighbours(first, period.stop, self._linear.relevance, met)
        self._hashes = np.full(period.stop - first, -1)  # of the voters; no hash is -1
        self._recent: tuple[int, Discriminant] | None = None
        self.nbytes = 2 * self._voters.points.nbytes + 2**18  # with their terms, and an `Index`

    def follow(self, past: PastRows, stop: int) -> None:
        """Bring the points up to that sequence number."""
        hashes = past.hashes(self._voters.first, stop)
        if len(stale := np.flatnonzero(hashes != self._hashes[: len(hashes)])):
            span = slice(int(stale[0]), len(hashes))
            rows = past.rows(self._voters.first + span.start, stop)
            self._voters.set(span, self._space.points(rows), rows.labels)
            self._hashes[span] = hashes[span]
            if self._recent and self._recent[0] > span.start:
                self._recent = None

    def score(self, rows: Rows, sequences: Ints, into: Floats) -> None:
        points, voters = self._space.points(rows), self._voters
        into[0] = self._linear.score(points)
        for run, period in runs(sequences, _SHORT_PERIOD, _SHORT_PERIOD):
            into[1, :, run] = self._recent_linear(period.start - voters.first).score(points[run])
            into[2:, :, run] = voters.score(points[run], sequences[run], period, self._classes)

    def _recent_linear(self, stop: int) -> Discriminant:
        if self._recent is None or self._recent[0] != stop:
            span = slice(max(stop - _RECENT_REACH, 0), stop)
            points, labels = self._voters.points[span], self._voters.labels[span]
            self._recent = stop, Discriminant(points, labels, self._classes, _RECENT_HALF_LIFE)
        return self._recent[1]
