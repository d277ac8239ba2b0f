"""`/metrics` and `/healthz`. A scrape has an overview of every model, and the details of a few."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from socket import AF_INET, AF_INET6
from time import monotonic

from prometheus_client import MetricsHandler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable
from tallybayes.store import catalog
from tallybayes.store.database import Store
from tallybayes.store.status import ModelStatus, read_statuses
from tallybayes_worker.metrics import families
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.scheduler import Scheduler

DEFAULT_PORTS = range(9464, 9484)  # the first that is free
STUCK_AFTER_S = 30.0
DETAILED_MODELS = 20

_KEEPS_DETAILS_S = 600.0  # after its last use, so that a busy model's graphs have no gaps
_PATIENCE_S = 2.0  # and as much again for each thousand models
_NO_MODEL = ""  # stands for the server as a whole

Handles = Mapping[str, ModelHandle]  # by role
Reading = dict[str, ModelStatus | TallybayesError | None]


@contextmanager
def serving(workers: Sequence[Scheduler], host: str, port: int | None) -> Iterator[None]:
    if port == 0:
        yield
        return
    with _bind(host, DEFAULT_PORTS if port is None else [port], workers) as server:
        log.info("metrics are at http://%s:%d/metrics", host, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.25], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _bind(host: str, ports: Sequence[int], workers: Sequence[Scheduler]) -> ThreadingHTTPServer:
    class Handler(MetricsHandler):
        registry, timeout = WorkerCollector(workers), 10
        error_content_type, error_message_format = "text/plain", "%(explain)s\n"

        def do_GET(self) -> None:  # noqa: N802
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path != "/healthz":
                self.send_error(404, explain="try /metrics or /healthz")
            # A loop that waits for Redis keeps turning, and so is not stuck.
            elif stuck := [w.role for w in workers if monotonic() > w.beat + STUCK_AFTER_S]:
                self.send_error(503, explain=f"stuck: {', '.join(stuck)}")
            else:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"ok\n")

    class Server(ThreadingHTTPServer):
        address_family = AF_INET6 if ":" in host else AF_INET

        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up is not worth a traceback."""

    for port in ports:
        try:
            return Server((host, port), Handler)
        except OSError as error:
            cause = error.strerror
    raise SetupError(
        f"cannot serve metrics on {host}:{ports[0]}: {cause}; choose a --metrics-port (0 for none)"
    )


class WorkerCollector(Collector):
    def __init__(
        self, workers: Sequence[Scheduler], detailed_models: int = DETAILED_MODELS
    ) -> None:
        self._workers, self._selection = workers, workers[0].selection
        self._room = detailed_models
        self._detailed: set[str] = set()
        self._reader = ThreadPoolExecutor(1)
        self._reading: Future[Reading] | None = None

    def collect(self) -> list[Metric]:
        models: dict[str, dict[str, ModelHandle]] = {}
        for worker in self._workers:
            for name, model in worker.models.items():
                models.setdefault(name, {})[worker.role] = model
        self._detailed = detailed = self._choose_detailed(models)
        reading = self._read(list(models))
        scrape = families.Scrape()
        scrape.add(families.of_process(self._workers, reading[_NO_MODEL] is None))
        for name in sorted(models.keys() & reading.keys()):
            scrape.add(self._of_model(name, models[name], reading[name]), name, name in detailed)
        return list(scrape.metrics.values())

    def _of_model(self, name: str, handles: Handles, found: object) -> families.Values:
        detailed = name in self._detailed
        paused = {role: bool(model.paused) for role, model in handles.items()}
        # A model that is absent, or paused because it cannot be read, is not Redis's fault.
        is_unreadable = any(paused.values()) and not isinstance(found, Unavailable)
        yield "redis_up", is_unreadable or isinstance(found, ModelStatus | NoSuchModel)
        yield "detailed", detailed
        yield "discovered", name not in self._selection.names or None
        if isinstance(found, ModelStatus):
            yield from families.of_status(found, detailed)
            paused |= dict.fromkeys(found.paused, True)
        yield "paused", paused  # a worker may be unable to tell Redis, so its word counts too
        for role, model in handles.items():
            yield from families.of_worker(role, model, detailed)

    def _choose_detailed(self, models: Mapping[str, Handles]) -> set[str]:
        """Named models first; then those that have details and are in use; then the latest used."""
        now = monotonic()

        def rank(name: str) -> tuple[bool, bool, float, str]:
            used_at = max((model.used_at for model in models[name].values()), default=-math.inf)
            keeps = name in self._detailed and now < used_at + _KEEPS_DETAILS_S
            return name not in self._selection.names, not keeps, -used_at, name

        return set(sorted(models, key=rank)[: self._room])

    def _read(self, names: list[str]) -> Reading:
        """A Redis that hangs must not make the scrape time out, nor readings pile up."""
        if self._reading is None or self._reading.done():
            self._reading = self._reader.submit(self._read_now, names)
        with suppress(TimeoutError):
            return self._reading.result(_PATIENCE_S * (1 + len(names) / 1000))
        return dict.fromkeys([_NO_MODEL, *names], Unavailable("it did not answer in time"))

    def _read_now(self, names: list[str]) -> Reading:
        database, reading = self._workers[0].database, Reading({_NO_MODEL: None})
        if self._selection.patterns:
            try:
                catalog.registered(database)
            except TallybayesError as error:
                reading[_NO_MODEL] = error
        stores = [Store(database, name) for name in names]
        return reading | read_statuses(stores, exact=len(stores) <= self._room)
