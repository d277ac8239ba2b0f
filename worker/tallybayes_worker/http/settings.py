"""The front's settings, from `TALLYBAYES_HTTP_*` environment variables."""

from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from tallybayes.client.core import MAX_BACKLOG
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
