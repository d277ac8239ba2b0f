"""After any run of repairs, the counters are those of a fresh model taught the right rows."""

import itertools
import random

import pytest

from support.data import ALL_KINDS, mixed_rows
from support.repairs import Truth, forget, now, rebuild, undo
from support.rig import as_spec, assert_same_counters, clean_run
from tallybayes.adaptive.recent_rows import RecentRows
from tallybayes.repair.classes import Allow, Rename, Retire
from tallybayes.store import transfer

KINDS = ALL_KINDS | {
    "weighted": {"kind": "text", "model": "weighted"},
    "vector": {"kind": "vector", "dimensions": 32},
}
# Other kinds, options and order, and a field that the history kept for this.
OTHER_KINDS = dict(reversed(KINDS.items())) | {
    "gaussian": {"kind": "binned", "bins": 3},
    "binned": "gaussian",
    "multinomial": {"kind": "text", "model": "weighted"},
    "bernoulli": {"kind": "text", "ngrams": 3},
    "datetime": {"kind": "datetime", "parts": ["day"]},
    "source": "categorical",
}


def features_of(count, seed):
    chance, rows = random.Random(seed), mixed_rows(count, seed, kinds=KINDS)
    for row in rows:
        del row["y"]
        row |= {"vector": [chance.gauss(0, 1) for _ in range(32)], "source": chance.choice("pq")}
    return rows


class Operator:
    """Does things at random, both to a model and to the truth."""

    def __init__(self, rig, seed):
        self.rig, self.chance, self.truth = rig, random.Random(seed), Truth()
        self.features, self.keys = itertools.cycle(features_of(300, seed)), itertools.count()
        self.asked, self.times = {}, [now(rig)]

    def teach(self):
        self.times.append(time := now(self.rig))
        for _ in range(self.chance.randint(5, 15)):
            label, features = self.chance.choice("ABCDE"), next(self.features)
            if self.rig.spec.id_field and self.chance.random() < 0.9:
                self._use_an_id(self.chance.randrange(20), features, label, time)
            else:
                self.rig.send(features | {"y": label})
                self.truth.teach(f"row {next(self.keys)}", features, label, time)
        self.rig.drain()

    def undo(self):
        since, until = sorted(self.chance.sample([*self.times, now(self.rig)], 2))
        undo(self.rig, since, until)
        self.truth.undo(since, until)
        assert not undo(self.rig, since, until)

    def forget(self):
        backup, source = transfer.copy_out(self.rig.store), self.chance.choice("pq")
        forget(self.rig, source=source)
        self.truth.forget("source", source)
        self.asked = {id: row for id, row in self.asked.items() if row["source"] != source}
        self.check()
        transfer.copy_in(self.rig.store, backup, replace=True)

    def rename(self):
        old, new = self.chance.choice(self._classes), self.chance.choice([*self._classes, "Z"])
        if old != new and new not in {*self.truth.aliases, *self.truth.retired}:
            Rename(self.rig.store, old, new).run()
            self.truth.rename(old, new)

    def retire_or_allow(self):
        if self.truth.retired:
            Allow(self.rig.store, label := self.truth.retired.pop()).run()
            self.truth.relabel(label, "")
        elif len(self._classes) > 1:
            Retire(self.rig.store, label := self.chance.choice(self._classes)).run()
            self.truth.retired.add(label)

    def rebuild(self):
        live = self.rig.spec
        kinds = KINDS if "source" in live.features else OTHER_KINDS
        settings = {"id_field": live.id_field, "history": "1h", "history_fields": ["source"]}
        rebuild(self.rig, as_spec({"features": kinds, "adaptive": live.adaptive, **settings}))
        for label in self.truth.retired:
            self.truth.relabel(label, "")

    def export_and_import(self):
        transfer.copy_in(self.rig.store, transfer.copy_out(self.rig.store), replace=True)

    def check(self):
        stored, rows = self.rig.stored, self.truth.rows
        fresh = clean_run(self.rig.spec.but(aliases={}, retired=[]), rows)
        assert_same_counters(stored, fresh)
        assert stored.dump().counts == fresh.dump().counts
        assert stored.names == fresh.names
        if self.rig.spec.adaptive:
            assert short_memory(stored) == short_memory(fresh)

    @property
    def _classes(self):
        return sorted({row["y"] for row in self.truth.rows})

    def _use_an_id(self, id, features, label, time):
        rig, truth, roll = self.rig, self.truth, self.chance.random()
        if id in self.asked:
            rig.send({"id": id, "y": label})
            if truth.teach(id, self.asked[id], label, time):
                del self.asked[id]
        elif id not in truth.versions and roll < 0.5:
            rig.drain()
            rig.ask(features | {"id": id})
            self.asked[id] = features
        elif id not in truth.versions or roll < 0.3:
            rig.send(features | {"id": id, "y": label})
            truth.teach(id, features, label, time)
        elif roll < 0.8:
            rig.send({"id": id, "y": label})
            truth.teach(id, None, label, time)
        else:
            rig.add("events", id=id, _op="forget")
            del truth.versions[id]


def short_memory(classifier):
    recent = RecentRows()
    recent.set(classifier.parameters)
    rows = zip(classifier.codes.find(recent.codes), recent.numbers, recent.items, strict=True)
    return sorted(
        (classifier.classes[at], str(numbers), sorted(items[items != 0]))
        for at, numbers, items in itertools.compress(rows, recent.codes >= 0)
    )


QUICK = [(3, "id", False), (0, None, False)]
SLOW = [(0, "id", True), (1, None, True), (4, "id", False), (5, "id", True), (2, None, False)]


@pytest.mark.parametrize(
    ("seed", "id_field", "adaptive"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.faults) for case in SLOW)],
)
def test_any_run_of_repairs(real_rig, seed, id_field, adaptive):
    settings = {"id_field": id_field, "adaptive": adaptive, "history_fields": ["source"]}
    operator = Operator(real_rig({"features": KINDS, "history": "1h", **settings}), seed)
    repairs = ["undo"] * 2 + ["rename", "retire_or_allow", "rebuild"] * 2 + ["export_and_import"]
    repairs += ["forget"]
    operator.teach()
    for repair in [*operator.chance.sample(repairs, len(repairs)), "undo"]:
        operator.teach()
        operator.check()
        getattr(operator, repair)()
        operator.check()
    assert all("is retired" in letter.reason for letter in operator.rig.letters)
