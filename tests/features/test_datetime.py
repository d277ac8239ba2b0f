"""The datetime kind. What all kinds share is in test_contract.py."""

from datetime import time

import pytest

from support.rig import as_spec, clean_run, spelt
from tallybayes import InputError, Model, SpecError
from tallybayes.spec import changes


def spec_with(**options):
    return as_spec({"features": {"at": {"kind": "datetime", **options}}})


def counted(value, **options):
    counts = spelt(clean_run(spec_with(**options), [{"at": value, "y": "A"}]).dump())
    return sorted(token for _, token, _ in counts)


@pytest.mark.parametrize(
    "value",
    [
        "2026-05-17T20:43:00Z",
        "2026-05-17 20:43",
        "2026-05-18t05:43:00.123456789+09:00",
        "20260517T204300Z",
        "Sun, 17 May 2026 15:43:00 -0500",
        "2026/05/17 8:43 pm",
        1779050580,
        "1779050580.5",
        1779050580000,
    ],
)
def test_each_spelling_of_one_moment(value):
    assert counted(value) == ["hour 20", "weekday Sun"]


@pytest.mark.parametrize("value", ["2026-05-17", "2026-05-17T00:00:00", 20260517])
def test_a_date_is_its_midnight(value):
    assert counted(value, parts=["month", "day", "hour"]) == ["day 17", "hour 00", "month 05"]


@pytest.mark.parametrize(
    ("value", "order"),
    [
        ("03/05/2026 20:43", "dmy"),
        ("3.5.26, 8:43 PM", "dmy"),
        ("05-03-2026 22:43 +02:00", "mdy"),
        ("26/05/03 20:43", "ymd"),
        (20260503204300, "ymd"),
        ("2026-05-03T20:43", "dmy"),
    ],
)
def test_a_stated_order(value, order):
    assert counted(value, order=order, parts=["hour", "day"]) == ["day 03", "hour 20"]


def test_the_order_is_never_bent_to_fit():
    for value in ("05/17/2026", "2026/17/05"):
        with pytest.raises(InputError, match="is neither"):
            Model(spec_with(order="dmy")).learn_one({"at": value}, "A")


@pytest.mark.parametrize(
    "value", ["20:43", "20:43:09.5", "8:43 pm", "8PM", time(20, 43), "22:43+02:00"]
)
def test_a_time_of_day_has_only_an_hour(value):
    assert counted(value, parts=["hour"]) == ["hour 20"]
    with pytest.raises(InputError, match="a time of day needs"):
        Model(spec_with()).learn_one({"at": value}, "A")


def test_a_zone_has_summer_time_and_leaves_a_bare_time_alone():
    paris = {"timezone": "Europe/Paris"}
    assert counted("2026-01-04T23:30Z", **paris) == ["hour 00", "weekday Mon"]
    assert counted("2026-07-05T23:30Z", **paris) == ["hour 01", "weekday Mon"]
    assert counted("2026-07-05T23:30", **paris) == ["hour 23", "weekday Sun"]


def test_the_parts_multiply():
    model = Model(spec_with())
    times = ["2026-05-17T03:00", "2026-05-18T03:00", "2026-05-18T15:00"]
    model.learn_many({"at": times, "y": ["A", "A", "B"]})
    odds = (2 / 3 * 3 / 26 * 2 / 9) / (1 / 3 * 1 / 25 * 2 / 8)
    answer = model.predict_proba_one({"at": "2026-05-25T03:59"})
    assert answer["A"] == pytest.approx(odds / (1 + odds))


@pytest.mark.parametrize(
    "value", ["17/05/2026", "2026-13-01", 1e18, True, "9999-12-31T23:00-09:00"]
)
def test_what_is_no_moment(value):
    with pytest.raises(InputError, match=r"at: .* is neither ISO 8601"):
        Model(spec_with()).learn_one({"at": value}, "A")


def test_options_are_checked_and_need_a_recount():
    for options in ({"timezone": "Mars/Base"}, {"timezone": "../x"}, {"parts": []}):
        with pytest.raises(SpecError, match=r"features\.at"):
            spec_with(**options)
    assert spec_with(parts=["weekday", "hour", "hour"]) == spec_with()
    with pytest.raises(SpecError, match="recount"):
        changes.check_update(spec_with(), spec_with(timezone="Asia/Tokyo"), [])
