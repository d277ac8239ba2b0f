"""How much one column tells of the label, under each way of counting it.

A gain is the log likelihood that the column adds to the right labels, over the class shares.
Each half of the rows is scored by what the other teaches, so that memorising earns nothing.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask

CONVINCING = 3.0  # a gain that chance alone reaches less than once in twenty times

_CLASSES = 50  # smaller classes are pooled, which bounds the time and the memory
_LOG_FLOOR = np.log(1e-6)  # one wild value must not decide alone

_Scorer = Callable[[Mask, Mask], Floats]  # (rows to learn, rows to score) -> by row and class


class Evidence:
    """The labels of some rows, split in two. By default, into the earlier and the later."""

    def __init__(self, labels: Sequence[str], first: Mask | None = None) -> None:
        common = Counter(filter(None, labels)).most_common()
        places = {label: min(at, _CLASSES) for at, (label, _) in enumerate(common)}
        self._labels = np.array([places.get(label, MISSING) for label in labels], np.intp)
        self._classes = min(len(common), _CLASSES + 1)
        self._first = self._earlier_halves() if first is None else first

    def of_categories(self, values: Sequence[object], alpha: float = 1.0) -> float:
        column = DictionaryColumn.of(values)

        def score(learned: Mask, scored: Mask) -> Floats:
            counts = np.zeros((len(column.values), self._classes))
            np.add.at(counts, (column.codes[learned], self._labels[learned]), 1)
            seen = counts.sum(axis=1) > 0
            shares = (counts + alpha) / (counts.sum(axis=0) + alpha * seen.sum())
            scores: Floats = (np.log(shares) * seen[:, None])[column.codes[scored]]
            return scores

        return self._gain(score)

    def of_gaussian(self, numbers: Floats) -> float:
        def score(learned: Mask, scored: Mask) -> Floats:
            means, variances = self._moments(numbers, learned)
            return -(np.log(variances) + (numbers[scored, None] - means) ** 2 / variances) / 2

        return self._gain(score)

    def standardised(self, numbers: Floats) -> Floats:
        """Each number's distance from the mean of its class, in that class's deviations."""
        known = self._labels != MISSING
        means, variances = self._moments(numbers, known)
        labels = self._labels[known]
        distances: Floats = (numbers[known] - means[labels]) / np.sqrt(variances[labels])
        return distances

    def _earlier_halves(self) -> Mask:
        """Each class is cut on its own, as a file may be sorted by class."""
        earlier = np.zeros(len(self._labels), bool)
        for label in range(self._classes):
            rows = np.flatnonzero(self._labels == label)
            earlier[rows[: len(rows) // 2]] = True
        return earlier

    def _moments(self, numbers: Floats, rows: Mask) -> tuple[Floats, Floats]:
        """By class. Each class gets one row's worth of the overall mean and variance."""
        values, labels = numbers[rows], self._labels[rows]
        sizes = self._sums(labels, None)
        means = np.where(sizes, self._sums(labels, values) / np.maximum(sizes, 1), values.mean())
        squares = self._sums(labels, (values - means[labels]) ** 2)
        return means, (squares + (values.var() or 1.0)) / (sizes + 1)

    def _sums(self, labels: Ints, amounts: Floats | None) -> Floats:
        return np.bincount(labels, amounts, self._classes).astype(float)

    def _gain(self, score: _Scorer) -> float:
        known, gain = self._labels != MISSING, 0.0
        halves = known & self._first, known & ~self._first
        for learned, scored in (halves, halves[::-1]) if all(map(np.any, halves)) else ():
            sizes, truths = self._sums(self._labels[learned], None) + 0.5, self._labels[scored]
            prior = np.log(sizes / sizes.sum())
            joint = score(learned, scored) + prior
            right = joint[np.arange(len(truths)), truths] - np.logaddexp.reduce(joint, axis=1)
            gain += float((np.maximum(right, _LOG_FLOOR) - prior[truths]).sum())
        return gain
