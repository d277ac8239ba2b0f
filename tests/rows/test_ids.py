"""Late labels, duplicates, corrections and forgetting."""

import msgpack
import pytest

from support.data import COLOR, KINDS, MIXED, MULTINOMIAL, T, mixed_rows
from support.mishaps import take_and_die
from support.repairs import rebuild
from support.rig import as_spec, entry_at, spelt, until
from tallybayes import SpecError
from tallybayes.rows.ids import Ledger
from tallybayes.store import catalog
from tallybayes_worker.handlers.trainer import Trainer

IDS = {**COLOR, "id_field": "id"}


def figures(rig, *keys):
    status = rig.status
    return [status[key] for key in keys]


def test_relabelling_twice_moves_the_counts_once(rig):
    rig = rig(IDS)
    rig.learn({"id": "e1", "color": "red", "y": "A"})
    rig.learn({"id": "e1", "color": "red", "y": "B"}, {"id": "e1", "y": "B"})
    rig.assert_holds([("red", "B")])
    assert figures(rig, "classes", "scored", "corrected", "duplicate") == [{"B": 1}, 1, 1, 1]


def test_a_packed_column_may_repeat_one_id_and_leave_another_unused(real_rig):
    rig, ids = real_rig(IDS), {"values": ["e1", "e2"], "u8": bytes(2)}
    columns = {"id": ids, "color": ["red", "red"], "y": ["A", "B"]}
    rig.add("events", _msgpack=msgpack.packb({"_columns": columns}))
    rig.drain()
    rig.assert_holds([("red", "B")])


@pytest.mark.parametrize(
    "settings", [{}, {"history": "1d"}, {"precision": 0.6}, {"adaptive": True}]
)
def test_new_ids_are_learned_alike_by_the_column_and_one_by_one(real_rig, monkeypatch, settings):
    rows = [{"id": n, "color": f"c{n % 5}", "y": "AB"[n % 3 > 0]} for n in range(150)]
    by_column, one_by_one = real_rig(IDS | settings), real_rig(IDS | settings)
    by_column.learn(rows)
    monkeypatch.setattr(Ledger, "_are_all_new", lambda *_: False)
    one_by_one.learn(rows)
    for rig in by_column, one_by_one:
        rig.learn([{"id": n, "y": "C"} for n in range(100, 130)])
    assert by_column.stored.dump() == one_by_one.stored.dump()
    keys = "scored", "correct", "corrected", "history_rows", "precision"
    assert figures(by_column, *keys) == figures(one_by_one, *keys)
    assert figures(by_column, "scored", "corrected") == [150, 30]


def test_forgetting_an_unknown_id_changes_nothing(rig):
    rig = rig(IDS)
    rig.client.forget("nobody")
    rig.client.label("nobody", "A")
    rig.learn(T)
    rig.assert_holds(T)
    assert [letter.kind for letter in rig.letters] == ["unknown_id"] * 2


def test_a_late_label_scores_the_answer_that_was_served(rig):
    rig = rig(IDS)
    rig.learn(T)
    answer = rig.ask({"id": "p1", "color": "red"})
    assert (answer["label"], answer["id"]) == ("A", "p1")
    rig.learn([["red", "B"]] * 20)
    assert rig.ask(["red"])["label"] == "B"
    rig.learn({"id": "p1", "y": "B"}, {"id": "p1", "y": "B"})
    rig.assert_holds(T + [["red", "B"]] * 21)
    assert figures(rig, "served_scored", "served_correct", "served_accuracy") == [1, 0, 0]
    assert figures(rig, "labelled_share", "duplicate") == [1, 1]


@pytest.mark.parametrize("rows", [1, 30], ids=["one request", "many requests"])
def test_a_label_alone_learns_every_kind_of_feature(rig, rows):
    rig, rows = rig(MIXED.but(id_field="id")), mixed_rows(rows)
    rig.ask([{**row, "id": n} for n, row in enumerate(rows)])
    rig.learn([{"id": str(n), "y": row["y"]} for n, row in enumerate(rows)])
    rig.learn([{**row, "id": n} for n, row in enumerate(rows)])
    rig.assert_holds(rows)
    assert figures(rig, "duplicate", "corrected") == [len(rows), 0]


def test_forgetting_erases_the_row_and_what_only_it_had_brought(rig):
    rig = rig(IDS)
    rig.learn(T, {"id": "x", "color": "secret", "y": "C"})
    rig.ask({"id": "x", "color": "secret"})
    rig.client.forget("x")
    rig.client.forget("x")
    rig.drain()
    rig.assert_holds(T)
    assert figures(rig, "forgotten", "duplicate", "dead") == [1, 1, 0]
    assert "secret" not in str(
        [rig.call("HGETALL", key) for key in ("learned", "served", "counts")]
    )
    assert rig.ask(["red"])["probabilities"] == pytest.approx({"A": 36 / 41, "B": 5 / 41})


def test_a_wild_typo_is_taken_out_without_trace(rig):
    rig = rig({"id_field": "id", "features": {"x": "gaussian"}})
    rows = [{"id": n, "x": 20 + n / 7, "y": "AB"[n % 2]} for n in range(20)]
    rig.learn([*rows[:19], {**rows[19], "x": 1e12}])
    rig.learn(rows[19])
    rig.assert_holds(rows)


def test_ids_are_exact_strings(rig):
    rig = rig(IDS)
    rig.learn([{"id": key, "color": "red", "y": "A"} for key in ("a", "A", " a", 1, "1", "01")])
    assert figures(rig, "events", "duplicate") == [5, 1]


