"""A table of counts by key and class, held as sorted arrays.

Each cell lies in just one run. A count is changed where it lies, new cells make a new run, and runs
are merged as they grow, so that there are only ever a few.
"""

import copy
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tallybayes.counts.keys import LAST_KEY, Keys, between, firsts, key_of, keys_of, owners
from tallybayes.counts.tally import Cells, spellings_of
from tallybayes.data.columns import MISSING, Floats, Ints, ranges

_GROWTH = 4  # each run is so many times as long as the next
_SHORTEST_RUN = 2048
_FEW_CELLS = 12  # up to here, plain Python is quicker than NumPy
_BYTES_PER_CELL = 18
_BYTES_PER_SPELLING = 140


class SparseCounts(NamedTuple):
    """The cells of some keys, in no order."""

    keys: Ints  # positions among the keys that were asked for
    classes: Ints  # positions among the classes
    counts: Ints


class _Run(NamedTuple):
    """Sorted by key. A count that falls to zero stays until the next merge."""

    keys: Keys
    slots: NDArray[np.uint16]
    counts: Ints

    def find(self, keys: Keys) -> tuple[Ints, Ints]:
        """For every cell of those keys, the key's position among them and the cell's here."""
        starts = self.keys.searchsorted(keys)
        found = (self.keys.take(starts, mode="clip") == keys).nonzero()[0]
        keys, starts = keys.take(found), starts.take(found)
        stops = starts + 1
        several = (self.keys.take(stops, mode="clip") == keys).nonzero()[0]
        if not len(several):
            return found, starts
        stops[several] = self.keys.searchsorted(keys.take(several), "right")
        return found.repeat(sizes := stops - starts), ranges(starts, sizes)

    def take(self, at: Ints | slice) -> "_Run":
        return _Run(self.keys[at], self.slots[at], self.counts[at])

    def positions(self, key: int) -> Iterator[int]:
        keys = self.keys.data
        at = bisect_left(keys, key)
        while at < len(keys) and keys[at] == key:
            yield at
            at += 1


_NO_CELLS = _Run(np.empty(0, np.uint64), np.empty(0, np.uint16), np.empty(0, np.intp))


