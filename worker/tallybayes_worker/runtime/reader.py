"""Reading the models' streams, and bringing their replicas up to date.

Changes are always read after entries, so a replica includes every commit that was made before
those entries were sent. With one model, a whole turn is one round trip: the last replies, a
blocking read, and the changes. Idle models are left to a watcher, and cost the others nothing.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tallybayes.errors import TallybayesError
from tallybayes.store.connection import LONGEST_BLOCK_S, Command, code_of
from tallybayes.store.database import Database, checked
from tallybayes.store.streams import (
    ALIVE_MS,
    BLOCKING_COUNT,
    READ_BYTES,
    GroupConsumer,
    read_entries,
)
from tallybayes_worker.runtime.handle import ModelHandle, ModelState, ReadState
from tallybayes_worker.runtime.settings import Clock

_SWEEP_S = 0.02
_SWEEP_MODELS = 50
_SHORT_STREAM_BYTES = 32 * 2**20  # four entries of the largest size, which any read may meet
_COUNT_LASTS_S = 0.5

Models = Sequence[ModelHandle]
OnFault = Callable[[ModelHandle, Exception], None]


class Call(NamedTuple):
    """Commands on behalf of some models, and what to do with the replies."""

    models: Models
    commands: Sequence[Command]
    then: Callable[..., object] = lambda *_: None


def run_calls(
    database: Database, calls: Sequence[Call], on_fault: OnFault, overdue_s: float | None = None
) -> None:
    """In one round trip to each server. After a model's fault, its later replies are dropped."""
    if not calls:
        return
    pipelines = [(call.models[0].store.link, call.commands) for call in calls]
    results = database.gather(pipelines, overdue_s)
    failed: list[ModelHandle] = []
    for (models, _, then), replies in zip(calls, results, strict=True):
        if failed and len(models) == 1 and models[0] in failed:
            continue
        try:
            then(*checked(replies))
        except Exception as error:
            if len(models) > 1:  # each will read alone, and fail alone
                _recover(models)
            else:
                failed += models
                on_fault(models[0], error)
    if failed:  # a read that was shared with others may have given them entries
        _recover(failed)


def deliveries(models: Models) -> list[Call]:
    return [Call([model], model.take_outbox()) for model in models if model.outbox]


def waits(models: Models, block_s: float, together: bool) -> list[Call]:
    """Reads for models that have caught up. In a cluster, each needs a command of its own."""
    groups = [models] if together and models else [[model] for model in models]
    return [Call(group, [_wait(group, block_s)], partial(_share_out, group)) for group in groups]


def recoveries(models: Models) -> list[Call]:
    """Reads of what Redis has pending for this consumer."""
    return [
        Call([m], m.consumer.read_pending(m.buffer.batch_size), partial(_take_pending, m))
        for m in models
        if m.buffer.state is ReadState.RECOVERING and not (m.buffer.entries or m.buffer.is_closed)
    ]


def reads(models: Models) -> list[Call]:
    """Reads for the models that have few entries at hand, and more waiting."""
    return [
        Call([m], [m.consumer.read_new(wanted)], partial(_take_new, m))
        for m in models
        if len(m.buffer.entries) <= BLOCKING_COUNT and m.state is not ModelState.SLICING
        if (wanted := min(m.buffer.room(), m.buffer.max_batch))
    ]


def polls(models: Models) -> list[Call]:
    return [Call([model], model.replica.poll(), model.follow) for model in models if model.replica]


class BlockingWatcher:
    """One read over every idle model's stream, left blocked on a connection of its own."""

    def __init__(self, database: Database) -> None:
        self.idle: dict[str, ModelHandle] = {}
        self.blocked: list[ModelHandle] = []  # in a read that is under way, which cannot be widened
        self._database = database

    def collect(self, seconds: float, stop: threading.Event) -> Models:
        """Wait at most that long. Returns the models that have entries now, or must look."""
        models = self.blocked or list(self.idle.values())
        try:
            if not self.blocked:
                node, command = models[0].store.link.node, _wait(models, LONGEST_BLOCK_S)
                self._reply, self.blocked = self._database.transport.start(node, command), models
            if not (replies := self._reply(seconds)):
                return []
        except TallybayesError as error:
            replies = [error]
        self.blocked, (reply,) = [], replies
        if isinstance(reply, Exception):
            # A stream that is deleted first unblocks the read, and the next read's error names it.
            named = [model for model in models if f"'{model.consumer.key}'" in str(reply)]
            return [] if code_of(reply) == "UNBLOCKED" else _recover(named or models)
        # One that woke for another reason has read on, so these entries would be out of order.
        woken = _share_out(models, reply)
        _recover([model for model in woken if model.store.model not in self.idle])
        return woken


