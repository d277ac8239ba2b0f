"""The server that runs the HTTP front, on a thread of its own."""

import asyncio
import logging
import math
import socket
import threading
from typing import Self

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tallybayes.errors import SetupError, TallybayesError
from tallybayes_worker.http.access import HttpSettings
from tallybayes_worker.http.app import App
from tallybayes_worker.runtime.faults import log

_IDLE_S = 75  # longer than a proxy's usual minute, so the proxy closes first
_HEADER_BYTES = 2**16


class _Protocol(HttpToolsProtocol):
    """uvicorn's quick protocol, with what it lacks.

    It limits the size of a request's headers, and lets the keep-alive timer run until they end.
    It also reads the body after `Upgrade: h2c`, which Java's client sends.
    """

    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(_IDLE_S, transport.close)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        else:
            if self._header_bytes > _HEADER_BYTES:
                self.send_400_response("The headers are too long.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what is left to parse: a request that offered an upgrade, without the offer."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":  # an upgrade with no header to leave out
                raise httptools.HttpParserError from None
            headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            first_line = b"%b %b HTTP/%b" % (method, self.url, version)
            return b"\r\n".join([first_line, *headers, b"", data[stop.args[0] :]])
        return b""

    def on_url(self, url: bytes) -> None:
        """A request has no fragment. Cutting one off would turn the id `a#b` into `a`."""
        super().on_url(url.replace(b"#", b"%23"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._unset_keepalive_if_required()
            super().on_headers_complete()
            self._header_bytes, self.headers = 0, []  # so that trailers do not join the headers

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


class HttpServer(uvicorn.Server):
    def __init__(self, url: str, settings: HttpSettings, port: int) -> None:
        self._app = App(url, settings)
        config = uvicorn.Config(
            self._app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # paths hold ids
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_S,
            timeout_graceful_shutdown=math.ceil(settings.http_timeout) + 1,
        )
        super().__init__(config)
        self._socket = _listen(settings.http_host, port)
        self._thread = threading.Thread(target=self.run, args=[[self._socket]], daemon=True)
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
        self.should_exit = True
        self._thread.join()
        self._socket.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._app.front.transport.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise SetupError(f"cannot serve HTTP on {host}:{port}: {cause}") from None
