"""Running the schedulers of one process, each on its own thread, until they are told to stop."""

import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import chain

from tallybayes.errors import Unavailable
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store, check_server, read_info
from tallybayes_worker.runtime.faults import Backoff, OutageLog, log
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.scheduler import Scheduler
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning

_SWITCH_S = 0.0005  # how long a busy trainer may keep the interpreter from the predictor
_KEPT_BYTES = 16 * 2**20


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
    roles: Sequence[type[Handler]], url: str, selection: Selection, settings: Settings
) -> list[Scheduler]:
    """One for each role, with its own connections and its share of the memory."""
    shared = settings.model_copy(update={"replica_memory": settings.replica_memory // len(roles)})
    # No patience with a moving slot: that model backs off, and the others go on.
    connect = partial(Database, url, settings.prefix, patience_s=0)
    return [Scheduler(role, connect(), selection, shared) for role in roles]


def get_ready(schedulers: Sequence[Scheduler], spec: Spec | None, stop: threading.Event) -> None:
    """Wait for Redis, check that it is fit, and create the named models if there is a spec."""
    database, selection = schedulers[0].database, schedulers[0].selection
    stores = [Store(database, name) for name in sorted(selection.names)]
    may_evict, backoff, outages = schedulers[0].settings.allow_eviction, Backoff(), OutageLog()
    while not stop.is_set():
        try:
            named = {store.link.node for store in stores}
            nodes = database.address.primaries() if selection.patterns else named
            infos = [read_info(database.link(node)) for node in nodes]
            warnings = [check_server(info, database.address, may_evict) for info in infos]
            for store in stores:
                if spec and catalog.create(store, spec)[1]:
                    log.info("created the model %s", store.model)
        except Unavailable as outage:
            for scheduler in schedulers:
                scheduler.beat = time.monotonic()
            outages.waiting("the worker", outage)
            stop.wait(backoff.delay())
        else:
            outages.resumed("the worker")
            for warning in dict.fromkeys(chain(*warnings)):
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
    selection, database = schedulers[0].selection, schedulers[0].database
    if selection.patterns:
        if drain:
            selection.find_all(database)
        else:
            loops.append(partial(selection.keep_finding, database, Tuning(), stop))
        log.info("serving every model that matches %s", " or ".join(selection.patterns))
    with ThreadPoolExecutor(len(loops)) as threads:
        jobs = [threads.submit(loop) for loop in loops]
        try:
            yield lambda seconds: not wait(jobs, seconds, FIRST_COMPLETED).done
        finally:
            stop.set()
    for job in jobs:
        job.result()
