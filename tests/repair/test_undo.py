import pytest

from support.data import COLOR, T
from support.repairs import now, undo
from support.rig import assert_same_counters, clean_run, spelt
from tallybayes import InputError, SetupError
from tallybayes.repair.removal import Undo
from tallybayes.rows.history import Span, read_time, show_time
from tallybayes.store import catalog
from tallybayes.store.staging import holding

KEPT = COLOR | {"history": "1h"}
HOUR_US = 3600 * 10**6


def test_only_the_span_is_taken_back(rig):
    rig = rig(KEPT)
    rig.learn(*T)
    since = now(rig)
    rig.learn({"color": "red", "y": "typo"}, T[3])
    until = now(rig)
    rig.learn(T[0])
    assert undo(rig, since, until).taken_back == {"typo": 1, "B": 1}
    rig.assert_holds([*T, T[0]])
    assert [rig.status[key] for key in ("undone", "history_rows")] == [2, 5]
    assert [*rig.ask({"color": "red"})["probabilities"]] == ["A", "B"]


def test_a_corrected_label_comes_back_and_an_undone_id_takes_a_new_one(rig):
    rig = rig(KEPT | {"id_field": "id"})
    rig.learn({"id": 1, **T[0]})
    since = now(rig)
    rig.learn(
        {"id": 1, "y": "bad"}, {"id": 1, "y": "worse"}, {"id": 2, "color": "blue", "y": "bad"}
    )
    undone = undo(rig, since)
    assert (undone.taken_back, undone.restored) == ({"worse": 1, "bad": 1}, {"A": 1})
    assert undone.superseded == 1
    rig.learn({"id": 1, "y": "A"}, {"id": 2, "y": "B"})
    rig.assert_holds([T[0], T[3]])


def test_where_compares_as_categories_do(rig):
    rig = rig(KEPT | {"history_fields": ["agent"]})
    rig.learn([row | {"agent": agent} for row in T[2:] for agent in (7, "7.0", "bot")])
    assert undo(rig, 1, Agent="7", y="a").taken_back == {"A": 2}
    assert undo(rig, 1, color="BLUE").taken_back == {"B": 3}
    rig.assert_holds([T[0]])
    with pytest.raises(InputError, match="keeps no field 'shop'; it has y, color, agent"):
        undo(rig, 1, shop="x")


def test_it_takes_back_just_the_features_that_were_counted(real_rig):
    rig = real_rig(KEPT | {"history_fields": ["size"]})
    row, both = T[0] | {"size": "big"}, {"color": "categorical", "size": "categorical"}
    rig.learn(row)
    catalog.update(rig.store, spec := rig.spec.but(features=both))
    rig.learn(row)
    disabled = both | {"color": {"kind": "categorical", "enabled": False}}
    catalog.update(rig.store, spec.but(features=disabled))
    rig.learn(row)
    until = now(rig)
    rig.learn(row)
    undo(rig, 1, until)
    assert_same_counters(rig.stored, clean_run(spec, [{"size": "big", "y": "A"}]))


def test_pruned_values_never_go_below_zero(real_rig):
    rig = real_rig(
        {"features": {"color": {"kind": "categorical", "max_values": 10}}, "history": 60}
    )
    rig.learn(*T)
    since = now(rig)
    rig.learn([{"color": f"c{n}", "y": "A"} for n in range(30)])
    assert rig.status["pruned"]
    undo(rig, since)
    assert spelt(rig.stored.dump()).items() <= spelt(clean_run(rig.spec, T).dump()).items()


def test_events_wait_while_the_model_is_held(rig):
    rig = rig(KEPT)
    rig.send(*T)
    with holding(rig.store):
        for _ in range(20):
            rig.trainer.step()
        assert (rig.status["held"], rig.status["events"]) == (True, 0)
        assert rig.ask({"color": "red"})["status"] == "untrained"
        with pytest.raises(SetupError, match="another command"), holding(rig.store, lease_s=0.01):
            pass
    rig.drain()
    rig.assert_holds(T)


def test_it_stops_if_the_spec_changed_while_it_asked(rig):
    rig = rig(KEPT)
    rig.learn(*T)
    repair = Undo(rig.store, Span(1, now(rig)), {})
    catalog.update(rig.store, rig.spec.but(alpha=2))
    with pytest.raises(SetupError, match="changed from elsewhere"):
        repair.run()
    rig.assert_holds(T)


def test_times():
    assert read_time("90m", 2 * HOUR_US) == HOUR_US // 2
    assert read_time("1970-01-01T03:00+02:00", 0) == HOUR_US
    assert read_time(show_time(1_780_000_000_123_457), 0) == 1_780_000_000_123_457
    assert Span.of("1h", "2999-01-01", 3 * HOUR_US) == (2 * HOUR_US, 3 * HOUR_US)
    for text in "yesterday", "90", "5 parsecs", "", "1e999d":
        with pytest.raises(InputError, match="is no time"):
            read_time(text, HOUR_US)
    with pytest.raises(InputError, match="starts after it ends"):
        Span.of("1m", "2m", HOUR_US)
