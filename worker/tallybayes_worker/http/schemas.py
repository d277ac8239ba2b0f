"""What goes over HTTP: bodies within their limits, errors, and the shapes in `/openapi.json`."""

import asyncio
import gzip
import io
import json
import operator
import re
import zlib
from collections.abc import AsyncIterator, Mapping
from functools import reduce
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, create_model
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tallybayes import Prediction, Spec, limits
from tallybayes.errors import (
    BacklogFull,
    InputError,
    Kind,
    NoSuchModel,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
from tallybayes.spec import KINDS
from tallybayes.store.review import LARGEST_PAGE, PAGE
from tallybayes.values import quote

JSON = "application/json"
MAX_BODY = limits.ENTRY_BYTES - 1024  # leaves room for the entry's other fields

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_STATUSES = {
    NoSuchModel: 404,
    InputError: 422,
    SpecError: 422,
    Unavailable: 503,
    Timeout: 504,
    BacklogFull: 429,
}
_INPUT_STATUSES = {"malformed": 400, "limit": 413}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    415: {"Accept-Encoding": "gzip"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class HttpError(TallybayesError):
    """A request fails. `details` go beside the cause in the response."""

    def __init__(self, status: int, cause: str, **details: object) -> None:
        super().__init__(cause)
        self.status = status
        self.details = details

    @classmethod
    def of(cls, error: TallybayesError, **details: object) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        status = _STATUSES.get(type(error), 500)
        if isinstance(error, InputError):
            status = _INPUT_STATUSES.get(error.kind, status)
        return cls(status, str(error), **details)

    @classmethod
    def for_model(cls, error: TallybayesError, model: str) -> "HttpError":
        """The library's advice for a missing model names a command, which this caller lacks."""
        if isinstance(error, NoSuchModel):
            return cls(404, f"there is no model {model}; PUT its spec to /v1/models/{model}")
        return cls.of(error)

    def response(self) -> Response:
        return reply({"error": str(self), **self.details}, self.status)


def to_json(content: Any) -> bytes:
    # A name that was not UTF-8 when it came is echoed with question marks.
    return _encode(content).encode(errors="replace")


def reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Bytes are taken to be JSON already, also if they come in pieces."""
    if isinstance(content, AsyncIterator):
        return StreamingResponse(content, status, media_type=JSON)
    body = content if isinstance(content, bytes) else to_json(content)
    return Response(body + b"\n", status, headers or _HEADERS.get(status), JSON)


async def read_body(request: Request, stall_s: float) -> bytes:
    """A body past the limit is refused as soon as that is known."""
    coding = request.headers.get("content-encoding", "").strip().lower()
    if coding not in ("", "identity", "gzip", "x-gzip"):
        raise HttpError(415, f"Content-Encoding is {quote(coding)}; send gzip, or plain JSON")
    _check_size(int(request.headers.get("content-length", 0)))
    body, more = bytearray(), True
    while more:
        try:
            async with asyncio.timeout(stall_s):
                message = await request.receive()
        except TimeoutError:
            raise HttpError(408, f"no more of the body came for {stall_s:g} s") from None
        if message["type"] == "http.disconnect":
            raise HttpError(400, "the connection closed before the body had come")
        body += message.get("body", b"")
        _check_size(len(body))
        more = message.get("more_body", False)
    return await asyncio.to_thread(_unzipped, body) if coding.endswith("gzip") else bytes(body)


def _unzipped(data: bytearray) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BODY + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HttpError(400, f"the body's gzip data is damaged or cut short ({error})") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise HttpError(413, f"the body is over the limit of {MAX_BODY:,} bytes; send it in parts")


# Of these shapes only the parameters are validated. Workers judge the rows, and `Spec` the specs.


_FLAGS = {"": True, "1": True, "true": True, "0": False, "false": False}


def _flag(value: object) -> bool:
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise ValueError(f"{quote(value)} is neither 1 nor 0")
    return flag


def _count(value: object) -> object:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        raise ValueError(f"{quote(value)} is not a whole number above zero")
    return value


Flag = Annotated[bool, BeforeValidator(_flag)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_count)]


class Parameters(BaseModel):
    """A route's query. A misspelt parameter is refused, as it would change nothing unseen."""

    model_config = ConfigDict(extra="forbid")


class PredictParameters(Parameters):
    explain: Flag = Field(False, description="Add each feature's part in the answer.")
    top: Count | None = Field(None, description="Give only so many classes, likeliest first.")
    keep: Flag = Field(True, description="With 0, the rows' ids are not recorded as served.")


class EventParameters(Parameters):
    wait: Flag = Field(False, description="Respond once the rows are stored; list the rejected.")


class AnyId(Parameters):
    id: str = Field(description="A value of the model's id_field. Unlike in a path, any will do.")


class IdParameters(AnyId, EventParameters):
    pass


class PageParameters(Parameters):
    limit: int = Field(PAGE, ge=0, le=LARGEST_PAGE, description="The most rows to give.")
    cursor: str | None = Field(None, description="From an earlier response, to go on from there.")


class ReserveParameters(PageParameters):
    reviewer: str = Field(min_length=1, max_length=64, description="A name that no other uses.")
    id: str | None = Field(None, min_length=1, description="Only this row, if it is free.")


class InspectParameters(Parameters):
    top: Count = Field(20, le=LARGEST_PAGE, description="The values to give for each feature.")


class ListParameters(Parameters):
    search: str = Field("", description="Only the names that hold this, in any case.")
    after: str = Field("", description="Only the names that sort after this one.")
    limit: Count | None = Field(None, description="The most models to give.")


class UpdateParameters(Parameters):
    confirm: str | None = Field(None, description="The model's name, to let it delete data.")


class DeleteParameters(Parameters):
    confirm: str | None = Field(None, description="The model's name, if it has an id_field.")


Row = Annotated[dict[str, Any], Field(title="Row", description="Values by field name.")]
Rows = Row | list[Row]


class LabelBody(TypedDict):
    label: str | float | bool | list[str]


# `Spec` finds a feature's options through the registry of kinds, which its own schema cannot show.
_Feature = reduce(operator.or_, KINDS.values(), Literal[*KINDS])
ModelSpec = create_model(
    "ModelSpec",
    __base__=Spec,
    __doc__="The label, the features and the settings of a model, as in its TOML file.",
    features=(dict[str, _Feature], ...),  # type: ignore[valid-type]
)


class Rejection(TypedDict):
    """A row that a trainer did not learn, by its position from 0."""

    row: int
    kind: Kind
    reason: str


class Sent(TypedDict):
    """How many rows Redis has. `incomplete` means that more may have been rejected."""

    sent: int
    rejected: NotRequired[list[Rejection]]
    incomplete: NotRequired[bool]


class Failure(TypedDict):
    """In place of one model's answer, while other models have answered."""

    status: Literal["error"]
    error: str
    http_status: int


class Created(TypedDict):
    model: str
    created: bool
    spec: ModelSpec


class Updated(TypedDict):
    model: str
    changes: list[str]


class Deleted(TypedDict):
    model: str
    deleted: bool


class Unreadable(TypedDict):
    """In place of a status that cannot be read."""

    model: str
    error: str


class Status(TypedDict):
    """The main figures of `tallybayes status --json`. The response has all of them."""

    model: str
    events: int
    classes: dict[str, int]
    rolling_accuracy: float | None
    rolling_log_loss: float | None
    micro_f1: float | None
    macro_f1: float | None
    served: int
    served_accuracy: float | None
    rejected: int
    dead: int
    unread: int
    pending: int
    review_waiting: int | None
    review_age_seconds: float | None
    paused: dict[str, str]
    trainers: int
    predictors: int


class Letter(TypedDict):
    """The main fields of `tallybayes dead --json`, and when the row was rejected."""

    id: str
    at: str
    kind: Kind
    reason: str
    original: str


class DeadLetters(TypedDict):
    count: int
    rows: list[Letter]
    cursor: str | None


class Point(TypedDict):
    """The accuracy of the rows since the point before, and how many the window has up to here."""

    rows: int
    accuracy: float


class Accuracy(TypedDict):
    rows: int
    points: list[Point]


class Health(TypedDict):
    status: Literal["ok"]


class Error(TypedDict):
    """The cause. The first `sent` rows reached Redis, and the next `in_doubt` may have."""

    error: str
    sent: NotRequired[int]
    in_doubt: NotRequired[int]
    differences: NotRequired[list[str]]
    models: NotRequired[dict[str, Any]]  # of a call to several: each one's own response


Answers = Prediction | list[Prediction]


def _request_body(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


# The routes read their own bodies, so FastAPI is told of them apart.
ROWS_BODY = _request_body(TypeAdapter(Rows).json_schema())
LABEL_BODY = _request_body(TypeAdapter(LabelBody).json_schema())
SETTINGS_BODY = _request_body({"type": "object", "description": "Settings; null leaves one out."})
SPEC_BODY = _request_body({"$ref": f"#/components/schemas/{ModelSpec.__name__}"})
