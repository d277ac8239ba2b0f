"""What every feature kind provides.

A kind is one module. It registers a `FeatureSpec`, which holds its options and names its parser
and its `Feature`. A kind whose cells are integers starts from `Counted`, and then needs
only `tally` and `score`.
"""

import copy
import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tallybayes.counts.keys import Keys, firsts, keys_of, stable_sort
from tallybayes.counts.running import Timeline
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cells, Moments, Tally
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask
from tallybayes.spec import Alpha, FeatureSpec, Live, Positive, Spec

C = TypeVar("C")

FEW_CLASSES = 48  # up to here, plain Python is quicker than NumPy for a single row


class Evidence(NamedTuple):
    log_likelihood: Floats  # by class and row; zero where the feature is skipped
    given: Mask  # by row: the feature was not skipped
    unseen: Mask  # by row: it had a value that the model had never met
    novelty: Floats | None = None  # by row, from a kind that measures it; NaN where it cannot
    terms: Floats | None = None  # by `Feature.term_names`, class and row


# `Evidence` of one row: the scores by class of each term, or no terms if skipped; and `unseen`.
RowEvidence = tuple[list[Any], bool]


class Feature(ABC, Generic[C]):
    """One feature's counters and likelihood. Its cells are keyed by a value and a class."""

    # If it has several terms to weigh. The first is its log likelihood; the rest start at weight 0.
    term_names: tuple[str, ...] = ()
    counts_several_labels = False  # `tally` takes a timeline in which a row has several classes

    def __init__(self, name: str, spec: Spec) -> None:
        self.name = name
        # Its counters, which the model's state keeps up to date.
        self.tables: dict[str, Counts] = {}
        self.moments: dict[tuple[int, str], Moments] = {}  # by band and class
        options = spec.features.get(name)  # adaptive mode's pairs are no feature of the spec
        self.column_of: Any = options and options.parser(name, spec).of
        self.configure(spec)
        self.changed()

    @abstractmethod
    def configure(self, spec: Spec) -> None:
        """Take the settings that can change while the counters stay."""

    def changed(self) -> None:
        """Its counters or its settings have changed, so anything cached is stale."""

    @abstractmethod
    def tally(self, column: C, timeline: Timeline, into: Tally) -> None:
        """Sum up the rows that the timeline learns."""

    @abstractmethod
    def score(self, column: C, timeline: Timeline) -> Evidence:
        """Each row's log likelihood, from the counters as that row meets them."""

    def working_set(self, column: C, classes: int) -> Floats | float:
        """By row, how much `score` holds for each class, where one token of a text is 1."""
        return 0.25

    def scratch(self) -> Self:
        """A copy to add to and score with."""
        other = copy.copy(self)
        other.tables = {name: table.scratch() for name, table in self.tables.items()}
        other.moments = dict(self.moments)
        return other

    def tokens(self, value: Any) -> Sequence[str]:
        """Those of one clean value, if it is a bag of them."""
        return ()

    def tally_one(self, value: Any, label: str, into: Tally) -> None:
        """`tally` for a single row. Override it for speed."""
        self.tally(self.column_of([value]), Timeline([label], np.zeros(1, np.intp)), into)

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        """`score` for a single row. Override it for speed."""
        with np.errstate(all="ignore"):
            found = self.score(self.column_of([value]), Timeline.fixed(classes, 1))
        terms = found.log_likelihood[None] if found.terms is None else found.terms
        scores = [*map(as_row_scores, terms[:, :, 0])] if found.given[0] else []
        return scores, bool(found.unseen[0])

    def novelty_one(self, value: Any, classes: list[str]) -> float | None:
        """`Evidence.novelty` for a single row."""
        return None

    def contributions(self, value: Any, classes: list[str]) -> Iterable[tuple[str, Floats]]:
        """For an explanation: what each part of one value, such as a word, adds to the scores."""
        return ()

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        """What it has learned, for people to read. Lists follow `classes`."""
        return {}

    def overflow(self) -> Cells | None:
        """The cells to prune, if it holds too many values."""
        return None


def side_table(feature: str, job: str) -> str:
    """The name of a further table of a feature. No feature's name starts with a space."""
    return f" {job} of {feature}"


def as_row_scores(scores: Floats) -> Any:
    """One row's scores by class, in the form that is quickest to add up."""
    return scores.tolist() if len(scores) <= FEW_CLASSES else scores


# What the kinds that count values share.


class CountedSpec(FeatureSpec):
    alpha: Live[Alpha | None] = None


class PrunedSpec(CountedSpec):
    """For an open set of values."""

    max_values: Live[Positive] = 1_000_000


