"""The service's arithmetic in process, under River's method names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np

from tallybayes.data.columns import Batch, Floats
from tallybayes.data.schema import (
    NO_LIMITS,
    Features,
    Frame,
    Parsed,
    Table,
    as_column,
    as_frame,
    as_row,
    with_label,
)
from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError, SpecError
from tallybayes.factory import fit_spec, new_classifier, without_ids
from tallybayes.learning.classifier import Admission, OnlineClassifier
from tallybayes.learning.parent import ChildSchema, check_parent
from tallybayes.learning.prediction import Answers, Prediction, Predictions, check_top, likeliest
from tallybayes.snapshot import export
from tallybayes.snapshot.parts import Snapshot
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.values import quote, tags_of, to_name


class Model:
    """An online naive Bayes classifier. A row is a mapping, or a tuple in spec order.

    Bins without edges are fitted on `sample`. A bad row raises `InputError`, and then nothing
    is learned. Ids are the service's business: here every row counts.
    With `parent` it leans on that model while it is young, and never changes it.
    """

    def __init__(
        self,
        spec: Spec | Mapping[str, Any],
        sample: Table | None = None,
        *,
        parent: "Model | None" = None,
    ) -> None:
        spec = ENCODERS.trust(Spec.of(spec))
        if parent is not None and not isinstance(parent, Model):
            raise SpecError(f"parent must be a Model, not {quote(parent)}")
        if parent:
            spec = spec.but(parent=spec.parent or "parent")
            check_parent(spec, parent.spec)
        asked = parent._classifier.as_parent if parent else None
        schema = partial(ChildSchema, parent=asked, limits=NO_LIMITS, embed=ENCODERS.embed)
        self._events = schema(without_ids(spec), labelled=True)
        self._requests = schema(spec, labelled=False)
        batch = None if sample is None else _checked(self._events.parse(_rows(sample)))
        self._classifier: OnlineClassifier = new_classifier(fit_spec(spec, batch))

    @classmethod
    def load(cls, path: str | PathLike[str], *, parent: "Model | None" = None) -> Self:
        """Open a file written by `tallybayes export` or by `save`. It holds no parent."""
        classifier = export.read_classifier(path)
        model = cls(classifier.spec, parent=parent)
        classifier.configure(classifier.spec.but(parent=model.spec.parent))
        model._classifier = classifier
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `load` and `tallybayes import` read."""
        export.write(Snapshot.of(self._classifier), path)

    @property
    def spec(self) -> Spec:
        return self._classifier.spec

    def learn_one(self, x: Features, y: object) -> None:
        row = self._events.parse_one(with_label(x, y))
        self._classifier.learn_one(row, Admission(self._classifier).check(row))

    def learn_many(self, X: Table, y: Any = None) -> None:  # noqa: N803
        """Learn rows, columns or a DataFrame. Without `y` they hold their own labels."""
        rows = _rows(X)
        if y is not None and isinstance(rows, Frame):
            rows = Frame({**rows.columns, LABEL_ALIAS: as_column("y", y)})
        elif y is not None:
            rows = [with_label(x, label) for x, label in zip(rows, y, strict=True)]  # type: ignore[arg-type]
        parsed = self._events.parse(rows)
        Admission(self._classifier).screen(parsed)
        self._classifier.learn(_checked(parsed))

    def predict(self, x: Features, *, explain: bool = False, top: int | None = None) -> Prediction:
        """Classify one row, as `Client.predict` does. If the row is bad, the status is `error`."""
        top = check_top(top)
        batch, rejected = self._requests.parse([as_row(x)])
        answers = self._classifier.predict(batch)[0]
        answers.fail({row: str(error) for row, error in rejected.items()})
        answer = answers[0]
        if explain and answer.label is not None:
            answer.explanation = next(self._classifier.explain(batch))
        if top:
            answer.probabilities = likeliest(answer.probabilities, top)
        return answer

    def predict_one(self, x: Features) -> Any:
        """The label, or the set of tags; None before anything is learned."""
        answer = self._answer(x)
        return answer.label if answer.labels is None else {*answer.labels}

    def predict_proba_one(self, x: Features) -> dict[str, float]:
        return self._answer(x).probabilities

    def predict_many(self, X: Table) -> list[Any]:  # noqa: N803
        return Predictions([self._answer_many(X)]).labels

    def predict_proba_many(self, X: Table) -> list[dict[str, float]]:  # noqa: N803
        return [prediction.probabilities for prediction in Predictions([self._answer_many(X)])]

    def _answer(self, x: Features) -> Prediction:
        return self._classifier.predict_one(self._requests.parse_one(as_row(x)))[0]

    def _answer_many(self, table: Table) -> Answers:
        return self._classifier.predict(_checked(self._requests.parse(_rows(table))))[0]


