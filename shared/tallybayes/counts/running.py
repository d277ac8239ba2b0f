"""The counts as each row of a batch meets them: exact test-then-train without a loop.

A row sees the stored counts plus those of the rows learned before it. Features write their
formula once, over what a timeline returns, and so serve both training and plain prediction.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallybayes.counts.keys import Keys, firsts, owners, stable_sort
from tallybayes.counts.table import Counts, SparseCounts
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask, ranges

_MET_AT_ONCE = 2**15


class Timeline:
    """`labels` gives the class that each row is learned as, or MISSING if it is only scored.

    Results have a row for each class, and a column for each row of the batch; or one column for
    them all, where nothing changes.
    """

    def __init__(self, classes: list[str], labels: Ints) -> None:
        self.classes = classes
        self.labels = labels
        self.learned: Mask = labels != MISSING
        self.learns = bool(self.learned.any())

    @classmethod
    def fixed(cls, classes: list[str], rows: int) -> "Timeline":
        """The timeline of plain prediction, in which nothing is learned."""
        return cls(classes, np.full(rows, MISSING))

    @cached_property
    def one_hot(self) -> Floats:
        one_hot: Floats = (self.labels == np.arange(len(self.classes))[:, None]).astype(float)
        return one_hot

    def labels_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each time that one of those rows is learned: its position among them, and the class."""
        labels = self.labels.take(rows)
        learned = (labels != MISSING).nonzero()[0]
        return learned, labels if len(learned) == len(labels) else labels.take(learned)

    def of_label(self, by_class: Floats) -> Floats:
        """For each row, the figure of the class that it is learned as."""
        return by_class.take(self.labels)

    @cached_property
    def _whole_one_hot(self) -> Ints:
        """A running sum of integers is several times quicker than one of floats."""
        return self.one_hot.astype(np.intp)

    @cached_property
    def _rows_before(self) -> Floats:
        rows: Floats = self._whole_one_hot.cumsum(axis=1) - self.one_hot
        return rows

    def running(self, stored: Floats, amounts: NDArray[Any] | None = None) -> Floats:
        """Totals by class, where a learned row adds its amount (or one) to its own class."""
        if not self.learns:
            return stored[:, None]
        if amounts is None or (amounts.dtype == bool and amounts.all()):
            return self._rows_before + stored[:, None]
        totals = sum_before(self.one_hot * amounts)
        totals += stored[:, None]
        return totals

    def running_by_value(
        self,
        stored: Floats,
        items: DictionaryColumn[str],
        rows: Ints | None = None,
        amounts: Floats | None = None,
    ) -> Floats:
        """For each item, its value's count by class. An item is a row, unless `rows` says whose."""
        if not self.learns:
            return stored.take(items.codes, axis=1)
        width = stored.shape[1]
        # MISSING wraps round to the top, and NumPy sorts narrow integers in linear time.
        order = np.argsort(items.codes.astype(np.min_scalar_type(width)), kind="stable")
        sizes = np.bincount(items.codes + 1, minlength=width)
        sizes = np.concatenate([sizes[1:], sizes[:1]])
        starts = np.cumsum(sizes) - sizes

        ordered_rows = order if rows is None else rows.take(order)
        added: NDArray[Any] = self._whole_one_hot.take(ordered_rows, axis=1)
        if amounts is not None:
            added = added * amounts.take(order)
        added[:, starts[-1] :] = 0
        before = np.zeros((len(added), len(order) + 1), added.dtype)
        np.cumsum(added, axis=1, out=before[:, 1:])

        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        counts: Floats = (stored - before.take(starts, axis=1)).take(items.codes, axis=1)
        counts += before.take(place, axis=1)
        return counts

    def vocabulary(self, stored: int, unseen_in: Ints) -> Floats | float:
        """How many values are known, given the row of each item that met an unseen value."""
        if not self.learns or not len(unseen_in):
            return float(stored)
        sightings = np.bincount(unseen_in, minlength=len(self.labels)) * self.learned
        return stored + sum_before(sightings)


def sum_before(amounts: NDArray[Any]) -> Floats:
    """The exclusive running sum along the last axis."""
    totals = np.empty(amounts.shape)
    totals[..., :1] = 0
    np.cumsum(amounts[..., :-1], axis=-1, out=totals[..., 1:])
    return totals


class Items(NamedTuple):
    """The tokens of some rows, by key and then by row. An item is one token of one row."""

    keys: Keys  # each once, sorted
    bounds: Ints  # the items of key k run from `bounds[k]` to `bounds[k + 1]`
    tokens: Ints  # by item: its position among the keys
    rows: Ints  # by item
    times: Ints  # by item: how often the row holds the token


class Met(NamedTuple):
    """The counts above zero that some items meet, in no order."""

    rows: Ints  # by item
    times: Ints  # by item
    known: Mask  # by item: it meets any
    items: Ints  # by count
    places: Ints  # by count: its class and row, as a position in a flat array by class and row
    counts: Ints

    @classmethod
    def of(cls, cells: SparseCounts, rows: Ints, times: Ints, width: int = 1) -> "Met":
        """Where nothing is learned. `cells` are those of the items, in `width` rows."""
        known = np.zeros(len(rows), bool)
        known[cells.keys] = True
        places = cells.classes if width == 1 else cells.classes * width + rows.take(cells.keys)
        return cls(rows, times, known, cells.keys, places, cells.counts)

    def by_item(self, amounts: NDArray[Any]) -> Floats:
        """Add up an amount of each count."""
        return np.bincount(self.items, amounts, len(self.rows)).astype(float, copy=False)

    def by_count(self, amounts: Floats) -> Floats:
        """Give each count the amount of its item."""
        return amounts.take(self.items)


