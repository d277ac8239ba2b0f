"""Reading a request's body within its limits, and making responses, those of errors included."""

import asyncio
import gzip
import io
import json
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive

from tallybayes import errors, limits
from tallybayes.values import quote

JSON = "application/json"
MAX_BODY = limits.ENTRY_BYTES - 1024  # leaves room for the entry's other fields

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_STATUSES = {
    errors.SpecError: 422,
    errors.BacklogFull: 429,
    errors.Unavailable: 503,
    errors.Timeout: 504,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    415: {"Accept-Encoding": "gzip"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class HttpError(errors.TallybayesError):
    """A request fails. `details` go beside the cause in the response."""

    def __init__(self, status: int, cause: str, **details: object) -> None:
        super().__init__(cause)
        self.status, self.details = status, details

    @classmethod
    def of(cls, error: errors.TallybayesError, model: str, **details: object) -> "HttpError":
        if isinstance(error, HttpError):
            return cls(error.status, str(error), **error.details | details)
        status, cause = _STATUSES.get(type(error), 500), str(error)
        if isinstance(error, errors.InputError):
            status = {"malformed": 400, "limit": 413}.get(error.kind, 422)
        if isinstance(error, errors.NoSuchModel):  # its advice is a command that this caller lacks
            status, cause = 404, f"there is no model {model}; PUT its spec to /v1/models/{model}"
        return cls(status, cause, **details)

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


async def read_body(headers: dict[bytes, bytes], receive: Receive, stall_s: float) -> bytes:
    """A body past the limit is refused as soon as that is known."""
    coding = headers.get(b"content-encoding", b"").strip().lower()
    if coding not in (b"", b"identity", b"gzip", b"x-gzip"):
        raise HttpError(415, f"Content-Encoding is {quote(coding)}; send gzip, or plain JSON")
    _check_size(int(headers.get(b"content-length", 0)))
    body, more = bytearray(), True
    while more:
        try:
            async with asyncio.timeout(stall_s):
                message = await receive()
        except TimeoutError:
            raise HttpError(408, f"no more of the body came for {stall_s:g} s") from None
        if message["type"] == "http.disconnect":
            raise HttpError(400, "the connection closed before the body had come")
        body += message["body"]
        _check_size(len(body))
        more = message["more_body"]
    return await asyncio.to_thread(_unzipped, body) if coding.endswith(b"gzip") else bytes(body)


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
