"""The model's state as values that merge: counts, moments and vector sums."""

from dataclasses import dataclass, field
from operator import add, neg
from typing import NamedTuple

Cell = tuple[str, str, str]  # feature, value, class
Band = tuple[str, int, str]  # feature, band of magnitude, class
VectorSum = tuple[int, ...]  # how many vectors, then their sum in each dimension; empty for none


class Moments(NamedTuple):
    """A count, a mean, and the sum of squared deviations from it."""

    n: int = 0
    mean: float = 0.0
    m2: float = 0.0

    def merge(self, other: "Moments") -> "Moments":
        """Chan's formula; with `other` negated, its inverse. commit.lua does the same."""
        n = self.n + other.n
        if n <= 0:
            return Moments()
        if self.n == 0:
            return other
        gap = other.mean - self.mean
        m2 = self.m2 + other.m2 + gap * gap * self.n * other.n / n
        if n == 1 or m2 < self.m2 * 1e-13:  # all that a removal left is rounding
            m2 = 0.0
        return Moments(n, self.mean + gap * other.n / n, m2)

    def __neg__(self) -> "Moments":
        return Moments(-self.n, self.mean, -self.m2)


def add_vectors(one: VectorSum, other: VectorSum) -> VectorSum:
    """With `other` negated, this takes it out. merge.lua does the same."""
    total = tuple(map(add, one, other)) if one and other else one or other
    return total if total and total[0] > 0 else ()


@dataclass
class Tally:
    """What some rows add up to; or, given to `Classifier.set`, new values for those cells."""

    classes: dict[str, int] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # each class as first written
    counts: dict[Cell, int] = field(default_factory=dict)
    moments: dict[Band, Moments] = field(default_factory=dict)
    memory: dict[str, str] = field(default_factory=dict)  # overwritten, not summed; "" deletes
    vectors: dict[Cell, VectorSum] = field(default_factory=dict)  # the cell's value is ""

    def __len__(self) -> int:
        """Its cells, where a vector sum counts for as many as take as long to store."""
        cells = len(self.classes) + len(self.counts) + len(self.moments) + len(self.memory)
        return cells + sum(len(total) // 16 + 1 for total in self.vectors.values())

    def __iadd__(self, other: "Tally") -> "Tally":
        for label, n in other.classes.items():
            self.classes[label] = self.classes.get(label, 0) + n
        sums = {
            c: self.counts[c] + other.counts[c] for c in self.counts.keys() & other.counts.keys()
        }
        self.counts |= other.counts
        self.counts |= sums
        for band, moments in other.moments.items():
            self.moments[band] = self.moments.get(band, Moments()).merge(moments)
        for cell, total in other.vectors.items():
            self.vectors[cell] = add_vectors(self.vectors.get(cell, ()), total)
        self.names = other.names | self.names
        self.memory |= other.memory
        return self

    def __neg__(self) -> "Tally":
        """What takes those rows out again. Names and memory are no sums, so it has none.

        Add it only to a tally that holds the rows: moments and vector sums stop at zero.
        """
        return Tally(
            {label: -n for label, n in self.classes.items()},
            counts={cell: -n for cell, n in self.counts.items()},
            moments={band: -moments for band, moments in self.moments.items()},
            vectors={cell: tuple(map(neg, total)) for cell, total in self.vectors.items()},
        )
