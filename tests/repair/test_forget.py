"""Erasing one person: what goes, what stays, and what is said to be out of reach."""

import json
from collections import Counter

import pytest

from support.mishaps import intercepted
from support.repairs import forget, kept_rows, rebuild, undo
from support.rig import entry_at
from support.simulation import Crash
from tallybayes import InputError, SpecError
from tallybayes.repair.classes import Allow, Rename, Retire
from tallybayes.repair.removal import Forget
from tallybayes.store import transfer
from tallybayes.store.connection import name_of
from tallybayes.store.database import Database, Store

FEATURES = {"features": {"note": "text", "size": "gaussian"}}
KEPT = FEATURES | {"history": "1h", "history_fields": ["who"]}
WITH_IDS = KEPT | {"id_field": "id"}
ANN = {"who": "Änn", "note": "zebrafish", "size": 1}
BOB = {"who": "bob", "note": "hello", "size": 2}


def stored_bytes(rig):
    """All that Redis has of the model, but for the streams that workers trim."""
    keys = {key.decode().split("}:")[1] for key in rig.store.link.call("KEYS", rig.store.key("*"))}
    reads = {b"hash": ["HGETALL"], b"stream": ["XRANGE", "-", "+"], b"string": ["GET"]}
    found = []
    for key in keys - {"events", "requests"}:
        command, *arguments = reads.get(rig.call("TYPE", key), ["ZRANGE", 0, -1])
        found.append(rig.call(command, key, *arguments))
    return str(found)


@pytest.mark.parametrize("settings", [{}, {"adaptive": True}, {"precision": 0.9}], ids=str)
def test_nothing_of_the_person_is_left_even_after_a_restore(real_rig, settings):
    rig = real_rig(WITH_IDS | settings)
    theirs = [BOB | {"id": "b", "y": "B"}, BOB | {"y": "A"}]
    rig.learn([ANN | {"id": 1, "y": "A"}, ANN | {"id": 2, "y": "A"}, ANN | {"y": "B"}, *theirs])
    rig.learn(BOB | {"id": 2, "y": "B"})  # only an earlier version has the value
    rig.ask([ANN | {"id": 3}, BOB | {"id": 4}])
    rig.learn([ANN | {"size": "big", "y": "A"}, BOB | {"size": "big", "y": "A"}])
    rig.learn({"id": 1, "size": "zebra", "y": "A"})
    rig.add("events", _json=json.dumps(ANN)[:-1])
    rig.add("requests", id=5, size=1, entry=entry_at(50))
    rig.add("events", id=5, y="A", who="änn", entry=entry_at(60))
    rig.drain()
    backup = transfer.copy_out(rig.store)
    assert "zebrafish" in stored_bytes(rig)

    repair = forget(rig, WHO="ÄNN")
    assert repair.found == Counter(ids=4, rows_without_ids=1, deferred_events=1, dead_letters=3)
    assert repair.unreached == Counter(waiting_entries=1)
    for _ in range(3):
        rig.assert_holds(theirs)
        assert "zebrafish" not in stored_bytes(rig)
        assert [row["who"] for row in kept_rows(rig)] == ["bob"] * 2
        assert (rig.status["deferred"], rig.status["history_rows"]) == (0, 2)
        assert [json.loads(letter.original)["who"] for letter in rig.letters] == ["bob"]
        assert Forget(rig.store, {"who": "änn"}).found == Counter()
        transfer.copy_in(rig.store, backup, replace=True)
    rig.learn({"id": 4, "y": "A"})
    rig.assert_holds([*theirs, BOB | {"y": "A"}])


def test_a_restore_brings_back_what_was_undone_or_sent_later(real_rig):
    rig = real_rig(KEPT)
    rig.learn(rows := [ANN | {"y": "A"}, BOB | {"y": "B"}])
    before = transfer.copy_out(rig.store)
    rebuild(rig, rig.spec.but(features={"size": "categorical"}))
    forget(rig, who="änn")
    undo(rig, 1)
    rig.learn(rows[0])
    after, rig.spec = transfer.copy_out(rig.store), before.spec
    assert transfer.copy_in(rig.store, before, replace=True).forgotten_rows == 1
    rig.assert_holds(rows[1:])
    assert transfer.copy_in(rig.store, after, replace=True).forgotten_rows == 0
    assert rig.status["events"] == 1


def allow_again(rig):
    Retire(rig.store, "A").run()
    Allow(rig.store, "A").run()


