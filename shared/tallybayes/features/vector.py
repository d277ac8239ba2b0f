"""Embeddings: a vector from any provider, or a text with the vector that an encoder gives it.

A vector is scaled to a fixed length and rounded, so that its sums are exact. It is scored twice.

*Regions.* Each of 64 hashes names the nearest of 512 fixed directions (cross-polytope hashing).
Vectors that point alike share many such regions, which the weighted model counts as it does words.
They follow classes of any shape.

*Means.* They help while a class has few rows, and they say how novel a vector is. With `m` a
class's mean, over `N` vectors of unit length in `K` classes:

    spread       = (N − Σ n·|m|²) / (N − K)     the mean squared distance to the class's mean
    score(class) ∝ (x·m − |m|² / 2) / spread
    novelty      = 1 − the largest cosine of x and a class's mean
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field as Option
from pydantic_core import from_json

from tallybayes import limits
from tallybayes.counts.running import Timeline
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cells, Tally
from tallybayes.data.columns import Floats, Ints
from tallybayes.data.schema import ARRAYS, Field, RawColumn, Rejections, distinct_values
from tallybayes.errors import InputError
from tallybayes.features.base import Evidence, Feature, RowEvidence, side_table
from tallybayes.features.tokens import GRAM, Text, TextField, Texts, Tokenizer, check_size, size_of
from tallybayes.features.weighted_text import Weighted
from tallybayes.spec import FeatureSpec, Spec, register
from tallybayes.values import fold, to_text

LENGTH = 2**15 - 1
HASHES = 64
HASHED_FROM = 32  # dimensions; with fewer, the hashes would only repeat each other
_AXES = 256  # each gives two directions
# The product of the two lengths is under 2**24, so float32 gives every dot product exactly.
_AXIS_LENGTH = 480

_TOKENS_WEIGHT = 0.8
_MEANS_WEIGHT = 3.0
_MEANS_ALONE_WEIGHT = 12.0  # where there are too few dimensions for regions
_USUAL_SPREAD, _USUAL_ROWS = 0.5, 10  # what the spread starts from, and how firmly
_STRIDE = 256  # rows whose products with each other are computed at once
# Packed floats are never all printable, unless there are only a few of them.
_WRITTEN = re.compile(rb"\s*\[[ -~\s]*|[ -~\s]{33,}")
_NUMBERS = (int, float, np.integer, np.floating, type(None))
_CHARS_PER_NUMBER = 64

# A row's clean value: its text, if it has one, and its vector as 16-bit integers.
Embedding = tuple[Text, bytes]
MOST_DIMENSIONS = 4096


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
    """Each hash flips other signs, and all share the axes. The stored format covers them."""
    noise = hashlib.shake_256(b"tallybayes").digest((HASHES + _AXES) * dimensions)
    rows = np.frombuffer(noise, np.int8).reshape(-1, dimensions) + 0.5
    axes = rows[HASHES:] * (_AXIS_LENGTH / np.linalg.norm(rows[HASHES:], axis=1, keepdims=True))
    return np.sign(rows[:HASHES]).astype(np.float32), np.rint(axes.T).astype(np.float32, order="C")


class Embeddings(Texts):
    """A row's tokens are those of its text, and its vector's regions."""

    @cached_property
    def dimensions(self) -> int:
        return next((len(value[1]) // 2 for value in self.values if value), 0)

    @property
    def sizes(self) -> Ints:
        return np.array([_size(value) for value in self.values], np.intp)

    def matrix(self, rows: slice) -> Floats:
        """By row and dimension, with zeros where the vector is missing."""
        zeros = bytes(2 * self.dimensions)
        data = b"".join(value[1] if value else zeros for value in self.values[rows])
        return np.frombuffer(data, "<i2").reshape(-1, self.dimensions).astype(float)

    def _split(self, value: Any) -> tuple[str, Sequence[str], str]:
        words, others, start = self.tokenizer.split(value and value[0])
        return words, [*others, *(regions(value[1]) if value else ())], start


def _size(value: Embedding | None) -> int:
    return size_of(value[0]) + 2 * HASHES if value else 0


class _EmbeddingField(Field[Embedding, Embeddings]):
    tokenizer = Tokenizer(grams=True, once=True)

    def of(self, values: Iterable[Embedding | None]) -> Embeddings:
        return Embeddings(list(values), self.tokenizer)

    def column(self, raw: RawColumn, rejected: Rejections) -> Embeddings:
        values = self._each_distinct(raw, rejected)
        check_size(self, int(values.spread(list(map(_size, values.values)), 0).sum()))
        return self.of(values.to_list())


class VectorField(_EmbeddingField):
    """Reads an array of numbers or packed floats, also as text: in JSON and in base64."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._dimensions = cast(VectorSpec, spec.features[name]).dimensions

    def _convert(self, raw: object) -> Embedding | None:
        if not (isinstance(raw, ARRAYS) or (isinstance(raw, bytes) and self._is_packed(raw))):
            text = to_text(raw, limits.VALUE_CHARS + _CHARS_PER_NUMBER * self._dimensions).strip()
            if fold(text, self._case_sensitive) in self._missing:
                return None
            try:
                raw = from_json(text) if text[0] == "[" else base64.b64decode(text, validate=True)
            except ValueError:
                raise InputError("a vector must be an array of numbers, or packed floats") from None
        return (), quantise(self._unpack(raw) if isinstance(raw, bytes) else self._from_array(raw))

    def _from_array(self, array: Any) -> Floats:
        if len(array) != self._dimensions:
            raise InputError(f"the vector has {len(array):,} numbers, not {self._dimensions:,}")
        types = {*map(type, array)}
        if bool not in types and all(issubclass(kind, _NUMBERS) for kind in types):
            with suppress(OverflowError):
                return np.array(array, float)
        raise InputError("a vector must hold numbers, and nothing else")

    def _unpack(self, data: bytes) -> Floats:
        if len(data) != 4 * self._dimensions:
            raise InputError(
                f"the packed vector has {len(data):,} bytes, and {self._dimensions:,} "
                f"32-bit floats take {4 * self._dimensions:,}"
            )
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return np.frombuffer(data, "<f4").astype(float)

    def _is_packed(self, data: bytes) -> bool:
        fits = len(data) == 4 * self._dimensions
        return not data.isascii() or (fits and not _WRITTEN.fullmatch(data))


