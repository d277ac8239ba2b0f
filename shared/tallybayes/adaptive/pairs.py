"""Pairs of discrete features: averaged one-dependence estimators, over ordinary counters.

A cell's value names one or two features by their index in the spec: `0='sunny'`, `0='sunny' 3='2'`.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tallybayes.counts.keys import firsts, owners, stable_sort
from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Cells, Tally
from tallybayes.data.columns import MISSING, Batch, DictionaryColumn, Floats, Ints
from tallybayes.features.base import Feature
from tallybayes.features.categorical import Categorical
from tallybayes.spec import Spec

PAIRS = "_pairs"  # the feature name under which the cells are kept
BUDGET = 10_000  # cells, for which pairs are chosen
MAX_CELLS = 2 * BUDGET  # past this, the rarest are pruned
_GROUPS = 4  # neighbouring bins are merged into so many: finer pairs fill too slowly
_PSEUDO_COUNT = 1.0


def _group(feature: Categorical, value: str) -> str:
    """A value as pairs count it."""
    bins = feature.fixed_size or 0
    return str(int(value) * _GROUPS // bins) if bins > _GROUPS else value


class Pairs(Categorical):
    """Counts each pair's values, and those of each paired feature alone."""

    def __init__(self, spec: Spec, features: Mapping[str, Feature[Any]]) -> None:
        super().__init__(PAIRS, spec)
        pairs = sorted({(min(pair), max(pair)) for pair in spec.pairs or () if len({*pair}) == 2})
        paired = {name for pair in pairs for name in pair}
        self._parts = [
            (index, name, feature)
            for index, name in enumerate(spec.features)
            if name in paired and isinstance(feature := features[name], Categorical)
        ]
        position = {name: at for at, (_, name, _) in enumerate(self._parts)}
        self._ends = [sorted([position[one], position[other]]) for one, other in pairs]
        self.kept, self.width = len(pairs), len(position) + len(pairs)
        # Of each value of a row. A feature alone is paired with itself.
        alone = [(at, at) for at in position.values()]  # each is paired with itself
        ends = np.array([*alone, *self._ends], np.intp).reshape(-1, 2)
        self._first, self._second = ends.T  # of each value of a row
        self._touches = np.eye(len(alone))[ends[len(alone) :]].sum(axis=1)  # by pair and part

    def values(self, batch: Batch) -> DictionaryColumn[str]:
        """`width` values for each row: the paired features alone, then the pairs."""
        names: list[str] = []
        codes = np.full((len(batch), len(self._parts)), MISSING)
        for at, (index, name, feature) in enumerate(self._parts):
            if name in batch.features:
                column = feature.categories(batch.features[name]).map(partial(_group, feature))
                codes[:, at] = np.where(column.present, column.codes + len(names), MISSING)
                names += (f"{index}={value!a}" for value in column.values)
        first, second = codes.take(self._first, axis=1), codes.take(self._second, axis=1)
        keys = np.where((first | second) < 0, MISSING, first * len(names) + second)
        # As `np.unique` would, but sooner. MISSING is added, so that it always comes first.
        order, ordered = stable_sort(np.append(keys, MISSING) + 1)
        bounds, found = firsts(ordered), np.empty_like(order)
        found[order] = owners(bounds)
        ends = (divmod(key - 1, len(names)) for key in ordered.take(bounds[1:-1]).tolist())
        values = [names[a] if a == b else f"{names[a]} {names[b]}" for a, b in ends]
        return DictionaryColumn(values, found[:-1] - 1)

    def values_of_one(self, row: Mapping[str, Any]) -> DictionaryColumn[str]:
        """`values` for one clean row."""
        names = [
            f"{index}={_group(feature, feature.category(row[name]))!a}" if name in row else None
            for index, name, feature in self._parts
        ]
        names += [names[a] and names[b] and f"{names[a]} {names[b]}" for a, b in self._ends]
        return DictionaryColumn.of(names)

    def tally(self, column: DictionaryColumn[str], timeline: Timeline, into: Tally) -> None:
        labels = timeline.labels.repeat(self.width)
        into.count(PAIRS, self.count(column, labels, timeline.classes, spelt=False))

    def dependence(
        self, values: DictionaryColumn[str], timeline: Timeline, totals: Floats
    ) -> Floats | float:
        """What to add to the plain scores, by class and row. `totals` are the classes' counts."""
        if not self.kept:
            return 0.0
        rows, parts = len(timeline.labels), len(self._parts)
        stored = self.counts.block(values.values, timeline.classes)
        counts = timeline.running_by_value(stored, values, np.arange(rows).repeat(self.width))
        counts = counts.reshape(len(stored), rows, self.width)
        # Each pair's count against what independence would give; with few rows, the ratio is one.
        expected = counts.take(self._first[parts:], axis=2)
        expected *= counts.take(self._second[parts:], axis=2)
        expected /= np.maximum(totals, 1)[:, :, None]
        expected += _PSEUDO_COUNT
        lifts = np.log((counts[:, :, parts:] + _PSEUDO_COUNT) / expected)
        by_parent = self._touches.T @ lifts.reshape(-1, self.kept).T
        top = by_parent.max(axis=0)
        mean: Floats = top + np.log(np.exp(by_parent - top).mean(axis=0))
        return mean.reshape(len(stored), rows)

    def overflow(self) -> Cells | None:
        # A tenth more than needed, so that the search is rare.
        excess = len(self.counts) - MAX_CELLS
        return self.counts.rarest(cells=excess + MAX_CELLS // 10) if excess > 0 else None


# Choosing the pairs that a model counts, once, when it is created.
MOST = 66  # pairs, which is all those of twelve features: each costs every row a counter
_CANDIDATES = 64  # features, among which pairs are sought
_ASSUMED_VALUES = 8  # of a category that no sample shows

Pair = tuple[str, str]


def discrete(spec: Spec) -> list[str]:
    return [name for name, feature in spec.enabled.items() if feature.discrete]


def choose_pairs(spec: Spec, sample: Batch | None) -> tuple[Pair, ...]:
    """Every pair, if they fit the budget; else the most useful, or with no sample the first."""
    names = discrete(spec)
    labels = DictionaryColumn[str].of([]) if sample is None else sample.labels.map(spec.fold)
    columns = {}
    for name in names:
        feature = spec.features[name].statistics(name, spec)
        column = feature.column_of([]) if sample is None else sample.features[name]
        columns[name] = feature.categories(column).map(partial(_group, feature))

    def cost(pair: Pair) -> int:
        sizes = (len(columns[name].values) or _ASSUMED_VALUES for name in pair)
        return math.prod(sizes) * max(len(labels.values), 2)

    ranked: Iterable[Pair]
    if math.comb(len(names), 2) <= MOST and sum(map(cost, combinations(names, 2))) <= BUDGET:
        ranked = combinations(names, 2)
    elif not labels.values:
        ranked = ((a, b) for at, b in enumerate(names[:_CANDIDATES]) for a in names[:at])
    else:
        whole = DictionaryColumn.repeat("", len(labels))
        telling = sorted(names, key=lambda name: -_dependence(columns[name], labels, whole))
        candidates = combinations([name for name in names if name in telling[:_CANDIDATES]], 2)
        affordable = (pair for pair in candidates if cost(pair) <= BUDGET)
        gains = {(a, b): _dependence(columns[a], columns[b], labels) for a, b in affordable}
        ranked = sorted((pair for pair in gains if gains[pair] > 0), key=lambda p: -gains[p])

    kept, left = list[Pair](), BUDGET
    for pair in ranked:
        if cost(pair) <= left and len(kept) < MOST:
            kept.append(pair)
            left -= cost(pair)
    return tuple(kept)


def _dependence(
    one: DictionaryColumn[str], other: DictionaryColumn[str], given: DictionaryColumn[str]
) -> float:
    """Conditional mutual information, in nats over the sample, less what chance would give."""
    rows = one.present & other.present & given.present
    a, b, c = one.codes[rows], other.codes[rows], given.codes[rows]
    width, classes = len(other.values), len(given.values)

    def fit(keys: Ints) -> float:
        """Of those values' counts within each class."""
        counts = np.unique(keys * classes + c, return_counts=True)[1]
        return float(counts @ np.log(counts))

    def choices(codes: Ints) -> Ints:
        seen = np.bincount(np.unique(codes * classes + c) % classes, minlength=classes)
        return np.maximum(seen - 1, 0)

    information = fit(a * width + b) + fit(np.zeros_like(c)) - fit(a) - fit(b)
    return information - float(choices(a) @ choices(b)) / 2
