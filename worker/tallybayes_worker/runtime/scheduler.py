"""Which models a worker serves: those named, and those that it finds for its patterns."""

import math
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store, check_model
from tallybayes.store.streams import Backlog, GroupConsumer, new_consumer_name
from tallybayes.values import quote
from tallybayes_worker.runtime import reader as reading
from tallybayes_worker.runtime.faults import OUTAGES, OutageLog
from tallybayes_worker.runtime.handle import ModelHandle, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.logs import log, origin
from tallybayes_worker.runtime.maintenance import Maintenance, unload_surplus
from tallybayes_worker.runtime.reader import BlockingWatcher, PollingWatcher
from tallybayes_worker.runtime.settings import Clock, Settings, Tuning


class Selection:
    """`models` is replaced whole as models come and go, so any thread may read it."""

    def __init__(self, wanted: Collection[str]) -> None:
        self.patterns = [_check_pattern(name) for name in wanted if re.search(r"[*?[]", name)]
        self.names = frozenset(check_model(name) for name in wanted if name not in self.patterns)
        self.models = self.names
        self.streams_without_model: frozenset[str] = frozenset()

    @property
    def is_one_model(self) -> bool:
        return len(self.names) == 1 and not self.patterns

    def matching(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(n for n in names if any(fnmatchcase(n, p) for p in self.patterns))


class Discovery:
    """Keeps a selection up to date from the registry, and the registry from a paced scan."""

    def __init__(
        self, database: Database, selection: Selection, tuning: Tuning, clock: Clock
    ) -> None:
        self._database = database
        self._selection = selection
        self._tuning = tuning
        self._clock = clock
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
        self._report(
            self._selection.matching(streams - models - catalog.registered(self._database))
        )

    def _report(self, orphans: frozenset[str]) -> None:
        for name in sorted(orphans - self._selection.streams_without_model)[:10]:
            log.warning("events wait for the model %s, which has not been created", name)
        self._selection.streams_without_model = orphans


def _check_pattern(pattern: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.*?!\[\]-]{1,128}", pattern):
        raise SetupError(f"{quote(pattern)} is no pattern of model names, such as 'tenant-*'")
    return pattern


# What to do when work on a model fails, by who must act.
#
# Time mends an outage, so the model backs off. Anything else is our fault or the operator's, so the
# model is paused, with its entries left pending, and the reason is logged and stored for `status`.
#


class FaultPolicy:
    def __init__(self, role: str, selection: Selection, clock: Clock) -> None:
        self._role = role
        self._selection = selection
        self._clock = clock
        self._outages = OutageLog(clock)

    def failed(self, model: ModelHandle, error: Exception) -> None:
        model.reset()
        model.fault = error.with_traceback(None) if isinstance(error, OUTAGES) else None
        if isinstance(error, NoSuchModel):
            model.unload()
        if isinstance(error, OUTAGES):
            model.resume_at = self._clock.now() + model.backoff.delay()
            # A model that was found by a pattern, and then deleted, is not waited for.
            if model.store.model in self._selection.names or not isinstance(error, NoSuchModel):
                self._outages.waiting(self._who(model), error)
        elif isinstance(error, SetupError) and self._selection.is_one_model:
            raise error  # nothing else depends on this worker, and its supervisor should know
        else:
            self._pause(model, error)

    def succeeded(self, model: ModelHandle, made_progress: bool) -> None:
        if model.fault:
            model.fault = None
            model.backoff.reset()
            self._outages.resumed(self._who(model))
        if model.paused and made_progress:
            model.paused = ""
            model.pause_backoff.reset()
            model.outbox.append(model.consumer.resume())
            log.info("%s is no longer paused", self._who(model))

    def forget(self, model: ModelHandle) -> None:
        self._outages.forget(self._who(model))

    def _pause(self, model: ModelHandle, error: Exception) -> None:
        reason = str(error) if isinstance(error, TallybayesError) else origin(error)
        if reason != model.paused:
            log.error("%s is paused, and its entries wait: %s", self._who(model), reason)
        model.paused = reason
        model.unload()
        model.batch_size = min(model.batch_size, model.tuning.first_batch)
        model.resume_at = self._clock.now() + model.pause_backoff.delay()
        with suppress(TallybayesError):
            lapses_in = int(2 * model.tuning.longest_pause_s) + 10
            model.store.link.run(model.consumer.pause(reason, lapses_in))

    def _who(self, model: ModelHandle) -> str:
        return f"the {self._role} of {model.store.model}"


# The loop of one role, for any number of models. All waiting happens here.
#
# A model is *active* while it has entries, chores or a fault, or has had lately. Active models take
# turns, one batch each. The rest are *idle*, and a watcher wakes one when an entry comes.
#


class Scheduler:
    def __init__(
        self,
        handler: type[Handler[Any]],
        database: Database,
        selection: Selection,
        settings: Settings,
        tuning: Tuning = Tuning(),  # noqa: B008
        clock: Clock = Clock(),  # noqa: B008
        memory_share: float = 1.0,
    ) -> None:
        self.role = handler.role
        self.database = database
        self.selection = selection
        self.settings = settings
        self.beat = clock.now()  # when the loop last turned
        self.models: dict[str, ModelHandle] = {}  # replaced whole, so any thread may read it
        self.handlers: dict[str, Handler[Any]] = {}

        self._handler, self._tuning, self._clock = handler, tuning, clock
        self._name = new_consumer_name()
        self._memory = settings.replica_memory * memory_share
        self._stop = threading.Event()
        self._in_cluster = database.address.topology == "cluster"
        self._active: dict[str, ModelHandle] = {}
        self._watcher = (
            PollingWatcher(database, clock) if self._in_cluster else BlockingWatcher(database)
        )
        self._maintenance = Maintenance(database, tuning, clock)
        self._faults = FaultPolicy(self.role, selection, clock)
        self._maintain_at = self._unload_at = 0.0
        self._adopted: frozenset[str] = frozenset()
        self._adopt()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Work until told to stop or, with `drain`, until nothing is unread or pending."""
        self._stop = stop
        while not stop.is_set():
            busy = self.step(self._tuning.following_block_s if drain else self._tuning.block_s)
            if drain and not busy and self._is_drained():
                break
        self._finish()
        if drain and (paused := [m for m in self.models.values() if m.paused]):
            raise TallybayesError(
                f"the model {paused[0].store.model} is paused: {paused[0].paused}"
            )

    def step(self, wait_s: float = 0) -> bool:
        """One turn of the loop, waiting at most that long. Returns whether it got work done."""
        self.beat = self._clock.now()
        if self.selection.models is not self._adopted:
            self._adopt()
        if self.beat >= self._maintain_at:
            self._maintain()
        models = self._read(wait_s)
        return sum([self._take_turn(model, len(models) > 1) for model in models]) > 0

    def _adopt(self) -> None:
        self._adopted = wanted = self.selection.models
        for name in self.models.keys() - wanted:
            self._faults.forget(self.models[name])
            for table in (self._active, self._watcher.idle, self.handlers):
                table.pop(name, None)
        models = {name: model for name, model in self.models.items() if name in wanted}
        for name in sorted(wanted - models.keys()):
            consumer = GroupConsumer(Store(self.database, name), self._handler.stream, self._name)
            model = ModelHandle(consumer, self.settings, self._tuning, self._clock)
            models[name] = self._active[name] = model
            self.handlers[name] = self._handler(model)
        most = self._tuning.shared_batch if len(models) > 1 else self.settings.batch
        for model in models.values():
            model.max_batch = min(most, self.settings.batch)
        self.models, self._maintain_at = models, 0.0

    def _maintain(self) -> None:
        models, now = self.models.values(), self._clock.now()
        for model in self._maintenance.run(models, self._failed):
            if not self._may_idle(model, now):
                self._wake(model)
        if now >= self._unload_at and not self.selection.is_one_model:
            self._unload_at = now + self._tuning.maintenance_s / 2
            unload_surplus(models, self._memory, self.settings.unload_after, now)
        due_at = min((max(m.maintain_at, m.resume_at) for m in models), default=now + 1)
        # Those that are nearly due can wait for each other.
        self._maintain_at = (
            due_at if due_at <= now else max(due_at, now + self._tuning.maintenance_s / 10)
        )

    def _read(self, wait_s: float) -> list[ModelHandle]:
        """Send replies, wait for entries, and follow the logs. Returns whose turn it is."""
        now, watcher = self._clock.now(), self._watcher
        if watcher.accepts_models and not self.selection.is_one_model:
            for name in [name for name, m in self._active.items() if self._may_idle(m, now)]:
                watcher.idle[name] = self._active.pop(name)
        wait_s = self._read_active(self._time_to_spare(wait_s, now), now)
        if watcher.is_watching:
            for model in watcher.collect(wait_s, self._stop):
                self._wake(model)
        elif wait_s:
            self._clock.wait(self._stop, wait_s)

        models = self._available()
        if all(m.is_current and m.buffer.state is ReadState.CAUGHT_UP for m in models):
            return models
        self._call(reading.recoveries(models))
        models = self._available()
        reads = reading.reads(models)
        read = {call.models[0] for call in reads}
        stale = [m for m in models if m in read or (not m.is_current and self._has_work(m))]
        self._call(reads + reading.polls(stale))
        return self._available()

    def _read_active(self, wait_s: float, now: float) -> float:
        """Block for the active models' next entry, if that can be done. Returns the wait left."""
        models, together = self._available(), not self._in_cluster
        waiting = [m for m in models if m.is_caught_up and not m.draining]
        block_s, overdue_s = wait_s if together or len(waiting) == 1 else 0, None
        if block_s and self._watcher.is_watching:
            block_s = min(block_s, self._tuning.shared_block_s)
            overdue_s = block_s + 0.001
        latest = max(waiting, key=lambda model: model.used_at, default=None)
        polls = reading.polls([m for m in waiting if m is latest or m.is_following(now)])
        self._call(
            reading.deliveries(models) + reading.waits(waiting, block_s, together) + polls,
            overdue_s,
        )
        if not waiting:
            return wait_s
        return (
            0
            if block_s or not all(m.is_caught_up for m in waiting)
            else min(wait_s, self._tuning.poll_s)
        )

    def _take_turn(self, model: ModelHandle, shared: bool) -> int:
        handler, done = self.handlers[model.store.model], 0
        try:
            handler.end_trial()
            if model.is_loading or (not model.replica and self._has_work(model)):
                self._load(model)
            if model.is_current:
                done, retry_in = handler.handle(shared)
                model.resume_at = self._clock.now() + retry_in if retry_in else 0.0
        except Exception as error:
            self._failed(model, error)
        else:
            self._faults.succeeded(model, done > 0 or not self._has_work(model))
        return done

    def _load(self, model: ModelHandle) -> None:
        model.load()
        if not model.is_loading and self.selection.is_one_model and not model.paused:
            log.info("the %s of %s is ready", self.role, model.store.model)

    def _time_to_spare(self, wait_s: float, now: float) -> float:
        until = min(now + wait_s, self._maintain_at)
        for name, model in self._active.items():
            if model.is_maintained and self._has_work(model):
                until = min(until, model.resume_at)
            elif model.is_maintained:
                until = min(until, self.handlers[name].chores_at)
                if model.is_following(now):
                    until = min(until, now + self._tuning.following_block_s)
        return max(until - now, 0)

    def _available(self) -> list[ModelHandle]:
        now = self._clock.now()
        return [m for m in self._active.values() if m.is_maintained and m.resume_at <= now]

    def _has_work(self, model: ModelHandle) -> bool:
        return (
            not model.is_caught_up
            or model.is_loading
            or self.handlers[model.store.model].chores_at <= self._clock.now()
            or (self.selection.is_one_model and not model.replica)
        )

    def _may_idle(self, model: ModelHandle, now: float) -> bool:
        return (
            now >= max(model.used_at, model.changed_at) + self._tuning.idle_after_s
            and self.handlers[model.store.model].chores_at == math.inf
            and not (model.outbox or model.paused or self._has_work(model))
        )

    def _wake(self, model: ModelHandle) -> None:
        name = model.store.model
        if current := self.models.get(name):
            self._watcher.idle.pop(name, None)
            self._active[name] = current
            if current is not model:  # it was deleted and made again during a blocked read
                current.buffer.recover()

    def _call(self, calls: list[reading.Call], overdue_s: float | None = None) -> None:
        if calls:
            reading.run_calls(self.database, calls, self._failed, overdue_s)

    def _failed(self, model: ModelHandle, error: Exception) -> None:
        self._faults.failed(model, error)
        self._wake(model)
        self._maintain_at = min(self._maintain_at, model.resume_at)

    def _is_drained(self) -> bool:
        def is_drained(model: ModelHandle) -> bool:
            if isinstance(model.fault, NoSuchModel):
                return model.store.model not in self.selection.names
            try:
                return not self._has_work(model) and not Backlog.read(model.store, "events").oldest
            except TallybayesError:
                return False

        return all(model.paused or is_drained(model) for model in self.models.values())

    def _finish(self) -> None:
        """Deal with the entries at hand, and sign off."""
        for model in self._watcher.close():
            self._wake(model)
        self._watcher.idle.clear()
        for model in self.models.values():
            model.draining = True
        while any(model.buffer.entries for model in self._available()):
            self.step()
        models = list(self.models.values())
        leaving = [reading.Call([model], [model.consumer.leave()]) for model in models]
        reading.run_calls(self.database, reading.deliveries(models) + leaving, lambda *_: None)
        for model in models:
            model.reset()
            model.draining = False
            self._wake(model)
        self._maintain_at = 0.0
