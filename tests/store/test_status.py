"""What `status` shows: the backlog, and a misspelt field, whichever way it was sent."""

import json

import pytest

from support.data import COLOR, T
from support.rig import as_spec
from tallybayes.store import catalog
from tallybayes.store.status import SHOWN_FIELDS
from tallybayes.store.streams import KEPT_FIELDS

SPEC = {"features": {"color": "categorical", "account_days": "gaussian"}}


def listed(rig):
    return [(f["name"], f["count"], f["nearest"]) for f in rig.status["unknown_fields"]]


@pytest.mark.parametrize("settings", [{}, {"id_field": "id", "precision": 0.9}])
def test_events_and_requests_are_counted_with_the_nearest_feature(rig, settings):
    rig = rig(SPEC | settings)
    rig.learn(T)
    rig.ask({"color": "red"})
    assert not rig.call("EXISTS", "unknown_fields")
    rig.learn([{"color": "red", "AcountDays": 3, "y": "A"}] * 3, {"colour": "red", "y": "A"})
    assert rig.status["rejected"] == 1  # its only feature is misspelt
    rig.ask({"colour": "red", "y": "A"})
    rig.ask([{"colour": "red"}] * 20 + [{"color": "red", "zip": 1}])
    assert listed(rig) == [
        ("colour", 22, "color"),
        ("AcountDays", 3, "account_days"),
        ("zip", 1, None),
    ]


def test_unread_entries_are_counted_when_redis_has_lost_track(real_rig):
    rig = real_rig(COLOR)
    rig.learn(*T)
    entries = [rig.add("events", **row) for row in T * 3]
    rig.call("XDEL", "events", entries[5])
    assert rig.status["unread"] == 11


def test_a_deferred_event_is_counted_once(real_rig):
    rig = real_rig(COLOR | {"id_field": "id"})
    rig.add("requests", id="a", color="red")
    rig.send({"id": "a", "y": "A", "note": 1})
    rig.drain(rig.trainer)
    assert rig.status["deferred"] == 1
    rig.drain(rig.predictor)
    rig.drain(rig.trainer)
    assert (rig.status["events"], listed(rig)) == (1, [("note", 1, None)])


def test_endless_names_are_bounded_and_hide_no_misspelling(real_rig):
    rig = real_rig(COLOR)
    for batch in range(12):
        rows = [T[0] | {f"{batch}-{n}-{'x' * 500}": 1} for n in range(40)]
        rig.learn(rows + [T[0] | {"colour": "red"}] * 2 * (batch >= 6))
    names = rig.call("ZRANGE", "unknown_fields", 0, -1)
    assert len(names) <= 2 * KEPT_FIELDS
    assert max(map(len, names)) == 100
    assert (listed(rig)[0], len(listed(rig))) == (("colour", 12, "color"), SHOWN_FIELDS)


def test_a_field_that_becomes_a_feature_is_no_longer_listed(real_rig):
    rig = real_rig(COLOR)
    rig.learn(T[0] | {"Account_Days": 1})
    assert listed(rig) == [("Account_Days", 1, None)]
    catalog.update(rig.store, as_spec(SPEC))
    assert listed(rig) == []
    catalog.delete(rig.store)
    assert not rig.call("EXISTS", "unknown_fields")


def test_the_command_shows_them_as_text(real_rig, cli):
    rig = real_rig(COLOR)
    rig.learn([T[0] | {"colour": 1}] * 2)
    rig.add("events", _json=json.dumps(T[0] | {"\x1b[2J\0é": 1}))
    rig.drain()
    shown = cli("status", rig.model, "--redis", rig.url).out
    assert r"'colour' in 2 rows (is it color?), '\x1b[2J\x00é' in 1 row" in shown
