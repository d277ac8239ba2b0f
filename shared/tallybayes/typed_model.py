"""What the scikit-learn and River adapters share: a model that follows their conventions."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tallybayes.data.columns import Floats
from tallybayes.data.schema import Features, Frame, as_column, with_label
from tallybayes.errors import InputError
from tallybayes.learning.admission import Admission
from tallybayes.model import Model, _checked
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.values import quote, to_name


class TypedModel(Model):
    """Remembers each label as it was given. A row with no features still counts for its class."""

    def __init__(self, spec: Spec, sample: dict[str, Any] | None = None) -> None:
        super().__init__(spec, sample)
        self._labels: dict[str, Any] = {}  # by folded name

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
        self.declare([y])
        Admission(self._classifier).admit(to_name(y))
        self._classifier.learn_one(row, to_name(y))

    def learn_columns(self, columns: dict[str, Any], y: Any) -> None:
        """The labels must have been declared."""
        batch = _checked(self._events.parse(_frame(columns | {LABEL_ALIAS: y}))).batch
        admission = Admission(self._classifier)
        for label in batch.labels.values:
            admission.admit(label)
        self._classifier.learn(batch)

    def answer_columns(self, columns: dict[str, Any], labels: Iterable[Any]) -> tuple[Any, Floats]:
        """Each row's answer as a position among `labels`, and its probabilities in that order."""
        batch = _checked(self._requests.parse(_frame(columns))).batch
        answers = self._classifier.predict(batch)[0]
        places = {self.spec.fold(to_name(label)): at for at, label in enumerate(labels)}
        learned = np.array([places[self.spec.fold(name)] for name in answers.classes])
        probabilities = np.zeros((len(batch), len(places)))
        probabilities[:, learned] = answers.probabilities
        return learned[answers.label.codes], probabilities


def _frame(columns: dict[str, Any]) -> Frame:
    return Frame({name: as_column(name, values) for name, values in columns.items()})
