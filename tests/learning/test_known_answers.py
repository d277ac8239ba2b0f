"""Answers worked out by hand. Each must hold in process and through the streams."""

import math

import numpy as np
import pytest

from support.data import COLOR, MULTINOMIAL, PLAY, QUESTION, WEATHER, T
from support.rig import as_spec, clean_run
from tallybayes import Model
from tallybayes.data.schema import Schema

NUMBER = {"features": {"x": "gaussian"}}
TEXT = {"features": {"note": MULTINOMIAL}}


@pytest.fixture(params=["in process", "one request", "many requests"])
def trained(request):
    """Learns rows, and gives a function that answers one row."""

    def in_process(spec, rows):
        classifier, schema = clean_run(spec, rows), Schema(as_spec(spec), labelled=False)
        return lambda row: classifier.predict_one(schema.parse_one(row))[0].to_dict()

    def served(spec, rows):
        rig = request.getfixturevalue("real_rig")(spec)
        rig.learn(rows)
        return rig.ask if request.param == "one request" else lambda row: rig.ask([row] * 20)[7]

    return in_process if request.param == "in process" else served


def texts(**by_class):
    return [{"note": note, "y": y} for y, note in by_class.items()]


def chance(answer, label):
    assert sum(answer["probabilities"].values()) == pytest.approx(1)
    return answer["probabilities"][label]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.708800),
        ({"variance": "sample"}, 0.711301),
        ({"variance": "sample", "alpha": 0}, 0.792098),
    ],
)
def test_weather(trained, settings, expected):
    answer = trained(PLAY.but(**settings), WEATHER)(QUESTION)
    assert chance(answer, "No") == pytest.approx(expected, abs=5e-7)
    assert (answer["status"], answer["label"], answer["events"]) == ("ok", "No", 14)


def test_feature_count_smoothing(trained):
    def people(label, n, *counts):
        return [[*("yes" if i < count else "no" for count in counts), label] for i in range(n)]

    features = dict.fromkeys(["barista", "female", "medium"], "categorical")
    rows = people("conservative", 15, 3, 3, 11) + people("liberal", 9, 2, 8, 5)
    answer = trained({"smoothing": "feature_count", "features": features}, rows)(["yes"] * 3)
    assert chance(answer, "liberal") == pytest.approx(0.654987, abs=5e-7)


def test_a_positive_test_for_a_rare_illness(trained):
    counts = {("+", "ill"): 98, ("-", "ill"): 2, ("+", "well"): 372, ("-", "well"): 12028}
    rows = [row for row, n in counts.items() for _ in range(n)]
    answer = trained({"alpha": 0, "features": {"test": "categorical"}}, rows)(["+"])
    assert chance(answer, "ill") == pytest.approx(0.2085, abs=5e-5)


def test_an_unseen_category_gives_the_prior(trained):
    ask = trained(COLOR, T)
    assert chance(ask({"color": "red"}), "A") == pytest.approx(36 / 41)
    answer = ask({"color": "green"})
    assert chance(answer, "A") == pytest.approx(0.75)
    assert (answer["status"], answer["ignored"]) == ("inconclusive", ["color"])


def test_unknown_words_favour_no_class(trained):
    answer = trained(TEXT, texts(A="buy", B="hello " * 9))({"note": "zzz qqq"})
    assert answer["probabilities"] == pytest.approx({"A": 0.5, "B": 0.5})
    assert answer["label"] == "A"


def test_predicting_does_not_grow_the_vocabulary(trained):
    ask = trained(TEXT, texts(A="buy", B="hello"))
    assert chance(ask({"note": "buy"}), "A") == pytest.approx(2 / 3)
    ask({"note": " ".join(f"new{n}" for n in range(1000))})
    assert chance(ask({"note": "buy"}), "A") == pytest.approx(2 / 3)


@pytest.mark.parametrize("variance", ["shrunk", "sample", "population"])
def test_zero_variance_stays_finite(trained, variance):
    rows = [(5, "A")] * 3 + [(7, "B"), (8, "B"), (9, "B")]
    answers = [trained({**NUMBER, "variance": variance}, rows)([x]) for x in (5, 8)]
    assert [answer["label"] for answer in answers] == ["A", "B"]
    assert all(math.isfinite(chance(answer, "A")) for answer in answers)


def test_one_class_is_untrained(trained):
    answer = trained(NUMBER, [(1, "A")])([2])
    assert (answer["status"], answer["probabilities"]) == ("untrained", {"A": 1})


def test_an_empty_model_has_no_label(trained):
    assert trained(NUMBER, [])([2]) == {"status": "untrained", "events": 0, "ignored": []}


def test_a_long_text_does_not_underflow(trained):
    ask = trained(TEXT, texts(A="up up down", B="down down up"))
    assert chance(ask({"note": "up " * 1001 + "down " * 1000}), "A") == pytest.approx(0.6)


def test_a_missing_feature_skews_nothing(trained):
    spec = {"features": {"color": "categorical", "size": "categorical"}}
    answer = trained(spec, [*T, {"size": "big", "y": "A"}])({"color": "red"})
    assert chance(answer, "A") == pytest.approx(48 / 53)


