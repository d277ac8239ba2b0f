"""One scrape: an overview of every model that the process serves, and the details of a few."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tallybayes.errors import NoSuchModel, TallybayesError, Unavailable
from tallybayes.store import catalog
from tallybayes.store.database import Store
from tallybayes.store.status import ModelStatus, read_statuses
from tallybayes_worker.metrics import own, shared
from tallybayes_worker.metrics.families import Families
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.scheduler import Scheduler

DETAILED_MODELS = 20
OVERVIEW_SERIES = 40  # at most, for each of the other models

_KEEPS_DETAILS_S = 600.0  # after its last use, so that a busy model's graphs have no gaps
_PATIENCE_S = 2.0  # and as much again for each thousand models
_NO_MODEL = ""  # stands for the server as a whole

Handles = Mapping[str, ModelHandle]  # by role
Reading = dict[str, ModelStatus | TallybayesError | None]


class WorkerCollector(Collector):
    def __init__(
        self, workers: Sequence[Scheduler], detailed_models: int = DETAILED_MODELS
    ) -> None:
        self._workers = workers
        self._selection = workers[0].selection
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
        reading, metrics = self._read(list(models)), dict[str, Metric]()
        self._add_model(Families(metrics), None, {}, detailed=True)  # declares every family
        self._add_process(Families(metrics), reading)
        for name in sorted(models.keys() & reading.keys()):
            into, found = Families(metrics, name), reading[name]
            status = found if isinstance(found, ModelStatus) else None
            _add_up(into, _has_answered(found, models[name]))
            self._add_model(into, status, models[name], name in detailed)
        return list(metrics.values())

    def _add_model(
        self, into: Families, status: ModelStatus | None, handles: Handles, detailed: bool
    ) -> None:
        name = next((model.store.model for model in handles.values()), _NO_MODEL)
        into.gauge("detailed", "Whether it has all its series here.", detailed if name else None)
        discovered = name and name not in self._selection.names
        into.gauge("discovered", "1 if a pattern or --all found it.", 1 if discovered else None)
        # A worker may be unable to tell Redis that it has paused, so its own word counts too.
        paused = {role: bool(model.paused) for role, model in handles.items()}
        paused |= dict.fromkeys(status.paused if status else (), True)
        into.gauge("paused", "Whether a fault has made a worker set it aside.", paused, "role")
        report = status.to_dict() if status else {}
        shared.add_overview(into, status, report)
        own.add_overview(into, handles, every_bucket=detailed)
        if detailed:
            shared.add_details(into, status, report)
            own.add_details(into, handles)

    def _add_process(self, into: Families, reading: Reading) -> None:
        selection = self._selection
        _add_up(into, reading[_NO_MODEL] is None if selection.patterns else None)
        own.add_process(into, self._workers)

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


def _add_up(into: Families, is_up: bool | None) -> None:
    into.gauge("redis_up", "Whether Redis answered this scrape.", is_up)


def _has_answered(found: ModelStatus | TallybayesError | None, handles: Handles) -> bool:
    """A model that is absent, or paused because it cannot be read, is not Redis's fault."""
    if isinstance(found, ModelStatus | NoSuchModel):
        return True
    return not isinstance(found, Unavailable) and any(model.paused for model in handles.values())
