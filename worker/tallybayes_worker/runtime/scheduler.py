"""The loop of one role, for any number of models. All waiting happens here.

A model is *active* while it has entries, due work or a fault, or has had lately. Active models take
turns, one batch or slice each. The rest are *idle*, and a watcher wakes one when an entry comes.
"""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store.connection import LONGEST_BLOCK_S, Link, Node
from tallybayes.store.database import Database, Store, is_nearly_full, read_info
from tallybayes.store.streams import Backlog, GroupConsumer, new_consumer_name
from tallybayes_worker.runtime import reader
from tallybayes_worker.runtime.faults import OutageLog
from tallybayes_worker.runtime.handle import ModelState, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.parents import Parents
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning

_MOST_VISITS = 50  # at once, so that a request never waits for a thousand


@dataclass(eq=False)
class Scheduler:
    handler_class: type[Handler]
    database: Database
    selection: Selection
    settings: Settings
    tuning: Tuning = field(default_factory=Tuning)

    def __post_init__(self) -> None:
        self.role, self._now = self.handler_class.role, self.tuning.clock
        self.beat = self._now()  # when the loop last turned
        self.models: dict[str, Handler] = {}  # replaced whole, so any thread may read it
        self.parents, self._outages = Parents(self.tuning), OutageLog()
        self._name = new_consumer_name()
        self._active: dict[str, Handler] = {}
        self._in_cluster = self.database.address.topology == "cluster"
        self._watcher = (
            reader.PollingWatcher(self.database) if self._in_cluster else reader.BlockingWatcher()
        )
        self._visit_at = self._unload_at = 0.0
        self._full: dict[Node, tuple[bool, float]] = {}  # with when to look again
        self._adopt()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Work until told to stop or, with `drain`, until nothing is unread or pending."""
        while not stop.is_set():
            busy = self.step(self.tuning.following_block_s if drain else self.tuning.block_s)
            if drain and not busy and all(map(self._is_drained, self.models.values())):
                break
        self._finish()
        for name, model in self.models.items():
            if drain and model.paused:
                raise TallybayesError(f"the model {name} is paused: {model.paused}")

    def step(self, wait_s: float = 0) -> bool:
        """One turn of the loop, waiting at most that long. Returns whether it got work done."""
        self.beat = self._now()
        if self.selection.models is not self._adopted:
            self._adopt()
        if self.beat >= self._visit_at:
            self._maintain()
        self._wait(0 if self.parents.replicas and self.parents.refresh() else wait_s)
        models, done = self._catch_up(), 0
        for model in models:
            try:
                done += model.take_turn(len(models) > 1)
            except Exception as error:
                self._failed(model, error)
        return done > 0

    def _adopt(self) -> None:
        self._adopted: frozenset[str] = (wanted := self.selection.models)
        for name in self.models.keys() - wanted:
            self._outages.forget(str(self.models[name]))
            self._active.pop(name, None)
            self._watcher.idle.pop(name, None)
        models = {name: model for name, model in self.models.items() if name in wanted}
        shared = self.selection, self.settings, self.tuning, self.parents, self._outages
        for name in sorted(wanted - models.keys()):
            store = Store(self.database, name)
            consumer = GroupConsumer(store, self.handler_class.stream, self._name)
            models[name] = self._active[name] = self.handler_class(consumer, *shared)
        for model in models.values():
            model.shares_worker = len(models) > 1
            most = self.tuning.shared_batch if model.shares_worker else self.settings.batch
            model.buffer.max_batch = min(most, self.settings.batch)
        self.models, self._visit_at = models, 0.0

    # Maintenance, at a cost that does not grow with the number of models.

    def _maintain(self) -> None:
        """Visit some of the models that are due, and unload replicas."""
        now, tuning, models = self._now(), self.tuning, self.models.values()
        interval = max(tuning.maintenance_s, (len(models) - 1) / tuning.maintenance_per_s)
        due = [model for model in models if model.visit_at <= now][:_MOST_VISITS]
        calls = reader.deliveries(due)
        for model in due:
            try:
                command = model.visit(interval, self._is_nearly_full(model.store.link))
                calls.append(([model], [command], partial(self._visited, model, interval)))
            except Exception as error:
                self._failed(model, error)
        self._call(calls)
        due_at = min([model.visit_at for model in models], default=now + 1)
        # Those that are nearly due can wait for each other.
        self._visit_at = due_at if due_at <= now else max(due_at, now + tuning.maintenance_s / 10)
        if not self.selection.is_one_model and self._now() >= self._unload_at:
            self._unload_surplus()
        if parents := self.parents.replicas:
            wanted = {model.classifier.spec.parent for model in models if model.replica}
            self.parents.replicas = {name: p for name, p in parents.items() if name in wanted}

    def _visited(self, model: Handler, next_in_s: float, reply: Any) -> None:
        model.visited(reply, next_in_s)
        if not model.may_idle(self._now()):
            self._wake(model)

    def _unload_surplus(self) -> None:
        """Keep the most recently used replicas, within the budget.

        A model that has entries at hand stays, and so does the latest, however large it is.
        """
        now, room = self._now(), int(self.settings.replica_memory)
        self._unload_at = now + self.tuning.maintenance_s / 2
        loaded = [model for model in self.models.values() if model.replica]
        for rank, model in enumerate(sorted(loaded, key=lambda model: -model.used_at)):
            is_too_large = rank > 0 and model.nbytes > room
            unwanted = is_too_large or now > model.used_at + self.settings.unload_after
            if unwanted and not model.buffer.entries:
                model.unload()
            else:
                room -= model.nbytes

    def _is_nearly_full(self, link: Link) -> bool:
        full, look_at = self._full.get(node := link.node, (False, 0.0))
        if (now := self._now()) >= look_at:
            look_at = now + self.tuning.maintenance_s / 2
            with suppress(TallybayesError):
                info = read_info(link, "memory")
                full, look_at = is_nearly_full(info), look_at if info else math.inf
            self._full[node] = full, look_at
        return full

    # Reading.

    def _wait(self, wait_s: float) -> None:
        """Send replies, and wait for an entry, unless some model needs a turn sooner."""
        now, watcher, active = self._now(), self._watcher, self._active
        if not (watcher.blocked or self.selection.is_one_model):
            for name in [name for name, model in active.items() if model.may_idle(now)]:
                watcher.idle[name] = active.pop(name)
        until = min(now + wait_s, self._visit_at, *[m.next_turn_at(now) for m in active.values()])
        is_watching = bool(watcher.idle or watcher.blocked)
        wait_s = self._read_active(max(until - now, 0), is_watching, now)
        if is_watching:
            self._collect(wait_s)
        elif wait_s:
            time.sleep(wait_s)

    def _read_active(self, wait_s: float, is_watching: bool, now: float) -> float:
        """Block for the active models' next entry, if that can be done. Returns the wait left."""
        models = self._available()
        calls = reader.deliveries(models)
        if not (waiting := [m for m in models if m.is_caught_up and not m.buffer.is_closed]):
            self._call(calls)
            return wait_s
        block_s, overdue_s, polled = wait_s, None, waiting
        if len(waiting) > 1:
            latest = max(waiting, key=lambda model: model.used_at)
            polled = [model for model in waiting if model is latest or model.is_following(now)]
        if self._in_cluster and len(waiting) > 1:
            block_s = 0
            calls += [reader.wait([model]) for model in waiting]
        else:
            if block_s and is_watching:
                block_s = min(block_s, self.tuning.shared_block_s)
                overdue_s = block_s + 0.001
            calls.append(reader.wait(waiting, block_s))
        self._call(calls + reader.polls(polled), overdue_s)
        if block_s or not all(model.is_caught_up for model in waiting):
            return 0
        return min(wait_s, self.tuning.poll_s)

    def _catch_up(self) -> list[Handler]:
        """Read for those that are recovering or behind, and follow the logs that are needed.

        Returns whose turn it is.
        """
        models, live, caught_up = self._available(), ModelState.LIVE, ReadState.CAUGHT_UP
        if not [m for m in models if m.state is not live or m.buffer.state is not caught_up]:
            return models
        self._call(reader.recoveries(models))
        models, now = self._available(), self._now()
        reads = reader.reads(models)
        stale = [m for m in models if m.state is ModelState.BEHIND and m.has_work(now)]
        stale += [model for (model,), _, _ in reads if model not in stale]
        self._call(reads + reader.polls(stale))
        return self._available()

    def _collect(self, wait_s: float) -> None:
        for model in self._watcher.collect(wait_s):
            self._wake(model)

    def _call(self, calls: list[reader.Call], overdue_s: float | None = None) -> None:
        reader.run_calls(self.database, calls, self._failed, overdue_s)

    def _available(self) -> list[Handler]:
        now = self._now()
        return [model for model in self._active.values() if model.resume_at <= now]

    def _wake(self, model: Handler) -> None:
        if current := self.models.get(model.name):
            self._watcher.idle.pop(model.name, None)
            self._active[model.name] = current
            if current is not model:  # it was deleted and made again during a blocked read
                current.recover()

    def _failed(self, model: Handler, error: Exception) -> None:
        model.fail(error)
        self._wake(model)
        self._visit_at = min(self._visit_at, model.visit_at)

    # Stopping.

    def _is_drained(self, model: Handler) -> bool:
        with suppress(TallybayesError):
            return bool(model.paused or model.is_gone) or not (
                model.has_work(self._now()) or Backlog.read(model.store, "events").oldest
            )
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
        calls = reader.deliveries(models) + [([m], [m.consumer.leave()], None) for m in models]
        reader.run_calls(self.database, calls, lambda *_: None)
        for model in models:
            model.reset()
            model.buffer.is_closed = False
            self._wake(model)
        self._visit_at = 0.0
