"""What both clients and the HTTP front do: send events, wait for their commit, and ask.

The logic is written once, as coroutines that wait only through a `Channel`. A plain one
blocks and never suspends, so `run_blocking` can run them with no event loop.
"""

import asyncio
import itertools
import json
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
from typing import Any, NamedTuple, TypeVar, cast

from tallybayes import errors, limits
from tallybayes.data.schema import Features, Frame, Table, as_row
from tallybayes.errors import InputError, PublishError, SetupError, Timeout, Unavailable
from tallybayes.inference.sample import flatten
from tallybayes.learning.prediction import Answers, Prediction, Predictions
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.store import streams
from tallybayes.store.connection import LONGEST_BLOCK_S, Command
from tallybayes.store.database import REJECTIONS, Store
from tallybayes.store.rows import any_deferred, deferred_span
from tallybayes.store.streams import Backlog, Stream
from tallybayes.values import to_name
from tallybayes.wire import codec
from tallybayes.wire.dead_letters import TRACE_RECORDS, read_trace
from tallybayes.wire.entries import Decoder, Message, Payload, Position, payloads, position
from tallybayes.wire.replies import TOO_LARGE, decode_reply

T = TypeVar("T")

MAX_BACKLOG = 1_000_000  # rows
LEAST_BLOCK_S = 0.01  # that BLPOP can be told to wait: 0 is for ever
ROWS_FOR_ANY_SPEC = 500  # so many fit an entry and a reply, at the most features and classes

_ANY_SPEC = Spec.of({"label": "y", "features": {"x": "categorical"}})  # enough to count rows
_REMEMBERED_ENTRIES = 100_000  # by a client that has not waited for them
_REQUEST_TEXT_BYTES = 2**15  # so little that each reply comes well within the timeout
_IN_FLIGHT = 4  # requests of one table
_MOST_MODELS = 100  # in one call


@dataclass
class Channel:
    """The way to one model's keys, and to wait. This one blocks; `AsyncChannel` suspends."""

    store: Store

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self.store.link.pipeline(commands)

    async def pop(self, before: list[Command], key: str, block_s: float, waited_s: float) -> Any:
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

    async def close(self) -> None:
        self.store.database.close()

    # The rest is the same for both: it reads the spec, how many rows wait, and why they do.

    async def run(self, command: Command) -> Any:
        return (await self.pipeline([command]))[0]

    async def spec(self) -> Spec | None:
        """As much of the model's spec as sending needs, whichever release stored it."""
        (stored,) = await self.run(("HMGET", self.store.key("meta"), "spec"))
        return _known_spec(stored) if stored else None

    async def existing_spec(self) -> Spec:
        if not (spec := await self.spec()):
            raise self.store.absent()
        return spec

    async def backlog(self, stream: Stream = "events") -> Backlog:
        return Backlog(*await self.run(Backlog.command(self.store, stream)))

    async def await_backlog(
        self, is_ready: Callable[[Backlog], Awaitable[bool]], timeout: float, moving: bool = True
    ) -> None:
        """Look at the events' backlog until it is ready: more seldom the longer that takes.

        With `moving`, the timeout starts again whenever the trainers make progress.
        """
        started = since = time.monotonic()
        oldest = b""
        while not await is_ready(backlog := await self.backlog()):
            now = time.monotonic()
            if moving and backlog.oldest != oldest:
                since, oldest = now, backlog.oldest
            if now - since >= timeout:
                raise await self.too_slow("events", timeout)
            await self.sleep(min(max((now - started) / 20, 0.001), 0.05))

    async def too_slow(self, stream: Stream, waited_s: float) -> Timeout:
        """A timeout that says what to check."""
        store, worker = self.store, "trainer" if stream == "events" else "predictor"
        nobody = f"waited {waited_s:.3g} s, and no {worker} is running for model {store.model}"
        if not await self.run(("EXISTS", store.key("meta"))):
            return Timeout(f"{nobody}: {store.absent()}")
        with suppress(SetupError):  # a producer's ACL need not let it see why
            pauses = streams.describe_pauses(await self.pipeline(streams.pause_commands(store)))
            if pause := pauses.get(worker):
                return Timeout(f"waited {waited_s:.3g} s for model {store.model}, and {pause}")
        backlog, beats = await self.backlog(stream), await self.run(streams.heartbeats(store))
        if stream == "events" and not backlog.oldest:  # so what is left is deferred
            why = await self.too_slow("requests", waited_s)
            return Timeout(f"a label or forget is kept until its request is answered: {why}")
        if not streams.live_workers(beats, stream, backlog.now_ms):
            return Timeout(f"{nobody}; start one with `tallybayes serve {store.model}`")
        return Timeout(
            f"waited {waited_s:.3g} s for the {worker}s of model {store.model}, which have "
            f"{backlog.unread + backlog.pending:,} entries to go; wait longer, or add a {worker}"
        )


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that waits only through a plain `Channel`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a blocking call tried to wait on an event loop")


