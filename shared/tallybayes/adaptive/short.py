"""Short memories: naive Bayes over the tail, where a row's weight halves every so many rows."""

import numpy as np

from tallybayes.adaptive.periods import runs
from tallybayes.adaptive.rows import Index, Rows, buckets
from tallybayes.adaptive.tail import History
from tallybayes.columns import MISSING, Coded, Floats, Ints
from tallybayes.timeline import Timeline, sum_before

HALF_LIVES = (200, 20)
_REACH = 6  # half-lives, after which a row is left out
_PERIOD = 256  # in which no weight grows so large that sums lose their precision
_PSEUDO_COUNT = 0.3
_LAST_REACH = 32
_LAST_PSEUDO_COUNT = 0.1


def short_memories(history: History, rows: Rows, places: Ints) -> Floats:
    """Scores by member, class and row: one member for each half-life, then the last labels."""
    scores = np.empty((len(HALF_LIVES) + 1, len(history.classes.names), len(rows)))
    for run, period in runs(places, _PERIOD, 2 * _PERIOD):
        now = int(places[run.start])
        past = history.rows(period.start - _REACH * max(HALF_LIVES), now)
        timeline = Timeline(history.classes.names, rows.labels[run])
        items, since = _Items(rows[run], past), now - period.start
        for member, half_life in enumerate(HALF_LIVES):
            memory = _Memory(past.labels, since + _REACH * half_life, half_life, timeline)
            scores[member, :, run] = _naive_bayes(memory, items)
        latest = _Memory(past.labels, since + _LAST_REACH, 1, timeline)
        scores[-1, :, run] = np.log(latest.by_class() + _LAST_PSEUDO_COUNT)
    return scores


class _Items:
    """The items of some rows, and where in the past each was met."""

    def __init__(self, rows: Rows, past: Rows) -> None:
        held = rows.items != 0
        self.owners = np.nonzero(held)[0]
        wanted, codes = np.unique(buckets(rows.items[held]), return_inverse=True)
        self.distinct, self.column = len(wanted), Coded[str]([], codes)
        self.past_owners, self.past_codes = Index(wanted).find(past.items)
        self.sizes: Floats = held @ np.ones(held.shape[1])
        self.past_sizes: Floats = (past.items != 0) @ np.ones(past.items.shape[1])

    def sum_by_row(self, by_item: Floats) -> Floats:
        sums, filled = np.zeros((len(by_item), len(self.sizes))), np.flatnonzero(self.sizes)
        if len(filled):
            sums[:, filled] = np.add.reduceat(by_item, self.owners.searchsorted(filled), axis=1)
        return sums


class _Memory:
    """Decayed counts as each row meets them.

    Rather than shrink the old rows at each step, it lets the new ones grow, and divides.
    """

    def __init__(self, labels: Ints, reach: int, half_life: float, timeline: Timeline) -> None:
        self._first = max(len(labels) - reach, 0)
        labels = labels[self._first :]
        self._labels, self._timeline = np.maximum(labels, 0), timeline
        self._weights = np.exp2(np.arange(-len(labels), 0) / half_life) * (labels != MISSING)
        self._growth = np.exp2(sum_before(timeline.learned) / half_life)

    def by_class(self, items: _Items | None = None) -> Floats:
        """Rows, or their items if those are given."""
        old, new = self._weights, self._growth
        if items:
            old, new = old * items.past_sizes[self._first :], new * items.sizes
        stored = np.bincount(self._labels, old, len(self._timeline.classes)).astype(float)
        return self._timeline.running(stored, new) / self._growth

    def by_item(self, items: _Items) -> Floats:
        classes, width = len(self._timeline.classes), items.distinct + 1
        reached = slice(items.past_owners.searchsorted(self._first), None)
        owners = items.past_owners[reached] - self._first
        cells = (self._labels * width).take(owners) + items.past_codes[reached]
        stored = np.bincount(cells, self._weights.take(owners), classes * width).astype(float)
        growth = self._growth.take(items.owners)
        counts = self._timeline.running_by_value(
            stored.reshape(classes, width), items.column, items.owners, growth
        )
        counts /= growth
        return counts


def _naive_bayes(memory: _Memory, items: _Items) -> Floats:
    """Each count is set against what it would be if the item said nothing of the class."""
    counts, sizes = memory.by_item(items), memory.by_class(items)
    expected = (sizes / np.maximum(sizes.sum(axis=0), 1e-300)).take(items.owners, axis=1)
    expected *= counts.sum(axis=0)
    expected += _PSEUDO_COUNT
    counts += _PSEUDO_COUNT
    counts /= expected
    scores: Floats = np.log(memory.by_class() + _PSEUDO_COUNT) + items.sum_by_row(np.log(counts))
    return scores
