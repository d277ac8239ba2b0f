"""Requests: cut to fit the limits, with their context, and removed when their caller gives up."""

import asyncio
import json

import pytest

from support.clients import using
from support.data import COLOR, T
from support.mishaps import take_and_die
from support.rig import Rig
from support.topologies import admin, producer_url
from tallybayes import Client, InputError, Timeout, limits
from tallybayes.errors import BacklogFull

WITH_IDS = {**COLOR, "id_field": "id"}


@pytest.mark.faults
def test_many_rows_of_many_classes_are_all_answered(start_redis, cli, tmp_path):
    server = start_redis()
    rig, url = Rig(server.url, "tickets", {**COLOR, "max_classes": 1100}), producer_url(server)
    rig.learn([{"color": f"c{n}", "y": f"k{n}"} for n in range(1100)])
    rows, labels = ([f"{letter}{n % 1100}" for n in range(5000)] for letter in "ck")
    assert len(rows) * 1100 > limits.REPLY_PROBABILITIES
    (tmp_path / "rows.csv").write_text("\n".join(["color", *rows]))

    async def concurrently(client):
        return await asyncio.gather(*(client.predict({"color": c}, top=1) for c in rows))

    with rig.running(), Client(url, "tickets", timeout=120) as client:
        assert client.predict_many({"color": rows}).labels == labels
        assert [a.label for a in using(url, "tickets", concurrently, timeout=120)] == labels
        flags = "--json", "--top", 1, "--timeout", 120, "--redis", url
        done = cli("predict", "tickets", "--file", tmp_path / "rows.csv", *flags)
    assert (done.code, done.err, len(done.out.splitlines())) == (0, "", 5000)
    assert admin(server).acl_log() == []


@pytest.mark.faults
@pytest.mark.parametrize("as_columns", [True, False])
def test_all_are_answered_after_max_classes_was_lowered(real_rig, as_columns):
    rig = real_rig({**COLOR, "max_classes": 1100})
    rig.learn([{"color": f"c{n}", "y": f"k{n}"} for n in range(1100)])
    rig.client.update(rig.stored.spec.but(max_classes=10))
    colors, labels = ([f"{letter}{n % 1100}" for n in range(5100)] for letter in "ck")
    rows = {"color": colors} if as_columns else [[color] for color in colors]
    with rig.running(rig.predictor) as client:
        assert client.predict_many(rows, top=1, timeout=120).labels == labels


def test_short_rows_of_a_wide_spec_are_within_the_limit_on_values(real_rig):
    rig = real_rig({"features": {f"f{n}": "categorical" for n in range(500)}})
    with rig.running(rig.predictor) as client:
        answers = client.predict_many({"f0": ["a"] * 4100}, timeout=60)
    assert {answer.status for answer in answers} == {"untrained"}


def test_a_repeated_text_is_within_the_limit_on_tokens(real_rig):
    rig = real_rig({"features": {"t": {"kind": "text", "model": "multinomial", "ngrams": 5}}})
    rig.client.learn_many({"t": ["a " * 1000] * 700, "y": ["A"] * 700})
    rig.drain()
    assert (rig.status["events"], rig.letters) == (700, [])


def test_the_context_comes_back(real_rig):
    rig = real_rig(COLOR)
    rig.learn(*T)

    async def concurrently(client):
        return await asyncio.gather(*(client.predict(["red"], context=c) for c in ["a", "", None]))

    with rig.running() as client:
        assert client.predict(["red"], context="é" * 512).context == "é" * 512
        assert client.predict({"color": {"bad": 1}}, context="c").context == "c"
        for table in ([["red"], ["blue"]], {"color": ["red", "blue"]}):
            for explain in (False, True):
                answers = client.predict_many(table, context="c", explain=explain)
                assert [(a.context, a.ignored) for a in answers] == [("c", [])] * 2
        before = rig.call("XLEN", "requests")
        assert [a.context for a in using(rig.url, rig.model, concurrently)] == ["a", "", None]
        assert rig.call("XLEN", "requests") == before + 1
    for context in ("é" * 513, 7, "\ud800"):
        with pytest.raises(InputError, match="at most 1,024 bytes"):
            rig.client.predict(["red"], context=context)


