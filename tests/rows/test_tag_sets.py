"""A model with tags, through Redis: ids, checks, the history and repairs."""

import json
import random

import pytest

from support.data import ALL_KINDS, TAGS, tagged_rows, tagged_texts
from support.repairs import kept_rows, now, rebuild, undo
from support.simulation import Simulation, draw_settings
from support.topologies import start_cluster
from tallybayes import SpecError
from tallybayes.learning.cutoff import CheckWindow
from tallybayes.repair.classes import Allow, Rename, Retire
from tallybayes.store import catalog
from tallybayes.store.status import read_accuracy

KEPT = TAGS.but(id_field="id", history="1d")


def with_ids(rows):
    return [row | {"id": str(n)} for n, row in enumerate(rows)]


def retagged(rows, old, *new):
    return [row | {"y": [n for t in row["y"] for n in (new if t == old else [t])]} for row in rows]


def random_changes(chance, truth, pool, steps):
    """Events, corrections and forgets, which it also applies to `truth`."""
    for _ in range(steps):
        id, tags, roll = (
            str(chance.randrange(12)),
            chance.sample("abcAB", chance.randrange(4)),
            chance.random(),
        )
        if id not in truth or roll < 0.3:
            truth[id] = chance.choice(pool) | {"id": id, "y": tags}
            yield truth[id], {}
        elif roll < 0.8:
            truth[id] = truth[id] | {"y": tags}
            yield {"id": id, "y": ",".join(tags) or []}, {}
        else:
            del truth[id]
            yield {"id": id}, {"_op": "forget"}


@pytest.mark.parametrize("seed", range(4))
def test_the_counters_equal_those_of_the_final_rows(real_rig, seed):
    rig, chance, truth = real_rig(KEPT.but(features=ALL_KINDS)), random.Random(seed), {}
    for row, fields in random_changes(chance, truth, tagged_rows(20, seed), 80):
        rig.add("events", _json=json.dumps(row), **fields)
        if chance.random() < 0.1:
            rig.drain()
    rig.drain()
    rig.assert_holds(truth.values())
    assert (rig.letters, rig.status["events"]) == ([], len(truth))
    for id in truth:
        rig.add("events", id=id, _op="forget")
    rig.drain()
    assert not rig.stored.dump()


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(4))
def test_the_same_under_faults(real_rig, seed):
    drawn = {k: v for k, v in draw_settings(seed).items() if k in ("precision", "audit", "history")}
    rig, chance, truth = real_rig(TAGS.but(id_field="id", **drawn)), random.Random(seed), {}
    simulation, pool = Simulation(rig, seed), tagged_texts(20, seed=seed)
    for n, (row, fields) in enumerate(random_changes(chance, truth, pool, 60)):
        rig.add("events", _json=json.dumps(row), **fields)
        if n % 6 == 0:
            truth[f"late{n}"] = late = chance.choice(pool)
            rig.add("requests", id=f"late{n}", text=late["text"])
            rig.send({"id": f"late{n}", "y": late["y"]})
        simulation.turn()
    simulation.finish()
    rig.assert_holds(truth.values())
    assert rig.letters == []


@pytest.mark.faults
def test_it_works_on_a_cluster(start_redis, own_rig):
    rig, rows = (
        own_rig(start_cluster(start_redis)[0], KEPT.but(precision=0.8)),
        with_ids(tagged_texts(60, 4)),
    )
    rig.learn(rows)
    Rename(rig.store, "t0", "t1").run()
    rig.assert_holds(retagged(rows, "t0", "t1"))
    assert rig.ask({"id": "x", "text": "w2"})["labels"] == ["t2"]


def test_status_gives_f1_over_the_window(rig):
    rig = rig(TAGS.but(window=3, max_classes=3))
    rig.learn([["p", ["a"]], ["q", ["B"]]] * 9, ["p", ["a"]], ["p", ["a", "b"]], ["q", ["c"]])
    status = rig.status
    assert (status["events"], status["classes"]) == (21, {"a": 11, "B": 10, "c": 1})
    assert (status["micro_f1"], status["macro_f1"]) == pytest.approx((4 / 7, 1 / 3))
    assert status["tags"]["B"] == {"precision": 0, "recall": 0}
    assert status["rolling_accuracy"] == pytest.approx(1 / 3)
    assert read_accuracy(rig.store) == {"rows": 3, "points": [{"rows": 3, "accuracy": 1 / 3}]}


