"""Rows, tuples and frames to a clean batch: which field is which."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import Batch, DictionaryColumn, Numbers
from tallybayes.data.parsers import (
    ColumnLimits,
    Embed,
    Field,
    IdField,
    LabelField,
    RawColumn,
    Rejections,
)
from tallybayes.errors import InputError
from tallybayes.limits import VALUE_CHARS
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.values import plain

Row = dict[Any, Any]
Values = dict[str, Any]  # one clean row's features, without the missing ones
# What a Python caller has: one row or tuple; and rows, a dict of columns or a DataFrame.
Features = Mapping[str, Any] | Sequence[Any]
Table = Iterable[Any] | Mapping[str, Iterable[Any]]

_EXACT = 2**53  # the largest integer that a float holds exactly


@dataclass(frozen=True)
class Frame:
    """Raw columns of one length."""

    columns: dict[Any, RawColumn]

    def __post_init__(self) -> None:
        if len(lengths := {*map(len, self.columns.values())}) > 1:
            raise InputError(
                f"the columns have unequal lengths, from {min(lengths)} to {max(lengths)}",
                "malformed",
            )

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

    @classmethod
    def concat(cls, parts: Sequence["Parsed"]) -> "Parsed":
        rejected: Rejections = {}
        start = 0
        for part in parts:
            rejected.update({start + row: error for row, error in part.rejected.items()})
            start += len(part.batch)
        return cls(Batch.concat([part.batch for part in parts]), rejected)


@dataclass(frozen=True)
class InvalidRow:
    """Stands in for a row that is already known to be unusable."""

    row: object
    error: InputError


class CleanRow(NamedTuple):
    values: Values
    label: str | None
    id: str | None
    unknown: list[str]


class Schema:
    """Reads the rows of one spec: events if `labelled`, else requests."""

    def __init__(
        self,
        spec: Spec,
        *,
        labelled: bool,
        limits: ColumnLimits = Field.limits,
        embed: Embed | None = None,
    ) -> None:
        self.spec = spec
        self.labelled = labelled
        self.features: dict[str, Field[Any, Any]] = {
            name: feature.parser(name, spec) for name, feature in spec.features.items()
        }
        for field in self.features.values():
            field.limits, field.embed = limits, embed
        self.enabled = {name: self.features[name] for name in spec.enabled}
        self._counting_missing = [n for n, f in self.enabled.items() if f.when_missing is not None]
        self._label = LabelField(spec.label, spec)
        self._id = IdField(spec.id_field or "", spec)

        last = [spec.label] if labelled else []
        names = [*spec.features, *spec.extra_fields, *last, *filter(None, [spec.id_field])]
        self._names = {spec.fold(name): name for name in names}
        self._names.update((LABEL_ALIAS, label) for label in last)
        self._exact: dict[object, str] = {
            spelling: name
            for key, name in [*self._names.items(), *zip(names, names, strict=True)]
            for spelling in (key, key.encode())
        }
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
        rejected: Rejections = {}
        if isinstance(rows, Frame):
            columns, unknown = self._from_frame(rows, rejected)
        else:
            columns, unknown = self._from_rows(rows, rejected)
        if self._counting_missing:
            columns = columns | self._with_empty_cells(columns, len(rows))
        return RawColumns(columns, len(rows), unknown, rejected)

    def clean(self, parts: Sequence[RawColumns]) -> Parsed:
        """The other half: the rows of those parts, in order, as one batch."""
        return Parsed.concat(list(map(self._clean, parts or [self.columns([])])))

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

    def sent_one(self, row: object) -> Row:
        """One row's features and history fields, as they were sent."""
        known = self._fields_of(row)[0]
        return {name: v for name, v in known.items() if v is not None and name != self._id.name}

    def _fields_of(self, row: object) -> tuple[Row, list[str]]:
        known, unknown = self._sort_fields(self._as_row(row))
        for name in self._counting_missing:
            if known.get(name) is None:
                known[name] = ""
        return known, unknown

    def _with_empty_cells(self, columns: dict[str, RawColumn], rows: int) -> dict[str, RawColumn]:
        """The features that count a missing value, with "" wherever they are absent."""

        def cells(name: str) -> list[Any]:
            column = columns.get(name, [None] * rows)
            return column if isinstance(column, list) else column.to_list()

        late = [False] * rows
        if self.labelled and self._id.name in columns:
            # An id with no values is a late label, and takes the features of its request. But if
            # every feature counts a missing value, a row with empty cells is a whole event.
            is_void = _is_absent if len(self._counting_missing) == len(self.enabled) else _is_empty
            found = zip(cells(self._id.name), *map(cells, self.enabled), strict=True)
            late = [not _is_empty(id) and all(map(is_void, values)) for id, *values in found]
        return {
            name: [
                None if is_late else "" if cell is None else cell
                for cell, is_late in zip(cells(name), late, strict=True)
            ]
            for name in self._counting_missing
        }

    def _clean(self, raw: RawColumns) -> Parsed:
        rejected = dict(raw.rejected)
        nothing: DictionaryColumn[Any] = DictionaryColumn.repeat(None, raw.rows)

        def read(field: Field[Any, Any]) -> Any:
            return field.column(raw.columns.get(field.name, nothing), rejected)

        features = {name: read(field) for name, field in self.enabled.items()}
        return Parsed(Batch(features, read(self._label), read(self._id), raw.unknown), rejected)

    def _from_frame(
        self, frame: Frame, rejected: Rejections
    ) -> tuple[dict[str, RawColumn], DictionaryColumn[tuple[str, ...]]]:
        keys = self._plain_keys(frame.columns)
        if keys is None:
            return self._from_rows([frame[row] for row in range(len(frame))], rejected)
        unknown = _unknown(frame.columns, keys)
        columns = {name: frame.columns[key] for key, name in keys.items()}
        return columns, DictionaryColumn.repeat(unknown or None, len(frame))

    def _from_rows(
        self, rows: Sequence[Any], rejected: Rejections
    ) -> tuple[dict[str, RawColumn], DictionaryColumn[tuple[str, ...]]]:
        types = {*map(type, rows)}
        if len(types) == 1 and isinstance(rows[0], UniformRow):
            return self._from_frame(rows[0].frame(rows), rejected)
        if types != {dict}:
            rows = list(rows)
            for index, row in enumerate(rows):
                try:
                    rows[index] = self._as_row(row)
                except InputError as error:
                    rows[index], rejected[index] = {}, error
        seen = set().union(*rows)
        keys = self._plain_keys(seen)
        if keys is None:
            return self._from_irregular_rows(rows, rejected)
        columns: dict[str, RawColumn] = dict(zip(keys.values(), _pick(rows, [*keys]), strict=True))
        if len(seen) == len(keys):
            return columns, DictionaryColumn.repeat(None, len(rows))
        shapes: DictionaryColumn[tuple[Any, ...]] = DictionaryColumn.of(list(map(tuple, rows)))
        return columns, shapes.map(lambda shape: _unknown(shape, keys) or None)

    def _from_irregular_rows(
        self, rows: Sequence[Row], rejected: Rejections
    ) -> tuple[dict[str, RawColumn], DictionaryColumn[tuple[str, ...]]]:
        flat: list[Row] = [{}] * len(rows)
        unknown: list[tuple[str, ...] | None] = [None] * len(rows)
        for index, row in enumerate(rows):
            try:
                flat[index], others = self._sort_fields(row)
                unknown[index] = tuple(others) or None
            except InputError as error:
                rejected[index] = error
        names = set().union(*flat)
        return {name: [row.get(name) for row in flat] for name in names}, DictionaryColumn.of(
            unknown
        )

    def _plain_keys(self, keys: Iterable[object]) -> dict[object, str] | None:
        """The known keys with their fields, or None if one is nested or spelt in two ways."""
        known = {}
        for key in keys:
            folded = self.spec.fold(_printable(key))
            if folded in self._parents:
                return None
            if folded in self._names:
                known[key] = self._names[folded]
        return known if len({*known.values()}) == len(known) else None

    def _as_row(self, row: object) -> Row:
        if isinstance(row, dict):
            return row
        if isinstance(row, list | tuple):
            if len(row) not in self._tuples:
                names = self._tuples[max(self._tuples)]
                wanted = ", ".join(names if len(names) < 9 else [*names[:4], "...", names[-1]])
                raise InputError(
                    f"a tuple needs {len(names)} values ({wanted}), not {len(row)}", "malformed"
                )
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


