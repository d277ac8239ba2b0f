"""The model knows what it has learned, whatever an operator does to the consumer group."""

import json

import pytest

from support.data import COLOR, T
from support.mishaps import take_and_die
from support.rig import as_spec, until
from tallybayes.store import catalog
from tallybayes_worker.handlers.trainer import Trainer

MISHAPS = {
    "destroyed": [["DESTROY"]],
    "made again at the start": [["DESTROY"], ["CREATE", "0"]],
    "made again at the end": [["DESTROY"], ["CREATE", "$"]],
    "rewound": [["SETID", "0"]],
    "moved to the end": [["SETID", "$"]],
}


@pytest.fixture(params=MISHAPS)
def meddle(request):
    def meddle(rig, stream="events", group="trainers"):
        for command, *rest in MISHAPS[request.param]:
            rig.store.link.call("XGROUP", command, rig.store.key(stream), group, *rest)

    return meddle


def learned(rig, rows):
    until(lambda: rig.drain() or rig.status["scored"] >= len(rows))
    rig.drain()
    rig.assert_holds(rows)


@pytest.mark.parametrize("maintenance_s", [0, 0.2], ids=["mended first", "read first"])
@pytest.mark.parametrize("settings", [{}, {"id_field": "id"}], ids=["any order", "stream order"])
def test_every_event_counts_once(real_rig, meddle, maintenance_s, settings):
    rig = real_rig(COLOR | settings, {"maintenance_s": maintenance_s})
    rig.learn(*T[:3])
    rig.send(T[3])
    meddle(rig)
    rig.send(T[0])
    learned(rig, [*T, T[0]])


def test_also_where_later_entries_were_committed_before_earlier_ones(real_rig, meddle):
    rig = real_rig(COLOR)
    rig.learn(T[0])
    rig.send(T[1])
    take_and_die(rig)
    rig.send(T[2], T[3])
    until(rig.trainer.step)
    meddle(rig)
    rig.trainer = rig.worker(Trainer, reclaim_after=0.001)
    learned(rig, T)


def test_a_consumer_that_is_deleted_with_its_entries(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T[0])
    rig.send(*T[1:])
    take_and_die(rig)
    rig.store.link.call("XGROUP", "DELCONSUMER", rig.store.key("events"), "trainers", "dead")
    learned(rig, T)


def test_a_stream_that_is_deleted_may_start_again_with_lower_ids(rig):
    rig = rig(COLOR)
    rig.add("events", color="red", y="A", entry="1700000000000000-0")
    rig.drain()
    rig.call("DEL", "events")
    rig.send(T[3])
    learned(rig, [T[0], T[3]])


def test_answered_requests_are_not_answered_again(real_rig):
    rig = real_rig(COLOR)
    rig.add("requests", color="red")
    rig.drain(rig.predictor)
    rig.store.link.call("XGROUP", "DESTROY", rig.store.key("requests"), "predictors")
    assert rig.ask(["red"])["status"] == "untrained"
    assert rig.call("XLEN", "predictions") == 1


def test_also_after_an_update(real_rig, meddle):
    rig = real_rig(COLOR)
    rig.learn(T[0])
    rig.send(*T[1:])
    assert catalog.update(rig.store, as_spec(COLOR | {"min_confidence": 0.6}))
    meddle(rig)
    learned(rig, T)


def test_also_before_any_trainer_has_run(real_rig, meddle):
    rig = real_rig(COLOR)
    rig.send(*T)
    meddle(rig)
    learned(rig, T)


@pytest.mark.parametrize("record", [None, {"believed": "0-0", "stamp": "1f 0"}])
def test_where_earlier_releases_kept_no_whole_record_the_group_is_trusted_once(real_rig, record):
    rig = real_rig(COLOR)
    rig.learn(T[0])
    rig.send(T[1])
    take_and_die(rig)
    rig.send(T[2])
    until(rig.trainer.step)
    rig.call("HDEL", "meta", "progress_trainers")
    if record:
        stale = json.dumps(record | {"done": [["0-0", "0-0"]]})
        rig.call("HSET", "meta", "progress_trainers", stale)
    rig.trainer = rig.worker(Trainer, reclaim_after=0.001)
    learned(rig, T[:3])
    rig.send(T[3])
    rig.store.link.call("XGROUP", "SETID", rig.store.key("events"), "trainers", "$")
    learned(rig, T)
