"""The routes, through a real server, a real Redis and running workers."""

import gc
import gzip
import json
import posixpath
import re
import socket
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from jsonschema import Draft202012Validator

from support.data import COLOR, T
from support.rig import until
from tallybayes.client import core
from tallybayes.store import catalog, commit
from tallybayes_worker.http import server
from tallybayes_worker.http.bodies import MAX_BODY
from tallybayes_worker.runtime.local_redis import free_port

SPEC = {"label": "y", **COLOR, "id_field": "id"}
ROUTES_OF_A_MODEL = [
    ("POST", "/predict", {"color": "red"}),
    ("POST", "/predict", [{"color": "red"}]),
    ("POST", "/events", T[0]),
    ("PUT", "/ids/1", {"label": "A"}),
    ("DELETE", "/ids/1", None),
    ("GET", "", None),
    ("DELETE", "", None),
]


def test_a_models_life(call, real_rig):
    rig = real_rig()
    m = rig.model
    created = call("PUT", m, SPEC)
    assert (created.status, created.json["created"]) == (201, True)
    assert call("PUT", m, SPEC).status == call("PUT", m, created.json["spec"]).status == 200
    clash = call("PUT", m, SPEC | {"alpha": 2})
    assert (clash.status, clash.json["differences"]) == (409, ["alpha: 1.0 -> 2.0"])

    assert call("POST", f"{m}/events", T[0]) == (202, {"sent": 1})
    with rig.running():
        assert call("POST", f"{m}/events?wait=1", T[1:]) == (200, {"sent": 3, "rejected": []})
        assert call("POST", f"{m}/predict", {"id": 7, "color": "red"}).json["label"] == "A"
        assert call("POST", f"{m}/predict?keep=0", {"id": 8, "color": "red"}).status == 200
        assert call("GET", m).json["served"] == 1
        assert call("PUT", f"{m}/ids/7?wait=1", {"label": "B"}).json["rejected"] == []
        assert call("GET", m).json["classes"] == {"A": 3, "B": 2}
        assert call("PUT", f"{m}/ids/7", {"label": "A"}) == (202, {"sent": 1})
        assert call("DELETE", f"{m}/ids/7?wait=1").status == 200
    assert call("GET", m).json.keys() == rig.status.keys()
    assert [s["events"] for s in call("GET", "/v1/models").json if s["model"] == m] == [4]
    assert call("DELETE", f"{m}?confirm={m}") == (200, {"model": m, "deleted": True})
    assert call("POST", f"{m}/predict", T[0]).status == 404


@pytest.mark.parametrize(
    "payload",
    [
        {"color": "red", "size": 1},
        ["blue"],
        [{"color": "red"}, {"color": {"bad": 1}}, ["blue"]],
        {"_columns": {"color": ["red", None]}},
        [],
    ],
)
def test_an_answer_is_the_reply_of_the_wire_format(call, real_rig, payload):
    rig = real_rig(SPEC)
    rig.learn(*T)
    expected = [rig.ask(payload), rig.ask(payload, _explain=1), rig.ask(payload, _top=1)]
    with rig.running():
        for query, reply in zip(["", "?explain=1", "?top=1"], expected, strict=True):
            assert call("POST", f"{rig.model}/predict{query}", payload) == (200, reply)


def test_concurrent_requests_get_their_own_answers(call, real_rig):
    rig = real_rig(SPEC)

    def ask(n):
        return call("POST", f"{rig.model}/predict", {"id": n, "color": "red" if n % 50 else [[]]})

    with rig.running(), ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(ask, range(200)))
    assert [reply.json["id"] for reply in replies] == [str(n) for n in range(200)]
    assert [reply.status for reply in replies] == [200 if n % 50 else 422 for n in range(200)]


def test_waiting_lists_the_rejected_rows_of_that_request_alone(call, real_rig):
    rig = real_rig({"features": {"note": "text"}, "id_field": "id"})
    rows = [{"note": f"a text of some length, {n:0400}", "y": "AB"[n % 2]} for n in range(3000)]
    bad = [0, *range(1500, 1750), 2999]
    for row in bad:
        rows[row]["y"] = None
    rig.send({"note": "another producer's row, with no label"})
    with rig.running():
        report = call("POST", f"{rig.model}/events?wait=1", rows).json
        unknown = call("PUT", f"{rig.model}/ids/nobody?wait=true", {"label": "A"}).json
    assert (report["sent"], [each["row"] for each in report["rejected"]]) == (3000, bad)
    assert {each["kind"] for each in report["rejected"]} == {"label"}
    assert [(each["row"], each["kind"]) for each in unknown["rejected"]] == [(0, "unknown_id")]
    assert (rig.status["events"], rig.call("XLEN", "events") > 4) == (3000 - len(bad), True)


