"""A replica reloads when it can no longer follow the change log."""

from support.data import COLOR, MIXED, PLAY, QUESTION, WEATHER, T, mixed_rows
from support.mishaps import intercepted
from support.rig import assert_same_counters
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


def test_a_load_keeps_no_segment_that_a_failover_has_lost(real_rig):
    def dump():
        keys = "meta", "events", "classes", "changes", "checkpoint", "segments"
        return {key: rig.call("DUMP", key) for key in keys}

    def restore(dumps):
        for key, data in dumps.items():
            rig.call("UNLINK", key)
            if data:
                rig.call("RESTORE", key, 0, data)

    def failing_over(send, commands):
        if commands[0][:2] != ("HGET", rig.store.key("checkpoint")) or not futures:
            return send(commands)
        restore(futures.pop("lost"))
        replies = send(commands)
        restore(futures.pop("kept"))
        return replies

    rig, futures = real_rig(COLOR), {}
    rig.learn(T)
    start = dump()
    rig.learn(T[:1])
    assert (replica := Replica.load(rig.store)).fold(replica.position)
    futures["lost"] = dump()
    restore(start)
    rig.learn(T, T)
    futures["kept"] = dump()
    restore(start)
    store = Store(Database(rig.url, transport=intercepted(failing_over)), rig.model)
    assert_same_counters(Replica.load(store).classifier, rig.stored)
    assert (rig.stored.events, futures) == (12, {})
