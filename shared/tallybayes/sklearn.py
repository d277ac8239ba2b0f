"""tallybayes as a scikit-learn classifier. It needs the `sklearn` extra."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_is_fitted, validate_data

from tallybayes.data.columns import Floats, Numbers
from tallybayes.data.schema import as_column
from tallybayes.inference.infer import NoFeatures
from tallybayes.model import TypedModel
from tallybayes.spec import Spec
from tallybayes.values import fold, quote

__all__ = ["TallyBayesClassifier"]


class TallyBayesClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Naive Bayes over a DataFrame of mixed columns, or an array.

    `spec` is a `Spec` or a mapping shaped like its TOML file. Without one, it is inferred from the
    rows of `fit`, or of the first `partial_fit`. An array's columns are the spec's features, in
    order. Fitting sets `classes_`, `spec_`, and `model_`, whose `save` writes a file for
    `tallybayes import`. If `y` is an indicator matrix its columns are tags, and so are those of
    `predict` and `predict_proba`.
    """

    classes_: Any
    model_: TypedModel

    def __init__(self, spec: Spec | Mapping[str, Any] | None = None) -> None:
        self.spec = spec

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        if hasattr(self, "model_"):
            del self.model_
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:  # noqa: N803
        """`classes` is optional: a class that turns up later is added to `classes_`."""
        first = not hasattr(self, "model_")
        columns = self._columns(X, reset=first)
        if y is None:
            raise ValueError("the classifier requires y to be passed, but the target y is None")
        tags = getattr(y, "columns", None)
        y = check_array(y, accept_sparse=True, dtype=None, ensure_2d=False, input_name="y")
        check_consistent_length(columns[0], y)
        check_classification_targets(y)
        if has_tags := is_multilabel(y):
            labels = np.arange(y.shape[1]) if tags is None else np.asarray(tags)
            if not (first or np.array_equal(labels, self.classes_)):
                raise ValueError("y must have the same columns as in the first call")
            y = [labels[row > 0].tolist() for row in (y.toarray() if hasattr(y, "toarray") else y)]
        else:
            y = column_or_1d(y, warn=True)
            known = ([] if classes is None else [classes]) + ([] if first else [self.classes_])
            labels = np.unique(np.concatenate([y, *known]))

        model = self._new_model(columns, y) if first else self.model_
        if model.spec.multilabel != has_tags:
            raise ValueError("a spec with multilabel and an indicator matrix for y go together")
        model.declare(labels.tolist())
        model.learn_columns(dict(zip(self._names, columns, strict=True)), y)
        self.model_, self.classes_, self.spec_ = model, labels, model.spec
        return self

    def predict(self, X: Any) -> Any:  # noqa: N803
        """The spec's answers, which under a threshold need not be the likeliest classes."""
        places = self._answer(X)[0]
        return places if self.spec_.multilabel else self.classes_[places]

    def predict_proba(self, X: Any) -> Floats:  # noqa: N803
        return self._answer(X)[1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.classifier_tags.multi_label = True
        return tags

    def _answer(self, table: Any) -> tuple[Any, Floats]:
        check_is_fitted(self)
        columns = dict(zip(self._names, self._columns(table, reset=False), strict=True))
        return self.model_.answer_columns(columns, self.classes_.tolist())

    def _columns(self, table: Any, reset: bool) -> list[Any]:
        """A DataFrame's columns keep their own types, which one array would lose."""
        if hasattr(table, "iloc") and table.ndim == 2 and table.size:
            validate_data(self, table, reset=reset, skip_check_array=True)
            return [column for _, column in table.items()]
        array = validate_data(self, table, reset=reset, dtype=None, ensure_all_finite="allow-nan")
        if array.dtype == object and any(isinstance(value, dict) for value in array.flat):
            raise TypeError("a value of the argument must be a string or a number, not a dict")
        return list(array.T)

    def _new_model(self, columns: list[Any], y: Any) -> TypedModel:
        spec = None if self.spec is None else Spec.of(self.spec)
        if hasattr(self, "feature_names_in_"):
            self._names: list[str] = self.feature_names_in_.tolist()
        else:
            self._names = list(spec.features) if spec else [f"x{n}" for n in range(len(columns))]
        if len(self._names) != len(columns):
            raise ValueError(f"X has {len(columns)} columns, and the spec {len(self._names)}")
        named = dict(zip(self._names, columns, strict=True))
        spec = spec or _infer(named, y)
        spec = spec.but(multilabel=True) if isinstance(y, list) else spec
        if spec.fold(spec.label) in map(spec.fold, named):
            raise ValueError(f"X holds the label's column {spec.label!r}; pass that as y alone")
        _check_present(spec, named)
        settled = all(f.is_fitted for f in spec.features.values()) and not spec.adaptive
        return TypedModel(spec, None if settled else named | {spec.label: y})


def _check_present(spec: Spec, columns: Iterable[str]) -> None:
    """A feature with no column would count as missing in every row. `a.b` may be inside `a`."""
    starts = tuple(f"{spec.fold(name)}." for name in columns)
    if lacking := [name for name in spec.enabled if not f"{spec.fold(name)}.".startswith(starts)]:
        raise ValueError(
            f"X has no column for the spec's {', '.join(map(quote, lacking))}; "
            "if there are no values yet, pass a column of NaN"
        )


def _infer(columns: dict[str, Any], y: Any) -> Spec:
    taken = {*map(fold, columns)}
    label = next(name for n in count() if (name := "label" + "_" * n) not in taken)
    try:
        return Spec.infer(columns | {label: y}, label)
    except NoFeatures:  # as from a single row; an estimator must still fit
        numeric = {name: isinstance(as_column(name, c), Numbers) for name, c in columns.items()}
        kinds = {name: "gaussian" if yes else "categorical" for name, yes in numeric.items()}
        return Spec.of({"label": label, "features": kinds})
