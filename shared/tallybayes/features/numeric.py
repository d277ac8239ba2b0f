"""The kinds for a number: a normal density for each class, or counts by bin."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from tallybayes import limits
from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Moments, Tally
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask, Numbers
from tallybayes.data.schema import NumberField
from tallybayes.errors import SpecError
from tallybayes.features.base import CountedSpec, Evidence, Feature, RowEvidence
from tallybayes.features.categorical import MISSING_NAME, Categorical
from tallybayes.spec import FeatureSpec, Live, Name, Spec, register

# Moments are kept apart by band of magnitude (binary exponent // 8), so that taking a wild
# outlier out again leaves the others' variance intact. Zero has no exponent, and a band apart.
_ZERO_BAND = -136
_FLOOR = 1e-9  # of the overall variance, for a class whose values are all alike
_CONSTANT = 1e-26  # a variance under this share of the squared mean is only rounding
_TINY = 1e-290
_KMEANS_POINTS = 2000  # the exact search for bins is quadratic

Normals = tuple[Floats, Floats, Mask]  # each class's mean and variance; and if the feature varies


class Gaussian(Feature[Numbers]):
    def configure(self, spec: Spec) -> None:
        self._variance = spec.variance

    def changed(self) -> None:
        self._cached: tuple[list[str], Normals, list[list[float]]] | None = None

    def tally(self, column: Numbers, timeline: Timeline, into: Tally) -> None:
        x, labels, width = column.values, timeline.labels, len(timeline.classes)
        if not (keep := column.present & timeline.learned).all():
            x, labels = x[keep], labels[keep]
        bands = (np.frexp(x)[1] >> 3) - _ZERO_BAND
        bands *= x != 0
        groups = bands * np.intp(width) + labels
        n = np.bincount(groups)
        # Two passes, from a member of each group: equal values give exactly zero.
        mean = np.zeros(len(n))
        mean[groups] = x
        mean += np.bincount(groups, x - mean.take(groups)) / np.maximum(n, 1)
        m2 = np.bincount(groups, np.square(x - mean.take(groups)))
        for group in np.flatnonzero(n).tolist():
            band, label = divmod(group, width)
            moments = Moments(int(n[group]), float(mean[group]), float(m2[group]))
            into.moments[self.name, band + _ZERO_BAND, timeline.classes[label]] = moments

    def tally_one(self, value: float, label: str, into: Tally) -> None:
        band = math.frexp(value)[1] >> 3 if value else _ZERO_BAND
        into.moments[self.name, band, label] = Moments(1, value, 0.0)

    def score(self, column: Numbers, timeline: Timeline) -> Evidence:
        if timeline.learns:
            mean, variance, varies = self.normals(*self.running(column, timeline))
        else:
            mean, variance, varies = self._stored_normals(timeline.classes)[0]
        scores = column.values - mean
        scores *= scores
        scores /= variance
        scores += np.log(math.tau * variance)
        scores *= -0.5
        given = column.present & varies
        scores[:, ~given] = 0
        return Evidence(scores, given, np.zeros(len(column), bool))

    def score_one(self, value: float, classes: list[str]) -> RowEvidence:
        scores = [
            -0.5 * ((value - mean) * (value - mean) / variance + scale)
            for mean, variance, scale in self._stored_normals(classes)[1]
        ]
        return [scores] if scores else [], False

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        n, means, _ = self._stored(classes)
        _, variance, varies = self._stored_normals(classes)[0]
        return {
            "counts": n.astype(int).tolist(),
            "means": np.where(n > 0, means, np.array(None)).tolist(),
            "deviations": np.sqrt(np.where(varies, variance[:, 0], 0)).tolist(),
        }

    def _stored_normals(self, classes: list[str]) -> tuple[Normals, list[list[float]]]:
        """As arrays; and for single rows, each class's mean, variance and log scale as a list."""
        if self._cached is None or self._cached[0] != classes:
            with np.errstate(all="ignore"):
                mean, variance, varies = self.normals(*self._stored(classes)[:, :, None])
                lists = np.hstack([mean, variance, np.log(math.tau * variance)]).tolist()
            self._cached = classes, (mean, variance, varies), lists if varies[0] else []
        return self._cached[1:]

    def _stored(self, classes: list[str]) -> Floats:
        """The count, the mean and M2 of each class, as three rows."""
        merged = dict.fromkeys(classes, Moments())
        for (_, label), moments in sorted(self.moments.items()):
            if label in merged:
                merged[label] = merged[label].merge(moments)
        return np.array([*merged.values()], float).reshape(-1, 3).T

    def running(self, column: Numbers, timeline: Timeline) -> tuple[Floats, Floats, Floats]:
        n, shift, m2 = self._stored(timeline.classes)
        if not timeline.learns:
            return n[:, None], shift[:, None], m2[:, None]
        # Sums of squares cancel badly far from the mean, so each class is summed around its
        # stored mean or, failing that, its first value.
        x = np.where(column.present, column.values, 0)
        if not n.all():
            firsts = x.take((timeline.one_hot * column.present).argmax(axis=1))
            shift = np.where(n > 0, shift, firsts)
        gaps = (x - timeline.of_label(shift)) * column.present
        counts = timeline.running(n, column.present)
        sums = timeline.running(np.zeros_like(n), gaps)
        squares = timeline.running(m2, gaps * gaps)
        means = sums / np.maximum(counts, 1)
        return counts, means + shift[:, None], squares - sums * means

    def normals(self, n: Floats, mean: Floats, m2: Floats) -> Normals:
        total = n.sum(axis=0)
        centre = (n * mean).sum(axis=0) / total
        overall = (m2 + n * (mean - centre) ** 2).sum(axis=0) / total
        if self._variance == "shrunk":
            variance = (m2 + overall) / n
        else:
            variance = np.maximum(m2 / (n - (self._variance == "sample")), _FLOOR * overall)
        if n.min(initial=2) < 2:
            mean = np.where(n > 0, mean, centre)
            variance = np.where(n > 1, variance, overall)
        return mean, variance, overall > _CONSTANT * centre * centre + _TINY


