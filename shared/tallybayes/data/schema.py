"""Raw rows to clean ones: a `Schema` finds each field in a row, and a `Field` reads its values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import Batch, DictionaryColumn, Floats, Numbers, T
from tallybayes.errors import InputError
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.spec.changes import ClassRules, TagRules
from tallybayes.values import fold, plain, to_name, to_number, to_tags, to_text

Row = dict[Any, Any]
# What a Python caller has: one row or tuple; and rows, a dict of columns or a DataFrame.
Features = Mapping[str, Any] | Sequence[Any]
Table = Iterable[Any] | Mapping[str, Iterable[Any]]
RawColumn = list[Any] | DictionaryColumn[Any] | Numbers
Rejections = dict[int, InputError]  # by row
Embed = Callable[[Any, str], Floats]  # a text's vector, by the encoder in a feature's options
Value = TypeVar("Value")
Clean = TypeVar("Clean")

ARRAYS = (list, tuple, np.ndarray)

_REMEMBERED = 200
_EXACT = 2**53  # the largest integer that a float holds exactly


class ColumnLimits(NamedTuple):
    """Past these, a parser gives up on a whole column, before it has spent much on it."""

    characters: float = 2 * limits.ENTRY_BYTES  # of text, with each repeat counted
    embeddings: float = 5000  # distinct texts to embed, which take milliseconds each


NO_LIMITS = ColumnLimits(math.inf, math.inf)  # for rows that are in memory already


class Field(ABC, Generic[Value, Clean]):
    """Reads one field. A value that it refuses is left missing, and its row is reported."""

    of: ClassVar[Callable[..., Any]] = DictionaryColumn.of  # builds a column of clean values
    limits = ColumnLimits()  # the schema sets this and `embed`
    embed: Embed | None = None
    # What stands for a missing value, where that is counted too. A raw None is never counted: in
    # a stored row it says that the feature was disabled. So the schema puts "" for an absent field.
    when_missing: Value | None = None

    def __init__(self, name: str, spec: Spec) -> None:
        self.name, self._case_sensitive = name, spec.case_sensitive
        self._missing = {"", *map(spec.fold, spec.missing)}

    @abstractmethod
    def _convert(self, raw: object) -> Value | None:
        """One clean value, or None if it is missing. Case and the spec's `missing` are its job.

        Refuse a value with `InputError`. Any other exception is reported as a bug in tallybayes.
        """

    def column(self, raw: RawColumn, rejected: Rejections) -> Clean:
        return cast(Clean, self._each_distinct(raw, rejected).map(lambda value: value))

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

    def _each_distinct(self, raw: RawColumn, rejected: Rejections) -> DictionaryColumn[Any]:
        coded, errors = distinct_values(raw), Rejections()
        values = _each(self.value, coded.values, None, errors)
        if errors:
            for row in np.flatnonzero(np.isin(coded.codes, list(errors))).tolist():
                rejected.setdefault(row, errors[int(coded.codes[row])])
        return DictionaryColumn(values, coded.codes)


class CategoryField(Field[str, DictionaryColumn[str]]):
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


class LabelField(Field[str, DictionaryColumn[str]]):
    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._present = ClassRules(spec).present

    def _convert(self, raw: object) -> str | None:
        label = to_name(raw)
        return None if fold(label, self._case_sensitive) in self._missing else self._present(label)


class TagsField(Field[str, DictionaryColumn[str]]):
    """A set of tags as one label."""

    def __init__(self, name: str, spec: Spec) -> None:
        super().__init__(name, spec)
        self._separator, self._joined = spec.label_separator, TagRules(spec).joined

    def _convert(self, raw: object) -> str | None:
        if (tags := to_tags(raw, self._separator)) is None:
            return None
        named = [tag for tag in tags if fold(tag, self._case_sensitive) not in self._missing]
        return None if tags and not named else self._joined(named)


class IdField(Field[str, DictionaryColumn[str]]):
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
        if {*map(type, coded.values)} <= {str, bytes} or not {bool, np.bool_} & {*map(type, raw)}:
            return coded
        typed = DictionaryColumn[Any].of([(type(item), item) for item in raw])
        return DictionaryColumn([item for _, item in typed.values], typed.codes)
    return DictionaryColumn(raw, np.arange(len(raw)))


def _plain_numbers(raw: list[Any] | DictionaryColumn[Any]) -> Numbers | None:
    """Convert a column in one step, if no value in it needs a closer look."""
    if isinstance(raw, DictionaryColumn):
        return None
    types = {*map(type, raw)}
    with suppress(ValueError, OverflowError):
        if types <= {int, float, type(None)}:
            return Numbers.of(raw)
        if types == {bytes} or types == {str}:
            joined = b"".join(raw).decode() if bytes in types else "".join(raw)
            if "_" not in joined and max(map(len, raw)) <= limits.VALUE_CHARS:
                return Numbers(np.fromiter(map(float, raw), np.float64, len(raw)))
    return None


@dataclass(frozen=True)
class Frame:
    """Raw columns of one length."""

    columns: dict[Any, RawColumn]

    def __post_init__(self) -> None:
        if len(lengths := {*map(len, self.columns.values())}) > 1:
            reason = f"the columns have unequal lengths, from {min(lengths)} to {max(lengths)}"
            raise InputError(reason, "malformed")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, row: int) -> Row:
        return {name: column[row] for name, column in self.columns.items()}


class UniformRow:
    """Rows of one subclass have the same fields, and turn into columns faster than dicts do."""

    __slots__ = ()

    @classmethod
    def frame(cls, rows: Sequence[Any]) -> Frame:
        raise NotImplementedError

    def to_dict(self) -> Row:
        raise NotImplementedError


class RawColumns(NamedTuple):
    """Some rows' known fields under the spec's names, as they were sent."""

    columns: dict[str, RawColumn]
    rows: int
    unknown: DictionaryColumn[tuple[str, ...]]
    rejected: Rejections  # those that are no rows at all


class Parsed(NamedTuple):
    """A batch with a place for every row given, and the reason for each that is unusable."""

    batch: Batch
    rejected: Rejections


@dataclass(frozen=True)
class InvalidRow:
    """Stands in for a row that is already known to be unusable."""

    row: object
    error: InputError


class CleanRow(NamedTuple):
    values: dict[str, Any]  # of the features, without the missing ones
    label: str | None
    id: str | None
    unknown: list[str]
    parent: Any = None  # as in a `Batch`


class Schema:
    """Reads the rows of one spec: events if `labelled`, else requests."""

    def __init__(
        self,
        spec: Spec,
        *,
        labelled: bool,
        limits: ColumnLimits = Field.limits,
        embed: Embed | None = None,
        more: Sequence[str] = (),  # fields that a subclass reads
    ) -> None:
        self.spec, self.labelled = spec, labelled
        self.features: dict[str, Field[Any, Any]] = {
            name: feature.parser(name, spec) for name, feature in spec.features.items()
        }
        for field in self.features.values():
            field.limits, field.embed = limits, embed
        self.enabled = {name: self.features[name] for name in spec.enabled}
        self._counting_missing = [n for n, f in self.enabled.items() if f.when_missing is not None]
        self._label = (TagsField if spec.multilabel else LabelField)(spec.label, spec)
        self._id = IdField(spec.id_field or "", spec)

        last = [spec.label] if labelled else []
        names = [*spec.features, *spec.extra_fields, *more, *last, *filter(None, [spec.id_field])]
        self._names = {spec.fold(name): name for name in names}
        self._names.update((LABEL_ALIAS, label) for label in last)
        spellings = self._names | {name: name for name in names}
        self._exact: Row = spellings | {key.encode(): name for key, name in spellings.items()}
        self._parents = {
            name[:dot] for name in self._names for dot, char in enumerate(name) if char == "."
        }
        self._tuples = {
            length + len(last): [*list(spec.features)[:length], *last]
            for length in (*spec.earlier_lengths, len(spec.features))
        }

    def parse(self, rows: Sequence[Any] | Frame) -> Parsed:
        """Clean many rows. A bad one costs only itself."""
        return self.clean([self.columns(rows)])

    def columns(self, rows: Sequence[Any] | Frame) -> RawColumns:
        """The cheap half of `parse`."""
        raw = self._from_frame(rows) if isinstance(rows, Frame) else self._from_rows(rows)
        if self._counting_missing:
            self._fill_absent(raw)
        return raw

    def clean(self, parts: Sequence[RawColumns]) -> Parsed:
        """The other half: the rows of those parts, in order, as one batch."""
        batches, rejected, start = [], {}, 0
        for part in parts or [self.columns([])]:
            batch, errors = self._clean(part)
            batches.append(batch)
            rejected.update({start + row: error for row, error in errors.items()})
            start += part.rows
        return Parsed(Batch.concat(batches), rejected)

    def parse_one(self, row: object) -> CleanRow:
        """Clean one row without NumPy, whose overhead would outweigh the work."""
        known, unknown = self._fields_of(row)
        values = {
            name: value
            for name, field in self.enabled.items()
            if (value := field.value(known.get(name))) is not None
        }
        label = self._label.value(known.get(self._label.name)) if self.labelled else None
        row_id = self._id.value(known.get(self._id.name)) if self._id.name else None
        return CleanRow(values, label, row_id, unknown)

    def sent_one(self, row: object, clean: CleanRow) -> Row:
        """One row's features and history fields, as they were sent."""
        known = self._fields_of(row)[0]
        return {name: v for name, v in known.items() if v is not None and name != self._id.name}

    def _fields_of(self, row: object) -> tuple[Row, list[str]]:
        known, unknown = self._sort_fields(self._as_row(row))
        for name in self._counting_missing:
            if known.get(name) is None:
                known[name] = ""
        return known, unknown

    def _fill_absent(self, raw: RawColumns) -> None:
        """Put "" wherever a feature that counts a missing value is absent."""

        def cells(name: str) -> list[Any]:
            column = raw.columns.get(name, [None] * raw.rows)
            return column if isinstance(column, list) else column.to_list()

        late = [False] * raw.rows
        if self.labelled and self._id.name in raw.columns:
            # An id with no values is a late label, and takes the features of its request. But if
            # every feature counts a missing value, a row with empty cells is a whole event.
            all_count = len(self._counting_missing) == len(self.enabled)
            is_void = (lambda cell: cell is None) if all_count else _is_empty
            found = zip(cells(self._id.name), *map(cells, self.enabled), strict=True)
            late = [not _is_empty(id) and all(map(is_void, values)) for id, *values in found]
        for name in self._counting_missing:
            filled = ("" if cell is None else cell for cell in cells(name))
            pairs = zip(filled, late, strict=True)
            raw.columns[name] = [None if is_late else cell for cell, is_late in pairs]

    def _clean(self, raw: RawColumns) -> Parsed:
        rejected = dict(raw.rejected)
        nothing: DictionaryColumn[Any] = DictionaryColumn.repeat(None, raw.rows)

        def read(field: Field[Any, Any]) -> Any:
            return field.column(raw.columns.get(field.name, nothing), rejected)

        features = {name: read(field) for name, field in self.enabled.items()}
        return Parsed(Batch(features, read(self._label), read(self._id), raw.unknown), rejected)

    def _from_frame(self, frame: Frame) -> RawColumns:
        keys, size = self._plain_keys(frame.columns), len(frame)
        if keys is None:
            return self._from_rows([frame[row] for row in range(size)])
        columns = {name: frame.columns[key] for key, name in keys.items()}
        unknown = DictionaryColumn.repeat(_unknown(frame.columns, keys), size)
        return RawColumns(columns, size, unknown, {})

    def _from_rows(self, rows: Sequence[Any]) -> RawColumns:
        types, rejected = {*map(type, rows)}, Rejections()
        if len(types) == 1 and isinstance(rows[0], UniformRow):
            return self._from_frame(rows[0].frame(rows))
        if types != {dict}:
            rows = _each(self._as_row, rows, {}, rejected)
        seen = set().union(*rows)
        unknown: DictionaryColumn[Any]
        if (keys := self._plain_keys(seen)) is None:
            found = _each(self._sort_fields, rows, (Row(), list[str]()), rejected)
            rows = [known for known, _ in found]
            keys = {name: name for name in set().union(*rows)}
            unknown = DictionaryColumn.of([tuple(others) or None for _, others in found])
        elif len(seen) == len(keys):
            unknown = DictionaryColumn.repeat(None, len(rows))
        else:
            unknown = DictionaryColumn.of(list(map(tuple, rows))).map(partial(_unknown, known=keys))
        columns: Row = {name: list(map(dict.get, rows, repeat(key))) for key, name in keys.items()}
        return RawColumns(columns, len(rows), unknown, rejected)

    def _plain_keys(self, keys: Iterable[object]) -> dict[object, str] | None:
        """The known keys with their fields, or None if one is nested or spelt in two ways."""
        folded = {key: self.spec.fold(_printable(key)) for key in keys}
        known = {key: self._names[text] for key, text in folded.items() if text in self._names}
        is_flat = self._parents.isdisjoint(folded.values())
        return known if is_flat and len({*known.values()}) == len(known) else None

    def _as_row(self, row: object) -> Row:
        if isinstance(row, dict):
            return row
        if isinstance(row, list | tuple):
            if len(row) not in self._tuples:
                names = self._tuples[max(self._tuples)]
                wanted = ", ".join(names if len(names) < 9 else [*names[:4], "...", names[-1]])
                reason = f"a tuple needs {len(names)} values ({wanted}), not {len(row)}"
                raise InputError(reason, "malformed")
            return dict(zip(self._tuples[len(row)], row, strict=True))
        if isinstance(row, Mapping):
            return dict(row)
        if isinstance(row, UniformRow):
            return row.to_dict()
        if isinstance(row, InvalidRow):
            raise row.error
        raise InputError("a row must be an object or an array of values", "malformed")

    def _sort_fields(self, row: Row) -> tuple[Row, list[str]]:
        """A row's known values under the spec's names, and the names of the rest."""
        known = {self._exact.get(key, ""): value for key, value in row.items()}
        if len(known) == len(row) and "" not in known and not self._parents:
            return known, []
        known, unknown = {}, list[str]()
        self._walk(row, "", known, unknown)
        return known, sorted(unknown)

    def _walk(self, row: Row, parent: str, known: Row, unknown: list[str]) -> None:
        for key, value in row.items():
            path = parent + _printable(key)
            folded = self.spec.fold(path)
            if isinstance(value, dict) and folded in self._parents:
                self._walk(value, path + ".", known, unknown)
            elif (name := self._names.get(folded)) is None:
                unknown.append(path)
            elif known.get(name) is None:
                known[name] = value
            elif value is not None and value != known[name]:
                raise InputError(f"{name}: given twice, with different values")


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())


