"""A row as it was sent, and the two records that an id can have: a request, and a learned row.

A record holds no tokens. Its row is parsed again whenever it is counted or taken out.
"""

import hashlib
import json
import math
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple, Self

import msgpack
import numpy as np

from tallybayes.data.columns import Batch, DictionaryColumn, Ints
from tallybayes.data.schema import (
    NO_LIMITS,
    Embed,
    Field,
    Parsed,
    RawColumn,
    RawColumns,
    Rejections,
    Schema,
)
from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.features.tokens import Texts
from tallybayes.features.vector import Embeddings, VectorSpec
from tallybayes.learning.parent import ParentAnswers
from tallybayes.spec import PARENT, FeatureSpec, Spec
from tallybayes.spec.changes import label_rules
from tallybayes.wire import codec
from tallybayes.wire.entries import sent_ms

DROPPED = "d"  # the status of a request that was too old to answer
REOPENED = b"r"  # in a served record's header, in place of the status


class Row(NamedTuple):
    """`values` and `clean` are in spec order, with None for a feature that was not counted."""

    values: tuple[Any, ...] = ()  # as sent
    others: dict[str, Any] | None = None  # `history_fields`, disabled features and PARENT
    # Counted in place of `values`: vectors, so that they subtract exactly and are embedded once.
    # Formats 1 and 2 kept an id's clean values and nothing else.
    clean: tuple[Any, ...] = ()

    @property
    def is_as_sent(self) -> bool:
        return not self.clean or any(value is not None for value in self.values)


class Answer(NamedTuple):
    """What was served for a request."""

    label: str | None
    status: str  # one of the letters in `learning/cutoff.py`, or DROPPED
    sent_ms: int = 0  # of the request; zero if its entry id tells no time
    log_odds: float = 0.0  # these two make its check, where the spec has answers checked
    weight: float = 0.0
    place: int = 0  # among the answers to its request, where they are checked
    probabilities: dict[str, float] | None = None  # of the likeliest classes
    right: bool = False  # the rest are set when a label scores it, in case that is withdrawn
    delay_ms: int = 0
    claims: bytes = b""  # the served scores of an answer with tags, which a new label must check


class Served(NamedTuple):
    """A request that awaits its label."""

    row: Row
    answer: Answer
    scores: bytes = b""  # what the scorer wants back with the label
    reopened: bool = False  # its label was taken back, so it is in the review queue again


class Learned(NamedTuple):
    """What the model holds under an id. With no label it is the mark that a forget leaves.

    With an empty label nothing is counted, as after an undo, and the row awaits a new one.
    """

    label: str | None = None
    row: Row = Row()
    sequence: int = 0  # in the order of learning
    answer: Answer | None = None  # the served answer that has been scored against a label
    forgotten_ms: int = 0  # when the id was last forgotten, so that a restore can do so again
    row_ms: int = 0  # when an event last brought the row, which outdates any earlier request


