"""What the history keeps, and what it lets go."""

import json
import struct

import pytest

from support.data import COLOR, T
from support.repairs import forget, kept_rows, now, rebuild, undo
from support.rig import as_spec, assert_same_counters, clean_run, entry_at, until
from tallybayes import SpecError
from tallybayes.store import catalog
from tallybayes.store.database import ALL_KEYS

KEPT = COLOR | {"history": "1h"}
WITH_IDS = KEPT | {"id_field": "id"}


def test_it_is_off_by_default(rig):
    rig = rig(COLOR)
    rig.learn(*T)
    assert (rig.status["history_rows"], rig.call("EXISTS", "history")) == (None, 0)
    with pytest.raises(SpecError, match="keeps no history"):
        undo(rig, 1)


def test_it_keeps_the_rows_that_were_learned_and_only_the_listed_fields(rig):
    rig = rig(KEPT | {"history_fields": ["shop.name"]})
    rig.learn({**T[0], "shop": {"name": "Zoë", "key": "secret"}}, {"color": "no label"}, T[3])
    assert kept_rows(rig) == [{**T[0], "shop.name": "Zoë"}, T[3]]
    assert (rig.status["history_rows"], rig.status["history_complete"]) == (2, True)


def test_every_wire_form_reads_back_to_the_same_counts(real_rig):
    vector = {"kind": "vector", "dimensions": 2}
    features = {"t": "text", "x": "gaussian", "c": "categorical", "v": vector}
    rig = real_rig({"features": features, "history": "1h", "history_fields": ["odd"]})
    rig.add(
        "events", t="café au lait", x="1.5", c=1, v=struct.pack("<2f", 2, 0), odd=b"\xff", y="A"
    )
    rig.add("events", v="[1, 2.0]", y="B")
    rig.send(["a b", None, True, [0, 1], "B"], {"t": ["ready"], "x": float("nan"), "y": 1.0})
    rig.send({"c": 10**30, "odd": [[{"a": "\ud800"}], 10**30], "y": "A"})
    rig.client.learn_many([{"t": "same", "x": n / 7, "c": n % 2, "y": "A"} for n in range(40)])
    rig.drain()
    assert rig.status["events"] == 45
    rows = json.loads(json.dumps(kept_rows(rig), allow_nan=False))
    assert_same_counters(rig.stored, clean_run(rig.spec, rows))
    assert rig.stored.dump().counts == clean_run(rig.spec, rows).dump().counts
    undo(rig, 1)
    assert not rig.stored.dump()


def test_late_labels_are_joined_and_corrections_replace(rig):
    rig = rig(WITH_IDS)
    rig.ask({"id": 1, "color": "Red "})
    rig.learn({"id": 1, "y": "A"}, {"id": 2, **T[3]}, {"id": 2, **T[3]})
    rig.learn({"id": 1, "y": "C"})
    assert kept_rows(rig) == [{"id": "2", **T[3]}, {"id": "1", "color": "Red ", "y": "C"}]
    assert rig.status["history_rows"] == 2


def test_deferred_and_default_labels_reach_it(real_rig):
    rig = real_rig(WITH_IDS | {"default_label": "B", "default_after": 0.3})
    rig.add("requests", id=1, color="red", entry=entry_at(-50))
    rig.learn({"id": 1, "y": "A"})
    assert rig.status["deferred"] == 1
    rig.ask({"id": 2, "color": "blue"})
    until(lambda: (rig.trainer.step(), rig.status["events"] == 2)[1])
    assert sorted(kept_rows(rig), key=str) == [{"id": "1", **T[0]}, {"id": "2", **T[3]}]
    assert undo(rig, 1).taken_back == {"A": 1, "B": 1}
    rig.trainer.step()
    rig.assert_holds([])


def test_a_forget_erases_every_version_even_after_remember(real_rig):
    rig = real_rig(WITH_IDS | {"max_ids": 1})
    rig.learn({"id": 1, "color": "secret", "y": "A"})
    rig.learn({"id": 1, "color": "secret too", "y": "A"})
    rig.learn({"id": 2, **T[3]})
    assert not rig.call("HEXISTS", "learned", 1)
    since = now(rig)
    rig.add("events", id=1, _op="forget")
    rig.drain()
    assert b"secret" not in b"".join(rig.call("HVALS", "history"))
    assert not undo(rig, since)
    rig.assert_holds([T[3]])
    rebuild(rig, rig.spec)
    rig.assert_holds([T[3]])


