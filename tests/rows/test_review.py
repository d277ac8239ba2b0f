"""The review queue, reserving its rows, and withdrawing a label."""

import json
import random

import pytest

from support.data import MIXED, mixed_rows
from support.rig import entry_at, until
from support.topologies import start_cluster
from tallybayes import InputError, SpecError
from tallybayes.learning.cutoff import CheckWindow
from tallybayes.repair.classes import Rename
from tallybayes.repair.rebuild import Rebuild
from tallybayes.repair.removal import Undo
from tallybayes.rows.history import Span
from tallybayes.store import catalog, transfer
from tallybayes.store.rows import server_time_us

SPEC = {"features": {"color": "categorical"}, "id_field": "id", "min_confidence": 0.7}
KNOWN = [{"color": "red", "y": "A"}, {"color": "blue", "y": "B"}] * 10


@pytest.fixture
def desk(real_rig):
    """A model that is sure of red and blue, and of no other colour."""

    def start(**settings):
        rig = real_rig(SPEC | settings)
        rig.learn(KNOWN)
        return rig

    return start


def ask(rig, *ids, color="grey", **options):
    return rig.ask([{"id": id, "color": color} for id in ids], **options)


def ids_of(page):
    return [row["id"] for row in page["rows"]]


def withdraw(rig, *ids):
    for id in ids:
        rig.client.withdraw(id)
    rig.drain()


def test_an_empty_model_queues_its_untrained_answers(rig):
    rig = rig(SPEC)
    rig.ask({"id": "T1", "color": " Red", "stray": 1})
    (row,) = rig.client.review()["rows"]
    assert row.pop("served_at").endswith("Z")
    assert row.pop("cursor")
    assert row.pop("row") == {"color": " Red"}
    assert (row.pop("id"), row.pop("audit")) == ("T1", False)
    assert row == {"label": None, "probabilities": {}, "status": "untrained"}
    rig.learn({"id": "T1", "y": "A"})
    assert rig.client.review() == {"waiting": 0, "rows": [], "cursor": None}
    withdraw(rig, "T1")
    assert (rig.queue, rig.status["events"]) == (["T1"], 0)


@pytest.mark.parametrize("count", [2, 30])
def test_it_lists_unsure_answers_in_order_as_they_were_served(desk, count):
    rig, ids = desk(), [f"T{n}" for n in range(count, 0, -1)]
    ask(rig, "sure", color="red")
    replies = ask(rig, *ids)
    rows = rig.client.review()["rows"]
    for name in ("id", "label", "probabilities", "status"):
        assert [row[name] for row in rows] == [reply[name] for reply in replies]
    assert (rig.status["review_waiting"], rig.status["review_age_seconds"] < 30) == (count, True)
    sure = rig.client.get("sure")
    assert (sure["answer"]["status"], sure["label"], sure["waiting"]) == ("ok", None, False)


def test_audits_wait_too(desk):
    rig = desk(audit=0.5)
    audited = [reply["id"] for reply in ask(rig, *"abcdefghij", color="red") if "audit" in reply]
    assert 0 < len(audited) < 10
    rows = rig.client.review()["rows"]
    assert [(r["id"], r["status"], r["audit"]) for r in rows] == [(n, "ok", True) for n in audited]


@pytest.mark.parametrize("count", [1, 30])
def test_a_request_that_is_not_kept_records_nothing(desk, count):
    rig = desk(audit=1)
    before = transfer.copy_out(rig.store).parts
    rig.ask([{"id": n, "color": "grey", "stray": 1} for n in range(count)], _keep=0)
    assert transfer.copy_out(rig.store).parts == before
    assert (rig.queue, rig.status["unknown_fields"]) == ([], [])


def test_labels_forgets_and_later_answers_take_rows_out(desk):
    rig = desk()
    ask(rig, *"abcdef")
    rig.client.forget("b")
    rig.learn({"id": "a", "y": "A"}, {"id": "c", "color": "red", "y": "A"}, {"id": "f"})
    ask(rig, "d", color="red")
    ask(rig, "a", "e", color="pink")
    assert rig.queue == ["f", "e"]
    assert (rig.client.get("b"), rig.client.get("nobody")) == (None, None)
    assert (rig.client.get("a")["row"], rig.client.get("a")["label"]) == ({"color": "grey"}, "A")
    ask(rig, "b", color="pink")
    assert rig.queue == ["f", "e", "b"]


