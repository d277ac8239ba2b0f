"""Deferred events: those with no row, such as a label, that wait in Redis for their request.

Later events with the same id wait behind them. docs/ids.md has the rules.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

from tallybayes.errors import InputError
from tallybayes.rows.ids import Event
from tallybayes.spec import Spec, seconds
from tallybayes.values import quote
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, position


class DeferredEvent(NamedTuple):
    entry: bytes
    row: int
    id: str
    sent_ms: int
    op: str
    payload: bytes  # the row as it was sent, so that it outlives a change of spec

    @classmethod
    def unpack(cls, record: bytes) -> Self:
        event = cls(*codec.unpack_stored(record))
        # Formats 1 and 2 kept whether it is a forget.
        return event if type(event.op) is str else event._replace(op="forget" if event.op else "")

    @property
    def name(self) -> str:
        """Names sort in stream order."""
        return "{:020d}-{:020d}-{:06d}".format(*position(self.entry), self.row)

    def as_message(self) -> Message:
        rows = codec.unpack(self.payload)
        fields = [*([b"_op", self.op.encode()] if self.op else []), b"_msgpack", self.payload]
        return Message(self.entry, fields, rows, op=self.op, first_row=self.row)


class Queue:
    """An event waits for its request, and for any earlier event on its id that waits.

    `is_unanswered` says whether a request with an id, sent no later than a time, may be waiting.
    """

    def __init__(
        self, spec: Spec, ids: set[str], is_unanswered: Callable[[str, int], bool], now_ms: float
    ) -> None:
        self._spec, self._ids, self._is_unanswered = spec, ids, is_unanswered
        self._expired_ms = now_ms - 1000 * seconds(spec.remember)

    def must_wait(self, event: Event) -> bool:
        id = event.id or ""
        if id in self._ids:
            return True
        if (event.has_features and not event.op) or not self._is_unanswered(id, event.sent_ms):
            return False
        if event.sent_ms < self._expired_ms:
            raise InputError(
                f"{self._spec.id_field}: no predictor took the request with the id {quote(id)} "
                f"within {self._spec.remember} (remember)",
                "unknown_id",
            )
        self._ids.add(id)
        return True
