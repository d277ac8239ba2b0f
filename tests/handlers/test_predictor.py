"""Predictors answer each request once, from the latest commit."""

import json

import pytest

from support.data import COLOR, T
from support.mishaps import before_finishing
from support.rig import entry_at
from support.simulation import stepping_clock
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes_worker.handlers import predictor
from tallybayes_worker.handlers.predictor import Predictor


def test_an_answer_reflects_every_earlier_commit(rig):
    rig = rig(COLOR, batch=1)
    for sent in (1, 30):
        rig.learn(*[["red", "A"]] * sent)
        assert rig.ask(["red"])["events"] == rig.status["events"]
    assert rig.predictor.meters.loads == 1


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
    rig.add("requests", _reply="r", color="red", entry=entry_at(-60_000))
    rig.add("requests", color="red", entry=entry_at(-50_000))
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


def test_a_request_whose_id_is_no_time_is_never_stale(rig):
    rig = rig(COLOR)
    assert rig.ask_raw(color="red", entry="1-1")


@pytest.mark.parametrize("rows", [1, 30])
def test_a_field_beside_the_payload_is_listed_as_ignored(rig, rows):
    rig = rig(COLOR)
    rig.learn(T)
    replies = rig.ask([{"color": "red", "size": 1}] * rows, _tpo=3)
    assert [(r["status"], r["ignored"]) for r in replies] == [("ok", ["size", "_tpo"])] * rows


WORDS = {"features": {"note": "text", "size": "gaussian"}, "id_field": "id"}


def notes(count):
    return [
        {"id": n, "note": " ".join(f"w{(n + m) % 9}" for m in range(2)), "size": n % 7}
        for n in range(count)
    ]


def with_a_neighbour(real_rig, **options):
    """Two trained models, and one predictor for both."""
    large, small = real_rig(WORDS), real_rig(COLOR)
    large.learn([row | {"id": f"old{n}", "y": "ABC"[n % 3]} for n, row in enumerate(notes(60))])
    small.learn(T)
    shared = large.worker(Predictor, models=[large.model, small.model], **options)
    return large, small, shared


def turns_until_answered(worker, rig, token):
    for turn in range(1, 100_000):
        worker.step()
        if rig.call("EXISTS", f"reply:{token}"):
            return turn
    raise AssertionError("it was never answered")


@pytest.mark.parametrize(("rows", "explain"), [(3000, 0), (1000, 1)])
def test_other_models_are_answered_in_the_middle_of_a_large_request(real_rig, rows, explain):
    # A millisecond passes at each look at this clock, so a turn is forty steps long.
    large, small, shared = with_a_neighbour(
        real_rig, tuning={"clock": stepping_clock(), "answer_slice_s": 0.04}, reclaim_after=0
    )
    asked = {"_json": json.dumps([*notes(rows - 1), {"size": "bad"}]), "_explain": explain}
    expected = large.ask_raw(**asked)
    large.add("requests", _reply="large", **asked)
    for n in range(5):
        small.add("requests", _reply=f"small{n}", color="red")
        assert turns_until_answered(shared, small, f"small{n}") <= 3
        assert not large.call("EXISTS", "reply:large")
    large.learn({"note": "w1 w2", "y": "a class that came too late"})
    turns_until_answered(shared, large, "large")
    found = json.loads(large.call("LPOP", "reply:large"))
    for ours, theirs in zip(found, json.loads(expected), strict=True):
        assert ours.pop("probabilities", {}) == pytest.approx(theirs.pop("probabilities", {}))
        assert bool(ours.pop("explanation", None)) == bool(theirs.pop("explanation", None))
        assert ours == theirs
    assert large.status["served"] == 2 * (rows - 1)


def test_a_table_that_is_scored_in_slices(real_rig, monkeypatch):
    large, _, shared = with_a_neighbour(real_rig, tuning={"answer_slice_s": 0})
    rows = [row | {"extra": 1} for row in notes(300)]
    found, sizes, predict = [], [], OnlineClassifier.predict
    monkeypatch.setattr(
        OnlineClassifier, "predict", lambda c, b: sizes.append(len(b)) or predict(c, b)
    )
    for worker in shared, large.predictor:
        with large.running(worker) as client:
            found.append(client.predict_many(rows))
    assert (max(sizes[:-1]) < 100, sum(sizes[:-1]), sizes[-1]) == (True, 300, 300)
    for ours, theirs in zip(*found, strict=True):
        assert (ours.id, ours.label, ours.ignored) == (theirs.id, theirs.label, ["extra"])
        assert ours.probabilities == pytest.approx(theirs.probabilities)


def test_an_exception_in_a_late_slice_costs_only_its_row(real_rig, monkeypatch):
    large, _, shared = with_a_neighbour(real_rig, tuning={"answer_slice_s": 0})
    predict = OnlineClassifier.predict

    def failing(classifier, batch):
        return 1 / 0 if "250" in batch.ids.values else predict(classifier, batch)

    monkeypatch.setattr(OnlineClassifier, "predict", failing)
    monkeypatch.setattr(predictor, "_FEW_ROWS", -1)
    large.add("requests", _reply="r", _json=json.dumps(notes(300)))
    turns_until_answered(shared, large, "r")
    statuses = [reply["status"] for reply in json.loads(large.call("LPOP", "reply:r"))]
    assert [n for n, status in enumerate(statuses) if status == "error"] == [250]
    assert len(statuses) == 300


def test_one_row_and_a_batch_give_the_same_ignored(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    rows = [{"color": "pink", " size ": 1, "age": 2}, {"age": 2, "color": "pink", " size ": 1}] * 50
    key = rig.store.key("requests")
    rig.store.link.pipeline([("XADD", key, "*", "_json", json.dumps(row)) for row in rows])
    with rig.running(rig.predictor) as client:
        found = [client.predict(rows[0]).ignored, *(p.ignored for p in client.predict_many(rows))]
    found += [reply["ignored"] for reply in rig.ask(rows)]
    found += [json.loads(f[3])["ignored"] for _, f in rig.call("XRANGE", "predictions", "-", "+")]
    assert found == [["age", "size", "color"]] * 301