@register
class GaussianSpec(FeatureSpec):
    kind: Literal["gaussian"] = "gaussian"

    numeric = True
    parser = NumberField
    statistics = Gaussian


class Binned(Categorical):
    """Bins are `[low, high)`, and the outer two are open-ended. Cells name them by position."""

    def configure(self, spec: Spec) -> None:
        super().configure(spec)
        options = spec.features[self.name]
        if not isinstance(options, BinnedSpec) or options.edges is None:
            raise SpecError(
                f"features.{self.name} has no bin edges: give edges, or a sample to fit them on"
            )
        # A missing number that is counted comes as minus infinity, and gets the first bin.
        self._extra = int(options.count_missing)
        self._edges = (np.finfo(float).min,) * self._extra + options.edges
        self.fixed_size = len(self._edges) + 1
        self._bins = [str(position) for position in range(self.fixed_size)]
        bounds = pairwise(["-inf", *(f"{edge:.10g}" for edge in options.edges), "inf"])
        names = options.names or tuple(f"[{low}, {high})" for low, high in bounds)
        self._shown = dict(zip(self._bins, (MISSING_NAME,) * self._extra + names, strict=True))

    def categories(self, column: Numbers) -> DictionaryColumn[str]:
        codes = np.searchsorted(self._edges, column.values, side="right")
        return DictionaryColumn(self._bins, np.where(column.present, codes, MISSING))

    def category(self, value: float) -> str:
        return self._bins[bisect_right(self._edges, value)]

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        found = super().describe(classes, len(self._bins))
        found["values"].sort(key=lambda item: int(item["value"]))
        for item in found["values"] + found["telling"]:
            item["value"] = self._shown[item["value"]]
        return found | {"telling": found["telling"][:top], "edges": [*self._edges[self._extra :]]}


