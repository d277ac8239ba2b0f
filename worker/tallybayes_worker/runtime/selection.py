"""Which models a worker serves: those named, and those that it finds for its patterns."""

import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase

from tallybayes.errors import SetupError, TallybayesError, Unavailable
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store, check_model
from tallybayes.values import quote
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.settings import Tuning


class Selection:
    """`models` is replaced whole as they come and go, so any thread may read it."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.patterns = [name for name in wanted if re.search(r"[*?[]", name)]
        for pattern in self.patterns:
            if not re.fullmatch(r"[A-Za-z0-9_.*?!\[\]-]{1,128}", pattern):
                example = "such as 'tenant-*'"
                raise SetupError(f"{quote(pattern)} is no pattern of model names, {example}")
        self.names = frozenset(check_model(name) for name in wanted if name not in self.patterns)
        self.is_one_model = len(self.names) == 1 and not self.patterns
        self.models = self.names
        self.streams_without_model: frozenset[str] = frozenset()
        self._registered: set[str] = set()
        self._scanned: set[str] = set()  # found by a scan, but not in the registry

    def matching(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(n for n in names if any(fnmatchcase(n, p) for p in self.patterns))

    def find_all(self, database: Database) -> None:
        """Without pacing, for a worker that will exit once it has nothing to do."""
        list(self._scan(database))
        self._refresh(database)

    def keep_finding(self, database: Database, tuning: Tuning, stop: threading.Event) -> None:
        """Keep `models` up to date from the registry, and the registry from a paced scan."""
        scan, refresh_at, scan_at, now = self._scan(database), 0.0, 0.0, tuning.clock
        while not stop.is_set():
            with suppress(Unavailable):  # the schedulers report it
                if now() >= refresh_at:
                    refresh_at = now() + tuning.discovery_s
                    self._refresh(database)
                if now() >= scan_at and not next(scan, False):
                    scan, scan_at = self._scan(database), now() + tuning.scan_rest_s
            stop.wait(max(min(refresh_at, scan_at) - now(), tuning.scan_page_s))

    def _refresh(self, database: Database) -> None:
        self._registered = catalog.registered(database)
        self._scanned -= self._registered
        known = self._registered | self._scanned
        models = self.names | (self.models & known) | self.matching(known - self.models)
        if models != self.models:
            self.models = models

    def _scan(self, database: Database) -> Iterator[bool]:
        models, streams = set[str](), set[str]()
        for page in catalog.scan(database):
            for name in page.models - self._registered:
                catalog.register(Store(database, name))
                self._scanned.add(name)
            models |= page.models
            streams |= page.streams
            yield True
        self._scanned &= models
        for store in (Store(database, name) for name in self._registered - models):
            with suppress(TallybayesError):
                if not store.call("EXISTS", "meta"):
                    catalog.unregister(store)
        orphans = self.matching(streams - models - catalog.registered(database))
        for name in sorted(orphans - self.streams_without_model)[:10]:
            log.warning("events wait for the model %s, which has not been created", name)
        self.streams_without_model = orphans
