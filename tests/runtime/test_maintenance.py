"""What keeps Redis bounded: trimming, removing dead consumers and pruning."""

from support.data import COLOR, T
from support.mishaps import take_and_die
from support.rig import until
from tallybayes.counts.tally import Tally
from tallybayes.learning.classifier import ModelUpdate
from tallybayes.store.commit import Commit
from tallybayes.store.replica import Replica
from tallybayes_worker.handlers.trainer import Trainer


def test_trimming_waits_for_every_group(rig):
    rig = rig(COLOR, retain=0)
    rig.store.link.call("XGROUP", "CREATE", rig.store.key("events"), "audit", "0")
    rig.learn(*T)
    assert (rig.call("XLEN", "events"), rig.status["held_back_by"]) == (4, {"events": "audit"})
    entries = [entry for entry, _ in take_and_die(rig, group="audit")[0][1]]
    rig.call("XACK", "events", "audit", entries[0], entries[2], entries[3])
    rig.drain()
    assert rig.call("XLEN", "events") == 3
    rig.call("XACK", "events", "audit", entries[1])
    rig.drain()
    assert (rig.call("XLEN", "events"), rig.status["held_back_by"]) == (0, {})


def test_young_entries_are_not_trimmed(rig):
    rig = rig(COLOR)
    rig.add("events", color="red", y="A", entry="1-0")
    rig.learn(*T)
    assert rig.call("XLEN", "events") == 4


def test_only_dead_consumers_that_hold_nothing_are_removed(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    rig.send(T)
    take_and_die(rig)
    sweeper = rig.worker(Trainer, tuning={"dead_after_s": 0.001})

    def names():
        sweeper.step()
        return {
            c[1]
            for c in rig.store.link.call("XINFO", "CONSUMERS", rig.store.key("events"), "trainers")
        }

    until(lambda: rig.trainer.model.consumer.name.encode() not in names())
    assert b"dead" in names()


def test_one_off_tokens_are_pruned_and_frequent_ones_stay(real_rig):
    rig = real_rig(
        {"features": {"note": {"kind": "text", "model": "multinomial", "max_values": 10_000}}}
    )
    rig.learn(
        *[[f"common {' '.join(f'w{n}x{m}' for m in range(100))}", "AB"[n % 2]] for n in range(1000)]
    )
    counts = rig.stored.features["note"].counts
    assert 9000 <= len(counts.value_totals()) <= 10_000
    assert counts.value_totals()["common"] == 1000
    assert rig.status["pruned"] == 100_002 - len(counts)
    assert rig.trainer.model.classifier.features["note"].counts.class_totals == counts.class_totals


def test_a_prune_is_refused_once_the_counts_have_changed(rig):
    rig = rig(COLOR)
    rig.learn(T)
    replica = Replica.load(rig.store)
    doomed = Commit(
        update=ModelUpdate(removed=Tally(counts=replica.classifier.dump().counts)), prunes=True
    )
    rig.learn(T)
    assert rig.store.link.run(doomed.command(rig.store, replica)) == b"order"
    rig.assert_holds(T * 2)


def test_entries_whose_ids_lie_in_the_future_are_trimmed_too(rig):
    rig = rig(COLOR, retain=0.05)
    rig.add("events", color="red", y="A", entry="1700000000000000-0")
    rig.learn(*T)
    until(lambda: rig.drain() or not rig.call("XLEN", "events"))
    rig.send(T[0])
    assert rig.status["backlog_age_seconds"] == 0
    rig.drain()
    rig.assert_holds([T[0], *T, T[0]])


def test_predictions_keeps_the_newest_replies_and_all_that_a_group_has_not_acknowledged(real_rig):
    rig = real_rig(COLOR)
    link, key = rig.store.link, rig.store.key("predictions")

    def answer(count):
        link.pipeline([("XADD", rig.store.key("requests"), "*", "color", "red")] * count)
        rig.drain(rig.predictor)
        return rig.call("XLEN", "predictions"), rig.status["held_back_by"]

    link.call("XGROUP", "CREATE", key, "pipeline", "0", "MKSTREAM")
    assert answer(5) == (5, {})
    assert answer(10_995) == (11_000, {"predictions": "pipeline"})
    entries = [entry for entry, _ in take_and_die(rig, "predictions", "pipeline")[0][1]]
    rig.call("XACK", "predictions", "pipeline", *entries[:333], *entries[334:])
    assert answer(0) == (11_000 - 333, {"predictions": "pipeline"})
    rig.call("XACK", "predictions", "pipeline", entries[333])
    assert answer(0) == (10_000, {})
    link.call("XGROUP", "DESTROY", key, "pipeline")
    assert answer(7) == (10_000, {})
    assert rig.call("XRANGE", "predictions", "-", "+", "COUNT", 1)[0][0] == entries[1007]


def test_a_model_that_keeps_asking_to_wait_is_visited_all_the_same(real_rig):
    class Waiting(Trainer):
        def handle(self):
            self.rest(60)
            return 0

    rig = real_rig(COLOR)
    trainer = rig.worker(Waiting)
    trainer.step()
    rig.call("DEL", "workers")
    trainer.step()
    assert rig.status["trainers"] == 1
