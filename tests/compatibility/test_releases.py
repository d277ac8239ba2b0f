"""The stores, exports and clients of earlier releases work with today's code."""

import json

import pytest

from support.data import MIXED, mixed_rows
from tallybayes import Model

ROWS = [{**row, "id": n} for n, row in enumerate(mixed_rows(400))]
QUESTIONS = mixed_rows(20, seed=1)
SPECS = {
    "plain": MIXED,
    "ids": MIXED.but(id_field="id"),
    "adaptive": MIXED.but(id_field="id", adaptive=True),
}

TEACH_AND_ASK = """
import json, sys
from tallybayes import Client

url, model, rows, questions = *sys.argv[1:3], *map(json.loads, sys.argv[3:])
with Client(url, model, timeout=60) as client:
    client.learn(rows[0])
    client.learn_many(rows[1:])
    client.wait()
    many = client.predict_many({name: [q.get(name) for q in questions] for name in rows[0]})
    print(json.dumps([[client.predict(q).to_dict() for q in questions], many.labels]))
"""

LATE_LABELS = """
import sys
from tallybayes import Client

with Client(*sys.argv[1:], timeout=60) as client:
    client.predict({"id": "kept", "categorical": "v1"}, explain=True)
    client.predict({"id": "erased", "categorical": "v2"})
    client.label("kept", "C0")
    client.label("erased", "C0")
    client.label("kept", "C1")
    client.forget("erased")
    client.wait()
"""


@pytest.fixture(params=SPECS)
def spec(request):
    return SPECS[request.param]


def teach_and_ask(release, rig):
    return release.json(TEACH_AND_ASK, rig.url, rig.model, *map(json.dumps, (ROWS, QUESTIONS)))


def approximately(replies):
    return [r | {"probabilities": pytest.approx(r["probabilities"], abs=1e-9)} for r in replies]


@pytest.fixture(params=["first_release", "second_release"])
def release(request):
    return request.getfixturevalue(request.param)


@pytest.mark.faults
def test_an_old_store_and_export_give_the_same_answers(
    release, real_rig, spawn, cli, spec, tmp_path
):
    rig, copy, export = real_rig(), real_rig(), tmp_path / "model.json.gz"
    (tmp_path / "spec.toml").write_text(spec.to_toml())
    where = "--redis", rig.url
    old = spawn("serve", rig.model, "--spec", "spec.toml", *where, **release.variables)
    old.await_log("is ready", 2)
    replies, _ = teach_and_ask(release, rig)
    assert old.end() == 0
    release.cli("export", rig.model, export, *where)
    status = json.loads(release.cli("status", rig.model, "--json", *where))
    del status["bytes"], status["cells"]  # of another format

    assert {key: rig.status[key] for key in status} == status
    assert cli("create", rig.model, "--spec", tmp_path / "spec.toml", *where).code == 0
    assert cli("import", copy.model, export, *where).code == 0
    assert rig.ask(QUESTIONS) == copy.ask(QUESTIONS) == approximately(replies)
    expected = [reply["probabilities"] for reply in approximately(replies)]
    assert Model.load(export).predict_proba_many(QUESTIONS) == expected


@pytest.mark.faults
def test_an_old_client_works_against_todays_workers(second_release, real_rig):
    rig = real_rig(SPECS["ids"])
    with rig.running():
        replies, labels = teach_and_ask(second_release, rig)
    assert rig.ask(QUESTIONS) == approximately(replies)
    assert len(labels) == len(QUESTIONS)
    with rig.running():
        second_release.python(LATE_LABELS, rig.url, rig.model)
    rig.assert_holds([*ROWS, {"categorical": "v1", "y": "C1"}])
