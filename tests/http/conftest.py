import http.client
import json
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from tallybayes_worker.http.access import HttpSettings
from tallybayes_worker.http.server import HttpServer


class Reply(NamedTuple):
    status: int
    json: object


class Caller:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30))

    def __call__(self, method, path, body=None, **headers):
        """A path that does not start with a slash is under /v1/models."""
        path = path if path.startswith("/") else f"/v1/models/{path}"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with self.connect() as connection:
            connection.request(
                method, path, data, {k.replace("_", "-"): v for k, v in headers.items()}
            )
            response = connection.getresponse()
            assert response.getheader("content-type") == "application/json"
            return Reply(response.status, json.loads(response.read()))


def _starter(stack, default_url):
    def start(url=default_url, **settings):
        settings = HttpSettings.load(**{f"http_{name}": v for name, v in settings.items()})
        return Caller(stack.enter_context(HttpServer(url, settings, 0)).port)

    return start


@pytest.fixture
def start_front(real_url):
    with ExitStack() as stack:
        yield _starter(stack, real_url)


@pytest.fixture(scope="module")
def call(real_url):
    """A front with no token."""
    with ExitStack() as stack:
        yield _starter(stack, real_url)(timeout=20)
