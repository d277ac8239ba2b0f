"""The records kept under ids, as bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tallybayes.data.schema import Schema
from tallybayes.history.served import as_read_by, as_stale
from tallybayes.learning.ids import FeatureValues, Learned, Served
from tallybayes.spec import Spec, seconds
from tallybayes.spec.classes import ClassRules
from tallybayes.store.database import Store
from tallybayes.store.script import Script
from tallybayes.wire import codec
from tallybayes.wire.entries import sent_ms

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
