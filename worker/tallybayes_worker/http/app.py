"""The ASGI application."""

import logging
import math
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import groupby
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError
from tallybayes_worker.http import openapi
from tallybayes_worker.http.access import Access
from tallybayes_worker.http.bodies import Call, HttpError, reply
from tallybayes_worker.http.routes import OPERATIONS, Front, Operation
from tallybayes_worker.http.settings import HttpSettings
from tallybayes_worker.runtime.logs import log, origin


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # an id may hold slashes and line breaks


register_url_convertor("any_text", _AnyText())


def new_app(url: str, settings: HttpSettings) -> Starlette:
    access, front, document = Access(settings), Front(url, settings), openapi.document()

    async def health(_: Request) -> Response:
        return reply({"status": "ok"})

    async def describe(_: Request) -> Response:
        return reply(document)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await front.close()

    routes = [Route("/healthz", health)]
    for path, operations in groupby(OPERATIONS, lambda operation: operation.path):
        by_method = {operation.method: operation for operation in operations}
        endpoint = partial(_serve, access, front, by_method)
        routes.append(Route(path.replace("{id}", "{id:any_text}"), endpoint, methods=by_method))
    routes.append(Route("/openapi.json", describe))
    app = Starlette(routes=routes, lifespan=lifespan, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return app


async def _serve(
    access: Access, front: Front, by_method: dict[str, Operation], request: Request
) -> Response:
    operation = by_method.get(request.method) or by_method["GET"]  # for HEAD
    try:
        call = Call(request, operation.parameters)
        access.check(call.headers, operation.needs_admin)
        call.check_query()
        return await operation.handler(front, call)
    except NoSuchModel:
        cause = f"there is no model {call.model}; PUT its spec to /v1/models/{call.model}"
        return HttpError(404, cause).response()
    except TallybayesError as error:
        return HttpError.of(error).response()
    except Exception as error:  # its message is kept out of the log, as it may quote a row
        log.error("%s %s failed: %s", operation.method, operation.path, origin(error))
        return HttpError(500, "the front failed; its log says where").response()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    cause = "there is no such route"
    if error.status_code == 405:
        cause = f"this route does not take {request.method}"
    return reply({"error": f"{cause}; /openapi.json lists them"}, error.status_code, error.headers)


# Running the front, on a thread of its own.


class HttpServer:
    def __init__(self, url: str, settings: HttpSettings, port: int) -> None:
        config = uvicorn.Config(
            new_app(url, settings),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,  # paths hold ids
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than a proxy's usual minute, so the proxy closes first
            timeout_graceful_shutdown=math.ceil(settings.http_timeout) + 1,
        )
        self._server, self._socket = uvicorn.Server(config), _listen(settings.http_host, port)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)
        host, self.port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def __enter__(self) -> Self:
        uvicorn_log = logging.getLogger("uvicorn")
        uvicorn_log.handlers, uvicorn_log.propagate = log.handlers, False
        uvicorn_log.setLevel(logging.ERROR)
        self._thread.start()
        log.info("the HTTP front is at %s", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check(self) -> None:
        if not self._thread.is_alive():
            raise TallybayesError("the HTTP front has stopped")

    def stop(self) -> None:
        """Take no more requests, and finish those under way."""
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise SetupError(f"cannot serve HTTP on {host}:{port}: {cause}") from None
