"""Dead letters: a rejected row or entry, kept so that it can be read and sent again."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from tallybayes.errors import InputError
from tallybayes.wire import codec
from tallybayes.wire.entries import Entry, Message

MAX_ORIGINAL = 65_536  # characters
_DEPTH = 40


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
        room = min(room, MAX_ORIGINAL)
        original = message.fields if row is None else message.sent_row(row)
        budget = _Budget(room)
        text = json.dumps(budget.copy(original, 0))
        cut = budget.spent or len(text) > room
        op = "forget" if message.forget else ""
        letter = cls(message.id.decode(), str(error), error.kind, text[:room], None, op, cut)
        if cut and error.kind == "internal":
            letter = replace(letter, whole=codec.pack(_event_fields(message, row)))
        return letter if row is None else replace(letter, row=message.first_row + row)

    @classmethod
    def read(cls, entry: Entry) -> "DeadLetter":
        raw = dict(zip(entry[1][::2], entry[1][1::2], strict=True))
        whole = raw.pop(b"whole", b"")
        fields = {name.decode(): value.decode(errors="replace") for name, value in raw.items()}
        return cls(
            entry=fields.get("entry", ""),
            reason=fields.get("reason", ""),
            kind=fields.get("kind", ""),
            original=fields.get("original", ""),
            row=int(fields["row"]) if "row" in fields else None,
            op=fields.get("op", ""),
            cut="cut" in fields,
            id=entry[0].decode(),
            whole=whole,
        )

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
            return list(codec.unpack_own(self.whole)) if self.whole else []
        if self.row is None:
            return [text.encode(errors="surrogateescape") for text in json.loads(self.original)]
        op = [b"_op", self.op.encode()] if self.op else []
        return [*op, b"_json", f"[{self.original}]".encode()]


def _event_fields(message: Message, row: int | None) -> list[bytes]:
    if row is None:
        return message.fields
    return [*([b"_op", b"forget"] if message.forget else []), b"_msgpack", pack_row(message, row)]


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
        if isinstance(value, dict):
            return {
                str(self.copy(key, depth)): self.copy(item, depth + 1)
                for key, item in value.items()
                if not self.spent
            }
        if type(value) is list:
            return [self.copy(item, depth + 1) for item in value if not self.spent]
        return value if value is None or isinstance(value, int | float) else repr(value)[:200]
