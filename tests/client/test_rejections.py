"""`wait` and `--wait` say which of one producer's rows were rejected, under its least ACL."""

import asyncio
import json

import pytest

from support.data import COLOR, T
from support.rig import Rig, entry_at
from support.topologies import admin, producer_url
from tallybayes import AsyncClient, Timeout
from tallybayes.client import core
from tallybayes.store import commit
from tallybayes.store.database import REJECTIONS
from tallybayes.wire.entries import Payload

WITH_IDS = {**COLOR, "id_field": "id"}
NO_LABEL = {"color": "red"}


def test_wait_returns_the_rejected_rows_of_this_client_alone(rig):
    rig = rig(WITH_IDS)
    rig.client.learn(T[0])
    rig.send(NO_LABEL)
    rig.client.learn_many([T[1], NO_LABEL, NO_LABEL])
    rig.send([NO_LABEL] * 3)
    rig.client.forget("nobody")
    rig.drain()
    rejected = rig.client.wait()
    assert [row[:2] for row in rejected] == [(2, "label"), (3, "label"), (4, "unknown_id")]
    assert next(iter(rejected.reasons.items())) == ("y: the label is missing", 2)
    assert not rejected.incomplete
    assert rig.client.wait() == []
    rig.client.learn_many([T[0], NO_LABEL])
    rig.drain()
    assert [row.row for row in rig.client.wait()] == [1]
    rig.client.delete()
    assert not rig.call("EXISTS", REJECTIONS)


def test_under_the_producers_acl_with_deferred_labels(start_redis):
    server = start_redis()
    rig, url = Rig(server.url, "tickets", WITH_IDS), producer_url(server)
    rig.add("requests", _json=json.dumps([{"id": 1, "color": "red"}, {"id": 2, "color": {"a": 1}}]))

    async def main():
        async with AsyncClient(url, "tickets") as client:
            await client.learn_many([{"id": 1, "y": "A"}, {"id": 2, "y": "A"}])
            rig.drain()
            assert rig.status["deferred"] == 2
            with pytest.raises(Timeout):
                await client.wait(0.01)
            with rig.running():
                return await client.wait()

    assert [row[:2] for row in asyncio.run(main())] == [(1, "unknown_id")]
    assert admin(server).acl_log() == []


def test_an_entry_that_fails_whole_counts_each_of_its_rows(real_rig):
    rig = real_rig(COLOR)
    core.run_blocking(rig.client._publisher.send(Payload([b"_json", b"[{},{},{"], rows=3)))
    rig.drain()
    assert [row[:2] for row in rig.client.wait()] == [(n, "malformed") for n in range(3)]


def test_more_rejections_than_there_are_dead_letters_are_counted_exactly(real_rig):
    rig = real_rig(COLOR)
    rig.client.learn_many({"color": ["red"] * 12_000})
    rig.drain()
    rejected = rig.client.wait()
    assert (len(rejected), rejected.incomplete) == (12_000, False)


def test_the_trace_is_bounded_and_wait_says_when_that_hides_rows(real_rig, monkeypatch):
    for module in (core, commit):
        monkeypatch.setattr(module, "TRACE_RECORDS", 5)
    rig = real_rig(COLOR)
    rig.client.learn(NO_LABEL)
    rig.drain()
    rig.learn([NO_LABEL] * 50)
    rejected = rig.client.wait()
    assert (rejected, rejected.incomplete) == ([], True)
    assert rig.call("XLEN", REJECTIONS) == 5


def test_a_client_that_never_waits_remembers_only_so_much(real_rig, monkeypatch):
    monkeypatch.setattr(core, "_REMEMBERED_ENTRIES", 20)
    rig = real_rig(COLOR)
    for first, incomplete in (T[0], False), (NO_LABEL, True):
        for row in [first, *T * 10, NO_LABEL]:
            rig.client.learn(row)
        rig.drain()
        rejected = rig.client.wait()
        assert ([row.row for row in rejected], rejected.incomplete) == ([41], incomplete)


def test_what_other_producers_add_does_no_harm(real_rig):
    rig = real_rig(COLOR)
    rig.add("events", entry=entry_at(10**9), color="red")
    rig.add(REJECTIONS, entry=entry_at(10**9 - 1), junk="[1]")
    rig.add(REJECTIONS, entry=entry_at(10**9 + 5000), junk='[["x", 0, "", ""]]')
    rig.client.learn(NO_LABEL)
    rig.drain()
    assert len(rig.client.wait()) == 1
    rig.add(REJECTIONS, entry=f"{2**64 - 1}-{2**64 - 1}", junk="")
    rig.learn(NO_LABEL, T[0])
    assert (rig.status["events"], rig.status["rejected"]) == (1, 3)


def test_the_commands_say_how_many_and_why(start_redis, cli, tmp_path):
    server = start_redis()
    rig, flags = Rig(server.url, "tickets", WITH_IDS), ("--wait", "--redis", producer_url(server))
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"id":1,"color":"red","y":"A"}\n{"id":2,"y":"A"}\n{"color":"red"}\n{\n')
    with rig.running():
        done = cli("publish", "tickets", rows, "--json", *flags)
        assert done.error == "error: 3 of 4 rows were rejected"
        assert ("1: y: the label is missing" in done.err, "'2'" in done.err) == (True, True)
        assert json.loads(done.out) == {"model": "tickets", "sent": 3, "rejected": 3}
        for command in ("label", "tickets", 7, "A"), ("forget", "tickets", 7):
            error = cli(*command, *flags).error
            assert ("1 row was rejected: id:" in error, "'7'" in error) == (True, True)
        assert cli("label", "tickets", 1, "B", *flags).code == 0
        assert cli("forget", "tickets", 1, *flags).code == 0
    assert admin(server).acl_log() == []
