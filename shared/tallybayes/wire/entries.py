"""Stream entries: their ids, reading one as rows and options, and cutting a table into payloads.

docs/wire.md is the contract. It only grows, since producers are written in any language.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple

from tallybayes import limits
from tallybayes.data.columns import DictionaryColumn, Numbers
from tallybayes.data.schema import (
    Frame,
    InvalidRow,
    RawColumn,
    RawColumns,
    Row,
    Schema,
    Table,
    UniformRow,
    as_column,
    as_frame,
    dict_of_columns,
)
from tallybayes.errors import InputError
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.values import quote
from tallybayes.wire import codec

Position = tuple[int, int]

_EARLIEST_MS = 1_500_000_000_000  # in 2017, before Redis had streams
_CLOCK_SLACK_MS = 60_000  # a promoted replica's clock may lag behind the old primary's


def position(entry_id: bytes) -> Position:
    ms, _, sequence = entry_id.partition(b"-")
    return int(ms), int(sequence)


def sent_ms(entry_id: bytes, now_ms: float) -> int | None:
    """When the entry was added, or None if its producer chose an id that is no time."""
    ms = int(entry_id.partition(b"-")[0])
    return ms if _EARLIEST_MS <= ms <= now_ms + _CLOCK_SLACK_MS else None


def pairs(flat: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Redis sends names and their values in one flat list."""
    items = iter(flat)
    return zip(items, items, strict=True)


# Packed columns: a dictionary with codes, or raw floats.


