"""Everything that a model has learned, cell by cell. It stores, and does not score."""

import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from tallybayes.counts.table import Counts
from tallybayes.counts.tally import EVERYTHING, KeyRange, Moments, Tally
from tallybayes.data.columns import Floats
from tallybayes.features.base import Feature
from tallybayes.learning.class_codes import CODES, ClassCodes
from tallybayes.spec import Spec
from tallybayes.spec.classes import ClassRules

_BYTES_PER_CLASS = 400
_BYTES_PER_FEATURE = 3000
_BYTES_PER_MOMENTS = 250
_BYTES_PER_PARAMETER_CELL = 150  # beside its text


class State:
    def __init__(self, spec: Spec) -> None:
        self.class_counts: dict[str, int] = {}  # by folded name
        self.names: dict[str, str] = {}  # each class as it was first written
        self.features: dict[str, Feature[Any]] = {}  # disabled ones too: they keep their counts
        self.parameters: dict[str, str] = {}  # cells that are overwritten, not summed
        self.version = 0  # rises with every change, for those who cache
        self._parameter_chars = 0
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Adopt a spec under which the counters still hold."""
        self.spec, self.class_rules = spec, ClassRules(spec)
        for name, own in spec.features.items():
            if name in self.features:
                self.features[name].configure(spec)
                self.features[name].changed()
            else:
                self.features[name] = own.statistics(name, spec)
        self.version += 1
        self._classes_changed()

    @cached_property
    def classes(self) -> list[str]:
        """Folded and sorted. The list is shared, so it is not to be changed."""
        return sorted(self.class_counts)

    @cached_property
    def codes(self) -> ClassCodes:
        return ClassCodes(
            self.classes, self.parameters.get(CODES, ""), self.class_rules.folded_aliases
        )

    @property
    def events(self) -> int:
        return sum(self.class_counts.values())

    @property
    def tables(self) -> dict[str, Counts]:
        return {name: table for f in self.features.values() for name, table in f.tables.items()}

    @property
    def counters(self) -> int:
        moments = sum(len(feature.moments) for feature in self.features.values())
        return moments + sum(map(len, self.tables.values()))

    @property
    def nbytes(self) -> int:
        features = self.features.values()
        return (
            sum(_BYTES_PER_FEATURE + _BYTES_PER_MOMENTS * len(f.moments) for f in features)
            + sum(table.nbytes for table in self.tables.values())
            + _BYTES_PER_CLASS * len(self.class_counts)
            + _BYTES_PER_PARAMETER_CELL * len(self.parameters)
            + self._parameter_chars
        )

    def shown(self, classes: list[str]) -> list[str]:
        return [self.names.get(label, label) for label in classes]

    def events_by_class(self, classes: list[str]) -> Floats:
        return np.array([self.class_counts.get(label, 0) for label in classes], float)

    def add(self, tally: Tally) -> None:
        """Count those rows; or, given a negated tally, take them out. Counts stop at zero."""
        self.version += 1
        for label, n in tally.classes.items():
            self._add_to_class(label, n, tally.names.get(label, label))
        if CODES in tally.parameters:
            self._classes_changed()
        for key, text in tally.parameters.items():
            self._parameter_chars += len(text) - len(self.parameters.pop(key, ""))
            if text:
                self.parameters[key] = text
        tables = self.tables
        for name, cells in tally.counts.items():
            tables[name].add(cells)
        for (name, band, label), change in tally.moments.items():
            moments = self.features[name].moments
            if (merged := moments.pop((band, label), Moments()).merge(change)).n:
                moments[band, label] = merged
        for feature in self.features.values():
            feature.changed()

    def scratch(self) -> Self:
        """A cheap copy to add to and score with, for as long as this one does not change."""
        other = copy.copy(self)
        other.class_counts, other.names = dict(self.class_counts), dict(self.names)
        other.parameters = dict(self.parameters)
        other.features = {name: feature.scratch() for name, feature in self.features.items()}
        return other

    def dump(self, span: KeyRange = EVERYTHING) -> Tally:
        """A copy of its counters in that range, and of its parameters if that is all of them."""
        tally = Tally(parameters=dict(self.parameters) if span == EVERYTHING else {})
        if span.has_classes:
            tally.classes, tally.names = dict(self.class_counts), dict(self.names)
        for name, table in self.tables.items():
            if keys := span.keys_of(name):
                tally.count(name, table.cells(*keys))
        for name, feature in self.features.items():
            if span.has_moments(name):
                tally.moments |= {(name, *cell): m for cell, m in feature.moments.items()}
        return tally

    def overflow(self) -> Tally:
        """The cells that `max_values` says to prune."""
        found = {name: feature.overflow() for name, feature in self.features.items()}
        return Tally(counts={name: cells for name, cells in found.items() if cells})

    def _add_to_class(self, label: str, n: int, name: str) -> None:
        was = self.class_counts.get(label, 0)
        if was + n > 0:
            self.class_counts[label] = was + n
            self.names.setdefault(label, name)
        elif was:
            del self.class_counts[label], self.names[label]
        if (was > 0) != (was + n > 0):
            self._classes_changed()

    def _classes_changed(self) -> None:
        for cached in ("classes", "codes"):
            vars(self).pop(cached, None)
