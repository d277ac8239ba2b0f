"""What each `/v1` route does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from starlette.responses import Response

from tallybayes.client import core as publishing
from tallybayes.client.asynchronous import AsyncChannel, AsyncTransport
from tallybayes.client.core import RequestOptions
from tallybayes.data.schema import Frame
from tallybayes.errors import NoSuchModel, SetupError, SpecError, Timeout
from tallybayes.factory import fit_spec
from tallybayes.spec import Spec, changes
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store
from tallybayes.store.status import Listing, ModelStatus
from tallybayes.values import to_name
from tallybayes.wire.entries import payloads
from tallybayes_worker.http.bodies import JSON, Call, HttpError, reply
from tallybayes_worker.http.gateway import Entry, Gateway
from tallybayes_worker.http.settings import HttpSettings

T = TypeVar("T")

_QUICK_BYTES = 50_000  # a larger body is worked on in a thread, so that others are served meanwhile
_MOST_GATEWAYS = 10_000
_RESCAN_S = 60.0


class Front:
    def __init__(self, url: str, settings: HttpSettings) -> None:
        self._settings = settings
        self._database = Database(url, settings.prefix)
        self._transport = AsyncTransport(self._database.address)
        self._gateways: dict[str, Gateway] = {}
        self._scanned, self._scan_at = set[str](), 0.0

    async def close(self) -> None:
        await self._transport.close()
        self._database.close()

    async def predict(self, call: Call) -> Response:
        options = RequestOptions(
            call.flag("explain"),
            self._settings.http_timeout,
            call.count("top"),
            call.flag("keep", "1"),
        )
        body = await call.body()
        gateway = await self._gateway(call.model)
        message = await _work(gateway.decode, body)
        try:
            if message.shape == "row":
                answer = await gateway.batcher.predict(message.rows[0], options)
                return reply(answer.to_dict(), 422 if answer.error else 200)
            answers = await gateway.caller.forward(body, options)
        except Timeout:
            await gateway.refresh()  # the model may have been deleted since the last look
            raise
        # Several rows get an array, unless they were refused as a whole.
        return Response(answers + b"\n", 200 if answers.startswith(b"[") else 422, None, JSON)

    async def send_events(self, call: Call) -> Response:
        body = await call.body()
        gateway = await self._gateway(call.model)
        return await _send(call, gateway, await _work(partial(self._entries, gateway), body))

    async def label(self, call: Call) -> Response:
        fields = await call.json_object('{"label": "billing"}')
        gateway = await self._gateway(call.model)
        if fields.keys() != {"label"} or not to_name(fields["label"]):
            raise HttpError(422, 'the body must hold a label and no more: {"label": "billing"}')
        id_field = publishing.id_field(gateway.spec, call.model)
        event = publishing.label_fields(id_field, call.id, fields["label"])
        return await _send(call, gateway, [(event, 1)])

    async def forget(self, call: Call) -> Response:
        gateway = await self._gateway(call.model)
        event = publishing.forget_fields(publishing.id_field(gateway.spec, call.model), call.id)
        return await _send(call, gateway, [(event, 1)])

    async def create(self, call: Call) -> Response:
        fields = await call.json_object('{"label": "team", "features": {"subject": "text"}}')
        channel = self._channel(call.model, status_if_invalid=400)
        stored, is_new = await channel.in_thread(lambda store: _create(store, Spec.of(fields)))
        self._gateways.pop(call.model, None)
        report = {"model": call.model, "created": is_new, "spec": stored.stored()}
        return reply(report, 201 if is_new else 200)

    async def status(self, call: Call) -> Response:
        return reply((await self._channel(call.model).in_thread(ModelStatus.read)).to_dict())

    async def delete(self, call: Call) -> Response:
        await self._channel(call.model).in_thread(catalog.delete)
        self._gateways.pop(call.model, None)
        return reply({"model": call.model, "deleted": True})

    async def list_models(self, _: Call) -> Response:
        listing = await self._transport.in_thread(self._listing)
        return reply([status.to_dict() for status in listing.models])

    async def _gateway(self, model: str) -> Gateway:
        """Only models that exist get one."""
        if not (gateway := self._gateways.get(model)):
            channel = self._channel(model)
            if not (spec := await publishing.read_spec(channel)):
                raise channel.store.absent()
            if len(self._gateways) >= _MOST_GATEWAYS:
                del self._gateways[next(iter(self._gateways))]
            return self._gateways.setdefault(model, Gateway(channel, spec, self._settings))
        if not gateway.is_fresh:
            await gateway.refresh()
        return gateway

    def _channel(self, model: str, status_if_invalid: int = 404) -> AsyncChannel:
        try:
            return AsyncChannel(Store(self._database, model), self._transport)
        except SetupError as error:
            raise HttpError(status_if_invalid, str(error)) from None

    def _entries(self, gateway: Gateway, body: bytes) -> list[Entry]:
        rows = gateway.decode(body).rows
        size = publishing.entry_rows(gateway.spec, self._settings.http_max_backlog)
        parts = payloads(rows.columns if isinstance(rows, Frame) else rows, size)
        return [(("_msgpack", part.data), part.rows) for part in parts]

    def _listing(self) -> Listing:
        # Only a scan of every key finds the models that are not registered, so it is seldom done.
        if time.monotonic() >= self._scan_at:
            self._scanned = catalog.scan_all(self._database).models
            self._scan_at = time.monotonic() + _RESCAN_S
        names = self._scanned | catalog.registered(self._database)
        return Listing.read(self._database, catalog.Found(names, set()))


async def _work(on: Callable[[bytes], T], body: bytes) -> T:
    return on(body) if len(body) <= _QUICK_BYTES else await asyncio.to_thread(on, body)


async def _send(call: Call, gateway: Gateway, entries: list[Entry]) -> Response:
    wait = call.flag("wait")
    return reply(await gateway.send(entries, wait), 200 if wait else 202)


def _create(store: Store, spec: Spec) -> tuple[Spec, bool]:
    try:
        return catalog.create(store, spec)
    except SpecError as error:
        with suppress(NoSuchModel):  # then the spec is at fault by itself
            stored = catalog.read_meta(store).spec
            found = changes.differences(stored, changes.inherit(spec, stored))
            raise HttpError(409, str(error), differences=found) from None
        raise
    except SetupError:
        try:
            fit_spec(spec, None)
        except SetupError as error:  # not Redis's, then: it names an encoder that is not allowed
            raise HttpError(422, str(error)) from None
        raise


# The table of `/v1` routes. The app and its OpenAPI document are both built from it.


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[[Front, Call], Awaitable[Response]]
    summary: str
    responses: dict[int, str]  # the name of each success's schema
    body: str = ""  # the name of its schema
    parameters: tuple[str, ...] = ()  # of the query
    needs_admin: bool = False


_MODEL = "/v1/models/{model}"
_SENT = {202: "Sent", 200: "Sent"}

OPERATIONS = [
    Operation(
        "POST",
        f"{_MODEL}/predict",
        Front.predict,
        "Classify a row, or an array of rows.",
        {200: "Answers"},
        body="Rows",
        parameters=("explain", "top", "keep"),
    ),
    Operation(
        "POST",
        f"{_MODEL}/events",
        Front.send_events,
        "Teach the model a labelled row, or an array of them.",
        _SENT,
        body="Rows",
        parameters=("wait",),
    ),
    Operation(
        "PUT",
        f"{_MODEL}/ids/{{id}}",
        Front.label,
        "Give or correct the label of an id.",
        _SENT,
        body="Label",
        parameters=("wait",),
    ),
    Operation(
        "DELETE",
        f"{_MODEL}/ids/{{id}}",
        Front.forget,
        "Take out and erase the row of an id.",
        _SENT,
        parameters=("wait",),
    ),
    Operation(
        "PUT",
        _MODEL,
        Front.create,
        "Create a model. If it exists with another spec, the response is 409.",
        {201: "Created", 200: "Created"},
        body="Spec",
        needs_admin=True,
    ),
    Operation("GET", _MODEL, Front.status, "Counts, accuracy and backlog.", {200: "Status"}),
    Operation(
        "DELETE",
        _MODEL,
        Front.delete,
        "Remove a model, with all that it has learned.",
        {200: "Deleted"},
        needs_admin=True,
    ),
    Operation("GET", "/v1/models", Front.list_models, "Every model's status.", {200: "Statuses"}),
]
