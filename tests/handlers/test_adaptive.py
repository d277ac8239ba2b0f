"""Adaptive mode in the live service."""

import pytest

from support.data import MIXED, mixed_rows
from support.rig import until
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.store import transfer
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer

SPEC = MIXED.but(adaptive=True)
ROWS = mixed_rows(400)
QUESTIONS = mixed_rows(3, seed=1)


def answers(rig):
    return [pytest.approx(reply["probabilities"], abs=1e-9) for reply in rig.ask(QUESTIONS)]


@pytest.mark.faults
def test_several_trainers_score_as_one_process_does(real_rig):
    rig = real_rig(SPEC, batch=7)
    with rig.running(*(rig.worker(Trainer) for _ in range(3))):
        rig.send(*ROWS)
        until(lambda: rig.status["events"] == len(ROWS))
    update = new_classifier(rig.spec).test_then_tally(Schema(SPEC, labelled=True).parse(ROWS).batch)
    assert rig.status["correct"] == update.outcomes["correct"].sum()
    assert rig.status["rolling_log_loss"] == pytest.approx(update.outcomes["loss"].mean(), rel=1e-4)
    assert 0 <= rig.status["short_memory_share"] <= 1


def test_restarted_and_imported_models_answer_as_the_running_one(rig):
    running, imported = rig(SPEC.but(id_field="id")), rig()
    for start in range(0, 200, 50):
        rows = [{**row, "id": start + n} for n, row in enumerate(ROWS[start : start + 50])]
        running.ask(rows)
        running.learn([{"id": row["id"], "y": row["y"]} for row in rows])
    running.client.label(199, "other")
    running.client.forget(198)
    running.drain()
    expected = [reply["probabilities"] for reply in running.ask(QUESTIONS)]
    assert (running.predictor.meters.loads, running.status["dead"]) == (1, 0)

    running.predictor = running.worker(Predictor)
    transfer.copy_in(imported.store, transfer.copy_out(running.store), replace=False)
    assert answers(running) == expected
    assert answers(imported) == expected
