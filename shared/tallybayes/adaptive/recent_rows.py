"""The newest rows, in a ring of parameter cells: one cell is written for each row learned.

A row's sequence number is its position in the order of learning. It is kept as numbers and hashed
items. The experts refit at fixed sequence numbers, so the batches make no difference.
"""

import zlib
from binascii import a2b_base64, b2a_base64
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import MISSING, Batch, Floats, Ints, Mask, Numbers
from tallybayes.features.base import Feature
from tallybayes.features.categorical import Categorical
from tallybayes.features.numeric import Gaussian
from tallybayes.learning.state import ClassCodes
from tallybayes.spec import Spec

WINDOW = 8192  # the most rows that any expert looks back on, from the start of its period
PERIOD = 1024  # the longest period
SLOTS = WINDOW + PERIOD
_PREFIX = "row:"

_FEATURES = 128  # only the first so many of a spec are kept for the recent rows
_TOKENS = 64  # of a row's texts together

# An item is a category, a bin or a token: its feature's index, then a hash of both. Zero is none.
_HASH_BITS = 18
_BUCKETS = 1 << _HASH_BITS
Items = NDArray[np.int32]


def period(sequence: int, longest: int) -> range:
    """The sequence numbers that share a fit with this one. While there is little to fit, few do.

    `longest` is a power of two, so a shorter period never straddles a longer one.
    """
    length = min(max(1 << sequence.bit_length() >> 4, 2), longest)
    start = sequence - sequence % length
    return range(start, start + length)


def sequences_of(next_sequence: int, learned: Mask) -> Ints:
    """How many rows have been learned when each row of a batch is scored."""
    sequences: Ints = next_sequence + np.cumsum(learned) - learned
    return sequences


def runs(sequences: Ints, longest: int, most: int) -> Iterator[tuple[slice, range]]:
    """Cut a batch into runs of at most `most` rows, each within one period."""
    start = 0
    while start < len(sequences):
        current = period(int(sequences[start]), longest)
        stop = min(int(sequences.searchsorted(current.stop)), start + most)
        yield slice(start, stop), current
        start = stop


@dataclass(frozen=True, eq=False)
class Rows:
    numbers: Floats  # by row and numeric feature; NaN is missing
    items: Items  # by row, in no order
    labels: Ints  # positions among the classes; MISSING where the row is not learned

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(self.numbers[rows], self.items[rows], self.labels[rows])


class RowEncoder:
    """Where each feature goes. Features are only appended, so older rows keep their meaning."""

    def __init__(self, spec: Spec, features: Mapping[str, Feature[Any]]) -> None:
        kept = dict(list(spec.features.items())[:_FEATURES])
        indexed = [(index, name, features[name]) for index, name in enumerate(kept)]
        self._discrete = [(at, name, f) for at, name, f in indexed if isinstance(f, Categorical)]
        self._bags = [each for each in indexed if not isinstance(each[2], Categorical | Gaussian)]
        self._numeric = [name for name in kept if kept[name].numeric]
        self.enabled_numbers = np.array([kept[name].enabled for name in self._numeric], bool)
        self._nominal = np.array([each.enabled and not each.numeric for each in kept.values()])

    def are_nominal(self, items: Items) -> Mask:
        """By item: its feature is enabled, and says what no number does."""
        found: Mask = (items != 0) & self._nominal.take(items >> _HASH_BITS, mode="clip")
        return found

    def rows(self, batch: Batch, labels: Ints) -> Rows:
        numbers = np.full((len(batch), len(self._numeric)), np.nan)
        for at, name in enumerate(self._numeric):
            if isinstance(column := batch.features.get(name), Numbers):
                numbers[:, at] = column.values
        numbers[np.isinf(numbers)] = np.nan  # a missing number that is counted
        items: list[Any] = []  # by position and row
        for index, name, feature in self._discrete:
            if name in batch.features:
                column = feature.categories(batch.features[name])
                items.append(column.spread([_item(index, value) for value in column.values], 0))
        bags = {n: batch.features[n].to_list() for _, n, _ in self._bags if n in batch.features}
        by_row = (dict(zip(bags, row, strict=True)) for row in zip(*bags.values(), strict=True))
        items += zip_longest(*map(self._tokens, by_row), fillvalue=0)
        matrix = np.array(items, np.int32).reshape(len(items), len(batch))
        return Rows(numbers, matrix.T.copy(), labels)

    def row(self, values: Mapping[str, Any], labels: Ints) -> Rows:
        """`rows` for the values of one clean row."""
        numbers = np.array([[values.get(name, np.nan) for name in self._numeric]], float)
        numbers[np.isinf(numbers)] = np.nan
        items = [_item(at, f.category(values[n])) for at, n, f in self._discrete if n in values]
        return Rows(numbers, np.array([items + self._tokens(values)], np.int32), labels)

    def _tokens(self, values: Mapping[str, Any]) -> list[int]:
        """A row's tokens with the lowest hashes, so that texts alike keep the same ones."""
        bags = [(at, f.tokens(values[name])) for at, name, f in self._bags if values.get(name)]
        items = [_item(at, token) for at, tokens in bags for token in set(tokens)]
        return sorted(items, key=(_BUCKETS - 1).__and__)[:_TOKENS]


def _item(index: int, value: str) -> int:
    return index << _HASH_BITS | zlib.crc32(f"{value} {index}".encode()) % (_BUCKETS - 1) + 1


