"""Reading the streams of the models that are in use, and bringing their replicas up to date.

Changes are always read after entries, so a replica includes every commit that was made before
those entries were sent. With one model, a whole turn is one round trip: the last replies, a
blocking read, and the changes.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tallybayes.errors import TallybayesError
from tallybayes.store.address import code_of
from tallybayes.store.connection import LONGEST_BLOCK_S
from tallybayes.store.database import Database
from tallybayes.store.script import Command
from tallybayes.store.streams import BLOCKING_COUNT, read_entries
from tallybayes_worker.runtime.handle import ModelHandle, ReadState
from tallybayes_worker.runtime.settings import Clock

OnFault = Callable[[ModelHandle, Exception], None]


class Call(NamedTuple):
    """Commands on behalf of some models, and what to do with the replies."""

    models: Sequence[ModelHandle]
    commands: Sequence[Command]
    then: Callable[..., object] = lambda *_: None


def run_calls(
    database: Database, calls: Sequence[Call], on_fault: OnFault, overdue_s: float | None = None
) -> None:
    """In one round trip to each server. After a model's fault, its later replies are dropped."""
    pipelines = [(call.models[0].store.link, call.commands) for call in calls]
    results = database.gather(pipelines, overdue_s)
    failed: set[ModelHandle] = set()
    for (models, _, then), replies in zip(calls, results, strict=True):
        if failed and len(models) == 1 and models[0] in failed:
            continue
        try:
            if isinstance(replies, TallybayesError):
                raise replies
            then(*replies)
        except Exception as error:
            if len(models) > 1:  # each will read alone, and fail alone
                for model in models:
                    model.buffer.recover()
            else:
                failed.add(models[0])
                on_fault(models[0], error)
    for model in failed:  # a read that was shared with others may have given it entries
        model.buffer.recover()


def deliveries(models: Sequence[ModelHandle]) -> list[Call]:
    calls = [Call([model], model.outbox) for model in models if model.outbox]
    for (model,), _, _ in calls:
        model.outbox = []
    return calls


def waits(models: Sequence[ModelHandle], block_s: float, together: bool) -> list[Call]:
    """Reads for models that have caught up. In a cluster, each needs a command of its own."""
    groups = [models] if together and models else [[model] for model in models]
    return [
        Call(group, [read_entries([m.consumer for m in group], block_s)], partial(share_out, group))
        for group in groups
    ]


def share_out(models: Sequence[ModelHandle], reply: Any) -> list[ModelHandle]:
    """Give each model its entries from the reply to `read_entries`. Returns those that got any."""
    by_key = {model.consumer.key.encode(): model for model in models} if reply else {}
    for key, entries in reply or ():
        by_key[key].receive(entries, len(entries) == BLOCKING_COUNT)
    return [by_key[key] for key, _ in reply or ()]


def recoveries(models: Sequence[ModelHandle]) -> list[Call]:
    """Reads of what Redis says that this consumer holds."""
    return [
        Call(
            [m],
            [m.consumer.read_own(m.batch_size), m.consumer.deliveries(m.batch_size)],
            partial(_take_own, m),
        )
        for m in models
        if m.buffer.state is ReadState.RECOVERING and not (m.buffer.entries or m.draining)
    ]


def reads(models: Sequence[ModelHandle]) -> list[Call]:
    """Reads for the models that have few entries at hand, and more waiting."""
    return [
        Call([m], [m.consumer.read_new(wanted)], partial(_take_new, m))
        for m in models
        if len(m.buffer.entries) <= BLOCKING_COUNT and not m.draining
        if (wanted := min(m.buffer.room(m.batch_size, 0), m.max_batch))
    ]


def polls(models: Sequence[ModelHandle]) -> list[Call]:
    return [Call([model], model.replica.poll(), model.follow) for model in models if model.replica]


def _take_new(model: ModelHandle, reply: Any) -> None:
    model.receive(*reply)


def _take_own(model: ModelHandle, reply: Any, pending: list[Any]) -> None:
    model.receive(*reply)
    most = model.tuning.suspect_deliveries
    model.buffer.suspects = {entry for entry, _, _, times in pending if times > most}


# Waiting for the next entry of any idle model, at almost no cost to the busy ones.


_SWEEP_S = 0.02
_SWEEP_MODELS = 50


class Watcher(ABC):
    def __init__(self, database: Database) -> None:
        self.idle: dict[str, ModelHandle] = {}
        self._database = database

    @property
    def accepts_models(self) -> bool:
        return True

    @property
    def is_watching(self) -> bool:
        return bool(self.idle) or not self.accepts_models

    @abstractmethod
    def collect(self, seconds: float, stop: threading.Event) -> list[ModelHandle]:
        """Wait at most that long. Returns the models that have entries now, or must look."""

    def close(self) -> list[ModelHandle]:
        """Like `collect`, for the last time."""
        return []


class BlockingWatcher(Watcher):
    """One read over every idle stream, left blocked on a connection of its own."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._read: tuple[list[ModelHandle], Callable[[float], list[Any]]] | None = None

    @property
    def accepts_models(self) -> bool:
        return self._read is None  # a read cannot be widened once it is sent

    def collect(self, seconds: float, stop: threading.Event) -> list[ModelHandle]:
        models = self._read[0] if self._read else list(self.idle.values())
        try:
            if self._read is None:
                command = read_entries([model.consumer for model in models], LONGEST_BLOCK_S)
                self._read = (
                    models,
                    self._database.transport.start(models[0].store.link.node, command),
                )
            if not (replies := self._read[1](seconds)):
                return []
        except TallybayesError as error:
            replies = [error]
        self._read, (reply,) = None, replies
        if isinstance(reply, Exception):
            return _recovering(_concerned(models, reply))
        # One that woke for another reason has read on, so these entries would be out of order.
        woken = share_out(models, reply)
        _recovering([model for model in woken if model.store.model not in self.idle])
        return woken

    def close(self) -> list[ModelHandle]:
        return self.collect(2 * LONGEST_BLOCK_S, threading.Event()) if self._read else []


class PollingWatcher(Watcher):
    """For a cluster, where one read cannot span slots: it asks each model in turn."""

    def __init__(self, database: Database, clock: Clock) -> None:
        super().__init__(database)
        self._clock = clock
        self._due_at = 0.0

    def collect(self, seconds: float, stop: threading.Event) -> list[ModelHandle]:
        if seconds:
            self._clock.wait(stop, min(seconds, self._due_at - self._clock.now()))
        if self._clock.now() < self._due_at:
            return []
        self._due_at = self._clock.now() + _SWEEP_S
        page = list(islice(self.idle.values(), _SWEEP_MODELS))
        for model in page:  # to the back of the queue
            self.idle[model.store.model] = self.idle.pop(model.store.model)
        calls = waits(page, 0, together=False)
        run_calls(self._database, calls, lambda model, _: model.buffer.recover())
        return [model for model in page if not model.is_caught_up]


def _concerned(models: list[ModelHandle], error: Exception) -> list[ModelHandle]:
    """A stream that was deleted first unblocks the read, and the next read's error names it."""
    if code_of(error) == "UNBLOCKED":
        return []
    return [model for model in models if f"'{model.consumer.key}'" in str(error)] or models


def _recovering(models: list[ModelHandle]) -> list[ModelHandle]:
    for model in models:
        model.buffer.recover()
    return models
