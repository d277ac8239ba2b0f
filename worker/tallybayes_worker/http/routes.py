"""The `/v1` routes. `/openapi.json` is made from their signatures and docstrings."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import signature
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Body, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from starlette.types import Receive, Scope

from tallybayes.client.core import RequestOptions, one_row
from tallybayes.errors import NoSuchModel, SetupError, SpecError
from tallybayes.factory import fit_spec
from tallybayes.spec import LABEL_ALIAS, Spec, changes
from tallybayes.store import catalog
from tallybayes.store.database import Store, read_meta
from tallybayes.store.replica import Replica
from tallybayes.store.review import PAGE, QueuePage, StoredId, read_id, read_queue
from tallybayes.store.rows import id_field
from tallybayes.store.status import ModelStatus, read_accuracy
from tallybayes.store.streams import newest_letters
from tallybayes.values import quote, to_name, to_text
from tallybayes.wire.codec import parse_json
from tallybayes_worker.http import schemas
from tallybayes_worker.http.access import Level
from tallybayes_worker.http.bodies import HttpError, read_body, reply
from tallybayes_worker.http.gateway import Front, predict_several, send_to_several, work_on
from tallybayes_worker.http.schemas import Count, Cursor, Id, Limit, Name, Names, Wait

Endpoint = Callable[..., Awaitable[Response]]

_TOKEN = Depends(HTTPBearer(scheme_name="token", description="Needed once the front has one."))
_OK = {200: "Successful Response"}
_SENT = {202: "Redis has the rows", 200: "With `wait`: the rows are stored"}
_CREATED = {201: "It is new", 200: "It exists with this spec"}


class Call(Request):
    """A request, with the front that serves it."""

    def __init__(self, front: Front, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self.front, self.raw_headers = front, dict(scope["headers"])

    async def body(self) -> bytes:
        stall_s = max(self.front.settings.http_timeout, 1)
        return await read_body(self.raw_headers, self.receive, stall_s)

    async def json_object(self, example: str) -> dict[str, Any]:
        if not isinstance(found := parse_json(await self.body()), dict):
            raise HttpError(422, f"the body must be a JSON object, such as {example}")
        return found


class Route(APIRoute):
    """Its endpoint takes the `Call`, then the parameters of the path, then those of the query."""

    def __init__(self, method: str, path: str, run: Endpoint, needs: Level, **docs: Any) -> None:
        super().__init__(f"/v1/models{path}", run, methods=[method], **docs)
        self.method, self.run, self.needs = method, run, needs
        self.path_regex = re.compile(self.path_regex.pattern, re.DOTALL)  # an id may hold newlines
        fields: Any = {
            name: (each.annotation, ... if each.default is each.empty else each.default)
            for name, each in signature(run).parameters.items()
            if name not in ("call", *self.param_convertors)
        }
        # A misspelt parameter is refused, as it would change nothing unseen.
        self._query: type[BaseModel] = create_model(
            "Query", __config__=ConfigDict(extra="forbid"), **fields
        )

    def read_query(self, call: Call) -> dict[str, Any]:
        text = call.scope["query_string"].decode(errors="surrogateescape")
        given = parse_qsl(text, keep_blank_values=True, errors="surrogateescape") if text else []
        try:
            return vars(self._query.model_validate(dict(given)))
        except ValidationError as error:
            fault = error.errors()[0]
        name = fault["loc"][0] if fault["loc"] else fault["input"]  # a name that is not UTF-8
        if name not in self._query.model_fields:
            cause = f"{quote(name)} is no parameter of this route; /openapi.json lists them"
            raise HttpError(400, cause)
        raise HttpError(400, f"{name}: {fault['msg'].removeprefix('Value error, ')}")


ROUTES: list[Route] = []


def route(
    method: str,
    path: str,
    response: Any,
    statuses: Mapping[int, str] = _OK,
    body: Any = None,
    needs: Level = Level.PLAIN,
) -> Callable[[Endpoint], Endpoint]:
    """Adds a route. One whose path ends in an id gets a twin, which takes the id in its query."""

    def takes_body(content: Annotated[body, Body()]) -> None:
        """Never run: it only puts the body in the document, as endpoints read their own."""

    responses: dict[int | str, Any] = {
        code: {"model": response, "description": text} for code, text in statuses.items()
    }
    docs = {
        "status_code": next(iter(statuses)),
        "responses": {**responses, "default": {"model": schemas.Error, "description": "An error"}},
        "dependencies": [_TOKEN, Depends(takes_body)] if body else [_TOKEN],
        "generate_unique_id_function": lambda route: route.name,
    }

    def add(run: Endpoint) -> Endpoint:
        ROUTES.append(Route(method, path.replace("{id}", "{id:path}"), run, needs, **docs))
        if path.endswith("/{id}"):
            about = f"{run.__doc__} It takes any id, even `.` or `..`, which a path cannot hold."
            twin = docs | {"name": f"{run.__name__}_by_query", "description": about}
            ROUTES.append(Route(method, path.removesuffix("/{id}"), run, needs, **twin))
        return run

    return add


# Asking and teaching.

_ANSWERS = schemas.Answers | dict[str, schemas.Answers | schemas.Failure]


@route("POST", "/{model}/predict", _ANSWERS, body=schemas.Rows)
async def predict(
    call: Call,
    model: Names,
    explain: schemas.Explain = False,
    top: schemas.Top = None,
    keep: schemas.Keep = True,
) -> Response:
    """Classify a row, or an array of rows. Several models respond in an object, by name."""
    front, body = call.front, await call.body()
    options = RequestOptions(explain, front.settings.http_timeout, top, keep)
    if "," in model:
        return await predict_several(front, model, body, options)
    status, answer = await (await front.gateway(model)).predict(body, options)
    return reply(answer, status)


@route("POST", "/{model}/events", schemas.Sent | dict[str, schemas.Sent], _SENT, schemas.Rows)
async def send_events(call: Call, model: Names, wait: Wait = False) -> Response:
    """Teach a labelled row, or an array. Of several models, each gets the rows with its label."""
    body = await call.body()
    if "," in model:
        return _sent(await send_to_several(call.front, model, body, wait), wait)
    gateway = await call.front.gateway(model)
    parts = await work_on(body, lambda: gateway.payloads(gateway.decode(body).rows))
    return _sent(await gateway.send(parts, wait), wait)


@route("PUT", "/{model}/ids/{id}", schemas.Sent, _SENT, schemas.LabelBody)
async def label(call: Call, model: Name, id: Id, wait: Wait = False) -> Response:
    """Give or correct the label of an id."""
    fields = await call.json_object('{"label": "billing"}')
    gateway = await call.front.gateway(model)
    if fields.keys() != {"label"} or not (
        (isinstance(fields["label"], list) and gateway.spec.multilabel) or to_name(fields["label"])
    ):
        raise HttpError(422, 'the body must hold a label and no more: {"label": "billing"}')
    row = {id_field(gateway.spec, model): _checked(id), LABEL_ALIAS: fields["label"]}
    return _sent(await gateway.send([one_row(row)], wait), wait)


@route("DELETE", "/{model}/ids/{id}", schemas.Sent, _SENT)
async def forget(call: Call, model: Name, id: Id, wait: Wait = False) -> Response:
    """Take the row of an id out of the model, and erase it."""
    return await _send_op(call, model, "forget", id, wait)


@route("DELETE", "/{model}/labels/{id}", schemas.Sent, _SENT)
async def withdraw(call: Call, model: Name, id: Id, wait: Wait = False) -> Response:
    """Take back the label of an id. Its row stays, and waits in the review queue."""
    return await _send_op(call, model, "withdraw", id, wait)


async def _send_op(call: Call, model: str, op: str, id: str, wait: bool) -> Response:
    gateway = await call.front.gateway(model)
    event = one_row({id_field(gateway.spec, model): _checked(id)}, op)
    return _sent(await gateway.send([event], wait), wait)


def _sent(report: dict[str, Any], wait: bool) -> Response:
    return reply(report, 200 if wait else 202)


def _checked(id: str) -> str:
    if not to_text(id).strip():
        raise HttpError(422, "the id is empty")
    return id


# Reading users' rows.


@route("GET", "/{model}/ids/{id}", StoredId, needs=Level.REVIEW)
async def get_id(call: Call, model: Name, id: Id) -> Response:
    """An id's row, its label, and the answer that was served."""
    if not (found := await call.front.channel(model).in_thread(partial(read_id, id=_checked(id)))):
        raise HttpError(404, f"the model {model} holds nothing for the id {quote(id)}")
    return reply(found)


