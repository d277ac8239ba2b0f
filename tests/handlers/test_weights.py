"""Learned feature weights, through Redis."""

import json

import pytest

from support.adaptive import copies
from support.repairs import now, rebuild, undo
from support.rig import clean_run
from tallybayes.store import catalog
from tallybayes_worker.handlers.trainer import Trainer

COPIES = {"features": dict.fromkeys("abcdefghij", "categorical")}
QUESTION = dict.fromkeys("abcdefghij", "True")


def weights(classifier):
    return classifier.describe(1)["weights"]


def confidence(rig):
    return rig.ask(QUESTION)["probabilities"]["True"]


def test_one_trainer_fits_what_a_model_in_process_does(rig):
    model, rows = rig(COPIES, batch=64), copies(400)
    model.learn(*rows)
    assert weights(model.stored) == pytest.approx(weights(clean_run(model.spec, rows)))
    assert confidence(model) < 0.9


def test_trainers_do_not_take_turns(real_rig):
    model, rows = real_rig(COPIES, batch=1), copies(3000)
    trainers = model.trainer, model.worker(Trainer)
    # An entry that another trainer has read, and not committed, holds up no one.
    model.send(rows[:1])
    events = model.store.key("events")
    model.store.link.call("XREADGROUP", "GROUP", "trainers", "slow", "STREAMS", events, ">")
    for at, start in enumerate(range(1, 3000, 200)):
        model.send(rows[start : start + 200])
        while trainers[at % 2].step():
            pass
    model.assert_holds(rows[1:])
    assert all(trainer.meters.outcomes["learned"] > 1000 for trainer in trainers)
    assert confidence(model) == pytest.approx(0.8, abs=0.05)


def test_update_switches_between_equal_and_learned(real_rig):
    model, rows = real_rig(COPIES | {"weights": "equal"}), copies(2000)
    model.learn(rows[:1000])
    catalog.update(model.store, model.spec.but(weights="learned"))
    assert confidence(model) > 0.999
    model.learn(rows[1000:])
    assert confidence(model) == pytest.approx(0.8, abs=0.07)
    catalog.update(model.store, model.spec.but(weights="equal"))
    assert confidence(model) > 0.999
    assert "weights" not in model.stored.describe(1)
    model.assert_holds(rows)


def test_late_labels_teach_the_weights(real_rig):
    model = real_rig(COPIES | {"id_field": "id"})
    rows = [row | {"id": str(at)} for at, row in enumerate(copies(400))]
    model.ask([row | {"y": None} for row in rows])
    model.learn([{"id": row["id"], "y": row["y"]} for row in rows])
    assert weights(model.stored) == pytest.approx(weights(clean_run(model.spec, rows)))


def test_undo_leaves_the_weights_and_rebuild_fits_them_afresh(real_rig):
    model, rows = real_rig(COPIES | {"history": "1d"}), copies(300)
    model.learn(rows)
    since = now(model)
    model.learn([row | {"y": str(row["y"] == "False")} for row in rows[:150]])
    misled = weights(model.stored)
    undo(model, since)
    model.assert_holds(rows)
    assert weights(model.stored) == misled
    rebuild(model, model.spec)
    assert weights(model.stored) == pytest.approx(weights(clean_run(model.spec, rows)))
    assert weights(model.stored) != pytest.approx(misled)


def test_inspect_and_evaluate_show_the_weights(real_rig, cli, tmp_path):
    model, rows = real_rig(COPIES), copies(300)
    model.learn(rows)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "spec.toml").write_text(model.spec.to_toml())
    expected = weights(model.stored)
    inspect = "inspect", model.model, "--redis", model.url
    for command in inspect, ("evaluate", tmp_path / "rows.jsonl", "--spec", tmp_path / "spec.toml"):
        assert json.loads(cli(*command, "--json").out)["weights"] == pytest.approx(expected)
        lines = [line.split() for line in cli(*command).out.splitlines()]
        assert ["j", f"{expected['j']:.2f}"] in [line[::2] for line in lines]
