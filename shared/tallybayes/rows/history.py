"""The history: the rows that a model has learned, each with its corrections.

A record holds all the versions of one id, or a block of rows that have none, column by column.
It starts with two numbers as text, for scripts: when it was written, and how many rows it has in
effect. The commit script puts the time there.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count, pairwise, repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np

from tallybayes.data.columns import DictionaryColumn, Ints
from tallybayes.data.schema import Parsed, RawColumn, RawColumns
from tallybayes.errors import InputError, SpecError
from tallybayes.learning.classifier import ModelUpdate, OnlineClassifier
from tallybayes.learning.naive_bayes import Revisions
from tallybayes.rows import records
from tallybayes.rows.records import Layout, Row
from tallybayes.spec import seconds
from tallybayes.values import quote, to_name
from tallybayes.wire import codec
from tallybayes.wire.entries import pack_column, unpack_column

ID, BLOCK = "i", "b"  # how a record's name starts
MOST_VERSIONS = 100  # of one row, so that correcting it again and again stays cheap

_BLOCK_ROWS = 8192
_LEAST_BLOCKS = 50  # in a full history, which is trimmed a block at a time
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class Version(NamedTuple):
    """A row as it was first learned, or after a correction."""

    label: str = ""  # empty if nothing is counted for it
    row: Row = Row()
    sequence: int = 0  # in the order of learning
    time_us: int | None = None  # None until it is stored; 0 if it was learned before the history
    corrects: bool = False  # it replaces the version before it


Change = tuple[Version, Version]  # a row's version in effect, and the one that takes its place


def ends_of_rows(versions: Sequence[Version]) -> list[int]:
    """Where each row's last version is.

    An id has one row. But format 2 began another if the id came again after `remember`.
    """
    last = len(versions) - 1
    return [at for at in range(last + 1) if at == last or not versions[at + 1].corrects]


def in_effect(versions: Sequence[Version]) -> list[Version]:
    """The last version of each row, if it has a label."""
    return [versions[at] for at in ends_of_rows(versions) if versions[at].label]


def without(versions: list[Version], undone: list[bool]) -> tuple[list[Version], list[Change]]:
    """The other versions, and the changes to those in effect.

    A row with none left stays without a label, to take a new one and for a forget to find.
    """
    left, changes = list[Version](), list[Change]()
    for before, end in pairwise([-1, *ends_of_rows(versions)]):
        first, last = versions[before + 1], versions[end]
        if not (kept := [versions[at] for at in range(before + 1, end + 1) if not undone[at]]):
            if first.corrects:
                raise SpecError(
                    f"a row was corrected over {MOST_VERSIONS} times since then, "
                    "and its earlier labels are no longer kept"
                )
            kept = [Version("", last.row, last.sequence, last.time_us)]
        elif len(kept) < end - before:
            kept[0] = kept[0]._replace(corrects=first.corrects)
            kept[-1] = kept[-1]._replace(sequence=last.sequence)
        left += kept
        if undone[end]:
            changes.append((last, kept[-1]))
    return left, changes


def without_stale(versions: list[Version], expired_us: float) -> list[Version]:
    """Drop the versions that were replaced before that time, or too many corrections ago."""
    if len(versions) < 3:
        return versions
    kept, surplus = list[Version](), len(versions) - MOST_VERSIONS
    for before, end in pairwise([-1, *ends_of_rows(versions)]):
        row = versions[before + 1 : end + 1]
        expired = sum((version.time_us or expired_us) < expired_us for version in row[1:])
        stale = max(expired, min(surplus, len(row) - 1))
        # Only the first row can show that it lacks its start, since no version comes before it.
        kept += [row[stale]._replace(corrects=row[stale].corrects and not kept), *row[stale + 1 :]]
        surplus -= stale
    return kept


# Counting versions again.


def parse(layout: Layout, versions: Sequence[Version]) -> Parsed:
    return layout.parse([v.row for v in versions], [v.label for v in versions])


def revise(
    classifier: OnlineClassifier, layout: Layout, changes: Sequence[Change], into: ModelUpdate
) -> None:
    """Take each old version out of the model, and put its successor in."""
    counted = layout.rules.counted
    old, new, sequences = list[Version](), list[Version](), dict[int, int | None]()
    for before, after in changes:
        if counted(before.label):
            old.append(before)
            sequences[before.sequence] = len(new) if counted(after.label) else None
        if counted(after.label):
            new.append(after)
    if old or new:
        batches = parse(layout, old).batch, parse(layout, new).batch
        classifier.revise(into, Revisions(*batches, sequences))


def taking_out(
    classifier: OnlineClassifier, layout: Layout, versions: Sequence[Version]
) -> ModelUpdate:
    revise(classifier, layout, [(v, Version()) for v in versions], update := ModelUpdate())
    return update


# Records as bytes.


def name_for(id: str) -> str:
    return ID + id


def id_of(name: str) -> str | None:
    return name[1:] if name[0] == ID else None


def time_of(record: bytes) -> int:
    return int(record[: record.index(b" ")])


def is_erased(record: bytes | None) -> bool:
    """Whether it is that of a forgotten id, which has no versions."""
    return bool(record and record.partition(b" ")[2] == b"0 \x90")


def pack_ids(versions: Mapping[str, Sequence[Version]]) -> dict[str, bytes]:
    """The records of those ids by name, without their time."""
    dump, packed = codec.packer(), {}
    for id, kept in versions.items():
        rows = bool(kept[0].label) if len(kept) == 1 else len(in_effect(kept))
        packed[ID + id] = b"%d %b" % (rows, dump(kept))
    return packed


def pack_raw_blocks(
    layout: Layout,
    parts: Sequence[RawColumns],
    positions: Ints,
    labels: DictionaryColumn[str],
    first_sequence: int,
) -> dict[str, bytes]:
    """The records of rows without ids, straight from their raw columns, and without their time."""
    most = layout.spec.max_history
    size, blocks = min(most // _LEAST_BLOCKS + 1, _BLOCK_ROWS), {}
    done = max(len(positions) - 2 * most, 0)
    for start in range(done, len(positions), size):
        for rows, values, others in layout.columns(parts, positions[start : start + size]):
            some = labels.take(np.arange(done, done + rows))
            name = BLOCK + secrets.token_hex(8)
            blocks[name] = _pack_columns(rows, some, values, others, first_sequence + done)
            done += rows
    return blocks


def pack_block(versions: Sequence[Version]) -> dict[str, bytes]:
    """A new record of rows without ids, by its name, and without its time."""
    return {BLOCK + secrets.token_hex(8): _pack_versions(versions)} if versions else {}


def repack(name: str, versions: Sequence[Version], record: bytes) -> bytes:
    """Those versions in place of a stored record's, under its time."""
    body = pack_ids({name[1:]: versions})[name] if id_of(name) else _pack_versions(versions)
    return b"%d %b" % (time_of(record), body)


