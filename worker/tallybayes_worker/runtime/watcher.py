"""Waiting for the next entry of any idle model, at almost no cost to the busy ones."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import islice
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store.address import code_of
from tallybayes.store.connection import LONGEST_BLOCK_S
from tallybayes.store.consumer import read_entries
from tallybayes.store.database import Database
from tallybayes_worker.runtime import reading
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.tuning import Clock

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
        woken = reading.share_out(models, reply)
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
        calls = reading.waits(page, 0, together=False)
        reading.run_calls(self._database, calls, lambda model, _: model.buffer.recover())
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
