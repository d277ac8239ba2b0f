"""The front's way to Redis: a gateway to each model's streams. It knows nothing of routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

from fastapi import Response

from tallybayes.client import core
from tallybayes.client.asynchronous import AsyncChannel, AsyncTransport, BatchingCaller
from tallybayes.client.core import ROWS_FOR_ANY_SPEC, RequestOptions
from tallybayes.data.schema import Frame
from tallybayes.errors import InputError, SetupError, TallybayesError, Timeout, Unavailable
from tallybayes.learning.prediction import Prediction
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store
from tallybayes.store.status import Listing
from tallybayes.wire.entries import Decoder, Message, Payload, payloads
from tallybayes.wire.replies import TOO_LARGE
from tallybayes_worker.http.access import HttpSettings
from tallybayes_worker.http.bodies import MAX_BODY, HttpError, reply, to_json

T = TypeVar("T")
Body = bytes | AsyncIterator[bytes]  # JSON, in pieces if it may be too large to hold

_FRESH_S = 0.25  # for how long a look at the spec or the backlog is trusted
_QUICK_BYTES = 50_000  # a larger body is worked on in a thread, so that others are served meanwhile
_MOST_BYTES = 4 * MAX_BODY  # of a body's copies, since each of several models gets one
_MOST_GATEWAYS = 10_000
_RESCAN_S = 60.0


class Front:
    """What all requests share: the connections, and the gateways of the models in use."""

    def __init__(self, url: str, settings: HttpSettings) -> None:
        self.settings = settings
        self._database = Database(url, settings.prefix)
        self.transport = AsyncTransport(self._database)
        self._gateways: dict[str, Gateway] = {}
        self._scanned, self._scan_at = set[str](), 0.0

    def channel(self, model: str, status_if_invalid: int = 404) -> AsyncChannel:
        try:
            return AsyncChannel(Store(self._database, model), self.transport)
        except SetupError as error:
            raise HttpError(status_if_invalid, str(error)) from None

    async def gateway(self, model: str) -> "Gateway":
        """Only models that exist get one."""
        if not (gateway := self._gateways.get(model)):
            channel = self.channel(model)
            gateway = Gateway(channel, await channel.existing_spec(), self.settings)
            if len(self._gateways) >= _MOST_GATEWAYS:
                del self._gateways[next(iter(self._gateways))]
            return self._gateways.setdefault(model, gateway)
        await gateway.refresh()
        return gateway

    def drop_gateway(self, model: str) -> None:
        self._gateways.pop(model, None)

    def listing(self, search: str, after: str, limit: int | None) -> tuple[list[Any], int]:
        """A page of the models whose names hold that text, and how many do. It blocks."""
        # Only a scan of every key finds the models that are not registered, so it is seldom done.
        if time.monotonic() >= self._scan_at:
            self._scanned = catalog.scan_all(self._database).models
            self._scan_at = time.monotonic() + _RESCAN_S
        names = self._scanned | catalog.registered(self._database)
        names = {name for name in names if search.lower() in name.lower()}
        later, models = iter(sorted(name for name in names if name > after)), list[Any]()
        total = len(names)
        # A model that is gone leaves room for another.
        while page := set(islice(later, limit and limit - len(models))):
            listing = Listing.read(self._database, catalog.Found(page, set()))
            found = [status.to_dict() for status in listing.models]
            found += [{"model": name, "error": why} for name, why in listing.unreadable.items()]
            models, total = models + found, total - len(page) + len(found)
        return sorted(models, key=lambda each: each["model"]), total


async def work_on(body: bytes, job: Callable[[], T]) -> T:
    return job() if len(body) <= _QUICK_BYTES else await asyncio.to_thread(job)


class Gateway:
    def __init__(self, channel: AsyncChannel, spec: Spec, settings: HttpSettings) -> None:
        self.channel, self.model = channel, channel.store.model
        self._max_backlog, self._timeout = settings.http_max_backlog, settings.http_timeout
        self._caller = BatchingCaller(channel, self._max_backlog)
        self._counter = core.RowCounter(channel, self._max_backlog)
        self._waiting = 0  # rows: those counted at the last look, and those let in since
        self._counted_at = -_FRESH_S
        self._adopt(spec)

    def _adopt(self, spec: Spec) -> None:
        self.spec, self._decoder, self._read_at = spec, Decoder(spec), time.monotonic()
        self._entry_rows = core.entry_rows(spec, self._max_backlog)

    async def refresh(self) -> None:
        """Read the spec again if it is stale, and raise if the model is gone."""
        if time.monotonic() > self._read_at + _FRESH_S:
            if (spec := await self.channel.existing_spec()) is not self.spec:
                self._adopt(spec)
            self._read_at = time.monotonic()

    def decode(self, body: bytes) -> Message:
        """Read a body as a worker would read that payload."""
        message = self._decoder.decode((b"0-0", [b"_json", body]))
        if message.error:
            # A copy: raising its own would make a cycle, which keeps the body until a collection.
            raise InputError(str(message.error), message.error.kind)
        return message

    async def predict(self, body: bytes, options: RequestOptions) -> tuple[int, Body]:
        """The HTTP status and the reply. Single rows travel together, and arrays as they came."""
        message = await work_on(body, lambda: self.decode(body))
        try:
            if message.shape == "row":
                answer = await self._caller.predict(message.rows[0], options)
                return 422 if answer.error else 200, to_json(answer.to_dict())
            answers = await self._caller.forward(Payload([b"_json", body]), options)
        except Timeout:
            await self.channel.existing_spec()  # it may have been deleted since the last look
            raise
        # Several rows get an array, unless they were refused as a whole.
        if answers.startswith(b"["):
            return 200, answers
        if json.loads(answers)["error"].endswith(TOO_LARGE):
            return 200, self._in_parts(message, options)
        return 422, answers

    async def _in_parts(self, message: Message, options: RequestOptions) -> AsyncIterator[bytes]:
        """The HTTP status has been sent, so a failure becomes the reply of the remaining rows."""
        failure = None
        for start in range(0, len(message.rows), ROWS_FOR_ANY_SPEC):
            rows = list(message.between(start, start + ROWS_FOR_ANY_SPEC).each_row())
            if not failure:
                try:
                    answers = await self._caller.predict_few(rows, options)
                except TallybayesError as error:
                    failure = Prediction("error", error=str(error))
            replies = map(Prediction.to_dict, [failure] * len(rows) if failure else answers)
            yield b"," if start else b"["
            yield await asyncio.to_thread(b",".join, map(to_json, replies))
        yield b"]"

    def payloads(self, rows: Sequence[Any] | Frame) -> list[Payload]:
        return list(payloads(rows, self._entry_rows))

    async def send(self, parts: Sequence[Payload], wait: bool) -> dict[str, Any]:
        """Add events in order. A failure says how many rows went before it."""
        # If the model has just been deleted, nothing must be left behind.
        publisher, in_flight = core.Publisher(self.channel, makes_stream=False), 0
        try:
            await self._admit(sum(part.rows for part in parts))
            for part in parts:
                in_flight = part.rows
                self._counter.add(await publisher.send(part), part.rows)
            report, in_flight = dict[str, Any](sent=publisher.sent), 0
            if wait:
                rejected = await publisher.wait(None, stall_s=self._timeout)
                report["rejected"] = [row._asdict() for row in rejected]
                report |= {"incomplete": True} if rejected.incomplete else {}
            return report
        except TallybayesError as error:
            in_doubt = in_flight if isinstance(error, Unavailable) and error.in_doubt else 0
            raise HttpError.of(error, self.model, sent=publisher.sent, in_doubt=in_doubt) from None

    async def _admit(self, rows: int) -> None:
        if not rows:
            return
        limit = self._max_backlog
        if self._waiting + rows > limit or time.monotonic() > self._counted_at + _FRESH_S:
            self._waiting = await self._counter.rows_in(await self.channel.backlog(), self.spec)
            self._counted_at = time.monotonic()
        if self._waiting and self._waiting + rows > limit:
            raise HttpError(
                429,
                f"about {self._waiting:,} rows wait for a trainer of {self.model}, "
                f"and {rows:,} more would pass the limit of {limit:,}; none was sent",
            )
        self._waiting += rows


# One call to several models, as in `/v1/models/team,urgency/predict`. They work at once.


async def predict_several(
    front: Front, models: str, body: bytes, options: RequestOptions
) -> Response:
    """It fails only if every model does."""

    async def ask(model: str) -> tuple[int, Body]:
        try:
            return await (await front.gateway(model)).predict(body, options)
        except TallybayesError as error:
            failure = _failure(error, model)
            return failure["http_status"], to_json(failure)

    names = _names(models, body)
    statuses, answers = zip(*await asyncio.gather(*map(ask, names)), strict=True)
    pieces = _by_name(names, answers)
    if not all(isinstance(answer, bytes) for answer in answers):
        return reply(pieces)
    by_name = b"".join([piece async for piece in pieces])
    if 200 in statuses:
        return reply(by_name)
    failures = json.loads(by_name)
    raise HttpError(statuses[0], failures[names[0]]["error"], models=failures)


async def send_to_several(front: Front, models: str, body: bytes, wait: bool) -> dict[str, Any]:
    """It fails if any model does, so that no caller takes rows for sent that were not."""

    def share_out() -> tuple[list[list[int]], list[list[Payload]]]:
        """For each model, its rows' positions in the body; and for each, those rows."""
        rows = list(gateways[0].decode(body).each_row())
        shares = core.share_out(rows, [gateway.spec for gateway in gateways])
        takers = zip(gateways, shares, strict=True)
        return shares, [gateway.payloads([rows[at] for at in share]) for gateway, share in takers]

    async def send(gateway: Gateway, positions: list[int], parts: list[Payload]) -> dict[str, Any]:
        try:
            report = await gateway.send(parts, wait)
        except TallybayesError as error:
            return _failure(error, gateway.model)
        for rejection in report.get("rejected", ()):
            rejection["row"] = positions[rejection["row"]]
        return report

    names, gateways = _names(models, body), list[Gateway]()
    for model in names:  # a misspelt name must stop the call before anything is sent
        try:
            gateways.append(await front.gateway(model))
        except TallybayesError as error:
            raise HttpError.of(error, model) from None
    sending = map(send, gateways, *await work_on(body, share_out))
    reports = dict(zip(names, await asyncio.gather(*sending), strict=True))
    for report in reports.values():
        if "error" in report:
            raise HttpError(report["http_status"], report["error"], models=reports)
    return reports


async def _by_name(names: list[str], bodies: Sequence[Body]) -> AsyncIterator[bytes]:
    for at, (name, body) in enumerate(zip(names, bodies, strict=True)):
        yield b"%b%b:" % (b"," if at else b"{", to_json(name))
        if isinstance(body, bytes):
            yield body
        else:
            async for piece in body:
                yield piece
    yield b"}"


def _names(models: str, body: bytes) -> list[str]:
    names = core.model_names(models)
    if len(body) > (most := _MOST_BYTES // len(names)):
        cause = f"for {len(names)} models, the limit of a body is {most:,} bytes; send it in parts"
        raise HttpError(413, cause)
    return names


def _failure(error: TallybayesError, model: str) -> dict[str, Any]:
    found = HttpError.of(error, model)
    return {"status": "error", "error": str(found), "http_status": found.status, **found.details}
