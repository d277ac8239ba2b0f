"""Short memories: naive Bayes over the recent rows, whose weights halve every so many rows."""

import numpy as np

from tallybayes.adaptive.recent_rows import Index, Items, PastRows, Rows, buckets, runs
from tallybayes.counts.running import Timeline, sum_before
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints

_FADING_NAMES = ("half_life_200", "half_life_20", "last_labels")
_HALF_LIVES = np.array([200, 20, 1])  # the last is for the labels alone
_REACH = 1024
_PERIOD = 256  # in which no weight grows so large that sums lose their precision
_PSEUDO_COUNT = 0.3
_LAST_PSEUDO_COUNT = 0.1
_REMEMBERED_TERMS = 10_000  # items times classes

# By half-life, the weights of the past rows, newest last. The floor avoids slow subnormals.
_DECAY = np.exp2(np.maximum(np.arange(-_REACH - _PERIOD, 0) / _HALF_LIVES[:, None], -100))


class ShortMemoriesAtRest:
    """For single rows, while the recent rows stay as they are: each item's terms are kept."""

    def __init__(self, past_rows: PastRows) -> None:
        self.past_rows = past_rows
        self._terms: dict[int, Floats] = {}
        self._prior: Floats | None = None

    def score(self, row: Rows) -> dict[str, Floats]:
        items = row.items[0].tolist()
        if len(self._terms) * len(self.past_rows.classes) > _REMEMBERED_TERMS:
            self._terms = {}
        if (new := [item for item in items if item not in self._terms]) or self._prior is None:
            alone = self._score([0, *new]).transpose(2, 0, 1)  # zero is no item
            self._prior = alone[0].copy()
            self._terms.update(zip(new, alone[1:] - self._prior, strict=True))
        scores = sum(map(self._terms.__getitem__, items), self._prior)
        return dict(zip(_FADING_NAMES, scores[:, :, None], strict=True))

    def _score(self, items: list[int]) -> Floats:
        """For each item, a row that holds it alone."""
        size = len(items)
        rows = Rows(np.empty((size, 0)), np.array(items, np.int32)[:, None], np.full(size, MISSING))
        sequences = np.full(size, self.past_rows.next_sequence)
        return np.stack([*short_memories(self.past_rows, rows, sequences).values()])


def short_memories(past_rows: PastRows, rows: Rows, sequences: Ints) -> dict[str, Floats]:
    """Scores by expert, class and row."""
    scores = np.empty((len(_HALF_LIVES), len(past_rows.classes.names), len(rows)))
    for run, period in runs(sequences, _PERIOD, 2 * _PERIOD):
        past = past_rows.rows(period.start - _REACH, int(sequences[run.start]))
        scores[:, :, run] = _FadingCounts(past, rows[run], past_rows.classes.names).score()
    return dict(zip(_FADING_NAMES, scores, strict=True))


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
        cells, column = (
            (self._labels * width).take(rows) + codes,
            DictionaryColumn[str]([], index.of(items)),
        )
        counts = np.empty((len(_HALF_LIVES) - 1, self._classes, len(items)))
        for into, weights, growth in zip(counts, self._weights, self._growth, strict=False):
            stored = np.bincount(cells, weights.take(rows), self._classes * width).astype(float)
            grown = growth.take(owners)
            running = self._timeline.running_by_value(
                stored.reshape(-1, width), column, owners, grown
            )
            np.divide(running, grown, out=into)
        return counts
