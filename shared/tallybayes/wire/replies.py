"""Answers as the bytes of a reply, in the form that the request used."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgpack
import numpy as np
from pydantic_core import to_json

from tallybayes import limits
from tallybayes.data.columns import MISSING, DictionaryColumn
from tallybayes.learning.prediction import Answers, Prediction, likeliest
from tallybayes.values import join_tags
from tallybayes.wire import codec
from tallybayes.wire.entries import FLOATS, Message, pack_column, unpack_column

Explanations = Iterator[dict[str, Any]]  # one for each row that has a label

# How the error ends, where a request has too many rows for the model's number of classes.
TOO_LARGE = f"over the limit of {limits.REPLY_PROBABILITIES:,} probabilities"


def encode(
    request: Message,
    answers: Answers | Sequence[Prediction],
    explanations: Explanations | None = None,
) -> Iterator[bytes]:
    """The reply, in pieces. Each row is built and dropped in turn, as its bytes are far smaller."""
    if isinstance(answers, Answers) and request.shape == "packed" and not request.top:
        yield from _packed(request, answers, explanations)
        return
    dump = codec.pack if request.msgpack else to_json
    each = map(answers.__getitem__, range(len(answers)))
    rows = (dump(_as_asked(request, answer, explanations).to_dict()) for answer in each)
    if request.shape == "row":
        yield from rows
    elif request.msgpack:
        yield msgpack.Packer().pack_array_header(len(answers))
        yield from rows
    else:
        yield b"["
        yield from (b"," + row if at else row for at, row in enumerate(rows))
        yield b"]"


def _as_asked(
    request: Message, answer: Prediction, explanations: Explanations | None
) -> Prediction:
    if explanations and answer.label is not None:
        answer = replace(answer, explanation=next(explanations))
    if request.context is not None:
        answer = replace(answer, context=request.context)
    if request.ignored_fields:
        answer = replace(answer, ignored=[*answer.ignored, *request.ignored_fields])
    if request.top:
        answer = replace(answer, probabilities=likeliest(answer.probabilities, request.top))
    return answer


def _packed(
    request: Message, answers: Answers, explanations: Explanations | None
) -> Iterator[bytes]:
    if request.ignored_fields:
        listed = [(*(names or ()), *request.ignored_fields) for names in answers.ignored.to_list()]
        answers = replace(answers, ignored=DictionaryColumn.of(listed))
    columns = {name: getattr(answers, name) for name in Answers.COLUMNS}
    packed = {name: pack_column(column) for name, column in columns.items() if column.present.any()}
    reply = {
        "classes": answers.classes,
        "probabilities": answers.probabilities.astype(FLOATS, copy=False).tobytes(),
        "events": answers.events,
        **({"multilabel": True} if answers.multilabel else {}),
        **({} if request.context is None else {"context": request.context}),
        "_columns": packed,
    }
    if explanations is None or not (explained := answers.label.present).any():
        yield codec.pack(reply)
        return
    # The explanations come last, one at a time, in place of an empty array, which is one byte.
    codes = np.where(explained, np.cumsum(explained) - 1, MISSING)
    column: Any = pack_column(DictionaryColumn([True] * int(explained.sum()), codes))
    placeholders = column.pop("values")
    packed["explanation"] = column | {"values": []}
    yield codec.pack(reply)[:-1]
    yield msgpack.Packer().pack_array_header(len(placeholders))
    yield from (codec.pack(present and next(explanations)) for present in placeholders)


def decode_reply(data: bytes) -> Prediction | list[Prediction] | Answers:
    reply = codec.unpack(data)
    if isinstance(reply, list):
        return list(map(_prediction, reply))
    if "_columns" not in reply:
        return _prediction(reply)
    columns: dict[str, Any] = {n: unpack_column(n, c) for n, c in reply["_columns"].items()}
    rows, classes = len(columns.get("status", ())), reply["classes"]
    return Answers(
        classes,
        np.frombuffer(reply["probabilities"], FLOATS).reshape(rows, len(classes)),
        reply["events"],
        context=reply.get("context"),
        multilabel=reply.get("multilabel", False),
        **{
            name: columns.get(name, DictionaryColumn.repeat(None, rows)) for name in Answers.COLUMNS
        },
    )


def _prediction(reply: dict[str, Any]) -> Prediction:
    """Fields that a newer predictor has added are passed over."""
    if "labels" in reply:
        reply["label"] = join_tags(reply["labels"])
    return Prediction(**{name: reply[name] for name in Prediction.__slots__ if name in reply})