class PollingWatcher:
    """For a cluster, where one read cannot span slots: it asks each idle model in turn."""

    blocked = ()

    def __init__(self, database: Database, clock: Clock) -> None:
        self.idle: dict[str, ModelHandle] = {}
        self._database, self._clock = database, clock
        self._due_at = 0.0

    def collect(self, seconds: float, stop: threading.Event) -> Models:
        if seconds:
            self._clock.wait(stop, min(seconds, self._due_at - self._clock.now()))
        if self._clock.now() < self._due_at:
            return []
        self._due_at = self._clock.now() + _SWEEP_S
        page = list(islice(self.idle.values(), _SWEEP_MODELS))
        for model in page:  # to the back of the queue
            self.idle[model.store.model] = self.idle.pop(model.store.model)
        run_calls(self._database, waits(page, 0, together=False), lambda m, _: m.recover())
        return [model for model in page if not model.is_caught_up]


def _wait(models: Models, block_s: float) -> Command:
    return read_entries([model.consumer for model in models], block_s)


def _share_out(models: Models, reply: Any) -> Models:
    """Give each model its entries from the reply to `_wait`. Returns those that got any."""
    if not reply:
        return []
    if len(models) > 1:
        by_key = {model.consumer.key.encode(): model for model in models}
        models = [by_key[key] for key, _ in reply]
    for model, (_, entries) in zip(models, reply, strict=True):
        model.receive(entries, len(entries) == BLOCKING_COUNT)
    return models


def _take_new(model: ModelHandle, reply: Any) -> None:
    model.receive(*reply)


def _take_pending(model: ModelHandle, reply: Any, pending: list[Any]) -> None:
    model.receive(*reply)
    most = model.tuning.suspect_deliveries
    model.buffer.suspects = {entry for entry, _, _, times in pending if times > most}


def _recover(models: Models) -> Models:
    for model in models:
        model.recover()
    return models


def safe_count(consumer: GroupConsumer, most: int) -> Command:
    """The reply is how many of the next entries are safe to read with no bound on their size."""
    return consumer.store.script(
        "safe_count",
        keys=[consumer.stream],
        group=consumer.group,
        consumer=consumer.name,
        count=most,
        bytes=READ_BYTES,
        short_stream=_SHORT_STREAM_BYTES,
        alive_ms=ALIVE_MS,
    )


class ReadAhead:
    """Under a backlog, a trainer reads its next entries in its commit's round trip.

    Without this the scheduler reads them between batches, and nothing else changes. Each read is
    followed by a look at the next entries' size, so the next can be a plain one. Where that look
    cannot tell, it is the slower read that bounds itself.
    """

    def __init__(self, model: ModelHandle) -> None:
        self._model = model
        self._recent: deque[int] = deque(maxlen=2)  # how many entries the last reads gave
        self._safe = 0, b"", 0.0  # the count, after which entry, and until when
        self._is_plain = False

    def commands(self, done: int) -> list[Command]:
        """To follow the commit of the first `done` entries. `receive` takes the replies."""
        model, buffer, consumer = self._model, self._model.buffer, self._model.consumer
        if not (done and (wanted := buffer.room(done))):
            return []
        look, (safe, after, until) = safe_count(consumer, 2 * buffer.batch_size), self._safe
        if after != buffer.entries[-1][0]:  # the scheduler has read since
            self._recent.extend((0, len(buffer.entries)))
            self._safe = safe, after, until = 0, buffer.entries[-1][0], 0.0
        # Each read is bounded in size, so keeping at most three bounds the buffer's.
        if len(buffer.entries) - done > sum(self._recent):
            return []
        if model.clock.now() >= until:
            safe = model.store.link.run(look)
        self._is_plain = safe > 0
        if self._is_plain:
            return [read_entries([consumer], count=min(safe, wanted)), look]
        return [consumer.read_new(min(wanted, buffer.max_batch)), look]

    def receive(self, reply: Any, safe: int) -> None:
        model = self._model
        entries, more = (reply[0][1] if reply else [], reply) if self._is_plain else reply
        model.receive(entries, more)
        self._recent.append(len(entries))
        self._safe = safe, model.buffer.entries[-1][0], model.clock.now() + _COUNT_LASTS_S
