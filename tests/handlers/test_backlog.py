"""A backlog, which takes many commits."""

import itertools

import pytest

from support.data import COLOR, MIXED, T, mixed_rows
from support.mishaps import before_finishing
from support.rig import until
from tallybayes.encoders import EncoderLoading
from tallybayes_worker.handlers.trainer import Trainer

SETTINGS = [{}, {"id_field": "id"}, {"adaptive": True}, {"precision": 0.6}, {"history": "1h"}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_replica_ends_as_redis_does(real_rig, settings):
    rows = [row | {"id": n} for n, row in enumerate(mixed_rows(120))]
    rig = real_rig(MIXED.but(**settings), batch=8)
    rig.learn(*rows)
    assert rig.trainer.model.classifier.dump() == rig.stored.dump()
    assert rig.status["events"] == len(rows)


def test_what_was_read_ahead_is_kept_when_a_batch_must_wait(real_rig):
    rows, rig, waits = mixed_rows(100), real_rig(MIXED, batch=8), itertools.cycle([True, False])

    class Waiting(Trainer):
        def prepare(self, messages):
            if next(waits):
                raise EncoderLoading("not yet")
            return super().prepare(messages)

    rig.send(*rows)
    trainer = rig.worker(Waiting, tuning={"encoder_poll_s": 0}, reclaim_after=3600)
    rig.drain(trainer)
    rig.assert_holds(rows)
    assert not trainer.meters.refusals


def test_reading_ahead_stops_while_a_batch_must_wait(real_rig):
    class Waiting(Trainer):
        def prepare(self, messages):
            raise EncoderLoading("not yet")

    rig = real_rig(COLOR)
    rig.send(*T * 50, *[T[0] | {"padding": "x" * 2**20}] * 60)
    trainer = rig.worker(Waiting, tuning={"encoder_poll_s": 0})
    for _ in range(30):
        trainer.step()
    assert len(trainer.model.buffer.entries) <= len(T) * 50 + 20


def test_another_trainer_commits_in_between(real_rig):
    rows, rig = mixed_rows(200), real_rig(MIXED, batch=8)
    rig.send(*rows)
    until(lambda: rig.trainer.step() and rig.status["events"] > 30)
    other = rig.worker(Trainer)
    before_finishing(rig.trainer, lambda: until(other.step))
    until(lambda: not (rig.trainer.step() | other.step()) and rig.status["events"] == len(rows))
    rig.drain()
    assert rig.trainer.model.classifier.dump() == rig.stored.dump()
    rig.assert_holds(rows)


def test_an_id_that_comes_again_in_a_later_batch_is_a_correction(real_rig):
    rig = real_rig(COLOR | {"id_field": "id"}, batch=8)
    first, second = ([{"id": n, "color": "red", "y": y} for n in range(40)] for y in "AB")
    rig.learn(*first, *second)
    assert (rig.status["events"], rig.status["corrected"]) == (40, 40)
    rig.assert_holds(second)
