"""Checking what a caller passes, so that a slip is an error and never a silent no-op."""

import asyncio
import itertools
import json
import math
import os
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, TypeVar, cast

from tallybayes import limits
from tallybayes.data.schema import Features, Table, as_row, with_label
from tallybayes.errors import (
    InputError,
    PublishError,
    SetupError,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
from tallybayes.learning.prediction import Answers, Prediction, Predictions, check_top
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.store.async_transport import AsyncTransport
from tallybayes.store.connection import LONGEST_BLOCK_S
from tallybayes.store.database import Store
from tallybayes.store.rows import any_deferred, deferred_span
from tallybayes.store.script import Command
from tallybayes.store.streams import (
    Backlog,
    Stream,
    describe_pauses,
    heartbeats,
    live_workers,
    pause_commands,
)
from tallybayes.values import quote
from tallybayes.wire import codec
from tallybayes.wire.entries import Decoder, Payload, Position, payloads, position
from tallybayes.wire.replies import decode_reply


def check_number(name: str, value: Any, least: float = -math.inf) -> float:
    if not (isinstance(value, Real) and float(value) >= least):  # which NaN is not
        wanted = "a number" if least == -math.inf else f"a number, {least:g} or more"
        raise InputError(f"{name} must be {wanted}, and is {quote(value)}")
    return float(value)


def check_table(rows: Table) -> Table:
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        raise InputError(
            f"{quote(rows)} is no table: pass rows, a dict of columns or a DataFrame", "malformed"
        )
    return rows


def as_spec(spec: Spec | Mapping[str, Any]) -> Spec:
    if not isinstance(spec, Spec | Mapping):
        raise SpecError(f"{quote(spec)} is no spec: pass a mapping, or Spec.load(path)")
    return Spec.of(spec)


def one_row(x: Features) -> bytes:
    row = as_row(x)
    # A tuple goes inside an array, so that its ready tokens are not taken for rows.
    return codec.pack(row if isinstance(row, dict) else [row])


# The two ways in which a client waits: by blocking its thread, or on an event loop.
#
# The clients' logic is written once, as coroutines that wait only through a `Channel`. Those of a
# `BlockingChannel` never suspend, so `run_blocking` can run them with no event loop.
#


T = TypeVar("T")

_AT_ONCE_S = 0.01  # the least that BLPOP can be told to wait: 0 is for ever


class Channel(ABC):
    """The way to one model's keys."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def run(self, command: Command) -> Any:
        return (await self.pipeline([command]))[0]

    @abstractmethod
    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """As `Link.pipeline`."""

    @abstractmethod
    async def pop(
        self, before: list[Command], key: str, block_s: float, waited_s: float
    ) -> list[Any]:
        """Run `before`, then wait at most `block_s` for an item of a list. BLPOP's reply is last.

        `waited_s` is how long the caller has waited for that item already.
        """

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def next(self, items: Iterator[T]) -> T | None:
        """The next item of an iterator that may take long to give it."""


class BlockingChannel(Channel):
    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self.store.link.pipeline(commands)

    async def pop(
        self, before: list[Command], key: str, block_s: float, waited_s: float
    ) -> list[Any]:
        return self.store.link.pipeline([*before, ("BLPOP", key, max(block_s, _AT_ONCE_S))])

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def next(self, items: Iterator[T]) -> T | None:
        return next(items, None)


class AsyncChannel(Channel):
    def __init__(self, store: Store, transport: AsyncTransport) -> None:
        super().__init__(store)
        self.transport = transport
        self._key = store.key("meta")

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        node = await self.transport.locate(self._key)
        return await self._resolve(commands, await self.transport.shared(node).exchange(commands))

    async def pop(
        self, before: list[Command], key: str, block_s: float, waited_s: float
    ) -> list[Any]:
        if connection := self.transport.spare(await self.transport.locate(self._key)):
            commands = [*before, ("BLPOP", key, max(block_s, _AT_ONCE_S))]
            return await self._resolve(commands, await connection.exchange(commands), blocks=True)
        # No connection is free to wait on, so look now, and again in a while.
        *replies, is_ready = await self.pipeline([*before, ("EXISTS", key)])
        if is_ready:
            return [*replies, await self.run(("BLPOP", key, _AT_ONCE_S))]
        await asyncio.sleep(min(max(waited_s / 4, 0.001), 0.25, block_s))
        return [*replies, None]

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def next(self, items: Iterator[T]) -> T | None:
        return await asyncio.to_thread(next, items, None)

    async def in_thread(self, work: Callable[[Store], T]) -> T:
        """Run a rare job that is written for the synchronous link."""
        return await self.transport.in_thread(lambda: work(self.store))

    async def _resolve(
        self, commands: Sequence[Command], replies: list[Any], blocks: bool = False
    ) -> list[Any]:
        for resend in self.store.link.resends(commands, replies, self.transport.reconnect):
            await asyncio.sleep(resend.after_s)
            # BLPOP must not wait on the shared connection. Its caller will pop again.
            again = resend.commands[:-1] if blocks else resend.commands
            with resend.noting_doubt():
                connection = self.transport.shared(await self.transport.locate(self._key))
                replies[resend.places] = await connection.exchange(again) + [None] * blocks
        return replies


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that waits only through a `BlockingChannel`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a blocking call tried to wait on an event loop")


# What a client can tell of the work that waits: how many rows, and why they are not done.


_ANY_SPEC = {"label": "y", "features": {"x": "categorical"}}  # enough to count rows


async def read_backlog(channel: Channel, stream: Stream = "events") -> Backlog:
    return Backlog(*await channel.run(Backlog.command(channel.store, stream)))


class BacklogPoll:
    """Paces repeated looks at the events' backlog: more slowly the longer it takes."""

    def __init__(self, channel: Channel, timeout: float, while_moving: bool) -> None:
        """`while_moving` restarts the clock whenever the trainers make progress."""
        self._channel, self._timeout, self._while_moving = channel, timeout, while_moving
        self._started = self._since = time.monotonic()
        self._oldest = b""

    async def pause(self, backlog: Backlog) -> None:
        """Wait until the next look is due, or raise if the time is up."""
        now = time.monotonic()
        if self._while_moving and backlog.oldest != self._oldest:
            self._since, self._oldest = now, backlog.oldest
        if now - self._since >= self._timeout:
            raise await too_slow(self._channel, "events", self._timeout)
        await self._channel.sleep(min(max((now - self._started) / 20, 0.001), 0.05))


@dataclass(slots=True)
class _Run:
    """Entries that one producer sent in a row."""

    first: Position
    last: Position
    entries: int
    rows: int


class RowCounter:
    """Redis counts a backlog in entries. This estimates its rows, from what one producer sent."""

    def __init__(self, channel: Channel, limit: float) -> None:
        self._channel = channel
        self._run_rows = limit / 1000  # small entries are noted together, to bound memory
        self._own: deque[_Run] = deque()  # not known to be committed

    def add(self, entry: Position, rows: int) -> None:
        if self._own and (run := self._own[-1]).rows < self._run_rows:
            run.last, run.entries, run.rows = entry, run.entries + 1, run.rows + rows
        else:
            self._own.append(_Run(entry, entry, 1, rows))

    async def rows_in(self, backlog: Backlog, spec: Spec | None) -> int:
        """Other producers' entries are supposed to be like the oldest one."""
        own = self._own
        while own and backlog.has_passed(own[0].last):
            own.popleft()
        rows = sum(run.rows for run in own)
        others = backlog.unread + backlog.pending - sum(run.entries for run in own)
        if others <= 0 or (own and own[0].first <= position(backlog.oldest)):
            return rows + max(others, 0)
        key, decoder = self._channel.store.key("events"), Decoder(spec or Spec.of(_ANY_SPEC))
        oldest = await self._channel.run(("XRANGE", key, backlog.oldest, backlog.oldest))
        return rows + others * max([1, *(len(decoder.decode(entry).rows) for entry in oldest)])


async def too_slow(channel: Channel, stream: Stream, waited_s: float) -> Timeout:
    """A timeout that says what to check."""
    store, worker = channel.store, "trainer" if stream == "events" else "predictor"
    nobody = f"waited {waited_s:.3g} s, and no {worker} is running for model {store.model}"
    exists, beats = await channel.pipeline([("EXISTS", store.key("meta")), heartbeats(store)])
    if not exists:
        return Timeout(f"{nobody}: {store.absent()}")
    with suppress(SetupError):  # a producer's ACL need not let it see why
        if pause := describe_pauses(await channel.pipeline(pause_commands(store))).get(worker):
            return Timeout(f"waited {waited_s:.3g} s for model {store.model}, and {pause}")
    backlog = await read_backlog(channel, stream)
    if stream == "events" and not backlog.oldest:  # so what is left is deferred
        why = await too_slow(channel, "requests", waited_s)
        return Timeout(f"a label or forget is kept until its request is answered: {why}")
    if not live_workers(beats, stream, backlog.now_ms):
        return Timeout(f"{nobody}; start one with `tallybayes serve {store.model}`")
    return Timeout(
        f"waited {waited_s:.3g} s for the {worker}s of model {store.model}, which have "
        f"{backlog.unread + backlog.pending:,} entries to go; wait longer, or add a {worker}"
    )


# Sending events: remembering what was sent, holding back under a backlog, and waiting.


MAX_BACKLOG = 1_000_000  # rows

Fields = tuple[str | bytes, ...]


class Publisher:
    """One client's events for one model."""

    def __init__(self, channel: Channel, max_backlog: float = MAX_BACKLOG) -> None:
        self.channel = channel
        self.max_backlog = check_number("max_backlog", max_backlog, least=1)
        self.spec: Spec | None = None  # as last read
        self._events = channel.store.key("events")
        self._lock = threading.Lock()
        self._unconfirmed: tuple[Position, Position] | None = None  # the first and the last

    async def learn(self, x: Features, y: object) -> None:
        await self.send("_msgpack", one_row(x if y is None else with_label(x, y)))

    async def learn_many(self, rows: Table) -> int:
        bulk = Bulk(self)
        await bulk.send(check_table(rows))
        return bulk.sent

    async def label(self, id: str | int, label: object) -> None:
        await self.send(*label_fields(await self._id_field(), id, label))

    async def forget(self, id: str | int) -> None:
        await self.send(*forget_fields(await self._id_field(), id))

    async def send(self, *fields: str | bytes) -> Position:
        entry = position(await self.channel.run(("XADD", self._events, "*", *fields)))
        with self._lock:
            first, last = self._unconfirmed or (entry, entry)
            self._unconfirmed = min(first, entry), max(last, entry)
        return entry

    async def wait(self, timeout: float | None, while_moving: bool = False) -> None:
        """Until all that was sent is committed. `while_moving` restarts the clock on progress."""
        seconds = 30.0 if timeout is None else check_number("timeout", timeout)
        if span := self._unconfirmed:
            await await_commit(self.channel, *span, seconds, while_moving or timeout is None)
            with self._lock:
                self._unconfirmed = None if self._unconfirmed == span else self._unconfirmed

    async def _id_field(self) -> str:
        if not (self.spec and self.spec.id_field):
            self.spec = await read_spec(self.channel)
        if not self.spec:
            raise self.channel.store.absent()
        return id_field(self.spec, self.channel.store.model)


class Bulk:
    """One bulk send, an entry at a time, so that it can say how far it came."""

    def __init__(self, publisher: Publisher, stall_s: float = 60.0) -> None:
        """It gives up once a full backlog has not moved for `stall_s`."""
        self.sent = self.in_flight = 0  # rows
        self._publisher, self._channel, self._stall_s = publisher, publisher.channel, stall_s
        self._spec: Spec | None = None
        self._counter = RowCounter(self._channel, publisher.max_backlog)
        self._room = 0.0  # rows that may go before the backlog is looked at again
        self._last: Position | None = None

    async def send(self, table: Table) -> None:
        if not self.sent:
            self._spec = await read_spec(self._channel)
        parts = payloads(table, entry_rows(self._spec, self._publisher.max_backlog))
        try:
            while payload := await self._channel.next(parts):
                if self._room < payload.rows:
                    await self._await_room(payload.rows)
                await self._send(payload)
        except PublishError:
            raise
        except TallybayesError as error:
            raise PublishError(str(error), self.sent) from error

    async def _send(self, payload: Payload) -> None:
        self.in_flight = payload.rows
        try:
            self._last = await self._publisher.send("_msgpack", payload.data)
        except Unavailable as error:
            if error.in_doubt and not await self._arrived(payload):
                raise PublishError(str(error), self.sent, payload.rows) from error
            self.sent += payload.rows * error.in_doubt
            raise
        self._counter.add(self._last, payload.rows)
        self._room -= payload.rows
        self.sent, self.in_flight = self.sent + payload.rows, 0

    async def _arrived(self, payload: Payload) -> bool:
        """After a lost reply, look for the entry. Not finding it proves nothing: it may be late."""
        assert self._last
        with suppress(Unavailable):
            key, after = self._channel.store.key("events"), "({}-{}".format(*self._last)
            later = await self._channel.run(("XRANGE", key, after, "+", "COUNT", 20))
            return any(fields == [b"_msgpack", payload.data] for _, fields in later)
        return False

    async def _await_room(self, rows: int) -> None:
        poll = BacklogPoll(self._channel, self._stall_s, while_moving=True)
        while True:
            backlog = await read_backlog(self._channel)
            self._last = self._last or (backlog.now_ms - 1, 2**63)
            waiting = await self._counter.rows_in(backlog, self._spec)
            # Other producers add to it too, so look again well before it could be full.
            self._room = min(self._publisher.max_backlog - waiting, 100_000)
            if self._room >= rows or not waiting:
                return
            await poll.pause(backlog)


async def await_commit(
    channel: Channel, first: Position, last: Position, timeout: float, while_moving: bool = False
) -> None:
    """Until those entries, and all between them, have taken effect."""
    poll = BacklogPoll(channel, timeout, while_moving)
    while True:
        backlog = await read_backlog(channel)
        if backlog.has_passed(last):
            deferred = await channel.run(deferred_span(channel.store))
            if not any_deferred(deferred, first, last):
                return
        await poll.pause(backlog)


async def read_spec(channel: Channel) -> Spec | None:
    """As much of the model's spec as sending needs, whichever release stored it."""
    (stored,) = await channel.run(("HMGET", channel.store.key("meta"), "spec"))
    return _known_spec(stored) if stored else None


def entry_rows(spec: Spec | None, max_backlog: float) -> int:
    """How many rows to put in one entry."""
    if spec is None:
        return int(min(5000, max_backlog))
    # In an adaptive model, each row also changes its pairs' counters.
    rows = 500 if spec.adaptive else 4000 if spec.id_field else 7000
    return int(min(rows, limits.ENTRY_VALUES // len(spec.features), max_backlog))


def id_field(spec: Spec, model: str) -> str:
    if not spec.id_field:
        raise SpecError(f"the model {model} has no id_field, so it keeps no ids")
    return spec.id_field


def label_fields(id_field: str, id: str | int, label: object) -> Fields:
    return "_msgpack", one_row({id_field: id, LABEL_ALIAS: label})


def forget_fields(id_field: str, id: str | int) -> Fields:
    return "_op", "forget", "_msgpack", one_row({id_field: id})


@lru_cache(256)
def _known_spec(data: bytes) -> Spec:
    stored = json.loads(data)
    try:
        return Spec.of_known(stored)
    except SpecError:  # a later release's kind of feature, or value of a setting
        names = {key: stored.get(key) for key in ("label", "id_field", "payload_field")}
        return Spec.of(names | {"features": dict.fromkeys(stored["features"], "categorical")})


# Sending requests, and waiting for their replies.


_REQUEST_ROWS = 5000
_IN_FLIGHT = 4  # requests of one table


class RequestOptions(NamedTuple):
    """What a caller asks for, beside its rows. Rows with equal options can travel together."""

    explain: bool
    timeout: float
    top: int | None = None
    keep: bool = True

    @classmethod
    def of(
        cls,
        explain: bool,
        timeout: float | None,
        default_timeout: float,
        top: int | None = None,
        keep: bool = True,
    ) -> "RequestOptions":
        timeout = default_timeout if timeout is None else check_number("timeout", timeout)
        return cls(bool(explain), timeout, check_top(top), bool(keep))

    @property
    def fields(self) -> Command:
        fields: Command = ("_explain", 1) if self.explain else ()
        fields += ("_top", self.top) if self.top else ()
        return fields if self.keep else (*fields, "_keep", 0)

    @property
    def max_rows(self) -> int:
        return limits.EXPLAINED_ROWS if self.explain else _REQUEST_ROWS


class _Request(NamedTuple):
    token: bytes
    rows: int
    unsent: list[Command]


class Caller:
    """One client's requests to one model."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._requests = channel.store.key("requests")
        self._nonce = secrets.token_hex(8).encode()
        self._serial = itertools.count()

    async def predict(self, x: Features, options: RequestOptions) -> Prediction:
        return (await self._collect(self._request(Payload(one_row(x), 1), options), options))[0]

    async def forward(self, json: bytes, options: RequestOptions) -> bytes:
        """Send a JSON payload as it is, and return the JSON reply as it is."""
        return await self._reply(self._request(Payload(json, 0), options, "_json"), options)

    async def predict_many(self, rows: Table, options: RequestOptions) -> Predictions:
        return await self._ask(payloads(check_table(rows), options.max_rows), options)

    async def predict_few(self, rows: list[Features], options: RequestOptions) -> Predictions:
        """For rows that are quick to encode. If one request holds them, it is one round trip."""
        parts = list(payloads(rows, options.max_rows))
        if len(parts) != 1:
            return await self._ask(iter(parts), options)
        return Predictions([await self._collect(self._request(parts[0], options), options)])

    async def _ask(self, parts: Iterator[Payload], options: RequestOptions) -> Predictions:
        answers, waiting = [], deque[_Request]()
        while payload := await self._channel.next(parts):
            request = self._request(payload, options)
            if any(await self._channel.pipeline(request.unsent)):
                request.unsent.clear()
            waiting.append(request)
            if len(waiting) == _IN_FLIGHT:
                answers.append(await self._collect(waiting.popleft(), options))
        return Predictions(answers + [await self._collect(each, options) for each in waiting])

    def _request(
        self, payload: Payload, options: RequestOptions, form: str = "_msgpack"
    ) -> _Request:
        token = b"%b.%x.%x" % (self._nonce, os.getpid(), next(self._serial))
        fields = ("_reply", token, form, payload.data, *options.fields)
        # NOMKSTREAM: a misspelt model name should leave nothing behind.
        return _Request(token, payload.rows, [("XADD", self._requests, "NOMKSTREAM", "*", *fields)])

    async def _collect(
        self, request: _Request, options: RequestOptions
    ) -> list[Prediction] | Answers:
        answer = decode_reply(await self._reply(request, options))
        return [answer] * request.rows if isinstance(answer, Prediction) else answer

    async def _reply(self, request: _Request, options: RequestOptions) -> bytes:
        """Wait for a reply. A request not yet sent goes in the same round trip."""
        channel, unsent, started, waited_s = self._channel, request.unsent, time.monotonic(), 0.0
        key = channel.store.reply_key(request.token)
        while True:
            block_s = min(options.timeout - waited_s, LONGEST_BLOCK_S)
            *sent, reply = await channel.pop(unsent, key, block_s, waited_s)
            if reply:
                return bytes(reply[1])
            if any(sent):
                unsent = []
            if (waited_s := time.monotonic() - started) >= options.timeout:
                raise await too_slow(channel, "requests", options.timeout)
