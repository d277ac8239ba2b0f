"""Real workers under seeded faults, at every exchange with Redis. The counters must not care."""

import json
import random
from collections import Counter

import pytest

from support.data import MIXED, WITH_MISSING, mixed_rows
from support.rig import entry_at, until
from support.simulation import Simulation, draw_settings
from tallybayes.learning.cutoff import CheckWindow, is_drawn
from tallybayes.store import catalog
from tallybayes.store.connection import name_of, with_source


def simulate_events(rig, seed, count=150, **options):
    simulation = Simulation(rig, seed, **options)
    rows = mixed_rows(count, seed, kinds=rig.spec.features)
    floors = []
    for start in range(0, count, 5):
        bad = {"gaussian": "bad", "stray": 1}
        rig.send(*rows[start : start + 2], [*rows[start + 2 : start + 5], bad])
        floors.append(rig.status["events"])
        rig.add("requests", _reply=f"r{len(floors)}", categorical="v1")
        simulation.turn()
    simulation.finish()

    rig.assert_holds(rows)
    assert (rig.status["scored"], rig.status["dead"]) == (count, len(floors))
    assert rig.status["unknown_fields"] == [
        {"name": "stray", "count": len(floors), "nearest": None}
    ]
    for n, floor in enumerate(floors, 1):
        (reply,) = rig.call("LRANGE", f"reply:r{n}", 0, -1)
        assert json.loads(reply)["events"] >= floor
        rig.call("DEL", f"reply:r{n}")
    return simulation.faults


def test_every_event_counts_once_and_every_request_gets_one_fresh_answer(real_rig):
    faults = sum((simulate_events(real_rig(MIXED), seed) for seed in range(8)), Counter())
    assert min(faults[kind] for kind in ("stall", "crash", "lost reply", "outage", "group")) >= 10
    assert faults["the fold script"] >= 2


def test_the_same_on_both_servers(rig):
    assert simulate_events(rig(WITH_MISSING), seed=99, count=30)


SLICES = {"commit_cells": 70, "commit_cells_beside_requests": 70}  # a row or two in each commit


@pytest.mark.faults
@pytest.mark.parametrize("settings", [{}, {"id_field": "id", "history": "1h"}], ids=str)
def test_entries_that_go_in_slices_count_once(real_rig, settings):
    for seed in range(4):
        assert simulate_events(real_rig(MIXED.but(**settings), tuning=SLICES), seed, count=60)


NO_SLICE_CHECK = {"not resumes(progress)": "false"}
NO_PROGRESS_CHECK = {"#repeated(progress) > 0": "false"}
NO_PENDING_CHECK = {"if not ranges then return 'pending' end": "ranges = ranges or {}"}


@pytest.mark.faults
@pytest.mark.parametrize(
    ("cuts", "tuning"),
    [(NO_PROGRESS_CHECK, {}), (NO_PROGRESS_CHECK | NO_PENDING_CHECK, {}), (NO_SLICE_CHECK, SLICES)],
)
def test_the_simulation_fails_without_the_commits_checks(real_rig, cuts, tuning):
    def tamper(command):
        if name_of(command) != "the commit script":
            return command
        _, source, *arguments = with_source(command)
        for check, nothing in cuts.items():
            if check not in source:
                pytest.fail(f"the script no longer has {check}")
            source = source.replace(check, nothing)
        return ("EVAL", source, *arguments)

    with pytest.raises(AssertionError):
        [simulate_events(real_rig(MIXED, tuning=tuning), seed, tamper=tamper) for seed in range(8)]


OPERATIONS = ["request", "event", "event", "duplicate", "label", "withdraw", "forget"]


@pytest.mark.parametrize("seed", range(8))
def test_ids_end_as_the_final_truth_says(real_rig, seed):
    rig = real_rig(WITH_MISSING.but(id_field="id", **draw_settings(seed)))
    simulation, chance = Simulation(rig, seed), random.Random(seed)
    drawn = mixed_rows(12, seed, kinds=WITH_MISSING.features)
    pool = [{k: v for k, v in row.items() if k != "y"} for row in drawn]
    truth, asked, start = {}, set(), int(entry_at(-10_000).partition("-")[0])
    rows = dict(enumerate(pool))  # by id, the row that awaits its label
    for time in range(1, 120):
        key, label = chance.randrange(6), chance.choice("ABC")
        features = pool[key] if chance.random() < 0.5 else chance.choice(pool)

        def send(stream, row, time=time, key=key, **fields):
            rig.add(
                stream, _json=json.dumps({**row, "id": key}), entry=f"{start + time}-0", **fields
            )

        operation = chance.choice(OPERATIONS)
        if operation == "request" and key not in asked and key not in truth:
            send("requests", pool[key])
            asked.add(key)
            rows[key] = pool[key]
        elif operation == "event":
            truth[key] = {**features, "y": label}
            send("events", truth[key])
        elif operation == "duplicate" and key in truth:
            send("events", truth[key])
        elif operation == "label" and (key in truth or key in asked):
            truth[key] = {**truth.get(key, rows[key]), "y": label}
            send("events", {"y": label})
        elif operation == "withdraw" and key in truth:
            rows[key] = truth.pop(key)
            asked.add(key)
            send("events", {}, _op="withdraw")
        elif operation == "forget" and (key in truth or key in asked):
            truth.pop(key, None)
            asked.discard(key)
            send("events", {}, _op="forget")
        simulation.predictors_are_down ^= chance.random() < 0.05
        if chance.random() < 0.4:
            simulation.turn()
    simulation.finish()
    rig.assert_holds(truth.values())
    assert set(map(int, rig.queue)) <= asked - truth.keys()
    assert rig.letters == []


