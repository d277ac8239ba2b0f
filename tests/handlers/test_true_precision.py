"""However the labels come, the `ok` answers are as often right as the target and `status` say."""

import csv
import io
from collections import defaultdict

import pytest

from support.data import overlapping
from support.rig import until
from tallybayes.repair.rebuild import Rebuild
from tallybayes.store import catalog
from tallybayes_worker.demo import sample_csv

pytestmark = pytest.mark.faults

DESK = {"features": {"x": "gaussian", "copy": "gaussian"}, "id_field": "id", "precision": 0.95}
SHOP = DESK | {"positive": "B", "precision": 0.8, "default_label": "A", "default_after": "1h"}


def rounds(rows, size):
    rows = [{**row, "id": n} for n, row in enumerate(rows)]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def ask(rig, rows):
    """Each row, with its reply."""
    replies = rig.ask([{k: v for k, v in row.items() if k != "y"} for row in rows])
    return list(zip(rows, replies, strict=True))


def label(rig, rows):
    rig.learn([{"id": row["id"], "y": row["y"]} for row in rows])


def true_precision(answered, positive=None):
    """And the number of answers that it is of."""
    ok = [(row["y"], reply["label"]) for row, reply in answered if reply["status"] == "ok"]
    right = [truth == answer for truth, answer in ok if positive in (None, answer)]
    return sum(right) / max(len(right), 1), len(right)


def assert_is_honest(status, truth):
    assert status["precision_low"] <= status["precision"] <= status["precision_high"]
    assert status["precision_low"] - 0.01 <= truth <= status["precision_high"] + 0.01


@pytest.mark.parametrize(("lag", "audit"), [(0, 0), (3, 0.1), (12, 0)])
def test_the_suggestion_is_sent_as_the_label_and_corrected_later(real_rig, lag, audit):
    """In the last case the corrections come after more than a window."""
    rig, answered, corrections = real_rig(DESK | {"audit": audit}), [], defaultdict(list)
    rig.learn(overlapping(100, seed=1, gap=2))
    for turn, rows in enumerate(rounds(overlapping(9000, gap=2), 100)):
        answered += (latest := ask(rig, rows))
        label(rig, [row | {"y": reply["label"]} for row, reply in latest])
        corrections[turn + lag] = [row for row, reply in latest if reply["label"] != row["y"]]
        label(rig, corrections[turn])
    truth, count = true_precision(answered[-3000:])
    assert truth == pytest.approx(0.95, abs=0.03)
    assert count > 1000
    assert_is_honest(rig.status, truth)
    assert not rig.status["probe_share"]


@pytest.mark.parametrize("ids", [True, False])
def test_only_inconclusive_answers_get_labels_and_two_teams_swap(real_rig, cli, ids):
    features = {"subject": "text", "channel": "categorical", "plan": "categorical"}
    rig = real_rig({"features": features, "precision": 0.95, "id_field": "id" if ids else None})
    tickets = [{**row, "y": row["team"]} for row in csv.DictReader(io.StringIO(sample_csv()))]
    rig.learn(tickets[:1000])
    swap, answered = {"billing": "sales", "sales": "billing"}, []
    swapped = [row | {"y": swap.get(row["y"], row["y"])} for row in tickets[1000:] + tickets * 2]
    for rows in rounds(swapped, 50):
        answered += (latest := ask(rig, rows))
        rig.learn([row for row, reply in latest if reply["status"] != "ok"])
    assert true_precision(answered[:100])[0] < 0.7
    assert true_precision(answered[1000:])[0] > 0.92
    truth, count = true_precision(answered[-1000:])
    assert truth > 0.92
    assert count > 500
    assert_is_honest(rig.status, truth)
    assert "5.0% are handed out as inconclusive" in cli("status", rig.model, "--redis", rig.url).out


@pytest.mark.parametrize("complaints", [False, True])
def test_probes_stand_in_for_audits_that_nobody_does(real_rig, complaints):
    rig, answered = real_rig(DESK | {"audit": 0 if complaints else 0.1, "precision": 0.9}), []
    for rows in rounds(overlapping(8000, gap=2), 100):
        answered += (latest := ask(rig, rows))
        wrong = [row for row, reply in latest if complaints and reply.get("label") != row["y"]]
        label(rig, wrong + [row for row, reply in latest if reply["status"] != "ok"])
    truth, count = true_precision(answered[-4000:])
    assert truth == pytest.approx(0.9, abs=0.03)
    assert count > 2400
    assert_is_honest(rig.status, truth)


def let_the_defaults_fall_due(rig, events):
    """As an hour would. Nothing is asked meanwhile, so the run does not depend on the clock."""
    catalog.update(rig.store, rig.spec.but(default_after="1ms"))
    until(lambda: rig.drain() or (rig.status["events"] == events and not waiting_checks(rig)))
    catalog.update(rig.store, rig.spec)


def waiting_checks(rig):
    return [name for name in rig.call("HKEYS", "memory") if b"waiting" in name]


@pytest.mark.parametrize("audit", [0.1, 0])
def test_only_chargebacks_are_sent_and_they_come_long_before_the_defaults(real_rig, audit):
    rig, answered = real_rig(SHOP | {"audit": audit}), []
    for turn, rows in enumerate(rounds(overlapping(24_000, share=0.06, gap=2.5), 500), 1):
        answered += ask(rig, rows)
        cutoff = rig.status["cutoff"]
        label(rig, [row for row in rows if row["y"] == "B"])
        assert rig.status["cutoff"] == cutoff
        if turn % 3 == 0:
            let_the_defaults_fall_due(rig, len(answered))
    truth, count = true_precision(answered[-12_000:], "B")
    assert truth == pytest.approx(0.8, abs=0.03)
    assert count > 400
    assert_is_honest(rig.status, truth)
    assert (rig.status["too_few_audits"], rig.status["probe_share"]) == (False, 0)


def test_checks_count_once_their_time_is_up_though_no_id_needs_the_default(real_rig):
    rig = real_rig(SHOP)
    rig.learn(overlapping(200, seed=1, gap=3))
    before, (rows,) = rig.status["precision"], rounds(overlapping(200, gap=3), 200)
    ask(rig, rows)
    label(rig, [row | {"y": "A"} for row in rows])
    assert rig.status["precision"] == before > 0.75
    let_the_defaults_fall_due(rig, 400)
    assert (rig.status["defaulted"], rig.status["precision"] < 0.6) == (0, True)


def test_a_chargeback_after_the_default_revises_its_check(real_rig):
    rig = real_rig(SHOP)
    rig.learn(overlapping(200, seed=1, gap=3))
    (rows,) = rounds(overlapping(300, gap=3), 300)
    truth, _ = true_precision(ask(rig, rows), "B")
    let_the_defaults_fall_due(rig, 500)
    assert rig.status["precision"] < 0.5
    label(rig, [row for row in rows if row["y"] == "B"])
    assert_is_honest(rig.status, truth)


def test_a_rebuild_lets_no_early_label_count_before_its_time(real_rig):
    rig = real_rig(SHOP | {"history": "1d"})
    rig.learn(overlapping(200, seed=1, gap=3))
    (rows,) = rounds(overlapping(300, gap=1), 300)
    ask(rig, rows)
    label(rig, [row for row in rows if row["y"] == "B"])
    before = rig.status["cutoff"], rig.status["precision"], sorted(waiting_checks(rig))
    Rebuild(rig.store, rig.spec).run()
    assert (rig.status["cutoff"], rig.status["precision"], sorted(waiting_checks(rig))) == before
    assert all(before)