def test_a_class_may_come_late(trained):
    answer = trained(COLOR, T + [{"color": "green", "y": "C"}] * 2)({"color": "green"})
    assert answer["probabilities"] == pytest.approx({"A": 10 / 39, "B": 5 / 39, "C": 24 / 39})


def test_the_prior_counts_once_in_a_mix_of_kinds(trained):
    rows = [{**row, "note": "buy" if row["y"] == "A" else "hello"} for row in T]
    ask = trained({"features": {"color": "categorical", "note": MULTINOMIAL}}, rows)
    assert chance(ask({"color": "red", "note": "buy"}), "A") == pytest.approx(432 / 457)


@pytest.mark.parametrize(
    ("settings", "expected", "label", "status"),
    [
        ({}, 0.0771, "ok", "ok"),
        ({"prior": "uniform"}, 0.8921, "fraud", "ok"),
        ({"prior": {"OK": 99, "Fraud": 1}}, 0.0771, "ok", "ok"),
        ({"positive": "Fraud", "threshold": 0.05}, 0.0771, "fraud", "ok"),
        ({"prior": "uniform", "positive": "fraud", "threshold": 0.95}, 0.8921, "ok", "ok"),
        ({"min_confidence": 0.95}, 0.0771, "ok", "inconclusive"),
    ],
)
def test_a_rare_class(trained, settings, expected, label, status):
    counts = {("f", "ok"): 99, ("c", "ok"): 891, ("f", "fraud"): 9, ("c", "fraud"): 1}
    rows = [row for row, n in counts.items() for _ in range(n)]
    answer = trained({**COLOR, **settings}, rows)(["f"])
    assert chance(answer, "fraud") == pytest.approx(expected, abs=5e-5)
    assert (answer["label"], answer["status"]) == (label, status)


def test_chinese_is_not_one_token(trained):
    ask = trained(TEXT, texts(spam="免费领取奖品", ham="明天上午开会"))
    assert ask({"note": "领取奖品"})["label"] == "spam"


def test_without_smoothing_every_class_may_be_ruled_out(trained):
    spec = {"alpha": 0, "features": {"color": "categorical", "size": "categorical"}}
    answer = trained(spec, [("red", "big", "A")] * 3 + [("blue", "small", "B")])(["red", "small"])
    assert (answer["status"], chance(answer, "A")) == ("inconclusive", pytest.approx(0.75))


def test_a_tie_goes_to_the_name_that_sorts_first_when_folded(trained):
    assert trained(COLOR, [("red", "Zebra"), ("red", "apple")])(["red"])["label"] == "apple"


def test_spellings_of_one_value(trained):
    rows = [(1, "Yes"), (1.0, " yes"), ("1", "YES"), (True, "No"), ("TRUE ", "no"), ("é", "no")]
    ask = trained(COLOR, rows)
    assert ask({" COLOR": "1.0"})["probabilities"] == pytest.approx({"No": 0.2, "Yes": 0.8})
    assert chance(ask(["true"]), "No") == pytest.approx(0.75)
    assert ask(["E\u0301"])["ignored"] == []


def test_case_sensitive(trained):
    ask = trained({**COLOR, "case_sensitive": True}, [("Red", "a"), ("red", "A")])
    assert ask(["Red"])["probabilities"] == pytest.approx({"a": 2 / 3, "A": 1 / 3})
    assert ask({"Color": "Red"})["ignored"] == ["Color"]


@pytest.mark.parametrize(("missing", "expected"), [([], 9 / 19), (["na"], 3 / 4)])
def test_na_is_a_category_unless_listed(trained, missing, expected):
    spec = {"missing": missing, "features": {"color": "categorical", "x": "gaussian"}}
    answer = trained(spec, [("red", "N/A", "A")] * 3 + [("NA", 1, "B")])(["NA", "?"])
    assert chance(answer, "A") == pytest.approx(expected)


def test_a_dotted_name_reaches_into_nested_rows(trained):
    rows = [{"customer": {"plan": row["color"], "age": 3}, "y": row["y"]} for row in T]
    ask = trained({"features": {"customer.plan": "categorical"}}, rows)
    assert chance(ask({"customer.plan": "red"}), "A") == pytest.approx(36 / 41)
    assert ask({"customer": {"plan": "red", "age": 3}})["ignored"] == ["customer.age"]


def test_equal_width_bins():
    spec = as_spec({"features": {"x": {"kind": "binned", "strategy": "equal_width", "bins": 4}}})
    model = Model(spec, sample={"x": [2, 3, 4, 5, 6, 8, 9, 10, 12, 14]})
    assert model.spec.features["x"].edges == (5, 8, 11)
    model.learn_many({"x": [2, 6, 9, 14]}, ["first", "second", "third", "fourth"])
    assert model.predict_many({"x": [8.0, 12.5, 99, -3]}) == ["third", "fourth", "fourth", "first"]


def test_a_model_takes_a_mapping_and_gives_the_top_classes():
    model = Model({"label": "y", "features": {"x": "categorical"}})
    model.learn_many([(np.longdouble(1), label) for label in "ABBCCC"])
    found = model.predict({"x": 1}, top=2).probabilities
    assert (list(found), found["C"]) == (["C", "B"], pytest.approx(1 / 2))
