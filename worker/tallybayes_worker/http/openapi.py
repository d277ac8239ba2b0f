"""The OpenAPI document of the front."""

import re
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from tallybayes.learning.prediction import Prediction
from tallybayes_worker.http.bodies import JSON
from tallybayes_worker.http.routes import OPERATIONS, Operation

Schema = dict[str, Any]

_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_PARAMETERS = {
    "model": (_TEXT, "The model's name."),
    "id": (_TEXT, "A value of the model's id_field, percent-encoded."),
    "explain": (_FLAG, "Add each feature's part in the answer."),
    "top": (_COUNT, "Give only so many classes, likeliest first."),
    "keep": (_FLAG, "With 0, the rows' ids are not recorded as served."),
    "wait": (_FLAG, "Answer only once the rows are committed, and list those that were rejected."),
}


def document() -> dict[str, Any]:
    health = {"summary": "Whether the front runs.", "responses": {"200": {"description": "OK"}}}
    paths: dict[str, dict[str, Any]] = {"/healthz": {"get": health | {"security": []}}}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tallybayes", "version": version("tallybayes")},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": _schemas(),
        },
    }


def _describe(operation: Operation) -> dict[str, Any]:
    places = dict.fromkeys(re.findall(r"{(\w+)}", operation.path), "path")
    places |= dict.fromkeys(operation.parameters, "query")
    responses = {
        str(status): {"description": HTTPStatus(status).phrase, **_content(schema)}
        for status, schema in operation.responses.items()
    }
    described = {
        "operationId": operation.handler.__name__,
        "summary": operation.summary,
        "parameters": [_parameter(name, place) for name, place in places.items()],
        "responses": responses | {"default": {"description": "An error", **_content("Error")}},
    }
    body = {"requestBody": {"required": True, **_content(operation.body)}}
    return described | body if operation.body else described


def _parameter(name: str, place: str) -> dict[str, Any]:
    schema, meaning = _PARAMETERS[name]
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "description": meaning,
        "schema": schema,
    }


def _schemas() -> dict[str, Schema]:
    row = {"type": "object", "description": "Values by field name.", "additionalProperties": True}
    features = {"type": "object", "additionalProperties": {"type": ["string", "object"]}}
    rejection = _object({"row": _COUNT, "kind": _TEXT, "reason": _TEXT})
    return {
        "Row": row,
        "Rows": {"oneOf": [_named("Row"), _array(_named("Row"))]},
        "Answer": TypeAdapter(Prediction).json_schema(),
        "Answers": {"oneOf": [_named("Answer"), _array(_named("Answer"))]},
        "Label": _object({"label": {"type": ["string", "number", "boolean"]}}),
        "Sent": _object({"sent": _COUNT}, rejected=_array(rejection), incomplete=_FLAG),
        "Spec": _object(
            {"label": _TEXT, "features": features}, id_field={"type": ["string", "null"]}
        ),
        "Created": _object({"model": _TEXT, "created": _FLAG, "spec": _named("Spec")}),
        "Deleted": _object({"model": _TEXT, "deleted": _FLAG}),
        "Status": _object({"model": _TEXT, "events": _COUNT}),
        "Statuses": _array(_named("Status")),
        "Error": _object({"error": _TEXT}, sent=_COUNT, in_doubt=_COUNT, differences=_array(_TEXT)),
    }


def _object(required: dict[str, Schema], **optional: Schema) -> Schema:
    properties = {"properties": required | optional, "additionalProperties": True}
    return {"type": "object", "required": list(required), **properties}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _named(schema: str) -> Schema:
    return {"$ref": f"#/components/schemas/{schema}"}


def _content(schema: str) -> dict[str, Any]:
    return {"content": {JSON: {"schema": _named(schema)}}}
