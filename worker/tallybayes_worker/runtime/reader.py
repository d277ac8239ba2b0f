"""Reading the models' streams, and bringing their replicas up to date.

Changes are always read after entries, so a replica includes every commit that was made before
those entries were sent. With one model, a whole turn is one round trip: the last replies, a
blocking read, and the changes. Idle models are left to a watcher, and cost the others nothing.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store.connection import LONGEST_BLOCK_S, Command, code_of
from tallybayes.store.database import Database, checked
from tallybayes.store.streams import ALIVE_MS, BLOCKING_COUNT, READ_BYTES, read_entries
from tallybayes_worker.runtime.handle import ModelState, ReadState
from tallybayes_worker.runtime.handler import Handler

_SWEEP_S = 0.02
_SWEEP_MODELS = 50
_SHORT_STREAM_BYTES = 32 * 2**20  # four entries of the largest size, which any read may meet

Models = Sequence[Handler]
OnFault = Callable[[Handler, Exception], None]
# Commands on behalf of some models, and what to do with the replies.
Call = tuple[Models, Sequence[Command], Callable[..., object] | None]


def run_calls(
    database: Database, calls: Sequence[Call], on_fault: OnFault, overdue_s: float | None = None
) -> None:
    """In one round trip to each server. After a model's fault, its later replies are dropped."""
    if not calls:
        return
    pipelines = [(models[0].store.link, commands) for models, commands, _ in calls]
    results = database.gather(pipelines, overdue_s)
    failed: list[Handler] = []
    for (models, _, then), replies in zip(calls, results, strict=True):
        if failed and len(models) == 1 and models[0] in failed:
            continue
        try:
            replies = checked(replies)
            if then:
                then(*replies)
        except Exception as error:
            if len(models) > 1:  # each will read alone, and fail alone
                _recover(models)
            else:
                failed += models
                on_fault(models[0], error)
    if failed:  # a read that was shared with others may have given them entries
        _recover(failed)


def deliveries(models: Models) -> list[Call]:
    calls: list[Call] = []
    for model in models:
        if model.outbox:
            calls.append(([model], model.outbox, None))
            model.outbox = []
    return calls


def wait(models: Models, block_s: float = 0) -> Call:
    """One read for models that have caught up. In a cluster, each needs a call of its own."""
    command = read_entries([model.consumer for model in models], block_s)
    return models, [command], partial(_share_out, models)


def recoveries(models: Models) -> list[Call]:
    """Reads of what Redis has pending for this consumer."""
    return [
        ([m], m.consumer.read_pending(m.buffer.batch_size), m.receive)
        for m in models
        if m.buffer.state is ReadState.RECOVERING and not (m.buffer.entries or m.buffer.is_closed)
    ]


def reads(models: Models) -> list[Call]:
    """Reads for the models that have few entries at hand, and more waiting."""
    return [
        ([m], [m.consumer.read_new(min(wanted, m.buffer.max_batch))], m.receive)
        for m in models
        if _may_read_on(m) and len(m.buffer.entries) <= BLOCKING_COUNT
        if (wanted := 2 * m.buffer.batch_size - len(m.buffer.entries)) > 0
    ]


def polls(models: Models) -> list[Call]:
    return [([model], model.replica.poll(), model.follow) for model in models if model.replica]


@contextmanager
def reading_ahead(model: Handler, batch: int) -> Iterator[None]:
    """Under a backlog, Redis reads another batch while one of that many entries is worked out.

    Without this the scheduler reads between batches, and nothing else changes.
    """
    buffer, consumer, link = model.buffer, model.consumer, model.store.link
    if not _may_read_on(model) or len(buffer.entries) > 2 * batch:
        yield
        return
    safe = link.run(safe_count(model, buffer.batch_size))
    command = read_entries([consumer], count=safe) if safe else consumer.read_new(buffer.batch_size)
    reply_within = link.transport.start(link.node, command)
    try:
        yield
    finally:
        if not (replies := reply_within(link.address.socket_timeout)):
            raise link.address.outage(TimeoutError(), in_doubt=True)
        (reply,) = link.resolve([command], replies)
        model.receive((reply[0][1] if reply else [], reply) if safe else reply)


def safe_count(model: Handler, most: int) -> Command:
    """The reply is how many of the next entries are safe to read with no bound on their size."""
    reader = {"group": model.consumer.group, "consumer": model.consumer.name, "alive_ms": ALIVE_MS}
    bounds = {"count": most, "bytes": READ_BYTES, "short_stream": _SHORT_STREAM_BYTES}
    return model.store.script("safe_count", keys=[model.stream], **reader, **bounds)


@dataclass
class BlockingWatcher:
    """One read over every idle model's stream, left blocked on a connection of its own."""

    idle: dict[str, Handler] = field(default_factory=dict)
    blocked: Models = ()  # in a read that is under way, which cannot be widened

    def collect(self, seconds: float) -> Models:
        """Wait at most that long. Returns the models that have entries now, or must look."""
        models = self.blocked or list(self.idle.values())
        try:
            if not self.blocked:
                link, (_, (command,), _) = models[0].store.link, wait(models, LONGEST_BLOCK_S)
                self._reply_within, self.blocked = link.transport.start(link.node, command), models
            if not (replies := self._reply_within(seconds)):
                return []
        except TallybayesError as error:
            replies = [error]
        self.blocked, (reply,) = (), replies
        if isinstance(reply, Exception):
            # A stream that is deleted first unblocks the read, and the next read's error names it.
            named = [model for model in models if f"'{model.consumer.key}'" in str(reply)]
            return [] if code_of(reply) == "UNBLOCKED" else _recover(named or models)
        # One that woke for another reason has read on, so these entries would be out of order.
        woken = _share_out(models, reply)
        _recover([model for model in woken if model.name not in self.idle])
        return woken


@dataclass
class PollingWatcher:
    """For a cluster, where one read cannot span slots: it asks each idle model in turn."""

    database: Database
    idle: dict[str, Handler] = field(default_factory=dict)
    blocked: Models = ()  # never any
    _due_at: float = 0.0

    def collect(self, seconds: float) -> Models:
        if seconds:
            time.sleep(max(min(seconds, self._due_at - time.monotonic()), 0))
        if time.monotonic() < self._due_at:
            return []
        self._due_at = time.monotonic() + _SWEEP_S
        page = list(islice(self.idle.values(), _SWEEP_MODELS))
        for model in page:  # to the back of the queue
            self.idle[model.name] = self.idle.pop(model.name)
        run_calls(self.database, [wait([model]) for model in page], lambda m, _: m.recover())
        return [model for model in page if not model.is_caught_up]


def _may_read_on(model: Handler) -> bool:
    is_behind = model.buffer.state is ReadState.BEHIND and not model.buffer.is_closed
    return is_behind and model.state is not ModelState.SLICING


def _share_out(models: Models, reply: Any) -> Models:
    """Give each model its entries from the reply to `wait`. Returns those that got any."""
    if not reply:
        return []
    if len(models) > 1:
        by_key = {model.consumer.key.encode(): model for model in models}
        models = [by_key[key] for key, _ in reply]
    for model, (_, entries) in zip(models, reply, strict=True):
        model.receive((entries, len(entries) == BLOCKING_COUNT))
    return models


def _recover(models: Models) -> Models:
    for model in models:
        model.recover()
    return models
