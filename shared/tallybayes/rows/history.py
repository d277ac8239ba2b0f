"""A row's versions: how it was first learned, and each correction since."""

import math
import re
import secrets
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import chain, pairwise, repeat, zip_longest
from typing import Any, NamedTuple

import msgpack
import numpy as np

from tallybayes.data.columns import Batch, DictionaryColumn, Ints
from tallybayes.data.parsers import RawColumn, Rejections
from tallybayes.data.schema import Parsed, RawColumns, Schema
from tallybayes.errors import InputError, SpecError
from tallybayes.features.text.kind import TextSpec
from tallybayes.features.vector.kind import VectorSpec
from tallybayes.learning.classifier import Classifier, ModelUpdate, Revisions
from tallybayes.rows.ids import Served, Step
from tallybayes.spec import Spec, seconds
from tallybayes.spec.classes import ClassRules
from tallybayes.values import quote, to_name
from tallybayes.wire import codec
from tallybayes.wire.entries import pack_column, unpack_column

MOST_VERSIONS = 100  # of one row, so that correcting it again and again stays cheap

Values = tuple[Any, ...]
Others = dict[str, Any] | None


class Version(NamedTuple):
    label: str  # empty if nothing is counted for it
    values: Values  # as sent, of the features that were counted, in spec order
    others: Others = None  # as sent, of `history_fields` and of disabled features
    sequence: int = 0  # in the order of learning
    time_us: int | None = None  # None until it is stored; 0 if it was learned before the history
    corrects: bool = False  # it replaces the version before it
    clean: bool = False  # the values are an id record's, as what was sent had not been kept


def by_row(versions: Sequence[Version]) -> Iterator[Sequence[Version]]:
    """Each row's versions. An id has several rows if it was used again after `remember`."""
    starts = [at for at, version in enumerate(versions) if not (at and version.corrects)]
    return (versions[start:stop] for start, stop in pairwise([*starts, len(versions)]))


def ends_of_rows(versions: Sequence[Version]) -> list[int]:
    """Where each row's last version is."""
    last = len(versions) - 1
    return [at for at in range(last + 1) if at == last or not versions[at + 1].corrects]


def in_effect(versions: Sequence[Version]) -> list[Version]:
    """The last version of each row, if it has a label."""
    return [versions[at] for at in ends_of_rows(versions) if versions[at].label]


def without(row: Sequence[Version], undone: Callable[[Version], bool]) -> list[Version]:
    """A row's other versions. If it has none, one stays without a label, to take a new one."""
    kept = [version for version in row if not undone(version)]
    if not kept and row[0].corrects:
        raise SpecError(
            f"a row was corrected over {MOST_VERSIONS} times since then, "
            "and its earlier labels are no longer kept"
        )
    kept = kept or [row[-1]._replace(label="")]
    kept[0] = kept[0]._replace(corrects=row[0].corrects)
    kept[-1] = kept[-1]._replace(sequence=row[-1].sequence)
    return kept


def without_stale(versions: Sequence[Version], expired_us: float) -> list[Version]:
    """Drop the versions that were replaced before that time, or too many corrections ago."""
    surplus = len(versions) - MOST_VERSIONS
    kept: list[Version] = []
    for row in by_row(versions):
        replaced_at = [version.time_us or expired_us for version in row[1:]]
        stale = max(sum(time < expired_us for time in replaced_at), min(surplus, len(row) - 1))
        # Only the first row can show that it lacks its start, since no version comes before it.
        first = row[stale]._replace(corrects=row[stale].corrects and not kept)
        kept += [first, *row[stale + 1 :]]
        surplus -= stale
    return kept


# The history's records as bytes.
#
# A record holds all the versions of one id, or a block of rows that have none, column by column.
# It starts with two numbers as text, for scripts: when it was written, and how many rows it has in
# effect. The commit script puts the time there.
#


_ID, _BLOCK = "i", "b"


def name_for(id: str) -> str:
    return _ID + id


def new_block_name() -> str:
    return _BLOCK + secrets.token_hex(8)


def id_of(name: str) -> str | None:
    return name[1:] if name[0] == _ID else None