class DenseMet(Met):
    """Every count that some items meet, zeros too. `places` and `counts` are by class and item."""

    def by_item(self, amounts: NDArray[Any]) -> Floats:
        sums: Floats = amounts.sum(axis=0)
        return sums

    def by_count(self, amounts: Floats) -> Floats:
        return amounts


class RunningCounts:
    """`Timeline.running_by_value` for tokens, where most counts are zero.

    A count holds for a stretch of its token's items: from the one after the item that raised it, up
    to and including the next item of the same class. A stored count holds from the first item.
    """

    def __init__(self, table: Counts, items: Items, timeline: Timeline) -> None:
        self._items, self._timeline = items, timeline
        self.known = self._follow(table.sparse(items.keys, timeline.classes, timeline.learns))
        self.unseen_in = items.rows.compress(~self.known)  # for `Timeline.vocabulary`

    def _follow(self, stored: SparseCounts) -> Mask:
        """Work out the counts. By item: whether it meets any."""
        items, (learned, labels) = self._items, self._timeline.labels_of(self._items.rows)
        tokens = np.concatenate([stored.keys, items.tokens.take(learned)])
        classes = np.concatenate([stored.classes, labels])
        order, cells = stable_sort(tokens * len(self._timeline.classes) + classes)
        cell_bounds = firsts(cells)
        self._tokens, self._classes = tokens.take(order), classes.take(order)
        self._starts = np.concatenate([items.bounds.take(stored.keys), learned + 1]).take(order)
        amounts = np.concatenate([stored.counts, items.times.take(learned)]).take(order)
        self._counts = amounts.cumsum()
        earlier = (self._counts - amounts).take(cell_bounds[:-1])
        self._counts -= earlier.take(owners(cell_bounds))
        stops, lasts = np.append(self._starts[1:], 0)[: len(order)], cell_bounds[1:] - 1
        stops[lasts] = items.bounds.take(self._tokens.take(lasts) + 1)
        self._lengths = stops - self._starts
        self._is_raised = order >= len(stored.keys)

        known_from = items.bounds[1:].copy()
        np.minimum.at(known_from, self._tokens, self._starts)
        return known_from.take(items.tokens) <= np.arange(len(items.rows))

    def raised(self, past: int = 0) -> tuple[Ints, Ints, Ints]:
        """For each item that takes a count past that: its row, and the count before and after."""
        at = (self._is_raised & (self._counts > past)).nonzero()[0]
        items, after = self._starts.take(at) - 1, self._counts.take(at)
        return self._items.rows.take(items), after - self._items.times.take(items), after

    def __iter__(self) -> Iterator[Met]:
        """Whole tokens at a time, few enough for the work on them to stay in the cache."""
        items, met = self._items, self._lengths.nonzero()[0]
        if not len(met):
            return
        lengths, tokens = self._lengths.take(met), self._tokens.take(met)
        starts, counts = self._starts.take(met), self._counts.take(met)
        offsets, done = self._classes.take(met) * len(self._timeline.labels), lengths.cumsum()
        cuts = tokens.take(done.searchsorted(np.arange(0, done[-1], _MET_AT_ONCE)))
        for start, stop in pairwise(np.unique([*tokens.searchsorted(cuts), len(met)]).tolist()):
            first, end = items.bounds[tokens[start]], items.bounds[tokens[stop - 1] + 1]
            sizes, rows = lengths[start:stop], items.rows[first:end]
            met_by = ranges(starts[start:stop] - first, sizes)
            places = offsets[start:stop].repeat(sizes)
            places += rows.take(met_by)
            times, known = items.times[first:end], self.known[first:end]
            yield Met(rows, times, known, met_by, places, counts[start:stop].repeat(sizes))


class DenseRunningCounts(RunningCounts):
    """The same for a few classes, where one running sum for each is quicker."""

    def _follow(self, stored: SparseCounts) -> Mask:
        items, classes = self._items, np.arange(len(self._timeline.classes))[:, None]
        offsets = np.zeros((len(classes), len(items.keys)), np.intp)
        offsets[stored.classes, stored.keys] = stored.counts
        self._labels = self._timeline.labels.take(items.rows)
        added = (self._labels == classes) * items.times
        self._counts = added.cumsum(axis=1)
        self._counts -= added
        offsets -= self._counts.take(items.bounds[:-1], axis=1)
        self._counts += offsets.take(items.tokens, axis=1)
        known: Mask = self._counts.sum(axis=0) > 0
        return known

    def raised(self, past: int = 0) -> tuple[Ints, Ints, Ints]:
        items = self._items
        before = self._counts.take(self._labels * len(items.rows) + np.arange(len(items.rows)))
        after = before + items.times
        at = ((after > past) & (self._labels != MISSING)).nonzero()[0]
        return items.rows.take(at), before.take(at), after.take(at)

    def __iter__(self) -> Iterator[Met]:
        items, known, classes = self._items, self.known.nonzero()[0], len(self._counts)
        offsets, step = np.arange(classes)[:, None] * len(self._timeline.labels), _MET_AT_ONCE // 4
        for at in (known[start : start + step] for start in range(0, len(known), step)):
            rows, counts = items.rows.take(at), self._counts.take(at, axis=1)
            yield DenseMet(
                rows, items.times.take(at), self.known.take(at), at, offsets + rows, counts
            )
