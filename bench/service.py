"""The service under test: a Redis with AOF on, and workers that are processes of their own."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgpack
import redis

from tallybayes import Client, Spec
from tallybayes.store import catalog
from tallybayes.store.database import Store
from tallybayes.store.status import ModelStatus
from tallybayes.store.streams import Backlog
from tallybayes_worker.runtime import local_redis

COMMAND = [sys.executable, "-m", "tallybayes_worker"]


def until(condition: Callable[[], object], seconds: float = 300, pause: float = 0.002) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds} s")
        time.sleep(pause)


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def megabytes(process: subprocess.Popen[bytes], field: str = "VmRSS") -> float:
    """Zero for one that has just ended."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(next(iter(status.partition(f"{field}:")[2].split()), 0)) / 1024


class Live:
    """One model."""

    def __init__(self, url: str, name: str, spec: Spec) -> None:
        self.url, self.name, self.spec = url, name, spec
        self.store = Store.open(url, name)
        self.client = Client(url, name, timeout=60)
        self.workers: list[subprocess.Popen[bytes]] = []
        catalog.create(self.store, spec)

    @property
    def status(self) -> dict[str, Any]:
        return ModelStatus.read(self.store).to_dict()

    def spawn(self, command: str, *also: str, **settings: str) -> subprocess.Popen[bytes]:
        env = os.environ | {f"TALLYBAYES_{name.upper()}": v for name, v in settings.items()}
        arguments = [command, self.name, *also, "--redis", self.url, "--metrics-port", "0"]
        self.workers.append(
            subprocess.Popen([*COMMAND, *arguments], env=env, stderr=subprocess.DEVNULL)
        )
        return self.workers[-1]

    def start(self, *commands: str) -> None:
        """Returns once they are ready."""
        wanted = self._ready() + len(commands) + commands.count("serve")
        for command in commands:
            self.spawn(command)
        until(lambda: self._ready() >= wanted, pause=0.02)

    def stop(self) -> None:
        while self.workers:
            self.workers[-1].terminate()
            self.workers.pop().wait()

    def reset(self) -> None:
        """Empty the model, under workers that keep running."""
        wanted = self._ready()
        catalog.delete(self.store)
        catalog.create(self.store, self.spec)
        until(lambda: self._ready() >= wanted, pause=0.02)
        time.sleep(0.3)  # for the reload that follows an idle worker's next read

    def send_each(
        self,
        rows: Iterable[Any],
        field: str = "_msgpack",
        encode: Any = None,
        stream: str = "events",
    ) -> None:
        """One entry for each row, encoded here and pipelined a thousand at a time."""
        key, payloads = self.store.key(stream), map(encode or msgpack.Packer().pack, rows)
        while page := [("XADD", key, "*", field, data) for data in islice(payloads, 1000)]:
            self.store.link.pipeline(page)

    def send_fields(self, rows: Iterable[dict[str, Any]]) -> None:
        """The same, with each value a field of the entry."""
        key = self.store.key("events")
        commands = (("XADD", key, "*", *chain.from_iterable(row.items())) for row in rows)
        while page := list(islice(commands, 1000)):
            self.store.link.pipeline(page)

    def await_drained(self) -> None:
        until(lambda: not Backlog.read(self.store, "events").oldest, pause=0.004)

    def _ready(self) -> int:
        return self.store.link.call("ZCARD", self.store.key("workers"))


class Service:
    def __init__(self, running: local_redis.Server) -> None:
        self.server = running
        self.redis = redis.Redis.from_url(running.url)
        self.models: list[Live] = []  # in the order of their making
        self._names = (f"bench{n}" for n in count())

    @contextmanager
    def model(self, spec: Spec, *commands: str) -> Iterator[Live]:
        live = Live(self.server.url, next(self._names), spec)
        self.models.append(live)
        try:
            live.start(*commands)
            yield live
        finally:
            live.stop()
            catalog.delete(live.store)


@contextmanager
def service() -> Iterator[Service]:
    if not (binary := local_redis.find_binary()):
        sys.exit(f"the benchmark needs a Redis server; {local_redis.HOW_TO_INSTALL}")
    options = "--appendonly", "yes", "--appendfsync", "everysec"
    with (
        TemporaryDirectory(prefix="tallybayes-bench-") as folder,
        local_redis.Server(binary, Path(folder), local_redis.free_port(), options) as running,
    ):
        yield Service(running)
