import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tallybayes import Client, Spec
from tallybayes_worker.runtime.local_redis import DURABLE, free_port

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.fail("these tests need chromium on PATH: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


class Site:
    """A Redis, `tallybayes serve --all --http`, and the browser tabs that are open on it."""

    def __init__(self, browser, redis, spawn):
        self.redis, self._browser, self._spawn = redis, browser, spawn
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}/"
        self.clients, self.tabs, self.requested, self.faults = [], [], [], []

    def serve(self, **variables):
        arguments = "serve", "--all", "--http", self._port, "--redis", self.redis.url
        self.process = self._spawn(*arguments, **variables).await_log("serving")

    def create(self, name, spec):
        self.clients.append(client := Client(self.redis.url, name))
        client.create(Spec.of(spec))
        return client

    def open(self, address="", **options):
        self.tabs.append(page := self._browser.new_page(**options))
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("pageerror", self.faults.append)
        page.on("console", lambda m: "Security Policy" in m.text and self.faults.append(m.text))
        page.goto(self.url + address)
        return page


@pytest.fixture
def site(browser, start_redis, spawn):
    """In every test, the page must raise no error, and call no other host."""
    site = Site(browser, start_redis(*DURABLE), spawn)
    yield site
    for each in [*site.tabs, *site.clients]:
        each.close()
    assert not site.faults
    assert all(url.startswith(site.url) for url in site.requested)
