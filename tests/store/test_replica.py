"""A replica reloads when it can no longer follow the change log."""

import pytest

from support.data import COLOR, MIXED, PLAY, QUESTION, WEATHER, T, mixed_rows
from support.mishaps import failing_over_in_a_scan, intercepted
from support.rig import assert_same_counters, until
from tallybayes.store import catalog
from tallybayes.store.database import Database, Store
from tallybayes.store.replica import Replica

SHORT_LOG = {"log_bytes": 0, "log_grace_s": 0, "segment_bytes": 600, "segments_per_turn": 2}


def test_a_replica_reloads_when_the_model_is_made_again(rig):
    rig = rig(COLOR)
    rig.learn(T)
    assert rig.ask(["red"])["events"] == 4
    catalog.delete(rig.store)
    rig.create(PLAY)
    rig.learn(WEATHER)
    assert rig.ask(QUESTION)["events"] == 14


def test_a_replica_reloads_when_the_log_has_moved_on(rig):
    rig = rig(COLOR, SHORT_LOG, batch=1)
    rig.ask(["red"])
    rig.learn(*T)
    rig.trainer.step()
    assert (rig.ask(["red"])["events"], rig.predictor.meters.loads) == (4, 2)


def test_an_idle_replica_notices_that_redis_went_back_in_time(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    earlier = {key: rig.call("DUMP", key) for key in ("meta", "changes", "classes")}
    rig.learn(T)
    assert rig.ask(["red"])["events"] == 8
    for key, dump in earlier.items():
        rig.call("RESTORE", key, 0, dump, "REPLACE")
    assert rig.ask(["red"])["events"] == 4


def test_a_load_finishes_though_the_log_turns_over_meanwhile(real_rig):
    rig, rows = real_rig(MIXED, SHORT_LOG), iter(mixed_rows(2000))
    rig.learn([next(rows) for _ in range(1000)])
    loading = Replica(rig.store)
    for _ in loading.loading():
        rig.learn(next(rows))
    assert loading.catch_up()
    assert rig.status["events"] > 1005
    assert_same_counters(loading.classifier, rig.stored)


@pytest.mark.parametrize("part", ["checkpoint", "memory"])
def test_a_load_keeps_nothing_that_a_failover_has_lost(real_rig, part):
    def dump():
        keys = "meta", "events", "classes", "changes", "checkpoint", "segments", "memory"
        return {key: rig.call("DUMP", key) for key in keys}

    def restore(dumps):
        for key, data in dumps.items():
            rig.call("UNLINK", key)
            if data:
                rig.call("RESTORE", key, 0, data)

    def failing_over(send, commands):
        if commands[0][1] != rig.store.key(part) or not futures:
            return send(commands)
        restore(futures.pop("lost"))
        replies = send(commands)
        restore(futures.pop("kept"))
        return replies

    rig, futures = real_rig(COLOR | {"adaptive": part == "memory"}), {}
    rig.learn(T)
    start = dump()
    rig.learn(T[:1] if part == "checkpoint" else T * 3)  # so it has slots that the other lacks
    assert (replica := Replica.load(rig.store)).fold(replica.position)
    futures["lost"] = dump()
    restore(start)
    rig.learn(T, T)
    futures["kept"] = dump()
    restore(start)
    store = Store(Database(rig.url, transport=intercepted(failing_over)), rig.model)
    loaded = Replica.load(store).classifier
    assert_same_counters(loaded, rig.stored)
    assert loaded.parameters == rig.stored.parameters
    assert (rig.stored.events, futures) == (12, {})


def test_a_load_misses_no_parameter_after_a_failover(real_rig):
    rig = real_rig(COLOR | {"adaptive": True}, SHORT_LOG)
    rig.learn(T)
    until(lambda: not rig.trainer.step() and not rig.call("XLEN", "changes"))
    store = Store(Database(rig.url, transport=failing_over_in_a_scan()), rig.model)
    assert Replica.load(store).classifier.parameters == rig.stored.parameters != {}
