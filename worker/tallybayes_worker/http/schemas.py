"""The shapes of parameters, bodies and responses, from which `/openapi.json` is made.

Only the parameters are validated by these. Rows are judged by the workers, and specs by `Spec`.
"""

import operator
import re
from functools import reduce
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, create_model
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tallybayes import Prediction, Spec
from tallybayes.errors import Kind
from tallybayes.spec.kinds import KINDS
from tallybayes.values import quote

_FLAGS = {"": True, "1": True, "true": True, "0": False, "false": False}


def _flag(value: object) -> bool:
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise ValueError(f"{quote(value)} is neither 1 nor 0")
    return flag


def _count(value: object) -> object:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        raise ValueError(f"{quote(value)} is not a whole number above zero")
    return value


Flag = Annotated[bool, BeforeValidator(_flag)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_count)]


class Parameters(BaseModel):
    """A route's query. A misspelt parameter is refused, as it would change nothing unseen."""

    model_config = ConfigDict(extra="forbid")


class PredictParameters(Parameters):
    explain: Flag = Field(False, description="Add each feature's part in the answer.")
    top: Count | None = Field(None, description="Give only so many classes, likeliest first.")
    keep: Flag = Field(True, description="With 0, the rows' ids are not recorded as served.")


class EventParameters(Parameters):
    wait: Flag = Field(False, description="Respond once the rows are stored; list the rejected.")


class IdParameters(EventParameters):
    id: str = Field(description="A value of the model's id_field. Unlike in a path, any will do.")


class DeleteParameters(Parameters):
    confirm: str | None = Field(None, description="The model's name, if it has an id_field.")


Row = Annotated[dict[str, Any], Field(title="Row", description="Values by field name.")]
Rows = Row | list[Row]


class Label(TypedDict):
    label: str | float | bool


# `Spec` finds a feature's options through the registry of kinds, which its own schema cannot show.
_Feature = reduce(operator.or_, KINDS.values(), Literal[*KINDS])
ModelSpec = create_model(
    "ModelSpec",
    __base__=Spec,
    __doc__="The label, the features and the settings of a model, as in its TOML file.",
    features=(dict[str, _Feature], ...),  # type: ignore[valid-type]
)


class Rejection(TypedDict):
    """A row that a trainer did not learn, by its position from 0."""

    row: int
    kind: Kind
    reason: str


class Sent(TypedDict):
    """How many rows Redis has. `incomplete` means that more may have been rejected."""

    sent: int
    rejected: NotRequired[list[Rejection]]
    incomplete: NotRequired[bool]


class Failure(TypedDict):
    """In place of one model's answer, while other models have answered."""

    status: Literal["error"]
    error: str
    http_status: int


class Created(TypedDict):
    model: str
    created: bool
    spec: ModelSpec


class Deleted(TypedDict):
    model: str
    deleted: bool


class Status(TypedDict):
    """The main figures of `tallybayes status --json`. The response has all of them."""

    model: str
    events: int
    classes: dict[str, int]
    rolling_accuracy: float | None
    rolling_log_loss: float | None
    served: int
    served_accuracy: float | None
    rejected: int
    dead: int
    unread: int
    pending: int
    paused: dict[str, str]
    trainers: int
    predictors: int


class Health(TypedDict):
    status: Literal["ok"]


class Error(TypedDict):
    """The cause. The first `sent` rows reached Redis, and the next `in_doubt` may have."""

    error: str
    sent: NotRequired[int]
    in_doubt: NotRequired[int]
    differences: NotRequired[list[str]]
    models: NotRequired[dict[str, Any]]  # of a call to several: each one's own response


Answers = Prediction | list[Prediction]


def _request_body(schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


# The routes read their own bodies, so FastAPI is told of them apart.
ROWS_BODY = _request_body(TypeAdapter(Rows).json_schema())
LABEL_BODY = _request_body(TypeAdapter(Label).json_schema())
SPEC_BODY = _request_body({"$ref": f"#/components/schemas/{ModelSpec.__name__}"})
