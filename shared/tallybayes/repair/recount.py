"""Reading a history back, and counting its rows afresh under any spec."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallybayes.data.columns import Batch, Mask
from tallybayes.data.parsers import Rejections
from tallybayes.errors import InputError, SpecError
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.features.text import without_encoders
from tallybayes.learning.admission import Admission
from tallybayes.learning.classifier import ModelUpdate
from tallybayes.learning.outcomes import Outcomes
from tallybayes.rows import history
from tallybayes.rows.history import Version, in_effect
from tallybayes.rows.records import Layout, Row
from tallybayes.spec import Spec, changes
from tallybayes.spec.changes import ClassRules, check_class_changes, inherit_class_changes
from tallybayes.store.database import Meta, Store
from tallybayes.store.rows import Extent, require_history
from tallybayes.store.staging import DiskCopy, IndexReader, interrupted

_SAMPLE_ROWS = 5000
_CHUNK_ROWS = 4000
_CHUNK_BYTES = 2**19
_UNLABELLED = InputError("the row has no label")


class Converter:
    """Rewrites a version that one spec stored as another would have."""

    def __init__(self, old: Spec, new: Spec) -> None:
        self.old, self.new = Layout(old), Layout(new)
        self._same_places = list(old.features) == list(new.enabled) == list(new.features)
        # Where the new spec counts a missing value, a field that was not sent is one. That holds
        # only for the fields that the old spec kept, and for rows that came after they were added.
        kept = dict.fromkeys(map(old.fold, old.extra_fields), -1)
        kept |= {old.fold(name): at for at, name in enumerate(old.features)}
        self._counting_missing = {
            name: kept[old.fold(name)]
            for name, feature in new.enabled.items()
            if feature.parser(name, new).when_missing is not None and old.fold(name) in kept
        }

    def __call__(self, version: Version) -> Version:
        return Version(self.old.rules.counted(version.label), self.row(version.row), *version[2:])

    def row(self, row: Row) -> Row:
        if self._same_places and not (row.others or row.clean or self._counting_missing):
            return row
        fields, clean = self.old.portable(row)
        empty = {name: "" for name, at in self._counting_missing.items() if at < len(row.values)}
        return self.new.arrange(empty | fields, clean)


class Screened(NamedTuple):
    batch: Batch  # with every row
    taken: Mask
    rejected: Rejections  # of the rows that have a label


class Recount:
    def __init__(self, spec: Spec) -> None:
        self.classifier = new_classifier(spec)
        self.layout = Layout(spec)

    def screen(self, versions: Sequence[Version]) -> Screened:
        """Which of them the spec would take as events."""
        parsed = history.parse(self.layout, versions)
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
        history.revise(self.classifier, self.layout, [(v, Version()) for v in versions], update)
        self.classifier.add(update.added)
        self.classifier.add(-update.removed)


class _Spread:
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
        converted = [v._replace(row=v.row._replace(clean=())) for v in map(convert, self.versions)]
        batch, rejected = history.parse(Layout(without_encoders(spec)), converted)
        return batch.where(~np.isin(np.arange(len(batch)), list(rejected)))


class Plan(NamedTuple):
    spec: Spec
    classes: Counter[str]  # the history's rows


def plan(live: Spec, given: Spec, pages: Iterable[Sequence[Version]]) -> Plan:
    """Bins and pairs are fitted on rows from all over the history."""
    spec, counted = _inherit(given, live), ClassRules(live).counted
    sample, labels = _Spread(_SAMPLE_ROWS), Counter[str]()
    for versions in pages:
        sample.offer([version for version in versions if counted(version.label)])
        labels.update(version.label for version in versions)
    classes, shown = Counter[str](), dict[str, str]()
    for label, rows in labels.items():
        if name := counted(label):
            classes[shown.setdefault(spec.fold(name), name)] += rows
    return Plan(fit_spec(spec, sample.batch(spec, Converter(live, spec))), classes)


def _inherit(given: Spec, live: Spec) -> Spec:
    spec = inherit_class_changes(changes.keep_former_defaults(given, live), live)
    check_class_changes(live, spec)
    if live.id_field and not spec.id_field:
        raise SpecError("the history holds rows by id, so the new spec needs an id_field too")
    if live.fold(spec.label) in map(live.fold, (*live.features, *live.history_fields)):
        raise SpecError(
            f"the labels in the history are {live.label}, not {spec.label}; to predict another "
            "field, write the rows out with `tallybayes history`, and publish them to a new model"
        )
    if list(spec.features)[: len(live.features)] == list(live.features):
        spec = spec.but(earlier_lengths=changes.inherit(spec, live).earlier_lengths)
    if not spec.history:
        taken = {*map(spec.fold, (*spec.features, spec.label, spec.id_field or ""))}
        fields = [name for name in live.history_fields if spec.fold(name) not in taken]
        spec = spec.but(history=live.history, max_history=live.max_history, history_fields=fields)
    return spec


class Chunk(NamedTuple):
    ids: list[str | None]
    versions: list[Version]


class HistoryRows:
    """A copy of the history as of one instant, on disk. It can be read many times."""

    def __init__(self, store: Store, meta: Meta, since_us: int = 0) -> None:
        require_history(store, meta.spec)
        self.spec: Spec = meta.spec
        self._copy, edits = DiskCopy(), Extent.read(store).edits
        for page in IndexReader(store, "history_times", after_us=since_us - 1).pages():
            self._copy.add(page)
        self.extent = Extent.read(store)
        revision = store.link.call("HGET", store.key("meta"), "revision")
        if (self.extent.edits, revision) != (edits, meta.revision.encode()):
            raise interrupted(store)

    def __iter__(self) -> Iterator[Chunk]:
        """In the order in which they were last written, without those of retired classes."""
        counted, chunk, size = ClassRules(self.spec).counted, Chunk([], []), 0
        for name, _, (record,) in self._copy:
            found = [v for v in in_effect(history.unpack(name, record)) if counted(v.label)]
            chunk.ids.extend([history.id_of(name)] * len(found))
            chunk.versions.extend(found)
            if (size := size + len(record)) > _CHUNK_BYTES or len(chunk.ids) >= _CHUNK_ROWS:
                yield chunk
                chunk, size = Chunk([], []), 0
        if chunk.ids:
            yield chunk
