"""Stores and exports of older formats open whole, whatever interrupts their migration."""

import base64
import itertools
import json
from contextlib import suppress
from pathlib import Path

import pytest

from support.data import COLOR, T
from support.mishaps import failing_over_in_a_scan, intercepted
from support.rig import as_spec, assert_same_counters, clean_run, until
from support.simulation import Crash, Simulation
from support.topologies import admin, start_cluster
from tallybayes import Model, TallybayesError
from tallybayes.snapshot import export
from tallybayes.store import catalog, streams, transfer
from tallybayes.store.catalog import migrate, migrating
from tallybayes.store.database import Database, Store

FIXTURES = Path(__file__).parents[1] / "fixtures"
LATEST = FIXTURES / "v2/plain"
WORKER = """
    worker on >PASSWORD resetchannels ~tallybayes:{tickets}:*
    +@stream +@hash +@sortedset +append +getrange +set +rpush +expire +exists +type +unlink
    +eval +evalsha +time +info +memory|usage
"""  # as the manual of format 2 gives it


@pytest.fixture(params=sorted(FIXTURES.glob("v*/*/")), ids=lambda path: "-".join(path.parts[-2:]))
def folder(request):
    """Written once by `fixtures/make.py`, and never changed after."""
    return request.param


def expected_of(folder):
    return json.loads((folder / "expected.json").read_text())


def restore(rig, folder):
    for line in (folder / "store.jsonl").read_text().splitlines():
        words = [
            base64.b64decode(w["base64"]) if isinstance(w, dict) else w for w in json.loads(line)
        ]
        rig.store.link.call(
            *(rig.store.key(w[4:]) if str(w).startswith("KEY:") else w for w in words)
        )
    return expected_of(folder)


def check_answers(rig, expected):
    assert {key: rig.status[key] for key in expected["status"]} == expected["status"]
    for question, answer in zip(expected["questions"], expected["answers"], strict=True):
        assert rig.ask(question)["probabilities"] == pytest.approx(answer, abs=1e-9)


def check_queue_was_learned(rig, expected):
    assert_same_counters(rig.stored, clean_run(rig.stored.spec, expected["rows_after_queue"]))
    assert not rig.call("EXISTS", "counts")


def learn_queue(rig):
    rig.drain()
    until(lambda: not rig.trainer.step() and not rig.status["deferred"])


def test_an_old_export_opens(real_rig, folder):
    expected, rig = expected_of(folder), real_rig()
    answers = Model.load(folder / "export.json").predict_proba_many(expected["questions"])
    assert answers == [pytest.approx(answer, abs=1e-9) for answer in expected["answers"]]
    transfer.copy_in(rig.store, export.read(folder / "export.json"), replace=False)
    check_answers(rig, expected)


def test_old_ids_join_the_review_queue_if_their_status_was_kept(real_rig, folder):
    restore(rig := real_rig(), folder)
    rig.call("UNLINK", "deferred_ids")  # or its one open id would have a label on the way
    migrate(rig.store)
    expected = ["40"] if folder.parent.name == "v2" else []
    assert (rig.status["review_waiting"], rig.queue) == (len(expected), expected)
    assert (rig.client.get("40")["row"] is None) == (not rig.stored.spec.history)


def test_an_old_store_opens_and_goes_on(real_rig, folder):
    rig = real_rig(reclaim_after=0.001)
    check_answers(rig, expected := restore(rig, folder))
    assert streams.replay(rig.store) == (1, 0)
    learn_queue(rig)
    check_queue_was_learned(rig, expected)
    assert (rig.status["dead"], rig.status["served_scored"]) == (1, 2)


def test_status_says_that_an_old_store_is_to_be_migrated(real_rig, cli):
    rig = real_rig()
    restore(rig, LATEST)
    assert (rig.status["needs_migration"], rig.status["cells"]) == (True, None)
    assert "is to be migrated" in cli("status", rig.store.model, "--redis", rig.url).out
    migrate(rig.store)
    assert not rig.status["needs_migration"]
    assert rig.status["cells"] == rig.stored.state.counters


def test_every_old_id_subtracts_exactly(real_rig, folder):
    rig = real_rig(reclaim_after=0.001)
    rows = restore(rig, folder)["rows_after_queue"]
    rig.drain(rig.predictor)
    rig.add("events", _op="forget", _json=json.dumps([{"id": row["id"]} for row in rows]))
    learn_queue(rig)
    assert (rig.stored.state.counters, rig.stored.events) == (0, 0)


def test_a_command_migrates_and_every_setting_is_then_stored(real_rig):
    rig = real_rig()
    expected = restore(rig, FIXTURES / "v1/plain")
    spec = migrate(rig.store).spec
    assert json.loads(rig.call("HGET", "meta", "spec")) == spec.stored()
    assert (spec.weights, spec.features["multinomial"].strip_markup) == ("equal", False)
    assert catalog.update(rig.store, spec.but(min_confidence=0.1))
    check_answers(rig, expected)