class Layout:
    """One spec's rows: from raw columns, to a batch again, and to and from bytes."""

    def __init__(self, spec: Spec, embed: Embed = ENCODERS.embed) -> None:
        self.spec, self.rules, self._embed = spec, label_rules(spec), embed
        self._counted = [name if f.enabled else None for name, f in spec.features.items()]
        fields = *spec.features, *spec.extra_fields, PARENT
        self._others = [name for name in fields if name not in self._counted]
        self._places = {spec.fold(name): at for at, name in enumerate(spec.features)}
        self._vectors = [name for name, feature in spec.enabled.items() if feature.has_vector]
        self._packed_sizes = {
            name: 4 * f.dimensions for name, f in spec.features.items() if isinstance(f, VectorSpec)
        }

    # From what was sent.

    def columns(
        self, parts: Sequence[RawColumns], positions: Ints
    ) -> Iterator[tuple[int, list[RawColumn | None], dict[str, RawColumn]]]:
        """For each part: how many of those rows it has, and their `values` and `others`."""
        start = 0
        for part in parts:
            low, high = np.searchsorted(positions, [start, start + part.rows]).tolist()
            if low < high:
                found = part.columns
                if high - low < part.rows:
                    found = {n: _take(c, positions[low:high] - start) for n, c in found.items()}
                others = {name: found[name] for name in self._others if name in found}
                yield high - low, [found.get(name or "") for name in self._counted], others
            start += part.rows

    def rows(
        self, parts: Sequence[RawColumns], batch: Batch, positions: Ints | None = None
    ) -> list[Row]:
        """The rows of a batch, which was parsed from those parts, or from those of their rows."""
        chosen = np.arange(len(batch)) if positions is None else positions
        rows = chain.from_iterable(rows_of(*part) for part in self.columns(parts, chosen))
        return self.with_vectors(list(rows), batch)

    def row(self, fields: Mapping[str, Any], parsed: Mapping[str, Any]) -> Row:
        """One row, from `Schema.sent_one` and the values of `Schema.parse_one`."""
        return self.arrange(fields, {self._keys[name]: parsed.get(name) for name in self._vectors})

    def with_vectors(self, rows: list[Row], batch: Batch) -> list[Row]:
        """Those rows, each with the vectors that it has in the batch."""
        if not self._vectors:
            return rows
        kept = dict(zip(self.spec.features, self._by_feature([r.clean for r in rows]), strict=True))
        kept |= {name: batch.features[name].to_list() for name in self._vectors}
        clean = zip(*kept.values(), strict=True)
        return [Row(row.values, row.others, new) for row, new in zip(rows, clean, strict=True)]

    def lacks_vectors(self, row: Row) -> bool:
        cells = zip_longest(self._counted, row.values, row.clean) if self._vectors else ()
        return any(name in self._vectors and sent and not clean for name, sent, clean in cells)

    # To clean values again. One that cannot be read is left missing.

    def parse(self, rows: Sequence[Row], labels: Sequence[str | None] = ()) -> Parsed:
        """With every feature, disabled or not."""
        rejected: Rejections = {}
        values = self._by_feature([row.values for row in rows])
        clean = self._by_feature([row.clean for row in rows])
        features = {
            name: _column(field, sent, kept, rejected)
            for (name, field), sent, kept in zip(self._fields.items(), values, clean, strict=True)
        }
        nothing: DictionaryColumn[Any] = DictionaryColumn.repeat(None, len(rows))
        named = DictionaryColumn.of(labels).map(self.rules.present) if labels else nothing
        kept = [row.others.get(PARENT) if row.others else None for row in rows]
        parent = ParentAnswers.of(kept) if any(kept) else None
        return Parsed(Batch(features, named, nothing, nothing, parent), rejected)

    def extend(self, batch: Batch, rows: Sequence[Row]) -> Batch:
        """The batch and then those rows. It gains empty columns for the disabled features."""
        features = {
            name: batch.features[name] if name in batch.features else field.of([None] * len(batch))
            for name, field in self._fields.items()
        }
        return Batch.concat([replace(batch, features=features), self.parse(rows).batch])

    def has_features(self, row: Row) -> bool:
        cells = zip_longest(self._fields.values(), row.values, row.clean)
        return any(_clean(*cell) is not None for cell in cells)

    def count_alike(self, one: Row, other: Row) -> bool:
        """Whether they are the same to the model, however they were written."""
        cells = zip_longest(self._fields.values(), one.values, other.values, one.clean, other.clean)
        for field, ours, theirs, our_clean, their_clean in cells:
            # To Python, True is 1; to a model they differ.
            if ours is None or ours != theirs or type(ours) is not type(theirs):
                a, b = _clean(field, ours, our_clean), _clean(field, theirs, their_clean)
                if a != b and _as_counted(field, a) != _as_counted(field, b):
                    return False
        return True

    # By name.

    def fields(self, row: Row) -> dict[str, Any]:
        """What was sent."""
        pairs = chain(zip(self.spec.features, row.values, strict=False), (row.others or {}).items())
        return {name: value for name, value in pairs if value is not None}

    def readable(self, row: Row) -> dict[str, Any]:
        """The fields as JSON can hold them."""
        fields = self.fields(row)
        fields.pop(PARENT, None)
        for (name, feature), value in zip(self.spec.features.items(), row.clean, strict=False):
            # Tokens can be sent again, but the clean form of a time or a vector cannot.
            is_text = feature.takes_arrays and not feature.has_vector
            if value is not None and (is_text or not isinstance(value, tuple)):
                fields.setdefault(name, value)
        sizes = self._packed_sizes
        return {n: v if type(v) is str else _plain(v, sizes.get(n)) for n, v in fields.items()}

    def value(self, row: Row, name: str) -> Any:
        """One of those fields, for a search that cannot afford to read them all."""
        at = self._places.get(self.spec.fold(name), len(row.values))
        found = row.others.get(name) if row.others else None
        if found is None and at < len(row.values):
            found = row.values[at]
        return self.readable(row).get(name) if found is None and row.clean else found

    def portable(self, row: Row) -> tuple[dict[str, Any], dict[bytes, Any]]:
        """The row in a form that the layout of any spec can `arrange`."""
        fields, features, clean = self.fields(row), self.spec.features.items(), {}
        for (name, feature), value in zip(features, row.clean, strict=False):
            if value is not None and (feature.has_vector or name not in fields):
                clean[self._keys[name]] = value
        return fields, clean

    def arrange(self, fields: Mapping[str, Any], clean: Mapping[bytes, Any] | None = None) -> Row:
        """A clean value is kept only if this spec would have made the same one."""
        values, others = list(map(fields.get, self._counted)), {}  # type: ignore[arg-type]
        if len(fields) + values.count(None) > len(values):  # some are not spelt as a feature is
            for name, value in fields.items():
                if (at := self._places.get(self.spec.fold(name))) is not None and self._counted[at]:
                    values[at] = value
                else:
                    others[name] = value
        kept = [name and clean.get(self._keys[name]) for name in self._counted] if clean else []
        is_void = kept.count(None) == len(kept)
        return Row(tuple(values), others or None, () if is_void else tuple(kept))

    def features_unlike(self, other: Self) -> list[str]:
        """The enabled features that can use none of the other spec's clean values."""
        return [name for name in self.spec.enabled if self._keys[name] not in other._keys.values()]

    # A served record as bytes.

    def pack_served(self, entry: bytes, served: Served) -> bytes:
        """The request's entry id and its status as text, for scripts, then msgpack.

        The row is portable, since a request can be answered by a model that is being replaced.
        """
        body = codec.pack((*self.portable(served.row), served.answer, served.scores))
        status = REOPENED if served.reopened else served.answer.status.encode()
        return b"%b,%b %b" % (entry, status, body)

    def pack_reopened(self, row: Row, answer: Answer, scores: bytes = b"") -> bytes:
        served = Served(row, answer, scores or answer.claims, reopened=True)
        return self.pack_served(b"%d-0" % answer.sent_ms, served)

    def unpack_served(self, record: bytes, now_ms: float) -> Served:
        header, _, body = record.partition(b" ")
        entry, *details = header.split(b",")
        if not isinstance((items := unpack(body))[0], dict):
            items = self._from_format_2(details, *items)
        fields, clean, (label, status, _, *rest), scores = items
        label = label and self.rules.present(label)
        answer = Answer(label, status, sent_ms(entry, now_ms) or 0, *rest)
        return Served(self.arrange(fields, clean), answer, scores, details == [REOPENED])

    def portable_served(self, record: bytes) -> bytes:
        """A served record of any format, in the one that another spec can read."""
        entry = record.partition(b" ")[0].partition(b",")[0]
        return self.pack_served(entry, self.unpack_served(record, 0))

    def _from_format_2(
        self, details: list[bytes], clean: Any, label: str | None, scores: bytes, sent: bytes = b""
    ) -> tuple[Any, ...]:
        """Formats 1 and 2 kept clean values, and with a history a stamp and the fields."""
        status, odds, weight = [*(details or [b"o"]), b"0", b"0"][:3]
        letter = DROPPED if label == "" else status.decode()
        row = (unpack(sent[6:]), None) if sent else self.portable(Row(clean=clean))
        return *row, Answer(label or None, letter, 0, float(odds), float(weight)), scores

    def _by_feature(self, rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """Features that were appended since a row was stored count as missing."""
        columns: list[Sequence[Any]] = list(zip_longest(*rows))
        return columns + [(None,) * len(rows)] * (len(self._counted) - len(columns))

    @cached_property
    def _fields(self) -> dict[str, Field[Any, Any]]:
        return Schema(self.spec, labelled=True, limits=NO_LIMITS, embed=self._embed).features

    @cached_property
    def _keys(self) -> dict[str, bytes]:
        return {name: _key(self.spec, name, f) for name, f in self.spec.features.items()}


def cells(column: RawColumn) -> list[Any]:
    return column if isinstance(column, list) else column.to_list()


def rows_by_name(columns: Mapping[str, RawColumn], count: int) -> Iterator[dict[str, Any]]:
    rows = zip(range(count), *map(cells, columns.values()), strict=True)
    return (dict(zip(columns, row, strict=True)) for _, *row in rows)


def rows_of(
    count: int, values: Sequence[RawColumn | None], others: Mapping[str, RawColumn]
) -> Iterator[Row]:
    columns = ([None] * count if column is None else cells(column) for column in values)
    named = rows_by_name(others, count) if others else repeat(None)
    return map(Row, zip(*columns, strict=True), named)


def pack_learned(records: Mapping[str, Learned]) -> dict[str, bytes]:
    """Scripts know the mark of a forget by the nil in its second byte."""
    return dict(zip(records, map(codec.packer(), records.values()), strict=True))


def unpack_learned(record: bytes) -> Learned:
    label, row, sequence, answer, *times = unpack(record)
    if not times:  # formats 1 and 2: clean values, and whether an answer had been scored
        scored = Answer(None, "") if answer else None
        return Learned(label, Row(clean=row), sequence, scored, int(label is None))
    return Learned(label, Row(*row), sequence, answer and Answer(*answer), *times)


def unpack(body: bytes, use_list: bool = False) -> Any:
    """Values that were never cleaned may hold any text and any keys."""
    return msgpack.unpackb(
        body, use_list=use_list, unicode_errors="surrogatepass", strict_map_key=False
    )


def _take(column: RawColumn, rows: Ints) -> RawColumn:
    return [column[at] for at in rows.tolist()] if isinstance(column, list) else column.take(rows)


def _column(
    field: Field[Any, Any], values: Sequence[Any], clean: Sequence[Any], rejected: Rejections
) -> Any:
    if clean.count(None) == len(clean):
        return field.column(list(values), rejected)
    raw = [value if kept is None else None for value, kept in zip(values, clean, strict=True)]
    parsed, is_clean = field.column(raw, rejected), [kept is not None for kept in clean]
    both = parsed.concat([parsed, field.of(list(clean))])
    return both.take(np.arange(len(raw)) + len(raw) * np.array(is_clean))


def _clean(field: Field[Any, Any], sent: Any, kept: Any) -> Any:
    """One value as `_column` would have it."""
    with suppress(InputError):
        if kept is None and sent is not None and (value := field.value(sent)) is not None:
            return field.flatten(value)
    return kept


def _as_counted(field: Field[Any, Any], clean: Any) -> Any:
    """A text counts as its tokens, which is also how formats 1 and 2 kept it."""
    if clean is None or not isinstance(column := field.of([]), Texts):
        return clean
    text, vector = clean if isinstance(column, Embeddings) else (clean, b"")
    return sorted(column.tokenizer.tokens(text)), vector


def _key(spec: Spec, name: str, feature: FeatureSpec) -> bytes:
    """The same for two features that make the same clean value of one field."""
    options = feature.model_dump(mode="json", include={*feature.needing_recount()})
    how = [] if feature.numeric else [spec.case_sensitive, options]
    text = json.dumps([spec.fold(name), feature.kind, *how], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def _plain(value: Any, packed_size: int | None = None) -> Any:
    """A vector that came as 32-bit floats, and so has that size, is given in base64."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case str() | int() | None:
            return value
        case bytes() if len(value) == packed_size and not value.rstrip().endswith(b"]"):
            return b64encode(value).decode()
        case bytes():
            return value.decode(errors="surrogateescape")
        case dict():
            return {str(_plain(key)): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    return str(value)
