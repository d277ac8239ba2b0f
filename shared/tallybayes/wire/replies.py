"""Answers as the bytes of a reply, in the form that the request used."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np
from pydantic_core import to_json

from tallybayes.data.columns import DictionaryColumn
from tallybayes.learning.prediction import Answers, Prediction, likeliest
from tallybayes.wire import codec
from tallybayes.wire.entries import Message, pack_answers, pack_column, unpack_answers

Explanations = Iterator[dict[str, Any]]  # one for each row that has a label

_BULKY = 2**20  # bytes


def encode_each(request: Message, answers: Iterable[Prediction]) -> bytes | memoryview:
    """A reply of objects. Each is built and dropped in turn, since its bytes are far smaller."""
    encode = codec.pack if request.msgpack else to_json
    rows = (encode(_as_asked(request, answer).to_dict()) for answer in answers)
    if request.shape == "row":
        return next(rows)
    if request.msgpack:
        return _joined([msgpack.Packer().pack_array_header(len(request.rows))], rows)
    return _joined([b"["], (b"," + row if at else row for at, row in enumerate(rows)), [b"]"])


def encode_many(
    request: Message, answers: Answers, explanations: Explanations | None = None
) -> bytes | memoryview:
    if request.shape != "packed" or request.top:
        each = (answers[row] for row in range(len(answers)))
        return encode_each(request, _explained(each, explanations) if explanations else each)
    if request.ignored_fields:
        listed = [(*(own or ()), *request.ignored_fields) for own in answers.ignored.to_list()]
        answers = replace(answers, ignored=DictionaryColumn.of(listed))
    reply = pack_answers(answers)
    if explanations is None or not answers.label.present.any():
        return codec.pack(reply)
    return _joined(_packed_with(reply, answers.label.present, explanations))


def decode_reply(data: bytes) -> Prediction | list[Prediction] | Answers:
    reply = codec.unpack(data)
    if isinstance(reply, list):
        return list(map(_prediction, reply))
    return unpack_answers(reply) if "_columns" in reply else _prediction(reply)


def _as_asked(request: Message, answer: Prediction) -> Prediction:
    if request.ignored_fields:
        answer = replace(answer, ignored=[*answer.ignored, *request.ignored_fields])
    if request.top:
        answer = replace(answer, probabilities=likeliest(answer.probabilities, request.top))
    return answer


def _explained(answers: Iterable[Prediction], explanations: Explanations) -> Iterator[Prediction]:
    for answer in answers:
        yield answer if answer.label is None else replace(answer, explanation=next(explanations))


def _packed_with(
    reply: dict[str, Any], explained: Any, explanations: Explanations
) -> Iterator[bytes]:
    """A packed reply whose last column is `explanation`, in pieces."""
    packer, columns = msgpack.Packer(), reply.pop("_columns")
    codes = np.where(explained, np.cumsum(explained) - 1, -1)
    column: Any = pack_column(DictionaryColumn([True] * int(explained.sum()), codes))
    placeholders = column.pop("values")
    for last, others in ("_columns", reply), ("explanation", columns), ("values", column):
        yield packer.pack_map_header(len(others) + 1)
        yield from (codec.pack(part) for item in others.items() for part in item)
        yield codec.pack(last)
    yield packer.pack_array_header(len(placeholders))
    yield from (codec.pack(present and next(explanations)) for present in placeholders)


def _joined(*parts: Iterable[bytes]) -> bytes | memoryview:
    """A large reply is not copied again, here or on its way to Redis."""
    body = bytearray()
    for pieces in parts:
        for piece in pieces:
            body += piece
    return memoryview(body) if len(body) > _BULKY else bytes(body)


def _prediction(reply: dict[str, Any]) -> Prediction:
    """Fields that a newer predictor has added are passed over."""
    return Prediction(**{name: reply[name] for name in Prediction.__slots__ if name in reply})
