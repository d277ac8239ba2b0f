"""The HTTP front as an application, and the server that runs it on a thread of its own."""

import logging
import math
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Self, cast

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from tallybayes.errors import SetupError, TallybayesError
from tallybayes_worker.http.access import Access, HttpSettings
from tallybayes_worker.http.gateway import Front
from tallybayes_worker.http.page import page_routes
from tallybayes_worker.http.routes import router
from tallybayes_worker.http.schemas import Health, reply
from tallybayes_worker.runtime.faults import log


def new_app(url: str, settings: HttpSettings) -> FastAPI:
    app = FastAPI(
        title="tallybayes",
        version=version("tallybayes"),
        docs_url=None,  # these two pages would load their scripts from another host
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # they would hold ids
        redirect_slashes=False,
        separate_input_output_schemas=False,
        exception_handlers={HTTPException: _no_route},
        lifespan=_lifespan,
    )
    app.state.access, app.state.front = Access(settings), Front(url, settings)
    app.include_router(router)
    app.add_api_route("/healthz", health, operation_id="health", response_model=Health)
    app.routes.extend(page_routes())
    return app


async def health() -> Response:
    """Whether the front runs, even if Redis is away."""
    return reply({"status": "ok"})


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    await app.state.front.close()


async def _no_route(request: Request, error: HTTPException) -> Response:
    cause, headers = "there is no such route", None
    if error.status_code == 405:
        cause = f"this route does not take {request.method}"
        # Each method of a path is a route of its own, and the router has only named the first.
        routes = cast(list[APIRoute], router.routes)
        alike = [route for route in routes if route.path_regex.match(request.scope["path"])]
        headers = {"Allow": ", ".join(m for route in alike for m in route.methods or ()) or "GET"}
    return reply({"error": f"{cause}; /openapi.json lists them"}, error.status_code, headers)


class HttpServer:
    def __init__(self, url: str, settings: HttpSettings, port: int) -> None:
        config = uvicorn.Config(
            new_app(url, settings),
            http="h11",  # httptools drops the body after `Upgrade: h2c`, which Java's client sends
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
