"""A target precision in the live service: audits, honest figures, and `_top` and `_keep`."""

import json

import msgpack
import pytest

from support.data import COLOR, T, overlapping
from tallybayes import InputError
from tallybayes.learning.cutoff import is_drawn
from tallybayes.store import catalog

ROUTED = {"features": {"x": "gaussian", "copy": "gaussian"}, "id_field": "id", "precision": 0.9}


def run_desk(rig, rows, is_labelled, size=100):
    """Ask about every row, and label some. Returns each reply with whether it was right."""
    found = []
    for start in range(0, len(rows), size):
        some = [{**row, "id": start + n} for n, row in enumerate(rows[start : start + size])]
        replies = rig.ask(some)
        pairs = [(r, r.get("label") == row["y"]) for r, row in zip(replies, some, strict=True)]
        rig.learn(
            [
                {"id": row["id"], "y": row["y"]}
                for row, p in zip(some, pairs, strict=True)
                if is_labelled(*p)
            ]
        )
        found += pairs
    return found


def asked_for(reply, _):
    return reply["status"] != "ok" or reply.get("audit")


@pytest.mark.parametrize("complaints", [False, True])
def test_the_estimate_is_honest_though_few_confident_answers_get_a_label(real_rig, complaints):
    rig = real_rig(ROUTED | {"audit": 0.2})
    found = run_desk(
        rig, overlapping(8000), lambda r, right: asked_for(r, right) or (complaints and not right)
    )
    accepted, status = [right for reply, right in found if reply["status"] == "ok"], rig.status
    truth = sum(accepted) / len(accepted)
    assert 0.9 < truth < 0.94
    assert status["precision"] == pytest.approx(truth, abs=0.025)
    assert status["coverage"] == sum(reply["status"] == "ok" for reply, _ in found[-1000:]) / 1000
    assert 0.5 < status["cutoff"] < 1
    assert (
        status["audits_asked"] == status["audits_returned"] == sum("audit" in r for r, _ in found)
    )
    assert ["audit" in reply for reply, _ in found] == [
        reply["status"] == "ok" and is_drawn(reply["id"], 0.2, b"audit") for reply, _ in found
    ]
    assert status["served_accuracy_inconclusive"] < 0.75
    assert (status["served_accuracy_ok"] < 0.8, status["too_few_audits"]) == (complaints, False)


def test_audits_that_do_not_come_back_are_reported(real_rig, cli):
    rig = real_rig(ROUTED | {"audit": 0.5})
    run_desk(rig, overlapping(800), lambda reply, _: reply["status"] != "ok")
    assert (rig.status["too_few_audits"], rig.status["audit_return_share"]) == (True, 0)
    assert "cannot be trusted" in cli("status", rig.model, "--redis", rig.url).out


def test_one_row_and_many_are_audited_and_recorded_alike(rig):
    rig = rig(ROUTED | {"audit": 0.5})
    rig.learn(overlapping(300))
    rows = [{**row, "id": n} for n, row in enumerate(overlapping(20, seed=1))]

    def headers():
        records = rig.call("HMGET", "served", *range(20))
        return [record.partition(b" ")[0].split(b",")[1:] for record in records]

    audits, recorded = [reply.get("audit") for reply in rig.ask(rows)], headers()
    assert {*audits} == {True, None}
    assert ([rig.ask(row).get("audit") for row in rows], headers()) == (audits, recorded)
    with rig.running() as client:
        packed = client.predict_many({name: [row[name] for row in rows] for name in rows[0]})
    assert [answer.audit or None for answer in packed] == audits


def test_the_target_can_be_set_and_changed_live(real_rig):
    rig = real_rig({"features": ROUTED["features"]})
    rig.learn(overlapping(200))
    assert catalog.update(rig.store, rig.spec.but(precision=0.8)) == ["precision: None -> 0.8"]
    rig.learn(overlapping(1500, seed=1))
    low = rig.status["cutoff"]
    assert rig.ask({"x": 1.2, "copy": 1.2})["status"] == "ok"
    catalog.update(rig.store, rig.spec.but(precision=0.95))
    assert rig.status["cutoff"] > low
    assert rig.ask({"x": 1.2, "copy": 1.2})["status"] == "inconclusive"


def test_status_lists_the_classes_most_often_confused(rig):
    rig = rig(COLOR)
    rig.learn(T * 10, [["red", "B"]] * 3, [["blue", "A"]] * 2)
    assert rig.status["confused"] == [
        {"label": "B", "answer": "A", "rows": 5},
        {"label": "A", "answer": "B", "rows": 2},
    ]


def test_top_gives_the_likeliest_classes_first(real_rig):
    rig = real_rig(COLOR)
    rig.learn([["red", label] for n, label in enumerate("ABCD", 1) for _ in range(n)])
    whole = rig.ask(["red"])["probabilities"]
    assert list(rig.ask(["red"], _top=2)["probabilities"].items()) == [(c, whole[c]) for c in "DC"]
    assert "above zero" in rig.ask(["red"], _top=0)["error"]
    with rig.running() as client:
        assert list(client.predict(["red"], top=9).probabilities) == [*"DCBA"]
        many = client.predict_many({"color": ["red"] * 50}, top=1, explain=True)
        assert {(*a.probabilities, len(a.explanation["score"])) for a in many} == {("D", 4)}
        with pytest.raises(InputError, match="top must be"):
            client.predict(["red"], top=0)


@pytest.mark.parametrize("rows", [1, 30])
def test_keep_0_records_nothing(rig, rows):
    rig = rig({**COLOR, "id_field": "id", "audit": 1})
    rig.learn(T)
    replies = rig.ask([{"id": n, "color": "red"} for n in range(rows)], _keep=0)
    assert {(r["status"], "audit" in r, *r["ignored"]) for r in replies} == {("ok", False)}
    assert [rig.status[key] for key in ("ids", "served", "audits_asked")] == [0, 0, 0]


def test_a_specs_own_field_wins_and_events_ignore_both(rig):
    rig = rig({"features": {"_top": "categorical"}})
    rig.add("events", _top="red", _keep="maybe", y="A")
    rig.learn(["blue", "B"])
    reply = json.loads(rig.ask_raw(_top="blue"))
    assert (reply["label"], len(reply["probabilities"]), reply["events"]) == ("B", 2, 2)


def test_a_packed_reply_holds_the_explanations_of_its_answered_rows(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T)
    column = {"values": ["red", {}, "blue"], "u8": bytes([0, 1, 2])}
    reply = msgpack.unpackb(
        rig.ask_raw(_explain=1, _msgpack=msgpack.packb({"_columns": {"color": column}}))
    )
    found = reply["_columns"]["explanation"]
    expected = [r.get("explanation") for r in rig.ask([["red"], [{}], ["blue"]], _explain=1)]
    assert [found["values"][code] for code in found["u8"]] == expected
    assert [bool(each) for each in expected] == [True, False, True]