def pack_block(
    labels: RawColumn,
    values: Sequence[RawColumn | None],
    others: Mapping[str, RawColumn],
    sequences: int | list[int],
) -> bytes:
    """`sequences` may be just the first, if they follow on from it."""
    columns = [None if column is None else pack_column(column) for column in values]
    named = {name: pack_column(column) for name, column in others.items()}
    return b"%d %b" % (len(labels), codec.pack((pack_column(labels), columns, named, sequences)))


def pack(name: str, versions: Sequence[Version]) -> bytes:
    """A record without its time."""
    if name[0] == _ID:
        return b"%d %b" % (len(in_effect(versions)), codec.pack(versions))
    rows = [version for version in versions if version.label]
    names = dict.fromkeys(name for row in rows for name in row.others or ())
    return pack_block(
        _compact([row.label for row in rows]),
        [_compact(list(column)) for column in zip(*(row.values for row in rows), strict=True)],
        {name: _compact([(row.others or {}).get(name) for row in rows]) for name in names},
        [row.sequence for row in rows],
    )


def pack_ids(versions: Mapping[str, Sequence[Version]]) -> dict[str, bytes]:
    """`pack` for many ids, by their records' names."""
    rows = (
        len(in_effect(own)) if len(own) != 1 else bool(own[0].label) for own in versions.values()
    )
    bodies = map(codec.packer(), versions.values())
    return {
        _ID + id: b"%d %b" % (n, body) for id, n, body in zip(versions, rows, bodies, strict=True)
    }


def repack(name: str, versions: Sequence[Version], record: bytes) -> bytes:
    """Those versions in place of a stored record's, under its time."""
    return b"%d %b" % (time_of(record), pack(name, versions))


def time_of(record: bytes) -> int:
    return int(record[: record.index(b" ")])


def unpack(name: str, record: bytes) -> list[Version]:
    time, _, body = record.split(b" ", 2)
    if name[0] == _BLOCK:
        return _unpack_block(int(time), *unpack_values(body, use_list=True))
    versions = map(Version._make, unpack_values(body))
    return [v if v.time_us is not None else v._replace(time_us=int(time)) for v in versions]


def unpack_values(body: bytes, use_list: bool = False) -> Any:
    """Values that were never cleaned may hold any text and any keys."""
    return msgpack.unpackb(
        body, use_list=use_list, unicode_errors="surrogatepass", strict_map_key=False
    )


def _unpack_block(
    time_us: int, labels: Any, values: list[Any], others: dict[str, Any], sequences: Any
) -> list[Version]:
    labels = _unpack_list(labels)
    rows = len(labels)
    columns = [repeat(None, rows) if column is None else _unpack_list(column) for column in values]
    extra = zip(*map(_unpack_list, others.values()), strict=True)
    return list(
        map(
            Version,
            labels,
            zip(*columns, strict=True),
            (dict(zip(others, row, strict=True)) for row in extra) if others else repeat(None),
            sequences if isinstance(sequences, list) else range(sequences, sequences + rows),
            repeat(time_us),
        )
    )


def _unpack_list(packed: Any) -> list[Any]:
    column = unpack_column("history", packed)
    return column if isinstance(column, list) else column.to_list()


def _compact(column: list[Any]) -> RawColumn:
    if {*map(type, column)} <= {str, bytes, type(None)}:
        coded: DictionaryColumn[Any] = DictionaryColumn.of(column)
        return coded if 2 * len(coded.values) < len(column) else column
    return column


# Rows as they were sent, before their values were cleaned: what the history keeps of them.


_BLOCK_ROWS = 8192
_LEAST_BLOCKS = 50  # in a full history, which is trimmed a block at a time


