"""Trainers and predictors: sharing work, taking over, refusing, trimming and isolating."""

import json
import threading

import pytest

from support.data import COLOR, MIXED, PLAY, QUESTION, WEATHER, T, mixed_rows
from support.rig import as_spec, assert_same_counters, until
from tallybayes import NoSuchModel, SetupError, SpecError
from tallybayes.classifier import Classifier
from tallybayes.store import catalog, replica, streams
from tallybayes.store.commit import Commit, commit
from tallybayes_worker import consumer, isolation, trainer
from tallybayes_worker.predictor import Predictor
from tallybayes_worker.trainer import Trainer


@pytest.fixture(autouse=True)
def _upkeep_at_every_step(monkeypatch):
    monkeypatch.setattr(consumer, "_UPKEEP_S", 0)


def take_and_die(rig, stream="events", group="trainers"):
    return rig.store.link.call(
        "XREADGROUP", "GROUP", group, "dead", "STREAMS", rig.store.key(stream), ">"
    )


def before_finishing(worker, action):
    """Once, let something happen between working out a batch and carrying it out."""

    def finish(work):
        del worker.finish
        action()
        return worker.finish(work)

    worker.finish = finish


def test_events_sent_before_the_model_existed_are_learned(rig):
    rig = rig()
    rig.send(*T)
    with pytest.raises(NoSuchModel):
        rig.trainer.step()
    rig.create(COLOR)
    rig.drain()
    rig.assert_holds(T)


def test_the_entries_of_a_dead_worker_are_taken_over(rig):
    rig = rig(COLOR)
    rig.send(*T)
    rig.add("requests", _reply="r", color="red")
    take_and_die(rig)
    take_and_die(rig, "requests", "predictors")
    assert not rig.trainer.step()
    assert (rig.status["pending"], rig.status["unread"]) == (4, 0)
    for role in (Trainer, Predictor):
        rig.drain(rig.worker(role, reclaim_after=0.001))
    rig.assert_holds(T)
    assert json.loads(rig.call("LPOP", "reply:r"))["events"] == 4


def test_a_stalled_trainer_cannot_commit_what_another_has(rig):
    rig = rig(COLOR)
    rig.send(*T)
    other = rig.worker(Trainer, reclaim_after=0.001, batch=1)
    before_finishing(rig.trainer, lambda: until(other.step))
    assert not rig.trainer.step()
    assert rig.trainer.meters.refusals == {"pending": 1}
    rig.drain(other)
    rig.assert_holds(T)


def test_entries_that_redis_forgot_delivering_count_once(real_rig):
    rig = real_rig(COLOR)
    rig.send(*T * 50)
    assert rig.trainer.step()  # it has committed the first few, and read the rest ahead
    pending = rig.trainer.member.oldest_pending(1000)
    rig.call("XACK", "events", "trainers", *pending[-20:])
    rig.store.link.call("XGROUP", "SETID", rig.store.key("events"), "trainers", pending[-21])
    rig.send(*T)
    rig.trainer._backlogged = True
    rig.drain()
    rig.assert_holds(T * 51)


def test_a_spec_change_in_mid_batch_is_honoured(rig):
    rig = rig(COLOR)
    rig.send({"color": "red", "size": "big", "y": "A"})
    wider = as_spec({"features": {"color": "categorical", "size": "categorical"}})
    before_finishing(rig.trainer, lambda: catalog.update(rig.store, wider))
    rig.drain()
    assert rig.trainer.meters.refusals == {"spec": 1}
    assert rig.stored.dump().counts["size", "big", "a"] == 1


def test_two_trainers_cannot_pass_the_class_limit_together(rig):
    rig = rig({**COLOR, "max_classes": 2})
    rig.learn(["red", "A"])
    rig.send(["red", "B"])
    other = rig.worker(Trainer)
    before_finishing(rig.trainer, lambda: (rig.send(["red", "C"]), other.step()))
    rig.drain()
    assert (rig.status["classes"], rig.status["dead"]) == ({"A": 1, "C": 1}, 1)


