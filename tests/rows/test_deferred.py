"""Labels and forgets whose request no predictor has taken yet."""

import json

import pytest

from support.data import COLOR, T
from support.rig import entry_at, until
from tallybayes import Client, Timeout
from tallybayes_worker.handlers.trainer import Trainer

IDS = {**COLOR, "id_field": "id"}


def settle(rig):
    rig.drain(rig.predictor)
    until(lambda: rig.drain() or not rig.status["deferred"])


def test_a_request_too_old_to_answer_keeps_its_features(rig):
    rig = rig(IDS)
    rig.add("requests", _reply="r", id="x", color="red", entry=entry_at(-35_000))
    rig.drain(rig.predictor)
    rig.learn({"id": "x", "y": "A"})
    rig.assert_holds([T[0]])
    assert not rig.call("EXISTS", "reply:r")
    assert [rig.status[key] for key in ("served", "served_scored", "dead")] == [0, 0, 0]


def test_a_label_waits_for_its_request_and_holds_up_nothing_else(rig):
    rig = rig(IDS)
    rig.learn({"id": "known", "color": "blue", "y": "A"})
    rig.add("requests", id="x", color="red")
    rig.learn({"id": "x", "y": "A"}, T[3], {"id": "known", "y": "B"}, {"id": "nobody", "y": "A"})
    rig.assert_holds([T[3], T[3]])
    assert [rig.status[key] for key in ("deferred", "dead", "pending")] == [1, 1, 0]
    rig.trainer = rig.worker(Trainer)  # it is Redis that keeps them
    settle(rig)
    rig.assert_holds([T[0], T[3], T[3]])
    assert not any(rig.call("EXISTS", key) for key in ("deferred", "deferred_ids"))


def test_later_events_on_the_id_queue_behind_it(rig):
    rig = rig(IDS)
    rig.add("requests", id="x", color="red")
    rig.learn({"id": "x", "y": "A"})
    rig.learn([{"id": "x", "color": "blue", "y": "C"}, {"id": "x", "y": "B"}])
    assert (rig.status["deferred"], rig.status["events"]) == (3, 0)
    settle(rig)
    rig.assert_holds([T[3]])
    assert rig.status["corrected"] == 2


def test_a_forget_erases_the_features_of_a_request_that_was_waiting(rig):
    rig = rig(IDS)
    rig.add("requests", id="x", color="secret")
    rig.client.forget("x")
    rig.drain()
    settle(rig)
    assert [rig.status[key] for key in ("forgotten", "dead")] == [1, 0]
    assert not rig.call("EXISTS", "served")


def test_wait_covers_a_clients_own_deferred_events(rig):
    rig = rig(IDS)
    rig.add("requests", id="x", color="red")
    rig.client.label("x", "A")
    with Client(rig.url, rig.model) as other:
        other.learn(T[3])
        rig.drain()
        other.wait(0.05)
    with pytest.raises(Timeout, match=r"until its request is answered.*no predictor is running"):
        rig.client.wait(0.05)
    settle(rig)
    rig.client.wait(0.05)


def test_after_remember_it_is_a_dead_letter_that_can_be_replayed(rig):
    rig = rig({**IDS, "remember": "300ms"})
    rig.add("requests", id="x", color="red")
    rig.learn([T[3], {"id": "x", "y": "A"}, {"id": "x", **T[0]}])
    until(lambda: rig.drain() or rig.letters)
    (letter,) = rig.letters
    assert (letter.kind, letter.row, json.loads(letter.original)) == (
        "unknown_id",
        1,
        {"id": "x", "y": "A"},
    )
    assert "no predictor took the request" in letter.reason
    rig.assert_holds([T[3], T[0]])


def test_more_of_them_than_fit_in_a_page(real_rig):
    rig, key = real_rig(IDS), "requests"
    rig.store.link.pipeline(
        [("XADD", rig.store.key(key), "*", "id", n, "color", "red") for n in range(4500)]
    )
    rig.learn([{"id": n, "y": "A"} for n in reversed(range(4500))])
    assert rig.status["deferred"] == 4500
    settle(rig)
    rig.assert_holds([T[0]] * 4500)


@pytest.mark.parametrize("request_id", ["1-1", "1700000000000000-0"])
@pytest.mark.parametrize("event_id", ["1-0", "*", "1700000000000000-0"])
def test_ids_that_tell_no_time_put_the_request_first(real_rig, request_id, event_id):
    rig = real_rig(IDS)
    rig.add("requests", _reply="r", id="x", color="red", entry=request_id)
    rig.add("events", id="x", y="A", entry=event_id)
    rig.drain()
    settle(rig)
    rig.assert_holds([T[0]])
    assert (rig.call("LLEN", "reply:r"), rig.status["label_delay_seconds"]) == (1, 0)


def test_a_request_that_is_answered_late_does_not_outdate_a_later_row(real_rig):
    rig = real_rig({"features": {"color": "categorical"}, "id_field": "id"})
    rig.add("requests", id=1, color="red", entry=entry_at(-1000))
    rig.learn({"id": 1, "color": "blue", "y": "A"})
    rig.drain(rig.predictor)
    rig.learn({"id": 1, "y": "B"})
    rig.assert_holds([{"color": "blue", "y": "B"}])
