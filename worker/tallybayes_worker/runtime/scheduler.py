"""The loop of one role, for any number of models. All waiting happens here.

A model is *active* while it has entries, due work or a fault, or has had lately. Active models take
turns, one batch or slice each. The rest are *idle*, and a watcher wakes one when an entry comes.
"""

import math
import re
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from tallybayes.encoders import EncoderLoading
from tallybayes.errors import NoSuchModel, SetupError, TallybayesError
from tallybayes.store.connection import LONGEST_BLOCK_S, Node
from tallybayes.store.database import Database, Store, check_model, is_nearly_full, read_info
from tallybayes.store.streams import Backlog, GroupConsumer, new_consumer_name
from tallybayes.values import quote
from tallybayes_worker.runtime import reader
from tallybayes_worker.runtime.faults import OUTAGES, OutageLog, log, where_raised
from tallybayes_worker.runtime.handle import ModelHandle, ModelState, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.parents import ParentLoading, Parents
from tallybayes_worker.runtime.settings import Clock, Settings, Tuning

_MOST_VISITS = 50  # at once, so that a request never waits for a thousand


class Selection:
    """Which models a worker serves: those named, and those that it finds for its patterns.

    `models` is replaced whole as they come and go, so any thread may read it.
    """

    def __init__(self, wanted: Collection[str]) -> None:
        self.patterns = [_check_pattern(name) for name in wanted if re.search(r"[*?[]", name)]
        self.names = frozenset(check_model(name) for name in wanted if name not in self.patterns)
        self.is_one_model = len(self.names) == 1 and not self.patterns
        self.models = self.names
        self.streams_without_model: frozenset[str] = frozenset()

    def matching(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(n for n in names if any(fnmatchcase(n, p) for p in self.patterns))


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
        self.database, self.selection, self.settings = database, selection, settings
        self.beat = clock.now()  # when the loop last turned
        self.models: dict[str, ModelHandle] = {}  # replaced whole, so any thread may read it
        self.handlers: dict[str, Handler[Any]] = {}

        self._handler, self._tuning, self._clock = handler, tuning, clock
        self._name = new_consumer_name()
        self._stop = threading.Event()
        self._in_cluster = database.address.topology == "cluster"
        self._active: dict[str, ModelHandle] = {}
        self._watcher = (
            reader.PollingWatcher(database, clock)
            if self._in_cluster
            else reader.BlockingWatcher(database)
        )
        self._room = settings.replica_memory * memory_share
        self._visit_at = self._unload_at = 0.0
        self._full: dict[Node, tuple[bool, float]] = {}  # with when to look again
        self._outages = OutageLog()
        self.parents = Parents(database, tuning, clock)
        self._adopt()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Work until told to stop or, with `drain`, until nothing is unread or pending."""
        self._stop = stop
        while not stop.is_set():
            busy = self.step(self._tuning.following_block_s if drain else self._tuning.block_s)
            if drain and not busy and all(map(self._is_drained, self.models.values())):
                break
        self._finish()
        for name, model in self.models.items():
            if drain and model.paused:
                raise TallybayesError(f"the model {name} is paused: {model.paused}")

    def step(self, wait_s: float = 0) -> bool:
        """One turn of the loop, waiting at most that long. Returns whether it got work done."""
        self.beat = self._clock.now()
        if self.selection.models is not self._adopted:
            self._adopt()
        if self.beat >= self._visit_at:
            self._maintain()
        models, done = self._read(0 if self.parents.refresh() else wait_s), 0
        for model in models:
            done += self._take_turn(model, len(models) > 1)
        return done > 0

    def _adopt(self) -> None:
        self._adopted: frozenset[str] = (wanted := self.selection.models)
        for name in self.models.keys() - wanted:
            self._outages.forget(self._who(self.models[name]))
            for table in (self._active, self._watcher.idle, self.handlers):
                table.pop(name, None)
        models = {name: model for name, model in self.models.items() if name in wanted}
        for name in sorted(wanted - models.keys()):
            consumer = GroupConsumer(Store(self.database, name), self._handler.stream, self._name)
            model = ModelHandle(consumer, self.settings, self._tuning, self._clock, self.parents)
            models[name] = self._active[name] = model
            self.handlers[name] = self._handler(model)
        for handler in self.handlers.values():
            handler.share_worker(len(models) > 1)
        self.models = models
        self._visit_at = 0.0

    # Maintenance, at a cost that does not grow with the number of models.

    def _maintain(self) -> None:
        """Visit some of the models that are due, and unload replicas."""
        now, tuning, models = self._clock.now(), self._tuning, self.models.values()
        interval = max(tuning.maintenance_s, (len(models) - 1) / tuning.maintenance_per_s)
        due = [model for model in models if model.visit_at <= now][:_MOST_VISITS]
        calls = reader.deliveries(due)
        for model in due:
            try:
                command = model.visit(interval, self._is_nearly_full(model))
            except Exception as error:
                self._failed(model, error)
            else:
                then = partial(self._visited, model, interval)
                calls.append(reader.Call([model], [command], then))
        self._call(calls)
        due_at = min((model.visit_at for model in models), default=now + 1)
        # Those that are nearly due can wait for each other.
        self._visit_at = due_at if due_at <= now else max(due_at, now + tuning.maintenance_s / 10)
        if not self.selection.is_one_model and self._clock.now() >= self._unload_at:
            self._unload_surplus()
        if self.parents.replicas:
            loaded = (model.classifier for model in self.models.values() if model.replica)
            self.parents.keep({classifier.spec.parent for classifier in loaded})

    def _visited(self, model: ModelHandle, next_in_s: float, reply: Any) -> None:
        self.handlers[model.store.model].on_visit(model.visited(reply, next_in_s))
        if not self._may_idle(model, self._clock.now()):
            self._wake(model)

    def _unload_surplus(self) -> None:
        """Keep the most recently used replicas, within the budget.

        A model that has entries at hand stays, and so does the latest, however large it is.
        """
        now, room = self._clock.now(), self._room
        self._unload_at = now + self._tuning.maintenance_s / 2
        loaded = [model for model in self.models.values() if model.replica]
        for rank, model in enumerate(sorted(loaded, key=lambda model: -model.used_at)):
            is_too_large = rank > 0 and model.nbytes > room
            unwanted = is_too_large or now > model.used_at + self.settings.unload_after
            if unwanted and not model.buffer.entries:
                model.unload()
            else:
                room -= model.nbytes

    def _is_nearly_full(self, model: ModelHandle) -> bool:
        node, now = model.store.link.node, self._clock.now()
        full, look_at = self._full.get(node, (False, 0.0))
        if now >= look_at:
            look_at = now + self._tuning.maintenance_s / 2
            with suppress(TallybayesError):
                info = read_info(model.store.link, "memory")
                full, look_at = is_nearly_full(info), look_at if info else math.inf
            self._full[node] = full, look_at
        return full

    # Reading.

    def _read(self, wait_s: float) -> list[ModelHandle]:
        """Send replies, wait for entries, and follow the logs. Returns whose turn it is."""
        now, watcher = self._clock.now(), self._watcher
        if not (watcher.blocked or self.selection.is_one_model):
            for name in [name for name, m in self._active.items() if self._may_idle(m, now)]:
                watcher.idle[name] = self._active.pop(name)
        is_watching = bool(watcher.idle or watcher.blocked)
        wait_s = self._read_active(self._time_to_spare(wait_s, now), is_watching, now)
        if is_watching:
            self._collect(wait_s)
        elif wait_s:
            self._clock.wait(self._stop, wait_s)

        models = self._available()
        for model in models:
            if model.state is not ModelState.LIVE or model.buffer.state is not ReadState.CAUGHT_UP:
                return self._catch_up(models)
        return models

    def _read_active(self, wait_s: float, is_watching: bool, now: float) -> float:
        """Block for the active models' next entry, if that can be done. Returns the wait left."""
        models, together = self._available(), not self._in_cluster
        waiting = [m for m in models if m.is_caught_up and not m.buffer.is_closed]
        block_s, overdue_s = wait_s if together or len(waiting) == 1 else 0, None
        if block_s and is_watching:
            block_s = min(block_s, self._tuning.shared_block_s)
            overdue_s = block_s + 0.001
        polled = waiting
        if len(waiting) > 1:
            latest = max(waiting, key=lambda model: model.used_at)
            polled = [m for m in waiting if m is latest or m.is_following(now)]
        calls = reader.deliveries(models) + reader.waits(waiting, block_s, together)
        self._call(calls + reader.polls(polled), overdue_s)
        if not waiting:
            return wait_s
        if block_s or not all(m.is_caught_up for m in waiting):
            return 0
        return min(wait_s, self._tuning.poll_s)

    def _catch_up(self, models: list[ModelHandle]) -> list[ModelHandle]:
        """Read for those that are recovering or behind, and follow the logs that are needed."""
        self._call(reader.recoveries(models))
        models = self._available()
        reads = reader.reads(models)
        read = {call.models[0] for call in reads}
        stale = [
            m for m in models if m in read or (m.state is ModelState.BEHIND and self._has_work(m))
        ]
        self._call(reads + reader.polls(stale))
        return self._available()

    def _collect(self, wait_s: float) -> None:
        for model in self._watcher.collect(wait_s, self._stop):
            self._wake(model)

    def _call(self, calls: list[reader.Call], overdue_s: float | None = None) -> None:
        reader.run_calls(self.database, calls, self._failed, overdue_s)

    def _time_to_spare(self, wait_s: float, now: float) -> float:
        until = min(now + wait_s, self._visit_at)
        for name, model in self._active.items():
            if model.is_set_aside:
                continue
            if self._has_work(model):
                until = min(until, model.resume_at)
            else:
                until = min(until, self.handlers[name].due_at)
                if model.is_following(now):
                    until = min(until, now + self._tuning.following_block_s)
        return max(until - now, 0)

    # Turns.

    def _take_turn(self, model: ModelHandle, others_wait: bool) -> int:
        handler, done = self.handlers[model.store.model], 0
        try:
            handler.end_trial()
            if model.is_loading or (model.state is ModelState.UNLOADED and self._has_work(model)):
                model.load()
                if not model.is_loading and self.selection.is_one_model and not model.paused:
                    log.info("%s is ready", self._who(model))
            if model.is_current:
                done, retry_in = handler.handle(others_wait)
                if retry_in:
                    model.rest(retry_in)
        except ParentLoading:
            pass
        except EncoderLoading:
            model.rest(self._tuning.encoder_poll_s)
        except Exception as error:
            self._failed(model, error)
        else:
            if model.outage or model.paused:
                self._succeeded(model, done > 0 or not self._has_work(model))
        return done

    def _available(self) -> list[ModelHandle]:
        now = self._clock.now()
        return [m for m in self._active.values() if m.resume_at <= now and not m.is_set_aside]

    def _has_work(self, model: ModelHandle) -> bool:
        return (
            not model.is_caught_up
            or model.is_loading
            or self.handlers[model.store.model].due_at <= self._clock.now()
            or (self.selection.is_one_model and not model.replica)
        )

    def _may_idle(self, model: ModelHandle, now: float) -> bool:
        return (
            now >= max(model.used_at, model.changed_at) + self._tuning.idle_after_s
            and self.handlers[model.store.model].due_at == math.inf
            and not (model.outbox or model.paused or self._has_work(model))
        )

    def _wake(self, model: ModelHandle) -> None:
        name = model.store.model
        if current := self.models.get(name):
            self._watcher.idle.pop(name, None)
            self._active[name] = current
            if current is not model:  # it was deleted and made again during a blocked read
                current.recover()

    # Faults, by who must act.

    def _failed(self, model: ModelHandle, error: Exception) -> None:
        """Time mends an outage. Anything else is for us or the operator, so the model is paused."""
        if isinstance(error, OUTAGES):
            model.wait_out(error)
            if isinstance(error, NoSuchModel):
                model.unload()
            if not self._is_gone(model):
                self._outages.waiting(self._who(model), error)
        elif isinstance(error, SetupError) and self.selection.is_one_model:
            model.reset()
            raise error  # nothing else depends on this worker, and its supervisor should know
        else:
            reason = str(error) if isinstance(error, TallybayesError) else where_raised(error)
            if reason != model.paused:
                log.error("%s is paused, and its entries wait: %s", self._who(model), reason)
            model.pause(reason)
            with suppress(TallybayesError):
                lapses_in = int(2 * self._tuning.longest_pause_s) + 10
                model.store.link.run(model.consumer.pause(reason, lapses_in))
        self._wake(model)
        self._visit_at = min(self._visit_at, model.visit_at)

    def _succeeded(self, model: ModelHandle, made_progress: bool) -> None:
        self._outages.resumed(self._who(model))
        if model.paused and made_progress:
            log.info("%s is no longer paused", self._who(model))
        model.succeeded(made_progress)

    def _is_gone(self, model: ModelHandle) -> bool:
        """A model that was found by a pattern, and then deleted, is not waited for."""
        is_named = model.store.model in self.selection.names
        return isinstance(model.outage, NoSuchModel) and not is_named

    def _who(self, model: ModelHandle) -> str:
        return f"the {self.role} of {model.store.model}"

    # Stopping.

    def _is_drained(self, model: ModelHandle) -> bool:
        if model.paused or self._is_gone(model):
            return True
        try:
            return not self._has_work(model) and not Backlog.read(model.store, "events").oldest
        except TallybayesError:
            return False

    def _finish(self) -> None:
        """Deal with the entries at hand, and sign off."""
        if self._watcher.blocked:
            self._collect(2 * LONGEST_BLOCK_S)
        self._watcher.idle.clear()
        for model in self.models.values():
            model.buffer.is_closed = True
        while any(model.buffer.entries for model in self._available()):
            self.step()
        models = list(self.models.values())
        leaving = [reader.Call([model], [model.consumer.leave()]) for model in models]
        reader.run_calls(self.database, reader.deliveries(models) + leaving, lambda *_: None)
        for model in models:
            model.reset()
            model.buffer.is_closed = False
            self._wake(model)
        self._visit_at = 0.0


def _check_pattern(pattern: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.*?!\[\]-]{1,128}", pattern):
        raise SetupError(f"{quote(pattern)} is no pattern of model names, such as 'tenant-*'")
    return pattern