def test_a_retried_request_leaves_the_learned_row_alone(rig):
    rig = rig(IDS)
    rig.ask({"id": "x", "color": "red"})
    rig.learn({"id": "x", "y": "A"})
    rig.ask({"id": "x", "color": "red"})
    rig.learn({"id": "x", "y": "B"})
    rig.assert_holds([("red", "B")])
    assert figures(rig, "served_scored") == [1]


def test_a_later_request_outlives_an_earlier_forget(rig):
    rig = rig(IDS)
    rig.add("requests", id="x", color="red", entry=entry_at(-4000))
    rig.add("events", id="x", _op="forget", entry=entry_at(-3000))
    rig.add("requests", id="x", color="blue", entry=entry_at(-2000))
    rig.add("events", id="x", y="B", entry=entry_at(-1000))
    rig.drain(rig.predictor)
    rig.drain()
    rig.assert_holds([("blue", "B")])


def test_a_correction_is_never_overtaken_by_what_it_corrects(rig):
    rig = rig(IDS, reclaim_after=0.05)
    rig.send({"id": "x", "color": "red", "y": "A"})
    rig.store.link.run(rig.worker(Trainer).model.consumer.read_new(1))
    rig.learn({"id": "x", "y": "B"})
    rig.assert_holds([("red", "B")])


def test_forgetting_a_row_whose_values_were_pruned(rig):
    rig = rig({"id_field": "id", "features": {"note": {"kind": "text", "max_values": 2}}})
    rig.learn({"id": "x", "note": "one off", "y": "A"}, *[["often seen", "A"]] * 3)
    rig.client.forget("x")
    rig.drain()
    rig.assert_holds([["often seen", "A"]] * 3)


def test_a_row_is_taken_out_of_just_the_features_that_counted_it(rig):
    rig, row = rig(IDS), {"color": "red", "size": "big", "y": "A"}
    rig.learn({**row, "id": "old"})
    catalog.update(
        rig.store, as_spec({**IDS, "features": {"color": "categorical", "size": MULTINOMIAL}})
    )
    rig.learn({**row, "id": "new"})
    rig.client.forget("old")
    rig.drain()
    assert spelt(rig.stored.dump()) == {("color", "red", "a"): 1, ("size", "big", "a"): 1}


def test_the_oldest_ids_go_first_past_max_ids(rig):
    rig = rig({**IDS, "max_ids": 3})
    rig.learn([{"id": n, "color": "red", "y": "A"} for n in range(5)])
    assert sorted(rig.call("HKEYS", "learned")) == [b"2", b"3", b"4"]
    assert figures(rig, "events", "ids", "evicted") == [5, 3, 2]


def test_ids_expire_with_no_traffic(rig):
    rig = rig({**IDS, "remember": "50ms"})
    rig.ask({"id": "x", "color": "red"})
    until(lambda: rig.trainer.step() or rig.status["evicted"])
    assert not rig.call("EXISTS", "served")


@pytest.mark.parametrize("bad", [{"id": "nobody", "y": "typo"}, {"id": "empty", "y": "typo"}])
def test_a_rejected_label_takes_no_place_among_the_classes(rig, bad):
    rig = rig({**IDS, "max_classes": 2})
    rig.learn(T[0])
    rig.ask({"id": "empty"})
    rig.learn([bad, T[3], {"id": "x", "color": "red", "y": "C"}])
    rig.assert_holds([T[0], T[3]])
    assert [letter.row for letter in rig.letters] == [0, 2]


def test_a_model_without_ids_keeps_none(rig):
    rig = rig({"features": KINDS})
    rig.learn([{**row, "id": "same"} for row in mixed_rows(5)])
    assert "id" not in rig.ask({"id": "same"})
    assert figures(rig, "events", "ids") == [5, 0]
    with pytest.raises(SpecError, match="no id_field"):
        rig.client.forget("same")


@pytest.mark.parametrize("settings", [{}, {"multilabel": True}, {"adaptive": True}], ids=str)
def test_a_disabled_feature_has_no_say_in_scoring_a_stored_row(real_rig, settings):
    features = {"color": "categorical", "note": "text", "size": "categorical"}
    rig = real_rig({"features": features, "id_field": "id", "history": "1h"} | settings)
    rows = [{"color": "red", "note": "hello", "size": y, "y": y} for y in "AAB" * 5]
    rig.learn(rows)
    rig.ask({"id": 1, "color": "red", "note": "hello", "size": "B"})
    disabled = features | {"size": {"kind": "categorical", "enabled": False}}
    catalog.update(rig.store, spec := rig.spec.but(features=disabled))
    correct = rig.status["correct"]
    rig.learn({"id": 1, "y": "B"})
    assert figures(rig, "events", "rejected", "correct") == [16, 0, correct]
    rebuild(rig, spec)
    assert rig.status["events"] == 16


def test_entries_that_wait_for_their_turn_are_not_claimed_while_commits_go_on(real_rig):
    rig, now = real_rig(IDS, reclaim_after=0.001), [0.0]
    trainer = rig.worker(Trainer, tuning={"clock": lambda: now[0], "idle_after_s": 1.0})
    rig.send({"id": "first", "color": "red", "y": "A"})
    rig.drain(trainer)
    rig.send({"id": "second", "color": "red", "y": "B"})
    take_and_die(rig)
    until(lambda: rig.call("XPENDING", "events", "trainers", "IDLE", 5, "-", "+", 1))
    model = trainer.model
    assert model.visited(rig.store.link.run(model.visit()), 1).claimed == 0
    now[0] += 2  # with no commit, so their holder may be dead
    assert model.visited(rig.store.link.run(model.visit()), 1).claimed == 1