def test_the_client_takes_and_gives_sets(real_rig):
    rig, rows = real_rig(KEPT), with_ids(tagged_texts(300))
    rig.client.learn_many([row | {"y": {*row["y"]}} for row in rows])
    rig.drain()
    asked = [{"text": "w1 w2", "id": "x"}, {"text": "w400 w401"}]
    with rig.running() as client:
        one = client.predict(asked[0], top=1)
        for table in asked, asked * 40, {"text": [row["text"] for row in asked]}:
            many = client.predict_many(table, keep=False)
            assert many.labels[:2] == [{"t1", "t2"}, set()]
            assert (many[0].labels, many[0].label) == (one.labels, one.label)
    rig.client.label("x", {"T2", "t1"})
    rig.drain()
    assert (rig.status["served_correct"], rig.client.get("x")["label"]) == (1, ["t1", "T2"])


def test_served_tags_are_checked_and_a_correction_revises_them(real_rig):
    rig = real_rig(KEPT.but(precision=0.8, audit=1))
    first = rig.ask({"id": "early", "text": "w1"})
    rig.learn(tagged_texts(400))
    reply = rig.ask({"id": "x", "text": "w1 w2"})
    assert (first["status"], reply["status"], reply["audit"]) == ("untrained", "ok", True)
    assert [row["labels"] for row in rig.client.review(9)["rows"]] == [[], reply["labels"]]
    before = CheckWindow(rig.spec, rig.stored.parameters).summary.count
    for tags, right in (["t1"], [True, False]), (["t2", "t3"], [False, True]):
        rig.learn({"id": "x", "y": tags})
        window = CheckWindow(rig.spec, rig.stored.parameters)
        assert (window.summary.count, window.checks["right"][-2:].tolist()) == (before + 2, right)
    assert rig.status["audits_returned"] == 1


def test_undo_rebuild_and_the_history(real_rig):
    rig, rows = real_rig(KEPT), with_ids(tagged_texts(40, tags=4))
    rig.learn(rows[:30])
    since = now(rig)
    rig.learn(rows[30:], {"id": "0", "y": ["wrong"]})
    assert undo(rig, since, y="Wrong").rows == 1
    rig.assert_holds(rows)
    undo(rig, since)
    assert sorted(map(str, (row["y"] for row in kept_rows(rig)))) == sorted(
        str(sorted(row["y"])) for row in rows[:30]
    )
    rebuild(rig, KEPT.but(features={"text": {"kind": "text", "ngrams": 3}}))
    rig.assert_holds(rows[:30])
    assert rig.status["history_rows"] == 30
    assert rig.status["micro_f1"] > 0
    with pytest.raises(SpecError, match="multilabel cannot change"):
        rebuild(rig, KEPT.but(multilabel=False))
    with pytest.raises(SpecError, match="multilabel cannot change"):
        catalog.update(rig.store, lambda spec: spec.but(multilabel=False))


@pytest.mark.parametrize("new", ["fresh", "t1"])
def test_a_renamed_tag_counts_once_in_each_row(real_rig, new):
    rig, rows = real_rig(KEPT.but(features={"text": "text", "n": "gaussian"})), tagged_texts(60, 4)
    rig.learn(rows := with_ids([row | {"n": n} for n, row in enumerate(rows)]))
    Rename(rig.store, "t0", new).run()
    rig.assert_holds(retagged(rows, "t0", new))
    both = next(row for row in rows if {"t0", "t1"} <= {*row["y"]})
    rig.learn({"id": both["id"], "y": ["t0"]})
    both["y"] = ["t0"]
    rig.assert_holds(retagged(rows, "t0", new))


def test_tags_merge_only_with_a_whole_history(real_rig):
    rig = real_rig(TAGS)
    rig.learn(tagged_texts(20, 4))
    with pytest.raises(SpecError, match="needs a history of every row"):
        Rename(rig.store, "t0", "t1")


def test_rows_lose_a_retired_tag_and_keep_the_others(real_rig):
    rig, rows = real_rig(KEPT), with_ids(tagged_texts(40, 4))
    rig.learn(rows[:30])
    Retire(rig.store, "t0").run()
    rig.learn(rows[30:])
    rig.assert_holds(rows := retagged(rows, "t0"))
    Allow(rig.store, "t0").run()
    rig.learn([{"id": row["id"], "y": ["t0"]} for row in rows[:20]])
    rig.assert_holds([row | {"y": ["t0"]} for row in rows[:20]] + rows[20:])