_CODES = {f"u{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4)}
FLOATS = np.dtype("<f8")


def pack_column(column: RawColumn) -> object:
    if isinstance(column, Numbers):
        return {"f64": column.values.astype(FLOATS, copy=False).tobytes()}
    if isinstance(column, DictionaryColumn):
        values, codes = column.values, column.codes
        if not column.present.all():
            values, codes = [*values, None], np.where(column.present, codes, len(values))
        width = next(name for name, dtype in _CODES.items() if len(values) <= 256**dtype.itemsize)
        return {"values": values, width: codes.astype(_CODES[width]).tobytes()}
    return column


def unpack_column(name: object, column: Any) -> RawColumn:
    fault = "is neither an array nor packed"
    match column:
        case list():
            return column
        case {"f64": bytes(data)} if len(data) % FLOATS.itemsize == 0:
            floats = np.frombuffer(data, FLOATS)
            return Numbers(np.where(np.isnan(floats), np.nan, floats))  # no signalling NaNs
        case {"values": list(values)} if len(column) == 2:
            for width, dtype in _CODES.items():
                packed = column.get(width)
                if isinstance(packed, bytes) and len(packed) % dtype.itemsize == 0:
                    codes = np.frombuffer(packed, dtype).astype(np.intp)
                    if codes.max(initial=-1) < len(values):
                        return DictionaryColumn(values, codes)
                    fault = "has a code past the end of its values"
    raise _malformed(f"the column {quote(name)} {fault}")


# Reading an entry.


Entry = Sequence[Any]  # as Redis sends it: the id, then the fields and values in one flat list
Shape = Literal["row", "array", "packed"]

_TOKEN = re.compile(rb"[A-Za-z0-9_.:=+@-]{1,128}")
_FLAGS = {b"1": True, b"true": True, b"0": False, b"false": False}
_LISTED_FIELDS = 20  # beside a payload; every row's answer repeats them
PAYLOAD_FIELDS = (b"_msgpack", b"_json")
_PROTOCOL = frozenset({b"_reply", b"_op", *PAYLOAD_FIELDS})


@dataclass(slots=True)
class Message:
    """One entry. If it cannot be used at all, `error` says why and it has no rows."""

    id: bytes
    fields: list[bytes]
    rows: Sequence[Any] | Frame = ()
    size: int = 0  # in bytes
    shape: Shape = "row"
    msgpack: bool = False
    token: bytes = b""
    explain: bool = False
    op: str = ""  # `forget` or `withdraw`; empty to learn
    top: int = 0  # how many classes the reply gives; zero for all
    keep: bool = True  # whether the rows' ids are recorded as served
    context: str | None = None  # which the reply repeats
    ignored_fields: tuple[str, ...] = ()  # those beside a payload
    first_row: int = 0  # its position in the entry, if this is only a part of one
    has_more: bool = False  # the entry has rows after these
    error: InputError | None = None

    def fail(self, error: InputError) -> None:
        self.rows, self.shape, self.error = (), "row", InputError(str(error), error.kind)

    def between(self, start: int, stop: int) -> "Message":
        """A slice of its rows."""
        rows, stop = self.rows, min(stop, len(self.rows))
        if (start, stop) == (0, len(rows)):
            return self
        part = _part(rows, start, stop) if isinstance(rows, Frame) else rows[start:stop]
        more = self.has_more or stop < len(rows)
        return replace(self, rows=part, first_row=self.first_row + start, has_more=more)

    def each_row(self) -> Iterator[Any]:
        return map(self.rows.__getitem__, range(len(self.rows)))

    def sent_row(self, at: int) -> Any:
        """That row as its sender wrote it."""
        row = self.rows[at]
        if type(row) is InvalidRow:
            row = row.row
        if not isinstance(row, UniformRow):
            return row
        return self.parse(self.fields[1]) if self.fields[0] in PAYLOAD_FIELDS else row.to_dict()

    def parse(self, payload: bytes) -> Any:
        return codec.unpack(payload) if self.msgpack else codec.parse_json(payload)


class Decoder:
    """Reads entries for one spec. It never raises: a fault becomes the message's `error`."""

    def __init__(self, spec: Spec, requests: bool = False) -> None:
        self._spec, self._requests = spec, requests
        # A spec may have a field with the name of one of these options, and then the field wins.
        fields = [*spec.features, spec.label, spec.id_field or "", spec.payload_field or ""]
        options = {"_top", "_keep", "_context"}.difference(map(spec.fold, fields))
        self._options = {b"_explain", *(name.encode() for name in options if requests)}
        self._protocol = _PROTOCOL | self._options
        self._payload_field = spec.fold(spec.payload_field or "")
        self._arrays = {at for at, f in enumerate(spec.features.values()) if f.takes_arrays}
        self._arrays |= {len(spec.features)} if spec.multilabel and not requests else set()
        self._max_rows = min(limits.ENTRY_ROWS, limits.ENTRY_VALUES // len(spec.features))

    def decode(self, entry: Entry) -> Message:
        entry_id, fields = entry
        message = Message(entry_id, fields or [])
        try:
            if fields and len(fields) == 2 and fields[0] in PAYLOAD_FIELDS:
                message.msgpack, message.size = fields[0] == b"_msgpack", len(fields[1])
                self._read_payload(message, fields[1])
            else:
                self._read_fields(message)
        except InputError as error:
            message.fail(error)
        return message

    def address(self, message: Message) -> None:
        """Read where the reply goes, and leave the payload untouched."""
        with suppress(InputError):
            self._read_protocol(message, dict(pairs(message.fields)))

    def _read_fields(self, message: Message) -> None:
        if not message.fields:
            raise InputError("the entry was deleted from the stream before it was read", "lost")
        flat = iter(message.fields)
        row = dict(zip(flat, flat, strict=True))
        repeats = len(message.fields) > 2 * len(row)
        message.size = sum(map(len, message.fields))
        payloads = [] if self._protocol.isdisjoint(row) else self._read_protocol(message, row)
        if self._payload_field:
            named = [
                k for k in row if self._spec.fold(k.decode(errors="replace")) == self._payload_field
            ]
            payloads += map(row.pop, named)
        if repeats:
            seen: dict[bytes, bytes] = {}
            for name, value in pairs(message.fields):
                if seen.setdefault(name, value) != value:
                    raise _malformed(f"{quote(name)} is given twice, with different values")
        if len(payloads) > 1:
            raise _malformed("the entry has more than one payload")
        if payloads:
            message.ignored_fields = tuple(
                name[:200].decode(errors="replace") for name in islice(row, _LISTED_FIELDS)
            )
            self._read_payload(message, payloads[0])
        else:
            _check_size(message)
            message.rows = [row]

    def _read_protocol(self, message: Message, row: dict[bytes, bytes]) -> list[bytes]:
        """Take the protocol's fields out of the row, and return the payloads among them."""
        message.msgpack = b"_msgpack" in row
        if (token := row.pop(b"_reply", None)) is not None:
            if not _TOKEN.fullmatch(token):
                raise _malformed(
                    f"_reply: {quote(token)} is not 1 to 128 letters, digits or _.:=+@-"
                )
            message.token = token
        if options := self._options.intersection(row):
            _read_options(message, {name: row.pop(name) for name in options})
        if (op := row.pop(b"_op", None)) is not None:
            if op.lower() not in (b"learn", b"forget", b"withdraw"):
                raise _malformed(f"_op: {quote(op)} is not learn, forget or withdraw")
            message.op = op.lower().decode().removeprefix("learn")
            if message.op and not self._spec.id_field:
                raise _malformed(f"_op: {message.op} needs a model with an id_field")
        return [row.pop(name) for name in PAYLOAD_FIELDS if name in row]

    def _read_payload(self, message: Message, data: bytes) -> None:
        _check_size(message)
        payload = message.parse(data)
        if type(payload) is dict and "_columns" not in payload:
            message.rows = [payload]
            return
        if type(payload) is dict:
            self._read_frame(message, payload["_columns"])
        elif type(payload) is not list:
            raise _malformed("the payload must be an object or an array")
        elif self._is_tuple(payload):
            message.rows = [payload]
        else:
            message.rows, message.shape = payload, "array"
        if len(message.rows) > self._max_rows:
            raise InputError(
                f"{len(message.rows):,} rows in one entry is over the limit of {self._max_rows:,}",
                "limit",
            )

    def _read_frame(self, message: Message, columns: object) -> None:
        if not isinstance(columns, dict):
            raise _malformed("_columns must map names to arrays")
        message.rows = Frame({name: unpack_column(name, c) for name, c in columns.items()})
        packed = message.msgpack and any(isinstance(c, dict) for c in columns.values())
        message.shape = "packed" if packed else "array"

    def _is_tuple(self, items: list[Any]) -> bool:
        """Tell one tuple from an array of rows, though either may hold a bad item."""
        nested = [at for at, item in enumerate(items) if type(item) in (dict, list)]
        if len(nested) == len(items):
            return False
        tokens = [at for at in nested if at in self._arrays and type(items[at]) is list]
        return 2 * (len(nested) - len(tokens)) < len(items)


def raw_columns(messages: Sequence[Message], schema: Schema) -> list[RawColumns]:
    """Every row of those messages, in order, for `Schema.clean`."""
    parts = []
    for framed, run in groupby(messages, lambda message: type(message.rows) is Frame):
        if framed:
            parts += [schema.columns(message.rows) for message in run]
        else:
            parts.append(schema.columns([row for message in run for row in message.rows]))  # type: ignore[union-attr]
    return parts


def _read_options(message: Message, options: dict[bytes, bytes]) -> None:
    if b"_context" in options:  # first, so that the reply has it whatever else is wrong
        message.context = check_context(options[b"_context"])
    if b"_explain" in options:
        message.explain = _flag("_explain", options[b"_explain"])
    if b"_keep" in options:
        message.keep = _flag("_keep", options[b"_keep"])
    if (top := options.get(b"_top")) is not None:
        if not re.fullmatch(rb"0*[1-9][0-9]{0,8}", top):
            raise _malformed(f"_top: {quote(top)} is no whole number above zero")
        message.top = int(top[-9:])


def check_context(context: object) -> str:
    data = context.encode(errors="surrogatepass") if isinstance(context, str) else context
    if isinstance(data, bytes) and len(data) <= limits.CONTEXT_BYTES:
        with suppress(UnicodeError):
            return data.decode()
    reason = f"is not a string of at most {limits.CONTEXT_BYTES:,} bytes of UTF-8"
    raise _malformed(f"_context: {quote(context)} {reason}")


def _flag(name: str, value: bytes) -> bool:
    if value.lower() not in _FLAGS:
        raise _malformed(f"{name}: {quote(value)} is neither 1 nor 0")
    return _FLAGS[value.lower()]


def _malformed(reason: str) -> InputError:
    return InputError(reason, "malformed")


def _check_size(message: Message) -> None:
    if message.size > limits.ENTRY_BYTES:
        raise InputError(
            f"an entry of {message.size:,} bytes is over the limit of {limits.ENTRY_BYTES:,}",
            "limit",
        )


# Cutting a table into payloads that are within the limits on an entry.

_VALUES = 600_000  # rows times columns; as floats, these are well under the limit on bytes
_TEXT_BYTES = 2**18  # not counting repeats
_COLUMN_BYTES = 500_000  # of one column's text with its repeats, so that its tokens are few enough
_WORTH_PACKING = 32  # rows


class Payload(NamedTuple):
    """Some rows, as the fields of the entry that holds them."""

    fields: list[bytes]
    rows: int = 1


def payloads(table: Table | Frame, max_rows: int, max_text: int = _TEXT_BYTES) -> Iterator[Payload]:
    """The table as msgpack, in order: packed frames wherever its rows have the same fields."""
    table = table.columns if isinstance(table, Frame) else table
    if (by_position := getattr(table, "iloc", None)) is not None:
        # A DataFrame is encoded a part at a time, so that the workers can start at once.
        for start in range(0, len(by_position[:]), max_rows):
            part = dict_of_columns(by_position[start : start + max_rows])
            yield from payloads(part, max_rows, max_text)
        return
    if (frame := as_frame(table)) is not None:
        yield from _from_frame(frame, max_rows, max_text)
        return
    rows: Iterator[Any] = iter(table)
    while chunk := list(islice(rows, max_rows)):
        are_dicts = len(chunk) >= _WORTH_PACKING and {*map(type, chunk)} == {dict}
        if are_dicts and 0 < min(map(len, chunk)) == len(set().union(*chunk)):  # the same fields
            columns = {name: as_column(name, [row[name] for row in chunk]) for name in chunk[0]}
            yield from _from_frame(Frame(columns), max_rows, max_text)
        else:
            yield from _from_rows(chunk, max_text)


def _from_rows(rows: Sequence[Any], max_text: int) -> Iterator[Payload]:
    # A lone scalar would make the array read as one tuple, and not as a bad row.
    data = codec.pack([[row] if np.isscalar(row) or row is None else row for row in rows])
    if len(data) <= max_text or len(rows) == 1:
        yield Payload([b"_msgpack", data], len(rows))
        return
    for start, stop in _spans(len(rows), len(data) / max_text):
        yield from _from_rows(rows[start:stop], max_text)


def _from_frame(frame: Frame, max_rows: int, max_text: int) -> Iterator[Payload]:
    size = min(max_rows, max(_VALUES // max(len(frame.columns), 1), 1))
    excess = len(frame) / size
    if excess <= 1 and len(frame) > 1:
        distinct, totals = zip(*map(_text_bytes, frame.columns.values()), strict=True)
        room = max(max_text, 500 * len(frame.columns))  # or a wide table would be cut to shreds
        excess = max(sum(distinct) / room, max(totals) / _COLUMN_BYTES)
    if excess > 1:
        for start, stop in _spans(len(frame), excess):
            yield from _from_frame(_part(frame, start, stop), max_rows, max_text)
    elif len(frame):
        columns = {name: pack_column(column) for name, column in frame.columns.items()}
        yield Payload([b"_msgpack", codec.pack({"_columns": columns})], len(frame))


def _spans(rows: int, parts: float) -> Iterator[tuple[int, int]]:
    step = math.ceil(rows / math.ceil(parts))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _part(frame: Frame, start: int, stop: int) -> Frame:
    rows, columns = np.arange(start, stop), frame.columns.items()
    return Frame({n: c[start:stop] if isinstance(c, list) else c.take(rows) for n, c in columns})


def _text_bytes(column: RawColumn) -> tuple[int, int]:
    """Roughly: without repeats, and with them."""
    if isinstance(column, Numbers):
        return 0, 0
    if isinstance(column, DictionaryColumn):
        lengths = [len(value) if isinstance(value, str | bytes) else 8 for value in column.values]
        return sum(lengths), int(column.spread(lengths, 0).sum())
    size = len(codec.pack(column))
    return size, size


# Runs of one-row entries that have the same fields, decoded with no dict for each row.
#
# This is only a shorter way to the same columns. If any entry of a run does not fit, the whole run
# takes the general way, which can say what is wrong.

Fields = list[bytes]  # of one entry: each name, then its value
RunReader = Callable[[list[Fields]], list[Any]]  # skips an entry that does not fit, or raises

_SCALAR: Any = str | int | float | bool | None
_SHORTEST_RUN = 16  # entries that are worth building a reader for
_LARGEST_IN_RUN = 2**14  # bytes; larger entries gain nothing


class _PayloadRow(msgspec.Struct, UniformRow, gc=False, forbid_unknown_fields=True):
    names: ClassVar[Sequence[str]]

    @classmethod
    def frame(cls, rows: Sequence[Any]) -> Frame:
        flat, width = list(chain.from_iterable(map(astuple, rows))), len(cls.names)
        return Frame({name: flat[at::width] for at, name in enumerate(cls.names)})

    def to_dict(self) -> Row:
        return dict(zip(self.names, astuple(self), strict=True))


class _PlainRow(msgspec.Struct, UniformRow, gc=False):
    fields: Fields

    @classmethod
    def frame(cls, rows: Sequence[Any]) -> Frame:
        flat, width = list(chain.from_iterable([row.fields for row in rows])), len(rows[0].fields)
        return Frame({flat[at]: flat[at + 1 :: width] for at in range(0, width, 2)})

    def to_dict(self) -> Row:
        return dict(pairs(self.fields))


class UniformDecoder(Decoder):
    _reader: RunReader | None = None

    def decode_run(self, entries: Sequence[Entry]) -> list[Message] | None:
        """What `decode` gives, but sooner. None unless each is one row, with the same fields."""
        fields = [entry[1] for entry in entries]
        if not (fields and all(fields) and (self._reader or len(fields) >= _SHORTEST_RUN)):
            return None
        first = fields[0][0]
        contents = map(itemgetter(-1) if first in PAYLOAD_FIELDS else b"".join, fields)
        sizes = list(map(len, contents))
        if max(sizes) > _LARGEST_IN_RUN:
            return None
        rows = self._read_run(fields)
        if len(rows) < len(fields) and len(fields) >= _SHORTEST_RUN:
            self._reader = self._reader_like(self.decode(entries[0]))
            rows = self._read_run(fields)
        if len(rows) < len(fields):
            return None
        ids, form = [entry[0] for entry in entries], (repeat("row"), repeat(first == b"_msgpack"))
        return list(map(Message, ids, fields, zip(rows), sizes, *form))

    def _read_run(self, run: list[Fields]) -> list[Any]:
        try:
            return self._reader(run) if self._reader else []
        except (ValueError, msgspec.DecodeError):  # also for more fields beside a payload
            return []

    def _reader_like(self, example: Message) -> RunReader | None:
        row = example.rows[0] if example.shape == "row" and not example.error else None
        if type(row) is not dict:
            return None
        names = example.fields[::2]
        if names == list(row) and not self._protocol.intersection(names):
            make_row = type("Row", (_PlainRow,), {})  # so that rows with other names are not alike
            return lambda run: [make_row(fields) for fields in run if fields[::2] == names]
        if len(names) > 1 or names[0] not in PAYLOAD_FIELDS or {*map(type, row)} != {str}:
            return None
        # A known field that is absent counts as null. An unknown one is reported, so it may not be.
        spec = self._spec
        label = None if self._requests or LABEL_ALIAS in row else spec.label
        known = [*spec.features, *spec.extra_fields, *filter(None, [label, spec.id_field])]
        spelt = {spec.fold(name): name for name in [*known, *row]}
        optional = dict.fromkeys(spelt[spec.fold(name)] for name in known)
        required = {name: msgspec.NODEFAULT for name in row if name not in optional}
        with suppress(ValueError):  # a name that JSON would have to escape
            return _payload_reader(names[0], required | optional)
        return None


def _payload_reader(form: bytes, defaults: dict[str, Any]) -> RunReader:
    """For entries that hold only a payload in that form: one object, with those single values."""
    members = [
        (f"field{at}", _SCALAR, msgspec.field(name=name, default=default))
        for at, (name, default) in enumerate(defaults.items())
    ]
    row = msgspec.defstruct("Row", members, bases=(_PayloadRow,), namespace={"names": [*defaults]})
    decode = (msgspec.json if form == b"_json" else msgspec.msgpack).Decoder(row).decode
    return lambda run: [decode(payload) for field, payload in run if field == form]
