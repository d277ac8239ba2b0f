"""Reading a request's body within its limits, writing a response's, and each error's status."""

import asyncio
import gzip
import io
import json
import zlib
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response

from tallybayes import limits
from tallybayes.errors import (
    BacklogFull,
    InputError,
    NoSuchModel,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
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
    """Bytes are taken to be JSON already."""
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
