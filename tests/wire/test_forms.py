"""Every wire form teaches the same, and a bad row costs only itself."""

import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgpack import Timestamp, packb

from support.data import COLOR, MIXED, PLAY, QUESTION, WEATHER, T, mixed_rows
from support.rig import as_spec, spelt
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier
from tallybayes.store import catalog, streams

NAMES = [*MIXED.features, "y"]
GOOD = dict(zip([*PLAY.features, "play"], WEATHER[0], strict=True))


def columns(rows):
    return {name: [row.get(name) for row in rows] for name in NAMES}


def packed(rows):
    """Written from docs/wire.md, not with the client's code."""
    frame = {}
    for name, values in columns(rows).items():
        if name in ("gaussian", "binned"):
            frame[name] = {"f64": np.array(values, "<f8").tobytes()}
        else:
            distinct = list(dict.fromkeys(values))
            codes = np.array([distinct.index(value) for value in values], "<u2")
            frame[name] = {"values": distinct, "u16": codes.tobytes()}
    return [["_msgpack", msgpack.packb({"_columns": frame})]]


def both_codecs(name, payloads):
    return {
        f"json {name}": lambda rows: [["_json", json.dumps(p)] for p in payloads(rows)],
        f"msgpack {name}": lambda rows: [["_msgpack", msgpack.packb(p)] for p in payloads(rows)],
    }


FORMS = {
    "plain": lambda rows: [[str(item) for pair in row.items() for item in pair] for row in rows],
    "packed": packed,
    "named field": lambda rows: [["source", "app", "Body", json.dumps(row)] for row in rows],
    **both_codecs("row", lambda rows: rows),
    **both_codecs("tuple", lambda rows: [[*map(row.get, NAMES)] for row in rows]),
    **both_codecs("rows", lambda rows: [rows]),
    **both_codecs("tuples", lambda rows: [[[*map(row.get, NAMES)] for row in rows]]),
    **both_codecs("frame", lambda rows: [{"_columns": columns(rows)}]),
}


def check_plan(make_rig, plan, batch, seed):
    rows = mixed_rows(sum(size for _, size in plan), seed)
    rig, start = make_rig(MIXED.but(payload_field="body"), batch=batch), 0
    for form, size in plan:
        for fields in FORMS[form](rows[start : start + size]):
            rig.add("events", *fields)
        start += size
    rig.drain()
    rig.assert_holds(rows)
    expected = new_classifier(MIXED).test_then_tally(Schema(MIXED, labelled=True).parse(rows).batch)
    status = rig.status
    assert (status["scored"], status["dead"]) == (len(rows), 0)
    assert status["correct"] == expected.outcomes["correct"].sum()
    assert status["rolling_log_loss"] == pytest.approx(expected.outcomes["loss"].mean())


def test_all_forms_in_one_batch(rig):
    check_plan(rig, [(form, 3) for form in FORMS], batch=100, seed=0)


@pytest.mark.faults
@settings(max_examples=25)
@given(
    plan=st.lists(st.tuples(st.sampled_from([*FORMS]), st.integers(1, 12)), min_size=1, max_size=6),
    batch=st.sampled_from([1, 3, 100]),
    seed=st.integers(0, 1000),
)
def test_form_and_batch_size_change_neither_counters_nor_scores(real_rig, plan, batch, seed):
    check_plan(real_rig, plan, batch, seed)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({**GOOD, "humidity": "damp"}, "humidity: 'damp' is not a number"),
        ({**GOOD, "humidity": float("inf")}, "humidity: the number is infinite"),
        ({**GOOD, "humidity": 10**400}, "humidity: the number is over 1e+100"),
        ({**GOOD, "humidity": True}, "humidity: 'true' is not a number"),
        ({**GOOD, "wind": {"a": 1}}, "wind: an object stands where"),
        ({**GOOD, "wind": "\ud800"}, "wind: the value is not UTF-8"),
        ({**GOOD, "wind": "x" * 1001}, "wind: 1,001 characters is over the limit"),
        ({**GOOD, "WIND": "Strong"}, "wind: given twice"),
        ({**GOOD, "play": " "}, "play: the label is missing"),
        ({"play": "No", "other": 1}, "none of the spec's features"),
        (["Sunny", "No"], "a tuple needs 5 values"),
        (7, "a row must be"),
    ],
)
def test_a_bad_row_costs_only_itself(real_rig, bad, reason):
    rig = real_rig(PLAY)
    rig.learn(WEATHER[0], [*WEATHER[1:5], bad, *WEATHER[5:13]], WEATHER[13])
    rig.assert_holds(WEATHER)
    (letter,) = rig.letters
    assert reason in letter.reason
    assert (letter.row, json.loads(letter.original)) == (4, bad)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (["_json", "{"], "not valid JSON"),
        (["_json", "7"], "must be an object or an array"),
        (["_json", "[" * 5000], "nested too deeply"),
        (["_msgpack", b"\xc1"], "not valid msgpack"),
        (["_json", '{"_columns": {"color": ["a"], "y": []}}'], "unequal lengths"),
        (["_json", "{}", "_msgpack", b"\x80"], "more than one payload"),
        (["color", b"\xff", "y", "A"], "color: the value is not UTF-8"),
        (["color", "red", "color", "blue", "y", "A"], "given twice"),
        (["_op", "forget", "color", "red"], "needs a model with an id_field"),
    ],
)
def test_a_bad_entry_costs_only_itself(rig, fields, reason):
    rig = rig(COLOR)
    rig.send(*T[:2])
    entry = rig.add("events", *fields)
    rig.learn(*T[2:])
    rig.assert_holds(T)
    (letter,) = rig.letters
    assert reason in letter.reason
    assert letter.entry == entry.decode()
    answer = rig.ask_raw(*fields)
    assert (msgpack.unpackb if "_msgpack" in fields else json.loads)(answer)["status"] == "error"