def split_block(
    name: str, record: bytes, is_erased: Callable[[Version], bool]
) -> tuple[bytes, list[Version]]:
    """A block without some of its rows, and those rows."""
    kept, erased = list[Version](), list[Version]()
    for version in unpack(name, record):
        (erased if is_erased(version) else kept).append(version)
    return repack(name, kept, record), erased


def unpack(name: str, record: bytes) -> list[Version]:
    time, _, body = record.split(b" ", 2)
    if name[0] == BLOCK:
        return _unpack_block(int(time), *records.unpack(body, use_list=True))
    versions = []
    for items in records.unpack(body):
        if len(items) > len(Version._fields):  # format 2, whose values may be clean ones
            label, values, others, *rest, is_clean = items
            items = label, ((), others, values) if is_clean else (values, others), *rest
        label, row, sequence, time_us, corrects = items
        time_us = int(time) if time_us is None else time_us
        versions.append(Version(label, Row(*row), sequence, time_us, corrects))
    return versions


def _pack_versions(versions: Sequence[Version]) -> bytes:
    labels, others = [v.label for v in versions], [v.row.others or {} for v in versions]
    names = dict.fromkeys(name for fields in others for name in fields)
    return _pack_columns(
        len(labels) - labels.count(""),
        _compact(labels),
        [_compact(list(column)) for column in zip_longest(*(v.row.values for v in versions))],
        {name: _compact([fields.get(name) for fields in others]) for name in names},
        [version.sequence for version in versions],
    )