def test_a_deferred_label_keeps_its_row_out_unless_it_is_rejected(desk):
    rig = desk(classes=["A", "B"])
    rows = [{"id": id, "color": "grey"} for id in "ab"]
    rig.add("requests", _json=json.dumps(rows), entry=entry_at(-100))
    rig.learn({"id": "a", "y": "A"}, {"id": "b", "y": "no class"})
    rig.drain(rig.predictor)
    assert (rig.status["deferred"], rig.queue) == (2, [])
    until(lambda: not rig.trainer.step() and not rig.status["deferred"])
    assert rig.queue == ["b"]


def test_default_labels_and_eviction_take_rows_out(desk):
    rig = desk(max_ids=3, default_label="A", default_after="1h")
    ask(rig, *"abcde")
    assert rig.queue == [*"cde"]
    catalog.update(rig.store, rig.spec.but(default_after="1ms"))
    until(lambda: not rig.trainer.step() and rig.status["defaulted"] == 3)
    assert rig.queue == []


def test_a_cursor_outlives_its_row(desk):
    rig, ids, seen, cursor = desk(), [f"T{n}" for n in range(25)], [], None
    ask(rig, *ids)
    while cursor or not seen:
        page = rig.client.review(4, cursor=cursor)
        seen, cursor = seen + ids_of(page), page["cursor"]
        if len(seen) % 8:
            rig.learn({"id": seen[-1], "y": "A"})
    assert seen == ids


def test_bad_arguments_are_refused(desk, real_rig):
    client = desk().client
    for arguments in ({"limit": -1}, {"limit": 1001}, {"cursor": "x"}, {"cursor": "1-f"}):
        with pytest.raises(InputError, match=next(iter(arguments))):
            client.review(**arguments)
    plain = real_rig({"features": SPEC["features"]})
    with pytest.raises(SpecError, match="no id_field"):
        plain.client.review()
    assert plain.status["review_waiting"] is None


def test_reviewers_get_different_rows(desk):
    rig = desk()
    ask(rig, "a", "b b", *"cde")
    review = rig.client.review
    for _ in range(2):
        assert ids_of(review(2, reviewer="one")) == ["a", "b b"]
        assert ids_of(review(2, reviewer="one more")) == ["c", "d"]
    assert len(rig.queue) == 5
    review(0, reviewer="one")
    assert ids_of(review(9, reviewer="third")) == ["a", "b b", "e"]
    for member in rig.call("ZRANGE", "reserved", 0, -1):
        rig.call("ZINCRBY", "reserved", -60, member)
    assert len(review(9, reviewer="one")["rows"]) == 5


SCORES = ["served_scored", "served_correct", "served_accuracy", "label_delay_seconds"]
SCORES += ["audits_returned", "audit_return_share", "precision", "history_rows"]


def scores(rig):
    checks = CheckWindow(rig.spec, rig.stored.parameters).checks
    window, status = rig.call("GET", "served_window"), rig.status
    return [status[name] for name in SCORES], window, checks[checks["weight"] > 0].tobytes()


@pytest.mark.parametrize("same_batch", [True, False])
def test_a_withdrawal_takes_back_the_counts_the_check_and_the_score(desk, same_batch):
    rig = desk(audit=1, history="1d")
    ask(rig, *"abc", color="red")
    ask(rig, "d", color="red")
    rig.learn({"id": "a", "y": "A"})
    before = scores(rig)
    rig.send({"id": "b", "y": "A"}, {"id": "c", "y": "Typo"}, {"id": "b", "y": "B"})
    if not same_batch:
        rig.drain()
        assert all(now != then for now, then in zip(scores(rig), before, strict=True))
    withdraw(rig, *"bcc")
    assert scores(rig) == before
    rig.assert_holds([*KNOWN, KNOWN[0]])
    assert (rig.queue, rig.status["withdrawn"], rig.letters) == ([*"bcd"], 2, [])
    assert rig.client.get("b")["answer"]["audit"]

    rig.learn({"id": "c", "y": "A"})
    rig.assert_holds([*KNOWN, KNOWN[0], KNOWN[0]])
    assert (rig.status["served_correct"], rig.queue) == (2, [*"bd"])