def test_replay_sends_letters_again_once(rig):
    rig = rig({**COLOR, "prior": {"A": 1, "C": 1}})
    rig.add("events", color="blue", y="B")
    rig.learn(T, {"color": "x" * 100_000, "y": "A"})
    assert [letter.kind for letter in rig.letters] == ["label", "label", "limit"]
    catalog.update(rig.store, as_spec(COLOR))
    assert streams.replay(rig.store) == (2, 1)
    assert streams.replay(rig.store) == (0, 1)
    rig.drain()
    rig.assert_holds([*T, T[3]])


def test_replies_take_the_form_of_the_request(rig):
    rig = rig(PLAY)
    rig.learn(WEATHER)
    row = dict(zip(PLAY.features, QUESTION, strict=True))
    one = json.loads(rig.ask_raw(**row))
    assert one == {
        "status": "ok",
        "label": "No",
        "probabilities": pytest.approx({"No": 0.7088, "Yes": 0.2912}, abs=1e-6),
        "events": 14,
        "ignored": [],
    }
    assert msgpack.unpackb(rig.ask_raw(_msgpack=msgpack.packb(QUESTION))) == one
    assert rig.ask([row]) == rig.ask({"_columns": {k: [v] for k, v in row.items()}}) == [one]
    assert rig.ask([]) == []
    assert rig.ask({**row, "play": "Yes", "mood": "fine"}) == {**one, "ignored": ["mood", "play"]}

    good, bad, _ = rig.ask([row, {"humidity": "damp"}, row])
    assert (good["label"], bad["status"]) == ("No", "error")
    assert bad["error"] == "humidity: 'damp' is not a number"

    frame = {k: {"values": [v], "u8": b"\0\0"} for k, v in row.items()}
    reply = msgpack.unpackb(rig.ask_raw(_msgpack=msgpack.packb({"_columns": frame})))
    assert reply["classes"] == ["No", "Yes"]
    labels = reply["_columns"]["label"]
    assert [labels["values"][code] for code in labels["u8"]] == ["No", "No"]
    assert np.frombuffer(reply["probabilities"]) == pytest.approx([0.7088, 0.2912] * 2, abs=1e-6)


def test_an_explanation_sends_minus_infinity_as_null(rig):
    rig = rig(
        {
            "alpha": 0,
            "features": {"color": "categorical", "note": {"kind": "text", "model": "multinomial"}},
        }
    )
    rig.learn([("red", "buy now", "A"), ("blue", "hello now", "B")])
    explanation = rig.ask(["red", "buy now zzz"], _explain=1)["explanation"]
    assert explanation["features"]["color"] == {"A": 0, "B": None}
    assert list(explanation["tokens"]["note"]) == ["buy", "now"]
    assert explanation["tokens"]["note"]["now"] == pytest.approx({"A": -0.693147, "B": -0.693147})


def test_no_value_is_mistaken_for_another(rig):
    rig = rig(COLOR)
    rig.learn([('a","b', "c"), ("a", 'b","c'), ("a", 'b","c')])
    assert spelt(rig.stored.dump()) == {
        ("color", 'a","b', "c"): 1,
        ("color", "a", 'b","c'): 2,
    }


@pytest.mark.parametrize("beside", [Timestamp(0), Timestamp(2**62)])
def test_a_msgpack_timestamp_is_a_value(real_rig, beside):
    spec = {
        "features": {"at": "datetime", "same": "categorical"},
        "id_field": "id",
        "history": "1h",
    }
    rig, stamp, text = real_rig(spec), Timestamp(1_700_000_000), "2023-11-14T22:13:20+00:00"
    rows = [{"id": 1, "at": stamp, "same": stamp, "y": "A"}, [stamp, None, "B"], [beside, 1, None]]
    rig.add("events", _msgpack=packb(rows))
    rig.drain()
    rig.assert_holds([{"at": text, "same": text, "y": "A"}, {"at": text, "y": "B"}])
    (letter,) = rig.letters
    assert (letter.row, "1970-01-01T00:00:00+00:00" in letter.original) == (2, not beside.seconds)