class EmbeddedTextField(_EmbeddingField):
    """`embed` is called only when there is a text, and may raise `SetupError` or `Unavailable`."""

    def __init__(self, text: TextField, spec: Spec, options: FeatureSpec) -> None:
        super().__init__(text.name, spec)
        self._text, self._options, self.tokenizer = text, options, text.tokenizer

    def column(self, raw: RawColumn, rejected: Rejections) -> Embeddings:
        distinct = distinct_values(raw)
        if len(distinct.values) > self.limits.embeddings:
            reason = f"over the limit of {self.limits.embeddings:,} texts to embed at once"
            raise InputError(f"{self.name}: {reason}", "limit")
        return super().column(distinct, rejected)

    def _convert(self, raw: object) -> Embedding | None:
        text = self._text._convert(raw)
        if isinstance(text, tuple):
            text = self._text._convert(" ".join(text))
        if not isinstance(text, str):
            return None
        assert self.embed, "the schema was given no way to embed"
        return text, quantise(self.embed(self._options, text))


def vector_sums(totals: Ints, labels: Sequence[str]) -> Cells:
    """From each class's number of vectors and then their sum in each dimension.

    A count cannot be negative, so each vector adds `LENGTH + 1` to every dimension.
    """
    amounts = totals + (LENGTH + 1) * totals[:, :1] * (np.arange(totals.shape[1]) > 0)
    keys = np.arange(totals.shape[1], dtype=np.uint64).repeat(len(labels))
    classes = np.tile(np.arange(len(labels)), totals.shape[1])
    return Cells(keys, classes, amounts.T.ravel(), labels, {})


