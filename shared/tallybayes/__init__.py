"""Online naive Bayes as a service on Redis Streams. These names are the whole public API."""

from tallybayes.client.clients import AsyncClient, Client
from tallybayes.client.core import RejectedRows
from tallybayes.errors import (
    InputError,
    NoSuchModel,
    PublishError,
    SetupError,
    SpecError,
    TallybayesError,
    Timeout,
    Unavailable,
)
from tallybayes.learning.prediction import Prediction, Predictions
from tallybayes.model import Model
from tallybayes.spec import Spec

__all__ = [
    "AsyncClient",
    "Client",
    "InputError",
    "Model",
    "NoSuchModel",
    "Prediction",
    "Predictions",
    "PublishError",
    "RejectedRows",
    "SetupError",
    "Spec",
    "SpecError",
    "TallybayesError",
    "Timeout",
    "Unavailable",
]
