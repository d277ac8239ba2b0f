"""Raw values to clean ones: a reader for each type of field, by the value and by the column."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import DictionaryColumn, Floats, Numbers
from tallybayes.errors import InputError
from tallybayes.spec import Spec
from tallybayes.spec.changes import ClassRules, TagRules
from tallybayes.values import fold, to_name, to_number, to_tags, to_text

RawColumn = list[Any] | DictionaryColumn[Any] | Numbers
Rejections = dict[int, InputError]  # by row
Embed = Callable[[Any, str], Floats]  # a text's vector, by the encoder in a feature's options
Value = TypeVar("Value")
Clean = TypeVar("Clean")

ARRAYS = (list, tuple, np.ndarray)

_REMEMBERED = 200
_TEXTUAL = {str, bytes}
_NUMERIC = {int, float, type(None)}


class ColumnLimits(NamedTuple):
    """Past these, a parser gives up on a whole column, before it has spent much on it."""

    characters: float = 2 * limits.ENTRY_BYTES  # of text, with each repeat counted
    embeddings: float = 5000  # distinct texts to embed, which take milliseconds each


NO_LIMITS = ColumnLimits(math.inf, math.inf)  # for rows that are in memory already


class Field(ABC, Generic[Value, Clean]):
    """Reads one field. A value that it refuses is left missing, and its row is reported."""

    of: ClassVar[Callable[..., Any]]  # builds the column from values that are clean already

    # The schema sets both.
    limits = ColumnLimits()
    embed: Embed | None = None
    # What stands for a missing value, where that is counted too. A raw None is never counted: in
    # a stored row it says that the feature was disabled. So the schema puts "" for an absent field.
    when_missing: Value | None = None

    def __init__(self, name: str, spec: Spec) -> None:
        self.name = name
        self._case_sensitive = spec.case_sensitive
        self._missing = {"", *map(spec.fold, spec.missing)}

    @abstractmethod
    def _convert(self, raw: object) -> Value | None:
        """One clean value, or None if it is missing. Case and the spec's `missing` are its job.

        Refuse a value with `InputError`. Any other exception is reported as a bug in tallybayes.
        """

    @abstractmethod
    def column(self, raw: RawColumn, rejected: Rejections) -> Clean: ...

    def value(self, raw: object) -> Value | None:
        try:
            value = self._convert(raw)
        except InputError as error:
            raise InputError(f"{self.name}: {error}", error.kind) from None
        return self.when_missing if value is None and raw is not None else value

    def counting_missing(self, stand_in: Value | None) -> Self:
        self.when_missing = stand_in
        return self

    def flatten(self, value: Value) -> Any:
        """One clean value as its column's `to_list` gives it: hashable, and fit for msgpack."""
        return value

    def _each_distinct(
        self, raw: RawColumn, rejected: Rejections
    ) -> DictionaryColumn[Value | None]:
        coded = distinct_values(raw)
        values: list[Value | None] = []
        errors: dict[int, InputError] = {}
        for code, item in enumerate(coded.values):
            try:
                values.append(self.value(item))
            except InputError as error:
                values.append(None)
                errors[code] = InputError(str(error), error.kind)  # without the traceback's frames
        if errors:
            for row in np.flatnonzero(np.isin(coded.codes, list(errors))).tolist():
                rejected.setdefault(row, errors[int(coded.codes[row])])
        return DictionaryColumn(values, coded.codes)


class _DictionaryField(Field[str, DictionaryColumn[str]]):
    of = DictionaryColumn.of

    def column(self, raw: RawColumn, rejected: Rejections) -> DictionaryColumn[str]:
        return self._each_distinct(raw, rejected).map(lambda value: value)


