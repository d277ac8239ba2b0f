"""The parameters, bodies and responses in `/openapi.json`.

Only the parameters are validated by these. Workers judge the rows, and `Spec` the specs.
"""

import operator
import re
from functools import reduce
from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, Field, create_model
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tallybayes import Prediction, Spec
from tallybayes.errors import Kind
from tallybayes.spec import KINDS
from tallybayes.store.review import LARGEST_PAGE
from tallybayes.values import quote

_FLAGS = {"": True, "1": True, "true": True, "0": False, "false": False}


def _flag(value: str) -> bool:
    if value.lower() not in _FLAGS:
        raise ValueError(f"{quote(value)} is neither 1 nor 0")
    return _FLAGS[value.lower()]


def _count(value: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", value):
        raise ValueError(f"{quote(value)} is not a whole number above zero")
    return value


Flag = Annotated[bool, BeforeValidator(_flag)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_count)]

Name = Annotated[str, Field(description="The model's name.")]
Names = Annotated[str, Field(description="A model's name, or several with commas between.")]
Id = Annotated[str, Field(description="A value of the model's id_field, percent-encoded.")]
Explain = Annotated[Flag, Field(description="Add each feature's part in the answer.")]
Top = Annotated[Count | None, Field(description="Give only so many classes, likeliest first.")]
Keep = Annotated[Flag, Field(description="With 0, the rows' ids are not recorded as served.")]
Wait = Annotated[Flag, Field(description="Respond once the rows are stored; list the rejected.")]
Limit = Annotated[int, Field(ge=0, le=LARGEST_PAGE, description="The most rows to give.")]
Cursor = Annotated[str | None, Field(description="From an earlier response, to go on from there.")]
_TOP_VALUES = Field(gt=0, le=LARGEST_PAGE, description="The values to give for each feature.")
TopValues = Annotated[int, _TOP_VALUES, BeforeValidator(_count)]
Confirm = Annotated[str | None, Field(description="The model's name, to let it delete data.")]

Row = Annotated[dict[str, Any], Field(title="Row", description="Values by field name.")]
Rows = Row | list[Row]
Answers = Prediction | list[Prediction]
Settings = Annotated[dict[str, Any], Field(description="Settings; null leaves one out.")]

# `Spec` finds a feature's options through the registry of kinds, which its own schema cannot show.
_Feature = reduce(operator.or_, KINDS.values(), Literal[*KINDS])
ModelSpec = create_model(
    "ModelSpec",
    __base__=Spec,
    __doc__="The label, the features and the settings of a model, as in its TOML file.",
    features=(dict[str, _Feature], ...),  # type: ignore[valid-type]
)


def shape(name: str, doc: str | None = None, /, **fields: Any) -> Any:
    """The schema of a small object, all of whose fields are required."""
    required: Any = {field: (annotation, ...) for field, annotation in fields.items()}
    return create_model(name, __doc__=doc, **required)


LabelBody = shape("LabelBody", label=str | float | bool | list[str])
Created = shape("Created", model=str, created=bool, spec=ModelSpec)
Updated = shape("Updated", model=str, changes=list[str])
Deleted = shape("Deleted", model=str, deleted=bool)
Unreadable = shape("Unreadable", "In place of a status that cannot be read.", model=str, error=str)
Health = shape("Health", status=Literal["ok"])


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


class Status(TypedDict):
    """The main figures of `tallybayes status --json`. The response has all of them."""

    model: str
    events: int
    classes: dict[str, int]
    rolling_accuracy: float | None
    rolling_log_loss: float | None
    micro_f1: float | None
    macro_f1: float | None
    served: int
    served_accuracy: float | None
    rejected: int
    dead: int
    unread: int
    pending: int
    review_waiting: int | None
    review_age_seconds: float | None
    paused: dict[str, str]
    trainers: int
    predictors: int


class Letter(TypedDict):
    """The main fields of `tallybayes dead --json`, and when the row was rejected."""

    id: str
    at: str
    kind: Kind
    reason: str
    original: str


class DeadLetters(TypedDict):
    count: int
    rows: list[Letter]
    cursor: str | None


class Point(TypedDict):
    """The accuracy of the rows since the point before, and how many the window has up to here."""

    rows: int
    accuracy: float


class Accuracy(TypedDict):
    rows: int
    points: list[Point]


class Error(TypedDict):
    """The cause. The first `sent` rows reached Redis, and the next `in_doubt` may have."""

    error: str
    sent: NotRequired[int]
    in_doubt: NotRequired[int]
    differences: NotRequired[list[str]]
    models: NotRequired[dict[str, Any]]  # of a call to several: each one's own response
