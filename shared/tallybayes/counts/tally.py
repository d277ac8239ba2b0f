"""What rows add up to, as values that merge: counts and moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from tallybayes.counts.keys import LAST_KEY, Keys, between, firsts, owners, stable_sort
from tallybayes.data.columns import Ints

Band = tuple[str, int, str]  # feature, band of magnitude, class
Place = tuple[str, int]  # table, key


class Moments(NamedTuple):
    """A count, a mean, and the sum of squared deviations from it."""

    n: int = 0
    mean: float = 0.0
    m2: float = 0.0

    def merge(self, other: "Moments") -> "Moments":
        """Chan's formula; with `other` negated, its inverse."""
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


@dataclass(eq=False, slots=True)
class Cells:
    """Some counters of one table. A cell is a key and a class; they come in that order, once each.

    No one changes the arrays, so they may be shared.
    """

    keys: Keys
    classes: Ints  # positions in `labels`
    amounts: Ints
    labels: Sequence[str]  # sorted
    spellings: Mapping[int, str]  # by key, for the values that people may want to read

    @classmethod
    def summing(
        cls,
        keys: Keys,
        classes: Ints,
        amounts: Ints,
        labels: Sequence[str],
        spellings: Mapping[int, str],
    ) -> Self:
        """From amounts in any order. A label may be listed twice, which merges the two."""
        merged = sorted({*labels})
        places = {label: at for at, label in enumerate(merged)}
        classes = np.array([places[label] for label in labels], np.intp).take(classes)
        order = keys.argsort(kind="stable")  # they tend to come as a few sorted runs
        cells = owners(firsts(keys.take(order))) * len(merged) + classes.take(order)
        within, cells = stable_sort(cells)
        order, starts = order.take(within), firsts(cells)[:-1]
        sums = np.add.reduceat(amounts.take(order), starts)
        kept = order.take(starts[sums != 0])
        return cls(keys.take(kept), classes.take(kept), sums[sums != 0], merged, spellings)

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: "Cells") -> "Cells":
        return Cells.summing(
            np.concatenate([self.keys, other.keys]),
            np.concatenate([self.classes, other.classes + len(self.labels)]),
            np.concatenate([self.amounts, other.amounts]),
            [*self.labels, *other.labels],
            {**self.spellings, **other.spellings},
        )

    def __neg__(self) -> "Cells":
        return Cells(self.keys, self.classes, -self.amounts, self.labels, {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cells) and not len(self + -other)

    def take(self, at: Ints | slice) -> "Cells":
        keys = self.keys[at]
        spellings = spellings_of(keys, self.spellings, np.fromiter(self.spellings, np.uint64))
        return Cells(keys, self.classes[at], self.amounts[at], self.labels, spellings)


def spellings_of(keys: Keys, spellings: Mapping[int, str], spelt: Keys) -> dict[int, str]:
    """Those that belong to some sorted keys. `spelt` has the keys of all that might."""
    if not len(keys):
        return {}
    found = spelt.compress(keys.take(keys.searchsorted(spelt), mode="clip") == spelt)
    return {key: spellings[key] for key in found.tolist()}


class KeyRange(NamedTuple):
    """A part of a model's counters, which are ordered by their table's name and then by key.

    The classes come before them all, and a feature's moments lie at its first key.
    """

    start: Place = ("", 0)
    end: Place | None = None  # the first place past it

    @property
    def has_classes(self) -> bool:
        return self.start == ("", 0)

    def has_moments(self, feature: str) -> bool:
        return self.start <= (feature, 0) and (self.end is None or (feature, 0) < self.end)

    def keys_of(self, table: str) -> tuple[int, int] | None:
        """The first and the last of that table's keys that it holds."""
        if table < self.start[0] or (self.end and self.end <= (table, 0)):
            return None
        first = self.start[1] if table == self.start[0] else 0
        return first, self.end[1] - 1 if self.end and table == self.end[0] else LAST_KEY


EVERYTHING = KeyRange()


@dataclass
class Tally:
    """What some rows add up to. A whole model is the tally of all its rows."""

    classes: dict[str, int] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # each class as first written
    counts: dict[str, Cells] = field(default_factory=dict)  # by table
    moments: dict[Band, Moments] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)  # overwritten, not summed; "" deletes

    def __len__(self) -> int:
        return self.counters + len(self.classes) + len(self.parameters)

    @property
    def counters(self) -> int:
        return sum(map(len, self.counts.values())) + len(self.moments)

    def count(self, table: str, cells: Cells) -> None:
        if len(cells):
            self.counts[table] = self.counts[table] + cells if table in self.counts else cells

    def __iadd__(self, other: "Tally") -> "Tally":
        for label, n in other.classes.items():
            self.classes[label] = self.classes.get(label, 0) + n
        for table, cells in other.counts.items():
            self.count(table, cells)
        for band, moments in other.moments.items():
            self.moments[band] = self.moments.get(band, Moments()).merge(moments)
        self.names = other.names | self.names
        self.parameters |= other.parameters
        return self

    def __neg__(self) -> "Tally":
        """What takes those rows out of a model: only the sums, so no names or parameters."""
        return Tally(
            {label: -n for label, n in self.classes.items()},
            counts={table: -cells for table, cells in self.counts.items()},
            moments={band: -moments for band, moments in self.moments.items()},
        )

    def within(self, span: KeyRange) -> "Tally":
        """Its counters in that range. Parameters are no counters."""
        part = Tally(self.classes, self.names) if span.has_classes else Tally()
        for table, cells in self.counts.items():
            if keys := span.keys_of(table):
                part.count(table, cells.take(between(cells.keys, *keys)))
        part.moments = {band: m for band, m in self.moments.items() if span.has_moments(band[0])}
        return part

    def relabelled(self, old: str, new: str | None) -> "Tally":
        """With one class's counters under another name, where they may merge; or without them."""
        result = Tally(parameters=dict(self.parameters))
        for label, n in self.classes.items():
            if now := new if label == old else label:
                result += Tally({now: n}, {now: self.names.get(now, now)})
        for (name, band, label), moments in self.moments.items():
            if now := new if label == old else label:
                merged = result.moments.get((name, band, now), Moments()).merge(moments)
                result.moments[name, band, now] = merged
        for table, cells in self.counts.items():
            if old in cells.labels and new:
                labels = [new if label == old else label for label in cells.labels]
                cells = Cells.summing(
                    cells.keys, cells.classes, cells.amounts, labels, cells.spellings
                )
            elif old in cells.labels:
                cells = cells.take(np.flatnonzero(cells.classes != cells.labels.index(old)))
            result.count(table, cells)
        return result
