"""The `/v1` routes. A route's docstring is its description in `/openapi.json`."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, cast
from urllib.parse import parse_qsl, unquote_to_bytes

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.convertors import PathConvertor, register_url_convertor

from tallybayes.client.asynchronous import AsyncChannel
from tallybayes.client.core import (
    RequestOptions,
    label_fields,
    op_fields,
    read_spec,
)
from tallybayes.errors import NoSuchModel, SetupError, SpecError, TallybayesError
from tallybayes.factory import fit_spec
from tallybayes.spec import Spec, changes
from tallybayes.store import catalog
from tallybayes.store.database import Store, read_meta
from tallybayes.store.replica import Replica
from tallybayes.store.review import QueuePage, StoredId, read_id, read_queue
from tallybayes.store.rows import id_field
from tallybayes.store.status import ModelStatus, read_accuracy
from tallybayes.store.streams import newest_letters
from tallybayes.values import quote, to_name, to_text
from tallybayes.wire.codec import parse_json
from tallybayes_worker.http import schemas
from tallybayes_worker.http.access import Level, Permission
from tallybayes_worker.http.gateway import (
    Entry,
    Front,
    Gateway,
    predict_several,
    send_to_several,
    work_on,
)
from tallybayes_worker.http.schemas import HttpError, read_body, reply
from tallybayes_worker.runtime.faults import log, where_raised


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # an id may hold slashes and line breaks


class _Route(APIRoute):
    """Answers every failure as an object with its cause."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def respond(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                return HttpError(400, _parameter_fault(error.errors()[0])).response()
            except TallybayesError as error:
                return HttpError.for_model(error, request.path_params.get("model", "")).response()
            except Exception as error:  # its message is kept out of the log, as it may quote a row
                log.error("%s %s failed: %s", request.method, self.path_format, where_raised(error))
                return HttpError(500, "the front failed; its log says where").response()

        return respond


register_url_convertor("any_text", _AnyText())

router = APIRouter(
    prefix="/v1/models",
    route_class=_Route,
    dependencies=[Depends(Permission())],
    responses={"default": {"model": schemas.Error, "description": "An error"}},
    generate_unique_id_function=lambda route: route.name,
)

Name = Annotated[str, Path(description="The model's name.")]
Names = Annotated[str, Path(description="A model's name, or several with commas between.")]
Id = Annotated[str, Path(description="A value of the model's id_field, percent-encoded.")]
NoQuery = Annotated[schemas.Parameters, Query()]
EventQuery = Annotated[schemas.EventParameters, Query()]
IdQuery = Annotated[schemas.IdParameters, Query()]
PageQuery = Annotated[schemas.PageParameters, Query()]

_REVIEW = [Depends(Permission(Level.REVIEW))]
_ADMIN = [Depends(Permission(Level.ADMIN))]


def _sends(report: Any = schemas.Sent) -> dict[str, Any]:
    """The responses of a route that sends events."""
    stored = {"model": report, "description": "With `wait`: the rows are stored"}
    return {"status_code": 202, "response_model": report, "responses": {200: stored}}


@router.post(
    "/{model}/predict",
    response_model=schemas.Answers | dict[str, schemas.Answers | schemas.Failure],
    openapi_extra=schemas.ROWS_BODY,
)
async def predict(
    request: Request, model: Names, query: Annotated[schemas.PredictParameters, Query()]
) -> Response:
    """Classify a row, or an array of rows. Several models respond in an object, by name."""
    front, body = _front(request), await _body(request)
    options = RequestOptions(query.explain, front.settings.http_timeout, query.top, query.keep)
    if "," in model:
        return await predict_several(front, model, body, options)
    status, answer = await (await front.gateway(model)).predict(body, options)
    return reply(answer, status)


@router.post(
    "/{model}/events",
    **_sends(schemas.Sent | dict[str, schemas.Sent]),
    openapi_extra=schemas.ROWS_BODY,
)
async def send_events(request: Request, model: Names, query: EventQuery) -> Response:
    """Teach a labelled row, or an array. Of several models, each gets the rows with its label."""
    body = await _body(request)
    if "," in model:
        return await send_to_several(_front(request), model, body, query.wait)
    gateway = await _front(request).gateway(model)
    entries = await work_on(body, lambda: gateway.entries(gateway.decode(body).rows))
    return await _send(gateway, entries, query.wait)


@router.put("/{model}/ids/{id:any_text}", **_sends(), openapi_extra=schemas.LABEL_BODY)
async def label(request: Request, model: Name, id: Id, query: EventQuery) -> Response:
    """Give or correct the label of an id."""
    fields = await _json_object(request, '{"label": "billing"}')
    gateway = await _front(request).gateway(model)
    if fields.keys() != {"label"} or not (
        (isinstance(fields["label"], list) and gateway.spec.multilabel) or to_name(fields["label"])
    ):
        raise HttpError(422, 'the body must hold a label and no more: {"label": "billing"}')
    event = label_fields(id_field(gateway.spec, model), _exact_id(request), fields["label"])
    return await _send(gateway, [(event, 1)], query.wait)