def test_an_unknown_id_cannot_be_withdrawn(desk):
    withdraw(rig := desk(), "nobody")
    assert [(letter.kind, letter.op) for letter in rig.letters] == [("unknown_id", "withdraw")]


@pytest.mark.parametrize("seed", range(3))
def test_withdrawals_leave_the_counts_of_the_final_rows(real_rig, seed):
    rig, chance = real_rig(MIXED.but(id_field="id", history="1d")), random.Random(seed)
    rows = {str(n): row | {"id": str(n)} for n, row in enumerate(mixed_rows(8, seed))}
    rig.send(list(rows.values()))
    final = dict(rows)
    for id in chance.choices(list(rows), k=60):
        if chance.random() < 0.5:
            final[id] = rows[id] | {"y": chance.choice("ABC")}
            rig.client.label(id, final[id]["y"])
        else:
            final.pop(id, None)
            rig.client.withdraw(id)
        if chance.random() < 0.2:
            rig.drain()
    rig.drain()
    for _ in range(2):
        rig.assert_holds(final.values())
        assert set(rig.queue) == rows.keys() - final.keys()
        assert (rig.status["history_rows"], rig.letters) == (len(final), [])
        Rebuild(rig.store, rig.spec).run()


def test_it_stays_true_through_repairs_and_copies(desk, real_rig):
    rig = desk(history="1d")
    ask(rig, "a", "b")
    ask(rig, "c", "d")
    ask(rig, "sure", color="red")
    since = server_time_us(rig.store)
    rig.learn({"id": "a", "y": "A"}, {"id": "sure", "y": "A"})
    Undo(rig.store, Span(since, server_time_us(rig.store)), {}).run()
    page = rig.client.review()
    assert ids_of(page) == [*"abcd"]
    Rebuild(rig.store, rig.spec).run()
    assert (rig.status["review_waiting"], rig.client.review()) == (4, page)
    export, copy = transfer.copy_out(rig.store), real_rig()
    transfer.copy_in(copy.store, export, replace=False)
    assert (copy.status["review_waiting"], copy.client.review()) == (4, page)

    rig.client.forget("b")
    rig.learn({"id": "c", "y": "A"})
    ask(rig, "e", color="pink")
    transfer.copy_in(rig.store, export, replace=True)
    assert sorted(rig.queue) == [*"acde"]  # the export lacks the label of c
    Rename(rig.store, "A", "Z").run()
    assert rig.client.get("d")["answer"]["probabilities"].keys() == {"Z", "B"}


def test_a_reader_finishes_an_index_that_was_cut_short(desk):
    rig, ids = desk(), list(map(str, range(2300)))
    ask(rig, *ids)
    rig.call("UNLINK", "review")
    rig.call("HSET", "meta", "reindex_after", 0)
    page = rig.client.review(3)
    assert (page["waiting"], ids_of(page)) == (2300, ids[:3])


def test_rows_with_tags_wait_and_are_withdrawn(real_rig):
    rig = real_rig({"features": SPEC["features"], "id_field": "id", "multilabel": True, "audit": 1})
    known = [{"color": "red", "y": ["A", "B"]}, {"color": "blue", "y": []}] * 10
    rig.learn(known)
    (reply,) = ask(rig, "a", color="red")
    (row,) = rig.client.review()["rows"]
    assert (row["labels"], row["probabilities"]) == (reply["labels"], reply["probabilities"])
    before = scores(rig)
    for tags in (["A"], []):
        rig.learn({"id": "a", "y": tags})
        assert (rig.queue, rig.client.get("a")["label"]) == ([], tags)
        assert scores(rig)[2] != before[2]
        withdraw(rig, "a")
        assert (rig.queue, scores(rig)[0], scores(rig)[2]) == (["a"], before[0], before[2])
        rig.assert_holds(known)


@pytest.mark.faults
def test_it_works_on_a_cluster(start_redis, own_rig):
    rig = own_rig(start_cluster(start_redis)[0], SPEC | {"history": "1d"})
    ask(rig, *"abc")
    rig.learn({"id": "a", "y": "A"}, {"id": "b", "y": "B"})
    withdraw(rig, "a")
    Rebuild(rig.store, rig.spec).run()
    assert ids_of(rig.client.review(reviewer="one")) == ["a", "c"]
