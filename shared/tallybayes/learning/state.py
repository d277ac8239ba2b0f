"""Everything that a model has learned, cell by cell. It stores, and does not score."""

import copy
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from tallybayes.counts.table import Counts
from tallybayes.counts.tally import EVERYTHING, KeyRange, Moments, Tally
from tallybayes.data.columns import MISSING, Floats, Ints
from tallybayes.features.base import Feature
from tallybayes.spec import PARENT, Spec
from tallybayes.spec.changes import ClassRules
from tallybayes.values import ALL_ROWS, count_events

CODES = "codes"  # the parameter cell
NO_CLASS = 0  # the code of the answer of a model that had no class

_OF_COUNTS, _OF_CLASSES = ("events", "shares"), ("classes", "codes", "shown")  # what State caches
_CODE_SPACE = 2**32
_BYTES_PER_CLASS = 400
_BYTES_PER_FEATURE = 3000
_BYTES_PER_MOMENTS = 250
_BYTES_PER_PARAMETER_CELL = 150  # beside its text


class ClassCodes(dict[str, int]):
    """By folded name, the number that stands for a class wherever a record has a fixed width.

    It is the CRC32 of the name. If an earlier class has that already, it is the next free number,
    and the cell CODES records the exception, so that no code changes when more classes come.
    `aliases` map former names to present ones, as which their records are read.
    """

    def __init__(
        self, classes: Iterable[str], cell: str = "", aliases: Mapping[str, str] | None = None
    ) -> None:
        self._aliases = dict(aliases or {})
        self._classes = dict.fromkeys(label for label in classes if label != ALL_ROWS)
        self._exceptions: dict[str, int] = json.loads(cell or "{}")
        taken = {NO_CLASS, *self._exceptions.values()}
        codes = {label: self._assign(label, taken) for label in self._aliases | self._classes}
        self.cell = json.dumps(self._exceptions) if self._exceptions else ""
        self.names = sorted(self._classes)
        super().__init__({label: codes[label] for label in self.names})
        self.by_position = np.array([*self.values(), NO_CLASS], np.intp)
        self.positions = {label: at for at, label in enumerate(self.names)}
        known = sorted(
            (code, self.positions.get(self._aliases.get(label, label), MISSING))
            for label, code in codes.items()
        )
        self._sorted, self._positions = np.array([*known, (_CODE_SPACE, MISSING)], np.intp).T.copy()

    def including(self, labels: Iterable[str], cell: str | None = None) -> "ClassCodes":
        """These codes, and more for the classes that are new. `cell` is a later value of it."""
        new = sorted({label for label in labels if label not in self._classes})
        if not new and not cell:
            return self
        return ClassCodes([*self._classes, *new], cell or self.cell, self._aliases)

    def find(self, codes: Ints) -> Ints:
        """Each code's position in `names`, or MISSING."""
        at = np.searchsorted(self._sorted, codes)
        return np.where(self._sorted.take(at) == codes, self._positions.take(at), MISSING)

    def _assign(self, label: str, taken: set[int]) -> int:
        if self._exceptions and (key := digest(label)) in self._exceptions:
            return self._exceptions[key]
        code = usual = zlib.crc32(label.encode())
        while code in taken:
            code = (code + 1) % _CODE_SPACE
        if code != usual:
            self._exceptions[digest(label)] = code
        taken.add(code)
        return code


def digest(label: str) -> str:
    """The cell outlives a class that is forgotten, so it must not hold the name."""
    return hashlib.blake2b(label.encode(), digest_size=16).hexdigest()


class State:
    def __init__(self, spec: Spec) -> None:
        self.class_counts: dict[str, int] = {}  # by folded name
        self.names: dict[str, str] = {}  # each class as it was first written
        self.features: dict[str, Feature[Any]] = {}  # disabled ones too: they keep their counts
        self.parameters: dict[str, str] = {}  # cells that are overwritten, not summed
        self.parent_counts = Counts()  # by the parent's top answer; they outlive its removal
        self.version = 0  # rises with every change, for those who cache
        self._parameter_chars = 0
        self.configure(spec)

    def configure(self, spec: Spec) -> None:
        """Adopt a spec under which the counters stay valid."""
        self.spec, self.class_rules = spec, ClassRules(spec)
        table = spec.prior.items() if isinstance(spec.prior, dict) else ()
        self.prior_table = {spec.fold(name): weight for name, weight in table}
        for name, options in spec.features.items():
            if name in self.features:
                self.features[name].configure(spec)
                self.features[name].changed()
            else:
                self.features[name] = options.statistics(name, spec)
        self._changed(classes=True)

    @cached_property
    def classes(self) -> list[str]:
        """Folded and sorted. The list is shared, so it is not to be changed."""
        return sorted(self.class_counts.keys() - {ALL_ROWS})

    @cached_property
    def codes(self) -> ClassCodes:
        cell = self.parameters.get(CODES, "")
        return ClassCodes(self.classes, cell, self.class_rules.folded_aliases)

    @cached_property
    def shown(self) -> list[str]:
        """The classes as they were first written. It is the same list until they change."""
        return [self.names[label] for label in self.classes]

    @cached_property
    def events(self) -> int:
        return count_events(self.class_counts)

    @cached_property
    def shares(self) -> Floats:
        """Of each class among the events."""
        return self.events_by_class(self.classes) / max(self.events, 1)

    @property
    def tables(self) -> dict[str, Counts]:
        tables = {name: table for f in self.features.values() for name, table in f.tables.items()}
        return tables | {PARENT: self.parent_counts}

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

    def events_by_class(self, classes: list[str]) -> Floats:
        return np.array([self.class_counts.get(label, 0) for label in classes], float)

    def add(self, tally: Tally) -> None:
        """Count those rows; or, given a negated tally, take them out. Counts stop at zero."""
        counts, classes_change = self.class_counts, CODES in tally.parameters
        for label, n in tally.classes.items():
            if (total := counts.get(label, 0) + n) > 0:
                classes_change |= label not in counts
                counts[label] = total
                self.names.setdefault(label, tally.names.get(label, label))
            elif label in counts:
                classes_change = True
                del counts[label], self.names[label]
        self._changed(classes_change)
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
        other.parent_counts = self.parent_counts.scratch()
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

    def _changed(self, classes: bool) -> None:
        self.version += 1
        for cached in _OF_COUNTS + _OF_CLASSES if classes else _OF_COUNTS:
            vars(self).pop(cached, None)