@router.delete("/{model}/ids/{id:any_text}", **_sends())
async def forget(request: Request, model: Name, id: Id, query: EventQuery) -> Response:
    """Take the row of an id out of the model, and erase it."""
    return await _send_op(request, model, "forget", query.wait)


@router.put("/{model}/ids", **_sends(), openapi_extra=schemas.LABEL_BODY)
async def label_by_query(request: Request, model: Name, query: IdQuery) -> Response:
    """Give or correct the label of any id, even `.` or `..`, which a path cannot hold."""
    return await label(request, model, query.id, query)


@router.delete("/{model}/ids", **_sends())
async def forget_by_query(request: Request, model: Name, query: IdQuery) -> Response:
    """Erase the row of any id, even `.` or `..`, which a path cannot hold."""
    return await forget(request, model, query.id, query)


@router.delete("/{model}/labels/{id:any_text}", **_sends())
async def withdraw(request: Request, model: Name, id: Id, query: EventQuery) -> Response:
    """Take back the label of an id. Its row stays, and waits in the review queue."""
    return await _send_op(request, model, "withdraw", query.wait)


@router.delete("/{model}/labels", **_sends())
async def withdraw_by_query(request: Request, model: Name, query: IdQuery) -> Response:
    """Take back the label of any id, even `.` or `..`, which a path cannot hold."""
    return await _send_op(request, model, "withdraw", query.wait)


@router.get("/{model}/ids/{id:any_text}", response_model=StoredId, dependencies=_REVIEW)
async def get_id(request: Request, model: Name, id: Id, _: NoQuery) -> Response:
    """An id's row, its label, and the answer that was served."""
    id = _exact_id(request)
    if not (found := await _front(request).channel(model).in_thread(partial(read_id, id=id))):
        raise HttpError(404, f"the model {model} holds nothing for the id {quote(id)}")
    return reply(found)


@router.get("/{model}/ids", response_model=StoredId, dependencies=_REVIEW)
async def get_id_by_query(
    request: Request, model: Name, query: Annotated[schemas.AnyId, Query()]
) -> Response:
    """The same for any id, even `.` or `..`, which a path cannot hold."""
    return await get_id(request, model, query.id, query)


@router.get("/{model}/review", response_model=QueuePage, dependencies=_REVIEW)
async def review(request: Request, model: Name, query: PageQuery) -> Response:
    """The rows that wait for a label, oldest first."""
    return await _read(request, model, partial(read_queue, **dict(query)))


@router.post("/{model}/review", response_model=QueuePage, dependencies=_REVIEW)
async def reserve(
    request: Request, model: Name, query: Annotated[schemas.ReserveParameters, Query()]
) -> Response:
    """Reserve the oldest rows that no other reviewer has, in place of this one's earlier rows."""
    return await _read(request, model, partial(read_queue, **dict(query)))


@router.get("/{model}/dead", response_model=schemas.DeadLetters, dependencies=_REVIEW)
async def dead(request: Request, model: Name, query: PageQuery) -> Response:
    """The rows that a trainer rejected, newest first."""
    return await _read(request, model, partial(newest_letters, **dict(query)))


@router.get("/{model}/inspect", response_model=dict[str, Any], dependencies=_REVIEW)
async def inspect(
    request: Request, model: Name, query: Annotated[schemas.InspectParameters, Query()]
) -> Response:
    """What the model has learned, as `tallybayes inspect --json` prints it."""

    def describe(store: Store) -> dict[str, Any]:
        classifier = Replica.load(store).classifier
        return {"model": model, **classifier.describe(query.top), "spec": classifier.spec.stored()}

    return await _read(request, model, describe)


@router.get("/{model}/spec", response_model=schemas.ModelSpec)
async def get_spec(request: Request, model: Name, _: NoQuery) -> Response:
    """The model's spec, with every setting."""
    return await _read(request, model, lambda store: read_meta(store).spec.stored())


@router.get("/{model}/accuracy", response_model=schemas.Accuracy)
async def accuracy(request: Request, model: Name, _: NoQuery) -> Response:
    """The test-then-train accuracy of successive parts of the window, oldest first."""
    return await _read(request, model, read_accuracy)