def test_more_rejections_than_redis_keeps_are_not_passed_off_as_all(call, real_rig, monkeypatch):
    for module in (core, commit):
        monkeypatch.setattr(module, "TRACE_RECORDS", 5)
    rig = real_rig(COLOR)
    with rig.running(rig.trainer):
        report = call("POST", f"{rig.model}/events?wait=1", [{"color": "red"}] * 60).json
    assert (len(report["rejected"]), report["incomplete"]) == (50, True)


def test_an_id_may_hold_any_character(call, real_rig):
    rig, ids = real_rig(SPEC), ["a/b", "/", "a%2Fb", "a?b#c", "a+b c", "é\n👍", "..", "a/predict"]
    rig.learn(*({"id": id, **T[0]} for id in ids))
    with rig.running(rig.trainer):
        for id in ids:
            path = f"{rig.model}/ids/{quote(id, safe='')}?wait=1"
            assert call("PUT", path, {"label": "B"}).json["rejected"] == []
        assert rig.status["classes"] == {"B": len(ids)}
        for id in ids:
            path = f"{rig.model}/ids?wait=1&id={quote(id, safe='')}"
            assert call("PUT", path, {"label": "C"}).json["rejected"] == []
            assert rig.status["classes"]["C"] == 1
            assert call("DELETE", path).json["rejected"] == []
    assert rig.status["events"] == 0


@pytest.mark.parametrize("id", [".", "..", "x/../..", "../../{other}", "../../.."])
def test_no_id_deletes_a_model_once_a_client_has_resolved_its_dots(call, real_rig, id):
    rig, other = real_rig(SPEC), real_rig(SPEC)
    path = posixpath.normpath(f"/v1/models/{rig.model}/ids/{id.format(other=other.model)}")
    for resolved in (path, f"{path}/"):  # clients differ in this
        assert call("DELETE", resolved).status >= 400
    assert call("GET", rig.model).status == call("GET", other.model).status == 200


def test_a_body_is_read_though_the_client_offers_http_2(call, real_rig):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2_Settings": "AAEAAEAA",
    }
    assert call("POST", f"{real_rig(SPEC).model}/events", T, **offer) == (202, {"sent": 4})


@pytest.mark.parametrize("framing", ["Content-Length: {size}", "Transfer-Encoding: chunked"])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_requests_that_offer_http_2_may_follow_one_another(call, real_rig, framing, piece):
    body = json.dumps(T)
    content = f"{len(body):x}\r\n{body}\r\n0\r\n\r\n" if "chunked" in framing else body
    head = (
        f"POST /v1/models/{real_rig(SPEC).model}/events HTTP/1.1\r\nHost: localhost\r\n"
        f"Upgrade: h2c\r\n{framing.format(size=len(body))}\r\nConnection: Upgrade"
    )
    sent = 2 * f"{head}\r\n\r\n{content}".encode() + HEALTH + b"Connection: close\r\n\r\n"
    pieces = [sent[at : at + piece] for at in range(0, len(sent), piece)]
    assert until_closed(call, *pieces).count(b'{"sent":4}') == 2


def until_closed(call, *pieces):
    """All that the front says on a connection that sends those bytes."""
    with socket.create_connection(("127.0.0.1", call.port), timeout=20) as connection:
        for piece in pieces:
            connection.sendall(piece)
            time.sleep(0.001)
        return connection.makefile("rb").read()


HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    ("sent", "responses"), [([], 0), ([HEALTH], 0), ([HEALTH + b"\r\n", HEALTH, b"A: b\r\n"], 1)]
)
def test_a_client_that_never_ends_its_headers_is_dropped(start_front, monkeypatch, sent, responses):
    monkeypatch.setattr(server, "_IDLE_S", 1)
    assert until_closed(start_front(), *sent).count(b"200 OK") == responses


def test_a_slow_answer_is_not_taken_for_an_idle_client(start_front, real_rig, monkeypatch):
    monkeypatch.setattr(server, "_IDLE_S", 1)
    assert start_front(timeout=1.5)("POST", f"{real_rig(SPEC).model}/predict", T[0]).status == 504


