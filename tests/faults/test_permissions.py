"""Every command, under the Redis users that the manual gives for it."""

import re
from pathlib import Path

import pytest

from support.processes import try_fetch
from support.rig import Rig, until
from support.topologies import admin
from tallybayes_worker.cli import COMMANDS
from tallybayes_worker.demo import SPEC
from tallybayes_worker.runtime.local_redis import free_port

pytestmark = pytest.mark.faults

ROW = '{"ticket": "%s", "subject": "refund", "team": "%s"}\n'
SENDING = ["publish M rows.jsonl --wait", "predict M ticket=3 subject=hi", "label M 3 a --wait"]
READING = [
    "export M counts.json --counts-only",
    *("status M", "inspect M", "review M", "dead M", "classes M", "history M", "export M m.json"),
    *("compare M --spec spec.toml", "evaluate rows.jsonl --model M", "trainer M --drain"),
]
CHANGING = [
    *("update M --spec other.toml", "dead M --replay", "feed M --seconds 0.5"),
    *("classes M rename a c --yes", "classes M retire b --yes", "classes M allow b --yes"),
    *("undo M --since 1h --yes", "rebuild M --spec spec.toml --yes", "import M m.json --replace"),
    *(
        "update tick* --set alpha=3 --yes",
        "rebuild tick* --set alpha=4 --yes",
        "export tick* all -y",
    ),
    *("forget tick* --where subject=refund --yes", "import M m.json --replace"),
    *("delete M", "create M --spec spec.toml"),
]
BY_USER = {
    "producer": [*SENDING, "forget M 3 --wait"],
    "worker": READING,
    "pattern-worker": ["models"],
    "operator": [*SENDING, "forget M 3 --wait", *READING, "models", *CHANGING],
}


@pytest.fixture
def server(start_redis, tmp_path, monkeypatch):
    server = start_redis()
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    for rule in re.findall(r"^ACL SETUSER (.*(?:\n  .*)*)", manual, re.MULTILINE):
        admin(server).execute_command("ACL", "SETUSER", *rule.split())
    spec = SPEC.but(id_field="ticket", history="1h", precision=0.9)
    Rig(server.url, "tickets", spec)
    monkeypatch.chdir(tmp_path)
    Path("spec.toml").write_text(spec.to_toml())
    Path("other.toml").write_text(spec.but(alpha=2).to_toml())
    Path("rows.jsonl").write_text(ROW % (1, "a") + ROW % (2, "b") + ROW % (4, ""))
    return server


def url_of(server, user):
    return server.url.replace("//", f"//{user}:PASSWORD@")


def test_each_user_can_run_its_commands(server, cli, spawn):
    port = free_port()
    workers = [
        spawn("serve", "tickets", "--redis", url_of(server, "worker")).await_log("is ready", 2),
        spawn("predictor", "--all", "--redis", url_of(server, "pattern-worker")),
        spawn("http", "--port", port, "--redis", url_of(server, "operator")),
    ]
    assert "tickets" in until(lambda: try_fetch(f"http://127.0.0.1:{port}/v1/models"))
    until(lambda: Rig(server.url, "tickets").status["predictors"] == 2)
    for user, commands in BY_USER.items():
        for command in commands:
            done = cli(*command.replace(" M", " tickets").split(), "--redis", url_of(server, user))
            if command.startswith("publish"):  # its bad row gives `dead` something to show
                assert done.error == "error: 1 of 3 rows were rejected"
            else:
                assert done.code == 0, (user, command, done.err)
    assert [worker.poll() for worker in workers] == [None] * 3
    assert [(entry["username"], entry["object"]) for entry in admin(server).acl_log()] == []
    tested = {command.split()[0] for command in BY_USER["operator"]}
    assert COMMANDS.keys() - tested == {"serve", "predictor", "http", "demo", "sample"}


def test_a_worker_that_tries_to_import_changes_nothing(server, cli):
    rig, url = Rig(server.url, "tickets"), url_of(server, "worker")
    assert cli("export", "tickets", "m.json", "--redis", url).code == 0
    rig.learn({"subject": "refund", "team": "a"})
    assert "NOPERM" in cli("import", "tickets", "m.json", "--replace", "--redis", url).error
    assert (rig.status["events"], rig.status["held"]) == (1, False)