def test_a_migration_may_be_killed_at_any_point(real_rig):
    rig = real_rig()
    expected, old = restore(rig, LATEST), rig.call("HLEN", "counts")

    def dying_after(trips):
        def exchange(send, commands):
            replies = send(commands)
            if next(count) == trips:
                raise Crash
            return replies

        count = itertools.count()
        return Store(Database(rig.url, transport=intercepted(exchange)), rig.model)

    for trips in itertools.count():
        with suppress(Crash):
            list(migrating(dying_after(trips), segment_bytes=8000))
        if rig.call("HGET", "meta", "format") == b"3":
            break
        assert rig.call("HLEN", "counts") == old
    assert trips > rig.call("ZCARD", "segments") > 3
    check_answers(rig, expected)


@pytest.mark.parametrize("seed", range(2))
def test_workers_migrate_together_under_faults(real_rig, seed):
    rig = real_rig()
    expected = restore(rig, LATEST)
    Simulation(rig, seed).finish()
    check_queue_was_learned(rig, expected)


def test_what_an_old_trainer_commits_meanwhile_is_migrated_too(real_rig):
    rig = real_rig()
    restore(rig, LATEST)
    steps = migrating(rig.store, segment_bytes=8000)
    until(lambda: next(steps) or rig.call("EXISTS", "segments"))
    rig.call("HSET", "counts", '["categorical","late","c0"]', 7)
    rig.call("HSET", "meta", "head", "another")
    list(steps)
    assert rig.stored.features["categorical"].counts.of_value("late", ["c0"]) == [7]


def test_a_failover_loses_no_counter(real_rig):
    rig = real_rig(reclaim_after=0.001)
    expected = restore(rig, LATEST)
    migrate(Store(Database(rig.url, transport=failing_over_in_a_scan()), rig.model))
    rig.drain(rig.predictor)
    learn_queue(rig)
    check_queue_was_learned(rig, expected)


def test_without_room_it_says_how_much_and_changes_nothing(start_redis, own_rig):
    server = start_redis()
    rig, client = own_rig(server.url), admin(server)

    def contents():  # the dump of a large hash or set is in no fixed order
        readers = {b"hash": client.hgetall, b"set": client.smembers}
        return {key: readers.get(client.type(key), client.dump)(key) for key in client.scan_iter()}

    expected, before = restore(rig, LATEST), contents()
    client.config_set("maxmemory", client.info()["used_memory"] - 100_000)
    with pytest.raises(
        TallybayesError, match=r"needs 0\.\d+ MB of free memory.*nothing was changed"
    ):
        migrate(rig.store)
    assert contents() == before
    client.config_set("maxmemory", 0)
    check_answers(rig, expected)


def test_the_old_worker_acl_is_enough_to_migrate_and_to_fold(start_redis, own_rig):
    server = start_redis()
    rig = own_rig(server.url)
    expected = restore(rig, LATEST)
    admin(server).execute_command("ACL", "SETUSER", *WORKER.split())
    url = server.url.replace("//", "//worker:PASSWORD@")
    limited = own_rig(url, tuning={"erase_after_s": 0, "log_grace_s": 0}, reclaim_after=0.001)
    limited.drain(limited.predictor)
    learn_queue(limited)
    until(lambda: not limited.trainer.step() and not rig.call("XLEN", "changes"))
    check_queue_was_learned(rig, expected)


@pytest.mark.faults
def test_it_works_on_a_cluster(start_redis, own_rig):
    tuning = {"erase_after_s": 0, "log_grace_s": 0}
    rig = own_rig(start_cluster(start_redis)[0], tuning=tuning, reclaim_after=0.001)
    expected = restore(rig, LATEST)
    rig.drain(rig.predictor)
    learn_queue(rig)
    until(lambda: not rig.trainer.step() and not rig.call("XLEN", "changes"))
    check_queue_was_learned(rig, expected)


@pytest.mark.faults
@pytest.mark.parametrize("release", ["first_release", "second_release"])
def test_a_new_worker_waits_for_the_last_old_one(request, release, real_rig, spawn, tmp_path):
    rig, variables = real_rig(), request.getfixturevalue(release).variables
    (tmp_path / "spec.toml").write_text(as_spec(COLOR).to_toml())
    serve = "serve", rig.model, "--spec", "spec.toml", "--redis", rig.url
    old = spawn(*serve, **variables).await_log("is ready", 2)
    new = spawn(*serve).await_log("once no worker of an older release runs on it")
    rig.client.learn_many(T)
    rig.client.wait()
    assert (rig.call("HGET", "meta", "format"), rig.status["trainers"]) == (b"1", 1)
    assert old.end() == 0
    rig.client.learn_many(T)
    rig.client.wait()
    assert (rig.client.predict(["red"], timeout=30).events, new.poll()) == (8, None)
    assert (rig.call("HGET", "meta", "format"), new.end()) == (b"3", 0)
    assert spawn(*serve, **variables).wait(30) != 0