class SentRows:
    """The raw columns of a batch, in the parts in which it was parsed."""

    def __init__(self, spec: Spec, parts: Sequence[RawColumns]) -> None:
        self._spec, self._parts = spec, parts
        self._counted = [name if own.enabled else None for name, own in spec.features.items()]
        self._others = [
            name for name in (*spec.features, *spec.extra_fields) if name not in self._counted
        ]

    def blocks(
        self, positions: Ints, labels: DictionaryColumn[str], first_sequence: int
    ) -> dict[str, bytes]:
        """The history's records for those rows, which have no ids."""
        size = min(self._spec.max_history // _LEAST_BLOCKS + 1, _BLOCK_ROWS)
        blocks, done = {}, max(len(positions) - 2 * self._spec.max_history, 0)
        for part, rows in self._by_part(positions[done:]):
            for start in range(0, len(rows), size):
                some = rows[start : start + size]
                own = labels.take(np.arange(done, done + len(some)))
                blocks[new_block_name()] = pack_block(
                    own, *self._columns(part, some), first_sequence + done
                )
                done += len(some)
        return blocks

    def rows(self, positions: Ints) -> list[tuple[Values, Others]]:
        found: list[tuple[Values, Others]] = []
        for part, rows in self._by_part(positions):
            counted, others = self._columns(part, rows)
            values = zip(*(_as_list(column, len(rows)) for column in counted), strict=True)
            extra = zip(*(_as_list(column, len(rows)) for column in others.values()), strict=True)
            named = (dict(zip(others, row, strict=True)) for row in extra)
            found += zip(values, named if others else repeat(None), strict=False)
        return found

    def _by_part(self, positions: Ints) -> Iterator[tuple[RawColumns, Ints]]:
        start = 0
        for part in self._parts:
            low, high = np.searchsorted(positions, [start, start + part.rows])
            if low < high:
                yield part, positions[low:high] - start
            start += part.rows

    def _columns(
        self, part: RawColumns, rows: Ints
    ) -> tuple[list[RawColumn | None], dict[str, RawColumn]]:
        def pick(name: str | None) -> RawColumn | None:
            column = part.columns.get(name or "")
            if column is None or len(rows) == part.rows:
                return column
            return (
                [column[at] for at in rows.tolist()]
                if isinstance(column, list)
                else column.take(rows)
            )

        others = {name: column for name in self._others if (column := pick(name)) is not None}
        return list(map(pick, self._counted)), others


def named(spec: Spec, values: Values, others: Others) -> dict[str, Any]:
    """A row's fields by name, without those that it lacks."""
    fields = chain(zip(spec.features, values, strict=False), (others or {}).items())
    return {name: value for name, value in fields if value is not None}


class Arranger:
    """The inverse of `named`, for fields that may have been named by another spec."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        features = enumerate(spec.features.items())
        self._places = {spec.fold(name): at for at, (name, own) in features if own.enabled}

    def __call__(self, fields: Mapping[str, Any]) -> tuple[Values, Others]:
        values, others = [None] * len(self._spec.features), {}
        for name, value in fields.items():
            if (at := self._places.get(self._spec.fold(name))) is None:
                others[name] = value
            else:
                values[at] = value
        return tuple(values), others or None


def _as_list(column: RawColumn | None, rows: int) -> list[Any]:
    if column is None:
        return [None] * rows
    return column if isinstance(column, list) else column.to_list()


# A request's values as they were sent, kept in its record until its label comes.


def pack_fields(schema: Schema, fields: Mapping[str, Any]) -> bytes:
    """For `Served.sent`. It starts by saying which spec made the record's clean values."""
    return schema.fingerprint + codec.pack(fields)


def as_stale(sent: bytes) -> bytes:
    """For a record whose clean values were converted, so that no spec takes them for its own."""
    return bytes(Schema.FINGERPRINT_BYTES) + sent[Schema.FINGERPRINT_BYTES :]


def fields_of(request: Served) -> dict[str, Any]:
    fields: dict[str, Any] = unpack_values(request.sent[Schema.FINGERPRINT_BYTES :])
    return fields


def as_read_by(schema: Schema, request: Served) -> Served:
    """The record with its values cleaned again, if the features have changed since."""
    if not request.sent or request.sent.startswith(schema.fingerprint):
        return request
    raw, clean = Arranger(schema.spec)(fields_of(request))[0], {}
    for (name, field), value in zip(schema.features.items(), raw, strict=True):
        with suppress(InputError):  # it is left missing, as when the history is read
            if (found := field.value(value)) is not None:
                clean[name] = found
    return request._replace(features=schema.flatten_one(clean))


# Choosing versions: by when they were learned, and by the values of their fields.


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Span(NamedTuple):
    """From `since_us` up to, but without, `until_us`."""

    since_us: int
    until_us: int

    @classmethod
    def of(cls, since: str | None, until: str | None, now_us: int) -> "Span":
        """It never reaches into the future, so that it names the same rows whenever it is used."""
        start = max(read_time(since, now_us), 1) if since else 0
        span = cls(start, min(read_time(until, now_us), now_us) if until else now_us)
        if span.since_us > span.until_us:
            raise InputError(f"the span starts after it ends: {span}")
        return span

    def holds(self, version: Version) -> bool:
        return self.since_us <= (version.time_us or 0) < self.until_us

    def __str__(self) -> str:
        return f"--since {show_time(self.since_us)} --until {show_time(self.until_us)}"


def read_time(text: str, now_us: int) -> int:
    """An age, or ISO 8601. A time that names no zone is local."""
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"[\d.]+ *[a-z]+", text.strip()):
            return max(now_us - int(seconds(text) * 1e6), 0)
        return max((datetime.fromisoformat(text).astimezone(UTC) - _EPOCH) // _MICROSECOND, 0)
    raise InputError(
        f"{quote(text)} is no time: give an age such as 90m, or one such as 2026-03-01T14:00Z"
    )


def show_time(time_us: int) -> str:
    return (_EPOCH + time_us * _MICROSECOND).isoformat().replace("+00:00", "Z")


class Where:
    """Conditions that must all hold. Values compare as categories do."""

    def __init__(self, spec: Spec, conditions: Mapping[str, str]) -> None:
        self._spec, self._present = spec, ClassRules(spec).present
        fields = [spec.label, *spec.features, *spec.extra_fields, spec.id_field]
        known = {spec.fold(name): name for name in fields if name}
        for name in conditions:
            if spec.fold(name) not in known:
                raise InputError(
                    f"the history keeps no field {quote(name)}; it has {', '.join(known.values())}"
                )
        wanted = {known[spec.fold(name)]: value for name, value in conditions.items()}
        self._id = wanted.pop(spec.id_field or "", None)
        if spec.label in wanted:
            wanted[spec.label] = self._present(to_name(wanted[spec.label]))
        self._wanted = {name: self._as_category(value) for name, value in wanted.items()}

    def holds(self, id: str | None, version: Version) -> bool:
        if self._id not in (None, id):
            return False
        if not self._wanted:
            return True
        fields = named(self._spec, version.values, version.others)
        fields[self._spec.label] = self._present(version.label)
        try:
            return all(self._as_category(fields.get(n)) == v for n, v in self._wanted.items())
        except InputError:  # such as an array, which no condition can name
            return False

    def _as_category(self, value: object) -> str:
        return self._spec.fold(to_name(value))


# A version as a row that JSON can hold, and that reads back to the same counts.


class RowMaker:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._present = spec, ClassRules(spec).present
        features = spec.features.items()
        self._packed_sizes = {n: 4 * f.dimensions for n, f in features if isinstance(f, VectorSpec)}
        self._texts = {n for n, f in features if isinstance(f, TextSpec) and not f.embed}

    def __call__(self, id: str | None, version: Version) -> dict[str, Any]:
        row: dict[str, Any] = {self._spec.id_field: id} if self._spec.id_field and id else {}
        for name, value in named(self._spec, version.values, version.others).items():
            if self._is_packed_vector(name, value):
                row[name] = b64encode(value).decode()
            elif not (version.clean and self._is_unreadable(name, value)):
                row[name] = _plain(value)
        return row | {self._spec.label: self._present(version.label)}

    def _is_packed_vector(self, name: str, value: object) -> bool:
        fits = isinstance(value, bytes) and len(value) == self._packed_sizes.get(name)
        return fits and isinstance(value, bytes) and not value.rstrip().endswith(b"]")

    def _is_unreadable(self, name: str, clean: object) -> bool:
        """Tokens can be sent again, but the clean form of a time or a vector cannot."""
        return isinstance(clean, tuple) and name in self._spec.features and name not in self._texts


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            return value.decode(errors="surrogateescape")
        case dict():
            return {str(_plain(key)): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    return str(value)


# From the history's versions back to batches that a classifier can count or take back.


Change = tuple[Version, Version]  # a row's version in effect, and the one that takes its place


def parse(schema: Schema, versions: Sequence[Version]) -> Parsed:
    """With labels under their present names. A value that cannot be read is left missing."""
    batch, rejected = _parse_raw(schema, versions)
    if any(version.clean for version in versions):
        pairs = zip(versions, schema.flatten(batch), strict=True)
        rows = [version.values if version.clean else row for version, row in pairs]
        batch = schema.restore(rows, batch.labels.to_list())
    labels = batch.labels.map(ClassRules(schema.spec).present)
    return Parsed(replace(batch, labels=labels), rejected)


def revise(
    classifier: Classifier, schema: Schema, changes: Sequence[Change], into: ModelUpdate
) -> None:
    """Take each old version out of the counts and the short memory, and put its successor in."""
    counted = ClassRules(schema.spec).counted
    old, new, sequences = list[Version](), list[Version](), dict[int, int | None]()
    for before, after in changes:
        if counted(before.label):
            old.append(before)
            sequences[before.sequence] = len(new) if counted(after.label) else None
        if counted(after.label):
            new.append(after)
    if old or new:
        batches = parse(schema, old).batch, parse(schema, new).batch
        classifier.revise(into, Revisions(*batches, sequences))


def removals(versions: Sequence[Version]) -> list[Change]:
    return [(version, Version("", ())) for version in versions]


def _parse_raw(schema: Schema, versions: Sequence[Version]) -> Parsed:
    rejected: Rejections = {}
    columns = list(zip_longest(*(() if version.clean else version.values for version in versions)))
    columns += [(None,) * len(versions)] * (len(schema.features) - len(columns))
    features = {
        name: field.column(list(column), rejected)
        for (name, field), column in zip(schema.features.items(), columns, strict=True)
    }
    nothing: DictionaryColumn[Any] = DictionaryColumn.repeat(None, len(versions))
    labels: DictionaryColumn[str] = DictionaryColumn.of([version.label for version in versions])
    return Parsed(Batch(features, labels, nothing, nothing), rejected)


# What a batch of a model with ids does to the history.


class Journal:
    """`versions` are those stored for the batch's ids."""

    def __init__(self, schema: Schema, versions: dict[str, list[Version]]) -> None:
        self._arrange, self._versions = Arranger(schema.spec), versions
        self._anonymous: list[Version] = []
        self._changed: dict[str, list[Version]] = {}
        # Rows of forgotten ids that no id record stood for, so they are still to be subtracted.
        self.forgotten: list[Version] = []

    def note(self, steps: Sequence[Step], sent: Sequence[tuple[Values, Others]]) -> None:
        """`sent` has each of the batch's rows."""
        for step in steps:
            row, id, old, new, _, has_features = step
            if id is None:
                self._anonymous.append(Version(new.label or "", *sent[row], new.sequence))
            elif has_features and old is None and id not in self._versions:  # the usual case
                first = Version(new.label or "", *sent[row], new.sequence)
                self._changed[id] = self._versions[id] = [first]
            elif new.label is None:
                self._changed[id] = self._versions[id] = self._forget(step)
            else:
                self._changed[id] = self._versions[id] = self._add(step, sent[row])

    def records(self, expired_us: float) -> dict[str, bytes]:
        packed = pack_ids(
            {
                id: versions if len(versions) < 3 else without_stale(versions, expired_us)
                for id, versions in self._changed.items()
            }
        )
        if self._anonymous:
            name = new_block_name()
            packed[name] = pack(name, self._anonymous)
        return packed

    def _forget(self, step: Step) -> list[Version]:
        rows = in_effect(self._versions.get(step.id or "", ()))
        self.forgotten += rows[:-1] if step.old and step.old.label else rows
        return []

    def _add(self, step: Step, sent: tuple[Values, Others]) -> list[Version]:
        old, new, earlier = step.old, step.new, self._versions.get(step.id or "", [])
        corrects = bool(old and old.label is not None)
        if old and corrects and not earlier:  # so that an undo can bring it back
            earlier = [Version(old.label or "", old.features, None, old.sequence, 0, clean=True)]
        clean = False
        if step.has_features:
            values, others = sent
        elif step.request and step.request.sent:
            values, others = self._arrange(fields_of(step.request))
        elif step.request:
            values, others, clean = new.features, None, True
        else:
            values, others, clean = earlier[-1].values, earlier[-1].others, earlier[-1].clean
        if not step.has_features and sent[1]:  # a label may bring fields of its own
            extra = {name: value for name, value in sent[1].items() if value is not None}
            others = (others or {}) | extra or None
        return [
            *earlier,
            Version(new.label or "", values, others, new.sequence, None, corrects, clean),
        ]