def _pack_columns(
    rows_in_effect: int,
    labels: RawColumn,
    values: Sequence[RawColumn | None],
    others: Mapping[str, RawColumn],
    sequences: int | list[int],  # just the first, if they follow on from it
) -> bytes:
    columns = [None if column is None else pack_column(column) for column in values]
    named = {name: pack_column(column) for name, column in others.items()}
    return b"%d %b" % (rows_in_effect, codec.pack((pack_column(labels), columns, named, sequences)))


def _unpack_block(
    time_us: int, labels: Any, values: list[Any], others: dict[str, Any], sequences: Any
) -> list[Version]:
    labels = records.cells(unpack_column("label", labels))
    columns = [None if column is None else unpack_column("feature", column) for column in values]
    named = {name: unpack_column(name, column) for name, column in others.items()}
    sequences = sequences if isinstance(sequences, list) else count(sequences)
    rows = records.rows_of(len(labels), columns, named)
    return list(map(Version, labels, rows, sequences, repeat(time_us)))


def _compact(column: list[Any]) -> RawColumn:
    if {*map(type, column)} <= {str, bytes, type(None)}:
        coded: DictionaryColumn[Any] = DictionaryColumn.of(column)
        return coded if 2 * len(coded.values) < len(column) else column
    return column


# Choosing versions: by when they were learned, and by the values of their fields.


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
    """Conditions that must all hold. Values compare as categories do; one tag matches a set."""

    def __init__(self, layout: Layout, conditions: Mapping[str, str]) -> None:
        self._layout, spec = layout, layout.spec
        fields = [spec.label, *spec.features, *spec.extra_fields, spec.id_field]
        known = {spec.fold(name): name for name in fields if name}
        for name in conditions:
            if spec.fold(name) not in known:
                raise InputError(
                    f"the model keeps no field {quote(name)}; it has {', '.join(known.values())}"
                )
        wanted = {known[spec.fold(name)]: value for name, value in conditions.items()}
        self._id, self._label = wanted.pop(spec.id_field or "", None), wanted.pop(spec.label, None)
        if self._label is not None:
            self._label = self._as_category(layout.rules.of_names.present(to_name(self._label)))
        self._wanted = {name: self._as_category(value) for name, value in wanted.items()}

    def holds(self, id: str | None, version: Version) -> bool:
        if self._id not in (None, id):
            return False
        if self._label is not None:
            written = self._layout.rules.written(version.label)
            classes = written if self._layout.spec.multilabel else [written]
            if self._label not in map(self._as_category, classes):
                return False
        try:
            for name, wanted in self._wanted.items():
                if self._as_category(self._layout.value(version.row, name)) != wanted:
                    return False
        except InputError:  # such as an array, which no condition can name
            return False
        return True

    def can_search(self, row: Row) -> bool:
        """Whether it has those fields. Formats 1 and 2 kept an id's text as an array of tokens."""
        values = (self._layout.value(row, name) for name in self._wanted)
        return not any(isinstance(value, list | tuple | None) for value in values)

    def _as_category(self, value: object) -> str:
        return self._layout.spec.fold(to_name(value))


def as_event(layout: Layout, id: str | None, version: Version) -> dict[str, Any]:
    """A row that JSON can hold, and that reads back to the same counts."""
    spec = layout.spec
    named = {spec.id_field: id} if spec.id_field and id else {}
    return named | layout.readable(version.row) | {spec.label: layout.rules.written(version.label)}