def test_three_trainers_share_the_work(real_rig):
    rig, rows = real_rig(MIXED, batch=5), mixed_rows(600)
    trainers = [rig.worker(Trainer) for _ in range(3)]
    with rig.running(*trainers):
        rig.send(*rows)
        until(lambda: rig.status["events"] == len(rows))
    rig.assert_holds(rows)
    assert sum(worker.meters.outcomes["learned"] for worker in trainers) == len(rows)


def test_commits_stay_near_their_aim(real_rig, monkeypatch):
    rig, sizes = real_rig({"features": {"note": "text"}}), []
    monkeypatch.setattr(trainer, "commit", lambda *a: (sizes.append(a[2].cells), commit(*a))[1])
    rig.learn(
        *[["small", "A"]] * 2000,
        *[[" ".join(f"w{n}x{m}" for m in range(400)), "A"] for n in range(100)],
    )
    assert rig.status["events"] == 2100
    assert max(sizes) <= 2 * trainer.COMMIT_CELLS


def test_commits_are_smaller_while_requests_are_coming(real_rig):
    def commits(rig):
        rig.learn(*[[" ".join(f"w{n}x{m}" for m in range(50)), "A"] for n in range(400)])
        return sum(rig.trainer.meters.seconds.counts)

    quiet, asked = (real_rig({"features": {"note": "text"}}) for _ in range(2))
    asked.ask(["hello"])
    assert commits(asked) >= 3 * commits(quiet)


def test_the_window_is_whole_after_small_commits(rig):
    rig = rig({**COLOR, "window": 5}, batch=1)
    rig.learn(*[["red", "A"]] * 20, *[["red", "B"]] * 2)
    assert (rig.status["rolling_accuracy"], rig.status["correct"]) == (0.6, 19)


def test_an_entry_deleted_while_pending_is_counted_as_lost(real_rig):
    rig = real_rig(COLOR, reclaim_after=0.001)
    rig.send(*T)
    rig.call("XDEL", "events", take_and_die(rig)[0][1][0][0])
    rig.drain()
    assert (rig.status["events"], rig.status["lost"]) == (3, 1)


def test_a_key_of_the_wrong_type_stops_the_commit_before_any_write(real_rig):
    rig = real_rig(COLOR)
    rig.call("RPUSH", "window", "x")
    with pytest.raises(SetupError, match="WRONGTYPE"):
        rig.learn(T)
    rig.call("DEL", "window")
    rig.drain()
    rig.assert_holds(T)


def test_an_answer_reflects_every_earlier_commit(rig):
    rig = rig(COLOR, batch=1)
    for sent in (1, 30):
        rig.learn(*[["red", "A"]] * sent)
        assert rig.ask(["red"])["events"] == rig.status["events"]
    assert rig.predictor.replica.loads == 1


def test_both_reply_routes(rig):
    rig = rig(COLOR)
    rig.learn(T)
    entry = rig.add("requests", color="red")
    rig.add("requests", _reply="r", color="red")
    rig.drain(rig.predictor)
    ((_, fields),) = rig.call("XRANGE", "predictions", "-", "+")
    assert 0 < rig.call("TTL", "reply:r") <= 60
    assert fields == [b"request", entry, b"reply", rig.call("LPOP", "reply:r")]


def test_a_stale_request_is_dropped_unless_it_has_no_token(rig):
    rig = rig(COLOR)
    rig.add("requests", _reply="r", color="red", entry="1-0")
    rig.add("requests", color="red", entry="2-0")
    rig.drain(rig.predictor)
    assert (rig.call("EXISTS", "reply:r"), rig.call("XLEN", "predictions")) == (0, 1)
    assert rig.predictor.meters.outcomes == {"dropped": 1, "untrained": 1}


