"""The front's settings, from `TALLYBAYES_HTTP_*` environment variables."""

import hmac
import ipaddress
import re
from functools import lru_cache
from typing import Annotated

from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, Field, SecretStr

from tallybayes.client.core import MAX_BACKLOG
from tallybayes.errors import SetupError
from tallybayes_worker.http.schemas import HttpError
from tallybayes_worker.runtime.settings import Seconds, Settings


def _sendable(token: SecretStr) -> SecretStr:
    if not all("!" <= char <= "~" for char in token.get_secret_value()):
        raise ValueError("a token must be printable ASCII, with no spaces")
    return token


Token = Annotated[SecretStr, AfterValidator(_sendable)]


class HttpSettings(Settings):
    http_host: str = Field(default="127.0.0.1", description="Where the front listens.")
    http_token: Token | None = Field(default=None, description="For all but create and delete.")
    http_admin_token: Token | None = Field(default=None, description="For everything.")
    http_timeout: Seconds = Field(default=5, gt=0, description="How long to wait for a worker.")
    http_max_backlog: int = Field(default=MAX_BACKLOG, gt=0, description="Rows, for each model.")


# Who may call the front: whoever has a token or, with none set, programs on this machine.


class Access:
    def __init__(self, settings: HttpSettings) -> None:
        if not settings.http_token and not _is_loopback(settings.http_host):
            raise SetupError(
                f"TALLYBAYES_HTTP_HOST is {settings.http_host}, which other machines may reach: "
                "set TALLYBAYES_HTTP_TOKEN too"
            )
        self._token, self._admin_token = settings.http_token, settings.http_admin_token

    def check(self, headers: dict[bytes, bytes], needs_admin: bool) -> None:
        if not self._token and not self._admin_token:
            _refuse_web_pages(headers)
            return
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise HttpError(401, "send the header `Authorization: Bearer TOKEN`")
        if _matches(given, self._admin_token):
            return
        if not _matches(given, self._token):
            raise HttpError(401, "the bearer token is wrong")
        if needs_admin:
            raise HttpError(403, "creating or deleting a model needs TALLYBAYES_HTTP_ADMIN_TOKEN")


class Permission(HTTPBearer):
    """What a route depends on to be guarded. It also puts the token in `/openapi.json`."""

    def __init__(self, admin: bool = False) -> None:
        super().__init__(scheme_name="token", description="Needed once the front has one.")
        self._admin = admin

    async def __call__(self, request: HTTPConnection) -> None:
        request.app.state.access.check(dict(request.scope["headers"]), self._admin)


def _matches(given: bytes, token: SecretStr | None) -> bool:
    return bool(token and hmac.compare_digest(given.strip(), token.get_secret_value().encode()))


def _refuse_web_pages(headers: dict[bytes, bytes]) -> None:
    """A page in a browser on this machine can reach loopback, but cannot forge these headers."""
    if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
        raise HttpError(403, "a front with no token takes no requests from web pages")
    # A page can have its own host name resolve to loopback, and then needs no Origin to read.
    if not _names_loopback(headers.get(b"host", b"localhost")):
        raise HttpError(403, "a front with no token must be called as localhost or 127.0.0.1")


@lru_cache(16)
def _names_loopback(host_header: bytes) -> bool:
    return _is_loopback(re.sub(r":\d*$", "", host_header.decode("latin-1")).strip("[]"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
