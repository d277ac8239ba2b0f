"""Reading what Redis keeps of rows: ids' records, deferred events, and the history's extent."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tallybayes.errors import SpecError
from tallybayes.rows.history import show_time
from tallybayes.rows.ids import DeferredEvent, Records
from tallybayes.rows.records import Layout
from tallybayes.spec import Spec, seconds
from tallybayes.store.connection import Command
from tallybayes.store.database import Store
from tallybayes.wire.entries import Position, pairs, position

ID_KEYS = ("meta", "id_times", "learned", "served", "deferred_ids", "review", "stats")
HISTORY_KEYS = ("history", "history_times", "history_stats")


def read_records(
    store: Store, layout: Layout, ids: Sequence[str], now_ms: float, most_bytes: int
) -> tuple[Records, int]:
    """The records of the first ids, up to about that size, and how many ids those are."""
    if not ids:
        return Records(), 0
    count, found = store.run_script("records", ids, bytes=most_bytes)
    *parts, deferred = ({ids[at]: value for at, value in pairs(flat)} for flat in found)
    records = Records(deferred=set(deferred))
    for id in dict.fromkeys(chain(*parts)):
        records.add(layout, id, [part.get(id) for part in parts], now_ms)
    return records, count


def oldest_deferred(store: Store, count: int, most_bytes: int) -> list[DeferredEvent]:
    _, _, records, _ = store.run_script("deferred", after="", count=count, bytes=most_bytes)
    return list(map(DeferredEvent.unpack, records))


def deferred_span(store: Store) -> Command:
    """Fetches what `any_deferred` needs. A producer's ACL allows it."""
    return ("HMGET", store.key("meta"), "deferred_span")


def any_deferred(reply: list[bytes | None], first: Position, last: Position) -> bool:
    """Whether an event from `first` to `last` may be deferred. Only the two ends are known."""
    if not reply[0]:
        return False
    oldest, newest = (position(name.rpartition(b"-")[0]) for name in reply[0].split())
    return oldest <= last and first <= newest


def ids_due(store: Store, until_ms: float, most: int) -> tuple[list[str], bool]:
    """Ids that were served by that time and have no label, and whether there may be more."""
    ids, more = store.run_script("due", until_us=str(int(until_ms * 1000)), most=most)
    return [id.decode() for id in ids], bool(more)


def reindexing(store: Store) -> Iterator[None]:
    """Fill the review queue, a page of ids at a time, if an install or a migration emptied it."""
    while store.run_script("reindex", index="id_times", parts=["served"], count=1000, bytes=2**22):
        yield


def reindex(store: Store) -> None:
    for _ in reindexing(store):
        pass


def id_field(spec: Spec, model: str) -> str:
    if not spec.id_field:
        raise SpecError(f"the model {model} has no id_field, so it keeps no ids")
    return spec.id_field


def retention(spec: Spec) -> dict[str, int]:
    """The options that a script needs to evict ids."""
    if not spec.id_field:
        return {}
    durations = {"remember_us": spec.remember, "default_after_us": spec.default_after}
    options = {name: int(seconds(given) * 1e6) for name, given in durations.items() if given}
    return options | {"max_ids": spec.max_ids}


def history_limits(spec: Spec) -> dict[str, int]:
    """The options that a script needs to trim the history."""
    if not spec.history:
        return {}
    return {"history_us": int(seconds(spec.history) * 1e6), "max_history": spec.max_history}


class Extent(NamedTuple):
    """How much the history holds."""

    rows: int = 0
    from_us: int = 0  # it lacks some of what was learned before then; zero if it lacks nothing
    edits: int = 0  # writes that left a record where it was in the index

    @classmethod
    def command(cls, store: Store) -> Command:
        return ("HMGET", store.key("history_stats"), *cls._fields)

    @classmethod
    def of(cls, reply: list[bytes | None]) -> "Extent":
        return cls(*(int(value or 0) for value in reply))

    @classmethod
    def read(cls, store: Store) -> "Extent":
        return cls.of(store.link.run(cls.command(store)))


def require_history(store: Store, spec: Spec) -> None:
    if not spec.history:
        raise SpecError(
            f'the model {store.model} keeps no history; add history = "30d" to its spec, '
            "and `tallybayes update` it, to keep the rows that it learns from then on"
        )


def require_coverage(store: Store, since_us: int) -> None:
    if since_us < (extent := Extent.read(store)).from_us:
        raise SpecError(
            f"the history of {store.model} does not go back to {show_time(since_us)}: "
            f"it has {extent.rows:,} rows, and is whole since {show_time(extent.from_us)}"
        )


def server_time_us(store: Store) -> int:
    whole, micro = store.link.call("TIME")
    return int(whole) * 10**6 + int(micro)
