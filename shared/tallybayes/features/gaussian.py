"""A number, modelled by a normal density for each class."""

import math
from typing import Any, Literal

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.tally import Moments, Tally
from tallybayes.data.columns import Floats, Mask, Numbers
from tallybayes.data.parsers import NumberField
from tallybayes.features.base import Evidence, Feature
from tallybayes.spec import FeatureSpec, Spec, register

# Moments are kept apart by band of magnitude (binary exponent // 8), so that taking a wild
# outlier out again leaves the others' variance intact. Zero has no exponent, so its own band.
_ZERO_BAND = -136
_FLOOR = 1e-9  # of the overall variance, for a class whose values are all alike
_CONSTANT = 1e-26  # a variance under this share of the squared mean is only rounding
_TINY = 1e-290


@register
class GaussianSpec(FeatureSpec):
    kind: Literal["gaussian"] = "gaussian"

    numeric = True

    def parser(self, name: str, spec: Spec) -> NumberField:
        return NumberField(name, spec)

    def statistics(self, name: str, spec: Spec) -> "Gaussian":
        return Gaussian(name, spec)


class Gaussian(Feature[Numbers]):
    def configure(self, spec: Spec) -> None:
        self._variance = spec.variance

    def changed(self) -> None:
        self._curves: tuple[list[str], list[list[float]]] | None = None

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
            into.moments[self.name, band + _ZERO_BAND, timeline.classes[label]] = Moments(
                int(n[group]), float(mean[group]), float(m2[group])
            )

    def tally_one(self, value: float, label: str, into: Tally) -> None:
        band = math.frexp(value)[1] >> 3 if value else _ZERO_BAND
        into.moments[self.name, band, label] = Moments(1, value, 0.0)

    def score(self, column: Numbers, timeline: Timeline) -> Evidence:
        mean, variance, varies = self._normals(*self._running(column, timeline))
        scores = column.values - mean
        scores *= scores
        scores /= variance
        scores += np.log(math.tau * variance)
        scores *= -0.5
        given = column.present & varies
        scores[:, ~given] = 0
        return Evidence(scores, given, np.zeros(len(column), bool))

    def score_one(self, value: float, classes: list[str]) -> tuple[list[float] | None, bool]:
        if self._curves is None or self._curves[0] != classes:
            with np.errstate(all="ignore"):
                mean, variance, varies = self._normals(*self._stored(classes)[:, :, None])
                curves = np.hstack([mean, variance, np.log(math.tau * variance)])
            self._curves = classes, curves.tolist() if varies[0] else []
        return [
            -0.5 * ((value - mean) * (value - mean) / variance + scale)
            for mean, variance, scale in self._curves[1]
        ] or None, False

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        n, means, m2 = self._stored(classes)
        _, variance, varies = self._normals(n[:, None], means[:, None], m2[:, None])
        deviations = np.sqrt(variance[:, 0]) if varies[0] else np.zeros(len(classes))
        return {
            "counts": n.astype(int).tolist(),
            "means": [
                mean if count else None for count, mean in zip(n, means.tolist(), strict=True)
            ],
            "deviations": deviations.tolist(),
        }

    def _stored(self, classes: list[str]) -> Floats:
        """The count, the mean and M2 of each class, as three rows."""
        merged = dict.fromkeys(classes, Moments())
        for (_, label), moments in sorted(self.moments.items()):
            if label in merged:
                merged[label] = merged[label].merge(moments)
        return np.array([*merged.values()], float).reshape(-1, 3).T

    def _running(self, column: Numbers, timeline: Timeline) -> tuple[Floats, Floats, Floats]:
        n, shift, m2 = self._stored(timeline.classes)
        if not timeline.learns:
            return n[:, None], shift[:, None], m2[:, None]
        # Sums of squares cancel badly far from the mean, so each class is summed around its
        # stored mean or, failing that, its first value.
        x = np.where(column.present, column.values, 0)
        if not n.all():
            firsts = x.take((timeline.one_hot * column.present).argmax(axis=1))
            shift = np.where(n > 0, shift, firsts)
        gaps = (x - shift.take(timeline.labels)) * column.present
        counts = timeline.running(n, column.present)
        sums = timeline.running(np.zeros_like(n), gaps)
        squares = timeline.running(m2, gaps * gaps)
        means = sums / np.maximum(counts, 1)
        sums *= means
        squares -= sums
        means += shift[:, None]
        return counts, means, squares

    def _normals(self, n: Floats, mean: Floats, m2: Floats) -> tuple[Floats, Floats, Mask]:
        """Each class's mean and variance, and whether the feature varies at all."""
        total = n.sum(axis=0)
        centre = (n * mean).sum(axis=0) / total
        between = mean - centre
        between *= between
        between *= n
        between += m2
        overall = between.sum(axis=0) / total
        if self._variance == "shrunk":
            variance = (m2 + overall) / n
        else:
            variance = np.maximum(m2 / (n - (self._variance == "sample")), _FLOOR * overall)
        if n[:, 0].min(initial=2) < 2:  # counts only grow along a batch
            mean = np.where(n > 0, mean, centre)
            variance = np.where(n > 1, variance, overall)
        return mean, variance, overall > _CONSTANT * centre * centre + _TINY
