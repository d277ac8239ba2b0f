"""Counting a missing value: `count_missing`, and the kind `filled`."""

import math

import pandas as pd
import pytest

from support.repairs import rebuild
from support.rig import as_spec, assert_same_counters, clean_run
from tallybayes import Model
from tallybayes.store import catalog

KINDS = {
    "categorical": {"kind": "categorical", "count_missing": True},
    "binned": {"kind": "binned", "edges": [5], "count_missing": True},
    "filled": "filled",
}
ROWS = [{"x": 7, "c": "u", "y": "A"}, {"c": "u", "y": "B"}, {"x": "", "c": "v", "y": "B"}]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def beside_a_category(kind, **settings):
    return as_spec({"features": {"c": "categorical", "x": kind}, **settings})


@pytest.mark.parametrize("empty", [{}, {"x": None}, {"x": " "}, {"x": math.nan}, {"x": -999}])
def test_every_form_of_missing_is_one_value(kind, empty):
    model = Model(as_spec({"features": {"x": kind}, "missing": [-999], "alpha": 0}))
    model.learn_many(pd.DataFrame({"x": [7, 7, None, None], "y": list("AAAB")}))
    model.learn_one(empty, "B")
    wanted = pytest.approx({"A": 1 / 3, "B": 2 / 3})
    assert model.predict_proba_one(empty) == wanted
    assert model.predict_proba_many([empty, {"x": 7}]) == [wanted, {"A": 1, "B": 0}]


def test_bins_are_fitted_on_the_numbers_alone():
    spec = as_spec({"features": {"x": {"kind": "binned", "bins": 2, "count_missing": True}}})
    rows = [{"x": x, "y": "A"} for x in (1, 2, 3, 4, None, None, None, None)]
    assert Model(spec, rows).spec.features["x"].edges == (2.5,)


def test_adaptive_mode(kind):
    model = Model(beside_a_category(kind, adaptive=True), ROWS)
    model.learn_many(ROWS * 30)
    assert [model.predict_one(row) for row in ROWS] == model.predict_many(ROWS) == list("ABB")


def test_a_late_label_takes_its_requests_features_and_can_be_forgotten(real_rig, kind):
    rig = real_rig(beside_a_category(kind, id_field="id"))
    for id, row in enumerate(ROWS):
        rig.ask({"id": id} | {name: row[name] for name in row.keys() - {"y"}})
    rig.learn([{"id": 0, "y": "A"}, {"id": 1, "x": "", "c": "", "y": "B"}, {"id": 2, "y": "B"}])
    rig.assert_holds(ROWS)
    rig.add("events", _op="forget", id=1)
    rig.drain()
    rig.assert_holds([ROWS[0], ROWS[2]])


def test_an_empty_cell_is_a_whole_event_if_nothing_else_is_read(real_rig, kind):
    rig = real_rig(as_spec({"features": {"x": kind}, "id_field": "id"}))
    rig.ask({"id": 2, "x": 7})
    rig.learn([{"id": 1, "x": "", "y": "B"}, {"id": 2, "y": "A"}])
    rig.assert_holds([{"y": "B"}, {"x": 7, "y": "A"}])


def test_a_row_from_before_the_feature_was_added_is_taken_back_without_it(real_rig, kind):
    rig = real_rig(as_spec({"features": {"c": "categorical"}, "id_field": "id"}))
    rig.learn({"id": 1, "c": "u", "y": "B"})
    catalog.update(rig.store, beside_a_category(kind, id_field="id"))
    rig.learn(ROWS)
    rig.add("events", _op="forget", id=1)
    rig.drain()
    assert_same_counters(rig.stored, clean_run(beside_a_category(kind), ROWS))


def test_a_rebuild_counts_the_fields_that_were_absent(real_rig, kind):
    rig = real_rig(beside_a_category("gaussian", history="1h"))
    rig.learn(ROWS)
    rebuild(rig, beside_a_category(kind))
    rig.assert_holds(ROWS)
