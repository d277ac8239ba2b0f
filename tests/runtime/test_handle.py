"""A plain read is allowed only of entries whose size is known to be small."""

from support.data import COLOR, T
from tallybayes_worker.handlers.trainer import Trainer

LARGE = {**T[0], "padding": "x" * 2**20}


def safe_count(rig, count=1000):
    return rig.trainer.model.safe_count(count)


def test_all_that_a_short_stream_holds_may_be_read(real_rig):
    rig = real_rig(COLOR)
    rig.drain()
    rig.send(*T * 5, *[LARGE] * 9)
    assert (safe_count(rig), safe_count(rig, 7)) == (29, 7)


def test_in_a_long_stream_the_entries_are_measured_by_a_trainer_that_is_alone(real_rig):
    rig = real_rig(COLOR)
    rig.drain()
    rig.send(*T * 5, *[LARGE] * 34)
    assert safe_count(rig) == 24
    other = rig.worker(Trainer)
    other.model.buffer.is_closed = True  # it signs on, and reads nothing
    other.step()
    assert safe_count(rig) == 0