class Vector(Weighted):
    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._sums = side_table(name, "sums")
        self.tables[self._sums] = Counts()

    def changed(self) -> None:
        super().changed()
        self._stacked: tuple[object, Floats, Floats] | None = None

    def tokens(self, value: Embedding) -> list[str]:
        return [*super().tokens(value[0]), *regions(value[1])]

    def tally(self, column: Any, timeline: Timeline, into: Tally) -> None:
        super().tally(column, timeline, into)
        learned = timeline.one_hot * column.present
        if len(used := np.flatnonzero(learned.any(axis=1))):
            sums = sum(learned[used, rows] @ column.matrix(rows) for rows in _strides(len(column)))
            totals = np.column_stack([learned[used].sum(axis=1), sums]).astype(np.intp)
            into.count(self._sums, vector_sums(totals, [timeline.classes[at] for at in used]))

    def score(self, column: Any, timeline: Timeline) -> Evidence:
        counted = super().score(column, timeline)
        if not column.dimensions or not timeline.classes:
            return counted
        means, novelty = self.score_means(column, timeline)
        given = ~np.isnan(novelty)
        weight = _MEANS_WEIGHT if column.dimensions >= HASHED_FROM else _MEANS_ALONE_WEIGHT
        scores = _TOKENS_WEIGHT * counted.log_likelihood + self.scale * weight * means
        return Evidence(scores, given, column.present & ~given, novelty)

    def score_one(self, value: Any, classes: list[str]) -> RowEvidence:
        return Feature.score_one(self, value, classes)

    def novelty_one(self, value: Embedding, classes: list[str]) -> float | None:
        x = np.frombuffer(value[1], "<i2") / LENGTH
        sums, squares = self._stack(classes, len(x))
        if not sums[:, 0].any():
            return None
        return float(_novelty((sums[:, 1:] @ x)[:, None], squares[:, None], sums[:, :1])[0])

    def contributions(self, value: Any, classes: list[str]) -> Any:
        return ((word, _TOKENS_WEIGHT * s) for word, s in super().contributions(value, classes))

    def describe(self, classes: list[str], top: int) -> dict[str, Any]:
        first = self.tables[self._sums].block_of_keys(np.zeros(1, np.uint64), classes)
        counts = first[:, 0].astype(int).tolist()
        return super().describe(classes, top) | {"vectors": counts}

    def score_means(self, column: Embeddings, timeline: Timeline) -> tuple[Floats, Floats]:
        """The scores by class and row, and the novelty by row."""
        sums, squares = self._stack(timeline.classes, column.dimensions)
        dots, lengths = _running_dots(sums[:, 1:], column, timeline)
        # Learning x adds 2·x·S + |x|² to the squared length of its class's sum S.
        n = timeline.running(sums[:, 0], column.present)
        running = timeline.running(squares, 2 * dots + lengths)
        rows, met, some = n.sum(axis=0), np.count_nonzero(n, axis=0), np.maximum(n, 1)
        scatter = np.maximum(rows - (running / some).sum(axis=0), 0)
        spread = (scatter + _USUAL_SPREAD * _USUAL_ROWS) / (rows - met + _USUAL_ROWS)
        scores = (dots - running / some / 2) / some / spread * column.present
        return scores, np.where(column.present & (rows > 0), _novelty(dots, running, n), np.nan)

    def _stack(self, classes: list[str], dimensions: int) -> tuple[Floats, Floats]:
        """By class: its count and its sum of unit vectors, and that sum's squared length."""
        if self._stacked is None or self._stacked[0] != (classes, dimensions):
            keys = np.arange(dimensions + 1, dtype=np.uint64)
            sums = self.tables[self._sums].block_of_keys(keys, classes)[:, :-1]
            sums[:, 1:] = (sums[:, 1:] - (LENGTH + 1) * sums[:, :1]) / LENGTH
            self._stacked = (classes, dimensions), sums, np.square(sums[:, 1:]).sum(axis=1)
        return self._stacked[1:]


def _running_dots(sums: Floats, column: Embeddings, timeline: Timeline) -> tuple[Floats, Floats]:
    """Each row's product with each class's sum as that row meets it, and with itself."""
    dots, lengths = np.empty((len(sums), len(column))), np.empty(len(column))
    for rows in _strides(len(column)):
        x = column.matrix(rows) / LENGTH
        dots[:, rows], lengths[rows] = sums @ x.T, np.square(x).sum(axis=1)
        if timeline.learns:
            learned = timeline.one_hot[:, rows]
            dots[:, rows] += learned @ np.triu(x @ x.T, 1)
            sums = sums + learned @ x
    return dots, lengths


def _novelty(dots: Floats, squares: Floats, n: Floats) -> Floats:
    cosines = np.where(n > 0, dots / np.sqrt(np.maximum(squares, 1e-12)), -1)
    novelty: Floats = np.clip(1 - cosines.max(axis=0), 0, 1)
    return novelty


def _strides(rows: int) -> list[slice]:
    return [slice(start, start + _STRIDE) for start in range(0, rows, _STRIDE)]


@register
class VectorSpec(FeatureSpec):
    kind: Literal["vector"] = "vector"
    dimensions: int = Option(ge=2, le=MOST_DIMENSIONS)

    takes_arrays = True
    parser = VectorField
    statistics = Vector

    @property
    def has_vector(self) -> bool:
        return True
