"""Clean columns, and the batch of rows that they make up."""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
T = TypeVar("T")
U = TypeVar("U", bound=Hashable)

MISSING = -1


@dataclass(frozen=True, eq=False)
class DictionaryColumn(Generic[T]):
    """Each distinct value once, and for each row its position there, or MISSING."""

    values: list[T]
    codes: Ints

    @classmethod
    def of(cls, items: Sequence[T | None]) -> Self:
        index: dict[Any, int] = defaultdict(count().__next__, {None: MISSING})
        # Packing the codes is the quickest way from Python integers to an array.
        codes = bytearray(struct.pack(f"{len(items)}n", *map(index.__getitem__, items)))
        return cls(list(index)[1:], np.frombuffer(codes, np.intp))

    @classmethod
    def repeat(cls, item: T | None, size: int) -> Self:
        if item is None:
            return cls([], np.full(size, MISSING))
        return cls([item], np.zeros(size, np.intp))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        merged = cls.of([value for part in parts for value in part.values])
        codes, start = [], 0
        for part in parts:
            codes.append(part.spread(merged.codes[start : start + len(part.values)], MISSING))
            start += len(part.values)
        return cls(merged.values, np.concatenate(codes))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> T | None:
        code = self.codes[row]
        return None if code == MISSING else self.values[code]

    @cached_property
    def present(self) -> Mask:
        return self.codes > MISSING

    def frequencies(self) -> list[tuple[T, int]]:
        """Each value that some row has, with the number of its rows."""
        if not self.values:
            return []
        counts = np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:].tolist()
        return [(value, n) for value, n in zip(self.values, counts, strict=True) if n]

    def spread(self, per_value: Any, missing: Any) -> NDArray[Any]:
        """Turn one figure for each value into one for each row."""
        return np.append(np.asarray(per_value, type(missing)), missing).take(self.codes)

    def map(self, convert: Callable[[T], U | None]) -> "DictionaryColumn[U]":
        """Convert each distinct value once, merging those that come out the same."""
        converted: DictionaryColumn[U] = DictionaryColumn.of(list(map(convert, self.values)))
        if len(converted.values) == len(self.values):
            return DictionaryColumn(converted.values, self.codes)
        return DictionaryColumn(converted.values, self.spread(converted.codes, MISSING))

    def take(self, rows: Ints) -> Self:
        """Those rows, holding only the values that they use."""
        codes = self.codes.take(rows)
        used = np.zeros(len(self.values) + 1, bool)
        used[codes] = True
        if used[:-1].all():
            return type(self)(self.values, codes)
        renumbered = np.cumsum(used) - 1
        renumbered[MISSING] = MISSING
        kept = [self.values[code] for code in np.flatnonzero(used[:-1]).tolist()]
        return type(self)(kept, renumbered.take(codes))

    def to_list(self) -> list[T | None]:
        values: list[T | None] = np.fromiter([*self.values, None], object).take(self.codes).tolist()
        return values


@dataclass(frozen=True, eq=False)
class Numbers:
    """Floats, with NaN for missing."""

    values: Floats

    @classmethod
    def of(cls, items: Sequence[float | None]) -> Self:
        return cls(np.array(items, np.float64))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.values for part in parts]))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row: int) -> float | None:
        return None if math.isnan(self.values[row]) else float(self.values[row])

    @cached_property
    def present(self) -> Mask:
        return ~np.isnan(self.values)

    def take(self, rows: Ints) -> Self:
        return type(self)(self.values.take(rows))

    def to_list(self) -> list[float | None]:
        items: list[float | None] = self.values.tolist()
        for row in np.flatnonzero(~self.present).tolist():
            items[row] = None
        return items


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """So many positions from each start, one run after another."""
    positions: Ints = (starts + sizes - sizes.cumsum()).repeat(sizes)
    positions += np.arange(len(positions))
    return positions


class Column(Protocol):
    """One feature's clean values. A kind may use one of the types above, or bring another."""

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self: ...

    def __len__(self) -> int: ...

    @property
    def present(self) -> Mask:
        """By row: the value is not missing."""

    def take(self, rows: Ints) -> Self: ...

    def to_list(self) -> list[Any]:
        """The values as an id's record keeps them. The parser's `of` reads them back."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows as columns. Everything past the edge of the system works on these."""

    features: dict[str, Column]
    labels: DictionaryColumn[str]  # as written; the classifier folds them
    ids: DictionaryColumn[str]
    unknown: DictionaryColumn[tuple[str, ...]]  # the fields of each row that the spec does not know
    parent: Any = None  # the `ParentAnswers` of a child's rows

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        features: dict[str, Column] = {}
        for name in parts[0].features:
            columns: list[Any] = [part.features[name] for part in parts]
            features[name] = columns[0].concat(columns)
        parent = next((part.parent for part in parts if part.parent is not None), None)
        if parent is not None:
            parent = parent.concat([p.parent or parent.of([None] * len(p)) for p in parts])
        return cls(
            features,
            DictionaryColumn.concat([part.labels for part in parts]),
            DictionaryColumn.concat([part.ids for part in parts]),
            DictionaryColumn.concat([part.unknown for part in parts]),
            parent,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Ints) -> Self:
        return type(self)(
            {name: column.take(rows) for name, column in self.features.items()},
            self.labels.take(rows),
            self.ids.take(rows),
            self.unknown.take(rows),
            None if self.parent is None else self.parent.take(rows),
        )

    def where(self, keep: Mask) -> Self:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def unknown_counts(self) -> Counter[str]:
        """The rows that have each unknown field."""
        counts = Counter[str]()
        for names, rows in self.unknown.frequencies():
            counts.update(dict.fromkeys(names, rows))
        return counts

    @property
    def has_features(self) -> Mask:
        found: Mask = np.logical_or.reduce([c.present for c in self.features.values()])
        return found
