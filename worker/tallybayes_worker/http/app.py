"""The ASGI application: it finds a request's route, checks its token, and answers any failure."""

from functools import cache
from importlib.metadata import version
from pathlib import Path
from urllib.parse import unquote

from fastapi import Response
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from tallybayes.errors import TallybayesError
from tallybayes_worker.http.access import Access, HttpSettings
from tallybayes_worker.http.bodies import HttpError, reply
from tallybayes_worker.http.gateway import Front
from tallybayes_worker.http.routes import ROUTES, Call, Route
from tallybayes_worker.http.schemas import Health
from tallybayes_worker.runtime.faults import log, where_raised

_PAGE_TYPES = {
    "html": "text/html",
    "js": "text/javascript",
    "css": "text/css",
    "svg": "image/svg+xml",
}
_PAGE_POLICY = [
    *(f"{kind} 'none'" for kind in ("default-src", "base-uri", "form-action", "frame-ancestors")),
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "require-trusted-types-for 'script'",  # the browser then refuses to parse a string as HTML
]
_PAGE_HEADERS = {
    "Content-Security-Policy": "; ".join(_PAGE_POLICY),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class App:
    """FastAPI only describes the routes. Its dispatch would take longer than all else together."""

    def __init__(self, url: str, settings: HttpSettings) -> None:
        self._access, self._public = Access(settings), _public_responses()
        self.front = Front(url, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Call(self.front, scope, receive))
        await response(scope, receive, send)

    async def _respond(self, call: Call) -> Response:
        method = "GET" if call.method == "HEAD" else call.method
        # The usual decoding would make one id of all that are not UTF-8.
        path = unquote(call.scope["raw_path"], errors="surrogateescape")
        if path in self._public and method == "GET":
            return self._public[path]
        allowed = ["GET"] if path in self._public else []
        for route in ROUTES:
            if match := route.path_regex.match(path):
                if route.method == method:
                    return await self._run(route, call, match.groupdict())
                allowed.append(route.method)
        if not allowed:
            return reply({"error": "there is no such route; /openapi.json lists them"}, 404)
        cause = f"this route does not take {call.method}; /openapi.json lists them"
        return reply({"error": cause}, 405, {"Allow": ", ".join(allowed)})

    async def _run(self, route: Route, call: Call, in_path: dict[str, str]) -> Response:
        try:
            self._access.check(call.raw_headers, route.needs)
            return await route.run(call, **in_path, **route.read_query(call))
        except TallybayesError as error:
            return HttpError.of(error, in_path.get("model", "")).response()
        except Exception as error:  # its message is kept out of the log, as it may quote a row
            log.error("%s %s failed: %s", route.method, route.path_format, where_raised(error))
            return HttpError(500, "the front failed; its log says where").response()


def health() -> Response:
    """Whether the front runs, even if Redis is away."""
    return reply({"status": "ok"})


@cache
def _public_responses() -> dict[str, Response]:
    """By path. They hold no data, so they need no token: the page calls `/v1` as others do."""
    document = get_openapi(
        title="tallybayes",
        version=version("tallybayes"),
        routes=[
            *ROUTES,
            APIRoute("/healthz", health, operation_id="health", response_model=Health),
        ],
        separate_input_output_schemas=False,
    )
    responses = {"/healthz": health(), "/openapi.json": reply(document)}
    for suffix, media_type in _PAGE_TYPES.items():
        for file in Path(__file__).with_name("static").glob(f"*.{suffix}"):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            responses[path] = Response(file.read_bytes(), 200, _PAGE_HEADERS, media_type)
    return responses
