"""Runs of one-row entries that have the same fields, decoded with no dict for each row.

This is only a shorter way to the same columns. If any entry of a run does not fit, the whole run
takes the general way in `entries.py`, which can say what is wrong.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import astuple

from tallybayes.data.schema import Frame, Row, UniformRow
from tallybayes.spec import LABEL_ALIAS
from tallybayes.wire.entries import PAYLOAD_FIELDS, Decoder, Entry, Message

Fields = list[bytes]  # of one entry: each name, then its value

_NOT_TEXT: Any = int | float | bool | None
_SHORTEST_RUN = 16  # entries that are worth building a decoder for
_LARGEST_IN_RUN = 2**14  # bytes; larger entries gain nothing
_SAMPLED_ROWS = 1000
_REPEATS = 16  # of the average string in those rows, from which a field's are made literals


class _PayloadRow(msgspec.Struct, UniformRow, gc=False, forbid_unknown_fields=True):
    names: ClassVar[Sequence[str]]

    @classmethod
    def frame(cls, rows: Sequence[Any]) -> Frame:
        flat, width = list(chain.from_iterable(map(astuple, rows))), len(cls.names)
        return Frame({name: flat[at::width] for at, name in enumerate(cls.names)})

    def to_dict(self) -> Row:
        return dict(zip(self.names, astuple(self), strict=True))


class PayloadDecoder:
    """For entries that hold one JSON or msgpack object, of single values, and nothing else.

    Once it has seen which fields keep to a few strings, it declares those as literals. msgspec then
    gives the same objects again and again, which saves making, hashing and freeing new ones.
    """

    def __init__(self, field: bytes, required: Sequence[str], optional: Iterable[str]) -> None:
        self._field, self._required, self._names = field, len(required), [*required, *optional]
        _, self._decode_any = self._row, self._decode_usual = self._decoder_for({})
        self._until_sample = 0  # unusual rows

    def rows(self, entries: Sequence[Fields]) -> Sequence[UniformRow] | None:
        try:
            payloads = [payload for field, payload in entries if field == self._field]
            if len(payloads) < len(entries):
                return None
            if len(payloads) >= _SAMPLED_ROWS and self._until_sample <= 0:
                self._sample(payloads[:_SAMPLED_ROWS])
            return list(map(self._decode, payloads))
        except (ValueError, msgspec.DecodeError):  # also for an entry with more fields
            return None

    def _decode(self, payload: bytes) -> Any:
        try:
            return self._decode_usual(payload)
        except msgspec.ValidationError:
            self._until_sample -= 1
            return self._row(*astuple(self._decode_any(payload)))

    def _sample(self, payloads: list[bytes]) -> None:
        columns = zip(*map(astuple, map(self._decode_any, payloads)), strict=True)
        strings = ([value for value in column if type(value) is str] for column in columns)
        literals = {
            at: Literal[tuple(distinct)]
            for at, texts in enumerate(strings)
            if 0 < len(distinct := {*texts}) <= len(texts) // _REPEATS
        }
        self._row, self._decode_usual = self._decoder_for(literals)
        self._until_sample = _SAMPLED_ROWS

    def _decoder_for(self, literals: dict[int, Any]) -> tuple[Any, Callable[[bytes], Any]]:
        """The type of row, and its decoder. `literals` take the place of `str`, by position."""
        fields: list[Any] = [
            (f"field{at}", literals.get(at, str) | _NOT_TEXT, *[None] * (at >= self._required))
            for at in range(len(self._names))
        ]
        row = msgspec.defstruct(
            "Row",
            fields,
            bases=(_PayloadRow,),
            namespace={"names": self._names},
            rename={field[0]: name for field, name in zip(fields, self._names, strict=True)},
        )
        codec = msgspec.json if self._field == b"_json" else msgspec.msgpack
        return row, codec.Decoder(row).decode


class _PlainRow(msgspec.Struct, UniformRow, gc=False):
    fields: Fields

    @classmethod
    def frame(cls, rows: Sequence[Any]) -> Frame:
        flat, width = list(chain.from_iterable([row.fields for row in rows])), len(rows[0].fields)
        return Frame({flat[at]: flat[at + 1 :: width] for at in range(0, width, 2)})

    def to_dict(self) -> Row:
        return dict(zip(self.fields[::2], self.fields[1::2], strict=True))


class PlainDecoder:
    """For entries with just those fields, in that order, each of which is one value."""

    def __init__(self, names: list[bytes]) -> None:
        self._names = names
        self._row = type("Row", (_PlainRow,), {})  # so that rows with other names are not alike

    def rows(self, entries: Sequence[Fields]) -> Sequence[UniformRow] | None:
        alike = all(fields[::2] == self._names for fields in entries)
        return list(map(self._row, entries)) if alike else None


RunDecoder = PayloadDecoder | PlainDecoder  # `rows` gives None unless every entry fits


class UniformDecoder(Decoder):
    _run_decoder: RunDecoder | None = None

    def decode_run(self, entries: Sequence[Entry]) -> list[Message] | None:
        """What `decode` gives, but sooner. None unless each is one row, with the same fields."""
        fields = [entry[1] for entry in entries]
        if not (fields and all(fields) and (self._run_decoder or len(fields) >= _SHORTEST_RUN)):
            return None
        first = fields[0][0]
        contents = map(itemgetter(-1) if first in PAYLOAD_FIELDS else b"".join, fields)
        sizes = list(map(len, contents))
        if max(sizes) > _LARGEST_IN_RUN:
            return None
        rows = self._run_decoder and self._run_decoder.rows(fields)
        if not rows and len(fields) >= _SHORTEST_RUN:
            self._run_decoder = self._run_decoder_like(self.decode(entries[0]))
            rows = self._run_decoder and self._run_decoder.rows(fields)
        if not rows:
            return None
        ids, form = [entry[0] for entry in entries], (repeat("row"), repeat(first == b"_msgpack"))
        return list(map(Message, ids, fields, zip(rows), sizes, *form))

    def _run_decoder_like(self, model: Message) -> RunDecoder | None:
        row = model.rows[0] if model.shape == "row" and not model.error else None
        if type(row) is not dict:
            return None
        names = model.fields[::2]
        if names == list(row) and not self._protocol.intersection(names):
            return PlainDecoder(names)
        if len(names) > 1 or names[0] not in PAYLOAD_FIELDS or {*map(type, row)} != {str}:
            return None
        # A known field that is absent counts as null. An unknown one is reported, so it may not be.
        spec = self._spec
        label = None if self._requests or LABEL_ALIAS in row else spec.label
        known = [*spec.features, *spec.extra_fields, *filter(None, [label, spec.id_field])]
        spelt = {spec.fold(name): name for name in [*known, *row]}
        optional = [spelt[folded] for folded in dict.fromkeys(map(spec.fold, known))]
        with suppress(ValueError):  # a name that JSON would have to escape
            return PayloadDecoder(names[0], [n for n in row if n not in optional], optional)
        return None
