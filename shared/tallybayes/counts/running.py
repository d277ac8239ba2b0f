"""The counts as each row of a batch meets them: exact test-then-train without a loop.

A row sees the stored counts plus those of the rows learned before it. Features write their
formula once, over what a timeline returns, and so serve both training and plain prediction.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallybayes.counts.table import SparseCounts
from tallybayes.data.columns import MISSING, Bags, DictionaryColumn, Floats, Ints, Mask, ranges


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
    def still(cls, classes: list[str], rows: int) -> "Timeline":
        """The timeline of plain prediction, in which nothing is learned."""
        return cls(classes, np.full(rows, MISSING))

    @cached_property
    def one_hot(self) -> Floats:
        one_hot: Floats = (self.labels == np.arange(len(self.classes))[:, None]).astype(float)
        return one_hot

    @cached_property
    def _rows_before(self) -> Floats:
        return sum_before(self.one_hot)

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
        times: Ints | None = None,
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

        added = self.one_hot.take(order if rows is None else rows.take(order), axis=1)
        if times is not None:
            added *= times.take(order)
        added[:, starts[-1] :] = 0
        before = np.zeros((len(added), len(order) + 1))
        np.cumsum(added, axis=1, out=before[:, 1:])

        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        counts = before.take(place, axis=1)
        counts += (stored - before.take(starts, axis=1)).take(items.codes, axis=1)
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


# Exact test-then-train over sparse counts: what `Timeline.running_by_value` is to dense ones.


class RunningCells:
    """The cells of each row's known tokens, as that row meets them. Some may hold zero.

    `stored` has the cells of the column's distinct tokens. Those that the batch adds to are moved
    to a run of their own, so that every token has two runs and nothing need be inserted.
    """

    def __init__(self, stored: SparseCounts, column: Bags, timeline: Timeline) -> None:
        self._column, width = column, len(timeline.classes)
        tokens, labels = column.tokens.codes, timeline.labels.take(column.rows)
        learned = labels != MISSING
        keys, cell_of_item = np.unique((tokens * width + labels)[learned], return_inverse=True)
        self._cell_of_item = np.full(len(tokens), MISSING)
        self._cell_of_item[learned] = cell_of_item + len(stored.counts)

        self._classes = np.concatenate([stored.classes, keys % width])
        self._counts = np.concatenate([stored.counts, np.zeros(len(keys))])
        moved, targets = _find(stored, keys, width)
        self._counts[len(stored.counts) + targets], self._counts[moved] = stored.counts[moved], 0

        sizes = np.stack([stored.sizes, np.bincount(keys // width, minlength=len(stored.sizes))])
        self._starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape).T.copy()
        self._sizes = sizes.T.copy()

        first_learned = np.where(stored.sizes > 0, -1, len(column))
        np.minimum.at(first_learned, tokens[learned], column.rows[learned])
        self.known: Mask = first_learned.take(tokens) < column.rows  # by item

    def __iter__(self) -> Iterator[tuple[int, SparseCounts, Ints]]:
        """Each row that has a known token, with their cells and how often it holds each."""
        column, known = self._column, self.known
        for row, (start, stop) in enumerate(pairwise(column.bounds.tolist())):
            if len(items := known[start:stop].nonzero()[0] + start):
                tokens = column.tokens.codes.take(items)
                sizes = self._sizes.take(tokens, axis=0)
                at = ranges(self._starts.take(tokens, axis=0).ravel(), sizes.ravel())
                cells = SparseCounts(sizes[:, 0] + sizes[:, 1], self._classes[at], self._counts[at])
                yield row, cells, column.times.take(items)
            if start < stop and self._cell_of_item[start] != MISSING:
                self._counts[self._cell_of_item[start:stop]] += column.times[start:stop]


def _find(stored: SparseCounts, keys: Ints, width: int) -> tuple[Ints, Ints]:
    """The stored cells that are among the sorted keys, and their positions there."""
    candidates = np.flatnonzero(np.bincount(keys % width, minlength=width).take(stored.classes))
    tokens = np.arange(len(stored.sizes)).repeat(stored.sizes).take(candidates)
    own = tokens * width + stored.classes.take(candidates)
    at = keys.searchsorted(own)
    found = keys.take(at, mode="clip") == own
    return candidates[found], at[found]
