"""Responses, and which HTTP status each error gets."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response

from tallybayes import limits
from tallybayes.errors import (
    InputError,
    NoSuchModel,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
from tallybayes.values import quote, to_text
from tallybayes.wire import codec

JSON = "application/json"

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_STATUSES = {NoSuchModel: 404, InputError: 422, SpecError: 422, Unavailable: 503, Timeout: 504}
_INPUT_STATUSES = {"malformed": 400, "limit": 413}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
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

    def response(self) -> Response:
        return reply({"error": str(self), **self.details}, self.status, _HEADERS.get(self.status))


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # A name that was not UTF-8 when it came is echoed with question marks.
    return Response((_encode(content) + "\n").encode(errors="replace"), status, headers, JSON)


# Reading the parts of a request: its body, its query, and the id in its path.


MAX_BODY = limits.ENTRY_BYTES - 1024  # leaves room for the entry's other fields

_FLAGS = {"": True, "1": True, "true": True, "0": False, "false": False}


class Call:
    """One request to a `/v1` route."""

    def __init__(self, request: Request, parameters: Collection[str]) -> None:
        self.headers: dict[bytes, bytes] = dict(request.scope["headers"])
        self.model: str = request.path_params.get("model", "")
        self._request = request
        self._parameters = parameters
        query = request.scope["query_string"].decode("latin-1")
        self._query = dict(parse_qsl(query, keep_blank_values=True)) if query else {}

    def check_query(self) -> None:
        for name in self._query:
            if name not in self._parameters:
                known = ", ".join(self._parameters) or "none"
                raise HttpError(400, f"{quote(name)} is no parameter here; this route has {known}")

    def flag(self, name: str, default: str = "0") -> bool:
        if (value := self._query.get(name, default).lower()) not in _FLAGS:
            raise HttpError(400, f"{name}: {quote(value)} is neither 1 nor 0")
        return _FLAGS[value]

    def count(self, name: str) -> int | None:
        if (value := self._query.get(name)) is None:
            return None
        if not re.fullmatch(r"[1-9][0-9]{0,8}", value):
            raise HttpError(400, f"{name}: {quote(value)} is not a whole number above zero")
        return int(value)

    @property
    def id(self) -> str:
        """From the path as it was sent, since the server's decoding hides bytes that are bad."""
        path = unquote_to_bytes(self._request.scope["raw_path"])
        if not (id := to_text(path.split(b"/", 5)[5])).strip():
            raise HttpError(422, "the id is empty")
        return id

    async def body(self) -> bytes:
        """A body past the limit is refused as soon as that is known."""
        chunks, size = [], 0
        if int(self.headers.get(b"content-length", 0)) > MAX_BODY:
            raise _too_large()
        while True:
            message = await self._request.receive()
            if message["type"] == "http.disconnect":
                raise HttpError(400, "the connection closed before the body had come")
            chunks.append(chunk := message.get("body", b""))
            if (size := size + len(chunk)) > MAX_BODY:
                raise _too_large()
            if not message.get("more_body"):
                return b"".join(chunks)

    async def json_object(self, example: str) -> dict[str, Any]:
        if not isinstance(found := codec.parse_json(await self.body()), dict):
            raise HttpError(422, f"the body must be a JSON object, such as {example}")
        return found


def _too_large() -> HttpError:
    return HttpError(413, f"the body is over the limit of {MAX_BODY:,} bytes; send it in parts")
