"""A value's key: 64 bits that stand for a category or a token. The stored format covers it.

    key(s) = Σ (s[i] + 1) · B^(i + 1)   modulo 2^64, over the code points of s

One running sum over a long string then gives the key of any part of it, with no string made.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import Ints

Keys = NDArray[np.uint64]

BASE = 0xD1342543DE82EF95
_MODULUS = 2**64
LAST_KEY = _MODULUS - 1
_INVERSE = pow(BASE, -1, _MODULUS)
_FEW = 24  # values, up to which plain Python is quicker than NumPy


@lru_cache(4096)
def key_of(value: str) -> int:
    key = 0
    for character in reversed(value):
        key = (key + ord(character) + 1) * BASE % _MODULUS
    return key


def keys_of(values: Sequence[str]) -> Keys:
    if len(values) <= _FEW:
        return np.fromiter(map(key_of, values), np.uint64, len(values))
    lengths = np.fromiter(map(len, values), np.intp, len(values))
    ends = lengths.cumsum()
    return SpanKeys("".join(values)).of(ends - lengths, ends)


class SpanKeys:
    """The keys of the parts of one string."""

    def __init__(self, text: str) -> None:
        self.points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        self._sums, self._inverses = _powers(BASE, len(text)), _powers(_INVERSE, len(text))
        self._sums[0] = 0
        self._sums[1:] *= self.points + 1
        self._sums.cumsum(out=self._sums)

    def of(self, starts: Ints, ends: Ints) -> Keys:
        keys: Keys = self._sums.take(ends)
        keys -= self._sums.take(starts)
        keys *= self._inverses.take(starts)
        return keys

    def windows(self, length: int) -> Keys:
        """The keys of all the parts of that length, by where they start."""
        keys: Keys = self._sums[length:] - self._sums[:-length]
        keys *= self._inverses[:-length]
        return keys


def _powers(base: int, highest: int) -> Keys:
    powers = np.full(highest + 1, base, np.uint64)
    powers[0] = 1
    return powers.cumprod(out=powers)


def stable_sort(values: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """A stable `argsort` of unsigned integers, and the values in that order.

    It is several times quicker than NumPy's, since it sorts each value with its position in it.
    """
    bits = len(values).bit_length()
    spare, positions = 64 - int(values.max(initial=1)).bit_length(), np.uint64(2**bits - 1)
    packed = values.view(np.uint64) << np.uint64(spare)
    packed &= ~positions
    packed |= np.arange(len(values), dtype=np.uint64)
    packed.sort()
    packed &= positions
    order = packed.view(np.intp)
    ordered = values.take(order)
    # The positions may have taken the place of low bits, which seldom decide.
    if spare < bits and (ordered[1:] < ordered[:-1]).any():
        again = ordered.argsort(kind="stable")
        return order.take(again), ordered.take(again)
    return order, ordered


def between(ordered: Keys, first: int, last: int) -> slice:
    """Where the keys from `first` to `last` lie, both included."""
    return slice(bisect_left(ordered.data, first), bisect_right(ordered.data, last))


def firsts(ordered: Keys | Ints) -> Ints:
    """Where each run of equal values starts, and then their length."""
    differs = np.ones(len(ordered) + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=differs[1:-1])
    return differs.nonzero()[0]


def owners(bounds: Ints) -> Ints:
    """For each item, the number of the run that it is in, from what `firsts` gives."""
    numbers = np.zeros(bounds[-1], np.intp)
    numbers[bounds[1:-1]] = 1
    return numbers.cumsum(out=numbers)
