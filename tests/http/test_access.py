"""Tokens, and the guard of a front that has none."""

import pytest

from support.data import COLOR, T
from support.processes import try_fetch
from support.rig import until
from tallybayes import SetupError
from tallybayes_worker.http.access import Access, HttpSettings
from tallybayes_worker.runtime.local_redis import free_port

SPEC = {"label": "y", **COLOR}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("tokens", [{"token": "u"}, {"review_token": "r"}, {"admin_token": "a"}])
def test_once_a_token_is_set_every_v1_route_needs_one(start_front, tokens):
    call = start_front(**tokens)
    paths = call("GET", "/openapi.json").json["paths"]
    routes = [(m.upper(), path) for path in paths for m in paths[path] if path != "/healthz"]
    assert len(routes) >= 10
    for method, template in routes:
        path = template.format(model="nobody", id=1) + "?unknown=1"
        for headers in ({}, bearer("wrong"), bearer(""), bearer("é"), {"Authorization": "Basic u"}):
            assert call(method, path, **headers).status == 401
    assert call("GET", "/healthz").status == call("GET", "/openapi.json").status == 200


def test_only_the_admin_token_creates_and_deletes(start_front, real_rig):
    call, m = start_front(token="user", review_token="r", admin_token="admin"), real_rig().model
    assert call("PUT", m, SPEC, **bearer("user")).status == 403
    assert call("PUT", m, SPEC, **bearer("r")).status == 403
    assert call("PUT", m, SPEC, **bearer("admin")).status == 201
    assert call("DELETE", m, **bearer("r")).status == 403
    for token in ("user", "r", "admin"):
        assert call("POST", f"{m}/events", T, Host="front.example", **bearer(token)).status == 202
    assert call("DELETE", m, **bearer("user")).status == 403
    assert call("DELETE", m, **bearer("admin")).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
        {"Host": "localhost:8000", "Origin": "http://localhost:8001"},
        {"Host": "page.example", "Origin": "http://page.example", "Sec_Fetch_Site": "same-origin"},
        {"Host": "page.example:8000"},
        {"Host": "127.0.0.1.page.example"},
    ],
)
def test_a_web_page_cannot_drive_a_front_with_no_token(call, real_rig, headers):
    rig = real_rig(COLOR)
    assert call("POST", f"{rig.model}/events", T, **headers).status == 403
    assert call("GET", "/v1/models", **headers).status == 403
    assert rig.call("XLEN", "events") == 0


@pytest.mark.parametrize("host", ["localhost", "localhost:8000", "[::1]:8000", "127.0.0.1"])
def test_loopback_has_several_names(call, host):
    assert call("GET", "/v1/models", Host=host, Sec_Fetch_Site="none").status == 200
    from_its_page = {"Origin": f"http://{host}", "Sec_Fetch_Site": "same-origin"}
    assert call("GET", "/v1/models", Host=host, **from_its_page).status == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "front.example"])
def test_another_address_needs_a_token(host):
    with pytest.raises(SetupError, match="set TALLYBAYES_HTTP_TOKEN"):
        Access(HttpSettings.load(http_host=host))
    Access(HttpSettings.load(http_host=host, http_token="t"))


def test_a_token_that_cannot_be_sent_is_refused_unseen():
    with pytest.raises(SetupError, match="TALLYBAYES_HTTP_TOKEN: a token must") as refused:
        HttpSettings.load(http_token="hunter2 ")
    assert "hunter2" not in str(refused.value)


@pytest.mark.faults
def test_the_command_logs_no_token_and_stops_cleanly(call, real_url, spawn):
    port = free_port()
    front = spawn("http", "--port", port, "--redis", real_url, TALLYBAYES_HTTP_TOKEN="hunter2")
    until(lambda: try_fetch(f"http://127.0.0.1:{port}/healthz"))
    call = type(call)(port)
    assert call("GET", "/v1/models", **bearer("hunter2")).status == 200
    assert call("GET", "/v1/models?token=hunter2", **bearer("hunter22")).status == 401
    second = spawn("http", "--port", port, "--redis", real_url)
    assert (second.wait(30), "Address already in use" in second.log) == (1, True)
    assert (front.end(), "hunter2" in front.log, "stopped" in front.log) == (0, False, True)