@pytest.mark.parametrize("again", [T[3], {"y": "B"}], ids=["a whole row", "a label alone"])
def test_a_correction_replaces_its_row_even_after_remember(real_rig, again):
    rig = real_rig(WITH_IDS | {"max_ids": 1})
    rig.learn({"id": 1, **T[0]})
    rig.learn({"id": 2, **T[0]})
    rig.learn({"id": 1, **T[0]})
    since = now(rig)
    rig.learn({"id": 1, **again})
    rig.assert_holds([T[0], T[0] | again])
    assert (rig.status["duplicate"], rig.status["corrected"]) == (1, 1)
    rebuild(rig, rig.spec)
    rig.assert_holds([T[0], T[0] | again])
    undo(rig, since)
    rig.assert_holds([T[0], T[0]])


def test_a_default_label_never_replaces_one_that_only_the_history_remembers(real_rig):
    rig = real_rig(WITH_IDS | {"max_ids": 1, "default_label": "B", "default_after": 0.05})
    rig.learn({"id": 1, **T[0]})
    rig.learn({"id": 2, **T[0]})
    rig.ask({"id": 1, "color": "red"})
    until(lambda: (rig.trainer.step(), not rig.call("EXISTS", "served"))[1])
    rig.assert_holds([T[0], T[0]])


@pytest.mark.parametrize("id_field", [None, "id"])
def test_past_max_history_the_oldest_go_and_repairs_say_so(rig, id_field):
    rig = rig(KEPT | {"max_history": 5, "id_field": id_field})
    rows = [{"color": f"c{n}", "y": "AB"[n % 2]} for n in range(12)]
    rig.learn([row | {"id": n} for n, row in enumerate(rows)])
    assert [row["color"] for row in kept_rows(rig)] == [row["color"] for row in rows[7:]]
    assert rig.status["history_complete"] is False
    with pytest.raises(
        SpecError, match=f"5 rows, and is whole since {rig.status['history_since']}"
    ):
        undo(rig, 1)
    with pytest.raises(SpecError, match=r"has 5 of its 12 events.*--partial"):
        rebuild(rig, rig.spec)
    rebuild(rig, rig.spec, partial=True)
    rig.assert_holds(rows[7:])


def test_old_rows_expire_while_nothing_is_learned(real_rig):
    rig = real_rig(COLOR | {"history": 0.2})
    rig.learn(*T)
    until(lambda: (rig.trainer.step(), not rig.call("EXISTS", "history"))[1])
    assert (rig.status["history_rows"], rig.status["events"]) == (0, 4)


def test_it_can_be_turned_on_and_off_live(rig):
    rig = rig(COLOR | {"id_field": "id"})
    rig.learn({"id": 1, **T[0]})
    rig.ask({"id": 2, "color": "blue"})
    catalog.update(rig.store, as_spec(WITH_IDS))
    since = now(rig)
    rig.learn({"id": 1, "y": "wrong"}, {"id": 2, "y": "B"})
    assert kept_rows(rig) == [{"id": "1", "color": "red", "y": "wrong"}, {"id": "2", **T[3]}]
    undo(rig, since)
    rig.assert_holds([T[0]])
    assert "the history is deleted" in catalog.update(rig.store, rig.spec, yes=True)
    assert not rig.call("EXISTS", "history")


def test_delete_leaves_no_key_with_every_feature_on(real_rig):
    features = {"color": "categorical", "x": "gaussian", "v": {"kind": "vector", "dimensions": 2}}
    rig = real_rig(WITH_IDS | {"features": features, "adaptive": True, "precision": 0.9})
    rig.learn([{**row, "x": 1, "v": [1, 2]} for row in T], {"color": "no label"})
    forget(rig, color=T[-1]["color"])
    rig.ask([{"id": 1, "color": "red"}, {"id": 2, "color": "red", "stray": 1}])
    rebuild(rig, rig.spec)
    rig.add("requests", color="red")
    rig.drain(rig.predictor)
    rig.add("requests", id=3, color="red")
    rig.learn({"id": 1, "y": "A"}, {"id": 3, "y": "A"})
    rig.client.review(reviewer="someone")
    rig.call("HSET", "children", "gone", "")  # no model is both a parent and a child
    rig.call("SET", "alone", "its parent was missing")
    found = {key.decode() for key in rig.store.link.call("KEYS", rig.store.key("*"))}
    assert found >= {*rig.store.keys(*{*ALL_KEYS} - {"tries", "paused", "hold"})}
    catalog.delete(rig.store)
    assert rig.store.link.call("KEYS", rig.store.key("*")) == []
