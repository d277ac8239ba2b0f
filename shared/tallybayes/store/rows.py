"""The records kept under ids, as bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tallybayes.data.schema import Schema
from tallybayes.errors import SpecError
from tallybayes.rows import history as records
from tallybayes.rows.history import Version, as_read_by, as_stale, show_time
from tallybayes.rows.ids import FeatureValues, Learned, Served
from tallybayes.spec import Spec, seconds
from tallybayes.spec.classes import ClassRules
from tallybayes.store.database import Store
from tallybayes.store.script import Command, Script
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, Position, position, sent_ms

ID_KEYS = ("meta", "id_times", "learned", "served", "deferred_ids", "stats")  # for `touch_ids`

_DUE = Script("due", "defaults")


@dataclass
class Records:
    """What the store held for some ids."""

    learned: dict[str, Learned] = field(default_factory=dict)
    served: dict[str, Served] = field(default_factory=dict)
    served_bytes: dict[str, bytes] = field(default_factory=dict)
    deferred: set[str] = field(default_factory=set)  # the ids that have deferred events

    @classmethod
    def read(cls, store: Store, ids: list[str], now_ms: float) -> "Records":
        if not ids:
            return cls()
        reads = [("HMGET", key, *ids) for key in store.keys("learned", "served")]
        *replies, any_deferred = store.link.pipeline([*reads, ("HLEN", store.key("deferred_ids"))])
        replies.append(
            store.link.call("HMGET", store.key("deferred_ids"), *ids) if any_deferred else []
        )
        learned, served, deferred = (
            {key: record for key, record in zip(ids, reply, strict=False) if record}
            for reply in replies
        )
        return cls(
            {key: unpack_learned(record) for key, record in learned.items()},
            {key: unpack_served(record, now_ms) for key, record in served.items()},
            served,
            set(deferred),
        )

    def bring_up_to_date(self, schema: Schema, rules: ClassRules) -> None:
        """Classes may have been renamed or retired since, and the features rebuilt."""
        for id, record in self.learned.items() if rules.are_set else ():
            self.learned[id] = record._replace(label=record.label and rules.counted(record.label))
        for id, request in self.served.items():
            if rules.are_set and request.answer:
                request = request._replace(answer=rules.present(request.answer))
            self.served[id] = as_read_by(schema, request)


def unpack_learned(record: bytes) -> Learned:
    return Learned(*codec.unpack_own(record))


def pack_learned(records: Mapping[str, Learned]) -> list[bytes]:
    return codec.pack_each(records.values())


def pack_served(entry: bytes, served: Served) -> bytes:
    """A header of text, then msgpack. The header starts with the request's entry id, so that a
    script can compare it; the first release passes over the rest of it.
    """
    check = b",%r,%r" % (served.log_odds, served.weight) if served.weight else b""
    body = codec.pack((served.features, served.answer, served.scores, *filter(None, [served.sent])))
    return b"%b,%b%b %b" % (entry, served.status.encode(), check, body)


def unpack_served(record: bytes, now_ms: float) -> Served:
    header, _, body = record.partition(b" ")
    entry, *details = header.split(b",")
    features, answer, scores, *sent = codec.unpack_own(body)
    status = details[0].decode() if details else "o"
    odds, weight = map(float, details[1:] or (0, 0))
    return Served(
        sent_ms(entry, now_ms) or 0, features, answer, scores, status, odds, weight, *sent
    )


def with_features(
    record: bytes, convert: Callable[[FeatureValues], FeatureValues], keep_sent: bool = True
) -> bytes | None:
    """A served record for another spec; None if nothing would be left to learn."""
    header, _, body = record.partition(b" ")
    features, answer, scores, *sent = codec.unpack_own(body)
    features, sent = convert(features), [*map(as_stale, sent)] if keep_sent else []
    if not sent and all(value is None for value in features):
        return None
    return header + b" " + codec.pack((features, answer, scores, *sent))


def ids_due(store: Store, until_ms: float, most: int) -> tuple[list[str], bool]:
    """Ids that were served by that time and have no label, and whether there may be more."""
    due = _DUE(store.keys(*ID_KEYS), until_us=str(int(until_ms * 1000)), most=most)
    ids, more = store.link.run(due)
    return [id.decode() for id in ids], bool(more)


def retention(spec: Spec) -> dict[str, int]:
    """The options that a script needs to evict ids."""
    if not spec.id_field:
        return {}
    durations = {"remember_us": spec.remember, "default_after_us": spec.default_after}
    options = {name: int(seconds(given) * 1e6) for name, given in durations.items() if given}
    return options | {"max_ids": spec.max_ids}


# Deferred events: labels and forgets that wait in Redis for their request to be answered.
#
# Later events with the same id wait behind them. docs/ids.md has the rules.
#


class DeferredEvent(NamedTuple):
    entry: bytes
    row: int
    id: str
    sent_ms: int
    forget: bool
    payload: bytes  # the row as it was sent, so that it outlives a change of spec

    @property
    def name(self) -> str:
        """Names sort in stream order."""
        return "{:020d}-{:020d}-{:06d}".format(*position(self.entry), self.row)

    def as_message(self) -> Message:
        rows = codec.unpack(self.payload)
        fields = [*([b"_op", b"forget"] if self.forget else []), b"_msgpack", self.payload]
        return Message(self.entry, fields, rows, forget=self.forget, first_row=self.row)


def oldest_deferred(store: Store, count: int) -> list[DeferredEvent]:
    names = store.link.call("ZRANGE", store.key("deferred_order"), 0, count - 1)
    records = store.link.call("HMGET", store.key("deferred"), *names) if names else []
    return [DeferredEvent(*codec.unpack_own(record)) for record in records if record]


def deferred_span(store: Store) -> Command:
    """Fetches what `any_deferred` needs. A producer's ACL allows it."""
    return ("HMGET", store.key("meta"), "deferred_span")


def any_deferred(reply: list[bytes | None], first: Position, last: Position) -> bool:
    """Whether an event from `first` to `last` may be deferred. Only the two ends are known."""
    if not reply[0]:
        return False
    oldest, newest = (position(name.rpartition(b"-")[0]) for name in reply[0].split())
    return oldest <= last and first <= newest


# Reading a model's history.


HISTORY_KEYS = ("history", "history_times", "history_stats")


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


def history_limits(spec: Spec) -> dict[str, int]:
    """The options that a script needs to trim the history."""
    if not spec.history:
        return {}
    return {"history_us": int(seconds(spec.history) * 1e6), "max_history": spec.max_history}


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


def versions_of(store: Store, ids: list[str]) -> dict[str, list[Version]]:
    names = list(map(records.name_for, ids))
    found = store.link.call("HMGET", store.key("history"), *names) if names else []
    return {
        id: records.unpack(name, own)
        for id, name, own in zip(ids, names, found, strict=True)
        if own
    }


def server_time_us(store: Store) -> int:
    whole, micro = store.link.call("TIME")
    return int(whole) * 10**6 + int(micro)
