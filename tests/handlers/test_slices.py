"""No row is refused for what its neighbours add up to: a heavy entry is committed in slices."""

import json

import msgpack
import pytest

from support.data import COLOR, MULTINOMIAL
from support.mishaps import before_finishing
from support.rig import until
from tallybayes.store import streams
from tallybayes_worker.handlers.trainer import Trainer

NOTES = {"features": {"note": MULTINOMIAL}}
SMALL = {"commit_cells": 500, "commit_cells_beside_requests": 500}


def notes(count, words):
    return [
        {"id": n, "note": " ".join(f"w{n}x{m}" for m in range(words)), "y": "AB"[n % 2]}
        for n in range(count)
    ]


def only(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


@pytest.fixture
def sizes(monkeypatch):
    """The size of each commit, in cells."""
    found, commit = [], Trainer._commit

    def measured(self, change, *batch):
        found.append(change.cells)
        return commit(self, change, *batch)

    monkeypatch.setattr(Trainer, "_commit", measured)
    return found


@pytest.mark.faults
def test_a_table_of_distinct_categories(real_rig):
    rig = real_rig({"features": {f"c{n}": "categorical" for n in range(20)}})
    rows = [{f"c{n}": row for n in range(20)} | {"y": row % 2} for row in range(7000)]
    rig.learn(rows)
    rig.assert_holds(rows)


@pytest.mark.faults
def test_one_long_text_that_a_packed_column_repeats(real_rig):
    rig, text = real_rig(NOTES), " ".join(["ab"] * 30_000)
    column = {"values": [text], "u8": bytes(100)}
    rig.add("events", _msgpack=msgpack.packb({"_columns": {"note": column, "y": ["A"] * 100}}))
    rig.drain()
    assert (rig.status["events"], rig.letters) == (100, [])


def test_labels_corrections_and_forgets_are_cut_by_what_their_ids_bring(real_rig, sizes):
    rig, rows = real_rig(NOTES | {"id_field": "id", "history": "1h"}), notes(60, 200)
    rig.trainer = rig.worker(Trainer, tuning=dict.fromkeys(SMALL, 3000))
    rig.ask(only(rows, "id", "note"))
    rig.learn(only(rows, "id", "y"))
    rig.assert_holds(rows)
    rows = [row | {"y": "C"} for row in rows]
    rig.learn(only(rows, "id", "y"))
    rig.assert_holds(rows)
    rig.add("events", _op="forget", _json=json.dumps(only(rows[1:], "id")))
    rig.drain()
    rig.assert_holds(rows[:1])
    assert max(sizes) <= 4500


def test_a_heavy_row_that_is_corrected_again_and_again(real_rig, sizes):
    rig, (row,) = real_rig(NOTES | {"id_field": "id"}), notes(1, 5000)
    rig.learn([row, *({"id": 0, "y": "BA"[n % 2]} for n in range(40))])
    rig.assert_holds([row])
    assert rig.status["corrected"] == 40
    assert len(sizes) > 2


@pytest.mark.faults
@pytest.mark.parametrize("how", ["deferred", "by default", "replayed"])
def test_labels_that_come_from_no_entry_of_their_sender(real_rig, sizes, how):
    default = {"default_label": "A", "default_after": 0.01} if how == "by default" else {}
    rig, rows = real_rig(NOTES | {"id_field": "id"} | default), notes(200, 600)
    rows = [row | {"y": "A"} for row in rows]
    if how == "replayed":
        rig.learn(only(rows, "id", "y"))
    rig.add("requests", _json=json.dumps(only(rows, "id", "note")))
    if how == "deferred":
        rig.learn(only(rows, "id", "y"))
        assert rig.status["deferred"] == 200
    rig.drain(rig.predictor)
    assert streams.replay(rig.store) == (200 if how == "replayed" else 0, 0)
    until(lambda: rig.drain() or rig.status["events"] == 200)
    rig.assert_holds(rows)
    assert max(sizes) <= 1.5 * rig.tuning.commit_cells


def test_an_entry_is_acknowledged_with_its_last_slice_and_rows_keep_their_numbers(rig):
    rig, rows = rig(NOTES | {"id_field": "id"}, tuning=SMALL), notes(40, 10)
    rig.add("requests", id="late", note="waits")
    rig.send([*rows, {"note": "no label"}, {"id": "late", "y": "A"}])
    rig.trainer.step()
    assert 0 < rig.status["events"] < 40
    assert rig.status["pending"] == 1
    rig.drain()
    rig.assert_holds(rows)
    assert [letter.row for letter in rig.letters] == [40]
    assert rig.call("HKEYS", "deferred")[0].endswith(b"-000041")
    assert b"slices" not in rig.call("HGET", "meta", "progress_trainers")


@pytest.mark.parametrize("group", [["SETID", "0"], ["DESTROY"]], ids=str)
def test_a_successor_goes_on_from_the_last_slice(real_rig, group):
    rig, rows = real_rig(NOTES, tuning=SMALL), notes(100, 20)
    rig.send(rows[:1], rows[1:99], rows[99:])
    until(lambda: (rig.trainer.step(), rig.status["events"] > 1)[1])
    assert rig.status["events"] < 99
    rig.store.link.call("XGROUP", group[0], rig.store.key("events"), "trainers", *group[1:])
    rig.drain(rig.worker(Trainer, reclaim_after=0))
    rig.assert_holds(rows)


def test_a_rival_cannot_commit_a_slice_again(real_rig):
    rig, rows = real_rig(NOTES, tuning=SMALL), notes(100, 20)
    rig.send(rows)
    other = rig.worker(Trainer, reclaim_after=0)
    before_finishing(rig.trainer, lambda: until(lambda: other.step() or rig.status["events"]))
    rig.trainer.step()
    rig.drain(other)
    assert rig.trainer.meters.refusals["slice"] == 1
    rig.assert_holds(rows)


def test_a_slice_that_fails_is_replayed_without_the_others(real_rig, monkeypatch):
    rig, rows = real_rig(COLOR, tuning=SMALL), [{"color": n, "y": "A"} for n in range(3000)]
    rig.send(rows)
    rig.trainer.step()
    assert 0 < (learned := rig.status["events"]) < 3000
    prepare = Trainer.prepare

    def failing(self, messages):
        if any(type(row) is dict and row["color"] != "1" for m in messages for row in m.rows):
            raise RuntimeError("a bug")
        return prepare(self, messages)

    monkeypatch.setattr(Trainer, "prepare", failing)
    rig.trainer.step()
    monkeypatch.undo()
    rig.drain()
    assert rig.letters[0].row == learned
    streams.replay(rig.store)
    rig.drain()
    rig.assert_holds(rows)


def test_a_slice_that_kills_workers_is_set_aside_without_the_earlier_ones(real_rig):
    rig, rows = real_rig(NOTES, tuning=SMALL), notes(100, 20)
    rig.send(rows)
    rig.trainer.step()
    assert 0 < (learned := rig.status["events"]) < 100
    consumer = rig.trainer.model.consumer
    (entry,) = consumer.oldest_pending(1)
    for _ in range(rig.tuning.tries_alone):
        consumer.note_try(entry)
    rig.call("XCLAIM", "events", "trainers", "dead", 0, entry, "RETRYCOUNT", 9)
    rig.drain(rig.worker(Trainer, reclaim_after=0))
    assert (rig.letters[0].row, rig.letters[0].kind) == (learned, "internal")
    streams.replay(rig.store)
    rig.drain(rig.worker(Trainer))
    rig.assert_holds(rows)