def test_a_request_is_answered_once_whoever_takes_it_over(rig):
    rig = rig(COLOR)
    rig.add("requests", _reply="r", color="red")
    other = rig.worker(Predictor, reclaim_after=0.001)
    before_finishing(rig.predictor, lambda: rig.drain(other))
    rig.drain(rig.predictor)
    assert rig.call("LLEN", "reply:r") == 1


def test_running_workers_take_up_an_update(rig):
    rig = rig(PLAY)
    rig.learn(WEATHER)
    assert rig.ask(QUESTION)["probabilities"]["No"] == pytest.approx(0.708800, abs=1e-6)
    wider = PLAY.but(variance="sample", features={**PLAY.features, "mood": "categorical"})
    catalog.update(rig.store, wider)
    assert rig.ask(QUESTION)["probabilities"]["No"] == pytest.approx(0.711301, abs=1e-6)
    rig.learn([*QUESTION, "No"], [*QUESTION, "glad", "Yes"])
    assert rig.status["events"] == 16
    off = {"kind": "categorical", "enabled": False}
    catalog.update(rig.store, wider.but(features={**wider.features, "mood": off}))
    assert rig.ask({"mood": "glad"})["status"] == "inconclusive"
    assert rig.predictor.replica.loads == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": {"color": "text"}}, "needs a recount"),
        ({"features": {"size": "text", "color": "categorical"}}, "only be appended"),
        ({"prior": {"A": 1, "C": 1}}, "lacks the learned class 'b'"),
    ],
)
def test_an_update_that_needs_a_recount_is_refused(real_rig, change, cause):
    rig = real_rig(COLOR)
    rig.learn(T)
    with pytest.raises(SpecError, match=cause):
        catalog.update(rig.store, as_spec(COLOR | change))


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


def test_only_empty_handed_dead_consumers_are_removed(real_rig, monkeypatch):
    rig = real_rig(COLOR)
    rig.learn(T)
    rig.send(T)
    take_and_die(rig)
    monkeypatch.setattr(streams, "_DEAD_AFTER_MS", 1)
    sweeper = rig.worker(Trainer)

    def names():
        sweeper.step()
        return {
            c[1]
            for c in rig.store.link.call("XINFO", "CONSUMERS", rig.store.key("events"), "trainers")
        }

    until(lambda: rig.trainer.member.name.encode() not in names())
    assert b"dead" in names()


def test_one_off_tokens_are_pruned_and_frequent_ones_stay(real_rig):
    rig = real_rig({"features": {"note": {"kind": "text", "max_values": 10_000}}})
    rig.learn(
        *[[f"common {' '.join(f'w{n}x{m}' for m in range(100))}", "AB"[n % 2]] for n in range(1000)]
    )
    counts = rig.stored.features["note"].counts
    assert 9000 <= len(counts.value_totals) <= 10_000
    assert counts.value_totals["common"] == 1000
    assert rig.status["pruned"] == 100_002 - len(counts)
    assert (
        rig.trainer.replica.classifier.features["note"].counts.class_totals == counts.class_totals
    )


def test_pruning_spares_a_cell_that_has_changed(rig):
    rig = rig(COLOR)
    rig.learn(T)
    doomed = {("color", "red", "a"): 2, ("color", "blue", "b"): 1}
    assert (
        rig.store.link.run(commit(rig.store, rig.trainer.replica, Commit(pruned=doomed))) == b"ok"
    )
    assert rig.stored.dump().counts == {("color", "red", "a"): 3}


@pytest.fixture
def poison(monkeypatch):
    """Makes the model raise on the color `poison`, as a bug in it would."""

    def plant(error):
        def score(self, batch, timeline, real=Classifier._score):
            if "poison" in batch.features["color"].to_list():
                raise error("poison")
            return real(self, batch, timeline)

        def predict_one(self, row, real=Classifier.predict_one):
            if "poison" in row.values.values():
                raise error("poison")
            return real(self, row)

        monkeypatch.setattr(Classifier, "_score", score)
        monkeypatch.setattr(Classifier, "predict_one", predict_one)

    return plant