def _each(read: Callable[[Any], T], rows: Sequence[Any], empty: T, rejected: Rejections) -> list[T]:
    """What cannot be read is rejected, and `empty` keeps its place."""
    found = [empty] * len(rows)
    for at, row in enumerate(rows):
        try:
            found[at] = read(row)
        except InputError as error:
            rejected[at] = InputError(str(error), error.kind)  # without the traceback's frames
    return found


def _unknown(keys: Iterable[object], known: Mapping[object, str]) -> tuple[str, ...] | None:
    """Sorted, since a table keeps no order of fields for each row."""
    return tuple(sorted(_printable(key) for key in keys if key not in known)) or None


def _printable(key: object) -> str:
    raw = key if isinstance(key, bytes) else str(key).encode(errors="replace")
    return raw[: 4 * limits.VALUE_CHARS].decode(errors="replace").strip()


def as_row(x: Any) -> dict[str, Any] | list[Any]:
    """One row as a plain dict, or a plain list in spec order."""
    if hasattr(x, "keys"):
        return dict(x)
    if isinstance(x, list | tuple | np.ndarray):
        return list(x)
    raise InputError("a row must be a mapping, or a tuple of values", "malformed")


def with_label(x: Features, y: object) -> dict[str, Any] | list[Any]:
    """The event made of those features and that label."""
    row = as_row(x)
    return {**row, LABEL_ALIAS: y} if isinstance(row, dict) else [*row, y]


