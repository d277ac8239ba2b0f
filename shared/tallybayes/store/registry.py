"""Finding the models: a set of their names, and a scan for those that it lacks.

The set is only an index. A model exists if its `meta` key does, and one that the set lacks, as
when its maker may not write the set, is added when a scan meets it.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tallybayes.errors import SetupError
from tallybayes.store.database import Database, Store, is_model_name

_SCAN_PAGE = 1000


class Found(NamedTuple):
    models: set[str]
    streams: set[str]  # the names that have an `events` stream, with a model or without


def registered(database: Database) -> set[str]:
    key = _key(database)
    names = (name.decode(errors="replace") for name in database.link(key).call("SMEMBERS", key))
    return set(filter(is_model_name, names))


def register(store: Store) -> None:
    _write(store, "SADD")


def unregister(store: Store) -> None:
    _write(store, "SREM")
    if store.link.call("EXISTS", store.key("meta")):  # it was made again meanwhile
        register(store)


def scan(database: Database) -> Iterator[Found]:
    """Look through every key, a page at a time. The caller sets the pace."""
    stem = f"{database.prefix}:{{"
    for node in database.address.primaries():
        link, cursor = database.link(node), None
        while cursor != b"0":
            cursor, keys = link.call(
                "SCAN", cursor or 0, "MATCH", stem + "*}:[em][ev]*", "COUNT", _SCAN_PAGE
            )
            found = Found(set(), set())
            for key in keys:
                name, _, part = key.decode(errors="replace").removeprefix(stem).partition("}:")
                if part in ("meta", "events") and is_model_name(name):
                    (found.models if part == "meta" else found.streams).add(name)
            yield found


def scan_all(database: Database) -> Found:
    pages = list(scan(database))
    return Found(*(set().union(*column) for column in zip(*pages, strict=True)))


def _key(database: Database) -> str:
    return f"{database.prefix}:models"


def _write(store: Store, command: str) -> None:
    key = _key(store.database)
    with suppress(SetupError):  # an ACL for one model does not reach this key
        store.database.link(key).call(command, key, store.model)
