"""A feature that takes one of an open set of values."""

import math
from typing import Any, Literal, TypeVar

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Tally
from tallybayes.data.columns import DictionaryColumn, Floats, Ints
from tallybayes.data.parsers import CategoryField
from tallybayes.features.base import FEW_CLASSES, Counted, Evidence, PrunedSpec, smoothed
from tallybayes.spec import Spec, register

C = TypeVar("C")

_REMEMBERED_SCORES = 10_000


@register
class CategoricalSpec(PrunedSpec):
    kind: Literal["categorical"] = "categorical"

    discrete = True

    def parser(self, name: str, spec: Spec) -> CategoryField:
        return CategoryField(name, spec)

    def statistics(self, name: str, spec: Spec) -> "Categorical":
        return Categorical(name, spec)


class Discrete(Counted[C]):
    """`P(v|c) = (n(v,c) + α) / (n(f,c) + α·V)`, over whatever `categories` makes of a column."""

    fixed_size: int | None = None  # V, where it does not grow

    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        self._width = len(spec.enabled) if spec.smoothing == "feature_count" else None
        self._scored: dict[str, list[float]] = {}  # by value, until a cell or a class changes
        self._scored_for: list[str] | None = None

    def set(self, label: str, amounts: dict[str, int]) -> None:
        self._scored_for = None
        super().set(label, amounts)

    def add(self, label: str, amounts: dict[str, int]) -> None:
        self._scored_for = None
        super().add(label, amounts)

    def categories(self, column: Any) -> DictionaryColumn[str]:
        categories: DictionaryColumn[str] = column
        return categories

    def category(self, value: Any) -> str:
        return str(value)

    def tally(self, column: C, timeline: Timeline, into: Tally) -> None:
        self._count(self.categories(column), timeline.labels, None, timeline.classes, into)

    def tally_one(self, value: Any, label: str, into: Tally) -> None:
        into.counts[self.name, self.category(value), label] = 1

    def score(self, column: C, timeline: Timeline) -> Evidence:
        items = self.categories(column)
        stored = self.counts.block(items.values, timeline.classes)
        counts = timeline.running_by_value(stored, items)
        totals = timeline.running(self.counts.totals(timeline.classes), items.present)
        given = np.asarray(counts.any(axis=0))
        unseen = items.present & ~given
        scores = np.log(self._smoothed(counts, totals, timeline, np.flatnonzero(unseen)))
        scores[:, ~given] = 0
        return Evidence(scores, given, unseen)

    def score_one(self, value: Any, classes: list[str]) -> tuple[list[float] | None, bool]:
        category = self.category(value)
        if classes != self._scored_for or len(self._scored) * len(classes) > _REMEMBERED_SCORES:
            self._scored, self._scored_for = {}, classes
        if category not in self._scored:
            if category not in self.counts:
                return None, True
            self._scored[category] = self._log_shares(category, classes)
        return self._scored[category], False

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        size = self.fixed_size or self.counts.distinct
        counts, totals = self.counts.block(values, classes), self.counts.totals(classes)
        return smoothed(counts[:, :-1], totals[:, None], self.alpha, self._width or size, size)

    def _log_shares(self, category: str, classes: list[str]) -> Any:
        counts = self.counts
        size = self.fixed_size or counts.distinct
        extra = self.alpha * (self._width or size)
        if len(classes) > FEW_CLASSES:
            with np.errstate(all="ignore"):
                return np.log(self.probabilities([category], classes)[:, 0])
        scores = []
        for label in classes:
            total = counts.class_totals.get(label, 0) + extra
            share = (counts.get(category, label) + self.alpha) / total if total else 1 / size
            scores.append(math.log(share) if share else -math.inf)
        return scores

    def _smoothed(self, counts: Floats, totals: Floats, timeline: Timeline, unseen: Ints) -> Floats:
        size = self.fixed_size or timeline.vocabulary(self.counts.distinct, unseen)
        return smoothed(counts, totals, self.alpha, self._width or size, size)


class Categorical(Discrete[DictionaryColumn[str]]):
    """Its values are the categories themselves."""