class CategoryField(_DictionaryField):
    """One category for each value. A subclass's `_convert` can start from this one's result."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._met: dict[str | bytes, str | None] = {}  # the same few values come again and again

    def value(self, raw: object) -> str | None:
        if type(raw) is not str and type(raw) is not bytes:
            return super().value(raw)
        if raw in self._met:
            return self._met[raw]
        category = super().value(raw)
        if len(self._met) < _REMEMBERED:
            self._met[raw] = category
        return category

    def _convert(self, raw: object) -> str | None:
        category = fold(to_name(raw), self._case_sensitive)
        return None if category in self._missing else category


class LabelField(_DictionaryField):
    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._present = ClassRules(spec).present

    def _convert(self, raw: object) -> str | None:
        label = to_name(raw)
        return None if fold(label, self._case_sensitive) in self._missing else self._present(label)


class TagsField(_DictionaryField):
    """A set of tags as one label."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._separator, self._joined = spec.label_separator, TagRules(spec).joined

    def _convert(self, raw: object) -> str | None:
        if (tags := to_tags(raw, self._separator)) is None:
            return None
        named = [tag for tag in tags if fold(tag, self._case_sensitive) not in self._missing]
        return None if tags and not named else self._joined(named)


class IdField(_DictionaryField):
    def _convert(self, raw: object) -> str | None:
        return to_text(raw) or None


class NumberField(Field[float, Numbers]):
    of = Numbers.of

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._sentinels: list[float] = []  # such as -999, however it is spelt
        for text in spec.missing:
            with suppress(InputError, ValueError):
                if to_number(text) == float(text):  # a mark such as (1) does not make -1 missing
                    self._sentinels.append(float(text))

    def value(self, raw: object) -> float | None:
        if (type(raw) is float or type(raw) is int) and abs(raw) <= limits.MAGNITUDE:
            return self.when_missing if raw in self._sentinels else float(raw)
        return super().value(raw)

    def _convert(self, raw: object) -> float | None:
        marked = len(self._missing) > 1 and isinstance(raw, str | bytes)
        if marked and fold(to_name(raw), self._case_sensitive) in self._missing:
            return None
        number = to_number(raw)
        return None if math.isnan(number) or number in self._sentinels else number

    def column(self, raw: RawColumn, rejected: Rejections) -> Numbers:
        numbers = raw if isinstance(raw, Numbers) else _plain_numbers(raw)
        is_plain = not self._sentinels and self.when_missing is None
        if numbers is None or not is_plain or (abs(numbers.values) > limits.MAGNITUDE).any():
            distinct = self._each_distinct(raw, rejected)
            return Numbers(distinct.spread(distinct.values, math.nan))
        return numbers


def distinct_values(raw: RawColumn) -> DictionaryColumn[Any]:
    """Find a column's distinct values, so that each is cleaned once."""
    if isinstance(raw, DictionaryColumn):
        return raw
    if isinstance(raw, Numbers):
        values, codes = np.unique(raw.values, return_inverse=True)
        return DictionaryColumn(values.tolist(), codes)
    with suppress(TypeError):  # an array or an object, which cannot be hashed
        coded: DictionaryColumn[Any] = DictionaryColumn.of(raw)
        # To Python, True is 1; to a model they differ.
        if {*map(type, coded.values)} <= _TEXTUAL or not {bool, np.bool_} & {*map(type, raw)}:
            return coded
        typed: DictionaryColumn[Any] = DictionaryColumn.of([(type(item), item) for item in raw])
        return DictionaryColumn([item for _, item in typed.values], typed.codes)
    return DictionaryColumn(raw, np.arange(len(raw)))


def _plain_numbers(raw: list[Any] | DictionaryColumn[Any]) -> Numbers | None:
    """Convert a column in one step, if no value in it needs a closer look."""
    if isinstance(raw, DictionaryColumn):
        return None
    types = {*map(type, raw)}
    with suppress(ValueError, OverflowError):
        if types <= _NUMERIC:
            return Numbers.of(raw)
        if types == {bytes} or types == {str}:
            joined = b"".join(raw).decode() if bytes in types else "".join(raw)
            if "_" not in joined and max(map(len, raw)) <= limits.VALUE_CHARS:
                return Numbers(np.fromiter(map(float, raw), np.float64, len(raw)))
    return None
