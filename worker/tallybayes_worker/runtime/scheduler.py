"""The loop of one role, for any number of models. All waiting happens here.

A model is *active* while it has entries, due work or a fault, or has had lately. Active models take
turns, one batch or slice each. The rest are *idle*: they cost the others nothing, and are woken
when an entry comes.

The log is always read after the entries, so a replica includes every commit that was made before
those entries were sent. With one model, a whole turn is one round trip: the last replies, a
blocking read, and the log.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store.connection import LONGEST_BLOCK_S, Command, Link, Node, code_of
from tallybayes.store.database import Database, Store, checked, is_nearly_full, read_info
from tallybayes.store.streams import BLOCKING_COUNT, GroupConsumer, new_consumer_name, read_entries
from tallybayes_worker.runtime.faults import OutageLog
from tallybayes_worker.runtime.handle import ModelState, ReadState
from tallybayes_worker.runtime.handler import Handler
from tallybayes_worker.runtime.parents import Parents
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings, Tuning

_MOST_VISITS = 50  # at once, so that a request never waits for a thousand
_SWEEP_MODELS, _SWEEP_S = 50, 0.02  # so many idle models of a cluster are polled, so often

Models = Sequence[Handler]
# Commands on behalf of some models, and what takes the replies.
Call = tuple[Models, Sequence[Command], Callable[..., object]]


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
        self._idle: dict[str, Handler] = {}
        self._blocked: Models = ()  # in a read of idle models that is under way
        self._in_cluster = self.database.address.topology == "cluster"
        self._visit_at = self._sweep_at = 0.0
        self._full: dict[Node, tuple[bool, float]] = {}  # with when to look again
        self._adopt()

    def run(self, stop: threading.Event, drain: bool = False) -> None:
        """Work until told to stop or, with `drain`, until nothing is unread or pending."""
        while not stop.is_set():
            busy = self.step(self.tuning.following_block_s if drain else self.tuning.block_s)
            if drain and not busy and all(model.is_drained() for model in self.models.values()):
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
            self._idle.pop(name, None)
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
        calls = _deliveries(due)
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
        if not self.selection.is_one_model:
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
        loaded = [model for model in self.models.values() if model.replica]
        for rank, model in enumerate(sorted(loaded, key=attrgetter("used_at"), reverse=True)):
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

    # Reading for the active models.

    def _wait(self, wait_s: float) -> None:
        """Send replies, and wait for an entry, unless some model needs a turn sooner."""
        now, active = self._now(), self._active
        if not (self._blocked or self.selection.is_one_model):  # a read cannot be widened
            for name in [name for name, model in active.items() if model.may_idle(now)]:
                self._idle[name] = active.pop(name)
        until = min(now + wait_s, self._visit_at, *[m.next_turn_at(now) for m in active.values()])
        wait_s = self._read_active(max(until - now, 0), now)
        if self._idle or self._blocked:
            self._wake(*(self._poll_idle if self._in_cluster else self._watch_idle)(wait_s))
        elif wait_s:
            time.sleep(wait_s)

    def _read_active(self, wait_s: float, now: float) -> float:
        """Block for the active models' next entry, if that can be done. Returns the wait left."""
        models = self._available()
        calls = _deliveries(models)
        waiting = [model for model in models if model.is_caught_up and not model.buffer.is_closed]
        block_s, overdue_s, polled = wait_s if waiting else 0, None, waiting
        if len(waiting) > 1:
            latest = max(waiting, key=attrgetter("used_at"))
            polled = [model for model in waiting if model is latest or model.is_following(now)]
        if self._in_cluster and len(waiting) > 1:  # one read cannot span slots
            calls, block_s = calls + [_shared_read([model]) for model in waiting], 0
        elif waiting:
            if block_s and (self._idle or self._blocked):
                block_s = min(block_s, self.tuning.shared_block_s)
                overdue_s = block_s + 0.001
            calls.append(_shared_read(waiting, block_s))
        self._call(calls + _polls(polled), overdue_s)
        if block_s or not all(model.is_caught_up for model in waiting):
            return 0
        return min(wait_s, self.tuning.poll_s) if waiting else wait_s

    def _catch_up(self) -> Models:
        """Read for those that are recovering or behind, then the logs. Returns whose turn it is."""
        models, live, caught_up = self._available(), ModelState.LIVE, ReadState.CAUGHT_UP
        if not [m for m in models if m.state is not live or m.buffer.state is not caught_up]:
            return models
        self._call([([m], read, m.receive) for m in models if (read := m.read_again())])
        models, now = self._available(), self._now()
        reads: list[Call] = [([m], read, m.receive) for m in models if (read := m.read_on())]
        stale = [m for m in models if m.state is ModelState.BEHIND and m.has_work(now)]
        self._call(reads + _polls(stale + [m for (m,), _, _ in reads if m not in stale]))
        return self._available()

    def _available(self) -> Models:
        now = self._now()
        return [model for model in self._active.values() if model.resume_at <= now]

    def _call(self, calls: list[Call], overdue_s: float | None = None) -> None:
        """One round trip to each server. After a model's fault, its later replies are dropped."""
        pipelines = [(models[0].store.link, commands) for models, commands, _ in calls]
        results = self.database.gather(pipelines, overdue_s)
        failed: list[Handler] = []
        for (models, _, then), replies in zip(calls, results, strict=True):
            try:
                if len(models) > 1 or models[0] not in failed:
                    then(*checked(replies))
            except Exception as error:
                failed += models
                if len(models) == 1:  # or else each will read alone, and fail alone
                    self._failed(models[0], error)
        for model in failed:  # a read that was shared with others may have given it entries
            model.recover()

    def _failed(self, model: Handler, error: Exception) -> None:
        model.fail(error)
        self._wake(model)
        self._visit_at = min(self._visit_at, model.visit_at)

    # Reading for the idle models. Both ways return those that have entries now, or must look.

    def _watch_idle(self, wait_s: float) -> Models:
        """One read over all their streams, which is left blocked on a connection of its own."""
        models = self._blocked or list(self._idle.values())
        try:
            if not self._blocked:
                link, consumers = models[0].store.link, [model.consumer for model in models]
                command = read_entries(consumers, LONGEST_BLOCK_S)
                self._reply_within, self._blocked = link.transport.start(link.node, command), models
            if not (replies := self._reply_within(wait_s)):
                return []
        except TallybayesError as error:
            replies = [error]
        self._blocked, (reply,) = (), replies
        if not isinstance(reply, Exception):
            woken = _share_out(models, reply)
            # One that woke for another reason has read on, so these entries would be out of order.
            in_doubt: Models = [model for model in woken if model.name not in self._idle]
        elif code_of(reply) == "UNBLOCKED":  # a stream was deleted; the next read's error names it
            return []
        else:
            woken = in_doubt = [m for m in models if f"'{m.consumer.key}'" in str(reply)] or models
        for model in in_doubt:
            model.recover()
        return woken

    def _poll_idle(self, wait_s: float) -> Models:
        """In a cluster, each is asked in turn."""
        if wait_s:
            time.sleep(max(min(wait_s, self._sweep_at - self._now()), 0))
        if self._now() < self._sweep_at:
            return []
        self._sweep_at = self._now() + _SWEEP_S
        page = list(islice(self._idle.values(), _SWEEP_MODELS))
        for model in page:  # to the back of the queue
            self._idle[model.name] = self._idle.pop(model.name)
        self._call([_shared_read([model]) for model in page])
        return [model for model in page if not model.is_caught_up]

    def _wake(self, *models: Handler) -> None:
        for model in models:
            if current := self.models.get(model.name):
                self._idle.pop(model.name, None)
                self._active[model.name] = current
                if current is not model:  # it was deleted and made again during a blocked read
                    current.recover()

    def _finish(self) -> None:
        """Deal with the entries at hand, and sign off."""
        if self._blocked:
            self._wake(*self._watch_idle(2 * LONGEST_BLOCK_S))
        self._idle.clear()
        for model in self.models.values():
            model.buffer.is_closed = True
        while any(model.buffer.entries for model in self._available()):
            self.step()
        models = self.models.values()
        self.database.gather([(m.store.link, [*m.outbox, m.consumer.leave()]) for m in models])


def _deliveries(models: Models) -> list[Call]:
    return [([model], model.take_outbox(), lambda *_: None) for model in models if model.outbox]


def _polls(models: Models) -> list[Call]:
    return [([model], model.replica.poll(), model.follow) for model in models if model.replica]


def _shared_read(models: Models, block_s: float = 0) -> Call:
    """One read for models that have caught up."""
    command = read_entries([model.consumer for model in models], block_s)
    return models, [command], partial(_share_out, models)


def _share_out(models: Models, reply: Any) -> Models:
    """Give each model its entries from such a read. Returns those that got any."""
    if not reply:
        return []
    if len(models) > 1:
        by_key = {model.consumer.key.encode(): model for model in models}
        models = [by_key[key] for key, _ in reply]
    for model, (_, entries) in zip(models, reply, strict=True):
        model.receive((entries, len(entries) == BLOCKING_COUNT))
    return models
