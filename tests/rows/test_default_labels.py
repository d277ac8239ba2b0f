"""A served id that gets no label in time is learned with the spec's default."""

import time

from support.data import COLOR, T
from support.rig import as_spec, until
from tallybayes_worker.handlers.trainer import Trainer

DEFAULTS = {**COLOR, "id_field": "id", "default_label": "A", "default_after": "100ms"}


def defaulted(rig, count, *trainers):
    def step():
        for trainer in trainers or [rig.trainer]:
            trainer.step()
        return rig.status["defaulted"] >= count

    until(step)
    rig.drain()


def let_pass(seconds):
    """Time itself is the condition here."""
    time.sleep(seconds)


def test_it_is_learned_once_and_a_later_label_corrects_it(rig):
    rig = rig(DEFAULTS | {"default_after": "1h"})
    rig.ask([{"id": n, "color": "blue"} for n in range(4)])
    rig.learn({"id": 0, "y": "B"})
    rig.client.forget(1)
    rig.client.update(as_spec(DEFAULTS))
    defaulted(rig, 2, rig.trainer, rig.worker(Trainer))
    rig.assert_holds([T[3], ["blue", "A"], ["blue", "A"]])
    rig.learn({"id": 2, "y": "B"})
    rig.ask([{"id": n, "color": "red"} for n in range(4)])  # only the forgotten id is new again
    defaulted(rig, 3)
    rig.assert_holds([T[3], T[3], ["blue", "A"], T[0]])
    assert [rig.status[key] for key in ("defaulted", "corrected", "dead")] == [3, 1, 0]


def test_not_before_its_time(rig):
    rig = rig(DEFAULTS | {"default_after": "1h"})
    rig.ask({"id": "x", "color": "red"})
    rig.drain()
    assert rig.status["events"] == 0


def test_a_label_that_was_sent_in_time_wins_though_no_trainer_ran(real_rig):
    rig = real_rig(DEFAULTS | {"default_after": "1s", "remember": "1h"})
    rig.ask([{"id": n, "color": "blue"} for n in range(2)])
    rig.send({"id": 0, "y": "B"})
    let_pass(1)
    defaulted(rig, 1)
    assert [rig.status[key] for key in ("defaulted", "corrected", "events")] == [1, 0, 2]


def test_ids_outlive_remember_until_a_trainer_comes(real_rig):
    rig = real_rig(DEFAULTS | {"default_after": "10ms", "remember": "20ms"})
    rig.ask([{"id": n, "color": "red"} for n in range(2500)])
    let_pass(0.02)
    rig.predictor.step()
    defaulted(rig, 2500)
    until(lambda: rig.drain() or not rig.status["ids"])
    assert (rig.status["events"], rig.status["evicted_early"]) == (2500, 0)


def test_ids_that_max_ids_evicts_before_their_time_are_counted(rig, cli):
    rig = rig(DEFAULTS | {"default_after": "1h", "max_ids": 2})
    rig.learn({"id": "learned", **T[0]})
    rig.ask([{"id": n, "color": "red"} for n in range(5)])
    assert (rig.status["evicted"], rig.status["evicted_early"]) == (4, 3)
    assert "evicted 3 before their time" in cli("status", rig.model, "--redis", rig.url).out


def test_a_request_without_features_is_one_dead_letter(rig):
    rig = rig(DEFAULTS)
    rig.ask([{"id": "empty"}, {"id": "x", "color": "red"}])
    defaulted(rig, 1)
    assert (len(rig.letters), rig.call("EXISTS", "served")) == (1, 0)


def test_a_default_label_counts_even_in_an_audit(rig):
    rig = rig(DEFAULTS | {"audit": 1})
    rig.learn([["red", "A"], ["blue", "B"]])
    assert rig.ask({"id": "x", "color": "red"})["audit"]
    defaulted(rig, 1)
    assert [rig.status[key] for key in ("audits_asked", "audits_returned", "precision")] == [
        1,
        1,
        1,
    ]
