import pytest

from support.data import COLOR, T, overlapping
from support.rig import as_spec
from tallybayes import InputError, Model, SpecError
from tallybayes.repair.classes import Allow, Rename, Retire
from tallybayes.store import catalog, streams
from tallybayes.store.database import read_meta

WITH_IDS = COLOR | {"id_field": "id"}
C = {"color": "green", "y": "C"}


def as_class(label, rows):
    return [row | {"y": label} for row in rows]


def test_a_former_name_goes_on_working(rig):
    rig = rig(WITH_IDS)
    rig.learn(*({"id": n, **row} for n, row in enumerate(T)))
    assert rig.ask({"id": "open", "color": "red"})["label"] == "A"
    Rename(rig.store, "a", "Alpha").run()
    assert rig.ask({"color": "red"})["label"] == "Alpha"
    rig.learn(T[0], {"id": "open", "y": "A"}, {"id": 0, "y": "B"}, {"id": 1, "y": "alpha"})
    rig.assert_holds([*as_class("Alpha", [T[0]] * 4), *as_class("B", T[2:])])
    status = rig.status
    assert (status["served_correct"], status["duplicate"]) == (1, 1)
    assert status["aliases"] == {"A": "Alpha"}
    assert Rename(rig.store, "A", "Alpha").is_done


def test_aliases_never_chain_and_a_class_can_take_its_name_back(real_rig):
    rig = real_rig(COLOR)
    rig.learn(*T, C)
    for old, new in ("A", "B"), ("B", "C"), ("C", "A"):
        Rename(rig.store, old, new).run()
    assert rig.status["aliases"] == {"B": "A", "C": "A"}
    rig.assert_holds(as_class("A", [*T, C]))


def test_the_window_counts_a_miss_between_merged_classes_as_right(real_rig):
    rig = real_rig(COLOR)
    rig.learn(*T * 5, *as_class("C", [T[0]] * 3))
    before = rig.status
    assert {"label": "C", "answer": "A", "rows": 3} in before["confused"]
    Rename(rig.store, "C", "A").run()
    assert rig.status["rolling_accuracy"] == pytest.approx(before["rolling_accuracy"] + 3 / 23)


def test_renaming_rewrites_the_spec_and_keeps_the_cutoff(real_rig):
    named = {
        "positive": "B",
        "default_label": "B",
        "classes": ["A", "B"],
        "prior": {"A": 1, "B": 2},
    }
    settings = {"precision": 0.8, "id_field": "id", "default_after": "1h", **named}
    rig = real_rig(spec := as_spec({"features": {"x": "gaussian"}, **settings}))
    rig.learn(overlapping(400))
    before = rig.status
    Rename(rig.store, "B", "fraud").run()
    after = read_meta(rig.store).spec
    assert (after.positive, after.default_label) == ("fraud", "fraud")
    assert (after.classes, after.prior) == (("A", "fraud"), {"A": 1, "fraud": 2})
    assert before["cutoff"]
    for key in "cutoff", "precision", "rolling_accuracy":
        assert rig.status[key] == before[key]
    assert rig.ask({"x": 4})["status"] == "ok"
    assert catalog.create(rig.store, spec) == (after, False)  # as a start-up script does again
    with pytest.raises(SpecError, match="names the class 'fraud' in positive and default_label"):
        Retire(rig.store, "fraud")


def test_a_retired_class_is_gone_until_it_is_allowed(rig):
    rig = rig(WITH_IDS)
    rig.learn(*T, {"id": 1, **C}, {"id": 2, **C}, {"id": 3, **C})
    Retire(rig.store, "c").run()
    assert [*rig.ask({"color": "green"})["probabilities"]] == ["A", "B"]
    rig.learn(C, {"id": 1, "y": "B"})
    assert [letter.reason for letter in rig.letters] == ["y: the class 'C' is retired"]
    rig.assert_holds([*T, C | {"y": "B"}])

    Allow(rig.store, "C").run()
    streams.replay(rig.store)
    rig.add("events", id=3, _op="forget")
    rig.learn({"id": 2, "y": "B"})
    rig.assert_holds([*T, C, *as_class("B", [C, C])])


@pytest.mark.parametrize(
    ("change", "names", "reason"),
    [
        (Rename, ["Bb", "X"], "no class 'Bb'; the nearest is 'B'"),
        (Rename, ["B", " "], "stands for a missing value"),
        (Rename, ["B", "C"], "'C' is retired"),
        (Rename, ["A", "B"], "'A' is a former name of the class 'Alpha'"),
        (Retire, ["X"], "no class 'X'"),
        (Allow, ["X"], "no class 'X'"),
    ],
)
def test_refusals(real_rig, change, names, reason):
    rig = real_rig(COLOR)
    rig.learn(*T, C)
    Rename(rig.store, "A", "Alpha").run()
    Retire(rig.store, "C").run()
    with pytest.raises(SpecError, match=reason):
        change(rig.store, *names)


def test_update_keeps_aliases_and_cannot_set_them(real_rig):
    rig = real_rig(COLOR)
    rig.learn(*T)
    Rename(rig.store, "A", "Alpha").run()
    assert catalog.update(rig.store, rig.spec) == []
    with pytest.raises(SpecError, match="changed by `tallybayes classes`"):
        catalog.update(rig.store, rig.spec.but(retired=["B"]))


def test_the_allow_list_names_the_nearest_class(rig):
    rig = rig(COLOR | {"classes": ["billing", "shipping"]})
    rig.learn(*as_class("Billing", T), {"color": "red", "y": "shiping"})
    (letter,) = rig.letters
    assert (
        letter.reason == "y: 'shiping' is not one of the spec's classes; the nearest is 'shipping'"
    )
    assert rig.status["classes"] == {"Billing": 4}
    with pytest.raises(InputError, match="the nearest is 'billing'"):
        Model(rig.spec).learn_one({"color": "red"}, "biling")
