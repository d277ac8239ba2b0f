"""Export, import, and the stored formats that every later release must open."""

import json

import pytest

from support.data import COLOR, MIXED, WITH_MISSING, T, mixed_rows
from support.mishaps import intercepted
from support.rig import assert_same_counters, clean_run
from tallybayes import Model, SetupError, SpecError
from tallybayes.snapshot import export
from tallybayes.spec import FORMAT
from tallybayes.store import transfer
from tallybayes.store.connection import name_of
from tallybayes.store.database import Database, Store

KEPT = ("events", "classes", "scored", "correct", "rolling_accuracy", "ids", "served")


@pytest.mark.parametrize("spec", [MIXED, WITH_MISSING], ids=["mixed", "counting missing"])
def test_an_export_comes_back_whole(rig, spec, tmp_path):
    rows = [{**row, "id": n} for n, row in enumerate(mixed_rows(40, kinds=spec.features))]
    source, target = rig(spec.but(id_field="id")), rig()
    source.learn(rows[1:])
    answer = source.ask(rows[0])
    export.write(transfer.copy_out(source.store), tmp_path / "m.json")
    transfer.copy_in(target.store, export.read(tmp_path / "m.json"), replace=False)

    assert [target.status[key] for key in KEPT] == [source.status[key] for key in KEPT]
    assert Model.load(tmp_path / "m.json").predict_proba_one(rows[0]) == answer["probabilities"]
    target.learn({"id": 0, "y": rows[0]["y"]}, rows)
    assert_same_counters(target.stored, clean_run(spec, rows))
    assert [path.name for path in tmp_path.iterdir()] == ["m.json"]


def test_an_export_is_of_one_instant_while_training_goes_on(real_rig):
    rig = real_rig(MIXED.but(id_field="id"))
    rows = [{**row, "id": n} for n, row in enumerate(mixed_rows(400))]
    rig.learn(rows[:200])
    later = iter(rows[200:])

    def exchange(send, commands):
        rig.learn(next(later))
        return send(commands)

    copier = Store(Database(rig.url, transport=intercepted(exchange)), rig.model)
    copy = transfer.copy_out(copier, page_ids=20)
    events = copy.events
    assert 200 < events == copy.parts["stats"]["scored"] == copy.ids
    assert_same_counters(copy.classifier(), clean_run(MIXED, rows[:events]))


def test_import_replaces_only_when_told_and_leaves_the_streams(rig):
    rig = rig(COLOR)
    rig.learn(T)
    copy = transfer.copy_out(rig.store)
    rig.learn(["green", "C"])
    assert rig.ask(["red"])["events"] == 5
    rig.send(T[3])
    with pytest.raises(SpecError, match="--replace"):
        transfer.copy_in(rig.store, copy, replace=False)
    transfer.copy_in(rig.store, copy, replace=True)
    assert rig.ask(["red"])["events"] == 4
    rig.drain()
    rig.assert_holds([*T, T[3]])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda text: text.replace(f'"tallybayes": {FORMAT}', '"tallybayes": 99'),
            "format version 99",
        ),
        (lambda text: text[:-20], "not a whole tallybayes export"),
        (lambda text: "[]", "not a whole tallybayes export"),
    ],
)
def test_a_strange_export_is_refused(tmp_path, damage, cause):
    path = tmp_path / "m.json"
    Model(MIXED).save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(SetupError, match=cause):
        Model.load(path)


def test_a_store_of_an_unknown_version_is_refused(rig):
    rig = rig(COLOR)
    rig.call("HSET", "meta", "format", 99)
    with pytest.raises(SetupError, match="format version 99"):
        rig.trainer.step()


@pytest.mark.parametrize("leaving", [0, 3], ids=["oldest", "among the others"])
def test_deferred_events_are_paged_while_they_come_and_go(real_rig, leaving):
    rig = real_rig(COLOR | {"id_field": "id"})
    rig.add("requests", _json=json.dumps([{"id": n, "color": "red"} for n in range(50)]))
    rig.learn([{"id": n, "y": "A"} for n in range(40)])
    later, pages = iter(range(40, 46)), []

    def exchange(send, commands):
        replies = send(commands)
        if name_of(commands[0]) == "the deferred script":
            pages.append(len(replies[0][2]))
            if id := next(later, None):
                (name,) = rig.call("ZRANGE", "deferred_order", leaving, leaving)
                rig.call("ZREM", "deferred_order", name)
                rig.call("HDEL", "deferred", name)
                rig.learn({"id": id, "y": "A"})
        return replies

    copier = Store(Database(rig.url, transport=intercepted(exchange)), rig.model)
    copy = transfer.copy_out(copier, page_ids=5)
    assert (max(pages), len(copy.parts["deferred"])) == (5, 40)
    assert sorted(copy.parts["deferred"].values()) == sorted(rig.call("HVALS", "deferred"))