@pytest.mark.parametrize(
    "uncount",
    [
        lambda rig: undo(rig, 1, y="A"),
        lambda rig: rebuild(rig, rig.spec.but(classes=["B"]), partial=True),
        allow_again,
    ],
    ids=["undone", "left out", "retired"],
)
def test_a_row_without_an_id_goes_though_it_no_longer_counts(real_rig, uncount):
    rig = real_rig(KEPT)
    rig.learn([ANN | {"y": "A"}, other := BOB | {"y": "B"}])
    before = transfer.copy_out(rig.store)
    uncount(rig)
    backups = [before, transfer.copy_out(rig.store)]
    assert forget(rig, who="änn").found == Counter(rows_without_ids=1)
    assert "zebrafish" not in stored_bytes(rig)
    for backup in backups:
        transfer.copy_in(rig.store, backup, replace=True)
        assert "zebrafish" not in stored_bytes(rig)
        assert rig.status["history_rows"] == 1
        rig.assert_holds([other])


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.parametrize("multilabel", [False, True])
def test_a_restore_erases_just_those_rows_though_classes_were_renamed(
    real_rig, multilabel, rebuilt
):
    rig = real_rig(KEPT | {"multilabel": multilabel})
    rig.learn([ANN | {"y": "a"}, BOB | {"y": "b"}])
    before = transfer.copy_out(rig.store)
    Rename(rig.store, "a", "z").run()
    if rebuilt:
        rebuild(rig, rig.spec)
        assert rig.status["classes"] == {"z": 1, "b": 1}
    forget(rig, y="z")
    Rename(rig.store, "b", "z").run()
    for backup in transfer.copy_out(rig.store), before:
        transfer.copy_in(rig.store, backup, replace=True)
        assert [row["who"] for row in kept_rows(rig)] == ["bob"]
        assert rig.status["events"] == 1


@pytest.mark.parametrize("where", [{"who": "änn"}, {"y": "x"}], ids=str)
def test_rows_with_tags_go_too(real_rig, where):
    rig = real_rig(KEPT | {"multilabel": True})
    rig.learn([ANN | {"y": ["x", "z"]}, ANN | {"y": ["x"]}, other := BOB | {"y": ["w", "z"]}])
    rig.learn([ANN | {"y": ["x", "z"], "size": "big"}, BOB | {"y": "z", "size": "big"}])
    backup, repair = transfer.copy_out(rig.store), forget(rig, **where)
    assert (+repair.found, +repair.unreached) == ({"rows_without_ids": 2, "dead_letters": 1}, {})
    rig.assert_holds([other])
    transfer.copy_in(rig.store, backup, replace=True)
    rig.assert_holds([other])


def test_it_says_what_it_could_not_search(rig):
    rig = rig({"features": {"who": "categorical", "size": "gaussian"}, "id_field": "id"})
    rest = [{"who": "ann", "y": "A"}, {"id": 2, "size": 1, "y": "B"}]
    rig.learn([{"id": 1, "who": "ann", "y": "A"}, *rest])
    rig.learn({"size": "x" * 70_000, "who": "ann", "y": "A"})
    rig.send(rest[0])
    assert forget(rig, who="ann").unreached == dict.fromkeys(
        ["rows_no_longer_kept", "rows_without_the_field", "cut_dead_letters", "waiting_entries"], 1
    )
    rig.assert_holds(rest)


def test_a_row_that_comes_after_the_search_goes_too_unless_its_id_was_given_away(real_rig):
    rig = real_rig(WITH_IDS)
    rig.learn(ANN | {"id": 1, "y": "A"})
    repair = Forget(rig.store, {"who": "änn"})
    rig.add("events", id=1, _op="forget")
    rig.learn(BOB | {"id": 1, "y": "B"}, ANN | {"id": 2, "y": "A"})
    repair.run()
    rig.assert_holds([BOB | {"y": "B"}])


def test_what_makes_no_sense_is_refused(real_rig):
    with pytest.raises(InputError, match="keeps no field 'email'"):
        forget(real_rig(KEPT), email="a")
    with pytest.raises(InputError, match="the value is empty"):
        forget(real_rig(KEPT), who=" ")
    with pytest.raises(SpecError, match="keeps no field 'note'"):
        forget(real_rig(FEATURES), note="a")


def test_a_second_run_writes_the_checkpoint_that_the_first_did_not_reach(real_rig):
    rig = real_rig(KEPT)
    rig.learn([ANN | {"y": "A"}, BOB | {"y": "B"}])

    def exchange(send, commands):
        if name_of(commands[0]) == "the fold script":
            raise Crash
        return send(commands)

    with pytest.raises(Crash):
        Forget(
            Store(Database(rig.url, transport=intercepted(exchange)), rig.model), {"y": "A"}
        ).run()
    assert "zebrafish" in stored_bytes(rig)
    assert forget(rig, y="A").found == Counter()
    assert "zebrafish" not in stored_bytes(rig)
    assert rig.ask(BOB)["events"] == 1