@lru_cache(256)
def _known_spec(data: bytes) -> Spec:
    stored = json.loads(data)
    try:
        return Spec.of_known(stored)
    except errors.SpecError:  # a later release's kind of feature, or value of a setting
        names = {key: stored.get(key) for key in ("label", "id_field", "payload_field")}
        return Spec.of(names | {"features": dict.fromkeys(stored["features"], "categorical")})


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


def one_row(x: Features, op: str = "") -> Payload:
    row = as_row(x)
    # A tuple goes inside an array, so that its ready tokens are not taken for rows.
    fields = [b"_msgpack", codec.pack(row if isinstance(row, dict) else [row])]
    return Payload([b"_op", op.encode(), *fields] if op else fields)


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


class Publisher:
    """Sends one producer's events, and remembers those that it has not yet waited for."""

    def __init__(
        self, channel: Channel, max_backlog: float = MAX_BACKLOG, makes_stream: bool = True
    ) -> None:
        self.channel, self.max_backlog = channel, max_backlog
        self._add = "XADD", channel.store.key("events"), *([] if makes_stream else ["NOMKSTREAM"])
        self._lock = threading.Lock()
        # For each entry: the two parts of its id, and the numbers of its first row and the next's.
        # An array, since a producer that never waits keeps it full.
        self._log = array("Q")
        self.sent = self._waited_for = 0  # rows
        self._earliest: Position | None = None  # of those that the log had no room for

    async def send(self, payload: Payload) -> Position:
        if not (added := await self.channel.run((*self._add, "*", *payload.fields))):
            raise self.channel.store.absent()
        entry = position(added)
        with self._lock:
            self._log.extend((*entry, self.sent, self.sent + payload.rows))
            self.sent += payload.rows
            if len(self._log) > 4 * _REMEMBERED_ENTRIES:
                self._earliest = self._earliest or (self._log[0], self._log[1])
                del self._log[: 4 * (_REMEMBERED_ENTRIES // 10)]
        return entry

    async def wait(self, timeout: float | None, stall_s: float = 30.0) -> RejectedRows:
        """Until all have taken effect. With no timeout, it gives up once the trainers stall."""
        with self._lock:
            log, earliest, start, stop = self._log[:], self._earliest, self._waited_for, self.sent
        entries = {
            (log[at], log[at + 1]): range(log[at + 2] - start, log[at + 3] - start)
            for at in range(0, len(log), 4)
        }
        if not entries:
            return RejectedRows()
        channel, first, last = self.channel, earliest or min(entries), max(entries)

        async def is_committed(backlog: Backlog) -> bool:
            return backlog.has_passed(last) and not any_deferred(
                await channel.run(deferred_span(channel.store)), first, last
            )

        moving = timeout is None
        await channel.await_backlog(is_committed, stall_s if timeout is None else timeout, moving)
        rejected = await self._read_rejected(entries, first)
        with self._lock:  # other threads may have sent more, or waited too
            del self._log[: 4 * bisect_right(self._log[3::4], stop)]
            self._waited_for, self._earliest = max(self._waited_for, stop), None
        return rejected

    async def _read_rejected(
        self, entries: Mapping[Position, range], first: Position
    ) -> RejectedRows:
        """`first` is before all of `entries` if the earliest that were sent are no longer known."""
        trace = await self.channel.run(
            ("XRANGE", self.channel.store.key(REJECTIONS), first[0], "+")
        )
        # If that is the whole trace and it is full, earlier records may have been pushed out.
        found, incomplete, known_from = {}, len(trace) >= TRACE_RECORDS, min(entries)
        for entry, (_, at, kind, reason) in read_trace(trace):
            incomplete |= first <= entry < known_from
            rows = entries.get(entry, range(0))
            for row in rows if at is None else rows[at : at + 1]:
                found[row] = RejectedRow(row, kind, reason)
        rejected = RejectedRows(sorted(found.values()))
        rejected.incomplete = incomplete
        return rejected


class Bulk:
    """One bulk send, an entry at a time, so that it can say how far it came."""

    def __init__(self, publisher: Publisher, stall_s: float = 60.0) -> None:
        """It gives up once a full backlog has not moved for `stall_s`."""
        self.sent = self.in_flight = 0  # rows
        self._publisher, self._channel, self._stall_s = publisher, publisher.channel, stall_s
        self._spec: Spec | None = None
        self._counter = RowCounter(self._channel, publisher.max_backlog)
        self._room = 0.0  # rows that may go before the backlog is looked at again
        self._last: Position = 0, 0  # no later than the entry in flight

    async def send(self, table: Table) -> None:
        if not self.sent:
            self._spec = await self._channel.spec()
        parts = payloads(table, entry_rows(self._spec, self._publisher.max_backlog))
        try:
            while payload := await self._channel.next(parts):
                if self._room < payload.rows:
                    await self._await_room(payload.rows)
                self.in_flight = payload.rows
                self._last = await self._publisher.send(payload)
                self._counter.add(self._last, payload.rows)
                self._room -= payload.rows
                self.sent, self.in_flight = self.sent + payload.rows, 0
        except errors.TallybayesError as error:
            in_doubt = self.in_flight if isinstance(error, Unavailable) and error.in_doubt else 0
            if in_doubt and payload and await self._arrived(payload):
                self.sent, in_doubt = self.sent + in_doubt, 0
            raise PublishError(str(error), self.sent, in_doubt) from error

    async def _arrived(self, payload: Payload) -> bool:
        """After a lost reply, look for the entry. Not finding it proves nothing: it may be late."""
        with suppress(errors.TallybayesError):
            key, after = self._channel.store.key("events"), "({}-{}".format(*self._last)
            later = await self._channel.run(("XRANGE", key, after, "+", "COUNT", 20))
            return any(fields == payload.fields for _, fields in later)
        return False

    async def _await_room(self, rows: int) -> None:
        async def has_room(backlog: Backlog) -> bool:
            self._last = self._last if self.sent else (backlog.now_ms - 1, 2**63)
            waiting = await self._counter.rows_in(backlog, self._spec)
            # Other producers add to it too, so look again well before it could be full.
            self._room = min(self._publisher.max_backlog - waiting, 100_000)
            return self._room >= rows or not waiting

        await self._channel.await_backlog(has_room, self._stall_s)


def entry_rows(spec: Spec | None, max_backlog: float) -> int:
    """How many rows to put in one entry."""
    if spec is None:
        return int(min(limits.ENTRY_VALUES // limits.FEATURES, max_backlog))
    is_slow = spec.adaptive or any(feature.has_vector for feature in spec.features.values())
    rows = 500 if is_slow else 4000 if spec.id_field else 7000
    return int(min(rows, limits.ENTRY_VALUES // len(spec.features), max_backlog))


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
    payload: Payload
    options: RequestOptions
    add: Command  # which sends it
    reply_key: str
    entry: bytes | None = None  # its id, once Redis has it
    is_abandoned: bool = False

    def decode(self, spec: Spec) -> Message:
        return Decoder(spec, requests=True).decode((self.entry, self.payload.fields))


class Caller:
    """One client's requests to one model.

    A request that it gives up on is removed, unless its ids must keep their features. Those stay,
    so until answers come again it sends no more while over `max_backlog` rows wait.
    """

    def __init__(self, channel: Channel, max_backlog: float = MAX_BACKLOG) -> None:
        self._channel, self._max_backlog = channel, max_backlog
        self._nonce, self._serial = secrets.token_hex(8).encode(), itertools.count()
        self._unanswered: RowCounter | None = None  # those left in Redis since the last answer
        self._most_rows = 5000  # in one request

    async def predict(self, x: Features, options: RequestOptions) -> Prediction:
        return (await self._answers(await self._request(one_row(x), options)))[0]

    async def forward(self, payload: Payload, options: RequestOptions) -> bytes:
        """Send a payload as it is, and return the reply as it is."""
        return await self._reply(await self._request(payload, options))

    async def predict_many(self, rows: Table | Frame, options: RequestOptions) -> Predictions:
        parts = payloads(rows, await self._request_rows(options), _REQUEST_TEXT_BYTES)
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

    async def predict_few(self, rows: list[Features], options: RequestOptions) -> Predictions:
        """`predict_many`, in one round trip if one request is sure to hold the rows."""
        if len(rows) <= ROWS_FOR_ANY_SPEC:
            payload = next(payloads(rows, ROWS_FOR_ANY_SPEC, _REQUEST_TEXT_BYTES))
            if payload.rows == len(rows):
                return Predictions([await self._answers(await self._request(payload, options))])
        return await self.predict_many(rows, options)

    async def _request_rows(self, options: RequestOptions) -> int:
        """How many to put in one request, so that both it and its reply are within the limits."""
        with suppress(SetupError):  # asking needs no right to read the spec
            if spec := await self._channel.spec():
                return min(
                    limits.EXPLAINED_ROWS // 4 if options.explain else self._most_rows,
                    limits.ENTRY_VALUES // len(spec.features),
                    limits.REPLY_PROBABILITIES // spec.max_classes,
                )
        return ROWS_FOR_ANY_SPEC

    async def _request(self, payload: Payload, options: RequestOptions) -> _Request:
        store = self._channel.store
        if counter := self._unanswered:
            waiting = await counter.rows_in(await self._channel.backlog("requests"), None)
            if waiting and waiting + payload.rows > self._max_backlog:
                raise errors.BacklogFull(
                    f"about {waiting:,} rows wait for a predictor of {store.model}, "
                    f"and the limit is {self._max_backlog:,.0f}; the request was not sent"
                )
        token = b"%b.%x.%x" % (self._nonce, os.getpid(), next(self._serial))
        fields = "_reply", token, *payload.fields, *options.fields
        # NOMKSTREAM: a misspelt model name should leave nothing behind.
        add = "XADD", store.key("requests"), "NOMKSTREAM", "*", *fields
        return _Request(payload, options, add, store.reply_key(token))

    async def _send(self, request: _Request) -> None:
        request.entry = await self._channel.run(request.add)

    async def _answers(self, request: _Request) -> list[Prediction] | Answers:
        answer = decode_reply(await self._reply(request))
        if not isinstance(answer, Prediction):
            return answer
        if request.payload.rows > ROWS_FOR_ANY_SPEC and str(answer.error).endswith(TOO_LARGE):
            # The model has more classes than `max_classes`, as when that was lowered.
            self._most_rows = ROWS_FOR_ANY_SPEC
            return list(await self.predict_many(request.decode(_ANY_SPEC).rows, request.options))
        return [answer] * request.payload.rows

    async def _reply(self, request: _Request) -> bytes:
        try:
            return await self._channel.shield(self._await_reply(request))
        finally:
            request.is_abandoned = True

    async def _await_reply(self, request: _Request) -> bytes:
        """A request that is not yet sent goes in the same round trip."""
        timeout, started, waited_s = request.options.timeout, time.monotonic(), 0.0
        while True:
            unsent = [] if request.entry else [request.add]
            block_s = max(min(timeout - waited_s, LONGEST_BLOCK_S), LEAST_BLOCK_S)
            *added, reply = await self._channel.pop(unsent, request.reply_key, block_s, waited_s)
            if reply:
                self._unanswered = None
                return bytes(reply[1])
            request.entry = request.entry or added[0]
            if (waited_s := time.monotonic() - started) >= timeout or request.is_abandoned:
                await self._give_up(request)
                raise await self._channel.too_slow("requests", timeout)

    async def _give_up(self, *requests: _Request) -> None:
        channel = self._channel
        with suppress(errors.TallybayesError):
            spec = await channel.spec() or _ANY_SPEC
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


# Several questions about one row. Each is a model, and a list of their names reaches them all.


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
