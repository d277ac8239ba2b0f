"""Counting a history's rows afresh, under any spec."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallybayes.data.columns import Batch, Mask
from tallybayes.data.parsers import NO_LIMITS, Rejections
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.factory import new_classifier
from tallybayes.features.text.kind import without_encoders
from tallybayes.history import batches
from tallybayes.history.sent import Arranger, named
from tallybayes.history.versions import Version
from tallybayes.learning.admission import Admission
from tallybayes.learning.classifier import ModelUpdate
from tallybayes.learning.outcomes import Outcomes
from tallybayes.spec import Spec
from tallybayes.spec.changes import FeatureMatch
from tallybayes.spec.classes import ClassRules

_UNLABELLED = InputError("the row has no label")


class Converter:
    """Rewrites a version that one spec stored as another would have."""

    def __init__(self, old: Spec, new: Spec) -> None:
        self._old, self._arrange = old, Arranger(new)
        self._counted = ClassRules(old).counted
        self._enabled = [own.enabled for own in new.features.values()]
        self._same_places = list(old.features) == list(new.enabled) == list(new.features)
        self.match = FeatureMatch(old, new)

    def __call__(self, version: Version) -> Version:
        label, values, others = self._counted(version.label), version.values, version.others
        if version.clean:
            pairs = zip(self.match.convert(values), self._enabled, strict=True)
            values = tuple(value if enabled else None for value, enabled in pairs)
        elif others or not self._same_places:
            values, others = self._arrange(named(self._old, values, others))
        return Version(label, values, others, *version[3:])


class Screened(NamedTuple):
    batch: Batch  # with every row
    taken: Mask
    rejected: Rejections  # of the rows that have a label


class Recount:
    def __init__(self, spec: Spec) -> None:
        self.classifier = new_classifier(spec)
        self.schema = Schema(spec, labelled=True, limits=NO_LIMITS)

    def screen(self, versions: Sequence[Version]) -> Screened:
        """Which of them the spec would take as events."""
        parsed = batches.parse(self.schema, versions)
        unlabelled = [at for at, version in enumerate(versions) if not version.label]
        parsed.rejected.update(dict.fromkeys(unlabelled, _UNLABELLED))
        taken = Admission(self.classifier).screen(parsed)
        rejected = {at: error for at, error in parsed.rejected.items() if versions[at].label}
        return Screened(parsed.batch, taken, rejected)

    def learn(self, screened: Screened) -> Outcomes:
        update = self.classifier.test_then_tally(screened.batch.where(screened.taken))
        self.classifier.add(update.added)
        self.classifier.prune()
        return update.outcomes

    def take_back(self, versions: Sequence[Version]) -> None:
        update = ModelUpdate()
        batches.revise(self.classifier, self.schema, batches.removals(versions), update)
        self.classifier.add(update.added)
        self.classifier.add(-update.removed)


class Sample:
    """Versions spread evenly over all that are offered, however many those are."""

    def __init__(self, least: int) -> None:
        self.versions: list[Version] = []
        self._least, self._stride, self._offered = least, 1, 0

    def offer(self, versions: Sequence[Version]) -> None:
        self.versions += versions[-self._offered % self._stride :: self._stride]
        self._offered += len(versions)
        while len(self.versions) >= 2 * self._least:
            self.versions, self._stride = self.versions[::2], 2 * self._stride

    def batch(self, spec: Spec, convert: Converter) -> Batch:
        schema = Schema(without_encoders(spec), labelled=True, limits=NO_LIMITS)
        converted = [version for version in map(convert, self.versions) if not version.clean]
        batch, rejected = batches.parse(schema, converted)
        return batch.where(~np.isin(np.arange(len(batch)), list(rejected)))