DESK_SEEDS = range(8)


def test_the_seeds_draw_each_setting_and_leave_each_out():
    drawn = Counter(name for seed in DESK_SEEDS for name in draw_settings(seed))
    for name in ("precision", "audit", "default_label", "history", "adaptive"):
        assert 2 <= drawn[name] < len(DESK_SEEDS)


def simulate_desk(rig, seed):
    """Requests, most of their labels, and some corrections. Returns the rows and the replies."""
    simulation, chance = Simulation(rig, seed), random.Random(seed)
    rows = [row | {"id": str(n)} for n, row in enumerate(mixed_rows(120, seed, missing=0))]
    known, asked, final = rows[:60], rows[60:], {}
    rig.send(known)
    simulation.catch_up()
    for start in range(0, len(asked), 4):
        rig.add("requests", _reply=f"r{start}", _json=json.dumps(asked[start : start + 4]))
        for row in chance.sample(asked[: start + 4], 4):
            final[row["id"]] = row["y"] if chance.random() < 0.7 else f"C{chance.randrange(3)}"
            rig.send({"id": row["id"], "y": final[row["id"]]})
        simulation.turn()
    simulation.catch_up()
    if default := rig.spec.default_label:
        assert rig.status["defaulted"] == 0
        catalog.update(rig.store, rig.spec.but(default_after="1ms"))
        until(lambda: simulation.turn() or (rig.status["events"] == 120 and not is_waiting(rig)))
        assert rig.status["defaulted"] == len(asked) - len(final)
        final = {row["id"]: default for row in asked} | final
    simulation.finish()
    replies = (rig.call("LPOP", f"reply:r{start}") for start in range(0, len(asked), 4))
    learned = [row | {"y": final[row["id"]]} for row in asked if row["id"] in final]
    return known, learned, {reply["id"]: reply for each in replies for reply in json.loads(each)}


def is_waiting(rig):
    return any(b"waiting" in name for name in rig.call("HKEYS", "memory"))


@pytest.mark.faults
@pytest.mark.parametrize("seed", DESK_SEEDS)
def test_each_drawn_setting_keeps_its_promise(real_rig, seed):
    rig = real_rig(MIXED.but(id_field="id", **draw_settings(seed)))
    known, learned, replies = simulate_desk(rig, seed)
    spec, status, stored = rig.spec, rig.status, rig.stored
    rig.assert_holds(known + learned)
    assert rig.letters == []
    assert status["history_rows"] == (status["events"] if spec.history else None)
    if spec.adaptive:
        assert stored.next_sequence == status["events"]

    ok = {id for id, reply in replies.items() if reply["status"] == "ok"}
    audited = {id for id, reply in replies.items() if "audit" in reply}
    assert audited <= {id for id in ok if is_drawn(id, spec.audit, b"audit")}
    assert status["audits_asked"] == len(audited) >= bool(spec.audit)
    assert status["audits_returned"] == sum(row["id"] in audited for row in learned)

    if spec.checks_answers:
        # Each labelled answer of the sample is checked once, against its final label.
        unsampled = ok - audited if spec.audit and not spec.default_label else set()
        sample = [row for row in learned if row["id"] not in unsampled]
        window = CheckWindow(spec, stored.parameters)
        checks = window.checks[-len(sample) :]
        assert window.summary.count == len(sample) + checks_of(known)
        assert Counter(zip(checks["right"], checks["accepted"], strict=True)) == Counter(
            (replies[row["id"]]["label"] == row["y"], row["id"] in ok) for row in sample
        )


def checks_of(rows):
    """A row is checked once those before it have two classes."""
    return sum(len({row["y"] for row in rows[:n]}) > 1 for n in range(len(rows)))
