import itertools
import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from support.rig import Rig
from support.topologies import server_port
from tallybayes_worker.runtime import local_redis
from tallybayes_worker.runtime.faults import log

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

NO_REDIS = f"NO REDIS SERVER IS INSTALLED, so its tests were skipped; {local_redis.HOW_TO_INSTALL}"
_names = (f"m{n}" for n in itertools.count())


def pytest_terminal_summary(terminalreporter):
    if not local_redis.find_binary():
        terminalreporter.write_sep("!", NO_REDIS, red=True, bold=True)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test may reach the developer's own server or data."""
    for name in [name for name in os.environ if name.startswith("TALLYBAYES_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TALLYBAYES_DATA_DIR", str(tmp_path / "local redis"))
    monkeypatch.setenv("TALLYBAYES_METRICS_PORT", "0")


@pytest.fixture(autouse=True)
def _own_log():
    """A command that runs in this process points the log at its test's stderr."""
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def binary():
    if not (found := os.environ.get("TEST_REDIS_SERVER") or local_redis.find_binary()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_REDIS)
    return found


@pytest.fixture(scope="session")
def real_url(binary, tmp_path_factory):
    with local_redis.Server(
        binary, tmp_path_factory.mktemp("redis"), local_redis.free_port()
    ) as running:
        yield running.url


@pytest.fixture(scope="session")
def fake_url():
    with local_redis.fake() as url:
        yield url


@pytest.fixture(params=["real", "fake"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


def _rigs(url):
    made = []

    def make(spec=None, tuning=None, **options):
        made.append(Rig(url, next(_names), spec, tuning, **options))
        return made[-1]

    yield make
    for rig in reversed(made):  # a child before its parent
        rig.close()


@pytest.fixture
def rig(url):
    """Makes a model with its workers, on a real Redis and on fakeredis in turn."""
    yield from _rigs(url)


@pytest.fixture
def real_rig(real_url):
    yield from _rigs(real_url)


@pytest.fixture
def own_rig():
    """Makes the model `tickets` on a server that the test has started."""
    made = []

    def make(url, spec=None, tuning=None, **options):
        made.append(Rig(url, "tickets", spec, tuning, **options))
        return made[-1]

    yield make
    for rig in made:
        rig.disconnect()


@pytest.fixture
def start_redis(binary, tmp_path):
    """Starts servers for one test alone."""
    started = []

    def start(*options, port=None):
        folder = tmp_path / f"redis{len(started)}"
        folder.mkdir()
        started.append(local_redis.Server(binary, folder, port or server_port(), options))
        started[-1].start()
        return started[-1]

    yield start
    for each in started:
        each.stop()


pytest_plugins = ["support.processes", "support.release"]
