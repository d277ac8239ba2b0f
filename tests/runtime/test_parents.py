"""Children and their parent in Redis, with real workers."""

import io
import json
import random
import re
from pathlib import Path

import pytest

from support.family import CHILD, PARENT, customer_rows, parent_rows, unlabelled
from support.repairs import kept_rows, now, rebuild, undo
from support.rig import Rig, assert_same_counters, until
from support.simulation import Simulation, draw_settings
from support.topologies import admin, start_cluster
from tallybayes import Model, SpecError
from tallybayes.repair.classes import Rename
from tallybayes.store import catalog
from tallybayes_worker.handlers.predictor import Predictor

ASKED = unlabelled(customer_rows(12, seed=2))
KEPT = {"id_field": "id", "history": "1h"}
FLOOD = [row | {"topic": "spam"} for row in unlabelled(customer_rows(200))] * 3


@pytest.fixture
def parent(real_rig):
    rig = real_rig(PARENT)
    rig.learn(parent_rows())
    return rig


@pytest.fixture
def child_of(real_rig):
    return lambda parent, **settings: real_rig(CHILD.but(parent=parent.model, **settings))


def in_process(rows, spec=CHILD):
    (parent := Model(PARENT)).learn_many(parent_rows())
    (child := Model(spec, parent=parent)).learn_many(rows)
    return child


def with_ids(rows):
    return [row | {"id": str(n)} for n, row in enumerate(rows)]


def assert_answers_as(rig, model):
    replies = [rig.ask(ASKED[0]), *rig.ask(ASKED[1:])]
    for reply, expected in zip(replies, model.predict_proba_many(ASKED), strict=True):
        assert reply["probabilities"] == pytest.approx(expected, abs=1e-6)


def test_it_answers_from_the_first_request_as_in_process(parent, child_of):
    child, before = child_of(parent), parent.stored
    assert_answers_as(child, in_process([]))
    assert "_parent" in child.ask(ASKED[0], _explain=1)["explanation"]["features"]
    child.learn(rows := customer_rows(40))
    assert_answers_as(child, in_process(rows))
    assert_same_counters(parent.stored, before)
    status = child.status
    assert (status["parent"], status["parent_problem"]) == (parent.model, None)
    assert status["unknown_fields"] == []  # the parent reads `plan`


def test_children_share_one_replica_and_follow_it(parent, child_of):
    children = [child_of(parent) for _ in range(3)]
    worker = parent.worker(Predictor, models=[child.model for child in children])
    with parent.running(worker):
        assert all(child.client.predict(ASKED[0]).status == "ok" for child in children)
        replica = worker.parents.replicas[parent.model].replica
        parent.learn([{"text": "zzzz yyyy", "topic": "new"}] * 30)
        assert {child.client.predict({"text": "zzzz yyyy"}).label for child in children} == {"new"}
        assert [each.replica for each in worker.parents.replicas.values()] == [replica]


def test_a_request_in_slices_starts_again_if_the_parent_gains_a_class(parent, child_of):
    child = child_of(parent)
    worker = child.worker(
        Predictor, tuning={"answer_slice_s": 0}, models=[child.model, parent.model]
    )
    child.add("requests", _reply="r", _json=json.dumps([*ASKED * 10, {"text": "zzzz yyyy"}]))
    until(lambda: not worker.step() and worker.models[child.model].state.name == "SLICING")
    parent.learn([{"text": "zzzz yyyy", "topic": "a"}] * 30)
    Rename(parent.store, "refund", "billing").run()  # so that the number of classes stays
    replies = json.loads(until(lambda: not worker.step() and child.call("LPOP", "reply:r")))
    assert replies[-1]["label"] == "a"
    assert [reply["label"] for reply in replies[:12]] == [r["label"] for r in child.ask(ASKED)]