def buckets(items: Items) -> Items:
    return items & (_BUCKETS - 1)


class Index:
    """Finds items among a few wanted ones, by table: a search of every row would be slow."""

    def __init__(self, wanted: Items) -> None:
        self._table = np.zeros(_BUCKETS, np.min_scalar_type(len(wanted)))
        self._table[buckets(wanted)] = np.arange(1, len(wanted) + 1)

    def find(self, items: Items) -> tuple[Ints, Ints]:
        """For each wanted item in the matrix, its row and its position among the wanted."""
        found = self._table.take(buckets(items)).ravel()
        at = np.flatnonzero(found != 0)
        return at // max(items.shape[1], 1), found.take(at).astype(np.intp) - 1


def key(sequence: int) -> str:
    return f"{_PREFIX}{sequence % SLOTS}"


def encode(rows: Rows, classes: ClassCodes) -> list[str]:
    """Each row's cell: in base64, how many numbers, the class's code, numbers and items."""
    count = rows.numbers.shape[1]
    records = np.empty(len(rows), _record(count, rows.items.shape[1]))
    records["count"], records["numbers"] = count, rows.numbers
    records["code"] = classes.by_position.take(rows.labels)
    records["items"] = np.sort(rows.items, axis=1)[:, ::-1]  # so that the padding can be cut off
    data, size = records.tobytes(), records.itemsize
    starts = np.arange(len(rows)) * size
    stops = starts + size - 4 * (rows.items == 0).sum(axis=1)
    return [
        b2a_base64(data[start:stop], newline=False).decode()
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
    ]


def _record(numbers: int, items: int) -> np.dtype[np.void]:
    head = [("count", "u1"), ("code", "<u4")]
    return np.dtype([*head, ("numbers", "<f8", (numbers,)), ("items", "<i4", (items,))])


class RecentRows:
    """The cells, decoded. They may come in any order, and before or after the blend's."""

    def __init__(self) -> None:
        self.numbers = np.empty((SLOTS, 0))
        self.items = np.empty((SLOTS, 0), np.int32)
        self.codes = np.full(SLOTS, MISSING)
        self.hashes = np.zeros(SLOTS, np.intp)  # a hash of each cell, by which caches check it

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.numbers, self.items, self.codes, self.hashes))

    def set(self, cells: Mapping[str, str]) -> None:
        alike: dict[tuple[bytes, int], dict[int, bytes]] = defaultdict(dict)
        for name, cell in cells.items():
            if name.startswith(_PREFIX):
                slot, data = int(name[len(_PREFIX) :]) % SLOTS, a2b_base64(cell)
                self.hashes[slot] = hash(cell)
                alike[data[:1], len(data)][slot] = data
        for (head, size), group in alike.items():
            slots = np.array(list(group))
            self.numbers[slots], self.items[slots], self.codes[slots] = np.nan, 0, MISSING
            if size:
                numbers, items = head[0], (size - _record(head[0], 0).itemsize) // 4
                records = np.frombuffer(b"".join(group.values()), _record(numbers, items))
                self.numbers = _widen(self.numbers, numbers, np.nan)
                self.items = _widen(self.items, items, 0)
                self.numbers[slots, :numbers] = records["numbers"]
                self.items[slots, :items] = records["items"]
                self.codes[slots] = records["code"]


class PastRows:
    """The recent rows, then those that a batch learns, in order. A forgotten row is blank."""

    def __init__(self, recent: RecentRows, first: int, classes: ClassCodes, batch: Rows) -> None:
        """`first` is the sequence number of the first row that the batch learns."""
        learned = batch.labels != MISSING
        self.classes, self.sequences = classes, sequences_of(first, learned)
        self._recent, self._first, self._fresh = recent, first, batch[learned]
        self.cells = encode(self._fresh, classes) if len(self._fresh) else []
        self._hashes = np.fromiter(map(hash, self.cells), np.intp)

    def rows(self, start: int, stop: int) -> Rows:
        slots, at = self._locate(start, stop)
        ring, fresh = self._recent, self._fresh[at]
        count, width = fresh.numbers.shape[1], max(ring.items.shape[1], fresh.items.shape[1])
        numbers = _widen(ring.numbers.take(slots, axis=0), count, np.nan)[:, :count], fresh.numbers
        items = _widen(ring.items.take(slots, axis=0), width, 0), _widen(fresh.items, width, 0)
        labels = self.classes.find(ring.codes.take(slots)), fresh.labels
        return Rows(*map(np.concatenate, (numbers, items, labels)))

    def hashes(self, start: int, stop: int) -> Ints:
        slots, at = self._locate(start, stop)
        return np.concatenate([self._recent.hashes.take(slots), self._hashes[at]])

    def _locate(self, start: int, stop: int) -> tuple[Ints, slice]:
        """Where those rows lie in the ring, and among the batch's."""
        start = max(start, 0)
        slot = start % SLOTS
        slots = np.arange(slot, slot + min(stop, self._first) - start)
        slots[SLOTS - slot :] -= SLOTS
        return slots, slice(max(start - self._first, 0), max(stop - self._first, 0))


def _widen(matrix: NDArray[Any], width: int, filler: float) -> NDArray[Any]:
    if matrix.shape[1] >= width:
        return matrix
    padding = np.full((len(matrix), width - matrix.shape[1]), filler, matrix.dtype)
    return np.hstack([matrix, padding])
