"""What the text models share: two ways through a column of bags.

With few classes, it is quickest to lay out every token's count in every class and score all rows
at once. With many, most of those counts are zero. Then each row gets a baseline for every class,
and a correction for each cell that its tokens do have.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tallybayes.counts.running import RunningCells, Timeline
from tallybayes.counts.table import SparseCounts
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Bags, Floats, Ints, Mask
from tallybayes.features.base import Counted, Evidence, as_row_scores

_DENSE_ROW = 4096  # tokens times classes of the average row, up to which all are scored at once
_DENSE_BATCH = 2**21  # the same of the whole batch
_WRITTEN_AT_ONCE = 200  # cells, from which NumPy is quicker than a loop
_EXPLAINED_AT_ONCE = 2**16  # tokens times classes


class Sparse(NamedTuple):
    """The counters as one row meets them, for its known tokens."""

    cells: SparseCounts
    times: Ints  # by token: how often the row holds it
    totals: Floats  # by class: its count of all tokens
    vocabulary: int


class Dense(NamedTuple):
    """The counters as many rows meet them. An item is one token of one row."""

    counts: Floats  # by class and item
    known: Mask  # by item
    totals: Floats  # by class and row, or in one column for all rows
    vocabulary: Floats | float  # by row, or for all


class Text(Counted[Bags]):
    def tokens(self, value: Any) -> Sequence[str]:
        """Those of one clean value."""
        tokens: Sequence[str] = value
        return tokens

    def working_set(self, column: Bags, classes: int) -> Floats:
        return np.diff(column.bounds) + 0.25

    def contributions(
        self, value: Sequence[str], classes: list[str]
    ) -> Iterator[tuple[str, Floats]]:
        """What each known token adds to the score of a text that holds it."""
        known = list(Counter(token for token in value if token in self.counts).items())
        step = max(_EXPLAINED_AT_ONCE // max(len(classes), 1), 1)
        for start in range(0, len(known), step):
            times = dict(known[start : start + step])
            alone = Bags.of([[], *([token] * n for token, n in times.items())])
            scores = self.score(alone, Timeline.still(classes, len(alone))).log_likelihood
            yield from zip(times, (scores[:, 1:] - scores[:, :1]).T, strict=True)


class TokenSum(Text):
    """A model in which only the tokens that a text holds are evidence."""

    @abstractmethod
    def _score_sparse(self, row: Sparse) -> Floats:
        """By class, for a row that has a known token."""

    @abstractmethod
    def _score_dense(self, column: Bags, rows: Dense) -> Floats:
        """By class and row; zero for a row that has no known token."""

    def working_set(self, column: Bags, classes: int) -> Floats:
        return np.minimum(super().working_set(column, classes), max(_DENSE_ROW // classes // 2, 1))

    def write(self, cells: Sequence[tuple[tuple[str, Any, str], Any]], adding: bool) -> None:
        if len(cells) < _WRITTEN_AT_ONCE or not isinstance(cells[0][1], int):  # or vector sums
            return super().write(cells, adding)
        keys = list(map(itemgetter(0), cells))
        values, labels = list(map(itemgetter(1), keys)), list(map(itemgetter(2), keys))
        return self.counts.write_many(values, labels, list(map(itemgetter(1), cells)), adding)

    def tally(self, column: Bags, timeline: Timeline, into: Tally) -> None:
        labels = timeline.labels.take(column.rows)
        self._count(column.tokens, labels, column.times, timeline.classes, into)

    def tally_one(self, value: list[str], label: str, into: Tally) -> None:
        into.counts.update({(self.name, token, label): n for token, n in Counter(value).items()})

    def score(self, column: Bags, timeline: Timeline) -> Evidence:
        size = len(column.rows) * len(timeline.classes)
        at_once = size <= min(_DENSE_ROW * len(column), _DENSE_BATCH)
        scores, given = (self._all_rows if at_once else self._row_by_row)(column, timeline)
        return Evidence(scores, given, column.present & ~given)

    def score_one(
        self, value: list[str], classes: list[str]
    ) -> tuple[Sequence[float] | None, bool]:
        if (row := self._sparse(Counter(value), classes)) is None:
            return None, True
        with np.errstate(all="ignore"):
            return as_row_scores(self._score_sparse(row)), False

    def _sparse(self, bag: Mapping[str, int], classes: list[str]) -> Sparse | None:
        """The stored counters for one bag, unless none of its tokens is known."""
        counts = self.counts
        sizes, owners, amounts = counts.sparse(bag, classes)
        if not len(known := sizes.nonzero()[0]):
            return None
        cells = SparseCounts(sizes.take(known), owners, amounts)
        times = np.fromiter(bag.values(), np.intp, len(bag)).take(known)
        return Sparse(cells, times, counts.totals(classes), counts.distinct)

    def _all_rows(self, column: Bags, timeline: Timeline) -> tuple[Floats, Mask]:
        rows = column.rows
        stored = self.counts.block(column.tokens.values, timeline.classes)
        counts = timeline.running_by_value(stored, column.tokens, rows, column.times)
        known = np.asarray(counts.any(axis=0))
        scores = self._score_dense(
            column, Dense(counts, known, *self._running(column, timeline, known))
        )
        return scores, np.bincount(rows[known], minlength=len(column)) > 0

    def _row_by_row(self, column: Bags, timeline: Timeline) -> tuple[Floats, Mask]:
        stored = self.counts.sparse(column.tokens.values, timeline.classes)
        running = RunningCells(stored, column, timeline)
        totals, vocabulary = self._running(column, timeline, running.known)
        totals = np.broadcast_to(totals, (len(totals), len(column)))
        sizes = np.broadcast_to(vocabulary, len(column)).tolist()
        scores, given = np.zeros((len(column), len(totals))), np.zeros(len(column), bool)
        for row, cells, times in running:
            scores[row] = self._score_sparse(Sparse(cells, times, totals[:, row], sizes[row]))
            given[row] = True
        return scores.T, given

    def _running(self, column: Bags, timeline: Timeline, known: Mask) -> tuple[Floats, Any]:
        """The classes' totals and the size of the vocabulary, as each row meets them."""
        lengths = np.bincount(column.rows, column.times, len(column))
        return (
            timeline.running(self.counts.totals(timeline.classes), lengths),
            timeline.vocabulary(self.counts.distinct, column.rows[~known]),
        )


def by_item(by_row: Any, column: Bags) -> Any:
    """Spread figures by row over the items. A figure that holds for all rows stays as it is."""
    if isinstance(by_row, float) or by_row.shape[-1] == 1:
        return by_row
    return by_row.take(column.rows, axis=-1)


def sum_by_row(terms: Floats, column: Bags) -> Floats:
    """Add up each row's items, class by class."""
    sums = np.zeros((len(terms), len(column)))
    filled = np.flatnonzero(np.diff(column.bounds))
    if len(filled):
        sums[:, filled] = np.add.reduceat(terms, column.bounds[filled], axis=1)
    return sums
