"""`Client`, against running workers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from support.data import COLOR, MIXED, PLAY, QUESTION, WEATHER, T, mixed_rows
from support.mishaps import intercepted
from support.rig import until
from tallybayes import (
    AsyncClient,
    Client,
    InputError,
    Model,
    NoSuchModel,
    PublishError,
    SetupError,
    Spec,
    SpecError,
    Timeout,
    Unavailable,
)
from tallybayes.client.core import Bulk, Channel, Publisher, run_blocking
from tallybayes.store.connection import Transport
from tallybayes.store.database import Database, Store
from tallybayes_worker.runtime.local_redis import free_port

ROWS = mixed_rows(300)
FRAME = pd.DataFrame(ROWS)


def test_learn_wait_predict(rig):
    with rig(PLAY).running() as client:
        for *features, label in WEATHER[:7]:
            client.learn(dict(zip(PLAY.features, features, strict=True)), label)
        client.learn(WEATHER[7][:4], WEATHER[7][4])
        assert client.learn_many(WEATHER[8:]) == 6
        client.wait()
        answer = client.predict(QUESTION)
        assert (answer.status, answer.label, answer.events) == ("ok", "No", 14)
        assert answer.probabilities["No"] == pytest.approx(0.7088, abs=1e-6)
        assert (
            client.predict(QUESTION, explain=True).explanation["features"].keys()
            == PLAY.features.keys()
        )
        assert client.predict({"humidity": "damp"}).error == "humidity: 'damp' is not a number"
        assert (client.learn_many([]), list(client.predict_many([]))) == (0, [])


@pytest.mark.parametrize(
    "table",
    [ROWS, FRAME, FRAME.convert_dtypes(), FRAME.to_dict("list"), FRAME.to_dict("records")],
    ids=["rows", "frame", "nullable", "columns", "records"],
)
def test_tables_go_both_ways(real_rig, table):
    rig, model = real_rig(MIXED), Model(MIXED)
    model.learn_many(ROWS)
    with rig.running() as client:
        client.learn_many(table)
        client.wait()
        answers = client.predict_many(table)
    rig.assert_holds(ROWS)
    assert answers.labels == [answer.label for answer in answers] == model.predict_many(ROWS)
    assert answers[-1].probabilities == pytest.approx(model.predict_proba_one(ROWS[-1]))


def test_a_large_table_is_cut_into_entries_and_keeps_its_order(real_rig):
    rig = real_rig({"features": {"note": "text"}})
    table = {"note": [f"w{n:09} " * 20 + "AB"[n % 2] for n in range(5000)], "y": ["A", "B"] * 2500}
    with rig.running() as client:
        client.learn_many(table)
        client.wait()
        assert client.predict_many(table).labels == table["y"]
    assert rig.call("XLEN", "events") == 5  # 1.1 MB of text


def test_timeouts_say_what_to_check(rig):
    rig = rig()
    with pytest.raises(Timeout, match="there is no model"):
        rig.client.predict(["red"], timeout=0.02)
    assert not rig.call("EXISTS", "requests")
    rig.create(COLOR)
    with pytest.raises(Timeout, match=f"no predictor is running for model {rig.model}"):
        rig.client.predict(["red"], timeout=0.02)
    rig.client.learn(["red"], "A")
    with pytest.raises(Timeout, match=f"no trainer is running for model {rig.model}"):
        rig.client.wait(0.02)


def bulk_for(rig, transport=Transport, **options):
    store = Store(Database(rig.url, transport=transport), rig.model)
    return Bulk(Publisher(Channel(store), max_backlog=100), **options)


@pytest.mark.parametrize("spec", [COLOR, {**COLOR, "adaptive": True}, None])
def test_bulk_sending_holds_back_under_a_backlog(real_rig, spec):
    rig = real_rig(spec)
    with pytest.raises(PublishError, match="no trainer is running") as stopped:
        run_blocking(bulk_for(rig, stall_s=0.05).send(T * 100))
    assert (stopped.value.sent, stopped.value.in_doubt) == (100, 0)
    rig.create(spec or COLOR)
    with rig.running(), Client(rig.url, rig.model, max_backlog=100) as client:
        client.learn_many(T * 75)
        client.wait()
    assert rig.status["classes"] == {"A": 300, "B": 100}


@pytest.mark.parametrize(("arrives", "sent", "in_doubt"), [(True, 200, 0), (False, 100, 100)])
def test_a_send_cut_short_says_which_rows_arrived(real_rig, arrives, sent, in_doubt):
    rig, added = real_rig(COLOR), []

    def exchange(send, commands):
        added.extend(command for command in commands if command[0] == "XADD")
        if commands[0][0] == "XADD" and len(added) == 2:
            if arrives:
                send(commands)
            raise Unavailable("the reply was lost", in_doubt=True)
        return send(commands)

    with rig.running(rig.trainer):
        with pytest.raises(PublishError) as stopped:
            run_blocking(bulk_for(rig, intercepted(exchange)).send(T * 100))
        assert (stopped.value.sent, stopped.value.in_doubt, len(added)) == (sent, in_doubt, 2)
        until(lambda: rig.status["events"] == sent)


def test_a_lost_reply_stays_in_doubt_if_the_entry_may_not_be_looked_for(real_rig):
    def exchange(send, commands):
        if commands[0][0] == "XADD":
            raise Unavailable("the reply was lost", in_doubt=True)
        if commands[0][0] == "XRANGE":
            raise SetupError("NOPERM")
        return send(commands)

    with pytest.raises(PublishError, match="reply was lost") as stopped:
        run_blocking(bulk_for(real_rig(COLOR), intercepted(exchange)).send(T))
    assert (stopped.value.sent, stopped.value.in_doubt) == (0, 4)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_backlog", value) for value in (0, -1, 0.5, None, "10")),
        *(("timeout", value) for value in (-1, float("nan"), None, "5")),
    ],
)
def test_a_senseless_option_is_refused(kind, name, value):
    with pytest.raises(InputError, match=f"{name} must be a number"):
        kind("redis://127.0.0.1", "m", **{name: value})


def test_a_senseless_argument_is_refused(real_rig):
    rig = real_rig(COLOR)
    for table in ("rows.csv", "", None, 3):
        for send in (rig.client.learn_many, rig.client.predict_many):
            with pytest.raises(InputError, match="is no table"):
                send(table)
    with pytest.raises(InputError, match="timeout must be a number"):
        rig.client.predict(["red"], timeout=float("nan"))
    with pytest.raises(InputError, match="timeout must be a number"):
        rig.client.wait("1")
    with pytest.raises(SpecError, match="is no spec"):
        rig.client.create("spec.toml")
    assert rig.call("XLEN", "events") + rig.call("XLEN", "requests") == 0


def test_a_model_is_managed_from_code(rig):
    rig, spec = rig(), {"label": "y", **COLOR}
    client = Client(rig.url, "another").for_model(rig.model)
    assert (client.create(spec), client.create(Spec.of(spec))) == (True, False)
    with pytest.raises(SpecError, match=r"alpha: 1\.0 -> 2\.0"):
        client.create(spec | {"alpha": 2})
    assert client.update(spec | {"alpha": 2}) == ["alpha: 1.0 -> 2.0"]
    client.learn_many(T)
    rig.drain()
    assert (client.status()["events"], client.status().keys()) == (4, rig.status.keys())
    client.delete()
    for call in (client.status, client.delete, lambda: client.label(1, "A")):
        with pytest.raises(NoSuchModel):
            call()


def test_a_model_that_is_made_again_may_name_its_id_otherwise(real_rig):
    rig = real_rig()
    for name in ("id", "ticket"):
        rig.client.create({"label": "y", **COLOR, "id_field": name})
        rig.client.forget(7)
        assert name.encode() in rig.call("XRANGE", "events", "-", "+")[0][1][-1]
        rig.client.delete()


@pytest.mark.parametrize(
    "later",
    [{"novelty": 3}, {"smoothing": "novel"}, {"features": {"color": {"kind": "novel", "x": 1}}}],
)
def test_what_a_later_release_stored_does_not_stop_a_client(real_rig, later):
    rig = real_rig({**COLOR, "id_field": "id"})
    rig.call("HSET", "meta", "format", 99, "spec", json.dumps(rig.spec.stored() | later))
    assert rig.client.learn_many(T) == 4
    rig.client.label(1, "A")
    assert rig.call("XLEN", "events") == 2


def test_a_write_whose_reply_is_lost_is_not_sent_again(real_rig):
    rig = real_rig(COLOR)
    link = Store.open(f"{rig.url}?socket_timeout=0.2&retry_on_timeout=true", rig.model).link
    with pytest.raises(Unavailable) as lost:
        link.pipeline([("CLIENT", "REPLY", "OFF"), ("XADD", rig.store.key("events"), "*", "a", 1)])
    assert (lost.value.in_doubt, rig.call("XLEN", "events")) == (True, 1)


def test_a_row_that_cannot_be_sent(real_rig):
    with pytest.raises(InputError, match="a complex is no value"):
        real_rig(COLOR).client.learn({"color": 1j}, "A")


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "http://:hunter2@host",
        "redis://:hunter2@host:port",
        "redis://:hunter2/x@host",
        "redis://:hunter2@host?nope=1",
    ],
)
def test_a_malformed_url_fails_at_once_without_its_password(url):
    with pytest.raises(SetupError, match="malformed") as refused:
        Client(url, "m")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("name", ["", "a}b", "a b", "-a", "x" * 65])
def test_model_names_have_a_form(name):
    with pytest.raises(SetupError, match="is no model name"):
        Client("redis://127.0.0.1", name)


def test_no_server_is_no_doubt():
    with pytest.raises(Unavailable) as failed:
        Client(f"redis://127.0.0.1:{free_port()}", "m").learn(["red"], "A")
    assert not failed.value.in_doubt


def test_threads_share_a_client(real_rig):
    with real_rig({**COLOR, "id_field": "id"}).running() as client, ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda n: client.predict({"id": n, "color": "red"}), range(400))
        assert [answer.id for answer in answers] == [str(n) for n in range(400)]
