"""tallybayes as a River classifier. It needs the `river` extra."""

from collections.abc import Iterator, Mapping
from typing import Any

from river import base

from tallybayes.model import TypedModel
from tallybayes.spec import Spec

__all__ = ["Classifier", "MultiLabelClassifier"]


class Classifier(base.Classifier):
    """Naive Bayes over categories, numbers, times and text, with labels of any type.

    Parameters
    ----------
    spec
        A `Spec`, or a mapping shaped like its TOML file. Binned features need their edges.

    Examples
    --------
    >>> model = Classifier({"label": "spam", "features": {"subject": "text"}})
    >>> model.learn_one({"subject": "buy now"}, True)
    >>> model.learn_one({"subject": "hello"}, False)
    >>> model.predict_one({"subject": "buy"})
    True
    """

    def __new__(cls, spec: Spec | Mapping[str, Any] | None = None) -> "Classifier":
        """River tells a multi-label model by its class."""
        has_tags = cls is Classifier and spec is not None and Spec.of(spec).multilabel
        return object.__new__(MultiLabelClassifier if has_tags else cls)

    def __init__(self, spec: Spec | Mapping[str, Any]) -> None:
        self.spec = spec
        self.model = TypedModel(Spec.of(spec))

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self.model.learn_row(x, y)

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        shares = self.model.predict_proba_one(x)
        return {self.model.label_of(name): share for name, share in shares.items()}

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """The spec's answer, which under a threshold need not be the likeliest class."""
        name = self.model.predict_one(x)
        return None if name is None else self.model.label_of(name)

    @property
    def _multiclass(self) -> bool:
        return True

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"spec": {"label": "y", "features": {"x": "categorical"}}}


class MultiLabelClassifier(Classifier, base.MultiLabelClassifier):
    """What `Classifier` is for a spec with `multilabel`: a label is a dict of booleans."""

    def __init__(self, spec: Spec | Mapping[str, Any]) -> None:
        self.spec = spec
        self.model = TypedModel(Spec.of(spec).but(multilabel=True))

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self.model.declare(y)
        self.model.learn_row(x, [tag for tag, applies in y.items() if applies])

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, Any]:
        shares = dict.fromkeys(self.model.labels, 0.0) | super().predict_proba_one(x)
        return {tag: {False: 1 - share, True: share} for tag, share in shares.items()}

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        tags = {*map(self.model.label_of, self.model.predict_one(x) or ())}
        return {tag: tag in tags for tag in self.model.labels}
