"""Deferred events: labels and forgets that wait in Redis for their request to be answered.

Later events with the same id wait behind them. docs/ids.md has the rules.
"""

from typing import NamedTuple

from tallybayes.store.database import Store
from tallybayes.store.script import Command
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, Position, position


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
