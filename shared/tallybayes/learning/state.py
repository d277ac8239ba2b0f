"""Everything that a model has learned, cell by cell. It stores, and does not score."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tallybayes.counts.tally import Cell, Tally
from tallybayes.data.columns import Floats
from tallybayes.features.base import Feature
from tallybayes.learning.class_codes import CODES, ClassCodes
from tallybayes.spec import Spec
from tallybayes.spec.classes import ClassRules

_BYTES_PER_CLASS = 400
_BYTES_PER_FEATURE = 3000
_BYTES_PER_MEMORY_CELL = 150  # beside its text


class State:
    def __init__(self, spec: Spec) -> None:
        self.class_counts: dict[str, int] = {}  # by folded name
        self.names: dict[str, str] = {}  # each class as it was first written
        self.features: dict[str, Feature[Any]] = {}  # disabled ones too: they keep their counts
        self.memory: dict[str, str] = {}  # cells that are overwritten, not summed
        self.version = 0  # rises with every change, for those who cache
        self._memory_chars = 0
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Adopt a spec under which the counters still hold."""
        self.spec, self.class_rules = spec, ClassRules(spec)
        for name, own in spec.features.items():
            if name in self.features:
                self.features[name].configure(spec)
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
        return ClassCodes(self.classes, self.memory.get(CODES, ""), self.class_rules.folded_aliases)

    @property
    def events(self) -> int:
        return sum(self.class_counts.values())

    @property
    def nbytes(self) -> int:
        return (
            sum(_BYTES_PER_FEATURE + feature.nbytes for feature in self.features.values())
            + _BYTES_PER_CLASS * len(self.class_counts)
            + _BYTES_PER_MEMORY_CELL * len(self.memory)
            + self._memory_chars
        )

    def shown(self, classes: list[str]) -> list[str]:
        return [self.names.get(label, label) for label in classes]

    def events_by_class(self, classes: list[str]) -> Floats:
        return np.array([self.class_counts.get(label, 0) for label in classes], float)

    def set(self, cells: Tally) -> None:
        """Overwrite those cells. Zero, or empty, deletes."""
        self.version += 1
        if CODES in cells.memory or any(
            bool(n) != (label in self.class_counts) for label, n in cells.classes.items()
        ):
            self._classes_changed()
        _overwrite(self.class_counts, cells.classes)
        _overwrite(self.names, cells.names)
        for key, text in cells.memory.items():
            self._memory_chars += len(text) - len(self.memory.get(key, ""))
        _overwrite(self.memory, cells.memory)
        for part in (cells.counts, cells.moments, cells.vectors):
            self._write(part, adding=False)

    def get(self, cells: Tally) -> Tally:
        """The present values of those cells."""
        features = self.features
        return Tally(
            {label: self.class_counts.get(label, 0) for label in cells.classes},
            {label: self.names.get(label, "") for label in cells.classes},
            {cell: features[cell[0]].get(*cell[1:]) for cell in cells.counts},
            {cell: features[cell[0]].get(*cell[1:]) for cell in cells.moments},
            {key: self.memory.get(key, "") for key in cells.memory},
            {cell: features[cell[0]].get(*cell[1:]) for cell in cells.vectors},
        )

    def add(self, tally: Tally) -> None:
        """Count those rows."""
        rest = replace(tally, counts={})  # the counts are many, and can be added in place
        sums = self.get(rest)
        sums += rest
        sums.names = {c: name for c, name in tally.names.items() if c not in self.names}
        self.set(sums)
        self._write(tally.counts, adding=True)

    def scratch(self) -> Self:
        """A cheap copy to add to and score with, for as long as this one does not change."""
        other = copy.copy(self)
        other.class_counts, other.names = dict(self.class_counts), dict(self.names)
        other.memory = dict(self.memory)
        other.features = {name: feature.scratch() for name, feature in self.features.items()}
        return other

    def dump(self) -> Tally:
        """A copy of every cell."""
        cells = Tally(dict(self.class_counts), dict(self.names), memory=dict(self.memory))
        for feature in self.features.values():
            feature.dump(cells)
        return cells

    def overflow(self) -> dict[Cell, int]:
        """The cells that `max_values` says to prune, with their present counts."""
        return {cell: n for feature in self.features.values() for cell, n in feature.overflow()}

    def _write(self, part: Mapping[Any, Any], adding: bool) -> None:
        by_feature = defaultdict(list)
        for item in part.items():
            by_feature[item[0][0]].append(item)
        for name, cells in by_feature.items():
            self.features[name].write(cells, adding)

    def _classes_changed(self) -> None:
        for cached in ("classes", "codes"):
            vars(self).pop(cached, None)


def _overwrite(target: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if value:
            target[key] = value
        else:
            target.pop(key, None)
