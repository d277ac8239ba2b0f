"""What is kept of a rejected row or entry.

A dead letter holds it, so that an operator can read it and send it again. The trace of rejections
holds only its place and the reason, so that its producer can learn of it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from tallybayes.errors import InputError
from tallybayes.wire import codec
from tallybayes.wire.entries import Entry, Message, Position, pairs, position

MAX_ORIGINAL = 65_536  # characters
TRACE_RECORDS = 10_000
_DEPTH = 40
_PER_RECORD = 10  # rejections
_TRACED_REASON = 300  # characters


class TracedRejection(NamedTuple):
    entry: str
    row: int | None  # None if the whole entry failed
    kind: str
    reason: str

    @classmethod
    def of(cls, message: Message, error: InputError, row: int | None = None) -> "TracedRejection":
        reason = str(error)[:_TRACED_REASON].encode(errors="replace").decode()
        place = None if row is None else message.first_row + row
        return cls(message.id.decode(), place, error.kind, reason)


def trace_records(rejections: Sequence[TracedRejection]) -> list[str | bytes]:
    """For each record of the trace: the milliseconds of its newest entry, then its JSON."""
    records: list[str | bytes] = []
    for start in range(0, len(rejections), _PER_RECORD):
        some = rejections[start : start + _PER_RECORD]
        newest_ms = max(position(rejection.entry.encode())[0] for rejection in some)
        records += str(newest_ms), msgspec.json.encode(some)
    return records


def read_trace(records: Iterable[Entry]) -> Iterator[tuple[Position, TracedRejection]]:
    for _, fields in records:
        with suppress(ValueError, msgspec.DecodeError):  # any producer may add to that stream
            for rejection in msgspec.json.decode(fields[1], type=list[TracedRejection]):
                yield position(rejection.entry.encode()), rejection


@dataclass(frozen=True)
class DeadLetter:
    """`original` is JSON: the row if `row` gives its position, else the entry's fields."""

    entry: str
    reason: str
    kind: str
    original: str
    row: int | None = None
    op: str = ""
    cut: bool = False
    id: str = ""  # in the `dead` stream
    whole: bytes = b""  # the fields that send it again, where the fault was ours and it is cut

    @classmethod
    def of(
        cls, message: Message, error: InputError, row: int | None = None, room: int = MAX_ORIGINAL
    ) -> "DeadLetter":
        room, op = min(room, MAX_ORIGINAL), message.op
        original = message.fields if row is None else message.sent_row(row)
        budget = _Budget(room)
        text = json.dumps(budget.copy(original, 0))
        cut = budget.spent or len(text) > room
        letter = cls(message.id.decode(), str(error), error.kind, text[:room], None, op, cut)
        if cut and error.kind == "internal":
            fields = message.fields
            if row is not None:
                fields = _event(op, b"_msgpack", pack_row(message, row))
            letter = replace(letter, whole=codec.pack(fields))
        return letter if row is None else replace(letter, row=message.first_row + row)

    @classmethod
    def read(cls, entry: Entry) -> "DeadLetter":
        raw = {name.decode(): value for name, value in pairs(entry[1])}
        texts = ("entry", "reason", "kind", "original", "op")
        fields: dict[str, Any] = {n: raw.get(n, b"").decode(errors="replace") for n in texts}
        row, whole = int(raw["row"]) if "row" in raw else None, raw.get("whole", b"")
        return cls(**fields, row=row, cut="cut" in raw, id=entry[0].decode(), whole=whole)

    def to_dict(self) -> dict[str, Any]:
        """What `tallybayes dead --json` prints."""
        return {name: value for name, value in asdict(self).items() if name != "whole"}

    def fields(self) -> list[str | bytes]:
        fields: list[str | bytes] = ["entry", self.entry, "reason", self.reason, "kind", self.kind]
        fields += [] if self.row is None else ["row", str(self.row)]
        fields += ["op", self.op] if self.op else []
        fields += ["cut", "1"] if self.cut else []
        fields += ["whole", self.whole] if self.whole else []
        return [*fields, "original", self.original]

    def as_event(self) -> list[bytes]:
        """The fields of an entry that sends it again; none if too little of it was kept."""
        if self.cut:
            return list(codec.unpack_stored(self.whole)) if self.whole else []
        if self.row is None:
            return [text.encode(errors="surrogateescape") for text in json.loads(self.original)]
        return _event(self.op, b"_json", f"[{self.original}]".encode())


def _event(op: str, *payload: bytes) -> list[bytes]:
    return [b"_op", op.encode(), *payload] if op else [*payload]


def pack_row(message: Message, row: int) -> bytes:
    """A payload that holds just that row, as it was sent."""
    return codec.pack([message.sent_row(row)])


class _Budget:
    """Copies a value into what JSON can hold, giving up once it is too large or too deep."""

    def __init__(self, room: int) -> None:
        self._room = self._left = room
        self.spent = False

    def copy(self, value: Any, depth: int) -> Any:
        self._left -= 1 + (len(value) if isinstance(value, str | bytes) else 0)
        self.spent |= self._left < 0 or depth > _DEPTH
        if isinstance(value, bytes):
            return value[: self._room].decode(errors="surrogateescape")
        if isinstance(value, str):
            return value[: self._room]
        if isinstance(value, datetime):
            return value.isoformat()
        if isinstance(value, dict):
            return {
                str(self.copy(key, depth)): self.copy(item, depth + 1)
                for key, item in value.items()
                if not self.spent
            }
        if type(value) is list:
            return [self.copy(item, depth + 1) for item in value if not self.spent]
        return value if value is None or isinstance(value, int | float) else repr(value)[:200]