class Counts:
    def __init__(self) -> None:
        self.class_totals: dict[str, int] = {}
        self.distinct = 0  # keys
        self.spellings: dict[int, str] = {}
        self._size = 0
        self._settled: list[_Run] = []
        self._in_order: list[_Run] = []  # of a table that is being loaded
        self._slots: dict[str, int] = {}  # a small number for each class that has a count
        self._free_slots: list[int] = []
        self._positions: tuple[Sequence[str], Ints, bool] | None = None
        # These hold until the next change.
        self._totals: tuple[Sequence[str], Floats] | None = None
        self._found: tuple[Keys, list[tuple[Ints, Ints]]] | None = None
        self._spelt: Keys | None = None

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_CELL * self._size + _BYTES_PER_SPELLING * len(self.spellings)

    def scratch(self) -> Self:
        """A copy to add to and score with. It knows no spellings."""
        runs, other = self._runs, copy.copy(self)
        other.class_totals, other._slots = dict(self.class_totals), dict(self._slots)
        other._settled = [run._replace(counts=run.counts.copy()) for run in runs]
        other._in_order = []
        other._free_slots, other.spellings, other._spelt = list(self._free_slots), {}, None
        return other

    # Reading.

    def sparse(self, keys: Keys, classes: Sequence[str], to_add: bool = False) -> SparseCounts:
        """The counts above zero that those keys have in those classes.

        If they are `to_add` next, the table remembers where they lie, and so searches only once.
        """
        if not self._runs:
            return SparseCounts(*[_NO_CELLS.counts] * 3)
        places = self._find(keys)
        if to_add:
            self._found = keys, places
        parts = [
            (found, run.slots.take(at), run.counts.take(at))
            for run, (found, at) in zip(self._runs, places, strict=True)
        ]
        found, slots, counts = (
            map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
        )
        positions, has_all = self._positions_among(classes)
        cells = SparseCounts(found, positions.take(slots), counts)
        if has_all and self._size == sum([len(run.keys) for run in self._runs]):
            return cells
        wanted = ((cells.classes != MISSING) & (counts > 0)).nonzero()[0]
        return SparseCounts(*(part.take(wanted) for part in cells))

    def _find(self, keys: Keys) -> list[tuple[Ints, Ints]]:
        """What `_Run.find` gives in each run."""
        if self._found and np.array_equal(self._found[0], keys):
            return self._found[1]
        return [run.find(keys) for run in self._runs]

    def block(self, values: Sequence[str], classes: Sequence[str]) -> Floats:
        """Counts by class and value, with a last column of zeros for MISSING to index."""
        return self.block_of_keys(keys_of(values), classes)

    def block_of_keys(self, keys: Keys, classes: Sequence[str]) -> Floats:
        block, cells = np.zeros((len(classes), len(keys) + 1)), self.sparse(keys, classes)
        block[cells.classes, cells.keys] = cells.counts
        return block

    def of_value(self, value: str, classes: Sequence[str]) -> list[int]:
        """`block` for one value, without the overhead of NumPy."""
        key, by_slot = key_of(value), {}
        for run in self._runs:
            slots, counts = run.slots.data, run.counts.data
            by_slot.update({slots[at]: counts[at] for at in run.positions(key)})
        return [by_slot.get(self._slots.get(label, MISSING), 0) for label in classes]

    def totals(self, classes: Sequence[str]) -> Floats:
        """By class. The array is shared, so it is not to be changed."""
        if self._totals is None or self._totals[0] != classes:
            totals = map(self.class_totals.get, classes, repeat(0))
            self._totals = classes, np.fromiter(totals, float, len(classes))
        return self._totals[1]

    def cells(self, first: int = 0, last: int = LAST_KEY) -> Cells:
        """A copy of the cells whose keys lie between those two, both included."""
        labels = sorted(self._slots)
        pieces = [run.take(between(run.keys, first, last)) for run in self._runs]
        keys, slots, counts = _without_zeros([_NO_CELLS, *pieces])
        classes = self._positions_among(labels)[0].take(slots)
        cells = Cells.summing(keys, classes, counts, labels, {})
        if self._spelt is None:
            self._spelt = np.sort(np.fromiter(self.spellings, np.uint64, len(self.spellings)))
        spelt = self._spelt[between(self._spelt, first, last)]
        cells.spellings = spellings_of(cells.keys, self.spellings, spelt)
        return cells

    def value_totals(self) -> dict[str, int]:
        """The count over all classes of each value that has a spelling. This reads every cell."""
        cells = self.cells()
        starts = firsts(cells.keys)[:-1]
        totals = np.add.reduceat(cells.amounts, starts).tolist()
        found = zip(map(self.spellings.get, cells.keys[starts].tolist()), totals, strict=True)
        return {value: total for value, total in found if value is not None}

    def rarest(self, keys: float = np.inf, cells: float = np.inf) -> Cells:
        """The cells of so many of the rarest keys; or so many cells, from the rarest key on."""
        everything = self.cells()
        bounds = firsts(everything.keys)
        order = np.add.reduceat(everything.amounts, bounds[:-1]).argsort(kind="stable")
        order = order[: int(min(keys, cells))]
        at = ranges(bounds.take(order), np.diff(bounds).take(order))
        return everything.take(np.sort(at[: int(min(cells, len(at)))]))

    # Writing.

    def add(self, cells: Cells) -> None:
        """A count stops at zero: a row that is taken out may have had its cells pruned since."""
        self.spellings.update(cells.spellings)
        if self._lies_beyond(cells):
            self._extend(cells)
        elif len(cells) > _FEW_CELLS or not self._add_few(cells):
            self._add_many(cells)
        self._totals = self._found = self._spelt = None

    def _changed(self, cells: Cells, before: Ints, after: Ints) -> None:
        """For a table that keeps a further sum over its cells."""

    def _lies_beyond(self, cells: Cells) -> bool:
        """Whether they all come after every key so far, as a checkpoint's segments do."""
        last = self._in_order[-1].keys[-1] if self._in_order else None
        follows = not self._settled and (last is None or cells.keys[0] > last)
        return bool(follows and cells.amounts.min() > 0)

    def _extend(self, cells: Cells) -> None:
        self._in_order.append(_Run(cells.keys, self._slots_of(cells), cells.amounts))
        self._size += len(cells)
        self.distinct += len(firsts(cells.keys)) - 1
        self._add_to_totals(cells, np.zeros_like(cells.amounts), cells.amounts)

    @property
    def _runs(self) -> list[_Run]:
        if self._in_order:  # joined only now, so that a large table is copied just once
            self._settled, self._in_order = [_merged(self._in_order)], []
        return self._settled

    def _add_few(self, cells: Cells) -> bool:
        """False, with nothing changed, unless each cell is there and stays above zero."""
        if type(self) is not Counts:
            return False
        changes, columns = [], (cells.keys, cells.classes, cells.amounts)
        for key, position, amount in zip(*(column.tolist() for column in columns), strict=True):
            slot = self._slots.get(label := cells.labels[position])
            found = [
                (run.counts.data, at)
                for run in self._runs
                for at in run.positions(key)
                if run.slots.data[at] == slot
            ]
            if not found or found[0][0][found[0][1]] <= max(-amount, 0):
                return False
            changes.append((*found[0], amount, label))
        for counts, at, amount, label in changes:
            counts[at] += amount
            self.class_totals[label] += amount
        return True

    def _add_many(self, cells: Cells) -> None:
        width, bounds = len(cells.labels), firsts(cells.keys)
        keys, key_of_cell = cells.keys.take(bounds[:-1]), owners(bounds)
        slots = self._slots_of(cells)
        # A cell's number is the same here as in any run, so one search matches them.
        numbers, positions = (
            key_of_cell * width + cells.classes,
            self._positions_among(cells.labels)[0],
        )
        before, is_new = np.zeros(len(cells), np.intp), np.ones(len(cells), bool)
        classes_before = np.zeros(len(keys), np.intp)
        for run, (found, at) in zip(self._runs, self._find(keys), strict=True):
            classes, counts = positions.take(run.slots.take(at)), run.counts.take(at)
            classes_before += np.bincount(found.compress(counts > 0), minlength=len(keys))
            wanted = found * width + classes
            matches = numbers.searchsorted(wanted)
            hits = ((numbers.take(matches, mode="clip") == wanted) & (classes >= 0)).nonzero()[0]
            matches, counts = matches.take(hits), counts.take(hits)
            before[matches], is_new[matches] = counts, False
            run.counts[at.take(hits)] = np.maximum(counts + cells.amounts.take(matches), 0)
        after = np.maximum(before + cells.amounts, 0)
        if len(new := (is_new & (after > 0)).nonzero()[0]):
            self._append(_Run(cells.keys.take(new), slots.take(new), after.take(new)))

        gained = np.sign(after) - np.sign(before)
        classes_after = classes_before + np.add.reduceat(gained, bounds[:-1])
        self._size += int(gained.sum())
        self.distinct += int(np.count_nonzero(classes_after) - np.count_nonzero(classes_before))
        for key in keys[classes_after == 0].tolist():
            self.spellings.pop(key, None)
        self._add_to_totals(cells, before, after)

    def _append(self, run: _Run) -> None:
        merging, length = [run], len(run.keys)
        while self._runs and len(self._runs[-1].keys) < max(_GROWTH * length, _SHORTEST_RUN):
            merging.insert(0, self._runs.pop())
            length += len(merging[0].keys)
        self._runs.append(_merged(merging) if merging[1:] else run)

    def _add_to_totals(self, cells: Cells, before: Ints, after: Ints) -> None:
        self._changed(cells, before, after)
        gained = np.zeros(len(cells.labels), np.intp)
        np.add.at(gained, cells.classes, after - before)
        for label, amount in zip(cells.labels, gained.tolist(), strict=True):
            if total := self.class_totals.pop(label, 0) + amount:
                self.class_totals[label] = total
            elif label in self._slots:  # the zeros that it leaves suit any class in its slot
                self._free_slots.append(self._slots.pop(label))
                self._positions = None

    def _slots_of(self, cells: Cells) -> NDArray[np.uint16]:
        slots = np.zeros(len(cells.labels), np.uint16)
        for at in np.bincount(cells.classes).nonzero()[0].tolist():
            if (label := cells.labels[at]) not in self._slots:
                free = self._free_slots
                self._slots[label], self._positions = free.pop() if free else len(self._slots), None
            slots[at] = self._slots[label]
        return slots.take(cells.classes)

    def _positions_among(self, classes: Sequence[str]) -> tuple[Ints, bool]:
        """By slot, the class's position or MISSING; and whether every class has one."""
        if self._positions is None or self._positions[0] != classes:
            slots = np.fromiter(map(self._slots.get, classes, repeat(-1)), np.intp, len(classes))
            positions = np.full(len(self._slots) + len(self._free_slots) + 1, MISSING)
            positions[slots] = np.arange(len(classes))
            self._positions = classes, positions, int((slots >= 0).sum()) == len(self._slots)
        return self._positions[1:]


def _without_zeros(runs: Sequence[_Run]) -> _Run:
    """Those runs end to end, and so not sorted."""
    run = _Run(*map(np.concatenate, zip(*runs, strict=True)))
    return run if run.counts.all() else run.take(run.counts.nonzero()[0])


def _merged(runs: Sequence[_Run]) -> _Run:
    run = _without_zeros(runs)
    if (run.keys[1:] >= run.keys[:-1]).all():  # as when a model is loaded
        return run
    return run.take(run.keys.argsort(kind="stable"))
