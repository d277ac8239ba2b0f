"""Running the schedulers of one process, each on its own thread, until they are told to stop."""

import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

from tallybayes.errors import TallybayesError, Unavailable
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store, check_server, read_info
from tallybayes_worker.runtime.faults import Backoff, OutageLog, log
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.scheduler import Scheduler, Selection
from tallybayes_worker.runtime.settings import Clock, Settings, Tuning

_SWITCH_S = 0.0005  # how long a busy trainer may keep the interpreter from the predictor
_KEPT_BYTES = 16 * 2**20


class Discovery:
    """Keeps a selection up to date from the registry, and the registry from a paced scan."""

    def __init__(
        self, database: Database, selection: Selection, tuning: Tuning, clock: Clock
    ) -> None:
        self._database, self._selection = database, selection
        self._tuning, self._clock = tuning, clock
        self._registered: set[str] = set()
        self._scanned: set[str] = set()  # found by a scan, but not in the registry

    def find_all(self) -> None:
        """Without pacing, for a worker that will exit once it has nothing to do."""
        for _ in self._scan():
            pass
        self._refresh()

    def run(self, stop: threading.Event) -> None:
        tuning, now = self._tuning, self._clock.now
        scan, refresh_at, scan_at = self._scan(), 0.0, 0.0
        while not stop.is_set():
            with suppress(Unavailable):  # the schedulers report it
                if now() >= refresh_at:
                    refresh_at = now() + tuning.discovery_s
                    self._refresh()
                if now() >= scan_at:
                    scan_at = now() + tuning.scan_page_s
                    if not next(scan, False):
                        scan, scan_at = self._scan(), now() + tuning.scan_rest_s
            self._clock.wait(stop, max(min(refresh_at, scan_at) - now(), tuning.scan_page_s))

    def _refresh(self) -> None:
        self._registered = catalog.registered(self._database)
        self._scanned -= self._registered
        selection, known = self._selection, self._registered | self._scanned
        served = selection.models & known
        models = selection.names | served | selection.matching(known - served)
        if models != selection.models:
            selection.models = models

    def _scan(self) -> Iterator[bool]:
        models, streams = set[str](), set[str]()
        for page in catalog.scan(self._database):
            for name in page.models - self._registered:
                catalog.register(Store(self._database, name))
                self._scanned.add(name)
            models |= page.models
            streams |= page.streams
            yield True
        self._scanned &= models
        for name in self._registered - models:
            store = Store(self._database, name)
            with suppress(TallybayesError):
                if not store.link.call("EXISTS", store.key("meta")):
                    catalog.unregister(store)
        orphans = self._selection.matching(streams - models - catalog.registered(self._database))
        for name in sorted(orphans - self._selection.streams_without_model)[:10]:
            log.warning("events wait for the model %s, which has not been created", name)
        self._selection.streams_without_model = orphans


def stop_on_signals() -> threading.Event:
    """SIGTERM or Ctrl-C asks for a clean stop. A second one ends the process at once."""
    stop = threading.Event()

    def ask(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, ask)
    return stop


def tune_memory() -> None:
    # A batch makes many short-lived containers and no cycles: collecting by default costs a fifth.
    gc.freeze()
    gc.set_threshold(100_000)
    # Once glibc has freed a block this large, it keeps smaller ones for the next batch to use.
    bytes(_KEPT_BYTES)


def new_schedulers(
    handlers: Sequence[type[Handler[Any]]], url: str, selection: Selection, settings: Settings
) -> list[Scheduler]:
    """One for each role, with connections of its own."""
    # No patience with a moving slot: that model backs off, and the others go on.
    databases = [Database(url, settings.prefix, patience_s=0) for _ in handlers]
    return [
        Scheduler(handler, database, selection, settings, memory_share=1 / len(handlers))
        for handler, database in zip(handlers, databases, strict=True)
    ]


def get_ready(schedulers: Sequence[Scheduler], spec: Spec | None, stop: threading.Event) -> None:
    """Wait for Redis, check that it is fit, and create the named models if there is a spec."""
    first, backoff, outages = schedulers[0], Backoff(), OutageLog()
    while not stop.is_set():
        try:
            warnings = _check_servers(first.database, first.selection, first.settings)
            for name in sorted(first.selection.names):
                if spec and catalog.create(Store(first.database, name), spec)[1]:
                    log.info("created the model %s", name)
        except Unavailable as outage:
            for scheduler in schedulers:
                scheduler.beat = time.monotonic()
            outages.waiting("the worker", outage)
            stop.wait(backoff.delay())
        else:
            outages.resumed("the worker")
            for warning in warnings:
                log.warning(warning)
            return


@contextmanager
def running(
    schedulers: Sequence[Scheduler], stop: threading.Event, drain: bool = False
) -> Iterator[Callable[[float], bool]]:
    """Start the schedulers. Yields a way to wait some seconds, which is true while all of them run.

    Leaving stops them, and raises whatever ended one.
    """
    sys.setswitchinterval(_SWITCH_S)
    tune_memory()
    loops = [partial(scheduler.run, stop, drain) for scheduler in schedulers]
    if (selection := schedulers[0].selection).patterns:
        discovery = Discovery(schedulers[0].database, selection, Tuning(), Clock())
        if drain:
            discovery.find_all()
        else:
            loops.append(partial(discovery.run, stop))
        log.info("serving every model that matches %s", " or ".join(selection.patterns))
    with ThreadPoolExecutor(len(loops)) as threads:
        jobs: list[Future[None]] = list(map(threads.submit, loops))
        try:
            yield lambda seconds: not wait(jobs, seconds, FIRST_COMPLETED).done
        finally:
            stop.set()
    for job in jobs:
        job.result()


def _check_servers(database: Database, selection: Selection, settings: Settings) -> list[str]:
    named = {Store(database, name).link.node for name in selection.names}
    nodes = database.address.primaries() if selection.patterns else sorted(named)
    infos = [read_info(database.link(node)) for node in nodes]
    found = (check_server(info, database.address, settings.allow_eviction) for info in infos)
    return list(dict.fromkeys(chain.from_iterable(found)))