class Counted(Feature[C]):
    """A feature whose cells are integers."""

    table: type[Counts] = Counts
    fixed_size: int | None = None  # V, the number of values, where it does not grow
    _width: int | None = None  # what stands for V in the smoothing, if anything does

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self.counts = self.tables[name] = self.table()

    def configure(self, spec: Spec) -> None:
        options = spec.features.get(self.name)
        alpha: float | None = getattr(options, "alpha", None)
        self.alpha = spec.alpha if alpha is None else alpha
        self.max_values: int | None = getattr(options, "max_values", None)

    def scratch(self) -> Self:
        other = super().scratch()
        other.counts = other.tables[self.name]
        return other

    def overflow(self) -> Cells | None:
        if self.max_values is None or self.counts.distinct <= self.max_values:
            return None
        # A tenth more than needed, so that the search is rare.
        return self.counts.rarest(self.counts.distinct - self.max_values + self.max_values // 10)

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        """P(value | class), by class and value."""
        counts, totals = self.counts.block(values, classes), self.counts.totals(classes)
        return self._smoothed(counts[:, :-1], totals[:, None], self.counts.distinct)

    def _smoothed(self, counts: Floats, totals: Floats, known: Floats | float) -> Floats:
        size = self.fixed_size or known
        return smoothed(counts, totals, self.alpha, self._width or size, size)

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        totals = self.counts.value_totals()
        values = heapq.nsmallest(max(top, 5000), totals, lambda value: (-totals[value], value))
        counts = self.counts.block(values, classes)[:, :-1]
        probabilities = self.probabilities(values, classes)
        # A value is telling by its term in the divergence of one class from the mean of all.
        ratio = np.maximum(probabilities / probabilities.mean(axis=0), 1e-300)
        pull = probabilities * np.log(ratio) * (counts > 0)
        favours = pull.argmax(axis=0)
        commonest = zip(values[:top], counts.T.astype(int), probabilities.T, strict=False)
        listed = [
            {"value": value, "counts": n.tolist(), "probabilities": p.tolist()}
            for value, n, p in commonest
        ]
        telling = [
            {"value": values[i], "class": favours[i], "lift": float(ratio[favours[i], i])}
            for i in np.argsort(-pull.max(axis=0), kind="stable")[:top]
            if pull[favours[i], i] > 0
        ]
        return {"distinct": len(totals), "values": listed, "telling": telling}

    def count(
        self, values: DictionaryColumn[str], labels: Ints, classes: list[str], spelt: bool = True
    ) -> Cells:
        """One for each value that has a label."""
        keys = keys_of(values.values)
        order = keys.argsort()
        codes = values.spread(order.argsort(), MISSING)
        cells = sum_cells(keys.take(order), codes, labels, classes)
        if spelt:
            known = self.counts.spellings
            if new := {key for key in cells.keys.tolist() if key not in known}:
                found = zip(keys.tolist(), values.values, strict=True)
                cells.spellings = {key: value for key, value in found if key in new}
        return cells

    def score_values(
        self, values: DictionaryColumn[str], timeline: Timeline, rows: Floats, size: int | None
    ) -> Evidence:
        """`log P(value | class)`, from each class's stored `rows`. `size` is V, if it is fixed."""
        counts = self.counts.block(values.values, timeline.classes)
        if timeline.learns:
            counts = timeline.running_by_value(counts, values)
        seen = np.asarray(counts.any(axis=0))
        given = seen if timeline.learns else seen.take(values.codes)
        unseen = values.present & ~given
        known = size or timeline.vocabulary(self.counts.distinct, unseen.nonzero()[0])
        scores = np.log(self._smoothed(counts, timeline.running(rows, values.present), known))
        scores[:, ~seen] = 0
        # While the counts stand still, each distinct value is scored once.
        return Evidence(scores if timeline.learns else scores.take(values.codes, 1), given, unseen)


def sum_cells(
    keys: Keys, codes: Ints, labels: Ints, classes: list[str], times: Ints | None = None
) -> Cells:
    """Count items by their position among the sorted keys and their class, where they have both."""
    numbers = codes * len(classes) + labels
    if not (keep := (codes | labels) >= 0).all():
        numbers, times = numbers[keep], None if times is None else times[keep]
    if len(keys) * len(classes) <= 8 * len(numbers):
        sums = np.bincount(numbers, times).astype(np.intp, copy=False)
        cells = sums.nonzero()[0]
        sums = sums.take(cells)
    else:
        order, numbers = stable_sort(numbers)
        bounds = firsts(numbers)
        cells = numbers.take(bounds[:-1])
        sums = np.diff(bounds) if times is None else np.add.reduceat(times[order], bounds[:-1])
    positions = cells // max(len(classes), 1)
    return Cells(keys.take(positions), cells - positions * len(classes), sums, classes, {})


def smoothed(
    counts: Floats, totals: Floats, alpha: float, width: Floats | float, known: Floats | float
) -> Floats:
    """`(n + α) / (total + α·width)`, where 0/0 is one over the number of `known` values."""
    shares: Floats = counts + alpha
    shares /= totals + alpha * width
    if alpha == 0:
        return np.where(totals == 0, np.divide(1, known), shares)
    return shares