def test_an_exception_costs_only_its_row(rig, poison, caplog):
    rig = rig(COLOR)
    poison(RecursionError)
    rig.learn(T[0], [T[1], ["poison", "A"], T[2]], T[3])
    rig.assert_holds(T)
    (letter,) = rig.letters
    assert (letter.kind, letter.row, letter.original) == ("internal", 1, '["poison", "A"]')
    assert [r["status"] for r in rig.ask([["poison"]] + [["red"]] * 20)[:2]] == ["error", "ok"]
    assert "RecursionError" in caplog.text
    assert "poison" not in caplog.text


def test_a_fault_on_every_entry_stops_the_worker(real_rig, poison, monkeypatch):
    rig = real_rig(COLOR)
    poison(KeyError)
    monkeypatch.setattr(isolation, "_MOST_STRIKES", 3)
    with pytest.raises(KeyError):
        rig.learn(*[["poison", "A"]] * 10)
    assert (rig.status["dead"], rig.status["pending"] + rig.status["unread"]) == (3, 7)


def test_an_entry_that_kills_workers_is_set_aside_after_three_tries_alone(rig, poison):
    rig, deaths = rig(COLOR, reclaim_after=0.001), 0
    poison(SystemExit)
    rig.send(*T[:2], ["poison", "A"], *T[2:])
    while not rig.status["dead"]:
        try:
            rig.drain(rig.worker(Trainer))
        except SystemExit:
            deaths += 1
    rig.assert_holds(T)
    assert (deaths, rig.letters[0].reason) == (6, "3 workers died on this entry")
    assert not rig.call("EXISTS", "tries")


def test_a_stop_finishes_what_is_held_and_leaves_the_group(real_rig):
    rig, stop = real_rig(COLOR), threading.Event()
    rig.send(*T)
    before_finishing(rig.trainer, stop.set)
    rig.trainer.run(stop)
    assert [rig.status[key] for key in ("events", "pending", "trainers")] == [4, 0, 0]


def test_a_replica_reloads_when_the_model_is_made_again(rig):
    rig = rig(COLOR)
    rig.learn(T)
    assert rig.ask(["red"])["events"] == 4
    catalog.delete(rig.store)
    rig.create(PLAY)
    rig.learn(WEATHER)
    assert rig.ask(QUESTION)["events"] == 14


def test_a_replica_reloads_when_the_log_has_moved_on(rig, monkeypatch):
    monkeypatch.setitem(catalog.LOG_CAPS, "log_entries", 2)
    rig = rig(COLOR, batch=1)
    rig.ask(["red"])
    rig.learn(*T)
    assert (rig.ask(["red"])["events"], rig.predictor.replica.loads) == (4, 2)


def test_an_idle_replica_notices_that_redis_went_back_in_time(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    earlier = {key: rig.call("DUMP", key) for key in ("meta", "changes", "classes", "counts")}
    rig.learn(T)
    assert rig.ask(["red"])["events"] == 8
    for key, dump in earlier.items():
        rig.call("RESTORE", key, 0, dump, "REPLACE")
    assert rig.ask(["red"])["events"] == 4


def test_a_load_finishes_though_the_log_turns_over_meanwhile(real_rig, monkeypatch):
    monkeypatch.setitem(catalog.LOG_CAPS, "log_entries", 2)
    monkeypatch.setattr(replica, "_PAGE", 50)
    rig, rows = real_rig(MIXED), iter(mixed_rows(2000))
    rig.learn([next(rows) for _ in range(1000)])
    loading = replica.Replica(rig.store, on_progress=lambda: rig.learn(next(rows)))
    loading.load()
    assert rig.status["events"] > 1010
    assert_same_counters(loading.classifier, rig.stored)
