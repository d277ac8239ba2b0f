"""The kinds for a category: one of an open set of values, or whether a field is filled."""

from typing import Any, Literal

import numpy as np

from tallybayes import limits
from tallybayes.counts.keys import key_of
from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Cells, Tally
from tallybayes.data.columns import DictionaryColumn
from tallybayes.data.schema import ARRAYS, CategoryField
from tallybayes.features import base
from tallybayes.features.base import Counted, CountedSpec, Evidence, PrunedSpec, RowEvidence
from tallybayes.spec import Spec, register
from tallybayes.values import fold, to_text

MISSING_NAME = "(missing)"

_CACHED_SCORES = 10_000
_ZERO, _ONE = np.array([[0], [1]])


class Categorical(Counted[Any]):
    """`P(v|c) = (n(v,c) + α) / (n(f,c) + α·V)`, over whatever `categories` makes of a column."""

    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        self._width = len(spec.enabled) if spec.smoothing == "feature_count" else None

    def changed(self) -> None:
        self._scored: dict[str, RowEvidence] = {}  # by value
        self._scored_for: list[str] | None = None

    def categories(self, column: Any) -> DictionaryColumn[str]:
        categories: DictionaryColumn[str] = column
        return categories

    def category(self, value: Any) -> str:
        return str(value)

    def tally(self, column: Any, timeline: Timeline, into: Tally) -> None:
        categories = self.categories(column)
        into.count(self.name, self.count(categories, timeline.labels, timeline.classes))

    def tally_one(self, value: Any, label: str, into: Tally) -> None:
        key = key_of(category := self.category(value))
        cells = Cells(np.array([key], np.uint64), _ZERO, _ONE, [label], {key: category})
        into.count(self.name, cells)

    def score(self, column: Any, timeline: Timeline) -> Evidence:
        rows = self.counts.totals(timeline.classes)
        return self.score_values(self.categories(column), timeline, rows, self.fixed_size)

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        category = self.category(value)
        if classes != self._scored_for or len(self._scored) * len(classes) > _CACHED_SCORES:
            self._scored, self._scored_for = {}, classes
        if category not in self._scored:
            if not any(counts := self.counts.of_value(category, classes)):
                return [], True
            with np.errstate(all="ignore"):
                totals = self.counts.totals(classes)
                shares = self._smoothed(np.array(counts, float), totals, self.counts.distinct)
                self._scored[category] = [base.as_row_scores(np.log(shares))], False
        return self._scored[category]


@register
class CategoricalSpec(PrunedSpec):
    kind: Literal["categorical"] = "categorical"
    count_missing: bool = False

    discrete = True
    statistics = Categorical

    def parser(self, name: str, spec: Spec) -> CategoryField:
        stand_in = MISSING_NAME if self.count_missing else None
        return CategoryField(name, spec).counting_missing(stand_in)


class _FilledField(CategoryField):
    when_missing = MISSING_NAME

    def _convert(self, raw: object) -> str | None:
        if isinstance(raw, (*ARRAYS, dict)):
            return "filled" if len(raw) else None
        text = fold(to_text(raw, limits.TEXT_CHARS), self._case_sensitive)
        return None if text in self._missing else "filled"


@register
class FilledSpec(CountedSpec):
    """Two categories: the field has a value, or it has none."""

    kind: Literal["filled"] = "filled"

    discrete = True
    parser = _FilledField
    statistics = Categorical
