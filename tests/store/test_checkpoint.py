"""The checkpoint and the log: whatever happens to a fold, the model is whole and the log short."""

import random
from contextlib import suppress

import pytest

from support.data import COLOR, MIXED, T, mixed_rows
from support.mishaps import intercepted
from support.rig import assert_same_counters, until
from support.simulation import Crash
from support.topologies import admin
from tallybayes import TallybayesError, Unavailable
from tallybayes.store.connection import name_of
from tallybayes.store.database import ALL_KEYS, Database, Store
from tallybayes.store.replica import Replica
from tallybayes_worker.handlers.trainer import Trainer

EAGER_FOLDS = {"log_bytes": 0, "log_grace_s": 0, "segment_bytes": 1500, "segments_per_turn": 1}
NOTES = {"features": {"note": "text"}}


def fold_all(rig):
    replica = Replica.load(rig.store)
    while replica.fold(replica.position, 1500):
        pass


def stored_bytes(rig, *names):
    found = (rig.call("DUMP", name) or b"" for name in names)
    return b"".join(found)


def notes(count, seed=0):
    chance = random.Random(seed)
    texts = (" ".join(f"w{chance.randrange(300)}" for _ in range(8)) for _ in range(count))
    return [{"note": text, "y": chance.choice("AB")} for text in texts]


def test_the_log_stays_short_with_no_ones_help(rig):
    rig, rows = rig(NOTES, {"log_bytes": 20_000, "log_grace_s": 0}), notes(200)
    for start in range(0, len(rows), 5):
        rig.learn(rows[start : start + 5])
        assert rig.call("XLEN", "changes") <= 8
    rig.assert_holds(rows)
    assert (
        until(lambda: not rig.trainer.step() and rig.status["cells"]) == rig.stored.state.counters
    )


