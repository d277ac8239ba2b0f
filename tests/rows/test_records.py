"""An id's records keep the row as it was sent, and those of formats 1 and 2 go on working."""

import msgpack
import pytest

from support.data import MULTINOMIAL
from support.repairs import kept_rows, now, rebuild, undo
from support.rig import as_spec
from tallybayes.rows.records import Layout, unpack_learned

IDS = {"id_field": "id", "features": {"note": MULTINOMIAL, "size": "gaussian"}}
ROW = {"note": "Red, red wine", "size": "2.5"}
CLEAN = [["red", "red", "wine"], 2.5]


def test_a_learned_record_has_the_row_as_sent_and_the_answer_that_was_served(real_rig):
    rig = real_rig(IDS)
    rig.learn(ROW | {"y": "A"})
    rig.ask(ROW | {"id": 1, "password": "hunter2"})
    rig.learn({"id": 1, "y": "B"})
    rig.learn({"id": 1, "y": "C"})
    record = unpack_learned(rig.call("HGET", "learned", 1))
    assert (record.label, Layout(rig.spec).fields(record.row)) == ("C", ROW)
    assert record.answer.label == "A"
    assert 0 < record.answer.sent_ms <= now(rig) / 1000


def test_a_row_that_is_only_spelt_differently_is_a_duplicate(real_rig):
    rig = real_rig(IDS)
    rig.learn(ROW | {"id": 1, "y": "A"})
    rig.add("events", id=1, note="wine RED red", size=2.50, y="a")
    rig.drain()
    assert (rig.status["duplicate"], rig.status["corrected"]) == (1, 0)


def test_true_is_not_one(real_rig):
    rig = real_rig({"id_field": "id", "features": {"flag": "categorical"}})
    rig.learn({"id": 1, "flag": 1, "y": "A"}, {"id": 1, "flag": True, "y": "A"})
    rig.assert_holds([[True, "A"]])


@pytest.fixture
def old(real_rig):
    """Id 1 learned, and id 2 served, as format 1 stored them."""
    rig = real_rig(IDS)
    rig.learn(ROW | {"id": 1, "y": "A"})
    rig.ask(ROW | {"id": 2})
    rig.call("HSET", "learned", 1, msgpack.packb(["A", CLEAN, 0, False]))
    rig.call("HSET", "served", 2, b"1-0 " + msgpack.packb([CLEAN, "A", b""]))
    return rig


def test_old_records_subtract_exactly(old):
    old.learn(ROW | {"id": 1, "y": "A"}, {"id": 2, "y": "B"}, {"id": 3, "note": "new", "y": "B"})
    assert [old.status[key] for key in ("duplicate", "corrected", "served_scored")] == [1, 0, 1]
    old.learn({"id": 1, "y": "C"}, {"id": 3, "y": "C"})
    old.assert_holds([ROW | {"y": "C"}, ROW | {"y": "B"}, {"note": "new", "y": "C"}])
    for id in 1, 2, 3:
        old.client.forget(id)
    old.drain()
    old.assert_holds([])


def test_old_records_outlive_an_undo_and_a_rebuild_that_moves_the_features(old):
    old.client.update(as_spec(IDS | {"history": "1h"}))
    since = now(old)
    old.learn({"id": 1, "y": "B"})
    assert kept_rows(old) == [{"id": "1", "note": CLEAN[0], "size": 2.5, "y": "B"}]
    undo(old, since)
    rebuild(old, as_spec(IDS | {"features": {"size": "gaussian", "note": MULTINOMIAL}}))
    old.learn({"id": 2, "y": "B"})
    old.assert_holds([ROW | {"y": "A"}, ROW | {"y": "B"}])


def test_the_history_of_format_2_gives_an_old_record_its_row(real_rig):
    rig = real_rig(IDS | {"history": "1h"})
    rig.learn(ROW | {"id": 1, "y": "A"})
    version = ["A", list(ROW.values()), None, 0, None, False, False]
    rig.call("HSET", "history", "i1", b"%d 1 %b" % (now(rig), msgpack.packb([version])))
    rig.call("HSET", "learned", 1, msgpack.packb(["A", CLEAN, 0, False]))
    rig.learn({"id": 1, "y": "B"})
    assert kept_rows(rig) == [{"id": "1", **ROW, "y": "B"}]
    rebuild(rig, as_spec(IDS | {"features": {"note": "categorical"}}))
    rig.assert_holds([ROW | {"y": "B"}])
