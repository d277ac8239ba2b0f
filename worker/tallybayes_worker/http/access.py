"""The front's settings, and who may call it: a token's holder or, with none set, this machine."""

import hmac
import ipaddress
import re
from enum import IntEnum
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from tallybayes.client.core import MAX_BACKLOG
from tallybayes.errors import SetupError
from tallybayes_worker.http.bodies import HttpError
from tallybayes_worker.runtime.settings import Seconds, Settings


def _sendable(token: SecretStr) -> SecretStr:
    if not all("!" <= char <= "~" for char in token.get_secret_value()):
        raise ValueError("a token must be printable ASCII, with no spaces")
    return token


Token = Annotated[SecretStr, AfterValidator(_sendable)]


class HttpSettings(Settings):
    http_host: str = Field(default="127.0.0.1", description="Where the front listens.")
    http_token: Token | None = Field(default=None, description="To predict, label and forget.")
    http_review_token: Token | None = Field(default=None, description="Also to read rows.")
    http_admin_token: Token | None = Field(default=None, description="For everything.")
    http_timeout: Seconds = Field(default=5, gt=0, description="How long to wait for a worker.")
    http_max_backlog: int = Field(default=MAX_BACKLOG, gt=0, description="Rows, for each model.")


class Level(IntEnum):
    """Each token may do all that those before it may."""

    PLAIN = 0
    REVIEW = 1
    ADMIN = 2


_REFUSALS = {
    Level.REVIEW: "reading rows needs TALLYBAYES_HTTP_REVIEW_TOKEN or TALLYBAYES_HTTP_ADMIN_TOKEN",
    Level.ADMIN: "creating or deleting a model needs TALLYBAYES_HTTP_ADMIN_TOKEN",
}


class Access:
    def __init__(self, settings: HttpSettings) -> None:
        self._tokens = settings.http_token, settings.http_review_token, settings.http_admin_token
        if not any(self._tokens) and not _is_loopback(settings.http_host):
            raise SetupError(
                f"TALLYBAYES_HTTP_HOST is {settings.http_host}, which other machines may reach: "
                "set TALLYBAYES_HTTP_TOKEN too"
            )

    def check(self, headers: dict[bytes, bytes], needed: Level) -> None:
        if not any(self._tokens):
            _refuse_other_origins(headers)
            return
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise HttpError(401, "send the header `Authorization: Bearer TOKEN`")
        levels = [level for level, token in enumerate(self._tokens) if _matches(given, token)]
        if not levels:
            raise HttpError(401, "the bearer token is wrong")
        if max(levels) < needed:
            raise HttpError(403, _REFUSALS[needed])


def _matches(given: bytes, token: SecretStr | None) -> bool:
    return bool(token and hmac.compare_digest(given.strip(), token.get_secret_value().encode()))


def _refuse_other_origins(headers: dict[bytes, bytes]) -> None:
    """A page in a browser on this machine can reach loopback, but cannot forge these headers."""
    host, site = headers.get(b"host", b"localhost"), headers.get(b"sec-fetch-site", b"none")
    origin = b"http://" + host
    if headers.get(b"origin", origin) != origin or site not in (b"none", b"same-origin"):
        raise HttpError(403, "a front with no token takes no requests from other origins")
    # A page can have its host name resolve to loopback, and is then of the same origin.
    if not _names_loopback(host):
        raise HttpError(403, "a front with no token must be called as localhost or 127.0.0.1")


@lru_cache(16)
def _names_loopback(host_header: bytes) -> bool:
    return _is_loopback(re.sub(r":\d*$", "", host_header.decode("latin-1")).strip("[]"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