def test_segments_of_any_ages_add_up_to_the_model(real_rig):
    rig, rows = real_rig(MIXED.but(id_field="id")), mixed_rows(240)
    for start in range(0, len(rows), 20):
        rig.learn([row | {"id": start + at} for at, row in enumerate(rows[start : start + 20])])
        rig.learn({"id": start // 2, "y": "C0"})
        rows[start // 2]["y"] = "C0"
        replica = Replica.load(rig.store)
        assert replica.fold(replica.position, 600)
        rig.assert_holds(rows[: start + 20])
    assert len({*rig.call("ZRANGE", "segments", 0, -1, "WITHSCORES")[1::2]}) > 3


@pytest.mark.parametrize("reply_is_lost", [False, True])
def test_a_trainer_may_die_at_every_step_of_a_fold(real_rig, reply_is_lost):
    rig, rows, deaths = real_rig(NOTES), notes(60), 0
    rig.learn(rows[:30])
    fold_all(rig)
    rig.learn(rows[30:])

    def die_at_a_fold(send, commands):
        if name_of(commands[0]) != "the fold script":
            return send(commands)
        if reply_is_lost or deaths % 2:
            send(commands)
        raise Crash

    while rig.call("XLEN", "changes"):
        trainer = rig.worker(
            Trainer, intercepted(die_at_a_fold), EAGER_FOLDS | {"erase_after_s": 0}
        )
        rig.call("HSET", "meta", "erased", rig.call("HGET", "meta", "offset"))
        with suppress(Crash):
            until(lambda trainer=trainer: trainer.step() or not rig.call("XLEN", "changes"))
        deaths += 1
        rig.assert_holds(rows)
    assert deaths > 5


def test_a_fold_is_refused_if_another_came_first(rig):
    rig = rig(COLOR)
    rig.learn(T)

    def race(send, commands):
        if name_of(commands[0]) == "the fold script":
            rig.learn(T)
            fold_all(rig)
        return send(commands)

    slow = Replica.load(Store(Database(rig.url, transport=intercepted(race)), rig.model))
    assert not slow.fold(slow.position)
    rig.assert_holds(T * 2)


def test_a_fold_is_refused_once_redis_has_gone_back_in_time(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    earlier = {key: rig.call("DUMP", key) for key in ("meta", "changes", "classes")}
    rig.learn(T)
    replica = Replica.load(rig.store)
    for key, dump in earlier.items():
        rig.call("RESTORE", key, 0, dump, "REPLACE")
    rig.learn(T[::-1])  # of the same length, so at the same position
    assert not replica.fold(replica.position)


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_forgotten_rows_words_leave_the_model(start_redis, adaptive, own_rig):
    server = start_redis("--rdbcompression", "no")
    spec = NOTES | {"id_field": "id", "history": "1d", "adaptive": adaptive}
    rig = own_rig(server.url, spec, {"erase_after_s": 0, "log_grace_s": 0})
    kept = [name for name in ALL_KEYS if name not in ("events", "requests", "dead")]
    rig.learn(notes(20), {"id": 1, "note": "w1 zebrafish", "y": "A"})
    fold_all(rig)
    rig.learn({"id": 2, "note": "w2 quetzal", "y": "B"})
    assert all(word in stored_bytes(rig, "checkpoint", "changes") for word in (b"zebra", b"quetz"))
    for id in "12":
        rig.add("events", _op="forget", id=id)
    until(lambda: not rig.trainer.step() and not rig.call("XLEN", "changes"))
    assert not any(word in stored_bytes(rig, *kept) for word in (b"zebra", b"quetz"))
    assert rig.status["events"] == 20
    assert "quetzal" not in str(rig.stored.describe(1000))


def test_a_model_at_maxmemory_keeps_learning_and_shrinks_its_log(start_redis, own_rig):
    server, rows = start_redis(), notes(120)
    rig = own_rig(server.url, NOTES, {"log_bytes": 2**30}, batch=1)
    rig.learn(*rows[:100])
    rig.send(*rows[100:])
    admin(server).config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="OOM"):
        rig.send(rows[0])
    trainer = rig.worker(Trainer, tuning={"log_grace_s": 0})
    rig.drain(trainer)
    until(lambda: not trainer.step() and rig.call("XLEN", "changes") <= 3)
    rig.assert_holds(rows)


def flip_a_byte_of_a_segment(rig):
    name = rig.call("ZRANGE", "segments", -1, -1)[0]
    data = rig.call("HGET", "checkpoint", name)
    rig.call("HSET", "checkpoint", name, data[:-1] + bytes([data[-1] ^ 1]))


def cut_a_delta_short(rig):
    ((entry, fields),) = rig.call("XREVRANGE", "changes", "+", "-", "COUNT", 1)
    others = rig.call("XRANGE", "changes", "-", b"(" + entry)
    rig.call("DEL", "changes")
    for id, flat in [*others, (entry, [*fields[:-1], b"\0" + fields[-1][1:]])]:
        rig.call("XADD", "changes", id, *flat)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_byte_of_a_segment, "of its checkpoint: its checksum is wrong"),
        (cut_a_delta_short, "of its log: its checksum is wrong"),
        (
            lambda rig: rig.call("HDEL", "checkpoint", *rig.call("ZRANGE", "segments", 1, 1)),
            "missing",
        ),
        (lambda rig: rig.call("DEL", "checkpoint", "segments"), "it is missing"),
        (lambda rig: rig.call("DEL", "changes"), "the log lacks"),
        (lambda rig: rig.call("XTRIM", "changes", "MAXLEN", 1), "the log lacks"),
    ],
)
def test_damage_pauses_the_model_and_is_never_read_as_zeros(real_rig, damage, reason):
    rig = real_rig(NOTES, {"log_grace_s": 0})
    rig.learn(notes(30))
    fold_all(rig)
    for row in notes(2):
        rig.learn(row)
    damage(rig)
    with pytest.raises(TallybayesError, match=f"is damaged, .*{reason}"):
        Replica.load(rig.store)
    rig.worker(Trainer).step()
    assert reason in rig.status["paused"]["trainer"]


def test_a_replica_that_is_a_moment_behind_a_fold_goes_on(real_rig):
    rig = real_rig(COLOR, {"log_bytes": 0})
    follower = Replica.load(rig.store)
    rig.learn(T)
    until(lambda: not rig.trainer.step() and rig.call("EXISTS", "segments"))
    rig.trainer.step()
    assert follower.catch_up()
    assert_same_counters(follower.classifier, rig.stored)