@pytest.mark.parametrize(
    "sent",
    [(HEALTH + b"A: ").ljust(2**16 + 1, b"b"), b"CONNECT / HTTP/1.1\r\n\r\n", b"?\r\n"],
    ids=len,
)
def test_endless_or_senseless_headers_are_refused(call, sent):
    assert until_closed(call, sent).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("path", ["ids/a#b", "ids?id=a#b"])
def test_a_hash_sign_that_is_not_encoded_does_not_name_another_id(call, real_rig, path):
    rig = real_rig(SPEC)
    rig.learn(T[0] | {"id": "a"}, T[3] | {"id": "a#b"})
    assert call("DELETE", f"{rig.model}/{path}").status == 202
    rig.drain()
    rig.assert_holds([T[0]])


def test_a_body_may_be_gzipped(call, real_rig):
    path, packed = f"{real_rig(SPEC).model}/events", gzip.compress(json.dumps(T).encode())
    assert call("POST", path, packed, Content_Encoding="gzip") == (202, {"sent": 4})
    for body, coding, status, cause in [
        (packed[:-4], "gzip", 400, "cut short"),
        (b"[]", "gzip", 400, "damaged"),
        (gzip.compress(b" " * (MAX_BODY + 1)), "gzip", 413, "over the limit"),
        (packed, "br", 415, "send gzip"),
    ]:
        reply = call("POST", path, body, Content_Encoding=coding)
        assert (reply.status, cause in reply.json["error"]) == (status, True)