def test_the_context_of_any_redis_client(real_rig):
    rig = real_rig(COLOR)
    rig.add("requests", color="red", _context="order 7")
    rig.drain(rig.predictor)
    reply = json.loads(rig.call("XRANGE", "predictions", "-", "+")[0][1][-1])
    assert (reply["context"], reply["ignored"].count("_context")) == ("order 7", 0)
    assert json.loads(rig.ask_raw(_json="{", _context="c", _top="x"))["context"] == "c"
    assert "1,024 bytes" in rig.ask(["red"], _context="x" * 1025)["error"]
    assert "context" not in rig.ask(["red"])
    feature = real_rig({"features": {"_context": "categorical"}})
    assert "context" not in json.loads(feature.ask_raw(_context="red"))


@pytest.mark.parametrize(
    ("spec", "row", "keep", "left"),
    [
        (COLOR, {"id": 1, "color": "red"}, True, 0),
        (WITH_IDS, {"color": "red"}, True, 0),
        (WITH_IDS, ["red"], True, 0),
        (WITH_IDS, {"id": 1, "color": "red"}, False, 0),
        (WITH_IDS, {" ID": 1, "color": "red"}, True, 1),
    ],
)
def test_a_request_that_times_out_stays_only_for_its_ids(rig, spec, row, keep, left):
    rig = rig(spec)
    with pytest.raises(Timeout):
        rig.client.predict(row, timeout=0.01, keep=keep)
    assert rig.call("XLEN", "requests") == left
    with pytest.raises(Timeout):
        rig.client.predict_many([row] * 12_000, timeout=0.01, keep=keep)
    assert (rig.call("XLEN", "requests") > 2) if left else (rig.call("XLEN", "requests") == 0)


def test_a_request_that_a_predictor_holds_is_left_to_it(real_rig):
    rig = real_rig(COLOR)

    async def use(client):
        call = asyncio.create_task(client.predict(["red"]))
        while not take_and_die(rig, "requests", "predictors"):
            await asyncio.sleep(0.005)
        call.cancel()

    using(rig.url, rig.model, use, timeout=60)
    assert rig.call("XLEN", "requests") == 1


def test_cancelled_callers_remove_their_requests(real_rig):
    rig = real_rig(WITH_IDS)

    async def use(client):
        calls = [client.predict(["red"]), client.predict_many([["red"]] * 12_000)]
        tasks = list(map(asyncio.create_task, [*calls, client.predict_many([{"id": 1}])]))
        while rig.call("XLEN", "requests") < 5:
            await asyncio.sleep(0.005)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    using(rig.url, rig.model, use, timeout=60)
    assert rig.call("XLEN", "requests") == 1


def test_requests_that_must_stay_are_bounded(real_rig):
    rig = real_rig(WITH_IDS)
    with Client(rig.url, rig.model, max_backlog=10, timeout=0.01) as client:
        for first in (0, 5):
            with pytest.raises(Timeout, match="no predictor is running"):
                client.predict_many([{"id": first + n, "color": "red"} for n in range(5)])
        with pytest.raises(BacklogFull, match="about 10 rows wait"):
            client.predict({"id": "one too many"})
        assert rig.call("XLEN", "requests") == 2
        rig.drain(rig.predictor)
        with rig.running():
            assert len(client.predict_many([["red"]] * 50, timeout=30)) == 50
            client.label(9, "A")
            client.wait()
    rig.assert_holds([{"color": "red", "y": "A"}])


def test_a_producer_that_may_not_delete_still_times_out_and_is_bounded(start_redis):
    server = start_redis()
    rig = Rig(server.url, "tickets", COLOR)
    with Client(producer_url(server), "tickets", max_backlog=1, timeout=0.01) as client:
        with pytest.raises(Timeout, match="no predictor is running"):
            client.predict(["red"])
        with pytest.raises(BacklogFull):
            client.predict(["red"])
    assert (rig.call("XLEN", "requests"), admin(server).acl_log()) == (1, [])
