"""Which clean rows a model may learn."""

import numpy as np

from tallybayes.data.columns import Mask
from tallybayes.data.schema import CleanRow, Parsed
from tallybayes.errors import InputError, Kind
from tallybayes.learning.classifier import Classifier
from tallybayes.values import ALL_ROWS, quote, tags_of

_NO_FEATURES = "the row has none of the spec's features"


class Admission:
    """Judges the rows of one batch, counting the new classes that it lets in."""

    def __init__(self, classifier: Classifier) -> None:
        self._spec = classifier.spec
        self._known = classifier.class_counts
        self._allowed = classifier.decision.weights
        self._rules = classifier.state.class_rules
        self._new: set[str] = set()
        self._admitted: set[str] = set()  # as written

    def screen(self, parsed: Parsed) -> Mask:
        """Which rows are usable. The reasons for the rest join `parsed.rejected`."""
        usable, labels = self.complete(parsed), parsed.batch.labels
        if self._rules.are_set or {*map(self._spec.fold, labels.values)}.difference(self._known):
            # In row order, so that the last free places go to the classes that came first.
            codes = dict.fromkeys(labels.codes[usable].tolist())
            errors = {code: error for code in codes if (error := self._judge(labels.values[code]))}
            for row in np.flatnonzero(usable & np.isin(labels.codes, [*errors])).tolist():
                parsed.rejected[row], usable[row] = errors[labels.codes[row]], False
        return usable

    def complete(self, parsed: Parsed, exempt: Mask | None = None) -> Mask:
        """`screen`, but for the classes, which the caller must `admit` one row at a time."""
        batch, rejected = parsed
        for lacking, error in (
            (~batch.labels.present, self._no_label()),
            (~batch.has_features & ~batch.ids.present, InputError(_NO_FEATURES)),
        ):
            for row in np.flatnonzero(lacking if exempt is None else lacking & ~exempt).tolist():
                rejected.setdefault(row, error)
        usable = np.ones(len(batch), bool)
        usable[list(rejected)] = False
        return usable

    def admit(self, label: str) -> None:
        """Call it last, once nothing else can reject the row: a new class takes a place."""
        if label not in self._admitted:
            if error := self._judge(label):
                raise error
            self._admitted.add(label)

    def check(self, row: CleanRow) -> str:
        """`screen` for one row: its label, or the reason as an exception."""
        if row.label is None:
            raise self._no_label()
        if not row.values:
            raise InputError(_NO_FEATURES)
        self.admit(row.label)
        return row.label

    def _judge(self, label: str) -> InputError | None:
        if not self._spec.multilabel:
            return self._judge_class(label)
        before = self._new.copy()
        if error := next(filter(None, map(self._judge_class, tags_of(label))), None):
            self._new = before
        return error

    def _judge_class(self, label: str) -> InputError | None:
        if reason := self._rules.are_set and self._rules.refusal(label):
            return self._refusal(reason)
        folded = self._spec.fold(label)
        if folded in self._known or folded in self._new:
            return None
        if self._allowed is not None and folded not in self._allowed:
            return self._refusal(f"{quote(label)} is not in the spec's prior table")
        if len(self._known) - (ALL_ROWS in self._known) + len(self._new) >= self._spec.max_classes:
            limit = f"the limit of {self._spec.max_classes:,} (max_classes)"
            return self._refusal(f"{quote(label)} would be a class over {limit}", "limit")
        self._new.add(folded)
        return None

    def _no_label(self) -> InputError:
        hint = "; for a row with no tags, write []" if self._spec.multilabel else ""
        return self._refusal(f"the label is missing{hint}")

    def _refusal(self, reason: str, kind: Kind = "label") -> InputError:
        return InputError(f"{self._spec.label}: {reason}", kind)