@register
class BinnedSpec(CountedSpec):
    kind: Literal["binned"] = "binned"
    strategy: Live[Literal["equal_width", "equal_frequency", "kmeans"]] = "equal_frequency"
    bins: Live[int] = Field(default=10, ge=2, le=limits.BINS)
    edges: tuple[float, ...] | None = Field(default=None, max_length=limits.BINS - 1)
    names: Live[tuple[Name, ...] | None] = None
    count_missing: bool = False

    numeric = True
    discrete = True
    statistics = Binned
    settles = dict.fromkeys(("bins", "strategy"), ("edges",))

    @model_validator(mode="after")
    def _bins_are_distinct(self) -> Self:
        if any(low >= high for low, high in pairwise(self.edges or ())):
            raise ValueError("edges must rise")
        bins = self.bins if self.edges is None else len(self.edges) + 1
        if self.names is not None and not len(self.names) == len(set(self.names)) == bins:
            raise ValueError(f"{bins} bins need {bins} different names")
        return self

    def parser(self, name: str, spec: Spec) -> NumberField:
        return NumberField(name, spec).counting_missing(-np.inf if self.count_missing else None)

    @property
    def is_fitted(self) -> bool:
        return self.edges is not None

    def fitted(self, name: str, sample: Numbers | None) -> Self:
        if sample is None:
            return self
        if not len(numbers := sample.values[np.isfinite(sample.values)]):
            raise SpecError(f"features.{name}: the sample has no numbers to fit bins on")
        edges = fit_edges(numbers, self.strategy, self.bins)
        if self.names and len(self.names) != len(edges) + 1:
            raise SpecError(
                f"features.{name}: the sample fills only {len(edges) + 1} of the "
                f"{len(self.names)} named bins; give edges, or fewer bins"
            )
        return self.model_copy(update={"edges": edges})


def fit_edges(sample: Floats, strategy: str, bins: int) -> tuple[float, ...]:
    """No bin comes out empty, so there may be fewer than asked for."""
    values, counts = np.unique(sample, return_counts=True)
    if strategy == "equal_width":
        edges = np.linspace(values[0], values[-1], bins + 1)[1:-1]
        cuts, first = np.unique(np.searchsorted(values, edges), return_index=True)
        edges = edges[first]
    else:
        if len(values) <= bins:
            cuts = np.arange(1, len(values))
        else:
            cuts = _kmeans(values, counts, bins) if strategy == "kmeans" else _even(counts, bins)
        edges = (values[cuts - 1] + values[cuts]) / 2
    inner = ((edge, cut) for edge, cut in zip(edges, cuts, strict=True) if cut > 0)
    return tuple(_tidy(edge, values[cut - 1], values[cut]) for edge, cut in inner)


def _even(counts: Ints, bins: int) -> Ints:
    """Where to cut for equal shares. What a much-repeated value leaves is shared out afresh."""
    below = np.append(0, np.cumsum(counts))
    cuts = [0]
    for left in range(bins, 1, -1):
        target = below[cuts[-1]] + (below[-1] - below[cuts[-1]]) / left
        candidates = below[cuts[-1] + 1 : len(counts) - left + 2]
        cuts.append(cuts[-1] + 1 + int(np.abs(candidates - target).argmin()))
    return np.array(cuts[1:])


def _kmeans(values: Floats, counts: Ints, bins: int) -> Ints:
    """The cuts with the least squared error, by dynamic programming."""
    places = np.unique(np.linspace(0, len(values), _KMEANS_POINTS + 1).astype(int))
    x = (values - np.median(values)) / np.ptp(values)
    n, sums, squares = (np.append(0, np.cumsum(counts * x**p))[places] for p in range(3))
    size, total = n - n[:, None], sums - sums[:, None]
    cost = np.where(size > 0, squares - squares[:, None] - total**2 / np.maximum(size, 1), np.inf)
    best, starts = cost[0], []
    for _ in range(bins - 1):
        options = best[:, None] + cost
        best = options.min(axis=0)
        starts.append(options.argmin(axis=0))
    cuts = [len(places) - 1]
    for start in reversed(starts):
        cuts.append(start[cuts[-1]])
    return places[cuts[:0:-1]]


def _tidy(edge: float, below: float, above: float) -> float:
    """Drop rounding noise from an edge, as long as it parts the same two values."""
    return float(next(e for e in (float(f"{edge:.12g}"), edge, above) if below < e <= above))