def as_frame(table: Table) -> Frame | None:
    """The table's columns, if it is made of columns. pandas is recognised, never imported."""
    if not isinstance(table, Mapping) and not hasattr(table, "iloc"):
        return None
    return Frame({str(name): as_column(name, c) for name, c in dict_of_columns(table).items()})


def dict_of_columns(table: Any) -> dict[str, Any]:
    items = list(table.items())
    if len(columns := dict(items)) < len(items):
        raise InputError("two columns have the same name", "malformed")
    return columns


def as_column(name: object, values: Any) -> RawColumn:
    """Numbers as floats and strings as a dictionary, wherever that loses nothing."""
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        reason = f"the column {name!r} is a single value; for rows, pass a list of them"
        raise InputError(reason, "malformed")
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and np.ndim(values) == 1:
        numbers = np.asarray(values, np.float64)
        if dtype.kind == "f" or not (abs(numbers) >= _EXACT).any():
            return Numbers(numbers)
    if hasattr(values, "factorize"):  # a Series
        if values.dtype != object:  # where True and 1, or lists, could be mixed in
            codes, distinct = values.factorize()
            return DictionaryColumn(distinct.tolist(), codes)
        values = values.where(values.notna(), None).tolist()
    cells: list[Any] = list(cast(Any, plain(values)) if isinstance(values, np.ndarray) else values)
    types = {*map(type, cells)} - {type(None)}
    if types <= {str}:
        return DictionaryColumn.of(cells)
    if types <= {int, float} and not any(abs(v) >= _EXACT for v in cells if type(v) is int):
        return Numbers.of(cells)
    return cells