def test_an_upload_that_stalls_gets_a_timeout(start_front, real_rig):
    with start_front(timeout=0.01).connect() as connection:
        connection.putrequest("POST", f"/v1/models/{real_rig(SPEC).model}/events")
        connection.putheader("Content-Length", 100)
        connection.endheaders(b"[")
        response = connection.getresponse()
        assert (response.status, response.will_close) == (408, True)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/predict", b'{"color": ', 400, "not valid JSON"),
        ("POST", "/events", b"", 400, "not valid JSON"),
        ("POST", "/events", 3, 400, "an object or an array"),
        ("POST", "/events", b"[" * 5000 + b"]" * 5000, 413, "nested too deeply"),
        ("POST", "/events", [{}] * 100_001, 413, "100,001 rows"),
        ("POST", "/events?wiat=1", T[0], 400, "'wiat' is no parameter"),
        ("POST", "/events?wait=maybe", T[0], 400, "neither 1 nor 0"),
        ("POST", "/predict?top=0", T[0], 400, "top"),
        ("PUT", "/ids/1", {"y": "A"}, 422, "must hold a label"),
        ("PUT", "/ids/1", {"label": None}, 422, "must hold a label"),
        ("PUT", "/ids/1", {"label": ["A"]}, 422, "an array"),
        ("PUT", "/ids/1", "A", 422, "JSON object"),
        ("DELETE", "/ids/", None, 422, "id is empty"),
        ("DELETE", "/ids/%FF", None, 422, "not UTF-8"),
        ("DELETE", "/ids?id=%FF", None, 422, "not UTF-8"),
        ("DELETE", "/ids?id=", None, 422, "id is empty"),
        ("DELETE", "/ids", None, 400, "id: Field required"),
        ("DELETE", "?confirm=another", None, 400, "to delete the whole model"),
        ("GET", "?%FF=1", None, 400, "is no parameter"),
        ("GET", "?model=m", None, 400, "'model' is no parameter"),
        ("GET", "%FF", None, 404, "no model name"),
        ("GET", "/review?cursor=%FF", None, 400, "cursor"),
        ("GET", "?top=1", None, 400, "'top' is no parameter"),
        ("PUT", "", {"label": "y"}, 422, "features"),
        ("PUT", "%20x", SPEC, 400, "no model name"),
        ("GET", "/predict", None, 405, "does not take GET"),
        ("GET", "/nothing", None, 404, "no such route"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_with_its_cause(call, real_rig, method, path, body, status, cause):
    rig = real_rig(SPEC)
    reply = call(method, rig.model + path, body)
    assert (reply.status, cause in reply.json["error"]) == (status, True), reply
    assert rig.call("XLEN", "events") + rig.call("XLEN", "requests") == 0


def test_a_wrong_method_is_told_the_right_ones(call):
    with call.connect() as connection:
        connection.request("POST", "/v1/models/m")
        assert {*connection.getresponse().getheader("Allow").split(", ")} >= {
            "GET",
            "PUT",
            "DELETE",
        }


@pytest.mark.parametrize("path", ["/", "/static/app.js", "/healthz", "/v1/models"])
def test_head_is_get_without_the_body(call, path):
    with call.connect() as connection:
        for method, status in ("HEAD", 200), ("GET", 200), ("POST", 405):
            connection.request(method, path)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (status, method != "HEAD")


def test_what_the_model_cannot_do_is_refused(call, real_rig):
    rig = real_rig(COLOR)
    assert "no id_field" in call("DELETE", f"{rig.model}/ids/1").json["error"]
    assert call("PUT", "unfitted", {"label": "y", "features": {"x": "binned"}}).status == 422
    embedding = {
        "label": "y",
        "features": {"x": {"kind": "text", "model": "weighted", "embed": "some/encoder"}},
    }
    reply = call("PUT", "embedding", embedding)
    assert (reply.status, "TALLYBAYES_ENCODERS" in reply.json["error"]) == (422, True), reply
    with rig.running():
        reply = call("POST", f"{rig.model}/predict?explain=1", [T[0]] * 1001)
    assert (reply.status, "over the limit" in reply.json["error"]) == (422, True)


def test_an_unknown_model_leaves_nothing_behind(call, real_rig):
    rig = real_rig(SPEC)
    assert call("POST", f"{rig.model}/events", T[0]).status == 202
    rig.client.delete()
    assert call("POST", f"{rig.model}/events", T[0]).status == 404  # before the front looks again
    for name in ("nobody", "no%20name"):
        for method, path, body in ROUTES_OF_A_MODEL:
            assert call(method, name + path, body).status == 404
    for name in ("nobody", rig.model):
        assert rig.store.link.call("KEYS", f"*{{{name}}}*") == []
    assert not {"nobody", rig.model} & catalog.registered(rig.store.database)


@pytest.mark.parametrize("header", ["Content-Length", "Transfer-Encoding"])
def test_a_body_past_the_limit_is_refused_before_its_end(call, real_rig, header):
    rig, chunked = real_rig(SPEC), header == "Transfer-Encoding"
    with call.connect() as connection:
        connection.putrequest("POST", f"/v1/models/{rig.model}/events")
        connection.putheader(header, "chunked" if chunked else 10**10)
        connection.endheaders(b"%x\r\n" % 10**9 + b" " * (MAX_BODY + 1) if chunked else b"[")
        response = connection.getresponse()
        assert (response.status, b"over the limit" in response.read()) == (413, True)


def assert_bodies_are_freed(call, model, template, status):
    """A serving process seldom collects, so a cycle would keep thousands of bodies."""
    body = template % (b"x" * 10**6)
    gc.disable()
    tracemalloc.start()
    try:
        assert {call("POST", f"{model}/predict", body).status for _ in range(12)} == {status}
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 8 * len(body)


@pytest.mark.parametrize(
    ("body", "status"), [(b'{"color": "%b', 400), (b'{"color": "%b"}', 504), (b'[["%b"]]', 504)]
)
def test_a_failed_request_is_freed_at_once(start_front, real_rig, body, status):
    assert_bodies_are_freed(start_front(timeout=0.01), real_rig(SPEC).model, body, status)


def test_a_request_that_finds_no_redis_is_freed_at_once(start_front):
    call = start_front(f"redis://127.0.0.1:{free_port()}")
    assert_bodies_are_freed(call, "m", b'{"color": "%b"}', 503)


def test_a_full_backlog_is_429_until_it_is_learned(start_front, real_rig):
    rig, call = real_rig(SPEC), start_front(max_backlog=10)
    rig.send(T)
    assert call("POST", f"{rig.model}/events", T).status == 202
    refused = call("POST", f"{rig.model}/events", T)
    assert (refused.status, refused.json["sent"]) == (429, 0)
    assert "about 8 rows wait" in refused.json["error"]
    rig.drain()
    assert call("POST", f"{rig.model}/events", T).status == 202


def test_no_worker_is_504_and_says_what_was_sent(start_front, real_rig):
    rig, call = real_rig(SPEC), start_front(timeout=0.05)
    for body in (T[0], T):
        asked = call("POST", f"{rig.model}/predict", body)
        assert (asked.status, "no predictor is running" in asked.json["error"]) == (504, True)
    taught = call("POST", f"{rig.model}/events?wait=1", T)
    assert (taught.status, taught.json["sent"], taught.json["in_doubt"]) == (504, 4, 0)


def test_requests_that_no_predictor_answers_do_not_fill_redis(start_front, real_rig):
    rig, call = real_rig(SPEC), start_front(timeout=0.02, max_backlog=10)
    path = f"{rig.model}/predict"
    assert {call("POST", path, body).status for body in [T[0], T] * 5} == {504}
    assert rig.call("XLEN", "requests") == 0
    # These stay, so that the labels of their ids will find their rows.
    asked = [[{"id": f"{n}.{m}", "color": "red"} for m in range(5)] for n in range(4)]
    assert [call("POST", path, rows).status for rows in asked] == [504, 504, 429, 429]
    assert rig.call("XLEN", "requests") == 2
    with rig.running():
        until(lambda: call("POST", path, asked[-1]).status == 200)


def test_no_redis_is_503_until_it_comes(start_front, start_redis):
    port = free_port()
    call = start_front(f"redis://:hunter2@127.0.0.1:{port}")
    for method, path, body in [*ROUTES_OF_A_MODEL, ("PUT", "", SPEC)]:
        reply = call(method, "m" + path, body)
        assert (reply.status, "hunter2" in reply.json["error"]) == (503, False)
    assert call("GET", "/healthz") == (200, {"status": "ok"})
    start_redis("--requirepass", "hunter2", port=port)
    until(lambda: call("PUT", "m", SPEC).status == 201)
    assert call("POST", "m/events", T).status == 202


def test_the_openapi_document_has_every_route_and_no_loose_reference(call):
    document = call("GET", "/openapi.json").json
    methods = {path.removeprefix("/v1/models"): {*of} for path, of in document["paths"].items()}
    assert methods == {
        "": {"get"},
        "/{model}": {"get", "put", "patch", "delete"},
        "/{model}/predict": {"post"},
        "/{model}/events": {"post"},
        "/{model}/ids": {"get", "put", "delete"},
        "/{model}/ids/{id}": {"get", "put", "delete"},
        "/{model}/labels": {"delete"},
        "/{model}/labels/{id}": {"delete"},
        "/{model}/review": {"get", "post"},
        **{f"/{{model}}/{name}": {"get"} for name in ("dead", "inspect", "spec", "accuracy")},
        "/healthz": {"get"},
    }
    references = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    assert references == {f"#/components/schemas/{n}" for n in document["components"]["schemas"]}
    assert call("GET", "/docs").status == call("GET", "/redoc").status == 404


def test_bodies_and_responses_fit_the_openapi_document(call, real_rig):
    document, rig = call("GET", "/openapi.json").json, real_rig()
    spec = SPEC | {"features": {"color": "categorical", "x": {"kind": "binned", "edges": [1]}}}

    def fits(value, part):
        schema = part["content"]["application/json"]["schema"]
        return Draft202012Validator(schema | {"components": document["components"]}).is_valid(value)

    def check(method, path, body=None):
        described = document["paths"]["/v1/models/{model}" + path.partition("?")[0]][method.lower()]
        status, response = call(method, rig.model + path.format(id=1), body)
        part = described["responses"].get(str(status), described["responses"]["default"])
        assert (fits(response, part), fits({"other": 1}, part)) == (True, False), response
        assert body is None or fits(body, described["requestBody"])
        return described

    assert not fits(SPEC | {"features": {"x": "gausian"}}, check("PUT", "", spec)["requestBody"])
    check("PUT", "", SPEC)
    with rig.running():
        check("POST", "/events?wait=1", [*T, {"color": "red"}])
        check("POST", "/predict?explain=1", {"id": 1, "color": "red"})
        check("POST", "/predict", [{"color": "red"}, {"color": []}])
        check("PUT", "/ids/{id}", {"label": "A"})
        check("DELETE", "/labels/{id}?wait=1")
        for path in ("/review", "/ids/{id}", "/dead", "/spec", "/accuracy"):
            check("GET", path)
        check("POST", "/review?reviewer=a")
        check("DELETE", "/ids/{id}?wait=1")
    check("GET", "")
    check("DELETE", f"?confirm={rig.model}")
