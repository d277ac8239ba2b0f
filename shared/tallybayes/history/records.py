"""The history's records as bytes.

A record holds all the versions of one id, or a block of rows that have none, column by column.
It starts with two numbers as text, for scripts: when it was written, and how many rows it has in
effect. The commit script puts the time there.
"""

import secrets
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import msgpack

from tallybayes.data.columns import DictionaryColumn
from tallybayes.data.parsers import RawColumn
from tallybayes.history.versions import Version, in_effect
from tallybayes.wire import codec
from tallybayes.wire.entries import pack_column, unpack_column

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