def _rows(table: Table) -> Sequence[Any] | Frame:
    if (frame := as_frame(table)) is not None:
        return frame
    return table.tolist() if isinstance(table, np.ndarray) else list(table)


def _checked(parsed: Parsed) -> Batch:
    if parsed.rejected:
        row, error = min(parsed.rejected.items())
        raise InputError(f"row {row}: {error}", error.kind)
    return parsed.batch


class TypedModel(Model):
    """The model of the scikit-learn and River adapters, which follows their conventions.

    It remembers each label as it was given. A row with no features counts for its class.
    """

    def __init__(self, spec: Spec, sample: dict[str, Any] | None = None) -> None:
        super().__init__(spec, sample)
        self._labels: dict[str, Any] = {}  # by folded name

    @property
    def labels(self) -> list[Any]:
        return list(self._labels.values())

    def label_of(self, name: str) -> Any:
        return self._labels[self.spec.fold(name)]

    def declare(self, labels: Iterable[Any]) -> None:
        for label in labels:
            name = self.spec.fold(to_name(label))
            if not name or name in map(self.spec.fold, self.spec.missing):
                raise InputError(f"the label {quote(label)} counts as missing", "label")
            if (first := self._labels.setdefault(name, label)) != label:
                raise InputError(
                    f"the labels {quote(first)} and {quote(label)} would be one class; "
                    "if they differ in letter case, set case_sensitive in the spec",
                    "label",
                )

    def learn_row(self, x: Features, y: Any) -> None:
        row = self._events.parse_one(with_label(x, y))
        self.declare(y if self.spec.multilabel else [y])
        self._classifier.learn_one(row, Admission(self._classifier).admit(row.label or to_name(y)))

    def learn_columns(self, columns: dict[str, Any], y: Any) -> None:
        """The labels must have been declared."""
        batch = _checked(self._events.parse(_rows(columns | {LABEL_ALIAS: y})))
        admission = Admission(self._classifier)
        for label in batch.labels.values:
            admission.admit(label)
        self._classifier.learn(batch)

    def answer_columns(self, columns: dict[str, Any], labels: Iterable[Any]) -> tuple[Any, Floats]:
        """Each row's answer as a position among `labels`, and its probabilities in that order.

        A set of tags comes as a row of zeros and ones.
        """
        answers = self._answer_many(columns)
        places = {self.spec.fold(to_name(label)): at for at, label in enumerate(labels)}
        learned = np.array([places[self.spec.fold(name)] for name in answers.classes], int)
        probabilities = np.zeros((len(answers), len(places)))
        probabilities[:, learned] = answers.probabilities
        if not self.spec.multilabel:
            return learned[answers.label.codes], probabilities
        sets = np.zeros((len(answers.label.values) + 1, len(places)), int)
        for row, label in zip(sets, answers.label.values, strict=False):
            row[[places[self.spec.fold(tag)] for tag in tags_of(label)]] = 1
        return sets[answers.label.codes], probabilities
