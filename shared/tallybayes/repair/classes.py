"""Renaming, merging, retiring and allowing classes.

The counters are rewritten and swapped in whole. Ids, windows and the history keep the labels that
they were written with, and are read through the spec's aliases and retirements.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict

import numpy as np

from tallybayes.adaptive import recent_rows
from tallybayes.counts.tally import Tally
from tallybayes.errors import SpecError
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.cutoff import SUMMARY, Summary
from tallybayes.learning.tags import weights_cell
from tallybayes.repair.rebuild import HistoryRows
from tallybayes.repair.session import Repair
from tallybayes.rows import history
from tallybayes.rows.history import Version
from tallybayes.rows.records import pack_learned, unpack_learned
from tallybayes.snapshot import checkpoint
from tallybayes.snapshot.parts import REPLICATED, columns_of
from tallybayes.spec.changes import ClassRules, nearest, settings_naming, with_alias
from tallybayes.store import catalog
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store, as_texts
from tallybayes.store.rows import Extent
from tallybayes.store.staging import Replaced, Staging, interrupted
from tallybayes.values import ALL_ROWS, join_tags, quote, tags_of, to_name, to_tags

_NO_MERGE = (
    "merging two tags needs a history of every row, since a row that has both must count once; "
    "without one, retire the tag instead"
)


class ClassChange(Repair, ABC):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.spec = self.live.spec  # as it will be
        self.is_done = False  # already, so that running a command twice is harmless
        self._rules = ClassRules(self.spec)
        reads = [("HGETALL", key) for key in store.keys("classes", "names")]
        self._counts, self._names = map(as_texts, store.link.pipeline(reads))
        self._names.pop(ALL_ROWS, None)

    def rows(self, label: str) -> int:
        return int(self._counts.get(self.spec.fold(label), 0))

    def run(self) -> None:
        if not self.is_done:
            with self._on_hold():
                self._apply(self._replica.classifier)

    @abstractmethod
    def _apply(self, classifier: OnlineClassifier) -> None: ...

    def _existing(self, label: str) -> str:
        """The class as it is shown."""
        if self._rules.is_retired(label):
            raise SpecError(f"the class {quote(label)} is retired")
        if (present := self._rules.present(label)) != label:
            raise SpecError(f"{quote(label)} is a former name of the class {quote(present)}")
        if self.rows(label) or settings_naming(self.spec, label):
            return self._names.get(self.spec.fold(label), label)
        names = self._names.values()
        hint = f"; the nearest is {quote(nearest(self.spec, label, names))}" if names else ""
        raise SpecError(f"the model {self._store.model} has no class {quote(label)}{hint}")

    def _swap_in(self, tally: Tally) -> None:
        replaced = Replaced(self.live.revision, self._holder, self._replica.head)
        with Staging(self._store, REPLICATED) as staging:
            staging.write(checkpoint.as_parts(tally))
            staging.install(self.spec, replaced)


class Rename(ClassChange):
    def __init__(self, store: Store, old: str, new: str) -> None:
        super().__init__(store)
        fold, present = self.spec.fold, self._rules.present
        self.old, self.new, self.merges = to_name(old), to_name(new), False
        if not self.new or fold(self.new) in map(fold, self.spec.missing):
            raise SpecError(f"{quote(new)} cannot be a label, as it stands for a missing value")
        if fold(self.old) != fold(self.new) == fold(present(self.old)):
            self.is_done = True
            return
        self.old = self._existing(self.old)
        self.merges = fold(self.old) != fold(self.new) and self.rows(self.new) > 0
        renames_back = fold(present(self.new)) == fold(self.old)
        if self.merges or (self._rules.counted(self.new) != self.new and not renames_back):
            self.new = self._existing(self.new)
        if self.spec.multilabel:
            to_tags([self.new], "")  # which refuses a name that no tag can have
            if self.merges and (not self.spec.history or Extent.read(store).from_us):
                raise SpecError(_NO_MERGE)
        self.spec = with_alias(self.spec, self.old, self.new)

    def _apply(self, classifier: OnlineClassifier) -> None:
        old, new = self.spec.fold(self.old), self.spec.fold(self.new)
        if self.spec.multilabel and old != new and new in classifier.class_counts:
            self._untag_rows_with_both(classifier)
        tally = classifier.dump().relabelled(old, new)
        if weights := tally.parameters.pop(weights_cell(old), None):
            tally.parameters.setdefault(weights_cell(new), weights)
        if new in tally.classes:
            tally.names[new] = self.new
        checks = Summary.read(tally.parameters.get(SUMMARY))
        if checks.positive == old:  # or the cutoff would start afresh
            tally.parameters[SUMMARY] = json.dumps(asdict(checks) | {"positive": new})
        self._swap_in(tally)

    def _untag_rows_with_both(self, classifier: OnlineClassifier) -> None:
        """Those rows lose the old tag, or they would count twice under the new one."""
        layout, fold = self._layout, self.spec.fold
        both, rows = {fold(self.old), fold(self.new)}, 0
        for _, versions in HistoryRows(self._store, self.live):
            rows += len(versions)
            if found := [
                v.row for v in versions if both <= {*map(fold, layout.rules.written(v.label))}
            ]:
                batch = layout.parse(found, [join_tags([self.old])] * len(found)).batch
                classifier.add(-classifier.tally(batch).relabelled(ALL_ROWS, None))
        if rows != classifier.events:
            raise SpecError(_NO_MERGE)


class Retire(ClassChange):
    def __init__(self, store: Store, label: str) -> None:
        super().__init__(store)
        self.label = to_name(label)
        self.is_done = self._rules.is_retired(self.label)
        if not self.is_done:
            self.label = self._existing(self.label)
            if settings := settings_naming(self.spec, self.label):
                raise SpecError(
                    f"the spec names the class {quote(self.label)} in {' and '.join(settings)}; "
                    "take it out with `tallybayes update` first"
                )
            self.spec = self.spec.but(retired=(*self.spec.retired, self.label))

    def _apply(self, classifier: OnlineClassifier) -> None:
        folded = self.spec.fold(self.label)
        tally = classifier.dump().relabelled(folded, None)
        tally.parameters.pop(weights_cell(folded), None)
        recent, codes = recent_rows.RecentRows(), classifier.codes
        recent.set(classifier.parameters)
        theirs = codes.find(recent.codes) == codes.positions.get(folded, len(codes))
        for slot in np.flatnonzero(theirs).tolist():
            del tally.parameters[recent_rows.key(slot)]
        self._swap_in(tally)


class Allow(ClassChange):
    """The class's old rows first lose their labels, or they would pass for counted again."""

    def __init__(self, store: Store, label: str) -> None:
        super().__init__(store)
        spec, self.label = self.spec, self._rules.present(to_name(label))
        self.is_done = not self._rules.is_retired(self.label)
        if self.is_done and (reason := self._rules.refusal(self.label)):
            raise SpecError(f"{reason}; to allow it, add it there with `tallybayes update`")
        if self.is_done:
            self.label = self._existing(self.label)
        others = [name for name in spec.retired if spec.fold(name) != spec.fold(self.label)]
        self.spec = spec.but(retired=others)

    def _apply(self, classifier: OnlineClassifier) -> None:
        for page in self._reader("history_times").pages():
            change = Commit()
            for name, _, (record,) in page:
                old = history.unpack(name, record)
                if (new := [Version(self._without_retired(v.label), *v[1:]) for v in old]) != old:
                    change.history_edits[name] = history.repack(name, new, record)
            if change.history_edits:
                self._commit(change)
        for page in self._reader("id_times").pages(to_present_end=True):
            edits = {}
            for id, record in columns_of("id_times", page)["learned"].items():
                live = unpack_learned(record)
                if live.label and (label := self._without_retired(live.label)) != live.label:
                    edits[id] = live._replace(label=label)
            if edits:
                self._commit(Commit(learned=pack_learned(edits)))
        if not catalog.store_spec(self._store, self.live, self.spec):
            raise interrupted(self._store)

    def _without_retired(self, label: str) -> str:
        if label and self.spec.multilabel:
            return join_tags(tag for tag in tags_of(label) if not self._rules.is_retired(tag))
        return "" if self._rules.is_retired(label) else label