def _is_absent(cell: object) -> bool:
    return cell is None


def _is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())


def _pick(rows: Sequence[Row], keys: list[object]) -> list[list[Any]]:
    """The column under each key. Where every row has them all, one visit to each is quicker."""
    if len(keys) > 1:
        with suppress(KeyError):
            flat = list(chain.from_iterable(map(itemgetter(*keys), rows)))
            return [flat[at :: len(keys)] for at in range(len(keys))]
    return [list(map(dict.get, rows, repeat(key))) for key in keys]


def _unknown(keys: Iterable[object], known: Mapping[object, str]) -> tuple[str, ...]:
    """Sorted, since a table keeps no order of fields for each row."""
    return tuple(sorted(_printable(key) for key in keys if key not in known))


def _printable(key: object) -> str:
    raw = key if isinstance(key, bytes) else str(key).encode(errors="replace")
    return raw[: 4 * VALUE_CHARS].decode(errors="replace").strip()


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
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(
            f"the column {name!r} is a single value; for rows, pass a list of them", "malformed"
        )
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and np.ndim(values) == 1:  # type: ignore[arg-type]
        numbers = np.asarray(values, np.float64)
        if dtype.kind == "f" or not (abs(numbers) >= _EXACT).any():
            return Numbers(numbers)
    if hasattr(values, "factorize"):
        return _from_series(values)
    return _from_list(list(plain(values) if isinstance(values, np.ndarray) else values))  # type: ignore[call-overload]


def _from_series(series: Any) -> RawColumn:
    if series.dtype != object:  # where True and 1, or lists, could be mixed in
        codes, distinct = series.factorize()
        return DictionaryColumn(distinct.tolist(), codes)
    return _from_list(series.where(series.notna(), None).tolist())


def _from_list(values: list[Any]) -> RawColumn:
    types = {*map(type, values)} - {type(None)}
    if types <= {str}:
        return DictionaryColumn.of(values)
    if types <= {int, float} and not any(abs(v) >= _EXACT for v in values if type(v) is int):
        return Numbers.of(values)
    return values
