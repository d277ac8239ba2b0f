"""Vectors as whole numbers, and the regions of space that each falls in.

A vector is scaled to a fixed length and rounded, so that its sums are exact. Then each of 64
hashes names the nearest of 512 fixed directions (cross-polytope hashing). Vectors that point
alike share many such regions, and a region can be counted as a word is.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import Bags, DictionaryColumn, Floats, Ints
from tallybayes.errors import InputError
from tallybayes.features.tokens import GRAM

LENGTH = 2**15 - 1
HASHES = 64
HASHED_FROM = 32  # dimensions; with fewer, the hashes would only repeat each other
_AXES = 256  # each gives two directions
# The product of the two lengths is under 2**24, so float32 gives every dot product exactly.
_AXIS_LENGTH = 480

# A row's clean value: the tokens of its text, if it has one, and its vector as 16-bit integers.
Embedding = tuple[tuple[str, ...], bytes]


def quantise(vector: Floats) -> bytes:
    if not np.isfinite(vector).all():
        raise InputError("the vector holds NaN, null or infinity")
    if not (largest := abs(vector).max()):
        raise InputError("the vector is all zeros, so it has no direction")
    vector = vector / largest
    packed: bytes = np.rint(vector * (LENGTH / np.linalg.norm(vector))).astype("<i2").tobytes()
    return packed


def regions(vector: bytes) -> list[str]:
    x = np.frombuffer(vector, "<i2").astype(np.float32)
    if len(x) < HASHED_FROM:
        return []
    signs, axes = _directions(len(x))
    products = (signs * x) @ axes
    nearest = abs(products).argmax(axis=1)
    found = 2 * nearest + (products[np.arange(HASHES), nearest] > 0)
    return [f"{GRAM}{number}:{region}" for number, region in enumerate(found.tolist())]


@lru_cache(8)
def _directions(dimensions: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each hash flips its own signs, and all share the axes. The stored format covers them."""
    noise = hashlib.shake_256(b"tallybayes").digest((HASHES + _AXES) * dimensions)
    rows = np.frombuffer(noise, np.int8).reshape(-1, dimensions) + 0.5
    axes = rows[HASHES:] * (_AXIS_LENGTH / np.linalg.norm(rows[HASHES:], axis=1, keepdims=True))
    return np.sign(rows[:HASHES]).astype(np.float32), np.rint(axes.T).astype(np.float32, order="C")


@dataclass(frozen=True, eq=False)
class Embeddings(Bags):
    """Each row's bag holds its text's tokens and its vector's regions."""

    values: DictionaryColumn[Embedding]

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        values: DictionaryColumn[Embedding] = DictionaryColumn.of(items)
        distinct = [[*tokens, *regions(vector)] for tokens, vector in values.values]
        return cls._with(Bags.of(DictionaryColumn(distinct, values.codes).to_list()), values)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls._with(Bags.concat(parts), DictionaryColumn.concat([p.values for p in parts]))

    def take(self, rows: Ints) -> Self:
        bags = Bags(self.tokens, self.rows, self.times, self.present)
        return self._with(bags.take(rows), self.values.take(rows))

    def to_list(self) -> list[Any]:
        return self.values.to_list()

    def matrix(self, rows: slice, dimensions: int) -> Floats:
        """By row and dimension, with zeros where the vector is missing."""
        vectors = (self.values[row] for row in range(len(self))[rows])
        data = b"".join(value[1] if value else bytes(2 * dimensions) for value in vectors)
        return np.frombuffer(data, "<i2").reshape(-1, dimensions).astype(float)

    @cached_property
    def dimensions(self) -> int:
        return len(self.values.values[0][1]) // 2 if self.values.values else 0

    @classmethod
    def _with(cls, bags: Bags, values: DictionaryColumn[Embedding]) -> Self:
        return cls(bags.tokens, bags.rows, bags.times, bags.present, values)
