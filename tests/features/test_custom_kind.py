"""A kind that the source knows nothing of works everywhere once it is registered."""

import tomllib
from typing import Literal

import numpy as np
import pytest

from support.rig import as_spec, spelt
from tallybayes import InputError, Model, Spec, SpecError
from tallybayes.data.columns import DictionaryColumn
from tallybayes.data.schema import Field
from tallybayes.features.base import Counted, CountedSpec, Evidence, Feature, smoothed
from tallybayes.snapshot import export
from tallybayes.spec import KINDS, changes, register
from tallybayes.store import transfer
from tallybayes.values import to_text


class DomainSpec(CountedSpec):
    """The end of an email address. No real kind may share its name, which `spec` unregisters."""

    kind: Literal["example"] = "example"
    levels: int = 1

    def parser(self, name, spec):
        return DomainField(name, spec)

    def statistics(self, name, spec):
        return Domain(name, spec)


class DomainField(Field):
    of = DictionaryColumn.of

    def __init__(self, name, spec):
        super().__init__(name, spec)
        self._levels = spec.features[name].levels

    def _convert(self, raw):
        if (text := to_text(raw)) and "@" not in text:
            raise InputError("that is no address")
        return ".".join(text.partition("@")[2].split(".")[-self._levels :]) or None

    def column(self, raw, rejected):
        return self._each_distinct(raw, rejected).map(lambda domain: domain)


class Domain(Counted):
    def tally(self, column, timeline, into):
        into.count(self.name, self.count(column, timeline.labels, timeline.classes))

    def score(self, column, timeline):
        stored = self.counts.block(column.values, timeline.classes)
        counts = timeline.running_by_value(stored, column)
        totals = timeline.running(self.counts.totals(timeline.classes), column.present)
        scores = np.log(smoothed(counts, totals, self.alpha, 2, 2)) * column.present
        return Evidence(scores, column.present, np.zeros(len(column), bool))


@pytest.fixture
def spec():
    register(DomainSpec)
    yield as_spec({"id_field": "id", "features": {"from": {"kind": "example", "levels": 2}}})
    del KINDS["example"]


def test_it_is_part_of_a_spec(spec):
    assert Spec.of(tomllib.loads(spec.to_toml())) == Spec.of(spec.stored()) == spec
    changes.check_update(spec, spec.but(features={"from": DomainSpec(levels=2, alpha=3)}), [])
    with pytest.raises(SpecError, match=r"needs a recount.*levels: 2 -> 1"):
        changes.check_update(spec, spec.but(features={"from": "example"}), [])


def test_it_goes_through_redis_a_correction_and_an_export(spec, rig, tmp_path):
    source, target = rig(spec), rig()
    source.learn(
        {"id": 1, "from": "a@mail.one.test", "y": "A"},
        {"id": 2, "from": "b@one.test", "y": "B"},
        {"id": 3, "from": "c@two.test", "y": "B"},
        {"id": 4, "from": "nobody", "y": "B"},
    )
    assert [letter.reason for letter in source.letters] == ["from: that is no address"]
    export.write(transfer.copy_out(source.store), tmp_path / "m.json")
    transfer.copy_in(target.store, export.read(tmp_path / "m.json"), replace=False)

    target.learn({"id": 2, "y": "A"})
    counts = {("from", "one.test", "a"): 2, ("from", "two.test", "b"): 1}
    assert spelt(target.stored.dump()) == counts
    odds = (2 / 3 * 3 / 4) / (1 / 3 * 1 / 3)
    answer = target.ask({"from": "d@one.test"})
    assert answer["probabilities"]["A"] == pytest.approx(odds / (1 + odds))


@pytest.mark.parametrize("adaptive", [False, True])
def test_single_rows_need_no_code_of_their_own(spec, adaptive):
    rows = [{"from": f"x@{n % 2}.test", "y": "AB"[n % 2]} for n in range(20)]
    one, many = Model(spec.but(adaptive=adaptive)), Model(spec.but(adaptive=adaptive))
    many.learn_many(rows)
    for row in rows:
        one.learn_one(row, row["y"])
    assert one.predict_proba_one(rows[0]) == pytest.approx(many.predict_proba_many(rows)[0])
    assert one.predict_one(rows[1]) == "B"


def test_inspect_shows_a_kind_that_describes_nothing(spec, real_rig, cli, monkeypatch):
    monkeypatch.setattr(Domain, "describe", Feature.describe)
    rig = real_rig(spec)
    rig.learn({"from": "a@one.test", "y": "A"})
    assert "from (example)" in cli("inspect", rig.model, "--redis", rig.url).out
