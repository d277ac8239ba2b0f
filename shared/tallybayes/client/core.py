"""What both clients and the HTTP front do: send events, wait for their commit, and ask.

The logic is written once, as coroutines that wait only through a `Channel`. A plain one
blocks and never suspends, so `run_blocking` can run them with no event loop.
"""

import asyncio
import itertools
import json
import math
import os
import secrets
import threading
import time
from array import array
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, TypeVar, cast

from tallybayes import limits
from tallybayes.data.schema import Features, Frame, Table, as_row
from tallybayes.errors import (
    BacklogFull,
    InputError,
    PublishError,
    SetupError,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
from tallybayes.inference.sample import flatten
from tallybayes.learning.prediction import Answers, Prediction, Predictions
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.store.connection import LONGEST_BLOCK_S, Command
from tallybayes.store.database import REJECTIONS, Store
from tallybayes.store.rows import any_deferred, deferred_span
from tallybayes.store.streams import (
    Backlog,
    Stream,
    describe_pauses,
    heartbeats,
    live_workers,
    pause_commands,
)
from tallybayes.values import quote, to_name
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import TRACE_RECORDS, read_trace
from tallybayes.wire.entries import (
    Decoder,
    Message,
    Payload,
    Position,
    payloads,
    position,
)
from tallybayes.wire.replies import TOO_LARGE, decode_reply

T = TypeVar("T")
Fields = tuple[str | bytes, ...]

MAX_BACKLOG = 1_000_000  # rows
LEAST_BLOCK_S = 0.01  # that BLPOP can be told to wait: 0 is for ever

_ANY_SPEC = Spec.of({"label": "y", "features": {"x": "categorical"}})  # enough to count rows
_REMEMBERED_ENTRIES = 100_000  # by a client that has not waited for them
ROWS_FOR_ANY_SPEC = 500  # so many fit an entry and a reply, at the most features and classes
_REQUEST_TEXT_BYTES = 2**15  # so little that each reply comes well within the timeout
_IN_FLIGHT = 4  # requests of one table


class Channel:
    """The way to one model's keys, and to wait. This one blocks; `AsyncChannel` suspends."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def run(self, command: Command) -> Any:
        return (await self.pipeline([command]))[0]

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self.store.link.pipeline(commands)

    async def pop(
        self, before: list[Command], key: str, block_s: float, waited_s: float
    ) -> list[Any]:
        """Run `before`, then wait at most `block_s` for an item of a list. BLPOP's reply is last.

        `waited_s` is how long the caller has waited for that item already.
        """
        return self.store.link.pipeline([*before, ("BLPOP", key, block_s)])

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def next(self, items: Iterator[T]) -> T | None:
        """The next item of an iterator that may take long to give it."""
        return next(items, None)

    async def shield(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of work that goes on to its end, even if its caller is cancelled."""
        return await work

    def detach(self, work: Coroutine[Any, Any, Any]) -> None:
        """Have work done whose result no one needs."""
        run_blocking(work)

    async def in_thread(self, work: Callable[[Store], T]) -> T:
        """Run a rare job that blocks, in a thread that may: here, the caller's."""
        return work(self.store)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that waits only through a plain `Channel`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a blocking call tried to wait on an event loop")


# Sending events.


class RejectedRow(NamedTuple):
    row: int  # its position among the rows that were waited for, from 0
    kind: str  # as in a dead letter
    reason: str


class RejectedRows(list[RejectedRow]):
    """What `wait` returns. It is `incomplete` if others may have been rejected too."""

    incomplete = False

    @property
    def reasons(self) -> dict[str, int]:
        """How many rows were rejected for each reason, the commonest first."""
        return dict(Counter(row.reason for row in self).most_common())


class SentEntries:
    """The events that one producer has sent, and not yet waited for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each entry: the two parts of its id, and the numbers of its first row and the next's.
        # An array, since a producer that never waits keeps it full.
        self._log = array("Q")
        self._rows = self._waited_rows = 0
        self._earliest: Position | None = None  # of those that the log had no room for

    def add(self, entry: Position, rows: int) -> None:
        with self._lock:
            self._log.extend((*entry, self._rows, self._rows + rows))
            self._rows += rows
            if len(self._log) > 4 * _REMEMBERED_ENTRIES:
                self._earliest = self._earliest or (self._log[0], self._log[1])
                del self._log[: 4 * (_REMEMBERED_ENTRIES // 10)]

    async def wait(self, channel: Channel, timeout: float, while_moving: bool) -> RejectedRows:
        """Until all have taken effect. `while_moving` restarts the clock on any progress."""
        with self._lock:
            log, earliest = self._log[:], self._earliest
            start, stop = self._waited_rows, self._rows
        entries = {
            (log[at], log[at + 1]): range(log[at + 2] - start, log[at + 3] - start)
            for at in range(0, len(log), 4)
        }
        if not entries:
            return RejectedRows()
        first, last = earliest or min(entries), max(entries)

        async def is_committed(backlog: Backlog) -> bool:
            return backlog.has_passed(last) and not any_deferred(
                await channel.run(deferred_span(channel.store)), first, last
            )

        await _await_backlog(channel, is_committed, timeout, while_moving)
        rejected = await _read_rejected(channel, entries, first)
        with self._lock:  # other threads may have sent more, or waited too
            del self._log[: 4 * bisect_right(self._log[3::4], stop)]
            self._waited_rows, self._earliest = max(self._waited_rows, stop), None
        return rejected


async def _read_rejected(
    channel: Channel, entries: Mapping[Position, range], first: Position
) -> RejectedRows:
    """`first` is before all of `entries` if the earliest that were sent are no longer known."""
    records = await channel.run(("XRANGE", channel.store.key(REJECTIONS), first[0], "+"))
    # If that is the whole trace and it is full, earlier records may have been pushed out.
    found, incomplete, known_from = {}, len(records) >= TRACE_RECORDS, min(entries)
    for entry, (_, at, kind, reason) in read_trace(records):
        incomplete |= first <= entry < known_from
        rows = entries.get(entry, range(0))
        for row in rows if at is None else rows[at : at + 1]:
            found[row] = RejectedRow(row, kind, reason)
    rejected = RejectedRows(sorted(found.values()))
    rejected.incomplete = incomplete
    return rejected


class Publisher:
    """One client's events for one model."""

    def __init__(self, channel: Channel, max_backlog: float = MAX_BACKLOG) -> None:
        self.channel, self.max_backlog = channel, max_backlog
        self._events = channel.store.key("events")
        self._sent = SentEntries()

    async def send(self, fields: Fields, rows: int = 1) -> Position:
        entry = position(await self.channel.run(("XADD", self._events, "*", *fields)))
        self._sent.add(entry, rows)
        return entry

    async def wait(self, timeout: float | None) -> RejectedRows:
        seconds = 30.0 if timeout is None else check_number("timeout", timeout)
        return await self._sent.wait(self.channel, seconds, while_moving=timeout is None)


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
            self._last = await self._publisher.send(("_msgpack", payload.data), payload.rows)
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
        async def has_room(backlog: Backlog) -> bool:
            self._last = self._last or (backlog.now_ms - 1, 2**63)
            waiting = await self._counter.rows_in(backlog, self._spec)
            # Other producers add to it too, so look again well before it could be full.
            self._room = min(self._publisher.max_backlog - waiting, 100_000)
            return self._room >= rows or not waiting

        await _await_backlog(self._channel, has_room, self._stall_s, moving=True)


def entry_rows(spec: Spec | None, max_backlog: float) -> int:
    """How many rows to put in one entry."""
    if spec is None:
        return int(min(limits.ENTRY_VALUES // limits.FEATURES, max_backlog))
    is_slow = spec.adaptive or any(feature.has_vector for feature in spec.features.values())
    rows = 500 if is_slow else 4000 if spec.id_field else 7000
    return int(min(rows, limits.ENTRY_VALUES // len(spec.features), max_backlog))


def label_fields(id_field: str, id: str | int, label: object) -> Fields:
    return "_msgpack", one_row({id_field: id, LABEL_ALIAS: label})


def op_fields(op: str, id_field: str, id: str | int) -> Fields:
    return "_op", op, "_msgpack", one_row({id_field: id})


# Asking.


class RequestOptions(NamedTuple):
    """What a caller asks for, beside its rows. Rows with equal options can travel together."""

    explain: bool
    timeout: float
    top: int | None = None
    keep: bool = True
    context: str | None = None

    @property
    def fields(self) -> Command:
        fields: Command = ("_explain", 1) if self.explain else ()
        fields += ("_top", self.top) if self.top else ()
        fields += () if self.context is None else ("_context", self.context)
        return fields if self.keep else (*fields, "_keep", 0)


@dataclass(slots=True)
class _Request:
    token: bytes
    payload: Payload
    options: RequestOptions
    form: bytes = b"_msgpack"
    entry: bytes | None = None  # its id, once Redis has it
    is_abandoned: bool = False

    def decode(self, spec: Spec) -> Message:
        return Decoder(spec, requests=True).decode((self.entry, [self.form, self.payload.data]))


class Caller:
    """One client's requests to one model.

    A request that it gives up on is removed, unless its ids must keep their features. Those stay,
    so until answers come again it sends no more while over `max_backlog` rows wait.
    """

    def __init__(self, channel: Channel, max_backlog: float = MAX_BACKLOG) -> None:
        self._channel, self._max_backlog = channel, max_backlog
        self._requests = channel.store.key("requests")
        self._nonce = secrets.token_hex(8).encode()
        self._serial = itertools.count()
        self._unanswered: RowCounter | None = None  # those left in Redis since the last answer
        self._most_rows = 5000  # in one request

    async def predict(self, x: Features, options: RequestOptions) -> Prediction:
        return (await self._answers(await self._request(Payload(one_row(x), 1), options)))[0]

    async def forward(self, json: bytes, options: RequestOptions) -> bytes:
        """Send a JSON payload as it is, and return the JSON reply as it is."""
        return await self._reply(await self._request(Payload(json, 1), options, b"_json"))

    async def predict_many(self, rows: Table, options: RequestOptions) -> Predictions:
        parts = payloads(check_table(rows), await self._request_rows(options), _REQUEST_TEXT_BYTES)
        answers, waiting = [], deque[_Request]()
        try:
            while payload := await self._channel.next(parts):
                waiting.append(await self._request(payload, options))
                await self._channel.shield(self._send(waiting[-1]))
                if len(waiting) == _IN_FLIGHT:
                    answers.append(await self._answers(waiting.popleft()))
            while waiting:
                answers.append(await self._answers(waiting.popleft()))
        except (Timeout, InputError, asyncio.CancelledError):
            self._channel.detach(self._give_up(*waiting))
            raise
        return Predictions(answers)

    async def predict_few(
        self, rows: list[Features], options: RequestOptions
    ) -> Sequence[Prediction]:
        """`predict_many`, in one round trip if one request is sure to hold the rows."""
        if len(rows) <= ROWS_FOR_ANY_SPEC:
            payload = next(payloads(rows, ROWS_FOR_ANY_SPEC, _REQUEST_TEXT_BYTES))
            if payload.rows == len(rows):
                return Predictions([await self._answers(await self._request(payload, options))])
        return await self.predict_many(rows, options)

    async def _request_rows(self, options: RequestOptions) -> int:
        """How many to put in one request, so that both it and its reply are within the limits."""
        with suppress(SetupError):  # asking needs no right to read the spec
            if spec := await read_spec(self._channel):
                return min(
                    limits.EXPLAINED_ROWS // 4 if options.explain else self._most_rows,
                    limits.ENTRY_VALUES // len(spec.features),
                    limits.REPLY_PROBABILITIES // spec.max_classes,
                )
        return ROWS_FOR_ANY_SPEC

    async def _request(
        self, payload: Payload, options: RequestOptions, form: bytes = b"_msgpack"
    ) -> _Request:
        if counter := self._unanswered:
            backlog = await read_backlog(self._channel, "requests")
            waiting = await counter.rows_in(backlog, None)
            if waiting and waiting + payload.rows > self._max_backlog:
                raise BacklogFull(
                    f"about {waiting:,} rows wait for a predictor of {self._channel.store.model}, "
                    f"and the limit is {self._max_backlog:,.0f}; the request was not sent"
                )
        token = b"%b.%x.%x" % (self._nonce, os.getpid(), next(self._serial))
        return _Request(token, payload, options, form)

    def _add_command(self, request: _Request) -> Command:
        fields = ("_reply", request.token, request.form, request.payload.data)
        # NOMKSTREAM: a misspelt model name should leave nothing behind.
        return ("XADD", self._requests, "NOMKSTREAM", "*", *fields, *request.options.fields)

    async def _send(self, request: _Request) -> None:
        request.entry = await self._channel.run(self._add_command(request))

    async def _answers(self, request: _Request) -> list[Prediction] | Answers:
        answer = decode_reply(await self._reply(request))
        if not isinstance(answer, Prediction):
            return answer
        if request.payload.rows > ROWS_FOR_ANY_SPEC and str(answer.error).endswith(TOO_LARGE):
            # The model has more classes than `max_classes`, as when that was lowered.
            self._most_rows, rows = ROWS_FOR_ANY_SPEC, request.decode(_ANY_SPEC).rows
            table = rows.columns if isinstance(rows, Frame) else rows
            return list(await self.predict_many(table, request.options))
        return [answer] * request.payload.rows

    async def _reply(self, request: _Request) -> bytes:
        try:
            return await self._channel.shield(self._await_reply(request))
        finally:
            request.is_abandoned = True

    async def _await_reply(self, request: _Request) -> bytes:
        """A request that is not yet sent goes in the same round trip."""
        channel, timeout = self._channel, request.options.timeout
        key, started, waited_s = channel.store.reply_key(request.token), time.monotonic(), 0.0
        while True:
            unsent = [] if request.entry else [self._add_command(request)]
            block_s = max(min(timeout - waited_s, LONGEST_BLOCK_S), LEAST_BLOCK_S)
            *added, reply = await channel.pop(unsent, key, block_s, waited_s)
            if reply:
                self._unanswered = None
                return bytes(reply[1])
            request.entry = request.entry or added[0]
            if (waited_s := time.monotonic() - started) >= timeout or request.is_abandoned:
                await self._give_up(request)
                raise await too_slow(channel, "requests", timeout)

    async def _give_up(self, *requests: _Request) -> None:
        channel = self._channel
        with suppress(TallybayesError):
            spec = await read_spec(channel) or _ANY_SPEC
            for request in requests:
                if not request.entry:
                    continue
                message = request.decode(spec)
                must_stay = request.options.keep and _may_have_ids(message, spec)
                # It also stays if this user may not delete entries.
                withdraw = channel.store.script("withdraw", [request.entry])
                if must_stay or not await channel.run(withdraw):
                    counter = self._unanswered or RowCounter(channel, self._max_backlog, "requests")
                    counter.add(position(request.entry), len(message.rows))
                    self._unanswered = counter


def _may_have_ids(message: Message, spec: Spec) -> bool:
    rows = [message.rows.columns] if isinstance(message.rows, Frame) else message.rows
    names = {name for row in rows for name in (row if type(row) is dict else spec.features)}
    spelt = (name.decode(errors="replace") if type(name) is bytes else str(name) for name in names)
    return bool(spec.id_field and spec.fold(spec.id_field) in map(spec.fold, spelt))


# What a client can read of its model: the spec, how many rows wait, and why they do.


async def read_spec(channel: Channel) -> Spec | None:
    """As much of the model's spec as sending needs, whichever release stored it."""
    (stored,) = await channel.run(("HMGET", channel.store.key("meta"), "spec"))
    return _known_spec(stored) if stored else None


@lru_cache(256)
def _known_spec(data: bytes) -> Spec:
    stored = json.loads(data)
    try:
        return Spec.of_known(stored)
    except SpecError:  # a later release's kind of feature, or value of a setting
        names = {key: stored.get(key) for key in ("label", "id_field", "payload_field")}
        return Spec.of(names | {"features": dict.fromkeys(stored["features"], "categorical")})


async def read_backlog(channel: Channel, stream: Stream = "events") -> Backlog:
    return Backlog(*await channel.run(Backlog.command(channel.store, stream)))


async def _await_backlog(
    channel: Channel, is_ready: Callable[[Backlog], Awaitable[bool]], timeout: float, moving: bool
) -> None:
    """Look at the events' backlog until it is ready: more seldom the longer that takes.

    With `moving`, the timeout starts again whenever the trainers make progress.
    """
    started = since = time.monotonic()
    oldest = b""
    while not await is_ready(backlog := await read_backlog(channel)):
        now = time.monotonic()
        if moving and backlog.oldest != oldest:
            since, oldest = now, backlog.oldest
        if now - since >= timeout:
            raise await too_slow(channel, "events", timeout)
        await channel.sleep(min(max((now - started) / 20, 0.001), 0.05))


@dataclass(slots=True)
class _SentRun:
    """Entries that one producer sent in a row."""

    first: Position
    last: Position
    entries: int
    rows: int


class RowCounter:
    """Redis counts a backlog in entries. This estimates its rows, from what one producer sent."""

    def __init__(self, channel: Channel, limit: float, stream: Stream = "events") -> None:
        self._channel, self._key = channel, channel.store.key(stream)
        self._run_rows = limit / 1000  # small entries are noted together, to bound memory
        self._runs: deque[_SentRun] = deque()  # not known to be acknowledged

    def add(self, entry: Position, rows: int) -> None:
        if self._runs and (run := self._runs[-1]).rows < self._run_rows:
            run.last, run.entries, run.rows = entry, run.entries + 1, run.rows + rows
        else:
            self._runs.append(_SentRun(entry, entry, 1, rows))

    async def rows_in(self, backlog: Backlog, spec: Spec | None) -> int:
        """Other producers' entries are supposed to be like the oldest one."""
        runs = self._runs
        while runs and backlog.has_passed(runs[0].last):
            runs.popleft()
        rows = sum(run.rows for run in runs)
        others = backlog.unread + backlog.pending - sum(run.entries for run in runs)
        if others <= 0 or (runs and runs[0].first <= position(backlog.oldest)):
            return rows + max(others, 0)
        decoder = Decoder(spec or _ANY_SPEC)
        oldest = await self._channel.run(("XRANGE", self._key, backlog.oldest, backlog.oldest))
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


# Checking what a caller passes, so that a slip is an error and never a silent no-op.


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


def one_row(x: Features) -> bytes:
    row = as_row(x)
    # A tuple goes inside an array, so that its ready tokens are not taken for rows.
    return codec.pack(row if isinstance(row, dict) else [row])


# Several questions about one row. Each is a model, and a list of their names reaches them all.


_MOST_MODELS = 100


def model_names(text: str) -> list[str]:
    """`team,urgency` as its names, each once."""
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if len(names) > _MOST_MODELS:
        raise InputError(f"{len(names):,} models is over the limit of {_MOST_MODELS}", "limit")
    return names


def share_out(rows: Sequence[Any], specs: Sequence[Spec]) -> list[list[int]]:
    """For each model, the positions of the rows that hold its label.

    A row that holds none goes to the first model, so that it is rejected and does not vanish.
    """
    shares: list[list[int]] = [[] for _ in specs]
    for at, row in enumerate(rows):
        if isinstance(row, list):
            raise InputError("rows for several models must be objects: a tuple has only one label")
        fields = list(flatten(row)) if isinstance(row, dict) else []
        takers = [s for s, spec in zip(shares, specs, strict=True) if _holds_label(fields, spec)]
        for share in takers or shares[:1]:
            share.append(at)
    return shares


def _holds_label(fields: list[tuple[str, Any]], spec: Spec) -> bool:
    names = spec.fold(spec.label), LABEL_ALIAS
    return any(spec.fold(name) in names and not _is_missing(value, spec) for name, value in fields)


def _is_missing(value: object, spec: Spec) -> bool:
    try:
        return spec.fold(to_name(value)) in ("", *map(spec.fold, spec.missing))
    except InputError:  # an array, or a bad value: the model judges it
        return False