@route("GET", "/{model}/review", QueuePage, needs=Level.REVIEW)
async def review(call: Call, model: Name, limit: Limit = PAGE, cursor: Cursor = None) -> Response:
    """The rows that wait for a label, oldest first."""
    return await _read(call, model, lambda store: read_queue(store, limit, cursor))


@route("POST", "/{model}/review", QueuePage, needs=Level.REVIEW)
async def reserve(
    call: Call,
    model: Name,
    reviewer: Annotated[str, Field(min_length=1, max_length=64, description="A name of its own.")],
    limit: Limit = PAGE,
    cursor: Cursor = None,
    id: Annotated[str | None, Field(min_length=1, description="Only this row, if free.")] = None,
) -> Response:
    """Reserve the oldest rows that no other reviewer has, in place of this one's earlier rows."""
    return await _read(call, model, lambda store: read_queue(store, limit, cursor, reviewer, id))


@route("GET", "/{model}/dead", schemas.DeadLetters, needs=Level.REVIEW)
async def dead(call: Call, model: Name, limit: Limit = PAGE, cursor: Cursor = None) -> Response:
    """The rows that a trainer rejected, newest first."""
    return await _read(call, model, lambda store: newest_letters(store, limit, cursor))


@route("GET", "/{model}/inspect", dict[str, Any], needs=Level.REVIEW)
async def inspect(call: Call, model: Name, top: schemas.TopValues = 20) -> Response:
    """What the model has learned, as `tallybayes inspect --json` prints it."""

    def describe(store: Store) -> dict[str, Any]:
        classifier = Replica.load(store).classifier
        return {"model": model, **classifier.describe(top), "spec": classifier.spec.stored()}

    return await _read(call, model, describe)