@router.put(
    "/{model}",
    status_code=201,
    response_model=schemas.Created,
    responses={200: {"model": schemas.Created, "description": "It exists with this spec"}},
    dependencies=_ADMIN,
    openapi_extra=schemas.SPEC_BODY,
)
async def create(request: Request, model: Name, _: NoQuery) -> Response:
    """Create a model. If it exists with another spec, the response is 409."""
    fields = await _json_object(request, '{"label": "team", "features": {"subject": "text"}}')
    channel = _front(request).channel(model, status_if_invalid=400)
    stored, is_new = await channel.in_thread(lambda store: _create(store, Spec.of(fields)))
    _front(request).drop_gateway(model)
    report = {"model": model, "created": is_new, "spec": stored.stored()}
    return reply(report, 201 if is_new else 200)


@router.patch(
    "/{model}",
    response_model=schemas.Updated,
    dependencies=_ADMIN,
    openapi_extra=schemas.SETTINGS_BODY,
)
async def update(
    request: Request, model: Name, query: Annotated[schemas.UpdateParameters, Query()]
) -> Response:
    """Change some settings. If that would delete anything stored, the response is 409."""
    settings = await _json_object(request, '{"min_confidence": 0.8}')
    change = partial(changes.with_settings, settings=settings)
    run = partial(catalog.update, spec=change, yes=query.confirm == model)
    try:
        found = await _front(request).channel(model).in_thread(run)
    except catalog.WouldDelete as refusal:
        why = f"under this spec {', and '.join(refusal.losses)}; to go ahead, add ?confirm={model}"
        raise HttpError(409, why, losses=refusal.losses) from None
    _front(request).drop_gateway(model)
    return reply({"model": model, "changes": found})


@router.get("/{model}", response_model=schemas.Status)
async def status(request: Request, model: Name, _: NoQuery) -> Response:
    """A model's counts, accuracy and backlog."""
    return await _read(request, model, lambda store: ModelStatus.read(store).to_dict())


@router.delete("/{model}", response_model=schemas.Deleted, dependencies=_ADMIN)
async def delete(
    request: Request, model: Name, query: Annotated[schemas.DeleteParameters, Query()]
) -> Response:
    """Remove a model, with all that it has learned."""
    channel = _front(request).channel(model)
    # Clients turn DELETE /v1/models/M/ids/.. into this very request before they send it.
    if query.confirm != model and (query.confirm or await _keeps_ids(channel)):
        raise HttpError(
            400,
            f"to delete the whole model, add ?confirm={model}; "
            f"to forget an id such as '..', DELETE /v1/models/{model}/ids?id=..",
        )
    await channel.in_thread(catalog.delete)
    _front(request).drop_gateway(model)
    return reply({"model": model, "deleted": True})


@router.get("", response_model=list[schemas.Status | schemas.Unreadable])
async def list_models(
    request: Request, query: Annotated[schemas.ListParameters, Query()]
) -> Response:
    """The models' statuses, by name. The header `X-Total-Count` says how many match `search`."""
    models, total = await _front(request).listing(**dict(query))
    return reply(models, headers={"X-Total-Count": str(total)})


def _front(request: Request) -> Front:
    return cast(Front, request.app.state.front)


async def _body(request: Request) -> bytes:
    return await read_body(request, stall_s=max(_front(request).settings.http_timeout, 1))


async def _json_object(request: Request, example: str) -> dict[str, Any]:
    if not isinstance(found := parse_json(await _body(request)), dict):
        raise HttpError(422, f"the body must be a JSON object, such as {example}")
    return found


def _exact_id(request: Request) -> str:
    """From the URL as it was sent: the usual decoding would make one id of all bad bytes."""
    if "id" in request.path_params:
        raw = unquote_to_bytes(request.scope["raw_path"]).split(b"/", 5)[5]
    else:
        query = request.scope["query_string"].decode("latin-1")
        raw = dict(parse_qsl(query, True, encoding="latin-1"))["id"].encode("latin-1")
    if not (id := to_text(raw)).strip():
        raise HttpError(422, "the id is empty")
    return id


async def _keeps_ids(channel: AsyncChannel) -> bool:
    spec = await read_spec(channel)
    return bool(spec and spec.id_field)


async def _send(gateway: Gateway, entries: list[Entry], wait: bool) -> Response:
    return reply(await gateway.send(entries, wait), 200 if wait else 202)


async def _send_op(request: Request, model: str, op: str, wait: bool) -> Response:
    gateway = await _front(request).gateway(model)
    event = op_fields(op, id_field(gateway.spec, model), _exact_id(request))
    return await _send(gateway, [(event, 1)], wait)


async def _read(request: Request, model: str, read: Callable[[Store], object]) -> Response:
    return await _front(request).channel(model).in_thread(lambda store: reply(read(store)))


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


def _parameter_fault(fault: dict[str, Any]) -> str:
    name = fault["loc"][1]
    if fault["type"] == "extra_forbidden":
        return f"{quote(name)} is no parameter of this route; /openapi.json lists them"
    return f"{name}: {fault['msg'].removeprefix('Value error, ')}"