def test_rows_come_out_exactly_whatever_the_parent_has_learned_since(parent, child_of):
    child, rows = child_of(parent, **KEPT), with_ids(customer_rows(40))
    child.learn(rows[:10], customer_rows(5, seed=5))
    child.ask(unlabelled(rows[10:30]))
    child.ask(unlabelled(rows)[30])
    parent.learn(FLOOD)
    child.learn([{"id": row["id"], "y": row["y"], "plan": "b"} for row in rows[10:31]])
    child.learn({"id": 0, "y": "other"}, rows[1], rows[2] | {"y": "other"})
    child.add("events", _op="forget", id=3)
    child.add("events", _op="withdraw", id=11)
    child.drain()
    since = now(child)
    child.learn(rows[31:], customer_rows(5, seed=6), rows[32] | {"id": "4"}, {"id": 5, "y": "bad"})
    undo(child, since)

    final = [rows[0] | {"y": "other"}, rows[1], rows[2] | {"y": "other"}, *rows[4:11], *rows[12:31]]
    expected = in_process(final + customer_rows(5, seed=5))._classifier
    assert len(expected.state.parent_counts)
    assert_same_counters(child.stored, expected)
    rebuild(child, child.spec.but(alpha=2))
    assert_same_counters(child.stored, expected)
    assert {name for row in kept_rows(child) for name in row} == {"id", "text", "y"}

    catalog.update(child.store, child.spec.but(parent=None))
    undo(child, 1)
    assert child.stored.dump().counts == {}


def test_a_history_without_ids_keeps_the_parents_answer(parent, child_of, cli, tmp_path):
    child, rows, file = child_of(parent, history="1h"), customer_rows(30), tmp_path / "m.json"
    child.learn(rows)
    since = now(child)
    child.learn(customer_rows(30, seed=3))
    parent.learn(FLOOD)
    assert cli("export", child.model, file, "--redis", child.url).code == 0
    assert cli("import", child.model, file, "--replace", "--redis", child.url).code == 0
    undo(child, since)
    assert_same_counters(child.stored, in_process(rows)._classifier)


def test_update_adds_and_removes_it(parent, real_rig):
    child = real_rig(CHILD)
    assert child.ask(ASKED[0])["status"] == "untrained"
    catalog.update(child.store, CHILD.but(parent=parent.model))
    assert_answers_as(child, in_process([]))
    catalog.update(child.store, CHILD)
    assert child.ask(ASKED[0])["status"] == "untrained"
    child.predictor.step()
    assert (child.predictor.parents.replicas, child.status["parent"]) == ({}, None)
    catalog.delete(parent.store)


