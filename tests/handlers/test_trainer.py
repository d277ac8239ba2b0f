"""Trainers commit each event once, however they share the stream."""

import json
import threading

import pytest

from support.data import COLOR, MIXED, T, mixed_rows
from support.mishaps import before_finishing, take_and_die
from support.rig import as_spec, spelt, until
from tallybayes import NoSuchModel, SetupError
from tallybayes.store import catalog
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.handle import ReadState


def test_events_sent_before_the_model_existed_are_learned(rig):
    rig = rig()
    rig.send(*T)
    assert not rig.trainer.step()
    assert isinstance(rig.trainer.model.outage, NoSuchModel)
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
    pending = rig.trainer.model.consumer.oldest_pending(1000)
    rig.call("XACK", "events", "trainers", *pending[-20:])
    rig.store.link.call("XGROUP", "SETID", rig.store.key("events"), "trainers", pending[-21])
    rig.send(*T)
    rig.trainer.model.buffer.state = ReadState.BEHIND
    rig.drain()
    rig.assert_holds(T * 51)


def test_a_spec_change_in_mid_batch_is_honoured(rig):
    rig = rig(COLOR)
    rig.send({"color": "red", "size": "big", "y": "A"})
    wider = as_spec({"features": {"color": "categorical", "size": "categorical"}})
    before_finishing(rig.trainer, lambda: catalog.update(rig.store, wider))
    rig.drain()
    assert rig.trainer.meters.refusals == {"spec": 1}
    assert spelt(rig.stored.dump())["size", "big", "a"] == 1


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


def test_commits_stay_near_their_target_size(real_rig):
    rig, sizes = real_rig({"features": {"note": "text"}}), []

    class Measured(Trainer):
        def finish(self, work):
            sizes.append(work.commit.cells)
            return super().finish(work)

    rig.trainer = rig.worker(Measured, tuning={"commit_cells": 5000})
    rig.learn(
        *[["small", "A"]] * 2000,
        *[[" ".join(f"w{n}x{m}" for m in range(400)), "A"] for n in range(100)],
    )
    assert rig.status["events"] == 2100
    assert max(sizes) <= 1.5 * 5000


def test_commits_are_smaller_while_requests_are_coming(real_rig):
    def commits(rig):
        rig.learn(*[[" ".join(f"w{n}x{m}" for m in range(50)), "A"] for n in range(200)])
        (timings,) = rig.trainer.meters.seconds.collect()
        return next(sample.value for sample in timings.samples if sample.name == "seconds_count")

    sizes = {"commit_cells": 10_000, "commit_cells_beside_requests": 2000}
    quiet, asked = (real_rig({"features": {"note": "text"}}, tuning=sizes) for _ in range(2))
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


def test_a_stop_finishes_what_is_held_and_leaves_the_group(real_rig):
    rig, stop = real_rig(COLOR), threading.Event()
    rig.send(*T)
    before_finishing(rig.trainer, stop.set)
    rig.trainer.run(stop)
    assert [rig.status[key] for key in ("events", "pending", "trainers")] == [4, 0, 0]
