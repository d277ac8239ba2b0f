"""Vectors: the weighted model over their regions, and a normal density around each class's mean.

The regions follow classes of any shape. The means help while a class has few rows, and they say
how novel a vector is. With `m` a class's mean, over `N` vectors of unit length in `K` classes:

    spread       = (N − Σ n·|m|²) / (N − K)     the mean squared distance to the class's mean
    score(class) ∝ (x·m − |m|² / 2) / spread
    novelty      = 1 − the largest cosine of x and a class's mean
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import Floats
from tallybayes.features.base import Evidence, Feature
from tallybayes.features.text.weighted import Weighted
from tallybayes.features.vector.column import HASHED_FROM, LENGTH, Embedding, Embeddings, regions
from tallybayes.spec import Spec

SUM = ""  # the value of the cell that holds a class's sum; no token is empty

_TOKENS_WEIGHT = 0.8
_MEANS_WEIGHT = 3.0
_MEANS_ALONE_WEIGHT = 12.0  # where there are too few dimensions for regions
_USUAL_SPREAD, _USUAL_ROWS = 0.5, 10  # what the spread starts from, and how firmly
_STRIDE = 256  # rows whose products with each other are held at once


class Vector(Weighted):
    def __init__(self, name: str, spec: Spec) -> None:
        self._sums: dict[str, Floats] = {}  # whole numbers, laid out as a `VectorSum`
        self._stacked: tuple[list[str], Floats, Floats] | None = None
        super().__init__(name, spec)

    def get(self, value: str, label: str) -> Any:
        if value != SUM:
            return super().get(value, label)
        return tuple(self._sums[label].astype(np.int64).tolist()) if label in self._sums else ()

    def set(self, label: str, amounts: dict[str, Any]) -> None:
        if SUM in amounts:
            amounts, self._stacked = dict(amounts), None
            self._sums.pop(label, None)
            if total := amounts.pop(SUM):
                self._sums[label] = np.array(total, float)
        super().set(label, amounts)

    def dump(self, into: Tally) -> None:
        super().dump(into)
        into.vectors.update({(self.name, SUM, label): self.get(SUM, label) for label in self._sums})

    def scratch(self) -> Self:
        other = super().scratch()
        other._sums = dict(self._sums)
        return other

    @property
    def nbytes(self) -> int:
        return (
            super().nbytes
            + 2 * len(self._sums) * next(iter(self._sums.values()), np.empty(0)).nbytes
        )

    def tokens(self, value: Embedding) -> Sequence[str]:
        return [*value[0], *regions(value[1])]

    def tally(self, column: Any, timeline: Timeline, into: Tally) -> None:
        super().tally(column, timeline, into)
        learned = timeline.one_hot * column.present
        used = np.flatnonzero(learned.any(axis=1))
        sums = np.zeros((len(used), column.dimensions))
        for rows in _strides(len(column)) if len(used) else ():
            sums += learned[used, rows] @ column.matrix(rows, column.dimensions)
        totals = np.column_stack([learned[used].sum(axis=1), sums]).astype(np.int64)
        for at, total in zip(used.tolist(), totals.tolist(), strict=True):
            into.vectors[self.name, SUM, timeline.classes[at]] = tuple(total)

    def tally_one(self, value: Any, label: str, into: Tally) -> None:
        Feature.tally_one(self, value, label, into)

    def score(self, column: Any, timeline: Timeline) -> Evidence:
        counted = super().score(column, timeline)
        if not column.dimensions or not timeline.classes:
            return counted
        means, novelty = self._score_means(column, timeline)
        given = ~np.isnan(novelty)
        weight = _MEANS_WEIGHT if column.dimensions >= HASHED_FROM else _MEANS_ALONE_WEIGHT
        scores = _TOKENS_WEIGHT * counted.log_likelihood + self.scale * weight * means
        return Evidence(scores, given, column.present & ~given, novelty)

    def score_one(self, value: Any, classes: list[str]) -> tuple[Sequence[float] | None, bool]:
        return Feature.score_one(self, value, classes)

    def novelty_one(self, value: Embedding, classes: list[str]) -> float | None:
        x = np.frombuffer(value[1], "<i2") / LENGTH
        sums, squares = self._stack(classes, len(x))
        if not sums[:, 0].any():
            return None
        return float(_novelty((sums[:, 1:] @ x)[:, None], squares[:, None], sums[:, :1])[0])

    def contributions(self, value: Any, classes: list[str]) -> Any:
        return ((word, _TOKENS_WEIGHT * s) for word, s in super().contributions(value, classes))

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        counts = [int(self._sums[label][0]) if label in self._sums else 0 for label in classes]
        return super().describe(classes, top) | {"vectors": counts}

    def _score_means(self, column: Embeddings, timeline: Timeline) -> tuple[Floats, Floats]:
        """The scores by class and row, and the novelty by row."""
        sums, squares = self._stack(timeline.classes, column.dimensions)
        dots, lengths = _running_dots(sums[:, 1:], column, timeline)
        # Learning x adds 2·x·S + |x|² to the squared length of its class's sum S.
        own = dots[timeline.labels, np.arange(len(column))]
        n = timeline.running(sums[:, 0], column.present)
        running = timeline.running(squares, 2 * own + lengths)
        rows, met, some = n.sum(axis=0), np.count_nonzero(n, axis=0), np.maximum(n, 1)
        scatter = np.maximum(rows - (running / some).sum(axis=0), 0)
        spread = (scatter + _USUAL_SPREAD * _USUAL_ROWS) / (rows - met + _USUAL_ROWS)
        scores = (dots - running / some / 2) / some / spread * column.present
        return scores, np.where(column.present & (rows > 0), _novelty(dots, running, n), np.nan)

    def _stack(self, classes: list[str], dimensions: int) -> tuple[Floats, Floats]:
        """By class: its count and its sum of unit vectors, and that sum's squared length."""
        if (
            self._stacked is None
            or self._stacked[0] != classes
            or self._stacked[1].shape[1] != dimensions + 1
        ):
            sums = np.zeros((len(classes), dimensions + 1))
            for row, label in zip(sums, classes, strict=True):
                row[:] = self._sums.get(label, 0)
            sums[:, 1:] /= LENGTH
            self._stacked = classes, sums, np.square(sums[:, 1:]).sum(axis=1)
        return self._stacked[1:]


def _running_dots(sums: Floats, column: Embeddings, timeline: Timeline) -> tuple[Floats, Floats]:
    """Each row's product with each class's sum as that row meets it, and with itself."""
    dots, lengths = np.empty((len(sums), len(column))), np.empty(len(column))
    for rows in _strides(len(column)):
        x = column.matrix(rows, column.dimensions) / LENGTH
        dots[:, rows], lengths[rows] = sums @ x.T, np.square(x).sum(axis=1)
        if timeline.learns:
            learned = timeline.one_hot[:, rows]
            dots[:, rows] += learned @ np.triu(x @ x.T, 1)
            sums = sums + learned @ x
    return dots, lengths


def _novelty(dots: Floats, squares: Floats, n: Floats) -> Floats:
    cosines = np.where(n > 0, dots / np.sqrt(np.maximum(squares, 1e-12)), -1)
    novelty: Floats = np.clip(1 - cosines.max(axis=0), 0, 1)
    return novelty


def _strides(rows: int) -> list[slice]:
    return [slice(start, start + _STRIDE) for start in range(0, rows, _STRIDE)]