@pytest.mark.parametrize("command", ["update", "rebuild"])
def test_a_preview_writes_nothing_to_the_parent(parent, real_rig, cli, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    child = real_rig(CHILD.but(**KEPT))
    child.learn(with_ids(customer_rows(20)))
    change = "--set", f"parent={parent.model}", "--set", "history=10m", "--redis", child.url
    assert "nothing was changed" in cli(command, child.model, *change).err
    assert not parent.call("EXISTS", "children")
    assert cli(command, child.model, *change, "--yes").code == 0
    assert parent.call("HKEYS", "children") == [child.model.encode()]


def test_a_renamed_class_of_either_model_keeps_its_meaning(parent, child_of):
    child = child_of(parent)
    child.learn(customer_rows(40))
    before = [reply["label"] for reply in child.ask(ASKED)]
    Rename(parent.store, "billing", "invoices").run()
    Rename(child.store, "spam", "junk").run()
    replies = child.ask(ASKED)
    assert [reply["label"] for reply in replies] == [b.replace("spam", "junk") for b in before]
    assert not {"spam", "billing"} & {*replies[0]["probabilities"]}


def test_it_answers_alone_while_the_parent_is_paused_or_missing(parent, child_of, cli):
    child, rows = child_of(parent), customer_rows(20)
    child.learn(rows)
    (alone := Model(CHILD)).learn_many(rows)
    consumer = parent.trainer.model.consumer
    parent.store.link.run(consumer.pause("it is damaged", 60))
    assert_answers_as(child, alone)
    assert child.status["parent_problem"] == "its trainer has paused it: it is damaged"
    parent.store.link.run(consumer.resume())
    assert_answers_as(child, in_process(rows))
    parent.call("UNLINK", "meta")
    assert_answers_as(child, alone)
    assert "alone" in cli("status", child.model, "--redis", child.url).out
    assert child.status["parent_problem"] == "it is missing"
    child.learn(rows)
    assert child.status["events"] == 40


def test_what_would_break_a_family_is_refused(parent, child_of, real_rig):
    child, other = child_of(parent), real_rig(PARENT)
    with pytest.raises(SpecError, match=f"is the parent of {child.model};"):
        catalog.delete(parent.store)
    with pytest.raises(SpecError, match="one level deep"):
        child_of(child)
    with pytest.raises(SpecError, match="one level deep"):
        catalog.update(parent.store, PARENT.but(parent=other.model))
    with pytest.raises(SpecError, match="its own parent"):
        catalog.update(other.store, PARENT.but(parent=other.model))
    with pytest.raises(SpecError, match="there is no model typo"):
        real_rig(CHILD.but(parent="typo"))
    catalog.delete(child.store)
    assert not parent.call("EXISTS", "children")
    catalog.delete(parent.store)


def test_a_target_precision_holds_for_the_combined_answer(parent, child_of):
    child, accepted = child_of(parent, id_field="id", precision=0.9), []
    rows = with_ids(customer_rows(600))
    for start in range(0, len(rows), 20):
        part = rows[start : start + 20]
        replies = zip(child.ask(unlabelled(part)), part, strict=True)
        accepted += [r["label"] == row["y"] for r, row in replies if r["status"] == "ok"]
        child.learn([{"id": row["id"], "y": row["y"]} for row in part])
    assert len(accepted) > 300
    assert sum(accepted) / len(accepted) >= 0.88


@pytest.mark.parametrize("way", [[], ["--holdout", "0.7"], ["--delay", "5"]], ids=str)
def test_evaluate_shows_the_gain(parent, cli, tmp_path, way):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, customer_rows(80))))
    (spec := tmp_path / "spec.toml").write_text(CHILD.to_toml())
    command = ["evaluate", file, "--spec", spec, *way, "--redis", parent.url]
    alone = json.loads(cli(*command, "--json").out)
    report = json.loads(cli(*command, "--parent", parent.model, "--json").out)
    assert report["accuracy"] > report["accuracy_alone"] == alone["accuracy"]
    assert f"{parent.model} gives +" in cli(*command, "--parent", parent.model).out


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(4))
def test_under_seeded_faults_each_row_counts_once_and_comes_out_whole(parent, child_of, seed):
    settings = draw_settings(seed) | KEPT
    child, chance = child_of(parent, **settings), random.Random(seed)
    simulation, rows = Simulation(child, seed), with_ids(customer_rows(40, seed))
    for n, row in enumerate(rows):
        if chance.random() < 0.5:
            child.add("requests", _json=json.dumps(unlabelled([row])[0]))
            child.send({"id": row["id"], "y": row["y"]})
        else:
            child.send(row | {"y": "wrong"}, row)
        parent.learn(FLOOD[10 * n : 10 * n + 10])
        simulation.turn()
    simulation.finish()
    assert (child.status["events"], child.letters) == (len(rows), [])
    assert len(child.stored.state.parent_counts)
    for row in rows:
        child.add("events", _op="forget", id=row["id"])
        simulation.turn()
    simulation.finish()
    assert child.stored.dump().counts == {}


@pytest.mark.faults
def test_on_a_cluster_a_worker_for_the_child_alone_needs_the_manuals_acl(start_redis, spawn):
    url, nodes = start_cluster(start_redis)
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    rules = re.findall(r"^ACL SETUSER (worker .*(?:\n  .*)*)", manual, re.MULTILINE)

    def apply(rule):
        for node in nodes:
            admin(node).execute_command("ACL", "SETUSER", *rule.split(), "+cluster|slots")

    parent = Rig(url, "all", PARENT)
    child = Rig(url, "tickets", CHILD.but(parent="all"))
    assert parent.store.link.node != child.store.link.node
    parent.learn(parent_rows())
    apply(rules[0])
    worker = spawn("serve", "tickets", "--redis", url.replace("//", "//worker:PASSWORD@"))
    assert child.client.predict(ASKED[0], timeout=30).status == "untrained"
    assert "NOPERM" in child.status["parent_problem"]
    apply(rules[1].replace("all-tickets", parent.model))
    until(lambda: child.client.predict(ASKED[0], timeout=30).status == "ok")
    assert child.status["parent_problem"] is None
    assert worker.end() == 0
