"""What every feature kind provides.

A kind is one module. It registers a `FeatureSpec`, which holds its options and names its parser
and its `Feature`. A kind whose cells are integers starts from `counted.Counted`, and then needs
only `tally` and `score`.
"""

import copy
import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tallybayes.counts.running import Timeline
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cell, Tally
from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints, Mask
from tallybayes.spec import FeatureSpec, Live, Spec
from tallybayes.spec.kinds import Alpha, Positive

C = TypeVar("C")

FEW_CLASSES = 48  # up to here, plain Python is quicker than NumPy for a single row
_BYTES_PER_CELL = 250


class Evidence(NamedTuple):
    log_likelihood: Floats  # by class and row; zero where the feature is skipped
    given: Mask  # by row: the feature was not skipped
    unseen: Mask  # by row: it held a value that the model had never met
    novelty: Floats | None = None  # by row, from a kind that measures it; NaN where it cannot
    terms: Floats | None = None  # by `Feature.term_names`, class and row; they add up to the first


class Feature(ABC, Generic[C]):
    """One feature's counters and likelihood. Its cells are keyed by a value and a class."""

    # If its log likelihood is a sum of several terms, each of which is to learn a weight.
    term_names: tuple[str, ...] = ()

    def __init__(self, name: str, spec: Spec) -> None:
        self.name = name
        own = spec.features.get(name)  # adaptive mode's pairs are no feature of the spec
        self._column_of: Any = own and own.parser(name, spec).of
        self.configure(spec)

    @abstractmethod
    def configure(self, spec: Spec) -> None:
        """Take the settings that can change while the counters stay."""

    @abstractmethod
    def get(self, value: Any, label: str) -> Any:
        """One cell."""

    @abstractmethod
    def set(self, label: str, amounts: dict[Any, Any]) -> None:
        """Overwrite some of one class's cells, by value. Zero deletes."""

    @abstractmethod
    def dump(self, into: Tally) -> None:
        """Copy out every cell."""

    @abstractmethod
    def tally(self, column: C, timeline: Timeline, into: Tally) -> None:
        """Sum up the rows that the timeline learns."""

    @abstractmethod
    def score(self, column: C, timeline: Timeline) -> Evidence:
        """Each row's log likelihood, from the counters as that row meets them."""

    @abstractmethod
    def size(self) -> int:
        """How many cells it holds."""

    @property
    def nbytes(self) -> int:
        """Roughly the memory that its cells take."""
        return _BYTES_PER_CELL * self.size()

    def working_set(self, column: C, classes: int) -> Floats | float:
        """By row, how much `score` holds for each class, where one token of a text is 1."""
        return 0.25

    def add(self, label: str, amounts: dict[Any, int]) -> None:
        """Add to some of one class's integer cells, by value."""
        self.set(label, {value: max(self.get(value, label) + n, 0) for value, n in amounts.items()})

    def write(self, cells: Sequence[tuple[tuple[str, Any, str], Any]], adding: bool) -> None:
        """`set` or `add` for the items of a tally, of any classes. Override it for speed."""
        by_class: dict[str, dict[Any, Any]] = defaultdict(dict)
        for (_, value, label), amount in cells:
            by_class[label][value] = amount
        for label, amounts in by_class.items():
            (self.add if adding else self.set)(label, amounts)

    def scratch(self) -> Self:
        """A copy to add to and score with. One that can grow large should make it cheaply."""
        return copy.deepcopy(self)

    def tally_one(self, value: Any, label: str, into: Tally) -> None:
        """`tally` for a single row. Override it for speed."""
        self.tally(self._column_of([value]), Timeline([label], np.zeros(1, np.intp)), into)

    def score_one(self, value: Any, classes: list[str]) -> tuple[Sequence[float] | None, bool]:
        """`score` for a single row: the log likelihoods, if given, and whether it was unseen."""
        with np.errstate(all="ignore"):
            scores, given, unseen, *_ = self.score(
                self._column_of([value]), Timeline.still(classes, 1)
            )
        return as_row_scores(scores[:, 0]) if given[0] else None, bool(unseen[0])

    def terms_one(self, value: Any, classes: list[str]) -> tuple[Sequence[Any] | None, bool]:
        """`score_one` with a row of scores for each of `term_names`. Override it for speed."""
        with np.errstate(all="ignore"):
            found = self.score(self._column_of([value]), Timeline.still(classes, 1))
        assert found.terms is not None
        terms = [*map(as_row_scores, found.terms[:, :, 0])] if found.given[0] else None
        return terms, bool(found.unseen[0])

    def novelty_one(self, value: Any, classes: list[str]) -> float | None:
        """`Evidence.novelty` for a single row."""
        return None

    def contributions(self, value: Any, classes: list[str]) -> Iterable[tuple[str, Floats]]:
        """For an explanation: what each part of one value, such as a word, adds to the scores."""
        return ()

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        """What it has learned, for people to read. Lists follow `classes`."""
        return {}

    def overflow(self) -> Iterator[tuple[Cell, int]]:
        """The cells to prune, if it holds too many values."""
        return iter(())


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

    def __init__(self, name: str, spec: Spec) -> None:
        self.counts = Counts()
        super().__init__(name, spec)

    def configure(self, spec: Spec) -> None:
        own = spec.features[self.name]
        alpha: float | None = getattr(own, "alpha", None)
        self.alpha = spec.alpha if alpha is None else alpha
        self.max_values: int | None = getattr(own, "max_values", None)

    def get(self, value: str, label: str) -> int:
        return self.counts.get(value, label)

    def set(self, label: str, amounts: dict[str, int]) -> None:
        self.counts.set(label, amounts)

    def add(self, label: str, amounts: dict[str, int]) -> None:
        self.counts.add(label, amounts)

    def scratch(self) -> Self:
        other = copy.copy(self)
        other.counts = self.counts.scratch()
        return other

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes

    def dump(self, into: Tally) -> None:
        into.counts.update(((self.name, value, label), n) for value, label, n in self.counts)

    def size(self) -> int:
        return len(self.counts)

    def overflow(self) -> Iterator[tuple[Cell, int]]:
        held = self.counts.distinct
        if self.max_values is not None and held > self.max_values:
            # A tenth more than needed, so that the search is rare.
            for value, label, n in self.counts.rarest(
                held - self.max_values + self.max_values // 10
            ):
                yield (self.name, value, label), n

    def probabilities(self, values: list[str], classes: list[str]) -> Floats:
        """P(value | class), by class and value."""
        size = self.counts.distinct
        counts, totals = self.counts.block(values, classes), self.counts.totals(classes)
        return smoothed(counts[:, :-1], totals[:, None], self.alpha, size, size)

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        totals = self._readable(self.counts.value_totals)
        values = heapq.nsmallest(max(top, 5000), totals, lambda value: (-totals[value], value))
        counts = self.counts.block(values, classes)[:, :-1]
        probabilities = self.probabilities(values, classes)
        # A value is telling by its term in the divergence of one class from the mean of all.
        ratio = np.maximum(probabilities / probabilities.mean(axis=0), 1e-300)
        pull = probabilities * np.log(ratio) * (counts > 0)
        favours = pull.argmax(axis=0)
        return {
            "distinct": len(totals),
            "values": [
                {
                    "value": value,
                    "counts": counts[:, i].astype(int).tolist(),
                    "probabilities": probabilities[:, i].tolist(),
                }
                for i, value in enumerate(values[:top])
            ],
            "telling": [
                {"value": values[i], "class": favours[i], "lift": float(ratio[favours[i], i])}
                for i in np.argsort(-pull.max(axis=0), kind="stable")[:top]
                if pull[favours[i], i] > 0
            ],
        }

    def _readable(self, totals: dict[str, int]) -> dict[str, int]:
        """Those of the values that would mean something to a reader."""
        return totals

    def _count(
        self,
        items: DictionaryColumn[str],
        labels: Ints,
        times: Ints | None,
        classes: list[str],
        into: Tally,
    ) -> None:
        keep = items.present & (labels != MISSING)
        keys = items.codes * len(classes) + labels
        if not keep.all():
            keys, times = keys[keep], None if times is None else times[keep]
        if len(items.values) * len(classes) <= 8 * len(keys):
            sums = np.bincount(keys, times)
            cells = np.flatnonzero(sums)
            sums = sums[cells]
        else:
            cells, keys = np.unique(keys, return_inverse=True)
            sums = np.bincount(keys, times)
        codes, owners = np.divmod(cells, len(classes))
        values = map(items.values.__getitem__, codes.tolist())
        found = zip(repeat(self.name), values, map(classes.__getitem__, owners.tolist()))
        into.counts.update(zip(found, sums.astype(np.int64).tolist(), strict=True))


def smoothed(
    counts: Floats, totals: Floats, alpha: float, width: Floats | float, known: Floats | float
) -> Floats:
    """`(n + α) / (total + α·width)`, where 0/0 is one over the number of `known` values."""
    shares: Floats = counts + alpha
    shares /= totals + alpha * width
    if alpha == 0:
        return np.where(totals == 0, np.divide(1, known), shares)
    return shares