async def _read(call: Call, model: str, read: Callable[[Store], object]) -> Response:
    return await call.front.channel(model).in_thread(lambda store: reply(read(store)))


# Looking after models.


@route("GET", "", list[schemas.Status | schemas.Unreadable])
async def list_models(
    call: Call,
    search: Annotated[str, Field(description="Only the names that hold this, in any case.")] = "",
    after: Annotated[str, Field(description="Only the names that sort after this one.")] = "",
    limit: Annotated[Count | None, Field(description="The most models to give.")] = None,
) -> Response:
    """The models' statuses, by name. The header `X-Total-Count` says how many match `search`."""
    models, total = await call.front.transport.in_thread(call.front.listing, search, after, limit)
    return reply(models, headers={"X-Total-Count": str(total)})


@route("GET", "/{model}", schemas.Status)
async def status(call: Call, model: Name) -> Response:
    """A model's counts, accuracy and backlog."""
    return await _read(call, model, lambda store: ModelStatus.read(store).to_dict())


@route("GET", "/{model}/spec", schemas.ModelSpec)
async def get_spec(call: Call, model: Name) -> Response:
    """The model's spec, with every setting."""
    return await _read(call, model, lambda store: read_meta(store).spec.stored())


@route("GET", "/{model}/accuracy", schemas.Accuracy)
async def accuracy(call: Call, model: Name) -> Response:
    """The test-then-train accuracy of successive parts of the window, oldest first."""
    return await _read(call, model, read_accuracy)


@route("PUT", "/{model}", schemas.Created, _CREATED, schemas.ModelSpec, Level.ADMIN)
async def create(call: Call, model: Name) -> Response:
    """Create a model. If it exists with another spec, the response is 409."""
    fields = await call.json_object('{"label": "team", "features": {"subject": "text"}}')
    channel = call.front.channel(model, status_if_invalid=400)
    stored, is_new = await channel.in_thread(lambda store: _create(store, Spec.of(fields)))
    call.front.drop_gateway(model)
    report = {"model": model, "created": is_new, "spec": stored.stored()}
    return reply(report, 201 if is_new else 200)


def _create(store: Store, spec: Spec) -> tuple[Spec, bool]:
    try:
        return catalog.create(store, spec)
    except SpecError as error:
        with suppress(NoSuchModel):  # then the spec is at fault by itself
            stored = read_meta(store).spec
            found = changes.differences(stored, changes.inherit(spec, stored))
            raise HttpError(409, str(error), differences=found) from None
        raise
    except SetupError:
        try:
            fit_spec(spec, None)
        except SetupError as error:  # not Redis's, then: it names an encoder that is not allowed
            raise HttpError(422, str(error)) from None
        raise


@route("PATCH", "/{model}", schemas.Updated, body=schemas.Settings, needs=Level.ADMIN)
async def update(call: Call, model: Name, confirm: schemas.Confirm = None) -> Response:
    """Change some settings. If that would delete anything stored, it needs `confirm`."""
    settings = await call.json_object('{"min_confidence": 0.8}')
    change = partial(changes.with_settings, settings=settings)
    run = partial(catalog.update, spec=change, yes=confirm == model)
    try:
        found = await call.front.channel(model).in_thread(run)
    except catalog.WouldDelete as refusal:
        why = f"under this spec {', and '.join(refusal.losses)}; to go ahead, add ?confirm={model}"
        raise HttpError(409, why, losses=refusal.losses) from None
    call.front.drop_gateway(model)
    return reply({"model": model, "changes": found})


@route("DELETE", "/{model}", schemas.Deleted, needs=Level.ADMIN)
async def delete(call: Call, model: Name, confirm: schemas.Confirm = None) -> Response:
    """Remove a model, with all that it has learned. One with an id_field needs `confirm`."""
    channel = call.front.channel(model)
    # Clients turn DELETE /v1/models/M/ids/.. into this very request before they send it.
    if confirm != model and (confirm or ((spec := await channel.spec()) and spec.id_field)):
        raise HttpError(
            400,
            f"to delete the whole model, add ?confirm={model}; "
            f"to forget an id such as '..', DELETE /v1/models/{model}/ids?id=..",
        )
    await channel.in_thread(catalog.delete)
    call.front.drop_gateway(model)
    return reply({"model": model, "deleted": True})
