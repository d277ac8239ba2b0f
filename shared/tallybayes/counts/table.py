"""One feature's counts, held by value, so that reading a value costs only the classes it has."""

import copy
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from typing import NamedTuple, Self

import numpy as np

from tallybayes.data.columns import MISSING, DictionaryColumn, Floats, Ints

# A value's cells are one string of 64-bit integers, in rising order. Each has its class's slot in
# the top bits and its count below. Joining the strings of many values gives an array in one step.
_COUNT_BITS = 48
_SLOT_BITS = 64 - _COUNT_BITS
_MAX_COUNT = (1 << _COUNT_BITS) - 1
_pack = struct.Struct("q").pack
_shared = lru_cache(4096)(bytes)  # most values have one small count, so they can share it
_BYTES_PER_VALUE = 140  # its string, its entry in the dict, and the header of its cells


class SparseCounts(NamedTuple):
    """The cells of some values, value after value."""

    sizes: Ints  # by value: how many cells it has
    classes: Ints  # by cell: a position among the classes
    counts: Floats  # by cell


class Counts:
    """Counts by value and class. Only those above zero are kept, and the totals follow them."""

    def __init__(self) -> None:
        self.class_totals: dict[str, int] = {}
        self.distinct = 0  # values
        self._size = 0
        self._cells: dict[str, bytes] = {}
        self._slots: dict[str, int] = {}  # a small number for each class that has a cell
        self._free_slots: list[int] = []
        self._positions: tuple[Sequence[str], Ints, bool] | None = None
        self._totals: tuple[Sequence[str], Floats] | None = None

    def __iter__(self) -> Iterator[tuple[str, str, int]]:
        return self._cells_of(self._cells)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, value: str) -> bool:
        return bool(self._cells.get(value))

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_VALUE * self.distinct + 8 * self._size

    def get(self, value: str, label: str) -> int:
        if label not in self._slots:
            return 0
        cells = memoryview(self._cells.get(value, b"")).cast("q")
        key = self._slots[label] << _COUNT_BITS
        at = bisect_left(cells, key)
        return cells[at] - key if at < len(cells) and cells[at] - key <= _MAX_COUNT else 0

    def set(self, label: str, counts: Mapping[str, int]) -> None:
        """Overwrite some of one class's cells. Zero deletes."""
        self._write(label, counts, adding=False)

    def add(self, label: str, amounts: Mapping[str, int]) -> None:
        """Add to some of one class's cells. A count stops at zero, as it does in Redis."""
        self._write(label, amounts, adding=True)

    def write_many(
        self, values: Sequence[str], labels: Sequence[str], amounts: Sequence[int], adding: bool
    ) -> None:
        """`set` or `add` for cells of any classes, each named once, in one pass of NumPy."""
        new = np.array(amounts, np.int64)
        items, owners = DictionaryColumn[str].of(values), DictionaryColumn[str].of(labels)
        sizes, cells = self._packed(items.values)
        slots = owners.spread(list(map(self._slot, owners.values)), 0)
        # Both the held cells and the new ones are keyed by their value's position and their slot.
        keys = items.codes << _SLOT_BITS | slots
        order = keys.argsort()
        keys, new, slots = keys.take(order), new.take(order), slots.take(order)
        held = (np.arange(len(sizes)) << _SLOT_BITS).repeat(sizes) | cells >> _COUNT_BITS
        at = held.searchsorted(keys)
        found = np.append(held, MISSING).take(at) == keys
        was = np.zeros_like(new)
        was[found] = cells[at[found]] & _MAX_COUNT
        new = np.maximum(new + was if adding else new, 0)
        if new.max(initial=0) > _MAX_COUNT:
            raise OverflowError(f"a count is over {_MAX_COUNT:,}")

        packed, cells = slots << _COUNT_BITS | new, cells.copy()
        cells[at[found]] = packed[found]
        cells = np.insert(cells, at[~found], packed[~found])
        if not new.all():
            cells = cells[cells & _MAX_COUNT > 0]
        grown = np.bincount(keys >> _SLOT_BITS, np.sign(new) - np.sign(was), len(sizes))
        self._replace(items.values, sizes, sizes + grown.astype(np.intp), cells.tobytes())
        totals = np.zeros(len(owners.values), np.int64)
        np.add.at(totals, owners.codes.take(order), new - was)
        for label, total in zip(owners.values, totals.tolist(), strict=True):
            self._add_to_total(label, total)

    def scratch(self) -> Self:
        """A copy to add to and score with, made without copying the cells. It cannot list them."""
        other = copy.copy(self)
        other.class_totals, other._slots = dict(self.class_totals), dict(self._slots)
        other._free_slots = list(self._free_slots)
        other._cells = _Overlay(self._cells.get)
        return other

    def sparse(self, values: Iterable[str], classes: Sequence[str]) -> SparseCounts:
        sizes, cells = self._packed(values)
        positions, complete = self._positions_among(classes)
        owners, counts = positions.take(cells >> _COUNT_BITS), (cells & _MAX_COUNT).astype(float)
        if complete:
            return SparseCounts(sizes, owners, counts)
        listed = owners != MISSING
        sizes = np.bincount(np.arange(len(sizes)).repeat(sizes)[listed], minlength=len(sizes))
        return SparseCounts(sizes, owners[listed], counts[listed])

    def block(self, values: Sequence[str], classes: Sequence[str]) -> Floats:
        """Counts by class and value, with a last column of zeros for MISSING to index."""
        sizes, owners, counts = self.sparse(values, classes)
        block = np.zeros((len(classes), len(values) + 1))
        block[owners, np.arange(len(values)).repeat(sizes)] = counts
        return block

    def totals(self, classes: Sequence[str]) -> Floats:
        """By class. The array is shared, so it is not to be changed."""
        if self._totals is None or self._totals[0] != classes:
            totals = map(self.class_totals.get, classes, repeat(0))
            self._totals = classes, np.fromiter(totals, float, len(classes))
        return self._totals[1]

    @property
    def value_totals(self) -> dict[str, int]:
        """Each value's count over all classes. This reads every cell."""
        return dict(zip(self._cells, self._value_totals().tolist(), strict=True))

    def rarest(self, how_many: int) -> Iterator[tuple[str, str, int]]:
        """The cells of the rarest values; of those equally rare, the ones held longest."""
        values, order = list(self._cells), np.argsort(self._value_totals(), kind="stable")
        return self._cells_of(map(values.__getitem__, order[:how_many].tolist()))

    def _packed(self, values: Iterable[str]) -> tuple[Ints, Ints]:
        """How many cells each value has, and those cells."""
        found = list(map(self._cells.get, values, repeat(b"")))
        sizes = np.fromiter(map(len, found), np.intp, len(found)) >> 3
        return sizes, np.frombuffer(b"".join(found), np.int64)

    def _replace(self, values: list[str], before: Ints, sizes: Ints, cells: bytes) -> None:
        bounds = pairwise([0, *(8 * sizes.cumsum()).tolist()])
        own = [cells[a:b] if b - a > 8 else _shared(cells[a:b]) for a, b in bounds]
        self._cells.update(zip(values, own, strict=True))
        for at in np.flatnonzero(sizes == 0).tolist():
            del self._cells[values[at]]
        self._size += int(sizes.sum() - before.sum())
        self.distinct += int(np.count_nonzero(sizes) - np.count_nonzero(before))

    def _write(self, label: str, amounts: Mapping[str, int], adding: bool) -> None:
        """A cell at a time, which is quicker for a few."""
        held, key = self._cells, self._slot(label) << _COUNT_BITS
        total = size = distinct = 0
        for value, n in amounts.items():
            if not (old := held.get(value)):
                if 0 < n <= _MAX_COUNT:
                    held[value] = _shared(_pack(key | n))
                    total, size, distinct = total + n, size + 1, distinct + 1
                    continue
                old = b""
            cells = memoryview(old).cast("q")
            at = bisect_left(cells, key)
            was = cells[at] - key if at < len(cells) and cells[at] - key <= _MAX_COUNT else 0
            n += was if adding else 0
            before, after = old[: 8 * at], old[8 * at + 8 if was else 8 * at :]
            if n > _MAX_COUNT:
                raise OverflowError(f"a count is over {_MAX_COUNT:,}")
            if n > 0:
                held[value] = before + _pack(key | n) + after
                total, size = total + n - was, size + (not was)
            elif was:
                held[value] = before + after
                total, size = total - was, size - 1
                if len(old) == 8:
                    del held[value]
                    distinct -= 1
        self._size, self.distinct = self._size + size, self.distinct + distinct
        self._add_to_total(label, total)

    def _add_to_total(self, label: str, total: int) -> None:
        self._totals = None
        self.class_totals[label] = self.class_totals.get(label, 0) + total
        if not self.class_totals[label]:
            del self.class_totals[label]
            self._free_slots.append(self._slots.pop(label))
            self._positions = None

    def _slot(self, label: str) -> int:
        if label not in self._slots:
            self._slots[label] = self._free_slots.pop() if self._free_slots else len(self._slots)
            self._positions = None
        return self._slots[label]

    def _positions_among(self, classes: Sequence[str]) -> tuple[Ints, bool]:
        """By slot, the class's position or MISSING; and whether every class has one."""
        if self._positions is None or self._positions[0] != classes:
            slots = np.fromiter(map(self._slots.get, classes, repeat(-1)), np.intp, len(classes))
            positions = np.full(len(self._slots) + len(self._free_slots) + 1, MISSING)
            positions[slots] = np.arange(len(classes))
            self._positions = classes, positions, int((slots >= 0).sum()) == len(self._slots)
        return self._positions[1:]

    def _cells_of(self, values: Iterable[str]) -> Iterator[tuple[str, str, int]]:
        labels = {slot: label for label, slot in self._slots.items()}
        for value in values:
            for cell in memoryview(self._cells[value]).cast("q"):
                yield value, labels[cell >> _COUNT_BITS], cell & _MAX_COUNT

    def _value_totals(self) -> Ints:
        sizes = np.fromiter(map(len, self._cells.values()), np.intp, len(self._cells)) >> 3
        # bytes.join would take 80 bytes of bookkeeping for each value.
        joined = bytearray()
        for cells in self._cells.values():
            joined += cells
        counts = np.frombuffer(joined, np.int64) & _MAX_COUNT
        totals: Ints = np.add.reduceat(counts, np.cumsum(sizes) - sizes)
        return totals


class _Overlay(dict[str, bytes]):
    """Takes writes itself, and reads the rest from what lies under it."""

    def __init__(self, under: Callable[[str, bytes], bytes]) -> None:
        self._under = under

    def get(self, value: str, default: bytes = b"") -> bytes:  # type: ignore[override]
        return self[value]

    def __missing__(self, value: str) -> bytes:
        self[value] = cells = self._under(value, b"")
        return cells
