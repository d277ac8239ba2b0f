"""Workers and the demo, as real processes."""

import json
import socket
import sys
from pathlib import Path

import pytest

from support.data import COLOR, PLAY, WEATHER, T
from support.processes import fetch, samples
from support.rig import until
from tallybayes import Client, SetupError
from tallybayes.store.database import Store, check_server, read_info
from tallybayes_worker.runtime.local_redis import find_local, free_port


@pytest.fixture
def data_dir(tmp_path, binary):
    """Set up as if a run before had used some free port, so that no test takes 6379."""
    (folder := tmp_path / "local redis").mkdir()
    (folder / "serve.lock").write_text(f"redis://127.0.0.1:{free_port()}")
    return folder


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


@pytest.mark.faults
def test_serve_keeps_its_own_redis_across_restarts(spawn, cli, tmp_path, data_dir):
    (tmp_path / "play.toml").write_text(PLAY.to_toml())
    port = free_port()

    def serve():
        process = spawn("serve", "play", "--spec", "play.toml", "--metrics-port", port)
        return process.await_log("is ready", 2)

    def state():
        status, found = (
            cli("status", "play", "--json").json,
            samples(fetch(f"http://127.0.0.1:{port}/metrics")),
        )
        assert found["rolling_accuracy",] == status["rolling_accuracy"]
        return [status[key] for key in ("events", "classes", "correct", "rolling_accuracy")]

    first = serve()
    assert "no Redis URL was given: started a local one" in first.log
    url = find_local(data_dir)
    with Client(url, "play") as client:
        client.learn_many(WEATHER)
        client.wait()
    before = state()
    assert before[0] == 14
    assert first.end() == 0
    assert not is_listening(url)

    second = serve()
    assert state() == before
    guest = spawn("serve", "other").await_log(f"using {url}")
    assert guest.end() == 0
    second.kill()
    until(lambda: not is_listening(url))
    assert "no Redis was named" in cli("status", "play").error


def test_serve_says_how_to_get_a_redis(spawn):
    process = spawn("serve", "m", PATH=str(Path(sys.executable).parent))
    assert process.wait(30) == 1
    assert "apt install redis-server" in process.log


def test_drain_with_json_logs_that_hold_no_values(spawn, real_rig):
    rig = real_rig(COLOR)
    rig.send(*T, {"color": "private"})
    process = spawn(
        "trainer", rig.model, "--drain", "--redis", rig.url, TALLYBAYES_LOG_FORMAT="json"
    )
    assert process.wait(30) == 0
    rig.assert_holds(T)
    assert "warning" in [json.loads(line)["level"] for line in process.log.splitlines()]
    assert "private" not in process.log


def test_a_wrong_password_fails_at_once_and_is_not_shown(spawn, start_redis):
    url = start_redis("--requirepass", "right").url.replace("//", "//:hunter2@")
    process = spawn("serve", "m", "--redis", url)
    assert process.wait(30) == 1
    assert "refused the user name or password" in process.log
    assert "hunter2" not in process.log


def test_what_a_server_must_be(start_redis):
    options = "--maxmemory-policy", "allkeys-lru", "--rename-command", "CONFIG", ""
    info = read_info(Store.open(start_redis(*options).url, "m").link)
    with pytest.raises(SetupError, match=r"allkeys-lru.*--allow-eviction"):
        check_server(info, "here", allow_eviction=False)
    eviction, persistence = check_server(info, "here", allow_eviction=True)
    assert "can drop counters" in eviction
    assert "persistence off" in persistence
    with pytest.raises(SetupError, match=r"needs 7\.0"):
        check_server(info | {"redis_version": "6.2.14"}, "here", allow_eviction=True)
    volatile, _ = check_server(info | {"maxmemory_policy": "volatile-lru"}, "here", False)
    assert "volatile-lru" in volatile


@pytest.mark.faults
def test_the_demo_shows_a_drift_and_the_recovery(spawn, binary):
    process = spawn("demo", "--seconds", 3, "--json")
    assert process.wait(60) == 0, process.log
    assert "generated" in process.log
    plain, adaptive = json.loads(process.log.splitlines()[-1])
    assert plain["events"] == adaptive["events"] > 2000
    assert adaptive["rolling_accuracy"] > plain["rolling_accuracy"] + 0.1
    assert adaptive["precision"] > 0.93 > adaptive["rolling_accuracy"]
    assert adaptive["coverage"] > 0.5 > plain["coverage"]


def test_the_demo_on_a_file_with_no_redis_installed(spawn, tmp_path):
    lines = [",".join(map(str, row)) for row in [[*PLAY.features, "play"], *WEATHER]]
    (tmp_path / "w.csv").write_text("\n".join(lines))
    process = spawn("demo", "w.csv", "--label", "play", PATH=str(Path(sys.executable).parent))
    assert process.wait(60) == 0, process.log
    for part in ("fakeredis", "events/s", "majority", "█", "demo: 14 events", "evaluate w.csv"):
        assert part in process.log
