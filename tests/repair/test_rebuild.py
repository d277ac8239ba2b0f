import pytest

from support.data import ALL_KINDS, COLOR, MIXED, T, mixed_rows
from support.repairs import now, rebuild, undo
from support.rig import as_spec, until
from tallybayes import SetupError, SpecError
from tallybayes.repair.classes import Rename
from tallybayes.repair.rebuild import Rebuild
from tallybayes.store import catalog
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.handle import LOADING

KEPT = COLOR | {"history": "1h"}
AS_TEXT = {"features": {"color": {"kind": "text", "ngrams": 2}}, "id_field": "id"}


@pytest.mark.parametrize("change", [{"adaptive": True}, {"features": {"color": "binned"}}])
def test_update_points_here(real_rig, change):
    rig = real_rig(KEPT)
    with pytest.raises(SpecError, match="use `tallybayes rebuild`"):
        catalog.update(rig.store, rig.spec.but(**change))


def test_bins_are_fitted_on_the_whole_history(rig):
    rig = rig({"features": {"x": "gaussian"}, "history": "1h"})
    rig.learn(rows := [{"x": n, "y": "AB"[n >= 50]} for n in range(100)])
    rebuild(rig, as_spec({"features": {"x": {"kind": "binned", "bins": 2}}}))
    assert rig.spec.features["x"].edges == pytest.approx([50], abs=1)
    assert rig.spec.history == "1h"
    rig.assert_holds(rows)


def test_into_adaptive_mode_gives_the_answers_of_a_fresh_model(real_rig):
    rig, rows = real_rig(MIXED.but(history="1h")), mixed_rows(60)
    rig.learn(rows[:50])
    rebuild(rig, MIXED.but(adaptive=True))
    fresh = real_rig(rig.spec)
    fresh.learn(rows[:50])
    for each in rig, fresh:
        each.learn(rows[50:])
    assert rig.ask(rows[0])["probabilities"] == pytest.approx(fresh.ask(rows[0])["probabilities"])
    assert rig.status["rolling_accuracy"] == fresh.status["rolling_accuracy"]


def test_ids_go_on_working_across_two_rebuilds(rig):
    rig = rig(first := as_spec(KEPT | {"id_field": "id"}))
    rig.learn({"id": 1, "color": "dark red", "y": "A"}, {"id": 2, **T[3]})
    rig.ask([{"id": 3, "color": "light blue"}, {"id": 4, "color": "green"}])
    rebuild(rig, as_spec(AS_TEXT))
    rig.add("events", id=2, _op="forget")
    rig.learn({"id": 1, "y": "C"}, {"id": 3, "y": "B"})
    rig.assert_holds(rows := [{"color": "dark red", "y": "C"}, {"color": "light blue", "y": "B"}])
    rebuild(rig, first)
    rig.learn({"id": 4, "y": "A"})
    rig.assert_holds([*rows, {"color": "green", "y": "A"}])


def test_a_row_corrected_after_it_was_recounted_is_taken_back_in_every_kind(real_rig):
    rig = real_rig(MIXED.but(features=ALL_KINDS, history="1h", id_field="id"))
    rows = mixed_rows(12, missing=0, kinds=ALL_KINDS)
    rig.learn([row | {"id": n} for n, row in enumerate(rows[:10])])
    corrections = [rows[10] | {"id": 0}, rows[11] | {"id": 1}]
    repair = Rebuild(rig.store, rig.spec.but(alpha=2))
    repair.run(lambda _: corrections and rig.learn(corrections.pop()))
    assert not corrections
    rig.assert_holds(rows[2:])


@pytest.mark.parametrize("second", [{"_op": "forget"}, {"y": "A"}], ids=["forget", "label"])
def test_a_request_that_is_used_up_meanwhile_does_not_come_back(real_rig, second):
    rig = real_rig(KEPT | {"id_field": "id"})
    rig.learn(T)
    for _ in range(2):
        rig.add("events", id=1, **second)
        rig.drain()
        rig.ask({"id": 1, "color": "secret"})
    meanwhile = [T[0], None]

    def between_passes(_):
        """The first pass stages the request, and this row makes a second pass."""
        if meanwhile and meanwhile.pop() is None:
            rig.learn(T[0])
        elif rig.call("EXISTS", "served"):
            rig.add("events", id=1, **second)
            rig.drain()

    Rebuild(rig.store, rig.spec.but(alpha=2)).run(between_passes)
    assert not meanwhile
    assert not rig.call("EXISTS", "served")


def test_a_row_that_the_new_spec_cannot_take_stops_it_unless_partial(rig):
    rig = rig(KEPT)
    rig.learn(rows := [{"color": 1, "y": "A"}, T[3], {"color": 2, "y": "B"}])
    numeric = as_spec({"features": {"color": "gaussian"}})
    with pytest.raises(SpecError, match=r"cannot take the row learned at .*'blue'.*--partial"):
        rebuild(rig, numeric)
    rig.assert_holds(rows)
    assert not rig.store.link.call("KEYS", rig.store.key("staged:*"))
    assert rebuild(rig, numeric, partial=True).left_out == 1
    rig.assert_holds(rows[::2])
    assert undo(rig, 1).rows == 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (COLOR, "needs an id_field too"),
        ({"label": "color", "features": {"y": "text"}, "id_field": "id"}, "labels in the history"),
    ],
)
def test_specs_that_make_no_sense(real_rig, settings, reason):
    with pytest.raises(SpecError, match=reason):
        rebuild(real_rig(KEPT | {"id_field": "id"}), as_spec(settings))


def test_an_undo_meanwhile_is_not_lost(real_rig):
    rig = real_rig(KEPT)
    rig.learn(*T)
    since = now(rig)
    rig.learn(T[3])
    with pytest.raises(SetupError, match="changed from elsewhere"):
        Rebuild(rig.store, rig.spec.but(alpha=2)).run(lambda _: undo(rig, since))
    rig.assert_holds(T)


@pytest.mark.parametrize("repair", ["rebuild", "rename"])
def test_the_old_model_answers_while_a_large_new_one_loads(real_rig, repair):
    rig = real_rig(KEPT | {"id_field": "id"})
    rig.learn(rows := [{"color": f"shade {n}", "y": "AB"[n % 2]} for n in range(600)])
    slow = {"load_slice_s": 0, "stand_in_after_s": 0}
    rig.predictor = predictor = rig.worker(Predictor, tuning=slow)
    rig.ask({"color": "shade 0"})
    if repair == "rebuild":
        rebuild(rig, as_spec(AS_TEXT))
    else:
        Rename(rig.store, "B", "A").run()
        rows = [row | {"y": "A"} for row in rows]
    rig.trainer = rig.worker(Trainer, tuning={"log_bytes": 0, "segment_bytes": 300})
    rig.learn({"id": 0, "color": "shade 0", "y": "A"})
    rig.add("events", _op="forget", id=0)
    until(lambda: rig.trainer.step() or rig.call("ZCARD", "segments") > 20)
    rig.drain()
    assert rig.ask({"id": 1, "color": "shade 0"})["label"] == "A"
    assert predictor.model.state in LOADING
    rig.learn({"id": 1, "y": "A"})
    rig.assert_holds([*rows, rows[0]])
    while predictor.model.state in LOADING:
        predictor.step()
    assert rig.ask({"color": "shade 0"})["events"] == 601
